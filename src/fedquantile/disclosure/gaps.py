"""The rule for a site's empty cells and rare levels: which are dropped, and which filled."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Ints
from fedquantile.study.formula import Formula
from fedquantile.study.names import column_key
from fedquantile.study.study import Missing
from fedquantile.tables.imputation import completions
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import Table

MIN_COMPLETE_SHARE = 0.5  # of a column's cells, or of the rows if the others are dropped
FEW_ROWS = 0.05  # the share that is not worth imputing


class Filled(NamedTuple):
    """A table before and after its cells are filled, and any further ways to fill them."""

    observed: Table
    table: Table
    further: Iterator[Table]


def rows_and_sparse(
    given: Rows, usable: Ints, min_rows: int, missing: Missing
) -> tuple[Ints, list[str]]:
    """The `usable` rows that the rule keeps, and the columns that it gives up."""
    table = given.table
    empty = {name: table.empty_cells(j)[usable] for j, name in enumerate(table.names)}
    for column in (column for column in table.columns if column.only_if):
        # The cells of those who were not asked tell nothing of the others' answers.
        unanswered = empty[column.name][table.meets(column.only_if)[0][usable]]
        if unanswered.sum() > (1 - MIN_COMPLETE_SHARE) * len(unanswered):
            empty[column.name] = np.ones(len(usable), bool)

    def enough(kept: Bools) -> bool:
        half = int(kept.sum()) >= MIN_COMPLETE_SHARE * len(usable)
        return half and people_in(given, usable[kept]) >= min_rows

    gaps, sparse = sum(empty.values(), np.zeros(len(usable), np.int64)), []
    for name in sorted(empty, key=lambda name: (-np.count_nonzero(empty[name]), column_key(name))):
        if enough(gaps == 0):
            break
        gaps -= empty[name]
        sparse.append(name)
    hopeless = [name for name in sparse if not enough(~empty[name])]
    cheap = hopeless == sparse and (gaps > 0).mean() <= FEW_ROWS
    if missing == "drop" or (missing == "auto" and cheap):
        return usable[gaps == 0], sparse
    return usable, hopeless


def without_cells(rows: Rows, emptied: Mapping[str, Bools]) -> Rows:
    """The rows, less the levels that the named columns have in those cells."""
    table = rows.table
    values = tuple(
        np.where(emptied[name], -1, cells) if name in emptied else cells
        for name, cells in zip(table.names, table.values, strict=True)
    )
    return replace(rows, table=replace(table, values=values).take(slice(None)))


def fill(seen: Rows, *, only_rare: bool, formulas: Sequence[Formula]) -> Filled:
    """Impute the empty cells. If they are `only_rare` levels, and few, the commonest stands in."""
    table = seen.table
    if not only_rare or (gaps_by_row(table) > 0).mean() > FEW_ROWS:
        drawn = completions(seen, formulas)
        return Filled(table, next(drawn), drawn)
    # That level is the same in every release on these rows, so no difference can show them.
    values = tuple(
        np.where(cells < 0, np.bincount(cells + 1)[1:].argmax(), cells) if column.levels else cells
        for column, cells in zip(table.columns, table.values, strict=True)
    )
    return Filled(table, replace(table, values=values), iter(()))


def gaps_by_row(table: Table) -> Ints:
    """The number of empty cells in each row."""
    gaps = np.zeros(table.n_rows, np.int64)
    for j in range(len(table.columns)):
        gaps += table.empty_cells(j)
    return gaps


def people_in(given: Rows, rows: Ints) -> int:
    return len(rows) if given.groups is None else len(np.unique(given.groups[rows]))
