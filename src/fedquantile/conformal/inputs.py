"""What the score's distribution is conditioned on: the columns, and hints from the predictor."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Floats
from fedquantile.conformal.protocols import Rows
from fedquantile.exchange.conformal_part import KNOTS, MAX_HINTS
from fedquantile.exchange.message import Message, require
from fedquantile.schema.design import encode, terms
from fedquantile.schema.study import Column
from fedquantile.schema.table import Table

PREDICTION = "prediction"
LOG_SCALE = "log scale"
CONFIDENCE = "confidence"
DISTANCE = "distance"  # from the middle of the site's rows: predictors are worse far from it

_MAX_LEVELS = 200


class Inputs(Message):
    """The standardisation of the terms of `columns`, then of the `hints`."""

    columns: tuple[Column, ...]
    hints: tuple[str, ...]
    centre: Floats
    spread: Floats  # zero for an input that is not used

    def __post_init__(self) -> None:
        size = len(terms(self.columns)) + len(self.hints)
        self.expect("centre", (size,))
        require(bool((self.expect("spread", (size,)) >= 0).all()), "a spread is negative")
        require(len(self.hints) <= MAX_HINTS and self.hints[-1:] == (DISTANCE,), "wrong hints")

    @property
    def n_terms(self) -> int:
        return len(self.centre) - len(self.hints)

    def rows(self, table: Table, hints: Mapping[str, Floats]) -> Rows:
        """Standardise and clip. An empty cell, or an unseen level, becomes the centre."""
        values = _raw(table, self.columns, [hints[name] for name in self.hints[:-1]])
        _standardise(values[:-1], self.centre[:-1], self.spread[:-1])
        values[-1] = _distance(values[: self.n_terms])
        _standardise(values[-1:], self.centre[-1:], self.spread[-1:])
        return Rows(table, values.T, self.n_terms)


def fit_inputs(
    table: Table, columns: tuple[Column, ...], hints: Mapping[str, Floats], min_cell: int = 3
) -> Inputs:
    """Learn the standardisation. An input that varies in under `min_cell` rows is not used."""
    values = _raw(table, columns, list(hints.values()))
    n_terms = len(values) - len(hints) - 1
    # A term's are the moments that its summary has anyway: a second version could be differenced.
    moments = [_moments(row, min_cell) for row in values[:n_terms]]
    moments += [_moments(pulled_in(row, min_cell), min_cell) for row in values[n_terms:-1]]
    centre, spread = np.array(moments).reshape(-1, 2).T
    _standardise(values[:-1], centre, spread)
    last = _moments(pulled_in(_distance(values[:n_terms]), min_cell), min_cell)
    return Inputs(
        columns, (*hints, DISTANCE), np.append(centre, last[0]), np.append(spread, last[1])
    )


def common_levels(table: Table, min_cell: int = 3) -> tuple[Column, ...]:
    """The table's columns with only their commoner levels, so that names and ids drop out."""
    columns = []
    for column, codes in zip(table.columns, table.values, strict=True):
        if column.levels:
            counts = np.bincount(codes[codes >= 0], minlength=len(column.levels))
            top = np.sort(np.argsort(-counts, kind="stable")[:_MAX_LEVELS])
            levels = tuple(column.levels[j] for j in top if counts[j] >= min_cell)
            if not levels:
                continue
            column = replace(column, levels=levels)
        columns.append(column)
    return tuple(columns)


def pulled_in(values: Floats, rows: int = 3) -> Floats:
    """The values with their `rows` most extreme at each end clipped, so that none stands out."""
    rows = min(rows, (len(values) - 1) // 4)
    ordered = np.partition(values, [rows, len(values) - 1 - rows])
    return np.clip(values, ordered[rows], ordered[len(values) - 1 - rows])


def _raw(table: Table, columns: tuple[Column, ...], hints: list[Floats]) -> Floats:
    """(inputs, rows), with room for the distance."""
    return np.vstack([encode(table, columns).T, *hints, np.zeros(table.n_rows)])


def _moments(values: Floats, min_cell: int) -> tuple[float, float]:
    values = values[~np.isnan(values)]
    if len(values) < 2 * min_cell:
        return 0.0, 0.0
    low, high = values.min(), values.max()
    at_low, at_high = np.count_nonzero(values == low), np.count_nonzero(values == high)
    if len(values) - max(at_low, at_high) < min_cell:
        return 0.0, 0.0
    if at_low + at_high == len(values):
        # By its range, so that a rare level is not inflated.
        return float(values.mean()), float(high - low) / 2
    centre, spread = float(values.mean()), float(values.std())
    return centre, spread if spread > 1e-13 * abs(centre) else 0.0


def _standardise(values: Floats, centre: Floats, spread: Floats) -> None:
    with np.errstate(over="ignore", invalid="ignore"):
        values -= centre[:, None]
        values /= np.where(spread > 0, spread, np.inf)[:, None]
    np.clip(values, KNOTS[0], KNOTS[-1], out=values)
    values[np.isnan(values)] = 0


def _distance(standardised: Floats) -> Floats:
    total = np.zeros(standardised.shape[1])
    for values in standardised:
        total += np.abs(values)
    return total / max(len(standardised), 1)
