"""A user's frame or array as plain, typed columns."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.data.names import (
    MAYBE_MISSING,
    MISSING,
    SPECIAL_MISSING,
    MissingCode,
    column_key,
    is_code,
    level_text,
    match_levels,
    named,
    sorted_levels,
    yes_or_no,
)
from fedquantile.data.study import Column, Study, conditional_columns
from fedquantile.errors import DataWarning, InputError, quoted
from fedquantile.notes import warn

RANGE_REMEDY = "Correct or empty them, or give their missing_codes or factor in the site's mapping."
_EMPTY = MISSING | MAYBE_MISSING
_NUMBER_KINDS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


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


def as_table(X: Any, study: Study | None = None, *, like: Sequence[Column] | None = None) -> Table:
    """Type the columns of a pandas or polars frame, or of an array (named x0, x1, ...).

    With a study, or `like` some fitted columns, only those are taken, in that order, type and
    spelling, and an array's are matched by position. Levels not listed there come last. Missing
    codes are emptied, and the study's `only_if` is applied.
    """
    wanted = study.coded_columns if study is not None and like is None else like
    frame, names = named_frame(X, wanted)
    conditional = conditional_columns(study.columns) if study else []
    if study is not None and like is not None:
        # A model need not use the column that says who was asked.
        needed = {name for c in conditional for name in c.only_if} - {c.name for c in like}
        wanted = [*like, *(column for column in study.coded_columns if column.name in needed)]
    if wanted is None:
        _refuse_twins(names)
        parts = [_inferred(name, frame.iloc[:, j]) for j, name in enumerate(names)]
    else:
        parts = []
        for column in wanted:
            if found := named(names, column.name):
                _refuse_twins([names[j] for j in found])
                parts.append(_declared(column, frame.iloc[:, found[0]], new=like is not None))
    table = Table(tuple(c for c, _ in parts), tuple(v for _, v in parts), len(frame), tuple(names))
    for column in conditional:
        table = _with_unasked(table, column, new=like is not None)
    return (table if like is None else table.select(c.name for c in like)).take(slice(None))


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


def to_pandas(X: Any) -> Any:
    """Another library's frame or series as a pandas one; anything else as it is."""
    if isinstance(X, pd.DataFrame | pd.Series | np.ndarray | list | tuple):
        return X
    wrapped = nw.from_native(X, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise InputError("X is a lazy frame. Call .collect() on it first.")
    # Through NumPy, since `to_pandas` would need pyarrow.
    if isinstance(wrapped, nw.DataFrame):
        return pd.DataFrame({name: wrapped[name].to_numpy() for name in wrapped.columns})
    if isinstance(wrapped, nw.Series):
        return pd.Series(wrapped.to_numpy(), name=wrapped.name or None)
    return X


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


def as_levels(series: pd.Series, column: Column) -> tuple[Ints, tuple[str, ...]]:
    """Codes into the column's levels and then any others. Unlisted words for missing are empty."""
    codes, levels = in_listed_order(*factorize(series), column.levels)
    words, listed = MISSING if column.levels else SPECIAL_MISSING, len(column.levels)
    kept = [
        j < listed or not (level.casefold() in words or is_code(level, column.missing_codes))
        for j, level in enumerate(levels)
    ]
    if all(kept):
        return codes, levels
    return recode(codes, np.where(kept, np.cumsum(kept) - 1, -1)), tuple(compress(levels, kept))


def as_numbers(series: pd.Series, what: str, missing: Sequence[MissingCode] = ()) -> Floats:
    """Floats, NaN where empty or `missing`. Times are seconds since 1970, and yes is 1.

    Other words, and infinities, are refused.
    """
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.astype(object)
    if series.dtype.kind in "Mm":
        origin = pd.Timestamp(0, tz=series.dt.tz) if series.dtype.kind == "M" else pd.Timedelta(0)
        series = (series - origin).dt.total_seconds()
    elif series.dtype.kind == "c":
        raise InputError(f"{what} holds complex numbers. Complex data not supported.")
    elif series.dtype.kind not in "biuf":
        series = _parsed(series.astype(object), what, missing)
    values: Floats = (
        series.to_numpy()
        if series.dtype == np.float64
        else series.to_numpy(dtype=np.float64, na_value=np.nan)
    )
    if infinite := np.count_nonzero(np.isinf(values)):
        raise InputError(f"{what} has {infinite} infinite values. Correct or empty them.")
    return without_codes(values, missing)


def without_codes(values: Floats, missing: Sequence[MissingCode]) -> Floats:
    """The values, with NaN for the codes that are numbers."""
    codes = np.array([code for code in missing if not isinstance(code, str)])
    if not len(codes):
        return values
    # 999.9 as a single is another number.
    with np.errstate(over="ignore"):
        return np.where(np.isin(values, [codes, codes.astype(np.float32)]), np.nan, values)


def _parsed(series: pd.Series, what: str, missing: Sequence[MissingCode]) -> pd.Series:
    parsed = pd.to_numeric(series, errors="coerce")
    words = series[parsed.isna() & series.notna()].astype(str).str.strip()
    empty = [w for w in words.unique() if w.casefold() in _EMPTY or is_code(w, missing)]
    if not len(words := words[~words.isin(empty)]):
        return parsed
    codes, texts = factorize(series)
    if answers := yes_or_no("" if is_code(text, missing) else text for text in texts):
        return pd.Series(np.append(answers, np.nan)[codes])
    raise InputError(
        f"{what} should hold numbers, but {len(words)} of its cells do not, first "
        f"{words.iloc[0]!r} in row {words.index[0]}. Correct or empty them."
    )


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


def named_frame(X: Any, wanted: Sequence[Column] | None) -> tuple[pd.DataFrame, list[str]]:
    X = to_pandas(X)
    if isinstance(X, pd.DataFrame):
        return X, [f"x{name}" if isinstance(name, int) else str(name) for name in X.columns]
    frame = array_frame(X)
    names = [f"x{j}" for j in range(frame.shape[1])]
    if wanted is None or {column.name for column in wanted} <= set(names):
        return frame, names
    if len(wanted) != len(names):
        raise InputError(
            f"X is an array of {len(names)} columns, where {len(wanted)} are expected. "
            "Pass a frame, whose columns are matched by name."
        )
    return frame, [column.name for column in wanted]


def _refuse_twins(names: Sequence[str]) -> None:
    counts = Counter(map(column_key, names))
    if twins := [name for name in names if counts[column_key(name)] > 1]:
        raise InputError(
            f"Columns {quoted(twins)} have one name but for case or spacing. Rename them."
        )


def array_frame(X: Any) -> pd.DataFrame:
    """A two-dimensional array, or a list of rows, as a frame."""
    if hasattr(X, "toarray"):
        raise InputError("X is sparse, which is not supported. Pass X.toarray().")
    if isinstance(X, np.ma.MaskedArray):
        return pd.DataFrame(X)
    array = np.array(X, dtype=object) if isinstance(X, list | tuple) else np.asarray(X)
    if array.ndim != 2:
        raise InputError(
            f"X must be a frame or a 2-dimensional array, but has {array.ndim} dimensions. "
            "Reshape your data: one column is X.reshape(-1, 1)."
        )
    return pd.DataFrame(array, copy=False)


def _inferred(name: str, series: pd.Series) -> tuple[Column, Any]:
    kind = pd.api.types.infer_dtype(series)
    if kind in ("date", "datetime"):
        series = pd.to_datetime(series)
    if series.dtype.kind in "biufcMm" or kind in _NUMBER_KINDS:
        return Column(name), as_numbers(series, f"Column {name!r}")
    codes, levels = as_levels(series, Column(name))
    if not levels:
        return Column(name), np.full(len(series), np.nan)
    if kind != "categorical" and len(levels) > 20:
        words = pd.to_numeric(pd.Series(levels), errors="coerce").isna()
        if 0 < words.mean() < 0.1:
            # Numbers with a stray word are a mistake to report, not hundreds of levels.
            return Column(name), as_numbers(series, f"Column {name!r}")
    return Column(name, "categorical", levels), codes


def _declared(column: Column, series: pd.Series, *, new: bool) -> tuple[Column, Any]:
    if column.levels:
        codes, levels = as_levels(series, column)
        return replace_fields(column, levels=levels), codes
    values = as_numbers(series, f"Column {column.name!r}", column.missing_codes)
    if not new and column.range and len(rows := outside_range(column, values)):
        first = f"{level_text(values[rows[0]])} in row {series.index[rows[0]]}"
        raise InputError(f"{range_fault(column, len(rows), first)} {RANGE_REMEDY}")
    return column, values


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
