"""Analysis plans: the manual's examples against pooled R, centiles and time."""

import contextlib
import io
import os
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import msgspec
import numpy as np
import pandas as pd
from scipy import stats

import fedquantile as fq
from benchmarks import harness
from benchmarks.protocols.tables import read
from fedquantile.cli.main import run_command

EXAMPLES = Path(__file__).parents[1] / "docs" / "examples"
TABLES = {"stroke": ("stroke_trial.csv.gz", "country"), "nhanes": ("nhanes.csv.gz", "SDMVSTRA")}
AGE_BANDS = [2, 5, 10, 15, 20, 30, 40, 50, 60, 70, 81]
CENTILES = [0.03, 0.5, 0.97]


def command(line: str) -> int:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        return run_command(line.split())


def example(name: str, data: Path) -> dict:
    """By the commands alone: each exchange's distances from R's pooled fit, in R's errors."""
    file, column = TABLES[name]
    table = read(data, file).rename(columns={column: "site"})
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        Path("study.toml").write_bytes((EXAMPLES / f"{name}.toml").read_bytes())
        sites = []
        for site, rows in table.groupby("site"):
            rows.to_csv(f"{site}.csv", index=False)
            if not command(
                f"summarize study.toml {site}.csv --site {site} -o 0-{site}.json --log {site}.log"
            ):
                sites.append(site)
        table[table.site.isin(sites)].to_csv("pooled.csv", index=False)
        subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), name], check=True)
        pooled, distances = pd.read_csv("r.csv"), []
        for number in (1, 2, 3):
            assert not command(
                "combine study.toml ./?-*.json -o m.json --table t.csv --request q.json"
            )
            ours = pd.read_csv("t.csv")
            if name == "nhanes":
                assert not command("chart m.json --along Age --by Sex -o t.csv")
                ours = pd.read_csv("t.csv").assign(model="centiles")
                ours["term"] = ours.Sex + " " + ours.Age.astype(int).astype(str)
                ours["estimate"] = np.log(ours.estimate)
            both = pooled.merge(ours, on=["model", "quantile", "term"], how="left")
            gaps = {c: (both.estimate - both[c]).abs() / both.error for c in ("exact", "jittered")}
            assert gaps["exact"].notna().all()
            distances.append({kind: gap.tolist() for kind, gap in gaps.items()})
            if number == 3 or not Path("q.json").exists():
                break
            for site in sites:
                options = f"--site {site} -o {number}-{site}.json --log {site}.log"
                command(f"answer study.toml {site}.csv q.json {options}")
    return {"sites": len(sites), "distances": distances}


def held_out_centiles(data: Path, repeat: int) -> dict:
    """Five folds: in each age band, its rows and how many lie below each curve."""
    table = read(data, TABLES["nhanes"][0]).dropna(subset="BMI")
    fold = np.random.default_rng(repeat).permutation(len(table)) % 5
    below = np.empty((len(table), len(CENTILES)))
    for k in range(5):
        rest, out = table[fold != k], table[fold == k]
        model = fq.FederatedQuantileRegressor(study=EXAMPLES / "nhanes.toml")
        model.fit(rest, rest.BMI, rest.SDMVSTRA)
        curves = model.predict(out)[:, [model.quantiles_.index(q) for q in CENTILES]]
        below[fold == k] = out.BMI.to_numpy()[:, None] < curves
    bands = pd.DataFrame(below).groupby(np.digitize(table.Age, AGE_BANDS))
    return {"rows": bands.size().to_numpy(), "below": bands.sum().to_numpy()}


def cpu_ratio(data: Path, rows: int, only: str) -> float:
    """The whole `summarize` command, for the stroke plan and a fifth model against one model."""
    study = fq.Study.load(EXAMPLES / "stroke.toml")
    fifth = msgspec.structs.replace(study.models[1], name="women", where={"sex": ("F",)})
    plans = {"one": study.models[1:2], "five": (*study.models, fifth)}
    table, seconds = read(data, TABLES["stroke"][0]).sample(rows, random_state=0), {}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        table.to_csv("rows.csv", index=False)
        for name, models in plans.items():
            msgspec.structs.replace(study, models=models).save("study.toml")
            line = f"summarize study.toml rows.csv --site s -o s.json --log {name} {only}"
            before = _children_seconds()
            subprocess.run(
                [sys.executable, "-m", "fedquantile", *line.split()],
                check=True,
                capture_output=True,
            )
            seconds[name] = _children_seconds() - before
    return seconds["five"] / seconds["one"]


def _children_seconds() -> float:
    return sum(os.times()[2:4])


SPLINE = "ns(age, knots=[45, 65], boundary=[20, 90])"
FORMULAS = {
    "straight": "arm + dose + age",
    "spline": f"arm + dose + {SPLINE}",
    "interaction": "arm * age + dose",
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--parts", default="examples,centiles,time")
    options = parser.parse_args()
    data, store = options.data.resolve(), harness.Store(options.out.resolve(), "plans")
    warnings.simplefilter("ignore", fq.FedQuantileWarning)
    for part in options.parts.split(","):
        print(f"\n{harness.markdown(*PARTS[part](store, data, options.quick))}", flush=True)


def _examples(store: harness.Store, data: Path, quick: bool) -> tuple:
    rows = []
    for name in TABLES:
        found = store.get(["example", name], lambda name=name: example(name, data))
        for number, gaps in enumerate(found["distances"], start=1):
            cells = [
                f"{np.median(g):.2f}, {max(g):.2f}, {np.mean(np.less(g, 1)):.0%}"
                for g in gaps.values()
            ]
            rows.append([name, found["sites"], len(gaps["exact"]), number, *cells])
    return [
        "study",
        "sites",
        "figures",
        "exchanges",
        "exact: median, most, within 1",
        "jittered",
    ], rows


def _centiles(store: harness.Store, data: Path, quick: bool) -> tuple:
    runs = [
        store.get(["centiles", r], lambda r=r: held_out_centiles(data, r))
        for r in range(1 if quick else 5)
    ]
    below, rows = np.mean([run["below"] for run in runs], axis=0), []
    for j, (n, counts) in enumerate(zip(runs[0]["rows"], below, strict=True)):
        p = [stats.binomtest(round(k), n, q).pvalue for k, q in zip(counts, CENTILES, strict=True)]
        shares = [f"{k / n:.1%} (p = {one:.2g})" for k, one in zip(counts, p, strict=True)]
        rows.append([f"{AGE_BANDS[j]} to {AGE_BANDS[j + 1] - 1}", f"{n:,}", *shares])
    return ["age", "rows", "below the 3rd", "below the 50th", "below the 97th"], rows


def _time(store: harness.Store, data: Path, quick: bool) -> tuple:
    rows = []
    for n in (300, 2000, 19000):
        rows.append([f"{n:,}"])
        for only in ("", "--only coefficients"):
            each = (
                store.get(["time", n, only, r], lambda n=n, only=only: cpu_ratio(data, n, only))
                for r in range(2 if quick else 5)
            )
            rows[-1].append(harness.mean_and_error(each, 2))
    return ["rows", "whole summary", "--only coefficients"], rows


PARTS = {"examples": _examples, "centiles": _centiles, "time": _time}

if __name__ == "__main__":
    main()
