"""Prediction intervals that are valid for one site's population, and borrow from the others."""

from typing import Any

import numpy as np
from sklearn.utils import RegressorTags, Tags

from fedquantile.arrays import Floats
from fedquantile.conformal.estimator import ConformalEstimator
from fedquantile.disclosure.policy import Policy
from fedquantile.errors import InputError, StepError
from fedquantile.files import FilePath
from fedquantile.study.column import as_probabilities
from fedquantile.study.study import Study


class PersonalizedConformalRegressor(ConformalEstimator):
    """Prediction intervals for a target site, narrowed by the summaries of source sites.

    Sources call `summarize`. The target calls `fit_conformalize` (or `fit`, then `conformalize` on
    other rows), then `predict_interval`. Coverage rests on the target's calibration rows
    alone: see `guarantee_`.

    Parameters
    ----------
    estimator : model, or list of them, optional
        Its `predict` gets `X` untouched. If it is not fitted, copies of it are cross-fitted.
        Without one, pass `predictions` to every step; with
        neither, the library fits its own predictor, which borrows too.
    confidence_level : float or list of float, optional
        By default the study's, or else 0.9.
    method : "pfcp", "glcp" or "split", default="pfcp"
        The first borrows the score's distribution from the sources, the second learns it at the
        target, and the third gives every row the same limits.
    conformity_score : str or IntervalScore, default="auto"
        "signed" (y − prediction, each tail with its own limit), "absolute", "outcome" (y itself) or
        "quantile" (around two or three predicted quantiles, sorted if they cross). "auto" is
        "signed", but "absolute" for "split".
    distribution : object, optional
        The target's estimate of the score's distribution, from `fedquantile.distributions` or the
        user's own. The default is a model of its location and scale.
    bounds : pair of float or None, optional
        The least and greatest possible outcome, such as `(0, None)`. Predictions and intervals are
        kept within these and the study's.
    random_state : int, Generator or None, default=0
        Seeds folds and splits. Prediction draws nothing.
    study : Study or path, optional
        The study that all sites share.
    policy : Policy, path, "default" or "strict", default="default"
        The site's disclosure policy.
    coverage_by : str, optional
        A column, within each of whose levels coverage is guaranteed. A level with too few
        calibration rows gets the whole range.
    assurance : float, optional
        The probability with which this one calibration must reach the confidence level. Without
        it, coverage is right on average over calibrations.
    censoring : "any" or "independent", default="any"
        What is assumed where `event=` shows censored times. With "any" the bounds are guaranteed
        whatever the censoring. "independent" gives higher lower bounds, which hold in large samples
        if censoring tells nothing of the time and follows Cox's model in the columns.

    Attributes
    ----------
    guarantee_ : str
        What is promised about coverage, in words.
    source_weights_ : DataFrame
        Each source's share of the predictor and of the score's distribution.
    source_hashes_ : dict
        The checksum of each source's summary.
    site_, outcome_ : str or None
        The target's name, and the study's outcome.
    estimator_ : model
        The user's model, fitted.
    n_features_in_ : int
        The number of columns of `X`.
    columns_ : tuple of Column
        The columns that new rows must have.
    uses_ : str
        What predicts: "estimator", "predictions" or "own".
    confidence_levels_ : tuple of float
        Those along the last axis of the bounds or sets.
    n_fit_, n_calibration_ : int
        The rows that fitted, and those that calibrated. In full conformal prediction most do both.
    distribution_ : object
        The fitted form of `distribution`; None for the default.
    notes_ : tuple of str
        The warnings that fitting and calibration raised.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(400, 2))
    >>> y = X[:, 0] + np.exp(X[:, 1] / 2) * rng.normal(size=400)
    >>> cp = PersonalizedConformalRegressor(confidence_level=[0.8, 0.9])
    >>> south = cp.summarize(X[:250], y[:250], site="south")
    >>> cp = cp.fit_conformalize(X[250:], y[250:], sources=[south], site="north")
    >>> point, bounds = cp.predict_interval(X[:3])
    >>> point.shape, bounds.shape
    ((3,), (3, 2, 2))
    """

    def __init__(
        self,
        estimator: Any = None,
        confidence_level: Any = None,
        method: str = "pfcp",
        *,
        conformity_score: Any = "auto",
        distribution: Any = None,
        bounds: tuple[float | None, float | None] | None = None,
        random_state: Any = 0,
        study: Study | FilePath | None = None,
        policy: Policy | FilePath | None = "default",
        coverage_by: str | None = None,
        assurance: float | None = None,
        censoring: str = "any",
    ) -> None:
        self.estimator = estimator
        self.confidence_level = confidence_level
        self.method = method
        self.conformity_score = conformity_score
        self.distribution = distribution
        self.bounds = bounds
        self.random_state = random_state
        self.study = study
        self.policy = policy
        self.coverage_by = coverage_by
        self.assurance = assurance
        self.censoring = censoring

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.regressor_tags = "regressor", RegressorTags(poor_score=True)
        tags.target_tags.required = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def predict(self, X: Any, *, predictions: Any = None) -> Floats:
        """The point predictions of new rows.

        Parameters
        ----------
        X, predictions
            As in `fit`.

        Returns
        -------
        point : array of shape (n_rows,)
            The predictions.
        """
        predictor, new = self._new(X, predictions, "predict")
        if predictor.state.censored and self.uses_ == "own":
            raise StepError(
                "Censored times have bounds, but no point prediction. Call predict_interval, or "
                "fit their quantiles with FederatedQuantileRegressor."
            )
        return predictor.predictions(new)

    def predict_interval(
        self, X: Any, *, predictions: Any = None, confidence_level: Any = None
    ) -> tuple[Floats, Floats]:
        """The intervals of new rows.

        Every row gets one, whatever cells are empty. An empty interval becomes the point alone.
        A row in other units than the fitting rows gets the whole range, and NaN as its point.
        With censored times most upper bounds are infinite, and the point is that of the observed
        time, which is earlier than the true one.

        Parameters
        ----------
        X, predictions
            As in `fit`.
        confidence_level : float or list of float, optional
            Other levels than those of the predictor, from the same calibration rows.

        Returns
        -------
        point : array of shape (n_rows,)
            The predictions.
        bounds : array of shape (n_rows, 2, k)
            The lower and upper bounds, ends included, at k confidence levels.
        """
        predictor, new = self._new(X, predictions, "predict_interval", level=confidence_level)
        return predictor.regions(new)

    def predict_quantiles(self, X: Any, quantiles: Any, *, predictions: Any = None) -> Floats:
        """Quantiles of each new row's predictive distribution. They never cross.

        The distribution is that of the calibration rows' standardised errors, smoothed. So about
        the stated share of outcomes falls below each quantile, but unlike the intervals' coverage
        that is not guaranteed. Beyond 1 / (n_calibration_ + 1) in a tail it is extrapolated.

        Parameters
        ----------
        X, predictions
            As in `fit`.
        quantiles : float or list of float
            Probabilities, strictly between 0 and 1.

        Returns
        -------
        array of shape (n_rows, n_quantiles)
            In the order of `quantiles`.
        """
        wanted = np.array(as_probabilities(quantiles, "quantiles"))
        predictor, new = self._new(X, predictions, "predict_quantiles")
        return predictor.quantiles(new, wanted)

    def predict_cdf(self, X: Any, y: Any, *, predictions: Any = None) -> Floats:
        """Each row's centile: the predictive probability of an outcome no greater than its own.

        It is the inverse of `predict_quantiles`.

        Parameters
        ----------
        X, y, predictions
            As in `fit`.

        Returns
        -------
        array of shape (n_rows,)
            From 0 to 1; NaN where `y` is missing.
        """
        if y is None:
            raise InputError("predict_cdf needs y, the outcome of each row.")
        predictor, new = self._new(X, predictions, "predict_cdf", y)
        return predictor.cdf(new)
