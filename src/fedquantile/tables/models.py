"""The rows, outcome and columns of one model of a study's plan."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Bools, Floats
from fedquantile.errors import InputError, naming, quoted
from fedquantile.study.column import Column
from fedquantile.study.formula import Formula, parse_formula
from fedquantile.study.names import column_key, level_text, named
from fedquantile.study.plan import require_columns
from fedquantile.study.study import Study
from fedquantile.study.variables import LeftSide
from fedquantile.tables.readers.frames import named_frame
from fedquantile.tables.rows import Rows, make_rows
from fedquantile.tables.table import Table
from fedquantile.tables.terms import require_domain
from fedquantile.tables.typing import as_table


class LacksColumn(InputError):
    """A site's table has no value of a model's outcome, or of a column of its subgroup."""


def in_subgroup(table: Table, where: Mapping[str, Sequence[Any]]) -> Bools:
    """Which rows are known to be in the subgroup."""
    for name in where:
        _held(table, name)
    return table.meets(where)[0]


def estimator_formula(text: object, study: Study | None, names: Sequence[str]) -> Formula:
    """What `formula=` stands for. Without a study, a dot is the columns with these `names`."""
    if study is None:
        return parse_formula(text, names)
    formula = parse_formula(text, (column.name for column in study.columns)).spelt_as(study.names)
    if formula.outcome and study.outcome not in formula.outcome.columns:
        raise InputError(
            f"The formula's outcome is {formula.outcome.column!r}, but the study's is "
            f"{study.outcome!r}. List the model in the study, under [models]."
        )
    study.check_formula(formula)
    require_columns(formula.removed, study.names, "the study")
    return formula


def formula_rows(
    X: Any, y: Any, formula: Formula, study: Study | None, site: object = None, **roles: Any
) -> Rows:
    """`make_rows` for an estimator's formula. Without a study, only its columns are looked at."""
    with naming(None if site is None else f"Site {level_text(site)!r}"):
        table = as_table(X, study) if study else _columns_of(X, formula.columns)
        if study is None:
            require_columns(formula.removed, table.given, "X")
        rows = make_rows(X, y, study=study, table=table, **roles)
        if (outcome := formula.outcome) is None:
            return rows
        y_name = getattr(y, "name", outcome.columns[0])
        if outcome.arithmetic is None:
            _require_own_column(outcome, X, y_name, rows.y)
            return rows
        if rows.event is not None:
            raise InputError(
                f"The event belongs to one time, so the outcome cannot be {outcome.name}. Compute "
                "the time as a column, and pass that as y."
            )
        values = outcome.values(cells := _given_cells(outcome, X, y_name, rows))
        weighed = replace(rows, y=values).usable
        require_domain(outcome, values[weighed], rows.places[weighed])
    if study is None:
        return replace(rows, y=np.where(weighed, values, np.nan))
    # A study's rows keep its own outcome, from which `with_outcome` computes the formula's.
    y = np.where(weighed, cells.pop(study.outcome), np.nan)
    others = {name: one for name, one in cells.items() if name not in formula.columns}
    table = Table(tuple(map(Column, others)), tuple(others.values()), len(rows))
    return replace(rows, y=y, other_outcomes=table)


def with_outcome(rows: Rows, formula: Formula) -> Rows:
    """The rows with the formula's outcome in place of their study's, not yet transformed."""
    if formula.outcome is None or not (cells := outcome_cells(rows, formula)):
        return rows
    return replace(rows, y=formula.outcome.values(cells))


def outcome_cells(rows: Rows, formula: Formula) -> dict[str, Floats]:
    """The values of each column on the left side, if the rows are a study's. None is imputed."""
    cells, others = {}, rows.other_outcomes
    for name in formula.outcome_columns if rows.study else ():
        if rows.study and column_key(name) == column_key(rows.study.outcome):
            cells[name] = rows.y
        else:
            table = others if others is not None and others.select([name]).columns else rows.table
            cells[name] = _held(table, name).values[0]
    return cells


def _require_own_column(outcome: LeftSide, X: Any, y_name: object, y: Floats) -> None:
    """`y` stands for the left side's column, unless `X` shows that it is something else."""
    frame, names = named_frame(X, None)
    found = named(names, outcome.column)
    if not found or (cells := frame.iloc[:, found[0]]).dtype.kind not in "biuf":
        return
    values = cells.to_numpy(float, na_value=np.nan)
    another = named(names, str(y_name)) not in ([], found)
    if not _alike(y, values) and (another or _alike(y, outcome.transformed(values))):
        raise InputError(
            f"The formula's outcome comes from {outcome.column!r}, but y is "
            f"{repr(y_name) if another else outcome.name}. Pass {outcome.column!r} itself as y, or "
            "leave out the left side."
        )


def _given_cells(outcome: LeftSide, X: Any, y_name: object, rows: Rows) -> dict[str, Floats]:
    """The left side's columns. They are in `X`, but `y` may stand for one that `X` lacks."""
    study, y, cells = rows.study, rows.y, {}
    frame, names = named_frame(X, None)
    for name in outcome.columns:
        if not (found := named(names, name)):
            continue
        if pd.api.types.infer_dtype(frame.iloc[:, found[0]]).startswith("date"):
            raise InputError(f"{name!r} holds dates, which have no unit. Convert them to days.")
        if (table := rows.table.select([name])).columns:
            pass
        elif study is None:
            table = _columns_of(X, [name])
        elif name == study.outcome:
            table = as_table(X, like=[study.outcome_column])
        else:
            codes = study.missing_codes
            table = as_table(
                X, Study(outcome=study.outcome, columns=(Column(name),), missing_codes=codes)
            )
        if not table.columns:
            raise LacksColumn(f"The outcome is {outcome.name}, but {name!r} is empty in every row.")
        if table.columns[0].levels:
            raise InputError(f"{outcome.name} needs numbers, but {name!r} has levels.")
        cells[name] = table.values[0]
    lacking = [name for name in outcome.columns if name not in cells]
    known = [*cells.values()] if lacking else [*cells.values(), outcome.values(cells)]
    repeats = any(_alike(y, values) for values in known)
    if not lacking and not repeats:
        raise InputError(
            f"The outcome is {outcome.name}, from the columns of X, but y is neither that nor one "
            f"of those columns. Pass {outcome.columns[0]!r} as y."
        )
    if lacking:
        # A series of another name, or of none, may well be the difference itself.
        key = column_key(lacking[0])
        meant = lacking[0] == study.outcome if study else key in ("y", column_key(str(y_name)))
        if lacking[1:] or repeats or not meant:
            raise LacksColumn(
                f"The outcome is {outcome.name}, but X lacks {quoted(lacking)}. Give X all the "
                "columns of the left side."
            )
        cells[lacking[0]] = y
    return cells


def _alike(y: Floats, values: Floats) -> bool:
    return np.allclose(y, values, rtol=1e-6, atol=0, equal_nan=True)


def column_names(X: Any) -> list[str]:
    """As a formula knows them: an array's are x0, x1, ..."""
    return named_frame(X, None)[1]


def _columns_of(X: Any, wanted: Sequence[str]) -> Table:
    """These columns of `X`, typed."""
    (frame, names), keys = named_frame(X, None), set(map(column_key, wanted))
    kept = [j for j, name in enumerate(names) if column_key(name) in keys]
    table = as_table(frame.iloc[:, kept].set_axis([names[j] for j in kept], axis=1))
    return replace(table, given=tuple(names))


def _held(table: Table, name: str) -> Table:
    if not (held := table.select([name])).columns:
        raise LacksColumn(f"It does not hold {name!r}.")
    return held
