"""The variance between sites, and a meta-analysis of their own estimates of each slope."""

from typing import NamedTuple

import numpy as np
from scipy import special

from fedquantile.arrays import Floats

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
        scaling = 2 * (ranked[1:] * ranked.cumsum(axis=0)[:-1]).sum(axis=0) / weights.sum(axis=0)
        df = np.where(counts > 1, counts - 1, np.nan)
        between = _restricted(values, variances, np.maximum(statistic - df, 0) / scaling)
        weights, mean, _ = _weighted(values, variances + between)
        variance = 1 / weights.sum(axis=0)
        margin = -special.stdtrit(df - 1, (1 - confidence_level) / 2) * np.sqrt(between + variance)
        return MetaAnalysis(
            sites=counts,
            mean=mean,
            std_error=np.sqrt(variance),
            spread=np.sqrt(between),
            i_squared=between / (between + df / scaling),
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


def between_variance(values: Floats, variances: Floats) -> Floats:
    """For each column of (sites, figures). It is 0 where under two sites have a finite variance."""
    return np.nan_to_num(np.square(meta_analysis(values, np.sqrt(variances), 0.95).spread))


def shrunk(values: Floats, noise: Floats) -> tuple[Floats, Floats]:
    """Each site's posterior mean and variance, given the other sites' values in its column."""
    if len(values) == 1:
        return values, np.zeros_like(values)
    between = between_variance(values, noise)
    centre = np.average(values, axis=0, weights=1 / (noise + between))
    own = between / (between + noise)
    return centre + own * (values - centre), own * noise
