import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedquantile.quantile.ensemble.covariance import (
    HeldCovariance,
    linear_relations,
    loosened,
    maximise,
    merge_patterns,
    standardised,
    unseen_pairs,
    within_site_variances,
)


def block(covariance, held, rows=1e7):
    return HeldCovariance(np.array(held), covariance[np.ix_(held, held)], rows)


def likelihood_covariance(blocks, size):
    spread = np.sqrt(within_site_variances(blocks, size))
    scaled = merge_patterns(standardised(block, spread) for block in blocks)
    return maximise(loosened(scaled, linear_relations(scaled, size)), size) * np.outer(
        spread, spread
    )


def some_covariance(seed, size):
    return np.cov(np.random.default_rng(seed).normal(size=(size, 2 * size)))


def test_nested_blocks_give_andersons_closed_form():
    whole, first = some_covariance(0, 3), some_covariance(1, 3)
    found = likelihood_covariance([block(whole, [0, 1, 2]), block(first, [0, 1], 3e7)], 3)
    top = (whole[:2, :2] + 3 * first[:2, :2]) / 4
    slopes = np.linalg.solve(whole[:2, :2], whole[:2, 2])
    assert found[:2, :2] == pytest.approx(top, abs=1e-5)
    assert found[:2, 2] == pytest.approx(top @ slopes, abs=1e-5)
    assert found[2, 2] == pytest.approx(whole[2, 2] + slopes @ (top - whole[:2, :2]) @ slopes, 1e-5)


@settings(max_examples=15)
@given(st.integers(0, 1000), st.sampled_from([1e-6, 1, 1e9]))
def test_unseen_pairs_get_the_completion_of_greatest_determinant(seed, unit):
    """Four blocks in a cycle, for which the completion has no closed form."""
    units = np.outer([unit, 1, 1, 1], [unit, 1, 1, 1])
    truth = some_covariance(seed, 4)
    blocks = [block(truth * units, held, 1e5) for held in ([0, 1], [1, 2], [2, 3], [0, 3])]
    unseen, found = unseen_pairs(blocks, 4), likelihood_covariance(blocks, 4) / units
    assert np.argwhere(np.triu(unseen)).tolist() == [[0, 2], [1, 3]]
    assert found[~unseen] == pytest.approx(truth[~unseen], abs=1e-3)
    assert np.linalg.inv(found)[unseen] == pytest.approx(0, abs=1e-2)


def test_agrees_with_plain_em_run_to_convergence():
    patterns = [[0, 1, 2], [1, 2, 3], [0, 3], [0, 2, 3], [0, 1]]
    blocks = [block(some_covariance(m, 4) + 0.5, held) for m, held in enumerate(patterns)]
    current = np.eye(4)
    for _ in range(500):
        filled = []
        for held, covariance, _ in blocks:
            onto = np.linalg.solve(current[np.ix_(held, held)], current[held])
            filled.append(current + onto.T @ (covariance - current[np.ix_(held, held)]) @ onto)
        current = np.mean(filled, axis=0)
    assert likelihood_covariance(blocks, 4) == pytest.approx(current, abs=1e-4)


def test_a_relation_counts_only_if_every_site_that_could_break_it_keeps_it():
    mixing = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 1.0]])
    singular = mixing @ some_covariance(0, 3) @ mixing.T
    blocks = [block(singular, [0, 1, 2, 3]), block(singular, [0, 2, 3])]
    assert np.abs(linear_relations(blocks, 4)) == pytest.approx(np.array([[1, 1, 1, 0]]) / 3**0.5)
    assert likelihood_covariance(blocks, 4) == pytest.approx(singular, abs=1e-4)
    assert not len(linear_relations([*blocks, block(some_covariance(1, 4), [0, 1, 2])], 4))
