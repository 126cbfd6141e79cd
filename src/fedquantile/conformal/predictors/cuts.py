"""Knots and thresholds that are no row's value."""

import numpy as np

from fedquantile.arrays import Floats, Ints

Origin = tuple[float, float]  # a centre and a spread, which the rounded cuts give away
# Off centre, so that on evenly spaced values the rounding below is never a tie.
_UPPER_SHARE = 0.4817


def knots(values: Floats, most: int, min_rows: int, grid: Origin | None = None) -> Floats:
    """The means of at most `most` blocks of the sorted values, each of `min_rows` rows or more."""
    ordered = np.sort(values)
    edges = [0]
    for edge in _boundaries(ordered, most, min_rows).tolist():
        if edge - edges[-1] >= min_rows:
            edges.append(edge)
    starts, ends = np.array([edges, [*edges[1:], len(ordered)]])
    means = ordered[0] + np.add.reduceat(ordered - ordered[0], starts) / (ends - starts)
    gaps = np.concatenate([[np.inf], means[1:] - means[:-1], [np.inf]])
    widths = np.minimum(ordered[ends - 1] - ordered[starts], np.minimum(gaps[1:], gaps[:-1]))
    blurred = np.sort(_blurred(means, widths, ordered, grid))
    return np.concatenate([blurred[:1], blurred[1:][blurred[1:] - blurred[:-1] > 1e-140]])


def thresholds(values: Floats, most: int, min_rows: int, grid: Origin | None = None) -> Floats:
    """Cuts near evenly spaced ranks, each a mean of `min_rows` rows or more and no row's value."""
    ordered = np.sort(values)
    half = (min_rows + 1) // 2
    edges = _boundaries(ordered, most + 1, min_rows)[:, None]
    below = ordered[edges - 1 - np.arange(half)].mean(axis=1)
    above = ordered[edges + np.arange(half)].mean(axis=1)
    cuts = np.unique(_blurred(below + _UPPER_SHARE * (above - below), above - below, ordered, grid))
    return cuts[np.searchsorted(ordered, cuts) == np.searchsorted(ordered, cuts, side="right")]


def _blurred(means: Floats, widths: Floats, values: Floats, grid: Origin | None) -> Floats:
    """Round each mean to about a fifth of its width, on a grid that has the column's units.

    Exact means of overlapping blocks could be subtracted from each other to give single values.
    """
    centre, spread = grid or (values.mean(), values.std() + 1e-150)
    step = spread * np.exp2(np.floor(np.log2(np.maximum(widths / spread, 1e-12) / 3.7)))
    return np.where(widths > 0, centre + step * np.rint((means - centre) / step), means)


def _boundaries(ordered: Floats, blocks: int, min_rows: int) -> Ints:
    """Ranks at which the value changes, as near to even blocks as ties allow."""
    n = len(ordered)
    changes = (ordered[1:] > ordered[:-1]).nonzero()[0] + 1
    changes = changes[(changes >= min_rows) & (changes <= n - min_rows)]
    if len(changes) < blocks:
        return changes
    wanted = np.arange(1, blocks) * n / blocks
    return changes[np.unique(np.searchsorted((changes[1:] + changes[:-1]) / 2, wanted))]
