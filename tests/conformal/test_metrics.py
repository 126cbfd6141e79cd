import numpy as np
import pytest
from scipy.stats import binomtest, norm
from sklearn.metrics import mean_pinball_loss

from fedquantile import InputError, metrics


def test_interval_score_is_the_scaled_sum_of_two_check_losses():
    rng = np.random.default_rng(0)
    y, levels = rng.standard_normal(300), [0.9, 0.5]
    bounds = np.sort(rng.standard_normal((300, 2, 2)), axis=1)
    for k, (level, score) in enumerate(
        zip(levels, metrics.interval_score(y, bounds, levels), strict=True)
    ):
        tail = (1 - level) / 2
        lower = mean_pinball_loss(y, bounds[:, 0, k], alpha=tail)
        upper = mean_pinball_loss(y, bounds[:, 1, k], alpha=1 - tail)
        assert score == pytest.approx((lower + upper) / tail)


def test_coverage_and_size_of_known_intervals():
    y = norm.ppf((np.arange(1000) + 0.5) / 1000)
    bounds = np.tile(norm.ppf([[0.05, 0.25], [0.95, 0.75]]), (1000, 1, 1))
    assert metrics.coverage(y, bounds) == pytest.approx([0.9, 0.5])
    assert metrics.mean_size(bounds) == pytest.approx([3.2897, 1.3490], abs=1e-4)


def test_infinite_bounds_cover_and_score_infinity():
    bounds = [[-np.inf, np.inf], [0, 1]]
    assert metrics.coverage([7, 1], bounds) == 1
    assert metrics.interval_score([7, 1], bounds, 0.9) == np.inf


def test_sets_match_labels_by_name_and_never_cover_an_unknown_one():
    sets = np.array([[True, False], [True, False], [True, True]])
    inside = metrics.covered([2.0, 1.0, 3.0], sets, classes=np.array([2, 1]))
    assert inside[:, 0].tolist() == [True, False, False]
    assert metrics.mean_size(sets) == pytest.approx([4 / 3])


def test_groups_get_exact_binomial_intervals():
    y = np.r_[np.zeros(17), np.full(3, 2), np.zeros(5), np.full(4, 9)]
    by = ["b"] * 20 + ["a"] * 5 + ["c"] * 4
    bounds = np.tile([[-1, -3], [1, 3]], (len(y), 1, 1))
    table = metrics.coverage_by_group(y, bounds, by, binomial_level=0.9)
    assert table["group"].tolist() == list("aabbcc")
    assert table["covered"].tolist() == [5, 5, 17, 20, 0, 0]
    assert table["size"].tolist() == [2, 6] * 3
    for row in table.itertuples():
        expected = binomtest(row.covered, row.rows).proportion_ci(0.9)
        assert (row.lower, row.upper) == pytest.approx(tuple(expected), abs=1e-9)


def test_miscoverage_pools_each_group_by_its_rows():
    coverages, rows = [[1.0, 0.5], [0.8, np.nan]], [[10, 10], [30, 0]]
    assert metrics.miscoverage(coverages, 0.9, rows=rows) == pytest.approx(0.8 * 0.05 + 0.2 * 0.4)
    assert metrics.per_repeat_miscoverage(coverages, 0.9, rows=rows) == pytest.approx(0.16)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: metrics.coverage([np.nan], [[0, 1]]), "y is missing in 1 rows"),
        (lambda: metrics.coverage([0], [[np.nan, 1]]), "bound is missing"),
        (lambda: metrics.coverage([0], [[2, 1]]), "above the upper"),
        (lambda: metrics.coverage([0, 1], [[0, 1]]), "2"),
        (lambda: metrics.coverage([0], [[True, False]]), "classes="),
        (lambda: metrics.coverage([0], (np.zeros(1), np.zeros((1, 2, 1)))), "second item"),
        (lambda: metrics.mean_size(np.zeros((3, 3))), "shape"),
        (lambda: metrics.interval_score([0], [[0, 1]], [0.8, 0.9]), "lists 2"),
        (lambda: metrics.interval_score([0], [[0, 1]], 90), "confidence_level"),
        (lambda: metrics.miscoverage([[np.nan]], 0.9), "empty group"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
