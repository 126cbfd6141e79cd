"""Keeps the sums of a site's models, taken together, from singling out a person.

Each covariance gives sums over its rows, weighted by any of its terms. If some combination of all
those weights is zero on everyone but one person, the same combination of sums is that person's row.
"""

import math
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure import rules
from fedquantile.disclosure.screen import ScreenedRows, has_room_for_covariance
from fedquantile.tables.design import Design
from fedquantile.tables.rows import Rows

_NOTHING = 1e-4  # beside the lone person's value of 1


class _TermsOnRows(NamedTuple):
    """Terms on some of the given rows, which are zero on the others."""

    positions: Ints
    keys: tuple[int, ...]  # of the terms' values, since two splines can have one name
    matrix: Floats


class JointSums:
    """The terms of the site's own moments, and of each model that has passed."""

    def __init__(self, base: ScreenedRows, given: Rows) -> None:
        self._given, self._cell = given, base.policy.min_cell
        self._blocks: list[_TermsOnRows] = []
        self.add(base)

    def add(self, data: ScreenedRows) -> None:
        self._blocks.append(self._new_terms(data))

    def rows_to_drop(self, data: ScreenedRows) -> Ints:
        """Positions of this model's rows without which fewer people are singled out, if any are."""
        own, n = self._new_terms(data), len(self._given)
        if self._cell == 1 or not own.keys:
            return data.positions[:0]
        blocks = [*self._blocks, own]
        places = [np.full(n, -1) for _ in blocks]
        for block, place in zip(blocks, places, strict=True):
            place[block.positions] = np.arange(len(block.positions))

        def terms(rows: Ints | slice) -> Floats:
            each = zip(blocks, places, strict=True)
            return np.hstack([b.matrix[at[rows]] * (at[rows, None] >= 0) for b, at in each])

        inside, covers = np.zeros(len(data), bool), []
        for lone in rules.lone_people(terms, n, self._given.groups):
            # How much the model's terms take off each of its rows, to leave that person alone.
            taken = np.abs(own.matrix @ lone.coefficients[-len(own.keys) :])
            if taken.max() < _NOTHING:
                continue  # it is not on this model's account
            inside |= (theirs := np.isin(data.positions, lone.rows))
            if not theirs.any():
                alike = np.argsort(np.abs(np.log(np.maximum(taken, _NOTHING**2))), kind="stable")
                covers.append(alike[: self._cell - 1])
        if inside.any() or not covers:
            return data.positions[inside]
        # A person outside the model cannot be taken in, so rows like theirs join them.
        rows = list(dict.fromkeys(np.transpose(covers).flat))
        return data.positions[rows[: max(self._cell - 1, math.ceil(len(covers) / 2))]]

    def _new_terms(self, data: ScreenedRows) -> _TermsOnRows:
        """A constant and the terms, less those that an earlier block has on the same rows."""
        table = data.table
        if not has_room_for_covariance(table, data.n_people, data.policy):
            # Table 1 has sums by exposure all the same.
            table = table.select(data.study.exposures if data.study else ())
        terms = Design(table.columns, reference=True).encode(table)
        columns = [np.ones(len(data)), *(term - term.mean() for term in terms.T)]
        same = (b for b in self._blocks if np.array_equal(b.positions, data.positions))
        known = {key for block in same for key in block.keys}
        new = {key: one for one in columns if (key := hash(one.tobytes())) not in known}
        matrix = np.reshape(list(new.values()), (len(new), len(data))).T
        return _TermsOnRows(data.positions, tuple(new), matrix)
