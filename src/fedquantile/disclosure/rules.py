"""What noise cannot hide: levels and values of a few people, and a person of great leverage.

The rules count people: `groups` gives each row's, or is None.
"""

from collections.abc import Sequence

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.noise import rounded
from fedquantile.tables.table import Table

_CAPPING_STEPS = 6
_MOST_IN_MOMENTS = 0.4  # leverage in a mean and a spread


def count_people(chosen: Bools, groups: Ints | None) -> int:
    """How many people have a row among those `chosen`."""
    return int(np.count_nonzero(chosen if groups is None else np.bincount(groups[chosen])))


def people_by_code(codes: Ints, groups: Ints | None) -> Ints:
    """For each code from 0, how many people have a row with it."""
    if groups is None:
        return np.bincount(codes)
    width = int(groups.max()) + 1
    return np.bincount(np.unique(codes.astype(np.int64) * width + groups) // width)


def coded_columns(table: Table) -> dict[str, Ints]:
    """The categorical and two-valued columns, as codes: their moments are counts of rows."""
    coded = {}
    for column, values in zip(table.columns, table.values, strict=True):
        if column.levels:
            coded[column.name] = values
        elif not ((values > (least := np.nanmin(values))) & (values < np.nanmax(values))).any():
            coded[column.name] = (values > least).astype(np.int64)
    return coded


def common_levels(
    codes: Ints, levels: Sequence[str], groups: Ints | None, min_cell: int
) -> tuple[str, ...]:
    """Those of at least `min_cell` people."""
    people = people_by_code(codes + 1, groups)[1:]
    return tuple(levels[j] for j in np.flatnonzero(people >= min_cell).tolist())


def usual_value(values: Floats, min_cell: int, groups: Ints | None) -> float | None:
    """The value, if there is one, that fewer than `min_cell` people are off."""
    # Any 2·min_cell + 1 people show which value that could be.
    each = values if groups is None else values[np.unique(groups, return_index=True)[1]]
    distinct, counts = np.unique(each[: 2 * min_cell + 1], return_counts=True)
    commonest = distinct[counts.argmax()]
    return float(commonest) if count_people(values != commonest, groups) < min_cell else None


def capped_weights(
    terms: Floats, weights: Floats, people: Ints, cap: float
) -> tuple[Floats, Floats]:
    """The weights with anyone whose leverage is over `cap` weighted down, and each one's leverage.

    That tames an outlier, but not the people of a small cell, who keep their leverage.
    """
    for _ in range(_CAPPING_STEPS):
        values, vectors = np.linalg.eigh(terms.T * weights @ terms)
        kept = values > 1e-14 * values[-1]
        lengths = np.square(terms @ vectors[:, kept]) @ (1 / values[kept])
        leverage = np.asarray(np.bincount(people, weights * lengths), float)
        if leverage.max() < 1.1 * cap:
            break
        odds = cap / (1 - cap) * (1 - leverage) / np.maximum(leverage, 1e-12)
        weights = weights * odds.clip(0.03, 1)[people]
    return weights, leverage


def noisy_moments(
    values: Floats, weights: Floats, secret: Floats, people: Ints, min_cell: int
) -> tuple[float, float]:
    """A mean and a spread, under the `secret` weights, in which no one has much of a say."""
    if (usual := usual_value(values, min_cell, people)) is not None:
        return usual, 0.0
    middle = np.median(values)
    apart = values - middle
    # A distance that `min_cell` people reach, so that no wild value sets it.
    reached = np.partition(np.abs(apart), -min_cell)[-min_cell] or np.abs(apart).max()
    terms = np.column_stack([np.ones(len(values)), apart / reached])
    weights = capped_weights(terms.clip(-1e4, 1e4), weights, people, _MOST_IN_MOMENTS)[0] * secret
    weights = weights * (np.abs(terms[:, 1]) < 1e4)
    mean = np.average(apart, weights=weights)
    spread = np.sqrt(np.average(np.square(apart - mean), weights=weights))
    figures = rounded(np.array([middle + mean, spread]), spread / np.sqrt(len(values)) / 4)
    return float(figures[0]), float(figures[1])


def winsorised(values: Floats, fewest: int = 1) -> Floats:
    """The values with 2.5% at each end, or the `fewest` rows, pulled in."""
    tail = min(max(0.025, fewest / len(values)), 0.25)
    pulled: Floats = np.clip(values, *np.quantile(values, [tail, 1 - tail]))
    return pulled
