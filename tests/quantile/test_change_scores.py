"""A left side of several columns, on every route, against the same outcome computed by hand."""

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")

# Without noise, which would differ between the two tables.
EXACT = fq.Policy(allow_order_statistics=True, allow_unsmoothed_rounds=True)
ARM = fq.Column("arm", "categorical", ("control", "treated"))
AGE = fq.Column("age")
PRE = fq.Column("pre", unit="mmHg", label="baseline")
LEFT_SIDES = {
    "post - pre": lambda rows: rows.post - rows.pre,
    "I(pre - post)": lambda rows: rows.pre - rows.post,
    "post / pre": lambda rows: rows.post / rows.pre,
    "log(post / pre)": lambda rows: np.log(rows.post / rows.pre),
    "log(post) - log(pre)": lambda rows: np.log(rows.post) - np.log(rows.pre),
    "(post - pre) / pre * 100": lambda rows: (rows.post - rows.pre) / rows.pre * 100,
}


def trial(n=900):
    """The treated start 15 higher and fall by 10, so that they end 5 higher."""
    rng = np.random.default_rng(0)
    treated, age = rng.random(n) < 0.5, rng.uniform(30, 80, n)
    pre = 140 + 15 * treated + rng.normal(0, 10, n)
    post = pre - 10 * treated + 0.2 * (age - 55) + rng.normal(0, 4, n)
    arm, site = np.where(treated, "treated", "control"), np.arange(n) % 3
    return pd.DataFrame({"arm": arm, "age": age, "pre": pre, "post": post, "site": site})


def study_of(formula=None, columns=(ARM, AGE, PRE), **more):
    models = {"change": {"formula": formula, "exposure": "arm"}} if formula else {}
    return fq.Study(outcome="post", columns=columns, quantiles=[0.5], models=models, **more)


def federated(rows, y=None, **settings):
    model = fq.FederatedQuantileRegressor(0.5, policy=EXACT, **settings)
    model.fit(rows, rows.post if y is None else y, rows.site)
    return model[model.models_[0]] if model.models_ else model


def one_table(rows, y=None, **settings):
    return fq.QuantileRegressor(0.5, **settings).fit(rows, rows.post if y is None else y)


UNLISTED = (ARM, AGE)
ROUTES = {
    "one table": lambda rows, f: one_table(rows, formula=f),
    "one table, study": lambda rows, f: one_table(rows, formula=f, study=study_of()),
    "sites": lambda rows, f: federated(rows, formula=f),
    "sites, study": lambda rows, f: federated(rows, formula=f, study=study_of(bounds=(50, 300))),
    "sites, unlisted": lambda rows, f: federated(rows, formula=f, study=study_of(None, UNLISTED)),
    "rounds": lambda rows, f: federated(rows, formula=f, method="exact"),
    "plan": lambda rows, f: federated(rows, study=study_of(f, bounds=(50, 300))),
    "plan, unlisted": lambda rows, f: federated(rows, study=study_of(f, UNLISTED)),
    "plan, rounds": lambda rows, f: federated(rows, study=study_of(f), method="exact"),
}


def by_hand(route, rows, y, right):
    if route.startswith("one table"):
        return one_table(rows, y, formula=right)
    method = "exact" if "rounds" in route else "one-shot"
    return federated(rows, y, formula=right, method=method)


def assert_alike(model, other, rows):
    ours, theirs = model.coef_table().set_index("term"), other.coef_table().set_index("term")
    assert set(ours.index) == set(theirs.index)
    assert ((ours.estimate - theirs.estimate).abs() < 0.2 * theirs.std_error).all()
    np.testing.assert_allclose(ours.std_error / theirs.std_error, 1, atol=0.1)
    ours, theirs = model.predict_band(rows[:20]), other.predict_band(rows[:20])
    for limit in ("estimate", "lower", "upper"):
        assert ((ours[limit] - theirs[limit]).abs() < 0.1 * (theirs.upper - theirs.lower)).all()


@pytest.mark.parametrize("route", ROUTES)
def test_a_change_is_fitted_and_predicted_as_the_change(route):
    rows = trial()
    model = ROUTES[route](rows, "post - pre ~ arm + age")
    np.testing.assert_allclose(model.coef_[model.terms_.index("arm[treated]")], -10, atol=1)
    assert_alike(model, by_hand(route, rows, rows.post - rows.pre, "arm + age"), rows)
    new = pd.DataFrame({"arm": ARM.levels, "age": 55})
    np.testing.assert_allclose(model.predict(new), [0, -10], atol=0.8)
    assert "of post - pre" in str(model)


@pytest.mark.parametrize("route", ["one table", "sites", "sites, study", "plan"])
@pytest.mark.parametrize("left", LEFT_SIDES)
def test_the_left_side_is_arithmetic(route, left):
    rows = trial()
    model = ROUTES[route](rows, f"{left} ~ arm + pre")
    assert_alike(model, by_hand(route, rows, LEFT_SIDES[left](rows), "arm + pre"), rows)


@pytest.mark.parametrize("route", [name for name in ROUTES if "unlisted" not in name])
def test_a_column_of_the_outcome_is_never_imputed(route):
    rows = trial()
    rows["pre"] = rows.pre.mask(np.random.default_rng(1).random(len(rows)) < 0.3)
    model, seen = ROUTES[route](rows, "post - pre ~ arm + pre"), rows.dropna()
    assert_alike(model, by_hand(route, seen, seen.post - seen.pre, "arm + pre"), seen)


@pytest.mark.parametrize("route", ["sites", "sites, study", "sites, unlisted", "plan"])
def test_other_columns_are_imputed_in_keeping_with_the_change(route):
    rows = trial(3000)
    change = rows.post - rows.pre
    rows["age"] = rows.age.mask((np.random.default_rng(1).random(3000) < 0.6) & (change > -5))
    table = ROUTES[route](rows, "post - pre ~ arm + age").coef_table(0.99).set_index("term")
    for term, truth in {"age": 0.2, "arm[treated]": -10}.items():
        assert table.lower[term] < truth < table.upper[term]


@pytest.mark.parametrize("route", ["sites", "sites, unlisted", "plan", "plan, unlisted"])
def test_other_columns_are_imputed_in_keeping_with_a_ratio(route):
    rows, rng = trial(1800), np.random.default_rng(1)
    ratio = (rows.post - rows.pre) / 50
    rows["pre"] = rng.lognormal(4.5, 0.8, len(rows))
    rows["post"] = rows.pre * np.exp(ratio)
    rows["age"] = rows.age.mask((rng.random(len(rows)) < 0.7) & (ratio > -0.1))
    rows["pre"] = rows.pre.mask(rng.random(len(rows)) < 0.1)
    formula = "log(post / pre) ~ arm + age"
    model = (
        federated(rows, study=study_of(formula))
        if route == "plan"
        else ROUTES[route](rows, formula)
    )
    slope = model.coef_table(0.99).set_index("term").loc["age"]
    assert slope.lower < 0.2 / 50 < slope.upper


def test_a_change_in_the_plan_does_not_spoil_the_baseline_that_another_model_imputes():
    rows = trial(1800)
    hidden = (np.random.default_rng(1).random(len(rows)) < 0.7) & (rows.post > 145)
    models = {"change": {"formula": "post - pre ~ arm"}, "end": {"formula": "arm + age + pre"}}
    study = fq.Study(outcome="post", columns=[ARM, AGE, PRE], models=models)
    plan = fq.FederatedQuantileRegressor(0.5, study=study)
    plan.fit(rows.assign(pre=rows.pre.mask(hidden)), rows.post, rows.site)
    slope = plan["end"].coef_table(0.99).set_index("term").loc["pre"]
    assert slope.lower < 1 < slope.upper


@pytest.mark.parametrize("route", ["sites", "sites, study", "plan", "plan, unlisted"])
def test_a_site_that_lacks_a_column_of_the_outcome_stays_out(route):
    rows = trial()
    model = ROUTES[route](rows.assign(pre=rows.pre.mask(rows.site == 2)), "post - pre ~ arm")
    rest = rows[rows.site != 2]
    assert model.sites_ == ("0", "1")
    assert_alike(model, by_hand(route, rest, rest.post - rest.pre, "arm"), rows)


def test_y_is_a_column_of_the_left_side_or_its_value():
    rows, model = trial(), fq.QuantileRegressor(formula="post - pre ~ arm")
    change, without = rows.post - rows.pre, rows.drop(columns="post")
    plain = one_table(rows, change, formula="arm")
    given = [(rows, change), (rows, rows.pre), (without, rows.post), (without, rows.post.values)]
    for X, y in given:
        np.testing.assert_allclose(model.fit(X, y).coef_, plain.coef_)
        assert model.score(X, y) == pytest.approx(plain.score(rows, change))
    with pytest.raises(fq.InputError, match="y is neither"):
        model.fit(rows, rows.age)
    with pytest.raises(fq.InputError, match="X lacks 'post'"):
        model.fit(without, change)
    for y in (rows.post, rows.post.values, change.values):
        with pytest.raises(fq.InputError, match=r"Site 'A'.*X lacks 'pre'"):
            fq.FederatedQuantileRegressor(formula=model.formula).summarize(
                rows.drop(columns="pre"), y, site="A"
            )


@pytest.mark.parametrize("route", ["one table", "sites", "sites, study", "plan"])
def test_an_outcome_that_is_not_defined_or_not_numeric_is_refused(route):
    rows = trial()
    with pytest.raises(fq.InputError, match=r"post / pre is not defined for 1 row.*in row 7"):
        ROUTES[route](rows.assign(pre=rows.pre.mask(rows.index == 7, 0)), "post / pre ~ arm")
    with pytest.raises(fq.InputError, match=r"has levels|must be numeric"):
        ROUTES[route](rows, "post - arm ~ age")


@pytest.mark.parametrize("fit", [one_table, federated])
def test_y_must_not_contradict_a_left_side_of_one_column(fit):
    rows = trial()
    with pytest.raises(fq.InputError, match="from 'pre', but y is 'post'"):
        fit(rows, formula="pre ~ arm")
    with pytest.raises(fq.InputError, match=r"but y is log\(post\)"):
        fit(rows, np.log(rows.post), formula="log(post) ~ arm")
    capped = rows.post.clip(upper=150)
    expected = fit(rows, capped, formula="arm").coef_
    np.testing.assert_allclose(fit(rows, capped, formula="post ~ arm").coef_, expected)


def test_a_difference_of_dates_is_refused():
    rows = trial()
    dates = {name: pd.to_datetime(rows[name], unit="D") for name in ("pre", "post")}
    with pytest.raises(fq.InputError, match="Convert them to days"):
        one_table(rows.assign(**dates), formula="post - pre ~ arm")


def test_a_censored_time_cannot_be_part_of_a_change():
    rows, formula = trial(), "post - pre ~ arm"
    event = rows.index % 5 > 0
    with pytest.raises(fq.InputError, match="event belongs to"):
        fq.QuantileRegressor(formula=formula).fit(rows, rows.post, event=event)
    with pytest.raises(fq.InputError, match="event belongs to"):
        fq.FederatedQuantileRegressor(formula=formula).fit(rows, rows.post, rows.site, event=event)
    with pytest.raises(fq.InputError, match="event belongs to"):
        study_of(formula, event="died")


def test_a_subgroup_may_be_chosen_by_the_baseline():
    rows = trial(1800)
    models = {"high": {"formula": "post - pre ~ arm", "where": {"pre": [140, 300]}}}
    model = federated(rows, study=fq.Study(outcome="post", columns=[ARM, PRE], models=models))
    high = rows[rows.pre >= 140]
    assert_alike(model, federated(high, high.post - high.pre, formula="arm"), rows)


def test_two_models_whose_outcomes_differ_in_one_person_cannot_be_subtracted():
    models = {"all": {"formula": "post ~ age"}, "one": {"formula": "post + 1000 * rare ~ age"}}
    model = fq.FederatedQuantileRegressor(
        study=fq.Study(outcome="post", columns=[AGE], models=models)
    )
    rows, moved = trial(100), []
    for person in range(60):
        table = rows.assign(rare=1.0 * (rows.index == person))
        plain, raised = (
            one.fit for one in model.summarize(table, rows.post, site="A").models.values()
        )
        moved.append(raised.at_mean[1] - plain.at_mean[1])
    below = (rows.post < rows.post.median())[:60]
    # With the same noise in both, only those below the median would move it.
    assert abs(np.corrcoef(moved, below)[0, 1]) < 0.5


@pytest.mark.parametrize("route", ["sites", "sites, study", "plan, unlisted"])
def test_a_saved_model_is_still_of_the_change(route, tmp_path):
    rows = trial()
    model = ROUTES[route](rows, "log(POST / pre) ~ arm")
    model.save(tmp_path / "model.json")
    loaded = fq.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict(rows), model.predict(rows))
    np.testing.assert_allclose(loaded.fit(rows, rows.post, rows.site).coef_, model.coef_)


@pytest.mark.parametrize("study", [None, study_of(missing_codes=[-999])])
def test_a_centile_is_that_of_the_change_however_the_outcome_is_given(study):
    rows = trial()
    model = fq.FederatedQuantileRegressor([0.1, 0.5, 0.9], formula="post - pre ~ arm", study=study)
    model.fit(rows, rows.post, rows.site)
    change = rows.post - rows.pre
    centiles = model.predict_cdf(rows[["arm"]], change)
    for share in (0.1, 0.5, 0.9):
        assert abs(np.mean(centiles <= share) - share) < 0.04
    for X, y in [
        (rows, rows.post),
        (rows, rows.post.to_numpy()),
        (rows, change.rename("post")),
        (rows.drop(columns="post"), rows.post),
    ]:
        np.testing.assert_allclose(model.predict_cdf(X, y), centiles)
    with pytest.raises(fq.InputError, match="lacks 'pre'"):
        model.predict_cdf(rows[["arm"]], rows.post)


@pytest.mark.parametrize("formula", ["arm", "post - pre ~ arm"])
def test_a_missing_code_has_no_centile(formula):
    rows, study = trial(), study_of(missing_codes=[-999])
    model = fq.FederatedQuantileRegressor([0.1, 0.5, 0.9], formula=formula, study=study)
    model.fit(rows, rows.post, rows.site)
    new = rows[:3].assign(post=[-999, 140, 150])
    for X in (new, new.drop(columns="post")):
        assert np.isnan(model.predict_cdf(X, new.post)).tolist() == [True, False, False]
