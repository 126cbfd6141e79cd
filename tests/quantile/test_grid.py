"""A small part of the grid. `python -m benchmarks.grid` runs all of it, with narrower limits."""

from itertools import combinations, product

import pytest

from benchmarks.grid.cells import FACTORS, Cell, cells
from benchmarks.grid.judge import recoding_changes, verdicts
from benchmarks.grid.studies import fit, simulate

SOME = [
    Cell("interaction", "three", "none", "independent", "normal", "totals"),
    Cell("spline", "unlike", "column", "independent", "normal", "one-round"),
    Cell("plain", "three", "column", "weighted", "skewed", "subgroup"),
    Cell("interaction", "three", "none", "repeated", "whole", "strict"),
    Cell("interaction", "three", "cells", "weighted", "tail", "one-table"),
]


def test_every_pair_of_settings_occurs_together():
    every = cells()
    for first, second in combinations(FACTORS, 2):
        seen = {(getattr(cell, first), getattr(cell, second)) for cell in every}
        assert seen >= set(product(FACTORS[first], FACTORS[second]))


@pytest.mark.parametrize("cell", SOME, ids=str)
def test_slopes_are_unbiased_and_their_errors_are_their_spread(cell):
    found = verdicts(cell, [fit(cell, simulate(cell, repeat)) for repeat in range(40)])
    assert len(found) >= 3
    # Each limit is at least three standard errors of 40 repeats from the ideal.
    for one in found:
        assert one.repeats == 40
        assert abs(one.bias) < 0.6 and 0.7 < one.error_ratio < 1.5 and one.coverage > 0.82, one


@pytest.mark.parametrize("cell", SOME, ids=str)
def test_units_references_and_order_change_nothing_beyond_the_noise(cell):
    rows = simulate(cell, 0)
    moved, factor = recoding_changes(fit(cell, rows), fit(cell, rows, recoded=True))
    # Other values get other noise: two fits differ by 0.47 standard errors, or 0.63 if strict.
    limits = {"one-table": (0.3, 1.15), "strict": (2, 1.3)}.get(cell.route, (1.5, 1.3))
    assert moved < limits[0] and factor < limits[1]
