"""A formula's terms as the columns of a table, so that every fit treats them like any others."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats
from fedquantile.errors import InputError, NotIdentifiedError, quoted
from fedquantile.study.column import Column
from fedquantile.study.formula import Formula
from fedquantile.study.names import column_key, level_text
from fedquantile.study.plan import Effects
from fedquantile.study.variables import LeftSide, Variable, natural_spline
from fedquantile.tables.design import Design
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import Table
from fedquantile.tables.typing import place_of

_ROWS_PER_CELL = 30  # so that a random table misses no combination of levels


class FormulaTerms(Effects):
    """The effects, with their values in a table."""

    def table(self, table: Table) -> Table:
        """The terms of each effect whose columns the table holds. An empty cell stays empty."""
        held = {column_key(name): j for j, name in enumerate(table.names)}
        columns, values = [], []
        blocks: dict[Variable, Floats] = {}
        for effect in self.effects:
            if not all(column_key(variable.column) in held for variable in effect):
                continue
            if self._is_column(effect):
                columns.append(table.columns[position := held[column_key(effect[0].column)]])
                values.append(table.values[position])
                continue
            for variable in set(effect) - blocks.keys():
                blocks[variable] = self._block(variable, table)
            coded = [blocks[v][self._has_reference(v, effect) :] for v in effect]
            columns += map(Column, self.names_of(effect))
            values += [np.prod(parts, axis=0) for parts in product(*coded[::-1])]
        return replace(table, columns=tuple(columns), values=tuple(values))

    def read(self, X: Any, given: Sequence[str] = (), **how: Any) -> Table:
        """New rows as `Design.read` has them, if all their values are in the terms' domains."""
        table = Design(self.columns).read(X, given, **how).table
        places = X.index if isinstance(X, pd.DataFrame) else pd.RangeIndex(table.n_rows)
        _require_domains(self.formula, table, places)
        return table

    def _block(self, variable: Variable, table: Table) -> Floats:
        """A row for each level or spline function, or just one."""
        matrix = Design([self._by_name[variable.column]]).encode(table)
        if variable.is_plain:
            return matrix.T
        values = variable.transformed(matrix[:, 0])
        return natural_spline(values, variable.knots).T if variable.knots else values[None]


def modelled(rows: Rows, formula: Formula) -> Rows:
    """The rows with only the formula's columns and its outcome, if all are in their domains."""
    rows = replace(rows, table=rows.table.select(formula.columns))
    usable = rows if rows.usable.all() else rows.take(rows.usable)
    _require_domains(formula, usable.table, usable.places)
    if formula.outcome is None:
        return rows
    require_domain(formula.outcome, usable.y, usable.places)
    return replace(rows, y=formula.outcome.transformed(rows.y))


def within_domains(formula: Formula, table: Table) -> Table:
    """The table with an empty cell for each value of which some term is not defined."""
    values = dict(zip(table.names, table.values, strict=True))
    for variable in formula.spelt_as(table.names).variables:
        if variable.steps and (cells := values.get(variable.column)) is not None:
            values[variable.column] = np.where(variable.outside_domain(cells), np.nan, cells)
    return replace(table, values=tuple(values.values()))


def _require_domains(formula: Formula, table: Table, places: pd.Index) -> None:
    for variable in formula.variables:
        held = table.select([variable.column])
        if variable.steps and held.columns and not held.columns[0].levels:
            require_domain(variable, held.values[0], places)


def require_domain(variable: Variable, values: Floats, places: pd.Index) -> None:
    """Refuse values for which the variable is not defined, and name the first one's place."""
    if not len(rows := np.flatnonzero(variable.outside_domain(values))):
        return
    place = place_of(places, rows[0])
    if isinstance(variable, LeftSide) and variable.arithmetic:
        which = f"row(s): first {place}"
    else:
        which = f"value(s) of {variable.column!r}: first {level_text(values[rows[0]])} {place}"
    raise InputError(
        f"{variable.name} is not defined for {len(rows):,} {which}. Correct or empty them, or "
        "change the formula, for example to log(x + 1)."
    )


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
    """The terms that a site lacks, when the columns have all sites' `levels`.

    A site codes an interaction by the levels that it has. A term that it then lacks is zero there
    or, if the site lacks the reference level, a sum of terms that it does have.
    """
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
