"""FedCP and FedCP-QQ: one threshold for all sites, from one round of sketches."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from fedquantile.baselines.base import ScoreBaseline
from fedquantile.baselines.quantile_ranks import quantile_of_quantiles
from fedquantile.baselines.sketches import federated_threshold, sketch, tally
from fedquantile.disclosure.messages.scores import ScoreSummary, Sketch
from fedquantile.disclosure.site import Log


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
