"""What kind of column some cells are: numbers, levels, or nothing that a model can use."""

import re
from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.errors import quoted
from fedquantile.notes import remark
from fedquantile.study.names import MISSING, NO, YES, column_key, plain_spelling, sorted_levels
from fedquantile.tables.checks.cells import not_a_quantity
from fedquantile.tables.checks.identifiers import FEW_VALUES, name_words, named_as
from fedquantile.tables.numbers import (
    DATE,
    WITH_UNIT,
    answer_lists,
    column_numbers,
    is_number,
    looks_numeric,
)
from fedquantile.tables.readers.cells import Cells, RawTable
from fedquantile.tables.typing import column_levels

_STRAY_SHARE = 0.05  # up to it, words among numbers are slips to correct
_REDCAP = re.compile(
    r"redcap_(repeat_instance|repeat_instrument|data_access_group|survey_identifier)"
)
_FORM_STATES = {"0", "1", "2", "incomplete", "unverified", "complete", ""}


class Kind(NamedTuple):
    """A column's numbers, or the rows of each of its levels, or why it is of no use."""

    numbers: Floats | None = None
    counts: dict[str, int] | None = None
    reason: str = ""


def column_kind(table: RawTable, position: int) -> Kind:
    """The kind of an explanatory column. A few words among its numbers are refused."""
    cells, name = table.columns[position], table.name(position)
    if _is_bookkeeping(table, position):
        return Kind(reason="it is REDCap's own record of the forms")
    head, role = cells.head(), named_as(name)
    padded = sum(bool(re.fullmatch(r"\s*0\d{2,}\s*", cell)) for cell in head)
    if role == "place" and not name_words(name).endswith("id"):
        # A ward's name is a level like any other, and a 'centre' of 0.5 is a quantity.
        whole = all(
            re.fullmatch(r"\d+(\.0)?", c.strip()) or c.strip().casefold() in MISSING for c in head
        )
        role = role if whole else None
    if (role or padded > 1) and set(cells) != {"0", "1"} and not _is_labelled(cells):
        if len(set(cells)) > min(FEW_VALUES, table.n_rows / 5):
            return Kind(reason="it looks like an identifier or a code")
        return Kind(counts=level_counts(table, position))
    if place := answer_lists(table, position):
        return Kind(reason=f"it seems to list several answers in a cell ({place})")
    kind = numbers_or_levels(table, position)
    if kind.numbers is not None and (reason := not_a_quantity(name, kind.numbers)):
        return Kind(reason=reason)
    if kind.counts and _looks_merged(cells, kind.counts, table.n_rows):
        return Kind(reason="its labels stand above empty cells, as if merged; fill them down")
    return kind


def _is_bookkeeping(table: RawTable, position: int) -> bool:
    name = table.name(position).lower()
    if not name.endswith("_complete"):
        return bool(_REDCAP.fullmatch(name))
    states = {cell.strip().casefold() for cell in table.columns[position]}
    # Elsewhere, treatment_complete of 0 and 1 is data.
    exported = any(re.search("^redcap_|^record_id$|___", other) for other in table.header)
    return states <= _FORM_STATES and (exported or not states <= {"0", "1", ""})


def _is_labelled(cells: Cells) -> bool:
    """Whether the file's value labels name the values, and not just the ends of a scale."""
    labels = cells.value_labels
    found = set(cells) - {""} if labels else set()
    return len(found & labels.keys()) > max(0.7 * len(found), 1)


def _looks_merged(cells: Cells, counts: dict[str, int], n_rows: int) -> bool:
    once = len(counts) > 1 and max(counts.values()) == 1
    filled = [bool(cell.strip()) for cell in cells.head()]
    return once and filled[0] and 3 * len(counts) < n_rows and not any(map(all, pairwise(filled)))


def numbers_or_levels(table: RawTable, position: int) -> Kind:
    """The kind of a column by its cells alone."""
    cells = table.columns[position]
    if _is_labelled(cells):
        # Stata's `encode` makes labels of numbers that were imported as text.
        numbers = sum(map(is_number, cells.value_labels.values()))
        if numbers > max(FEW_VALUES, 0.9 * len(cells.value_labels)):
            return Kind(numbers=column_numbers(table, position))
        return Kind(counts=level_counts(table, position))
    first = looks_numeric(cells.head())
    if np.isinf(first).mean() < 0.9:
        values = looks_numeric(cells)
        finite, words = values[np.isfinite(values)], np.flatnonzero(np.isinf(values))
        if len(finite) and not len(words):
            return Kind(numbers=column_numbers(table, position))
        # Among few distinct numbers, a word that recurs is a level, as in 0, 1, 2, 3+.
        many = len(np.unique(finite)) > FEW_VALUES
        slips = len(words) <= max(2, len(finite) * (_STRAY_SHARE if many else 0.002))
        if slips and len(finite) > len(words):
            return Kind(numbers=column_numbers(table, position))
        if many:
            where = table.place(int(words[0]), position)
            return Kind(reason=f"{len(words):,} of its cells are not numbers ({where})")
    texts = {cell.strip() for cell, value in zip(cells, first, strict=False) if np.isinf(value)}
    if sum(bool(DATE.fullmatch(text)) for text in texts) > 0.8 * len(texts):
        return Kind(reason="it holds dates or times; turn them into a number, such as days")
    if sum(bool(WITH_UNIT.fullmatch(t)) for t in texts) > max(0.8 * len(texts), 2 * FEW_VALUES):
        return Kind(reason="its numbers are written with a unit or sign; write them alone")
    return Kind(counts=level_counts(table, position))


def level_counts(table: RawTable, position: int) -> dict[str, int]:
    """The rows of each level, in order, under the commonest of its spellings."""
    column = column_levels(table, position)
    rows = np.bincount(column.codes[column.codes >= 0], minlength=len(column.categories))
    typed = Counter(dict(zip(column.categories, map(int, rows), strict=True)))
    keys = _level_keys(list(typed))
    spellings: dict[str, list[str]] = {}
    for text, _ in typed.most_common():
        spellings.setdefault(keys[text], []).append(text)
    counts = {
        re.sub(r"^(-?\d+)[.,]0$", r"\1", group[0]): sum(typed[text] for text in group)
        for group in spellings.values()
    }
    merged = next((group for group in spellings.values() if len(group) > 1), None)
    if merged and len(counts) <= table.n_rows / 2:
        remark(
            f"{table.source}: in column {table.name(position)!r}, {quoted(merged)} are one level."
        )
    order = sorted_levels(counts)
    if labels := table.columns[position].value_labels:
        ranks = {labels[value]: j for j, value in enumerate(sorted_levels(labels))}
        order = tuple(sorted(order, key=lambda level: ranks.get(level, len(ranks))))
    if spellings.keys() == {"yes", "no"}:
        order = tuple(sorted(order, key=lambda level: column_key(level) in YES))
    return {level: counts[level] for level in order}


def _level_keys(texts: list[str]) -> dict[str, str]:
    """What spellings of one level have in common."""
    keys = {text: column_key(plain_spelling(text)) for text in texts}
    found = set(keys.values())
    if found <= YES | NO and found & YES and found & NO and ("f" not in found or "t" in found):
        return {text: "yes" if key in YES else "no" for text, key in keys.items()}
    # Genotypes such as AA, Aa and aa differ in nothing but case.
    return {text: text if re.fullmatch(r"(([a-z])\2)+", k) else k for text, k in keys.items()}
