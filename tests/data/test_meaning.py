"""The checks of meaning, as the Python classes meet them, and their false alarms."""

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.data.meaning.codes import suspect_codes
from fedquantile.notes import Note, gathered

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
    lambda X, y: fq.QuantileRegressor().fit(X, y),
    lambda X, y: fq.FederatedQuantileRegressor().summarize(X, y, site="a"),
    lambda X, y: fq.PersonalizedConformalRegressor().fit_conformalize(X, y),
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


@pytest.mark.parametrize("fit", ESTIMATORS)
def test_every_estimator_names_a_code_another_order_and_people_who_repeat(fit):
    X, y = rows(0)
    with pytest.warns(fq.DataWarning, match="'age' has -999 in 6 rows"):
        fit(X.assign(age=X.age.mask(X.index % 25 == 0, -999)), y)
    with pytest.warns(fq.DataWarning, match=r"pass y.loc\[X.index\]"):
        fit(X, y.sort_values())
    with pytest.warns(fq.DataWarning, match="'patient_id' has 50 values in 150 rows"):
        fit(X.assign(patient_id=X.index // 3), y)


@pytest.mark.parametrize("formula", [None, "age + log(weight)"])
def test_a_fit_on_one_table_names_new_rows_in_other_units(formula):
    model = fq.QuantileRegressor(formula=formula).fit(*rows(0))
    X = rows(1)[0]
    model.predict(X)
    for name, factor in (("age", 12), ("weight", 1000)):
        with pytest.warns(fq.UnitsWarning, match=f"'{name}' may be in other units"):
            model.predict(X.assign(**{name: factor * X[name]}))


def test_an_ordered_categoricals_reference_is_said():
    X, y = rows(0)
    X["dose"] = pd.Categorical(np.resize(["low", "high"], len(X)), ["low", "high"], ordered=True)
    with pytest.warns(fq.DataWarning, match="is 'high', which sorts first"):
        assert "dose[low]" in set(fq.QuantileRegressor().fit(X, y).coef_table()["term"])


@pytest.mark.filterwarnings("ignore::fedquantile.errors.HeterogeneityWarning")
def test_clinics_for_other_ages_are_not_in_other_units_but_pounds_are():
    model = fq.FederatedQuantileRegressor(0.5)
    sites = [rows(j, age=age) for j, age in enumerate([(8, 4), (30, 6), (55, 10), (84, 5)])]
    summaries = [model.summarize(X, y, site=f"s{j}") for j, (X, y) in enumerate(sites)]
    model.combine(summaries)
    for j in (8, 9):
        X, y = rows(j)
        summaries.append(model.summarize(X.assign(weight=2.2 * X.weight), y, site=f"s{j}"))
    with pytest.warns(fq.UnitsWarning, match="Sites 's8', 's9' may record .*'weight'") as raised:
        model.combine(summaries)
    assert sum(one.category is fq.UnitsWarning for one in raised) == 1


def test_many_sites_warnings_of_one_kind_become_one():
    notes = [Note(f"Site 's{j}': 'age' has {j} empty cells.", "DataWarning") for j in range(5)]
    other = Note("Site 's0': 'bmi' has 2 empty cells.", "DataWarning")
    first, second = gathered([*notes, other])
    assert first.text.endswith("Likewise 4 other sites: 's1', 's2', 's3', 's4'.")
    assert second == other
