import json
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

import fedquantile as fq
from fedquantile import PersonalizedConformalRegressor as Regressor
from fedquantile.conformal.kernel import NadarayaWatson
from fedquantile.conformal.settings import settings_of
from fedquantile.tables.rows import make_rows


def site(seed, n=150):
    """X, y and good predictions. The noise is skewed, and grows with the dose."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.normal(50, 10, n),
            "dose": rng.normal(size=n),
            "ward": rng.choice(["east", "west", "north"], n),
        }
    )
    mean = X.age.to_numpy() / 2 + 2 * (X.ward == "east").to_numpy()
    return X, mean + np.exp(X.dose.to_numpy() / 2) * (rng.gamma(2, size=n) - 2), mean


def summary_of(seed, name=None, **settings):
    X, y, p = site(seed)
    return Regressor(**settings).summarize(X, y, site=name or f"s{seed}", predictions=p)


@pytest.fixture(scope="module")
def sources():
    return [summary_of(seed) for seed in (1, 2, 3)]


def calibrated(sources=None, **settings):
    X, y, p = site(0)
    return Regressor(**settings).fit_conformalize(X, y, sources=sources, site="t", predictions=p)


def bounds_of(cp, n=40):
    X, _, p = site(9, n)
    return cp.predict_interval(X, predictions=p if cp.uses_ == "predictions" else None)[1]


@pytest.mark.parametrize(("n", "level", "rank"), [(9, 0.9, 9), (19, 0.95, 19), (99, 0.07, 7)])
def test_split_is_the_ranked_absolute_residual(n, level, rank):
    X, y, p = site(0, n)
    cp = Regressor(None, level, "split").fit_conformalize(X, y, predictions=p)
    point, bounds = cp.predict_interval(X, predictions=p)
    np.testing.assert_array_equal(point, p)
    width = np.sort(np.abs(y - p))[rank - 1]
    np.testing.assert_allclose(bounds[:, :, 0], p[:, None] + [-width, width], rtol=1e-14)


def test_too_few_calibration_rows_give_the_whole_line(sources):
    X, y, p = site(0)
    cp = Regressor(None, [0.9, 0.5]).fit(X, y, sources=sources, site="t", predictions=p)
    X, y, p = site(8, 8)
    with pytest.warns(fq.CalibrationWarning, match="at least 9 calibration rows"):
        bounds = bounds_of(cp.conformalize(X, y, predictions=p))
    assert (bounds[:, :, 0] == [-np.inf, np.inf]).all()
    assert np.isfinite(bounds[:, :, 1]).all()


def test_missing_outcomes_and_predictions_are_counted():
    cp, (X, y, p) = calibrated(), site(8)
    gaps = np.where(np.arange(150) < 3, np.nan, 0)
    with pytest.raises(fq.InputError, match="missing in 3 of"):
        cp.conformalize(X, y + gaps, predictions=p)
    with pytest.raises(fq.InputError, match="prediction is missing in 3 rows"):
        cp.conformalize(X, y, predictions=p + gaps)
    with pytest.warns(fq.DataWarning, match="3 of 150 rows have no outcome"):
        cp.fit_conformalize(X, y + gaps, predictions=p + gaps)
    assert cp.n_fit_ == 147


@pytest.mark.parametrize("score", ["signed", "absolute"])
@pytest.mark.parametrize("method", ["split", "glcp", "pfcp"])
def test_all_residuals_zero(method, score):
    X, y, _ = site(0)
    cp = Regressor(method=method, conformity_score=score)
    source = cp.summarize(*site(1)[:2], site="a", predictions=site(1)[1])
    cp.fit_conformalize(X, y, sources=[source], site="t", predictions=y)
    lower, upper = cp.predict_interval(X, predictions=y)[1][:, :, 0].T
    assert ((lower <= y) & (y <= upper) & (upper - lower < 1e-9)).all()


@pytest.fixture(scope="module")
def own():
    cp = Regressor(confidence_level=[0.8, 0.9])
    sources = [cp.summarize(*site(seed)[:2], site=f"s{seed}") for seed in (1, 2)]
    return cp.fit_conformalize(*site(0, 60)[:2], sources=sources, site="t")


@pytest.mark.parametrize("kind", ["own", "given", "kernel"])
@pytest.mark.filterwarnings("ignore::fedquantile.DisclosureWarning")
def test_same_bits_alone_in_a_batch_and_after_loading(kind, own, sources, tmp_path):
    distribution = NadarayaWatson() if kind == "kernel" else None
    cp = own if kind == "own" else calibrated(sources, distribution=distribution)
    X, _, p = site(9, 9000)
    X.loc[3, "dose"] = np.nan

    def predict(predictor, rows):
        given = None if kind == "own" else p[rows]
        return predictor.predict_interval(X.iloc[rows], predictions=given)[1]

    cp.save(tmp_path / "p.json")
    loaded, batch = fq.load(tmp_path / "p.json"), predict(cp, slice(None))
    for rows in ([0], [3], [8999], slice(8185, 8200), slice(20, 3, -1)):
        np.testing.assert_array_equal(predict(cp, rows), batch[rows])
        np.testing.assert_array_equal(predict(loaded, rows), batch[rows])
    assert repr(loaded) == repr(cp)


def test_odd_rows_get_sane_intervals(own, sources):
    X = pd.DataFrame({"age": [50, 1e30, np.nan], "dose": [0, -1e300, np.nan]})
    X["ward"] = ["annex", "east", None]
    for cp, p in ((own, None), (calibrated(sources), [25.0, 25.0, 25.0])):
        with pytest.warns(fq.FedQuantileWarning) as caught:
            point, bounds = cp.predict_interval(X, predictions=p)
        assert any("'annex'" in str(one.message) for one in caught)
        assert np.isinf(bounds[1]).all()
        point, bounds = point[::2], bounds[::2]
        assert ((bounds[:, 0] <= point[:, None]) & (point[:, None] <= bounds[:, 1])).all()
        assert (np.diff(bounds, axis=1) > 0.2).all() and (np.abs(bounds) < 200).all()
    with pytest.raises(fq.InputError, match="lacks the columns 'dose'"):
        own.predict_interval(X.drop(columns="dose"))
    assert own.predict_interval(X[:0])[1].shape == (0, 2, 2)


def test_frames_match_by_name_and_arrays_by_position(own):
    X = site(9, 20)[0]
    expected = own.predict_interval(X)[1]
    shuffled = X[["ward", "dose", "age"]].rename(columns=str.upper).assign(extra="x")
    for other in (shuffled, pl.DataFrame(X.to_dict("list")), X.to_numpy()):
        np.testing.assert_array_equal(own.predict_interval(other)[1], expected)
    with pytest.raises(fq.InputError, match="4 columns, but the fitting rows had 3"):
        own.predict_interval(np.zeros((2, 4)))


@pytest.mark.parametrize("n", [30, 150])
def test_skewed_noise_gets_asymmetric_nested_intervals(sources, n):
    (new, _, q), cp, ratios = site(9), Regressor(confidence_level=[0.5, 0.9]), []
    for X, y, p in (site(seed, n) for seed in range(10, 18)):
        cp.fit_conformalize(X, y, sources=sources, site="t", predictions=p)
        bounds = cp.predict_interval(new, predictions=q)[1]
        assert (bounds[:, 0, 1] < bounds[:, 0, 0]).all() and (
            bounds[:, 1, 0] < bounds[:, 1, 1]
        ).all()
        ratios.append(np.median((bounds[:, 1, 1] - q) / (q - bounds[:, 0, 1])))
    assert np.median(ratios) == pytest.approx(1.67, abs=0.35)  # that of the true quantiles


@pytest.mark.parametrize("factor", [1e-6, 1e9])
def test_units_do_not_matter_beyond_the_sources_noise(factor):
    def scaled(seed):
        X, y, p = site(seed)
        return {"X": X.assign(age=X.age / factor), "y": y * factor, "predictions": p * factor}

    cp = Regressor()
    cp.fit_conformalize(**scaled(0), sources=[cp.summarize(**scaled(1), site="s1")], site="t")
    new = scaled(9)
    found = cp.predict_interval(new["X"], predictions=new["predictions"])[1]
    np.testing.assert_allclose(found / factor, bounds_of(calibrated([summary_of(1)]), 150), 0.1)


def test_declared_bounds_hold_and_positive_outcomes_stay_positive():
    X, y, p = site(0, 300)
    cost, share = np.exp((y - p) / 2), 1 / (1 + np.exp(p - y))
    cp = Regressor().fit_conformalize(X, cost, predictions=np.ones(300))
    assert cp.predict_interval(X, predictions=np.full(300, 0.1))[1].min() == 0
    study = fq.Study(outcome="y", columns=[fq.Column("dose")], bounds=(0, np.inf))
    cp = Regressor(bounds=(None, 1), study=study).fit_conformalize(X, share, predictions=X.dose)
    point, bounds = cp.predict_interval(X, predictions=3 * X.dose)
    assert (point.min(), point.max(), bounds.min(), bounds.max()) == (0, 1, 0, 1)
    with pytest.raises(fq.InputError, match="outside the declared bounds"):
        cp.fit(X, y, predictions=p)


def test_crossing_quantiles_are_sorted():
    X, y, p = site(0)
    band = p[:, None] + np.outer(X.dose, [-1, 1])
    found = []
    for given in (band, np.sort(band)):
        cp = Regressor(None, [0.1, 0.9], conformity_score="quantile")
        cp.fit_conformalize(X, y, predictions=given)
        found.append(cp.predict_interval(X, predictions=given)[1])
    np.testing.assert_array_equal(*found)
    assert (found[0][:, 0] <= found[0][:, 1]).all()


def test_a_fitted_pipeline_gets_the_frame_and_survives_clone(tmp_path):
    X, y, _ = site(5)
    pick = make_column_transformer(("passthrough", ["age"]))
    model = make_pipeline(pick, LinearRegression()).fit(X, y)
    X, y, _ = site(0)
    X["name"] = [f"person {j}" for j in range(len(X))]
    cp = clone(Regressor(model)).fit_conformalize(X, y)
    point, bounds = cp.predict_interval(X)
    np.testing.assert_array_equal(point, model.predict(X))
    cp.save(tmp_path / "p.json")
    assert "person" not in (tmp_path / "p.json").read_text()
    with pytest.raises(fq.InputError, match=r"estimator=\.\.\."):
        fq.load(tmp_path / "p.json")
    loaded = fq.load(tmp_path / "p.json", estimator=model)
    np.testing.assert_array_equal(loaded.predict_interval(X)[1], bounds)
    copied = pickle.loads(pickle.dumps(cp)).predict_interval(X)[1]
    assert (copied[:, 0] <= bounds[:, 0]).all() and (bounds[:, 1] <= copied[:, 1]).all()


class Relative:
    def scores(self, y, predictions):
        return np.abs(y / predictions - 1)

    def interval(self, limits, predictions):
        return predictions * (1 - limits), predictions * (1 + limits)


class Pooled:
    def fit(self, features, scores):
        self.scores = scores
        return self

    def quantiles(self, features, probabilities):
        return np.tile(np.quantile(self.scores, probabilities), (len(features), 1))


def test_a_users_score_and_distribution(tmp_path):
    cp = calibrated(conformity_score=Relative(), distribution=Pooled())
    plain = Regressor(method="split", conformity_score=Relative())
    X, y, p = site(0)
    plain.fit_conformalize(X, y, predictions=p, calibration_share=cp.n_calibration_ / 150)
    np.testing.assert_allclose(bounds_of(cp), bounds_of(plain), rtol=1e-8)
    cp.save(tmp_path / "p.json")
    objects = {"conformity_score": Relative(), "distribution": cp.distribution_}
    np.testing.assert_array_equal(bounds_of(fq.load(tmp_path / "p.json", **objects)), bounds_of(cp))
    with pytest.raises(fq.InputError, match="distribution_"):
        fq.load(tmp_path / "p.json", **objects | {"distribution": Pooled().fit(None, y)})


@pytest.mark.parametrize(
    ("fault", "reason"),
    [("grams", "units"), ("months", "units"), ("noise", "noise"), ("score", "'absolute'")],
)
def test_a_bad_source_gets_no_weight_and_a_warning(fault, reason, sources):
    X, y, p = site(7)
    factor = {"grams": 1000, "months": 12}.get(fault, 1)
    y = np.random.default_rng(0).permutation(y) if fault == "noise" else y * factor
    cp = Regressor(conformity_score="absolute" if fault == "score" else "auto")
    bad = cp.summarize(X, y, site="bad", predictions=p * factor)
    with pytest.warns(fq.SourceWarning, match=f"'bad', because .*{reason}"):
        cp = calibrated([bad, *sources])
    assert cp.source_weights_.set_index("source").score_weight["bad"] == 0
    np.testing.assert_array_equal(bounds_of(cp), bounds_of(calibrated(sources[::-1])))


def test_a_source_with_other_columns_still_contributes():
    X, y, p = site(1, 1500)
    X = X[["dose"]].assign(Height=np.arange(1500.0)).rename(columns=str.title)
    source = Regressor().summarize(X, y, site="a", predictions=p)
    X, y, p = site(0, 100)
    cp = Regressor().fit_conformalize(
        X, y, sources=[source], site="t", predictions=p, calibration_share=0.88
    )
    width = np.diff(bounds_of(cp, 200)[:, :, 0])[:, 0]
    assert np.corrcoef(np.log(width), site(9, 200)[0].dose)[0, 1] > 0.9


def test_groups_stay_on_one_side():
    X, y, p = site(0)
    groups, cp = np.arange(150) // 3, Regressor()
    fitting, calibration = settings_of(cp).split(make_rows(X, y, groups=groups, predictions=p))
    assert not set(groups[fitting]) & set(groups[calibration])
    whole = bounds_of(cp.fit_conformalize(X, y, predictions=p, groups=groups))

    def part(rows):
        return {"X": X.iloc[rows], "y": y[rows], "predictions": p[rows], "groups": groups[rows]}

    cp.fit(**part(fitting)).conformalize(**part(calibration))
    np.testing.assert_array_equal(bounds_of(cp), whole)
    with pytest.raises(fq.InputError, match="1 groups have rows among both"):
        cp.conformalize(**part(np.append(calibration, fitting[0])))
    with pytest.raises(fq.InputError, match="needs them too"):
        cp.conformalize(**part(calibration) | {"groups": None})


def test_calibrating_on_the_fitting_rows_is_refused_unless_groups_tell_them_apart():
    X, y, p = site(0)
    with pytest.raises(fq.InputError, match="150 of the 150 calibration rows repeat"):
        Regressor().fit(X, y, predictions=p).conformalize(X, y, predictions=p)
    cp = Regressor().fit(X, y, predictions=p, groups=np.arange(150))
    assert cp.conformalize(X, y, predictions=p, groups=np.arange(150, 300)).n_calibration_ == 150


@pytest.mark.parametrize(
    ("n", "given", "level", "size"),
    [(120, False, 0.9, 39), (120, True, 0.9, 59), (20, False, 0.9, 9), (40, False, 0.95, 19)],
)
def test_the_split_rule(n, given, level, size):
    rows = make_rows(np.zeros((n, 1)), np.zeros(n), predictions=np.zeros(n) if given else None)
    split = settings_of(Regressor(None, level)).split(rows)
    assert len(split.aside) == size
    assert sorted([*split.fitting, *split.aside]) == list(range(n))


def test_borrowing_report_uses_the_fitting_rows_only(own, tmp_path):
    report = own.borrowing_report()
    assert report.rows == own.n_fit_ and report.measure == "interval score"
    assert 0 < report.std_error < report.alone / 3
    assert set(report.weights.source) == set(own.source_hashes_) == {"s1", "s2"}
    own.save(tmp_path / "p.json")
    loaded = fq.load(tmp_path / "p.json").conformalize(*site(8)[:2])
    assert repr(loaded.borrowing_report()) == repr(report)
    alone = calibrated().borrowing_report()
    assert alone.gain == alone.std_error == 0


def test_borrowing_report_sees_a_real_gain():
    X = np.random.default_rng(0).normal(size=(440, 15))
    y, cp = (
        X.sum(axis=1) + np.sin(2 * X[:, 0]) + 0.3 * np.random.default_rng(1).normal(size=440),
        Regressor(),
    )
    source = cp.summarize(X[:300], y[:300], site="a")
    report = cp.fit(X[300:325], y[300:325], sources=[source], site="t").borrowing_report()
    assert report.gain > 2 * report.std_error and repr(report).startswith("Borrowing helped")
    bounds = cp.conformalize(X[325:380], y[325:380]).predict_interval(X[380:])[1]
    assert 0.6 < fq.metrics.interval_score(y[380:], bounds, 0.9)[0] / report.borrowing < 1.6


def numbers_in(value):
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return {number for item in items for number in numbers_in(item)}
    return {round(value, 9)} if isinstance(value, float) else set()


def test_files_hold_no_rows_unless_they_say_so(sources, tmp_path):
    path = tmp_path / "file.json"

    def leaked(seed):
        X, y, p = site(seed)
        return numbers_in(json.loads(path.read_text())) & numbers_in(
            np.concatenate([X.age, X.dose, y, p, y - p]).tolist()
        )

    sources[0].save(path)
    assert not leaked(1)
    calibrated(sources).save(path)
    assert not leaked(0)
    with pytest.warns(fq.DisclosureWarning, match="holds the fitting rows"):
        calibrated(distribution=NadarayaWatson()).save(path)
    assert leaked(0) and "HOLDS ROWS" in repr(fq.load(path))


def test_a_summary_keeps_the_policy_and_hides_an_outlier():
    X = np.random.default_rng(0).normal(size=(20, 15))
    cp, found = Regressor(), []
    for outlier in (1e4, 1e8):
        y = np.append(X[:-1].sum(axis=1), outlier)
        found.append(cp.summarize(X, y, site="a", predictions=X[:, 0]))
    # The outlier's size leaves no trace in the size of the errors.
    assert 0.5 < found[0].conformal.size / found[1].conformal.size < 2
    assert found[1].conformal.size < 20 and found[1].moments.outcome_spread < 20
    assert cp.summarize(X, y, site="a", predictions=np.append(y[:-1], 0)).conformal.size == 0
    assert not cp.__sklearn_is_fitted__()


def test_steps_out_of_order_name_the_missing_one():
    cp, (X, y, p) = Regressor(), site(0)
    with pytest.raises(NotFittedError, match="Call fit before conformalize"):
        cp.conformalize(X, y, predictions=p)
    refitted = calibrated().fit(X, y, predictions=p)
    with pytest.raises(fq.FedQuantileError, match="Call conformalize"):
        refitted.predict_interval(X, predictions=p)
    with pytest.raises(fq.InputError, match="pass predictions="):
        refitted.conformalize(X, y)


@pytest.mark.parametrize(
    ("settings", "arguments", "message"),
    [
        ({"method": "lcp"}, {}, "method must be"),
        ({"confidence_level": 90}, {}, "between 0 and 1"),
        ({"conformity_score": "aps"}, {}, "conformity_score must be"),
        ({"conformity_score": "quantile"}, {}, "two or three"),
        ({"distribution": "kernel"}, {}, "distribution must be"),
        ({"distribution": NadarayaWatson(), "method": "split"}, {}, "no distribution"),
        ({"bounds": (1, 0)}, {}, "bounds must be"),
        ({"random_state": -1}, {}, "random_state"),
        ({"estimator": LinearRegression()}, {}, "not both"),
        ({}, {"sources": ["south.json"]}, "site is required"),
        ({}, {"calibration_share": 1.0}, "calibration_share"),
        ({}, {"calibration_share": 0.99}, "fitting rows"),
    ],
)
def test_bad_arguments_are_refused(settings, arguments, message):
    X, y, p = site(0)
    with pytest.raises(fq.InputError, match=message):
        Regressor(**settings).fit_conformalize(X, y, predictions=p, **arguments)


def test_printing_keeps_names_as_text():
    cp = calibrated([summary_of(1, "<b>south\x1b[31m")])
    assert (
        "In the spread" in repr(cp)
        and f"/{cp.n_calibration_ + 1}" in repr(cp)
        and "\x1b" not in repr(cp)
    )
    assert "&lt;b&gt;south" in cp._repr_mimebundle_()["text/html"]
    assert "<b>south" not in cp.borrowing_report()._repr_html_()
    assert "glcp" in Regressor(method="glcp")._repr_html_()
