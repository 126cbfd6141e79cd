"""Simulated sites with known slopes."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace

import fedquantile as fq
from fedquantile.quantile.model_summaries import model_summaries

NAMES = ["a", "b", "c", "d"]
SLOPES = np.array([1.0, -1.0, 0.5, 2.0])
COVARIANCE = 0.6 ** np.abs(np.subtract.outer(range(4), range(4)))


class Rows(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray
    sites: np.ndarray


def rows(seed, sizes=(400, 400, 400), lacks=(), noise=1.0):
    """Sites s0, s1, ... of these sizes. `lacks[m]` names the columns that site m lacks."""
    rng = np.random.default_rng(seed)
    sites = np.repeat([f"s{m}" for m in range(len(sizes))], sizes)
    X = pd.DataFrame(rng.multivariate_normal(np.zeros(4), COVARIANCE, len(sites)), columns=NAMES)
    y = X.to_numpy() @ SLOPES + noise * rng.normal(size=len(sites))
    for m, names in enumerate(lacks):
        X.loc[sites == f"s{m}", list(names)] = np.nan
    return Rows(X, y, sites)


def fitted(data, quantile=0.5, sample_weight=None, groups=None, **settings):
    """A model fitted without raising its warnings, which stay in its notes."""
    with warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning):
        model = fq.FederatedQuantileRegressor(quantile, **settings)
        return model.fit(*data, sample_weight=sample_weight, groups=groups)


def summaries(model, data):
    return [
        model.summarize(data.X[data.sites == site], data.y[data.sites == site], site=site)
        for site in np.unique(data.sites)
    ]


def z_scores(model, truth):
    """The slopes' errors in standard errors."""
    return (model.coef_ - truth) / np.sqrt(np.diagonal(model.coef_covariance_, 0, -2, -1))


def noted(model, text):
    return any(text in note for note in model.notes_)


class CensoredRows(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray
    sites: np.ndarray
    event: np.ndarray
    times: np.ndarray  # uncensored
    slopes = np.array([0.5, 0.5, -0.5])


def censored_rows(seed, sizes=(300, 300, 300), follow_up=()):
    """About 40% are censored, as the columns suggest; or at a site, all beyond its `follow_up`."""
    rng = np.random.default_rng(seed)
    site = np.repeat(np.arange(len(sizes)), sizes)
    X = pd.DataFrame(
        {"arm": rng.integers(2, size=len(site)) * 1.0, "age": rng.normal(size=len(site))}
    )
    X["dose"] = 0.5 * X.age + rng.normal(size=len(site))
    times = X.to_numpy() @ CensoredRows.slopes + rng.normal(size=len(site))
    limits = 0.5 + 0.4 * X.arm.to_numpy() + 0.5 * X.age.to_numpy() + rng.logistic(0, 0.7, len(site))
    for m, end in enumerate(follow_up):
        limits[site == m] = end
    return CensoredRows(
        X, np.minimum(times, limits), np.char.add("s", site.astype(str)), times <= limits, times
    )


def with_fit(summary, **change):
    """The summary with other fields in its one fit."""
    part = summary.models["main"]
    return replace(summary, models={"main": replace(part, fit=replace(part.fit, **change))})


def site_fits(found):
    return model_summaries(found, "main", "", None, (), False)
