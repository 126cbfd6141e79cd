"""Cross-validation folds and subsamples that keep groups of rows together."""

import numpy as np

from fedquantile.arrays import Bools, Ints

MOST_ROWS = 20_000  # more would cost time and hardly change models of this size
# The models' means and the summary's differ by the rows left out, so those must be many.
_FEWEST_LEFT_OUT = 5000


def fitting_rows(n: int, groups: Ints | None, rng: np.random.Generator) -> Bools:
    """Which rows the models learn from: all, or whole groups of about `MOST_ROWS` in total."""
    if n < MOST_ROWS + _FEWEST_LEFT_OUT:
        return np.ones(n, bool)
    units = _units(n, groups, rng)
    enough = np.searchsorted(np.cumsum(np.bincount(units)), MOST_ROWS)
    chosen = units <= max(int(enough), 2)
    return chosen if n - np.count_nonzero(chosen) >= _FEWEST_LEFT_OUT else np.ones(n, bool)


def make_folds(n: int, groups: Ints | None, rng: np.random.Generator) -> Bools:
    """(folds, rows): the rows that each fold holds out. Two rows are needed."""
    units = _units(n, groups, rng)
    count = min(5 if n <= 2000 else 3, int(units.max()) + 1)
    folds: Bools = units % count == np.arange(count)[:, None]
    return folds


def _units(n: int, groups: Ints | None, rng: np.random.Generator) -> Ints:
    """Each row's group, numbered at random. One group cannot be kept whole, so its rows count."""
    codes = np.arange(n) if groups is None else np.unique(groups, return_inverse=True)[1]
    if codes.max() == 0:
        codes = np.arange(n)
    units: Ints = rng.permutation(int(codes.max()) + 1)[codes]
    return units
