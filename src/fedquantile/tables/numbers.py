"""Numbers as people write them: either decimal mark, grouped thousands, words for missing."""

import re
import struct
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import msgspec
import numpy as np

from fedquantile.arrays import Floats
from fedquantile.errors import InputError
from fedquantile.notes import option, remark
from fedquantile.study.names import MAYBE_MISSING, MISSING, MissingCode, is_code, yes_or_no
from fedquantile.tables.readers.cells import END, Cells, RawTable

DATE = re.compile(
    r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d{5,}-[01]\d-[0-3]\d|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})"
    r"|\d{4}-\d\d|\d\d?[-. ]*[^\W\d]{3,9}[-., ]*\d{2,4}|[^\W\d]{3,9}\.? \d\d?,? \d{4}"
    r"|\d\d?:\d\d(:\d\d)?)([T ,]+\d\d?:\d\d.*)?"
)
WITH_UNIT = re.compile(r"[-+(]?\d[\d.,]*\s*[^\d\s.,][^\s]{0,9}|[^\w\s]\s*\d[\d.,]*")
UNREADABLE = np.inf

_CURRENCIES = "$€£¥"
_JSON = msgspec.json.Decoder(list[float | None])
_OTHER = {".": ",", ",": "."}
_SWAP_MARKS = str.maketrans(".,", ",.")
_PLAIN = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)} | str.maketrans(
    "−–\u00a0\u202f\u2009’", "--   '", "\u200b\u200e\u200f\ufeff"
)
_GROUPED = re.compile(
    r"[-+]?(?:[1-9]\d{0,2}([, '])\d{3}(?:\1\d{3})*|[1-9]\d?(?:,\d\d)+,\d{3})(?:\.\d*)?"
)
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,(?:[0-9]{1,2}|[0-9]{4,})")
# With a decimal comma, cells are read with their points and commas swapped.
_EMPTY = {
    spelling for word in MISSING | MAYBE_MISSING for spelling in (word, word.replace(".", ","))
}
# As a value label, 'none' is more often a zero, and a dash a negative result.
_NO_ANSWER = {word for word in MISSING | MAYBE_MISSING if word.strip("-–—")} - {"none", "nil"}
_QUANTITY = re.compile(r"[<>≤≥=$€£¥ ]*(-?[.,]?\d[\d.,]*)\D*")
_MARKS_IN: WeakKeyDictionary[RawTable, dict[str, list[int]]] = WeakKeyDictionary()


class _MarkCounts(NamedTuple):
    """How many cells are numbers with only one decimal mark, and how many differ with each."""

    point: int
    comma: int
    doubtful: int

    @property
    def mark(self) -> str | None:
        return None if not self.point + self.comma else ".,"[self.comma > self.point]


def read_cells(cells: Cells, mark: str) -> Floats:
    """The cells' values with this decimal mark: NaN if missing, `UNREADABLE` if not a number."""
    if cells.stored is not None and cells.all_stored:
        return cells.stored.copy()
    values = np.concatenate([_read_block(block, mark) for block in cells.blocks])
    return (
        values if cells.stored is None else np.where(np.isnan(cells.stored), values, cells.stored)
    )


def looks_numeric(cells: Cells) -> Floats:
    """As `read_cells`, with whichever mark reads a cell. It tells a column's type, not values."""
    values = read_cells(cells, ".")
    if cells.holds(",") or np.isinf(values).any():
        values = np.where(np.isinf(values), read_cells(cells, ","), values)
    return values


def is_number(text: str) -> bool:
    """Whether `text` is a finite number with either decimal mark."""
    return any(abs(_value(t)) < UNREADABLE for t in (text, text.translate(_SWAP_MARKS)))


def column_numbers(table: RawTable, position: int, codes: Sequence[MissingCode] = ()) -> Floats:
    """A numeric column's values, NaN where missing. Words and doubtful numbers are refused.

    Values among the missing `codes` need no label where the others have one.
    """
    if table.columns[position].value_labels:
        table = table.respelt(position, partial(_as_labelled, table, position, codes))
    cells = table.columns[position]
    if cells.stored is not None and cells.all_stored and not np.isinf(cells.stored).any():
        return cells.stored
    if place := answer_lists(table, position):
        raise InputError(
            f"{table.source}, {place}, which is ambiguous: a list of answers, or a decimal comma. "
            "Give each answer a column; or write such numbers with a point, or give "
            f"{option('decimal', ',')}"
        )
    mark = table.options.decimal or _decimal_mark(table, position)
    values = read_cells(cells, mark)
    if np.isinf(values).any():
        answers = _yes_no(cells)
        if answers is None:
            raise _not_a_number(table, position, values)
        return answers
    if sum(map(cells.holds, _CURRENCIES)) > 1:
        raise InputError(
            f"{table.source}: column {table.name(position)!r} has amounts in several currencies. "
            "Convert them to one."
        )
    if not table.options.decimal and cells.holds(_OTHER[mark]):
        _check_thousands(table, position, values, read_cells(cells, _OTHER[mark]))
    return values


def _as_labelled(
    table: RawTable, position: int, codes: Sequence[MissingCode], values: list[str]
) -> list[str]:
    """Labels that are numbers, or yes and no, stand for their values. Other words leave them."""
    labels = table.columns[position].value_labels
    meant = {}
    for value in filter(None, values):
        label = labels.get(value, "")
        if is_number(label) or not (label.casefold() in _NO_ANSWER or is_code(value, codes)):
            meant[value] = label
    other = [
        label
        for value, label in meant.items()
        if (found := _QUANTITY.fullmatch(label)) and _value(found[1]) != _value(value)
    ]
    answers = yes_or_no(label or value for value, label in meant.items())
    if all(map(is_number, meant.values())) or (answers and not np.isnan(answers).any()):
        return [meant[value] or value if value in meant else "" for value in values]
    # The ends of a scale of ranges, such as '65+' after '45-64', are no quantities.
    if any(map(is_number, other)) or len(other) > max(1, 2 * len(meant) / 3):
        value, label = next((v, label) for v, label in meant.items() if not is_number(label))
        raise InputError(
            f"{table.source}: the values of column {table.name(position)!r} are codes, with labels "
            f"such as {other[0]!r}, but {value} has {repr(label) if label else 'no label'}, which "
            "is not a number. Give each code's number as levels in the site's mapping, list the "
            "code in missing_codes, or make the column categorical."
        )
    return [value if value in meant else "" for value in values]


def answer_lists(table: RawTable, position: int) -> str:
    """The first cell like `1,2` of a column that lists answers, or nothing if it does not."""
    cells = table.columns[position]
    if table.options.decimal or not cells.holds(",") or re.search(r"\d\.\d", cells.blocks[0]):
        return ""
    head = [cell.strip() for cell in cells.head()]
    lists = {cell: cell.split(",") for cell in head if "," in cell}
    if not lists or not all(re.fullmatch(r"[1-9]\d?(, ?[1-9]\d?)+", cell) for cell in lists):
        return ""
    others = _marks_in(table, but=position)
    rising = all(int(a) < int(b) for parts in lists.values() for a, b in pairwise(parts))
    few = len({part.strip() for parts in lists.values() for part in parts}) <= 9
    # With no other decimals to go by, 1,5 and 2,5 are halves.
    unlike_decimals = rising and len({parts[-1] for parts in lists.values()}) > 1 and len(lists) > 2
    if (others == {"."} and (rising or few)) or (not others and unlike_decimals):
        return table.place(head.index(next(iter(lists))), position)
    return ""


def _read_block(block: str, mark: str) -> Floats:
    if mark == ",":
        block = block.translate(_SWAP_MARKS)
    if (values := _as_json(block)) is not None:
        return values
    cells = block.split(END)
    try:
        if "_" not in block:  # Python reads 1_2 as 12
            return np.fromiter(map(float, cells), np.float64, len(cells))
    except ValueError:
        pass
    return np.fromiter(map(_value, cells), np.float64, len(cells))


def _as_json(block: str) -> Floats | None:
    """Most blocks are JSON numbers, which msgspec reads as exactly as `float`, and much faster."""
    if "," in block:
        return None
    text = block.replace(END, ",")
    if (values := _json_list(text)) is None:
        text = f",{text},".replace("NA", "null").replace(",,", ",null,").replace(",,", ",null,")
        values = _json_list(text[1:-1])
    return values


def _json_list(text: str) -> Floats | None:
    try:
        values = _JSON.decode(f"[{text}]")
    except (msgspec.DecodeError, UnicodeError):
        return None
    if "n" in text:  # a null, which the faster `pack` does not take
        return np.fromiter(values, np.float64, len(values))
    return np.frombuffer(struct.pack(f"{len(values)}d", *values)) if values else None


def _value(cell: str) -> float:
    if "," in cell and _DECIMAL_COMMA.fullmatch(cell):
        return UNREADABLE  # every column is tried with both marks, so this case is the commonest
    try:
        return _unusual_value(cell) if "_" in cell else float(cell)
    except ValueError:
        return _unusual_value(cell)


@lru_cache(maxsize=4096)
def _unusual_value(cell: str) -> float:
    if cell.strip().casefold() in _EMPTY:
        return np.nan
    text = cell.translate(_PLAIN).strip().removeprefix("'")
    if found := re.fullmatch(rf"(-?)[{_CURRENCIES}] ?(.+)|(.+?) ?[{_CURRENCIES}]", text):
        text = "".join(filter(None, found.groups()))
    if _GROUPED.fullmatch(text):
        text = re.sub("[, ']", "", text)
    try:
        return UNREADABLE if "_" in text else float(text)
    except ValueError:
        return UNREADABLE


def _evidence(cells: Cells) -> _MarkCounts:
    """Counts up to the first block that tells the marks apart."""
    # Beside stored fractions, which a sheet shows with a point, a comma in a text is a slip.
    stored = 0 if cells.stored is None else int(np.sum(cells.stored > np.floor(cells.stored)))
    doubtful = 0
    for block in cells.blocks:
        if "." in block or "," in block:
            point, comma = _read_block(block, "."), _read_block(block, ",")
            by_point, by_comma = np.isfinite(point), np.isfinite(comma)
            doubtful += int(np.sum(by_point & by_comma & (point != comma)))
            if (by_point != by_comma).any():
                only = int(np.sum(by_point & ~by_comma)), int(np.sum(by_comma & ~by_point))
                return _MarkCounts(only[0] + stored, only[1], doubtful)
    return _MarkCounts(stored, 0, doubtful)


def _decimal_mark(table: RawTable, position: int) -> str:
    """The mark that the column's own cells show, or else the one that all other columns show."""
    cells = table.columns[position]
    own = _evidence(cells)
    # Of numbers rounded to three places, one in ten is written with fewer. Slips are rarer.
    if own.point + own.comma >= min(own.doubtful, max(3, own.doubtful / 20)):
        if own.mark == "," and _marks_in(table, but=position) == {"."}:
            row = next(j for j, cell in enumerate(cells) if "," in cell or "." in cell)
            remark(f"{table.source}, {table.place(row, position)}, read with a decimal comma.")
        return own.mark or "."
    marks = {*_marks_in(table), own.mark} - {None}
    point, comma = read_cells(cells, "."), read_cells(cells, ",")
    row = int(np.argmax(np.isfinite(point) & np.isfinite(comma) & (point != comma)))
    # Cells like 1.234 beside the likes of 987, and never a 1.23, look like thousands.
    beside_hundreds = (np.abs(point[point == comma]) >= 100).any()
    usual = table.options.separator in (",", None) and not cells.holds(",")
    if len(marks) == 1:
        mark = str(marks.pop())
        if cells.holds(mark):
            settled = not (beside_hundreds and own.doubtful >= 10)
        else:
            # Where decimal commas are usual, a column may well come from a program with points,
            # and the reverse. Only whole hundreds then show that its marks group thousands.
            settled = beside_hundreds or (mark == "." and table.options.separator != ";")
        if settled:
            if mark == "," or cells.holds(","):
                value = (point if mark == "." else comma)[row]
                remark(
                    f"{table.source}, {table.place(row, position)}, read as {value:g} because "
                    f"other columns have {mark!r} as their decimal mark."
                )
            return mark
    elif usual and not marks and not beside_hundreds:
        return "."
    raise _doubt(table, position, row)


def _marks_in(table: RawTable, but: int | None = None) -> set[str]:
    """The marks that the first rows of the table's numeric columns show, `but` for one."""
    if table not in _MARKS_IN:
        _MARKS_IN[table] = {}
        for position, head in enumerate(cells.head() for cells in table.columns):
            if np.isinf(looks_numeric(head)).mean() < 0.1 and (mark := _evidence(head).mark):
                _MARKS_IN[table].setdefault(mark, []).append(position)
    shown = {mark for mark, positions in _MARKS_IN[table].items() if positions != [but]}
    # Several columns of lists do not make a file of decimal commas.
    return {"."} if but is not None and table.options.separator == "," and "." in shown else shown


def _check_thousands(table: RawTable, position: int, values: Floats, other: Floats) -> None:
    """Among 1.5 and 2.25, a lone 1,234 is more likely a slip of the mark than a thousand."""
    grouped = np.isfinite(other) & (np.abs(values) > np.abs(other))
    rest = np.abs(values[~grouped & ~np.isnan(values)])
    if 0 < grouped.sum() < len(rest) / 2 and np.abs(values[grouped]).min() > 10 * rest.max() > 0:
        raise _doubt(table, position, int(grouped.argmax()))


def _doubt(table: RawTable, position: int, row: int) -> InputError:
    cell = Cells((table.columns[position][row],))
    point, comma = read_cells(cell, ".")[0], read_cells(cell, ",")[0]
    return InputError(
        f"{table.source}, {table.place(row, position)}, which is ambiguous. "
        f"Give {option('decimal', '.')} to read it as {point:g}, or {option('decimal', ',')} to "
        f"read it as {comma:g}."
    )


def _yes_no(cells: Cells) -> Floats | None:
    """Ones and zeros, if every cell is a yes, a no or missing."""
    codes, texts = cells.factorize()
    answers = yes_or_no(texts)
    return None if answers is None else np.array(answers)[codes]


def _not_a_number(table: RawTable, position: int, values: Floats) -> InputError:
    rows = np.flatnonzero(np.isinf(values))
    row = int(rows[0])
    cell = table.columns[position][row].strip()
    fault, remedy = "is not a number", "Correct the cell, or empty it if the value is missing."
    if is_number(cell):
        fault = "has another decimal mark than the rest"
        remedy = f"Correct the cell, or give the right {option('decimal')}."
    elif DATE.fullmatch(cell):
        remedy = "Turn dates and times into numbers, such as days since a fixed date."
    elif re.fullmatch(r"\([\d.,]+\)|[\d.,]+-", cell):
        remedy = "Write a negative number with a minus sign in front."
    elif WITH_UNIT.fullmatch(cell):
        remedy = "Write the number alone, with no unit or other sign."
    elif row == 0 and len(rows) == 1 and not re.search(r"\d|inf", cell, re.IGNORECASE):
        remedy = "Correct or empty the cell; if the line holds units, remove it."
    more = f" ({len(rows):,} cells are so)" if len(rows) > 1 else ""
    return InputError(
        f"{table.source}, {table.place(row, position)}, which {fault}{more}. {remedy}"
    )
