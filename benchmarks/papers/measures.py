"""Estimates over the finished repeats, each with its standard error. NaN stands for none."""

import math
from collections.abc import Mapping

import numpy as np
import pandas as pd

from benchmarks.harness import paired_ratio
from benchmarks.papers.ours import LEVEL
from fedquantile import metrics

Runs = Mapping[tuple, pd.DataFrame]
Estimate = tuple[float, float]


def values_of(run: pd.DataFrame, method: str, field: str) -> list:
    return run.loc[run.method == method, field].dropna().tolist() if field in run else []


def mean_of(run: pd.DataFrame, method: str, field: str, at: int | list | None = None) -> Estimate:
    """`at` picks a quantile, or several to be averaged."""
    values = values_of(run, method, field)
    series = pd.Series(
        values if at is None else [np.take(v, at).mean() for v in values], dtype=float
    )
    return series.mean(), series.sem()


def ratio_of(run: pd.DataFrame, top: str, bottom: str, field: str) -> Estimate:
    pair = values_of(run, top, field), values_of(run, bottom, field)
    return paired_ratio(*pair) if len(pair[0]) > 1 else (math.nan, math.nan)


def median_of(run: pd.DataFrame, method: str, field: str) -> Estimate:
    if not (values := values_of(run, method, field)):
        return math.nan, math.nan
    resampled = np.random.default_rng(0).choice(values, (1000, len(values)))
    return np.median(values), np.median(resampled, axis=1).std()


def miscoverage_of(run: pd.DataFrame, method: str) -> Estimate:
    """The paper's measure, with the jackknife's error."""
    hits, rows = (
        pd.DataFrame(values_of(run, method, f)).fillna(0).values for f in ("hits", "rows")
    )
    if (count := len(rows)) < 2:
        return math.nan, math.nan

    def of(kept: np.ndarray) -> float:
        return metrics.miscoverage(hits[kept] / rows[kept].clip(1), LEVEL, rows=rows[kept])

    without = [of(np.arange(count) != left_out) for left_out in range(count)]
    return of(np.arange(count)), np.std(without) * math.sqrt(count - 1)


def shown(estimate: Estimate) -> str:
    """To the error's second digit, or its first if that is 3 or more."""
    value, error = estimate
    if math.isnan(value):
        return "none"
    if not error > 0:
        return f"{value:.3g}"
    digits = max(0, -math.floor(math.log10(error / 3)))
    return f"{value:.{digits}f} ± {error:.{digits}f}"
