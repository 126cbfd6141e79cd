"""Gives every model of a plan the same imputations, since two could be subtracted."""

from dataclasses import replace

import numpy as np

from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.study.names import match_levels
from fedquantile.tables.design import Design
from fedquantile.tables.models import FormulaTerms, within_domains
from fedquantile.tables.table import Table, recode


class SharedCells:
    """The table of all given rows, with the cells that screening gave to those in `base`."""

    def __init__(self, given: Table, base: ScreenedRows) -> None:
        self._given = given.select(name for name in given.names if name not in base.withheld)
        self._base = base
        self.filled, self.observed = self._with(base.table), self._with(base.observed)

    def completions(self, rows: ScreenedRows, terms: FormulaTerms) -> tuple[Table, ...]:
        """The terms of a model's rows, under each further imputation."""
        design, tables = Design(rows.table.columns), []
        for completion in self._base.completions:
            table = design.conformed(self._with(completion).take(rows.positions))
            table = within_domains(terms.formula, table)
            # A value that this model cannot take gives way to the first imputation's.
            values = tuple(
                np.where(table.empty_cells(j), first, table.values[j])
                for j, first in enumerate(rows.table.values)
            )
            tables.append(terms.table(replace(table, values=values)))
        return tuple(tables)

    def _with(self, cells: Table) -> Table:
        table, values = self._given, list(self._given.values)
        for column, own in zip(cells.columns, cells.values, strict=True):
            j = table.names.index(column.name)
            values[j] = values[j].copy()
            levels = match_levels(column.levels, table.columns[j].levels)
            values[j][self._base.positions] = recode(own, levels) if levels else own
        return replace(table, values=tuple(values))
