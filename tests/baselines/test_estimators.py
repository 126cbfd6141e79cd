"""Each baseline on its own guarantee. Bands of 3.3 standard errors give 0.1% false alarms."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from scipy.stats import norm
from sklearn.base import clone
from sklearn.linear_model import LinearRegression, LogisticRegression

import fedquantile as fq
from fedquantile import metrics
from fedquantile.baselines.thresholds import choose_ranks
from fedquantile.baselines.unweighted import FedCP, FedCPQQ
from fedquantile.baselines.weighted import CPhet, CPlab

OPEN = fq.Policy(allow_order_statistics=True)
ALL = [FedCP, FedCPQQ, CPlab, CPhet]


def calibrated(cp, fitting, calibration, sources):
    """Each argument is (X, y, predictions), or a list of them."""

    def summaries(**ratio):
        return [
            cp.summarize(X, y, site=f"s{k}", predictions=p, **ratio)
            for k, (X, y, p) in enumerate(sources)
        ]

    cp.fit(*fitting[:2], predictions=fitting[2], sources=summaries(), site="target")
    cp.conformalize(*calibration[:2], predictions=calibration[2])
    return cp.combine(summaries(ratio=cp.ratio_)) if hasattr(cp, "ratio_") else cp


def noise(rng, n, spread=1.0):
    return rng.standard_normal((n, 1)), spread * rng.standard_normal(n), np.zeros(n)


def assert_mean_between(values, low, high):
    margin = 3.3 * np.std(values, ddof=1) / np.sqrt(len(values))
    assert low - margin < np.mean(values) < high + margin


def test_fedcp_covers_the_mixture_of_sites_but_not_the_noisiest():
    rng, spreads, sizes = np.random.default_rng(0), np.array([3, 1, 0.5]), np.array([20, 40, 60])
    by_site = []
    for _ in range(100):
        own, *others = (noise(rng, *site) for site in zip(sizes, spreads, strict=True))
        threshold = calibrated(FedCP(policy=OPEN), own, own, others).thresholds_[0]
        by_site.append(2 * norm.cdf(threshold / spreads) - 1)
    assert_mean_between(np.average(by_site, axis=1, weights=sizes + 1), 0.9, 111 / 120)
    assert np.mean(by_site, axis=0)[0] < 0.7


def test_fedcp_qq_has_its_exact_coverage_on_identical_sites():
    rng, sizes, coverage = np.random.default_rng(1), (20, 25, 25), []
    for _ in range(120):
        own, *others = (noise(rng, n) for n in sizes)
        threshold = calibrated(FedCPQQ(policy=OPEN), own, own, others).thresholds_[0]
        coverage.append(2 * norm.cdf(threshold) - 1)
    exact = choose_ranks(sizes, 0.9).coverage
    assert exact >= 0.9
    assert_mean_between(coverage, exact, exact + 0.001)


def labelled(rng, n, shares=(0.1, 0.2, 0.7), shift=0.0):
    """The model, which all sites share, believes class 0 common."""
    y = rng.choice(3, n, p=shares)
    X = (y + shift + rng.standard_normal(n))[:, None]
    return X, y, softmax(-np.square(X - np.arange(3)) / 2 + [1.5, 0, -1], axis=1)


def label_shift(rng, n, source):
    return labelled(rng, n, (0.7, 0.2, 0.1)) if source else labelled(rng, n)


def class_and_column_shift(rng, n, source):
    return labelled(rng, n, (0.3, 0.3, 0.4), 0.5) if source else labelled(rng, n, shift=-0.5)


def outcome_shift(rng, n, source):
    y = rng.standard_normal(n) + (0 if source else 1.2)
    X = (y + rng.standard_normal(n))[:, None]
    return X, y, X[:, 0] / 2


def joint_shift(rng, n, source):
    x = rng.standard_normal(n) + (0 if source else 1.5)
    return x[:, None], x + rng.standard_normal(n), np.zeros(n)


@pytest.mark.parametrize(
    ("method", "law", "classes"),
    [
        (CPlab, label_shift, [0, 1, 2]),
        (CPlab, outcome_shift, None),
        (CPhet, class_and_column_shift, [0, 1, 2]),
        (CPhet, joint_shift, None),
    ],
)
def test_weights_restore_the_coverage_that_fedcp_loses_under_a_shift(method, law, classes):
    rng, found = np.random.default_rng(2), {method: [], FedCP: []}
    for _ in range(25):
        parts = law(rng, 600, False), law(rng, 150, False), [law(rng, 1500, True)]
        X, y, predictions = law(rng, 1000, False)
        for cls, coverage in found.items():
            cp = calibrated(cls(classes=classes, policy=OPEN), *parts)
            predict = cp.predict_set if classes else cp.predict_interval
            coverage.append(
                metrics.coverage(y, predict(X, predictions=predictions)[1], classes=classes)
            )
    # The new row's own weight adds at most one target row's share.
    assert_mean_between(found[method], 0.9, 0.9 + 1 / 151)
    assert np.mean(found[FedCP]) < 0.86


@pytest.mark.parametrize("method", ALL)
def test_alone_each_is_split_conformal_and_needs_no_opt_in(method):
    X, y = np.zeros((19, 1)), np.arange(1.0, 20)
    cp = method(confidence_level=[0.9, 0.5]).fit(X, y, predictions=0 * y)
    point, bounds = cp.conformalize(X, y, predictions=0 * y).predict_interval(
        X[:1], predictions=[2]
    )
    assert point.tolist() == [2]
    assert bounds[0] == pytest.approx(np.array([[-16, -8], [20, 12]]))
    with pytest.warns(fq.CalibrationWarning, match="too few"):
        cp.conformalize(X[:8], y[:8], predictions=np.zeros(8))
    assert np.isinf(cp.predict_interval(X[:1], predictions=[2])[1][0, :, 0]).all()


@pytest.mark.parametrize("method", ALL)
def test_frames_text_labels_and_sources_with_other_columns_and_classes(method):
    rng = np.random.default_rng(3)

    def site(n, labels=("a", "b", "c")):
        y = rng.choice(labels, n)
        x = np.searchsorted(["a", "b", "c"], y) + rng.standard_normal(n)
        return pd.DataFrame({"x": x, "ward": rng.choice(["p", "q"], n), "one": 1.0}), y, None

    class Model(LogisticRegression):
        def predict_proba(self, X):
            return super().predict_proba(X[["x"]])

    (X, y, _), (narrow, narrow_y, _) = site(300), site(100)
    cp = clone(method(Model().fit(X[["x"]], y), conformity_score="aps", policy=OPEN))
    sources = [site(100, ("b", "c")), (narrow[["ward", "x"]], narrow_y, None)]
    labels, sets = calibrated(cp, site(150), site(150), sources).predict_set(X)
    assert (set(labels), sets.shape) == ({"a", "b", "c"}, (300, 3, 1))
    assert 0.8 < metrics.coverage(y, sets, classes=cp.classes_) < 0.98
    assert (cp.predict_set(X.iloc[7:8])[1] == sets[7]).all()


@pytest.mark.parametrize("method", ALL)
def test_a_site_must_opt_in(method):
    X, y, predictions = noise(np.random.default_rng(0), 50)
    with pytest.raises(fq.PolicyError, match=r"'south'.*allow_order_statistics"):
        method().summarize(X, y, site="south", predictions=predictions)


def test_two_rounds_by_files_and_their_order(tmp_path):
    rng = np.random.default_rng(4)
    (X, y, _), (X_south, y_south, _) = noise(rng, 100), noise(rng, 100)
    cp = CPhet(LinearRegression().fit(*noise(rng, 30)[:2]), policy=OPEN)
    first, ratio, second = (tmp_path / name for name in ("first", "ratio", "second"))
    with pytest.raises(ValueError, match="Call fit"):
        cp.predict_interval(X)
    cp.summarize(X_south, y_south, site="south").save(first)
    own = cp.summarize(X, y, site="North")
    cp.fit(X[:50], y[:50], sources=[first, own], site="north").conformalize(X[50:], y[50:])
    with pytest.raises(ValueError, match="combine"):
        cp.predict_interval(X)
    with pytest.raises(fq.SummaryError, match="'south'"):
        cp.combine([first])
    cp.ratio_.save(ratio)
    cp.summarize(X_south, y_south, site="south", ratio=ratio).save(second)
    assert np.isfinite(cp.combine([second]).predict_interval(X)[1]).all()
    with pytest.raises(fq.SummaryError, match="present ratio_"):
        cp.conformalize(X[60:], y[60:]).combine([second])


def test_foreign_and_repeated_summaries_and_bad_arguments_are_refused():
    X, y, p = noise(np.random.default_rng(5), 50)
    cp = FedCP(policy=OPEN)
    south = cp.summarize(X, y, site="south", predictions=p)
    for message, call in {
        "more than one": lambda: cp.fit(X, y, sources=[south, south], site="t", predictions=p),
        "site is required": lambda: cp.fit(X, y, sources=[south], predictions=p),
        "another baseline": lambda: FedCPQQ().fit(X, y, sources=south, site="t", predictions=p),
        "no predictor": lambda: cp.fit(X, y),
        "conformity_score": lambda: FedCP(conformity_score="signed").fit(X, y, predictions=p),
        "missing in 50": lambda: cp.fit(X, y, predictions=p).conformalize(
            X, y + np.nan, predictions=p
        ),
    }.items():
        with pytest.raises(fq.InputError, match=message):
            call()


@pytest.mark.parametrize("method", ALL)
def test_a_study_gives_the_levels_and_bounds(method):
    rng = np.random.default_rng(6)
    study = fq.Study(
        outcome="y", columns=[fq.Column("x")], bounds=(0, np.inf), confidence_levels=(0.5, 0.8)
    )
    fitting, calibration, source = (
        (pd.DataFrame({"x": rng.random(60)}), rng.exponential(size=60), np.full(60, 0.1))
        for _ in range(3)
    )
    cp = calibrated(method(study=study, policy=OPEN), fitting, calibration, [source])
    bounds = cp.predict_interval(pd.DataFrame({"x": [np.nan, 1e30]}), predictions=[0.1, -1])[1]
    assert (bounds[:, 0] == 0).all()
    assert (np.isfinite(bounds[:, 1]) & (bounds[:, 1, :1] < bounds[:, 1, 1:])).all()
