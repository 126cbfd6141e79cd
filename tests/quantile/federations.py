"""Simulated sites with known slopes."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

import fedquantile as fq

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
