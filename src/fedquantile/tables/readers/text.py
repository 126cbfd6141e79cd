"""Delimited text, and the search for a table's header among its first rows."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from itertools import chain, islice, repeat
from typing import IO, NamedTuple, cast

import chardet

from fedquantile.errors import InputError
from fedquantile.notes import option, remark
from fedquantile.study.limits import require_few_columns
from fedquantile.study.names import column_key
from fedquantile.tables.readers.cells import END, Cells, ReadOptions, Record, cell_text

_BLOCK_CELLS = 40_000  # cells that are separate strings at one time
HEAD_ROWS = 200  # the header is looked for among these
_NUMBER = re.compile(r"[-+]?[\d.,]+")
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS = ["ascii", *_UNICODE, "cp1252"]
# A comma is often part of a cell, so the others win a tie.
_SEPARATORS = ("\t", ";", "|", ",", " ")


class Header(NamedTuple):
    """The row that names the columns, and how well the rows below agree with it."""

    line: int
    cells: list[str]
    matched: int  # names that the caller knows
    width: int  # the usual number of cells in a row below
    agreeing: int  # rows below that have as many cells as the header
    below: int


def is_blank(cells: Sequence[str | float]) -> bool:
    return not any(str(cell).strip() for cell in cells)


def trimmed_width(cells: Sequence[str | float]) -> int:
    """The number of cells up to the last that holds anything."""
    return next((j for j in range(len(cells), 0, -1) if str(cells[j - 1]).strip()), 0)


def find_header(head: Sequence[Record], keys: Set[str], line: int | None) -> Header | None:
    """The row at `line`, or with most of the known names, or else the first full one."""
    records = [(at, list(map(cell_text, cells))) for at, cells in head if not is_blank(cells)]
    rows = [cells for _, cells in records]
    matched = [len(keys & set(map(column_key, cells))) for cells in rows]
    if line is not None:
        index = next((i for i, record in enumerate(records) if record[0] == line), None)
    elif any(matched):
        named = [i for i, count in enumerate(matched) if count == max(matched)]
        index = max(named, key=lambda i: _distinct_words(rows[i]))
    else:
        index = _first_full_row(rows) if rows else None
    if index is None:
        return None
    cells = rows[index]
    widths = Counter(map(len, rows[index + 1 :]))
    # Among widths that are equally common, the header's own is the usual one.
    width = max([len(cells), *widths], key=widths.__getitem__)
    return Header(
        records[index][0], cells, matched[index], width, widths[len(cells)], widths.total()
    )


def _distinct_words(cells: Sequence[str]) -> int:
    return sum(not _NUMBER.fullmatch(text) for text in set(map(str.strip, cells)) - {""})


def _first_full_row(rows: Sequence[Sequence[str]]) -> int:
    """Titles and rows of group names fill fewer cells than a row of data does."""
    filled = [sum(bool(cell.strip()) for cell in cells) for cells in rows]
    usual = Counter(reversed(filled)).most_common(1)[0][0]
    # One name may be lacking, above row numbers.
    least = usual - (usual > 3)
    return next(i for i, count in enumerate(filled) if count >= least)


class PlainRows(NamedTuple):
    """Consecutive lines that are all whole rows, as columns of one block."""

    lines: range
    columns: list[Cells]


def rows_in_block(width: int) -> int:
    return max(_BLOCK_CELLS // width, 200)


class HeadedRecords(NamedTuple):
    """A file's header, the rows below it, and the options that were given or found."""

    header: Header | None
    records: Iterator[Record | PlainRows]
    options: ReadOptions


def delimited_rows(
    file: IO[bytes], source: str, keys: Set[str], options: ReadOptions
) -> HeadedRecords:
    """The rows of a text file. `keys` are column names that help to find the header."""
    encoding = options.encoding or text_encoding(file.read(), source)
    lines = _lines(file, source, encoding)
    head = list(islice(lines, HEAD_ROWS + (options.header_line or 0)))
    if head:
        head[0] = head[0].lstrip("\ufeff")
    # Before the search for the header, which splits each of these lines in five ways.
    for separator in options.separator or _SEPARATORS[:-1]:
        require_few_columns(max((line.count(separator) + 1 for line in head), default=0), source)
    found = {}
    for separator in options.separator or _SEPARATORS:
        header = find_header(list(_trial(head, separator)), keys, options.header_line)
        if header and (separator != " " or options.separator or _is_regular(header)):
            found[separator] = header
    if not found:
        return HeadedRecords(None, iter(()), options)
    separator = max(found, key=lambda separator: _merit(found[separator]))
    header = found[separator]
    spaced = separator == " " or f"{separator} " in head[header.line - 1]
    rest = chain(head[header.line - 1 :], lines)
    records = _records(rest, source, header.line, separator, spaced=spaced)
    names = cast(Record, next(records))[1]
    if _has_row_names(header, head):
        names = ["", *names]
    header = header._replace(cells=names)
    return HeadedRecords(header, records, replace(options, separator=separator, encoding=encoding))


def text_encoding(data: bytes, source: str) -> str:
    found = chardet.detect(data, max_bytes=len(data) or 1, include_encodings=_ENCODINGS)["encoding"]
    if found is None:
        raise InputError(
            f"{source} is not a table of text in UTF-8 or Windows-1252. Save it as CSV, .xlsx or "
            f"Parquet, or give {option('encoding')} (such as utf-16-le)."
        )
    encoding = codecs.lookup(found).name
    if not encoding.startswith(("ascii", "utf-8")):
        remark(
            f"{source} was read as {encoding}. If its letters look wrong, give "
            f"{option('encoding')}."
        )
    return encoding


def _lines(file: IO[bytes], source: str, encoding: str) -> Iterator[str]:
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, newline="")  # type: ignore[type-var]
    try:
        for line in text:
            yield line.replace(END, " ")
    except UnicodeError:
        raise InputError(
            f"{source} is not {encoding} text throughout. "
            f"Save the file as UTF-8, or give another {option('encoding')}."
        ) from None
    finally:
        if not file.closed:
            text.detach()


def _trial(head: list[str], separator: str) -> Iterator[Record]:
    """The first rows as they would be with this separator. Faults are reported later."""
    reader, line = csv.reader(head, delimiter=separator, skipinitialspace=True), 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error:
        return


def _is_regular(header: Header) -> bool:
    """Spaces occur in any title or text, so they separate only if nearly every row agrees."""
    shifted = not header.agreeing and header.width == len(header.cells) + 1
    return (shifted or header.agreeing > 0.9 * header.below) and header.matched > 0


def _has_row_names(header: Header, head: list[str]) -> bool:
    """As R's write.table has them: quoted, all different, and with no name in the header."""
    if header.agreeing or header.width != len(header.cells) + 1:
        return False
    names = [re.match(r'"[^"]*"', line) for line in head[header.line - 1 :] if line.strip()]
    # A separator at the end of each row also makes it one cell longer.
    open_ended = all(line.rstrip("\r\n")[-1:] in _SEPARATORS for line in head[header.line :])
    return not open_ended and len({name[0] for name in names if name}) == len(names)


def _merit(header: Header) -> tuple[int, bool, int]:
    return header.matched, len(header.cells) > 1, header.agreeing


def _records(
    lines: Iterator[str], source: str, line: int, separator: str, *, spaced: bool
) -> Iterator[Record | PlainRows]:
    """The header, and then the rows. The CSV reader is slow, and only quotation marks need it."""
    held = list(islice(lines, 1))
    feed = iter(lambda: held.pop() if held else next(lines, ""), "")
    # Strict, or one stray quote would swallow the rows below it.
    reader = csv.reader(feed, delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        yield line, (names := next(reader, []))
        line += reader.line_num
        while block := list(islice(lines, rows_in_block(len(names) or 1))):
            if not spaced and (columns := _plain_columns(block, separator, names)):
                yield PlainRows(range(line, line + len(block)), columns)
                line += len(block)
                continue
            held += reversed(block)
            while held:
                if spaced or '"' in held[-1]:
                    before = reader.line_num
                    yield line, next(reader, [])
                    line += reader.line_num - before
                else:
                    yield line, held.pop().rstrip("\r\n").split(separator)
                    line += 1
    except csv.Error:
        raise InputError(
            f'{source}, line {line}: a quotation mark (") is not closed at the end of its cell, '
            "or the cell is over 131,072 characters. Remove the mark, or save the file again."
        ) from None


def _plain_columns(lines: list[str], separator: str, names: list[str]) -> list[Cells] | None:
    """Split all at once, unless a line may be quoted, uneven, blank or the header again."""
    text, width = "".join(lines), len(names)
    if '"' in text or set(map(str.count, lines, repeat(separator))) != {width - 1}:
        return None
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    cells = text.removesuffix("\n").replace("\n", separator).split(separator)
    if names[0] in (firsts := cells[::width]) or not all(map(str.strip, firsts)):
        return None
    return [Cells.of(cells[j::width]) for j in range(width)]
