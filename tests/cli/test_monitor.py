from pathlib import Path

import numpy as np
import pandas as pd
import pytest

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
