"""A user's frame, array or series as a `RawTable`, so that it is typed just as a file is."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats, Ints
from fedquantile.errors import InputError
from fedquantile.study.column import Column
from fedquantile.tables.readers.cells import END, FRAME, Cells, RawTable, ReadOptions
from fedquantile.tables.table import factorize

_NUMBER_KINDS = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


def to_pandas(X: Any) -> Any:
    """Another library's frame or series as a pandas one; anything else as it is."""
    if isinstance(X, pd.DataFrame | pd.Series | np.ndarray | list | tuple | RawTable | None):
        return X
    import narwhals as nw  # slow to import, and a command has no use for it

    wrapped = nw.from_native(X, pass_through=True, allow_series=True)
    if isinstance(wrapped, nw.LazyFrame):
        raise InputError("X is a lazy frame. Call .collect() on it first.")
    # Through NumPy, since `to_pandas` would need pyarrow.
    if isinstance(wrapped, nw.DataFrame):
        return pd.DataFrame({name: wrapped[name].to_numpy() for name in wrapped.columns})
    if isinstance(wrapped, nw.Series):
        return pd.Series(wrapped.to_numpy(), name=wrapped.name or None)
    return X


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


class FrameCells(Cells):
    """A series' cells. They are converted on first use, as an unused one may hold anything."""

    series: pd.Series

    def __init__(self, series: pd.Series) -> None:
        vars(self).update(series=series, declared=None)

    @cached_property
    def stored(self) -> Floats | None:  # type: ignore[override]
        """Times are seconds since 1970."""
        series, kind = self.series, pd.api.types.infer_dtype(self.series)
        if kind in ("date", "datetime"):
            series = pd.to_datetime(series)
        if series.dtype.kind == "c":
            raise InputError(f"{series.name!r} holds complex numbers. Complex data not supported.")
        if series.dtype.kind == "M":
            series = series - pd.Timestamp(0, tz=series.dt.tz)
        if series.dtype.kind == "m":
            series = series.dt.total_seconds()
        elif series.dtype.kind not in "biuf" and kind not in _NUMBER_KINDS:
            return None
        values: Floats = series.to_numpy(dtype=np.float64, na_value=np.nan)
        return values

    @cached_property
    def blocks(self) -> tuple[str, ...]:  # type: ignore[override]
        if self.all_stored:
            return (END * (len(self.series) - 1),)
        codes, texts = self.factorize()
        return (END.join(np.array([text.replace(END, " ") for text in texts], object)[codes]),)

    @property
    def all_stored(self) -> bool:
        return self.stored is not None

    def factorize(self) -> tuple[Ints, list[str]]:
        codes, texts = factorize(self.series)
        return np.where(codes < 0, len(texts), codes), [*texts, ""]


def raw_table(X: Any, wanted: Sequence[Column] | None = None) -> RawTable:
    """An array's columns are x0, x1, ..., or else the `wanted` ones in their order."""
    if isinstance(X, RawTable):
        return X
    frame, names = named_frame(X, wanted)
    columns = tuple(FrameCells(series) for _, series in frame.items())
    return RawTable(FRAME, tuple(names), columns, frame.index, ReadOptions(), unit="row")


def raw_column(series: pd.Series, name: str) -> RawTable:
    """An argument such as `y`, as a table of one column."""
    return RawTable(name, ("",), (FrameCells(series),), series.index, ReadOptions(), unit="row")
