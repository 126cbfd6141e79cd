"""A study whose sites run Windows, and whose coordinator may not."""

import hashlib
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq

TABLES = {"Gériatrie": "Données 2024/a.csv", "Łódź": "b.xlsx", "south": "c.dta"}
# Opens a file as Excel does, which lets others read it but not write, and runs a command.
WHILE_OPEN = """
import _winapi, sys
from fedquantile.cli.main import run_command
_winapi.CreateFile(sys.argv[1], _winapi.GENERIC_READ, 1, 0, _winapi.OPEN_EXISTING, 0, 0)
sys.exit(run_command(sys.argv[2:]))
"""


@pytest.fixture
def tables(cli, patients):
    def rows(seed):
        table = patients(seed, 300)[["age", "bmi", "smoker", "cost"]]
        return table.assign(ward=np.resize(["Médecine", "Chirurgie"], 300))

    for folder in ("Données 2024", "here", "there"):
        Path(folder).mkdir()
    a, b, c = TABLES.values()
    rows(1).to_csv(a, sep=";", decimal=",", encoding="cp1252", index=False, lineterminator="\r\n")
    rows(2).to_excel(b, index=False)
    rows(3).to_stata(c, write_index=False, version=118)
    rows(4).to_parquet("new.parquet")
    pd.concat([rows(j).assign(site=f"s{j}") for j in (5, 6, 7)]).to_csv("all.csv", index=False)


def assert_alike(one, other):
    pd.testing.assert_frame_equal(pd.read_csv(one), pd.read_csv(other), rtol=1e-5, atol=1e-7)


def test_a_whole_study_agrees_with_this_machines(windows, cli, tables):
    first = TABLES["Gériatrie"]
    windows("init", first, "--outcome", "cost")
    cli(f"init '{first}' --outcome cost -o here.toml")
    assert Path("study.toml").read_bytes() == Path("here.toml").read_bytes()

    for j, (site, table) in enumerate(TABLES.items()):
        own = "study.toml", table, "--site", site
        windows("summarize", *own, "--log", "log.jsonl", "-o", rf"there\{j}.json")
        cli(f"summarize study.toml '{table}' --site {site} -o here/{j}.json")
    digest = hashlib.sha256(Path("there/1.json").read_bytes()).hexdigest()
    assert json.loads(Path("log.jsonl").read_text().splitlines()[1])["sha256"] == digest
    assert digest in windows("inspect", r"there\1.json")

    windows("combine", "study.toml", r"there\*.json", "-o", "m.json", "--table", "there.csv")
    cli("combine study.toml here/*.json -o m2.json --table here.csv")
    cli("combine study.toml there/0.json here/1.json there/2.json -o m3.json --table mixed.csv")
    assert_alike("there.csv", "here.csv")
    assert_alike("mixed.csv", "here.csv")
    assert Path("there.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert "ward[Médecine]" in set(pd.read_csv("there.csv")["term"])

    own = "study.toml", first, r"here\*.json", "--site", "Gériatrie"
    windows("personalize", *own, "-o", "p.json")
    windows("predict", "p.json", "new.parquet", "-o", "there-out.csv")
    cli("predict p.json new.parquet -o here-out.csv")
    assert_alike("there-out.csv", "here-out.csv")
    out = pd.read_csv("there-out.csv")
    assert 0.8 < out.cost.between(out.lower, out.upper).mean() < 0.98

    windows("report", "m.json", "p.json", r"there\*.json")
    assert "Łódź" in Path("report.html").read_text("utf-8")


def test_a_site_on_windows_answers_a_request_from_here(windows, cli, tables):
    cli("init b.xlsx --outcome cost")
    sites = {"b": "b.xlsx", "c": "c.dta"}
    for site, table in sites.items():
        own = "study.toml", table, "--site", site
        windows("summarize", *own, "--only", "coefficients", "-o", f"there/{site}.json")
    cli("combine study.toml there/*.json -o m.json --request request.json")
    windows("answer", "study.toml", "b.xlsx", "request.json", "--site", "b", "-o", "there/b1.json")
    # The same rows, read on another machine, must pass for those of the summary.
    cli("answer study.toml c.dta request.json --site c -o there/c1.json")
    cli("combine study.toml there/*.json -o m.json --table c.csv")
    slopes = pd.read_csv("c.csv").query("term == 'age'")["estimate"]
    np.testing.assert_allclose(slopes, 0.1, atol=0.02)


def test_a_rerun_changes_nothing_while_a_result_is_open_in_excel(windows, tables):
    run = "run", "all.csv", "--outcome", "cost", "--site-column", "site", "-o", "out"
    windows(*run, "--n-jobs", "2")
    assert len(fq.load("out/model.json").coef_table()) == 15

    def files():
        return {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}

    before = files()
    for held in (r"out\coefficients.csv", r"out\summaries\2-s6.json"):
        said = windows("-c", WHILE_OPEN, held, *run, "--exclude", "bmi", program="python", ok=False)
        assert f"Cannot write {held}" in said
        assert files() == before
