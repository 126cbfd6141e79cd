"""What kind of column some cells are: numbers, levels, or nothing that a model can use."""

import re
from collections import Counter
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.data.names import NO, YES, column_key, sorted_levels
from fedquantile.data.reading.levels import column_levels, plain_spelling
from fedquantile.data.reading.numbers import DATE, WITH_UNIT, column_numbers, looks_numeric
from fedquantile.data.reading.raw import RawTable
from fedquantile.errors import DataWarning, quoted
from fedquantile.notes import warn

FEW_VALUES = 12  # up to this many distinct numbers may be codes
_STRAY_SHARE = 0.05  # up to it, words among numbers are slips to correct
_IDENTIFIER = re.compile(
    r"(.*_)?(id|uid|uuid|guid|identifier|mrn|ssn|zip|zip_?code|post_?code)|id_.*|(tele)?phone"
    r"|(patient|subject|person|participant|record|study|case|sample|row|nhs|serial|account|phone)"
    r"_?(id|no|nr|num|number|key)|pid|patid|usubjid|subjid|seqn|rownames?|unnamed_\d+"
)
_TIME = re.compile("time|date|stamp|epoch|_at$")


class Kind(NamedTuple):
    """A column's numbers, or the rows of each of its levels, or why it is of no use."""

    numbers: Floats | None = None
    counts: dict[str, int] | None = None
    reason: str = ""


def column_kind(table: RawTable, position: int) -> Kind:
    """The kind of an explanatory column. A few words among its numbers are refused."""
    cells = table.columns[position]
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", table.name(position)).strip("_").lower()
    padded = sum(bool(re.fullmatch(r"\s*0\d{2,}\s*", cell)) for cell in cells.head())
    if _IDENTIFIER.fullmatch(words) or padded > 1:
        if len(set(cells.head())) > min(FEW_VALUES, table.n_rows / 5):
            return Kind(reason="it looks like an identifier or a code")
        return Kind(counts=level_counts(table, position))
    kind = numbers_or_levels(table, position)
    if kind.numbers is not None and _counts_rows(kind.numbers, bool(_TIME.search(words))):
        return Kind(reason="it looks like an identifier or a row number")
    return kind


def numbers_or_levels(table: RawTable, position: int) -> Kind:
    """The kind of a column by its cells alone."""
    cells = table.columns[position]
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
        text = (
            f"{table.source}: in column {table.name(position)!r}, {quoted(merged)} are one level."
        )
        warn(DataWarning, text)
    order = sorted_levels(counts)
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


def _counts_rows(values: Floats, may_be_time: bool) -> bool:
    """Whether whole numbers, all different, run on one by one or are long and of one length."""
    if len(values) < 20 or may_be_time or not (values == np.round(values)).all():
        return False
    distinct = np.unique(values)
    if len(distinct) < len(values) or distinct[0] < 0 or 1800 < distinct[0] < distinct[-1] < 2200:
        return False
    one_length = distinct[0] >= 1e7 and len(f"{distinct[0]:.0f}") == len(f"{distinct[-1]:.0f}")
    return bool(one_length or np.mean(np.diff(distinct) == 1) > 0.9)
