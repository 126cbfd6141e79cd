"""A distribution function for each row, as a strictly rising broken line on the log-odds scale.

Arrays are (nodes, rows). Only elementwise arithmetic is used, so that a row's result has the same
bits in any batch. Two curves are joined by the tilted aggregate of Min et al. (2025):

    F_agg(s | x) = [F(s | x) + w ∫_{t ≤ s} r(x, t) dF_mix(t | x)] / (1 + w r(x)),
    r(x) = ∫ r(x, t) dF_mix(t | x).

F is the target's own estimate, F_mix the sources' and r the density ratio. The paper has w = 1.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from fedquantile.arrays import Floats

_UPPER_LOGITS = np.array([0.7, 1.4, 2.2, 2.95, 3.7, 4.6, 5.8, 7.5])
LOGITS = np.concatenate([-_UPPER_LOGITS[::-1], [0.0], _UPPER_LOGITS])
PROBABILITIES: Floats = expit(LOGITS)
TABLE_NODES = 41
_MOST_RANKS = 20_000
_EPS = np.finfo(float).eps
MAX_LOG_RATIO = 4.0
_MAX_LOGIT = 200.0  # its exponential, squared, is still finite


class Curve(NamedTuple):
    """logit F(s | x) at some scores s. It goes on rising, in a straight line, beyond both ends."""

    scores: Floats
    logits: Floats

    def at(self, scores: Floats) -> Floats:
        """The log-odds at (m, rows) scores."""
        return _interpolate(scores, self.scores, self.logits)

    def inverse(self, logits: Floats, *, outward: int | Floats = 0) -> Floats:
        """The scores at (m, rows) finite log-odds.

        With `outward` = 1 the result is no less than any score that `at` maps to those log-odds
        or lower, whatever was rounded on the way; −1 is the mirror image. It may be (m, 1).
        """
        scores = _interpolate(logits + outward * 1e-10 * (1 + np.abs(logits)), *self[::-1])
        reach = np.abs(self.scores[0]) + np.abs(self.scores[-1]) + np.abs(scores)
        return scores + outward * 8 * _EPS * reach


def curve_through(quantiles: Floats, unit: float) -> Curve:
    """The curve through each row's quantiles at `PROBABILITIES`, with crossings and ties mended.

    `unit` is the scores' typical size.
    """
    scores = np.array(quantiles.T, dtype=float, order="C")
    if (scores[1:] < scores[:-1]).any():
        scores.sort(axis=0)
    gap = 1e-4 * (scores[-1] - scores[0]) + 1e-6 * unit
    draw_apart(scores, gap)
    return Curve(scores, np.repeat(LOGITS[:, None], scores.shape[1], axis=1))


def tabulate(values: Floats) -> Floats:
    """(2, nodes): some quantiles of the values, and the log-odds that a further one is below each.

    The quantiles are means of neighbouring ranks, rounded, so that none is a row's own value.
    """
    ordered, n = np.sort(values), len(values)
    positions = np.log(np.arange(1, n + 1) / np.arange(n, 0, -1))
    stride = n // _MOST_RANKS + 1
    ordered, positions = ordered[stride // 2 :: stride], positions[stride // 2 :: stride]
    nodes = np.linspace(-1, 1, TABLE_NODES) * max(positions[-1], 0.1)
    gaps = np.abs(positions - nodes[:, None])
    # Near a node the ranks are denser by p(1 − p), and their noise is smaller.
    widths = (0.5 / np.sqrt(n * expit(nodes) * expit(-nodes)))[:, None]
    weights = np.exp(-np.square(gaps / np.minimum(widths, 0.7)) / 2) + 1e-300
    weights *= 1 / (expit(positions) * expit(-positions))
    weights /= weights.sum(axis=1, keepdims=True)
    quantiles, logits = np.sort(weights @ ordered), np.sort(weights @ positions)
    step = np.ptp(quantiles) / 1024
    quantiles = np.rint(quantiles / step) * step if step > 0 else quantiles
    return np.stack([quantiles, logits])


def curve_of_table(table: Floats, rows: int) -> Curve:
    """The same curve for each of some rows, from `tabulate`."""
    scores, logits = table[:, :, None].copy()
    draw_apart(scores, 1e-7 * (scores[-1] - scores[0]) + 1e-100)
    draw_apart(logits, 1e-6)
    return Curve(np.repeat(scores, rows, axis=1), np.repeat(logits, rows, axis=1))


def draw_apart(ordered: Floats, gap: Floats | float = 0.0) -> None:
    """Make sorted nodes rise strictly, by at least `gap` and by more than rounding can undo."""
    gap = gap + 1e-13 * (np.abs(ordered[0]) + np.abs(ordered[-1]))
    for place, node in enumerate(ordered, start=-(len(ordered) // 2)):
        node += place * gap


def _interpolate(points: Floats, xs: Floats, ys: Floats) -> Floats:
    nodes, rows = xs.shape
    passed = np.zeros(points.shape, np.min_scalar_type(nodes))
    beyond = np.empty(points.shape, bool)
    for node in xs:
        passed += np.greater_equal(points, node, out=beyond).view(np.uint8)
    # The slope that follows each node. Past either end it is that of the whole half, since the
    # last segment alone may be a tie; the one before the first node comes last, at index −1.
    slopes, middle = np.empty((nodes + 1, rows)), nodes // 2
    ends = [*pairwise(range(nodes)), (nodes - 1, middle), (0, middle)]
    for (start, end), out in zip(ends, slopes, strict=True):
        np.divide(ys[end] - ys[start], xs[end] - xs[start], out=out)
    before, result = np.arange(-rows, 0), np.empty(points.shape)
    for j, (point, count) in enumerate(zip(points, passed, strict=True)):
        segment = count * np.int64(rows) + before
        start = np.maximum(segment, before + rows)
        x, y = xs.take(start, mode="clip"), ys.take(start, mode="clip")
        np.add(y, slopes.take(segment, mode="wrap") * (point - x), out=result[j, :])
    return result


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
