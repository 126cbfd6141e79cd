import numpy as np
import pytest
from scipy import stats

import fedquantile as fq
from fedquantile.quantile.density import held_out_sparsity
from tests.quantile.federations import SLOPES, rows, with_fit

MODEL = fq.FederatedQuantileRegressor([0.1, 0.5])


@pytest.mark.parametrize("law", [stats.norm, stats.expon, stats.t(3)])
@pytest.mark.parametrize("quantile", [0.1, 0.5, 0.8])
def test_sparsity_is_the_reciprocal_density(law, quantile):
    samples = law.rvs(size=(40, 1001), random_state=0)
    samples -= np.quantile(samples, quantile, axis=1, method="inverted_cdf")[:, None]
    found = np.mean(
        [held_out_sparsity(e, np.full(1001, 1 / 1001), quantile, 1)[0] for e in samples]
    )
    assert found * law.pdf(law.ppf(quantile)) == pytest.approx(1, abs=0.07)


def test_a_wild_outcome_does_not_show_in_a_fit():
    X, y, _ = rows(1, [301])
    top = np.argmax(y - X @ SLOPES)
    usual, wild = (
        MODEL.summarize(X, y + size * (np.arange(301) == top), site="s").models["main"].fit
        for size in (0, 5000)
    )
    assert wild.slopes == pytest.approx(usual.slopes, abs=0.25)
    assert wild.spread == pytest.approx(usual.spread, rel=0.2)


@pytest.mark.parametrize(
    "change",
    [
        {"quantiles": np.array([0.5, 0.5])},
        {"sparsity": np.zeros(2)},
        {"slopes": np.zeros((2, 3))},
        {"terms": np.array([0, 1, 2, 9])},
        {"errors": -np.ones((2, 15))},
        {"errors": np.ones((2, 3))},
    ],
)
def test_an_inconsistent_part_is_refused(change):
    X, y, _ = rows(2, [200])
    summary = MODEL.summarize(X, y, site="s")
    with pytest.raises(fq.SummaryError):
        MODEL.combine([with_fit(summary, **change)])
