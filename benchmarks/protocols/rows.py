"""One repeat of a protocol: who holds which rows, and for what."""

from dataclasses import dataclass

import numpy as np
from scipy.stats import norm


@dataclass(frozen=True)
class Rows:
    """`predictions` are the site's own point network's: (n,), or probabilities (n, classes)."""

    X: np.ndarray
    y: np.ndarray
    predictions: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.y)

    def take(self, rows) -> "Rows":
        predictions = None if self.predictions is None else self.predictions[rows]
        return Rows(self.X[rows], self.y[rows], predictions)

    def join(self, other: "Rows") -> "Rows":
        known = self.predictions is not None and other.predictions is not None
        predictions = np.concatenate([self.predictions, other.predictions]) if known else None
        return Rows(np.vstack([self.X, other.X]), np.concatenate([self.y, other.y]), predictions)


@dataclass(frozen=True)
class Site:
    """`train` rows fit the site's point predictor, and `score` rows its scores' distribution.

    `at_test` is its point network's predictions at the target's test rows, if the law is known.
    """

    name: str
    train: Rows
    score: Rows
    at_test: np.ndarray | None = None

    @property
    def rows(self) -> Rows:
        """Both parts, for a method that makes its own predictor."""
        return self.train.join(self.score)


@dataclass(frozen=True)
class Law:
    """The true Gaussian law of the outcome at each test row."""

    mean: np.ndarray
    deviation: np.ndarray

    def coverage(self, lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
        """The exact probability of each row's interval."""
        return norm.cdf(upper, self.mean, self.deviation) - norm.cdf(
            lower, self.mean, self.deviation
        )

    def interval_score(self, lower: np.ndarray, upper: np.ndarray, level: float) -> np.ndarray:
        """The exact expectation of each row's interval score."""

        def beyond(distance: np.ndarray) -> np.ndarray:
            z = distance / self.deviation
            return self.deviation * norm.pdf(z) - distance * norm.sf(z)

        outside = beyond(upper - self.mean) + beyond(self.mean - lower)
        return upper - lower + 2 / (1 - level) * outside


@dataclass(frozen=True)
class Draw:
    """`clusters` numbers the test rows' clusters, which mean the same in every repeat.

    In a classification, `y` holds positions in `classes`.
    """

    name: str
    seed: int
    target: Site
    calibration: Rows
    test: Rows
    sources: tuple[Site, ...]
    clusters: np.ndarray
    law: Law | None = None
    classes: tuple[str, ...] = ()
    source_laws: tuple[Law, ...] = ()
