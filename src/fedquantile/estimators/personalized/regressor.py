"""Prediction intervals that are valid for one site's population, and borrow from the others."""

from typing import Any

import pandas as pd

from fedquantile.arrays import Floats
from fedquantile.conformal.rules import IntervalRule
from fedquantile.estimators.personalized.base import ConformalEstimator
from fedquantile.estimators.personalized.predictions import Regression
from fedquantile.estimators.personalized.settings import Settings, declared_bounds
from fedquantile.estimators.personalized.state import IntervalState, State
from fedquantile.exchange.policy import Policy
from fedquantile.files import FilePath
from fedquantile.schema.study import Study


class PersonalizedConformalRegressor(ConformalEstimator):
    """Prediction intervals for a target site, narrowed by the summaries of source sites.

    Sources call `summarize`. The target calls `fit`, then `conformalize` on other rows, then
    `predict_interval`. Coverage rests on the target's calibration rows alone: see `guarantee_`.

    Parameters
    ----------
    estimator
        A fitted model, whose `predict` gets `X` untouched. Without one, pass `predictions` to
        every step; with neither, the library fits its own predictor, which borrows too.
    confidence_level
        A number or a list. By default the study's levels, or else 0.9.
    method
        "pfcp" borrows the score's distribution from the sources, "glcp" learns it at the target,
        and "split" gives every row the same limits.
    conformity_score
        "signed" (y − prediction, each tail with its own limit), "absolute", "outcome" (y itself),
        "quantile" (around two or three predicted quantiles, sorted if they cross), or a
        `distributions.IntervalScore`. "auto" is "signed", but "absolute" for "split".
    distribution
        The target's estimate of the score's distribution, from `fedquantile.distributions` or the
        user's own. The default is an additive model of location and scale, with a learnt shape.
    bounds
        The least and greatest possible outcome, such as `(0, None)`. Predictions and intervals are
        kept within these and the study's.
    random_state
        Seeds folds and splits. Prediction draws nothing.
    study, policy
        The shared study and the site's disclosure policy, or their paths.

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

    _TASK = "regression"
    _STATE = IntervalState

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
        policy: Policy | FilePath = "default",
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

    def predict(self, X: Any, *, predictions: Any = None) -> Floats:
        """The (n,) point predictions."""
        return self._predict(X, predictions, "predict")[0]

    def predict_interval(self, X: Any, *, predictions: Any = None) -> tuple[Floats, Floats]:
        """The (n,) point predictions and the (n, 2, levels) lower and upper bounds, ends included.

        Every row gets an interval, whatever cells are empty. An empty one becomes the point alone.
        """
        return self._predict(X, predictions, "predict_interval")

    def _task(
        self, settings: Settings, y: pd.Series, predictions: Any, others: set[str]
    ) -> Regression:
        return Regression(settings.score, declared_bounds(self.bounds, settings.study))

    def _restore(self, state: State, score: Any) -> tuple[Regression, IntervalRule]:
        self.bounds = bounds = (float(state.bounds[0]), float(state.bounds[1]))
        return Regression(score, bounds), IntervalRule(score, bounds, state.nonnegative)
