"""Knots and thresholds that follow a column's values without being any one of them."""

import numpy as np

from fedquantile.arrays import Floats, Ints

# Off centre, so that a threshold between whole numbers is not one itself.
_UPPER_SHARE = 0.4817


def knots(values: Floats, most: int, min_rows: int) -> Floats:
    """The means of at most `most` blocks of the sorted values, each of `min_rows` rows or more."""
    ordered = np.sort(values)
    edges = [0]
    for edge in _boundaries(ordered, most, min_rows):
        if edge - edges[-1] >= min_rows:
            edges.append(int(edge))
    sizes = np.diff([*edges, len(ordered)])
    means: Floats = ordered[0] + np.add.reduceat(ordered - ordered[0], edges) / sizes
    return means[np.append(True, np.diff(means) > 1e-140)]


def thresholds(values: Floats, most: int, min_rows: int) -> Floats:
    """Cuts near evenly spaced ranks, each a mean of `min_rows` rows or more and no row's value."""
    ordered = np.sort(values)
    half = (min_rows + 1) // 2
    edges = _boundaries(ordered, most + 1, min_rows)[:, None]
    below = ordered[edges - 1 - np.arange(half)].mean(axis=1)
    above = ordered[edges + np.arange(half)].mean(axis=1)
    cuts = np.unique(below + _UPPER_SHARE * (above - below))
    return cuts[np.searchsorted(ordered, cuts) == np.searchsorted(ordered, cuts, side="right")]


def _boundaries(ordered: Floats, blocks: int, min_rows: int) -> Ints:
    """Ranks at which the value changes, as near to even blocks as ties allow."""
    n = len(ordered)
    changes = np.flatnonzero(ordered[1:] > ordered[:-1]) + 1
    changes = changes[(changes >= min_rows) & (changes <= n - min_rows)]
    if len(changes) < blocks:
        return changes
    wanted = np.arange(1, blocks) * n / blocks
    return changes[np.unique(np.searchsorted((changes[1:] + changes[:-1]) / 2, wanted))]
