import numpy as np
import pytest
from fedquantile.quantile.ensemble.site_density import noise_scale
from scipy import stats
from sklearn.base import clone

import fedquantile as fq
from fedquantile.quantile.density import sparsity
from tests.quantile.federations import SLOPES, rows, with_fit

MODEL = fq.FederatedQuantileRegressor([0.1, 0.5])


@pytest.mark.parametrize("law", [stats.norm, stats.expon, stats.t(3)])
@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.8])
def test_sparsity_is_the_reciprocal_density(law, quantile):
    samples = law.rvs(size=(40, 1001), random_state=0)
    samples -= np.quantile(samples, quantile, axis=1, method="inverted_cdf")[:, None]
    found = np.mean([sparsity(e, np.full(1001, 1 / 1001), quantile, 1).value for e in samples])
    assert found * law.pdf(law.ppf(quantile)) == pytest.approx(1, abs=0.07)


def test_the_scale_model_finds_unequal_noise_and_only_that():
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(2000, 6)), rng.normal(size=2000)
    assert noise_scale(X, noise, X.sum(axis=1)) is None
    truth = 0.5 * X[:, 2] + 0.4 * np.abs(X[:, 4])
    found = noise_scale(X, noise * np.exp(truth), X.sum(axis=1))
    assert np.std(np.log(found) - truth) < 0.08


def test_moments_of_few_rows_do_not_leave_the_site():
    X, y, _ = rows(0, [1000])
    assert MODEL.summarize(X[:24], y[:24], site="small").models["main"].quantile.kernel is None
    part = MODEL.summarize(X, y, site="large").models["main"].quantile
    assert min(item.fewest_rows for item in part.contents(1000)) >= 50
    with pytest.raises(fq.PolicyError, match="allow_order_statistics"):
        MODEL.summarize(np.ones((1000, 1)), y, site="flat")
    lax = fq.Policy(min_rows=2, min_cell=1, max_parameters_per_row=5)
    with pytest.raises(fq.PolicyError, match="2 groups"):
        clone(MODEL).set_params(policy=lax).summarize(X, y, site="s", groups=np.arange(1000) % 2)


def test_a_wild_outcome_changes_nothing_that_leaves_the_site():
    X, y, _ = rows(1, [301])
    top = np.argmax(y - X @ SLOPES)
    parts = [
        MODEL.summarize(X, y + size * (np.arange(301) == top), site="s").models["main"].quantile
        for size in (50, 5000)
    ]
    for field in ("slopes", "sparsity", "spread"):
        assert getattr(parts[0], field) == pytest.approx(getattr(parts[1], field), rel=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"quantiles": np.array([0.5, 0.5])},
        {"sparsity": np.zeros(2)},
        {"slopes": np.zeros((2, 3))},
        {"terms": np.array([0, 1, 2, 9])},
        {"density": np.zeros((5, 5))},
        {"scores": np.zeros((10, 10))},
        {"kernel": np.zeros((2, 5, 5))},
        {"kernel_trust": np.array([2.0, 0])},
    ],
)
def test_an_inconsistent_part_is_refused(change):
    X, y, _ = rows(2, [200])
    summary = MODEL.summarize(X, y, site="s")
    with pytest.raises(fq.SummaryError):
        MODEL.combine([with_fit(summary, **change)])
