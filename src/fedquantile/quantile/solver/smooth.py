"""Newton steps on a smoothed check loss. They only guide the exact method, so float32 will do."""

from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import lapack

from fedquantile.arrays import Floats

_MAX_STEPS = 25
_RIDGE = 1e-3  # of the mean curvature, for directions that no row in the window informs
_NARROWEST = 1e-3  # of a large residual
_FAR = 1e12  # in units of `scale`; beyond it only a residual's sign matters


class RowBlocks(NamedTuple):
    """Rows in float32, with each one's reach: how far its fitted value moves with the plane."""

    Z: Any  # (parameters, rows)
    reach: Any  # ‖z‖ / √parameters
    weights: Any  # None for all ones


class Guess(NamedTuple):
    """A step towards the optimum, and the residuals after it, divided by their rows' reach."""

    step: Floats
    distances: Any
    width: float  # of the window on those distances, to one side
    settled: bool


def as_rows(Z: Any, weights: Floats | None) -> RowBlocks:
    reach = np.sqrt(np.einsum("ij,ij->j", Z, Z) / len(Z))
    return RowBlocks(Z, reach, None if weights is None else weights.astype(np.float32))


def smooth_fit(
    rows: RowBlocks,
    r: Floats,
    tau: float,
    *,
    window: int,
    tolerance: float,
    grain: float,
    linear: Floats | None = None,
    radius: float = np.inf,
) -> Guess:
    """Approach the minimum of Σ w ρ_τ(r − Zᵀb) − linearᵀb, with ρ rounded near zero.

    The rounding covers the `window` nearest rows, and at least `grain`. It stops once a step is
    below `tolerance` window widths, or the steps leave `radius`.
    """
    Z, reach, weights = rows
    total = np.zeros(len(Z))
    distances = r / reach
    # Without a floor, the window would close in on a block of tied rows for ever.
    grain = max(grain, _NARROWEST * _nearest(distances[::7], len(r) // 8))
    scale = max(_nearest(distances, window), grain)
    distances = (distances / scale).clip(-_FAR, _FAR).astype(np.float32)
    width, settled = 1.0, False
    for _ in range(_MAX_STEPS):
        score = _score(distances, width, tau, weights)
        gradient = Z.dot(score) if linear is None else Z.dot(score) + linear
        step = _newton_step(rows, distances, width, gradient)
        move = step.astype(np.float32).dot(Z)
        length = _line_search(rows, distances, width, tau, move, score, float(gradient.dot(step)))
        distances -= move * (length / reach)
        total += (length * scale) * step
        settled = max(length, 1) ** 2 * step.dot(step) < (tolerance * width) ** 2
        if settled or total.dot(total) > radius * radius:
            break
        width = max(_nearest(distances, window), 0.1 * width, grain / scale)
    return Guess(total, distances * np.float64(scale), width * scale, settled)


def _nearest(distances: Any, count: int) -> float:
    sizes = np.abs(distances)
    count = min(count, len(sizes) - 1)
    sizes.partition(count)
    return float(sizes[count])


def _score(distances: Any, width: float, tau: float, weights: Any) -> Any:
    score = distances * (0.5 / width)
    np.minimum(np.maximum(score, -0.5, out=score), 0.5, out=score)
    score += tau - 0.5
    return score if weights is None else score * weights


def _newton_step(rows: RowBlocks, distances: Any, width: float, gradient: Any) -> Floats:
    inside = (np.abs(distances) <= width * 1.0001).nonzero()[0]
    near = rows.Z.take(inside, axis=1)
    curvature = (1 if rows.weights is None else rows.weights[inside]) / rows.reach[inside]
    hessian = (near * curvature).dot(near.T).astype(float)
    diagonal = hessian.ravel()[:: len(hessian) + 1]
    diagonal += _RIDGE * diagonal.sum() / len(hessian) + 1e-30
    step: Floats = lapack.dposv(hessian.T, gradient * (2 * width), 1, 1)[1]
    return step


def _line_search(
    rows: RowBlocks, distances: Any, width: float, tau: float, move: Any, score: Any, descent: float
) -> float:
    """A length at which the loss's slope along the move is at most half what it was."""
    shift = move / rows.reach
    short, long, at_short, at_long, length = 0.0, np.inf, descent, 0.0, 1.0
    for _ in range(12):
        moved = _score(distances - length * shift, width, tau, rows.weights)
        left = descent + float(move.dot(moved - score))
        if abs(left) <= 0.5 * descent:
            break
        if left > 0:
            short, at_short = length, left
        else:
            long, at_long = length, left
        if long < np.inf:
            share = at_short / (at_short - at_long)
            length = short + (long - short) * min(max(share, 0.1), 0.9)
        elif length < 30:
            length *= 3
        else:
            break
    return length
