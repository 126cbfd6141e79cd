"""Reading a table from a file of any supported kind."""

import gzip
import io
import re
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from typing import IO, cast

import numpy as np

from fedquantile.errors import InputError
from fedquantile.files import FilePath
from fedquantile.notes import option, remark
from fedquantile.study.limits import MAX_LINE_BYTES, require_few_columns, require_honest_packing
from fedquantile.study.mapping import SiteMapping
from fedquantile.study.names import column_key
from fedquantile.tables.numbers import read_cells
from fedquantile.tables.readers.cells import (
    Cells,
    Progress,
    RawTable,
    ReadOptions,
    Record,
    mapped,
    missing_column,
)
from fedquantile.tables.readers.text import (
    HeadedRecords,
    Header,
    PlainRows,
    delimited_rows,
    is_blank,
    rows_in_block,
    trimmed_width,
)
from fedquantile.tables.readers.typed_files import (
    excel_rows,
    parquet_table,
    program_of,
    statistical_table,
)

_BLOCK_BYTES = 2**20
_MOST_NOTES = 20  # lines of notes below a table
_UNSUPPORTED: dict[bytes | tuple[bytes, ...], str] = {
    b"\xd0\xcf\x11\xe0": "an old (.xls) or password-protected workbook",
    b"%PDF": "a PDF",
    (b"**COMPRESSED**", b"LIB CONTROL"): "from SAS's PROC CPORT, and only PROC CIMPORT opens it",
}
_APPLICABLE = {
    "text": {"separator", "decimal", "encoding", "header_line"},
    "Excel": {"decimal", "sheet", "header_line"},
    "Parquet": {"decimal"},
    "portable SPSS": {"decimal"},
} | {program: {"decimal", "encoding"} for program in ("SAS", "Stata", "SPSS")}

_LABEL = re.compile(
    r"(?:(?P<sum>(?:grand |sub)?total[es]?|totaal|sum|summe|gesamt|somme|suma)"
    r"|mean|average|avg|mittelwert|moyenne)\s*(?:\(.*\))?:?",
    re.IGNORECASE,
)


def read_table(
    path: FilePath,
    *,
    expect: Iterable[str] = (),
    known: Iterable[str] = (),
    options: ReadOptions | None = None,
    progress: Progress | None = None,
    check_header: Callable[[Sequence[str]], None] = lambda names: None,
) -> RawTable:
    """Read CSV or TSV (plain or gzip), Excel, Parquet, SAS, Stata or SPSS, told apart by content.

    The names in `expect` must be in the header, and those in `known` may be. Both help to find
    the header below titles. Empty rows are skipped. `check_header` may refuse a file of text or
    a workbook before its rows are read.
    """
    source, options = str(path), options or ReadOptions()
    mapping = options.mapping or SiteMapping()
    expect, known = list(map(mapping.site_name, expect)), map(mapping.site_name, known)
    try:
        with ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(open(path, "rb"))
            if not file.seekable():
                file = io.BytesIO(file.read())
            keys = {column_key(name) for name in (*expect, *known)}
            table = _read(file, source, expect, keys, options, progress or _quiet, check_header)
    except (EOFError, zlib.error, gzip.BadGzipFile):
        raise InputError(f"{source} is a cut-off or damaged gzip file. Copy it again.") from None
    except OSError as error:
        raise InputError(f"Cannot read {source}: {error.strerror}. Check the path.") from None
    for name in expect:
        table.require(name)
    if not table.n_rows or not table.columns:
        raise InputError(f"{source} has a header but no rows. Check the export.")
    table = without_totals(table)
    return table if options.mapping is None else mapped(table, mapping)


def _quiet(what: str, fraction: float) -> None:
    return None


def _read(
    stored: IO[bytes],
    source: str,
    expect: Iterable[str],
    keys: Set[str],
    options: ReadOptions,
    progress: Progress,
    check_header: Callable[[Sequence[str]], None],
) -> RawTable:
    size = max(stored.seek(0, io.SEEK_END), 1)
    file = stored
    if _start(stored).startswith(b"\x1f\x8b"):
        file = cast(IO[bytes], gzip.GzipFile(fileobj=stored))
    kind = _kind(_start(file), source, options)
    if kind == "text" or file is not stored:
        _check_size(file, size, source, lines=kind == "text")
    if kind == "Parquet":
        return parquet_table(file, size, source, options, progress)
    if program := program_of(_start(file)):
        return statistical_table(file, size, source, program, options)
    rows = (excel_rows if kind == "Excel" else delimited_rows)(file, source, keys, options)
    if rows.header is None:
        if options.header_line:
            raise InputError(
                f"{source} has no row at line {options.header_line} ({option('header_line')})."
            )
        raise InputError(f"{source} is empty. Check the export.")
    # Before any row, since the rows below a wrong header would give a misleading fault.
    for name in expect:
        if column_key(name) not in map(column_key, rows.header.cells):
            raise missing_column(source, name, rows.header.cells)
    require_few_columns(len(rows.header.cells), source)
    check_header(rows.header.cells)
    return _collect(
        source, rows.header, rows, lambda: progress(f"Reading {source}", stored.tell() / size)
    )


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(80)
    file.seek(0)
    return start


def _check_size(file: IO[bytes], packed: int, source: str, *, lines: bool) -> None:
    """One pass in little memory, before the whole text is held."""
    unpacked = line = 0
    while block := file.read(_BLOCK_BYTES):
        unpacked += len(block)
        ends = [at for at in (block.find(b"\n"), block.find(b"\r")) if at >= 0]
        if lines and line + min(ends, default=len(block)) > MAX_LINE_BYTES:
            raise InputError(
                f"{source} has a line of over {MAX_LINE_BYTES:,} bytes, which is the limit. Is it "
                "a table?"
            )
        line = len(block) - max(block.rfind(b"\n"), block.rfind(b"\r")) - 1 + (0 if ends else line)
        require_honest_packing(unpacked, packed, source)
    file.seek(0)


def _kind(start: bytes, source: str, options: ReadOptions) -> str:
    for magic, what in _UNSUPPORTED.items():
        if start.startswith(magic):
            raise InputError(f"{source} is {what}. Save it as CSV, .xlsx or Parquet.")
    kind = "text"
    if start.startswith(b"PK\x03\x04"):
        kind = "Excel"
    elif start.startswith((b"PAR1\x15", b"PAR1\x19")):
        kind = "Parquet"
    elif program := program_of(start):
        kind = program[0]
    for name, value in vars(options).items():
        if value is not None and name not in (*_APPLICABLE[kind], "mapping"):
            raise InputError(
                f"{source} is {kind}, to which {option(name)} does not apply. Leave it out."
            )
    return kind


def _collect(
    source: str, header: Header, rows: HeadedRecords, advance: Callable[[], None]
) -> RawTable:
    names = header.cells
    blocks: list[list[Cells]] = []
    lines = array("q")
    notes: list[Record] = []
    for kind, records in groupby(_whole_rows(source, header, rows.records, notes), type):
        while some := list(islice(records, 1 if kind is PlainRows else rows_in_block(len(names)))):
            if blocks:
                advance()
            if isinstance(some[0], PlainRows):
                lines.extend(some[0].lines)
                blocks.append(some[0].columns)
            else:
                lines.extend(cast(int, line) for line, _ in some)
                blocks.append(list(map(Cells.of, zip(*(row for _, row in some), strict=True))))
    columns = [Cells.joined(column) for column in zip(*blocks, strict=True)]
    if notes:
        _skip_notes(source, header, notes, columns[0].head() if columns else ())
    # A separator at the end of each line leaves a column with no name and no cells.
    while len(columns) > trimmed_width(names) and is_blank(list(columns[-1])):
        columns.pop()
    return RawTable(
        source,
        tuple(names[: len(columns)] or names),
        tuple(columns),
        np.array(lines, dtype=np.int64),
        rows.options,
    )


def _whole_rows(
    source: str, header: Header, records: Iterator[Record | PlainRows], notes: list[Record]
) -> Iterator[Record | PlainRows]:
    """Rows as wide as the header. Another width may mean shifted cells, and is refused.

    Lines of one cell below the last row are put in `notes`.
    """
    names, width, named = header.cells, len(header.cells), trimmed_width(header.cells)
    for record in records:
        if isinstance(record, PlainRows):
            if notes:
                raise _uneven(source, header, *notes[0])
            yield record
            continue
        line, cells = record
        if not (cells and str(cells[0]).strip()) and is_blank(cells):
            continue
        if cells == names:  # files that were joined end to end
            continue
        if len(cells) == 1 < named and len(notes) < _MOST_NOTES:
            notes.append((line, cells))
            continue
        if notes:
            raise _uneven(source, header, *notes[0])
        if len(cells) != width:
            usual = len(cells) in (named, header.width) and len(cells) >= named
            if not usual or not is_blank(cells[width:]):
                raise _uneven(source, header, line, cells)
            cells = cells[:width] + [""] * (width - len(cells))
        yield line, cells


def _skip_notes(source: str, header: Header, notes: list[Record], firsts: Iterable[str]) -> None:
    """A line that starts as the rows do is no note, but a row cut off or separated otherwise."""
    shape = partial(re.compile(r"\d+").sub, "0")
    usual = {shape(cell.strip()) for cell in firsts}
    for line, cells in notes:
        start = shape(re.split(r"[\t;|,]", str(cells[0]).strip())[0])
        if (not header.agreeing and header.width == 1) or any(u.startswith(start) for u in usual):
            raise _uneven(source, header, line, cells)
    remark(f"{source}: the notes from line {notes[0][0]} on are skipped.")


def _uneven(source: str, header: Header, line: int, cells: list[str]) -> InputError:
    if len(cells) < len(header.cells):
        remedy = "Complete or remove the line; if it is the last, the file may be cut off."
    elif not header.agreeing and len(cells) == header.width == len(header.cells) + 1:
        remedy = "Name every column (in R, write with row.names = FALSE)."
    else:
        remedy = "Put quotation marks around a cell that holds the separator."
    return InputError(
        f"{source}, line {line} has {len(cells)} cell(s), but the header at line {header.line} "
        f"has {len(header.cells)}. {remedy}"
    )


def without_totals(table: RawTable) -> RawTable:
    """The table less its last rows, while those are sums or means of the rows above."""
    above, dropped = table, 0
    # A sum and a mean may both be there, and then neither belongs among the rows that are summed.
    while above.n_rows > 2 and dropped < 3 and _label(above) is not None:
        previous, above = above, _without_last(above)
        dropped += 1
        if _sums_up(previous, above):
            remark(f"{table.source}: the totals from line {previous.lines[-1]} on are skipped.")
            return above
    return table


def _without_last(table: RawTable) -> RawTable:
    columns = tuple(cells.without_last() for cells in table.columns)
    return replace(table, columns=columns, lines=table.lines[:-1])


def _label(table: RawTable) -> str | None:
    """The last row's word for a total, if no other row has it; '' for a row with no label."""
    for cells in table.columns:
        label = cells.last()[0].strip()
        if _LABEL.fullmatch(label) and not cells.without_last().holds(label):
            return label
    first = table.columns[0]
    unlabelled = not first.last()[0].strip() and all(map(str.strip, first.without_last().head()))
    return "" if unlabelled else None


def _sums_up(table: RawTable, above: RawTable) -> bool:
    label = _LABEL.fullmatch(_label(table) or "")
    gaps = sum(not cells.last()[0].strip() for cells in table.columns)
    if label and label["sum"] and gaps >= len(table.columns) / 3:
        return True  # such totals are often stale, so they need not add up
    return any(
        _agrees(cells.last(), rest, mark, labelled=bool(label))
        for cells, rest in zip(table.columns, above.columns, strict=True)
        for mark in ".,"
    )


def _agrees(cell: Cells, above: Cells, mark: str, *, labelled: bool) -> bool:
    (value,) = read_cells(cell, mark)
    if not np.isfinite(value) or value == 0:
        return False
    values = read_cells(above, mark)
    values = values[np.abs(values) < 1e150]
    if np.count_nonzero(values) < (2 if labelled else 10) or np.ptp(values) == 0:
        return False
    if labelled:
        stale = len(values) >= 10 and value > max(values.sum() / 2, 2 * values.max())
        return bool(stale or np.isclose(value, [values.sum(), values.mean()], 1e-3, 0).any())
    return bool(np.isclose(value, values.sum(), rtol=1e-6, atol=0) and value > 2 * values.max())
