"""Columns of a Parquet file."""

from typing import IO, Any

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.data.reading.raw import END, Cells, Progress, RawTable, ReadOptions
from fedquantile.errors import InputError, MissingExtraError


def parquet_table(
    file: IO[bytes], source: str, options: ReadOptions, progress: Progress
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
        kept = [j for j, name in enumerate(names) if not name.startswith("__index_level_")]
        for batch in parquet.iter_batches(batch_size=8192, use_threads=False):
            if batch.num_rows:
                blocks.append([_cells(batch.column(j)) for j in kept])
                n_rows += batch.num_rows
                progress(f"Reading {source}", n_rows / max(parquet.metadata.num_rows, n_rows))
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
            return Cells((END * (len(numbers) - 1),), _widened(numbers))
    return Cells.of(["" if v is None else str(v).replace(END, " ") for v in values.to_pylist()])


def _widened(numbers: np.ndarray) -> Floats:
    """Doubles. A single becomes the shortest decimal that it stands for: 0.1, not 0.100000001."""
    wide: Floats = numbers.astype(float)
    if numbers.dtype != np.float32:
        return wide
    result = wide.copy()
    with np.errstate(all="ignore"):
        leading = np.floor(np.log10(np.abs(wide)))
        for digits in (9, 8, 7, 6):
            places = digits - 1 - leading
            power = 10.0 ** np.abs(places)
            short = np.where(
                places < 0, np.rint(wide / power) * power, np.rint(wide * power) / power
            )
            np.copyto(result, short, where=short.astype(np.float32) == numbers)
    return result
