"""What an outsider can compute about candidate rows from each part of a summary."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.conformal.source import released_outputs
from fedquantile.disclosure.messages.description import Described
from fedquantile.disclosure.messages.fits import FitPart
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.linear import unpacked
from fedquantile.study.names import match_levels
from fedquantile.tables.design import Design
from fedquantile.tables.models import FormulaTerms, in_subgroup, with_outcome, within_domains
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import recode

MOMENTS, COEFFICIENTS, PREDICTIONS = "moments", "coefficients", "predictions"
DESCRIPTION, LEAST_SQUARES = "Table 1", "least squares"


class Reading(NamedTuple):
    """One part's view of each candidate row. NaN where the part cannot be evaluated."""

    loss: Floats  # (rows, k): how badly each row fits, in k ways
    distance: Floats | None = None  # (rows,): from the outcome to the nearest released value


Readings: TypeAlias = dict[str, Reading]  # by the part's name, such as "predictions: trees"


def read_summary(summary: Summary, rows: Rows) -> Readings:
    known = np.flatnonzero(~np.isnan(Design(summary.columns).encode(rows.table)).any(axis=1))

    def of_all_rows(values: Floats) -> Floats:
        filled = np.full((len(rows), *values.shape[1:]), np.nan)
        filled[known] = values
        return filled

    some = rows.take(known)
    return {
        name: Reading(of_all_rows(loss), None if distance is None else of_all_rows(distance))
        for reader in (_moments_and_coefficients, _predictions, _description)
        for name, (loss, distance) in reader(summary, some).items()
    }


def read_planes(planes: Floats, quantiles: Floats, y: Floats) -> Reading:
    """Of fitted quantiles, which have shape (rows, quantiles)."""
    errors = y[:, None] - planes
    return Reading(errors * (quantiles - (errors < 0)), np.abs(errors).min(axis=1))


def read_moments(terms: Floats, mean: Floats, covariance: Floats) -> Floats:
    """Each row's squared Mahalanobis distance."""
    spread = np.sqrt(np.where(np.diag(covariance) > 0, np.diag(covariance), np.inf))
    scaled = (terms - mean) / spread
    inverse = np.linalg.pinv(covariance / spread / spread[:, None], rcond=1e-9, hermitian=True)
    squares: Floats = (scaled @ inverse * scaled).sum(axis=1)
    return squares


def least_squares(fitting: Rows, rows: Rows) -> Reading:
    """The yardstick: ordinary coefficients alone, of the outcome or of each class's indicator."""
    design = Design(fitting.table.columns, reference=True)
    X = design.encode(fitting.table)
    complete = ~np.isnan(X).any(axis=1)
    X, y = X[complete], fitting.y[complete]
    outcomes = np.eye(len(fitting.classes))[y] if fitting.classes else y
    centre, spread = X.mean(axis=0), np.where(np.ptp(X, axis=0) > 0, X.std(axis=0), np.inf)
    slopes = np.linalg.lstsq((X - centre) / spread, outcomes - outcomes.mean(axis=0))[0]
    fitted = (design.encode(rows.table) - centre) / spread @ slopes + outcomes.mean(axis=0)
    if fitting.classes:
        return Reading(-_of_own_class(fitted, fitting.classes, rows)[:, None])
    return read_planes(fitted[:, None], np.array([0.5]), rows.y)


class _ReleasedFit(NamedTuple):
    """The summary's own moments and fit, or one model's, with the candidates that are in it."""

    mean: Floats
    covariance: Floats
    part: FitPart | None
    inside: Bools
    terms: Floats
    y: Floats


def _moments_and_coefficients(summary: Summary, rows: Rows) -> Readings:
    """The evidence of all a plan's models is taken together, since one file holds them."""
    every = np.ones(len(rows), bool)
    terms = Design(summary.columns).encode(rows.table)
    fits: dict[str | None, _ReleasedFit] = {
        None: _ReleasedFit(
            summary.moments.mean, np.diag(summary.moments.variance), None, every, terms, rows.y
        )
    }
    fits |= dict(_planned_fits(summary, rows))
    # Each model and quantile keeps its place, whichever of them a draw lacks.
    study = rows.study
    models: dict[str | None, tuple[float, ...]] = {None: ()}
    models |= {one.name: one.quantiles for one in (study.plan if study else ())}
    places = [(name, quantile) for name, quantiles in models.items() for quantile in quantiles]
    unusual, losses = (np.full((len(rows), len(one)), np.nan) for one in (models, places))
    distance = np.full(len(rows), np.nan)
    for name, (mean, covariance, part, inside, terms, y) in fits.items():
        squares = read_moments(terms, mean, covariance)
        unusual[inside, list(models).index(name)] = np.log1p(squares)
        if part is not None and len(part.quantiles) and len(y):
            planes = part.at_mean + (terms - mean)[:, part.terms] @ part.slopes.T
            loss, nearest = read_planes(planes, part.quantiles, y)
            for quantile, each in zip(part.quantiles, loss.T, strict=True):
                if (name, quantile) in places:
                    losses[inside, places.index((name, quantile))] = each
            # In the units of the study's outcome.
            unit = np.std(rows.y[inside]) / (np.std(y) or 1)
            distance[inside] = np.fmin(distance[inside], unit * nearest)
    readings = {MOMENTS: Reading(unusual)} if len(summary.moments.mean) else {}
    return readings | ({} if np.isnan(losses).all() else {COEFFICIENTS: Reading(losses, distance)})


def _planned_fits(summary: Summary, rows: Rows) -> Iterator[tuple[str | None, _ReleasedFit]]:
    for name, formula, _, where, *_ in rows.study.plan if rows.study else ():
        if (model := summary.models.get(name)) is None or formula.outcome is None:
            continue
        table = within_domains(formula, Design(model.columns).conformed(rows.table))
        effects = FormulaTerms(formula, model.columns, (*model.withheld, *model.adjusted))
        table = effects.table(table)
        terms, y = Design(model.terms).encode(table), with_outcome(rows, formula).y
        inside = in_subgroup(rows.table, where) & ~np.isnan(terms).any(axis=1) & ~np.isnan(y)
        inside &= ~formula.outcome.outside_domain(y)
        y = formula.outcome.transformed(y[inside])
        covariance = unpacked(model.covariance)
        yield name, _ReleasedFit(model.mean, covariance, model.fit, inside, terms[inside], y)


def _predictions(summary: Summary, rows: Rows) -> Readings:
    readings = {}
    given = None if rows.predictions is None else rows.predictions.values
    for name, (point, scale) in released_outputs(summary, rows.table, given).items():
        if summary.classes:
            share = np.maximum(_of_own_class(point, summary.classes, rows), 1e-12)
            reading = Reading(-np.log(share)[:, None])
        else:
            error = np.abs(rows.y - point)
            loss = error if scale is None else np.log(scale) + error / scale
            reading = Reading(loss[:, None], error)
        readings[f"{PREDICTIONS}: {name}"] = reading
    return readings


def _description(summary: Summary, rows: Rows) -> Readings:
    """A member fits the means, the centiles and the shares of each group that it is in."""
    if summary.description is None:
        return {}
    table = rows.table
    cells = {c.name: (v, c.levels) for c, v in zip(table.columns, table.values, strict=True)}
    losses, distance = np.zeros((len(rows), 3)), np.full(len(rows), np.inf)
    for group in summary.description.groups:
        inside = np.ones(len(rows), bool)
        if group.exposure:
            values, levels = cells[group.exposure]
            inside = values == (levels.index(group.level) if levels else int(group.level))
        described = [(*cells[name], one) for name, one in group.columns.items()]
        for values, levels, one in [*described, (rows.y, rows.classes, group.outcome)]:
            losses[inside] += _misfit(values[inside], levels, one, group.rows - one.empty)
        # Zero, and a value at several centiles, are those of many people.
        figures, times = np.unique(
            [group.outcome.mean or 0, *group.outcome.centiles], return_counts=True
        )
        for figure in figures[(times == 1) & (figures != 0) & bool(group.outcome.spread != 0)]:
            distance[inside] = np.minimum(distance, np.abs(rows.y - figure))[inside]
    return {DESCRIPTION: Reading(losses, None if summary.classes else distance)}


def _misfit(values: Any, levels: tuple[str, ...], one: Described, known: int) -> Floats:
    losses = np.zeros((len(values), 3))
    if one.spread:
        losses[:, 0] = np.log(one.spread) + 3 * np.log1p(
            ((values - one.mean) / one.spread) ** 2 / 5
        )
    if one.centiles:
        quantiles = np.arange(1, len(one.centiles) + 1) / (len(one.centiles) + 1)
        pinball = read_planes(np.array([one.centiles]), quantiles, values).loss
        losses[:, 1] = pinball.mean(axis=1) / (np.abs(values - np.median(values)).mean() or 1)
    if levels:
        counts = np.array([one.counts.get(level, 0) for level in levels])
        losses[:, 2] = -np.log((counts[values] + 1) / (known + 2))
    return losses


def _of_own_class(values: Floats, classes: tuple[str, ...], rows: Rows) -> Floats:
    own = recode(rows.y, match_levels(rows.classes, classes))
    return np.where(own >= 0, values[np.arange(len(rows)), own], np.nan)
