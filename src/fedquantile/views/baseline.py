"""The report's Table 1 and flow of rows."""

from collections.abc import Iterator

import pandas as pd

from fedquantile.steps.describe.flow import flow_note, flow_of_rows
from fedquantile.steps.describe.table import table_notes, table_one
from fedquantile.views.blocks import Block, Fold, Grid, Text
from fedquantile.views.material import Material


def tables(material: Material) -> dict[str, pd.DataFrame]:
    """Table 1 and the flow; neither without the study and its summaries."""
    if material.study is None or not (found := material.described):
        return {}
    sent = {summary.site for summary in material.summaries}
    refused = {site: reason for site, reason in material.absent.items() if site not in sent}
    return {"table1": table_one(material.study, found), "flow": flow_of_rows(found, refused)}


def blocks(material: Material, frames: dict[str, pd.DataFrame]) -> Iterator[Block]:
    if material.study is None:
        return
    if not (found := material.described):
        yield Text("For Table 1, give the summaries of all the model's sites to the report too.")
        return
    table = frames["table1"].copy()
    table.iloc[table.iloc[:, 0].duplicated(), 0] = ""
    yield _grid(table.iloc[:, : -len(found)])
    yield Text(" ".join(table_notes(material.study, found)), small=True)
    by_site = table.iloc[:, [0, 1, *range(-len(found), 0)]]
    yield Fold("Table 1 by site", [_grid(by_site)])
    flow = frames["flow"]
    cells = flow.to_numpy(object, na_value="")
    rows = [[c if isinstance(c, str) else f"{c:,}" for c in row] for row in cells]
    grid = Grid(list(flow.columns), "n".ljust(flow.shape[1] - 1, "f") + "t", rows)
    yield Fold(
        "The flow of rows, from read to analysed", [grid, Text(flow_note(found), small=True)]
    )


def _grid(table: pd.DataFrame) -> Grid:
    return Grid(list(table.columns), "nn".ljust(table.shape[1], "f"), table.to_numpy().tolist())
