"""The policy's tests of single columns and of pairs of them."""

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.data.table import Table
from fedquantile.release.policy import Policy


def in_rare_level(codes: Ints, min_cell: int) -> Bools:
    """Which rows have a level, or class, of fewer than `min_cell` rows."""
    rare: Bools = (np.bincount(codes) < min_cell)[codes]
    return rare


def few_rows_differ(values: Floats, min_cell: int) -> bool:
    """Whether some rows, but fewer than `min_cell`, are off the commonest value."""
    # If so, that value is also the commonest of any 2·min_cell + 1 rows.
    distinct, counts = np.unique(values[: 2 * min_cell + 1], return_counts=True)
    return bool(0 < np.count_nonzero(values != distinct[counts.argmax()]) < min_cell)


def largest_row_share(values: Floats, weights: Floats | None) -> float:
    """The greatest part that one row has in the sum of squares about the mean."""
    shifted = values - values[0]
    squares = np.square(shifted - np.average(shifted, weights=weights))
    if weights is not None:
        squares *= weights
    total = squares.sum()
    return float(squares.max() / total) if total > 0 else 0.0


def failing_numbers(table: Table, weights: Floats | None, policy: Policy) -> dict[str, str]:
    """The numeric columns whose moments would give a few rows away, each with the reason."""
    failing = {}
    for column, values in zip(table.columns, table.values, strict=True):
        if column.levels:
            continue
        if few_rows_differ(values, policy.min_cell):
            failing[column.name] = f"fewer than {policy.min_cell} rows differ from the rest"
        elif largest_row_share(values, weights) > policy.max_row_share:
            failing[column.name] = "one row dominates it"
    return failing


def coded_columns(table: Table) -> dict[str, Ints]:
    """The categorical and two-valued columns, as codes: their moments are counts of rows."""
    coded = {}
    for column, values in zip(table.columns, table.values, strict=True):
        if column.levels:
            coded[column.name] = values
        elif ((values == values.min()) | (values == values.max())).all():
            coded[column.name] = (values > values.min()).astype(np.int64)
    return coded


def worst_cross_tab(table: Table, min_cell: int) -> dict[str, str]:
    """The column that is in most cross-tabulations with a small cell, if there is any.

    Means and covariances give the two-way table of any two categorical or two-valued columns.
    """
    coded = coded_columns(table)
    names = list(coded)
    faults = dict.fromkeys(names, 0)
    for position, first in enumerate(names):
        for second in names[:position]:
            cells = np.bincount(coded[first] * (coded[second].max() + 1) + coded[second])
            if ((cells > 0) & (cells < min_cell)).any():
                faults[first] += 1
                faults[second] += 1
    if not any(faults.values()):
        return {}
    worst = max(names, key=lambda name: (faults[name], coded[name].max()))
    return {worst: f"its cross-tabulations have cells of fewer than {min_cell} rows"}


def winsorised(values: Floats, min_cell: int) -> Floats:
    """The values with 2.5% at each end, or `min_cell` of them, pulled in: no outlier shows."""
    tail = min(max(0.025, min_cell / len(values)), 0.25)
    pulled: Floats = np.clip(values, *np.quantile(values, [tail, 1 - tail]))
    return pulled
