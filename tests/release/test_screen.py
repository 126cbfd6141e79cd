import numpy as np
import pandas as pd
import pytest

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


def test_a_column_is_held_while_half_the_rows_are_complete():
    half = np.r_[np.arange(30.0), np.full(30, np.nan)]
    with pytest.warns(fq.DataWarning, match="left out .*30 with empty cells"):
        assert screened(*rows(bmi=half), missing="drop").table.names == ("age", "bmi")
    with pytest.warns(fq.DataWarning, match="imputed.*30 rows, in 'bmi'"):
        assert screened(*rows(bmi=half)).table.names == ("age", "bmi")
    half[0] = np.nan
    with pytest.warns(fq.DataWarning, match="'bmi'.*not held"):
        data = screened(*rows(bmi=half))
    assert (data.table.names, data.counts.used) == (("age",), 60)


def test_an_unlisted_level_is_named_with_its_count_and_the_line_to_add():
    study = fq.Study(outcome="y", columns=[fq.Column("ward", "categorical", ("a", "b"))])
    with pytest.raises(fq.InputError, match=r"'c' \(5 rows\).*levels = \[\"a\", \"b\", \"c\"\]"):
        screened(*rows(ward=["a"] * 55 + ["c"] * 5), study=study)
    with pytest.warns(fq.DataWarning) as caught:
        assert screened(*rows(ward=["a"] * 59 + ["c"]), study=study).counts.used == 60
    assert "'c' (1 row)" in str(caught[0].message)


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


PEOPLE = np.repeat(np.arange(30), 4)  # of 120 rows


def test_twenty_people_are_the_least_for_any_figure():
    assert not screened(*rows(20)).too_few
    assert "min_rows" in screened(*rows(19)).too_few
    assert screened(*rows(76), groups=PEOPLE[:76]).too_few
    assert screened(*rows(80), groups=PEOPLE[:80]).released_counts.people == 20


def test_a_rare_level_keeps_its_rows_and_is_not_named():
    X, y = rows(120, ward=np.where(PEOPLE < 3, "c", np.where(PEOPLE < 15, "b", "a")))
    assert screened(X, y).common_columns[1].levels == ("a", "b", "c")
    data = screened(X, y, groups=PEOPLE)
    assert (len(data), data.common_columns[1].levels) == (120, ("a", "b"))
    assert sorted(np.bincount(data.table.values[1])) == [12, 48, 60]


def test_no_small_count_of_rows_left_out_is_released():
    X, y = rows()
    X.loc[:4, "age"], y[10] = np.nan, np.nan
    with pytest.warns(fq.DataWarning, match="1 with no outcome"):
        assert screened(X, y, missing="drop").released_counts.left_out == 0


def test_a_stored_policy_that_checked_cross_tabulations_has_more_noise(tmp_path):
    (tmp_path / "policy.toml").write_text("check_cross_tabs = true")
    assert as_policy(tmp_path / "policy.toml").noise == fq.Policy.strict().noise


def test_without_noise_rounded_moments_agree_with_numpy_and_a_constant_has_no_variance():
    X, y = rows(stamp=1.7e9 + np.arange(60.0), beds=0.1)
    weights = np.linspace(1, 3, 60)
    moments = moments_of(
        screened(X, y, fq.Policy(allow_order_statistics=True), sample_weight=weights)
    )
    np.testing.assert_allclose(
        moments.variance[:2],
        np.cov(X[["age", "stamp"]].T, aweights=weights, ddof=0).diagonal(),
        rtol=0.03,
    )
    assert (moments.mean[2], moments.variance[2]) == pytest.approx((0.1, 0))


@pytest.mark.parametrize("spent", [3, 10])
def test_an_outcome_that_few_people_are_off_gives_no_figure(spent):
    data = screened(rows()[0], np.r_[np.zeros(60 - spent), 731 + np.arange(spent)])
    assert "min_cell" in data.too_few
