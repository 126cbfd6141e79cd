"""Writing tables that a spreadsheet opens without running anything."""

import codecs
import csv
import gzip
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from fedquantile.errors import InputError
from fedquantile.files import FilePath, open_atomic
from fedquantile.notes import remark
from fedquantile.study.names import column_key
from fedquantile.tables.numbers import is_number
from fedquantile.tables.readers.cells import END, Cells, RawTable

_FORMULA = re.compile(r"\s*[-+=@＝＋－＠]|[\t\r]")
_OTHER_SIGNS = "+=@＝＋－＠\t\r"
_LOOSE_MINUS = re.compile(r"-(?![0-9]++(?:\.[0-9]++)?+(?:\0|\Z))")  # not that of a plain number
_BLOCK_ROWS = 500
_HARMLESS = re.compile(r"\s*([-+]+|[-+]inf|[-+][\d.,]+ ?%)\s*", re.IGNORECASE)


def write_table(path: FilePath, raw: RawTable, added: Mapping[str, Any] | pd.DataFrame) -> None:
    """Every row of `raw` as it was typed, followed by the `added` columns.

    The added columns keep their names; a column of the user's that has one of them is renamed.
    """
    frame, raw = pd.DataFrame(added), raw.unmapped or raw
    if len(frame) != raw.n_rows:
        raise InputError(f"{len(frame)} rows cannot be added to the {raw.n_rows} of {raw.source}.")
    names = [str(name) for name in frame.columns]
    columns = [*map(_typed_cells, raw.columns), *_frame_cells(frame)]
    typed_ascii = all(block.isascii() for cells in raw.columns for block in cells.blocks)
    header = [*_apart_from(names, raw), *names]
    _write(path, header, columns, is_ascii=typed_ascii and _is_ascii(frame))


def write_frame(path: FilePath, frame: pd.DataFrame) -> None:
    """A frame without its index. Numbers keep every digit, and missing values are empty."""
    header = [str(name) for name in frame.columns]
    _write(path, header, _frame_cells(frame), is_ascii=_is_ascii(frame))


def check_table_name(path: FilePath) -> None:
    """Refuse a name that promises another format than the text that is written."""
    if Path(path).suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".zip"):
        raise InputError(f"Cannot write {path}: tables are written as .csv, .tsv or .csv.gz.")


def as_text(cell: str) -> str:
    """`cell`, with an apostrophe in front if a spreadsheet would run it as a formula."""
    if _FORMULA.match(cell) and not (is_number(cell) or _HARMLESS.fullmatch(cell)):
        return "'" + cell
    return cell


def _typed_cells(cells: Cells) -> Iterator[str]:
    if cells.stored is not None:
        return map(as_text, cells)
    return chain.from_iterable(map(_block_cells, cells.blocks))


def _block_cells(block: str) -> list[str]:
    texts = block.split(END)
    if any(sign in block for sign in _OTHER_SIGNS) or _LOOSE_MINUS.search(block):
        return [as_text(text) for text in texts]
    return texts


def _frame_cells(frame: pd.DataFrame) -> list[Iterable[str]]:
    return [_series_cells(series) for _, series in frame.items()]


def _series_cells(series: pd.Series) -> Iterator[str]:
    step = 20 * _BLOCK_ROWS
    blocks = (series.iloc[start : start + step] for start in range(0, len(series), step))
    return chain.from_iterable(map(_as_cells, blocks))


def _as_cells(series: pd.Series) -> list[str]:
    if series.dtype == np.float64 and np.isfinite(series.to_numpy()).all():
        # The same shortest digits as `repr` gives, ten times as fast.
        return msgspec.json.encode(series.tolist())[1:-1].decode().split(",")
    return [
        "" if missing else repr(float(value)) if isinstance(value, float) else as_text(str(value))
        for value, missing in zip(series, series.isna(), strict=True)
    ]


def _apart_from(added: Sequence[str], raw: RawTable) -> list[str]:
    """The user's header, with `_input` after each name that an added column has."""
    reserved = set(map(column_key, added))
    taken = reserved | set(map(column_key, raw.header))
    header = list(raw.header)
    for position, name in enumerate(raw.header):
        if column_key(name) in reserved:
            renamed = name.strip()
            while column_key(renamed) in taken:
                renamed += "_input"
            taken.add(column_key(renamed))
            header[position] = renamed
            remark(
                f"Column {name!r} of {raw.source} is written as {renamed!r}, beside the new one."
            )
    return header


def _is_ascii(frame: pd.DataFrame) -> bool:
    texts = frame.select_dtypes(exclude="number")
    return all(str(cell).isascii() for _, series in texts.items() for cell in series)


def _write(
    path: FilePath, header: Sequence[str], columns: Sequence[Iterable[str]], *, is_ascii: bool
) -> None:
    check_table_name(path)
    name = Path(path).name.lower()
    separator = "\t" if name.removesuffix(".gz").endswith((".tsv", ".tab")) else ","
    with ExitStack() as stack:
        file: Any = stack.enter_context(open_atomic(path))
        if name.endswith(".gz"):
            file = stack.enter_context(gzip.GzipFile("", "wb", 6, file, mtime=0))
        elif not (is_ascii and "".join(header).isascii()):
            file.write(codecs.BOM_UTF8)  # Excel takes text for UTF-8 only if it is marked
        text = codecs.getwriter("utf-8")(file, "replace")
        writer = csv.writer(text, delimiter=separator)
        writer.writerow(map(as_text, header))
        rows = zip(*columns, strict=True)
        while block := list(islice(rows, _BLOCK_ROWS)):
            # Where nothing needs quoting, joining is several times as fast as the writer.
            lines = "\r\n".join(map(separator.join, block)) + "\r\n"
            marks = sum(map(lines.count, (separator, "\r", "\n")))
            if len(header) > 1 and marks == len(block) * (len(header) + 1) and '"' not in lines:
                text.write(lines)
            else:
                writer.writerows(block)
