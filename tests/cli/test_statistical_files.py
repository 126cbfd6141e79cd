"""SAS, Stata and SPSS files, with what they declare."""

import datetime
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyreadstat
import pytest

import fedquantile as fq

LABELS = {"age": "Age at entry", "cost": "Cost in €"}
VALUES = {"smoker": {1: "yes", 2: "no"}, "stage": {1: "mild", 2: "léger", 3: "grave"}}


@pytest.fixture
def tables(cli, patients):
    """The plain table, and the same in codes."""
    plain = patients(1, 200)[["age", "smoker", "cost"]]
    plain["stage"] = np.resize(list(VALUES["stage"].values()), 200)
    coded = plain.assign(
        **{n: plain[n].map({v: k for k, v in labels.items()}) for n, labels in VALUES.items()},
        seen=[datetime.date(2024, 1, 1) + datetime.timedelta(j % 90) for j in range(200)],
    )
    plain.loc[:7, "age"] = plain.loc[8:12, "smoker"] = np.nan
    plain.to_csv("plain.csv", index=False)
    return plain, coded


def write(kind, coded):
    about = {"column_labels": LABELS, "variable_value_labels": VALUES}
    coded = coded.astype({"age": object, "smoker": object})
    if kind == "dta":
        coded.loc[:7, "age"], coded.loc[8:12, "smoker"] = "a", "b"
        missing = {"age": ["a"], "smoker": ["b"]}
        pyreadstat.write_dta(coded, "t.dta", missing_user_values=missing, **about)
    else:
        coded.loc[:7, "age"], coded.loc[8:12, "smoker"] = [997.0, 999.0] * 4, 9
        missing = {"age": [{"lo": 990, "hi": 999}], "smoker": [9]}
        more = {"missing_ranges": missing, "compress": kind == "zsav"}
        pyreadstat.write_sav(coded.infer_objects(), f"t.{kind}", **more, **about)


def summary(cli, file):
    cli(f"summarize study.toml {file} --site north --only coefficients -o s.json")
    return Path("s.json").read_bytes()


@pytest.mark.parametrize("kind", ["dta", "sav", "zsav"])
def test_labels_dates_and_missing_values_reach_the_draft(cli, tables, kind):
    write(kind, tables[1])
    ended = cli(f"init t.{kind} --outcome cost")
    study = fq.Study.load("study.toml")
    age, smoker, stage = study.columns
    assert (age.label, study.outcome_label) == ("Age at entry", "Cost in €")
    assert (smoker.levels, stage.levels) == (("no", "yes"), ("mild", "léger", "grave"))
    assert age.missing_codes == (() if kind == "dta" else (997, 999))
    assert "'seen': it holds dates" in ended.out
    assert ended.err == ""
    assert summary(cli, f"t.{kind}") == summary(cli, "plain.csv")


def test_a_study_that_lists_the_codes_is_matched_by_them(cli, tables):
    write("sav", tables[1])
    tables[1].to_csv("codes.csv", index=False)
    fq.Study(outcome="cost", columns=[fq.Column("stage", "categorical", (1, 2, 3))]).save(
        "study.toml"
    )
    assert summary(cli, "t.sav") == summary(cli, "codes.csv")


def test_sas_transport_files_and_statas_singles(cli, tables):
    plain = tables[0].replace("léger", "slight")
    plain.to_csv("plain.csv", index=False)
    pyreadstat.write_xport(plain.assign(seen=tables[1].seen), "t.xpt", column_labels={"age": "Age"})
    assert "'seen': it holds dates" in cli("init t.xpt --outcome cost").out
    assert fq.Study.load("study.toml").columns[0].label == "Age"
    plain.astype({"age": "float32", "cost": "float32"}).to_stata("t.dta", write_index=False)
    assert summary(cli, "t.xpt") == summary(cli, "t.dta") == summary(cli, "plain.csv")


@pytest.mark.parametrize("kind", ["dta", "sav", "zsav"])
@pytest.mark.parametrize("share", [0.02, 0.6, 0.9])
def test_a_cut_off_file_is_refused(cli, tables, kind, share):
    write(kind, tables[1])
    content = Path(f"t.{kind}").read_bytes()
    Path("cut").write_bytes(content[: int(share * len(content))])
    assert "Copy it again" in cli("init cut --outcome cost", ok=False).err


def test_the_extra_and_a_needless_option_are_named(cli, tables, monkeypatch):
    write("dta", tables[1])
    assert "is Stata, to which --sheet" in cli("init t.dta --outcome cost --sheet a", ok=False).err
    monkeypatch.setitem(sys.modules, "pyreadstat", None)
    assert "'readstat' extra" in cli("init t.dta --outcome cost", ok=False).err


def test_predict_writes_the_rows_again(cli, tables):
    write("sav", tables[1])
    cli("init t.sav --outcome cost")
    cli("personalize study.toml t.sav --site north -o p.json")
    cli("predict p.json t.sav -o a.csv")
    cli("predict p.json plain.csv -o b.csv")
    a, b = pd.read_csv("a.csv"), pd.read_csv("b.csv")
    pd.testing.assert_frame_equal(a[["age", "lower", "upper"]], b[["age", "lower", "upper"]])
    assert a.seen[1] == "2024-01-02"
