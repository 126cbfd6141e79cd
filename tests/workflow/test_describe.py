import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import fedquantile as fq
from fedquantile.cli.main import run_command
from fedquantile.steps.descriptive import QUARTILES, descriptive_statistics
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
        assert found["smoker", "", "absent or sparse"] == pytest.approx(
            rows.smoker.isna().sum(), abs=4
        )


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
    assert table.south["smoker", "1, n (%)"] == "absent or sparse"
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


def trial(sizes, **columns):
    """Sites of two alternating arms. Each column is made from a generator and the rows' numbers."""
    rng = np.random.default_rng(1)
    made = {"arm": lambda _, i: np.array(["placebo", "drug"])[i % 2]}
    made |= {"cost": lambda rng, i: rng.normal(50, 10, len(i))} | columns
    frames = {
        f"s{j}": pd.DataFrame({name: make(rng, np.arange(n)) for name, make in made.items()})
        for j, n in enumerate(sizes)
    }
    listed = [
        fq.Column(name, "categorical", ("no", "yes")) if name == "ill" else fq.Column(name)
        for name in columns
    ]
    models = {"m": {"formula": "arm", "exposure": "arm"}}
    return replace(STUDY, columns=[COLUMNS[0], *listed], models=models), frames


def cells(study, frames):
    return table_one(study, summarize(study, frames)).set_index(["Characteristic", "Statistic"])


def test_the_value_of_all_but_a_few_is_no_mean():
    study, frames = trial(
        [250] * 4,
        rare=lambda _, i: 1 * (i < 16),
        male=lambda _, i: 1 * (i > 9),
        days=lambda _, i: 90 * (i < 8),
    )
    frames["s0"]["days"] = 90 * (np.arange(250) < 20)
    table, rows = cells(study, frames), pd.concat(frames.values())
    assert set(table.loc["rare"].iloc[0, 1:3]) == {"held back"}
    for group in ("All sites", "s0"):
        least = re.fullmatch(r"≥\d+ \(≥(.*)\)", table[group]["male", "1, n (%)"])
        assert 90 < float(least[1]) <= 100 * rows.male.mean()
    assert table["All sites"]["days"].iloc[0] == "not given"


def test_a_percentage_is_of_every_site_and_is_its_count_over_the_rows_or_a_limit():
    study, frames = trial([403, 201, 42, 24], ill=lambda _, i: np.where(i % 7 < 5, "yes", "no"))
    frames["s3"]["ill"] = "yes"
    frames["s4"] = frames["s2"].assign(ill=["yes"] * 18 + ["no"] * 24)
    found, rows = figures(study, summarize(study, frames)), pd.concat(frames.values())
    whole = found["", "", "ill", "yes"]
    assert whole["percent"] == pytest.approx(100 * whole["count"] / found["", "", "", "", "rows"])
    arm = found["", "drug", "ill", "yes"]
    assert "percent" not in arm
    assert 55 < arm["at least percent"] < 100 * (rows.ill[rows.arm == "drug"] == "yes").mean() + 2
    assert not {"percent", "count"} & {*found["s3", "", "ill", "yes"].index}
    assert "percent" not in found["s2", "", "ill", "yes"]


def test_a_site_that_holds_back_its_events_stays_in_the_denominator():
    study, frames = trial([300, 120], died=lambda _, i: i % 3 == 0)
    frames["s1"]["died"] = np.arange(120) > 7
    study = replace(study, columns=COLUMNS[:1], event="died")
    found = figures(study, summarize(study, frames))["", "", "died", "event"]
    assert found.to_dict() == pytest.approx({"at least": 100, "at least percent": 100 / 4.2})


def test_a_scores_noisy_quartiles_are_whole_and_those_of_half_points_are_not():
    score = np.repeat(range(5), [47, 20, 18, 10, 5])
    study, frames = trial(
        [200] * 4, score=lambda _, i: score[i // 2], half=lambda _, i: np.array([1, 2.5, 4])[i % 3]
    )
    table = cells(study, frames).drop(columns="SMD")
    assert pd.Series(score).quantile([0.5, 0.25, 0.75]).tolist() == [1, 0, 2]
    assert set(table.loc["score"].iloc[1, :3]) == {"1 (0 to 2)"}
    assert table.loc["half"].iloc[1, :3].str.startswith("2.5 (").all()
    assert "combine --method iterative" in " ".join(table_notes(study, summarize(study, frames)))


def test_exact_quartiles_keep_to_heaps_and_whole_numbers_under_a_long_tail(
    tmp_path, monkeypatch, capsys
):
    def tail(rng, i):
        return rng.lognormal(5, 1.3, len(i))

    study, frames = trial(
        [200, 150, 100],
        calcium=lambda rng, i: np.choose(i % 5, [0, 0, 1, *np.ceil([tail(rng, i)] * 2)]),
        assay=lambda rng, i: np.where(i % 5 < 2, 0.3, 0.3 + tail(rng, i)),
        loss=lambda rng, i: -tail(rng, i) * (i % 5 > 1),
        year=lambda rng, i: rng.integers(2005, 2020, len(i)),
        rare=lambda _, i: 1 * (i < 1),
        dose=lambda _, i: 37.5 * (i == 190),
        since=lambda _, i: 2020 + 3 * (i == 190),
        given=lambda _, i: i * (i % 2) + 37.5 * (i == 190),
        local=lambda _, i: 12.5 * (i == 3),
    )
    frames |= {site: frames[site].drop(columns="local") for site in ("s1", "s2")}
    monkeypatch.chdir(tmp_path)
    study.save("study.toml")
    Path("in").mkdir()
    for site, own in frames.items():
        own.to_csv(f"{site}.csv", index=False)
        run_command(f"summarize study.toml {site}.csv --site {site} -o in/{site}.json".split())
    for n in (1, 2):
        run_command(["combine", "study.toml", "in", "-o", "model.json", "--method", "iterative"])
        roster = re.findall(r"--roster \S+", capsys.readouterr().out)[-1] if n == 1 else ""
        for s in frames:
            line = f"answer study.toml {s}.csv request.json --site {s} -o in/{s}-{n}.json {roster}"
            assert run_command(line.split()) == 0
    assert run_command(["describe", "study.toml", "in", "-o", "t.csv", "--numbers", "n.csv"]) == 0
    found = pd.read_csv("n.csv").query("site.isna() and group.isna()")
    found, rows = found.set_index(["column", "statistic"]).value, pd.concat(frames.values())
    for name in ("calcium", "assay", "loss", "year"):
        for statistic, share in QUARTILES.items():
            true = np.quantile(rows[name], share, method="inverted_cdf")
            heap = (rows[name] == true).mean() > 0.03
            assert found[name, statistic] == pytest.approx(true, rel=0 if heap else 0.1)
    assert found["calcium", "upper quartile"] % 1 == 0
    # A mean would give the count, or the value, of the few who differ.
    for name in ("rare", "dose", "local", "since"):
        assert not {"mean", "sd", "count", "percent"} & {*found[name].index}
    by_arm = pd.read_csv("n.csv").query("site.isna() and group.notna() and column == 'given'")
    assert "median" in {*by_arm.statistic} and "mean" not in {*by_arm.statistic}


def test_a_column_that_is_over_half_empty_is_called_so():
    study, frames = trial(
        [200, 100], bmi=lambda rng, i: np.where(i < 70, rng.random(len(i)), np.nan)
    )
    assert cells(study, frames)["All sites"]["bmi", "absent or sparse, n (%)"] == "200 (66.7)"
