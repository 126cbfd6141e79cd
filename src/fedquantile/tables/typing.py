"""From cells, a file's or a frame's, to numbers and levels."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Floats
from fedquantile.errors import DataWarning, InputError, quoted
from fedquantile.notes import warn
from fedquantile.study.column import Column, conditional_columns, with_codes
from fedquantile.study.mapping import SiteMapping
from fedquantile.study.names import (
    MAYBE_MISSING,
    MISSING,
    SPECIAL_MISSING,
    column_key,
    level_text,
    match_spellings,
    sorted_levels,
)
from fedquantile.study.study import Study
from fedquantile.tables.checks.cells import refuse_codes
from fedquantile.tables.numbers import column_numbers, is_number, looks_numeric
from fedquantile.tables.readers.cells import RawTable
from fedquantile.tables.readers.frames import FrameCells, raw_column, raw_table
from fedquantile.tables.table import Table, outside_range, range_fault, recode, without_codes

_INVISIBLE = str.maketrans("", "", "\u200b\u200e\u200f\ufeff")


def as_table(X: Any, study: Study | None = None, *, like: Sequence[Column] | None = None) -> Table:
    """Type the columns of a `RawTable`, a pandas or polars frame, or an array.

    With a study, or `like` some fitted columns, only those are taken, in that order, type and
    spelling. Levels that are not listed there come last. Missing codes are emptied, and the
    study's `only_if` is applied.
    """
    wanted = study.coded_columns if study is not None and like is None else like
    raw, new = raw_table(X, wanted), like is not None
    conditional = conditional_columns(study.columns) if study else []
    if study is not None and like is not None:
        # A model need not use the column that says who was asked.
        needed = {name for c in conditional for name in c.only_if} - {c.name for c in like}
        wanted = [*like, *(column for column in study.coded_columns if column.name in needed)]
    if wanted is None:
        _refuse_twins(raw.header)
        wanted = [inferred_column(raw, j) for j in range(len(raw.header))]
    columns, values = [], []
    for column in wanted:
        if (position := raw.find(column.name)) is None:
            continue
        cells = column_values(raw, position, column)
        if column.levels:
            column = replace_fields(column, levels=tuple(cells.categories))
            cells = cells.codes.astype(np.int64)
        elif not new and len(rows := outside_range(column, cells)):
            first = f"{level_text(cells[rows[0]])} {place_of(row_labels(raw), rows[0])}"
            raise InputError(
                f"{range_fault(column, len(rows), first)} Correct or empty them, or give their "
                "missing_codes or factor in the site's mapping."
            )
        columns.append(column)
        values.append(cells)
    table = Table(tuple(columns), tuple(values), raw.n_rows, raw.header)
    for column in conditional:
        table = _with_unasked(table, column, new=new)
    return (table if like is None else table.select(c.name for c in like)).take(slice(None))


def typed_frame(raw: RawTable, columns: Iterable[Column]) -> pd.DataFrame:
    """Those of the columns that the table has, as a frame of floats and categories."""
    found = ((column, raw.find(column.name)) for column in columns)
    values = {c.name: column_values(raw, j, c) for c, j in found if j is not None}
    return pd.DataFrame(values, index=pd.RangeIndex(raw.n_rows), copy=False)


def inferred_column(raw: RawTable, position: int) -> Column:
    """A column that no study lists: numeric if it is stored so, and else with all its texts."""
    name, cells = raw.header[position], raw.columns[position]
    if cells.all_stored or not (levels := found_levels(raw, position)):
        return Column(name)
    declared = isinstance(cells, FrameCells) and cells.series.dtype == "category"
    if not declared and len(levels) > 20 and 0.9 < np.mean(list(map(is_number, levels))) < 1:
        return Column(name)  # numbers with a stray word, which is a mistake to report
    return Column(name, "categorical", levels)


def found_levels(raw: RawTable, position: int) -> tuple[str, ...]:
    """A column's distinct texts, in order."""
    texts = (
        level_text(text.translate(_INVISIBLE)) for text in raw.columns[position].factorize()[1]
    )
    return sorted_levels(text for text in texts if text and text.casefold() not in SPECIAL_MISSING)


def column_values(raw: RawTable, position: int, column: Column, *, site_codes: bool = True) -> Any:
    """A column's numbers in the study's units, or its levels, without the missing codes."""
    mapping = raw.options.mapping or SiteMapping()
    codes = with_codes(column, mapping.missing_codes if site_codes else ()).missing_codes
    if column.levels or any(isinstance(code, str) for code in codes):
        raw = raw.without(position, codes)
    if column.levels:
        return column_levels(raw, position, column.levels)
    source = mapping.source(column.name)
    codes += source.missing_codes
    values = without_codes(column_numbers(raw, position, codes), codes)
    if not source.converts:
        return values
    refuse_codes(column, values)  # which the factor would disguise
    return values * (source.factor or 1.0) + source.offset


def as_numbers(series: pd.Series, name: str) -> Floats:
    """Floats, NaN where empty. Times are seconds since 1970, and yes is 1."""
    return column_numbers(raw_column(series, name), 0)


def row_labels(raw: RawTable) -> pd.Index:
    """A frame's index, or a file's lines under the name "line"."""
    return pd.Index(raw.lines, name="line") if raw.unit == "line" else raw.lines


def place_of(labels: pd.Index, row: int) -> str:
    """Such as 'on line 12', for a message."""
    return f"{'on line' if labels.name == 'line' else 'in row'} {labels[row]}"


def column_levels(table: RawTable, position: int, listed: Sequence[str] = ()) -> pd.Categorical:
    """A text column in the spelling of `listed`. Other texts follow, as they were typed.

    A listed level is never missing, even if it reads `NA`.
    """
    codes, typed = table.columns[position].factorize()
    found = [level_text(text.translate(_INVISIBLE)) for text in typed]
    if labels := table.columns[position].value_labels:
        # The study may list the values themselves, if it was drafted from another kind of file.
        labelled = [labels.get(text, text) for text in found]
        found = min(labelled, found, key=lambda texts: match_spellings(texts, listed).count(-1))
    missing = _missing_texts(table, found, listed)
    matches = match_spellings(found, listed) if listed else [-1] * len(found)
    levels = {level: j for j, level in enumerate(listed)}
    positions = []
    for text, match in zip(found, matches, strict=True):
        if match < 0 and text not in missing:
            match = levels.setdefault(text, len(levels))
        positions.append(match)
    return pd.Categorical.from_codes(recode(codes, positions), pd.Index(levels, dtype=object))


def _missing_texts(table: RawTable, found: Sequence[str], listed: Sequence[str]) -> set[str]:
    """Words such as `None` are levels, unless the file also writes them among its numbers."""
    missing = {text for text in found if text.casefold() in MISSING}
    doubtful = {text for text in found if text.casefold() in MAYBE_MISSING}
    others = set(found) - missing
    # North America beside EU, and a minus beside a plus.
    if not listed and missing == {"NA"} and others and all(map(_is_code, others)):
        doubtful.add("NA")
    if "+" in others:
        doubtful |= missing & {"-", "--"}
    missing -= doubtful
    return missing | {text for text in doubtful if _stands_among_numbers(table, text)}


def _is_code(text: str) -> bool:
    return len(text) == 2 and text.isalpha() and text.isupper() and text != "NO"


def _stands_among_numbers(table: RawTable, text: str) -> bool:
    for cells in table.columns:
        if cells.holds(text):
            values = looks_numeric(cells.head())
            numeric = np.isfinite(values).any() and not np.isinf(values).any()
            if numeric and text in map(str.strip, cells):
                return True
    return False


def _with_unasked(table: Table, column: Column, *, new: bool) -> Table:
    """The table with the column's `otherwise` in the empty cells of those who were not asked."""
    if column.name not in table.names:
        return table
    j = table.names.index(column.name)
    columns, values, empty = list(table.columns), list(table.values), table.empty_cells(j)
    asked, unasked = table.meets(column.only_if)
    value: Any = column.otherwise
    if column.levels:
        levels = tuple(dict.fromkeys([*columns[j].levels, value]))
        columns[j], value = replace_fields(columns[j], levels=levels), levels.index(value)
    answered = ~empty & (values[j] != value)
    values[j] = np.where(unasked & empty, value, values[j])
    if not new:
        if answered[unasked].sum() > max(unasked.sum() / 2, 4):
            raise InputError(
                f"Column {column.name!r} has an answer in most of the rows where its only_if is "
                f"false. Correct only_if, or the coding of {quoted(column.only_if)}."
            )
        unknown = empty.any() and not (asked | unasked).any()
        if unknown and not empty.all():
            warn(
                DataWarning,
                f"Column {column.name!r} counts as not held, since without "
                f"{quoted(column.only_if)} it is not known who was asked.",
            )
        if unknown or (asked.any() and empty[asked].all()):
            del columns[j], values[j]
    return replace(table, columns=tuple(columns), values=tuple(values))


def _refuse_twins(names: Sequence[str]) -> None:
    counts = Counter(map(column_key, names))
    if twins := [name for name in names if counts[column_key(name)] > 1]:
        raise InputError(
            f"Columns {quoted(twins)} have one name but for case or spacing. Rename them."
        )
