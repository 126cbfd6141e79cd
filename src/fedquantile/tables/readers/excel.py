"""Rows of an Excel workbook."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator, Set
from contextlib import contextmanager
from itertools import chain, islice
from typing import IO, Any

from fedquantile.errors import FedQuantileError, InputError, MissingExtraError, quoted
from fedquantile.notes import option
from fedquantile.study.limits import require_honest_packing
from fedquantile.tables.readers.cells import END, ReadOptions, Record
from fedquantile.tables.readers.text import HEAD_ROWS, HeadedRecords, find_header, trimmed_width

_MERGED = re.compile(rb'mergeCell ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')


def excel_rows(file: IO[bytes], source: str, keys: Set[str], options: ReadOptions) -> HeadedRecords:
    """The rows of the named sheet, or of the only one that has the known column names."""
    sheets = {sheet.title: sheet for sheet in _workbook(file, source, computed=False).worksheets}
    names = [name for name, sheet in sheets.items() if sheet.sheet_state == "visible"]
    if options.sheet is not None:
        names = [name for name in sheets if name.casefold() == options.sheet.casefold()]
        if not names:
            raise InputError(f"{source} has no sheet {options.sheet!r}, only {quoted(sheets)}.")
    found = {}
    for name in names:
        records = _filled_down(_records(file, source, sheets[name]), _merges(sheets[name], source))
        head = list(islice(records, HEAD_ROWS + (options.header_line or 0)))
        width = max((len(cells) for _, cells in head), default=0)
        if header := find_header(list(_padded(iter(head), width)), keys, options.header_line):
            rest = _padded(chain(head[header.line :], records), width)
            # A sheet of notes may name a column too, but not in its first full row.
            plain = find_header(head, set(), None)
            on_top = plain is not None and plain.line >= header.line
            merit = header.matched, header.below > 0, on_top
            found[name] = merit, HeadedRecords(header, rest, options)
    best = [name for name in found if found[name][0] == max(m for m, _ in found.values())]
    if len(best) > 1:
        raise InputError(
            f"{source} has tables on sheets {quoted(best)}. Choose one with {option('sheet')}."
        )
    return found[best[0]][1] if best else HeadedRecords(None, iter(()), options)


def _merges(sheet: Any, source: str) -> dict[int, list[tuple[int, int]]]:
    """By the first line of cells merged downwards: their position in the row, and last line."""
    from openpyxl.utils import column_index_from_string

    merges: dict[int, list[tuple[int, int]]] = {}
    # openpyxl reports merges only when it holds a whole sheet in memory.
    with _parsing(source), sheet._get_source() as xml:
        tail = b""
        while block := xml.read(2**20):
            text, _, tail = (tail + block).rpartition(b">")
            for letters, first, last in _MERGED.findall(text):
                place = column_index_from_string(letters.decode()) - 1, int(last)
                merges.setdefault(int(first), []).append(place)
    return merges


def _filled_down(
    records: Iterator[Record], merges: dict[int, list[tuple[int, int]]]
) -> Iterator[Record]:
    """A merged cell stands for every row that it spans, but is stored in the first alone."""
    spanning: dict[int, tuple[int, Any]] = {}
    for line, cells in records:
        for position, (last, value) in spanning.items():
            if line <= last and cells:
                cells += [""] * (position + 1 - len(cells))
                cells[position] = value
        spanning |= {j: (last, cells[j]) for j, last in merges.get(line, ()) if j < len(cells)}
        yield line, cells


def _padded(records: Iterator[Record], width: int) -> Iterator[Record]:
    return ((line, cells + [""] * (width - len(cells))) for line, cells in records)


@contextmanager
def _parsing(source: str) -> Iterator[None]:
    """openpyxl warns of styles that it lacks, and raises almost anything at a damaged file."""
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (FedQuantileError, MemoryError):
        raise
    except Exception:
        raise InputError(
            f"{source} is damaged, or is an archive that is not an .xlsx workbook. "
            "Unpack it, or save it again as .xlsx or CSV."
        ) from None


def _workbook(file: IO[bytes], source: str, *, computed: bool) -> Any:
    try:
        import openpyxl
    except ImportError:
        raise MissingExtraError.naming("excel", f"Reading {source}") from None
    with _parsing(source):
        parts = zipfile.ZipFile(file).infolist()
        sizes = sum(p.file_size for p in parts), sum(p.compress_size for p in parts)
        require_honest_packing(*sizes, source)
        return openpyxl.load_workbook(file, read_only=True, data_only=computed)


def _sheet_rows(sheet: Any, source: str) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # some programs record a smaller size than the sheet has
    rows = enumerate(sheet.iter_rows(min_row=1, min_col=1), start=1)
    while True:
        with _parsing(source):
            batch = list(islice(rows, 256))
        if not batch:
            return
        yield from batch


def _records(file: IO[bytes], source: str, sheet: Any) -> Iterator[Record]:
    results = None
    for line, row in _sheet_rows(sheet, source):
        if any(cell.data_type == "f" for cell in row):
            results = results or _sheet_rows(
                _workbook(file, source, computed=True)[sheet.title], source
            )
            computed = next(cells for number, cells in results if number == line)
            # A formula that was never computed stays as it is, and so is not taken for empty.
            row = [
                typed if result.value is None and result.data_type == "n" else result
                for typed, result in zip(row, computed, strict=True)
            ]
        with _parsing(source):
            cells = [_value(cell) for cell in row]
        yield line, cells[: trimmed_width(cells)]


def _value(cell: Any) -> str | float:
    value = cell.value
    if value is None:
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int):
        padded = re.fullmatch("0+", cell.number_format or "")
        text = str(value).zfill(len(padded[0]) if padded else 0)
        # Leading zeros, or more digits than a float has, make it a code.
        return float(value) if text == str(value) and abs(value) < 2**53 else text
    if isinstance(value, float):
        return value
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    return str(value).replace(END, " ")
