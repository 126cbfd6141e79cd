"""Whose row is whose: columns that name people or places, and pandas indexes."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats, Ints
from fedquantile.errors import InputError

_NUMBER = r"_?(id|no|nr|num|number|nummer|numero|key|code)"
_PERSON = re.compile(
    r"(.*_)?(patient(en)?|pat|pt|subject|subj|person|participant|pupil|student|stdnt|member|client"
    rf"|respondent|individual|record|study|case|nhs|chart|child){_NUMBER}"
    r"|patient|subject|person|participant|pupil|student|respondent|individual"
    r"|(.*_)?(mrn|ssn)|id|idcode|pat|pnr|pid|eid|ptid|usubjid|seqn|pseudonym"
)
_PLACES = (
    r"(hospital|hosp|site|cent(re|er)|clinic|ward|practice|school|sch|class|teacher|tch|doctor"
    r"|physician|surgeon|provider|facility|county|community|district|region|state|country|cluster"
    r"|stratum|strata)"
)
_CODE = re.compile(
    rf".*{_PLACES}{_NUMBER}|(.*_)?(zip|zip_?code|post_?code|fips|psu)|(tele)?phone({_NUMBER})?"
    rf"|{_PLACES}"
)
_OTHER = re.compile(
    rf"(.*_)?(id|uid|uuid|guid|identifier)|id_.*|(sample|row|serial|account){_NUMBER}"
    r"|rownames?|unnamed_\d+"
)
_TIME = re.compile(r"age|time|date|day|week|month|year|hour|min|period|wave|visit|dose|step")
# P00123, or a hash. Diagnoses such as I21 and E11 differ in their letters.
_TOKEN = re.compile(r"(\D*)\d[\d-]*|(?=.*[a-f])[0-9a-f-]{8,}", re.IGNORECASE)
FEW_VALUES = 12  # up to this many distinct values may be the levels of a group
_FEW_REPEATS = 0.02  # of the rows; so few change no standard error by more than 1%
_MOST_ROWS_EACH = 30  # with more, a column that is not named for people is taken for a group


@lru_cache(maxsize=4096)
def name_words(name: str) -> str:
    """`PatientID` and `patient id` as `patient_id`."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).strip("_").lower()


@lru_cache(maxsize=4096)
def named_as(name: str) -> Literal["person", "place", "other"] | None:
    """What a column of this name would identify, if anything."""
    words = name_words(name)
    if _CODE.fullmatch(words):
        return "place"
    return "person" if _PERSON.fullmatch(words) else "other" if _OTHER.fullmatch(words) else None


def may_be_people(name: str, first: Sequence[str]) -> bool:
    """Whether a column's name, or else its first cells, are those of an identifier of people."""
    if kind := named_as(name):
        return kind != "place"
    distinct = set(first)
    if len(distinct) < 30 or _TIME.search(name_words(name)):
        return False
    if all(re.fullmatch(r"[1-9]\d{0,14}", cell) for cell in distinct):
        # 1, 1, 1, 2, 2, 3, ... or 1001, 1001, 1002, ...
        steps = np.diff(np.array(first, dtype=np.int64))
        return int(first[0]) % 100 == 1 and bool(np.isin(steps, (0, 1)).all())
    tokens = [_TOKEN.fullmatch(cell) for cell in distinct]
    prefixes = {token[1] if token else "" for token in tokens}
    hashes = all(tokens) and None in prefixes
    lettered = len(prefixes) == 1 and any(map(str.isalpha, prefixes.pop() or ""))
    return hashes or (lettered and len(distinct) > 60)


def repeats(name: str, ids: pd.Series) -> bool:
    """Whether there are enough ids to be people's, and some have several rows."""
    count, rows, words = ids.nunique(), ids.count(), name_words(name)
    if named_as(name) != "person":
        return bool(max(FEW_VALUES, rows / _MOST_ROWS_EACH) < count < rows)
    # A bare 'student' or 'subject' with a few values is a category.
    numbered = len(words) > 3 and re.search(f"{_NUMBER}$", words)
    return bool((2 if numbered else FEW_VALUES) < count < rows)


def clusters_the_outcome(codes: Ints, outcome: Floats) -> bool:
    """Whether a few rows share each code, and have outcomes far more alike than neighbours' are.

    So it is with a patient's number, whatever its name. Neighbouring ages are as alike as equal
    ones, which tells a quantity from it. The codes are in the order of the column's values.
    """
    from scipy.special import fdtrc

    known = (codes >= 0) & ~np.isnan(outcome)
    _, group, sizes = np.unique(codes[known], return_inverse=True, return_counts=True)
    count, df = len(sizes), len(group) - len(sizes)
    if min(count, df) < 30 or len(group) > _MOST_ROWS_EACH * count:
        return False
    ranks = pd.Series(outcome[known]).rank().to_numpy()
    means = np.bincount(group, ranks) / sizes
    within = np.square(ranks - means[group]).sum() / df
    noise = 1 / sizes[1:] + 1 / sizes[:-1]
    between = np.mean(np.square(np.diff(means)) / noise)
    shared = (between - within) / np.mean(2 / noise)
    # Overlapping differences have two thirds of the degrees of freedom.
    chance = fdtrc(2 * count / 3, df, between / within) if within else float(not between)
    return bool(shared > within / 2 and chance < 1e-6)


def refuse_repeated_people(columns: Mapping[str, pd.Series], sites: Any = None) -> None:
    """For rows that have no id: refuse them if a column shows that people repeat within a site."""
    for name, cells in columns.items():
        pairs = pd.DataFrame({"id": cells.to_numpy(), "site": 0 if sites is None else sites})
        if repeats(name, cells) and pairs.dropna().duplicated().mean() > _FEW_REPEATS:
            raise InputError(
                f"Column {name!r} has {cells.nunique():,} values in {cells.count():,} rows, and "
                "counting each row as another person would make intervals too narrow. If it says "
                f'whose row it is, put id = "{name}" in the study, or pass it as groups=. If all '
                "rows are independent, put id = false, or pass groups=False."
            )


def refuse_other_order(X: object, **arguments: object) -> None:
    """Refuse an argument whose pandas index has the labels of `X`'s, in another order."""
    if not isinstance(X, pd.DataFrame):
        return
    for name, values in arguments.items():
        if not isinstance(values, pd.Series | pd.DataFrame) or len(values) != len(X):
            continue
        if not values.index.equals(X.index) and set(values.index) == set(X.index):
            raise InputError(
                f"X and {name} have the same index labels in another order. To match them by "
                f"label, pass {name}.loc[X.index]; by position, pass {name}.to_numpy()."
            )
