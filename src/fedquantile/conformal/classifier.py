"""Label sets that are valid for one site's population, and borrow from the others."""

from typing import Any

import numpy as np
from sklearn.utils import ClassifierTags, Tags

from fedquantile.arrays import Bools, Floats
from fedquantile.conformal.estimator import ConformalEstimator
from fedquantile.conformal.outcomes import Classification
from fedquantile.disclosure.policy import Policy
from fedquantile.files import FilePath
from fedquantile.study.study import Study


class PersonalizedConformalClassifier(ConformalEstimator):
    """Label sets for a target site, made smaller by the summaries of source sites.

    The steps are those of `PersonalizedConformalRegressor`.

    Parameters
    ----------
    estimator : model, optional
        One with `predict_proba`. If it is not fitted, copies of it are cross-fitted.
        Without it, pass probabilities as `predictions`: a frame whose
        columns are named after the classes, or an array in the order of `classes`. With neither,
        the library fits its own predictor.
    confidence_level : float or list of float, optional
        By default the study's, or else 0.9.
    method : "pfcp", "glcp" or "split", default="pfcp"
        The first borrows the score's distribution from the sources, the second learns it at the
        target, and the third gives every row the same limits.
    conformity_score : str or SetScore, default="auto"
        "lac" (1 − p, which "auto" stands for) or "aps" (adaptive).
    distribution : object, optional
        The target's estimate of the score's distribution, from `fedquantile.distributions` or the
        user's own. The default is a model of its location and scale.
    classes : list, optional
        The labels. By default the study's, else the estimator's, else all those of the fitting
        rows, the sources and the probabilities' columns, sorted.
    random_state : int, Generator or None, default=0
        Seeds folds and splits. Prediction draws nothing.
    study : Study or path, optional
        The study that all sites share.
    policy : Policy, path, "default" or "strict", default="default"
        The site's disclosure policy.
    coverage_by : str, optional
        "class", or a column: coverage is then guaranteed within each class, or each level. A class
        with too few calibration rows is in every set, and such a level gets every class.
    assurance : float, optional
        The probability with which this one calibration must reach the confidence level. Without
        it, coverage is right on average over calibrations.

    Attributes
    ----------
    classes_ : array
        The labels along the second axis of the sets.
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
        policy: Policy | FilePath | None = "default",
        coverage_by: str | None = None,
        assurance: float | None = None,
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
        self.coverage_by = coverage_by
        self.assurance = assurance

    @property
    def classes_(self) -> np.ndarray:
        """The labels along the second axis of the sets."""
        return Classification(None, self._state.labels).label_array

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.estimator_type, tags.classifier_tags = "classifier", ClassifierTags(poor_score=True)
        tags.target_tags.required = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def predict(self, X: Any, *, predictions: Any = None) -> np.ndarray:
        """The likeliest label of each new row.

        Parameters
        ----------
        X, predictions
            As in `fit`.

        Returns
        -------
        labels : array of shape (n_rows,)
            The likeliest labels.
        """
        predictor, new = self._new(X, predictions, "predict")
        likeliest: np.ndarray = self.classes_[predictor.predictions(new).argmax(axis=1)]
        return likeliest

    def predict_proba(self, X: Any, *, predictions: Any = None) -> Floats:
        """The probability of each class.

        They are the predictor's estimates, or a user's own as given, and carry no guarantee.

        Parameters
        ----------
        X, predictions
            As in `fit`.

        Returns
        -------
        array of shape (n_rows, n_classes)
            In the order of `classes_`.
        """
        predictor, new = self._new(X, predictions, "predict_proba")
        return predictor.predictions(new)

    def predict_set(
        self, X: Any, *, predictions: Any = None, confidence_level: Any = None
    ) -> tuple[np.ndarray, Bools]:
        """The label sets of new rows.

        No set is empty. The sources may have corrected a user's probabilities for the sets, which
        can then leave out that model's likeliest label.

        Parameters
        ----------
        X, predictions
            As in `fit`.
        confidence_level : float or list of float, optional
            Other levels than those of the predictor, from the same calibration rows.

        Returns
        -------
        labels : array of shape (n_rows,)
            The likeliest labels.
        sets : bool array of shape (n_rows, n_classes, k)
            Whether each class is in the set, at k confidence levels.
        """
        predictor, new = self._new(X, predictions, "predict_set", level=confidence_level)
        likeliest, sets = predictor.regions(new)
        return self.classes_[likeliest], sets
