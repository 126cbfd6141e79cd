"""The means and covariances that every summary carries."""

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.disclosure.message import Item, Message, require
from fedquantile.disclosure.rules import coded_columns, people_by_code, rounded, winsorised
from fedquantile.disclosure.screen import ScreenedRows, has_room_for_covariance
from fedquantile.errors import InputError
from fedquantile.study.limits import LARGEST_VALUE
from fedquantile.tables.design import Design

_CHUNK_ROWS = 50_000


class Moments(Message):
    """Of the terms with every level's indicator, under the sampling weights, divided by n.

    The covariance is left out where the rows are so few that it would give them away.
    """

    mean: Floats
    variance: Floats
    covariance: Floats | None
    effective_rows: float  # Kish's (Σw)² / Σw²
    smallest_cell: int  # people in the rarest level or class, or a two-valued column's rarer value
    outcome_mean: float | None = None  # winsorised, as is the spread, so that no outlier shows
    outcome_spread: float | None = None

    def __post_init__(self) -> None:
        size = len(self.expect("mean", (None,)))
        require(bool((self.expect("variance", (size,)) >= 0).all()), "a variance is negative")
        if self.covariance is not None:
            diagonal = np.diag(self.expect_covariance("covariance", size))
            agrees = np.allclose(diagonal, self.variance, rtol=1e-9, atol=0)
            require(agrees, "variance is not the diagonal of covariance")
        require(1 - 1e-9 <= self.effective_rows < 1e12, "effective_rows is out of range")
        require(self.smallest_cell >= 1, "smallest_cell is out of range")
        require(
            (self.outcome_mean is None) == (self.outcome_spread is None)
            and abs(self.outcome_mean or 0) < 1e100
            and 0 <= (self.outcome_spread or 0) < 1e100,
            "the outcome's mean or spread is out of range",
        )

    def contents(self, rows: int) -> list[Item]:
        size, fewest = len(self.mean), self.smallest_cell
        items = [Item("moments.mean, variance", "of each column or level", 2 * size, fewest)]
        if self.covariance is not None:
            meaning = "how each pair of columns or levels varies together"
            items.append(Item("moments.covariance", meaning, size**2, fewest))
        if self.outcome_mean is not None:
            meaning = "the outcome's mean and spread, its extremes pulled in"
            items.append(Item("moments.outcome_mean, spread", meaning, 2, rows))
        return items


def moments_of(data: ScreenedRows) -> Moments:
    """The moments of a site's screened rows."""
    table, n = data.table, data.table.n_rows
    shares = data.weights / data.weights.sum()
    # About the first row, so that a constant column has a variance of exactly zero.
    origin = Design(table.columns).encode(table.take(slice(0, 1)))[0]
    chunks = [slice(start, start + _CHUNK_ROWS) for start in range(0, n, _CHUNK_ROWS)]
    offset = np.zeros(len(origin))
    for rows in chunks:
        offset += shares[rows] @ (Design(table.columns).encode(table.take(rows)) - origin)
    if max(np.abs(origin).max(initial=0), np.abs(offset).max(initial=0)) > LARGEST_VALUE:
        raise InputError(f"Site {data.site!r} has values beyond {LARGEST_VALUE}. Rescale them.")
    whole = has_room_for_covariance(table, data.n_people, data.policy)
    squares = np.zeros((len(origin),) * (2 if whole else 1))
    for rows in chunks:
        centred = Design(table.columns).encode(table.take(rows)) - origin - offset
        centred *= np.sqrt(shares[rows])[:, None]
        squares += centred.T @ centred if whole else np.square(centred).sum(axis=0)
    mean, spread = (None, None) if data.classes else _outcome_moments(data, shares)
    coded = [*coded_columns(table).values(), *([data.y] if data.classes else [])]
    return Moments(
        mean=origin + offset,
        variance=np.diag(squares) if whole else squares,
        covariance=squares if whole else None,
        effective_rows=float(n if not data.weighted else 1 / np.square(shares).sum()),
        smallest_cell=min(
            (int(people_by_code(codes, data.groups).min()) for codes in coded),
            default=data.n_people,
        ),
        outcome_mean=mean,
        outcome_spread=spread,
    )


def _outcome_moments(data: ScreenedRows, shares: Floats) -> tuple[float, float]:
    pulled = winsorised(data.y, data.policy.min_cell, data.groups)
    mean = float(np.clip(shares @ pulled, pulled.min(), pulled.max()))
    figures = np.array([mean, np.sqrt(shares @ np.square(pulled - mean))])
    if data.study and data.study.models:
        # One model's outcome may be a column, whose mean less this one would be its extremes.
        figures = rounded(figures, figures[1], data.n_people)
    return float(figures[0]), float(figures[1])
