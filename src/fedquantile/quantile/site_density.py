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
    scores -= np.where(np.arange(len(errors)) < first, z_low, z_high)
    errors, shares, ranks, scores = (np.delete(v, gap) for v in (errors, shares, ranks, scores))
    distance = np.maximum(low - ranks, ranks - high)
    width = max(hall_sheather(1 / np.square(shares).sum(), quantile), _LEAST_WINDOW / len(errors))
    near = _window(errors, distance, width)
    most = near | (np.abs(ranks - 0.5) < 0.45)
    density = np.exp(-np.square(z_low + z_high) / 8) / np.sqrt(2 * np.pi)
    stretch = (z_high - z_low) / (high - low) if high - low > 2 * edge else 1 / density
    slope, spread = (
        shares[rows] @ np.abs(errors[rows]) / (shares[rows] @ np.abs(scores[rows]))
        for rows in (near, most)
    )
    rows = shares[near].sum() ** 2 / np.square(shares[near]).sum()
    return Sparsity(float(slope * stretch), max(float(rows), 1.0), float(spread * stretch))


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


def relative_density(
    white: Floats, shares: Floats, errors: Floats, inverse_scale: Floats, bandwidth: float
) -> Floats | None:
    """Each row's density over the mean density, or None if the scale alone explains it.

    Powell's kernel weights are shrunk towards the scale model's by James and Stein's factor, from
    the distance between their two matrices and that distance's expectation under the model.
    """
    kernel = np.exp(-0.5 * np.square(np.minimum(np.abs(errors) / bandwidth, 30))) * inverse_scale
    # Rows on the fit are there because of their leverage, and say nothing of the density.
    on_fit = errors == 0
    if np.count_nonzero(on_fit) <= 2 * white.shape[1]:
        kernel[on_fit] = 0
    if not kernel.any():
        return None
    kernel /= shares @ kernel
    extra = shares * (kernel - inverse_scale)
    distance = np.square(white.T * extra @ white).sum()
    lengths = np.square(white).sum(axis=1)
    noise = np.square(extra) @ (np.square(lengths) - 2 * lengths + white.shape[1])
    trust = james_stein(distance, noise, white.shape[1] * (white.shape[1] + 1) / 2)
    return inverse_scale + trust * (kernel - inverse_scale) if trust else None


def james_stein(distance: float, noise: float, entries: float) -> float:
    """The share of a squared distance that is not noise; zero unless it is clearly more."""
    return max(0.0, 1 - noise * (1 + 2 / np.sqrt(entries)) / distance) if distance > 0 else 0.0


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
