"""Reading off outcomes and recognising members, over many draws of a site from known rows.

The attacker has a file and a candidate row, and for the comparison also the files of other draws
that lack that row (Carlini et al., "Membership inference attacks from first principles", 2022).
Arrays have a row for each draw and a column for each candidate.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.steps.audit.readings import Reading

FALSE_ALARMS = 0.01
_PRIOR_DRAWS = 6  # the say that all rows have in one row's variance, as references may be few
_SAME = 1e-9  # of the outcome's spread: a released value this near is the outcome, but for rounding


class Share(NamedTuple):
    """A share of the members, with its standard error over the draws."""

    value: float
    error: float


def on_outcome(distance: Floats, y: Floats) -> Bools:
    """Where a released value is the row's outcome."""
    off = np.abs(y - np.median(y))
    return distance <= _SAME * (np.median(off[off > 0]) if off.any() else 1)


def chance_of(found: Bools, absent: Bools) -> Floats:
    """How often each row's outcome is `found` in draws that lack it, which is no disclosure.

    A flat fit through a common value, such as zero, is right of members and of others alike.
    """
    chance: Floats = (found & absent).sum(axis=0) / np.maximum(absent.sum(axis=0), 1)
    return chance


def recognised(
    readings: Sequence[Reading], members: Bools, absent: Bools, groups: Ints | None = None
) -> dict[str, Share]:
    """By attack, the share of members that it picks when it picks 1% of the absent rows.

    With `groups`, the evidence of a person's rows is added, and the shares are of people.
    """
    losses = np.stack([one.loss for one in readings])
    scores = {"comparison": _unusually_good(losses, absent)}
    if all(one.distance is not None for one in readings):
        distances = np.array([one.distance for one in readings])
        scores["distance"] = -np.log(np.maximum(distances, 1e-300))
    if groups is not None:
        first = np.unique(groups, return_index=True)[1]
        members, absent = members[:, first], absent[:, first]
        scores = {name: _by_person(one, groups) for name, one in scores.items()}
    return {name: share_of(_picked(one, absent), members) for name, one in scores.items()}


def _unusually_good(losses: Floats, absent: Bools) -> Floats:
    """How many standard deviations better each row fits than in the other draws that lack it."""
    # Each of the part's losses gets the same say.
    each = _centred(losses, absent[:, :, None])
    known = np.isfinite(each)
    each = np.where(known, each, 0)
    spreads = np.sqrt(np.square(each).sum(axis=(0, 1)) / np.maximum(known.sum(axis=(0, 1)), 1))
    summed = each @ (1 / np.where(spreads > 0, spreads, np.inf))
    centred = _centred(np.where(known.any(axis=2), summed, np.nan), absent)
    used = absent & np.isfinite(centred)
    own = np.where(used, centred, 0)
    # An attacker's references never include the file under attack.
    others = np.where(used.sum(axis=0) > used, used.sum(axis=0) - used, np.nan)
    mean = -own / others
    squares = np.square(own).sum(axis=0) - np.square(own) - others * np.square(mean)
    usual = np.square(own).sum() / max(used.sum(), 1) or 1
    variance = (squares + _PRIOR_DRAWS * usual) / (others - 1 + _PRIOR_DRAWS)
    scores: Floats = (mean - centred) / np.sqrt(variance)
    return scores


def _centred(values: Floats, absent: Bools) -> Floats:
    used = absent & np.isfinite(values)
    mean = np.where(used, values, 0).sum(axis=0) / np.maximum(used.sum(axis=0), 1)
    centred: Floats = values - mean
    return centred


def _by_person(scores: Floats, groups: Ints) -> Floats:
    rows = np.sqrt(np.bincount(groups))
    centred = np.nan_to_num(scores - np.nanmedian(scores))
    return np.array([np.bincount(groups, one) / rows for one in centred])


def _picked(scores: Floats, absent: Bools) -> Floats:
    """Each row's chance of being picked. Ties at the threshold share the false alarms left."""
    scores = np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf)
    others = scores[absent]
    threshold = np.quantile(others, 1 - FALSE_ALARMS, method="inverted_cdf")
    tied = (FALSE_ALARMS - (others > threshold).mean()) / (others == threshold).mean()
    return np.where(scores == threshold, tied, scores > threshold)


def share_of(picked: Floats, members: Bools) -> Share:
    """The mean of `picked` over the members."""
    totals, counts = (picked * members).sum(axis=1), members.sum(axis=1)
    value = totals.sum() / max(counts.sum(), 1)
    return Share(
        float(value), float(np.linalg.norm(totals - value * counts) / max(counts.sum(), 1))
    )
