"""A study of a time to an event, through the commands."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.steps.pooled_fit import pooled_table
from fedquantile.tables.rows import make_rows
from tests.quantile.federations import censored_rows


@pytest.fixture(autouse=True)
def tables(cli):
    """Two sites whose follow-up ends when about 40% have died. The status is 1 or 2."""
    X, y, sites, event, _ = censored_rows(0, [400, 400], follow_up=[-0.2, 0])
    rows = X.round(2).assign(days=(100 * np.exp(y)).round(), status=1 + event, site=sites)
    rows.to_csv("all.csv", index=False)
    for site, own in rows.groupby("site"):
        own.drop(columns="site").to_csv(f"{site}.csv", index=False)


def flat(text):
    return " ".join(text.split())


def test_init_does_not_choose_between_two_likely_events(cli):
    pd.read_csv("s0.csv").assign(relapse=np.arange(400) % 2).to_csv("two.csv", index=False)
    warning = flat(cli("init two.csv --outcome days", ok=False).err)
    assert "'status', 'relapse'" in warning and "the one that ends this time" in warning


def test_init_points_out_the_event_and_wants_its_coding_declared(cli):
    assert "give --event status" in flat(cli("init s0.csv --outcome days", ok=False).err)
    cli("init s0.csv --outcome days --event false")
    assert fq.Study.load("study.toml").event is False
    line = "init s0.csv --outcome days --event status"
    assert "not clear which rows had the event" in flat(cli(line, ok=False).err)
    assert "must list those" in flat(cli(f"{line} --event-observed 3", ok=False).err)
    assert "--event" not in cli(f"{line} --event-observed 2").err
    study = fq.Study.load("study.toml")
    assert (study.event_observed, study.event_censored) == (("2",), ("1",))
    assert study.quantiles == (0.05, 0.1) and "status" not in [c.name for c in study.columns]


def test_columns_that_tell_of_the_event_are_left_out(cli):
    rows, rng = pd.read_csv("s0.csv"), np.random.default_rng(0)
    died = rows.status == 2
    rows["cause"] = pd.Series(rng.choice(["heart", "other"], 400)).where(died)
    rows["stay"] = pd.Series(rng.uniform(1, 9, 400)).where(died & (rng.random(400) < 0.9))
    rows["last_seen"] = pd.Series(rng.uniform(1, 9, 400)).mask(died)
    rows["ending"] = np.where(died, "death", rng.choice(["moved", "completed"], 400))
    rows["marker"] = pd.Series(rng.normal(size=400)).mask(rng.random(400) < 0.1 + 0.3 * died)
    rows.to_csv("t.csv", index=False)
    cli("init t.csv --outcome days --event status --event-observed 2")
    drafted = {column.name for column in fq.Study.load("study.toml").columns}
    assert drafted & {*rows.columns[-5:]} == {"marker"}


@pytest.mark.parametrize("seed", range(3))
def test_the_draft_runs_where_one_arm_never_reaches_the_median(cli, seed):
    rng = np.random.default_rng(seed)
    arm = rng.choice(["placebo", "low", "high"], 255)
    true = rng.exponential(np.where(arm == "placebo", 500, 50))
    followed = np.minimum(rng.uniform(10, 500, 255), 182)
    rows = pd.DataFrame({"arm": arm, "age": rng.normal(75, 8, 255), "site": np.arange(255) % 2})
    rows = rows.assign(days=np.ceil(np.minimum(true, followed)), event=1 * (true <= followed))
    assert rows.event.mean() > 0.6
    rows.to_csv("t.csv", index=False)
    cli("run t.csv --outcome days --event event --site-column site -o out")
    table = pd.read_csv("out/coefficients.csv")
    assert table["quantile"].max() < 0.5 and table.estimate.notna().all()


def test_from_summaries_to_coefficients_and_bounds(cli):
    cli("init s0.csv --outcome days --event status --event-observed 2 --quantile 0.2,0.6")
    for site in ("s0", "s1"):
        cli(f"summarize study.toml {site}.csv --site {site} -o {site}.json --log log")
    sheet = flat(cli("inspect s0.json").out)
    assert "Events: about 15" in sheet and "Not fitted" in sheet
    combine = "combine study.toml s0.json s1.json -o model.json --method one-shot"
    assert "ask for at most 0.3" in flat(cli(combine, ok=False).err)
    assert "times are censored" in flat(cli(f"{combine} --quantile 0.2").out)
    said = flat(cli("predict model.json s1.csv --site s1 -o q.csv").out)
    least, most = map(float, re.search(r"from ([\d.]+) to ([\d.]+)", said).groups())
    # A share of 400 rows has a standard error of 0.02.
    assert least < 0.24 and most > 0.16 and most > least

    said = flat(cli("personalize study.toml s0.csv s1.json --site s0 -o cp.json").out)
    assert "assumes nothing about the censoring" in said
    assert "censoring leaves" in flat(cli("predict cp.json s1.csv -o bounds.csv").out)
    assert (pd.read_csv("bounds.csv").lower > 0).mean() > 0.8
    pd.read_csv("s1.csv").drop(columns="status").to_csv("bare.csv", index=False)
    bare = cli("predict cp.json bare.csv -o bounds.csv")
    assert "cannot be judged" in flat(bare.err) and "Coverage" not in bare.out
    assert "have bounds" in cli("predict cp.json s1.csv -o b.csv --quantiles 0.5", ok=False).err


def test_the_rehearsal_and_its_report_speak_of_times(cli):
    line = "run all.csv --outcome days --event status --event-observed 2 --site-column site -o out"
    assert "Surely held" in cli(f"{line} --quantile 0.2").out
    held = pd.read_csv("out/holdout.csv")
    assert (held.coverage <= held.coverage_at_most).all() and 0.8 < held.coverage.mean() < 0.98
    page = Path("out/report.html").read_text("utf-8")
    assert "have had the event" in page and "Portnoy" in page and "held-out times" in page


@pytest.mark.parametrize(("site_intercepts", "slope"), [(None, 1.0), (True, 0.0)])
def test_the_pooled_fit_has_the_intercepts_of_the_model(site_intercepts, slope):
    # Within a site x does nothing. Across the two, its slope is 2 · var(site) / var(x) = 1.
    rng, site = np.random.default_rng(0), np.repeat([0, 1], 500)
    X = pd.DataFrame({"x": site + rng.normal(0, 0.5, 1000)})
    true, followed = 30 + 2 * site + rng.normal(0, 2, 1000), rng.uniform(28, 60, 1000)
    y, event = np.minimum(true, followed), true <= followed
    model = fq.FederatedQuantileRegressor(0.5, site_intercepts=site_intercepts)
    model.fit(X, y, sites=site, event=event)
    positions = {str(j): np.flatnonzero(site == j) for j in (0, 1)}
    pooled = pooled_table(model, make_rows(X, y, event=event), positions)
    assert pooled.estimate.item() == pytest.approx(slope, abs=0.4)


def test_monitor_takes_short_follow_up_for_no_miss_and_notices_early_events(cli):
    cli("init s0.csv --outcome days --event status --event-observed 2")
    cli("personalize study.toml s0.csv --site s0 -o cp.json")
    rows = pd.read_csv("s1.csv").assign(days=1)
    rows.assign(status=1).to_csv("new.csv", index=False)
    said = flat(cli("monitor cp.json new.csv").out)
    assert "no sign that coverage has fallen" in said and "censoring leaves" in said
    rows.assign(status=2).to_csv("new.csv", index=False)
    assert "HAS FALLEN" in cli("monitor cp.json new.csv", ok=False).out


def test_a_small_sites_draft_leaves_out_only_a_level_without_events(cli):
    rng, k = np.random.default_rng(0), np.arange(40)
    died = k % 3 > 0
    left = np.where(died | (k % 4 == 0), "no", "yes")
    columns = {"sex": np.where(k < 12, "f", "m"), "left": left, "age": rng.integers(40, 90, 40)}
    table = pd.DataFrame({"days": rng.integers(1, 900, 40), "died": died * 1, **columns})
    table.to_csv("small.csv", index=False)
    ended = cli("init small.csv --outcome days --event died -o small.toml")
    assert [column.name for column in fq.Study.load("small.toml").columns] == ["sex", "age"]
    assert "hardly any event" in flat(ended.out + ended.err)
