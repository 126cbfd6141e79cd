"""The policy on a plan as a whole."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.linalg import orth

import fedquantile as fq
from fedquantile.disclosure.overlap import rows_to_drop
from fedquantile.disclosure.site import Site
from fedquantile.notes import recorded
from fedquantile.tables.design import Design
from fedquantile.tables.rows import table_rows

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")

COLUMNS = [
    fq.Column("age"),
    fq.Column("dose"),
    fq.Column("arm", "categorical", ("a", "b")),
    fq.Column("sex", "categorical", ("f", "m")),
]


def patients(n=200, seed=0):
    rng = np.random.default_rng(seed)
    columns = {
        c.name: rng.choice(c.levels, n) if c.levels else rng.uniform(20, 80, n) for c in COLUMNS
    }
    return pd.DataFrame(columns).assign(y=rng.normal(size=n), z=rng.normal(size=n))


def door(rows, *, id=None, missing="auto", **models):
    study = fq.Study(outcome="y", columns=COLUMNS, models=models, id=id, missing=missing)
    return Site(table_rows(rows, study), site="s", policy="default")


def row_sets(door):
    each = {name: one.data for name, one in door.models.rows.items()} | {"": door.data}
    return {name: set(data.positions.tolist()) for name, data in each.items()}


@pytest.mark.parametrize(("missing", "left_out"), [("drop", {3, 4}), ("auto", set())])
def test_models_that_would_differ_by_two_rows_get_the_same(missing, left_out):
    rows = patients()
    rows.loc[[3, 4], "dose"] = np.nan
    models = {"crude": {"formula": "arm"}, "adjusted": {"formula": "arm + dose"}}
    sets = row_sets(door(rows, missing=missing, **models))
    assert sets["crude"] == sets["adjusted"] == sets[""] == set(range(200)) - left_out


def test_models_may_differ_by_many_rows():
    rows = patients()
    rows.loc[:29, "dose"] = np.nan
    sets = row_sets(door(rows, missing="drop", crude={"formula": "arm"}, full={}))
    assert (len(sets["crude"]), len(sets["full"])) == (200, 170)


@pytest.mark.parametrize("model", [{"formula": "z ~ dose"}, {"where": {"age": [0, 99]}}])
def test_a_model_that_lacks_one_row_gives_up_ten_and_costs_the_others_none(model):
    rows = patients()
    rows.loc[5, ["z", "age"]] = np.nan, 100
    sets = row_sets(door(rows, first={"formula": "arm"}, second=model))
    assert len(sets["first"]) == len(sets[""]) == 200
    assert 5 not in sets["second"] and 186 <= len(sets["second"]) <= 190


def test_two_subgroups_do_not_leave_one_person_between_them():
    rows = patients()
    rows.loc[0, "age"] = 50.0005
    young, old = ({"formula": "dose", "where": {"age": r}} for r in ([0, 50], [50.001, 99]))
    sets = row_sets(door(rows, young=young, old=old))
    assert len(sets[""] - sets["young"] - sets["old"]) == 10


def test_a_subgroup_does_not_leave_one_person_of_a_level_outside():
    rows = patients()
    rows.loc[(rows.sex == "m") & (rows.arm == "b"), "arm"] = "a"
    rows.loc[0, ["sex", "arm"]] = "m", "b"
    sets = row_sets(door(rows, women={"formula": "arm + dose", "where": {"sex": "f"}}))
    assert len(set(rows.index[rows.arm == "b"]) - sets["women"]) >= 3


def test_a_subgroup_is_not_all_the_known_ages_but_one():
    rows = patients()
    rows.loc[:29, "age"], rows.loc[50, "age"] = np.nan, 104
    sets = row_sets(door(rows, m={"formula": "age", "where": {"age": [0, 99]}}))
    assert len(sets[""]) == 200 and 156 <= len(sets["m"]) <= 160


def test_people_count_and_not_their_rows():
    rows = patients(600).assign(person=np.arange(600) // 12)
    rows.loc[:23, "z"] = np.nan
    sets = row_sets(door(rows, id="person", other={"formula": "z ~ dose"}))
    assert rows.person[list(sets[""] - sets["other"])].nunique() == 10


@pytest.mark.parametrize(
    ("formula", "rare"),
    [
        ("arm * sex", lambda rows: (rows.arm == "b") & (rows.sex == "m")),
        ("ns(age, knots=[40, 70], boundary=[20, 80])", lambda rows: rows.age > 70),
    ],
)
def test_no_cell_or_interval_holds_two_people(formula, rare):
    rows = patients()
    rows = rows.drop(rows.index[rare(rows)][2:]).reset_index(drop=True)
    found = door(rows, model={"formula": formula})
    assert not row_sets(found)["model"] & set(rows.index[rare(rows)])
    assert found.models.rows["model"].smallest_cell >= 3


def test_an_interaction_is_withheld_where_its_rare_rows_cannot_be_spared():
    rows = patients(26)
    rows["arm"], rows["sex"] = list("ab" * 13), list("ffff" * 4 + "mfmfmfmfmm")
    model = door(rows, model={"formula": "arm * sex"}).models.rows["model"]
    assert model.data.table.names == ("arm", "sex") and list(model.data.withheld) == ["arm:sex"]
    assert len(model.data) == 26


def test_close_knots_of_several_models_do_not_mark_off_a_person():
    rows = patients()
    rows = rows[~rows.age.between(49, 51)].reset_index(drop=True)
    rows.loc[0, "age"] = 50
    formulas = [f"ns(age, knots=[{knot}], boundary=[20, 80])" for knot in (49.5, 50.5)]
    sets = row_sets(door(rows, one={"formula": formulas[0]}, two={"formula": formulas[1]}))
    assert 0 in sets["one"] and 0 not in sets["two"]


def test_the_terms_of_all_models_share_one_budget():
    models = {f"m{k}": {"formula": f"I(dose^{1 + k / 100})"} for k in range(12)}
    found = door(patients(30), **models).models
    assert len(found.rows) == 8 and "distinct terms" in str(found.refusals["m8"])


def test_all_models_have_the_same_imputations():
    rows = patients()
    rows.loc[:29, "dose"] = np.nan
    found = door(rows, a={"formula": "dose"}, b={"formula": "z ~ arm * dose"})
    tables = [found.data.table, *(one.data.table for one in found.models.rows.values())]
    doses = [table.select(["dose"]).values[0] for table in tables]
    np.testing.assert_array_equal(doses[1:], [doses[0]] * 2)


def test_a_column_that_a_subgroup_lacks_is_not_imputed_for_it():
    rows = patients(300)
    rows["sex"] = ["m"] * 100 + ["f"] * 200
    rows.loc[:99, "dose"] = np.nan
    found = door(rows, men={"formula": "age + dose", "where": {"sex": "m"}})
    assert found.models.rows["men"].data.table.names == ("age",)


@settings(max_examples=60)
@given(st.lists(st.integers(0, 14), min_size=16, max_size=16))
def test_no_sum_or_difference_of_sets_is_a_few_people(sizes):
    wanted = np.repeat(list(product([True, False], repeat=4)), sizes, axis=0).reshape(-1, 4)
    sets, units = [np.ones(len(wanted) + 20, bool)], np.arange(len(wanted) + 20)
    for chosen in np.vstack([wanted, np.zeros((20, 4), bool)]).T:
        while len(dropped := rows_to_drop(chosen, sets, units, 10)):
            chosen[dropped] = False
        sets.append(chosen)
    for signs in product([-1, 0, 1], repeat=5):
        assert not 0 < np.abs(np.array(signs) @ np.array(sets)).sum() < 10


@pytest.mark.parametrize(("min_cell", "recovered"), [(1, True), (3, False)])
def test_the_one_treated_person_outside_a_subgroup_cannot_be_subtracted(min_cell, recovered):
    rows = patients()
    young = np.flatnonzero(rows.age < 30)
    rows.loc[young[1:], "dose"] = 0
    study = fq.Study(outcome="y", columns=COLUMNS[:2], models={"m": {"where": {"age": [30, 99]}}})
    summary = fq.summarize(
        study, rows, site="s", policy=fq.Policy(min_cell=min_cell), only="coefficients"
    )

    def sums(part):
        mean, covariance = part.moments.mean, part.moments.covariance
        return part.rows.used * np.array([mean[1], covariance[0, 1] + mean[0] * mean[1]])

    dose, product = sums(summary) - sums(summary.models["m"])
    assert np.allclose([product / dose, dose], rows.loc[young[0], ["age", "dose"]]) == recovered
    assert summary.models["m"].rows.used >= 200 - len(young) - 4


@settings(max_examples=15)
@given(st.integers(0, 10**6))
def test_no_combination_of_the_models_sums_is_one_row(seed):
    rows = patients(70, seed)
    rows["dose"] *= np.random.default_rng(seed).random(70) < 0.25
    rows["arm"] = np.where(rows.age > 62, "b", rows.arm.mask(rows.index > 0, "a"))
    found = door(
        rows,
        old={"where": {"age": [28, 99]}},
        young={"formula": "dose + sex", "where": {"age": [0, 62]}},
        bent={"formula": "sqrt(dose) + sex"},
    )
    blocks = []
    for data in [found.data, *(model.data for model in found.models.rows.values())]:
        terms = Design(data.table.columns).encode(data.table)
        blocks.append(np.zeros((70, 1 + terms.shape[1])))
        blocks[-1][data.positions] = np.column_stack([np.ones(len(terms)), terms])
    assert np.square(orth(np.hstack(blocks), 1e-10)).sum(axis=1).max() < 1 - 1e-6


def test_the_log_warns_when_a_subgroup_alone_has_gained_one_person():
    models = {"m": {"formula": "dose", "where": {"age": [50, 99]}}}
    study, rows = fq.Study(outcome="y", columns=COLUMNS, models=models), patients()
    later = patients(30, 1).assign(age=[60.0, *np.linspace(20, 45, 29)])
    with recorded() as notes:
        for table in (rows, rows, pd.concat([rows, later], ignore_index=True)):
            assert not notes
            fq.summarize(study, table, site="s", only="coefficients", log=True)
    assert "about 1 person(s) in a model differ" in notes[0].text
