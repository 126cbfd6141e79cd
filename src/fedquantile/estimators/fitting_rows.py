"""One table's usable rows as a design: complete cases, with those left out counted."""

import contextlib
import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.exceptions import DataConversionWarning

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.errors import InputError, NotIdentifiedError, quoted
from fedquantile.exchange.screen import RowCounts
from fedquantile.quantile.solver.design import Design, NotFinite
from fedquantile.schema.design import encode, terms
from fedquantile.schema.names import column_key
from fedquantile.schema.study import Column
from fedquantile.schema.table import Table, as_table
from fedquantile.schema.vectors import as_groups, as_outcome, as_weights


class FittingRows(NamedTuple):
    design: Design
    y: Floats
    groups: Ints | None  # 0, 1, ...
    columns: tuple[Column, ...]
    given: tuple[str, ...]  # all the input's columns, those that are wholly empty too
    counts: RowCounts


def fitting_rows(X: Any, y: Any, sample_weight: Any, groups: Any) -> FittingRows:
    """Leave out rows with no outcome, zero weight or an empty cell, and wholly empty columns."""
    numbers = _plain_numbers(X)
    table = as_table(X) if numbers is None else None
    n_rows = len(X) if table is None else table.n_rows
    if table is not None and not table.given:
        raise InputError(
            f"X has 0 feature(s) (shape=({n_rows}, 0)) while a minimum of 1 is required."
        )
    outcome = _outcome(y, n_rows)
    weights, ids = as_weights(sample_weight, n_rows), as_groups(groups, n_rows)
    known = ~np.isnan(outcome)
    usable = known if weights is None else known & (weights > 0)
    if numbers is not None and usable.all():
        # Complete numbers need no copy. The design's own pass over them finds any empty cell.
        with contextlib.suppress(NotFinite):
            names = numbers.names
            design = Design(numbers.matrix, _unless_equal(weights), names)
            columns = tuple(map(Column, names))
            return FittingRows(design, outcome, ids, columns, names, RowCounts(n_rows))
    table = table or as_table(X)
    complete = _complete(table, usable)
    used, with_outcome, with_weight = (int(rows.sum()) for rows in (complete, known, usable))
    if used < n_rows:
        table, outcome = table.take(complete), outcome[complete]
        weights = None if weights is None else weights[complete]
        ids = None if ids is None else np.unique(ids[complete], return_inverse=True)[1]
    names = terms(table.columns, reference=True)
    _require_rows(used, table)
    design = Design(encode(table, table.columns, reference=True), _unless_equal(weights), names)
    counts = RowCounts(used, n_rows - with_outcome, with_outcome - with_weight, with_weight - used)
    return FittingRows(design, outcome, ids, table.columns, table.given, counts)


class _Numbers(NamedTuple):
    matrix: Floats
    names: tuple[str, ...]


def _plain_numbers(X: Any) -> _Numbers | None:
    """An array or pandas frame of NumPy numbers as one matrix; None if it needs typing."""
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "biuf":
        return _Numbers(np.asarray(X, dtype=float), tuple(f"x{j}" for j in range(X.shape[1])))
    if isinstance(X, pd.DataFrame) and X.size:
        names = tuple(X.columns.tolist())
        keys = {column_key(name) for name in names if isinstance(name, str)}
        kinds = {kind.kind if isinstance(kind, np.dtype) else "O" for kind in X.dtypes.tolist()}
        if len(keys) == len(names) and kinds <= set("biuf"):
            return _Numbers(X.to_numpy(dtype=float), names)
    return None


def _outcome(y: Any, n_rows: int) -> Floats:
    if y is None:
        raise InputError("fit requires y to be passed, but the target y is None.")
    if type(y) is np.ndarray and y.dtype == np.float64 and y.shape == (n_rows,):
        if not np.isinf(y).any():
            return y
    elif isinstance(y, np.ndarray) and y.shape[1:] == (1,):
        text = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()."
        warnings.warn(text, DataConversionWarning, stacklevel=4)
    return as_outcome(y, n_rows)


def _unless_equal(weights: Floats | None) -> Floats | None:
    return None if weights is None or weights.min() == weights.max() else weights


def _complete(table: Table, usable: Bools) -> Bools:
    complete = usable.copy()
    empty = {}
    for position, name in enumerate(table.names):
        cells = table.empty_cells(position)
        empty[name] = np.count_nonzero(cells)
        complete &= ~cells
    if usable.any() and not complete.any():
        emptiest = sorted(filter(empty.__getitem__, empty), key=lambda name: -empty[name])
        raise NotIdentifiedError(
            f"Every row has an empty cell. Leave out the emptiest columns: {quoted(emptiest)}."
        )
    return complete


def _require_rows(used: int, table: Table) -> None:
    """Checked before encoding, which for a column of ids would make an n by n matrix."""
    size = 1 + len(terms(table.columns, reference=True))
    if used == 0:
        raise NotIdentifiedError("No row has an outcome and a positive weight (n_samples=0).")
    if used < size and (widest := max(table.columns, key=lambda c: len(c.levels))).levels:
        raise NotIdentifiedError(
            f"There are {used} usable rows for {size} coefficients, and column {widest.name!r} "
            f"has {len(widest.levels)} levels. Leave it out, or merge its levels."
        )
