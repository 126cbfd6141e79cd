"""Keeping fitting rows and calibration rows apart."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedquantile.arrays import Ints
from fedquantile.conformal.ranks import conformal_rank, rows_needed
from fedquantile.errors import CalibrationWarning, InputError
from fedquantile.estimators.personalized.fitting import Notes
from fedquantile.schema.design import encode
from fedquantile.schema.study import Column
from fedquantile.schema.table import Table
from fedquantile.schema.vectors import as_groups, as_labels

MIN_FITTING_ROWS = 5
_FITTING_RESERVE = 10
_MAX_CALIBRATION = 2_000  # coverage then varies by under 0.007 at 0.9


class Split(NamedTuple):
    fitting: Ints
    calibration: Ints


class Seen(NamedTuple):
    """Traces of the fitting rows, kept in memory only."""

    columns: tuple[Column, ...]
    marks: np.ndarray
    groups: frozenset[str] | None

    @classmethod
    def of(
        cls, table: Table, columns: tuple[Column, ...], y: np.ndarray, ids: np.ndarray | None
    ) -> "Seen":
        return cls(columns, _row_marks(table, columns, y), None if ids is None else frozenset(ids))


def calibration_size(units: int, share: float, confidence_level: float) -> int:
    """About `share` of the rows or groups, at most 2,000, moved to where the rank wastes least.

    It is raised to what the level needs, if 10 are then left for fitting. At 0.9 the best sizes
    are 9, 19, 29 and so on, where coverage is exactly 0.9.
    """
    needed = rows_needed(confidence_level)
    aim = min(round(share * units), max(_MAX_CALIBRATION, 20 * needed))
    if units - needed < _FITTING_RESERVE:
        return aim
    reach = min(aim // 6, 50)
    sizes = range(max(aim - reach, needed), min(aim + reach, units - _FITTING_RESERVE) + 1)
    return min(
        sizes,
        key=lambda n: (round(conformal_rank(confidence_level, n) / (n + 1), 9), abs(n - aim)),
        default=max(needed, min(aim, units - _FITTING_RESERVE)),
    )


def split_rows(units: Ints, size: int, seed: int) -> Split:
    """Draw `size` of the units 0, 1, ... for calibration, without looking at their values."""
    chosen = np.random.default_rng([seed, 1]).permutation(int(units.max(initial=-1)) + 1) < size
    return Split(np.flatnonzero(~chosen[units]), np.flatnonzero(chosen[units]))


def as_share(share: Any) -> float:
    if isinstance(share, bool) or not isinstance(share, float | np.floating) or not 0 < share < 1:
        raise InputError(f"calibration_share must lie strictly between 0 and 1; got {share!r}.")
    return float(share)


def _row_marks(table: Table, columns: tuple[Column, ...], y: np.ndarray) -> np.ndarray:
    """A hash of each row, by which to notice fitting rows that come back for calibration."""
    marks = pd.util.hash_array(np.asarray(y, dtype=float))
    for column in columns:
        for values in encode(table, [column]).T:
            marks = marks * np.uint64(1_000_003) ^ pd.util.hash_array(values)
    return np.asarray(marks)


def _reused_rows(fitting: np.ndarray, calibration: np.ndarray) -> int:
    """How many calibration rows repeat a fitting row, if that is far more than chance."""
    repeats = np.count_nonzero(np.isin(calibration, fitting))
    # By Good and Turing, a new row repeats an old one about as often as an old one does.
    chance = 1 - np.count_nonzero(np.unique(fitting, return_counts=True)[1] == 1) / max(
        len(fitting), 1
    )
    expected = len(calibration) * (chance + 3 / max(len(fitting), 1))
    return int(repeats) if repeats > 2 * expected + 5 else 0


def group_ids(groups: Any, n_rows: int) -> np.ndarray | None:
    """Each row's group as text, which is comparable from one call to the next."""
    if as_groups(groups, n_rows) is None:
        return None
    codes, texts = as_labels(groups, n_rows, name="groups")
    return np.array(texts, dtype=object)[codes]


def group_codes(ids: np.ndarray | None) -> Ints | None:
    return None if ids is None else np.asarray(pd.factorize(ids)[0], dtype=np.int64)


def check_groups(seen: Seen | None, grouped: bool, ids: np.ndarray | None, notes: Notes) -> None:
    """Refuse a group that is on both sides, and say so where that cannot be checked."""
    if seen is not None and seen.groups is not None and ids is not None:
        if shared := len(seen.groups.intersection(ids)):
            raise InputError(
                f"{shared} groups have rows among both the fitting and the calibration rows, "
                "which voids the guarantee. Split by group, or use fit_conformalize."
            )
    elif grouped:
        why = "conformalize got no groups" if ids is None else "a saved predictor keeps no ids"
        text = f"fit had groups, but {why}, so a group on both sides would go unnoticed."
        notes.add(CalibrationWarning, text + " Keep each group on one side.")


def check_rows(seen: Seen, table: Table, y: np.ndarray, notes: Notes) -> None:
    """Warn if the calibration rows look like the fitting rows again."""
    if repeats := _reused_rows(seen.marks, _row_marks(table, seen.columns, y)):
        notes.add(
            CalibrationWarning,
            f"{repeats} of the {len(y)} calibration rows repeat a fitting row. If they are the "
            "same rows, the guarantee is void: calibrate on others, or use fit_conformalize.",
        )
