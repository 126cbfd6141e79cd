"""The density of a site's errors at the fitted quantile, estimated so that it can be a weight.

Powell's kernel rests on the few rows near the fit. Inverting it at a small site gives weights so
noisy that they cost accuracy and make tests reject. So the density is built up in three steps,
each used only as far as the rows support it: one number, a model of the noise's scale, the kernel.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from fedquantile.arrays import Bools, Floats
from fedquantile.quantile.density import hall_sheather
from fedquantile.quantile.linear import solve_definite

_LEAST_WINDOW = 4  # rows on each side of the fit
_MAX_SCALE_TERMS = 8
_MAX_SCALE_ROWS = 50_000


class Sparsity(NamedTuple):
    """The reciprocal of the density at the quantile, and the errors' overall scale."""

    value: float
    rows: float
    spread: float


class Kernel(NamedTuple):
    """Powell's matrix less the scale model's, the share of that to use, and the rows behind it."""

    difference: Floats
    trust: float
    rows: float


def sparsity(errors: Floats, shares: Floats, quantile: float, parameters: int) -> Sparsity:
    """The slope of the sorted errors against normal scores, around the fit and overall.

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
    most = near | (np.abs(ranks - 0.5) < 0.45)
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
    return Sparsity(float(value * stretch), rows, float(slope(most) * stretch))


def noise_scale(design: Floats, errors: Floats, fitted: Floats) -> Floats | None:
    """Each row's relative scale of noise, or None if it does not clearly vary.

    log E|error| is linear in a few of: each standardised term, the fitted value, and their absolute
    values. They are chosen one at a time, while a score test passes the risk inflation criterion.
    """
    columns = np.column_stack([design, fitted])
    usable = np.flatnonzero(errors)
    usable = usable[:: max(1, len(usable) // _MAX_SCALE_ROWS)]
    if len(usable) < 20:
        return None
    columns -= columns[usable].mean(axis=0)
    columns /= np.maximum(columns[usable].std(axis=0), 1e-300)
    count = columns.shape[1]

    def features(rows: Floats, which: list[int]) -> Floats:
        picked = np.clip(rows[:, np.mod(which, count)], -3, 3)
        return np.where(np.less(which, count), picked, np.abs(picked))

    chosen, slopes = _forward(features(columns[usable], list(range(2 * count))), errors[usable])
    if not chosen:
        return None
    logarithm = features(columns, chosen) @ slopes
    scale: Floats = np.exp(np.clip(logarithm - np.median(logarithm), -2.5, 2.5))
    return scale


def powell(
    white: Floats,
    shares: Floats,
    errors: Floats,
    inverse_scale: Floats,
    bandwidth: float,
    counted: Bools,
) -> Kernel:
    """Powell's matrix, and how far to trust it over the scale model's.

    The trust is James and Stein's factor: the share of the two matrices' squared distance that is
    not expected under the model. It is raised a little, since real rows never follow the model.
    Rows that are not `counted` keep the model's weight.
    """
    size = white.shape[1]
    kernel = np.exp(-0.5 * np.square(np.minimum(np.abs(errors) / bandwidth, 30))) * inverse_scale
    # Rows on the fit are there because of their leverage, and say nothing of the density.
    on_fit = errors == 0
    if np.count_nonzero(on_fit) <= 2 * size:
        kernel[on_fit] = 0
    kernel = np.maximum(kernel, 1e-100)
    # A trace of the model keeps the matrix definite where a rare level has no row near the fit.
    kernel *= (shares @ (inverse_scale * counted)) / (shares @ (kernel * counted))
    kernel = np.where(counted, 0.999 * kernel + 0.001 * inverse_scale, inverse_scale)
    extra = shares * (kernel - inverse_scale)
    difference = white.T * extra @ white
    lengths = np.einsum("ij,ij->i", white, white)
    noise = np.square(extra) @ (np.square(lengths) - 2 * lengths + size)
    distance = max(np.square(difference).sum(), noise) + noise / np.sqrt(size * (size + 1) / 2)
    trust = 1 - noise / distance if distance > 0 else 0.0
    return Kernel(difference, float(trust), float(1 / np.square(shares * kernel).sum()))


def _first_on_fit(errors: Floats, ranks: Floats, quantile: float, parameters: int) -> int:
    """Where the rows that define the fit start. Among ties, they are those at the quantile."""
    start, stop = np.searchsorted(errors, 0, "left"), np.searchsorted(errors, 0, "right")
    centred = np.searchsorted(ranks, quantile) - parameters // 2
    first = np.clip(centred, min(start, stop - parameters), max(start, stop - parameters))
    return int(np.clip(first, 0, len(errors) - parameters))


def _window(errors: Floats, distance: Floats, width: float) -> Bools:
    """The rows within `width`, widened until ties with the fit fill no more than half of it."""
    while width < 1 and 2 * np.count_nonzero(errors[distance <= width]) <= np.sum(
        distance <= width
    ):
        width *= 1.5
    near: Bools = distance <= width
    return near


def _forward(features: Floats, errors: Floats) -> tuple[list[int], Floats]:
    """The chosen features of a gamma regression of |error| with a log link, and their slopes."""
    features = features - features.mean(axis=0)
    gram, sizes = features.T @ features, np.abs(errors) / np.median(np.abs(errors))
    chosen: list[int] = []
    slopes, score = np.zeros(0), _relative(sizes)
    threshold = 2 * np.log(len(gram)) + 2
    while len(chosen) < min(_MAX_SCALE_TERMS, len(sizes) // 20):
        known = gram[np.ix_(chosen, chosen)]
        left = np.diag(gram) - (gram[chosen] * solve_definite(known, gram[chosen])).sum(axis=0)
        left[left < 1e-3 * len(sizes)] = np.inf
        statistics = np.square(features.T @ score) / left / max(score.var(), 1e-12)
        if statistics.max() < threshold:
            break
        chosen.append(int(statistics.argmax()))
        picked, slopes = features[:, chosen], np.append(slopes, 0.0)
        for _ in range(6):
            slopes += solve_definite(gram[np.ix_(chosen, chosen)], picked.T @ score)
            score = _relative(sizes * np.exp(-np.clip(picked @ slopes, -5, 5)))
    return chosen, slopes


def _relative(sizes: Floats) -> Floats:
    """Sizes over their mean, less one, with outliers pulled in."""
    capped = np.minimum(sizes, 5 * np.median(sizes))
    result: Floats = capped / capped.mean() - 1
    return result
