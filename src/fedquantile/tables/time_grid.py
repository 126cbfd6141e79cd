"""Times that are recorded on a grid, such as whole days or visits, so that they tie.

Someone censored on a day outlived that day's events. A kernel would put half of those events after
the censoring, so a smoothed fit first moves the censored time to midway between two days. The move
depends on the grid and on that time alone, so that it cannot magnify anyone else's.
"""

from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.study.variables import Variable

_ROUNDING = 0.02  # of a step: a time so near a grid point is on it
MOST_UNEVEN = 50


class TimeGrid(NamedTuple):
    """Of the times as they were recorded, before any log."""

    step: float = 0.0  # 0 if the times do not tie
    midpoints: bool = False  # they lie half a step off its multiples
    uneven: tuple[tuple[float, float], ...] = ()  # a time, and the gap to the next if not the step

    def gaps(self, times: Floats) -> Floats:
        """From each time to the next on the grid; 0 if it is not on it."""
        steps = times / self.step - self.midpoints / 2
        gaps = np.where(np.abs(steps - np.rint(steps)) < _ROUNDING, self.step, 0.0)
        for time, gap in self.uneven:
            gaps[np.abs(times - time) < _ROUNDING * gap] = gap
        return gaps


NO_GRID = TimeGrid()


def recorded(y: Floats, left: Variable | None) -> Floats:
    """The times before a formula's `left` side, or before the log of a whole number was taken."""
    if left and left.steps:
        return left.undone(y)
    return np.where(_is_log(y), np.rint(np.exp(y.clip(0, 20))), y)


def time_grid(y: Floats, people: Ints, fewest: int) -> TimeGrid:
    """As far as the events at `y` show it, by times and gaps that so many people share.

    The step is the least such gap. A larger one would carry a censored time past the next visit.
    """
    y = y[np.unique(people, return_index=True)[1]]
    times = recorded(y, None)
    # Zero is the log of 1 only among other logs.
    times[y == 0] += _is_log(y).sum() > np.count_nonzero(y) / 2
    values, counts = np.unique(times, return_counts=True)
    gaps = np.diff(values)
    unit = 10 ** (np.floor(np.log10(gaps)) - 3)
    sizes, which = np.unique(np.float32(np.rint(gaps / unit) * unit), return_inverse=True)
    shared = sizes[np.bincount(which, np.minimum(counts[:-1], counts[1:])) >= fewest]
    if not len(shared):
        return NO_GRID
    step = float(f"{shared[0]:.4g}")
    even = TimeGrid(step, bool((TimeGrid(step, True).gaps(times) > 0).mean() > 0.5))
    at = np.flatnonzero(counts >= fewest)
    tied, gaps = values[at[:-1]], np.diff(values[at])
    # A few events may fall between two visits.
    between = np.diff(counts.cumsum()[at]) - counts[at[1:]]
    apart = between * fewest < np.minimum(counts[at[:-1]], counts[at[1:]])
    odd = apart & (np.abs(even.gaps(tied) - gaps) > _ROUNDING * gaps)
    pairs = zip(tied[odd].tolist(), gaps[odd].tolist(), strict=True)
    return even._replace(uneven=tuple(pairs)[:MOST_UNEVEN])


def untied(y: Floats, event: Bools, left: Variable | None, grid: TimeGrid) -> Floats:
    """The times as they are fitted: a censored one on the grid lies midway to the next."""
    if not grid.step:
        return y
    times = recorded(y, left)
    gaps = grid.gaps(times)
    later = times + gaps / 2
    if left and left.steps:
        later = left.transformed(later)
    else:
        np.log(later, out=later, where=_is_log(y))
    return np.where(~event & (gaps > 0) & np.isfinite(later), later, y)


def _is_log(y: Floats) -> Bools:
    """Whether each is the natural log of a whole number above 1."""
    whole = np.exp(y.clip(0.5, 20))
    return np.asarray(np.abs(whole - np.rint(whole)) < 1e-3)
