"""Analysis plans: the manual's examples against pooled R, and held-out centiles."""

import contextlib
import io
import os
import subprocess
import tempfile
import warnings
from itertools import count
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import fedquantile as fq
from benchmarks import harness
from benchmarks.protocols.tables import read
from fedquantile.cli.main import run_command
from fedquantile.disclosure import codec, seal
from fedquantile.disclosure.messages.totals import Request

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
        os.environ["FEDQUANTILE_HOME"], sites = folder, table.site.unique()
        for site, rows in table.groupby("site"):
            rows.to_csv(f"{site}.csv", index=False)
            assert not command(
                f"summarize study.toml {site}.csv --site {site} -o 0-{site}.json --only "
                "coefficients"
            )
        table.to_csv("pooled.csv", index=False)
        subprocess.run(["Rscript", Path(__file__).with_suffix(".R"), name], check=True)
        pooled, distances = pd.read_csv("r.csv"), []
        for number in count(1):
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
            if not Path("q.json").exists():
                break
            request = codec.decode(Path("q.json").read_bytes(), Request, source="")
            code = seal.roster_code(seal.signing_keys(request.roster))
            for site in sites:
                options = f"--site {site} -o {number}-{site}.json --roster {code}"
                assert not command(f"answer study.toml {site}.csv q.json {options}")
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
        below[fold == k] = model.predict_cdf(out, out.BMI)[:, None] < CENTILES
    bands = pd.DataFrame(below).groupby(np.digitize(table.Age, AGE_BANDS))
    return {"rows": bands.size().to_numpy(), "below": bands.sum().to_numpy()}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--parts", default="examples,centiles")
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
        for r in range(1 if quick else 2)
    ]
    below, rows = np.mean([run["below"] for run in runs], axis=0), []
    for j, (n, counts) in enumerate(zip(runs[0]["rows"], below, strict=True)):
        p = [stats.binomtest(round(k), n, q).pvalue for k, q in zip(counts, CENTILES, strict=True)]
        shares = [f"{k / n:.1%} (p = {one:.2g})" for k, one in zip(counts, p, strict=True)]
        rows.append([f"{AGE_BANDS[j]} to {AGE_BANDS[j + 1] - 1}", f"{n:,}", *shares])
    return ["age", "rows", "below the 3rd", "below the 50th", "below the 97th"], rows


PARTS = {"examples": _examples, "centiles": _centiles}

if __name__ == "__main__":
    main()
