"""The Nadaraya–Watson distribution, with which GLCP is localized conformal prediction."""

from dataclasses import dataclass

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.disclosure.message import Message, require
from fedquantile.errors import InputError

_CHUNK_CELLS = 1_000_000
_CHOOSING_ROWS = 500
_BANDWIDTHS = 2.0 ** np.arange(-4, 2.5, 0.5)  # times the root of the number of features


class KernelDistribution(Message, tag=True):
    """The fitting rows themselves, in order of their scores."""

    features: Floats
    scores: Floats
    bandwidth: float

    def __post_init__(self) -> None:
        scores = self.expect("scores", (None,))
        self.expect("features", (len(scores), None))
        require(len(scores) > 0 and bool((np.diff(scores) >= 0).all()), "scores are not in order")
        require(1e-50 <= self.bandwidth <= 1e50, "the bandwidth is out of range")

    def quantiles(self, features: Floats, probabilities: Floats) -> Floats:
        result = np.empty((len(features), len(probabilities)))
        step = max(_CHUNK_CELLS // len(self.scores), 1)
        for start in range(0, len(features), step):
            distances = _squared_distances(features[start : start + step], self.features)
            masses = _masses(distances, self.bandwidth)
            for j, probability in enumerate(probabilities):
                below = np.count_nonzero(masses < probability, axis=1)
                result[start : start + step, j] = self.scores[below]
        return result


@dataclass(frozen=True, kw_only=True)
class NadarayaWatson:
    """The fitting rows' scores, weighted by a Gaussian kernel in the standardised features.

    The fitted distribution, and so a saved predictor, holds the fitting rows.

    Parameters
    ----------
    bandwidth : float, optional
        By default that of the least leave-one-out ranked probability score.

    Examples
    --------
    >>> fitted = NadarayaWatson(bandwidth=0.1).fit(np.array([[0.0], [1.0]]), np.array([5.0, 7.0]))
    >>> fitted.quantiles(np.array([[0.1], [0.9]]), np.array([0.5])).tolist()
    [[5.0], [7.0]]
    """

    bandwidth: float | None = None

    def fit(self, features: Floats, scores: Floats) -> KernelDistribution:
        """Keep the fitting rows.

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
        order = np.argsort(scores, kind="stable")
        features, scores, bandwidth = features[order], scores[order], self.bandwidth
        if bandwidth is None:
            bandwidth = _best_bandwidth(features, scores)
        elif not (isinstance(bandwidth, int | float) and 1e-50 <= bandwidth <= 1e50):
            raise InputError(f"bandwidth must be a positive number or None; got {bandwidth!r}.")
        return KernelDistribution(features, scores, float(bandwidth))


def _masses(distances: Floats, bandwidth: float) -> Floats:
    """F at each fitting score. Weights are relative to the nearest row's, so none underflows."""
    weights = np.exp((distances.min(axis=1, keepdims=True) - distances) / (2 * bandwidth**2))
    totals = np.cumsum(weights, axis=1)
    return totals / totals[:, -1:]


def _squared_distances(rows: Floats, others: Floats) -> Floats:
    from scipy.spatial.distance import cdist  # slow to import

    distances: Floats = cdist(rows, others, "sqeuclidean")
    return distances


def _best_bandwidth(features: Floats, scores: Floats) -> float:
    n = len(scores)
    count = min(n, _CHOOSING_ROWS, max(_CHUNK_CELLS // n, 20))
    held = np.linspace(0, n - 1, count).astype(int)
    distances = _squared_distances(features[held], features)
    distances[np.arange(count), held] = 1e200
    steps = np.arange(n - 1) >= held[:, None]
    candidates = _BANDWIDTHS * np.sqrt(max(features.shape[1], 1))
    losses = [
        (np.square(_masses(distances, width)[:, :-1] - steps) @ np.diff(scores)).sum()
        for width in candidates
    ]
    return float(candidates[np.argmin(losses)])
