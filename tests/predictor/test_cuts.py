import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedquantile.conformal.predictors.cuts import knots, thresholds

columns = st.one_of(
    st.lists(st.integers(-5, 40), min_size=1, max_size=150),
    st.lists(st.floats(-1e9, 1e9), min_size=1, max_size=150),
).map(lambda values: np.array(values, float))


@given(columns, st.integers(1, 12))
def test_no_threshold_is_a_rows_value(values, min_rows):
    cuts = thresholds(values, 20, min_rows)
    assert not np.isin(cuts, values).any()
    assert len(cuts) <= 20


@given(columns, st.integers(1, 12))
def test_knots_rise(values, min_rows):
    found = knots(values, 10, min_rows)
    assert (np.diff(found) > 0).all()
    assert 1 <= len(found) <= max(len(values) // min_rows, 1)


def test_common_values_are_cut_apart_and_become_the_knots():
    values = np.repeat([3.0, 7.0, 28.0, 90.0], 12)
    assert np.searchsorted([3, 7, 28, 90], thresholds(values, 10, 10)).tolist() == [1, 2, 3]
    assert knots(values, 10, 10).tolist() == [3, 7, 28, 90]


def test_cuts_follow_the_columns_units():
    values = np.random.default_rng(0).lognormal(size=300)
    for find in (knots, thresholds):
        np.testing.assert_allclose(find(1e6 * values + 5, 12, 10), 1e6 * find(values, 12, 10) + 5)


def test_overlapping_knots_cannot_be_subtracted_to_give_a_row():
    values = np.sort(np.random.default_rng(1).normal(size=110))
    first_ten, first_eleven = knots(values, 11, 10)[0], knots(values, 10, 10)[0]
    assert abs(11 * first_eleven - 10 * first_ten - values[10]) > values[11] - values[9]
