"""The density ratio in one round: r(x, s) = r(x) · r(s | x).

r(x) comes from the sites' means and variances. r(s | x) comes from a penalised, class-balanced
classifier that tells the target's real scores from those that the mixture gives at the same rows.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import expit, ndtri

from fedquantile.arrays import Floats
from fedquantile.conformal.protocols import ScoreFeatures
from fedquantile.conformal.score_model.additive import evaluate
from fedquantile.conformal.score_model.curves import PROBABILITIES
from fedquantile.conformal.score_model.mixture import Carried
from fedquantile.release.message import Message
from fedquantile.release.messages.conformal import KNOTS, Additive

_MAX_LOG_RATIO_IN_X = 1.0
_MAX_NORMAL_SCORE = 2.5
_PENALTY = 100.0
_NEWTON_STEPS = 4


class ClassifierRatio(Message):
    """log r = a bounded additive part in x + Σ_k (a_k + b_k · u) · He_k(normal score).

    u is the first derived input.
    The normal score is that of s under the mixture, and He_1 to He_3 are Hermite polynomials.
    """

    in_x: Additive
    coef: Floats  # (2, 3): the a and the b

    def __post_init__(self) -> None:
        self.expect("coef", (2, 3))

    def log_ratio(self, rows: ScoreFeatures, scores: Floats, probabilities: Floats) -> Floats:
        in_x = np.clip(evaluate(self.in_x, rows), -_MAX_LOG_RATIO_IN_X, _MAX_LOG_RATIO_IN_X)
        constant, slope = (self.coef[:, None] * _hermite(probabilities)).sum(axis=2)
        return (in_x + constant[:, None] + slope[:, None] * rows.inputs[:, rows.n_terms]).T


def fit_ratio(
    rows: ScoreFeatures, positions: Floats, carried: Sequence[Carried], shares: Floats
) -> ClassifierRatio:
    """`positions` are F_mix(s | x) at the target's fitting rows, each held out of F_mix."""
    derived_input = rows.inputs[:, rows.n_terms]
    return ClassifierRatio(_ratio_in_x(rows, carried, shares), _classify(derived_input, positions))


def _ratio_in_x(rows: ScoreFeatures, carried: Sequence[Carried], shares: Floats) -> Additive:
    """Of independent normal laws, damped because the terms are not independent."""
    means = np.array([one.mean for one in carried])
    mean = shares @ means
    variance = shares @ (np.array([one.variance for one in carried]) + np.square(means - mean))
    effects = np.square(KNOTS - mean[:, None]) / variance[:, None] + np.log(variance)[:, None]
    effects = (effects - np.square(KNOTS)) / (2 * np.sqrt(max(rows.n_terms, 1)))
    effects[rows.n_terms :] = 0
    return Additive(0.0, effects)


def _classify(derived_input: Floats, positions: Floats) -> Floats:
    """Logistic regression, with the mixture's class integrated over its nodes instead of drawn."""
    edges = np.concatenate([[0], (PROBABILITIES[1:] + PROBABILITIES[:-1]) / 2, [1]])
    factors = np.column_stack([np.ones(len(derived_input)), derived_input])
    real = (factors[:, :, None] * _hermite(positions)[:, None]).reshape(-1, 6)
    mixed = (factors[:, None, :, None] * _hermite(PROBABILITIES)[:, None]).reshape(-1, 6)
    design = np.vstack([real, mixed])
    weights = np.concatenate([np.ones(len(real)), np.tile(np.diff(edges), len(real))])
    is_real = np.arange(len(design)) < len(real)
    coef = np.zeros(6)
    for _ in range(_NEWTON_STEPS):
        chance = expit(design @ coef)
        gradient = design.T @ (weights * (is_real - chance)) - _PENALTY * coef
        hessian = (design.T * (weights * chance * (1 - chance))) @ design + _PENALTY * np.eye(6)
        coef += np.linalg.solve(hessian, gradient)
    return coef.reshape(2, 3)


def _hermite(probabilities: Floats) -> Floats:
    z = np.clip(ndtri(probabilities), -_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE)
    return np.column_stack([z, (z * z - 1) / np.sqrt(2), z * (z * z - 3) / np.sqrt(6)])
