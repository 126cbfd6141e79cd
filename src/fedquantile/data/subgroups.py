"""The rows, outcome and columns of one model of a study's plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fedquantile.arrays import Bools
from fedquantile.data.formula.parsing import Formula
from fedquantile.data.names import column_key
from fedquantile.data.plan import ONLY_MODEL, formula_of
from fedquantile.data.rows import Rows
from fedquantile.data.study import Study
from fedquantile.data.table import Table
from fedquantile.errors import InputError


class LacksColumn(InputError):
    """A site's table has no value of a model's outcome, or of a column of its subgroup."""


class ModelDefinition(NamedTuple):
    """What a site needs to know of a model, to find its rows and terms."""

    formula: Formula
    where: Mapping[str, Sequence[Any]]


def models_of(study: Study | None, formula: Formula | None) -> dict[str, ModelDefinition]:
    """The study's models or an estimator's formula, by name. Without either, there are none."""
    if formula is not None:
        return {ONLY_MODEL: ModelDefinition(formula, {})}
    return (
        {m.name: ModelDefinition(formula_of(m, study), m.where) for m in study.models}
        if study
        else {}
    )


def in_subgroup(table: Table, where: Mapping[str, Sequence[Any]]) -> Bools:
    """Which rows are known to be in the subgroup."""
    for name in where:
        _held(table, name)
    return table.meets(where)[0]


def with_outcome(rows: Rows, formula: Formula) -> Rows:
    """The rows with the outcome that the formula names, not yet transformed."""
    study = rows.study
    if study is None or formula.outcome is None:
        return rows
    name = formula.outcome.column
    if column_key(name) == column_key(study.outcome):
        return rows
    others = rows.other_outcomes
    table = others if others is not None and others.select([name]).columns else rows.table
    return replace(rows, y=_held(table, name).values[0])


def _held(table: Table, name: str) -> Table:
    if not (held := table.select([name])).columns:
        raise LacksColumn(f"It does not hold {name!r}.")
    return held
