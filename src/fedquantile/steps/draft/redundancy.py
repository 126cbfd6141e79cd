"""Columns that no site would release, or that would leave the coefficients undetermined."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.gaps import gaps_by_row, rows_and_sparse
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.site import Door
from fedquantile.errors import InputError, quoted
from fedquantile.notes import recorded
from fedquantile.tables.design import Design
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import Table

_MOST_IMPUTED = 5000  # rows; a larger site's columns are judged without imputing them
_TOLERANCE = 1e-10  # of a term's variance that the terms before it leave unexplained


class _Dependence(NamedTuple):
    columns: list[str]
    whole: bool = True  # otherwise only some levels follow, as of a finer grouping
    outcome: bool = False  # the outcome is needed too


class _Site(NamedTuple):
    offered: set[str]  # before the policy
    held: set[str]
    dependent: dict[str, _Dependence]


def redundant_columns(rows: Rows, policy: Policy, sites: Sequence[Ints]) -> dict[str, str]:
    """The columns that those before them determine, at every site that releases them together.

    Of several sites, one must also release the column.
    """
    assert rows.study is not None
    names, judged = [column.name for column in rows.study.columns], []
    for positions in sorted(sites, key=len, reverse=True):
        site = _judged(rows if len(sites) == 1 else rows.take(positions), policy)
        if site is not None and len(site.held) == len(names) and not site.dependent:
            return {}
        judged += [site] if site else []
    reasons = {}
    for name in names:
        if len(sites) > 1 and judged and not any(name in site.held for site in judged):
            reasons[name] = "at every site it is mostly empty, or withheld by the policy"
        found = (site.dependent[name] for site in judged if name in site.dependent)
        for one in sorted(found, key=lambda one: not one.columns):
            together = (site for site in judged if site.held >= {name, *one.columns})
            if all(name in site.dependent for site in together):
                reasons.setdefault(name, _reason(one, several=len(sites) > 1))
    return reasons or _never_together(names, judged)


def _never_together(names: Sequence[str], sites: Sequence[_Site]) -> dict[str, str]:
    """One of each pair that some site has, but that none releases with both varying."""
    if len(sites) < 2:
        return {}
    offered = np.array([[name in site.offered for name in names] for site in sites], float)
    constant = _Dependence([])
    varying = np.array(
        [[n in site.held and site.dependent.get(n) != constant for n in names] for site in sites],
        float,
    )
    reasons: dict[str, str] = {}
    for pair in np.argwhere(np.triu((offered.T @ offered > 0) & (varying.T @ varying == 0), 1)):
        rarer, other = (names[j] for j in sorted(pair, key=lambda j: (varying[:, j].sum(), -j)))
        if other not in reasons:
            reasons.setdefault(rarer, f"no site has enough variation in both it and {other!r}")
    return reasons


def _reason(dependence: _Dependence, *, several: bool) -> str:
    others = quoted(dependence.columns)
    if dependence.outcome:
        return f"with {others} it adds up to the outcome" if others else "it is the outcome again"
    if not dependence.whole:
        return f"some of its levels follow exactly from {others}; to keep it, exclude that"
    if others:
        return f"it follows exactly from {others}"
    return "it has one value within each site" if several else "it has one value in the rows used"


def _judged(rows: Rows, policy: Policy) -> _Site | None:
    """A site's columns on the rows that its fit will use; None if it will have no summary."""
    kept, sparse = rows_and_sparse(rows, np.flatnonzero(rows.usable), policy.min_rows, "auto")
    table = rows.table.select(name for name in rows.table.names if name not in sparse).take(kept)
    offered, y, found = set(table.names), None if rows.classes else rows.y[kept], {}
    if len(kept) <= _MOST_IMPUTED or not gaps_by_row(table).any():
        try:
            with recorded():
                data = Door(rows, site="draft", policy=policy).data
        except InputError:
            return None
        if data.withheld:  # another site may release the last of a set of dummies
            numeric = table.select(column.name for column in table.columns if not column.levels)
            found = _where_filled(numeric, y)
        table, y = data.observed, None if rows.classes else data.y
        found |= _dependencies(data.table, y)
    if gaps_by_row(table).any():  # imputed cells blur a dependency
        found |= _where_filled(table, y)
    return _Site(offered, set(table.names), found)


def _where_filled(table: Table, y: Floats | None) -> dict[str, _Dependence]:
    """The dependencies that hold in every row which has the columns in question."""

    def among(names: Sequence[str]) -> dict[str, _Dependence]:
        part = table.select(name for name in table.names if name in names)
        rows = gaps_by_row(part) == 0
        return _dependencies(part.take(rows), None if y is None else y[rows])

    # In the complete rows alone, a column may follow from others by chance or by design.
    return {
        name: confirmed
        for name, one in among(table.names).items()
        if (confirmed := among([name, *one.columns]).get(name))
    }


def _dependencies(table: Table, y: Floats | None) -> dict[str, _Dependence]:
    """Each dependent column with those that determine it; none if the rows are too few to tell."""
    design = Design(table.columns, reference=True)
    if not table.columns or table.n_rows < len(design.terms) + 3:
        return {}
    outcome = np.zeros(table.n_rows) if y is None else y
    basis = _GrowingFactor(_correlation(np.column_stack([design.encode(table), outcome])))
    owners = [c.name for c, place in design.by_column for _ in range(place.start, place.stop)]
    last, varies = range(len(owners), len(owners) + 1), np.ptp(outcome) > 0
    found: dict[str, _Dependence] = {}
    for column, place in design.by_column:
        terms = range(place.start, place.stop)
        if not terms:
            found[column.name] = _Dependence([])
        elif (others := basis.extend(terms)) is not None:
            names = list({owners[j]: 0 for j in others if j not in terms})
            found[column.name] = _Dependence(names, not names or basis.determines(terms))
        elif varies and basis.determines(last):
            names = list({owners[j]: 0 for j in basis.extend(last) or () if j not in terms})
            found[column.name] = _Dependence(names, outcome=True)
            basis.take_back(terms)
    return found


def _correlation(matrix: Floats) -> Floats:
    """Correlations, with zeros for a constant. `matrix` is overwritten."""
    matrix -= matrix[0].copy()
    matrix /= np.maximum(np.maximum(matrix.max(axis=0), -matrix.min(axis=0)), 1e-300)
    matrix -= matrix.mean(axis=0)
    gram = matrix.T @ matrix
    spread = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1))
    correlation: Floats = gram / np.outer(spread, spread)
    return correlation


class _GrowingFactor:
    """A Cholesky factor of the terms accepted so far, which grows a column at a time."""

    def __init__(self, correlation: Floats) -> None:
        self._correlation = correlation
        self._factor = np.zeros_like(correlation)
        self._kept: list[int] = []

    def determines(self, terms: range) -> bool:
        """Whether the accepted terms determine every one of these."""
        size = len(self._kept)
        block = self._correlation[np.ix_(self._kept, terms)]
        rows = solve_triangular(self._factor[:size, :size], block, lower=True)
        explained = np.square(rows).sum(axis=0)
        return bool((np.diag(self._correlation)[terms] - explained < _TOLERANCE).all())

    def take_back(self, terms: range) -> None:
        """Forget the terms that were accepted last."""
        del self._kept[-len(terms) :]

    def extend(self, terms: range) -> list[int] | None:
        """Accept all of `terms`, or none and return the terms that determine one of them."""
        kept = list(self._kept)
        for term in terms:
            size = len(kept)
            factor = self._factor[:size, :size]
            row = self._correlation[kept, term]
            row = solve_triangular(factor, row, lower=True) if size else row
            left = self._correlation[term, term] - row @ row
            if left < _TOLERANCE:
                slopes = solve_triangular(factor.T, row) if size else row
                return [j for j, slope in zip(kept, slopes, strict=True) if abs(slope) > 1e-4]
            self._factor[size, : size + 1] = [*row, np.sqrt(left)]
            kept.append(term)
        self._kept = kept
        return None
