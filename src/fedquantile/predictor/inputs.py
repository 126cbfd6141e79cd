"""From a table to the complete matrix that the models read."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.data.design import Design
from fedquantile.data.names import column_key, match_levels
from fedquantile.data.study import Column
from fedquantile.data.table import Table
from fedquantile.errors import InputError
from fedquantile.predictor.fixed_point import on_grid, product, row_sums
from fedquantile.release.message import Message, require
from fedquantile.release.messages.models import MAX_INPUTS, expect_positions, expect_within

_MOST_TERMS = MAX_INPUTS // 2 - 1  # each column may add a flag, and the scale model adds one
_MOST_LEVELS = 200
_MOST_REGRESSED = 150
_FEWEST_CELLS = 5
_LARGEST = 1e45
_FAR = 5.0  # in spreads from the mean


class PredictorInputs(Message):
    """The target's terms, followed by a flag for each term in `flagged`, set where it is empty.

    An empty cell or unknown level gets its linear prediction from the row's other columns.
    """

    columns: tuple[Column, ...]
    mean: Floats
    spread: Floats
    regression: Floats | None  # of each standardised term on the other columns' terms
    flagged: Ints

    def __post_init__(self) -> None:
        size = len(Design(self.columns).terms)
        require(size <= _MOST_TERMS, f"the predictor has more than {_MOST_TERMS} terms")
        expect_within(self, "mean", (size,), _LARGEST * 2)
        require(bool((self.expect("spread", (size,)) > 1e-150).all()), "a spread is not positive")
        if self.regression is not None:
            expect_within(self, "regression", (size, size), 1e3)
        expect_positions(self, "flagged", size, size)

    @property
    def size(self) -> int:
        return len(self.mean) + len(self.flagged)


class FilledMatrix(NamedTuple):
    X: Floats  # (terms and flags, rows)
    empty: Bools  # (terms, rows)


def usable_columns(table: Table, released: Iterable[Sequence[Column]]) -> tuple[Column, ...]:
    """The columns with enough cells, with the levels that recur here or that a source knows."""
    known: dict[str, dict[str, None]] = defaultdict(dict)
    for columns in released:
        for column in columns:
            known[column_key(column.name)].update(dict.fromkeys(column.levels))
    result = []
    for j, column in enumerate(table.columns):
        filled = np.count_nonzero(~table.empty_cells(j))
        if filled < min(max(_FEWEST_CELLS, 0.05 * table.n_rows), table.n_rows / 2, 100):
            continue
        if not column.levels:
            result.append(column)
        elif levels := _levels(column, table.values[j], list(known[column_key(column.name)])):
            result.append(replace(column, levels=levels))
    if len(Design(result).terms) > _MOST_TERMS:
        raise InputError(
            f"The columns and their levels make more than {_MOST_TERMS} terms, which is too many "
            "for the library's own predictor. Pass fewer columns, or a model of your own."
        )
    return tuple(result)


def learn_inputs(table: Table, columns: tuple[Column, ...]) -> PredictorInputs:
    X = _encoded(table, columns)
    empty = np.isnan(X)
    filled = np.maximum(np.count_nonzero(~empty, axis=1), 1)
    mean = np.nansum(X, axis=1) / filled
    centred = np.where(empty, 0, X - mean[:, None])
    spread = np.sqrt(np.square(centred).sum(axis=1) / filled)
    places = Design(columns).places
    for column, place in zip(columns, places, strict=True):
        if column.levels:
            spread[place] = 0.5
    flat = spread <= np.maximum(1e-14 * np.abs(mean), 1e-140)
    spread = np.where(flat, np.maximum(np.abs(mean), 1), spread)
    flagged = [p.start for p in places if np.count_nonzero(empty[p.start]) >= _FEWEST_CELLS]
    regression = _regression(centred / spread[:, None], places)
    return PredictorInputs(columns, mean, spread, regression, np.array(flagged, np.int64))


def matrix_of(inputs: PredictorInputs, table: Table) -> FilledMatrix:
    return completed(inputs, _encoded(table, inputs.columns))


def completed(inputs: PredictorInputs, X: Floats) -> FilledMatrix:
    """Fill the NaN cells of X (terms, rows), in place, and add the flags."""
    empty = np.isnan(X)
    if len(rows := np.flatnonzero(empty.any(axis=0))):
        gaps, mean, spread = empty[:, rows], inputs.mean[:, None], inputs.spread[:, None]
        standard = np.where(gaps, 0, (X[:, rows] - mean) / spread)
        if inputs.regression is not None:
            # A row's other gaps stay at their means: no system to solve for each pattern of gaps.
            standard = np.clip(product(inputs.regression, on_grid(standard)), -3, 3)
        X[:, rows] = np.where(gaps, mean + spread * standard, X[:, rows])
    return FilledMatrix(np.vstack([X, empty[inputs.flagged]]) if len(inputs.flagged) else X, empty)


def remoteness(inputs: PredictorInputs, X: Floats) -> Floats:
    """Zero for an ordinary row, and up to 10 for each term that is far outside the fitting rows."""
    distance = np.abs(X[: len(inputs.mean)] - inputs.mean[:, None]) / inputs.spread[:, None]
    excess = np.clip(distance - _FAR, 0, 30) / 3
    return np.sqrt(row_sums(np.square(excess).T))


def _encoded(table: Table, columns: Sequence[Column]) -> Floats:
    X = Design(columns).encode(table).T
    return np.clip(X, -_LARGEST, _LARGEST, out=X)


def _levels(column: Column, codes: Ints, released: list[str]) -> tuple[str, ...]:
    counts = np.bincount(codes[codes >= 0], minlength=len(column.levels))
    matches = match_levels(released, column.levels)
    shared = set(matches)
    own = [j for j in np.argsort(-counts, kind="stable") if counts[j] > 1 or j in shared]
    others = {column_key(level): level for level, j in zip(released, matches, strict=True) if j < 0}
    levels = [column.levels[j] for j in sorted(own[:_MOST_LEVELS])]
    return (*levels, *others.values())[:_MOST_LEVELS]


def _regression(standard: Floats, places: list[slice]) -> Floats | None:
    size, rows = standard.shape
    if not 1 < size <= _MOST_REGRESSED:
        return None
    precision = np.linalg.inv(standard @ standard.T / rows + (0.05 + size / rows) * np.eye(size))
    regression = np.zeros((size, size))
    for place in places:
        regression[place] = -np.linalg.solve(precision[place, place], precision[place])
        regression[place, place] = 0
    return regression
