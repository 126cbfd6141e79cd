"""A site's columns as plain, typed arrays."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.errors import InputError
from fedquantile.study.column import Column
from fedquantile.study.names import (
    MissingCode,
    column_key,
    level_text,
    match_levels,
    sorted_levels,
)


@dataclass(frozen=True)
class Table:
    """The columns that a site holds. Only the levels that occur are listed.

    A numeric column's values are floats, NaN where empty. A categorical column's are positions
    in its levels, -1 where empty. `given` names all the input's columns, the empty ones too.
    """

    columns: tuple[Column, ...]
    values: tuple[Any, ...]
    n_rows: int
    given: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    def empty_cells(self, position: int) -> Bools:
        values = self.values[position]
        empty: Bools = values < 0 if self.columns[position].levels else np.isnan(values)
        return empty

    def meets(self, condition: Mapping[str, Sequence[Any]]) -> tuple[Bools, Bools]:
        """The rows that are known to meet a `where` or `only_if`, and those known not to."""
        met, failed = np.ones(self.n_rows, bool), np.zeros(self.n_rows, bool)
        for name, kept in condition.items():
            if not (held := self.select([name])).columns:
                met[:] = False
                continue
            (column,), (values,) = held.columns, held.values
            if column.levels:
                inside = np.isin(values, [j for j, lv in enumerate(column.levels) if lv in kept])
            else:
                inside = values >= (-np.inf if kept[0] is None else kept[0])
                inside &= values <= (np.inf if kept[1] is None else kept[1])
            met &= inside
            failed |= ~inside & ~held.empty_cells(0)
        return met, failed

    def take(self, rows: Ints | Bools | slice) -> "Table":
        """These rows, less the levels and columns that then no longer occur."""
        parts = [(c, v[rows]) for c, v in zip(self.columns, self.values, strict=True)]
        count = len(parts[0][1]) if parts else len(np.arange(self.n_rows)[rows])
        return _of_parts(parts, count, self.given)

    def select(self, names: Iterable[str]) -> "Table":
        """The held columns among `names`, in the table's order."""
        keys = set(map(column_key, names))
        kept = [j for j, name in enumerate(self.names) if column_key(name) in keys]
        return replace(
            self,
            columns=tuple(self.columns[j] for j in kept),
            values=tuple(self.values[j] for j in kept),
        )


def factorize(series: pd.Series) -> tuple[Ints, tuple[str, ...]]:
    """Each cell's position in the sorted distinct texts, -1 if it is empty or blank."""
    try:
        codes, distinct = pd.factorize(series)
    except TypeError:
        raise InputError(f"Column {series.name!r} holds neither numbers nor text.") from None
    texts = [level_text(value) for value in distinct]
    levels = sorted_levels(text for text in texts if text)
    position = {level: j for j, level in enumerate(levels)}
    return recode(codes, [position.get(text, -1) for text in texts]), levels


def recode(codes: Ints, positions: Sequence[int] | Ints) -> Ints:
    """Replace each code by its entry in `positions`, leaving -1 as it is."""
    return np.append(np.asarray(positions, dtype=np.int64), -1)[codes]


def in_listed_order(
    codes: Ints, found: Sequence[str], listed: Sequence[str]
) -> tuple[Ints, tuple[str, ...]]:
    """Codes into `found` as codes into `listed` followed by the found levels that it lacks."""
    positions, levels = match_levels(found, listed), list(listed)
    for j, level in enumerate(found):
        if positions[j] < 0:
            positions[j] = len(levels)
            levels.append(level)
    return recode(codes, positions), tuple(levels)


def without_codes(values: Floats, missing: Sequence[MissingCode]) -> Floats:
    """The values, with NaN for the codes that are numbers."""
    codes = np.array([code for code in missing if not isinstance(code, str)])
    if not len(codes):
        return values
    # 999.9 as a single is another number.
    with np.errstate(over="ignore"):
        return np.where(np.isin(values, [codes, codes.astype(np.float32)]), np.nan, values)


def outside_range(column: Column, values: Floats) -> Ints:
    """The rows whose value the column's range does not allow."""
    if column.range is None:
        return np.zeros(0, np.int64)
    outside = (values < column.range[0]) | (values > column.range[1])
    return np.flatnonzero(outside & (values != column.otherwise) if column.only_if else outside)


def range_fault(column: Column, count: int, first: str) -> str:
    low, high = map(level_text, column.range or ())
    return (
        f"Column {column.name!r} has {count:,} values outside the study's range, {low} to {high}: "
        f"first {first}."
    )


def _of_parts(parts: list[tuple[Column, Any]], n_rows: int, given: tuple[str, ...]) -> Table:
    columns, values = [], []
    for column, cells in parts:
        if column.levels:
            occurs = np.bincount(cells + 1, minlength=len(column.levels) + 1)[1:] > 0
            if not occurs.any():
                continue
            if not occurs.all():
                levels = tuple(lv for lv, kept in zip(column.levels, occurs, strict=True) if kept)
                column = replace_fields(column, levels=levels)
                cells = recode(cells, np.cumsum(occurs) - 1)
        elif np.isnan(cells[:1]).all() and np.isnan(cells).all():
            continue
        columns.append(column)
        values.append(cells)
    return Table(tuple(columns), tuple(values), n_rows, given)
