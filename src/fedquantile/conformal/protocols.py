"""The parts of localized and personalized conformal prediction that can be swapped.

Once fitted, each must be one fixed function of a single row: no fresh random draws, and no
dependence on the other rows of a batch. The coverage guarantee needs nothing else of them.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, runtime_checkable

from fedquantile.arrays import Floats
from fedquantile.disclosure.policy import Policy
from fedquantile.tables.table import Table


@dataclass(frozen=True)
class ScoreFeatures:
    """Some of a site's rows, without their outcomes."""

    table: Table  # as given: it may have empty cells and unseen levels
    inputs: Floats  # (n, terms + any others), standardised by the site's fitting rows; never NaN
    n_terms: int
    derived: Mapping[str, Floats] = field(default_factory=dict)  # from the predictions

    @property
    def features(self) -> Floats:
        """The (n, terms) standardised columns, without any other inputs."""
        return self.inputs[:, : self.n_terms]


class FittedDistribution(Protocol):
    """An estimate of the score's distribution given the features."""

    def quantiles(self, features: Floats, probabilities: Floats) -> Floats:
        """The score's quantiles at each row. Ties and crossings are mended.

        Parameters
        ----------
        features : array of shape (n_rows, n_terms)
            The standardised columns.
        probabilities : array of shape (m,)
            In rising order.

        Returns
        -------
        array of shape (n_rows, m)
            The quantiles.
        """


@runtime_checkable
class ConditionalDistribution(Protocol):
    """A way to estimate the score's distribution given the features.

    `features` are (n, terms): standardised, clipped, and zero for an empty cell or unseen level.
    `fit` is called on a copy, so it may return `self`.
    """

    def fit(self, features: Floats, scores: Floats) -> FittedDistribution:
        """Learn from the fitting rows.

        Parameters
        ----------
        features : array of shape (n_rows, n_terms)
            The standardised columns.
        scores : array of shape (n_rows,)
            The conformity scores.

        Returns
        -------
        FittedDistribution
            An object with a `quantiles` method.
        """


class Borrowed(NamedTuple):
    """What the sources contribute to the tilted aggregate."""

    mixture: Any  # the distribution of their scores
    ratio: Any  # of the target's joint density to theirs; None if the mixture fits the target
    shares: dict[str, float]  # each source's share of the mixture


@runtime_checkable
class TrainedSources(Protocol):
    """What `fit` takes as `sources` in place of summaries: a mixture and ratio got otherwise."""

    def lend(
        self,
        rows: ScoreFeatures,
        scores: Floats,
        *,
        site: str,
        score: str,
        seed: int,
        policy: Policy | None,
    ) -> Borrowed:
        """The parts for the target `site`, given its fitting rows and their scores.

        `score` names the kind of score, and `policy` is the target's. No part may rest on the
        target's other rows.
        """


@runtime_checkable
class IntervalScore(Protocol):
    """How badly an outcome fits a prediction: larger is worse."""

    def scores(self, y: Floats, predictions: Floats) -> Floats:
        """How badly each outcome fits.

        Parameters
        ----------
        y : array-like of shape (n_rows,)
            The outcome.
        predictions : array of shape (n_rows,)
            The point predictions.

        Returns
        -------
        array of shape (n_rows,)
            Finite scores.
        """

    def interval(self, limits: Floats, predictions: Floats) -> tuple[Floats, Floats]:
        """The outcomes whose score is at most each row's limit.

        Parameters
        ----------
        limits : array of shape (n_rows,)
            The greatest score allowed.
        predictions : array of shape (n_rows,)
            The point predictions.

        Returns
        -------
        lower, upper : arrays of shape (n_rows,)
            The least and the greatest such outcome.
        """


@runtime_checkable
class SetScore(Protocol):
    """How badly each class fits the predicted probabilities: larger is worse."""

    def scores(self, probabilities: Floats) -> Floats:
        """How badly each class fits.

        Parameters
        ----------
        probabilities : array of shape (n_rows, n_classes)
            The predicted probabilities.

        Returns
        -------
        array of shape (n_rows, n_classes)
            Finite scores.
        """
