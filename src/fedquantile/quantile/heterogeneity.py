"""A random-effects meta-analysis of the sites' own estimates of each slope."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from fedquantile.arrays import Floats
from fedquantile.quantile.model import Result

_MAX_STEPS = 200


class MetaAnalysis(NamedTuple):
    """One entry for each slope. NaN where too few sites estimate it."""

    sites: Floats
    mean: Floats
    std_error: Floats
    spread: Floats
    i_squared: Floats
    p_value: Floats
    new_site_lower: Floats
    new_site_upper: Floats


def heterogeneity(result: Result, confidence_level: float) -> pd.DataFrame:
    """For each quantile and term. A site that lacks columns counts by its gap from the expected."""
    slopes = result.estimates[:, 1:]
    values = np.zeros((len(result.sites), *slopes.shape))
    errors = np.full(values.shape, np.inf)
    for site, value, error in zip(result.sites, values, errors, strict=True):
        value[:, site.held], error[:, site.held] = site.own_slopes, site.own_errors
        if len(site.held) < slopes.shape[1]:
            value[:, site.held] += slopes[:, site.held] - site.slopes
    flat = len(values), -1
    found = meta_analysis(values.reshape(flat), errors.reshape(flat), confidence_level)
    index = pd.MultiIndex.from_product([result.quantiles, result.terms], names=["quantile", "term"])
    return pd.DataFrame(found._asdict(), index=index).reset_index()


def meta_analysis(values: Floats, errors: Floats, confidence_level: float) -> MetaAnalysis:
    """Of (sites, slopes), by restricted maximum likelihood. An infinite error marks no estimate.

    A new site's interval is that of Higgins, Thompson and Spiegelhalter (2009), on sites − 2.
    """
    counts = np.isfinite(errors).sum(axis=0)
    variances = np.square(errors)
    with np.errstate(divide="ignore", invalid="ignore"):
        weights, _, residuals = _weighted(values, variances)
        statistic = (weights * np.square(residuals)).sum(axis=0)
        # Σw − Σw²/Σw, in a form that one huge weight does not spoil.
        ranked = np.sort(weights, axis=0)
        spare = 2 * (ranked[1:] * ranked.cumsum(axis=0)[:-1]).sum(axis=0) / weights.sum(axis=0)
        df = np.where(counts > 1, counts - 1, np.nan)
        between = _restricted(values, variances, np.maximum(statistic - df, 0) / spare)
        weights, mean, _ = _weighted(values, variances + between)
        variance = 1 / weights.sum(axis=0)
        margin = -special.stdtrit(df - 1, (1 - confidence_level) / 2) * np.sqrt(between + variance)
        return MetaAnalysis(
            sites=counts,
            mean=mean,
            std_error=np.sqrt(variance),
            spread=np.sqrt(between),
            i_squared=between / (between + df / spare),
            p_value=special.chdtrc(df, statistic),
            new_site_lower=mean - margin,
            new_site_upper=mean + margin,
        )


def _weighted(values: Floats, variances: Floats) -> tuple[Floats, Floats, Floats]:
    weights = 1 / variances
    mean = (weights * values).sum(axis=0) / weights.sum(axis=0)
    return weights, mean, values - mean


def _restricted(values: Floats, variances: Floats, between: Floats) -> Floats:
    """The variance between sites, by the likelihood's fixed point. Half steps keep it steady."""
    for _ in range(_MAX_STEPS):
        weights, _, residuals = _weighted(values, variances + between)
        squares, floor = np.square(weights), 1 / weights.sum(axis=0)
        excess = (squares * np.square(residuals) - weights).sum(axis=0) / squares.sum(axis=0)
        step = np.maximum(excess + floor, -2 * between) / 2
        between = between + step
        if not (np.abs(step) > 1e-9 * floor).any():
            break
    return between
