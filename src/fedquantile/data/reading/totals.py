"""A row of totals below a table is not a row of data."""

import re
from dataclasses import replace

import numpy as np

from fedquantile.data.reading.numbers import read_cells
from fedquantile.data.reading.raw import Cells, RawTable
from fedquantile.notes import remark

_LABEL = re.compile(
    r"(?:(?P<sum>(?:grand |sub)?total[es]?|totaal|sum|summe|gesamt|somme|suma)"
    r"|mean|average|avg|mittelwert|moyenne)\s*(?:\(.*\))?:?",
    re.IGNORECASE,
)


def without_totals(table: RawTable) -> RawTable:
    """The table less its last rows, while those are sums or means of the rows above."""
    above, dropped = table, 0
    # A sum and a mean may both be there, and then neither belongs among the rows that are summed.
    while above.n_rows > 2 and dropped < 3 and _label(above) is not None:
        previous, above = above, _without_last(above)
        dropped += 1
        if _sums_up(previous, above):
            remark(f"{table.source}: the totals from line {previous.lines[-1]} on are skipped.")
            return above
    return table


def _without_last(table: RawTable) -> RawTable:
    columns = tuple(cells.without_last() for cells in table.columns)
    return replace(table, columns=columns, lines=table.lines[:-1])


def _label(table: RawTable) -> str | None:
    """The last row's word for a total, if no other row has it; '' for a row with no label."""
    for cells in table.columns:
        label = cells.last()[0].strip()
        if _LABEL.fullmatch(label) and not cells.without_last().holds(label):
            return label
    first = table.columns[0]
    unlabelled = not first.last()[0].strip() and all(map(str.strip, first.without_last().head()))
    return "" if unlabelled else None


def _sums_up(table: RawTable, above: RawTable) -> bool:
    label = _LABEL.fullmatch(_label(table) or "")
    gaps = sum(not cells.last()[0].strip() for cells in table.columns)
    if label and label["sum"] and gaps >= len(table.columns) / 3:
        return True  # such totals are often stale, so they need not add up
    return any(
        _agrees(cells.last(), rest, mark, labelled=bool(label))
        for cells, rest in zip(table.columns, above.columns, strict=True)
        for mark in ".,"
    )


def _agrees(cell: Cells, above: Cells, mark: str, *, labelled: bool) -> bool:
    (value,) = read_cells(cell, mark)
    if not np.isfinite(value) or value == 0:
        return False
    values = read_cells(above, mark)
    values = values[np.abs(values) < 1e150]
    if np.count_nonzero(values) < (2 if labelled else 10) or np.ptp(values) == 0:
        return False
    if labelled:
        stale = len(values) >= 10 and value > max(values.sum() / 2, 2 * values.max())
        return bool(stale or np.isclose(value, [values.sum(), values.mean()], 1e-3, 0).any())
    return bool(np.isclose(value, values.sum(), rtol=1e-6, atol=0) and value > 2 * values.max())
