"""The tilted aggregate of personalized federated conformal prediction (Min et al., 2025).

    F_agg(s | x) = [F(s | x) + w ∫_{t ≤ s} r(x, t) dF_mix(t | x)] / (1 + w r(x)),
    r(x) = ∫ r(x, t) dF_mix(t | x).

F is the target's own estimate, F_mix the sources' and r the density ratio. The paper has w = 1.
"""

from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.curves import PROBABILITIES, Curve, draw_apart

MAX_LOG_RATIO = 4.0
_MAX_LOGIT = 200.0  # its exponential, squared, is still finite


class Tilted(NamedTuple):
    """The sources' distribution once reweighted: normalised, and its mass r(x) before that."""

    curve: Curve
    mass: Floats


def tilt(
    mixture: Curve,
    log_ratio: Floats,
    probabilities: Floats = PROBABILITIES,
    bound: float = MAX_LOG_RATIO,
) -> Tilted:
    """∫_{t ≤ s} r dF_mix by the trapezoid rule, from (nodes, rows) log r at the mixture's nodes."""
    ratio = np.exp(np.clip(log_ratio, -bound, bound, order="C"))
    cells = np.concatenate([ratio[:1], (ratio[1:] + ratio[:-1]) / 2, ratio[-1:]])
    cells *= np.diff(probabilities, prepend=0, append=1)[:, None]
    # Each tail is summed from its own end, so that neither is lost by rounding to 1.
    below, above = _running_sum(cells)[:-1], _running_sum(cells[::-1])[-2::-1]
    return Tilted(Curve(mixture.scores, np.log(below / above)), below[0] + above[0])


def aggregate(own: Curve, tilted: Tilted, weight: float) -> Curve:
    """F_agg, exact at the nodes of both parts."""
    other = tilted.curve
    scores = np.concatenate([own.scores, other.scores])
    logits, mass = np.empty(scores.shape), weight * tilted.mass
    pairs = zip(
        [*own.logits, *own.at(other.scores)], [*other.at(own.scores), *other.logits], strict=True
    )
    for (own_logit, other_logit), out in zip(pairs, logits, strict=True):
        # With odds o = F / (1 − F), the mass above a node is 1 / (1 + o) and that below o times it.
        own_odds, other_odds = _odds(own_logit), _odds(other_logit)
        own_above, other_above = 1 + other_odds, (1 + own_odds) * mass
        below = own_odds * own_above + other_odds * other_above
        np.log(below / (own_above + other_above), out=out)
    # Both rise together, so sorting each alone keeps them paired.
    scores.sort(axis=0)
    logits.sort(axis=0)
    draw_apart(scores)
    draw_apart(logits, 1e-9)
    return Curve(scores, logits)


def _odds(logits: Floats) -> Floats:
    return np.exp(logits.clip(-_MAX_LOGIT, _MAX_LOGIT))


def _running_sum(cells: Floats) -> Floats:
    total = cells.copy()
    for node in range(1, len(total)):
        total[node] += total[node - 1]
    return total
