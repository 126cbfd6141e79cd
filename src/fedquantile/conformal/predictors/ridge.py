"""A ridge regression on features that are settled before the calibration rows are seen.

Given that `Prior` it treats all rows alike, so that each can both fit and calibrate.
"""

import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.predictors.fixed_point import GRID, on_grid, precise_product
from fedquantile.conformal.predictors.losses import forward, inverse, stretch
from fedquantile.conformal.predictors.site_models import (
    predict_model,
    predict_models,
    predict_scale,
)
from fedquantile.conformal.predictors.sources import MOST_SOURCES, SourceModel
from fedquantile.conformal.predictors.terms import Terms
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.messages.conformal import MAX_SKEW
from fedquantile.disclosure.messages.models import Link, Smooth, Trees, check_model, expect_within
from fedquantile.tables.rows import Predictions, Rows
from fedquantile.tables.table import Table

MOST_DIRECT_TERMS = 100  # with more, only the site's own models read the columns
_TERM_REACH = 5.0  # in spreads
_SCALE_REACH = 2.5  # of its logarithm
_COMPRESSION = 10.0  # in mean absolute errors
USERS_REACH = 10.0  # of a user's prediction, in the outcome's spreads
_BLUR = 0.05
_LARGEST = 1e45


class Features(NamedTuple):
    """Rows as the regression sees them."""

    offset: Floats  # the prior's prediction, on the link's scale
    steps: Floats  # (features, rows) in steps of the grid; the first is the constant
    scale: Floats  # of the errors, about 1

    def take(self, rows: Ints | Bools | slice) -> "Features":
        return Features(self.offset[rows], self.steps[:, rows], self.scale[rows])

    def joined(self, more: "Features") -> "Features":
        return Features(*(np.concatenate(pair, axis=-1) for pair in zip(self, more, strict=True)))


class SourceValues(NamedTuple):
    """What the sources say of some rows."""

    mean: Floats
    contrasts: Floats  # (sources + 1, rows): each source less the mean, then trees less curves
    log_scale: Floats

    def take(self, rows: slice) -> "SourceValues":
        return SourceValues(self.mean[rows], self.contrasts[:, rows], self.log_scale[rows])

    def with_users(self, values: Floats, weight: float) -> "SourceValues":
        """With a user's model in the mean, and its difference from the sources as a contrast."""
        apart = values - self.mean
        contrasts = np.vstack([self.contrasts, apart * (weight < 1)])
        return SourceValues(self.mean + weight * apart, contrasts, self.log_scale)


def averaged(values: Iterable[tuple[Floats, Floats]], weights: Floats, rows: int) -> SourceValues:
    """From each source's `location_and_scale`."""
    mean, family, logs = np.zeros((3, rows))
    contrasts = np.empty((len(weights) + 1, rows))
    for j, (models, log_scale) in enumerate(values):
        contrasts[j] = (models[0] + models[-1]) / 2
        mean += weights[j] * contrasts[j]
        family += weights[j] * (models[-1] - models[0])
        logs += weights[j] * log_scale
    contrasts[:-1] -= mean
    contrasts[-1] = family
    return SourceValues(mean, contrasts, logs)


class Prior(Message, kw_only=True):
    """All that is settled before the calibration rows are seen."""

    terms: Terms
    link: Link
    sources: tuple[SourceModel, ...]
    weights: Floats
    slope: float  # on the sources' mean
    level: float
    smooth: Smooth | None  # the target's own models, of what the sources leave
    trees: Trees | None
    scale_slope: float  # on the sources' log scale
    scale_level: float
    scale: Smooth | None
    gaps: Floats  # the variance that each term adds if its cell is empty
    size: float  # the mean absolute error to expect, at a scale of 1
    precision: Floats  # of each feature's coefficient, over that of the errors
    skew: float  # of the errors, as Tukey's g
    detail: Smooth | None = None  # added to each own model, where a band of rows was off
    scale_detail: Smooth | None = None
    users_weight: float | None = None  # of a user's model, beside the sources

    def __post_init__(self) -> None:
        size, count = self.terms.size, len(self.sources)
        require(count <= MOST_SOURCES, "it has too many sources")
        for source in self.sources:
            regression = source.outcome is None or source.outcome.link is not None
            fits = regression and (source.positions < len(self.terms.centre)).all()
            require(bool(fits), "a source's models do not match the columns")
        expect_within(self, "weights", (count,), 1)
        for model in self.own:
            check_model(model, "site's own", size + 1, 1)
        check_model(self.detail, "detail", size + 1, 1)
        for scale in (self.scale, self.scale_detail):
            check_model(scale, "scale", size + 2, 1)
        features = 1 + direct_terms(self.terms) + len(self.own) + self.borrowed_features
        for name, length in (("gaps", len(self.terms.centre)), ("precision", features)):
            require(bool((self.expect(name, (length,)) >= 0).all()), f"{name} is negative")
        numbers = (
            self.slope,
            self.level,
            self.scale_slope,
            self.scale_level,
            self.users_weight or 0,
        )
        valid = all(abs(number) < 1e7 for number in numbers) and abs(self.skew) <= MAX_SKEW
        require(valid and 1e-30 < self.size < 1e30, "a bad prior")

    @property
    def own(self) -> list[Smooth | Trees]:
        return [model for model in (self.smooth, self.trees) if model is not None]

    @property
    def borrowed_features(self) -> int:
        """The last features: the mean of the sources and any user's model, and their contrasts."""
        users = self.users_weight is not None
        return len(self.sources) + 2 + users if self.sources or users else 0

    def features(self, table: Table, users: Predictions | None = None) -> Features:
        """A row's features have the same bits alone and in any batch."""
        X = self.terms.encode(table)
        values = (source.location_and_scale(X, self.link) for source in self.sources)
        said = averaged(values, self.weights, table.n_rows)
        if users is not None and self.users_weight is not None:
            said = said.with_users(forward(self.link, users.values, USERS_REACH), self.users_weight)
        own = self._own_values(X, said)
        logs = self.scale_level + self.scale_slope * said.log_scale
        for scale in filter(None, (self.scale, self.scale_detail)):
            logs += predict_scale(scale, self.terms.filled(X), self._offset(said, own))
        return self.assemble(X, said, own, logs)

    def offset_of(self, X: Floats, said: SourceValues) -> Floats:
        return self._offset(said, self._own_values(X, said))

    def _own_values(self, X: Floats, said: SourceValues) -> list[Floats]:
        if not self.own:
            return []
        inputs = np.vstack([self.terms.filled(X), said.mean])
        detail = predict_model(self.detail, inputs)[0] if self.detail else 0.0
        values = predict_models(self.own, inputs, self.terms.unflagged(X))
        return [one[0] + detail for one in values]

    def _offset(self, said: SourceValues, own: Sequence[Floats]) -> Floats:
        offset = self.level + self.slope * said.mean
        for values in own:
            offset += values / len(own)
        return offset

    def assemble(
        self, X: Floats, said: SourceValues, own: Sequence[Floats], logs: Floats
    ) -> Features:
        """The features, given the values of the site's own models and the log scale."""
        borrowed = [said.mean, *said.contrasts] if self.borrowed_features else []
        terms = self.terms.standard(self.terms.filled(X), _TERM_REACH)[: direct_terms(self.terms)]
        steps = on_grid(np.vstack([np.ones(X.shape[1]), terms, *own, *borrowed]))
        variance = np.exp(2 * np.clip(logs, -_SCALE_REACH, _SCALE_REACH))
        for j in np.flatnonzero(self.gaps):
            variance += self.gaps[j] * np.isnan(X[j])
        return Features(self._offset(said, own), steps, np.sqrt(variance))

    def residuals(self, rows: Features, y: Floats) -> Floats:
        """What is fitted. Far ones are compressed, so that an outlier cannot ruin the fit."""
        residuals = forward(self.link, y, np.inf) - rows.offset
        reach, size = _COMPRESSION * self.size, np.abs(residuals)
        far = reach * (1 + np.log(np.maximum(size, reach) / reach))
        compressed: Floats = np.sign(residuals) * np.minimum(size, far)
        return compressed

    def outcomes(self, rows: Features, residuals: Floats) -> Floats:
        """The inverse of `residuals`, for (..., rows) of them."""
        reach, size = _COMPRESSION * self.size, np.abs(residuals)
        if (beyond := size > reach).any():
            with np.errstate(over="ignore"):
                far = reach * np.exp(size / reach - 1)
            residuals = np.where(beyond, np.copysign(far, residuals), residuals)
        return inverse(self.link, rows.offset + residuals)


def direct_terms(terms: Terms) -> int:
    """How many of the features are the terms themselves."""
    return terms.size if terms.size <= MOST_DIRECT_TERMS else 0


class RidgeFit(NamedTuple):
    """With f a row's features over its scale, its leverage is |root · f|²."""

    coefficients: Floats
    root: Floats
    whitened: Floats  # (features, rows): root · f
    errors: Floats  # over the rows' scales

    @property
    def variances(self) -> Floats:
        """Of each row's residual, over that of its error: one less its leverage."""
        variances: Floats = np.maximum(1 - np.square(self.whitened).sum(axis=0), 1e-12)
        return variances

    def held_out(self, folds: Bools | None = None) -> Floats:
        """The errors of fits without each row, or without its fold."""
        if folds is None:
            return self.errors / self.variances
        errors = self.errors.copy()
        for fold in folds:
            part = self.whitened[:, fold]
            left = (1 + 1e-12) * np.eye(len(part)) - part @ part.T
            errors[fold] += np.linalg.solve(left, part @ errors[fold]) @ part
        return errors


def fit_ridge(rows: Features, residuals: Floats, precision: Floats, first: int = 0) -> RidgeFit:
    """The rows before the `first` get their errors, but do not enter the fit."""
    design, values = rows.steps / GRID / rows.scale, residuals / rows.scale
    # By QR, since the normal equations would lose digits on which tied rows depend.
    upper = np.linalg.qr(np.vstack([design.T[first:], np.diag(np.sqrt(precision))]), mode="r")
    root = np.linalg.inv(upper).T
    whitened = root @ design
    projected = whitened[:, first:] @ values[first:]
    errors = values - projected @ whitened
    whitened[:, :first] = 0
    return RidgeFit(projected @ root, root, whitened, errors)


class Ridge(Message, tag=True):
    """A fitted regression, without its rows."""

    prior: Prior
    coefficients: Floats
    root: Floats  # blurred, so that it overstates every leverage a little
    noise: float  # the mean absolute error at a scale of 1

    def __post_init__(self) -> None:
        size = len(self.prior.precision)
        expect_within(self, "coefficients", (size,), 1e15)
        expect_within(self, "root", (size, size), 1e15)
        require(1e-15 < self.noise < 1e15, "the noise is out of range")

    def at(self, rows: Rows) -> "RidgeAtRows":
        return self.at_features(self.prior.features(rows.table, rows.predictions))

    def at_features(self, rows: Features, base: Floats | float = 0.0) -> "RidgeAtRows":
        """With a `base`, the regression is of the outcome less that."""
        fitted = precise_product(self.coefficients[None], rows.steps)[0]
        return RidgeAtRows(
            self, rows, fitted, rows.scale * np.sqrt(inflation(self.root, rows)), base
        )


class RidgeAtRows(NamedTuple):
    """The regression at some rows: it maps their outcomes to studentised residuals, t."""

    ridge: Ridge
    rows: Features
    fitted: Floats
    unit: Floats  # the residual at t = 1
    base: Floats | float

    @property
    def predictions(self) -> Predictions:
        """The outcome at t = 0, and the error to expect."""
        point = np.clip(self.outcomes(0.0), -_LARGEST, _LARGEST)
        error = self.ridge.noise * self.rows.scale * stretch(self.ridge.prior.link, point)
        return Predictions(point, error)

    def studentised(self, y: Floats) -> Floats:
        return (self.ridge.prior.residuals(self.rows, y - self.base) - self.fitted) / self.unit

    def outcomes(self, t: Floats | float) -> Floats:
        """For (..., rows) values of t."""
        return self.base + self.ridge.prior.outcomes(self.rows, self.fitted + t * self.unit)

    def outward(self, t: Floats) -> Floats:
        """The outcomes at (..., 2, rows) limits, moved out by more than rounding can move them in.

        A new row that ties with a calibration row is then covered, on any processor.
        """
        sides, link = np.array([[-1.0], [1.0]]), self.ridge.prior.link
        slack = (
            1e-8 * (np.abs(t) + self.ridge.noise) + 1e-12 * (1 + np.abs(self.fitted)) / self.unit
        )
        y = self.outcomes(t + sides * slack)
        reach = np.abs(y) + np.abs(self.base) + (0 if link.bend else abs(link.centre))
        moved: Floats = y + sides * 1e-14 * np.where(np.isinf(y), 0, reach)
        return moved


def make_ridge(prior: Prior, fit: RidgeFit) -> Ridge:
    sizes = np.abs(fit.errors / np.sqrt(fit.variances))
    noise = float(np.clip(sizes.mean() if len(sizes) > 1 else prior.size, 1e-14, 1e14))
    return Ridge(prior, fit.coefficients, _blurred_root(fit), noise)


def inflation(root: Floats, rows: Features) -> Floats:
    """The variance of a new row's residual, over that of its error."""
    total = np.zeros(len(rows.scale))
    for values in precise_product(root, rows.steps):
        total += values * values
    return 1 + total / np.square(rows.scale)


def _blurred_root(fit: RidgeFit) -> Floats:
    """The features' exact cross-products could give a row away. The noise is seeded by the rows."""
    size = len(fit.root)
    rng = np.random.default_rng(zlib.crc32(np.argsort(fit.errors, kind="stable").tobytes()))
    mixing = np.eye(size) + _BLUR * rng.normal(size=(size, size)) / np.sqrt(size)
    blurred: Floats = mixing @ fit.root * (1.001 / np.linalg.svd(mixing, compute_uv=False)[-1])
    return blurred
