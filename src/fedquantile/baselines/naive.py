"""The two baselines of the one-shot paper. Neither allows for the columns that a site lacks."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from fedquantile.disclosure.collect import SummaryLike, collect
from fedquantile.errors import InputError
from fedquantile.quantile.coefficients import INTERCEPT
from fedquantile.quantile.ensemble.align import align
from fedquantile.quantile.model_summaries import model_summaries
from fedquantile.study.plan import ONLY_MODEL


def naive_local(summaries: Iterable[SummaryLike]) -> pd.DataFrame:
    """Naive-Local: each site's own fit, with zeros for the columns that it lacks.

    Where a site estimates only combinations of slopes, the least slopes that give its fit are
    shown.

    Parameters
    ----------
    summaries : list of Summary or of paths
        One for each site.

    Returns
    -------
    DataFrame
        A row for each site and quantile, and a column for the intercept and each term.
    """
    if not (found := collect(summaries, part="models")):
        raise InputError("There are no summaries.")
    if any(list(one.models) != [ONLY_MODEL] for one in found):
        raise InputError("The summaries are of a study with models. Summarize for one model.")
    first = found[0].models[ONLY_MODEL]
    given = model_summaries(found, ONLY_MODEL, first.formula, None, (), False)
    quantiles = first.quantile.quantiles.tolist()
    aligned = align(given.summaries, quantiles, given.columns)
    fits = np.zeros((len(found), len(quantiles), 1 + len(aligned.varying)))
    for fit, site in zip(fits, aligned.sites, strict=True):
        slopes = site.fits[:, 1:] @ np.linalg.pinv(site.combinations).T
        fit[:, 0] = site.fits[:, 0] - slopes @ site.mean
        fit[:, 1 + site.held] = slopes / aligned.spread[site.held]
    sites = [site.name for site in aligned.sites]
    index = pd.MultiIndex.from_product([sites, quantiles], names=["site", "quantile"])
    return pd.DataFrame(fits.reshape(len(index), -1), index, [INTERCEPT, *aligned.terms])


def naive_osfl(summaries: Iterable[SummaryLike]) -> pd.DataFrame:
    """Naive-OSFL: the plain mean over sites of `naive_local`.

    Parameters
    ----------
    summaries : list of Summary or of paths
        One for each site.

    Returns
    -------
    DataFrame
        A row for each quantile, and a column for the intercept and each term.
    """
    return naive_local(summaries).groupby("quantile", sort=False).mean()
