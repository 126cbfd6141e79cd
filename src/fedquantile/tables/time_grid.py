"""Times that are recorded on a grid, such as whole days, so that events and censorings tie.

Someone censored on a day outlived that day's events. A kernel would put half of those events after
the censoring, so a smoothed fit first moves the censored time to midway between two days.
"""

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.study.variables import Variable

_ROUNDING = 0.1  # of a step: a time so little short of a grid point is on it


def recorded(y: Floats, left: Variable | None) -> Floats:
    """The times before the log, or other steps, of a formula's `left` side."""
    return left.undone(y) if left else y


def grid_step(event_times: Floats, left: Variable | None, fewest: int) -> float:
    """The commonest gap between successive times; 0 unless so many pairs of events have it."""
    values, counts = np.unique(recorded(event_times, left), return_counts=True)
    gaps = np.diff(values)
    unit = 10 ** (np.floor(np.log10(gaps)) - 3)
    sizes, which = np.unique(np.float32(np.rint(gaps / unit) * unit), return_inverse=True)
    pairs = np.bincount(which, np.minimum(counts[:-1], counts[1:]))
    return float(f"{sizes[pairs.argmax()]:.4g}") if pairs.max(initial=0) >= fewest else 0.0


def untied(y: Floats, event: Bools, left: Variable | None, step: float) -> Floats:
    """The times as they are fitted, with each censored one midway between two grid points."""
    if not step:
        return y
    moved = step * (np.floor(recorded(y, left) / step + _ROUNDING) + 0.5)
    moved = left.transformed(moved) if left else moved
    return np.where(event | ~np.isfinite(moved), y, moved)
