import hashlib
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.disclosure import log as release_log
from fedquantile.steps import summarizing

SITES = ("north", "south", "east")
SUMMARIES = " ".join(f"{site}.json" for site in SITES)


@pytest.fixture
def tables(cli, patients):
    for seed, site in enumerate(SITES):
        frame = patients(seed, 250)
        frame.drop(columns=["bmi"] * (site == "east")).to_csv(f"{site}.csv", index=False)
    patients(9, 1500).to_csv("new.csv", index=False)


@pytest.fixture
def study(cli, tables):
    cli("init north.csv --outcome cost --exclude model,high -o study.toml")


def summarize_all(cli, more=""):
    for site in SITES:
        cli(f"summarize study.toml {site}.csv --site {site} -o {site}.json {more}")


def test_a_regression_study_from_start_to_end(cli, study):
    assert [c.name for c in fq.Study.load("study.toml").columns] == ["age", "bmi", "smoker"]
    summarize_all(cli)
    cli(f"combine study.toml {SUMMARIES} -o model.json --table coefficients.csv")
    table = pd.read_csv("coefficients.csv").query("quantile == 0.5").set_index("term")
    for term, truth in {"age": 0.1, "bmi": 0, "smoker[yes]": 2}.items():
        assert abs(table.estimate[term] - truth) < 3.5 * table.std_error[term] < 0.5

    cli("predict model.json new.csv --site east -o quantiles.csv")
    out = pd.read_csv("quantiles.csv")
    assert (out.cost <= out["quantile_0.9"]).mean() == pytest.approx(0.9, abs=0.07)

    told = cli(f"personalize study.toml east.csv {SUMMARIES} --site east -o east-p.json").out
    assert "Borrowing " in told
    said = cli("predict east-p.json new.csv -o out.csv").out
    typed, out = pd.read_csv("new.csv", dtype=str), pd.read_csv("out.csv")
    pd.testing.assert_frame_equal(pd.read_csv("out.csv", dtype=str)[typed.columns], typed)
    coverage = out.cost.between(out.lower, out.upper).mean()
    # Even with 79 calibration rows, coverage is within these limits with probability 0.999.
    assert 0.76 < coverage < 0.985
    assert f"{coverage:.3f}" in said
    bounds = fq.load("east-p.json").predict_interval(out)[1]
    np.testing.assert_allclose(out[["lower", "upper"]], bounds[:, :, 0], rtol=1e-12)

    assert "east-p.json.private-rows HOLDS ROWS" in told

    cli("predict east-p.json new.csv --quantiles 0.2,0.9 --centile -o out.csv")
    out = pd.read_csv("out.csv")
    assert (out.cost <= out["quantile_0.2"]).mean() == pytest.approx(0.2, abs=0.1)
    assert ((out.cost <= out["quantile_0.9"]) == (out.centile <= 0.9)).all()
    flags = "--coverage-by smoker --assurance 0.9"
    told = " ".join(
        cli(f"personalize study.toml east.csv --site east -o p.json {flags}").out.split()
    )
    assert "each level of 'smoker'" in told and "assurance 0.9" in told

    assert "holds no rows" in cli("inspect east-p.json").out
    assert "holds no rows" in cli("inspect model.json").out
    cli(f"report model.json east-p.json {SUMMARIES} -o report.html")
    assert "smoker[yes]" in Path("report.html").read_text()


def test_a_classification_study_with_two_levels(cli, tables):
    cli("init north.csv --outcome high --exclude model,cost --confidence-level 0.8,0.95")
    summarize_all(cli)
    assert "lists no models" in cli(f"combine study.toml {SUMMARIES} -o m.json", ok=False).err
    cli(f"personalize study.toml north.csv {SUMMARIES} --site north -o p.json")
    cli("predict p.json new.csv -o out.csv")
    out = pd.read_csv("out.csv")
    narrow, wide = (out[f"label_set_{level}"].map(json.loads).map(set) for level in (0.8, 0.95))
    assert all(narrow <= wide)
    assert np.mean([y in labels for y, labels in zip(out.high, wide, strict=True)]) > 0.85
    assert (out.prediction == out.high).mean() > 0.75


def test_wrapping_a_model_that_the_user_has(cli, study):
    summarize_all(cli, "--predictions model")
    cli(f"personalize study.toml north.csv {SUMMARIES} --site north --predictions model -o p.json")
    assert "--predictions" in cli("predict p.json new.csv -o out.csv", ok=False).err
    cli("predict p.json new.csv --predictions model -o out.csv")
    out = pd.read_csv("out.csv")
    np.testing.assert_allclose(out.prediction, out.model)


def test_the_sheet_has_the_hash_the_rules_and_the_caveat(cli, study):
    dry = cli("summarize study.toml north.csv --site north -o north.json --dry-run").out
    assert not Path("north.json").exists()
    assert not release_log.default_path().exists()
    cli("summarize study.toml north.csv --site north -o north.json")
    sheet = cli("inspect north.json").out
    digest = hashlib.sha256(Path("north.json").read_bytes()).hexdigest()
    assert all(digest in text for text in (sheet, dry, release_log.default_path().read_text()))
    assert "not differential privacy" in sheet
    assert "FAIL" not in sheet
    assert int(re.search(r"in each leaf +(\d+) or more", sheet)[1]) >= 10
    assert len(sheet.splitlines()) <= 60

    strict = cli("summarize study.toml north.csv --site north --dry-run --policy strict").out
    assert "no trees" in strict
    Path("loose.toml").write_text("min_cell = 1")
    loose = cli("summarize study.toml north.csv --site north --dry-run --policy loose.toml").out
    assert "LOOSER than the default policy: min_cell = 1" in loose


def test_a_study_cannot_loosen_the_policy(cli, study):
    Path("study.toml").write_text("min_rows = 1\n" + Path("study.toml").read_text())
    assert "min_rows" in cli("summarize study.toml north.csv --site n -o n.json", ok=False).err


def test_a_table_with_one_row_less_gets_fresh_noise(cli, study):
    cli("summarize study.toml north.csv --site north -o first.json")
    table = pd.read_csv("north.csv")
    table[:-1].to_csv("north.csv", index=False)
    cli("summarize study.toml north.csv --site north -o second.json")
    first, second = (fq.load(f"{n}.json").models["main"].mean[:2] for n in ("first", "second"))
    guess, own = len(table) * first - (len(table) - 1) * second, table[["age", "bmi"]]
    assert (np.abs(guess - own.iloc[-1]) > own.std()).any()


def test_a_site_too_small_for_coefficients_still_takes_part(cli, study):
    Path("few.toml").write_text("max_parameters_per_row = 0.1")
    pd.read_csv("south.csv")[:30].to_csv("south.csv", index=False)
    cli("summarize study.toml north.csv --site north -o north.json")
    said = cli("summarize study.toml south.csv --site south -o south.json --policy few.toml").err
    assert "has no fit" in said
    assert "Each site runs" in cli("combine study.toml north.json south.json -o model.json").out
    assert list(fq.load("model.json").sites_left_out_) == ["south"]
    cli("personalize study.toml north.csv south.json --site north -o p.json")


def test_pairs_held_nowhere_are_refused_with_the_ways_on(cli, study):
    pd.read_csv("north.csv").drop(columns="age").to_csv("north.csv", index=False)
    for site in ("north", "east"):
        cli(f"summarize study.toml {site}.csv --site {site} -o {site}.json")
    line = "combine study.toml north.json east.json -o model.json"
    assert re.search(r"age.*bmi.*--conditional-independence", cli(line, ok=False).err)
    assert not Path("model.json").exists()
    cli(f"{line} --conditional-independence")
    rows = ["term,age,bmi,smoker[yes]", "age,100,0,0", "bmi,0,16,0", "smoker[yes],0,0,0.24"]
    Path("covariance.csv").write_text("\n".join(rows))
    cli(f"{line} --covariance covariance.csv")
    assert fq.load("model.json").coef_[1, 0] == pytest.approx(0.1, abs=0.04)


def test_init_keeps_a_study_that_was_edited(cli, study):
    Path("study.toml").write_text("# my edits")
    cli("init north.csv --outcome cost")
    assert Path("study.toml.1.bak").read_text() == "# my edits"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("summarize study.toml north.csv --site n -o north.csv", "also an input"),
        ("summarize study.toml north.csv --site n -o link.csv", "also an input"),
        ("summarize study.toml north.csv --site n -o nowhere/n.json", "does not exist"),
        ("summarize study.toml absent.csv --site n -o n.json", "absent.csv"),
        ("summarize study.toml north.csv -o n.json", "--site"),
        ("summarize study.toml north.csv --site n -o n.json --log north.csv", "also an input"),
        ("combine study.toml north.csv -o m.json", "north.csv is not a file"),
        ("summarize study.toml north.csv --site n -o n.json --log n.json", "also an input"),
        ("init north.csv --outcome kost -o s.toml", "'cost'"),
        ("init north.csv --outcome cost --quantile 50 -o s.toml", "between 0 and 1"),
        ("inspect study.toml", "study.toml"),
        ("run north.csv --outcome cost --site-column smoker -o north.csv", "is a file"),
    ],
)
def test_an_error_is_one_line_and_changes_no_file(cli, study, line, cause):
    Path("link.csv").symlink_to("north.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    ended = cli(line, ok=False)
    assert cause in ended.err
    assert len(ended.err.splitlines()) == 1
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


@pytest.mark.parametrize(("fault", "status"), [(KeyboardInterrupt, 130), (KeyError("row 7"), 1)])
def test_an_interrupt_or_a_fault_leaves_no_file_and_no_value(
    study, monkeypatch, capsys, fault, status
):
    from fedquantile.cli.main import run_command

    def fail(*_, **__):
        raise fault

    monkeypatch.setattr(summarizing, "study_summary", fail)
    assert (
        run_command(["summarize", "study.toml", "north.csv", "--site", "n", "-o", "n.json"])
        == status
    )
    assert "row 7" not in capsys.readouterr().err
    assert not Path("n.json").exists()


def test_names_cannot_steer_the_terminal(cli, study):
    cli("summarize study.toml north.csv --site '[red]a\x1b[2J' -o n.json")
    out = cli("inspect n.json").out
    assert "[red]a" in out
    assert "\x1b" not in out


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
def test_a_command_says_which_encoding_it_used_unless_utf_8(cli, encoding):
    lines = [
        f"{n % 7 * 1.5},{'Gériatrie' if n % 2 else 'Urgences'},{n * n % 31}" for n in range(40)
    ]
    Path("wards.csv").write_text("\n".join(["dose,ward,cost", *lines]), encoding=encoding)
    said = cli("init wards.csv --outcome cost -o wards.toml").err
    assert (f"read as {encoding}" in said) == (not encoding.startswith("utf-8"))
    assert "Gériatrie" in Path("wards.toml").read_text(encoding="utf-8")
