"""Real sites of any size against R's pooled fit: python -m benchmarks.small_sites

An outcome with ties is jittered for R, and its fits are averaged, as sealed totals smooth the ties.
"""

import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import fedquantile as fq
from benchmarks.harness import Store, markdown, parser
from benchmarks.protocols.tables import read
from benchmarks.speed.clock import command_cost, environment
from fedquantile.disclosure import codec, seal
from fedquantile.disclosure.messages.totals import Request
from fedquantile.disclosure.site import Site
from fedquantile.quantile.combined import model_state
from fedquantile.quantile.totals.answering import sealed_answer
from fedquantile.steps.summarizing import study_summary
from fedquantile.tables.rows import table_rows

STROKE, STAYS, NHANES = "stroke_trial.csv.gz", "hospital_stays.csv", "nhanes.csv.gz"
SCRIPT = Path(__file__).with_suffix(".R")


class Case(NamedTuple):
    file: str
    site: str
    outcome: str
    columns: str
    kind: str = "own"  # intercepts; or shared, censored, logistic, conditional or survey
    sizes: tuple[float, float] = (0, np.inf)
    step: float = 0  # between the outcome's ties
    quantiles: tuple[float, ...] = (0.1, 0.5, 0.9)


PRESSURE = Case(STROKE, "hospital", "sbp", "age sex delay conscious aspirin", step=10)
POOR = Case(STROKE, "hospital", "poor", "aspirin age", "logistic", quantiles=(0.5,))
CASES = {
    "stroke, hospitals of 5 to 30": PRESSURE._replace(sizes=(5, 30)),
    "stroke, hospitals of 5 to 19": PRESSURE._replace(sizes=(5, 19)),
    "stroke, time to death at hospitals of 30 to 100": Case(
        STROKE, "hospital", "log_time", "age sex aspirin", "censored", (30, 100), 0.02, (0.05, 0.1)
    ),
    "hospital stays": Case(STAYS, "hospital", "los", "procedure sex age75 admit", step=1),
    "hospital stays, with the hospital's size": Case(
        STAYS, "hospital", "los", "procedure sex age75 admit size", "shared", step=1
    ),
    "NHANES by stratum, with its design": Case(NHANES, "SDMVSTRA", "BMI", "Age Sex", "survey"),
    "stroke, death or dependence at all hospitals": POOR,
    "the same, against the conditional fit": POOR._replace(kind="conditional"),
    "stroke, all hospitals": PRESSURE,
}


def table(case: Case, folder: Path) -> pd.DataFrame:
    """Complete rows, as site, y, w and x0, x1 and so on."""
    rows = read(folder, case.file)
    size = rows.groupby(case.site)[case.site].transform("size")
    rows = rows.assign(size=np.log(size))[size.between(*case.sizes)]
    if case.file == STROKE:
        rows = rows.assign(
            log_time=np.log1p(rows.time), poor=rows.dead_or_dep.map({"yes": 1, "no": 0})
        )
    rows = rows.dropna(subset=[case.outcome, *case.columns.split()])
    X = pd.get_dummies(rows[case.columns.split()], drop_first=True, dtype=float)
    roles = {"site": rows[case.site].astype(str), "y": rows[case.outcome], "w": 1.0}
    roles |= {"event": rows.died} if case.kind == "censored" else {}
    roles |= (
        {"w": rows.WTMEC2YR, "psu": rows.psu, "stratum": rows.SDMVSTRA}
        if case.kind == "survey"
        else {}
    )
    return X.set_axis([f"x{j}" for j in range(X.shape[1])], axis=1).assign(**roles)


def pooled(case: Case, rows: pd.DataFrame) -> dict:
    with tempfile.TemporaryDirectory() as place:
        rows.to_csv(path := Path(place, "rows.csv"), index=False)
        command = ["Rscript", SCRIPT, path, case.kind, *map(str, (case.step, *case.quantiles))]
        text = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return pd.read_csv(io.StringIO(text)).to_dict("list")


def federated(case: Case, rows: pd.DataFrame) -> dict:
    design = {
        "censored": {"event": "event"},
        "shared": {"site_intercepts": False},
        "survey": {"site_intercepts": False, "weight": "w", "strata": "stratum", "cluster": "psu"},
        "logistic": {"models": {"m": {"family": "logistic"}}},
    }.get(case.kind.replace("conditional", "logistic"), {})
    columns = [fq.Column(name) for name in rows if name.startswith("x")]
    study = fq.Study(outcome="y", columns=columns, quantiles=case.quantiles, **design)
    model = fq.FederatedQuantileRegressor(study=study).fit(rows, rows.y, sites=rows.site)
    model = model["m"] if model.models_ else model
    slopes = model.coef_table().query("term != 'Intercept'")
    facts = {
        "sites": len(model.sites_),
        "rows": model.n_rows_,
        "exchanges": model_state(model).rounds,
    }
    return slopes[["estimate", "std_error"]].to_dict("list") | facts


def many_sites(folder: Path, count: int = 1000) -> dict:
    """CPU seconds of the whole commands, among so many sites of 20 to 40 patients."""
    rows = (
        read(folder, STROKE).dropna(subset="sbp").sample(30 * count, replace=True, random_state=0)
    )
    columns = [fq.Column("age"), fq.Column("delay"), fq.Column("sex", "categorical", ("F", "M"))]
    study, sizes = fq.Study(outcome="sbp", columns=columns), np.tile([20, 40], count // 2)
    tables = dict(list(rows.groupby(np.repeat(np.arange(count), sizes).astype(str))))
    with tempfile.TemporaryDirectory() as place, contextlib.chdir(place):
        os.environ["FEDQUANTILE_HOME"] = place
        study.save("study.toml")
        tables["1"].to_csv("1.csv", index=False)
        Path("in").mkdir()
        sites = [
            Site(table_rows(own, study), site=name, policy="default")
            for name, own in tables.items()
        ]
        for site in sites:
            Path(f"in/{site.name}.json").write_bytes(
                codec.encode(study_summary(site, only="coefficients"))
            )
        combine = "combine study.toml in -o model.json"
        lines = {"summarize": "summarize study.toml 1.csv --site 1 -o 1.json", "combine": combine}
        seconds = {name: _seconds(line) for name, line in lines.items()}
        request = codec.decode(Path("request.json").read_bytes(), Request, source="")
        code = seal.roster_code(seal.signing_keys(request.roster))
        seconds["answer"] = _seconds(
            f"answer study.toml 1.csv request.json --site 1 -o a.json --roster {code}"
        )
        for site in sites:
            Path(f"in/{site.name}-1.json").write_bytes(sealed_answer(site, request, code).content)
        return seconds | {"combine with the answers": _seconds(combine)}


def _seconds(line: str) -> float:
    return command_cost(
        [sys.executable, "-m", "fedquantile", *line.split()], environment(), Path.cwd()
    )["cpu"]


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--only", default="", help="a pattern that the cases' names match")
    given = arguments.parse_args()
    warnings.simplefilter("ignore", fq.FedQuantileWarning)
    theirs, ours = Store(given.out, "small-sites-r"), Store(given.out, "small-sites")
    print(
        markdown(
            ["case", "sites", "rows", "exchanges", "distance: median", "greatest", "width"], []
        )
    )
    for name, case in list(CASES.items())[: 1 if given.quick else None]:
        if re.search(given.only, name):
            rows = table(case, given.data)
            found = ours.get([name], partial(federated, case, rows))
            truth = pd.DataFrame(theirs.get([name], partial(pooled, case, rows)))
            distance = np.abs(found["estimate"] - truth.estimate) / truth.std_error
            figures = (
                distance.median(),
                distance.max(),
                (found["std_error"] / truth.std_error).median(),
            )
            used = (
                f"{found['sites']} of {rows.site.nunique()}",
                f"{found['rows']:,} of {len(rows):,}",
            )
            print(
                "|",
                " | ".join([name, *used, str(found["exchanges"]), *(f"{x:.2f}" for x in figures)]),
                "|",
                flush=True,
            )
    if re.search(given.only, "1,000 sites") and not given.quick:
        seconds = ours.get(["1,000 sites"], partial(many_sites, given.data.resolve()))
        print("\nCPU seconds among 1,000 sites:", {k: round(v, 1) for k, v in seconds.items()})


if __name__ == "__main__":
    main()
