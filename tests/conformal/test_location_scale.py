import numpy as np
import pytest
from scipy import stats

from fedquantile.conformal.score_model.additive import Priors, evaluate, fit_additive, make_basis
from fedquantile.conformal.score_model.curves import PROBABILITIES
from fedquantile.conformal.score_model.inputs import fit_inputs
from fedquantile.conformal.score_model.kernel import NadarayaWatson
from fedquantile.conformal.score_model.location_scale import Form, fit_location_scale, quantiles
from fedquantile.conformal.score_model.mixture import Carried
from fedquantile.conformal.score_model.ratio import fit_ratio
from fedquantile.conformal.score_model.shape import fit_shape, shape_quantiles
from fedquantile.data.table import as_table
from fedquantile.errors import InputError

TAILS = np.array([0.05, 0.5, 0.95])
PRIORS = Priors(0.1, 0.1, 0.1, 0.1, guide=1, constant=1e6, least_noise=0, log_odds_against=0)


def standardised(X):
    table = as_table(X)
    inputs = fit_inputs(table, table.columns, {})
    return inputs, inputs.rows(table, {})


@pytest.mark.parametrize("law", [stats.norm(), stats.lognorm(0.6), stats.t(4), stats.gumbel_l()])
def test_shape_recovers_both_tails(law):
    shape = fit_shape(law.rvs(5000, random_state=0))
    np.testing.assert_allclose(shape_quantiles(shape, TAILS), law.ppf(TAILS), atol=0.12)


def test_location_and_scale_are_recovered():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (3000, 4))
    mean, scale = np.sin(1.5 * X[:, 0]), np.exp(0.5 * X[:, 1])
    inputs, rows = standardised(X)
    fit = fit_location_scale(inputs, make_basis(rows), rng.normal(mean, scale), Form())
    reached = stats.norm(mean, scale).cdf(quantiles(fit.model, rows, TAILS).T)
    # About 25 parameters from 3,000 rows leave an error of 0.03; ignoring the inputs, of 0.12.
    assert np.abs(reached - TAILS[:, None]).mean() < 0.04


def test_held_out_values_do_not_know_their_group():
    rng = np.random.default_rng(0)
    groups = np.repeat(np.arange(30), 8)
    rows, y = standardised(rng.normal(size=(30, 10))[groups])[1], rng.normal(size=30)[groups]
    leaky = fit_additive(make_basis(rows), lambda _: y, PRIORS)
    honest = fit_additive(make_basis(rows, groups), lambda _: y, PRIORS)
    assert np.corrcoef(leaky.held_out, y)[0, 1] > 0.9
    assert np.corrcoef(honest.held_out, y)[0, 1] < 0.4


def test_budget_caps_the_degrees_of_freedom():
    X = np.random.default_rng(0).normal(size=(40, 15))
    rows, y = standardised(X)[1], X.sum(axis=1) / 4
    assert fit_additive(make_basis(rows), lambda _: y, PRIORS).parameters > 12
    capped = fit_additive(make_basis(rows), lambda _: y, PRIORS, budget=5)
    assert capped.parameters <= 5
    assert np.std(y - evaluate(capped.model, rows)) > 0.3


def test_classifier_finds_a_known_ratio():
    rng = np.random.default_rng(0)
    rows = standardised(rng.normal(size=(8000, 1)))[1]
    alike = Carried(None, None, np.zeros(2), np.ones(2))
    ratio = fit_ratio(rows, stats.norm.cdf(rng.normal(0.3, 1, 8000)), [alike], np.ones(1))
    z = stats.norm.ppf(PROBABILITIES)
    found = ratio.log_ratio(rows, None, PROBABILITIES).mean(axis=0)
    np.testing.assert_allclose(found[4:-4], (0.3 * z - 0.045)[4:-4], atol=0.09)


def test_kernel_gives_weighted_quantiles():
    rng = np.random.default_rng(0)
    features, scores = rng.normal(size=(60, 2)), rng.normal(size=60)
    new = np.array([[0.3, -0.2]])
    weights = np.exp(-np.square(features - new).sum(axis=1) / (2 * 0.7**2))
    expected = np.quantile(scores, TAILS, weights=weights, method="inverted_cdf")
    found = NadarayaWatson(bandwidth=0.7).fit(features, scores).quantiles(new, TAILS)
    np.testing.assert_array_equal(found[0], expected)


def test_kernel_narrows_only_where_the_features_matter():
    rng = np.random.default_rng(0)
    features, noise = rng.normal(size=(300, 1)), rng.normal(size=300)
    assert NadarayaWatson().fit(features, noise + 3 * features[:, 0]).bandwidth < 0.3
    assert NadarayaWatson().fit(features, noise).bandwidth > 0.5
    with pytest.raises(InputError, match="bandwidth"):
        NadarayaWatson(bandwidth=0).fit(features, noise)
