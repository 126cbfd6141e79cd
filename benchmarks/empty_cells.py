"""A tenth of the cells empty: imputation within sites, against R's mice on the pooled rows."""

import subprocess
import tempfile
import warnings
from argparse import Namespace
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import fedquantile as fq
from benchmarks import harness

QUANTILES = [0.1, 0.5, 0.9]
SITES, ROWS, COLUMNS = 6, 200, 8
CASES = ("at random", "more where the outcome is high", "skewed and binary columns, uneven noise")
METHODS = ("imputed within sites", "complete rows", "pooled mice")


def draw(case: int, repeat: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray, np.ndarray]:
    """The columns with their gaps, the outcome, the sites and the true slopes."""
    rng, sites = np.random.default_rng([case, repeat]), np.arange(SITES * ROWS) // ROWS
    X = (rng.normal(size=(len(sites), COLUMNS)) + 0.7 * rng.normal(size=(len(sites), 1))) / 1.22
    slopes, scale = np.resize([0.5, -0.5, 0.25, 0], COLUMNS), np.eye(COLUMNS)[0] * (case == 2) / 4
    if case == 2:
        X[:, 0], X[:, 1], X[:, 4:6] = 2 * np.tanh(X[:, 0]), np.exp(X[:, 1] / 2), X[:, 4:6] > 0.5
    y = X @ slopes + (1 + X @ scale) * rng.normal(size=len(sites))
    chance = np.where(y > np.median(y), 0.17, 0.03)[:, None] if case == 1 else 0.1
    frame = pd.DataFrame(X).add_prefix("x").mask(rng.random(X.shape) < chance)
    truth = slopes + np.outer(stats.norm.ppf(QUANTILES), scale)
    return frame, y + rng.normal(size=SITES)[sites], sites, truth.ravel()


def slopes_of(model) -> pd.DataFrame:
    table = model.coef_table()
    return table[table.term.str.startswith("x")].reset_index(drop=True)


@cache
def _mice() -> subprocess.Popen:
    command = ["Rscript", Path(__file__).with_suffix(".R")]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


def pooled_mice(X: pd.DataFrame, y: np.ndarray, sites: np.ndarray) -> pd.DataFrame:
    """Predictive mean matching with the outcome and the site, and Rubin's rules."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "rows.csv"
        X.assign(site=[f"s{site}" for site in sites], y=y).to_csv(path, index=False)
        print(path, file=_mice().stdin, flush=True)
        if not _mice().stdout.readline():
            raise RuntimeError("R's mice failed: see above.")
        completions = pd.read_csv(path).groupby(".imp")
    model = fq.QuantileRegressor(QUANTILES)
    fits = [slopes_of(model.fit(rows[[*X, "site"]], y)) for _, rows in completions]
    estimates = np.array([fit.estimate for fit in fits])
    between = (1 + 1 / len(fits)) * estimates.var(axis=0, ddof=1)
    total = np.mean([fit.std_error**2 for fit in fits], axis=0) + between
    margin = stats.t.ppf(0.975, (len(fits) - 1) * (total / between) ** 2) * np.sqrt(total)
    mean = estimates.mean(axis=0)
    return pd.DataFrame({"estimate": mean, "lower": mean - margin, "upper": mean + margin})


def attempt(method: str, case: int, repeat: int) -> dict:
    X, y, sites, truth = draw(case, repeat)
    if method == "pooled mice":
        table = pooled_mice(X, y, sites)
    else:
        rows = X.notna().all(axis=1) if method == "complete rows" else slice(None)
        model = fq.FederatedQuantileRegressor(QUANTILES)
        table = slopes_of(model.fit(X[rows], y[rows], sites[rows]))
    covered = (table.lower <= truth) & (truth <= table.upper)
    return {"squared": np.square(table.estimate - truth).mean(), "covered": 100 * covered.mean()}


def run(arguments: Namespace) -> None:
    store, lines = harness.Store(arguments.out, "empty-cells"), []
    repeats = range(2 if arguments.quick else arguments.repeats)
    for case, name in enumerate(CASES):
        found = {
            method: pd.DataFrame(
                store.get([method, case, r], partial(attempt, method, case, r)) for r in repeats
            )
            for method in METHODS
        }
        base = found["pooled mice"].squared
        for method, one in found.items():
            # The root of a ratio of means, with the delta method's error.
            ratio = np.sqrt(one.squared.mean() / base.mean())
            parts = ratio * (1 + (one.squared / one.squared.mean() - base / base.mean()) / 2)
            error, covered = (
                harness.mean_and_error(parts, 2),
                harness.mean_and_error(one.covered, 1),
            )
            lines.append([name, method, f"{np.sqrt(one.squared.mean()):.3f}", error, covered])
    header = ["gaps", "method", "the slopes' error", "over pooled mice's", "coverage, %"]
    print(harness.markdown(header, lines))


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    parser.add_argument("--repeats", type=int, default=30)
    with warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning):
        run(parser.parse_args())
