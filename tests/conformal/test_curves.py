import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from scipy.special import expit, logit

from fedquantile.conformal.curves import (
    PROBABILITIES,
    Curve,
    aggregate,
    curve_of_table,
    curve_through,
    tabulate,
    tilt,
)
from fedquantile.conformal.scores import INTERVAL_SCORES, IntervalRule
from fedquantile.tables.rows import Predictions

SCALES = np.array([0.5, 1.0, 3.0])


def normal(mean, scale, probabilities=PROBABILITIES):
    quantiles = np.reshape(mean, (-1, 1)) + np.outer(scale, stats.norm.ppf(probabilities))
    return Curve(quantiles.T, logit(probabilities)[:, None] + 0 * quantiles.T)


def test_true_mixture_and_ratio_give_the_targets_distribution():
    fine = expit(np.linspace(-16, 16, 801))
    mixture, target = normal(0, SCALES, fine), stats.norm(0.4 * SCALES, 0.7 * SCALES)
    in_x = np.array([0.2, 1.0, 5.0])
    log_ratio = np.log(in_x) + target.logpdf(mixture.scores)
    log_ratio -= stats.norm(0, SCALES).logpdf(mixture.scores)
    tilted = tilt(mixture, log_ratio, fine, bound=np.inf)
    scores = np.linspace(-2, 2.5, 30)[:, None] * SCALES
    np.testing.assert_allclose(expit(tilted.curve.at(scores)), target.cdf(scores), atol=5e-4)
    np.testing.assert_allclose(tilted.mass, in_x, rtol=1e-3)
    assert np.abs(expit(mixture.at(scores)) - target.cdf(scores)).max() > 0.15


def test_aggregate_follows_the_formula():
    mixture, mass = normal(1, 2 * SCALES), np.array([0.2, 1.0, 5.0])
    curve = aggregate(normal(0, SCALES), tilt(mixture, np.log(mass) + 0 * mixture.scores), 2.0)
    scores = np.linspace(-4, 4, 50)[:, None] * SCALES
    own, other = stats.norm(0, SCALES).cdf(scores), stats.norm(1, 2 * SCALES).cdf(scores)
    expected = (own + 2 * mass * other) / (1 + 2 * mass)
    np.testing.assert_allclose(expit(curve.at(scores)), expected, atol=5e-3)


def test_a_table_follows_a_skewed_law_and_holds_none_of_its_values():
    values = stats.gamma(2).rvs(4000, random_state=0)
    table, wanted = tabulate(values), np.array([0.01, 0.1, 0.5, 0.9, 0.99])
    found = curve_of_table(table, 1).inverse(logit(wanted)[:, None])[:, 0]
    np.testing.assert_allclose(logit(stats.gamma(2).cdf(found)), logit(wanted), atol=0.25)
    assert not np.isin(table, values).any()


def awkward_curve(rng, rows, unit, shift):
    """Of quantiles that tie and cross, aggregated with a wildly tilted second part."""

    def part():
        quantiles = shift + unit * rng.integers(-2, 3, (rows, len(PROBABILITIES))).astype(float)
        return curve_through(quantiles, unit)

    mixture = part()
    return aggregate(part(), tilt(mixture, rng.normal(0, 50, mixture.scores.shape)), 3.0)


@given(st.integers(0, 10**6), st.sampled_from([1e-9, 1.0, 1e12]))
def test_curve_rises_strictly_and_never_saturates(seed, unit):
    curve = awkward_curve(np.random.default_rng(seed), 4, unit, 0.0)
    far = np.logspace(-1, 12, 40)
    values = curve.at(unit * np.concatenate([-far[::-1], far])[:, None] * np.ones(4))
    assert np.isfinite(values).all()
    assert (np.diff(values, axis=0) > 0).all()


@given(
    st.integers(0, 10**6),
    st.sampled_from(["signed", "absolute", "outcome", "quantile"]),
    st.sampled_from([1e-6, 0.1, 1.0, 1e9]),
    st.sampled_from([0.0, 1e6]),
)
def test_no_outcome_is_rounded_out_of_its_own_interval(seed, name, unit, shift):
    rng, rows = np.random.default_rng(seed), 12
    y = unit * (shift + rng.integers(-3, 4, rows))
    values = unit * (shift + np.sort(rng.integers(-6, 7, (rows, 2)) / 3))
    predicted = Predictions(values if name == "quantile" else values[:, 0])
    rule = IntervalRule(INTERVAL_SCORES[name](), nonnegative=name == "signed" and seed % 2 == 1)
    localized = awkward_curve(rng, rows, unit, unit * shift * (name == "outcome"))
    for curve in [localized] if rule.two_sided else [localized, None]:
        conformity = rule.conformity(curve, y, predicted)
        bounds = rule.regions(curve, conformity, predicted)
        inside = (bounds[:, 0] <= y[:, None]) & (y[:, None] <= bounds[:, 1])
        assert inside[conformity[:, None] <= conformity].all()
