"""Choosing a regression's `Prior`, from the sources and from the target's pilot rows.

The pilot rows enter the layer's fit, but never calibrate. With too few of them to choose by,
everything comes from the sources.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.data.design import Design
from fedquantile.data.study import Column
from fedquantile.data.table import Table
from fedquantile.predictor.fixed_point import GRID
from fedquantile.predictor.layer import fit_ridge
from fedquantile.predictor.link import choose_link, forward, standardising
from fedquantile.predictor.losses import Huber
from fedquantile.predictor.prior import Features, Prior, SourceValues, averaged, layer_terms
from fedquantile.predictor.site_models import (
    fit_models,
    fit_scale,
    make_sample,
    skew_of,
    with_input,
)
from fedquantile.predictor.smooth import Sample
from fedquantile.predictor.sources import Source, SourceModel, weights_of
from fedquantile.predictor.terms import Terms, encoded, fit_terms
from fedquantile.release.messages.conformal import ConformalPart
from fedquantile.release.messages.models import Link
from fedquantile.release.rules import winsorised

# The fewest pilot rows with which to choose anything; to fit models of the outcome, and of the
# errors' size; and to prefer the target's own link.
FEWEST_TO_CHOOSE = 5
FEWEST_FOR_MODELS = 30
FEWEST_FOR_SCALE = 30
FEWEST_FOR_LINK = 100
OWN_TREES = True

# Prior variances of the layer's coefficients. A slope is on a prediction of the outcome. The other
# two are for all the columns and all the sources together.
SLOPE_VARIANCE = 0.09
COLUMN_VARIANCE = 0.1  # over the errors' variance
NEW_VARIANCE = 0.3  # the same, for those that no source has
SOURCE_VARIANCE = 0.5
FAMILY_VARIANCE = 0.25
OWN_VARIANCE = 0.09
SCALE_SLOPE = 1.0
SCALE_DOUBT = 0.3
SKEW = 1.0
HYPER = 1.5
GAPS = True
SCORE_SLOPE = 0.6
_FIXED = 1e12  # a precision that holds a coefficient at zero


class PilotRows(NamedTuple):
    """The rows by which choices are made."""

    table: Table
    y: Floats
    units: Ints
    columns: tuple[Column, ...]
    seed: int


class Form(NamedTuple):
    """What is modelled, and which of its parts may vary from row to row."""

    outcome: bool = True  # the outcome itself; or else a score around some predictor
    located: bool = True
    scaled: bool = True
    borrows_scale: bool = True
    magnitude: bool = False  # a score that is the size of an error, and has no location at all


class FittedPrior(NamedTuple):
    prior: Prior
    rows: Features  # of the pilot rows, from models that did not see them
    weights: dict[str, float]  # of the sources


def fit_prior(pilot: PilotRows, sources: Sequence[Source], form: Form) -> FittedPrior:
    y, n, rng = pilot.y, len(pilot.y), np.random.default_rng(pilot.seed)
    terms = fit_terms(pilot.table, pilot.columns, sources)
    X, probes = encoded(pilot.table, terms.columns), _probes(terms)
    link = _link(terms.filled(X), y, sources, form)
    z = forward(link, y)
    models = [SourceModel.of(source, terms.columns) for source in sources]
    values = [model.location_and_scale(np.hstack([X, probes]), link) for model in models]
    weights = weights_of(sources, np.array([_loss(z, *one, form) for one in values]), n)
    used = np.flatnonzero(weights).tolist()
    both = averaged((values[j] for j in used), weights[used], n + probes.shape[1])
    said, probed = both.take(slice(n)), both.take(slice(n, None))
    chooses, usual = n >= FEWEST_TO_CHOOSE, float(probed.log_scale.mean())

    slope = _slope(said.mean, z, form) if sources and form.located else 0.0
    left = z - slope * said.mean
    level = float(winsorised(left, 1).mean()) if chooses and not form.magnitude else 0.0
    sample = make_sample(terms.filled(X), pilot.units, rng) if n >= FEWEST_FOR_MODELS else None
    smooth = trees = None
    own: list[Floats] = []
    if sample is not None and form.located:
        inputs = with_input(sample, said.mean)
        smooth, trees, held_out = fit_models(
            inputs, left[None] - level, Huber(), rng, trees=OWN_TREES
        )
        own = list(held_out[:, 0])
    errors = left - level - (np.mean(own, axis=0) if own else 0)
    size = (
        max(np.abs(errors).mean(), 1e-9)
        if chooses or not sources
        else np.exp(np.clip(usual, -20, 20))
    )
    scale_slope = SCALE_SLOPE * bool(sources) * form.scaled * form.borrows_scale
    known = np.zeros(terms.size, bool)
    for j in used:
        known[models[j].positions[models[j].positions >= 0]] = True
    prior = Prior(
        terms=terms,
        link=link,
        sources=tuple(models[j] for j in used),
        weights=weights[used],
        slope=slope,
        level=level,
        smooth=smooth,
        trees=trees,
        scale_slope=scale_slope,
        scale_level=-scale_slope * usual,
        scale=None,
        gaps=np.zeros(len(X)),
        size=float(size),
        precision=_precision(
            known[: layer_terms(terms)], len(own), weights[used], float(size), form
        ),
        skew=SKEW * float(np.clip(weights @ [model.skew for model in models], -1.5, 1.5)),
    )
    logs = prior.scale_level + prior.scale_slope * said.log_scale
    if chooses:
        prior, logs = _refined(prior, X, y, said, own, sample, form)
    if form.located and GAPS:
        prior = replace(prior, gaps=_gaps(prior.features_of(probes, probed).offset, terms, size))
    shares = {sources[j].site: float(weights[j]) for j in used}
    return FittedPrior(prior, prior.assemble(X, said, own, logs), shares)


def _refined(
    prior: Prior,
    X: Floats,
    y: Floats,
    said: SourceValues,
    own: list[Floats],
    sample: Sample | None,
    form: Form,
) -> tuple[Prior, Floats]:
    """The prior with the columns' variance, the scale and the skew that the pilot rows suggest.

    The second result is their log scale.
    """
    rows = prior.assemble(X, said, own, prior.scale_level + prior.scale_slope * said.log_scale)
    residuals, n = prior.residuals(rows, y), len(y)
    precision = _column_precision(prior, rows, residuals) if form.located else prior.precision
    fit = fit_ridge(rows, residuals, precision)
    errors = fit.errors / fit.spare * rows.scale
    errors /= np.abs(errors).mean() + 1e-300
    centre = float(said.log_scale.mean())
    slope = _scale_slope(said.log_scale - centre, errors) if prior.scale_slope else 0.0
    logs, scale = slope * (said.log_scale - centre), None
    if sample is not None and form.scaled and n >= FEWEST_FOR_SCALE:
        scale, held_out = fit_scale(with_input(sample, rows.offset), errors, logs[None])
        logs = logs + held_out[0]
    share = n / (n + (300 if prior.sources else 30))
    skew = prior.skew + share * (SKEW * skew_of(errors * np.exp(-logs)) - prior.skew)
    changes = {"scale_slope": slope, "scale_level": -slope * centre, "scale": scale, "skew": skew}
    return replace(prior, precision=precision, **changes), logs


def _link(X: Floats, y: Floats, sources: Sequence[Source], form: Form) -> Link:
    parts = [source.part for source in sources]
    if form.outcome:
        links = [part.link for part in parts if not isinstance(part, ConformalPart) and part.link]
        if links and len(y) < FEWEST_FOR_LINK:
            links.sort(key=lambda link: (link.bend or np.inf, link.spread))
            return links[(len(links) - 1) // 2]
        return choose_link(X, y, winsorised(y, 1))
    if len(y) < FEWEST_TO_CHOOSE and parts:
        sizes = [part.size for part in parts if isinstance(part, ConformalPart)]
        return Link(0.0, float(np.clip(np.median(sizes), 1e-80, 1e80)))
    pulled = winsorised(y, 1)
    return standardising(np.append(pulled, -pulled) if form.magnitude else pulled)


def _loss(z: Floats, locations: Floats, logs: Floats, form: Form) -> float:
    """A source's on the pilot rows, at its best level."""
    if (n := len(z)) < FEWEST_TO_CHOOSE:
        return 1.0
    errors = z - locations[:, :n].mean(axis=0) * (1 if form.outcome else SCORE_SLOPE * form.located)
    errors = np.abs(errors if form.magnitude else errors - errors.mean())
    if not form.outcome:
        errors *= np.exp(-np.clip(logs[:n] - logs[:n].mean(), -3, 3))
    return float(np.mean(errors**1.5))


def _probes(terms: Terms) -> Floats:
    """The centre, moved one spread up each term in turn, and then down; and the centre itself."""
    moves = np.diag(terms.spread)
    return terms.centre[:, None] + np.hstack([moves, -moves, np.zeros((len(moves), 1))])


def _slope(said: Floats, z: Floats, form: Form) -> float:
    """The posterior mean of the slope on the sources' mean, with a prior spread of a half."""
    usual = 1.0 if form.outcome else SCORE_SLOPE
    if len(z) < FEWEST_TO_CHOOSE:
        return usual
    x, y = said - said.mean(), winsorised(z, 1) - winsorised(z, 1).mean()
    weight = 4 * min(np.var(y - usual * x), np.var(y)) + 1e-12
    return float(np.clip((x @ y + usual * weight) / (x @ x + weight), 0, 3))


def _precision(known: Bools, own: int, weights: Floats, size: float, form: Form) -> Floats:
    """In the order of the features. Some source has the `known` terms."""
    noise = (1.25 * size) ** 2
    columns = np.where(
        known, COLUMN_VARIANCE / max(len(known), 1), NEW_VARIANCE / max((~known).sum(), 1)
    )
    variances = [columns * noise, np.full(own, OWN_VARIANCE)]
    if len(weights):
        variances += [np.array([SLOPE_VARIANCE, *SOURCE_VARIANCE * weights, FAMILY_VARIANCE])]
    precision = noise / (np.concatenate(variances) * form.located + noise / _FIXED)
    return np.append(_FIXED * form.magnitude, np.maximum(precision, 1e-3))


def _scale_slope(logs: Floats, errors: Floats) -> float:
    """The posterior mean of the slope on the sources' log scale, under Laplace's likelihood."""
    slopes = np.linspace(0, 1.6, 17)
    sizes = np.abs(errors) * np.exp(-np.clip(slopes[:, None] * logs, -3, 3))
    evidence = -len(errors) * np.log(np.minimum(sizes, 6).mean(axis=1) + 1e-9) / 0.7
    evidence -= np.square((slopes - SCALE_SLOPE) / SCALE_DOUBT) / 2
    return float(np.average(slopes, weights=np.exp(evidence - evidence.max())))


def _column_precision(prior: Prior, rows: Features, residuals: Floats) -> Floats:
    """The precisions, with the columns' moved by the pilot rows' marginal likelihood."""
    design, values = rows.steps / GRID / rows.scale, residuals / rows.scale
    logs = np.arange(-2.0, 13, 2)
    moved = np.zeros(len(design))
    moved[1 : 1 + layer_terms(prior.terms)] = 1
    precisions = prior.precision * np.exp(-logs[:, None] * moved)
    matrices = design @ design.T + precisions[:, None] * np.eye(len(design))
    pull, total = design @ values, values @ values
    left = np.maximum(total - np.linalg.solve(matrices, pull) @ pull, 1e-12 * total + 1e-300)
    evidence = np.log(precisions[:, 1:]).sum(axis=1) - np.linalg.slogdet(matrices)[1]
    evidence = (evidence - (len(values) - 1) * np.log(left)) / 2 - np.abs(logs) / HYPER
    best = np.average(logs, weights=np.exp(evidence - evidence.max()))
    precision: Floats = prior.precision * np.exp(-best * moved)
    return precision


def _gaps(probed: Floats, terms: Terms, size: float) -> Floats:
    """For each column, at its first term: the variance of its effect, over that of the errors."""
    up, down = probed[:-1].reshape(2, -1)
    effects, gaps = np.square((up - down) / 2 / (1.25 * size)), np.zeros(len(terms.centre))
    for place in Design(terms.columns).places:
        if place.start not in terms.flagged:
            gaps[place.start] = min(effects[place].mean(), 1e6)
    return gaps
