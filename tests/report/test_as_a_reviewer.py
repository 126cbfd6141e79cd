"""A trial's report from sealed totals, against the rows themselves."""

import re
from contextlib import chdir, redirect_stdout
from io import StringIO
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from msgspec.structs import replace

import fedquantile as fq
from fedquantile.cli.main import run_command
from fedquantile.quantile.combined import model_state
from fedquantile.steps.chart import shares_below_by_site
from fedquantile.views import exposure
from tests.report.test_page import Page

SIZES = [500, 500, 400, 60, 8, 5]
STUDY = fq.Study(
    outcome="pressure",
    outcome_unit="mmHg",
    quantiles=(0.1, 0.5, 0.9),
    columns=[
        fq.Column("arm", "categorical", ("N", "Y"), level_labels={"N": "placebo", "Y": "aspirin"}),
        fq.Column("age", unit="years"),
        fq.Column("dead", "categorical", ("no", "yes")),
    ],
    models={
        "death": {"formula": "dead ~ arm + age", "family": "logistic", "exposure": "arm"},
        "centiles": {"formula": "pressure ~ arm + age"},
        "mean": {"formula": "pressure ~ arm + age", "family": "linear"},
    },
)


def command(line):
    with redirect_stdout(StringIO()) as said:
        assert run_command(line.split()) == 0
    return said.getvalue()


@pytest.fixture(scope="module")
def rows():
    rng, site = np.random.default_rng(0), np.repeat(range(len(SIZES)), SIZES)
    treated, age = rng.random(len(site)) < 0.5, rng.normal(70, 10, len(site)).round()
    pressure = 100 + age - 10 * treated + 8 * (site == 0) + rng.normal(0, 15, len(site))
    dead = np.where(rng.random(len(site)) < 0.5 - 0.15 * treated, "yes", "no")
    frame = pd.DataFrame({"site": site, "age": age, "pressure": pressure, "dead": dead})
    frame.loc[:3, "dead"] = None
    return frame.assign(arm=np.where(treated, "Y", "N"))


@pytest.fixture(scope="module")
def folder(rows, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trial")
    with chdir(folder):
        STUDY.save("study.toml")
        Path("in").mkdir()
        for site, own in rows.groupby("site"):
            own.to_csv(f"{site}.csv", index=False)
            options = f"--site s{site} --log log{site} --only coefficients"
            command(f"summarize study.toml {site}.csv {options} -o in/{site}.json")
        said = command("combine study.toml in -o model.json")
        Path("first").mkdir()
        command("report model.json -o first/report.html")
        code, number = said.split()[-1], 0
        while Path("request.json").exists():
            number += 1
            for site in range(len(SIZES)):
                options = f"--site s{site} --log log{site} -o in/{site}-{number}.json"
                command(f"answer study.toml {site}.csv request.json {options} --roster {code}")
            command("combine study.toml in -o model.json")
        command("report model.json in")
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return fq.load(folder / "model.json")


def test_only_a_first_answer_is_called_provisional(folder):
    assert "provisional" in Page(folder / "first").sections["found"]
    assert "provisional" not in Page(folder).sections["found"]


def test_the_counts_agree_with_the_rows_and_with_each_other(folder, rows):
    page, known = Page(folder).sections, rows.dead.count()
    assert f"6 sites · {len(rows):,} rows" in page[""]
    assert f"'death' ({known:,} rows at 6 sites)" in page["found"]
    flow = pd.read_csv(folder / "report-tables/flow.csv").set_index("Site")
    assert flow.loc["All sites", ["Analysed", "In death"]].tolist() == [len(rows), known]
    assert flow["In death"].count() == 1
    assert "2 smaller sites sent only sealed sums" in page["methods"]
    assert "Every site holds every column" in page["sites"]


def test_describe_gives_the_reports_flow_with_what_each_model_rests_on(folder, rows):
    with chdir(folder):
        command("describe study.toml in -o table.csv --flow flow.csv")
    assert (folder / "flow.csv").read_text() == (folder / "report-tables/flow.csv").read_text()
    total, known = pd.read_csv(folder / "flow.csv").iloc[-1], rows.dead.count()
    assert [total["Read"], total["In death"]] == [len(rows), known]
    assert f"'death' rests on {known:,} rows at 6 sites" in total.Remark


def test_the_methods_count_the_sites_that_released_a_fit(folder):
    found = [fq.load(folder / f"in/{site}.json") for site in range(len(SIZES))]
    text = Page(folder).sections["methods"]
    assert "4 sites released a summary" in text
    assert f"was in {sum(bool(one.models) for one in found)} of them" in text


@pytest.mark.parametrize(
    ("left", "words"),
    [("pressure", r"units lower \("), ("log1p(pressure)", r"lower on that scale")],
)
def test_an_effect_without_a_unit_names_its_scale(rows, left, words):
    plan = {"m": {"formula": f"{left} ~ arm", "exposure": "arm"}}
    study = fq.Study(outcome="pressure", quantiles=[0.5], columns=STUDY.columns[:1], models=plan)
    found = [fq.summarize(study, rows[rows.site == k], site=f"s{k}") for k in (1, 2)]
    states = [model_state(fq.FederatedQuantileRegressor(study=study).combine(found)["m"])]
    _, lines = exposure.findings(states, exposure.effects_table(states))
    assert re.search(rf"of {re.escape(left)} was [\d.]+ {words}", str(lines))


def test_a_few_empty_cells_are_held_back(folder):
    table = pd.read_csv(folder / "report-tables/table1.csv").set_index("Statistic")
    assert table.loc["empty, n (%)", "All sites"] == "held back"
    with chdir(folder):
        command("describe study.toml in -o table.csv --numbers numbers.csv")
    numbers = pd.read_csv(folder / "numbers.csv").query("statistic in ['count', 'empty']")
    assert not numbers.value.between(1, 10).any()


def test_effects_are_in_the_words_of_a_paper(folder):
    page = Page(folder).sections
    assert re.search(
        r"aspirin against placebo, the odds ratio for dead \(yes\) was 0\.\d\d ", page["found"]
    )
    found = re.search(
        r"mean of pressure was (\S+) mmHg lower \(95% CI (\S+) mmHg to", page["found"]
    )
    assert float(found[2]) < float(found[1]) == pytest.approx(10, abs=3)
    death = page["coefficients"].split("Model death")[1].split("Model centiles")[0]
    assert "arm: aspirin" in death and not re.search("Quantile|median", death)
    assert "are not determined" not in page["coefficients"]
    assert "of the 6 sites have a fit of their own" in page["coefficients"]


def test_a_term_without_an_estimate_spoils_no_other_effect(model):
    whole = model_state(model["death"])
    said = {}
    for term in ("age", "arm[Y]"):
        state = replace(whole, result=replace(whole.result, no_value=(term,)))
        said[term] = list(exposure.findings([state], exposure.effects_table([state])))[1].items[0]
    assert (
        said["age"] == list(exposure.findings([whole], exposure.effects_table([whole])))[1].items[0]
    )
    assert "could not be estimated" in said["arm[Y]"]


def test_the_share_below_each_quantile_is_estimated_for_each_large_site(folder, model, rows):
    state, summaries = (
        model_state(model["centiles"]),
        [fq.load(folder / f"in/{k}.json") for k in range(6)],
    )
    below = pd.DataFrame(rows.pressure.to_numpy()[:, None] < state.fit.for_everyone().predict(rows))
    truth = below.groupby(rows.site).mean().to_numpy()
    found = {site: shares for site, _, shares in shares_below_by_site(state, summaries)}
    assert list(found) == ["s0", "s1", "s2", "s3"]
    assert truth[0, 1] < 0.42
    np.testing.assert_allclose(list(found.values())[:3], truth[:3], atol=0.06)
    assert "estimated share of each site's people" in Page(folder).sections["coefficients"]


def test_the_plots_take_models_without_quantiles(model):
    ax = fq.plots.forest(model["death"], "arm[Y]", ax=Figure().subplots())
    assert "log odds" in ax.get_xlabel()
    ax = fq.plots.coefficients(
        model["centiles"], "age", compare=model["mean"], ax=Figure().subplots()
    )
    (mean,) = (line for line in ax.lines if line.get_label() == "mean")
    assert mean.get_ydata()[0] == pytest.approx(1, abs=0.15)
    with pytest.raises(fq.InputError, match="no quantiles"):
        fq.plots.coefficients(model["mean"], "age")
