"""Label sets that are valid for one site's population, and borrow from the others."""

from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Bools
from fedquantile.conformal.rules import SetRule
from fedquantile.estimators.personalized.base import ConformalEstimator
from fedquantile.estimators.personalized.predictions import Classification, choose_classes
from fedquantile.estimators.personalized.settings import Settings
from fedquantile.estimators.personalized.state import SetState, State
from fedquantile.exchange.policy import Policy
from fedquantile.files import FilePath
from fedquantile.schema.study import Study


class PersonalizedConformalClassifier(ConformalEstimator):
    """Label sets for a target site, made smaller by the summaries of source sites.

    The steps and the other settings are those of `PersonalizedConformalRegressor`.

    Parameters
    ----------
    estimator
        A fitted model with `predict_proba`. Without one, pass probabilities as `predictions`: a
        frame whose columns are named after the classes, or an array in the order of `classes`.
        With neither, the library fits its own predictor.
    conformity_score
        "lac" (1 − p, which "auto" stands for), "aps" (adaptive) or a `distributions.SetScore`.
    classes
        The labels. By default the study's, else the estimator's, else all those of the fitting
        rows, the sources and the probabilities' columns, sorted.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(400, 2))
    >>> y = np.where(X[:, 0] + rng.normal(size=400) > 0, "ill", "well")
    >>> cp = PersonalizedConformalClassifier()
    >>> south = cp.summarize(X[:250], y[:250], site="south")
    >>> cp = cp.fit_conformalize(X[250:], y[250:], sources=[south], site="north")
    >>> labels, sets = cp.predict_set(X[:3])
    >>> cp.classes_.tolist(), sets.shape
    (['ill', 'well'], (3, 2, 1))
    """

    _TASK = "classification"
    _STATE = SetState

    def __init__(
        self,
        estimator: Any = None,
        confidence_level: Any = None,
        method: str = "pfcp",
        *,
        conformity_score: Any = "auto",
        distribution: Any = None,
        classes: Any = None,
        random_state: Any = 0,
        study: Study | FilePath | None = None,
        policy: Policy | FilePath = "default",
    ) -> None:
        self.estimator = estimator
        self.confidence_level = confidence_level
        self.method = method
        self.conformity_score = conformity_score
        self.distribution = distribution
        self.classes = classes
        self.random_state = random_state
        self.study = study
        self.policy = policy

    @property
    def classes_(self) -> np.ndarray:
        """The labels along the second axis of the sets."""
        labels = self._state.labels
        return np.array(labels, dtype=None if len(set(map(type, labels))) == 1 else object)

    def predict(self, X: Any, *, predictions: Any = None) -> np.ndarray:
        """The (n,) likeliest labels."""
        likeliest = self._predict(X, predictions, "predict")[0]
        return self.classes_[likeliest]

    def predict_set(self, X: Any, *, predictions: Any = None) -> tuple[np.ndarray, Bools]:
        """The (n,) likeliest labels, and (n, classes, levels) flags of the labels in each set.

        No set is empty: one that would be holds the likeliest label alone.
        """
        likeliest, sets = self._predict(X, predictions, "predict_set")
        return self.classes_[likeliest], sets

    def _task(
        self, settings: Settings, y: pd.Series, predictions: Any, others: set[str]
    ) -> Classification:
        return choose_classes(
            settings.score,
            classes=self.classes,
            study=settings.study,
            estimator=self.estimator,
            y=y,
            predictions=predictions,
            others=others,
        )

    def _restore(self, state: State, score: Any) -> tuple[Classification, SetRule]:
        self.classes = list(state.labels)
        return Classification(score, state.labels, state.ordered_labels), SetRule(score)
