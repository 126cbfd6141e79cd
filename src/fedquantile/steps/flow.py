"""The flow of rows, from those that the sites read to those that they analysed."""

from collections.abc import Mapping, Sequence

import pandas as pd

from fedquantile.disclosure.messages.description import Description
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.document import Grid
from fedquantile.errors import InputError, quoted
from fedquantile.quantile.model import ModelState

_LEFT_OUT = {
    "No outcome": "no_outcome",
    "Zero weight": "zero_weight",
    "Empty cells": "incomplete",
    "Too rare to release": "rare",
}


def flow_of_rows(
    summaries: Sequence[Summary],
    refused: Mapping[str, str] | None = None,
    exact: Description | None = None,
    fitted: Sequence[ModelState] = (),
) -> pd.DataFrame:
    """A line for each site, for each `refused` one with its reason, and last for all.

    The columns are Site, Read, each reason for which any row was left out, Analysed, Imputed (if
    any of those were), 'In NAME' for each model of a plan, and Remark. The counts of a site that
    gives none are missing. With the `exact` Table 1, a last line has its rows and those of each
    `fitted` model. A site's own part in a model is then sealed, and is not that of its summary.
    """
    if both := [summary.site for summary in summaries if summary.site in (refused or {})]:
        raise InputError(f"{quoted(both)} sent a summary, and so was not refused.")
    lines = []
    models = dict.fromkeys(
        name for one in summaries for name in (*one.models, *one.models_left_out) if not exact
    )
    for summary in summaries:
        rows, cell = summary.rows, summary.policy.min_cell
        # Format 1 has smaller counts.
        out = {t: n * (n >= cell) for t, field in _LEFT_OUT.items() for n in [getattr(rows, field)]}
        counts = {"Read": rows.used + sum(out.values()), **out, "Analysed": rows.used}
        own = {
            f"In {name}": summary.models[name].rows.used if name in summary.models else 0
            for name in models
        }
        lines.append(counts | {"Imputed": rows.imputed or 0} | own)
    counted = pd.DataFrame(lines, dtype="Int64")
    counted = counted.loc[:, counted.any() | counted.columns.str.match("In |Analysed")]
    counted.loc[[not one.rows.used for one in summaries]] = pd.NA
    absent = counted.reindex(range(-len(refused or {}), 0))
    frame = pd.concat([counted, absent, counted.sum().to_frame().T], ignore_index=True)
    total = "All summaries" if exact else "All sites"
    frame.insert(0, "Site", [*(one.site for one in summaries), *(refused or {}), total])
    reasons = (f"Refused. {reason}".strip() for reason in (refused or {}).values())
    frame = frame.assign(Remark=[*(_remark(one, bool(exact)) for one in summaries), *reasons, ""])
    if exact is None:
        return frame
    # The totals count no row that was left out, so those are the summaries'.
    out, used = counted.filter(list(_LEFT_OUT)).sum().to_dict(), exact.groups[0].rows
    counts = {"Read": used + sum(out.values()), **out, "Analysed": used}
    counts |= {f"In {one.name}": one.rows.used for one in fitted if one.name}
    remark = "Sealed totals, plus the rows that the summaries left out." + "".join(
        f" {f'Model {one.name!r}' if one.name else 'The model'} rests on {one.rests_on}."
        for one in fitted
    )
    last = pd.DataFrame([counts], dtype="Int64").assign(Site="All sites", Remark=remark)
    frame = pd.concat([frame, last], ignore_index=True)
    return frame[[*frame.columns.drop("Remark"), "Remark"]]


def flow_note(summaries: Sequence[Summary]) -> str:
    """What a reader of that flow must know."""
    cell = max(summary.policy.min_cell for summary in summaries)
    return (
        f"A site gives a count of fewer than {cell} people as 0, so it may have read a few more "
        "rows than are shown."
    ) + " Each site rounds its counts at random to fives." * any(one.noise for one in summaries)


def _remark(summary: Summary, pooled: bool) -> str:
    if not summary.rows.used:
        return "Its summary holds no figure. It counts in sealed totals."
    if pooled:  # what the summary lacks is in the totals
        return f"Too many empty cells in {quoted(summary.sparse)}." * bool(summary.sparse)
    remarks = {
        f"No figure of {quoted(summary.withheld)}.": summary.withheld,
        f"Too many empty cells in {quoted(summary.sparse)}.": summary.sparse,
        "In no coefficient.": summary.task == "regression"
        and not (summary.models or summary.member),
    }
    remarks |= {f"No fit of {name!r}. {why}": True for name, why in summary.models_left_out.items()}
    return " ".join(text for text, applies in remarks.items() if applies)


def flow_grid(flow: pd.DataFrame) -> Grid:
    cells = flow.to_numpy(object, na_value="")
    rows = [[c if isinstance(c, str) else f"{c:,}" for c in row] for row in cells]
    return Grid(list(flow.columns), "n".ljust(flow.shape[1] - 1, "f") + "t", rows)
