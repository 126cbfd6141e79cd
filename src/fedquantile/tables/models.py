"""The rows, outcome and terms of one model of a study's plan."""

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from fedquantile.arrays import Bools, Floats
from fedquantile.errors import InputError, NotIdentifiedError, naming, quoted
from fedquantile.study.column import Column
from fedquantile.study.formula import Formula, parse_formula
from fedquantile.study.names import column_key, level_text, named
from fedquantile.study.plan import Effects, require_columns
from fedquantile.study.study import Study
from fedquantile.study.variables import LeftSide, Variable, natural_spline
from fedquantile.tables.arguments import as_outcome
from fedquantile.tables.design import Design
from fedquantile.tables.readers.frames import named_frame
from fedquantile.tables.rows import Rows, make_rows
from fedquantile.tables.table import Table, without_codes
from fedquantile.tables.typing import as_table, place_of

_ROWS_PER_CELL = 30  # so that a random table misses no combination of levels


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
    return replace(rows, y=formula.outcome.values(cells), task="regression", classes=())


def outcome_cells(rows: Rows, formula: Formula) -> dict[str, Floats]:
    """The values of each column on the left side, if the rows are a study's. None is imputed."""
    if (study := rows.study) is None:
        return {}
    cells, others = {}, rows.other_outcomes
    for name in formula.outcome_columns:
        if column_key(name) == column_key(study.outcome):
            cells[name] = _as_number(rows.y, rows.classes, study.classes)
        else:
            table = others if others is not None and others.select([name]).columns else rows.table
            held = _held(table, name)
            listed = next((c.levels for c in study.columns if c.name == name), ())
            cells[name] = _as_number(held.values[0], held.columns[0].levels, listed)
    return cells


def _as_number(values: Any, levels: tuple[str, ...], listed: tuple[str, ...]) -> Floats:
    """Of a column with levels: 1 for the last that the study lists, and 0 for its others."""
    if not listed:
        return np.asarray(values, float)
    each = [float(level == listed[-1]) if level in listed else np.nan for level in levels]
    return np.append(each, np.nan)[values]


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


def new_outcomes(left: LeftSide | None, columns: Sequence[Column], X: Any, y: Any) -> Floats:
    """The outcomes of new rows, without the missing codes of the left side's `columns`.

    A computed outcome is `y` itself, unless `y` is one of its columns, as it is in fitting.
    """
    values, y_name = as_outcome(y, len(X)), str(getattr(y, "name", None))
    if left is None or left.arithmetic is None:
        return without_codes(values, columns[0].missing_codes if columns else ())
    if y_name == left.column:
        return values
    names = column_names(X)
    table = as_table(X, like=[column for column in columns if named(names, column.name)])
    cells, is_column = dict(zip(table.names, table.values, strict=True)), False
    for column in columns:
        own = without_codes(values, column.missing_codes)
        if named([y_name], column.name):
            cells.setdefault(column.name, own)
        is_column |= column.name in cells and _alike(own, cells[column.name])
    if not is_column:
        return values
    if lacking := [name for name in left.columns if name not in cells]:
        raise InputError(
            f"The outcome is {left.name}, but X lacks {quoted(lacking)}. Add that to X, or pass "
            f"{left.column} as y."
        )
    computed = left.values(cells)
    return np.where(np.isinf(computed), np.nan, computed)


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
