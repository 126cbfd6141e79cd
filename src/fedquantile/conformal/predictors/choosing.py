"""Choosing a regression's `Prior`, from the sources and from the target's pilot rows.

The pilot rows enter the regression's fit, but never calibrate. With too few of them to choose by,
everything comes from the sources.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.predictors.bands import FEWEST_TO_MEND, mend
from fedquantile.conformal.predictors.losses import (
    Huber,
    LogScale,
    choose_link,
    forward,
    standardising,
)
from fedquantile.conformal.predictors.ridge import (
    USERS_REACH,
    Features,
    Prior,
    SourceValues,
    averaged,
    direct_terms,
    fit_ridge,
)
from fedquantile.conformal.predictors.site_models import (
    fit_models,
    fit_scale,
    make_sample,
    skew_of,
    with_input,
    with_scale_inputs,
)
from fedquantile.conformal.predictors.smooth import Sample
from fedquantile.conformal.predictors.sources import Source, SourceModel, weights_of
from fedquantile.conformal.predictors.terms import PlanTerms, Terms, fit_terms, outcome_models
from fedquantile.disclosure.messages.conformal import MAX_SKEW, ConformalPart
from fedquantile.disclosure.messages.models import Link
from fedquantile.disclosure.rules import winsorised
from fedquantile.study.column import Column
from fedquantile.study.study import Study
from fedquantile.tables.design import Design
from fedquantile.tables.rows import Predictions
from fedquantile.tables.table import Table

# The fewest pilot rows with which to choose anything; to fit models; and to prefer their own link.
FEWEST_TO_CHOOSE, FEWEST_FOR_MODELS, _FEWEST_FOR_LINK = 5, 30, 100

# Prior variances of the coefficients: of a slope on a prediction of the outcome; of all the
# sources' differences together; and of all the columns that some source has, or that none has.
SLOPE_VARIANCE = 0.3
_OWN_VARIANCE = 0.1  # of a slope on the target's own models, which cannot be of another law
SOURCE_VARIANCE = 0.3
COLUMN_VARIANCES = 0.1, 0.3
# Averaged over sites, models of the errors overstate how these vary at another site.
SCALE_SLOPE, _SCORE_SLOPE = 0.8, 0.6
_USERS_WEIGHT = 0.3  # beside sources, until the rows say otherwise
_BETWEEN = 0.7  # the share of the sources' disagreement that is not the noise of their own fits
_MOST_PLAN_TERMS, _MOST_BENT_TERMS = 60, 12
_FIXED = 1e12  # a precision that holds a coefficient at zero


class PilotRows(NamedTuple):
    """The rows by which choices are made."""

    table: Table
    y: Floats
    units: Ints
    columns: tuple[Column, ...]
    seed: int
    users: Predictions | None = None  # of a user's model that has not seen them
    study: Study | None = None


class Modelled(NamedTuple):
    """What is modelled, and which of its parts may vary from row to row."""

    outcome: bool = True  # the outcome itself; or else a score around some predictor
    located: bool = True
    scaled: bool = True
    borrows_scale: bool = True
    magnitude: bool = False  # a score that is the size of an error, and has no location at all


class FittedPrior(NamedTuple):
    prior: Prior
    rows: Features  # of the pilot rows, from models that did not see them
    misfit: bool  # the pilot rows' errors are much larger than the sources expect


def fit_prior(
    pilot: PilotRows, sources: Sequence[Source], modelled: Modelled, few: bool
) -> FittedPrior:
    """A target with `few` rows in all is taken for one more source."""
    y, n, rng = pilot.y, len(pilot.y), np.random.default_rng(pilot.seed)
    terms = _terms(pilot, sources)
    X, probes = terms.encode(pilot.table), _probes(terms)
    link = _link(terms.filled(X), pilot, sources, modelled)
    z, weights, rows = forward(link, y), weights_of(sources), np.hstack([X, probes])
    models = tuple(SourceModel.of(source, terms.columns) for source in sources)
    both = averaged((one.location_and_scale(rows, link) for one in models), weights, rows.shape[1])
    said, probed = both.take(slice(n)), both.take(slice(n, None))
    slope = (1.0 if modelled.outcome else _SCORE_SLOPE) * bool(sources) * modelled.located
    users_weight = None
    if pilot.users is not None:
        slope, users_weight = 1.0, _USERS_WEIGHT if sources else 1.0
        said = said.with_users(forward(link, pilot.users.values, USERS_REACH), users_weight)
    left, chooses = z - slope * said.mean, n >= FEWEST_TO_CHOOSE or not sources
    level = float(winsorised(left, 1).mean()) if chooses and not modelled.magnitude else 0.0
    left -= level
    # A mean of n absolute errors, each over its expected size, has a spread of about 0.75 / √n.
    expected = np.exp(np.clip(said.log_scale, -30, 30))
    misfit = bool(sources and n) and bool(np.mean(np.abs(left) / expected) > 1 + 1.5 / np.sqrt(n))

    sample = make_sample(terms.filled(X), pilot.units, rng) if n >= FEWEST_FOR_MODELS else None
    smooth = trees = detail = None
    own: list[Floats] = []
    if sample is not None and modelled.located:
        inputs = with_input(sample, said.mean)
        smooth, trees, held_out = fit_models(inputs, left[None], Huber(), rng)
        own, left = list(held_out[:, 0]), left - held_out[:, 0].mean(axis=0)
        detail, mended = mend(inputs, left, Huber(), np.zeros(n))
        own, left = [values + mended for values in own], left - mended
    usual = float(probed.log_scale.mean())
    measured = not sources or sample is not None or (misfit and chooses)
    size = float(max(np.abs(left).mean(), 1e-9) if measured else np.exp(np.clip(usual, -20, 20)))
    scale_slope = SCALE_SLOPE * bool(sources) * modelled.scaled * modelled.borrows_scale
    known = np.zeros(terms.size, bool)
    for model in () if misfit else models:
        known[model.positions[model.positions >= 0]] = True
    precision = _precision(known[: direct_terms(terms)], len(own), weights, size, modelled)
    if users_weight is not None:
        variances = [SOURCE_VARIANCE] if sources else [SLOPE_VARIANCE, 1.0, 1.0]
        precision = np.append(precision, np.maximum((1.25 * size) ** 2 / np.array(variances), 1e-3))
    if sources and few:
        precision = _as_another_source(precision, probed, weights, size)
    prior = Prior(
        terms=terms,
        link=link,
        sources=models,
        weights=weights,
        slope=slope,
        level=level,
        smooth=smooth,
        trees=trees,
        detail=detail,
        scale_slope=scale_slope,
        scale_level=-scale_slope * usual,
        scale=None,
        gaps=np.zeros(len(X)),
        size=size,
        precision=precision,
        users_weight=users_weight,
        skew=float(np.clip(weights @ [model.skew for model in models], -MAX_SKEW, MAX_SKEW)),
    )
    logs = prior.scale_level + prior.scale_slope * said.log_scale
    if n >= FEWEST_TO_CHOOSE:
        prior, logs = _refined(prior, prior.assemble(X, said, own, logs), y, logs, sample, modelled)
    if modelled.located:
        prior = replace(prior, gaps=_gaps(prior.offset_of(probes, probed), terms, size))
    return FittedPrior(prior, prior.assemble(X, said, own, logs), misfit)


def _terms(pilot: PilotRows, sources: Sequence[Source]) -> Terms:
    if (plan := PlanTerms.of(pilot.study)) is None:
        return fit_terms(pilot.table, pilot.columns, sources)
    table = plan.added(pilot.table)
    more = table.columns[len(pilot.table.columns) :][:_MOST_PLAN_TERMS]
    return replace(fit_terms(table, (*pilot.columns, *more), sources), plan=plan if more else None)


def _as_another_source(
    precision: Floats, said: SourceValues, weights: Floats, size: float
) -> Floats:
    """The precision under which the target lies as far from the sources' mean as they do."""
    noise, own = (1.25 * size) ** 2, float(weights @ weights)
    between = noise / 2  # one source shows no difference
    if len(weights) > 1:
        found = weights @ np.square(said.contrasts[:-1]).mean(axis=1) * (1 + own) / (1 - own)
        between = _BETWEEN * found + noise / len(weights) ** 2
    return np.append(noise / between, precision[1:] / min(between, 1))


def _refined(
    prior: Prior, rows: Features, y: Floats, logs: Floats, sample: Sample | None, modelled: Modelled
) -> tuple[Prior, Floats]:
    """With the scale and the skew that the pilot rows suggest.

    `logs` are their log scales, and so is the second result.
    """
    residuals, scale, detail = prior.residuals(rows, y), None, None
    errors = fit_ridge(rows, residuals, prior.precision).held_out() * rows.scale
    errors /= np.abs(errors).mean() + 1e-300
    if sample is not None and modelled.scaled:
        scale, held_out = fit_scale(with_scale_inputs(sample, rows.offset), errors, logs[None])
        logs = logs + held_out[0]
        sizes = np.abs(errors) + 0.02
        detail, mended = mend(with_scale_inputs(sample, rows.offset), sizes, LogScale(), logs)
        logs = logs + mended
    share = len(y) / (len(y) + (300 if prior.sources else 30))
    skew = prior.skew + share * (skew_of(errors * np.exp(-logs)) - prior.skew)
    return replace(prior, scale=scale, scale_detail=detail, skew=skew), logs


def _link(X: Floats, pilot: PilotRows, sources: Sequence[Source], modelled: Modelled) -> Link:
    y, parts = pilot.y, [source.part for source in sources]
    if modelled.outcome:
        sides = [one.formula.outcome for one in outcome_models(pilot.study)]
        logged = any(step.function[:3] == "log" for side in sides if side for step in side.steps)
        if logged and len(y) >= FEWEST_TO_CHOOSE and (y > 0).any():
            # Above its bend the link is a logarithm. Below, it takes the zeros of log(y + 1).
            bend = winsorised(y[y > 0], 3).min() if y.min() <= 0 else 0.0
            least = 1e-3 * float(np.abs(y).mean())
            return standardising(winsorised(y, 1), float(f"{max(bend, least):.1g}"))
        links = [part.link for part in parts if not isinstance(part, ConformalPart) and part.link]
        if links and len(y) < _FEWEST_FOR_LINK:
            links.sort(key=lambda link: (link.bend or np.inf, link.spread))
            return links[(len(links) - 1) // 2]
        if len(y) >= FEWEST_TO_MEND and len(X) <= _MOST_BENT_TERMS:
            # With straight lines alone, a link would be chosen to straighten the curves.
            ends = np.quantile(X, [0.1, 0.3, 0.5, 0.7, 0.9], axis=1)
            X = np.vstack([X, *(np.minimum(X, end[:, None]) for end in ends)])
        return choose_link(X, y, winsorised(y, 1))
    if len(y) < FEWEST_TO_CHOOSE and parts:
        sizes = [part.size for part in parts if isinstance(part, ConformalPart)]
        return Link(0.0, float(np.clip(np.median(sizes), 1e-80, 1e80)))
    pulled = winsorised(y, 1)
    return standardising(np.append(pulled, -pulled) if modelled.magnitude else pulled)


def _probes(terms: Terms) -> Floats:
    """The centre, moved one spread up each term in turn, and then down; and the centre itself."""
    moves = np.diag(terms.spread)
    return terms.centre[:, None] + np.hstack([moves, -moves, np.zeros((len(moves), 1))])


def _precision(known: Bools, own: int, weights: Floats, size: float, modelled: Modelled) -> Floats:
    """In the order of the features. Some source has the `known` terms."""
    noise = (1.25 * size) ** 2
    shared, new = COLUMN_VARIANCES
    columns = np.where(known, shared / max(len(known), 1), new / max((~known).sum(), 1))
    # Between the errors' variance, which suits sources that are right, and the outcome's, 1.
    variances = [columns * np.sqrt(noise), np.full(own, _OWN_VARIANCE)]
    if len(weights):
        variances += [np.array([SLOPE_VARIANCE, *SOURCE_VARIANCE * weights, SOURCE_VARIANCE])]
    precision = noise / (np.concatenate(variances) * modelled.located + noise / _FIXED)
    return np.append(_FIXED * modelled.magnitude, np.maximum(precision, 1e-3))


def _gaps(probed: Floats, terms: Terms, size: float) -> Floats:
    """For each column, at its first term: the variance of its effect, over that of the errors."""
    up, down = probed[:-1].reshape(2, -1)
    effects, gaps = np.square((up - down) / 2 / (1.25 * size)), np.zeros(len(terms.centre))
    for place in Design(terms.columns).places:
        if place.start not in terms.flagged:
            gaps[place.start] = min(effects[place].mean(), 1e6)
    return gaps
