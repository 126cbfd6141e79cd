"""A table's cells as they were typed or stored, before any of them is a number or a level."""

import difflib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.errors import InputError, quoted
from fedquantile.notes import option
from fedquantile.study.mapping import SiteMapping
from fedquantile.study.names import MissingCode, column_key, is_code

Progress: TypeAlias = Callable[[str, float], None]  # what is being done, and the fraction done
# The line on which a row starts, and its cells: text, or floats where a workbook stores numbers.
Record: TypeAlias = tuple[int, list[Any]]
END = "\0"  # between the cells of a block; readers turn a file's own into spaces
_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "comma": ",", "semicolon": ";", "space": " "}
FRAME = "X"  # the source of a table that was not read from a file


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """What the user knows about a file. Whatever is None is worked out from the file."""

    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    header_line: int | None = None
    mapping: SiteMapping | None = None

    def __post_init__(self) -> None:
        for name in ("separator", "encoding", "sheet"):
            if not isinstance(getattr(self, name), str | None):
                raise InputError(f"{option(name)} must be text.")
        if self.separator is not None:
            separator = _SEPARATOR_NAMES.get(self.separator, self.separator)
            if len(separator) != 1 or separator in '"\r\n\0':
                raise InputError(
                    f"{option('separator')} must be one character, or 'tab' or 'space'."
                )
            object.__setattr__(self, "separator", separator)
        if self.decimal not in (None, ".", ","):
            raise InputError(f"{option('decimal')} must be '.' or ','.")
        line = self.header_line
        if line is not None and not (isinstance(line, int | np.integer) and line >= 1):
            raise InputError(f"{option('header_line')} is a whole number, and counts from 1.")
        try:
            "a".encode(self.encoding or "utf-8")
        except (LookupError, ValueError):
            raise InputError(
                f"{option('encoding')} {self.encoding!r} is not known. Try utf-8, cp1252 or cp1251."
            ) from None


class Declared(NamedTuple):
    """What a SAS, Stata or SPSS file says of a column."""

    label: str
    value_labels: dict[str, str]  # by the value's text
    missing_codes: tuple[MissingCode, ...]  # their cells are empty already


@dataclass(frozen=True, eq=False)
class Cells:
    """One column. Some thousand cells are joined in each block: a tenth of the memory of lists.

    Where a file stores numbers, `stored` has them, NaN elsewhere, and those cells' text is empty.
    """

    blocks: tuple[str, ...]
    stored: Floats | None = None
    declared: Declared | None = None

    @classmethod
    def of(cls, cells: Sequence[str | float]) -> "Cells":
        try:
            return cls((END.join(cells),))  # type: ignore[arg-type]
        except TypeError:
            texts = END.join(cell if isinstance(cell, str) else "" for cell in cells)
            return cls((texts,), np.array([np.nan if isinstance(c, str) else c for c in cells]))

    @classmethod
    def joined(cls, parts: Sequence["Cells"]) -> "Cells":
        """Parts of one block each, one below the other."""
        blocks = tuple(part.blocks[0] for part in parts)
        if all(part.stored is None for part in parts):
            return cls(blocks)
        stored = [
            np.full(block.count(END) + 1, np.nan) if part.stored is None else part.stored
            for part, block in zip(parts, blocks, strict=True)
        ]
        return cls(blocks, np.concatenate(stored))

    def __iter__(self) -> Iterator[str]:
        """Every cell as text, for levels, ids and writing."""
        texts = chain.from_iterable(block.split(END) for block in self.blocks)
        if self.stored is None:
            return texts
        return (
            t if math.isnan(x) else cell_text(x)
            for t, x in zip(texts, self.stored.tolist(), strict=True)
        )

    def __getitem__(self, row: int) -> str:
        return next(islice(self, row, None))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Cells) and list(self) == list(other)

    @property
    def all_stored(self) -> bool:
        """Whether no cell has text."""
        return self.stored is not None and not any(block.strip(END) for block in self.blocks)

    @property
    def value_labels(self) -> dict[str, str]:
        return self.declared.value_labels if self.declared else {}

    def holds(self, text: str) -> bool:
        """Whether `text` is part of any cell that is not a stored number."""
        return any(text in block for block in self.blocks)

    def head(self, count: int = 1000) -> "Cells":
        """At most `count` of the first cells."""
        texts = self.blocks[0].split(END, count)[:count]
        return Cells((END.join(texts),), self._stored(slice(len(texts))))

    def last(self) -> "Cells":
        return Cells((self.blocks[-1].rpartition(END)[2],), self._stored(slice(-1, None)))

    def without_last(self) -> "Cells":
        rest, found, _ = self.blocks[-1].rpartition(END)
        blocks = self.blocks[:-1] + ((rest,) if found else ())
        return Cells(blocks, self._stored(slice(-1)), self.declared)

    def _stored(self, rows: slice) -> Floats | None:
        return None if self.stored is None else self.stored[rows]

    def factorize(self) -> tuple[Ints, list[str]]:
        """Each cell's position among the distinct texts, and those texts."""
        seen: dict[str, int] = {}
        codes = np.fromiter((seen.setdefault(cell, len(seen)) for cell in self), np.int64)
        return codes, list(seen)

    def respelt(self, spell: Callable[[list[str]], list[str]]) -> "Cells":
        """With other texts, as `spell` gives them for the distinct ones."""
        codes, texts = self.factorize()
        spelt = np.array(spell(texts), dtype=object)
        changed = (spelt != np.array(texts, dtype=object))[codes]
        if not changed.any():
            return self
        cells, stored = spelt[codes], self.stored
        if stored is not None:
            stored = np.where(changed, np.nan, stored)
            cells[~np.isnan(stored)] = ""
        blocks = (END.join(cells[at : at + 4096]) for at in range(0, len(cells), 4096))
        return Cells(tuple(blocks), stored, self.declared)


@dataclass(frozen=True, eq=False)
class RawTable:
    """At least one row of cells under a header. `lines` has each row's line or label."""

    source: str
    header: tuple[str, ...]
    columns: tuple[Cells, ...]
    lines: Any
    options: ReadOptions  # as given, with the separator and encoding that were found
    unmapped: "RawTable | None" = None  # as it was typed, if a mapping has changed it
    unit: str = "line"  # what `lines` are

    @property
    def n_rows(self) -> int:
        return len(self.lines)

    def positions(self, name: str) -> list[int]:
        """Every column of exactly this name, or else of this name in any case and spacing."""
        loose = self._positions.get(column_key(name), [])
        return [j for j in loose if self.name(j) == name] or loose

    def find(self, name: str) -> int | None:
        """The position of the one column that `positions` finds, if any."""
        found = self.positions(name)
        if any(self.columns[j] != self.columns[found[0]] for j in found[1:]):
            raise InputError(
                f"{self.source} has {len(found)} different columns named {name!r} (columns "
                f"{', '.join(str(j + 1) for j in found)}). Rename or remove all but one."
            )
        return found[0] if found else None

    def require(self, name: str) -> int:
        """As `find`, for a column that must be there."""
        position = self.find(name)
        if position is None:
            raise missing_column(self.source, name, self.header)
        return position

    def without(self, position: int, codes: Sequence[MissingCode]) -> "RawTable":
        """The table with these codes emptied in one column."""
        if not codes:
            return self
        return self.respelt(position, lambda texts: ["" if is_code(t, codes) else t for t in texts])

    def respelt(self, position: int, spell: Callable[[list[str]], list[str]]) -> "RawTable":
        """The table with one column respelt, as `Cells.respelt` does it."""
        columns = list(self.columns)
        columns[position] = columns[position].respelt(spell)
        return replace(self, columns=tuple(columns))

    def name(self, position: int) -> str:
        """A column's name on one line, without the spaces around it."""
        return " ".join(self.header[position].split())

    def place(self, row: int, position: int) -> str:
        """Where a cell is, and what it holds, for a message."""
        cell = self.columns[position][row].strip()
        shown = cell if len(cell) <= 40 else cell[:40] + "..."
        column = f": column {self.name(position)!r}" * bool(self.header[position])
        return f"{self.unit} {self.lines[row]}{column} has {shown!r}"

    @cached_property
    def _positions(self) -> dict[str, list[int]]:
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(self.header):
            positions.setdefault(column_key(name), []).append(position)
        return positions


def cell_text(cell: str | float) -> str:
    return cell if isinstance(cell, str) else repr(cell).removesuffix(".0")


def widened(numbers: np.ndarray) -> Floats:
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


def missing_column(source: str, name: str, header: Sequence[str]) -> InputError:
    """The refusal of a table that lacks the column `name`."""
    names = {column_key(cell): cell.strip()[:40] for cell in header if cell.strip()}
    if near := difflib.get_close_matches(column_key(name), names, 1, cutoff=0.75):
        return InputError(f"{source} has no column {name!r}. Did you mean {names[near[0]]!r}?")
    if source == FRAME:
        return InputError(f"{source} has no column {name!r}, only {quoted(names.values())}.")
    return InputError(
        f"{source} has no column {name!r}; its header reads {quoted(names.values())}. "
        f"Check the name, or give {option('header_line')} or {option('separator')}."
    )


def mapped(table: RawTable, mapping: SiteMapping) -> RawTable:
    """Under the study's names and spellings. Units wait until the study's codes are emptied."""
    layout, columns = mapping.layout(table.header), []
    for name, position in layout:
        cells, source = table.columns[position], mapping.source(name)
        if source.levels or source.missing_codes:
            cells = cells.respelt(partial(mapping.respelt, name, labels=cells.value_labels))
        if source.levels and cells.declared:
            cells = replace(cells, declared=cells.declared._replace(value_labels={}))
        columns.append(cells)
    header = tuple(name for name, _ in layout)
    options = replace(table.options, mapping=mapping)
    return replace(table, header=header, columns=tuple(columns), options=options, unmapped=table)
