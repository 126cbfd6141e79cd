"""One table's usable rows as a design: complete cases, with those left out counted."""

import contextlib
import warnings
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.exceptions import DataConversionWarning

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.screen import RowCounts
from fedquantile.errors import InputError, NotIdentifiedError, quoted
from fedquantile.quantile.solver.matrix import NotFinite, SolverMatrix
from fedquantile.study.column import Column
from fedquantile.study.formula import Formula
from fedquantile.study.names import column_key
from fedquantile.study.plan import require_columns
from fedquantile.study.study import Study
from fedquantile.tables.arguments import as_groups
from fedquantile.tables.checks.cells import refuse_codes_in
from fedquantile.tables.checks.conformance import refuse_gaps_by_design
from fedquantile.tables.checks.units import Extent, extents_of
from fedquantile.tables.design import Design
from fedquantile.tables.models import FormulaTerms, formula_rows, modelled, with_outcome
from fedquantile.tables.rows import make_rows
from fedquantile.tables.table import Table


class CompleteCases(NamedTuple):
    matrix: SolverMatrix
    y: Floats
    groups: Ints | None  # 0, 1, ...
    columns: tuple[Column, ...]
    given: tuple[str, ...]  # all the input's columns, those that are wholly empty too
    counts: RowCounts
    extents: dict[str, Extent]  # of the numeric columns, to which new rows are compared
    formula: FormulaTerms | None = None  # which gave `columns`
    event: Bools | None = None


def complete_cases(
    X: Any,
    y: Any,
    sample_weight: Any,
    groups: Any,
    formula: Formula | None = None,
    event: Any = None,
    study: Study | None = None,
) -> CompleteCases:
    """Leave out rows with no outcome, zero weight or an empty cell, and wholly empty columns."""
    _check_outcome(y)
    roles = {"sample_weight": sample_weight, "groups": groups, "event": event, "study": study}
    if formula is None and study is None and (numbers := _plain_numbers(X)):
        # Complete numbers need no copy. The solver's own pass over them finds any empty cell.
        bare = Table((), (), len(X))
        rows = make_rows(X, y, table=bare, **roles)
        if rows.usable.all():
            with contextlib.suppress(NotFinite):
                values, names = numbers
                matrix = SolverMatrix(values, _unless_equal(rows.weights), names)
                columns = tuple(map(Column, names))
                refuse_codes_in(values, names)
                extents = dict(zip(names, map(Extent, *matrix.moments()), strict=True))
                counts = RowCounts(len(X))
                return CompleteCases(
                    matrix, rows.y, rows.groups, columns, names, counts, extents, event=rows.event
                )
    given = make_rows(X, y, **roles) if formula is None else formula_rows(X, y, formula, **roles)
    table = given.table
    if not table.given:
        raise InputError(
            f"X has 0 feature(s) (shape=({table.n_rows}, 0)) while a minimum of 1 is required."
        )
    if formula is not None:
        require_columns(formula.columns, table.given, "X")
        given = modelled(with_outcome(given, formula), formula)
    refuse_gaps_by_design(given, allow_unasked=bool(study and study.missing == "drop"))
    complete = _complete(given.table, given.usable)
    rows = given if complete.all() else given.take(complete)
    _require_rows(len(rows), rows.table)
    extents = extents_of(rows.table)
    terms = None if formula is None else FormulaTerms(formula, rows.table.columns)
    if terms is not None:
        rows = replace(rows, table=terms.table(rows.table))
    design = Design(rows.table.columns, reference=True)
    matrix = SolverMatrix(design.encode(rows.table), _unless_equal(rows.weights), design.terms)
    counts, clustered = RowCounts.of(given, len(rows)), study and study.cluster
    return CompleteCases(
        matrix,
        rows.y,
        as_groups(rows.clusters) if clustered and rows.clusters is not None else rows.groups,
        rows.table.columns,
        table.given,
        counts,
        extents,
        terms,
        rows.event,
    )


def _plain_numbers(X: Any) -> tuple[Floats, tuple[str, ...]] | None:
    """An array or a frame of NumPy numbers as a matrix and its names; None if it needs typing."""
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
        return np.asarray(X, dtype=float), tuple(f"x{j}" for j in range(X.shape[1]))
    if isinstance(X, pd.DataFrame) and X.size:
        names = tuple(X.columns.tolist())
        keys = {column_key(name) for name in names if isinstance(name, str)}
        kinds = {kind.kind if isinstance(kind, np.dtype) else "O" for kind in X.dtypes.tolist()}
        if len(keys) == len(names) and kinds <= set("biuf"):
            return X.to_numpy(dtype=float), names
    return None


def _check_outcome(y: Any) -> None:
    """In the words that scikit-learn's checks of an estimator expect."""
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None.")
    if isinstance(y, np.ndarray) and y.shape[1:] == (1,):
        text = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()."
        warnings.warn(text, DataConversionWarning, stacklevel=4)


def _complete(table: Table, usable: Bools) -> Bools:
    empty = {name: table.empty_cells(j) for j, name in enumerate(table.names)}
    complete = usable.copy()
    for cells in empty.values():
        complete &= ~cells
    if usable.any() and not complete.any():
        emptiest = sorted((n for n in empty if empty[n].any()), key=lambda n: -empty[n].sum())
        raise NotIdentifiedError(
            f"Every row has an empty cell. Leave out the emptiest columns: {quoted(emptiest)}."
        )
    return complete


def _unless_equal(weights: Floats) -> Floats | None:
    return None if weights.min() == weights.max() else weights


def _require_rows(used: int, table: Table) -> None:
    """Checked before encoding, which for a column of ids would make an n by n matrix."""
    size = 1 + len(Design(table.columns, reference=True).terms)
    if used == 0:
        raise NotIdentifiedError("No row has an outcome and a positive weight (n_samples=0).")
    if used < size and (widest := max(table.columns, key=lambda c: len(c.levels))).levels:
        raise NotIdentifiedError(
            f"There are {used} usable rows for {size} coefficients, and column {widest.name!r} "
            f"has {len(widest.levels)} levels. Leave it out, or merge its levels."
        )
