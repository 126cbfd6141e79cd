"""Exact solvers for small problems: an interior point method, and the simplex if it stalls."""

import math
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fedquantile.arrays import Floats

_MAX_ITERATIONS = 500
_MAX_PROJECTIONS = 20
_TO_BOUNDARY = 0.999
_TRY_VERTEX = 3e-3  # of the starting complementarity
_CONVERGED = 1e-13
_FEASIBLE = 1e-12  # of the rows' summed sizes
_STRICTLY_INSIDE = 1e-8
_FAR = 1e7  # in units of `scale`; beyond it only a residual's sign matters
_TOLERANCES = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


class Optimum(NamedTuple):
    """Where the method stopped. Without a `dual` it diverged, or ran out of iterations."""

    step: Floats
    dual: Floats | None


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
    allowed, careful, negligible = np.inf, False, _FEASIBLE * sizes.sum()
    for _ in range(_MAX_ITERATIONS):
        products = slack * parts
        progress = products.sum() / first_gap
        excess = Z.dot(slack[0]) - target
        infeasibility = math.sqrt(excess.dot(excess))
        if progress < _CONVERGED * 4 * tau * (1 - tau) and infeasibility < 30 * negligible:
            return Optimum(step, slack[0] + (tau - 1))
        if not (progress > 1e-30 and step.dot(step) < radius * radius):
            break
        if progress < _TRY_VERTEX and (vertex := _vertex(Z, r, tau, linear, slack)):
            return vertex
        # Along an edge on which the loss is all but flat, Cholesky's errors undo feasibility.
        careful = careful or infeasibility > allowed + negligible
        if infeasibility < negligible:
            excess *= 0
        # Near the end, rounding errors would otherwise push the plane about in a set of optima.
        ridge = 1e-8 * sizes.sum() / scale if progress < 1e-6 else 0.0
        move = _newton_move(Z, _Iterate(slack, parts, products, excess), shares, ridge, careful)
        slack *= move.slack
        parts *= move.parts
        step += move.step
        allowed = infeasibility * (1 - 0.9 * move.length)
    return Optimum(step, None)


class _Iterate(NamedTuple):
    slack: Floats
    parts: Floats
    products: Floats
    excess: Floats  # by which the dual misses its equations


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


def _factor(Z: Floats, scaled: Floats, d: Floats, ridge: float, careful: bool) -> Floats:
    """The lower factor of Z diag(d) Zᵀ: by Cholesky with a ridge, or by QR with next to none."""
    if not careful:
        normal = scaled.dot(Z.T)
        diagonal = normal.ravel()[:: len(Z) + 1]
        diagonal += 1e-13 * diagonal + ridge
        factor, failed = lapack.dpotrf(normal.T, 1, 0, 1)
        if not failed:
            return factor
    roots = (Z * np.sqrt(d)).T
    floor = 1e-12 * np.abs(roots).max() * np.eye(len(Z))
    return np.transpose(np.linalg.qr(np.vstack([roots, floor]), mode="r"))


def _newton_move(Z: Floats, point: _Iterate, shares: Floats, ridge: float, careful: bool) -> _Move:
    """One predictor and corrector. Changes are relative, which keeps tiny slacks accurate."""
    slack, parts, products, excess = point
    inverse = 1 / slack
    ratios = parts * inverse
    d = 1 / (ratios[0] + ratios[1])
    scaled = Z * d
    factor = _factor(Z, scaled, d, ridge, careful)
    inverse *= d
    inverse[1] *= -1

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
    pull -= step.dot(Z)
    for _ in range(2 * careful):
        refinement = lapack.dpotrs(factor, scaled.dot(pull) + excess, 1)[0]
        pull -= refinement.dot(Z)
        step += refinement
    change = inverse * pull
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
    return Optimum(step, dual)


def least_squares(Z: Floats, r: Floats) -> Floats | None:
    """The b for which Zᵀb is nearest r, unless these rows leave a direction open."""
    factor = _firm_factor(Z)
    return None if factor is None else lapack.dpotrs(factor, Z.dot(r), 1)[0]


def inner_dual(Z: Floats, tau: float, linear: Floats) -> Floats | None:
    """An a strictly between τ − 1 and τ with Za = −linear, if alternating projections find one.

    The plane through these rows is then the one optimum.
    """
    if (factor := _firm_factor(Z)) is None:
        return None
    dual = np.full(Z.shape[1], tau - 0.5)
    for _ in range(_MAX_PROJECTIONS):
        dual -= lapack.dpotrs(factor, Z.dot(dual) + linear, 1)[0].dot(Z)
        if np.abs(dual - (tau - 0.5)).max() < 0.5 - _STRICTLY_INSIDE:
            return dual
        dual = dual.clip(tau - 0.98, tau - 0.02)
    return None


def _firm_factor(Z: Floats) -> Floats | None:
    gram = Z.dot(Z.T)
    factor, failed = lapack.dpotrf(gram, 1)
    return None if failed or factor.diagonal().min() ** 2 < 1e-6 * gram.max() else factor


def _length(steepest_fall: float, share: float) -> float:
    return share / steepest_fall if steepest_fall > share else 1.0


# On short arrays argmin costs a third of min.
def _least(values: Floats) -> float:
    return float(values.item(values.argmin()))


def _greatest(values: Floats) -> float:
    return float(values.item(values.argmax()))


def simplex(Z: Floats, r: Floats, tau: float, linear: Floats, scale: float) -> Optimum:
    """A corner of the optima of the problem that `interior_point` solves."""
    from scipy.optimize import linprog

    found = linprog(
        -(r / scale).clip(-_FAR, _FAR),
        A_eq=Z,
        b_eq=-linear,
        bounds=(tau - 1, tau),
        method="highs-ds",
        options={"presolve": False, **_TOLERANCES},
    )
    if not found.success:
        return Optimum(np.zeros(len(Z)), None)
    return Optimum(-scale * found.eqlin.marginals, found.x)
