"""The federated regressor's `weights` and `covariance`, checked and put in standardised terms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats
from fedquantile.errors import InputError, quoted
from fedquantile.exchange.screen import site_name
from fedquantile.quantile.linear import COLLINEAR, correlation, symmetric
from fedquantile.quantile.sites import Aligned, Site
from fedquantile.schema.names import column_key

NAMED_WEIGHTS = ("optimal", "rows", "identity")


def given_covariance(covariance: Any, aligned: Aligned) -> Floats | None:
    """The user's covariance of the terms, or None."""
    if covariance is None:
        return None
    matrix = _definite(covariance, aligned.terms, "covariance")
    return matrix / np.outer(aligned.spread, aligned.spread)


def given_weights(weights: Any, aligned: Aligned) -> list[Floats] | None:
    """Each site's weight matrix, or None for the optimal ones."""
    if isinstance(weights, Mapping):
        by_site = {site_name(name): value for name, value in weights.items()}
        if missing := [site.name for site in aligned.sites if site.name not in by_site]:
            raise InputError(f"weights has no entry for site {quoted(missing)}. Add one.")
        return [_site_weight(by_site[site.name], site) for site in aligned.sites]
    if weights == "rows":
        return [site.rows * site.correlation for site in aligned.sites]
    return None if weights == "optimal" else [_site_weight(1.0, site) for site in aligned.sites]


def _site_weight(value: Any, site: Site) -> Floats:
    if isinstance(value, int | float | np.number):
        value = value * np.eye(len(site.terms))
    matrix = _definite(value, site.terms, f"The weight of site {site.name!r}")
    return matrix / np.outer(site.units, site.units)


def _definite(value: Any, names: Sequence[str], what: str) -> Floats:
    """A frame's rows and columns for `names`, or an array in their order, if positive definite."""
    if isinstance(value, pd.DataFrame):
        keys = [column_key(name) for name in names]
        value = value.rename(index=_key, columns=_key)
        absent = [
            name
            for name, key in zip(names, keys, strict=True)
            if key not in value.index or key not in value.columns
        ]
        if absent:
            raise InputError(f"{what} needs a row and a column for {quoted(absent)}. Add them.")
        value = value.loc[keys, keys]
    try:
        matrix = np.array(value, dtype=float)
    except (TypeError, ValueError):
        matrix = np.zeros(0)
    if matrix.shape != (len(names),) * 2 or not np.isfinite(matrix).all():
        raise InputError(
            f"{what} must be a square frame or array of finite numbers for the {len(names)} terms "
            f"{quoted(names)}."
        )
    unit = correlation(matrix) if (np.diag(matrix) > 0).all() else np.zeros_like(matrix)
    if np.abs(unit - unit.T).max(initial=0) > 1e-6 or (np.linalg.eigvalsh(unit) < COLLINEAR).any():
        raise InputError(f"{what} must be symmetric and positive definite.")
    return symmetric(matrix)


def _key(name: object) -> str:
    return column_key(f"x{name}" if isinstance(name, int) else str(name))
