"""From the terms of a site's own levels to those of all sites' levels.

A site codes an interaction by the levels that it has. A term that it then lacks is zero there or,
if the site lacks the reference level, a sum of terms that it does have.
"""

import zlib
from dataclasses import replace
from math import prod
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.data.design import Design
from fedquantile.data.formula.terms import FormulaTerms
from fedquantile.data.formula.variables import Variable
from fedquantile.data.names import column_key
from fedquantile.data.study import Column
from fedquantile.data.table import Table
from fedquantile.errors import NotIdentifiedError, quoted

_ROWS_PER_CELL = 30  # so that a random table misses no combination of levels


class FurtherTerms(NamedTuple):
    """Terms that equal `constants` plus the site's own, each level's among them, times `slopes`."""

    columns: tuple[Column, ...]
    constants: Floats
    slopes: Floats

    def appended(self, table: Table) -> Table:
        """A table of the site's own terms, with these."""
        if not self.columns:
            return table
        values = Design(table.columns).encode(table) @ self.slopes + self.constants
        return replace(
            table, columns=(*table.columns, *self.columns), values=(*table.values, *values.T)
        )


def further_terms(own: FormulaTerms, levels: tuple[Column, ...]) -> FurtherTerms:
    """Those of the site's effects that it lacks, when the columns have these `levels`."""
    held = {column_key(column.name) for column in own.columns}
    shared = [column for column in levels if column_key(column.name) in held]
    common = _Generic(own.formula, shared, own.withheld)
    has = set(map(column_key, own.names))
    if not (names := [name for name in common.names if column_key(name) not in has]):
        return FurtherTerms((), np.zeros(0), np.zeros((len(Design(own.term_columns).terms), 0)))
    sizes = {column.name: len(column.levels) or 1 for column in own.columns}
    cells = sum(prod(sizes[v.column] for v in effect) for effect in own.effects)
    n, rng = _ROWS_PER_CELL * (cells + len(has)), np.random.default_rng(0)
    values = tuple(
        rng.integers(len(c.levels), size=n) if c.levels else rng.normal(size=n) for c in own.columns
    )
    table = Table(tuple(own.columns), values, n)
    terms = _Generic(own.formula, own.columns, own.withheld).table(table)
    design = Design(terms.columns, reference=True)
    X = np.column_stack([np.ones(n), design.encode(terms)])
    wanted = np.column_stack(common.table(table).select(names).values)
    found = np.rint(np.linalg.lstsq(X, wanted)[0])
    if np.abs(X @ found - wanted).max() > 1e-6:
        raise NotIdentifiedError(
            f"It lacks a reference level, and then {quoted(names)} do not follow from its terms. "
            "Write the interaction with its main effects, as in a * b."
        )
    whole = Design(terms.columns)
    slopes = np.zeros((len(whole.terms), len(names)))
    slopes[design.positions_in(whole)] = found[1:]
    return FurtherTerms(tuple(map(Column, names)), found[0], slopes)


class _Generic(FormulaTerms):
    """With noise for each function of a column: what holds of that holds of any values."""

    def _block(self, variable: Variable, table: Table) -> Floats:
        if variable.is_plain:
            return super()._block(variable, table)
        rng = np.random.default_rng(zlib.crc32(column_key(variable.name).encode()))
        return rng.normal(size=(max(len(variable.knots) - 1, 1), table.n_rows))
