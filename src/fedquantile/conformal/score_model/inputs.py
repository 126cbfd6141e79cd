"""The score model's inputs: the columns, and some that are derived from the predictions."""

from collections.abc import Mapping

import numpy as np
from msgspec import field
from msgspec.structs import replace

from fedquantile.arrays import Floats
from fedquantile.conformal.protocols import ScoreFeatures
from fedquantile.data.design import Design, standardise
from fedquantile.data.study import Column
from fedquantile.data.table import Table
from fedquantile.release.message import Message, require
from fedquantile.release.messages.conformal import KNOTS, MAX_DERIVED

PREDICTION = "prediction"
LOG_SCALE = "log scale"
CONFIDENCE = "confidence"
DISTANCE = "distance"  # from the middle of the site's rows: predictors are worse far from it

_MAX_LEVELS = 200


class ScoreInputs(Message, kw_only=True):
    """The standardisation of the terms of `columns`, then of the `derived` inputs."""

    columns: tuple[Column, ...]
    derived: tuple[str, ...] = field(name="hints")
    centre: Floats
    spread: Floats  # zero for an input that is not used

    def __post_init__(self) -> None:
        size = len(Design(self.columns).terms) + len(self.derived)
        self.expect("centre", (size,))
        require(bool((self.expect("spread", (size,)) >= 0).all()), "a spread is negative")
        require(
            len(self.derived) <= MAX_DERIVED and self.derived[-1:] == (DISTANCE,),
            "wrong derived inputs",
        )

    @property
    def n_terms(self) -> int:
        return len(self.centre) - len(self.derived)

    def rows(self, table: Table, derived: Mapping[str, Floats]) -> ScoreFeatures:
        """Standardise and clip. An empty cell, or an unseen level, becomes the centre."""
        values = _raw(table, self.columns, [derived[name] for name in self.derived[:-1]])
        _standardise(values[:-1], self.centre[:-1], self.spread[:-1])
        values[-1] = _distance(values[: self.n_terms])
        _standardise(values[-1:], self.centre[-1:], self.spread[-1:])
        return ScoreFeatures(table, values.T, self.n_terms)


def fit_inputs(
    table: Table, columns: tuple[Column, ...], derived: Mapping[str, Floats], min_cell: int = 3
) -> ScoreInputs:
    """Learn the standardisation. An input that varies in under `min_cell` rows is not used."""
    values = _raw(table, columns, list(derived.values()))
    n_terms = len(values) - len(derived) - 1
    # A term's are the moments that its summary has anyway: a second version could be differenced.
    moments = [_moments(row, min_cell) for row in values[:n_terms]]
    moments += [_moments(pulled_in(row, min_cell), min_cell) for row in values[n_terms:-1]]
    centre, spread = np.array(moments).reshape(-1, 2).T
    _standardise(values[:-1], centre, spread)
    last = _moments(pulled_in(_distance(values[:n_terms]), min_cell), min_cell)
    return ScoreInputs(
        columns=columns,
        derived=(*derived, DISTANCE),
        centre=np.append(centre, last[0]),
        spread=np.append(spread, last[1]),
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


def _raw(table: Table, columns: tuple[Column, ...], derived: list[Floats]) -> Floats:
    """(inputs, rows), with room for the distance."""
    return np.vstack([Design(columns).encode(table).T, *derived, np.zeros(table.n_rows)])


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
    standardise(values.T, centre, spread, KNOTS[-1])
    values[np.isnan(values)] = 0


def _distance(standardised: Floats) -> Floats:
    total = np.zeros(standardised.shape[1])
    for values in standardised:
        total += np.abs(values)
    return total / max(len(standardised), 1)
