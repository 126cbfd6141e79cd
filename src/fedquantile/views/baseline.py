"""The report's Table 1 and flow of rows."""

from collections.abc import Iterator

import pandas as pd

from fedquantile.document import Block, Fold, Text
from fedquantile.steps.descriptive import survival_table
from fedquantile.steps.flow import flow_grid, flow_note, flow_of_rows
from fedquantile.steps.table_one import table_grid, table_notes, table_one
from fedquantile.views import times
from fedquantile.views.inputs import ReportInputs


def tables(inputs: ReportInputs) -> dict[str, pd.DataFrame]:
    """Table 1 and the flow; neither without the study and its summaries."""
    if inputs.study is None or not (found := inputs.described):
        return {}
    sent = {summary.site for summary in inputs.summaries}
    refused = {site: reason for site, reason in inputs.absent.items() if site not in sent}
    exact = inputs.description
    frames = {
        "table1": table_one(inputs.study, found, exact),
        "flow": flow_of_rows(found, refused, exact, {s.name: s.rows.used for s in inputs.states}),
    }
    return frames | ({} if (curves := survival_table(exact)).empty else {"survival": curves})


def blocks(inputs: ReportInputs, frames: dict[str, pd.DataFrame]) -> Iterator[Block]:
    if inputs.study is None:
        return
    if not (found := inputs.described):
        yield Text("For Table 1, give the summaries of all the model's sites to the report too.")
        return
    table, sites = frames["table1"], sum(bool(one.rows.used) for one in found)
    yield table_grid(table.iloc[:, : table.shape[1] - sites])
    yield Text(" ".join(table_notes(inputs.study, found, inputs.description)), small=True)
    if "survival" in frames:
        yield from times.survival(inputs.study, frames["survival"])
    if sites:
        yield Fold("Table 1 by site", [table_grid(table.iloc[:, [0, 1, *range(-sites, 0)]])])
    grid = flow_grid(frames["flow"])
    yield Fold(
        "The flow of rows, from read to analysed", [grid, Text(flow_note(found), small=True)]
    )
