"""Additive ridge regression, with a penalty for each input chosen by marginal likelihood.

Each input has a straight and a curved part, and the result is tabulated on the knots. So models
of any number of sites add up to one model, and evaluating it needs no matrix product.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack
from scipy.special import expit

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.protocols import ScoreFeatures
from fedquantile.release.messages.conformal import KNOTS, Additive

_CURVED_PARTS = 5
_MAX_CURVED_TERMS = 60
_ITERATIONS = 5
_GROUP_FOLDS = 10
_FAMILY_ROWS = 1.0  # the weight of a family's prior variance, in parameters
_INPUT_ROWS = 1.5  # and of the family's variance in that of one input


class Priors(NamedTuple):
    """Variances, in units of the noise, that are expected before the rows are seen."""

    straight: float  # of all terms together
    curved: float
    derived_straight: float  # of each derived input
    derived_curved: float
    guide: float  # of the slope on a guide, about 1; in its own units
    constant: float
    least_noise: float
    log_odds_against: float  # the log odds against there being any effects beyond the guide's
    start: float = 1.0  # the variances' first values, in multiples of those expected


class AdditiveFit(NamedTuple):
    model: Additive
    held_out: Floats  # each row's fitted value from the other rows, or groups
    parameters: float


@dataclass(frozen=True)
class AdditiveBasis:
    """Centred basis functions at a site's rows, each a broken line in one input."""

    rows: ScoreFeatures
    groups: Ints | None
    matrix: Floats  # (rows, functions)
    lines: Floats  # (functions, knots)
    owner: Ints  # the input
    family: Ints  # the position in `Priors`


def evaluate(model: Additive, rows: ScoreFeatures) -> Floats:
    """The model at each row. Inputs are added in a fixed order, so batches do not matter."""
    below, way = rows.between_knots
    rises = np.diff(model.effects, axis=1)
    total = np.full(len(rows.inputs), model.constant)
    for j in np.flatnonzero(model.effects.any(axis=1)):
        rise = rises[j].take(below[j], mode="clip")
        total += model.effects[j].take(below[j], mode="clip") + rise * way[j]
    return total


def flat(constant: float, rows: ScoreFeatures) -> Additive:
    """The model that is the same at every row."""
    return Additive(float(constant), np.zeros((rows.inputs.shape[1], len(KNOTS))))


def make_basis(rows: ScoreFeatures, groups: Ints | None = None) -> AdditiveBasis:
    """A straight part for each input that varies, and curved parts if it has many values."""
    distinct = 1 + np.count_nonzero(np.diff(np.sort(rows.inputs, axis=0), axis=0), axis=0)
    derived_input = np.arange(len(distinct)) >= rows.n_terms
    curved = distinct > 2
    if np.count_nonzero(curved) > _MAX_CURVED_TERMS:
        curved &= derived_input
    straight = np.flatnonzero(distinct > 1)
    owner = np.concatenate([straight, np.repeat(np.flatnonzero(curved), _CURVED_PARTS)])
    part = np.concatenate([0 * straight, np.tile(np.arange(_CURVED_PARTS) + 1, curved.sum())])
    below, way = (array[owner] for array in rows.between_knots)
    below += len(KNOTS) * part[:, None]
    values = _LINES.take(below) * (1 - way) + _LINES.take(below + 1) * way
    means = values.mean(axis=1, keepdims=True)
    family = 2 * derived_input[owner] + (part > 0)
    return AdditiveBasis(rows, groups, (values - means).T, _LINES[part] - means, owner, family)


def fit_additive(
    basis: AdditiveBasis,
    respond: Callable[[Floats], Floats],
    priors: Priors,
    *,
    guide: Floats | None = None,
    budget: float = np.inf,
) -> AdditiveFit:
    """Regress `respond(fitted values)`, of about unit size, with at most `budget` parameters.

    The response may depend on the fit, as in a generalised linear model. `guide` is a table of
    effects that the fit starts from; its slope is shrunk towards 1.
    """
    n = len(basis.matrix)
    guide = flat(0, basis.rows).effects if guide is None else guide
    offset = evaluate(Additive(0.0, guide), basis.rows)
    mean_offset = offset.mean()
    offset -= mean_offset
    design = np.column_stack([basis.matrix, offset, np.ones(n)])
    # A group weighs as one row, since its rows may say no more than one does.
    weights = np.ones(n) if basis.groups is None else 1 / np.bincount(basis.groups)[basis.groups]
    ridge = _WeightedRidge(design, weights, priors.least_noise)
    n_terms = max(np.count_nonzero(basis.family == 0), 1)
    expected = (np.array(priors[:4]) / [n_terms, n_terms, 1, 1])[basis.family]
    variances = np.append(expected * priors.start, [priors.guide, priors.constant])
    fitted = offset
    for _ in range(_ITERATIONS):
        response = respond(fitted) - offset
        solution = ridge.solve(response, variances)
        fitted = offset + design @ solution.coef
        variances[:-2] = _updated_variances(basis, solution, expected)
        variances[-2] = priors.guide / solution.noise
    variances[:-2] *= 1e-6 + expit(
        ridge.evidence(response, variances, solution.noise) - priors.log_odds_against
    )
    solution = ridge.solve(response, variances)
    while solution.used.sum() > max(budget, 1.001):
        variances[:-1] /= 2
        solution = ridge.solve(response, variances)
    slope, constant = solution.coef[-2:]
    effects = (1 + slope) * guide
    np.add.at(effects, basis.owner, solution.coef[:-2, None] * basis.lines)
    model = Additive(float(constant - (1 + slope) * mean_offset), effects)
    held_out = offset + ridge.held_out(response, variances, solution, basis.groups)
    return AdditiveFit(model, held_out, float(solution.used.sum()))


class _RidgeSolution(NamedTuple):
    coef: Floats
    used: Floats  # each coefficient's effective degrees of freedom
    noise: float
    root: Floats  # R with RᵀR the inverse of the penalised Gram matrix


class _WeightedRidge:
    def __init__(self, design: Floats, weights: Floats, least_noise: float) -> None:
        self.design, self.weights, self.least_noise = design, weights, least_noise
        self.weighted = design.T * weights
        self.gram = self.weighted @ design

    def solve(self, response: Floats, variances: Floats) -> _RidgeSolution:
        root = lapack.dtrtri(self._factor(variances), lower=1, overwrite_c=1)[0]
        coef = root.T @ (root @ (self.weighted @ response))
        used = np.maximum(1 - np.square(root).sum(axis=0) / variances, 0)
        squares = self.weights @ np.square(response - self.design @ coef)
        noise = (squares + 0.5) / (max(self.weights.sum() - used.sum(), 0) + 1)
        return _RidgeSolution(coef, used, max(float(noise), self.least_noise), root)

    def evidence(self, response: Floats, variances: Floats, noise: float) -> float:
        """The log Bayes factor of the model against its last two coefficients alone."""
        # Reversed, so that the factor's leading block is the smaller model's.
        factor = np.linalg.cholesky((self.gram + np.diag(1 / variances))[::-1, ::-1])
        parts = lapack.dtrtrs(factor, (self.weighted @ response)[::-1], lower=1)[0]
        costs = np.log(np.square(np.diag(factor)) * variances[::-1])
        return float((np.square(parts) / noise - costs)[2:].sum() / 2)

    def _factor(self, variances: Floats) -> Floats:
        return lapack.dpotrf(self.gram + np.diag(1 / variances), lower=1, clean=1)[0]

    def held_out(
        self, response: Floats, variances: Floats, solution: _RidgeSolution, groups: Ints | None
    ) -> Floats:
        """Fitted values without each row, in closed form, or without each fold of groups."""
        if groups is None:
            leverage = self.weights * np.square(self.design @ solution.root.T).sum(axis=1)
            residuals = response - self.design @ solution.coef
            return response - residuals / np.maximum(1 - leverage, 1e-3)
        fitted = np.zeros(len(response))
        for fold in range(_GROUP_FOLDS):
            out = groups % _GROUP_FOLDS == fold
            gram = self.gram - self.weighted[:, out] @ self.design[out] + np.diag(1 / variances)
            coef = np.linalg.solve(gram, self.weighted[:, ~out] @ response[~out])
            fitted[out] = self.design[out] @ coef
        return fitted


def _updated_variances(basis: AdditiveBasis, solution: _RidgeSolution, variances: Floats) -> Floats:
    """MacKay's update, variance = Σ coef² / Σ used, for each family and then for each input."""
    squares, used = np.square(solution.coef[:-2]) / solution.noise, solution.used[:-2]
    for blocks, rows in (
        (basis.family, _FAMILY_ROWS),
        (basis.owner * 4 + basis.family, _INPUT_ROWS),
    ):
        variances = (np.bincount(blocks, squares)[blocks] + rows * variances) / (
            np.bincount(blocks, used)[blocks] + rows
        )
    return np.clip(variances, 1e-9, 1e3)


def _lines() -> Floats:
    """The straight line, then the leading components of a Matérn process less its trend."""
    root_density = np.exp(-np.square(KNOTS) / 6)
    root_density /= np.linalg.norm(root_density)
    apart = np.abs(KNOTS[:, None] - KNOTS)
    kernel = (1 + apart) * np.exp(-apart) * np.outer(root_density, root_density)
    trend = np.linalg.qr(np.column_stack([root_density, root_density * KNOTS]))[0]
    off_trend = np.eye(len(KNOTS)) - trend @ trend.T
    sizes, shapes = np.linalg.eigh(off_trend @ kernel @ off_trend)
    sizes, shapes = sizes[-_CURVED_PARTS:], shapes[:, -_CURVED_PARTS:]
    return np.vstack([KNOTS, (shapes * np.sqrt(sizes / sizes.sum())).T / root_density])


_LINES = _lines()
