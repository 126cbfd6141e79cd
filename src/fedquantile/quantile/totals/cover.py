"""Who would stand alone in a total.

Other people's unknown outcomes hide a person's own. The only few in a level have no such cover,
since a request can ask about that level alone. So the sites count each model's cells together, and
leave the people of a tiny one out of the sums. Their level has no slope, and tells nothing of the
other slopes.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.disclosure.rules import count_people
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.study.column import Column
from fedquantile.study.formula import Formula
from fedquantile.study.variables import Variable
from fedquantile.tables.design import Design
from fedquantile.tables.table import Table

_CODES = np.array([0, 1, 2])  # a number that nearly everyone has at one of these acts as a level


class ModelCells:
    """The groups of rows that a model's terms can single out, in an order that the study fixes."""

    def __init__(self, formula: Formula, columns: Sequence[Column]) -> None:
        self._design, self._columns = Design(columns), {one.name: one for one in columns}
        effects = formula.spelt_as(self._columns).effects
        self._effects = [e for e in effects if all(v.column in self._columns for v in e)]

    def __len__(self) -> int:
        empty = tuple(np.zeros(0, int if c.levels else float) for c in self._design.columns)
        return sum(1 for _ in self._members(Table(tuple(self._design.columns), empty, 0)))

    def counts(self, rows: ScreenedRows, kept: Bools) -> Floats:
        """The people in each cell. Only rows that are `kept`, and not imputed, are cover."""
        cells = self._members(rows.observed)
        return np.array([count_people(cell & kept, rows.groups) for cell in cells], float)

    def covered(self, rows: ScreenedRows, tiny: Bools) -> Bools:
        """The rows that are in none of the `tiny` cells."""
        exposed = np.zeros(len(rows), bool)
        for table in (rows.table, *rows.completions) if tiny.any() else ():
            for cell, is_tiny in zip(self._members(table), tiny, strict=True):
                exposed |= cell & is_tiny
        return ~exposed

    def _members(self, table: Table) -> Iterator[Bools]:
        table = self._design.conformed(table)
        for effect in self._effects:
            for parts in product(*(self._parts(variable, table) for variable in effect)):
                yield np.logical_and.reduce(parts)

    def _parts(self, variable: Variable, table: Table) -> Bools:
        """A row for each level, each stretch between knots, or each value that people are off."""
        values = table.values[table.names.index(variable.column)]
        if levels := self._columns[variable.column].levels:
            return np.asarray(values == np.arange(len(levels))[:, None])
        if not variable.knots:
            return np.asarray((values != _CODES[:, None]) & ~np.isnan(values))
        cuts = np.array([-np.inf, *variable.knots[1:-1], np.inf])[:, None]
        values = variable.transformed(values)
        return np.asarray((values > cuts[:-1]) & (values <= cuts[1:]))
