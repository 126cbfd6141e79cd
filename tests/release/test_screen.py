import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedquantile as fq
from fedquantile.disclosure.describing import moments_of
from fedquantile.disclosure.policy import as_policy
from fedquantile.disclosure.site import Site
from fedquantile.tables.rows import make_rows


def rows(n=60, **columns):
    rng = np.random.default_rng(0)
    return pd.DataFrame({"age": rng.normal(50, 9, n), **columns}), rng.normal(size=n)


def screened(X, y, policy="default", study=None, missing="auto", **more):
    return Site(
        make_rows(X, y, study=study, site="north", **more),
        site="north",
        policy=policy,
        missing=missing,
    ).data


def test_twenty_rows_are_the_least():
    assert screened(*rows(20)).counts.used == 20
    with pytest.raises(fq.PolicyError, match="'north' has 19 usable rows"):
        screened(*rows(19))


def test_a_column_is_held_while_half_the_rows_are_complete():
    half = np.r_[np.arange(30.0), np.full(30, np.nan)]
    with pytest.warns(fq.DataWarning, match="30 of 60 rows .*30 with empty cells"):
        assert screened(*rows(bmi=half), missing="drop").table.names == ("age", "bmi")
    with pytest.warns(fq.DataWarning, match="30 of 60 rows .*'bmi'.*30 cells are imputed"):
        assert screened(*rows(bmi=half)).table.names == ("age", "bmi")
    half[0] = np.nan
    with pytest.warns(fq.DataWarning, match="'bmi'.*not held"):
        data = screened(*rows(bmi=half))
    assert (data.table.names, data.counts.used) == (("age",), 60)


def test_rows_of_a_rare_level_or_class_are_dropped_and_counted():
    X, _ = rows(ward=["a"] * 55 + ["b"] * 3 + ["c"] * 2)
    labels = ["odd"] + ["p", "q"] * 29 + ["p"]
    with pytest.warns(fq.DataWarning, match="3 with a rare level or class"):
        data = screened(X, labels, task="classification", missing="drop")
    assert (data.table.columns[1].levels, data.classes) == (("a", "b"), ("p", "q"))
    assert data.positions.tolist() == list(range(1, 58))


@pytest.mark.parametrize(
    "values",
    [
        np.r_[np.zeros(59), 1],
        np.r_[1, 1, np.zeros(58)],
        np.r_[np.linspace(0, 1, 59), 500],
        [f"patient {i}" for i in range(60)],
    ],
    ids=["one differs", "two differ", "outlier", "identifier"],
)
def test_a_revealing_column_is_withheld_and_the_site_goes_on(values):
    with pytest.warns(fq.DisclosureWarning, match="'north': column 'z' is withheld"):
        data = screened(*rows(z=values))
    assert (data.table.names, data.counts.used) == (("age",), 60)


def test_rows_return_when_the_column_that_cost_them_is_withheld():
    with pytest.warns(fq.DisclosureWarning):
        assert screened(*rows(z=np.r_[np.full(9, np.nan), np.zeros(50), 1])).counts.used == 60


def test_the_strict_policy_counts_cross_tabulations():
    X, y = rows(sex=["f"] * 30 + ["m"] * 30, smoker=[1] * 25 + [0] * 35)
    assert len(screened(X, y).table.names) == 3
    with pytest.warns(fq.DisclosureWarning, match="cross-tabulations"):
        assert len(screened(X, y, "strict").table.names) == 2


def test_a_revealing_outcome_or_weight_is_refused_without_its_value():
    X, y = rows()
    with pytest.raises(fq.PolicyError, match="outcome differs") as refusal:
        screened(X, np.r_[np.zeros(59), 777])
    assert "777" not in str(refusal.value)
    with pytest.raises(fq.PolicyError, match="Trim"):
        screened(X, y, sample_weight=np.r_[np.ones(59), 100])


def test_an_unlisted_level_is_named_with_its_count_and_the_line_to_add():
    study = fq.Study(outcome="y", columns=[fq.Column("ward", "categorical", ("a", "b"))])
    with pytest.raises(fq.InputError, match=r"'c' \(5 rows\).*levels = \[\"a\", \"b\", \"c\"\]"):
        screened(*rows(ward=["a"] * 55 + ["c"] * 5), study=study)
    with pytest.warns(fq.DataWarning) as caught:
        assert screened(*rows(ward=["a"] * 59 + ["c"]), study=study).counts.imputed == 1
    assert "'c' (1 rows)" in str(caught[0].message)


def test_a_misspelt_column_is_pointed_out():
    study = fq.Study(outcome="y", columns=[fq.Column("age"), fq.Column("cholesterol")])
    with pytest.warns(fq.DataWarning, match="If 'cholestrol' is meant"):
        screened(*rows(cholestrol=np.arange(60)), study=study)


def test_a_policy_file_starts_from_a_preset_and_refuses_unknown_settings(tmp_path):
    path = tmp_path / "policy.toml"
    path.write_text('preset = "strict"\nmin_rows = 50')
    assert (as_policy(path).min_cell, as_policy(path).min_rows) == (11, 50)
    path.write_text("min_row = 50")
    with pytest.raises(fq.InputError, match="unknown field `min_row`"):
        as_policy(path)


def test_moments_agree_with_numpy_and_a_constant_has_no_variance():
    X, y = rows(stamp=1.7e9 + np.arange(60.0), beds=0.1)
    weights = np.linspace(1, 3, 60)
    moments = moments_of(screened(X, y, sample_weight=weights))
    expected = np.cov(X[["age", "stamp"]].T, aweights=weights, ddof=0)
    np.testing.assert_allclose(moments.covariance[:2, :2], expected, rtol=1e-9)
    assert (moments.mean[2], moments.variance[2]) == (0.1, 0)


def test_no_covariance_leaves_when_columns_are_many_for_the_rows():
    X = np.random.default_rng(0).normal(size=(30, 9))
    assert moments_of(screened(X[:, :8], X[:, 0])).covariance is not None
    assert moments_of(screened(X, X[:, 0])).covariance is None


@given(
    st.integers(0, 10**6), st.sampled_from(["default", "strict"]), st.sampled_from(["auto", "drop"])
)
def test_whatever_passes_meets_the_policy(seed, preset, missing):
    rng = np.random.default_rng(seed)
    n = int(rng.integers(60, 200))
    X = pd.DataFrame({c: rng.geometric(0.6, n).astype(str) for c in "abc"})
    X["flag"] = (rng.random(n) < 0.05).astype(float)
    X = X.mask(rng.random(X.shape) < rng.random(4) * 0.4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fq.FedQuantileWarning)
        data = screened(X, rng.normal(size=n), preset, missing=missing)
    kept = X.iloc[data.positions][list(data.table.names)]
    assert len(kept) >= 20
    assert len(kept) + data.counts.left_out == n
    assert missing == "auto" or not kept.isna().any().any()
    for table in (data.table, *data.completions):
        for column, values in zip(table.columns, table.values, strict=True):
            shown = set(np.array(column.levels)[values] if column.levels else values)
            assert kept[column.name].value_counts()[list(shown)].min() >= data.policy.min_cell


PEOPLE = np.repeat(np.arange(30), 4)  # of 120 rows


def test_the_least_number_of_rows_counts_people():
    with pytest.raises(fq.PolicyError, match="30 usable rows from only 1 id"):
        screened(*rows(30), "strict", groups=np.zeros(30))
    with pytest.raises(fq.PolicyError, match="76 usable rows from only 19 id"):
        screened(*rows(76), groups=PEOPLE[:76])
    assert screened(*rows(80), groups=PEOPLE[:80]).released_counts.people == 20


def test_a_level_or_class_of_two_people_is_rare_however_many_rows_they_have():
    X, y = rows(120, ward=np.where(PEOPLE < 2, "c", np.where(PEOPLE < 5, "b", "a")))
    assert screened(X, y).table.columns[1].levels == ("a", "b", "c")
    with pytest.warns(fq.DataWarning, match="8 of 120 rows have an empty cell or a rare level"):
        data = screened(X, y, groups=PEOPLE)
    assert data.table.columns[1].levels == ("a", "b")
    assert not data.released_counts.imputed
    with pytest.warns(fq.DataWarning, match="8 with a rare level"):
        assert screened(X[["age"]], X.ward, task="classification", groups=PEOPLE).classes == (
            "a",
            "b",
        )


@pytest.mark.parametrize(
    ("columns", "policy", "reason"),
    [
        ({"z": 1.0 * (PEOPLE < 2)}, "default", "fewer than 3 people differ"),
        (
            {"z": np.where(PEOPLE == 7, 500 + np.arange(120) / 100, PEOPLE)},
            "default",
            "one person dominates",
        ),
        ({"v": PEOPLE % 2, "z": PEOPLE < 15}, "strict", "fewer than 11 people"),
    ],
)
def test_a_columns_rules_count_people(columns, policy, reason):
    assert not screened(*rows(120, **columns), policy).withheld
    with pytest.warns(fq.DisclosureWarning, match=reason):
        assert screened(*rows(120, **columns), policy, groups=PEOPLE).withheld


def test_the_outcome_the_weights_and_the_covariance_count_people():
    X, y = rows(120)
    with pytest.raises(fq.PolicyError, match="fewer than 3 people"):
        screened(X, y * (PEOPLE < 2), groups=PEOPLE)
    with pytest.raises(fq.PolicyError, match="one person has more than 1/3 of all the weight"):
        screened(X, y, groups=PEOPLE, sample_weight=1 + 20 * (PEOPLE == 3))
    with pytest.raises(fq.PolicyError, match="one person has more than 1/3 of all the rows"):
        screened(X, y, groups=np.maximum(np.arange(120), 50))
    wide = np.random.default_rng(0).normal(size=(120, 9))
    assert moments_of(screened(wide, y)).covariance is not None
    assert moments_of(screened(wide, y, groups=PEOPLE)).covariance is None


@pytest.mark.parametrize(("policy", "shown"), [("default", 5), ("strict", 0)])
def test_no_small_count_of_rows_left_out_is_released(policy, shown):
    X, y = rows(ward=["a"] * 58 + ["c"] * 2)
    X.loc[:4, "age"], y[10] = np.nan, np.nan
    with pytest.warns(fq.DataWarning, match="1 with no outcome.*2 with a rare level"):
        counts = Site(make_rows(X, y), site="north", policy=policy, missing="drop").summarize().rows
    assert (counts.no_outcome, counts.rare) == (0, 0)
    assert counts.left_out == counts.incomplete <= shown


@pytest.mark.parametrize("groups", [None, PEOPLE])
def test_someone_on_whom_alone_two_columns_differ_is_left_out(groups):
    alone = np.arange(120) == 7 if groups is None else PEOPLE == 7
    X, y = rows(120, smoker=PEOPLE % 2, ever=PEOPLE % 2 - alone * (PEOPLE[alone][0] % 2 * 2 - 1))
    with pytest.warns(fq.DataWarning, match=f"{alone.sum()} with a rare"):
        assert screened(X, y, groups=groups).positions.tolist() == np.flatnonzero(~alone).tolist()


def test_a_site_that_cannot_spare_that_row_withholds_one_of_the_columns():
    X, y = rows(20, smoker=np.arange(20) < 10, ever=np.arange(20) < 11)
    with pytest.warns(fq.DisclosureWarning, match="singles someone out"):
        data = screened(X, y)
    assert (len(data), len(data.table.names)) == (20, 2)


@pytest.mark.parametrize("spent", [3, 4, 5])
def test_the_moments_of_a_nearly_constant_outcome_do_not_give_the_row_at_the_cut(spent):
    moments = moments_of(screened(rows()[0], np.r_[np.zeros(60 - spent), 731 + np.arange(spent)]))
    assert (moments.outcome_mean, moments.outcome_spread) == (0, 0)


def test_one_persons_many_outliers_do_not_show_in_the_outcomes_moments():
    X, y = rows(120)
    found = [moments_of(screened(X, y + far * (PEOPLE == 0), groups=PEOPLE)) for far in (50, 500)]
    assert found[0] == found[1]


def test_a_small_strict_sites_mean_is_no_rows_value():
    X, y = rows(20)
    moments = moments_of(screened(X, y, "strict"))
    assert moments.outcome_spread > 0.3
    assert np.abs(y - moments.outcome_mean).min() > 1e-6
