"""Every random fold, split and subsample. None looks at the rows' values, or parts a group.

`units` number what is independent from 0: each row's group, or the rows themselves.
"""

from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Ints

MOST_ROWS = 20_000  # more would cost time and hardly change models of this size
# The models' means and the summary's differ by the rows left out, so those must be many.
_FEWEST_LEFT_OUT = 5000
# Each use of a seed has its own stream of random numbers.
CALIBRATION, COMPARISON, HELD_OUT = 1, 2, 3


class Split(NamedTuple):
    """The positions of the rows that are kept for fitting, and of those that are set aside."""

    fitting: Ints
    aside: Ints


def split_rows(units: Ints, size: float, seed: int, stream: int) -> Split:
    """Set `size` of the units aside."""
    chosen = _shuffled(units, np.random.default_rng([seed, stream])) < size
    return Split(np.flatnonzero(~chosen), np.flatnonzero(chosen))


def make_folds(
    n: int, groups: Ints | None, rng: np.random.Generator, most: int | None = None
) -> Bools:
    """(folds, rows): the rows that each fold holds out. Two rows are needed."""
    units = _shuffled(_divisible(n, groups), rng)
    count = min(most or (5 if n <= 2000 else 3), int(units.max()) + 1)
    folds: Bools = units % count == np.arange(count)[:, None]
    return folds


def learning_rows(n: int, groups: Ints | None, rng: np.random.Generator) -> Bools:
    """Which rows the models learn from: all, or whole groups of about `MOST_ROWS` in total."""
    if n < MOST_ROWS + _FEWEST_LEFT_OUT:
        return np.ones(n, bool)
    units = _shuffled(_divisible(n, groups), rng)
    enough = np.searchsorted(np.cumsum(np.bincount(units)), MOST_ROWS)
    chosen = units <= max(int(enough), 2)
    return chosen if n - np.count_nonzero(chosen) >= _FEWEST_LEFT_OUT else np.ones(n, bool)


def at_most(n_rows: int, seed: int, most: int = MOST_ROWS) -> Ints:
    """The positions of all the rows, or of `most` of them. This alone may part a group."""
    if n_rows < most * (1 + _FEWEST_LEFT_OUT / MOST_ROWS):
        return np.arange(n_rows)
    return np.sort(np.random.default_rng([seed, HELD_OUT]).permutation(n_rows)[:most])


def pilot_order(n_rows: int, seed: int) -> Ints:
    """The order in which rows become pilot rows."""
    return np.random.default_rng([seed, CALIBRATION]).permutation(n_rows)


def one_of_each(units: Ints, seed: int) -> Ints:
    """The position of one random row of each unit."""
    order = pilot_order(len(units), seed)
    return np.sort(order[np.unique(units[order], return_index=True)[1]])


def _shuffled(units: Ints, rng: np.random.Generator) -> Ints:
    numbers: Ints = rng.permutation(int(units.max(initial=-1)) + 1)[units]
    return numbers


def _divisible(n: int, groups: Ints | None) -> Ints:
    """The units. A single group cannot be kept whole, so then its rows count."""
    codes = np.arange(n) if groups is None else np.unique(groups, return_inverse=True)[1]
    return codes if codes.max() > 0 else np.arange(n)
