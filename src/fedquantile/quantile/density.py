"""The residuals' density at a quantile, by the rules of R's `quantreg`."""

import math

import numpy as np
from scipy.special import ndtri

from fedquantile.arrays import Bools, Floats
from fedquantile.quantile.solver.exact import solve

_Z_95 = 1.959963984540054
_FLAT = 1e-9

_NEARLY_NONE = 0.15  # of the rows on the outer side of the fit
_LEAST_WINDOW = 4  # rows on each side of the fit


def normal_density(values: Floats) -> Floats:
    density: Floats = np.exp(-0.5 * np.square(np.clip(values, -37, 37))) / np.sqrt(2 * np.pi)
    return density


def hall_sheather(n: float, tau: float) -> float:
    """Hall and Sheather's bandwidth: (1.5 z² φ(q)² / (n (2q² + 1)))^⅓, q = Φ⁻¹(τ)."""
    q = float(ndtri(tau))
    return float(
        (1.5 * _Z_95**2 * math.exp(-q * q) / (2 * math.pi * n * (2 * q * q + 1))) ** (1 / 3)
    )


def quantile_step(n: float, tau: float) -> float:
    """That bandwidth, halved until τ ± h are probabilities."""
    h = hall_sheather(n, tau)
    while not h < tau < 1 - h:
        h /= 2
    return h


def kernel_width(residuals: Floats, tau: float, weights: Floats | None, noise: float) -> float:
    """Powell's bandwidth (Φ⁻¹(τ+h) − Φ⁻¹(τ−h)) · min(sd, IQR / 1.34), in the outcome's units.

    `weights` average 1. A spread below `noise` counts as none, and with none the width is zero.
    """
    n = len(residuals) if weights is None else effective_rows(weights)
    h = quantile_step(n, tau)
    if weights is None:
        # The mean is no larger than a few spreads, so this form loses no digits that matter.
        squares = residuals.dot(residuals) - residuals.sum() ** 2 / n
    else:
        squares = (
            np.average(np.square(residuals - weights @ residuals / len(weights)), 0, weights) * n
        )
    deviation = math.sqrt(max(squares, 0) / max(n - 1, 1))
    spreads = [s for s in (deviation, _quartile_range(residuals, weights) / 1.34) if s > noise]
    return float(ndtri(tau + h) - ndtri(tau - h)) * min(spreads, default=0.0)


def uncrowded(width: float, residuals: Floats, tau: float, rows: float, noise: float) -> float:
    """Powell's `width`; or, where a skewed outcome ends, one that spans Hall and Sheather's rows.

    Its low quantiles crowd against zero, and a kernel that reaches past them flattens the density.
    """
    n, half = len(residuals), width / 2
    beyond = np.count_nonzero(residuals < -half if tau <= 0.5 else residuals > half)
    if beyond > _NEARLY_NONE * n * min(tau, 1 - tau):
        return width
    sizes = np.abs(residuals)
    sizes = sizes[(sizes > noise) & (sizes < half)]
    rank = math.ceil(max(2 * n * quantile_step(rows, tau), _LEAST_WINDOW))
    return 2 * float(np.partition(sizes, rank)[rank]) if len(sizes) > 2 * rank else width


def sparsity(residuals: Floats, tau: float, size: int, noise: float) -> float:
    """1 / density: the median slope of the residuals nearest zero against their rank / (n − size).

    Residuals below `noise` lie on the plane, and are passed over. NaN if too few are left.
    """
    n = len(residuals)
    off_plane = residuals[np.abs(residuals) > noise]
    count = min(max(size + 1, math.ceil(n * hall_sheather(n, tau))) + 1, len(off_plane))
    if count < 2 or n == size:
        return math.nan
    sizes = np.abs(off_plane)
    near = off_plane[sizes <= np.partition(sizes, count - 1)[count - 1]]
    nearest = np.sort(near[np.argsort(np.abs(near), kind="stable")[:count]])
    if nearest[-1] - nearest[0] <= noise:
        return math.nan
    return _median_slope(
        np.arange(1, count + 1, dtype=float) + (n - len(off_plane)), nearest, n - size
    )


def effective_rows(weights: Floats) -> float:
    """Kish's (Σw)² / Σw²."""
    return float(weights.sum() ** 2 / weights.dot(weights))


def _quartile_range(values: Floats, weights: Floats | None) -> float:
    if weights is not None:
        order = values.argsort()
        running = weights[order].cumsum()
        places = running - weights[order] / 2
        places = (places - places[0]) / ((places[-1] - places[0]) or 1)
        return float(np.diff(np.interp([0.25, 0.75], places, values[order]))[0])
    # One rank at a time: NumPy's partition is four times slower for a list of them.
    rest, done, quartiles = values.copy(), 0, []
    for share in (0.25, 0.75):
        rank, part = divmod(share * (len(values) - 1), 1)
        rest = rest[done:]
        done = int(rank) - (len(values) - len(rest))
        rest.partition(done)
        quartiles.append(rest[done] + (part and part * (rest[done + 1 :].min() - rest[done])))
    return float(quartiles[1] - quartiles[0])


def _median_slope(ranks: Floats, y: Floats, unit: float) -> float:
    """The least-absolute-deviations slope on ranks / unit, by turning a line about its points.

    On equally spaced points the optimum is often not unique. Like Barrodale and Roberts's simplex,
    this starts from the zero line and stops at the first optimal vertex.
    """
    x = ranks / unit
    pivot, slope = _start(x, y)
    loss = np.inf
    while True:
        others = np.delete(np.arange(len(x)), pivot)
        runs = x[others] - x[pivot]
        slopes = (y[others] - y[pivot]) / runs
        met = _first_median(slopes, np.abs(runs), slope)
        turned = float(np.abs(runs) @ np.abs(slopes - slopes[met]))
        if turned >= loss * (1 - _FLAT):
            break
        pivot, slope, loss = int(others[met]), float(slopes[met]), turned
    if np.count_nonzero(np.abs(slopes - slope) <= _FLAT * np.abs(slopes).max()) > 1:
        # Through three points or more, a line that cannot turn about two may still not be best.
        return float(solve(x[:, None], y, [0.5]).coef[0, 0])
    return slope


def _start(x: Floats, y: Floats) -> tuple[int, float]:
    """A first point and slope: from the zero line, free the coefficient that gains faster."""
    if abs(np.sign(y) @ x) > abs(np.sign(y).sum()):
        point = _first_median(y / x, x, 0.0)
        return point, float(y[point] / x[point])
    return _first_median(y, np.ones(len(y)), 0.0), 0.0


def _first_median(values: Floats, weights: Floats, origin: float) -> int:
    """The position of the weighted median; of two, the one that is met first from `origin`."""
    order = values.argsort()
    running = weights[order].cumsum() / weights.sum()
    low, high = order[running.searchsorted([0.5 - _FLAT, 0.5 + _FLAT])]
    return int(low if abs(values[low] - origin) <= abs(values[high] - origin) else high)


def held_out_sparsity(
    errors: Floats, shares: Floats, quantile: float, parameters: int
) -> tuple[float, float]:
    """The slope of the sorted errors against normal scores near the fit, and the rows behind it.

    The fit pulls as many rows as it has parameters onto itself, and its neighbours with them.
    Those rows are cut out of the scores, and the slope is then that of leave-one-out errors.
    Normal scores in place of ranks remove most of the bias of a wide window.
    """
    order = np.argsort(errors, kind="stable")
    errors, shares = errors[order], shares[order]
    ranks = np.cumsum(shares) - shares / 2
    first = _first_on_fit(errors, ranks, quantile, parameters)
    gap = slice(first, first + parameters)
    low = float(shares[:first].sum())
    high = low + float(shares[gap].sum())
    edge = 0.5 / len(errors)
    z_low, z_high = ndtri(np.clip([low, high], edge, 1 - edge))
    scores = ndtri(np.clip(ranks, 1e-12, 1 - 1e-12))
    scores -= np.where(np.arange(len(errors)) < first, scores[gap][0], scores[gap][-1])
    errors, shares, ranks, scores = (np.delete(v, gap) for v in (errors, shares, ranks, scores))
    distance = np.maximum(low - ranks, ranks - high)
    width = max(hall_sheather(1 / np.square(shares).sum(), quantile), _LEAST_WINDOW / len(errors))
    near = _window(errors, distance, width)
    density = np.exp(-np.square(z_low + z_high) / 8) / np.sqrt(2 * np.pi)
    stretch = (z_high - z_low) / (high - low) if high - low > 2 * edge else 1 / density
    rows = max(float(shares[near].sum() ** 2 / np.square(shares[near]).sum()), 1.0)

    def slope(chosen: Bools) -> float:
        return float(shares[chosen] @ np.abs(errors[chosen]) / (shares @ np.abs(scores * chosen)))

    sides = [near & side for side in (scores < 0, scores > 0)]
    value = slope(near)
    if all(np.count_nonzero(errors[side]) >= _LEAST_WINDOW for side in sides):
        # The geometric mean of the two sides, less its bias: a heavy tail would rule their sum.
        logarithm = sum(shares[side].sum() * np.log(slope(side)) for side in sides)
        value = np.exp(logarithm / shares[near].sum() + 0.6 / rows)
    return float(value * stretch), rows


def _first_on_fit(errors: Floats, ranks: Floats, quantile: float, parameters: int) -> int:
    """Where the rows that define the fit start. Among ties, they are those at the quantile."""
    start, stop = np.searchsorted(errors, 0, "left"), np.searchsorted(errors, 0, "right")
    centred = np.searchsorted(ranks, quantile) - parameters // 2
    first = np.clip(centred, min(start, stop - parameters), max(start, stop - parameters))
    return int(np.clip(first, 0, len(errors) - parameters))


def _window(errors: Floats, distance: Floats, width: float) -> Bools:
    """The rows within `width`, widened until ties with the fit fill no more than half of it."""
    while width < 1:
        inside = errors[distance <= width]
        if 2 * np.count_nonzero(inside) > len(inside):
            break
        width *= 1.5
    near: Bools = distance <= width
    return near
