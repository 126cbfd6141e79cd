"""A study with several models, from the sites' tables to the report, by the commands alone."""

import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.image import imread

import fedquantile as fq
from fedquantile.cli.main import run_command
from tests.quantile.test_change_scores import study_of, trial
from tests.quantile.test_plans import MODELS, SPLINE, STUDY, patients, true_median
from tests.report.test_page import Page

SITES = ("0", "1", "2")
SUMMARIES = "0.json 1.json 2.json"
CHART = "chart model.json --model adjusted --along age"


@pytest.fixture(scope="module")
def combined(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plan")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setenv("FEDQUANTILE_HOME", ".")
        Path("site.key").write_text(32 * "5a")
        STUDY.save("study.toml")
        for site, rows in patients(sites=3).groupby("site"):
            rows.drop(columns="stay" if site == 2 else []).to_csv(f"{site}.csv", index=False)
        lines = [f"summarize study.toml {s}.csv --site {s} -o {s}.json --log {s}" for s in SITES]
        lines.append(f"combine study.toml {SUMMARIES} -o model.json --table t.csv --request r.json")
        assert [run_command(line.split()) for line in lines] == [0] * 4
    return folder


@pytest.fixture(autouse=True)
def files(cli, combined, capsys):
    shutil.copytree(combined, ".", dirs_exist_ok=True)
    capsys.readouterr()


def test_the_table_has_every_model_and_the_steward_sees_each(cli):
    assert pd.read_csv("t.csv")["model"].unique().tolist() == list(MODELS)
    sheet = cli("inspect 2.json").out
    assert "Model 'crude': cost ~ arm; about 400 rows" in sheet and "FAIL" not in sheet
    assert "Model 'stay': It does not hold 'stay'." in sheet
    assert "Terms of 'surgery'" in cli("inspect model.json").out


def test_one_request_and_one_answer_a_site_serve_all_models(cli):
    code = re.search(r"Roster (\S+):", cli("inspect r.json").out)[1]
    for site in SITES:
        cli(f"answer study.toml {site}.csv r.json --site {site} -o a{site}.json --roster {code}")
    cli(f"combine study.toml {SUMMARIES} a0.json a1.json a2.json -o more.json")
    model = fq.load("more.json")
    assert all("2 exchanges" in str(model[name]) for name in MODELS)


def test_a_value_outside_a_domain_is_refused_with_its_line(cli):
    rows = pd.read_csv("0.csv")
    rows.loc[10, "cost"] = -2
    rows.to_csv("bad.csv", index=False)
    error = cli("summarize study.toml bad.csv --site bad -o bad.json", ok=False).err
    assert "log(cost)" in error and "-2 on line 12" in error and not Path("bad.json").exists()


def test_predict_needs_a_model_and_judges_its_own_outcome(cli):
    assert "Name one with --model" in cli("predict model.json 0.csv -o p.csv", ok=False).err
    cli("predict model.json 0.csv -o p.csv --model stay --site 0")
    rows = pd.read_csv("p.csv")
    assert np.mean(rows.stay <= rows["quantile_0.5"]) == pytest.approx(0.5, abs=0.03)


def test_a_charts_table_is_the_models_band_near_the_truth(cli):
    assert "arm = high" in cli(f"{CHART} --by SEX --at arm=high -o c.csv").out
    table = pd.read_csv("c.csv").assign(arm="high")
    assert list(table)[:6] == ["sex", "age", "quantile", "estimate", "lower", "upper"]
    assert table.age.unique().tolist() == list(range(18, 91))
    middle = table[table["quantile"] == 0.5]
    band = fq.load("model.json")["adjusted"].predict_band(middle).query("quantile == 0.5")
    np.testing.assert_allclose(middle[["lower", "upper"]], band[["lower", "upper"]], rtol=0.005)
    np.testing.assert_allclose(middle.estimate, np.exp(true_median(middle)), rtol=0.12)


def test_a_chart_keeps_to_the_subgroup_and_honours_its_options(cli):
    options = "--range 30 99 --quantile 0.5 --site 1 --confidence-level 0.5"
    cli(f"chart model.json --model surgery --along age {options} -o c.csv")
    table = pd.read_csv("c.csv")
    assert (table.age.min(), table.age.max(), set(table["quantile"])) == (30, 65, {0.5})
    cli(f"{CHART} --by arm -o c.png")
    assert imread("c.png").shape[1] > 2 * imread("c.png").shape[0]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("--along sex", "numeric column"),
        ("--along ward", "the model's columns are"),
        ("--by age", "another column"),
        ("--at sex=x", "one of 'f', 'm'"),
        ("--at age=3", "which the chart varies"),
        ("--at sex", "--at sex=female"),
        ("--quantile 0.3", "has the quantiles"),
        ("--range 5 1", "lower to a higher"),
        ("--site 9", "the sites are"),
        ("--model none", "no model 'none'"),
        ("-o c.jpg", "a chart is a .png"),
    ],
)
def test_a_chart_that_cannot_be_drawn_names_the_cause(cli, more, cause):
    assert cause in cli(f"{CHART} -o c.png {more}", ok=False).err


def test_a_predictor_has_a_chart_too(cli):
    cli(f"personalize study.toml 0.csv {SUMMARIES} --site 0 -o p.json")
    assert "sex = m" in cli("chart p.json --along age --by arm --at sex=m -o c.csv").out
    curves = pd.read_csv("c.csv").pivot(index=["arm", "age"], columns="quantile", values="estimate")
    new = patients(7).assign(age=lambda rows: rows.age.round()).join(curves, on=["arm", "age"])
    new = new[new.sex == "m"].dropna()
    below = [np.mean(new.cost <= new[q]) for q in (0.1, 0.5, 0.9)]
    np.testing.assert_allclose(below, [0.1, 0.5, 0.9], atol=0.08)
    assert (
        "no limits" in cli("chart p.json --along age --confidence-level .9 -o c.png", ok=False).err
    )


def test_the_report_reads_as_a_papers_results(cli):
    cli(f"report model.json {SUMMARIES} --refused east")
    page, model = Page(Path()).sections, fq.load("model.json")
    assert "provisional" in page["found"] and "arm. Effects are given" in page["found"]
    assert "median (quartiles)" in page["baseline"] and "east" in page["baseline"]
    assert "side by side" in page["coefficients"] and "a straight line" in page["coefficients"]
    assert "\nns(age)[1]" not in page["coefficients"]
    assert "knots at 40 and 60" in page["methods"] and "ward is surgery" in page["methods"]
    assert len(pd.read_csv("report-tables/coefficients.csv")) == len(model.coef_table())
    # Under the interaction, the effect among men is the sum of two slopes.
    effects = pd.read_csv("report-tables/exposure.csv").set_index(["model", "comparison", "among"])
    effect = effects.query("quantile == 0.5").loc["adjusted", "high against placebo", "sex = m"]
    both = {"arm[high]": 1, "arm[high]:sex[m]": 1}
    slopes = model["adjusted"].coef_table().query("quantile == 0.5").set_index("term").estimate
    assert effect.estimate == pytest.approx(np.exp(slopes[list(both)].sum()))
    assert effect.lower < np.e < effect.upper
    assert effect.p_value == pytest.approx(model["adjusted"].wald_test(both).p_value[0], rel=1e-6)
    cli("report 0.json")
    assert not list(Path("report-tables").iterdir())


def test_the_test_of_a_straight_line_sees_a_bend_and_only_that(cli):
    found = {}
    for name, bend in (("straight", 0), ("bent", 1e-3)):
        rows = patients(5)
        y = np.log(rows.cost) + bend * (rows.age - 50) ** 2
        model = fq.FederatedQuantileRegressor(0.5, formula=f"arm * sex + {SPLINE}")
        model.fit(rows, y, rows.site).save("m.json")
        cli("report m.json")
        tests = pd.read_csv("report-tables/joint-tests.csv").set_index(["effect", "test"]).p_value
        assert tests["ns(age)", "no effect"] < 1e-6
        assert tests["sex", "no effect or interaction"] == pytest.approx(
            model.wald_test(["sex", "arm:sex"]).p_value[0], abs=0
        )
        found[name] = tests["ns(age)", "a straight line"]
    assert found["bent"] < 1e-6 < 0.001 < found["straight"]


def test_a_change_is_predicted_charted_and_reported_as_the_change(cli):
    rows = trial()
    rows.to_csv("trial.csv", index=False)
    study_of("post - pre ~ arm + age", outcome_unit="mmHg").save("change.toml")
    for site, own in rows.groupby("site"):
        own.to_csv("own.csv", index=False)
        cli(f"summarize change.toml own.csv --site t{site} -o t{site}.json --log t{site}")
    cli("combine change.toml t0.json t1.json t2.json -o change.json")
    said = cli("predict change.json trial.csv -o p.csv").out
    below = rows.post - rows.pre <= pd.read_csv("p.csv")["quantile_0.5"]
    assert below.mean() == pytest.approx(0.5, abs=0.02)
    assert f"{below.mean():.3f} of 900 rows" in said
    cli("chart change.json --along age --at arm=treated -o c.csv")
    curve = pd.read_csv("c.csv")
    np.testing.assert_allclose(curve.estimate, 0.2 * (curve.age - 55) - 10, atol=1)
    cli("report change.json -o change.html")
    page = Path("change.html").read_text("utf-8")
    found = re.search(r"median of post - baseline was (\S+) mmHg lower", page)
    assert float(found[1]) == pytest.approx(10, abs=1)
