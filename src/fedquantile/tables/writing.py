"""Writing tables that a spreadsheet opens without running anything."""

import codecs
import gzip
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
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
from fedquantile.tables.readers.text import rows_in_block

_FORMULA = re.compile(r"\s*[-+=@＝＋－＠]|[\t\r]")
_OTHER_SIGNS = "+=@＝＋－＠\t\r"
_LOOSE_MINUS = re.compile(r"-(?![0-9]++(?:\.[0-9]++)?+(?:\0|\Z))")  # not that of a plain number
_HARMLESS = re.compile(r"\s*([-+]+|[-+]inf|[-+][\d.,]+ ?%)\s*", re.IGNORECASE)


def write_table(path: FilePath, raw: RawTable, added: Mapping[str, Any] | pd.DataFrame) -> None:
    """Every row of `raw` as it was typed, followed by the `added` columns.

    The added columns keep their names; a column of the user's that has one of them is renamed.
    """
    frame, raw = pd.DataFrame(added), raw.unmapped or raw
    if len(frame) != raw.n_rows:
        raise InputError(f"{len(frame)} rows cannot be added to the {raw.n_rows} of {raw.source}.")
    names = [str(name) for name in frame.columns]
    step = rows_in_block(len(raw.columns))
    columns = [*(_typed_blocks(cells, step) for cells in raw.columns), *_frame_blocks(frame, step)]
    typed_ascii = all(block.isascii() for cells in raw.columns for block in cells.blocks)
    header = [*_apart_from(names, raw), *names]
    _write(path, header, columns, is_ascii=typed_ascii and _is_ascii(frame))


def write_frame(path: FilePath, frame: pd.DataFrame) -> None:
    """A frame without its index. Numbers keep every digit, and missing values are empty."""
    header = [str(name) for name in frame.columns]
    columns = _frame_blocks(frame, rows_in_block(len(header) or 1))
    _write(path, header, columns, is_ascii=_is_ascii(frame))


def check_table_name(path: FilePath) -> None:
    """Refuse a name that promises another format than the text that is written."""
    if Path(path).suffix.lower() in (".xlsx", ".xls", ".ods", ".parquet", ".zip"):
        raise InputError(f"Cannot write {path}: tables are written as .csv, .tsv or .csv.gz.")


def as_text(cell: str) -> str:
    """`cell`, with an apostrophe in front if a spreadsheet would run it as a formula."""
    if _FORMULA.match(cell) and not (is_number(cell) or _HARMLESS.fullmatch(cell)):
        return "'" + cell
    return cell


def _typed_blocks(cells: Cells, step: int) -> Iterator[str]:
    """In blocks of `step` cells, which is how a file of text is usually held already."""
    blocks: Iterable[str] = cells.blocks
    *sizes, last = (block.count(END) + 1 for block in blocks)
    if cells.stored is not None or set(sizes) - {step} or last > step:
        texts = iter(cells)
        blocks = map(END.join, iter(lambda: list(islice(texts, step)), []))
    for block in blocks:
        doubtful = any(sign in block for sign in _OTHER_SIGNS) or _LOOSE_MINUS.search(block)
        yield END.join(map(as_text, block.split(END))) if doubtful else block


def _frame_blocks(frame: pd.DataFrame, step: int) -> list[Iterator[str]]:
    return [_series_blocks(series, step) for _, series in frame.items()]


def _series_blocks(series: pd.Series, step: int) -> Iterator[str]:
    values, empty = series.array, series.isna().to_numpy()
    for start in range(0, len(series), step):
        part = values[start : start + step]
        if series.dtype == np.float64 and np.isfinite(numbers := np.asarray(part)).all():
            # The same shortest digits as `repr` gives, ten times as fast.
            yield msgspec.json.encode(numbers.tolist())[1:-1].decode().replace(",", END)
        else:
            pairs = zip(part.tolist(), empty[start : start + step], strict=True)
            yield END.join("" if missing else _cell(value) for value, missing in pairs)


def _cell(value: Any) -> str:
    return repr(float(value)) if isinstance(value, float) else as_text(str(value).replace(END, " "))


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
        file.write(_lines([_cell(name) for name in header], separator))
        for blocks in zip(*columns, strict=True):
            file.write(_lines(blocks, separator))


def _lines(blocks: Sequence[str], separator: str) -> bytes:
    """Some rows as the `csv` module would write them, from a block of each column.

    The cells' bytes are moved all at once, which is twice as fast as a string for each cell.
    """
    columns = [_quoted(block, separator, alone=len(blocks) == 1) for block in blocks] or [""]
    # Each cell closes with one byte. A further, empty column gives a line's end its second.
    text = END.join([*columns, END * (columns[0].count(END) + 1)])
    data = np.frombuffer(text.encode(errors="replace"), np.uint8)
    ends = np.flatnonzero(data == ord(END))
    by_row = np.arange(len(ends)).reshape(len(columns) + 1, -1).T.ravel()
    sizes = np.diff(ends, prepend=-1)[by_row]
    moved = sizes.cumsum() - 1
    places = np.repeat(ends[by_row] - moved, sizes)
    places += np.arange(len(data))
    lines, marks = data.take(places), (separator * (len(columns) - 1) + "\r\n").encode()
    lines[moved.reshape(-1, len(marks))] = np.frombuffer(marks, np.uint8)
    return lines.tobytes()


def _quoted(block: str, separator: str, *, alone: bool) -> str:
    """With quotation marks where a cell needs them. An empty one `alone` would be a blank line."""
    signs = separator + '"\r\n'
    if not (alone or any(sign in block for sign in signs)):
        return block
    needs = re.compile(f"[{signs}]" + "|^$" * alone).search
    cells = block.split(END)
    return END.join('"' + cell.replace('"', '""') + '"' if needs(cell) else cell for cell in cells)
