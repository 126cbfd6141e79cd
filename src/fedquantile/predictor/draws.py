"""Fixed draws of the columns that a source's models read and the target lacks.

Plugging in their means would bias a curved model, so it is averaged over draws from their Gaussian
regression on the shared columns. Indicators are drawn as levels, with the regression's shares.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import ndtri

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.data.design import Design
from fedquantile.data.study import Column
from fedquantile.predictor.fixed_point import on_grid, product, row_sums
from fedquantile.release.message import Message, require
from fedquantile.release.messages.models import expect_positions, expect_within

DRAWS = 8


class Draws(Message):
    """Each absent term is a row of `slopes` on the standardised shared terms, plus an offset."""

    centre: Floats
    spread: Floats
    slopes: Floats  # (absent, shared)
    offsets: Floats  # (draws, absent)
    starts: Ints  # of the categorical and 0/1 columns, among the absent terms
    widths: Ints
    uniforms: Floats  # (draws, those columns)

    def __post_init__(self) -> None:
        shared = len(self.expect("centre", (None,)))
        require(bool((self.expect("spread", (shared,)) > 1e-150).all()), "a spread is not positive")
        absent = self.expect("offsets", (DRAWS, None)).shape[1]
        self.expect("slopes", (absent, shared))
        columns = len(expect_positions(self, "starts", absent, absent))
        expect_within(self, "widths", (columns,), absent)
        inside = (self.widths > 0) & (self.starts + self.widths <= absent)
        require(bool(inside.all()), "widths is out of range")
        expect_within(self, "uniforms", (DRAWS, columns), 1)


def plan_draws(
    columns: Sequence[Column], absent: Bools, mean: Floats, covariance: Floats, rows: int
) -> Draws:
    """From the moments of the terms of `columns`, estimated on `rows` rows."""
    variance = np.diag(covariance)
    spread = np.where(variance > 1e-280, np.sqrt(variance), 1.0)
    correlation = covariance / np.outer(spread, spread)
    cross, shared = correlation[np.ix_(~absent, absent)], correlation[np.ix_(~absent, ~absent)]
    slopes = np.linalg.solve(shared + (1e-4 + 2 / rows) * np.eye(len(shared)), cross).T
    values, vectors = np.linalg.eigh(correlation[np.ix_(absent, absent)] - slopes @ cross)
    root = vectors * np.sqrt(np.maximum(values, 0)) @ vectors.T
    # Mirrored Latin squares: every term's draws have the right mean and variance.
    rng, size = np.random.default_rng(0), len(root)
    strata = np.tile((np.arange(DRAWS // 2)[:, None] + 0.5) / DRAWS, size)
    half = np.abs(rng.permuted(strata, axis=0) - rng.integers(2, size=strata.shape))
    uniforms = np.vstack([half, 1 - half])
    normals = ndtri(uniforms)
    noise = normals / normals.std(axis=0) @ root * spread[absent]
    binary = np.isclose(variance, mean * (1 - mean), rtol=1e-6, atol=0) & (variance > 0)
    starts, widths = [], []
    for column, place in Design(columns).by_column:
        if absent[place.start] and (column.levels or binary[place.start]):
            starts.append(np.count_nonzero(absent[: place.start]))
            widths.append(place.stop - place.start)
            noise[:, starts[-1] : starts[-1] + widths[-1]] = 0
    return Draws(
        centre=mean[~absent],
        spread=spread[~absent],
        slopes=slopes * spread[absent, None],
        offsets=mean[absent] + noise,
        starts=np.array(starts, np.int64),
        widths=np.array(widths, np.int64),
        uniforms=uniforms[:, starts],
    )


def drawn(draws: Draws, shared: Floats) -> Iterator[Floats]:
    """The absent terms (absent, rows) in each draw, given the shared ones (shared, rows)."""
    standard = (shared - draws.centre[:, None]) / draws.spread[:, None]
    expected = product(draws.slopes, on_grid(standard))
    for offsets, uniforms in zip(draws.offsets, draws.uniforms, strict=True):
        values = expected + offsets[:, None]
        for start, width, uniform in zip(draws.starts, draws.widths, uniforms, strict=True):
            shares = values[start : start + width]
            if width == 1:
                shares[:] = shares > uniform
            else:
                np.maximum(shares, 1e-9, out=shares)
                level = (shares.cumsum(axis=0) < uniform * row_sums(shares.T)).sum(axis=0)
                shares[:] = np.arange(width)[:, None] == np.minimum(level, width - 1)
        yield values
