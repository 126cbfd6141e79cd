"""Finding the header among a file's first rows."""

import re
from collections import Counter
from collections.abc import Sequence, Set
from typing import NamedTuple

from fedquantile.data.names import column_key
from fedquantile.data.reading.raw import Record, cell_text

HEAD_ROWS = 200  # the header is looked for among these
_NUMBER = re.compile(r"[-+]?[\d.,]+")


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
