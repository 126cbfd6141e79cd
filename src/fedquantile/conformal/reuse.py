"""Noticing fitting rows or groups that come back for calibration, which voids the guarantee."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from fedquantile.errors import CalibrationWarning, InputError
from fedquantile.notes import warn
from fedquantile.study.column import Column
from fedquantile.tables.design import Design
from fedquantile.tables.rows import Rows


class Seen(NamedTuple):
    """Traces of the fitting rows, kept in memory only."""

    columns: tuple[Column, ...]
    marks: np.ndarray
    groups: frozenset[str] | None

    @classmethod
    def of(cls, rows: Rows, columns: tuple[Column, ...]) -> "Seen":
        ids = None if rows.ids is None else frozenset(rows.ids)
        return cls(columns, _row_marks(rows, columns), ids)


def _row_marks(rows: Rows, columns: tuple[Column, ...]) -> np.ndarray:
    """A hash of each row, by which to notice fitting rows that come back for calibration."""
    marks = pd.util.hash_array(np.asarray(rows.y, dtype=float))
    for column in columns:
        for values in Design([column]).encode(rows.table).T:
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


def check_groups(seen: Seen | None, grouped: bool, ids: np.ndarray | None) -> None:
    """Refuse a group that is on both sides, and say so where that cannot be checked."""
    if seen is not None and seen.groups is not None and ids is not None:
        if shared := len(seen.groups.intersection(ids)):
            raise InputError(
                f"{shared} groups have rows among both the fitting and the calibration rows, "
                "which voids the guarantee. Split by group, or use fit_conformalize."
            )
    elif grouped and ids is None:
        raise InputError(
            "fit had groups, so conformalize needs them too: a group on both sides would void the "
            "guarantee. Pass groups=."
        )
    elif grouped:
        warn(
            CalibrationWarning,
            "A saved predictor keeps no ids. The guarantee assumes that none of these groups was "
            "among those that fitted it.",
        )


def check_rows(seen: Seen, rows: Rows) -> None:
    """Refuse calibration rows that look like the fitting rows again, unless ids tell them apart."""
    if seen.groups is not None and rows.ids is not None:
        return
    if repeats := _reused_rows(seen.marks, _row_marks(rows, seen.columns)):
        raise InputError(
            f"{repeats} of the {len(rows)} calibration rows repeat a fitting row, which voids the "
            "guarantee. Calibrate on other rows, or use fit_conformalize. If they are other "
            "people, show it by passing groups= to fit and conformalize."
        )
