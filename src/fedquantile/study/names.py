"""When two spellings mean the same column or level."""

import numbers
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import TypeAlias

YES = frozenset({"yes", "y", "true", "t", "1"})
NO = frozenset({"no", "n", "false", "f", "0"})
# Stata's and SAS's kinds of missing value.
SPECIAL_MISSING = frozenset("." + mark for mark in "abcdefghijklmnopqrstuvwxyz_")
MISSING = SPECIAL_MISSING | frozenset(
    {"", "na", "n/a", "n.a.", "n.a", "#n/a", "#na", "#nv", "<na>", "nan", "nat", "null", "(null)"}
    | {"#null!", "\\n", "missing", "(blank)", ".", "..", "?", "-", "--", "---", "–", "—"}
)
# Missing among numbers, but among words they may be levels.
MAYBE_MISSING = frozenset({"none", "nil", "unknown", "not available", "not recorded", "k.a."})
_DECIMAL = re.compile(r"[-+]?\d{1,15}(?:[.,](?:\d{1,2}|0\d*0|\d{4,}))?")

MissingCode: TypeAlias = float | str


@lru_cache(maxsize=65536)
def column_key(name: str) -> str:
    """A column's name without its letter case and spacing: `Body Mass` is `body_mass`.

    Underscores count, since REDCap writes the answers 1 and -1 as `x___1` and `x____1`.
    """
    text = unicodedata.normalize("NFC", name).strip().casefold()
    return re.sub(r"[\s_]+", lambda run: "_" if run[0].strip("_") else run[0], text)


def named(names: Sequence[str], name: str) -> list[int]:
    """The positions of exactly this name, or else of those that differ in case and spacing."""
    key = column_key(name)
    loose = [j for j, other in enumerate(names) if column_key(other) == key]
    return [j for j in loose if names[j].strip() == name] or loose


def is_code(text: str, codes: Iterable[MissingCode]) -> bool:
    """Whether a cell's text is one of the codes: `-999.0` and `-999,0` are -999."""
    key = column_key(text.replace("−", "-"))
    if re.fullmatch(r"[-+]?\d+([.,](\d\d?|0{4,}))?", key):
        key = level_text(float(key.replace(",", ".")))
    return any(key == column_key(level_text(code)) for code in codes)


def yes_or_no(texts: Iterable[str]) -> list[float] | None:
    """One, zero or NaN for each text, if every one is a yes, a no or a word for missing."""
    words = [text.strip().casefold() for text in texts]
    known = YES | NO | MISSING | MAYBE_MISSING
    # Without a 't', an 'f' may well be female.
    if not known.issuperset(words) or ("f" in words and "t" not in words):
        return None
    return [1.0 if word in YES else 0.0 if word in NO else float("nan") for word in words]


def level_text(value: object) -> str:
    """A level's or class's text. 1 and 1.0 agree, since an empty cell turns integers to floats."""
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        number = float(value)
        return str(int(number)) if number.is_integer() else repr(number)
    text = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
    return unicodedata.normalize("NFC", text).strip()


def sorted_levels(levels: Iterable[str]) -> tuple[str, ...]:
    """Distinct levels in order: by value if all are numbers, otherwise as text."""
    distinct = sorted(set(levels))
    if all(re.fullmatch(r"-?\d+(\.\d+)?", level) for level in distinct):
        distinct.sort(key=float)
    return tuple(distinct)


def match_levels(found: Iterable[str], listed: Sequence[str]) -> list[int]:
    """Each found level's position in `listed`, or -1.

    An exact match comes first, then the only one that differs in case or spacing, then, if
    `listed` is a yes and a no, another spelling of those.
    """
    exact = {level: position for position, level in enumerate(listed)}
    loose: dict[str, int] = {}
    for position, level in enumerate(listed):
        key = column_key(level)
        loose[key] = -1 if key in loose else position
    yes, no = YES & loose.keys(), NO & loose.keys()
    # In a column of 0 and 1, 'f' may well be female: single letters need a listed word.
    if len(listed) == 2 and yes and no:
        letters = {"t", "f"} if yes == {"1"} else set()
        for spellings, (key,) in ((YES, yes), (NO, no)):
            loose.update(dict.fromkeys(spellings - letters, loose[key]))
    return [exact.get(level, loose.get(column_key(level), -1)) for level in found]


def plain_spelling(text: str) -> str:
    """`text` without what a spreadsheet or keyboard adds: 1.0 is 1, and wide letters are plain."""
    if _DECIMAL.fullmatch(text):
        return level_text(float(text.replace(",", ".")))
    return unicodedata.normalize("NFKC", text).replace("’", "'")


def match_spellings(found: Sequence[str], listed: Sequence[str]) -> list[int]:
    """As `match_levels`, and then by `plain_spelling` if that keeps the listed levels apart."""
    plain = [plain_spelling(level) for level in listed]
    matches = match_levels(found, listed)
    if len(set(plain)) < len(plain):
        return matches
    loose = match_levels(map(plain_spelling, found), plain)
    return [match if match >= 0 else other for match, other in zip(matches, loose, strict=True)]
