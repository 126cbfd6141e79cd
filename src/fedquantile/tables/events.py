"""The event column of a censored outcome: whether each row's time was observed."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Bools, Floats
from fedquantile.errors import DataWarning, InputError, quoted
from fedquantile.notes import warn
from fedquantile.study.mapping import ColumnSource, SiteMapping
from fedquantile.study.names import MAYBE_MISSING, MISSING, MissingCode, is_code, yes_or_no
from fedquantile.study.study import Study
from fedquantile.tables.arguments import as_labels
from fedquantile.tables.checks.identifiers import name_words
from fedquantile.tables.readers.cells import RawTable
from fedquantile.tables.table import factorize
from fedquantile.tables.typing import column_levels

_WORDS = {
    1.0: re.compile(
        r"event|observed|uncensored|dead|died|death|deceased|expired|fail(ed|ure)|relapsed?"
        r"|recurre(d|nce)|progress(ed|ion)"
    ),
    0.0: re.compile(r"censor(ed)?|noevent|alive|living|survived|(disease|event)free|lost"),
}
# Under such a name, as under CDISC's CNSR, a yes or a 1 may well mean that there was no event.
_TURNED = re.compile(r"(?<!li)cens(?!us)|cnsr|alive|living|surviv(ed|or|es)|free")
_KEY = re.compile(
    r"(?<![\w.])([01])\s*(?:[=:-]|if|for)\s*([^\d,;/)]+)|([a-z][^\d,;/(]*)=\s*([01])\b"
)
_TIME = re.compile(
    r"(^|_)((fu|s|surv|obs|event|os|[dpre]fs)?times?\d?|surv|survival|follow_?up|fu|durat(ion)?"
    r"|(surv|fu)?(days|weeks|months|years)|tte|os|[dpre]fs|aval|t[12]?)($|_)"
)
_EVENT = re.compile(
    r"(^|_)(died|dead|death|deceased|event|[lr]?cens(or(ed|ing)?)?|cnsr|alive|relapsed?"
    r"|recur(red|rence)?|fail(ed|ure)?|fustat|fstat|(vital|os|[dpre]fs|surv|survival)_status)\d?$"
    r"|^(status|delta)\d?$"
)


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


def study_events(values: Any, n_rows: int, where: str, study: Study | None, name: str) -> Floats:
    """`as_events` of a column that has this `name`, under the study if there is one."""
    if study is None:
        return as_events(values, n_rows, where, column=name)
    return as_events(
        values,
        n_rows,
        where,
        column=name,
        observed=study.event_observed,
        censored=study.event_censored,
        missing_codes=study.missing_codes,
    )


def marks_censoring(name: str) -> bool:
    """Whether a column's name or label says that its 1 may be a censored time."""
    text = name.casefold()
    for found in _KEY.finditer(text):  # such as "0=censored" or "dead = 1"
        value, words = found[1] or found[4], found[2] or found[3]
        negated = bool(re.search(r"\b(not?\b|un|non)", words))
        if _TURNED.search(words):
            return (value == "1") != negated
        if _WORDS[1.0].search(words):
            return (value == "0") != negated
    return bool(_TURNED.search(text))


def may_be_event(name: str, outcome: str) -> bool:
    """Whether the two are named as a time and its event are."""
    return bool(_TIME.search(name_words(outcome)) and _EVENT.search(name_words(name)))


def is_likely_event(name: str, cells: pd.Series, outcome: str) -> bool:
    """Whether a column is named and filled as the event of this outcome would be."""
    if name == outcome or not may_be_event(name, outcome):
        return False
    texts = [text for text in factorize(cells)[1] if text.casefold() not in MISSING]
    coded = all(re.fullmatch(r"[012]([.,]0+)?", text) for text in texts)
    worded = any(w.search(text.casefold()) for text in texts for w in _WORDS.values())
    return 2 <= len(texts) <= 3 and bool(coded or worded or yes_or_no(texts))


def refuse_undeclared_event(raw: RawTable, outcome: str) -> None:
    """For rows that have no event: refuse a time that stands beside a column of events."""
    for j, name in enumerate(raw.header):
        if not may_be_event(name, outcome):
            continue
        if is_likely_event(name, pd.Series(event_levels(raw, j)), outcome):
            raise InputError(
                f"The outcome {outcome!r} looks like a time, and {name!r} like its event. If some "
                f'times are censored, put event = "{name}" in the study, or pass it as event=. If '
                "none is, put event = false, or pass event=False."
            )


def warn_of_negative_times(times: Floats, outcome: str) -> None:
    """Say so, unless they are logarithms, by their name or by their look."""
    times = times[~np.isnan(times)]
    if not len(below := times[times < 0]) or re.search(r"log|(^|_)ln", name_words(outcome)):
        return
    # Logarithms are small and unrounded, and run on through zero with no break.
    width = times.std() / 2
    near = np.count_nonzero(below > -width), np.count_nonzero((times >= 0) & (times < width))
    unrounded = (below != below.round(3)).any() and np.abs(times).max() < 20
    if not (unrounded and near[1] <= 8 + 8 * near[0]):
        warn(
            DataWarning,
            f"{len(below):,} of the times in {outcome!r} are negative, and are used as they are. "
            "Unless the outcome is a logarithm, check the dates from which they were computed.",
        )


def usual_events(texts: Sequence[str], column: str) -> list[float] | None:
    """1 or 0 for each text, unless they could be meant either way round."""
    # By the letters alone, so that cBioPortal's '1:DECEASED' is a word too.
    words = [re.sub(r"[\W\d_]", "", text.casefold()) for text in texts]
    meanings = [key for word in words for key, known in _WORDS.items() if known.fullmatch(word)]
    if len(meanings) == len(texts):
        return meanings
    plain = [re.sub(r"(?<=^[01])[.,]0+$", "", text) for text in texts]
    answers = None if marks_censoring(column) else yes_or_no(plain)
    return None if answers is None or np.isnan(answers).any() else answers


def kaplan_meier(y: Floats, event: Bools, weights: Floats | None = None) -> tuple[Floats, Floats]:
    """The distinct times, and the estimated share still without the event just after each."""
    times, rank = np.unique(y, return_inverse=True)
    weights = np.ones(len(y)) if weights is None else weights
    at_risk = np.bincount(rank, weights)[::-1].cumsum()[::-1]
    return times, np.cumprod(1 - np.bincount(rank, weights * event) / at_risk).clip(0)


def _refuse_turned_event(cells: Any, study: Study, source: ColumnSource, label: str) -> None:
    """Refuse events whose 1 may mean the opposite, by the site's own name or label for them."""
    # Words such as "dead" mean the same under any name.
    if source.levels or usual_events(factorize(pd.Series(cells))[1], "censored") is not None:
        return
    if source.name and marks_censoring(source.name) != marks_censoring(str(study.event)):
        raise InputError(
            f"The event {study.event!r} is taken from {source.name!r}, whose 1 may mean the "
            "opposite. Say what each value is in the mapping, such as levels = { 0 = 1, 1 = 0 }."
        )
    if marks_censoring(label):
        raise InputError(
            f"The event {study.event!r} has the label {label!r}, so its 1 may be a censored time. "
            "Declare it in the study, as event_observed = [...] and event_censored = [...], which "
            "--event-observed drafts."
        )


def event_levels(raw: RawTable, position: int) -> pd.Categorical:
    """An event column's texts, without the site's missing codes."""
    mapping = raw.options.mapping or SiteMapping()
    return column_levels(raw.without(position, mapping.missing_codes), position)


def table_events(raw: RawTable, position: int, study: Study) -> Floats:
    """The study's event in a table, unless the table's own name or label says the opposite."""
    cells, declared, name = event_levels(raw, position), raw.columns[position].declared, study.event
    source = (raw.options.mapping or SiteMapping()).source(str(name))
    label = declared.label if declared and not study.event_observed else ""
    _refuse_turned_event(cells, study, source, label)
    return study_events(cells, raw.n_rows, f"Column {name!r}", study, str(name))
