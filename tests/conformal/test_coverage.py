"""Coverage against exact probabilities. Each check has a false-alarm rate of 1 in 10,000."""

import warnings

import numpy as np
import pytest
from scipy import stats

import fedquantile as fq
from fedquantile.conformal.kernel import NadarayaWatson

Z = stats.norm.isf(0.5e-4)
N, LEVEL, REPEATS = 14, 0.7, 120
EXACT = 11 / 15  # ⌈0.7 · 15⌉ / 15; the neighbouring ranks are 6 standard errors away


def spread(X):
    return np.exp(0.7 * X[:, 1])


def draw(rng, n, sign=1.0):
    X = rng.normal(size=(n, 2))
    return X, X[:, 0] + spread(X) ** sign * rng.normal(size=n)


def guess(X, score=None):
    return X[:, :1] + [-1.0, 1.0] if score == "quantile" else 0.8 * X[:, 0]


def chance(bounds, X):
    return np.diff(stats.norm(X[:, :1], spread(X)[:, None]).cdf(bounds[:, :, 0]))[:, 0]


def assert_mean(values, expected, exact=True):
    excess = (np.mean(values) - expected) / stats.sem(values)
    assert excess > -Z and (excess < Z or not exact)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "split"},
        {"method": "split", "conformity_score": "signed"},
        {"conformity_score": "absolute"},
        {"conformity_score": "outcome"},
        {"method": "glcp", "conformity_score": "quantile"},
        {"distribution": NadarayaWatson()},
    ],
    ids=str,
)
def test_coverage_is_the_rank_over_n_plus_one_with_misleading_sources(settings):
    rng, score = np.random.default_rng(0), settings.get("conformity_score")
    cp = fq.PersonalizedConformalRegressor(confidence_level=LEVEL, **settings)
    X, y = draw(rng, 200, sign=-1)
    source = cp.summarize(X, y, site="reversed", predictions=guess(X, score))
    X, y = draw(rng, 40)
    cp.fit(X, y, sources=[source], site="target", predictions=guess(X, score))
    coverages = []
    for _ in range(REPEATS):
        (X, y), (new, _) = draw(rng, N), draw(rng, 100)
        cp.conformalize(X, y, predictions=guess(X, score))
        bounds = cp.predict_interval(new, predictions=guess(new, score))[1]
        coverages.append(chance(bounds, new).mean())
    assert_mean(coverages, EXACT)


def test_own_summary_among_the_sources_changes_nothing():
    rng, cp = np.random.default_rng(1), fq.PersonalizedConformalRegressor()
    (X, y), other = draw(rng, 90), cp.summarize(*draw(rng, 90), site="south")
    own = cp.summarize(X, y, site="North")
    without = cp.fit_conformalize(X, y, sources=[other], site="north").predict_interval(X)
    cp.fit_conformalize(X, y, sources=[own, other], site="north")
    np.testing.assert_array_equal(cp.predict_interval(X)[1], without[1])
    assert "own summary" in cp.source_weights_.set_index("source").note["North"]


def test_each_row_left_out_in_turn_is_covered_exactly_rank_times():
    """The guarantee itself, with no simulation error, around the library's own predictor."""
    rng, cp = np.random.default_rng(2), fq.PersonalizedConformalRegressor(confidence_level=LEVEL)
    cp.fit(*draw(rng, 20), sources=[cp.summarize(*draw(rng, 100), site="a")], site="b")
    (X, y), hits = draw(rng, N + 1), 0
    for out in np.eye(N + 1, dtype=bool):
        lower, upper = cp.conformalize(X[~out], y[~out]).predict_interval(X[out])[1][0, :, 0]
        hits += lower <= y[out][0] <= upper
    assert hits == 11


@pytest.mark.parametrize("method", ["split", "glcp", "pfcp"])
@pytest.mark.parametrize("score", ["signed", "absolute", "outcome"])
def test_tied_counts_are_covered_no_less(method, score):
    rng = np.random.default_rng(3)
    X = rng.integers(0, 2, (165, 1)).astype(float)
    y, p = rng.poisson(0.3 + X[:, 0]) / 10, 0.03 + X[:, 0] / 10
    cp = fq.PersonalizedConformalRegressor(None, LEVEL, method, conformity_score=score)
    source = cp.summarize(X[65:], y[65:], site="a", predictions=p[65:])
    cp.fit(X[15:65], y[15:65], sources=[source], site="b", predictions=p[15:65])
    X, y, p, hits = X[:15], y[:15], p[:15], 0
    for out in np.eye(15, dtype=bool):
        cp.conformalize(X[~out], y[~out], predictions=p[~out])
        lower, upper = cp.predict_interval(X[out], predictions=p[out])[1][0, :, 0]
        hits += lower <= y[out][0] <= upper
    assert hits >= 11


def test_a_row_of_a_new_group_is_covered_when_large_groups_are_easy():
    rng, coverages = np.random.default_rng(4), []
    cp = fq.PersonalizedConformalRegressor(None, 0.8, "split")
    cp.fit(np.zeros((1, 1)), [0.0], predictions=[0.0])
    for _ in range(60):
        large = rng.random(30) < 0.5
        groups = np.repeat(np.arange(30), np.where(large, 20, 1))
        y = rng.normal(0, np.where(large, 0.1, 1.0)[groups])
        cp.conformalize(y[:, None], y, predictions=0 * y, groups=groups)
        limit = cp.predict_interval([[0.0]], predictions=[0.0])[1][0, 1, 0]
        coverages.append(np.mean(2 * stats.norm.cdf(limit / np.array([0.1, 1.0])) - 1))
    assert_mean(coverages, 0.8, exact=False)
    assert np.mean(coverages) < 0.87
    assert "row of a new group" in cp.guarantee_


def test_borrowing_improves_conditional_coverage_and_the_interval_score():
    rng, errors, scores = np.random.default_rng(5), {}, {}
    cp = fq.PersonalizedConformalRegressor()
    sites = {site: draw(rng, 300) for site in "abcd"}
    sources = [cp.summarize(X, y, site=s, predictions=X[:, 0]) for s, (X, y) in sites.items()]
    new, outcomes = draw(rng, 3000)
    for _ in range(6):
        X, y = draw(rng, 130)
        for method in ("split", "glcp", "pfcp"):
            cp.set_params(method=method)
            cp.fit(X[:30], y[:30], sources=sources, site="t", predictions=X[:30, 0])
            cp.conformalize(X[30:], y[30:], predictions=X[30:, 0])
            bounds = cp.predict_interval(new, predictions=new[:, 0])[1]
            errors.setdefault(method, []).append(np.abs(chance(bounds, new) - 0.9).mean())
            scores.setdefault(method, []).append(fq.metrics.interval_score(outcomes, bounds, 0.9))
    assert np.mean(errors["pfcp"]) < min(0.5 * np.mean(errors["split"]), np.mean(errors["glcp"]))
    assert np.mean(scores["pfcp"]) < min(0.8 * np.mean(scores["split"]), np.mean(scores["glcp"]))


@pytest.mark.parametrize("method", ["split", "glcp", "pfcp"])
@pytest.mark.parametrize("score", ["lac", "aps"])
@pytest.mark.parametrize("tied", [False, True])
def test_label_sets_cover_each_row_left_out(method, score, tied):
    rng = np.random.default_rng(6)
    X = rng.normal(size=(230, 4))
    p = np.exp(X) / np.exp(X).sum(axis=1, keepdims=True)
    y = (rng.random((230, 1)) > p.cumsum(axis=1)).sum(axis=1)
    if tied:
        p = np.eye(4)[p.argmax(axis=1)]
    cp = fq.PersonalizedConformalClassifier(
        None, 0.8, method, conformity_score=score, classes=range(4)
    )
    source = cp.summarize(X[90:], y[90:], site="a", predictions=p[90:])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fq.SourceWarning)
        cp.fit(X[20:90], y[20:90], sources=[source], site="b", predictions=p[20:90])
    X, y, p, hits = X[:20], y[:20], p[:20], 0
    for out in np.eye(20, dtype=bool):
        cp.conformalize(X[~out], y[~out], predictions=p[~out])
        hits += cp.predict_set(X[out], predictions=p[out])[1][0, y[out][0], 0]
    assert hits >= 16 if tied else hits == 16
