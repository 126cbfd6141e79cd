import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.steps.draft.study import draft_study
from fedquantile.tables.readers.files import read_table
from fedquantile.tables.typing import typed_frame

N = 120


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame(
        {
            "age": rng.integers(20, 80, N),
            "dose": rng.normal(5, 1, N),
            "smoker": rng.choice(["Yes", "No"], N),
            "cost": rng.normal(100, 10, N),
        }
    )


@pytest.fixture
def draft(tmp_path):
    def draft(frame, outcome="cost", **settings):
        frame.to_csv(tmp_path / "table.csv", index=False)
        return draft_study(read_table(tmp_path / "table.csv"), outcome=outcome, **settings)

    return draft


def cycle(*values):
    return np.resize(np.array(values, dtype=object), N)


def levels(drafted, name):
    return next(column.levels for column in drafted.study.columns if column.name == name)


def test_the_draft_leaves_out_what_no_model_could_use_and_then_works(table, draft, tmp_path):
    rng = np.random.default_rng(1)
    day = rng.integers(0, 3, N)
    useless = {
        "PatientID": (rng.permutation(999)[:N], "identifier"),
        "n": (rng.permutation(N), "row number"),
        "card": (rng.integers(10**9, 10**10, N), "identifier"),
        "code": ([f"{j:05d}" for j in rng.integers(0, 999, N)], "code"),
        "visit": (pd.date_range("2024-01-01", periods=N).strftime("%d/%m/%Y"), "dates"),
        "note": ([f"seen by {j}" for j in range(N)], "free text"),
        "weight": ([f"{j} kg" for j in rng.integers(50, 99, N)], "unit"),
        "lab": (np.where(day == 0, "<5", rng.normal(9, 1, N).astype(str)), "not numbers"),
        "blank": (np.nan, "empty"),
        "country": ("NO", "one value"),
        "months": (12 * table["age"] + 1, "exactly from 'age'"),
        "habit": (table["smoker"].map({"Yes": "pipe", "No": "tea"}), "exactly from 'smoker'"),
        "cents": (100 * table["cost"], "the outcome again"),
        "wed": (1 * (day == 2), "exactly from 'mon', 'tue'"),
    }
    table = table.assign(mon=1 * (day == 0), tue=1 * (day == 1))
    table = table.assign(stamp=1_700_000_000 + rng.integers(0, 10**7, N))
    drafted = draft(table.assign(**{name: cells for name, (cells, _) in useless.items()}))
    assert "may be dates" in drafted.advice["stamp"][0]
    assert drafted.left_out.keys() == useless.keys()
    for name, (_, reason) in useless.items():
        assert reason in drafted.left_out[name]
    frame = typed_frame(
        read_table(tmp_path / "table.csv"), [drafted.study.outcome_column, *drafted.study.columns]
    )
    model = fq.FederatedQuantileRegressor(study=drafted.study)
    model.combine([model.summarize(frame, frame["cost"], site="north")])
    assert model.terms_ == ("age", "dose", "smoker[Yes]", "mon", "tue", "stamp")


@pytest.mark.parametrize("name", ["dose", "cost", "flag"])
def test_a_stray_word_is_reported_and_never_makes_categories(table, draft, name):
    table = table.assign(flag=cycle(0, 1)).astype(object)
    table.loc[40, name] = "pending"
    with pytest.raises(fq.InputError, match=f"line 42: column '{name}' has 'pending'"):
        draft(table)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (cycle("0", "1", "2", "3+"), ("0", "1", "2", "3+")),
        (cycle("None", "mild", "severe", "NA"), ("None", "mild", "severe")),
        (cycle("NA", "EU", "AS"), ("AS", "EU", "NA")),
        (cycle("AA", "Aa", "aa"), ("AA", "Aa", "aa")),
        (cycle("TRUE", "false"), ("false", "TRUE")),
        (["rare", "rare", *cycle("a", "b")[2:]], ("a", "b")),
    ],
)
def test_levels(table, draft, cells, expected):
    assert levels(draft(table.assign(x=cells)), "x") == expected


def test_spellings_are_one_level_under_the_commonest(table, draft):
    drafted = draft(table.assign(x=cycle("no", "yes", "no", "Y", "yes", "NO")))
    assert levels(drafted, "x") == ("no", "yes")


def test_a_text_of_one_or_two_rows_is_not_listed_nor_a_class_below_min_cell(table, draft):
    table["x"] = ["rare"] * 10 + ["a name"] * 2 + list(cycle("a", "b")[12:])
    assert levels(draft(table), "x") == ("a", "b", "rare")
    assert draft(table, "x").study.classes == ("a", "b")


def test_the_task_is_inferred_or_given(table, draft):
    table = table.assign(event=cycle(0.0, 1.0), stage=cycle(1, 2, 100))
    assert draft(table, "SMOKER").study.classes == ("No", "Yes")
    assert draft(table, "event").study.classes == ("0", "1")
    with pytest.raises(fq.InputError, match=r"only two values.*Leave out --task"):
        draft(table, "event", task="regression")
    assert draft(table, "stage", task="classification").study.classes == ("1", "2", "100")
    assert draft(table, "stage").study.task == "regression"
    assert "--task classification" in draft(table, "stage").advice["stage"][0]


def test_roles_and_settings_are_honoured(table, draft):
    table = table.assign(who=cycle(*range(40)), w=cycle(1, 2))
    settings = {"quantiles": [0.25], "confidence_levels": [0.8, 0.95]}
    drafted = draft(table, id="WHO", weight="w", exclude=["Dose"], **settings)
    study = drafted.study
    assert (study.id, study.weight, study.quantiles) == ("who", "w", (0.25,))
    assert study.confidence_levels == (0.8, 0.95)
    assert [column.name for column in study.columns] == ["age", "smoker"]
    assert drafted.left_out == {"dose": "it was excluded"}


def test_a_column_is_redundant_only_if_it_is_so_at_every_site(table, draft):
    north = np.arange(N) < N / 2
    table = table.assign(
        site=np.where(north, "north", "south"),
        beds=np.where(north, 100, 250),
        partly=np.where(north, table["age"], table["age"] ** 2),
        local=np.where(north, 2 * table["dose"], np.nan),
    )
    assert draft(table, site_column="site").left_out == {
        "beds": "it has one value within each site",
        "local": "it follows exactly from 'dose'",
    }


def test_the_last_of_the_columns_that_add_up_to_the_outcome_is_left_out(table, draft):
    drafted = draft(table.assign(cost=table["age"] + table["dose"]))
    assert drafted.left_out == {"dose": "with 'age' it adds up to the outcome"}


def test_columns_are_judged_on_the_rows_that_the_fit_uses(table, draft):
    # All complete rows are of one ward, but the others stay in, with their doses imputed.
    ward = np.where(np.arange(N) < 2, "b", "a").astype(object)
    ward[2:4] = "b"
    table = table.assign(ward=ward, dose=table.dose.mask((np.arange(N) < 4) | (table.age > 65)))
    assert draft(table.assign(age=table.age.sample(frac=1, random_state=0).values)).left_out == {}
    # Imputed cells would hide that these are one column.
    gaps = table.assign(age=table.age.mask(np.arange(N) % 4 == 0), months=12 * table.age)
    assert "exactly from 'age'" in draft(gaps.drop(columns=["dose", "ward"])).left_out["months"]


def test_a_site_that_withholds_one_dummy_does_not_free_the_others(table, draft):
    day = np.arange(N) % 2
    day[[0, 1, 2, 3, 4, 5, N - 1]] = 2
    dummies = {name: 1 * (day == j) for j, name in enumerate(["mon", "tue", "wed"])}
    table = table.assign(site=np.arange(N) < N / 2, **dummies)
    assert list(draft(table, site_column="site").left_out) == ["wed"]
    assert "wed" in draft(table[~table.site]).left_out


def test_rare_columns_stay_since_totals_can_fit_them(table, draft):
    table = table.assign(site=np.arange(N) < N / 2, first=0, second=0)
    table.loc[[0, 1, 2, 3, N - 1], "first"] = 1
    table.loc[[10, 100, 101, 102, 103], "second"] = 1
    assert list(draft(table, site_column="site").left_out) == []


def test_columns_that_no_site_has_rows_for_are_left_out_unless_they_are_chosen(table, draft):
    more = pd.DataFrame(np.random.default_rng(2).normal(size=(N, 50))).add_prefix("x")
    table = table.join(more)
    study = draft(table).study
    assert 30 < len(study.columns) < 0.33 * N
    assert (
        fq.summarize(study, table, site="north", only="coefficients").models["main"].fit is not None
    )
    assert len(draft(table, include=list(more)).study.columns) == 50


def test_a_column_of_too_many_levels_for_the_policy_is_left_out(table, draft):
    drafted = draft(table.assign(ward=cycle(*(f"ward {j}" for j in range(40)))))
    assert drafted.left_out == {"ward": "its 40 levels are too many for the rows"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"exclude": ["agee"]}, "Did you mean 'age'"),
        ({"exclude": ["cost"]}, "cannot also be excluded"),
        ({"exclude": ["age", "dose", "smoker"]}, "no column that could explain"),
        ({"id": "cost"}, "both the outcome and the id"),
        ({"task": "classification"}, "120 different values"),
    ],
)
def test_refusals(table, draft, settings, message):
    with pytest.raises(fq.InputError, match=message):
        draft(table, **settings)
