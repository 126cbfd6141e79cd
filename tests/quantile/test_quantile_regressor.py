from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy import stats
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import check_estimator

import fedquantile as fq

STORED = Path(__file__).parent / "quantreg"
EXPECTED_FAILURES = {
    "check_sample_weight_equivalence_on_dense_data": (
        "it fits 31 coefficients to 15 distinct rows, which an unpenalised fit refuses"
    ),
}


@pytest.fixture
def trial():
    frame = pd.read_csv(STORED / "simulated.csv")
    return frame.drop(columns="y"), frame["y"]


def gaussian(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, X.sum(axis=1) + rng.normal(size=n)


@pytest.mark.filterwarnings("ignore::fedquantile.InferenceWarning")
@pytest.mark.parametrize("method", ["iid", "ker", "nid"])
@pytest.mark.parametrize("data", ["engel", "simulated"])
def test_it_agrees_with_quantreg(trial, data, method):
    if data == "engel":
        from statsmodels.datasets import engel

        frame = engel.load_pandas().data
        trial = frame[["income"]], frame["foodexp"]
    stored = pd.read_csv(STORED / "reference.csv").query("data == @data")
    model = fq.QuantileRegressor(list(stored["quantile"].unique()), standard_errors=method)
    table = model.fit(*trial).coef_table()
    np.testing.assert_allclose(model.loss_ * model.n_rows_, stored["loss"].unique(), rtol=1e-9)
    # Where the optimum is not unique, only the losses are comparable.
    table, stored = table[stored["unique"].to_numpy()], stored[stored["unique"]]
    assert stored["quantile"].nunique() >= 9
    np.testing.assert_allclose(table["estimate"], stored["estimate"], rtol=1e-7)
    np.testing.assert_allclose(table["std_error"], stored[method], rtol=1e-5)
    np.testing.assert_allclose(table["p_value"], stored[f"{method}_p"], atol=1e-5)
    assert table.attrs["standard_errors"].startswith(method)


def test_the_bootstrap_agrees_with_quantregs_and_follows_its_seed(trial):
    stored = pd.read_csv(STORED / "reference.csv").query("data == 'simulated' and quantile == 0.05")
    one, other = (
        fq.QuantileRegressor(0.05, standard_errors="bootstrap", random_state=seed).fit(*trial)
        for seed in (0, 1)
    )
    for model in (one, other):
        np.testing.assert_allclose(model.coef_table()["std_error"], stored["bootstrap"], rtol=0.15)
    assert (one.coef_covariance_ != other.coef_covariance_).all()


@pytest.mark.parametrize("method", ["nid", "bootstrap"])
def test_copies_of_a_groups_row_add_no_precision(method):
    X, y = gaussian(150, 1)
    model = fq.QuantileRegressor(standard_errors=method)
    single = model.fit(X, y).coef_covariance_
    model.fit(X.repeat(4, axis=0), y.repeat(4), groups=np.arange(600) // 4)
    np.testing.assert_allclose(model.coef_covariance_**0.5, single**0.5, rtol=0.25)


def null_coverage(model, draw, repeats=300):
    """Of the first slope, which is zero. `draw` gives the arguments of `fit`."""
    rng = np.random.default_rng(0)
    return np.mean([model.fit(**draw(rng)).coef_table().p_value[1] > 0.05 for _ in range(repeats)])


@pytest.mark.parametrize(("n", "quantile"), [(1000, 0.02), (100, 0.95)])
def test_intervals_cover_in_a_thin_tail(n, quantile):
    def draw(rng):
        return {"X": rng.normal(size=(n, 2)), "y": rng.standard_t(3, n)}

    assert 0.92 < null_coverage(fq.QuantileRegressor(quantile), draw) < 0.995
    with pytest.warns(fq.InferenceWarning, match="'ker' assumes many"):
        assert null_coverage(fq.QuantileRegressor(quantile, standard_errors="ker"), draw) < 0.9


def test_a_fit_that_snaps_to_tied_values_finds_no_false_difference():
    def draw(rng):
        return {"X": rng.integers(0, 2, (2000, 1)), "y": np.round(rng.normal(0.5, 2, 2000))}

    assert null_coverage(fq.QuantileRegressor(), draw, 100) > 0.92
    assert null_coverage(fq.QuantileRegressor(standard_errors="ker"), draw, 100) < 0.7


@pytest.mark.parametrize("count", [9, 15])
def test_intervals_cover_with_few_groups(count):
    def draw(rng):
        groups = np.arange(count).repeat(40)
        y = rng.normal(size=count)[groups] / 2 + rng.normal(size=len(groups))
        return {"X": (groups < count // 3)[:, None], "y": y, "groups": groups}

    assert 0.91 < null_coverage(fq.QuantileRegressor(), draw) < 0.99


def test_the_default_is_rs_kernel_sandwich_where_that_holds(trial):
    default, ker = (fq.QuantileRegressor(0.25, standard_errors=m) for m in ("auto", "ker"))
    pd.testing.assert_frame_equal(default.fit(*trial).coef_table(), ker.fit(*trial).coef_table())


@pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_scikit_learns_checks_pass():
    results = check_estimator(fq.QuantileRegressor(), expected_failed_checks=EXPECTED_FAILURES)
    assert {r["check_name"] for r in results if r["status"] == "xfail"} == set(EXPECTED_FAILURES)


def test_a_leading_axis_appears_only_for_a_list(trial):
    one, listed = (fq.QuantileRegressor(q).fit(*trial) for q in (0.5, [0.5]))
    assert one.terms_ == ("age", "dose", "arm[high]", "arm[low]")
    assert (one.coef_.shape, one.coef_covariance_.shape, np.ndim(one.intercept_)) == (
        (4,),
        (4, 4),
        0,
    )
    assert (listed.coef_.shape, listed.coef_covariance_.shape) == ((1, 4), (1, 4, 4))
    assert (one.predict(trial[0]).shape, listed.predict(trial[0]).shape) == ((400,), (400, 1))
    np.testing.assert_allclose(
        one.coef_table()["std_error"][1:] ** 2, np.diag(one.coef_covariance_)
    )
    assert one.optimality_gap_ < 1e-10


def test_frames_are_matched_by_name_and_polars_agrees(trial):
    X, y = trial
    model = fq.QuantileRegressor().fit(X, y)
    shuffled = X[["arm", "dose", "age"]].rename(columns=str.upper).assign(other=1)
    np.testing.assert_array_equal(model.predict(shuffled), model.predict(X))
    polar = fq.QuantileRegressor().fit(pl.DataFrame(X.to_dict("list")), y.to_numpy())
    np.testing.assert_allclose(polar.coef_, model.coef_)
    with pytest.raises(fq.InputError, match="lacks the columns 'dose'"):
        model.predict(X.drop(columns="dose"))


@pytest.mark.parametrize("columns", [["age", "dose"], ["age", "dose", "arm"]])
def test_rows_left_out_are_counted(trial, columns):
    X, y = trial[0][columns].copy(), trial[1].copy()
    X.loc[:2, "age"], y[3:5] = np.nan, np.nan
    weights = np.arange(400) != 5
    with pytest.warns(
        fq.DataWarning, match="6 of 400.*2 with no outcome, 1 with zero.*3 with empty"
    ):
        model = fq.QuantileRegressor().fit(X, y, sample_weight=weights)
    complete = fq.QuantileRegressor().fit(X[6:], y[6:])
    pd.testing.assert_frame_equal(model.coef_table(), complete.coef_table())
    assert (model.n_rows_, model.n_left_out_) == (394, 6)


def test_empty_cells_and_columns_of_an_array_are_found():
    X, y = gaussian(200, 3)
    X[:, 1], X[7, 0] = np.nan, np.nan
    with pytest.warns(fq.DataWarning) as caught:
        model = fq.QuantileRegressor().fit(X, y)
    assert "'x1'" in str(caught[0].message) and "1 of 200" in str(caught[1].message)
    np.testing.assert_allclose(model.predict(X[:5]), model.intercept_ + X[:5, ::2] @ model.coef_)


def test_unknown_cells_predict_nan_with_a_warning(trial):
    model = fq.QuantileRegressor([0.2, 0.8]).fit(*trial)
    new = pd.DataFrame({"age": [30, None, 30], "dose": 1.0, "arm": ["low", "low", "new"]})
    with pytest.warns(fq.DataWarning, match="2 rows.*'age', 'arm'"):
        assert np.isnan(model.predict(new)).sum(axis=1).tolist() == [0, 2, 2]


def test_predictions_never_cross():
    X, y = gaussian(300, 2)
    study = fq.Study(outcome="y", columns=[fq.Column("x0"), fq.Column("x1")], units_agree=True)
    model = fq.QuantileRegressor([0.6, 0.4, 0.5], study=study).fit(X, y)
    planes = 100 * X @ model.coef_.T + model.intercept_
    assert (planes[:, 1] > planes[:, 0]).any()
    predicted = model.predict(100 * X)
    np.testing.assert_allclose(predicted[:, [1, 2, 0]], np.sort(planes, axis=1))


@pytest.mark.parametrize("method", ["iid", "ker"])
@pytest.mark.parametrize("factor", [1e-6, 1e9])
def test_units_rescale_the_table(trial, method, factor):
    X, y = trial
    when = pd.Timestamp("2020-01-01") + pd.to_timedelta(X["age"], unit="D")
    model = fq.QuantileRegressor([0.1, 0.5], standard_errors=method)
    plain = model.fit(X, y).coef_table().query("term != 'Intercept'")
    other = model.fit(X.assign(age=when, dose=X["dose"] / factor), y * factor).coef_table()
    scales = factor * np.tile([1 / 86_400, factor, 1, 1], 2)
    for column in ("estimate", "std_error"):
        np.testing.assert_allclose(other[column][plain.index] / scales, plain[column], rtol=1e-6)


def test_collinear_columns_are_named(trial):
    X, y = trial
    with pytest.raises(fq.NotIdentifiedError, match="'dose', 'copy' are collinear"):
        fq.QuantileRegressor().fit(X.assign(copy=X["dose"]), y)
    days = pd.get_dummies(pd.Series(np.arange(400) % 7), prefix="day")
    with pytest.raises(fq.NotIdentifiedError, match=r"'day_0'.*'day_6' are collinear"):
        fq.QuantileRegressor().fit(days, y)
    with pytest.raises(fq.NotIdentifiedError, match="'id' has 400 levels"):
        fq.QuantileRegressor().fit(X.assign(id=[f"p{i}" for i in range(400)]), y)


@pytest.mark.parametrize(("n", "quantile"), [(40, 0.02), (3, 0.5), (2, 0.5)])
def test_too_few_rows_get_no_standard_errors(n, quantile):
    with pytest.warns(fq.InferenceWarning, match=f"Too few rows for quantile {quantile}"):
        table = fq.QuantileRegressor(quantile).fit(*gaussian(n, 1)).coef_table()
    assert table.std_error.isna().all() and table.estimate.notna().all()


def test_a_rare_dummy_and_a_perfect_fit_are_named_as_the_cause():
    X, y = gaussian(20_000, 2)
    with pytest.warns(fq.InferenceWarning, match="inform 'x2', whose"):
        fq.QuantileRegressor().fit(np.column_stack([X, np.arange(20_000) < 3]), y)
    with pytest.warns(fq.InferenceWarning, match="tied or all zero"):
        assert fq.QuantileRegressor().fit(X, X[:, 0] / 3).coef_table()["std_error"].isna().all()


def test_weights_and_groups_are_honoured_or_refused():
    X, y = gaussian(300, 2)
    weights = np.random.default_rng(1).integers(1, 4, 300)
    model = fq.QuantileRegressor(0.41)
    repeated = model.fit(X.repeat(weights, axis=0), y.repeat(weights)).coef_table()
    weighted = model.fit(X, y, sample_weight=weights).coef_table()
    np.testing.assert_allclose(weighted["estimate"], repeated["estimate"])
    assert (weighted["std_error"] > repeated["std_error"]).all()
    pd.testing.assert_frame_equal(model.fit(X, y, 1e6 * weights).coef_table(), weighted)
    for extra in ({"sample_weight": weights}, {"groups": np.arange(300) // 2}):
        with pytest.raises(fq.InputError, match="Use 'ker'"):
            fq.QuantileRegressor(standard_errors="iid").fit(X, y, **extra)
    with pytest.raises(fq.InputError, match="one group"):
        model.fit(X, y, groups=["a"] * 300)


def test_the_score_is_the_share_of_check_loss_saved():
    X, y = gaussian(501, 2)
    model = fq.QuantileRegressor().fit(X, y)
    expected = 1 - np.abs(y - model.predict(X)).sum() / np.abs(y - np.median(y)).sum()
    assert model.score(X, y) == pytest.approx(expected)


def test_the_printed_table_names_the_method_and_keeps_text_as_text(trial):
    X, y = trial
    model = fq.QuantileRegressor([0.25, 0.75])
    assert str(model) == repr(model)
    model.fit(X.rename(columns={"age": "<b>\x1b[2J"}), y, groups=np.arange(400) // 4)
    text, page = str(model), model._repr_mimebundle_()["text/html"]
    assert "Quantile" in text and text.count(" 0.75  ") == len(model.terms_) + 1
    assert "arm[low]" in text and "\x1b" not in text
    assert "clustered in 100 groups" in text and "clustered in 100 groups" in page
    assert "&lt;b&gt;" in page and "<b>" not in page


def test_calls_out_of_order_and_bad_settings_are_refused(trial):
    with pytest.raises(NotFittedError, match=r"Call fit") as caught:
        fq.QuantileRegressor().coef_table()
    assert isinstance(caught.value, fq.FedQuantileError)
    for settings in ({"quantile": 50}, {"quantile": [0.5, 0.5]}, {"standard_errors": "boot"}):
        with pytest.raises(fq.InputError):
            fq.QuantileRegressor(**settings).fit(*trial)


def test_a_study_s_clusters_widen_the_errors():
    rng = np.random.default_rng(0)
    school = np.arange(2400) // 40
    x, effect = rng.normal(size=(2, 60))[:, school]
    rows = pd.DataFrame({"x": x, "region": school // 2, "unit": school % 2})
    y = pd.Series(effect + 0.3 * rng.normal(size=2400)).mask(school == 7)
    study = fq.Study(outcome="y", columns=[fq.Column("x")], strata="region", cluster="unit")
    with pytest.warns(fq.DataWarning, match="left out"):
        model = fq.QuantileRegressor(study=study).fit(rows, y)
    # A median slope on 59 independent schools has an error of about 1.25 / √59.
    assert 0.1 < model.coef_table().std_error[1] < 0.3
    assert "59 groups" in model.standard_errors_


def test_a_low_quantile_of_costs_has_the_known_error():
    n, errors = 2000, []
    for seed in range(10):
        rng = np.random.default_rng(seed)
        model = fq.QuantileRegressor(0.1).fit(rng.normal(size=(n, 1)), rng.lognormal(0, 1.8, n))
        errors.append(model.coef_table().std_error[1])
    law = stats.lognorm(1.8)
    assert np.mean(errors) == pytest.approx(0.3 / law.pdf(law.ppf(0.1)) / np.sqrt(n), rel=0.2)
