"""What the models minimise. Outcomes and scores have the shape (..., outputs, rows)."""

from typing import Protocol

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.predictors.fixed_point import row_sums

_HUBER = 2.0  # in mean absolute errors
_LARGEST_RATIO = 4.0  # of an error to its expected size


class Loss(Protocol):
    def constant(self, y: Floats, weights: Floats) -> Floats:
        """The best constant score, (outputs, 1)."""

    def of(self, y: Floats, scores: Floats) -> Floats:
        """Each row's loss, (..., rows). Ratios of its means compare models."""

    def newton(self, y: Floats, scores: Floats) -> tuple[Floats, Floats]:
        """Minus the gradient in the scores, and the curvature's diagonal."""


class Huber:
    """A number. Its influence is bounded, so that no outlier steers a model or shows in it."""

    def constant(self, y: Floats, weights: Floats) -> Floats:
        return (y @ weights / weights.sum())[:, None]

    def of(self, y: Floats, scores: Floats) -> Floats:
        size = np.abs(y - scores)[..., 0, :]
        return size * np.sqrt(size)

    def newton(self, y: Floats, scores: Floats) -> tuple[Floats, Floats]:
        errors = y - scores
        limit = _HUBER * np.abs(errors).mean(axis=-1, keepdims=True)
        return np.minimum(np.maximum(errors, -limit), limit), np.ones_like(errors)


class Softmax:
    """Classes, given as indicators: the log loss."""

    def constant(self, y: Floats, weights: Floats) -> Floats:
        return np.log((y @ weights + 0.5) / (weights.sum() + len(y) / 2))[:, None]

    def of(self, y: Floats, scores: Floats) -> Floats:
        return -np.log((y * softmax(scores)).sum(axis=-2) + 1e-6)

    def newton(self, y: Floats, scores: Floats) -> tuple[Floats, Floats]:
        shares = softmax(scores)
        return y - shares, shares * (1 - shares)


class LogScale:
    """Absolute errors, whose mean is exp(score): Laplace's likelihood, by Fisher scoring."""

    def constant(self, y: Floats, weights: Floats) -> Floats:
        return np.log(y @ weights / weights.sum())[:, None]

    def of(self, y: Floats, scores: Floats) -> Floats:
        return (y * np.exp(-scores) + scores)[..., 0, :]

    def newton(self, y: Floats, scores: Floats) -> tuple[Floats, Floats]:
        ratio = y * np.exp(-np.clip(scores, -50, 50))
        return np.minimum(ratio, _LARGEST_RATIO) - 1, np.ones_like(ratio)


def softmax(scores: Floats) -> Floats:
    """Probabilities along the outputs' axis."""
    shares: Floats = np.exp(scores - scores.max(axis=-2, keepdims=True))
    shares /= shares.sum(axis=-2, keepdims=True)
    return shares


def log_shares(scores: Floats) -> Floats:
    """Log probabilities of (outputs, rows) scores, with the same bits in any batch."""
    shifted = np.maximum(scores - scores.max(axis=0), -30)
    logs: Floats = shifted - np.log(row_sums(np.exp(shifted).T))
    return logs
