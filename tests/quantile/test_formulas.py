from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.errors import DataWarning, InputError

STORED = Path(__file__).parent / "quantreg"
R = pd.read_csv(STORED / "formulas.csv")
ROWS = pd.read_csv(STORED / "simulated.csv").assign(
    sex=lambda rows: np.array(["f", "m", "m"])[(rows.index + 1) % 3],
    cost=lambda rows: np.exp(rows.y / 10),
)
SPLINE = "ns(age, knots=[40, 60], boundary=[18, 90])"


@pytest.mark.parametrize(("formula", "quantile"), R.groupby(["formula", "quantile"]).groups)
def test_formulas_agree_with_rq(formula, quantile):
    stored = R.query("formula == @formula and quantile == @quantile")
    y = ROWS.cost if "cost" in formula else ROWS.y
    model = fq.QuantileRegressor(quantile, formula=formula).fit(ROWS, y)
    table = model.coef_table()
    assert [t.replace("[", "").replace("]", "") for t in model.terms_] == list(stored.term[1:])
    np.testing.assert_allclose(table.estimate, stored.estimate, rtol=1e-6, atol=1e-8)
    np.testing.assert_allclose(table.std_error, stored.std_error, rtol=1e-5)
    undo = {"log": np.exp, "sqr": lambda root: root**2 - 1}.get(formula[:3], np.asarray)
    np.testing.assert_allclose(model.predict(ROWS[: len(stored)]), undo(stored.fitted), rtol=1e-6)


def test_only_the_formulas_columns_count():
    rows = ROWS.assign(note=[[1]] * len(ROWS), dose=np.nan)
    model = fq.QuantileRegressor(formula="AGE * sex").fit(rows, rows.y)
    assert (model.n_rows_, model.terms_) == (400, ("age", "sex[m]", "age:sex[m]"))
    with pytest.warns(DataWarning, match="NaN"):
        fitted = model.predict(pd.DataFrame({"age": [50, 50], "sex": ["m", "x"]}))
    assert np.isnan(fitted).tolist() == [False, True]
    with pytest.raises(InputError, match="'bmi', which X lacks"):
        fq.QuantileRegressor(formula="age + bmi").fit(ROWS, ROWS.y)


def test_an_arrays_columns_are_x0_x1():
    X = ROWS[["age", "dose"]]
    named = fq.QuantileRegressor(formula="log(dose)").fit(X, ROWS.y)
    plain = fq.QuantileRegressor(formula="log(x1)").fit(X.to_numpy(), ROWS.y)
    np.testing.assert_allclose(plain.predict(X.to_numpy()), named.predict(X))


def test_a_value_outside_a_domain_is_refused_with_its_row():
    rows = ROWS.assign(dose=ROWS.dose.mask(ROWS.index == 7, 0.0))
    with pytest.raises(InputError, match=r"log\(dose\) is not defined.*first 0 in row 7"):
        fq.QuantileRegressor(formula="log(dose)").fit(rows, rows.y)
    with pytest.raises(InputError, match="first 0 in row 7"):
        fq.QuantileRegressor(formula="log(dose)").fit(ROWS, ROWS.y).predict(rows)
    with pytest.raises(InputError, match=r"I\(y\^2\) is not defined"):
        fq.QuantileRegressor(formula="y^2 ~ age").fit(ROWS, ROWS.y)


def test_joint_tests_take_whole_effects():
    model = fq.QuantileRegressor(formula=f"arm * sex + sex * {SPLINE}").fit(ROWS, ROWS.y)
    counts = {"arm": 2, "sex": 1, "ns(age)": 3, "arm:sex": 2, "sex:ns(age)": 3}
    assert {effect: model.wald_test(effect).df[0] for effect in counts} == counts


def test_bands_cover_the_true_curves_and_never_cross():
    rng, quantiles, covered = np.random.default_rng(0), [0.75, 0.25], []
    grid = pd.DataFrame({"x": [1.2, 2, 4, 8]})
    truth = (grid.x.to_numpy()[:, None] * np.exp([0.6745, -0.6745])).ravel()
    for _ in range(150):
        X = pd.DataFrame({"x": rng.uniform(1, 9, 400)})
        model = fq.QuantileRegressor(quantiles, formula="log(y) ~ log(x)", standard_errors="iid")
        band = model.fit(X, X.x * rng.lognormal(size=400)).predict_band(grid, confidence_level=0.8)
        covered.append((band.lower < truth) & (truth < band.upper))
    assert 0.74 < np.mean(covered) < 0.86
    np.testing.assert_array_equal(band.estimate, model.predict(grid).ravel())
    model.set_params(study=fq.Study(outcome="y", columns=[fq.Column("x")], units_agree=True))
    model.fit(X, X.x * rng.lognormal(size=400))
    far = model.predict_band(pd.DataFrame({"x": np.geomspace(1e-30, 1e30, 9)}))
    for name in ("estimate", "lower", "upper"):
        assert (far[name][::2].to_numpy() >= far[name][1::2].to_numpy()).all()


@pytest.mark.parametrize("formula", ["arm * sex - arm:sexx", "y ~ . - dosee"])
def test_a_misspelling_in_a_removed_term_is_refused(formula, tmp_path):
    with pytest.raises(InputError, match="which X lacks"):
        fq.FederatedQuantileRegressor(formula=formula).summarize(ROWS, ROWS.y, site="A")
    columns = list(map(fq.Column, ["arm", "sex", "dose"]))
    with pytest.raises(InputError, match="which the study lacks"):
        fq.Study(outcome="y", columns=columns, models={"main": {"formula": formula}})
    listed = "[columns.arm]\n[columns.sex]\n[columns.dose]"
    (tmp_path / "s.toml").write_text(f'outcome = "y"\n{listed}\n[models.a]\nformula = "{formula}"')
    with pytest.raises(InputError, match=r"Model 'a'.*which the study lacks"):
        fq.Study.load(tmp_path / "s.toml")
    study = fq.Study(outcome="y", columns=columns)
    with pytest.raises(InputError, match="which the study lacks"):
        fq.QuantileRegressor(formula=formula, study=study).fit(ROWS, ROWS.y)


def test_factor_of_numbers_is_refused():
    rows = ROWS.assign(grade=ROWS.index % 3)
    with pytest.raises(InputError, match=r"factor\(grade\) needs a column with levels"):
        fq.QuantileRegressor(formula="factor(grade)").fit(rows, rows.y)
    with pytest.raises(InputError, match=r"factor\(grade\) needs a column with levels"):
        fq.FederatedQuantileRegressor(formula="factor(grade)").summarize(rows, rows.y, site="A")
    with pytest.raises(InputError, match=r"factor\(Grade\) needs a column with levels"):
        models = {"main": {"formula": "factor(grade)"}}
        fq.Study(outcome="y", columns=[fq.Column("Grade")], models=models)


@pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")
@pytest.mark.parametrize("listed", [False, True])
def test_a_dot_is_all_other_columns_though_a_site_lacks_some(listed):
    rows = ROWS[["age", "sex", "dose", "cost"]]
    columns = [fq.Column("age"), fq.Column("sex", "categorical", ("f", "m")), fq.Column("dose")]
    study = fq.Study(outcome="cost", columns=columns) if listed else None
    sites = {"A": rows[:200].drop(columns="age"), "B": rows[200:]}

    def summaries(formula):
        model = fq.FederatedQuantileRegressor(0.5, formula=formula, study=study)
        return [model.summarize(own, own.cost, site=site) for site, own in sites.items()]

    def combined(formula, made_with=None):
        model = fq.FederatedQuantileRegressor(0.5, formula=formula, study=study)
        return model.combine(summaries(made_with or formula)).coef_table()

    dotted = "log(cost) ~ . - dose + log(dose)"
    pd.testing.assert_frame_equal(combined(dotted), combined("log(cost) ~ age + sex + log(dose)"))
    with pytest.raises(fq.SummaryError, match="is for the formula"):
        combined(dotted, made_with="log(cost) ~ .")
