"""Censored times: coefficients against R's crq, bounds on a patient's time, and speed.

The parts "simulated" and "speed" need Rscript, with quantreg and survival.
"""

import subprocess
import tempfile
import time
import warnings
from argparse import Namespace
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq

import fedquantile as fq
from benchmarks import harness

QUANTILES = [0.25, 0.5]
SLOPES, SPREADS = np.array([0.5, -0.4, 0.3, 0, 0]), np.array([0.2, 0.1, 0, 0, 0])
# For each line that names a file and a number of bootstrap draws: the CPU seconds, and the fits.
R_PROGRAM = """suppressMessages({library(quantreg); library(survival)})
input <- file("stdin", "r"); taus <- c(0.25, 0.5)
while (length(task <- readLines(input, 2))) {
  rows <- read.csv(task[1]); draws <- as.integer(task[2])
  took <- system.time({
    fit <- crq(Surv(y, event) ~ ., data = rows, method = "Portnoy")
    if (draws) capture.output(summary(fit, taus, R = draws))
  }, gcFirst = FALSE)
  cat(took[1], coef(fit, taus)[2:6, ], fill = 1000); flush(stdout())
}"""
CRQ_DRAWS = 20  # a tenth of its default


class Draw(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray
    event: np.ndarray
    sites: np.ndarray
    times: np.ndarray  # uncensored


def simulate(seed: list[int], censored: float, sizes: list[int], kind: str = "columns") -> Draw:
    """Weibull times whose spread depends on the columns, as logarithms.

    Censoring is exponential. Its rate differs between sites, and depends on two columns, or with
    `kind="informative"` on the row's own noise too.
    """
    rng, sites = np.random.default_rng(seed), np.repeat(np.arange(len(sizes)), sizes)
    n = len(sites)
    X = rng.uniform(-1.7, 1.7, (n, 5)) + 0.5 * rng.uniform(-1, 1, (n, 1))
    X[:, 0] = rng.integers(2, size=n)
    noise = np.log(rng.exponential(size=n))
    times = X @ SLOPES + (0.7 + X @ SPREADS) * noise
    limits = np.log(rng.exponential(size=n)) + 0.4 * X[:, 0] + 0.3 * X[:, 2]
    limits += rng.uniform(-0.3, 0.3, len(sizes))[sites] + noise * (kind == "informative")
    limits += brentq(lambda shift: np.mean(times > limits + shift) - censored, -20, 20)
    frame = pd.DataFrame(X).add_prefix("x")
    return Draw(frame, np.minimum(times, limits), times <= limits, sites.astype(str), times)


@cache
def _r() -> subprocess.Popen:
    command = ["Rscript", "-e", R_PROGRAM]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def crq(frame: pd.DataFrame, draws: int = 0) -> np.ndarray:
    """The CPU seconds, and then the first five slopes at each quantile."""
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := Path(folder, "rows.csv"), index=False)
        print(path, draws, sep="\n", file=_r().stdin, flush=True)
        return np.array([float(x.replace("NA", "nan")) for x in _r().stdout.readline().split()])


def slopes(model, terms: list[str]) -> dict:
    table = model.coef_table()
    table = table[table.term.isin(terms)]
    return {name: table[name].to_numpy() for name in table.columns[2:]}


def one_simulation(censored: float, repeat: int) -> dict:
    rows = simulate([1, round(100 * censored), repeat], censored, [300] * 10)
    terms, whole = list(rows.X), rows.X
    found = {"crq": crq(whole.assign(y=rows.y, event=rows.event * 1))[1:]}
    model = fq.FederatedQuantileRegressor(QUANTILES)
    tables = {"totals": rows.X}
    if censored == 0.45:
        tables["x1 at half the sites"] = rows.X.assign(x1=rows.X.x1.mask(rows.sites < "5"))
    for name, X in tables.items():
        model.fit(X, rows.y, rows.sites, event=rows.event)
        found[name] = slopes(model, terms) | {"sites": len(model.sites_)}
    table = fq.QuantileRegressor(QUANTILES).fit(whole, rows.y, event=rows.event)
    return found | {"one table": slopes(table, terms) | {"sites": 10}}


def simulated(arguments: Namespace, store: harness.Store) -> Iterator[list[object]]:
    yield ["censored", "method", "repeats", "sites", "coverage, %", "error over crq's"]
    truth = np.concatenate([SLOPES + SPREADS * np.log(-np.log(1 - q)) for q in QUANTILES])
    for censored in (0.2, 0.45, 0.7):
        every = [
            store.get([censored, r], partial(one_simulation, censored, r))
            for r in range(arguments.repeats)
        ]
        for method in sorted(every[0].keys() - {"crq"}):
            found = [(one[method], one["crq"]) for one in every]
            covers = [100 * np.mean((f["lower"] < truth) & (truth < f["upper"])) for f, _ in found]
            squares = np.array([[(b - truth) ** 2 for b in (f["estimate"], c)] for f, c in found])
            own, theirs = np.nanmean(squares, axis=2).T
            ratio = own.mean() / theirs.mean()
            error = np.std(own - ratio * theirs) / theirs.mean() / np.sqrt(4 * ratio * len(own))
            yield [
                f"{censored:.0%}",
                method,
                len(found),
                f"{np.mean([f['sites'] for f, _ in found]):.1f}",
                harness.mean_and_error(covers, 1),
                f"{np.sqrt(ratio):.2f} ± {error:.2f}",
            ]


def one_target(censored: float, kind: str, repeat: int) -> dict:
    """A target of 300 rows with four sources, tried on 1,000 more of its rows."""
    rows = simulate([3, round(100 * censored), repeat], censored, [1300] + [300] * 4, kind)
    y, times, found = np.exp(rows.y), np.exp(rows.times[300:1300]), {}
    cp, members = fq.PersonalizedConformalRegressor(), pd.Series(y).groupby(rows.sites).groups
    # A source's models are of the observed times, so they serve with or without the event.
    sources = [cp.summarize(rows.X.loc[at], y[at], site=s) for s, at in members.items() if s != "0"]
    methods = {
        "every time an event": ({"confidence_level": [0.9, 0.8]}, None, sources),
        "default": ({}, rows.event[:300], sources),
        "independent": ({"censoring": "independent"}, rows.event[:300], sources),
    }
    for name, (settings, event, used) in methods.items():
        cp = fq.PersonalizedConformalRegressor(**settings)
        cp.fit_conformalize(rows.X[:300], y[:300], event=event, sources=used, site="0")
        bounds = cp.predict_interval(rows.X[300:1300])[1]
        lower, upper = bounds[:, :, 0].T
        found[name] = [np.mean((lower <= times) & (times <= upper)), np.median(lower)]
        if event is None:
            lower = bounds[:, 0, 1]
            found["the same, one-sided"] = [np.mean(lower <= times), np.median(lower)]
    return found


def bounds(arguments: Namespace, store: harness.Store) -> Iterator[list[object]]:
    yield ["censored", "method", "coverage, %", "lower bound over the first's", "the second's"]
    for censored, kind in ((0.2, ""), (0.5, ""), (0.7, ""), (0.5, "informative")):
        found = [
            store.get([censored, kind, r], partial(one_target, censored, kind, r))
            for r in range(max(arguments.repeats // 2, 2))
        ]
        lower = pd.DataFrame([{name: pair[1] for name, pair in one.items()} for one in found])
        for method, own in lower.items():
            yield [
                f"{censored:.0%} {kind}".strip(),
                method,
                harness.mean_and_error((100 * one[method][0] for one in found), 1),
                *(_ratio(own, lower.iloc[:, j]) for j in (0, 1)),
            ]


def _ratio(own: pd.Series, other: pd.Series) -> str:
    ratio = own.mean() / other.mean()
    return f"{ratio:.2f} ± {(own - ratio * other).sem() / other.mean():.2f}"


def one_timing(size: int) -> list[float]:
    rows = simulate([4], 0.45, [size])
    X = rows.X.join(pd.DataFrame(np.random.default_rng(0).normal(size=(size, 5))).add_prefix("z"))
    start = time.process_time()
    fq.QuantileRegressor(QUANTILES).fit(X, rows.y, event=rows.event)
    ours = time.process_time() - start
    return [ours, crq(X.assign(y=rows.y, event=rows.event * 1), CRQ_DRAWS)[0]]


def speed(arguments: Namespace, store: harness.Store) -> Iterator[list[object]]:
    yield ["rows × columns", "seconds", f"crq with {CRQ_DRAWS} draws", "ratio"]
    size = 1000 if arguments.quick else 10_000
    ours, theirs = store.get([size], partial(one_timing, size))
    yield [f"{size:,} × 10", f"{ours:.2f}", f"{theirs:.1f}", f"{theirs / ours:.0f}"]


PARTS = {part.__name__: part for part in (simulated, bounds, speed)}

if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=int, default=100)
    arguments = parser.parse_args()
    arguments.repeats = 4 if arguments.quick else arguments.repeats
    warnings.simplefilter("ignore", fq.FedQuantileWarning)
    for name in arguments.parts:
        header, *lines = PARTS[name](arguments, harness.Store(arguments.out, f"censored-{name}"))
        print(f"\n## {name}\n\n{harness.markdown(header, lines)}", flush=True)
