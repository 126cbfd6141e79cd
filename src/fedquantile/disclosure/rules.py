"""The policy's tests of columns. They count people: `groups` gives each row's, or is None."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import combinations
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.policy import Policy
from fedquantile.study.limits import MAX_TERMS
from fedquantile.tables.design import Design
from fedquantile.tables.table import Table

_CHUNK_ROWS = 50_000
_ALONE = 1 - 1e-4  # a leverage of one, but for rounding


def count_people(chosen: Bools, groups: Ints | None) -> int:
    """How many people have a row among those `chosen`."""
    return int(np.count_nonzero(chosen if groups is None else np.bincount(groups[chosen])))


def people_by_code(codes: Ints, groups: Ints | None) -> Ints:
    """For each code from 0, how many people have a row with it."""
    if groups is None:
        return np.bincount(codes)
    width = int(groups.max()) + 1
    return np.bincount(np.unique(codes.astype(np.int64) * width + groups) // width)


def in_rare_level(codes: Ints, min_cell: int, groups: Ints | None = None) -> Bools:
    """Which rows have a level, or class, of fewer than `min_cell` people."""
    rare: Bools = (people_by_code(codes, groups) < min_cell)[codes]
    return rare


def few_rows_differ(values: Floats, min_cell: int, groups: Ints | None = None) -> bool:
    """Whether some people, but fewer than `min_cell`, are off a value that all others have."""
    value = _usual_value(values, min_cell, groups)
    return value is not None and bool((values != value).any())


def _usual_value(values: Floats, min_cell: int, groups: Ints | None) -> float | None:
    """The value, if there is one, that fewer than `min_cell` people are off."""
    # Any 2·min_cell + 1 people show which value that could be.
    each = values if groups is None else values[np.unique(groups, return_index=True)[1]]
    some = each[: 2 * min_cell + 1]
    distinct, counts = np.unique(some, return_counts=True)
    candidates = distinct[counts > len(some) - min_cell]
    return next((v for v in candidates if count_people(values != v, groups) < min_cell), None)


def largest_share(amounts: Floats, groups: Ints | None) -> float:
    """The greatest part that one person has in the sum of the rows' `amounts`."""
    total = amounts.sum()
    each = amounts if groups is None else np.bincount(groups, amounts)
    return float(each.max() / total) if total > 0 else 0.0


def largest_variation_share(values: Floats, weights: Floats | None, groups: Ints | None) -> float:
    """The greatest part that one person has in the sum of squares about the mean."""
    shifted = values - values[0]
    squares = np.square(shifted - np.average(shifted, weights=weights))
    return largest_share(squares if weights is None else squares * weights, groups)


def failing_numbers(
    table: Table, weights: Floats | None, groups: Ints | None, policy: Policy
) -> dict[str, str]:
    """The numeric columns whose moments would give a few people away, each with the reason."""
    one, several = "row" if groups is None else "person", counted(groups)
    failing = {}
    for column, values in zip(table.columns, table.values, strict=True):
        if column.levels:
            continue
        seen: Bools | slice = ~np.isnan(values) if np.isnan(values).any() else slice(None)
        whose = None if groups is None else groups[seen]
        weighing = None if weights is None else weights[seen]
        if few_rows_differ(values[seen], policy.min_cell, whose):
            failing[column.name] = f"fewer than {policy.min_cell} {several} differ from the rest"
        elif largest_variation_share(values[seen], weighing, whose) > policy.max_row_share:
            failing[column.name] = f"one {one} dominates it"
    return failing


def singled_out(table: Table, groups: Ints | None) -> tuple[Bools, str | None]:
    """The rows of each person on whom alone some combination of terms varies; and a column in it.

    Two columns that agree but for one row are the plainest case. That row has a leverage of one:
    the covariance gives all its columns, and any fit, smoothed or not, gives its outcome.
    """
    design, n = Design(table.columns, reference=True), table.n_rows
    found, column = np.zeros(n, bool), None
    if len(design.terms) > MAX_TERMS:
        return found, column  # such a table is refused
    origin = design.encode(table.take(slice(0, 1)))[0]

    def terms(rows: Ints | slice) -> Floats:
        shifted = design.encode(table.take(rows)) - origin
        return np.column_stack([np.ones(len(shifted)), shifted])

    for one in lone_people(terms, n, groups):
        found[one.rows] = True
        column = design.columns_of([int(np.abs(one.sizes[1:]).argmax())])[0].name
    return found, column


class Lone(NamedTuple):
    """A person's rows, and the combination of terms that is zero on all other rows."""

    rows: Ints
    coefficients: Floats
    sizes: Floats  # the same, for terms of unit length


def lone_people(
    terms: Callable[[Ints | slice], Floats], n: int, groups: Ints | None
) -> Iterator[Lone]:
    """Those with a leverage of one, in a matrix of `n` rows that `terms` gives in pieces."""
    chunks = [slice(start, start + _CHUNK_ROWS) for start in range(0, n, _CHUNK_ROWS)]
    with np.errstate(over="ignore", invalid="ignore"):
        gram = np.sum([(block := terms(rows)).T @ block for rows in chunks], axis=0)
    if not np.isfinite(gram).all():
        return
    scale = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1))
    values, vectors = np.linalg.eigh(gram / scale / scale[:, None])
    kept = values > 1e-11
    whitener = vectors[:, kept] / np.sqrt(values[kept]) / scale[:, None]
    leverage = np.concatenate([np.square(terms(rows) @ whitener).sum(axis=1) for rows in chunks])
    units = np.arange(n) if groups is None else groups
    for unit in np.flatnonzero(np.bincount(units, leverage) > _ALONE):
        own = np.flatnonzero(units == unit)
        white = terms(own) @ whitener
        shares, directions = np.linalg.eigh(white.T @ white)
        if shares[-1] > _ALONE:
            coefficients = whitener @ directions[:, -1]
            yield Lone(own, coefficients, scale * coefficients)


def coded_columns(table: Table) -> dict[str, Ints]:
    """The categorical and two-valued columns, as codes: their moments are counts of rows."""
    coded = {}
    for column, values in zip(table.columns, table.values, strict=True):
        if column.levels:
            coded[column.name] = values
        elif not ((values > (least := np.nanmin(values))) & (values < np.nanmax(values))).any():
            coded[column.name] = (values > least).astype(np.int64)
    return coded


def smallest_cross_cells(table: Table, groups: Ints | None) -> dict[tuple[str, str], int]:
    """For each pair of coded columns, the people in the smallest cell of their two-way table.

    Means and covariances give that table.
    """
    coded, smallest = coded_columns(table), {}
    for (first, one), (second, other) in combinations(coded.items(), 2):
        cells = people_by_code(one * (int(other.max()) + 1) + other, groups)
        smallest[first, second] = int(cells[cells > 0].min())
    return smallest


def worst_cross_tab(table: Table, groups: Ints | None, min_cell: int) -> dict[str, str]:
    """The column that is in most two-way tables with a small cell, if there is any."""
    smallest, coded = smallest_cross_cells(table, groups), coded_columns(table)
    faults = Counter(name for pair, cell in smallest.items() if cell < min_cell for name in pair)
    if not faults:
        return {}
    worst = max(coded, key=lambda name: (faults[name], coded[name].max()))
    return {worst: f"its cross-tabulations have cells of fewer than {min_cell} {counted(groups)}"}


def counted(groups: Ints | None) -> str:
    """The word for what the rules count."""
    return "rows" if groups is None else "people"


def winsorised(values: Floats, min_cell: int, groups: Ints | None = None) -> Floats:
    """The values with 2.5% at each end, or `min_cell` people, pulled in: no outlier shows."""
    tail = min(max(0.025, min_cell / len(values)), 0.25)
    low, high = np.quantile(values, [tail, 1 - tail])
    if groups is not None:
        people = int(groups.max()) + 1
        ends = np.full((2, people), np.inf)
        np.minimum.at(ends[0], groups, values)
        np.minimum.at(ends[1], groups, -values)
        inner = np.sort(ends)[:, min(min_cell, people // 4)]
        low, high = max(low, inner[0]), min(high, -inner[1])
    # Where nearly all that stay are tied, the mean would give the row at which the rest are cut.
    stays = (values >= low) & (values <= high)
    usual = _usual_value(values[stays], min_cell, None if groups is None else groups[stays])
    if usual is not None and count_people(values == usual, groups) >= min_cell > 1:
        return np.full(len(values), usual)
    pulled: Floats = np.clip(values, low, high)
    return pulled


def rounded(figures: Floats, spread: float, people: int) -> Floats:
    """To about an eighth of their standard error, on a grid that misses round numbers but 0."""
    if not spread > 0:
        return figures
    step = np.sqrt(2) * np.exp2(np.floor(np.log2(spread / np.sqrt(people) / 8)))
    result: Floats = step * np.rint(figures / step)
    return result
