"""The flow of rows from those read to those analysed."""

from collections.abc import Mapping, Sequence

import pandas as pd

from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import InputError, quoted

_LEFT_OUT = {
    "No outcome": "no_outcome",
    "Zero weight": "zero_weight",
    "Empty cells": "incomplete",
    "Too rare to release": "rare",
}


def flow_of_rows(
    summaries: Sequence[Summary], refused: Mapping[str, str] | None = None
) -> pd.DataFrame:
    """A line for each site, for each `refused` one with its reason, and last for all.

    The columns are Site, Read, each reason for which any row was left out, Analysed, Imputed (if
    any of those were), 'In NAME' for each model of a plan, and Remark. A refused site's counts are
    missing.
    """
    if both := [summary.site for summary in summaries if summary.site in (refused or {})]:
        raise InputError(f"{quoted(both)} sent a summary, and so was not refused.")
    lines = []
    models = dict.fromkeys(
        name for one in summaries for name in (*one.models, *one.models_left_out)
    )
    for summary in summaries:
        rows, cell = summary.rows, summary.policy.min_cell
        # Format 1 has smaller counts.
        out = {t: n * (n >= cell) for t, field in _LEFT_OUT.items() for n in [getattr(rows, field)]}
        counts = {"Read": rows.used + sum(out.values()), **out, "Analysed": rows.used}
        in_models = {
            f"In {name}": summary.models[name].rows.used if name in summary.models else 0
            for name in models
        }
        lines.append(counts | {"Imputed": rows.imputed or 0} | in_models)
    counted = pd.DataFrame(lines, dtype="Int64")
    counted = counted.loc[:, counted.any() | counted.columns.str.startswith("In ")]
    absent = counted.reindex(range(-len(refused or {}), 0))
    frame = pd.concat([counted, absent, counted.sum().to_frame().T], ignore_index=True)
    frame.insert(0, "Site", [*(one.site for one in summaries), *(refused or {}), "All sites"])
    reasons = (f"Refused. {reason}".strip() for reason in (refused or {}).values())
    return frame.assign(Remark=[*map(_remark, summaries), *reasons, ""])


def flow_note(summaries: Sequence[Summary]) -> str:
    """What a reader of that flow must know."""
    cell = max(summary.policy.min_cell for summary in summaries)
    return (
        f"A site gives a count of fewer than {cell} people as 0, so it may have read a few more "
        "rows than are shown. A refused site gives no count."
    )


def _remark(summary: Summary) -> str:
    remarks = {
        f"Withholds {quoted(summary.withheld)}.": summary.withheld,
        f"Too many empty cells in {quoted(summary.sparse)}.": summary.sparse,
        "In no coefficient.": summary.task == "regression" and not summary.models,
    }
    remarks |= {f"Not in {name!r}. {why}": True for name, why in summary.models_left_out.items()}
    return " ".join(text for text, applies in remarks.items() if applies)
