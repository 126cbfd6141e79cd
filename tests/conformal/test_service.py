"""A predictor after its first day: updates, drift, copies, other levels and scikit-learn."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier, RandomForestRegressor
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import fedquantile as fq
from fedquantile import metrics
from fedquantile.errors import StepError

Regressor, Classifier = fq.PersonalizedConformalRegressor, fq.PersonalizedConformalClassifier


def draw(seed, n, shift=0.0, noise=1.0):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=["a", "b", "c"])
    return X, (shift + 2 * X.a + X.b**2 + noise * rng.normal(size=n)).rename("cost")


def graded(seed, n, shift=0.0):
    X, y = draw(seed, n, shift)
    return X, np.array(["low", "middle", "high"])[np.digitize(y, [0, 2])]


def covered(cp, X, y, **more):
    if isinstance(cp, Classifier):
        return metrics.coverage(y, cp.predict_set(X, **more)[1], classes=cp.classes_)[0]
    return metrics.coverage(y, cp.predict_interval(X, **more)[1])[0]


@pytest.fixture(scope="module")
def sources():
    return [Regressor().summarize(*draw(900 + j, 200, j / 2 - 1), site=f"s{j}") for j in range(5)]


def test_updates_without_drift_tighten_the_intervals_and_keep_the_guarantee():
    test, found = draw(999, 2000), []
    for seed in range(12):
        cp = Regressor().fit_conformalize(*draw(seed, 40))
        before = cp.score(*test)
        for batch in (1, 2):
            cp.update(*draw([seed, batch], 100))
        assert cp.n_fit_ == 240 and cp.guarantee_.startswith("Marginal, finite-sample")
        found.append([covered(cp, *test), cp.score(*test) / before])
    share, ratio = np.mean(found, axis=0)
    assert 0.875 < share < 0.925 and ratio < 0.8


@pytest.mark.parametrize("change", [{"shift": 5}, {"noise": 3}], ids=str)
@pytest.mark.parametrize("settings", [{}, {"method": "split"}, {"assurance": 0.6}], ids=str)
def test_updates_bring_coverage_back_after_a_change(change, settings):
    cp, test = Regressor(**settings).fit_conformalize(*draw(0, 500)), draw(9, 2000, **change)
    assert covered(cp, *test) < 0.6 and cp.monitor(*test).coverage_fell
    for batch in range(1, 5):
        cp.update(*draw(batch, 80, **change))
    best = Regressor(**settings).fit_conformalize(*draw(8, 320, **change))
    assert 0.84 < covered(cp, *test) < 0.97 and cp.score(*test) > 1.25 * best.score(*test)
    assert cp.guarantee_.startswith("The rows have drifted")


def test_a_drift_that_never_stops_is_covered_in_the_long_run():
    cp, shares = Regressor().fit_conformalize(*draw(0, 200)), []
    for week in range(1, 30):
        rows = draw(week, 100, shift=0.4 * week)
        shares.append(covered(cp, *rows))
        cp.update(*rows)
    assert 0.86 < np.mean(shares[5:]) < 0.94


def test_label_sets_follow_a_change():
    cp, test = Classifier().fit_conformalize(*graded(0, 400)), graded(9, 2000, 3)
    assert covered(cp, *test) < 0.7 and cp.monitor(*test).coverage_fell
    assert covered(cp.update(*graded(1, 200, 3)), *test) > 0.84


def test_an_update_keeps_groups_empty_cells_levels_and_censoring(tmp_path):
    def visits(seed):
        X, y = draw(seed, 120)
        X = X.assign(ward=np.resize(["east", None, f"new {seed}"], 120), c=X.c.mask(X.c > 1))
        return {"X": X, "y": np.exp(y / 4), "groups": 50 * seed + np.arange(120) // 2}

    for more in ({}, {"event": np.arange(120) % 5 > 0}):
        Regressor().fit_conformalize(**visits(0), **more).save(tmp_path / "p.json")
        cp = fq.load(tmp_path / "p.json").update(**visits(1), **more)
        assert cp.n_fit_ + cp.n_calibration_ == 240 and "calibration groups" in cp.guarantee_
        with pytest.raises(fq.InputError, match="groups="):
            cp.update(**visits(2) | {"groups": None}, **more)


def test_a_loaded_predictor_updates_as_the_original_does(sources, tmp_path):
    cp = Regressor().fit_conformalize(*draw(0, 30), sources=sources, site="t")
    cp.save(tmp_path / "p.json")
    pair = [one.update(*draw(1, 30)) for one in (cp, fq.load(tmp_path / "p.json"))]
    np.testing.assert_array_equal(*(one.predict_interval(draw(2, 9)[0])[1] for one in pair))
    assert pair[1].source_weights_.predictor_weight.sum() > 0.5


def test_old_rows_and_fewer_rows_are_refused_and_leave_the_predictor_as_it_was(tmp_path):
    X, y = draw(0, 200)
    Regressor().fit_conformalize(X[:120], y[:120]).save(tmp_path / "p.json")
    cp = fq.load(tmp_path / "p.json")
    before = cp.predict_interval(X)[1]
    for step, rows, words in [
        (cp.conformalize, slice(None), "repeat a fitting row"),
        (cp.conformalize, slice(180, None), "59 calibration rows by these 20. Call update"),
        (cp.update, slice(None), "since the last update"),
    ]:
        with pytest.raises(fq.InputError, match=words):
            step(X[rows], y[rows])
    np.testing.assert_array_equal(cp.predict_interval(X)[1], before)


@pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")
def test_no_sequence_of_calls_leaves_a_guarantee_that_does_not_hold(tmp_path):
    """Any call may be refused. Whatever still predicts must cover at the level that it claims."""
    test, path, gaps = draw(999, 1000), tmp_path / "p.json", []
    for seed in range(24):
        rng, seen = np.random.default_rng(seed), [draw([seed, 99], 150)]
        model = KNeighborsRegressor(1).fit(*draw(998, 200)) if seed % 2 else None
        cp = Regressor(model).fit_conformalize(*seen[0])
        for step in range(8):
            seen.append(draw([seed, step], 150))
            rows = [seen[-1], seen[0], map(pd.concat, zip(*seen, strict=True))][rng.integers(3)]
            call = rng.choice(["fit", "conformalize", "update", "load", "pickle", "level", "other"])
            try:
                if call == "load":
                    cp.save(path)
                    cp = fq.load(path, estimator=model)
                elif call == "pickle":
                    cp = pickle.loads(pickle.dumps(cp))
                elif call == "level":
                    cp.set_params(confidence_level=rng.choice([0.7, 0.8, 0.95]))
                elif call == "other":
                    cp.set_params(method=rng.choice(["split", "glcp"]).item())
                    cp.fit_conformalize(*seen[-1])
                else:
                    getattr(cp, call)(*rows)
                share = covered(cp, *test)
            except fq.FedQuantileError:
                continue
            (level,), n = cp.confidence_levels_, cp.n_calibration_
            assert level == np.ravel(cp.confidence_level or 0.9)[0]
            assert share > level - 4 * np.sqrt(level * (1 - level) * (1 / n + 1 / 1000))
            gaps.append(share - level)
    assert len(gaps) > 24 * 8 / 3 and np.mean(gaps) > -0.015


@pytest.mark.parametrize("n", [60, 2500])
def test_other_levels_come_from_the_same_rows(n, sources):
    cp = Regressor().fit_conformalize(*draw(0, n), sources=sources, site="t")
    X, y = draw(9, 3000)
    usual, both = cp.predict_interval(X)[1], cp.predict_interval(X, confidence_level=[0.5, 0.9])[1]
    np.testing.assert_allclose(both[:, :, 1:], usual)
    assert abs(metrics.coverage(y, both)[0] - 0.5) < 1.5 / np.sqrt(cp.n_calibration_)
    cp.set_params(confidence_level=0.5)
    np.testing.assert_allclose(cp.predict_interval(X)[1], both[:, :, :1])
    with pytest.raises(StepError, match="needs the site's rows"):
        copy.copy(cp).predict_interval(X, confidence_level=0.8)
    with pytest.raises(StepError, match="not fitted"):
        cp.set_params(method="split").predict(X)


def test_other_levels_of_label_sets_are_those_of_a_fit_at_both():
    (X, y), new = graded(0, 150), graded(1, 300)[0]
    both = Classifier(None, [0.7, 0.9]).fit_conformalize(X, y).predict_set(new)[1]
    asked = Classifier().fit_conformalize(X, y).predict_set(new, confidence_level=0.7)[1]
    np.testing.assert_array_equal(asked, both[:, :, :1])


@pytest.mark.parametrize("clone_of", [copy.copy, copy.deepcopy, lambda cp: cp])
@pytest.mark.parametrize(
    "cp",
    [
        Regressor(),
        Regressor(method="split"),
        Regressor(conformity_score="outcome"),
        Classifier(),
        fq.baselines.FedCP(),
        fq.baselines.CPlab(),
        fq.baselines.CPhet(),
    ],
    ids=repr,
)
def test_no_copy_holds_a_rows_value(cp, clone_of):
    (X, y), ours = draw(0, 200), isinstance(cp, Regressor | Classifier)
    more = {} if ours else {"predictions": np.zeros(200)}
    labels = graded(0, 200)[1] if isinstance(cp, Classifier) else y
    cp = clone(cp)
    if ours:
        cp.fit_conformalize(X, labels)
    else:
        cp.fit(X, y, **more).conformalize(X, y, **more)
    content = pickle.dumps(clone_of(cp))
    values = np.abs(np.r_[X.to_numpy().ravel(), y])
    for kind in ("<f8", ">f8"):
        assert not any(
            one.tobytes() in content for one in np.r_[values, -values].astype(kind)[:, None]
        )
    assert covered(pickle.loads(content), X, labels, **more) >= covered(cp, X, labels, **more)


def test_a_model_that_was_trained_again_is_refused(tmp_path):
    def frame(seed):
        X, y = draw(seed, 150)
        return X.assign(count=(X.c > 0).astype(int)), y

    model = RandomForestRegressor(10, random_state=0).fit(*frame(1))
    cp = Regressor(model).fit_conformalize(*frame(0))
    cp.save(tmp_path / "p.json")
    assert fq.load(tmp_path / "p.json", estimator=pickle.loads(pickle.dumps(model))).n_fit_ == 150
    model.fit(*frame(2))
    with pytest.raises(fq.InputError, match="another model"):
        fq.load(tmp_path / "p.json", estimator=model)
    with pytest.raises(fq.InputError, match="has changed"):
        cp.predict_interval(frame(3)[0])


@pytest.mark.parametrize("seed", [0, None])
def test_a_models_own_training_rows_are_refused_and_other_rows_are_not(seed):
    for cls, forest, rows in (
        (Regressor, RandomForestRegressor(60, random_state=seed), draw),
        (Classifier, RandomForestClassifier(60, random_state=0), graded),
    ):
        model = forest.fit(*rows(0, 200))
        with pytest.raises(fq.InputError, match="fitted on these very rows"):
            cls(model).fit_conformalize(*rows(0, 200))
        assert cls(model).fit_conformalize(*rows(1, 200)).n_fit_ == 200


def test_an_unfitted_model_is_cross_fitted_and_the_sources_help_it(sources, tmp_path):
    test, model, found = draw(999, 1000), KNeighborsRegressor(2), []
    for seed in range(12):
        pair = [
            Regressor(model).fit_conformalize(*draw(seed, 40), sources=lent, site="t")
            for lent in (sources, [])
        ]
        found.append([[covered(cp, *test), -cp.score(*test)] for cp in pair])
    shares, scores = np.mean(found, axis=0).T
    assert shares.min() > 0.87 and scores[0] < 0.8 * scores[1]
    cp = pair[0]
    assert (
        cp.n_fit_ == 40 and "cross-fitted" in cp.guarantee_ and not hasattr(model, "n_features_in_")
    )
    cp.save(tmp_path / "p.json")
    loaded = fq.load(tmp_path / "p.json", estimator=cp.estimator_)
    assert loaded.score(*test) == cp.score(*test)
    assert "cross-fitted" in loaded.update(*draw(50, 30)).guarantee_
    split = Regressor(model).fit_conformalize(*draw(0, 90), calibration_share=0.4)
    assert split.guarantee_.startswith("Marginal, finite-sample")


def test_an_unfitted_classifier_covers():
    cp = Classifier(LogisticRegression()).fit_conformalize(*graded(0, 400))
    assert 0.85 < covered(cp, *graded(1, 3000)) < 0.95


def test_sets_around_a_users_classifier_gain_from_the_sources():
    model, (X, y) = LogisticRegression().fit(*graded(500, 60)), graded(999, 1000)
    lent = [Classifier(model).summarize(*graded(600 + j, 300), site=f"s{j}") for j in range(3)]
    found = []
    for seed in range(10):
        ours = Classifier(model).fit_conformalize(*graded(seed, 60), sources=lent, site="t")
        split = Classifier(model, method="split").fit_conformalize(*graded(seed, 60))
        found.append([covered(ours, X, y), ours.score(X, y) / split.score(X, y)])
    share, ratio = np.mean(found, axis=0)
    assert share > 0.87 and ratio < 0.95
    np.testing.assert_array_equal(ours.predict_proba(X), model.predict_proba(X))


def test_a_site_without_rows_gets_marked_intervals_that_grow_into_guaranteed_ones(
    sources, tmp_path
):
    X, y = draw(0, 30)
    with pytest.warns(fq.CalibrationWarning, match="has 0 rows .* needs 10"):
        cp = Regressor().fit_conformalize(X[:0], y[:0], sources=sources, site="t")
    cp.save(tmp_path / "p.json")
    cp, test = fq.load(tmp_path / "p.json"), draw(9, 2000)
    assert 0.85 < np.mean([covered(cp, *draw(9, 2000, shift)) for shift in (-1, 0, 1)]) < 0.96
    assert np.isfinite(cp.predict_quantiles(X, [0.1, 0.9])).all() and not cp.monitor(*test).alarm
    first = cp.score(*test)
    for start in (0, 3, 6):
        with pytest.warns(fq.CalibrationWarning, match="NOT GUARANTEED"):
            cp.update(X[start : start + 3], y[start : start + 3])
        assert cp.guarantee_.startswith("NOT GUARANTEED") and cp.score(*test) > 1.3 * first
    assert cp.update(X[9:10], y[9:10]).guarantee_.startswith("Marginal, finite-sample")
    with pytest.raises(fq.InputError, match="has 3 rows with an outcome"):
        Regressor().fit_conformalize(X[:3], y[:3])


@pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")
def test_sources_that_differ_more_give_a_new_site_wider_intervals():
    X, widths = draw(0, 50)[0], []
    for spread in (0, 2):
        lent = [Regressor().summarize(*draw(j, 200, spread * j), site=f"s{j}") for j in range(4)]
        cp = Regressor().fit_conformalize(X, np.full(50, np.nan), sources=lent, site="t")
        widths.append(metrics.mean_size(cp.predict_interval(X)[1])[0])
    assert widths[1] > 2 * widths[0]
    lent = [Classifier().summarize(*graded(j, 200), site=f"s{j}") for j in range(4)]
    cp = Classifier().fit_conformalize(X[:0], [], sources=lent, site="t")
    assert 0.85 < covered(cp, *graded(9, 2000)) < 0.96 and "NOT GUARANTEED" in cp.guarantee_


def growth(seed, n):
    rng = np.random.default_rng(seed)
    age = rng.uniform(0, 18, n)
    median = 3.4 + 6 * (1 - np.exp(-2 * age)) + 1.7 * age + 28 / (1 + np.exp(6 - age / 2))
    return pd.DataFrame({"age": age}), median * np.exp(0.12 * rng.normal(size=n))


@pytest.mark.parametrize("planned", [False, True])
def test_infants_are_on_the_chart_too(planned, tmp_path):
    spline = "log(weight) ~ ns(log(age + 0.1), knots=[-0.5, 1, 2], boundary=[-2.3, 2.9])"
    models = {"chart": {"formula": spline}} if planned else {}
    study = fq.Study(outcome="weight", columns=[fq.Column("age")], models=models)
    (X, y), found = growth(99, 50_000), []
    for seed in range(6):
        Regressor(study=study).fit_conformalize(*growth(seed, 3000)).save(tmp_path / "p.json")
        cp = fq.load(tmp_path / "p.json")
        centiles, worst = cp.predict_cdf(X, y), metrics.worst_bands(y, cp.predict_interval(X)[1], X)
        found.append(
            [worst.coverage.min(), *(np.median(centiles[X.age < top]) for top in (0.2, 1))]
        )
    worst, newborn, infant = np.mean(found, axis=0)
    assert worst > 0.82 and abs(infant - 0.5) < 0.1
    # Some 20 fitting rows are under 0.2 years, which is too few to find that bend unaided.
    assert abs(newborn - 0.5) < (0.1 if planned else 0.2)


def test_the_plans_terms_serve_a_small_site():
    def rows(seed, n):
        X = draw(seed, n)[0]
        return X, 3 * X.a * X.b + np.random.default_rng([seed, 1]).normal(size=n)

    scores, columns = [], [fq.Column(name) for name in "abc"]
    for models in ({}, {"main": {"formula": "a * b"}}):
        cp = Regressor(study=fq.Study(outcome="y", columns=columns, models=models))
        scores.append(-cp.fit_conformalize(*rows(0, 100)).score(*rows(1, 2000)))
    assert scores[1] < 0.6 * scores[0]


def test_a_grid_search_and_a_pipeline():
    X, y = draw(0, 300)
    grid = {"estimator": [None, LinearRegression()]}
    search = GridSearchCV(Regressor(method="split"), grid, cv=2, error_score="raise").fit(X, y)
    assert search.best_params_ == {"estimator": None}
    pipeline = make_pipeline(StandardScaler(), Regressor()).fit(X, y)
    with pytest.raises(StepError, match=r"pipeline\[-1\].conformalize"):
        pipeline[-1].predict_interval(X)
    X, y = draw(1, 300)
    pipeline[-1].conformalize(pipeline[:-1].transform(X), y)
    assert -7 < pipeline.score(*draw(2, 500)) < -4
    with pytest.raises(fq.InputError, match="coverage_by"):
        Regressor().fit(X, y, sample_weight=np.ones(300))


EXPECTED_FAILURES = {
    "check_n_features_in_after_fitting": "It is refused, in words that name the remedy.",
    "check_fit2d_1sample": "It is refused, in words that name the remedy.",
    "check_estimators_empty_data_messages": "With no columns, the intervals are the outcome's own.",
    "check_supervised_y_2d": "One column is taken as y, without a warning.",
}


@pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize("cls", [Regressor, Classifier])
def test_scikit_learns_checks_pass(cls):
    results = check_estimator(cls(), expected_failed_checks=EXPECTED_FAILURES)
    assert {r["check_name"] for r in results if r["status"] == "xfail"} == set(EXPECTED_FAILURES)
