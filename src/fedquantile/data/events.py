"""The event column of a censored outcome: whether each row's time was observed."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.data.names import MAYBE_MISSING, MISSING, MissingCode, is_code, yes_or_no
from fedquantile.data.study import Study
from fedquantile.data.vectors import as_labels
from fedquantile.errors import InputError, quoted

_WORDS = {
    1.0: re.compile(
        r"event|observed|uncensored|dead|died|death|deceased|expired|fail(ed|ure)|relapsed?"
        r"|recurre(d|nce)|progress(ed|ion)"
    ),
    0.0: re.compile(r"censor(ed)?|noevent|alive|living|survived|(disease|event)free|lost"),
}
# Under such a name, as under CDISC's CNSR, a yes or a 1 may well mean that there was no event.
_TURNED = re.compile(r"cens|cnsr|alive|living|surviv(ed|or|es)|free")


def as_events(
    values: Any,
    n_rows: int,
    where: str,
    *,
    column: str = "",
    observed: Sequence[str] = (),
    censored: Sequence[str] = (),
    missing_codes: Sequence[MissingCode] = (),
) -> Floats:
    """1 for an event, 0 for a censored time and NaN for an empty cell.

    `observed` and `censored` are the study's declared values, and `column` the column's name.
    """
    codes, texts = as_labels(values, n_rows, name=where)
    meanings = {
        text: float(is_code(text, observed))
        for text in texts
        if is_code(text, (*observed, *censored))
    }
    empty = MISSING | MAYBE_MISSING - {"none", "nil"}
    meanings |= {
        text: np.nan
        for text in texts
        if text not in meanings and (text.casefold() in empty or is_code(text, missing_codes))
    }
    others = [text for text in texts if text not in meanings]
    if observed and others:
        raise InputError(
            f"{where} has {quoted(others)}, which the study lists in neither event_observed nor "
            "event_censored. Correct the cells, or map them in the site's mapping."
        )
    if (usual := usual_events(others, column)) is None:
        raise InputError(
            f"{where} has the values {quoted(others)}, so it is not clear which rows had the "
            "event. Code it as 1 for an event and 0 for a censored time, under a name such as "
            "'event'. Or declare it in the study, as event_observed = [...] and event_censored = "
            "[...], which --event-observed drafts."
        )
    meanings.update(zip(others, usual, strict=True))
    return np.array([*(meanings[text] for text in texts), np.nan])[codes]


def study_events(values: Any, n_rows: int, where: str, study: Study, named: bool = True) -> Floats:
    """`as_events` under a study. Unless `named`, the values are an argument's, not a column's."""
    return as_events(
        values,
        n_rows,
        where,
        column=study.event if study.event and named else "",
        observed=study.event_observed,
        censored=study.event_censored,
        missing_codes=study.missing_codes,
    )


def usual_events(texts: Sequence[str], column: str) -> list[float] | None:
    """1 or 0 for each text, unless they could be meant either way round."""
    # By the letters alone, so that cBioPortal's '1:DECEASED' is a word too.
    words = [re.sub(r"[\W\d_]", "", text.casefold()) for text in texts]
    meanings = [key for word in words for key, known in _WORDS.items() if known.fullmatch(word)]
    if len(meanings) == len(texts):
        return meanings
    plain = [re.sub(r"(?<=^[01])[.,]0+$", "", text) for text in texts]
    answers = None if _TURNED.search(column.casefold()) else yes_or_no(plain)
    return None if answers is None or np.isnan(answers).any() else answers


def kaplan_meier(y: Floats, event: Bools, weights: Floats | None = None) -> tuple[Floats, Floats]:
    """The distinct times, and the estimated share still without the event just after each."""
    times, rank = np.unique(y, return_inverse=True)
    weights = np.ones(len(y)) if weights is None else weights
    at_risk = np.bincount(rank, weights)[::-1].cumsum()[::-1]
    return times, np.cumprod(1 - np.bincount(rank, weights * event) / at_risk).clip(0)
