"""Losses, and the one Newton step and one sandwich that serve a site's own fit and the totals.

A loss gives each row's score, and a kernel from 0 to 1 that is its curvature over the loss's
`height`. The check loss is smoothed with a Gaussian kernel (Fernandes, Guerre and Horta, 2021), so
that a fit lies on no row. Arrays are (..., quantiles, rows).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.special import expit, ndtr, ndtri

from fedquantile.arrays import Bools, Floats
from fedquantile.linear import power, solve_definite, symmetric
from fedquantile.quantile.density import normal_density

_LEAST_LEFT = 0.1  # of a slope's change, at sites of two, which show none of it
_MAX_STEPS = 100
_MOST_PLANES = 20  # on the way to a quantile, since each takes memory for every row
_LEAST_CURVATURE = 0.005, 0.1  # in any direction, of the mean: if it is well known, and if not
STEP_WIDTH = 0.35  # of a tied outcome's step, so that a plane does not feel the steps


class CheckLoss(NamedTuple):
    """Its score is base + gain · Φ(residual / width)."""

    base: Any
    gain: Any
    width: Any

    def at(self, y: Floats, fitted: Floats) -> tuple[Floats, Floats]:
        standard = np.clip((y - fitted) / self.width, -37, 37)
        return self.base + self.gain * ndtr(standard), self.gain * np.exp(-standard * standard / 2)

    @property
    def height(self) -> Any:
        return 1 / (np.sqrt(2 * np.pi) * self.width)


class SquaredLoss(NamedTuple):
    """Its score is the residual over `width`, within each row's `limit`.

    Its kernel falls to 0 at twice the limit. A sharp edge would tell on which side someone is.
    """

    width: Any
    limit: Any = np.inf

    def at(self, y: Floats, fitted: Floats) -> tuple[Floats, Floats]:
        standard = (y - fitted) / self.width
        kernel = np.clip(2 - np.abs(standard) / self.limit, 0, 1)
        return np.clip(standard, -self.limit, self.limit), kernel

    @property
    def height(self) -> Any:
        return 1 / self.width


class LogisticLoss(NamedTuple):
    height: float = 0.25

    def at(self, y: Floats, fitted: Floats) -> tuple[Floats, Floats]:
        chance = expit(fitted)
        return y - chance, 4 * chance * (1 - chance)


Loss: TypeAlias = CheckLoss | SquaredLoss | LogisticLoss


def smoothed_loss(quantile: Any, width: Any, scale: Any) -> CheckLoss:
    """At the quantile where normal errors of this `scale`, once smoothed, have the wanted one."""
    return CheckLoss(ndtr(ndtri(quantile) / np.hypot(1, width / scale)) - 1, 1.0, width)


def censored_loss(
    quantiles: Floats, residuals: Floats, event: Bools, width: Any, scale: float
) -> CheckLoss:
    """Portnoy's, along rising quantiles, from each row's `residuals` at each plane.

    A censored row that the planes pass at quantile t had its event at a quantile that is uniform
    from t to 1. So its score at τ is (1 − τ) times the growth of 1 / (1 − τ) while it was above.
    It is taken as passed midway between two planes. The first step spans all the earliest times, so
    there t is read from the tail of normal errors of this `scale`.
    """
    rest, half = 1 - quantiles[:, None], _half_steps(quantiles)[:, None]
    above, lowest = ndtr(residuals / width), np.minimum(residuals[..., :1, :], 0)
    passed = ndtr(ndtri(quantiles[0]) + lowest / scale) / quantiles[0]
    first = above[..., :1, :] + 2 * passed * (1 - above[..., :1, :])
    before = np.concatenate([first, above[..., :-1, :]], axis=-2)
    carried = np.cumsum(half * (before + above), axis=-2) - half * above
    return CheckLoss(rest * np.where(event, -1, carried), np.where(event, 1, rest * half), width)


def path_to(quantiles: Sequence[float], fewest: int, rows: float) -> Floats:
    """The quantiles in order, with others on the way that are no further apart than need be.

    The path's error goes as the square of its step, and so shrinks as the sampling error does.
    """
    grid = np.linspace(0, max(quantiles), int(np.clip(rows**0.25, fewest, _MOST_PLANES)) + 1)[1:]
    apart = np.abs(np.subtract.outer(grid, quantiles)).min(axis=1) > grid[0] / 2
    return np.sort(np.append(grid[apart], quantiles))


def relative_width(rows: float, parameters: int) -> float:
    """The kernel's standard deviation over the errors'."""
    return float(0.5 * ((parameters + np.log(rows)) / rows) ** 0.4)


def relative_window(rows: float) -> float:
    """The same for the wider kernel, which gives the curvature."""
    return float(1.2 * rows**-0.2)


def minimised(loss: Loss, white: Floats, y: Floats, shares: Floats, plane: Floats) -> Floats | None:
    """Newton's method from `plane`, on terms with unit moments. None if there is no least loss."""
    fitted, floor = white @ plane, 1e-9 * float(np.mean(loss.height)) * np.eye(len(plane))
    scores, kernel = loss.at(y, fitted)
    gradient = (shares * scores) @ white
    for _ in range(_MAX_STEPS):
        if np.abs(gradient).max() < 1e-9:
            return plane
        near = kernel > 1e-12
        curvature = white[near].T * (shares * kernel * loss.height)[near] @ white[near]
        step = solve_definite(curvature + floor, gradient)
        move, descent = white @ step, gradient @ step
        # By the loss's slope along the step, since a wild outcome would swamp the loss itself.
        for length in 0.5 ** np.arange(60):
            scores, kernel = loss.at(y, fitted + length * move)
            gradient = (shares * scores) @ white
            if gradient @ step > -descent / 4:
                break
        plane, fitted = plane + length * step, fitted + length * move
    return None


def own_intercepts(
    loss: Loss, y: Floats, fitted: Floats, weights: Floats, penalty: Any = 0.0
) -> Floats:
    """What to add to each of the `fitted` for its scores to sum to `penalty` times that."""
    reach = 40 / np.min(loss.height) + np.abs(y - fitted).max() + np.abs(fitted).max() * 2
    shift = np.zeros((*fitted.shape[:-1], 1))
    low, high, enough = shift - reach, shift + reach, 1e-6 * weights.mean()
    for _ in range(_MAX_STEPS):
        scores, kernel = loss.at(y, fitted + shift)
        excess = scores @ weights[:, None] - penalty * shift
        if (settled := np.abs(excess) < enough).all():
            break
        low, high = np.where(excess > 0, shift, low), np.where(excess > 0, high, shift)
        newton = shift + excess / ((kernel * loss.height) @ weights[:, None] + penalty + 1e-100)
        newton = np.where((newton > low) & (newton < high), newton, (low + high) / 2)
        shift = np.where(settled, shift, newton)
    return shift


def lost_to_intercepts(quantiles: Floats, size: float, tails: Any = 1.0) -> Floats:
    """What own intercepts at sites of this `size` take from a slope's change from the median's.

    It is relative to what they leave. A site's intercept lies among its own residuals, and more
    often where they are dense. The `tails` are so many times as sparse as a normal law's.
    """
    least = 1 / max(size, 2)
    reached = np.clip(quantiles, least, 1 - least)
    variance = reached * (1 - reached) / np.square(normal_density(ndtri(reached))) / (size + 1)
    wanted, left = np.abs(ndtri(quantiles)), np.abs(ndtri(reached)) * (1 - tails * variance / 2)
    left = np.maximum(left, _LEAST_LEFT * wanted)
    return np.asarray((wanted - left) / np.maximum(left, 1e-300))


def steadied(matrices: Floats, noise: Any) -> Floats:
    """Each matrix drawn to a multiple of the identity, by James and Stein's factor.

    The terms must have unit moments. `noise` is the squared distance that chance would give.
    """
    identity = np.eye(matrices.shape[-1])
    level = np.trace(matrices, axis1=-2, axis2=-1)[..., None, None] / len(identity)
    distance = np.square(matrices - level * identity).sum(axis=(-2, -1))
    trust = np.clip(1 - noise / np.maximum(distance, 1e-300), 0, 1)[..., None, None]
    least = np.clip(3 * np.sqrt(noise) / len(identity) / level[..., 0, 0], *_LEAST_CURVATURE)
    return level * power(identity + trust * (matrices / level - identity), 1, least[..., None])


class Curvature(NamedTuple):
    """How the summed scores at each quantile fall as the planes rise."""

    own: Floats  # (quantiles, terms, terms); of censored times, the events' part
    quantiles: Floats
    censored: Floats | None = None  # the censored rows' kernels, through which lower planes count

    def steps(self, scores: Floats) -> Floats:
        """Newton's, for (quantiles, terms) summed scores."""
        if self.censored is None:
            return np.asarray(np.linalg.solve(self.own, scores[..., None])[..., 0], float)
        return np.asarray(np.einsum("qirj,rj->qi", self._inverse(self.censored), scores))

    def sandwich(self, meats: Floats) -> Floats:
        """Each plane's covariance, from that of each quantile's summed scores."""
        if self.censored is None:
            bread = np.linalg.inv(self.own)
            return symmetric(bread @ meats @ bread)
        # Over 1 − τ, the scores are a martingale in τ.
        rest, each = 1 - self.quantiles, np.arange(len(meats))
        gains = np.diff(meats / np.square(rest)[:, None, None], axis=0, prepend=0)
        bread = self._inverse(self.censored) * rest[:, None]
        later = np.flip(np.cumsum(np.flip(bread, 2), axis=2), 2)
        parts = [later[:, :, r] @ gains[r] @ later[:, :, r].transpose(0, 2, 1) for r in each]
        return power(symmetric(np.sum(parts, axis=0)), 1)

    def _inverse(self, censored: Floats) -> Floats:
        count, size, _ = self.own.shape
        half, each = _half_steps(self.quantiles), np.arange(count)
        factors = np.tri(count) * half + np.tri(count, k=-1) * np.append(half[1:], 0)
        whole = np.einsum("q,qr,rij->qirj", 1 - self.quantiles, factors, censored)
        whole[each, :, each] += self.own
        return np.linalg.inv(whole.reshape(count * size, -1)).reshape(whole.shape)


def _half_steps(quantiles: Floats) -> Floats:
    return np.diff(1 / (1 - quantiles), prepend=1) / 2
