"""Whether two releases rest on nearly the same people, from histograms of hashed values.

Two such releases can be subtracted to reveal the people between them.
"""

import zlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
from scipy.special import chdtr

from fedquantile.arrays import Ints
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.study.names import column_key
from fedquantile.tables.rows import Rows

Histograms: TypeAlias = Mapping[str, list[int]]  # by column

BUCKETS = 128
_WHOLE_ROWS = "whole rows "  # no column's key has a space
_COINCIDENCE = 1e-4  # the chance below which a likeness is not that of unrelated tables
_MIXERS = (np.uint64(0x9E3779B97F4A7C15), np.uint64(0xBF58476D1CE4E5B9))


def sketches(data: ScreenedRows) -> tuple[Histograms, Histograms]:
    """Histograms over the rows, and over the people if there is an id."""
    table = data.observed
    cells = {
        column_key(column.name): (values, column.levels)
        for column, values in zip(table.columns, table.values, strict=True)
    }
    cells[column_key(data.study.outcome) if data.study else ""] = data.y, data.classes
    by_row, by_person, whole = {}, {}, np.zeros(len(data), np.uint64)

    def add(name: str, hashes: Any) -> None:
        by_row[name] = _histogram(hashes)
        if data.groups is not None:
            totals = np.zeros(data.n_people, np.uint64)
            np.add.at(totals, data.groups, hashes)
            by_person[name] = _histogram(_mixed(totals))

    for name in sorted(cells):
        hashes = _hashes(*cells[name])
        add(name, hashes)
        whole = _mixed(whole + hashes)
    add(_WHOLE_ROWS + f"{zlib.crc32(repr(sorted(cells)).encode()):08x}", whole)
    return by_row, by_person


def model_sketches(given: Rows, models: Iterable[ScreenedRows]) -> list[list[int]]:
    """For each distinct set of rows among the models', a histogram of its people's whole rows."""
    table, whole = given.table, _hashes(given.y, ())
    for j in np.argsort(list(map(column_key, table.names))):
        whole = _mixed(whole + _hashes(table.values[j], table.columns[j].levels))
    found = []
    for data in models:
        totals = np.zeros(data.n_people, np.uint64)
        np.add.at(totals, data.people, whole[data.positions])
        if (histogram := _histogram(_mixed(totals))) not in found:
            found.append(histogram)
    return found


def models_differing(own: list[list[int]], earlier: list[list[int]]) -> int | None:
    """The fewest people by which a set of rows that is new differs from an earlier one."""
    pairs = ((a, b) for a in own if a not in earlier for b in earlier)
    return min((int(np.abs(np.subtract(a, b)).sum()) for a, b in pairs), default=None)


def imputation_sketches(data: ScreenedRows) -> Histograms:
    """For each column with imputed cells, a histogram of which row has which value."""
    table, places = data.table, _mixed(data.positions.astype(np.uint64))
    return {
        column_key(column.name): _histogram(_mixed(places + _hashes(values, column.levels)))
        for j, (column, values) in enumerate(zip(table.columns, table.values, strict=True))
        if data.observed.empty_cells(j).any()
    }


def imputed_otherwise(one: Histograms, other: Histograms) -> int | None:
    """Of two releases on the same rows, the fewest cells by which a column differs, if any does."""
    counts = (_apart(np.array(one[name]), np.array(other[name])) for name in one.keys() & other)
    return min(filter(None, counts), default=None)


def differing(one: Histograms, other: Histograms, *, same_site: bool) -> int | None:
    """A lower bound on the units added, removed or edited; None if the tables seem unrelated.

    Any two tables of about one size agree on a column such as sex. So unless one site gives the
    same columns twice, the shared columns must agree far better than chance would have them.
    """
    pairs = [(np.array(one[name]), np.array(other[name])) for name in one.keys() & other.keys()]
    if not pairs:
        return None
    if not (same_site and _columns(one) == _columns(other)) and _chance(pairs) > _COINCIDENCE:
        return None
    return max(_apart(a, b) for a, b in pairs)


def _apart(a: Ints, b: Ints) -> int:
    return int(max((a - b).clip(0).sum(), (b - a).clip(0).sum()))


def _columns(histograms: Histograms) -> set[str]:
    return {name for name in histograms if not name.startswith(_WHOLE_ROWS)}


def _chance(pairs: list[tuple[Ints, Ints]]) -> float:
    """The lower tail of the χ² test that each pair of histograms is of independent samples."""
    statistic, df = 0.0, 0
    for a, b in pairs:
        used = a + b > 0
        expected = (a + b)[used] * (a.sum() / max(a.sum() + b.sum(), 1))
        # The twelfth is the variance of rounding: whole counts can agree exactly by chance.
        statistic += float((4 * (np.square(a[used] - expected) + 1 / 12) / (a + b)[used]).sum())
        df += max(int(used.sum()) - 1, 0)
    return float(chdtr(df, statistic)) if df else 1.0


def _hashes(values: Any, levels: tuple[str, ...]) -> Any:
    if levels:
        codes = [zlib.crc32(level.encode()) for level in (*levels, "")]  # an empty cell is -1
        return _mixed(np.array(codes, np.uint64)[values])
    # Single precision, so that the same table exported again hashes the same.
    with np.errstate(over="ignore"):
        return _mixed(
            np.nan_to_num(values + 0.0, nan=np.inf)
            .astype(np.float32)
            .view(np.uint32)
            .astype(np.uint64)
        )


def _mixed(bits: Any) -> Any:
    bits = bits * _MIXERS[0]
    return (bits ^ (bits >> np.uint64(31))) * _MIXERS[1]


def _histogram(hashes: Any) -> list[int]:
    buckets = (hashes // np.uint64(2**64 // BUCKETS)).astype(np.int64)
    counts: list[int] = np.bincount(buckets, minlength=BUCKETS).tolist()
    return counts
