"""Numerical results through the public names, on seeded rows.

`results.json` is this file's output under the first release: `python results.py`. A change of
method that is meant to alter a result removes its case, and says why in its commit.
"""

import json
import sys
import tempfile
import warnings
from contextlib import chdir
from pathlib import Path

import numpy as np
import pandas as pd

import fedquantile as fq
from fedquantile.cli.main import run_command

COLUMNS = ["age", "dose", "ward"]
OPEN = fq.Policy(allow_order_statistics=True, allow_unsmoothed_rounds=True)
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def patients(seed, n=150, gaps=0.0):
    rng = np.random.default_rng(seed)
    age = rng.normal(50, 10, n).round(1)
    rows = pd.DataFrame({"age": age, "dose": (age / 20 + rng.normal(size=n)).round(2)})
    rows["ward"] = rng.choice(["a", "b", "c"], n)
    rows["model"] = 0.1 * rows.age + rows.dose + (rows.ward == "b")
    rows["cost"] = (rows.model + np.exp(rows.dose / 5) * rng.normal(size=n)).round(3)
    rows["grade"] = np.array(["low", "mid", "high"])[np.searchsorted([6.5, 9], rows.cost)]
    rows["patient"] = rng.integers(n // 2, size=n)
    rows["weight"] = rng.integers(1, 4, n)
    rows[COLUMNS] = rows[COLUMNS].mask(rng.random((n, 3)) < gaps)
    return rows


def table(model):
    return model.coef_table()[["estimate", "std_error"]]


def federation(**settings):
    model = fq.FederatedQuantileRegressor([0.5], policy=OPEN, **settings)
    held = {"north": COLUMNS, "south": ["age", "ward"], "west": ["dose", "age"]}
    return model.combine(
        model.summarize((rows := patients(seed))[columns], rows.cost, site=site)
        for seed, (site, columns) in enumerate(held.items())
    )


def in_rounds(method):
    rows = patients(1, 450)
    model = fq.FederatedQuantileRegressor([0.25, 0.75], method=method, policy=OPEN)
    return table(model.fit(rows[COLUMNS], rows.cost, np.arange(450) % 3))


def baseline(cls):
    cp, (south, north, new) = cls(policy=OPEN), map(patients, range(3))

    def step(method, rows, **more):
        return method(rows[COLUMNS], rows.cost, predictions=rows.model, **more)

    step(cp.fit, north, sources=[step(cp.summarize, south, site="south")], site="north")
    step(cp.conformalize, north)
    if hasattr(cp, "ratio_"):
        cp.combine([step(cp.summarize, south, site="south", ratio=cp.ratio_)])
    return cp.predict_interval(new[COLUMNS][:4], predictions=new.model[:4])[1]


@case
def one_table():
    rows = patients(0, gaps=0.03)
    model = fq.QuantileRegressor([0.25, 0.75])
    plain = table(model.fit(rows[COLUMNS], rows.cost))
    model.fit(rows[COLUMNS], rows.cost, rows.weight, groups=rows.patient)
    return pd.concat([plain, table(model)])


@case
def one_round():
    model, new = federation(), patients(5, 6, gaps=0.2)[COLUMNS]
    return np.append(table(model), [model.predict(new), model.predict(new, site="west")])


@case
def random_effects():
    return table(federation(random_effects=True, weights="rows"))


@case
def weights_and_groups():
    rows, model = patients(2, 450, gaps=0.01), fq.FederatedQuantileRegressor(0.5, policy=OPEN)
    sites = np.arange(450) % 3
    model.fit(rows[COLUMNS], rows.cost, sites, sample_weight=rows.weight, groups=rows.patient)
    return table(model)


CASES |= {
    "smoothed_rounds": lambda: in_rounds("iterative"),
    "unsmoothed_rounds": lambda: in_rounds("exact"),
    "fedcp": lambda: baseline(fq.baselines.FedCP),
    "fedcp_qq": lambda: baseline(fq.baselines.FedCPQQ),
    "cplab": lambda: baseline(fq.baselines.CPlab),
    "cphet": lambda: baseline(fq.baselines.CPhet),
}


@case
def rehearsal():
    rows = patients(3, 300, gaps=0.005).drop(columns=["model", "grade"])
    line = "run t.csv --outcome cost --site-column site --id patient --weight weight -o out"
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        rows.assign(site=rows.patient % 2).to_csv("t.csv", index=False)
        Path("open.toml").write_text("allow_order_statistics = true")
        assert run_command([*line.split(), "--policy", "open.toml"]) == 0
        return pd.read_csv("out/coefficients.csv")[["estimate", "std_error"]]


def result(name):
    with warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning):
        return np.asarray(CASES[name](), dtype=float).ravel().tolist()


if __name__ == "__main__":
    lines = [f" {json.dumps(name)}: {json.dumps(result(name))}" for name in CASES]
    path = Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).with_suffix(".json")
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")
