"""The losses of the small models, and the scale on which a regression is fitted."""

from typing import Protocol

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.predictors.fixed_point import row_sums
from fedquantile.disclosure.messages.models import Link

_HUBER = 2.0  # in mean absolute errors
_LARGEST_RATIO = 4.0  # of an error to its expected size
BENDS = (1.0, 0.3, 0.08)  # as shares of the mean absolute outcome
_BENT_REACH = 6.0  # sinh of a far-out row's prediction would be absurd
_REACH = 1e6
_MOST_ROWS = 3000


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


def choose_link(X: Floats, y: Floats, pulled: Floats, weights: Floats | None = None) -> Link:
    """The link under which a linear model's errors, taken as Laplace, are likeliest.

    The link's own numbers come from `pulled`, which is `y` with its extremes pulled in.
    """
    low, middle, high = np.quantile(y, [0.05, 0.5, 0.95])
    plain, size = (
        standardising(pulled, weights=weights),
        float(np.average(np.abs(pulled), weights=weights)),
    )
    if not (high - middle > 1.2 * (middle - low) and low > -0.25 * high and size > 1e-80):
        return plain
    links = [plain, *(standardising(pulled, share * size, weights) for share in BENDS)]
    stride = -(-len(y) // _MOST_ROWS)
    X, y = X[:, ::stride].T, y[::stride]
    X = (X - X.mean(axis=0)) / np.maximum(X.std(axis=0), 1e-150)
    Z = np.column_stack([forward(link, y) for link in links])
    Z -= Z.mean(axis=0)
    penalty = X.shape[1] ** 2 / len(y) * np.eye(X.shape[1])
    errors = np.abs(Z - X @ np.linalg.solve(X.T @ X + penalty, X.T @ Z)).mean(axis=0)
    costs = np.log(errors + 1e-9) + [np.log(stretch(link, y)).mean() for link in links]
    costs[0] -= 0.01 + 1 / len(y)  # a bend has to earn its place
    return links[int(costs.argmin())]


def standardising(y: Floats, bend: float | None = None, weights: Floats | None = None) -> Link:
    """The link of this bend that gives `y` a mean of 0 and a spread of 1."""
    bent = y if bend is None else np.arcsinh(y / bend)
    centre = float(np.average(bent, weights=weights))
    spread = float(np.sqrt(np.average(np.square(bent - centre), weights=weights)))
    if not spread > max(1e-14 * abs(centre), 1e-90):
        return Link(centre, abs(centre) if abs(centre) > 1e-90 else 1.0, bend)
    return Link(centre, spread, bend)


def forward(link: Link, y: Floats, reach: float = _REACH) -> Floats:
    """Outcomes on the link's scale."""
    bent = y if link.bend is None else np.arcsinh(y / link.bend)
    latent: Floats = np.clip((bent - link.centre) / link.spread, -reach, reach)
    return latent


def backward(link: Link, latent: Floats) -> Floats:
    """Predictions on the link's scale as outcomes."""
    if link.bend is None:
        return link.centre + link.spread * np.clip(latent, -_REACH, _REACH)
    bent = link.centre + link.spread * np.clip(latent, -_BENT_REACH, _BENT_REACH)
    return link.bend * np.sinh(np.clip(bent, -20, 20))


def inverse(link: Link, latent: Floats) -> Floats:
    """The true inverse of `forward` at any reach, for limits. It may overflow to infinity."""
    with np.errstate(over="ignore"):
        bent = link.centre + link.spread * latent
        return bent if link.bend is None else link.bend * np.sinh(bent)


def stretch(link: Link, y: Floats) -> Floats:
    """dy / d(latent) at each outcome."""
    if link.bend is None:
        return np.full(y.shape, link.spread)
    slope: Floats = link.spread * np.hypot(link.bend, y)
    return slope
