"""Writing tables that a spreadsheet opens without running anything."""

import codecs
import csv
import gzip
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pandas as pd

from fedquantile.data.names import column_key
from fedquantile.data.reading.numbers import is_number
from fedquantile.data.reading.raw import END, Cells, RawTable
from fedquantile.errors import DataWarning, InputError
from fedquantile.files import FilePath, write_atomic
from fedquantile.notes import warn

_FORMULA = re.compile(r"\s*[-+=@＝＋－＠]|[\t\r]")
_SIGNS = "-+=@＝＋－＠\t\r"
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
    _write(path, [*_apart_from(names, raw), *names], columns)


def write_frame(path: FilePath, frame: pd.DataFrame) -> None:
    """A frame without its index. Numbers keep every digit, and missing values are empty."""
    _write(path, [str(name) for name in frame.columns], _frame_cells(frame))


@contextmanager
def all_or_nothing(paths: Iterable[Path | None]) -> Iterator[None]:
    """If the block fails, put these files back as they were, so that no two results are mixed."""
    before = {p: p.read_bytes() if p.is_file() else None for p in paths if p is not None}
    try:
        yield
    except BaseException:
        for path, content in before.items():
            if content is None and path.is_file():
                path.unlink()
            elif content is not None and path.read_bytes() != content:
                write_atomic(path, content)
        raise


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
    if not any(sign in block for sign in _SIGNS):
        return texts
    try:
        sum(map(float, texts))
    except ValueError:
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
            text = f"Column {name!r} of {raw.source} is written as {renamed!r}, beside the new one."
            warn(DataWarning, text)
    return header


def _write(path: FilePath, header: Sequence[str], columns: Sequence[Iterable[str]]) -> None:
    check_table_name(path)
    name = Path(path).name.lower()
    separator = "\t" if name.removesuffix(".gz").endswith((".tsv", ".tab")) else ","
    buffer = io.BytesIO()
    with io.TextIOWrapper(buffer, "utf-8", errors="replace", newline="") as text:
        writer = csv.writer(text, delimiter=separator)
        writer.writerow(map(as_text, header))
        rows = zip(*columns, strict=True)
        while block := list(islice(rows, _BLOCK_ROWS)):
            joined = END.join(map(END.join, block))
            if len(header) < 2 or any(mark in joined for mark in (separator, '"', "\r", "\n")):
                writer.writerows(block)
            else:  # nothing needs quoting, and joining is several times as fast
                text.write("\r\n".join(map(separator.join, block)) + "\r\n")
        text.flush()
        data = buffer.getvalue()
    # Excel takes text for UTF-8 only if it is marked.
    if not data.isascii() and not name.endswith(".gz"):
        data = codecs.BOM_UTF8 + data
    write_atomic(path, gzip.compress(data, 6, mtime=0) if name.endswith(".gz") else data)
