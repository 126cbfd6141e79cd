"""Multiple imputation of a site's empty cells, by chained equations that agree with the analysis.

An empty cell takes a donor's value. Donors are rows whose other columns predict the same value,
and one is chosen by how likely it makes the row's outcome. That is the scheme of Bartlett, Seaman,
White and Carpenter (2015), with donors in place of a law for each column.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.errors import InputError
from fedquantile.study.column import conditional_columns
from fedquantile.study.formula import Formula
from fedquantile.study.limits import LARGEST_VALUE
from fedquantile.study.names import column_key
from fedquantile.tables.design import Design, fill_cells
from fedquantile.tables.models import FormulaTerms, LacksColumn, with_outcome
from fedquantile.tables.outcome_density import (
    BinaryDensity,
    Density,
    OutcomeDensity,
    TimeDensity,
    residualiser,
    ridge_solution,
    with_constant,
)
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import Table

COMPLETIONS = 10
_DONORS, _MOST_NEIGHBOURS = 10, 100
_MOST_POOL = 3000  # rows among which donors are sought
_MOST_DIRECTIONS = 4  # in which a categorical column's donors are matched
_DISCARDED = 6  # completions, before the chain has forgotten its start


def completions(
    rows: Rows, formulas: Sequence[Formula], rng: np.random.Generator
) -> Iterator[Table]:
    """The table with its cells filled, drawn afresh each time. Every row must be usable.

    The draws agree with the `formulas`: with their terms, and the scale of their outcomes.
    """
    chain = _Chain(rows, formulas, rng)
    # The emptier a column, the longer the chain remembers.
    emptiest = max(rows.table.empty_cells(j).mean() for j in range(len(rows.table.columns)))
    sweeps = 1 + int(5 * emptiest)
    for done in count():
        densities = chain.densities()
        for _ in range(sweeps):
            chain.sweep(densities)
        if done >= _DISCARDED:
            yield chain.completed()


def _asked_and_not(table: Table, j: int, empty: Bools) -> list[tuple[Bools, Bools]]:
    """The column's empty cells with their possible donors, who under an `only_if` are alike."""
    only_if, unanswered = table.columns[j].only_if, _is_otherwise(table, j)
    if not only_if:
        return [(empty, np.ones(table.n_rows, bool))]
    asked, unasked = table.meets(only_if)
    # Where the policy withholds the condition's column, the answers show who was asked.
    donors = asked if asked.any() else ~unasked & ~unanswered
    return [(empty & ~unasked, donors & ~empty), (empty & unasked, unanswered & ~empty)]


def _is_otherwise(table: Table, j: int) -> Bools:
    column, cells = table.columns[j], table.values[j]
    if column.only_if and not column.levels:
        return np.asarray(cells == column.otherwise)
    return np.isin(cells, [k for k, level in enumerate(column.levels) if level == column.otherwise])


class _Chain:
    """The state of the chained equations. Rows and columns are sorted, so their order is moot."""

    def __init__(self, rows: Rows, formulas: Sequence[Formula], rng: np.random.Generator) -> None:
        table = rows.table
        by_name = sorted(range(len(table.columns)), key=lambda j: column_key(table.names[j]))
        event_key = [] if rows.event is None else [rows.event]
        self._order = np.lexsort([*(table.values[j] for j in by_name), *event_key, rows.y])
        self._rows = rows.take(self._order)
        self._terms = [FormulaTerms(formula, table.columns) for formula in formulas]
        empty = {j: self._rows.table.empty_cells(j) for j in by_name}
        self._gaps = {j: np.flatnonzero(cells) for j, cells in empty.items() if cells.any()}
        self._rng, self._weights = rng, self._rows.weights / rows.weights.mean()
        self._values = [values.copy() for values in self._rows.table.values]
        for j, gaps in self._gaps.items():
            asked = ~empty[j] & ~_is_otherwise(self._rows.table, j)
            known = self._values[j][asked if asked.any() else ~empty[j]]
            self._values[j][gaps] = self._rng.choice(known, len(gaps))
        self._table = replace(self._rows.table, values=tuple(self._values))
        self._design = Design(table.columns)
        self._residualiser: Floats | None = None
        matrix = self._design.encode(self._table)
        if np.abs(matrix).max() > LARGEST_VALUE:
            raise InputError(f"Some columns have values beyond {LARGEST_VALUE}. Rescale them.")
        if rows.classes:
            # Classes have no density to choose by, so donors are matched on them.
            matrix = np.column_stack([matrix, np.eye(len(rows.classes))[self._rows.y]])
            self._outcomes, self._counted = np.zeros((len(rows), 0)), np.ones((len(rows), 0), bool)
        else:
            self._outcomes, self._counted = _outcomes(self._rows, formulas)
        self._kinds = [
            BinaryDensity if len(np.unique(y[~np.isnan(y)])) == 2 else OutcomeDensity
            for y in self._outcomes.T
        ]
        self._earlier = fill_cells(self._outcomes.copy(), np.nanmean(self._outcomes, axis=0))
        self._earlier *= self._counted.all(axis=0)
        self._matrix = with_constant(matrix, matrix.mean(axis=0), matrix.std(axis=0))

    def completed(self) -> Table:
        back = np.argsort(self._order)
        return replace(self._table, values=tuple(values[back] for values in self._values))

    def sweep(self, densities: list[Density]) -> None:
        """Draw every empty cell. Drawing parameters too would flatten a small site's slopes."""
        matrix, weights = self._matrix, self._weights
        gram = matrix.T * weights @ matrix
        for block, gaps, pool in self._draws():
            place = np.r_[tuple(self._design.places[j] for j in block)]
            own = gram if pool.all() else matrix[pool].T * weights[pool] @ matrix[pool]
            donors = self._donors(own, place, gaps, np.flatnonzero(pool))
            chances = np.asarray(self._rng.gumbel(size=donors.shape))
            chances += self._likelihood(densities, block, place, donors)
            if self._table.columns[block[0]].only_if:
                # A row whose condition has just changed must not keep its value.
                unasked = _is_otherwise(self._table, block[0])
                chances[(unasked[donors[:, 1:]] != unasked[gaps, None]).all(axis=1), 0] = -np.inf
            chosen = donors[np.arange(len(gaps)), chances.argmax(axis=1)]
            gram -= matrix[gaps].T * weights[gaps] @ matrix[gaps]
            for j in block:
                self._values[j][gaps] = self._values[j][chosen]
            matrix[np.ix_(gaps, place)] = matrix[np.ix_(chosen, place)]
            gram += matrix[gaps].T * weights[gaps] @ matrix[gaps]

    def _draws(self) -> Iterator[tuple[list[int], Ints, Bools]]:
        """In turn: the columns to draw together, the rows that lack them, and their donors."""
        table, given = self._table, self._rows.table
        conditional = [table.names.index(c.name) for c in conditional_columns(table.columns)]
        for j in [j for j in self._gaps if j not in conditional] + conditional:
            # Drawn one by one, a non-smoker's 0 cigarettes would keep them a non-smoker for ever.
            block = [j]
            for k in conditional:
                if any(table.names[m] in table.columns[k].only_if for m in block):
                    block.append(k)
            empty = given.empty_cells(j)
            together = np.all([given.empty_cells(k) for k in block], axis=0)
            for rows, pool in _asked_and_not(table, j, empty):
                for columns, gaps in (([j], rows & ~together), (block, rows & together)):
                    if gaps.any():
                        yield columns, np.flatnonzero(gaps), pool if pool.any() else ~empty

    def _donors(self, gram: Floats, place: Ints, gaps: Ints, pool: Ints) -> Ints:
        """For each gap its own row, which makes the choice among few donors exact, then those."""
        n, others = len(pool), np.delete(np.arange(len(gram)), place)
        slopes = np.zeros((len(gram), len(place)))
        slopes[others] = ridge_solution(
            gram[np.ix_(others, others)], gram[np.ix_(others, place)], n
        )
        if (levels := slopes.shape[1]) > 1:
            directions = np.linalg.eigh(slopes.T @ gram @ slopes).eigenvectors
            slopes = slopes @ directions[:, -min(levels - 1, _MOST_DIRECTIONS) :]
        pool = pool[self._rng.permutation(n)[:_MOST_POOL]]
        predicted = self._matrix[np.append(pool, gaps)] @ slopes
        predicted += self._rng.normal(scale=1e-6, size=predicted.shape)  # parts tied rows
        # Drawn afresh from many neighbours, or the choice would be among the same few for ever.
        near = min(n // 4 + 1, _MOST_NEIGHBOURS)
        drawn = self._rng.integers(near, size=(len(gaps), _DONORS))
        donors, own = predicted[: len(pool)], predicted[len(pool) :]
        if predicted.shape[1] > 1:
            from scipy.spatial import KDTree  # slow to import, and most tables need none

            nearest = KDTree(donors).query(own, np.arange(near) + 1)[1]
            return np.column_stack([gaps, pool[np.take_along_axis(nearest, drawn, axis=1)]])
        order = np.argsort(donors[:, 0])
        first = np.searchsorted(donors[order, 0], own) - near // 2
        chosen = order[first.clip(0, len(pool) - near) + drawn]
        if len(place) == 1:
            # Neighbours that are not near would weaken the column's relations. So each lends its
            # residual, and the row with the nearest value stands in.
            values = self._matrix[pool, place[0]]
            wanted, order = (values - donors[:, 0])[chosen] + own, np.argsort(values)
            chosen = order[np.searchsorted((values[order][1:] + values[order][:-1]) / 2, wanted)]
        return np.column_stack([gaps, pool[chosen]])

    def densities(self) -> list[Density]:
        """Each outcome's, given the terms and the outcomes before it."""
        weights = self._weights
        terms = np.column_stack([self._matrix[:, :-1], self._further(self._table)])
        if self._rows.event is not None:
            return [TimeDensity(terms, self._outcomes[:, 0], self._rows.event, weights)]
        return [
            kind(np.column_stack([terms, self._earlier[:, :k]]), y, weights)
            for k, (kind, y) in enumerate(zip(self._kinds, self._outcomes.T, strict=True))
        ]

    def _likelihood(
        self, densities: list[Density], block: list[int], place: Ints, donors: Ints
    ) -> Floats:
        """The log density of each gap's outcomes, with each donor's values in these columns."""
        gaps, size = donors[:, 0], self._matrix.shape[1] - 1
        trials, own = self._matrix[:, place][donors], self._matrix[gaps, :-1]
        if self._residualiser is not None:
            rows = np.repeat(gaps, donors.shape[1])
            values = tuple(
                v[donors.ravel() if k in block else rows] for k, v in enumerate(self._values)
            )
            further = self._further(replace(self._table, values=values, n_rows=len(rows)))
            further = further.reshape(*donors.shape, further.shape[1])
            trials, own = np.dstack([trials, further]), np.column_stack([own, further[:, 0]])
        changed, total = np.r_[place, size : own.shape[1]], np.zeros(donors.shape)
        for k, density in enumerate(densities):
            matrix = np.column_stack([own, self._earlier[gaps, :k]])
            logarithm = np.nan_to_num(density.logarithm(matrix, gaps, changed, trials))
            total += logarithm * self._counted[gaps, k, None]
        return total

    def _further(self, table: Table) -> Floats:
        """The terms that are not columns, less what the columns and each other explain of them.

        An uncentred product is nearly collinear with its factors, and a penalty would erase it.
        """
        found: dict[str, Floats] = {}
        for terms in (one.table(table) for one in self._terms):
            found |= dict(zip(terms.names, terms.values, strict=True))
        further = [values for name, values in found.items() if name not in table.names]
        if not further:
            return np.zeros((table.n_rows, 0))
        # A row outside a model's subgroup may be outside the domain of its terms.
        matrix = np.column_stack([self._design.encode(table), *further])
        matrix = np.nan_to_num(matrix, posinf=0, neginf=0)
        if self._residualiser is None:
            self._residualiser = residualiser(matrix, len(further))
        return matrix @ self._residualiser


def _outcomes(rows: Rows, formulas: Sequence[Formula]) -> tuple[Floats, Bools]:
    """A column for each outcome, on the scale of the first model that is of it, and its rows.

    A change score is such a scale of one of its columns, which itself counts only where the change
    is not known.
    """
    found = {rows.study.outcome if rows.study else None: rows.y}
    if (others := rows.other_outcomes) is not None:
        found |= dict(zip(others.names, others.values, strict=True))
    scaled: dict[str | None, Floats] = {}
    partly, counted = [], []
    for formula in formulas:
        names = formula.outcome_columns if rows.study else [None]
        free = [name for name in names if name in found.keys() - scaled]
        if formula.outcome is None or not free:
            continue
        try:
            values = with_outcome(rows, formula).y
        except LacksColumn:
            continue
        if not formula.outcome.outside_domain(values).any() and not np.isnan(values).all():
            scaled[free[0]] = formula.outcome.transformed(values)
            if (unknown := np.isnan(values) & ~np.isnan(found[free[0]])).any():
                partly.append(found[free[0]])
                counted.append(unknown)
    counted += [np.ones(len(rows), bool)] * len(found)
    return np.column_stack([*partly, *(found | scaled).values()]), np.column_stack(counted)
