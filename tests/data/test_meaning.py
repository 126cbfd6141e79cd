"""The checks of meaning, as the Python classes meet them, and their false alarms."""

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from sklearn.linear_model import LinearRegression

import fedquantile as fq
from fedquantile.notes import Note, gathered, recorded
from fedquantile.tables.checks.cells import suspect_codes

HONEST = {
    "age": lambda rng, n: rng.integers(18, 101, n),
    "age of the old": lambda rng, n: rng.normal(82, 7, n).round(),
    "saturation": lambda rng, n: (100 - rng.gamma(2, 1.5, n)).round(),
    "pressure": lambda rng, n: rng.normal(80, 12, n).round(),
    "stay": lambda rng, n: rng.lognormal(1.5, 1, n).round(),
    "count": lambda rng, n: rng.negative_binomial(1, 0.3, n),
    "change": lambda rng, n: rng.normal(0, 3, n).round(),
    "scale": lambda rng, n: rng.integers(-3, 4, n),
    "score to 9": lambda rng, n: rng.integers(1, 10, n),
}
ESTIMATORS = [
    lambda X, y, study=None, **roles: fq.QuantileRegressor(study=study).fit(X, y, **roles),
    lambda X, y, study=None, **roles: fq.FederatedQuantileRegressor(study=study).summarize(
        X, y, site="a", **roles
    ),
    lambda X, y, study=None, **roles: fq.PersonalizedConformalRegressor(
        study=study
    ).fit_conformalize(X, y, **roles),
]


def rows(seed, n=150, age=(55, 10)):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"age": rng.normal(*age, n).round(1), "weight": rng.normal(75, 12, n)})
    return X, 0.1 * X.age + rng.normal(size=n)


@pytest.mark.parametrize("kind", HONEST)
def test_honest_columns_seldom_have_suspect_codes(kind):
    rng = np.random.default_rng(0)
    samples = [HONEST[kind](rng, n).astype(float) for n in (30, 100, 1000, 5000) * 25]
    assert sum(bool(suspect_codes(values)) for values in samples) <= 1


@pytest.mark.parametrize("kind", HONEST)
@pytest.mark.parametrize("code", [-999, -99, 9999, -1000, 5555])
def test_a_code_is_found_in_any_of_them(kind, code):
    values = HONEST[kind](np.random.default_rng(0), 300).astype(float)
    values[::30] = code
    assert suspect_codes(values) == [code]


def study_of(*columns, **settings):
    return fq.Study(outcome="y", columns=[fq.Column("weight"), *columns], **settings)


@pytest.mark.parametrize("fit", ESTIMATORS)
def test_a_code_is_refused_until_the_study_says_what_it_is(fit):
    X, y = rows(0)
    coded = X.assign(age=X.age.mask(X.index % 30 == 0, -999))
    with pytest.raises(fq.InputError, match=r"'age' has -999 in 5 rows.*missing_codes.*range"):
        fit(coded, y)
    with pytest.raises(fq.InputError, match=r"outcome 'age' has 9999 in 1 rows.*bounds"):
        fit(X, y.mask(y.index == 0, 9999))
    with recorded():
        fit(coded, y, study_of(fq.Column("age", missing_codes=[-999])))
        fit(coded, y, study_of(fq.Column("age", range=(-1000, 120))))


def test_a_zero_is_a_code_in_a_measurement_but_not_in_a_fee():
    X, y = rows(0)
    values = (2.5 * X.weight).mask(X.index % 9 == 0, 0)
    fq.QuantileRegressor().fit(X[["age"]].assign(fee=values), y)
    with pytest.raises(fq.InputError, match="'chol' has 0 in 17 rows"):
        fq.QuantileRegressor().fit(X[["age"]].assign(chol=values), y)


@pytest.mark.parametrize("fit", ESTIMATORS)
def test_another_order_is_refused(fit):
    X, y = rows(0)
    with pytest.raises(fq.InputError, match=r"pass y.loc\[X.index\]"):
        fit(X, y.sort_values())
    fit(X.loc[y.sort_values().index], y.sort_values().to_numpy())


@pytest.mark.parametrize("fit", ESTIMATORS)
def test_people_who_repeat_are_refused_until_it_is_said_whether_they_do(fit):
    X, y = rows(0, 300)
    X["patient_id"] = X.index // 3
    for study in (None, study_of()):
        with pytest.raises(fq.InputError, match="'patient_id' has 100 values in 300 rows"):
            fit(X, y, study)
    fit(X, y, groups=False)
    fit(X, y, study_of(id=False))
    fit(X, y, study_of(id="patient_id"))


def test_sites_may_each_number_their_own_people():
    X, y = rows(0, 300)
    model = fq.FederatedQuantileRegressor(0.5, formula="age")
    model.fit(X.assign(patient_id=X.index % 100), y, sites=X.index // 100)
    assert model.coef_ == pytest.approx([0.1], abs=0.03)


def survival(n=600):
    """The median time is twice as long with treatment."""
    rng = np.random.default_rng(0)
    arm, end = rng.integers(0, 2, n), rng.uniform(100, 900, n)
    time = 100 * 2.0**arm * rng.lognormal(0, 0.5, n)
    return pd.DataFrame({"arm": arm, "time": np.minimum(time, end), "CNSR": 1 * (time > end)})


@pytest.mark.parametrize("fit", ESTIMATORS)
def test_a_time_needs_its_event_and_one_that_marks_censoring_must_be_turned(fit):
    d = survival()
    with pytest.raises(fq.InputError, match=r"'CNSR' like its event.*event=False"):
        fit(d[["arm", "CNSR"]], d.time)
    with pytest.raises(fq.InputError, match="not clear which rows had the event"):
        fit(d[["arm"]], d.time, event=d.CNSR)
    with recorded():
        fit(d[["arm", "CNSR"]], d.time, event=False)
        fit(d, d.time, fq.Study(outcome="time", columns=[fq.Column("arm")], event=False))
        fit(d[["arm"]], d.time, event=d.CNSR == 0)


def test_an_event_that_was_turned_under_its_old_name_is_taken():
    d = survival()
    with recorded():
        model = fq.QuantileRegressor(formula="log(time) ~ arm").fit(d, d.time, event=1 - d.CNSR)
    assert model.coef_ == pytest.approx([np.log(2)], abs=0.12)


@pytest.mark.parametrize("as_file", [False, True])
def test_a_mapping_may_not_hide_what_the_event_is_called(as_file, tmp_path):
    table = d = survival()
    if as_file:
        d.to_csv(table := tmp_path / "a.csv", index=False)
    study = fq.Study(outcome="time", columns=[fq.Column("arm")], event="died", quantiles=[0.3])
    with pytest.raises(fq.InputError, match="taken from 'CNSR'"):
        fq.summarize(study, table, site="a", mapping={"columns": {"died": {"name": "CNSR"}}})
    turned = {"columns": {"died": {"name": "CNSR", "levels": {"0": 1, "1": 0}}}}
    assert fq.summarize(study, table, site="a", mapping=turned).rows.events == pytest.approx(
        sum(d.CNSR == 0), abs=4
    )


@pytest.mark.parametrize(
    ("label", "refused"),
    [
        ("1=censored", True),
        ("Censoring indicator", True),
        ("Status (0 = died, 1 = alive)", True),
        ("censored=1, event=0", True),
        ("1=event, 0=censored", False),
        ("0 = censored; 1 = dead", False),
        ("Death (1 = not censored)", False),
        ("Died in follow-up", False),
    ],
)
def test_nor_may_a_label_contradict_it(label, refused, tmp_path):
    d, path = survival().rename(columns={"CNSR": "status"}), tmp_path / "a.dta"
    d.status = 1 - d.status
    d.to_stata(path, write_index=False, variable_labels={"status": label})
    plain = {"outcome": "time", "columns": [fq.Column("arm")], "event": "status", "quantiles": 0.3}
    if refused:
        with pytest.raises(fq.InputError, match="event_observed"):
            fq.summarize(fq.Study(**plain), path, site="a")
        plain |= {"event_observed": [1], "event_censored": [0]}
    assert fq.summarize(fq.Study(**plain), path, site="a").rows.events == pytest.approx(
        d.status.sum(), abs=4
    )


def test_negative_times_are_said_unless_they_are_logarithms():
    d = survival()
    early = d.time.mask(d.index < 6, -d.time)
    for y, said in ((early, True), (early / 365.25, True), (np.log(d.time / 100), False)):
        with recorded() as notes:
            fq.QuantileRegressor().fit(d[["arm"]], y, event=d.CNSR == 0)
        assert any("are negative" in note.text for note in notes) == said


@pytest.mark.parametrize("fit", ESTIMATORS)
def test_an_outcome_of_two_values_is_no_regression(fit):
    X, y = rows(0)
    with pytest.raises(fq.InputError, match=r"only two values.*classification"):
        fit(X, y > 5.5)


@pytest.mark.parametrize("fit", ESTIMATORS)
def test_a_column_that_is_empty_just_for_censored_times_is_refused(fit):
    d = survival()
    X = d[["arm"]].assign(size_at_relapse=rows(0, 600)[0].weight.where(d.CNSR == 0))
    with pytest.raises(fq.InputError, match="'size_at_relapse' is empty just when the time is"):
        fit(X, d.time, event=d.CNSR == 0)


@pytest.mark.parametrize("fit", ESTIMATORS[:2])
def test_a_question_that_was_asked_of_some_needs_its_condition(fit):
    X, y = rows(0)
    X = X.assign(smoker=1 * (X.index % 3 > 0), cigs=(X.index % 17 + 1).where(X.index % 3 > 0))
    with pytest.raises(fq.InputError, match=r"only_if = \{ smoker = \[1\] \}"):
        fit(X, y)
    fit(X.fillna(0), y)


def two_groups(name, usual, odd):
    """The summaries of three sites whose column is drawn by `usual`, and one by `odd`."""
    study = fq.Study(outcome="y", columns=[fq.Column(name)], quantiles=[0.5])
    summaries = []
    for j, draw in enumerate([usual, usual, usual, odd]):
        rng = np.random.default_rng(j)
        table = pd.DataFrame({name: draw(rng), "y": rng.normal(size=200)})
        summaries.append(fq.summarize(study, table, site=f"s{j}"))
    return study, summaries


def normal(mean, spread):
    return lambda rng: rng.normal(mean, spread, 200)


def skewed(median):
    return lambda rng: rng.lognormal(np.log(median), 0.7, 200)


@pytest.mark.parametrize(
    ("name", "usual", "odd"),
    [
        ("weight", normal(75, 13), normal(82 * 2.2, 15 * 2.2)),
        ("x", normal(75, 13), normal(75 * 2.2, 13 * 2.2)),
        ("height", normal(170, 9), normal(1.68, 0.1)),
        ("height", normal(170, 9), normal(66, 4)),
        ("glucose", normal(5.5, 1.2), normal(105, 25)),
        ("hba1c", normal(7, 1.2), normal(53, 13)),
        ("age", normal(55, 12), normal(58 * 12, 11 * 12)),
        ("temperature", normal(37.2, 0.7), normal(99, 1.2)),
        ("stay", skewed(6), skewed(6 / 7)),
        ("cost", skewed(5000), skewed(6)),
        ("change", normal(0, 1), normal(0, 1000)),
    ],
)
def test_a_site_in_other_units_is_refused_unless_the_study_says_that_they_agree(name, usual, odd):
    study, summaries = two_groups(name, usual, odd)
    with pytest.raises(fq.InputError, match=f"site 's3', '{name}' seems to be in other units"):
        fq.FederatedQuantileRegressor(study=study).combine(summaries)
    with recorded():
        model = fq.FederatedQuantileRegressor(study=replace(study, units_agree=True))
        assert model.combine(summaries).terms_ == (name,)


@pytest.mark.parametrize(
    ("name", "usual", "odd"),
    [
        ("age", normal(55, 12), normal(8, 2)),
        ("age", normal(30, 5), normal(75, 12)),
        ("rent", normal(600, 100), normal(1380, 230)),
        ("price", skewed(100), skewed(1200)),
        ("x", skewed(10), skewed(50)),
        ("x", normal(20, 4), normal(46, 9)),
        ("latitude", normal(34, 0.1), normal(52, 0.1)),
    ],
)
def test_sites_that_truly_differ_in_size_are_used(name, usual, odd):
    study, summaries = two_groups(name, usual, odd)
    with recorded() as notes:
        fq.FederatedQuantileRegressor(study=study).combine(summaries)
    assert not [note for note in notes if "units" in note.text]


def weighed(seed, ages, factor=1.0):
    rng = np.random.default_rng(seed)
    age = rng.uniform(*ages, 200)
    kilograms = (8 + 3.3 * np.minimum(age, 19)) * rng.lognormal(0, 0.12, 200)
    return pd.DataFrame({"age": age, "weight": factor * kilograms})


def test_a_predictor_borrows_from_other_ages_but_not_from_pounds():
    study = fq.Study(outcome="weight", columns=[fq.Column("age")])
    tables = {"children": weighed(0, (5, 9)), "pounds": weighed(1, (14, 30), 2.2046)}
    sources = [fq.summarize(study, table, site=site) for site, table in tables.items()]
    d = weighed(2, (14, 30))
    for agree in (False, True):
        cp = fq.PersonalizedConformalRegressor(study=replace(study, units_agree=agree))
        with recorded():
            cp.fit(d, d.weight, sources=sources, site="target")
        notes = cp.source_weights_.set_index("source").note
        assert notes.str.contains("other units").to_dict() == {
            "children": False,
            "pounds": not agree,
        }


@pytest.mark.parametrize("formula", [None, "age + log(weight)"])
def test_a_fit_on_one_table_predicts_nothing_from_a_code_or_other_units(formula):
    model = fq.QuantileRegressor(formula=formula).fit(*rows(0))
    X = rows(1)[0]
    right = model.predict(X)
    with recorded():
        for name, factor in (("age", 12), ("weight", 1000), ("weight", 2.2)):
            assert np.isnan(model.predict(X.assign(**{name: factor * X[name]}))).all()
        assert np.isnan(model.predict(X[:1].assign(age=660)))
        coded = model.predict(X.assign(weight=X.weight.mask(X.index == 0, -999)))
    assert np.isnan(coded[0])
    assert coded[1:] == pytest.approx(right[1:])
    assert np.isfinite(model.predict(pd.DataFrame({"age": range(121), "weight": 70}))).all()


def test_a_predictor_gives_no_interval_that_such_cells_would_make_invalid():
    X, y = rows(0)
    new, first = rows(1)[0], np.arange(150) == 0
    coded, blank = (new.assign(age=new.age.mask(first, cell)) for cell in (-999, np.nan))
    own = fq.PersonalizedConformalRegressor().fit_conformalize(X, y)
    with pytest.warns(fq.UnitsWarning, match="count as empty"):
        assert np.array_equal(own.predict_interval(coded)[1], own.predict_interval(blank)[1])
    with recorded():
        point, bounds = own.predict_interval(new.assign(age=12 * new.age))
    assert np.isinf(bounds).all()
    assert np.isnan(point).all()
    for method in ("pfcp", "split"):
        mine = LinearRegression().fit(*rows(2))
        cp = fq.PersonalizedConformalRegressor(mine, method=method).fit_conformalize(X, y)
        with recorded():
            bounds = cp.predict_interval(coded)[1]
        assert np.array_equal(np.isinf(bounds).all(axis=(1, 2)), first)


def test_many_sites_warnings_of_one_kind_become_one():
    notes = [
        Note(f"Site 's{j}': 'age' has {j} empty cells.", "DataWarning", f"s{j}", "age")
        for j in range(5)
    ]
    other = Note("Site 's0': 'bmi' has 2 empty cells.", "DataWarning", "s0", "bmi")
    first, second = gathered([*notes, other])
    assert first.text.endswith("Likewise 4 other sites: 's1', 's2', 's3', 's4'.")
    assert second == other
