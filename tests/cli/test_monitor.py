from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.conformal import drift
from fedquantile.tables.typing import as_table


@pytest.fixture
def watch(cli, patients):
    patients(0, 200).to_csv("north.csv", index=False)
    cli("init north.csv --outcome cost --exclude model,high -o study.toml")

    def run(new, status, fitting="", flags=""):
        cli(f"personalize study.toml north.csv --site north -o p.json {fitting}")
        new.to_csv("new.csv", index=False)
        ended = cli(f"monitor p.json new.csv {flags}", ok=not status)
        assert ended.status == status
        return ended.out + ended.err

    return run


def test_unchanged_rows_pass(watch, patients):
    assert "no sign that coverage has fallen" in watch(patients(1, 1500), 0)
    assert "coverage is not tested" in watch(patients(1, 50).drop(columns="cost"), 0)


def test_a_late_fall_in_coverage_is_found_soon_and_drawn(watch, patients):
    new = patients(1, 1200)
    new.loc[1000:, "cost"] += 2
    said = watch(new, 3, flags="-o plot.png")
    assert "HAS FALLEN" in said and "at row 1,0" in said and "No column" in said
    assert Path("plot.png").read_bytes().startswith(b"\x89PNG")


def test_a_fall_in_one_guaranteed_group_is_named(watch, patients):
    new = patients(1, 400)
    new.loc[new.smoker == "yes", "cost"] += 3
    lines = watch(new, 3, "--coverage-by smoker").splitlines()
    assert ["smoker yes" in line for line in lines if "at row" in line] == [True]


def test_drifted_columns_are_named(watch, patients):
    new = patients(1, 600).drop(columns="cost")
    new["bmi"] += 4
    new.loc[::2, "smoker"] = None
    assert "DRIFTED: 'bmi', 'smoker'." in watch(new, 4)


def test_only_a_persons_first_row_counts(cli, patients):
    patients(0, 200).assign(record=np.arange(200) // 2).to_csv("north.csv", index=False)
    cli("init north.csv --outcome cost --id record --exclude model,high -o study.toml")
    cli("personalize study.toml north.csv --site north -o p.json")
    new = patients(1, 100)
    pd.concat([new, *[new[:1].assign(cost=99)] * 60]).to_csv("new.csv", index=False)
    assert "no sign" in cli("monitor p.json new.csv").out


def test_bets_at_the_bound_keep_their_mean_and_seldom_ever_alarm():
    rows = np.array(np.meshgrid(*[[False, True]] * 6)).reshape(6, -1).T
    wealth = [np.exp(drift.log_evidence(one, np.ones(6, bool), 0.3)[-1]) for one in rows]
    assert np.prod(np.where(rows, 0.3, 0.7), axis=1) @ wealth == pytest.approx(1)
    streams = np.random.default_rng(0).random((300, 600)) < 0.3
    ever = [drift.log_evidence(one, one | True, 0.3).max() > np.log(5) for one in streams]
    assert 0.03 < np.mean(ever) < 0.2


def test_a_columns_bounds_hold_its_true_shares_and_no_rows_value():
    table = as_table(np.random.default_rng(0).random((80, 1)))
    (found,) = drift.references(table, table.columns)
    low, high = found.bounds[:, 1:]
    assert ((low < 1 - found.cuts) & (1 - found.cuts < high) & (high - low < 0.45)).all()
    assert len(found.cuts) == 5 and not np.isin(found.cuts, table.values[0]).any()


@pytest.mark.parametrize("named", [True, False])
def test_a_predictor_without_a_study_never_passes_untested(cli, patients, named):
    rows, new = patients(0, 200), patients(1, 300)
    y = rows.cost if named else rows.cost.to_numpy()
    fq.PersonalizedConformalRegressor().fit_conformalize(rows[["age", "bmi"]], y).save("p.json")
    new.assign(cost=3 * new.cost).to_csv("new.csv", index=False)
    ended = cli("monitor p.json new.csv", ok=False)
    assert ended.status == 3 if named else "--outcome" in ended.err
    assert cli("monitor p.json new.csv --outcome cost", ok=False).status == 3


@pytest.mark.parametrize("flags", ["", "--predictions model"])
def test_an_update_ends_the_alarm(watch, cli, patients, flags):
    first, second = (patients(seed, 300) for seed in (1, 2))
    watch(first.assign(cost=first.cost + 3), 3, flags, flags)
    assert "have drifted" in cli(f"update p.json new.csv -o p.json {flags}").out
    assert "last update" in cli(f"update p.json new.csv -o p.json {flags}", ok=False).err
    second.assign(cost=second.cost + 3).to_csv("later.csv", index=False)
    assert "no sign" in cli(f"monitor p.json later.csv {flags}").out


def test_a_site_without_outcomes_gets_a_marked_predictor_and_updates_it(cli, patients):
    for seed, site in enumerate(["a", "b", "new"]):
        patients(seed, 200).to_csv(f"{site}.csv", index=False)
    patients(5, 40).assign(cost=None).to_csv("none.csv", index=False)
    cli("init a.csv --outcome cost --exclude model,high -o study.toml")
    for site in "ab":
        cli(f"summarize study.toml {site}.csv --site {site} -o {site}.json")
    made = cli("personalize study.toml none.csv a.json b.json --site new -o p.json")
    assert "NOT GUARANTEED" in made.out
    assert "NOT GUARANTEED" in cli("predict p.json none.csv -o out.csv").err
    assert np.isfinite(pd.read_csv("out.csv").upper).all()
    assert "finite-sample" in cli("update p.json new.csv -o p.json").out
