from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedquantile.conformal.ranks import conformal_rank, rows_needed, threshold


@pytest.mark.parametrize(
    ("level", "n", "rank"),
    [(0.9, 9, 9), (0.95, 19, 19), (0.07, 99, 7), (0.9, 8, 9), (1 - 0.7, 9, 3), (2 / 3, 5, 4)],
)
def test_rank_where_floating_point_overshoots(level, n, rank):
    assert conformal_rank(level, n) == rank


@given(st.integers(1, 999), st.integers(1, 10**6))
def test_rank_is_the_integer_ceiling(per_mille, n):
    level = per_mille / 1000
    assert conformal_rank(level, n) == -(-per_mille * (n + 1) // 1000)
    needed = rows_needed(level)
    assert conformal_rank(level, needed) <= needed <= conformal_rank(level, needed - 1)


def test_threshold_is_an_order_statistic_or_infinite():
    found = [threshold(np.arange(9.0)[::-1], np.arange(9), level) for level in (0.5, 0.9, 0.95)]
    assert found == [4, 8, np.inf]


@given(st.lists(st.integers(1, 7), min_size=1, max_size=25), st.integers(1, 99))
def test_group_threshold_is_the_least_value_with_enough_mass(sizes, per_cent):
    groups = np.repeat(np.arange(len(sizes)), sizes)
    values = np.random.default_rng(per_cent).integers(0, 30, len(groups)).astype(float)

    def mass(limit):
        return sum(Fraction(1, sizes[g] * (len(sizes) + 1)) for g in groups[values <= limit])

    enough = [value for value in values if mass(value) >= Fraction(per_cent, 100)]
    assert threshold(values, groups, per_cent / 100) == min(enough, default=np.inf)
