"""How far to localize label sets.

A class's score takes only a few values at each row, so a location and a scale can describe its
middle well and its upper tail badly, and sets then grow for nothing. The fitted effects are
therefore cut to a fifth, unless the held-out rows bear out more.
"""

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.score_model.location_scale import LocationScaleFit
from fedquantile.conformal.score_model.shape import fit_shape
from fedquantile.release.messages.conformal import Additive, LocationScale

_STRENGTHS = (0.2, 0.5, 0.75, 1.0)
_LEVELS = np.array([0.85, 0.9, 0.95])
_SIZE_PRICE = 2.0  # sets 1% larger must cut the quantile loss by this many per cent
_HURDLE = 2.0  # over the root of the rows: about the noise in the comparison


def choose_strength(fit: LocationScaleFit, scores: Floats, candidates: Floats) -> float:
    """The share of the effects with the best held-out quantile loss, given its set size.

    `candidates` are the (n, classes) scores of every class, and `scores` those of the true ones.
    """
    costs = []
    for strength in _STRENGTHS:
        location, scale = _held_out(fit, strength)
        limits = location + scale * np.quantile((scores - location) / scale, _LEVELS)[:, None]
        excess = scores - limits
        loss = (excess * (_LEVELS[:, None] - (excess < 0))).mean()
        sizes = np.maximum((candidates <= limits[:, :, None]).sum(axis=2), 1)
        hurdle = _HURDLE * strength / np.sqrt(len(scores))
        costs.append(np.log(loss + 1e-12) + _SIZE_PRICE * np.log(sizes.mean()) + hurdle)
    return _STRENGTHS[int(np.argmin(costs))]


def restrained(fit: LocationScaleFit, scores: Floats, strength: float) -> LocationScaleFit:
    """The fit with `strength` times its effects, and the shape that goes with them."""
    location, scale = _held_out(fit, strength)
    model = LocationScale(
        _shrunk(fit.model.location, fit.location.mean(), strength),
        _shrunk(fit.model.log_scale, np.log(fit.scale).mean(), strength),
        fit_shape((scores - location) / scale),
    )
    return LocationScaleFit(model, location, scale, fit.parameters)


def _held_out(fit: LocationScaleFit, strength: float) -> tuple[Floats, Floats]:
    location, log_scale = (
        values.mean() + strength * (values - values.mean())
        for values in (fit.location, np.log(fit.scale))
    )
    return location, np.exp(log_scale)


def _shrunk(model: Additive, mean: float, strength: float) -> Additive:
    return Additive(float(mean + strength * (model.constant - mean)), strength * model.effects)
