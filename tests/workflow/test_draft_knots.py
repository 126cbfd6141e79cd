import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedquantile as fq
from fedquantile.steps.draft.advice import suggested_knots


@given(
    seed=st.integers(0, 10**6),
    people=st.integers(20, 400),
    each=st.sampled_from([1, 5]),
    digits=st.integers(-1, 3),
    skew=st.floats(0.05, 2),
    policy=st.sampled_from([fq.Policy(), fq.Policy.strict()]),
)
def test_knots_pass_the_policy(seed, people, each, digits, skew, policy):
    values = (30 * np.random.default_rng(seed).lognormal(0, skew, people)).round(digits)
    ids = np.arange(people).repeat(each)
    knots = suggested_knots(values[ids], ids, policy)
    assert knots or people < 80 or digits < 1
    assert list(knots) == sorted(set(knots))
    assert np.bincount(np.searchsorted(knots, values), minlength=len(knots) + 1).min() >= 10


@pytest.mark.parametrize("unit", [1e-3, 1, 1e6])
def test_knots_are_round_and_near_the_usual_centiles(unit):
    values = np.random.default_rng(0).uniform(0, 100, 5000) * unit
    knots = suggested_knots(values, np.arange(5000), fq.Policy())
    np.testing.assert_allclose(np.divide(knots, unit), [5, 35, 65, 95], atol=5)
    assert all(knot == float(f"{knot:.2g}") for knot in knots)
