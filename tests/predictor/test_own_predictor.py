"""The library's own predictor, from summaries in to predictions out."""

import warnings
from functools import cache

import msgspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedquantile as fq
from fedquantile.data import splits as folds
from fedquantile.data.rows import make_rows
from fedquantile.data.table import as_table
from fedquantile.errors import FedQuantileWarning, InputError
from fedquantile.predictor import sources as borrowing_sources
from fedquantile.predictor.families import Limits
from fedquantile.predictor.fit import fit_predictor, median_part, summarize_predictor
from fedquantile.predictor.median import federated_model
from fedquantile.predictor.smooth import predict_smooth
from fedquantile.predictor.stack import MOST_SOURCES, Stack
from fedquantile.predictor.training import prepare
from fedquantile.release import codec
from fedquantile.release.door import Door
from fedquantile.release.policy import Policy
from fedquantile.release.screen import screen

CLASSES = ("high", "low", "middle")


def mean_of(X):
    return X.a + X.b**2 + np.sin(2 * X.c) + (X.kind == "u")


def rows(n, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "c"])
    X["kind"] = rng.choice(["u", "v", "w"], n)
    return X, (mean_of(X) + 0.3 * np.exp(X.a / 2) * rng.normal(size=n)).to_numpy()


def labels(y):
    return np.array(["low", "middle", "high"])[np.digitize(y, [0.5, 2])]


def summary_of(X, y, site, policy=None):
    task = "classification" if y.dtype.kind == "U" else "regression"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FedQuantileWarning)
        door = Door(make_rows(X, y, task=task), site=site, policy=policy or Policy())
    data = door.data
    part = summarize_predictor(data, classes=data.classes, seed=0)[0]
    return door.summarize(predictor=part, quantile=median_part(data))


def fit(X, y, sources=(), groups=None):
    classes = CLASSES if y.dtype.kind == "U" else ()
    y = np.searchsorted(CLASSES, y) if classes else y
    return fit_predictor(as_table(X), y, groups=groups, sources=sources, classes=classes, seed=0)


def predict(stack, X):
    return stack.predict(as_table(X, like=stack.columns))


@cache
def honest():
    return tuple(summary_of(*rows(200, seed), f"site {seed}") for seed in (1, 2, 3))


@cache
def borrowed():
    return fit(*rows(80, 0), honest())


NEW, TRUTH = rows(2500, 99)


def error(stack, truth=None):
    return np.abs(predict(stack, NEW).point - (mean_of(NEW) if truth is None else truth)).mean()


def test_twenty_rows_predict_far_better_with_sources():
    X, y = rows(20, 0)
    stack, _ = fit(X, y, honest())
    assert error(stack) < 0.5 * error(fit(X, y)[0])
    assert 0.7 < sum(stack.source_weights.values()) <= 1 + 1e-9


def test_the_level_and_shape_are_corrected_at_the_target():
    def bent(y):
        return 40 + 3 * np.tanh(y - 1)

    X, y = rows(150, 0)
    stack, _ = fit(X, bent(y), honest())
    truth = bent(mean_of(NEW))
    straight = msgspec.structs.replace(
        stack, point=msgspec.structs.replace(stack.point, shape=None)
    )
    assert error(stack, truth) < 0.95 * error(straight, truth)
    assert error(stack, truth) < 0.9 * error(fit(X, bent(y))[0], truth)


def test_the_scale_follows_the_errors_and_out_of_fold_errors_are_honest():
    stack, held_out = borrowed()
    new = predict(stack, NEW)
    errors = np.abs(TRUTH - new.point)
    assert np.corrcoef(np.log(new.scale), NEW.a)[0, 1] > 0.5
    assert new.scale.mean() == pytest.approx(errors.mean(), rel=0.3)
    assert np.abs(rows(80, 0)[1] - held_out.point).mean() == pytest.approx(errors.mean(), rel=0.3)


def test_sources_of_noise_or_other_units_get_no_weight_and_are_named():
    X, y = rows(200, 5)
    bad = [
        summary_of(X, np.random.default_rng(0).permutation(y), "noise"),
        summary_of(X, 1000 * y, "grams"),
        summary_of(X, y / 1000, "tonnes"),
        summary_of(X, -y, "reversed"),
    ]
    stack, _ = fit(*rows(80, 0), [*bad, *honest()])
    assert [stack.source_weights[summary.site] for summary in bad] == [0, 0, 0, 0]
    assert stack.suspect == ("noise", "grams", "tonnes")
    assert "other units" in stack.notes["grams"]
    assert error(stack, predict(borrowed()[0], NEW).point) < 1e-6
    assert fit(*rows(80, 0), bad)[0].point == fit(*rows(80, 0))[0].point


@pytest.mark.parametrize("spoil", [np.flip, lambda y: 1000 * y], ids=["noise", "units"])
@pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")
def test_useless_sources_leave_the_intervals_exactly_as_alone(spoil):
    cp, (X, y), sources = fq.PersonalizedConformalRegressor(), rows(90, 0), []
    for seed in (1, 2):
        theirs, outcome = rows(150, seed)
        theirs.loc[:20, "kind"] = "only there"
        sources.append(cp.summarize(theirs, spoil(outcome), site=f"source {seed}"))
    alone = cp.fit_conformalize(X, y).predict_interval(X)[1]
    cp.fit_conformalize(X, y, sources=sources, site="target")
    np.testing.assert_array_equal(cp.predict_interval(X)[1], alone)
    assert not cp.source_weights_[["predictor_weight", "score_weight"]].any().any()


def test_the_order_of_sources_and_the_units_of_a_federation_do_not_matter():
    assert fit(*rows(80, 0), honest()[::-1])[0].point == borrowed()[0].point

    def converted(X, y):
        return X.assign(a=1e9 * X.a + 2e9, b=1e-6 * X.b), 1e6 * y

    sources = [summary_of(*converted(*rows(200, seed)), f"site {seed}") for seed in (1, 2, 3)]
    stack, _ = fit(*converted(*rows(80, 0)), sources)
    new, old = predict(stack, converted(NEW, TRUTH)[0]), predict(borrowed()[0], NEW)
    np.testing.assert_allclose(new.point / 1e6, old.point, atol=1e-4)
    np.testing.assert_allclose(new.scale / 1e6, old.scale, rtol=1e-4)


@pytest.mark.parametrize("lacking", [[], ["b", "kind"]])
def test_a_row_has_the_same_bits_alone_in_a_batch_and_after_loading(lacking):
    X, y = rows(80, 0)
    stack = fit(X.drop(columns=lacking), y, honest())[0] if lacking else borrowed()[0]
    body = msgspec.json.decode(msgspec.json.encode(codec.to_body(stack)))
    loaded = msgspec.convert(body, Stack, dec_hook=codec._to_array)
    new = NEW.assign(c=NEW.c.where(NEW.index % 3 > 0))
    batch = predict(stack, new)
    assert stack.point.sources
    for row in [*range(12), 2499]:
        one = predict(loaded, new.iloc[[row]])
        assert (one.point[0], one.scale[0]) == (batch.point[row], batch.scale[row])
    numbers = np.array([v for v in _numbers(body) if isinstance(v, float)])
    assert not np.isin(numbers, np.append(X[["a", "b", "c"]], y)).any()


def _numbers(value):
    for item in value.values() if isinstance(value, dict) else value:
        yield from _numbers(item) if isinstance(item, dict | list) else [item]


def test_a_model_on_a_column_that_the_target_lacks_is_averaged_not_plugged_in():
    def site(n, seed):
        rng = np.random.default_rng(seed)
        X = pd.DataFrame(rng.uniform(-2, 2, size=(n, 1)), columns=["a"]).assign(
            b=rng.normal(size=n)
        )
        return X, (X.a * X.b**2 + 0.1 * rng.normal(size=n)).to_numpy()

    X, y = site(40, 0)
    summary = summary_of(*site(800, 1), "large")
    ready = prepare(
        as_table(X[["a"]]),
        y,
        columns=summary.columns[:1],
        groups=None,
        classes=0,
        limits=Limits(),
        seed=0,
    )
    trees = borrowing_sources.admit([summary], ready, ()).offers.scores[0, 2, 0]
    slope = np.polyfit(ready.problem.X[0], trees, 1)[0] * ready.link.spread
    assert ready.link.bend is None
    assert slope == pytest.approx(1, abs=0.25)  # at the mean of b it would be 0


def test_without_a_covariance_such_a_source_is_skipped_with_a_note():
    moments = msgspec.structs.replace(honest()[0].moments, covariance=None)
    blind = msgspec.structs.replace(honest()[0], moments=moments)
    X, y = rows(60, 0)
    stack, _ = fit(X.drop(columns="c"), y, [blind])
    assert stack.source_weights == {"site 1": 0}
    assert "'c', which this site lacks" in stack.notes["site 1"]
    assert stack.suspect == ("site 1",)
    helped, _ = fit(X.drop(columns="c"), y, [blind, honest()[1]])
    assert "averaged over 'c'" in helped.notes["site 1"]


def test_the_federated_median_regression_is_a_candidate_on_the_targets_scale():
    def site(n, seed):
        X = rows(n, seed)[0]
        return X, (3 * X.a - X.b + 2 * (X.kind == "w")).to_numpy() + rows(n, seed + 50)[0].a / 10

    sources = [
        summary_of(X, y.to_numpy(), f"{k}") for k, (X, y) in enumerate([site(60, 1), site(60, 2)])
    ]
    X, y = site(30, 0)
    table = as_table(X)
    options = {"groups": None, "classes": 0, "limits": Limits(), "seed": 0}
    ready = prepare(table, y.to_numpy(), columns=table.columns, **options)
    scores = predict_smooth(federated_model(sources, ready), ready.problem.X)[0]
    assert np.std(y - scores * ready.link.spread) < 0.15


def test_awkward_rows_get_finite_predictions_and_wider_scales():
    stack, _ = borrowed()
    base = {"a": 0.5, "b": 0.2, "c": 0.1, "kind": "u"}
    changes = [{}, {"a": np.nan}, {"kind": "new"}, {"b": 1e300}, {"a": -1e12}, dict.fromkeys(base)]
    new = predict(stack, pd.DataFrame([base | change for change in changes]))
    assert (np.abs(new.point) < 200).all()
    assert (new.scale[1:] > new.scale[0]).all()
    assert np.isfinite(new.scale).all()
    assert predict(stack, NEW.iloc[:0]).point.shape == (0,)


def test_a_skewed_outcome_is_predicted_near_its_median_despite_an_outlier():
    def site(n, seed):
        X = rows(n, seed)[0]
        return X, np.exp(5 + X.a.to_numpy() + 0.5 * np.random.default_rng(-seed + 9).normal(size=n))

    X, y = site(200, 0)
    y[0] = 1e12
    new = predict(fit(X, y)[0], NEW)
    assert np.median(np.abs(new.point / np.exp(5 + NEW.a) - 1)) < 0.2
    assert np.corrcoef(np.log(new.scale), NEW.a)[0, 1] > 0.9


def test_groups_are_held_out_together():
    X = rows(30, 0)[0].loc[np.repeat(range(30), 4)]
    y = np.repeat(np.random.default_rng(1).normal(size=30), 4)
    apart, together = fit(X, y)[1], fit(X, y, groups=np.repeat(range(30), 4))[1]
    assert np.std(y - apart.point) < 0.6 * y.std() < 0.9 * y.std() < np.std(y - together.point)


def test_classes_that_a_source_or_the_target_lacks_are_still_predicted():
    sources = []
    for seed, lacking in enumerate(["high", "low", None], start=1):
        X, y = rows(250, seed)
        kept = labels(y) != lacking
        sources.append(summary_of(X[kept], labels(y)[kept], f"site {seed}"))
    X, y = rows(40, 0)
    truth = np.searchsorted(CLASSES, labels(TRUTH))

    def loss(stack):
        return -np.log(predict(stack, NEW).point[np.arange(len(truth)), truth]).mean()

    stack, held_out = fit(X, labels(y), sources)
    assert loss(stack) < 0.85 * loss(fit(X, labels(y))[0]) < 0.85 * np.log(3)
    np.testing.assert_allclose(held_out.point.sum(axis=1), 1)
    np.testing.assert_array_equal(
        predict(stack, NEW.iloc[[7]]).point[0], predict(stack, NEW).point[7]
    )
    without = labels(y) != "high"
    assert (predict(fit(X[without], labels(y)[without], sources)[0], NEW).point > 0).all()


@pytest.mark.parametrize("policy", [Policy.strict(), Policy(max_parameters_per_row=0.05)])
def test_a_stricter_policy_is_obeyed(policy):
    summary = summary_of(*rows(150, 1), "north", policy)
    part = summary.predictor
    assert (part.trees is not None) == policy.allow_trees
    for model in filter(None, [*part.models, part.scale]):
        assert model.degrees_of_freedom <= policy.max_parameters_per_row * 150


def test_a_site_with_more_columns_than_its_budget_lends_shrunk_models_and_no_median():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(24, 30))
    summary = summary_of(X, X[:, 0] + X[:, 1], "small")
    assert summary.quantile is None
    assert summary.predictor.linear.degrees_of_freedom <= 0.33 * 24


def test_many_sources_are_pruned(monkeypatch):
    monkeypatch.setattr(borrowing_sources, "_MOST_SCORES", 2000)
    copies = [msgspec.structs.replace(honest()[k % 3], site=f"copy {k}") for k in range(60)]
    stack, _ = fit(*rows(50, 0), copies)
    assert 0 < len(stack.point.sources) <= MOST_SOURCES
    assert len(stack.source_weights) == 60


def test_a_large_site_learns_from_a_sample_that_obeys_the_cell_rule(monkeypatch):
    monkeypatch.setattr(folds, "MOST_ROWS", 200)
    X, y = rows(6000, 0)
    X.loc[:29, "kind"] = "rare"
    data = screen(make_rows(X, y), site="large", policy=Policy())
    part, held_out = summarize_predictor(data, classes=(), seed=0)
    assert np.abs(held_out.point - mean_of(X)).mean() < 0.35
    assert not 0 < part.linear.basis.centre[3] * 200 < 2.9


@settings(max_examples=12)
@given(st.integers(2, 30), st.integers(0, 10**6), st.sampled_from(["flat", "zeros", "one class"]))
def test_degenerate_targets_still_get_finite_predictions(n, seed, kind):
    X, y = rows(n, seed)
    X = X.assign(b=7.0, kind=[f"id {j}" for j in range(n)]).mask(rows(n, seed + 1)[0].a > 1, axis=0)
    y = {"flat": np.full(n, 3.0), "zeros": np.where(y > 2, y, 0), "one class": np.full(n, "low")}
    stack, held_out = fit(X, y[kind], honest()[:1])
    for result in (held_out, predict(stack, NEW.iloc[:20])):
        assert np.isfinite(result.point).all()
        assert result.scale is None or (np.isfinite(result.scale) & (result.scale > 0)).all()


def test_one_row_is_refused():
    with pytest.raises(InputError, match="at least 2 fitting rows"):
        fit(*rows(1, 0))
