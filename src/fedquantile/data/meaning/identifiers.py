"""Whose row is whose: columns that name people or places, and pandas indexes."""

import re
from functools import lru_cache
from typing import Literal

import numpy as np
import pandas as pd

from fedquantile.errors import DataWarning
from fedquantile.notes import warn

_NUMBER = r"_?(id|no|nr|num|number|key|code)"
_PERSON = re.compile(
    r"(.*_)?(patient|pat|pt|subject|subj|person|participant|pupil|student|stdnt|child|member|client"
    rf"|respondent|individual|record|study|case|nhs){_NUMBER}"
    r"|patient|subject|person|participant|pupil|student|respondent|individual"
    r"|(.*_)?(mrn|ssn)|id|pid|eid|ptid|usubjid|seqn|pseudonym"
)
_PLACES = (
    r"(hospital|hosp|site|cent(re|er)|clinic|ward|practice|school|sch|class|teacher|tch|doctor"
    r"|physician|surgeon|provider|facility|county|community|district|region|state|country)"
)
_CODE = re.compile(
    rf".*{_PLACES}{_NUMBER}|(.*_)?(zip|zip_?code|post_?code|fips|psu)|(tele)?phone({_NUMBER})?"
    rf"|{_PLACES}"
)
_OTHER = re.compile(
    rf"(.*_)?(id|uid|uuid|guid|identifier)|id_.*|(sample|row|serial|account){_NUMBER}"
    r"|rownames?|unnamed_\d+"
)
_FEWEST_IDS = 13  # fewer are taken for the levels of a group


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


def repeats(ids: pd.Series) -> bool:
    """Whether there are many ids, and some have several rows."""
    return bool(_FEWEST_IDS <= ids.nunique() < ids.count())


def warn_of_repeated_people(X: pd.DataFrame) -> None:
    """For rows that have no id: warn if one of their columns shows that people repeat."""
    for position, name in enumerate(X.columns):
        if named_as(str(name)) == "person" and repeats(cells := X.iloc[:, position]):
            warn(
                DataWarning,
                f"Column {name!r} has {cells.nunique():,} values in {cells.count():,} rows, but "
                "each row counts as another person, which makes intervals and standard errors too "
                f'small. If it says whose row it is, put id = "{name}" in the study, or pass it '
                "as groups=.",
            )
            return


def warn_of_other_order(X: object, **arguments: object) -> None:
    """Warn of each argument whose pandas index has the labels of `X`'s, in another order."""
    if not isinstance(X, pd.DataFrame):
        return
    for name, values in arguments.items():
        if not isinstance(values, pd.Series | pd.DataFrame) or len(values) != len(X):
            continue
        if not values.index.equals(X.index) and np.all(values.index.isin(X.index)):
            warn(
                DataWarning,
                f"X and {name} have the same index labels in another order, and are matched by "
                f"position. To match them by label, pass {name}.loc[X.index].",
            )
