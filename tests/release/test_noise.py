"""Keyed noise: the same rows give the same file, and no equation gives anyone away."""

import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedquantile as fq
from fedquantile.disclosure import codec
from fedquantile.disclosure.noise import Noise, home, site_key
from fedquantile.linear import unpacked

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")

COLUMNS = [fq.Column("age"), fq.Column("dose"), fq.Column("arm", "categorical", ("a", "b", "c"))]
STUDY = fq.Study(outcome="y", columns=COLUMNS, quantiles=[0.5])


def patients(n=120, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.uniform(20, 80, n).round(1),
            "dose": rng.gamma(2, size=n).round(2),
            "arm": rng.choice(["a", "b"], n),
        }
    )
    return table.assign(y=(0.05 * table.age + (table.arm == "b") + rng.normal(size=n)).round(3))


def released(table, study=STUDY, **more):
    return fq.summarize(study, table, site="north", **more)


def test_the_same_rows_give_the_same_bytes_however_they_were_saved(tmp_path):
    table = patients()
    table.sample(frac=1, random_state=0)[["y", "arm", "dose", "age"]].to_csv(
        tmp_path / "rows.csv", sep=";", decimal=",", index=False
    )
    assert codec.encode(released(table)) == codec.encode(released(tmp_path / "rows.csv"))


def test_another_key_gives_other_figures_and_is_made_for_its_owner_alone():
    first = released(patients(), only="coefficients")
    (home() / "site.key").unlink()
    second = released(patients(), only="coefficients")
    assert not np.array_equal(first.models["main"].covariance, second.models["main"].covariance)
    assert site_key().hex().encode() not in codec.encode(second)
    assert os.name == "nt" or (home() / "site.key").stat().st_mode & 0o077 == 0


def test_a_damaged_key_is_named():
    (home() / "site.key").write_text("abc")
    with pytest.raises(fq.InputError, match=r"site\.key, is damaged"):
        released(patients())


def test_the_weights_have_the_policys_spread_and_a_person_has_one():
    weights = Noise(b"k", 0.5).weights(np.arange(40_000) // 2)
    assert (weights.mean(), weights.std()) == pytest.approx((1, 0.5), abs=0.015)
    np.testing.assert_array_equal(weights[::2], weights[1::2])


@given(st.integers(0, 200), st.binary(min_size=1))
def test_a_count_is_a_nearby_five_and_never_a_small_one(count, secret):
    shown = Noise(secret, 1 / 3).count(count, 11)
    assert shown % 5 == 0
    assert (shown == 0 and count < 15) or (shown > 11 and abs(shown - count) < 5)


def test_mixtures_are_unbiased():
    rows = np.random.default_rng(0).normal(size=(50, 3))
    mean = np.mean([Noise(bytes([k]), 1 / 3).mixed(rows, 150) for k in range(200)], axis=0)
    np.testing.assert_allclose(mean, rows.T @ rows, atol=2)


@pytest.mark.parametrize("exact", [True, False])
def test_a_subgroup_that_lacks_one_person_does_not_give_that_persons_dose(exact):
    study = fq.Study(
        outcome="y", columns=COLUMNS[:2], models={"all": {}, "most": {"where": {"age": [0, 99]}}}
    )
    errors = []
    for seed in range(12):
        table = patients(seed=seed)
        table.loc[0, "age"] = 100
        models = released(
            table, study, only="coefficients", policy=fq.Policy(allow_order_statistics=exact)
        ).models
        errors.append(120 * models["all"].mean[1] - 119 * models["most"].mean[1] - table.dose[0])
    assert np.abs(errors).max() < 1e-6 if exact else np.std(errors) > 2 * table.dose.std()


def test_a_rare_level_is_adjusted_for_and_leaves_no_trace():
    table = patients(400)
    table.loc[:5, "arm"], table.loc[:5, "y"] = "c", table.y[:6] + 50
    summary = released(table)
    part = summary.models["main"]
    assert b'"c"' not in codec.encode(summary)
    assert (part.rows.used, part.adjusted) == (400, ("arm",))
    assert np.abs(part.fit.slopes[0] - [0.05, 0, 1]).max() < 0.4


def test_an_outlier_does_not_show_in_a_mean_and_a_spread():
    table = patients()
    table.loc[0, "dose"] = 5000
    summary = released(table)
    assert summary.moments.mean[1] < 5
    assert max(summary.moments.variance[1], unpacked(summary.models["main"].covariance)[1, 1]) < 50


def test_a_site_with_next_to_one_class_lends_nothing_and_names_no_class():
    study = fq.Study(outcome="y", columns=COLUMNS, task="classification", classes=("no", "yes"))
    summary = released(patients().assign(y=["yes"] * 3 + ["no"] * 117), study)
    assert (summary.predictor, summary.conformal, summary.classes) == (None, None, ())


def test_a_small_sites_summary_holds_no_figure():
    first, second = (codec.to_body(released(patients(n, n))) for n in (3, 19))
    assert first | {"member": None} == second | {"member": None}


def test_swapping_two_cells_of_a_row_changes_all_the_noise():
    table = patients()
    swapped = table.copy()
    swapped.loc[0, ["age", "dose"]] = table.dose[0], table.age[0]
    keys = {released(one, only="coefficients").member.exchange_key for one in (table, swapped)}
    assert len(keys) == 2
