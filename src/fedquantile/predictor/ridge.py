"""Ridge regression whose penalties, one for each group of features, maximise the evidence.

The coefficients have prior variance v·σ². MacKay's (1992) update of a group's v is Σw² / σ² Σγ,
where γ_j = 1 − A⁻¹_jj / v_j, with A = ΦΦᵀ + 1/v, is feature j's share of the degrees of freedom.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from fedquantile.arrays import Floats, Ints
from fedquantile.predictor.losses import clipped, softmax

_LEAST, _MOST = 1e-7, 1e5


class Prior(NamedTuple):
    """Each feature's group and variance, and each group's family, towards which it is drawn."""

    groups: Ints
    families: Ints
    variances: Floats
    pull: float  # in degrees of freedom


class RidgeFit(NamedTuple):
    intercept: Floats  # (outputs,)
    weights: Floats  # (outputs, features)
    freedom: Floats  # γ
    noise: float  # σ²


class Ridge:
    """One problem: features (features, rows) and outcomes (outputs, rows)."""

    def __init__(self, features: Floats, y: Floats) -> None:
        self.mean = features.mean(axis=1)
        self.features = features - self.mean[:, None]
        self.y = y
        self._pulled = y
        size, rows = features.shape
        # Up to one row's worth of the outcome's variance keeps a tiny site from interpolating.
        self._noise_floor = float(y.var(axis=1).mean()) * min(1, 20 / rows) ** 2
        self._gram = self.features @ self.features.T if size <= rows else None

    def tune(self, prior: Prior, rounds: int) -> tuple[Floats, RidgeFit]:
        """Each feature's prior variance after `rounds` updates, and the last fit on the way."""
        variances = prior.variances
        for _ in range(rounds):
            fit = self.solve(variances)
            power = np.bincount(prior.groups, np.square(fit.weights).mean(axis=0) / fit.noise)
            freedom = np.bincount(prior.groups, fit.freedom) + 1e-12
            families = prior.families[: len(power)]
            shared = np.bincount(families, power) / (np.bincount(families, freedom) + 1e-12)
            own = (power + prior.pull * shared[families]) / (freedom + prior.pull)
            variances = np.clip(own[prior.groups], _LEAST, _MOST)
        return variances, fit

    def solve(self, variances: Floats) -> RidgeFit:
        """Penalised least squares. Each call also takes one step towards Huber's estimate."""
        constant = self._pulled.mean(axis=1, keepdims=True)
        weights, freedom = self._weights(variances, self._pulled - constant)
        fitted = constant + weights @ self.features
        outputs, rows = self.y.shape
        errors = self._pulled - fitted
        spare = max(rows - freedom.sum(), 1)
        noise = (np.square(errors).sum() / outputs + self._noise_floor) / spare + 1e-12
        if outputs == 1:
            self._pulled = fitted + clipped(self.y - fitted)
        return RidgeFit(constant[:, 0] - weights @ self.mean, weights, freedom, float(noise))

    def within(self, variances: Floats, budget: float) -> Floats:
        """`variances`, lowered until the fit has at most `budget` degrees of freedom."""
        while (freedom := self.freedom(self._weights(variances, self.y)[1])) > budget:
            variances = variances * np.clip((budget / freedom) ** 3, 0.05, 0.8)
            if variances.max(initial=0) < 1e-30:
                break
        return variances

    def freedom(self, shares: Floats) -> float:
        """The effective degrees of freedom of all outputs, intercepts included."""
        return float((1 + shares.sum()) * max(len(self.y) - 1, 1))

    def logistic(self, variances: Floats, constant: Floats) -> RidgeFit:
        """The multinomial model with the same priors, carried over to log odds.

        A probability moves by about σ² for each unit of log odds, so their penalty is σ² / v.
        """
        start = self.solve(variances)
        outputs, rows = self.y.shape
        curvature = float(np.clip(start.noise, 0.1 / outputs, 0.25)) * outputs / (outputs - 1)
        design = np.vstack([self.features, np.ones(rows)])
        penalty = np.append(curvature / variances, 0.05)
        inverse = _inverse(curvature * (design @ design.T), penalty)
        weights = _descend(design, self.y, constant, penalty, inverse)
        intercept = constant[:, 0] + weights[:, -1] - weights[:, :-1] @ self.mean
        return start._replace(intercept=intercept, weights=weights[:, :-1])

    def _weights(self, variances: Floats, y: Floats) -> tuple[Floats, Floats]:
        root = np.sqrt(variances)
        if self._gram is not None:
            inverse = _inverse(self._gram * root * root[:, None], 1.0)
            freedom = 1 - np.diag(inverse)
            return ((y @ self.features.T) * root) @ inverse * root, np.maximum(freedom, 0)
        scaled = self.features * root[:, None]
        solved = scaled @ _inverse(scaled.T @ scaled, 1.0)
        return y @ solved.T * root, np.maximum(np.einsum("ij,ij->i", solved, scaled), 0)


def _descend(
    design: Floats, y: Floats, constant: Floats, penalty: Floats, inverse: Floats
) -> Floats:
    """Preconditioned conjugate gradients on the penalised log loss, with a damped Newton step."""
    weights = np.zeros((len(y), len(design)))
    scores = constant + np.zeros_like(y)
    direction, previous, size = weights, weights, 1.0
    for _ in range(25):
        shares = softmax(scores)
        slope = (y - shares) @ design.T - penalty * weights
        scaled = slope @ inverse
        momentum = max(np.vdot(scaled, slope - previous) / size, 0)
        size, previous = float(np.vdot(scaled, slope)), slope
        if size < 0.02:
            break
        direction = scaled + momentum * direction
        change = direction @ design
        centred = change - (shares * change).sum(axis=0)
        curvature = (shares * centred**2).sum() + (penalty * direction**2).sum()
        step = np.vdot(slope, direction) / curvature
        step /= max(1, abs(step) * np.abs(centred).max() / 4)
        weights = weights + step * direction
        scores += step * change
    return weights


def _inverse(matrix: Floats, diagonal: Floats | float) -> Floats:
    """Add `diagonal` in place and invert. This runs hundreds of times, hence raw LAPACK."""
    matrix.flat[:: len(matrix) + 1] += diagonal
    root, fault = lapack.dpotrf(matrix.T, lower=1)
    if fault:
        return np.asarray(np.linalg.pinv(matrix, hermitian=True), float)
    half = lapack.dtrtri(root, lower=1, overwrite_c=1)[0]
    inverse: Floats = half.T @ half
    return inverse
