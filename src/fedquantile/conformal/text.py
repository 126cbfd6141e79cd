"""What a conformal predictor says about itself."""

import html
import textwrap

import numpy as np
import pandas as pd

from fedquantile.conformal.ranks import conformal_rank
from fedquantile.conformal.state import PredictorState
from fedquantile.errors import printable

_MAX_SOURCES = 12
_PREDICTORS = {
    "estimator": "the given estimator",
    "predictions": "given predictions",
    "own": "the library's own",
}


def guarantee(state: PredictorState, has_rows: bool) -> str:
    """What is promised, and what is not."""
    region = "label set" if state.labels else "interval"
    calibration = state.calibration
    if calibration is None:
        return "None yet: call conformalize on rows that fit has not seen."
    where = "" if state.site is None else f" (site {state.site!r})"
    n, row, chances = calibration.rows, "a new row", ", ".join(map(str, state.confidence_levels))
    if calibration.groups is None:
        condition = f"it and the {n} calibration rows are exchangeable"
        if calibration.assurance is not None:
            condition = f"it and the {n} calibration rows are independent draws from it"
        elif calibration.by is None and calibration.censoring is None:
            ranks = [min(conformal_rank(level, n), n + 1) for level in state.confidence_levels]
            chances = ", ".join(f"{k}/{n + 1}" for k in ranks) + f" (confidence level {chances})"
    else:
        row = "a row of a new group"
        condition = (
            f"that group and the {calibration.groups} calibration groups are exchangeable, as are "
            "the rows within a group. Groups count equally, whatever their size, and a new row of "
            "a group already seen has no guarantee"
        )
    kind, other = "Marginal, finite-sample coverage", "a"
    if calibration.by is not None:
        within = "class" if calibration.column is None else f"level of {calibration.by!r}"
        kind, other = f"Finite-sample coverage within each {within},", "another"
    rows = "The probability is over the calibration rows too"
    if calibration.assurance is not None:
        rows = f"This one calibration reaches that with assurance {calibration.assurance}"
        rows += "" if calibration.by is None else " in each, taken singly"
    seen = "The calibration rows fitted too, but chose nothing (full conformal prediction)"
    if not calibration.full:
        seen = "No model may have seen the calibration rows"
    elif calibration.private_rows is not None and not has_rows:
        seen += "; without the file of private rows, the intervals are slightly wider than need be"
    if calibration.censoring is not None:
        return _of_times(
            state, f"{kind} for the target's own population{where}", row, condition, rows
        )
    return (
        f"{kind} for the target's own population{where}: the {region} of {row} holds its outcome "
        f"with probability at least {chances}, if {condition}. {rows}. {seen}. It holds whatever "
        f"the sources sent. Conditional coverage, for given features or {other} subgroup, is only "
        "approximate."
    )


def _of_times(state: PredictorState, kind: str, row: str, condition: str, rows: str) -> str:
    assert state.calibration is not None and state.upper_bounds is not None
    levels, share = ", ".join(map(str, state.confidence_levels)), state.upper_bounds.share
    promise = f"at least {levels}, if {condition}. That assumes nothing about the censoring"
    if state.calibration.censoring == "independent":
        kind = kind.replace("finite-sample", "large-sample").replace("Finite", "Large")
        promise = (
            f"about {levels} or more, if {condition}, and if censoring tells nothing of the time "
            "and follows Cox's model in the columns"
        )
    upper = "Too many times are censored for any upper bound"
    if share:
        upper = f"About {share:.0%} of rows can have an upper bound, as few like them are censored"
    return (
        f"{kind}: the bounds of {row} hold its true time to the event with probability {promise}. "
        f"{rows}. No model may have seen the calibration rows. It holds whatever the sources sent. "
        f"{upper}."
        + " The point prediction is of the observed time, which censoring cuts short."
        * (state.uses == "own")
    )


def weights_table(state: PredictorState) -> pd.DataFrame:
    """One row for each source, the most useful first."""
    records = sorted(state.sources, key=lambda r: (-r.predictor_weight - r.score_weight, r.source))
    names = ["source", "rows", "predictor_weight", "score_weight", "note"]
    table = pd.DataFrame([[getattr(r, name) for name in names] for r in records], columns=names)
    return table.astype({"rows": "Int64", "predictor_weight": float, "score_weight": float})


def overview(
    name: str, state: PredictorState, holds_rows: bool, promise: str
) -> tuple[str, dict[str, str], pd.DataFrame]:
    """The title, facts and table that a fitted predictor prints."""
    calibration = state.calibration
    facts = {
        "method": f"{state.method}, with the {state.score} score",
        "predictor": _PREDICTORS[state.uses],
        "rows": f"{state.rows} fitting, {calibration.rows if calibration else 'no'} calibration",
    }
    if state.labels:
        facts["classes"] = ", ".join(repr(label) for label in state.labels)
    if np.isfinite(state.bounds).any():
        facts["bounds"] = f"{state.bounds[0]:g} to {state.bounds[1]:g}"
    if holds_rows:
        facts["disclosure"] = "The kernel distribution holds the fitting rows."
    facts["guarantee"] = promise
    notes = state.notes + (calibration.notes if calibration else ())
    facts |= {f"warning {j + 1}": note for j, note in enumerate(notes)}
    title = name if state.site is None else f"{name} for site {state.site!r}"
    return title, facts, weights_table(state)


def as_text(title: str, facts: dict[str, str], table: pd.DataFrame) -> str:
    width = max(map(len, facts)) + 4
    lines = [title]
    for key, value in facts.items():
        label = f"  {key}".ljust(width)
        lines += textwrap.wrap(
            printable(value), 96, initial_indent=label, subsequent_indent=" " * width
        )
    if len(table):
        shown = _shown(table)
        figures = shown.drop(columns="note").to_string(index=False).splitlines()
        notes = ["note" if any(shown["note"]) else "", *shown["note"]]
        lines += ["", *(f"  {a}  {b}".rstrip() for a, b in zip(figures, notes, strict=True))]
    return "\n".join(lines)


def as_html(title: str, facts: dict[str, str], table: pd.DataFrame) -> str:
    cell = '<td style="text-align:left;max-width:48em">{}</td>'
    rows = "".join(
        f"<tr><th>{html.escape(key)}</th>{cell.format(html.escape(value))}</tr>"
        for key, value in facts.items()
    )
    sources = _shown(table).to_html(index=False, border=0) if len(table) else ""
    return f"<div><p><b>{html.escape(title)}</b></p><table>{rows}</table>{sources}</div>"


def _shown(table: pd.DataFrame) -> pd.DataFrame:
    shown = table.head(_MAX_SOURCES).round(3).map(lambda x: "" if pd.isna(x) else printable(x))
    if more := len(table) - len(shown):
        shown.loc[len(shown)] = [f"and {more} more", "", "", "", ""]
    return shown
