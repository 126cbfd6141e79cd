"""Columns of a Parquet file, as text."""

from typing import IO, Any

import numpy as np

from fedquantile.errors import InputError, MissingExtraError
from fedquantile.workflow.tables.numbers import TWO_READINGS
from fedquantile.workflow.tables.raw import END, Cells, Progress, RawTable, ReadOptions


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
                blocks.append([_block(batch.column(j), options.decimal or ".") for j in kept])
                n_rows += batch.num_rows
                progress(f"Reading {source}", n_rows / max(parquet.metadata.num_rows, n_rows))
    except (pyarrow.ArrowException, OSError, ValueError):
        raise InputError(f"{source} is a damaged Parquet file. Copy or save it again.") from None
    columns = tuple(Cells(column) for column in zip(*blocks, strict=True))
    header = tuple(names[j] for j in kept)
    return RawTable(source, header, columns, np.arange(1, n_rows + 1), options)


def _block(values: Any, decimal: str) -> str:
    import pyarrow.compute

    if pyarrow.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if pyarrow.types.is_floating(values.type) or pyarrow.types.is_decimal(values.type):
        # A further zero tells a true 1.234 from a text that may mean 1234.
        pattern = f"^({TWO_READINGS.pattern})$"
        texts = pyarrow.compute.replace_substring_regex(values.cast("string"), pattern, r"\10")
        return END.join(texts.fill_null("").to_pylist()).replace(".", decimal)
    cells = ("" if value is None else str(value) for value in values.to_pylist())
    return END.join(cell.replace(END, " ") for cell in cells)
