"""The default distribution of a score: location(x) + scale(x) · a draw of a learnt shape."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.protocols import ScoreFeatures
from fedquantile.conformal.score_model.additive import (
    AdditiveBasis,
    AdditiveFit,
    Priors,
    evaluate,
    fit_additive,
    flat,
)
from fedquantile.conformal.score_model.inputs import LOG_SCALE, ScoreInputs, pulled_in
from fedquantile.conformal.score_model.shape import fit_shape, place_shape, shape_quantiles
from fedquantile.release.messages.conformal import KNOTS, Additive, LocationScale

_FREE = 1e6
_LOCATION = Priors(
    0.005, 0.005, 0.005, 0.005, guide=0.25, constant=_FREE, least_noise=0, log_odds_against=4
)
# |error| / E|error| has a variance of 0.57 for normal errors, and more for heavier tails.
_SCALE = Priors(
    0.01, 0.01, 0.03, 0.01, guide=0.15, constant=_FREE, least_noise=0.6, log_odds_against=3
)
_CLEAR_PATTERN = 0.1  # the share of the held-out error that the location removes
_CENTRED_CONSTANT = 0.01
_MAX_LOG_SCALE = 4.0  # about its constant: the effects of a far-out row's inputs add up
_MAX_DEVIATION = 5.0  # in mean absolute deviations, when fitting location and scale


@dataclass(frozen=True)
class Form:
    """What is known of a score beforehand."""

    located: bool = True  # its location may depend on the inputs
    centred: bool = False  # its mean should be near zero
    magnitude: bool = False  # it is the size of an error


class Guide(NamedTuple):
    """The sources' effects and shape, which the target refits to its own location and scale."""

    location: Floats
    log_scale: Floats
    skew: float
    tail: float


class LocationScaleFit(NamedTuple):
    """A model, with each fitting row's location and scale as the other rows give them."""

    model: LocationScale
    location: Floats
    scale: Floats
    parameters: float

    def held_out_quantiles(self, probabilities: Floats) -> Floats:
        return _quantiles(self.model, self.location, self.scale, probabilities)


def quantiles(model: LocationScale, rows: ScoreFeatures, probabilities: Floats) -> Floats:
    """The (n, m) quantiles of the score."""
    scale = _scale(evaluate(model.log_scale, rows), model.log_scale.constant)
    return _quantiles(model, evaluate(model.location, rows), scale, probabilities)


def typical_size(scores: Floats, form: Form) -> float:
    """The scores' mean absolute deviation, from zero or their mean, with the extremes pulled in."""
    for values in (pulled_in(scores), scores):
        size = np.abs(values if form.centred or form.magnitude else values - values.mean()).mean()
        if size > 1e-12 * np.abs(values).max():
            return float(max(size, 1e-90))
    return 0.0


def fit_marginal(rows: ScoreFeatures, scores: Floats, form: Form) -> LocationScaleFit:
    """The distribution that ignores the inputs."""
    unit, centre = typical_size(scores, form) or 1.0, _centre(scores, form)
    shape = fit_shape(_tamed((scores - centre) / unit), centred=form.centred)
    model = LocationScale(flat(centre, rows), flat(np.log(unit), rows), shape)
    return LocationScaleFit(model, np.full(len(scores), centre), np.full(len(scores), unit), 1.0)


def fit_location_scale(
    inputs: ScoreInputs,
    basis: AdditiveBasis,
    scores: Floats,
    form: Form,
    *,
    guide: Guide | None = None,
    budget: float | None = None,
) -> LocationScaleFit:
    """Fit the location by ridge, the scale by a gamma model of its held-out errors, then the shape.

    A source gives a `budget`, the most effective degrees of freedom of the location and of the
    scale. Its effects are shrunk less than a target's, since weak ones add up over sources.
    """
    unit, centre = typical_size(scores, form), _centre(scores, form)
    if not unit:
        return fit_marginal(basis.rows, scores, form)
    values = (scores - centre) / unit
    location = AdditiveFit(flat(0, basis.rows), np.zeros(len(values)), 0.0)
    if form.located:
        location_guide = None if guide is None else guide.location / unit
        location = _fit_location(basis, values, form, location_guide, budget)
    errors = values - location.held_out
    log_scale = _fit_scale(
        basis, errors, _scale_guide(inputs, guide), _explained(values, location), budget
    )
    scale = _scale(log_scale.held_out, log_scale.model.constant)
    draws = _tamed(errors / scale)
    if guide is None:
        shape = fit_shape(draws, usual_skew=0.5 * form.magnitude, centred=form.centred)
    else:
        shape = place_shape(draws, guide.skew, guide.tail, centred=form.centred)
    model = LocationScale(
        Additive(float(centre + unit * location.model.constant), unit * location.model.effects),
        Additive(float(np.log(unit) + log_scale.model.constant), log_scale.model.effects),
        shape,
    )
    parameters = max(location.parameters, log_scale.parameters)
    return LocationScaleFit(model, centre + unit * location.held_out, unit * scale, parameters)


def _fit_location(
    basis: AdditiveBasis,
    values: Floats,
    form: Form,
    guide: Floats | None,
    budget: float | None,
) -> AdditiveFit:
    def huber(fitted: Floats) -> Floats:
        errors = values - fitted
        limit = _MAX_DEVIATION * np.abs(pulled_in(errors)).mean()
        return fitted + np.clip(errors, -limit, limit)

    priors = _LOCATION._replace(constant=_CENTRED_CONSTANT) if form.centred else _LOCATION
    if budget is not None:
        return fit_additive(basis, huber, _open(priors), guide=guide, budget=budget)
    fit = fit_additive(basis, huber, priors, guide=guide)
    if _explained(values, fit) > _CLEAR_PATTERN:
        fit = fit_additive(basis, huber, _open(priors), guide=guide)
    return fit


def _open(priors: Priors) -> Priors:
    """Weaken the prior when the columns are known to have effects."""
    return priors._replace(start=10.0, log_odds_against=-np.inf)


def _explained(values: Floats, location: AdditiveFit) -> float:
    return max(1 - float(np.abs(values - location.held_out).sum() / np.abs(values).sum()), 0.0)


def _fit_scale(
    basis: AdditiveBasis, errors: Floats, guide: Floats, explained: float, budget: float | None
) -> AdditiveFit:
    """log E|error|, by Fisher scoring: the working response is η + |error| / e^η − 1."""
    unit = float(np.abs(pulled_in(errors)).mean() or np.abs(errors).mean() or 1.0)
    # The floor keeps exact zeros from driving the scale to nothing.
    sizes = np.maximum(np.abs(errors) / unit, 0.02)

    def working(fitted: Floats) -> Floats:
        fitted = np.clip(fitted, -_MAX_LOG_SCALE, _MAX_LOG_SCALE)
        return fitted + np.minimum(sizes * np.exp(-fitted), _MAX_DEVIATION) - 1

    if budget is None:
        fit = fit_additive(basis, working, _scale_priors(explained), guide=guide)
    else:
        fit = fit_additive(basis, working, _open(_SCALE), guide=guide, budget=budget)
    model = Additive(float(fit.model.constant + np.log(unit)), fit.model.effects)
    held_out = np.clip(fit.held_out, -_MAX_LOG_SCALE, _MAX_LOG_SCALE)
    return AdditiveFit(model, held_out + np.log(unit), fit.parameters)


def _scale_priors(explained: float) -> Priors:
    """Where the predictor left a pattern in the errors' mean, their size is seldom even."""
    return _SCALE._replace(
        straight=_SCALE.straight * (1 + 40 * explained),
        curved=_SCALE.curved * (1 + 40 * explained),
        start=1 + 10 * explained,
        log_odds_against=_SCALE.log_odds_against - 25 * explained,
    )


def _scale_guide(inputs: ScoreInputs, guide: Guide | None) -> Floats:
    """The sources' effects, except that a predictor's own scale is believed as it stands."""
    effects = (
        np.zeros((len(inputs.centre), len(KNOTS))) if guide is None else guide.log_scale.copy()
    )
    if LOG_SCALE in inputs.derived:
        j = inputs.n_terms + inputs.derived.index(LOG_SCALE)
        effects[j] = min(inputs.spread[j], 2.0) * KNOTS
    return effects


def _centre(scores: Floats, form: Form) -> float:
    return 0.0 if form.centred or form.magnitude else float(pulled_in(scores).mean())


def _tamed(draws: Floats) -> Floats:
    """Clip gross outliers only: the tails are what the shape is for."""
    pulled = pulled_in(draws)
    middle = pulled.mean()
    reach = 8 * (np.abs(pulled - middle).mean() or 1.0)
    return np.clip(draws, middle - reach, middle + reach)


def _scale(log_scale: Floats, constant: float) -> Floats:
    return np.exp(np.clip(log_scale, constant - _MAX_LOG_SCALE, constant + _MAX_LOG_SCALE))


def _quantiles(
    model: LocationScale, location: Floats, scale: Floats, probabilities: Floats
) -> Floats:
    return (location + shape_quantiles(model.shape, probabilities)[:, None] * scale).T
