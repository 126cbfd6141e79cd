"""Text columns: which cells are missing, and which spellings are one level."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedquantile.data.names import MAYBE_MISSING, MISSING, level_text, match_spellings
from fedquantile.data.reading.numbers import looks_numeric
from fedquantile.data.reading.raw import RawTable
from fedquantile.data.table import recode

_INVISIBLE = str.maketrans("", "", "\u200b\u200e\u200f\ufeff")


def column_levels(table: RawTable, position: int, listed: Sequence[str] = ()) -> pd.Categorical:
    """A text column in the spelling of `listed`. Other texts follow, as they were typed.

    A listed level is never missing, even if it reads `NA`.
    """
    codes, typed = table.columns[position].factorize()
    found = [level_text(text.translate(_INVISIBLE)) for text in typed]
    if labels := table.columns[position].value_labels:
        # The study may list the values themselves, if it was drafted from another kind of file.
        labelled = [labels.get(text, text) for text in found]
        found = min(labelled, found, key=lambda texts: match_spellings(texts, listed).count(-1))
    missing = _missing_texts(table, found, listed)
    matches = match_spellings(found, listed) if listed else [-1] * len(found)
    levels = {level: j for j, level in enumerate(listed)}
    positions = []
    for text, match in zip(found, matches, strict=True):
        if match < 0 and text not in missing:
            match = levels.setdefault(text, len(levels))
        positions.append(match)
    return pd.Categorical.from_codes(recode(codes, positions), pd.Index(levels, dtype=object))


def _missing_texts(table: RawTable, found: Sequence[str], listed: Sequence[str]) -> set[str]:
    """Words such as `None` are levels, unless the file also writes them among its numbers."""
    missing = {text for text in found if text.casefold() in MISSING}
    doubtful = {text for text in found if text.casefold() in MAYBE_MISSING}
    others = set(found) - missing
    # North America beside EU, and a minus beside a plus.
    if not listed and missing == {"NA"} and others and all(map(_is_code, others)):
        doubtful.add("NA")
    if "+" in others:
        doubtful |= missing & {"-", "--"}
    missing -= doubtful
    return missing | {text for text in doubtful if _stands_among_numbers(table, text)}


def _is_code(text: str) -> bool:
    return len(text) == 2 and text.isalpha() and text.isupper() and text != "NO"


def _stands_among_numbers(table: RawTable, text: str) -> bool:
    for cells in table.columns:
        if cells.holds(text):
            values = looks_numeric(cells.head())
            numeric = np.isfinite(values).any() and not np.isinf(values).any()
            if numeric and text in map(str.strip, cells):
                return True
    return False
