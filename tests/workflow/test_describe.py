import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import fedquantile as fq
from fedquantile.cli.main import run_command
from fedquantile.steps.descriptive import descriptive_statistics
from fedquantile.steps.flow import flow_of_rows
from fedquantile.steps.table_one import table_notes, table_one

OLD = Path(__file__).parents[1] / "formats" / "v1"
COLUMNS = [
    fq.Column("arm", "categorical", ("placebo", "drug"), label="Treatment"),
    fq.Column("age", unit="years", label="Age"),
    fq.Column("ward", "categorical", ("x", "y", "z"), label="=Ward"),
    fq.Column("smoker"),
]
STUDY = fq.Study(
    outcome="cost", columns=COLUMNS, quantiles=[0.5], models={"main": {"exposure": "arm"}}
)


def patients(seed, n):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "arm": rng.choice(["placebo", "drug"], n),
            "age": 30 + 10 * seed + rng.gamma(4, 5, n),
            "ward": rng.choice([*"xyz"], n, p=[0.5, 0.3, 0.2]),
            "smoker": (rng.random(n) < 0.3).astype(int),
            "cost": rng.lognormal(5, 0.6, n),
            "w": rng.uniform(1, 3, n) * (1 + seed),
        }
    )
    return frame.assign(age=frame.age.mask(rng.random(n) < 0.15))


def summarize(study, frames, **more):
    with warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning):
        return [fq.summarize(study, one, site=site, **more) for site, one in frames.items()]


@pytest.fixture(scope="module")
def frames():
    return {"north": patients(0, 300), "south": patients(1, 120).drop(columns="smoker")}


@pytest.fixture(scope="module")
def summaries(frames):
    return summarize(STUDY, frames)


def figures(study, summaries):
    keys = ["site", "group", "column", "level", "statistic"]
    return descriptive_statistics(study, summaries).set_index(keys).value.sort_index()


@pytest.mark.parametrize(("site", "arm"), [("", ""), ("", "drug"), ("south", "")])
def test_the_figures_are_those_of_the_pooled_rows_within_the_noise(frames, summaries, site, arm):
    rows = frames[site] if site else pd.concat(frames.values())
    rows, found = rows[rows.arm == arm] if arm else rows, figures(STUDY, summaries)[site, arm]
    assert found["", "", "rows"] == pytest.approx(len(rows), abs=8)
    assert found["age", "", "empty"] == pytest.approx(rows.age.isna().sum(), abs=15)
    for name in ("age", "cost"):
        assert found[name, "", "mean"] == pytest.approx(
            rows[name].mean(), abs=1.5 * rows[name].sem()
        )
        assert found[name, "", "sd"] == pytest.approx(rows[name].std(), rel=0.2)
        quartiles = found[name, ""][["lower quartile", "median", "upper quartile"]]
        below = [(rows[name].dropna() < value).mean() for value in quartiles]
        assert below == pytest.approx([0.25, 0.5, 0.75], abs=0.06)
    assert found["ward", "x", "count"] == pytest.approx((rows.ward == "x").sum(), abs=8)
    if not site:
        assert found["smoker", "1", "count"] == pytest.approx(rows.smoker.sum(), abs=8)
        assert found["smoker", "", "not held"] == pytest.approx(rows.smoker.isna().sum(), abs=4)


def test_weights_count_within_and_between_sites(frames):
    study = replace(STUDY, weight="w")
    found, rows = figures(study, summarize(study, frames))["", ""], pd.concat(frames.values())
    seen = rows.dropna(subset="age")
    assert found["age", "", "mean"] == pytest.approx(np.average(seen.age, weights=seen.w), abs=0.8)
    below = np.average(seen.age < found["age", "", "median"], weights=seen.w)
    assert below == pytest.approx(0.5, abs=0.04)
    share = np.average(rows.ward == "z", weights=rows.w)
    assert found["ward", "z", "percent"] == pytest.approx(100 * share, abs=2.5)
    assert found["ward", "z", "count"] == pytest.approx((rows.ward == "z").sum(), abs=8)


def test_the_table_reads_as_a_papers(frames, summaries):
    table = table_one(STUDY, summaries).set_index(["Characteristic", "Statistic"])
    assert list(table) == [
        "All sites",
        "Treatment: placebo",
        "Treatment: drug",
        "SMD",
        "north",
        "south",
    ]
    age = frames["north"].age
    shown = re.fullmatch(r"(\d+\.\d) \((\d+\.\d)\)", table.north["Age (years)", "mean (SD)"])
    assert [*map(float, shown.groups())] == pytest.approx([age.mean(), age.std()], abs=0.8)
    assert table.south["smoker", "1, n (%)"] == "not held"
    assert list(table_one(STUDY, summaries, by_site=False))[2:] == list(table)[:-2]


def test_a_count_that_a_site_holds_back_is_a_lower_limit_and_no_zero(frames, summaries):
    west = patients(2, 40).assign(ward=[*"z" * 3 + "y" * 12 + "x" * 25])
    found = figures(STUDY, summaries + summarize(STUDY, {"west": west}))
    known = (pd.concat(frames.values()).ward == "z").sum()
    assert found["", "", "ward", "z", "at least"] == pytest.approx(known, abs=8)
    assert found["west", "", "ward", "x", "count"] == 25
    assert "count" not in found["west", "", "ward", "z"]


def test_a_summary_for_one_purpose_gives_what_its_moments_hold(frames, summaries):
    study = fq.Study(outcome="cost", columns=[COLUMNS[0], COLUMNS[2], fq.Column("w")])
    bare = summarize(study, frames, only="coefficients")
    found, rows = figures(study, bare)["", ""], pd.concat(frames.values())
    assert found["w", "", "sd"] == pytest.approx(rows.w.std(), rel=0.05)
    assert found["ward", "y", "count"] == pytest.approx((rows.ward == "y").sum(), abs=10)
    assert set(table_one(study, bare).iloc[-1, 2:]) == {"not given"}
    assert "'north', 'south' is of format 1, or" in " ".join(table_notes(study, bare))


def test_the_flow_adds_up_and_shows_no_small_count(frames):
    north = frames["north"].assign(cost=frames["north"].cost.mask(np.arange(300) < 15))
    south = frames["south"].assign(cost=frames["south"].cost.mask(np.arange(120) < 5))
    found = summarize(STUDY, {"north": north, "south": south}, only="coefficients")
    flow = flow_of_rows(found, {"east": "Too few rows."}).set_index("Site")
    counts = flow[["Read", "No outcome", "Analysed"]].fillna(-1).to_numpy().tolist()
    assert counts == [[300, 15, 285], [115, 0, 115], [-1, -1, -1], [415, 15, 400]]
    assert flow.Remark["east"] == "Refused. Too few rows."
    with pytest.raises(fq.InputError, match="not refused"):
        flow_of_rows(found, {"north": ""})


def test_the_flow_gives_each_models_rows(frames):
    study = replace(STUDY, models={"all": {}, "smokers": {"where": {"smoker": 1}}})
    flow = flow_of_rows(summarize(study, frames, only="coefficients")).set_index("Site")
    smokers = frames["north"].smoker.sum()
    assert flow["In all"].tolist() == [300, 120, 420]
    assert flow["In smokers"].tolist() == pytest.approx([smokers, 0, smokers], abs=4)
    assert flow.Remark["south"] == "No fit of 'smokers'. It does not hold 'smoker'."


def test_the_command_writes_three_tables(summaries, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    STUDY.save("study.toml")
    for summary in summaries:
        summary.save(f"{summary.site}.json")
    line = "describe study.toml *.json -o t.csv --numbers n.csv --flow f.csv --refused east"
    assert run_command(line.split()) == 0
    assert "Treatment: drug" in capsys.readouterr().out
    assert "'=Ward" in set(pd.read_csv("t.csv").Characteristic)
    assert pd.read_csv("n.csv").value[0] == 420
    assert list(pd.read_csv("f.csv").Site) == ["north", "south", "east", "All sites"]


@pytest.mark.parametrize("name", ["cost", "grade"])
def test_summaries_of_format_1_are_described_as_far_as_they_go(name, tmp_path, capsys):
    files = map(str, OLD.glob(f"summary-{name}*.json"))
    line = ["describe", str(OLD / f"{name}.toml"), *files, "-o", str(tmp_path / "t.csv")]
    assert run_command(line) == 0
    assert "format 1" in capsys.readouterr().out
    assert set(pd.read_csv(tmp_path / "t.csv").iloc[-1, 2:]) == {"not given"}


def test_events_and_follow_up_are_given_and_no_event_time():
    study = replace(STUDY, event="died", models={"m": {"formula": "arm", "exposure": "arm"}})
    north, south = (patients(seed, 120).assign(arm=["placebo", "drug"] * 60) for seed in (0, 1))
    north = north.assign(died=north.cost < 200, cost=north.cost.clip(upper=200))
    # One arm has a single event, at a time that its mean would give.
    south = south.assign(died=south.index.isin([0, *range(1, 60, 2)]))
    found = summarize(study, {"north": north, "south": south})
    table = table_one(study, found).set_index(["Characteristic", "Statistic"])
    events = table.loc["died", "event, n (%)"]
    assert int(events["All sites"].split()[0]) == pytest.approx(north.died.sum() + 31, abs=8)
    assert not found[1].description.groups[1].event.counts
    for summary, rows in zip(found, (north, south), strict=True):
        times = rows.cost[rows.died].to_numpy()
        for group in summary.description.groups:
            assert not np.isin(group.outcome.centiles, times).any()
