"""Times that are recorded on a grid, such as whole days or visits, so that they tie.

Someone censored on a day outlived that day's events. A kernel would put half of those events after
the censoring, so a smoothed fit first moves the censored time to midway between two days.
"""

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.study.variables import Step, Variable

_ROUNDING = 0.02  # of a step: a time so near a grid point is on it


def from_recorded(times: Floats, left: Variable | None) -> Variable:
    """What was done to the recorded times: a formula's `left` side, or a log taken beforehand."""
    if left and left.steps:
        return left
    whole = np.exp(times.clip(-1, 20))
    logged = len(times) and (np.abs(whole - np.rint(whole)) < 1e-3).all()
    return Variable("", (Step("log"),) if logged else ())


def grid_step(event_times: Floats, people: Ints, left: Variable | None, fewest: int) -> float:
    """The least gap between successive times that so many pairs of people have; or else 0.

    A larger one would carry a censored time past the next visit, where visits are uneven.
    """
    times = from_recorded(event_times, left).undone(event_times)
    values, counts = _distinct(times, people)
    gaps, pairs = np.diff(values), np.minimum(counts[:-1], counts[1:])
    unit = 10 ** (np.floor(np.log10(gaps)) - 3)
    sizes, which = np.unique(np.float32(np.rint(gaps / unit) * unit), return_inverse=True)
    shared = sizes[np.bincount(which, pairs) >= fewest]
    return float(f"{shared[0]:.4g}") if len(shared) else 0.0


def untied(
    y: Floats, event: Bools, people: Ints, left: Variable | None, step: float, fewest: int
) -> Floats:
    """The times as they are fitted: a censored one lies midway to the next time of events.

    That is the site's own next one, if so many people have both times. Otherwise it is a `step` on.
    """
    left = from_recorded(y[event] if event.any() else y, left)
    times, gaps = left.undone(y), np.zeros(len(y))
    values, counts = _distinct(times[event], people[event])
    if step:
        steps = (times - (values[counts.argmax()] if event.any() else 0)) / step
        gaps[np.abs(steps - np.rint(steps)) < _ROUNDING] = step
    for at in np.flatnonzero(np.minimum(counts[:-1], counts[1:]) >= fewest):
        gaps[times == values[at]] = values[at + 1] - values[at]
    return np.where(~event & (gaps > 0), left.transformed(times + gaps / 2), y)


def _distinct(times: Floats, people: Ints) -> tuple[Floats, Ints]:
    """The times and their counts, with one for each person."""
    return np.unique(times[np.unique(people, return_index=True)[1]], return_counts=True)
