import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import multivariate_normal

from fedquantile.baselines import thresholds as pooled
from fedquantile.baselines.thresholds import choose_ranks, rank_coverages
from fedquantile.baselines.weighted import fit_density, fit_density_ratio, weights
from fedquantile.tables.typing import as_table

SCORES = st.lists(st.floats(-1e40, 1e40, allow_subnormal=False), min_size=1, max_size=30)


@given(SCORES, SCORES)
def test_merged_sketches_give_each_order_statistic_a_little_above(first, second):
    merged = pooled.merge([pooled.sketch(np.array(first)), pooled.sketch(np.array(second))])
    exact = np.sort(first + second)
    found = pooled.score_at(merged, np.arange(1, len(exact) + 1))
    assert merged == pooled.sketch(exact)
    assert (found >= exact).all()
    assert (found - exact <= 0.002 * np.abs(exact)).all()


@pytest.mark.parametrize(("n", "level", "rank"), [(9, 0.9, 9), (19, 0.95, 19), (99, 0.07, 7)])
def test_with_one_site_every_rule_gives_the_conformal_rank(n, level, rank):
    scores = pooled.tally(np.arange(1.0, n + 1))
    assert pooled.federated_threshold([scores], level) == rank
    assert pooled.weighted_threshold(scores, np.ones(()), level) == rank
    assert choose_ranks((n,), level).within == (rank,)


def test_the_integral_matches_closed_forms():
    # The largest of all 60 scores; then sites of one row, whose quantiles are order statistics.
    sizes = np.array([10, 20, 30])
    assert rank_coverages(sizes, sizes)[-1] == pytest.approx(60 / 61, abs=1e-10)
    ones = np.ones(50, np.int64)
    assert rank_coverages(ones, ones) == pytest.approx(np.arange(1, 51) / 51, abs=1e-10)


def test_the_ranks_are_the_least_above_the_level_of_all_pairs():
    sizes = np.full(5, 12)
    table = np.array([rank_coverages(sizes, np.full(5, rank)) for rank in range(1, 13)])
    assert choose_ranks((12,) * 5, 0.9).coverage == table[table >= 0.9].min()
    assert choose_ranks((2, 2), 0.9) is None


def test_the_coverage_of_unequal_sites_matches_a_simulation():
    sizes, rng = (8, 30, 30, 400), np.random.default_rng(0)
    ranks = choose_ranks(sizes, 0.8)
    within = [
        np.sort(rng.random((3000, n)), axis=1)[:, rank - 1]
        for n, rank in zip(sizes, ranks.within, strict=True)
    ]
    coverage = np.sort(within, axis=0)[ranks.across - 1]
    # False-alarm rate 0.1%.
    assert abs(coverage.mean() - ranks.coverage) < 3.3 * coverage.std() / np.sqrt(3000)


def test_weights_approach_the_true_ratio_of_gaussian_sites():
    laws = [
        multivariate_normal([0, 0], [[1, 0.5], [0.5, 1]], seed=0),
        multivariate_normal([1, -0.5], [[2, 0], [0, 1]], seed=1),
    ]
    own, other = (
        fit_density(as_table(z[:, :1]), z[:, 1], ()) for z in (w.rvs(50_000) for w in laws)
    )
    points = laws[0].rvs(200)
    found = weights(
        fit_density_ratio("t", own, 25_000, [other], ()), as_table(points[:, :1]), points[:, 1]
    )
    truth = laws[0].pdf(points) / (laws[0].pdf(points) + 2 * laws[1].pdf(points))
    assert found == pytest.approx(truth, abs=0.02)
