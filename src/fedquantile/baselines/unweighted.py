"""The federated conformal methods that give every row the same limits."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd

from fedquantile.baselines.base import ScoreBaseline
from fedquantile.baselines.thresholds import (
    federated_threshold,
    quantile_of_quantiles,
    sketch,
    tally,
)
from fedquantile.disclosure.collect import SummaryLike, collect
from fedquantile.disclosure.messages.scores import ScoreSummary, Sketch
from fedquantile.disclosure.site import Log
from fedquantile.errors import InputError, quoted
from fedquantile.quantile.coefficients import INTERCEPT
from fedquantile.quantile.ensemble.align import align
from fedquantile.quantile.model_summaries import model_summaries
from fedquantile.study.plan import ONLY_MODEL


class _OneRound(ScoreBaseline):
    _threshold: ClassVar[Callable[[Sequence[Sketch], float], float]]

    def summarize(
        self, X: Any, y: Any, *, site: str, predictions: Any = None, log: Log = None
    ) -> ScoreSummary:
        """A source's scores, rounded, on rows that its predictor has not seen.

        Parameters
        ----------
        X : DataFrame or array of shape (n_rows, n_columns)
            The explanatory columns, as a pandas or polars frame or an array.
        y : array-like of shape (n_rows,)
            The outcome.
        site : str
            The site's name.
        predictions : array-like of shape (n_rows,) or (n_rows, k), optional
            A model's predictions for these rows, in place of an `estimator`: points, quantiles or
            class probabilities.
        log : path or True, optional
            The site's release log, or True for the commands' own. The summary is checked against
            it, and entered in it as released.

        Returns
        -------
        ScoreSummary
            All that leaves the site. It has a `save` method.
        """
        door, scores = self._scored(X, y, site, predictions)
        return self._summary(door, sketch=sketch(scores), log=log)

    def fit(
        self, X: Any, y: Any, *, sources: Any = None, site: Any = None, predictions: Any = None
    ) -> Self:
        """Take the sources' summaries. The rows only show the classes.

        Parameters
        ----------
        X : DataFrame or array of shape (n_rows, n_columns)
            The explanatory columns, as a pandas or polars frame or an array.
        y : array-like of shape (n_rows,)
            The outcome.
        sources : list of summaries or of paths, optional
            From this baseline's `summarize` at the other sites.
        site : str, optional
            The target's name. It is required with `sources`, so that its own summary is dropped.
        predictions : array-like of shape (n_rows,) or (n_rows, k), optional
            A model's predictions for these rows, in place of an `estimator`: points, quantiles or
            class probabilities.

        Returns
        -------
        self
            The estimator.
        """
        self._fitted_ = self._start(X, y, sources, site, predictions)[0]
        return self

    def conformalize(self, X: Any, y: Any, *, predictions: Any = None) -> Self:
        """Add the target's scores to the sources', and set `thresholds_`.

        Parameters
        ----------
        X : DataFrame or array of shape (n_rows, n_columns)
            The explanatory columns, as a pandas or polars frame or an array.
        y : array-like of shape (n_rows,)
            The outcome.
        predictions : array-like of shape (n_rows,) or (n_rows, k), optional
            A model's predictions for these rows, in place of an `estimator`: points, quantiles or
            class probabilities.

        Returns
        -------
        self
            The estimator.
        """
        fitted, own = self._fitted("conformalize"), tally(self._calibration(X, y, predictions)[1])
        sketches = [own, *(s.sketch for s in fitted.sources if s.sketch is not None)]
        self._keep([type(self)._threshold(sketches, level) for level in fitted.levels])
        return self


class FedCP(_OneRound):
    """Federated conformal prediction (Lu et al. 2023): one high rank among all sites' scores.

    Parameters
    ----------
    estimator : fitted model, optional
        Without one, pass `predictions` to every step.
    confidence_level : float or list of float, optional
        By default the study's, or else 0.9.
    conformity_score : str, default="auto"
        "absolute", or for classes "lac" (1 − p) or "aps". "auto" is "lac" if `classes`, the study
        or the estimator shows a classification.
    classes : list, optional
        The labels, which make it a classifier.
    study : Study or path, optional
        The study that all sites share. Its id must not repeat.
    policy : Policy or path, default="default"
        It must have `allow_order_statistics`.

    Attributes
    ----------
    thresholds_ : array of shape (k,)
        The threshold on the score at each confidence level.
    guarantee : str
        What the method promises, in words.

    Examples
    --------
    >>> import numpy as np
    >>> from fedquantile import Policy
    >>> X, y, zero = np.zeros((99, 1)), np.arange(99.0), np.zeros(99)
    >>> cp = FedCP(policy=Policy(allow_order_statistics=True))
    >>> south = cp.summarize(X, y, site="south", predictions=zero)
    >>> cp = cp.fit(X, y, sources=[south], site="north", predictions=zero)
    >>> cp.conformalize(X, y, predictions=zero).thresholds_
    array([89.])
    """

    guarantee = (
        "Coverage is at least the level for a row from a site drawn with probability proportional "
        "to its rows plus one. Nothing is promised at any one site."
    )
    _threshold = federated_threshold


class FedCPQQ(_OneRound):
    """FedCP-QQ (Humbert et al. 2023): a quantile of the sites' quantiles. It is used as `FedCP`.

    The ranks depend on every site's size, which a source does not know. So its summary holds the
    whole sketch, and the target reads one order statistic from it.

    Parameters
    ----------
    estimator : fitted model, optional
        Without one, pass `predictions` to every step.
    confidence_level : float or list of float, optional
        By default the study's, or else 0.9.
    conformity_score : str, default="auto"
        "absolute", or for classes "lac" (1 − p) or "aps". "auto" is "lac" if `classes`, the study
        or the estimator shows a classification.
    classes : list, optional
        The labels, which make it a classifier.
    study : Study or path, optional
        The study that all sites share. Its id must not repeat.
    policy : Policy or path, default="default"
        It must have `allow_order_statistics`.

    Attributes
    ----------
    thresholds_ : array of shape (k,)
        The threshold on the score at each confidence level.
    guarantee : str
        What the method promises, in words.
    """

    guarantee = (
        "Coverage is at least the level if all sites' scores have one distribution. Nothing is "
        "promised if they differ."
    )
    _threshold = quantile_of_quantiles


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
    if unfitted := [one.site for one in found if not one.models]:
        raise InputError(f"The summaries of {quoted(unfitted)} hold no fit. Leave them out.")
    if any(list(one.models) != [ONLY_MODEL] for one in found):
        raise InputError("The summaries are of a study with models. Summarize for one model.")
    first = found[0].models[ONLY_MODEL]
    given = model_summaries(found, ONLY_MODEL, first.formula, None, (), False)
    quantiles = list(first.fit.asked)
    aligned = align(given.summaries, quantiles, given.columns, [one.noise for one in found])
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
