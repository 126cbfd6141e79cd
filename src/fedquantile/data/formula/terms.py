"""A formula's terms as the columns of a table, so that every fit treats them like any others."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats
from fedquantile.data.design import Design
from fedquantile.data.formula.parsing import Effect, Formula
from fedquantile.data.formula.variables import LeftSide, Variable, natural_spline
from fedquantile.data.limits import require_few_terms
from fedquantile.data.names import column_key, level_text
from fedquantile.data.rows import Rows
from fedquantile.data.study import Column, Study
from fedquantile.data.table import Table
from fedquantile.errors import InputError, quoted


@dataclass(frozen=True)
class FormulaTerms:
    """The effects whose columns are all among `columns`, whose first levels are the references.

    They are coded as in R. A categorical main effect stays a categorical column.

    >>> arm = Column("arm", "categorical", ("a", "b"))
    >>> from fedquantile.data.formula.parsing import parse_formula
    >>> FormulaTerms(parse_formula("arm * log(dose)"), [arm, Column("dose")]).names
    ('arm', 'log(dose)', 'arm[b]:log(dose)')
    """

    formula: Formula
    columns: Sequence[Column]
    withheld: Sequence[str] = ()  # names of effects, which take their interactions with them

    def __post_init__(self) -> None:
        spelt = self.formula.spelt_as(column.name for column in self.columns)
        object.__setattr__(self, "formula", spelt)
        for variable in spelt.variables:
            if not variable.is_plain and self._levels(variable):
                raise InputError(f"{variable.name} needs numbers, but that column has levels.")
            numeric = variable.column in self._by_name and not self._levels(variable)
            if numeric and variable.column in spelt.factors:
                raise InputError(
                    f"factor({variable.column}) needs a column with levels, but that one is "
                    'numeric. List its levels in the study, or convert it by astype("category").'
                )
        widths = (prod(map(len, self._labels(effect))) for effect in self.effects)
        require_few_terms(sum(widths), "The formula")
        if len(set(map(column_key, self.names))) < len(self.names):
            raise InputError(
                "Two of the formula's terms have names that differ at most in letter case and "
                "spacing. Rename a column or level."
            )

    @cached_property
    def effects(self) -> list[Effect]:
        """Those that the columns allow."""
        held, effects = self._by_name.keys(), self.formula.effects
        barred = [set(one) for one in effects if effect_name(one) in self.withheld]
        return [
            one
            for one in effects
            if {v.column for v in one} <= held and not any(part <= set(one) for part in barred)
        ]

    @property
    def names(self) -> tuple[str, ...]:
        """Of the columns that `table` gives."""
        return tuple(name for effect in self.effects for name in self.names_of(effect))

    @property
    def term_columns(self) -> tuple[Column, ...]:
        """The columns that `table` gives."""
        plain = {effect[0].column for effect in self.effects if self._is_column(effect)}
        return tuple(self._by_name[n] if n in plain else Column(n) for n in self.names)

    def names_of(self, effect: Effect) -> list[str]:
        if self._is_column(effect):
            return [effect[0].column]
        # As in R, the first variable changes fastest.
        return [":".join(parts[::-1]) for parts in product(*self._labels(effect)[::-1])]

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

    def _labels(self, effect: Effect) -> list[list[str]]:
        labels = []
        for variable in effect:
            levels = self._levels(variable)
            indices: Sequence[object] = range(1, len(variable.knots))
            if levels:
                indices = levels[self._has_reference(variable, effect) :]
            several = levels or variable.knots
            labels.append(
                [f"{variable.name}[{j}]" for j in indices] if several else [variable.name]
            )
        if all(self._levels(v) and not self._has_reference(v, effect) for v in effect):
            raise InputError(
                f"The formula has {effect_name(effect)} without its main effects, which would "
                f"repeat the intercept. Write {' * '.join(v.name for v in effect)}."
            )
        return labels

    def _has_reference(self, variable: Variable, effect: Effect) -> bool:
        return bool(self._levels(variable)) and self.formula.has_reference(variable, effect)

    def _levels(self, variable: Variable) -> tuple[str, ...]:
        column = self._by_name.get(variable.column)
        return column.levels if column else ()

    @staticmethod
    def _is_column(effect: Effect) -> bool:
        return len(effect) == 1 and effect[0].is_plain

    @cached_property
    def _by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}


def effect_name(effect: Effect) -> str:
    """Such as `arm:ns(age)`."""
    return ":".join(variable.name for variable in effect)


def require_columns(wanted: Iterable[str], names: Sequence[str], owner: str) -> None:
    """Refuse a formula whose `wanted` columns are not all among the `owner`'s `names`."""
    keys = set(map(column_key, names))
    if unknown := [name for name in wanted if column_key(name) not in keys]:
        raise InputError(
            f"The formula names {quoted(unknown)}, which {owner} lacks. Its columns are "
            f"{quoted(names, 30)}."
        )


def require_study_columns(formula: Formula, study: Study) -> None:
    """Refuse a right side that the study's columns cannot give."""
    require_columns(formula.columns, [column.name for column in study.columns], "the study")
    FormulaTerms(formula, study.columns)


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
    place = f"{'on line' if places.name == 'line' else 'in row'} {places[rows[0]]}"
    if isinstance(variable, LeftSide) and variable.arithmetic:
        which = f"row(s): first {place}"
    else:
        which = f"value(s) of {variable.column!r}: first {level_text(values[rows[0]])} {place}"
    raise InputError(
        f"{variable.name} is not defined for {len(rows):,} {which}. Correct or empty them, or "
        "change the formula, for example to log(x + 1)."
    )
