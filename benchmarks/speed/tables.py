"""The commands' tables. Run as a module, under either release, it writes many sites' summaries."""

import sys
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from msgspec.structs import replace

import fedquantile as fq


def table(rows: int, columns: int, seed: int) -> pd.DataFrame:
    """Correlated columns, and an outcome `y` that bends with one and spreads with another."""
    rng = np.random.default_rng([seed, rows, columns])
    X = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    y = X.sum(axis=1) + np.abs(X[:, 1]) + (1 + 0.2 * np.abs(X[:, 0])) * rng.normal(size=rows)
    return pd.DataFrame(X).add_prefix("x").assign(y=y).round(4)


def study(columns: int, quantiles: Sequence[float] = (0.1, 0.5, 0.9)) -> str:
    """A study file that both releases read."""
    sections = "".join(f"[columns.x{j}]\n" for j in range(columns))
    return f'outcome = "y"\nquantiles = {list(quantiles)}\n{sections}'


def write_summaries(folder: Path, sites: int, rows: int, whole: int) -> None:
    """For the coefficients of the folder's study, or `whole` as the command writes them."""
    agreed = fq.Study.load(folder / "study.toml")
    model = fq.FederatedQuantileRegressor(study=agreed)
    tables = (table(rows, len(agreed.columns), k) for k in range(min(sites, 200)))
    made = [
        fq.summarize(agreed, own, site="s")
        if whole
        else model.summarize(own.drop(columns="y"), own["y"], site="s")
        for own in tables
    ]
    for k in range(sites):
        # A copy costs its reader as much, without the minutes to make it.
        summary = made[k % len(made)]
        moments = replace(summary.moments, outcome_mean=summary.moments.outcome_mean + 1e-6 * k)
        replace(summary, site=f"s{k}", moments=moments).save(folder / f"s{k}.json")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write_summaries(Path(sys.argv[1]), *map(int, sys.argv[2:]))
