"""Columns of a Parquet file."""

from typing import IO, Any

import numpy as np

from fedquantile.data.limits import require_few_columns, require_honest_packing
from fedquantile.data.reading.raw import END, Cells, Progress, RawTable, ReadOptions, widened
from fedquantile.errors import InputError, MissingExtraError


def parquet_table(
    file: IO[bytes], size: int, source: str, options: ReadOptions, progress: Progress
) -> RawTable:
    """The whole file. Its rows are numbered from 1 in place of lines."""
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise MissingExtraError.naming("parquet", f"Reading {source}") from None
    blocks, n_rows = [], 0
    try:
        parquet = pyarrow.parquet.ParquetFile(file, pre_buffer=False)
        names = parquet.schema_arrow.names
        require_few_columns(len(names), source)
        require_honest_packing(parquet.metadata.num_rows * len(names), size, source)
        kept = [j for j, name in enumerate(names) if not name.startswith("__index_level_")]
        for batch in parquet.iter_batches(batch_size=8192, use_threads=False):
            if batch.num_rows:
                blocks.append([_cells(batch.column(j)) for j in kept])
                n_rows += batch.num_rows
                progress(f"Reading {source}", n_rows / max(parquet.metadata.num_rows, n_rows))
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError):
        raise InputError(f"{source} is a damaged Parquet file. Copy or save it again.") from None
    columns = tuple(Cells.joined(column) for column in zip(*blocks, strict=True))
    header = tuple(names[j] for j in kept)
    return RawTable(source, header, columns, np.arange(1, n_rows + 1), options)


def _cells(values: Any) -> Cells:
    from pyarrow import types

    if types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if types.is_decimal(values.type):
        return Cells.of(["" if value is None else float(value) for value in values.to_pylist()])
    if types.is_floating(values.type) or types.is_integer(values.type):
        numbers = values.to_numpy(zero_copy_only=False)
        # More digits than a float has make a whole number a code.
        if types.is_floating(values.type) or not (np.abs(numbers.astype(float)) >= 2**53).any():
            return Cells((END * (len(numbers) - 1),), widened(numbers))
    return Cells.of(["" if v is None else str(v).replace(END, " ") for v in _as_python(values)])


def _as_python(values: Any) -> list[Any]:
    import pyarrow

    try:
        cells: list[Any] = values.to_pylist()
    except (OverflowError, ValueError):
        # Python has no date for 9999-12-31 in a later time zone, or for what lies beyond.
        zoned = pyarrow.types.is_timestamp(values.type)
        plain = values.cast(pyarrow.timestamp(values.type.unit)) if zoned else values
        return list(plain.cast(pyarrow.string()).to_pylist())
    return [c.decode(errors="backslashreplace") if isinstance(c, bytes) else c for c in cells]
