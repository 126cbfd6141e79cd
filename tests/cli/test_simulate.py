import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.steps.demo import demo_plan
from fedquantile.steps.holdout import holdout_table
from fedquantile.steps.run import file_names, write_folder
from fedquantile.tables.design import Design

RUN = "run all.csv --outcome cost --site-column hospital --exclude model --exclude high"


@pytest.fixture
def table(cli, patients):
    sizes = {"../north": 150, "NA": 120, "tiny": 8}
    frames = [patients(j, n).assign(hospital=site) for j, (site, n) in enumerate(sizes.items())]
    frames[1]["bmi"] = np.nan
    pd.concat(frames).to_csv("all.csv", index=False)
    frames[0].to_csv("north.csv", index=False)


def contents(folder):
    files = (path for path in Path(folder).rglob("*.*") if path.suffix != ".html")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_run_is_the_file_steps_in_a_loop_in_sequence_or_parallel(cli, table):
    ended = cli(f"{RUN} -o out")
    for shown in ("100%", "Columns by site", "Pooled ± error", "Coverage", "alone", "borrowing"):
        assert shown in ended.out
    assert "tiny" in fq.load("out/model.json").sites_
    assert set(pd.read_csv("out/coefficients.csv")["quantile"]) == {0.1, 0.5, 0.9}
    assert Path("out/report.html").stat().st_size > 10_000

    summaries = " ".join(sorted(map(str, Path("out/summaries").iterdir())))
    cli("summarize out/study.toml north.csv --site ../north -o n.json")
    real, rehearsed = fq.load("n.json"), fq.load("out/summaries/1-north.json")
    assert rehearsed.rehearsal and not real.rehearsal and real.columns == rehearsed.columns
    cli(f"personalize out/study.toml north.csv {summaries} --site ../north -o p.json")
    assert not list(Path("out").rglob("*.private-rows"))
    own, rehearsed = (
        json.loads(Path(path).read_bytes())["body"]
        for path in ("p.json", "out/predictors/1-north.json")
    )
    assert own | {"private_rows": None} == rehearsed

    assert cli(f"{RUN} -o parallel --n-jobs 2").err == ended.err
    assert contents("parallel") == contents("out")


def test_what_the_policy_does_at_a_site_is_in_the_report_and_no_warning(cli, patients):
    frame = patients(0, 400).assign(hospital=np.arange(400) % 2, grade=1 + np.arange(400) % 5)
    frame.loc[::7, "bmi"], frame.loc[::31, "cost"] = np.nan, np.nan
    frame.to_csv("all.csv", index=False)
    assert cli(f"{RUN} -o out").err == ""
    page = Path("out/report.html").read_text("utf-8")
    assert "Some rows have no outcome" in page and "on single sites" in page
    assert "may be codes for categories" in Path("out/study.toml").read_text()


def test_no_note_puts_a_sites_exact_count_or_value_in_a_report(cli, patients):
    frame = patients(0, 300).assign(hospital=np.arange(300) % 2)
    frame.loc[:105:2, "bmi"], frame.loc[[1, 3, 5], "cost"] = np.nan, np.nan
    frame.loc[7, "smoker"] = "Mrs Jones"
    frame.to_csv("all.csv", index=False)
    assert "Mrs Jones" in cli(f"{RUN} --policy strict -o out").err
    cli("report out/predictors/2-1.json -o own.html")
    assert "3 of 150 rows" in " ".join(fq.load("out/predictors/2-1.json").notes_)
    for page in ("out/report.html", "own.html"):
        assert not re.findall("53 rows|3 of 150|Mrs Jones", Path(page).read_text("utf-8"))


def test_run_refuses_other_units_until_it_is_told_that_they_agree(cli, patients):
    frame = patients(0, 300).assign(hospital=np.arange(300) % 3)
    frame.loc[frame.hospital == 2, "age"] *= 12
    frame.to_csv("all.csv", index=False)
    assert "--units-agree" in cli(f"{RUN} -o out", ok=False).err
    cli(f"{RUN} --units-agree -o out")
    assert fq.Study.load("out/study.toml").units_agree


def test_a_run_in_which_no_site_may_release_a_fit_rests_on_totals(cli, table):
    Path("few.toml").write_text("max_parameters_per_row = 0.018")
    cli(f"{RUN} --policy few.toml --include age,smoker -o out")
    assert not any(fq.load(path).models for path in Path("out/summaries").iterdir())
    assert fq.load("out/model.json").n_rows_ == 278


def test_run_names_a_file_of_rows_that_an_earlier_run_left(cli, table):
    Path("out/predictors").mkdir(parents=True)
    Path("out/predictors/9-west.json.private-rows").write_text("rows")
    assert "9-west.json.private-rows" in cli(f"{RUN} -o out").err


def test_run_classifies_and_keeps_a_patients_rows_together(cli, patients):
    frame = patients(0, 300).assign(hospital=np.repeat(["a", "b"], 150), who=np.arange(300) // 2)
    frame.to_csv("all.csv", index=False)
    cli("run all.csv --outcome high --site-column hospital --exclude model,cost --id who -o out")
    assert not Path("out/coefficients.csv").exists()
    assert pd.read_csv("out/holdout.csv")["size"].between(1, 2).all()
    assert "group" in fq.load("out/predictors/1-a.json").guarantee_


def test_the_demo_is_short_agrees_with_the_pooled_fit_and_covers(cli):
    ended = cli("demo --n-jobs 1")
    assert "simulated" in ended.out and not ended.err
    assert sum(len(line) // 80 + 1 for line in ended.out.splitlines()) <= 60
    table = pd.read_csv("fedquantile-demo/coefficients.csv").query("model == 'adjusted'")
    plan, _ = demo_plan(1)
    region = pd.read_csv("fedquantile-demo/wages.csv")["region"]
    rows, design = plan.unwithheld, Design(plan.study.columns, reference=True)
    X = pd.DataFrame(design.encode(rows.table), columns=[c.name for c in plan.study.columns])
    pooled = fq.QuantileRegressor([0.1, 0.5, 0.9], formula=f"{plan.study.models[1].formula}+region")
    with pytest.warns(fq.FedQuantileWarning):
        pooled.fit(X.assign(region=region), rows.y)
    table["term"] = table["term"].str.removesuffix("[yes]")
    both = table.merge(pooled.coef_table(), on=["quantile", "term"]).query("term != 'Intercept'")
    assert len(both) == 18
    assert ((both.estimate_x - both.estimate_y).abs() < 2 * both.std_error_x).all()
    held = pd.read_csv("fedquantile-demo/holdout.csv").groupby("method")[["coverage", "score"]]
    # Nine calibrations on 30 rows: 0.06 is three standard errors.
    assert held.mean().coverage.tolist() == pytest.approx([0.9, 0.9], abs=0.06)
    assert held.mean().score["borrowing"] < held.mean().score["alone"]


def test_holdout_errors_pair_the_rows_and_count_id_groups():
    gain = np.repeat([1.0, 3.0, 2.0, 6.0], 2)
    base = {"site": "a", "row": range(8), "unit": np.arange(8) // 2, "confidence_level": 0.9}
    rows = pd.concat(
        pd.DataFrame({**base, "method": method, "covered": True, "size": 1.0, "score": score})
        for method, score in (("alone", 10 * np.arange(8) + gain), ("borrowing", 10 * np.arange(8)))
    )
    found = holdout_table(rows).iloc[1]
    assert (found.gain, found.gain_error) == pytest.approx((3, np.std([1, 3, 2, 6], ddof=1) / 2))
    assert found.coverage_lower == pytest.approx(0.025 ** (1 / 4))


def test_the_expected_coverage_is_that_of_simulated_ranks():
    rng = np.random.default_rng(0)
    scores = rng.random((20_000, 2, 29 + 50))
    thresholds = np.sort(scores[..., :29])[..., 26:27]
    simulated = (scores[..., 29:] <= thresholds).mean(axis=(1, 2))
    rows = pd.DataFrame({"site": np.repeat(["a", "b"], 50), "row": range(100), "unit": range(100)})
    rows = rows.assign(confidence_level=0.9, method="alone", calibration_rows=29)
    found = holdout_table(rows.assign(covered=True, size=1.0, score=1.0), by_site=False).iloc[0]
    expected = np.quantile(simulated, [0.025, 0.975])
    assert (found.expected_lower, found.expected_upper) == pytest.approx(expected, abs=0.011)


def test_file_names_are_safe_and_distinct():
    names = file_names(["../x", "X", "x", "東京", "CON"])
    assert list(names.values()) == ["1-x.json", "2-x.json", "3-x.json", "4-site.json", "5-con.json"]


def test_a_failed_run_writes_nothing(tmp_path):
    def fail(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_folder(tmp_path / "out", {"a.csv": Path.touch}, fail)
    assert list(tmp_path.iterdir()) == []


def test_help_imports_nothing_heavy():
    script = (
        "import sys; from fedquantile.cli.main import run_command; run_command(['--help']); "
        "print({'numpy', 'pandas', 'sklearn'} & set(sys.modules))"
    )
    out = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    assert "summarize" in out
    assert out.endswith("set()\n")


def test_sites_of_a_few_people_give_the_coefficients_and_no_file_of_their_own_rows(cli, patients):
    patients(0, 240).assign(hospital=np.arange(240) // 6).to_csv("all.csv", index=False)
    cli(f"{RUN} -o out")
    assert fq.load("out/model.json").n_rows_ == 240
    assert not Path("out/predictors").exists() and not Path("out/holdout.csv").exists()


def test_run_judges_bands_of_levels_that_differ_between_sites(cli, patients):
    wards = {"north": ["a", "b"], "south": ["a", "b", "c"]}
    frames = [
        patients(j, 150).assign(hospital=site, ward=np.resize(own, 150))
        for j, (site, own) in enumerate(wards.items())
    ]
    pd.concat(frames).to_csv("all.csv", index=False)
    assert "Coverage" in cli(f"{RUN} -o out").out
