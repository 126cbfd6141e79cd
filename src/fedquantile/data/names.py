"""When two spellings mean the same column or level."""

import numbers
import re
import unicodedata
from collections.abc import Iterable, Sequence
from functools import lru_cache

YES = frozenset({"yes", "y", "true", "t", "1"})
NO = frozenset({"no", "n", "false", "f", "0"})


@lru_cache(maxsize=4096)
def column_key(name: str) -> str:
    """A column's name without its letter case and spacing: `Body Mass` is `body_mass`."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


def level_text(value: object) -> str:
    """A level's or class's text. 1 and 1.0 agree, since an empty cell turns integers to floats."""
    if isinstance(value, numbers.Real) and not isinstance(value, numbers.Integral):
        number = float(value)
        return str(int(number)) if number.is_integer() else repr(number)
    return unicodedata.normalize("NFC", str(value)).strip()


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
