"""Where the exchanges start: each column's centre and spread, and a metric for the terms."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import astuple
from scipy.special import logit, ndtri

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.messages.fits import (
    OutcomeScale,
)
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import NotIdentifiedError
from fedquantile.linear import scatter
from fedquantile.quantile.model import ModelState
from fedquantile.quantile.model_summaries import column_moments
from fedquantile.quantile.totals.sums import SumsKind
from fedquantile.study.column import Column
from fedquantile.study.names import column_key
from fedquantile.tables.design import Design
from fedquantile.tables.models import FormulaTerms, within_domains
from fedquantile.tables.table import Table
from fedquantile.tables.time_grid import TimeGrid

# The characteristic function at these frequencies locates a number of any size, with bounded sums.
FREQUENCIES = 2 * np.pi * 2.0 ** np.arange(-44, 21)
LOCATE_SIZE, LOCATE_LARGEST = 1 + 2 * len(FREQUENCIES), 6.0
_COHERENT = 0.6
_SYNTHETIC_ROWS = 2000
_RARE = 0.15
OUTCOME, WEIGHT = "outcome", "weight"


def column_name(name: str) -> str:
    return f"column {column_key(name)}"


def model_name(name: str) -> str:
    return f"model {name}"


def times_name(model: str) -> str:
    """A censored model's times as they are recorded, before any log."""
    return f"times {model}"


def characteristic(values: Floats, people: Ints) -> Floats:
    """A site's sums by which to locate a number: its people, and their cosines and sines."""
    known = ~np.isnan(values)
    each = 1 / np.bincount(people[known])[people[known]]
    sums = np.array([each @ np.exp(1j * frequency * values[known]) for frequency in FREQUENCIES])
    return np.concatenate([[each.sum()], sums.real, sums.imag])


def located(sums: Floats, people: float) -> OutcomeScale:
    """From the total of `characteristic`. `people` are all those who could have the number."""
    count = max(sums[0], 1)
    waves = (sums[1 : 1 + len(FREQUENCIES)] + 1j * sums[1 + len(FREQUENCIES) :]) / count
    # If most people share one value, the waves fall only by the share of the others.
    fall = min(1 - _COHERENT, (1 - np.abs(waves).min()) / 2)
    constant = fall < 2 * LOCATE_LARGEST / count  # within the noise
    centre = spread = 0.0
    for frequency, wave in zip(FREQUENCIES, waves, strict=True):
        if abs(wave) < 1 - fall and not constant:
            spread = np.sqrt(-2 * np.log(max(abs(wave), 0.15))) / frequency
            break
        centre += np.angle(wave * np.exp(-1j * frequency * centre)) / frequency
    centre = round(centre, 6) if constant else centre
    # Whole numbers bring the wave back up at 2π, and midpoints bring it back reversed.
    unit = waves[2 * np.pi == FREQUENCIES][0].real
    tied = 1 - abs(unit) < 0.6 * fall and np.abs(waves[2 * np.pi > FREQUENCIES]).min() < 1 - fall
    step, observed = float(tied and not constant), float(np.clip(count / people, 0.01, 1))
    return OutcomeScale(
        float(centre), float(spread), step, observed, TimeGrid(step, bool(unit < 0))
    )


def summarized(summaries: Sequence[Summary], columns: Sequence[Column]) -> dict[str, OutcomeScale]:
    """What the summaries say of each number, by the name that a request would give it."""
    mean, spread, rows = column_moments(columns, summaries)
    known = {
        column_name(column.name): OutcomeScale(float(mean[at.start]), float(spread[at.start]))
        for column, at in Design(columns).by_column
        if not column.levels and rows[at.start]
    }
    with_figures = [one for one in summaries if one.rows.used]
    each: dict[str, list[tuple[int, OutcomeScale]]] = defaultdict(list)
    for one in with_figures:
        moments = one.moments
        each[WEIGHT].append(
            (
                one.rows.used,
                OutcomeScale(
                    moments.weight,
                    moments.weight
                    * np.sqrt(max(one.rows.used / max(moments.effective_rows, 1) - 1, 0)),
                ),
            )
        )
        if moments.outcome_mean is not None and moments.outcome_spread:
            each[OUTCOME].append(
                (one.rows.used, OutcomeScale(moments.outcome_mean, moments.outcome_spread))
            )
        for name, scale in one.outcomes.items():
            each[model_name(name)].append((one.rows.used, scale))
    for name, found in each.items():
        weights = np.array([count for count, _ in found])
        means, spreads, steps, shares = np.array([astuple(scale)[:4] for _, scale in found]).T
        centre = np.average(means, weights=weights)
        whole = np.sqrt(np.average(spreads**2 + (means - centre) ** 2, weights=weights))
        # A site that gave no scale had hardly any event.
        unseen = sum(one.rows.used for one in with_figures) - weights.sum()
        share = (
            weights @ shares + min(unseen * shares.min(), 5 * (len(with_figures) - len(found)))
        ) / (weights.sum() + unseen)
        # The finest grid, as the largest site with it shows it.
        grid = min(found, key=lambda one: (one[1].grid.step or np.inf, -one[0]))[1].grid
        figures = float(centre), float(whole), float(np.median(steps)), float(share)
        known[name] = OutcomeScale(*figures, grid)
    return known


class Synthetic(NamedTuple):
    """The moments of a model's terms in rows whose columns are drawn independently."""

    mean: Floats
    covariance: Floats
    of_levels: Floats  # the part that rare levels would make, if they were as common as any


def synthetic(terms: FormulaTerms, mean: Floats, spread: Floats) -> Synthetic:
    """`mean` and `spread` are of each column and level. A number with no spread is 0 or 1."""
    rng, n = np.random.default_rng(0), _SYNTHETIC_ROWS
    drawn: list[list[Any]] = [[], [], []]
    for column, at in Design(terms.columns).by_column:
        centre, size = mean[at.start], spread[at.start]
        binary = (
            not column.levels
            and -0.1 < centre < 1.1
            and (
                size < 0.1 * (centre % 1 == 0) or abs(size**2 - centre * (1 - centre)) < 0.03 < size
            )
        )
        if column.levels or binary:
            shares = np.clip([1 - centre, centre] if binary else mean[at], 0, 1) + 0.03
            codes = [rng.choice(len(shares), n, p=shares / shares.sum())]
            uniform = rng.integers(len(shares), size=(2, n))
            codes += [*uniform] if shares.min() < _RARE else codes * 2
            for table, own in zip(drawn, codes, strict=True):
                table.append(own.astype(float) if binary else own)
        else:
            values = centre + (size or abs(centre) / 2 or 1) * rng.permutation(
                ndtri((np.arange(n) + 0.5) / n)
            )
            for table in drawn:
                table.append(values)
    design = Design(terms.term_columns, reference=True)
    tables = (
        within_domains(terms.formula, Table(tuple(terms.columns), tuple(one), n)) for one in drawn
    )
    matrices = np.array([design.encode(terms.table(table)) for table in tables])
    usual, first, second = matrices[:, ~np.isnan(matrices).any(axis=(0, 2))]
    if len(usual) < 2 * len(design.terms) + 20:
        raise NotIdentifiedError(
            "The columns lie outside the domain of the formula's functions. Check the formula."
        )
    even = np.ones(len(usual))
    return Synthetic(usual.mean(axis=0), scatter(usual, even), scatter(first - second, even) / 2)


class Start(NamedTuple):
    """What is known before any totals."""

    column_mean: Floats  # of each column and level
    column_spread: Floats
    outcome: OutcomeScale
    weight: OutcomeScale
    rows: Floats  # of each site, roughly
    rows_per_person: float
    share: float  # of the rows of all the sites that hold these columns, or more
    first: ModelState | None  # the one-round fit, if it has these columns
    scales: Floats  # of its errors, at each of its quantiles


class Approximation(NamedTuple):
    """What a query is made from."""

    mean: Floats  # of the terms
    covariance: Floats
    planes: Floats  # the fit at `mean`, and the slopes
    marginal: Floats  # that fit for all sites' people together
    scales: Floats  # of the errors near each plane
    off: Floats  # how far each plane may be from the right one
    spread: float  # of the outcome about the planes, between sites too


def first_guess(
    start: Start, terms: FormulaTerms, drawn: Synthetic, kind: SumsKind, taus: Floats
) -> Approximation:
    """The one-round fit, as far as there is one; and otherwise flat planes."""
    names, outcome = Design(terms.term_columns, reference=True).terms, start.outcome
    mean, covariance = drawn.mean.copy(), drawn.covariance
    slopes, spread = np.zeros((len(taus), len(names))), outcome.spread or 1.0
    result = start.first.result if start.first else None
    shares = np.minimum(taus / outcome.observed, 0.95) if kind.censored else taus
    level, scales = outcome.mean + spread * ndtri(shares), np.full(len(taus), spread)
    if kind.family == "logistic":
        level = logit(np.clip([outcome.mean], 0.02, 0.98))
    flat = Approximation(
        drawn.mean, covariance, np.column_stack([level, slopes]), level, scales, scales, spread
    )
    if result is None or not (own := [j for j, term in enumerate(result.terms) if term in names]):
        return flat
    order, places = np.argsort(result.quantiles), [names.index(result.terms[j]) for j in own]

    def along(values: Floats) -> Floats:
        return np.asarray(np.interp(taus, result.quantiles[order], values[order]))

    planes, whole = np.column_stack([*map(along, result.estimates.T)]), result.column_covariance
    # The terms that these sites lack act through those that they hold, and as noise.
    known, mean[places] = whole[np.ix_(own, own)], result.column_mean[own]
    slopes[:, places] = np.linalg.lstsq(known, whole[own] @ planes[:, 1:].T)[0].T
    at_mean = planes @ np.append(1, result.column_mean)
    marginal = at_mean if result.marginal is None else at_mean + along(result.marginal)
    # By Cantelli's inequality. A fit beyond it rests on a few sites' wild outcomes.
    furthest = spread * np.sqrt(1 / np.minimum(taus, 1 - taus))
    if (
        kind.family == "quantile"
        and not kind.censored
        and (abs(marginal - outcome.mean) > furthest).any()
    ):
        return flat
    explained = (slopes[:, places] @ known * slopes[:, places]).sum(axis=1).mean()
    scales, complete = np.minimum(along(start.scales), spread), len(places) == len(names)
    # Censored times have planes below the lowest that one round gives.
    lower = scales * np.minimum(ndtri(taus) - ndtri(result.quantiles.min()), 0)
    logged = terms.formula.outcome and terms.formula.outcome.steps
    positive = not logged and outcome.mean > spread / 3 and (marginal > 0).all()
    if kind.censored and positive and (marginal + lower < 0).any():
        # Times crowd towards zero, and a plane below them all would meet no curvature.
        shrink = np.exp(np.maximum(lower / marginal, -4))
        lower, slopes, scales = marginal * (shrink - 1), slopes * shrink[:, None], scales * shrink
    at_mean, marginal = at_mean + lower, marginal + lower
    near = complete and len(own) == len(result.terms) and not kind.censored
    if complete and kind.site_intercepts:
        covariance = known[np.ix_(*[np.argsort(places)] * 2)] + 1e-4 * covariance
    return Approximation(
        mean,
        covariance,
        np.column_stack([at_mean if kind.site_intercepts else marginal, slopes]),
        marginal,
        scales,
        scales * (0.1 if near else 0.3 if complete else 0.5),
        float(max(np.sqrt(max(spread**2 - explained, 0)), scales.mean())),
    )
