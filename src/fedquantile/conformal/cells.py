"""The groups of rows that `coverage_by` makes of a column. Each is calibrated on its own."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedquantile.arrays import Ints
from fedquantile.errors import InputError, quoted
from fedquantile.study.column import Column
from fedquantile.study.names import match_levels, named
from fedquantile.tables.table import Table, factorize

FEWEST_IN_CELL = 3  # a rarer level, which may be a name, must not reach the predictor's file
_MOST_VALUES = 50


def column_for(name: str, columns: Sequence[Column], table: Table) -> str:
    """The fitted column that `coverage_by` names, if it can part these rows into groups."""
    names = [column.name for column in columns]
    if not (found := named(names, name)):
        raise InputError(
            f"coverage_by is {name!r}, but the fitted columns are: {quoted(names) or 'none'}. "
            "Name a column of X whose levels repeat, and set coverage_by before fit."
        )
    column = columns[found[0]]
    if not column.levels and (count := len(levels_in(table, column.name)[1]) - 1) > _MOST_VALUES:
        raise InputError(
            f"coverage_by is {name!r}, which holds {count} different numbers. Cut it into a few "
            "bands first, as a further column."
        )
    return column.name


def levels_in(table: Table, name: str | None) -> tuple[Ints, list[str | None]]:
    """Each row's position in the column's levels. The last is None, for an empty cell."""
    if name is None or not (found := named(table.names, name)):
        return np.zeros(table.n_rows, np.int64), [None]
    codes, levels = table.values[found[0]], table.columns[found[0]].levels
    if not levels:
        codes, levels = factorize(pd.Series(codes))
    return codes % (len(levels) + 1), [*levels, None]


def cells_of(table: Table, name: str | None, listed: Sequence[str | None]) -> Ints:
    """Each row's position in `listed`, or −1."""
    codes, levels = levels_in(table, name)
    texts = [level for level in listed if level is not None]
    places = [*match_levels(map(str, levels[:-1]), texts), len(texts) if None in listed else -1]
    result: Ints = np.array(places)[codes]
    return result
