"""Formulas and several models across sites, against the pooled rows."""

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from tests.quantile.federations import z_scores

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")

SPLINE = "ns(age, knots=[40, 60], boundary=[18, 90])"
FORMULA = f"log(cost) ~ arm * sex + {SPLINE}"
MODELS = {
    "crude": {"formula": "cost ~ arm", "exposure": "arm"},
    "adjusted": {"formula": FORMULA, "quantiles": [0.5, 0.9]},
    "surgery": {"formula": "log(cost) ~ arm + age", "where": {"ward": "surgery", "age": [18, 65]}},
    "stay": {"formula": "stay ~ arm + ward"},
}
COLUMNS = [
    fq.Column("age"),
    fq.Column("arm", "categorical", ("placebo", "low", "high")),
    fq.Column("sex", "categorical", ("f", "m")),
    fq.Column("ward", "categorical", ("medicine", "surgery")),
]
STUDY = fq.Study(outcome="cost", columns=COLUMNS, quantiles=[0.25, 0.5], models=MODELS)


def true_median(rows):
    treated = rows.arm.map({"placebo": 0, "low": 0.2, "high": 0.5})
    return treated * (1 + (rows.sex == "m")) + 0.1 * (rows.sex == "m") + 0.01 * rows.age


def patients(seed=0, sites=4, n=400):
    rng, n = np.random.default_rng(seed), n * sites
    rows = pd.DataFrame({c.name: rng.choice(c.levels, n) for c in COLUMNS if c.levels})
    rows["site"], rows["age"] = np.arange(n) % sites, rng.uniform(18, 90, n)
    rows["cost"] = np.exp(true_median(rows) + 0.3 * rng.normal(size=n))
    rows["stay"] = 5 + 2 * (rows.ward == "surgery") + rng.normal(size=n)
    return rows


def distances(model, rows, formula, y):
    """Of each slope from the pooled fit's with an intercept for each site, in its errors."""
    pooled = fq.QuantileRegressor(list(model.quantiles_), formula=f"{formula} + site")
    ordered = {c.name: rows[c.name].replace(c.levels[0], f"0{c.levels[0]}") for c in COLUMNS[1:]}
    pooled.fit(rows.assign(site="s" + rows.site.astype(str), **ordered), y)
    both = model.coef_table().merge(pooled.coef_table(), on=["quantile", "term"])
    both = both[both.term != "Intercept"]
    assert len(both) == len(model.terms_) * len(model.quantiles_)
    return (both.estimate_x - both.estimate_y).abs() / both.std_error_y


@pytest.fixture(scope="module")
def plan():
    rows = patients()
    return rows, fq.FederatedQuantileRegressor(study=STUDY).fit(rows, rows.cost, rows.site)


def test_each_model_agrees_with_its_pooled_fit(plan):
    rows, model = plan
    assert model.models_ == tuple(MODELS)
    assert model["adjusted"].quantiles_ == (0.5, 0.9)
    subgroup = rows[(rows.ward == "surgery") & (rows.age <= 65)]
    assert model["surgery"].n_rows_ == len(subgroup)
    for name, own in (("crude", rows), ("adjusted", rows), ("surgery", subgroup), ("stay", rows)):
        y = own.stay if name == "stay" else own.cost
        assert distances(model[name], own, MODELS[name]["formula"], y).max() < 1.2


def test_a_plan_has_one_table_and_asks_which_model_is_meant(plan):
    rows, model = plan
    table = model.coef_table()
    assert list(table.columns[:3]) == ["model", "quantile", "term"]
    pd.testing.assert_frame_equal(
        table[table.model == "stay"].reset_index(drop=True), model["stay"].coef_table()
    )
    assert "Model 'surgery'" in str(model) and "ward is surgery" in str(model)
    with pytest.raises(fq.InputError, match=r"Pick one, as in model\['crude'\]"):
        model.predict(rows)
    with pytest.raises(fq.InputError, match="Pick one"):
        fq.plots.coefficients(model, "arm[low]")
    with pytest.raises(fq.InputError, match="There is no model 'Crude'"):
        model["Crude"]


def test_a_plan_and_one_of_its_models_come_back_from_files(plan, tmp_path):
    rows, model = plan
    model.save(tmp_path / "plan.json")
    model["adjusted"].save(tmp_path / "one.json")
    loaded = fq.load(tmp_path / "plan.json")
    assert loaded.get_params() == model.get_params() | {"policy": fq.Policy()}
    for one in (loaded["adjusted"], fq.load(tmp_path / "one.json")):
        np.testing.assert_array_equal(one.predict(rows), model["adjusted"].predict(rows))


def test_predictions_are_on_the_outcomes_own_scale(plan):
    new, model = patients(1), plan[1]["adjusted"]
    below = (new.cost.to_numpy()[:, None] <= model.predict(new)).mean(axis=0)
    np.testing.assert_allclose(below, [0.5, 0.9], atol=0.035)
    with pytest.raises(fq.InputError, match="lacks the columns 'age'"):
        model.predict(new.drop(columns="age"))


@pytest.mark.parametrize("site", [None, "1"])
def test_bands_cover_the_true_quantile(site):
    grid, hits = patients(99, 1, 12), []
    for seed in range(40):
        rows = patients(seed, 3, 200)
        rows.loc[rows.site == 2, "sex"] = None
        model = fq.FederatedQuantileRegressor(0.5, formula=FORMULA).fit(rows, rows.cost, rows.site)
        band = model.predict_band(grid, site, 0.8)
        hits.append(np.exp(true_median(grid)).between(band.lower, band.upper).mean())
    assert 0.73 < np.mean(hits) < 0.9


@pytest.mark.parametrize("method", ["one-shot", "iterative"])
@pytest.mark.parametrize("study", [None, fq.Study(outcome="cost", columns=COLUMNS)])
def test_sites_with_other_levels_give_the_same_terms(method, study):
    rows = patients(2, n=600)
    lacking = {0: ["placebo"], 1: ["high"], 2: ["high", "placebo"], 3: []}
    rows = rows[[arm not in lacking[site] for arm, site in zip(rows.arm, rows.site, strict=True)]]
    if study is None:
        rows = rows.replace({"arm": {"placebo": "0placebo"}})
    formula = "log(cost) ~ arm * (sex + age)"
    model = fq.FederatedQuantileRegressor(0.5, formula=formula, method=method, study=study)
    model.fit(rows, rows.cost, rows.site)
    assert distances(model, rows, formula, rows.cost).mean() < (1 if method == "one-shot" else 0.4)


@pytest.mark.parametrize("column", ["sex", "age"])
def test_a_site_that_lacks_a_spline_or_an_interaction_stays_out(column):
    rows = patients(3)
    rows.loc[rows.site == 0, column] = None
    model = fq.FederatedQuantileRegressor(0.5, formula=FORMULA).fit(rows, rows.cost, rows.site)
    assert "cannot stand in" in model.sites_left_out_["0"]
    rest = rows[rows.site != 0]
    others = fq.FederatedQuantileRegressor(0.5, formula=FORMULA).fit(rest, rest.cost, rest.site)
    np.testing.assert_allclose(model.coef_, others.coef_)


def test_it_takes_part_under_an_assumption_if_the_others_do_not_identify_the_model():
    rows = patients(3).assign(dose=lambda rows: np.cos(np.arange(len(rows))))
    rows.loc[rows.site == 0, "sex"] = rows.loc[rows.site != 0, "dose"] = None
    model = fq.FederatedQuantileRegressor(
        0.5, formula=f"{FORMULA} + dose", conditional_independence=True
    ).fit(rows, rows.cost, rows.site)
    assert any("Site '0' lacks a spline, an interaction" in note for note in model.notes_)
    assert model.column_map().loc["0"].to_dict() == {
        "arm": "held",
        "sex": "absent",
        "ns(age)": "held",
        "dose": "held",
        "arm:sex": "absent",
    }
    own = rows[rows.site == 0]
    assert np.mean(own.cost <= model.predict(own[["arm", "age", "dose"]], site=0)) == pytest.approx(
        0.5, abs=0.04
    )


def test_a_model_that_a_site_cannot_fit_leaves_its_others_alone(plan):
    rows, whole = plan
    rows = rows.assign(stay=rows.stay.where(rows.site != 0), ward=rows.ward.where(rows.site != 1))
    model = fq.FederatedQuantileRegressor(study=STUDY).fit(rows, rows.cost, rows.site)
    assert model["stay"].sites_left_out_ == {"0": "It does not hold 'stay'."}
    assert model["surgery"].sites_ == ("0", "2", "3")
    assert model["adjusted"].sites_ == whole["adjusted"].sites_
    assert np.abs(z_scores(model["adjusted"], whole["adjusted"].coef_)).max() < 1.5


def test_a_model_that_no_site_can_fit_is_named():
    rows = patients().drop(columns="stay")
    with pytest.warns(fq.InferenceWarning, match="Model 'stay': It is not fitted. No site"):
        model = fq.FederatedQuantileRegressor(study=STUDY).fit(rows, rows.cost, rows.site)
    assert "stay" not in model.models_
    with pytest.raises(fq.NotIdentifiedError, match="does not hold 'stay'"):
        model["stay"]


def test_rounds_serve_every_model_with_imputed_cells_too():
    crude, adjusted = [], []
    # One fit's slopes share their noise, so its distances are nearly one draw.
    for seed in range(4, 8):
        rows = patients(seed, 3, 300)
        seen = rows.assign(age=rows.age.mask(np.arange(len(rows)) % 10 == 0))
        model = fq.FederatedQuantileRegressor(study=STUDY, method="iterative")
        model.fit(seen, seen.cost, seen.site)
        crude.append(distances(model["crude"], rows, "cost ~ arm", rows.cost).max())
        adjusted.append(distances(model["adjusted"], rows, FORMULA, rows.cost).mean())
    assert np.mean(crude) < 0.6 and np.mean(adjusted) < 0.7
    imputed = {name: model[name].site_table()["imputed"].sum() for name in ("crude", "adjusted")}
    assert imputed == pytest.approx({"crude": 0, "adjusted": 90}, abs=10)


def test_a_value_outside_a_domain_refuses_the_table():
    rows = patients(sites=1)
    rows.loc[7, "cost"] = 0
    with pytest.raises(
        fq.InputError, match=r"'a', model 'adjusted': log\(cost\).*first 0 in row 7"
    ):
        fq.summarize(STUDY, rows, site="a")


def test_summaries_of_other_formulas_are_refused():
    rows = patients(sites=2)
    made = [
        fq.FederatedQuantileRegressor(formula=formula).summarize(own, own.cost, site=site)
        for formula, (site, own) in zip(["age", "log(age)"], rows.groupby("site"), strict=True)
    ]
    with pytest.raises(fq.SummaryError, match="is for the formula"):
        fq.FederatedQuantileRegressor().combine(made)
    plain = fq.FederatedQuantileRegressor().summarize(rows[["age"]], rows.cost, site="plain")
    with pytest.raises(fq.SummaryError, match="is for the formula"):
        fq.FederatedQuantileRegressor().combine([made[0], plain])
    with pytest.raises(fq.InputError, match="The study has models"):
        fq.FederatedQuantileRegressor(formula="age", study=STUDY).combine(made)
