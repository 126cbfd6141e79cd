"""A user's frame or array as plain, typed columns."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.data.names import column_key, level_text, match_levels, sorted_levels
from fedquantile.data.study import Column, Study
from fedquantile.errors import InputError, quoted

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
    spelling, and an array's are matched by position. Levels not listed there come last.
    """
    wanted = study.columns if study is not None else like
    series, n_rows = _named_series(X, wanted)
    given = tuple(series)
    if wanted is None:
        return _of_parts([_inferred(name, s) for name, s in series.items()], n_rows, given)
    by_key = {column_key(name): s for name, s in series.items()}
    present = [column for column in wanted if column_key(column.name) in by_key]
    return _of_parts([_declared(c, by_key[column_key(c.name)]) for c in present], n_rows, given)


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


def as_numbers(series: pd.Series, what: str) -> Floats:
    """Floats, NaN where empty. Times are seconds since 1970. Words and infinities are refused."""
    if isinstance(series.dtype, pd.CategoricalDtype):
        series = series.astype(object)
    if series.dtype.kind in "Mm":
        origin = pd.Timestamp(0, tz=series.dt.tz) if series.dtype.kind == "M" else pd.Timedelta(0)
        series = (series - origin).dt.total_seconds()
    elif series.dtype.kind == "c":
        raise InputError(f"{what} holds complex numbers. Complex data not supported.")
    elif series.dtype.kind not in "biuf":
        parsed = pd.to_numeric(series.astype(object), errors="coerce")
        words = series[parsed.isna() & series.notna()].astype(str).str.strip()
        if len(words := words[words != ""]):
            raise InputError(
                f"{what} should hold numbers, but {len(words)} of its cells do not, first "
                f"{words.iloc[0]!r} in row {words.index[0]}. Correct or empty them."
            )
        series = parsed
    values: Floats = (
        series.to_numpy()
        if series.dtype == np.float64
        else series.to_numpy(dtype=np.float64, na_value=np.nan)
    )
    if infinite := np.count_nonzero(np.isinf(values)):
        raise InputError(f"{what} has {infinite} infinite values. Correct or empty them.")
    return values


def _named_series(X: Any, wanted: Sequence[Column] | None) -> tuple[dict[str, pd.Series], int]:
    X = to_pandas(X)
    if isinstance(X, pd.DataFrame):
        frame = X
        names = [f"x{name}" if isinstance(name, int) else str(name) for name in X.columns]
    else:
        frame = array_frame(X)
        names = [f"x{j}" for j in range(frame.shape[1])]
        if wanted is not None and not {column.name for column in wanted} <= set(names):
            if len(wanted) != len(names):
                raise InputError(
                    f"X is an array of {len(names)} columns, where {len(wanted)} are expected. "
                    "Pass a frame, whose columns are matched by name."
                )
            names = [column.name for column in wanted]
    keys = pd.Index([column_key(name) for name in names])
    if keys.has_duplicates:
        twins = np.array(names)[keys.duplicated(keep=False)]
        raise InputError(
            f"Columns {quoted(twins)} have one name but for case or spacing. Rename them."
        )
    return {name: frame.iloc[:, j] for j, name in enumerate(names)}, len(frame)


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
    codes, levels = factorize(series)
    if not levels:
        return Column(name), np.full(len(series), np.nan)
    if kind != "categorical" and len(levels) > 20:
        words = pd.to_numeric(pd.Series(levels), errors="coerce").isna()
        if 0 < words.mean() < 0.1:
            # Numbers with a stray word are a mistake to report, not hundreds of levels.
            return Column(name), as_numbers(series, f"Column {name!r}")
    return Column(name, "categorical", levels), codes


def _declared(column: Column, series: pd.Series) -> tuple[Column, Any]:
    if not column.levels:
        return column, as_numbers(series, f"Column {column.name!r}")
    codes, levels = in_listed_order(*factorize(series), column.levels)
    return replace_fields(column, levels=levels), codes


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
