"""Times that are recorded on a grid, such as whole days, so that events and censorings tie.

Someone censored on a day outlived that day's events. A kernel would put half of those events after
the censoring, so a smoothed fit first moves the censored time to midway between two days.
"""

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.study.variables import Variable

_ROUNDING = 0.02  # of a step: a time so near a grid point is on it


def recorded(y: Floats, left: Variable | None) -> Floats:
    """The times before the log, or other steps, of a formula's `left` side."""
    return left.undone(y) if left else y


def grid_step(event_times: Floats, people: Ints, left: Variable | None, fewest: int) -> float:
    """The least gap between successive times that so many pairs of people have; or else 0.

    A larger one would carry a censored time past the next visit, where visits are uneven.
    """
    one_each = event_times[np.unique(people, return_index=True)[1]]
    values, counts = np.unique(recorded(one_each, left), return_counts=True)
    gaps = np.diff(values)
    unit = 10 ** (np.floor(np.log10(gaps)) - 3)
    sizes, which = np.unique(np.float32(np.rint(gaps / unit) * unit), return_inverse=True)
    shared = sizes[np.bincount(which, np.minimum(counts[:-1], counts[1:])) >= fewest]
    return float(f"{shared[0]:.4g}") if len(shared) else 0.0


def untied(y: Floats, event: Bools, left: Variable | None, step: float) -> Floats:
    """The times as they are fitted: a censored one on the grid is half a step later."""
    if not step:
        return y
    steps = recorded(y, left) / step
    later = left.transformed((steps + 0.5) * step) if left else (steps + 0.5) * step
    return np.where(~event & (np.abs(steps - np.rint(steps)) < _ROUNDING), later, y)
