"""A primal-dual interior-point method (Portnoy and Koenker 1997; Mehrotra's corrector)."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fedquantile.arrays import Floats

_MAX_ITERATIONS = 500
_TO_BOUNDARY = 0.999
_TRY_VERTEX = 3e-3  # of the starting complementarity
_CONVERGED = 1e-13
_STRICTLY_INSIDE = 1e-8


class Optimum(NamedTuple):
    """Where the method stopped. Without a `dual` it diverged, or ran out of iterations."""

    step: Floats
    dual: Floats | None
    iterations: int


def interior_point(
    Z: Floats, r: Floats, tau: float, linear: Floats, scale: float, radius: float = np.inf
) -> Optimum:
    """Minimise Σ ρ_τ(r − Zᵀb) − linearᵀb, by way of max rᵀa : Za = −linear, τ−1 ≤ a ≤ τ.

    `Z` is (parameters, rows), `scale` the size of the residuals whose sign is in doubt, and a
    `b` beyond `radius` counts as divergence. `slack` holds a's distances to its two bounds and
    `parts` the residual's negative and positive parts; their products go to zero.
    """
    target = (1 - tau) * Z.sum(axis=1) - linear
    # Larger rows keep larger products, or they would cut every step short.
    sizes = np.sqrt(np.einsum("ij,ij->j", Z, Z) / len(Z))
    sizes = 0.5 * (sizes + sizes.sum() / len(sizes))
    slack, parts = _central_start(r, scale * sizes)
    shares, first_gap = sizes / (2 * sizes.sum()), 2 * scale * sizes.sum()
    step = np.zeros(len(Z))
    infeasible = 1.0
    for iteration in range(_MAX_ITERATIONS):
        products = slack * parts
        progress = products.sum() / first_gap
        if progress < _CONVERGED * 4 * tau * (1 - tau) and infeasible < 1e-11:
            return Optimum(step, slack[0] + (tau - 1), iteration)
        if not (progress > 1e-30 and step.dot(step) < radius * radius):
            break
        if _TRY_VERTEX > progress > 1e-9 and (vertex := _vertex(Z, r, tau, linear, slack)):
            return vertex._replace(iterations=iteration)
        move = _newton_move(Z, target, slack, parts, products, shares)
        if move is None:
            break
        slack *= move.slack
        parts *= move.parts
        step += move.step
        infeasible *= 1 - move.length
    return Optimum(step, None, iteration)


class _Move(NamedTuple):
    slack: Floats  # factors
    parts: Floats
    step: Floats
    length: float  # the share of the dual's infeasibility that it removes


def _central_start(r: Floats, scale: Floats) -> tuple[Floats, Floats]:
    """The point at which every product equals `scale`, and the parts differ by r."""
    larger = 0.5 * (np.hypot(r, 2 * scale) + np.abs(r))
    smaller = scale * (scale / larger)
    parts = np.where(r > 0, (smaller, larger), (larger, smaller)) + scale
    return scale / parts, parts


def _newton_move(
    Z: Floats, target: Floats, slack: Floats, parts: Floats, products: Floats, shares: Floats
) -> _Move | None:
    """One predictor and corrector. Changes are relative, which keeps tiny slacks accurate."""
    inverse = 1 / slack
    ratios = parts * inverse
    d = 1 / (ratios[0] + ratios[1])
    scaled = Z * d
    normal = scaled.dot(Z.T)
    # Where the optimum is not unique the matrix tends to a singular one.
    normal.ravel()[:: len(Z) + 1] *= 1 + 1e-13
    factor, failed = lapack.dpotrf(normal.T, 1, 0, 1)
    if failed:
        return None
    inverse *= d
    inverse[1] *= -1
    excess = Z.dot(slack[0]) - target

    pull = parts[1] - parts[0]
    step = lapack.dpotrs(factor, scaled.dot(pull) + excess, 1)[0]
    change = inverse * (pull - step.dot(Z))
    fall = 1 + change
    dual, primal = _length(-_least(change), 1), _length(_greatest(fall), 1)
    second_order = change * fall
    flat = products.ravel()
    gap, first = flat.sum(), flat.dot(change.ravel())
    predicted = gap + dual * first - primal * (gap + first + dual * flat.dot(second_order.ravel()))
    centre = min(1.0, max(predicted / gap, 0.0)) ** 3 * gap

    aim = centre * shares / products
    # A predictor that was cut short overstates the curvature.
    aim += second_order * min(1, 2 * min(dual, primal))
    aim -= 1
    pulls = parts * aim
    pull = pulls[0] - pulls[1]
    step = lapack.dpotrs(factor, scaled.dot(pull) + excess, 1)[0]
    change = inverse * (pull - step.dot(Z))
    aim -= change
    dual, primal = _length(-_least(change), _TO_BOUNDARY), _length(-_least(aim), _TO_BOUNDARY)
    return _Move(1 + dual * change, 1 + primal * aim, primal * step, dual)


def _vertex(Z: Floats, r: Floats, tau: float, linear: Floats, slack: Floats) -> Optimum | None:
    """The plane through the rows whose dual is furthest inside, if it is the one optimum."""
    basis = (slack[0] * slack[1]).argpartition(-len(Z))[-len(Z) :]
    factor, pivots, singular = lapack.dgetrf(Z.take(basis, axis=1))
    if singular:
        return None
    step = lapack.dgetrs(factor, pivots, r[basis], 1)[0]
    dual = tau - (r < step.dot(Z))
    dual[basis] = 0
    inside = -lapack.dgetrs(factor, pivots, Z.dot(dual) + linear)[0]
    if (
        not tau - 1 + _STRICTLY_INSIDE
        < _least(inside)
        <= _greatest(inside)
        < tau - _STRICTLY_INSIDE
    ):
        return None
    dual[basis] = inside
    return Optimum(step, dual, 0)


def _length(steepest_fall: float, share: float) -> float:
    return share / steepest_fall if steepest_fall > share else 1.0


# On short arrays argmin costs a third of min.
def _least(values: Floats) -> float:
    return float(values.item(values.argmin()))


def _greatest(values: Floats) -> float:
    return float(values.item(values.argmax()))
