"""What the models minimise. Outcomes and scores have the shape (..., outputs, rows)."""

from typing import Protocol

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.predictor.fixed_point import row_sums

_HUBER = 2.0  # in mean absolute errors: 1.6 standard deviations of Gaussian noise


class Loss(Protocol):
    def constant(self, y: Floats) -> Floats:
        """The best constant score, (outputs, 1)."""

    def of(self, y: Floats, scores: Floats) -> Floats:
        """Each row's loss, (..., rows). Ratios of its means compare models."""

    def newton(self, y: Floats, scores: Floats) -> tuple[Floats, Floats]:
        """Minus the gradient in the scores, and the curvature's diagonal."""


class Robust:
    """A numeric outcome: fitted by Huber's loss and judged by |error|^1.5."""

    def constant(self, y: Floats) -> Floats:
        constant: Floats = y.mean(axis=-1, keepdims=True)
        return constant

    def of(self, y: Floats, scores: Floats) -> Floats:
        size = np.abs(y - scores)[..., 0, :]
        loss: Floats = size * np.sqrt(size)
        return loss

    def newton(self, y: Floats, scores: Floats) -> tuple[Floats, Floats]:
        return clipped(y - scores), np.ones_like(scores)


class Softmax:
    """Classes, given as indicators: the log loss."""

    def constant(self, y: Floats) -> Floats:
        constant: Floats = np.log(
            (y.sum(axis=-1, keepdims=True) + 0.5) / (y.shape[-1] + len(y) / 2)
        )
        return constant

    def of(self, y: Floats, scores: Floats) -> Floats:
        loss: Floats = -np.log((y * softmax(scores)).sum(axis=-2) + 1e-6)
        return np.maximum(loss, 0)

    def newton(self, y: Floats, scores: Floats) -> tuple[Floats, Floats]:
        shares = softmax(scores)
        return y - shares, shares * (1 - shares)


class LogScale:
    """Absolute errors, whose mean is exp(score): Laplace's likelihood, by Fisher scoring."""

    def constant(self, y: Floats) -> Floats:
        constant: Floats = np.log(y.mean(axis=-1, keepdims=True))
        return constant

    def of(self, y: Floats, scores: Floats) -> Floats:
        loss: Floats = (y * np.exp(-scores) + scores)[..., 0, :]
        return loss

    def newton(self, y: Floats, scores: Floats) -> tuple[Floats, Floats]:
        return np.minimum(y * np.exp(-np.clip(scores, -50, 50)), 5) - 1, np.ones_like(scores)


def clipped(errors: Floats) -> Floats:
    """Huber's influence function, with a limit that follows the errors' size."""
    limit = np.abs(errors).sum(axis=-1, keepdims=True) * (_HUBER / errors.shape[-1])
    inside: Floats = np.minimum(np.maximum(errors, -limit), limit)
    return inside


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
