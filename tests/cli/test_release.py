import hashlib
from pathlib import Path

import numpy as np
import pytest

import fedquantile as fq
from fedquantile.disclosure.log import default_path
from fedquantile.disclosure.messages.summary import parts_of

OLD = Path(__file__).parents[1] / "formats" / "v1"
STUDY = fq.Study(outcome="cost", columns=[fq.Column("age"), fq.Column("bmi")])


@pytest.fixture
def sites(cli, patients):
    STUDY.save("study.toml")
    for seed, site in enumerate("abc"):
        patients(seed, 80).to_csv(f"{site}.csv", index=False)


def test_only_one_purpose_is_served_and_the_others_steps_pass_it_over(cli, sites, patients):
    for site, flag in {"a": "--only coefficients", "b": "--only predictions", "c": ""}.items():
        cli(f"summarize study.toml {site}.csv --site {site} -o {site}.json {flag}")
    assert fq.load("a.json").models and not parts_of(fq.load("a.json"))
    assert fq.load("a.json") == fq.summarize(STUDY, "a.csv", site="a", only="coefficients")
    assert fq.load("a.json").models == fq.summarize(STUDY, "a.csv", site="a").models
    assert set(parts_of(fq.load("b.json"))) == {"conformal", "predictor"}

    assert (
        "'b' serves predictions only"
        in cli("combine study.toml a.json b.json c.json -o m.json").err
    )
    assert fq.load("m.json").sites_ == ("a", "c")
    ended = cli("personalize study.toml c.csv a.json b.json --site c -o p.json")
    assert "'a' serves the coefficients only" in ended.err
    assert np.isfinite(fq.load("p.json").predict_interval(patients(9, 5))[1]).all()


def test_a_purpose_that_cannot_be_served_is_refused(cli, sites, patients):
    line = "summarize study.toml a.csv --site a -o a.json --only coefficients"
    assert "no use for" in cli(f"{line} --predictions model", ok=False).err
    Path("tight.toml").write_text("max_parameters_per_row = 0.01")
    assert "max_parameters_per_row" in cli(f"{line} --policy tight.toml").err
    assert not fq.load("a.json").models
    with pytest.raises(fq.InputError, match="only must be"):
        fq.summarize(STUDY, "a.csv", site="a", only="slopes")
    classes = fq.Study(
        outcome="high", task="classification", classes=("high", "low"), columns=STUDY.columns
    )
    with pytest.raises(fq.InputError, match="lists no models"):
        fq.summarize(classes, "a.csv", site="a", only="coefficients")


def test_python_and_the_command_share_a_log(cli, sites, patients):
    fq.summarize(STUDY, "a.csv", site="a", only="coefficients")
    assert not default_path().exists()
    fq.summarize(STUDY, patients(0, 80)[1:], site="a", only="coefficients", log=True).save("1.json")
    assert hashlib.sha256(Path("1.json").read_bytes()).hexdigest() in default_path().read_text()
    line = "summarize study.toml a.csv --site a -o a.json --only coefficients"
    Path("once.toml").write_text("max_releases = 1")
    assert "max_releases" in cli(f"{line} --policy once.toml", ok=False).err
    cli(f"{line} --log own.jsonl")
    with pytest.raises(fq.PolicyError, match="max_releases"):
        fq.summarize(STUDY, patients(0, 80)[2:], site="a", policy="once.toml", log="own.jsonl")


@pytest.mark.parametrize("name", ["summary-cost-north.json", "model.json"])
def test_inspect_warns_that_an_old_file_has_no_noise(cli, name):
    ended = cli(f"inspect {OLD / name}")
    assert "no noise" in " ".join(ended.out.split())
    assert "no noise" in ended.err
    assert "(no rows)" not in ended.out


def test_inspect_is_quiet_on_a_new_summary_and_an_old_one_without_a_fit(cli, sites):
    cli("summarize study.toml a.csv --site a -o a.json --only coefficients")
    for path in ("a.json", OLD / "summary-grade.json"):
        ended = cli(f"inspect {path}")
        assert "passes through rows" not in ended.out + ended.err


def test_inspect_says_that_a_baselines_scores_are_single_rows(cli):
    assert "SINGLE ROWS" in cli(f"inspect {OLD / 'more' / 'scores-fedcp.json'}").out
