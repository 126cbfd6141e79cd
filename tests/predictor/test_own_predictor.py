"""The library's own predictor, from summaries in to predictions out."""

from functools import cache

import msgspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedquantile as fq
from fedquantile.conformal.predictors.sources import MOST_SOURCES
from fedquantile.tables import splits

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.UnitsWarning")
CLASSES = ["high", "low", "middle"]


def mean_of(X):
    return X.a + X.b**2 + np.sin(2 * X.c) + (X.kind == "u")


def rows(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "c"])
    X["kind"] = rng.choice(["u", "v", "w"], n)
    return X, (mean_of(X) + 0.3 * np.exp(X.a / 2) * rng.normal(size=n)).to_numpy()


def labels(y):
    return np.array(["low", "middle", "high"])[np.digitize(y, [0.5, 2])]


def estimator(y, **settings):
    if y.dtype.kind == "U":
        return fq.PersonalizedConformalClassifier(classes=CLASSES, **settings)
    return fq.PersonalizedConformalRegressor(**settings)


def summary_of(X, y, site, **settings):
    return estimator(y, **settings).summarize(X, y, site=site)


def fit(X, y, sources=(), **more):
    return estimator(y).fit_conformalize(X, y, sources=list(sources), site="target", **more)


@cache
def honest():
    return tuple(summary_of(*rows(200, seed), f"site {seed}") for seed in (1, 2, 3))


NEW, TRUTH = rows(1500, 99)


def error(cp):
    return np.abs(cp.predict(NEW) - mean_of(NEW)).mean()


def widths(cp, X=NEW):
    return np.diff(cp.predict_interval(X)[1][:, :, 0])[:, 0]


def test_twenty_rows_predict_far_better_with_sources():
    cp = fit(*rows(20, 0), honest())
    assert error(cp) < 0.5 * error(fit(*rows(20, 0)))
    assert 0.7 < cp.source_weights_.predictor_weight.sum() <= 1 + 1e-9
    assert (cp.n_fit_, cp.n_calibration_) == (20, 19)


def test_the_level_and_slope_are_corrected_at_the_target():
    X, y = rows(80, 0)
    found = fit(X, 1 + 1.4 * y, honest()).predict(NEW)
    assert np.polyfit(fit(X, y, honest()).predict(NEW), found, 1) == pytest.approx(
        [1.4, 1], abs=0.2
    )


def test_the_width_follows_the_errors():
    cp = fit(*rows(80, 0), honest())
    assert np.median(widths(cp, NEW.assign(a=1.0)) / widths(cp, NEW.assign(a=-1.0))) > 1.25


def test_sources_of_noise_or_other_units_get_no_weight_and_are_named():
    X, y = rows(200, 5)
    spoilt = {"noise": np.flip(y), "grams": 1000 * y, "tonnes": y / 1000}
    bad = [summary_of(X, outcome, site) for site, outcome in spoilt.items()]
    with pytest.warns(fq.SourceWarning, match="'grams', because .*units.*'tonnes'.*'noise'"):
        cp = fit(*rows(80, 0), [*bad, *honest()])
    assert not cp.source_weights_.set_index("source").predictor_weight[list(spoilt)].any()
    assert error(cp) < 0.7 * error(fit(*rows(80, 0)))


@pytest.mark.parametrize("spoil", [np.flip, lambda y: 1000 * y], ids=["noise", "units"])
@pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")
def test_useless_sources_leave_the_intervals_exactly_as_alone(spoil):
    (X, y), sources = rows(90, 0), []
    for seed in (1, 2):
        theirs, outcome = rows(150, seed)
        theirs.loc[:20, "kind"] = "only there"
        sources.append(summary_of(theirs, spoil(outcome), f"source {seed}"))
    cp = fit(X, y, sources)
    np.testing.assert_array_equal(cp.predict_interval(X)[1], fit(X, y).predict_interval(X)[1])
    assert not cp.source_weights_[["predictor_weight", "score_weight"]].any().any()


def test_the_order_of_sources_and_the_units_of_a_federation_do_not_matter():
    expected = fit(*rows(80, 0), honest()).predict_interval(NEW)[1]
    np.testing.assert_array_equal(
        fit(*rows(80, 0), honest()[::-1]).predict_interval(NEW)[1], expected
    )

    def converted(X, y):
        return X.assign(a=1e9 * X.a + 2e9, b=1e-6 * X.b), 1e6 * y

    sources = [summary_of(*converted(*rows(200, seed)), f"site {seed}") for seed in (1, 2, 3)]
    found = fit(*converted(*rows(80, 0)), sources).predict_interval(converted(NEW, TRUTH)[0])[1]
    # In other units the sources' noise is another.
    assert np.abs(found / 1e6 - expected).mean() < 0.1 * np.diff(expected, axis=1).mean()


def test_a_column_that_only_the_target_has_is_learnt():
    def site(n, seed):
        X, y = rows(n, seed)
        X["d"] = rows(n, seed + 50)[0].a
        return X, y + 2 * X.d.to_numpy()

    theirs = [site(300, seed) for seed in (1, 2, 3)]
    sources = [summary_of(X.drop(columns="d"), y, f"{j}") for j, (X, y) in enumerate(theirs)]
    cp = fit(*site(120, 0), sources)
    effect = cp.predict(NEW.assign(d=1.0)) - cp.predict(NEW.assign(d=0.0))
    assert effect.mean() == pytest.approx(2, abs=0.4)


def test_sources_still_help_a_target_that_lacks_a_column():
    X, y = rows(30, 0)
    X = X.drop(columns="c")
    assert error(fit(X, y, honest())) < 0.8 * error(fit(X, y))


def test_awkward_rows_get_finite_and_wider_intervals():
    base = {"a": 0.5, "b": 0.2, "c": 0.1, "kind": "u"}
    changes = [{}, {"a": np.nan}, {"b": 1e300}, {"a": 1e12}, dict.fromkeys(base)]
    found = widths(fit(*rows(80, 0), honest()), pd.DataFrame([base | one for one in changes]))
    assert (found[1:] > found[0]).all() and found.max() < 500


def test_an_empty_level_is_predicted_as_the_mean_of_the_levels():
    cp = fit(*rows(80, 0), honest())
    assert cp.predict(NEW.assign(kind=None)).mean() == pytest.approx(
        cp.predict(NEW).mean(), abs=0.1
    )


def test_sources_of_another_law_cost_little():
    X, y = rows(120, 0)
    swapped = {"a": "b", "b": "c", "c": "a"}
    fits = fit(X.rename(columns=swapped), y, honest()), fit(X.rename(columns=swapped), y)
    bounds = [cp.predict_interval(NEW.rename(columns=swapped))[1] for cp in fits]
    assert fits[0].n_calibration_ == fits[1].n_calibration_
    assert np.divide(*(fq.metrics.interval_score(TRUTH, one, 0.9) for one in bounds)) < 1.1


def test_a_skewed_outcome_is_predicted_near_its_median_despite_an_outlier():
    X = rows(200, 0)[0]
    y = np.exp(5 + X.a.to_numpy() + 0.5 * np.random.default_rng(9).normal(size=200))
    y[0] = 1e12
    cp = fit(X, y)
    assert np.median(np.abs(cp.predict(NEW) / np.exp(5 + NEW.a) - 1)) < 0.2
    assert np.corrcoef(np.log(widths(cp)), NEW.a)[0, 1] > 0.9


def test_groups_are_held_out_together():
    X = rows(30, 0)[0].loc[np.repeat(range(30), 4)].reset_index(drop=True)
    y = np.repeat(np.random.default_rng(1).normal(size=30), 4)
    apart = estimator(y).fit(X, y, groups=range(120)).borrowing_report().alone
    together = estimator(y).fit(X, y, groups=np.repeat(range(30), 4)).borrowing_report().alone
    assert apart < 0.8 * together


def test_classes_that_a_source_or_the_target_lacks_are_still_predicted():
    sources = []
    for seed, lacking in enumerate(["high", "low", None], start=1):
        X, y = rows(250, seed)
        kept = labels(y) != lacking
        sources.append(summary_of(X[kept], labels(y)[kept], f"site {seed}"))
    X, y = rows(40, 0)

    def loss(cp):
        return -np.log(cp.predict_proba(NEW)[labels(TRUTH)[:, None] == cp.classes_]).mean()

    cp = fit(X, labels(y), sources)
    assert loss(cp) < 0.85 * loss(fit(X, labels(y))) < 0.9 * np.log(3)
    np.testing.assert_allclose(cp.predict_proba(NEW).sum(axis=1), 1)
    np.testing.assert_array_equal(cp.predict_proba(NEW.iloc[[7]])[0], cp.predict_proba(NEW)[7])
    without = labels(y) != "high"
    assert (fit(X[without], labels(y)[without], sources).predict_proba(NEW) > 0).all()


@pytest.mark.parametrize("policy", [fq.Policy.strict(), fq.Policy(max_parameters_per_row=0.05)])
def test_a_stricter_policy_is_obeyed(policy):
    part = summary_of(*rows(150, 1), "north", policy=policy).predictor
    assert (part.trees is not None) == policy.allow_trees
    for model in filter(None, [*part.models, part.scale]):
        assert model.degrees_of_freedom <= policy.max_parameters_per_row * 150


def test_a_site_with_more_columns_than_its_budget_lends_shrunk_models():
    X = np.random.default_rng(0).normal(size=(24, 30))
    summary = summary_of(X, X[:, 0] + X[:, 1], "small")
    assert summary.predictor.smooth.degrees_of_freedom <= 0.33 * 24


def test_many_sources_are_pruned():
    def copy(k):
        one = honest()[k % 3]
        moments = msgspec.structs.replace(one.moments, mean=one.moments.mean + k * 1e-9)
        return msgspec.structs.replace(one, site=f"copy {k}", moments=moments)

    weights = fit(*rows(50, 0), map(copy, range(60))).source_weights_.predictor_weight
    assert len(weights) == 60 and 0 < np.count_nonzero(weights) <= MOST_SOURCES


def test_a_large_site_learns_from_a_sample_that_obeys_the_cell_rule(monkeypatch):
    monkeypatch.setattr(splits, "MOST_ROWS", 200)
    X, y = rows(6000, 0)
    X.loc[:29, "kind"] = "rare"
    summary = summary_of(X, y, "large")
    assert error(fit(*rows(40, 1), [summary])) < 0.45
    assert not 0 < summary.predictor.smooth.basis.centre[3] * 200 < 2.9


@settings(max_examples=15)
@given(st.integers(8, 70), st.integers(0, 10**6), st.sampled_from(["flat", "zeros", "one class"]))
@pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")
def test_degenerate_targets_still_get_finite_predictions(n, seed, kind):
    X, y = rows(n, seed)
    X = X.assign(b=7.0, kind=[f"id {j}" for j in range(n)]).mask(rows(n, seed + 1)[0].a > 1, axis=0)
    y = {"flat": np.full(n, 3.0), "zeros": np.where(y > 2, y, 0), "one class": np.full(n, "low")}
    cp = fit(X, y[kind], () if kind == "one class" else honest()[:1])
    predict = cp.predict_proba if kind == "one class" else cp.predict
    assert np.isfinite(predict(NEW.iloc[:20])).all()
    assert np.isfinite(cp.borrowing_report().gain)


@pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")
def test_a_source_with_a_single_class_is_summarized_and_does_no_harm(tmp_path):
    summary_of(rows(200, 5)[0], np.full(200, "low"), "no cases").save(tmp_path / "s.json")
    X, y = rows(150, 6)
    sizes = [
        fit(X, labels(y), sources).predict_set(NEW)[1].sum(axis=1).mean()
        for sources in ([tmp_path / "s.json"], [])
    ]
    assert fq.load(tmp_path / "s.json").predictor is None
    assert sizes[0] < 1.1 * sizes[1]


def test_sources_of_a_skewed_outcome_in_other_units_are_not_used_by_a_small_target():
    def site(n, seed, unit=1):
        X = rows(n, seed)[0]
        return X, unit * np.exp(X.a / 2 + np.random.default_rng(seed).normal(0, 0.5, n)).to_numpy()

    sources = [summary_of(*site(200, seed, 1000), f"site {seed}") for seed in (1, 2, 3)]
    with pytest.warns(fq.FedQuantileWarning, match="other units"):
        found = fit(*site(30, 0), sources).predict_interval(NEW)[1]
    np.testing.assert_allclose(found, fit(*site(30, 0)).predict_interval(NEW)[1])


def test_sources_lend_the_whole_of_an_interaction():
    rng = np.random.default_rng(0)

    def site(n):
        X = pd.DataFrame({"a": rng.choice([-1.0, 1.0], n), "b": rng.choice([-1.0, 1.0], n)})
        return X, (2 * X.a + X.b + X.a * X.b).to_numpy() + 0.5 * rng.normal(size=n)

    cp = fq.PersonalizedConformalRegressor()
    lent = [cp.summarize(*site(300), site=str(j)) for j in range(4)]
    with pytest.warns(fq.CalibrationWarning, match="NOT GUARANTEED"):
        cp.fit_conformalize(*site(0), sources=lent, site="new")
    X = site(500)[0]
    assert np.abs(cp.predict(X) - (2 * X.a + X.b + X.a * X.b)).max() < 0.2
