"""A ridge regression on a `Prior`'s features.

Given the prior it treats all rows alike, so that each can both fit and calibrate.
"""

import zlib
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.conformal.predictors.fixed_point import GRID, precise_product
from fedquantile.conformal.predictors.link import stretch
from fedquantile.conformal.predictors.prior import Features, Prior
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.messages.models import expect_within
from fedquantile.tables.rows import Predictions
from fedquantile.tables.table import Table

_BLUR = 0.05
_LARGEST = 1e45


class RidgeFit(NamedTuple):
    """With f a row's features over its scale, its leverage is |root · f|²."""

    coefficients: Floats
    root: Floats
    whitened: Floats  # (features, rows): root · f
    errors: Floats  # over the rows' scales

    @property
    def spare(self) -> Floats:
        """One less each row's leverage."""
        spare: Floats = np.maximum(1 - np.square(self.whitened).sum(axis=0), 1e-12)
        return spare

    def held_out(self, folds: Bools | None = None) -> Floats:
        """The errors of fits without each row, or without its fold."""
        if folds is None:
            return self.errors / self.spare
        errors = self.errors.copy()
        for fold in folds:
            part = self.whitened[:, fold]
            left = (1 + 1e-12) * np.eye(len(part)) - part @ part.T
            errors[fold] += np.linalg.solve(left, part @ errors[fold]) @ part
        return errors


def fit_ridge(rows: Features, residuals: Floats, precision: Floats) -> RidgeFit:
    design, values = rows.steps / GRID / rows.scale, residuals / rows.scale
    # By QR, since the normal equations would lose digits on which tied rows depend.
    upper = np.linalg.qr(np.vstack([design.T, np.diag(np.sqrt(precision))]), mode="r")
    root = np.linalg.inv(upper).T
    whitened = root @ design
    pull = whitened @ values
    return RidgeFit(pull @ root, root, whitened, values - pull @ whitened)


class Layer(Message):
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

    def at(self, table: Table, base: Floats | float = 0.0) -> "Placed":
        """The regression at these rows. It is of the outcome less `base`."""
        return self.placed(self.prior.features(table), base)

    def placed(self, rows: Features, base: Floats | float = 0.0) -> "Placed":
        fitted = precise_product(self.coefficients[None], rows.steps)[0]
        return Placed(self, rows, fitted, rows.scale * np.sqrt(inflation(self.root, rows)), base)


class Placed(NamedTuple):
    """A layer at some rows: the map between their outcomes and their studentised residuals, t."""

    layer: Layer
    rows: Features
    fitted: Floats
    unit: Floats  # the residual at t = 1
    base: Floats | float

    @property
    def predictions(self) -> Predictions:
        """The outcome at t = 0, and the error to expect."""
        point = np.clip(self.outcomes(0.0), -_LARGEST, _LARGEST)
        error = self.layer.noise * self.rows.scale * stretch(self.layer.prior.link, point)
        return Predictions(point, error)

    def studentised(self, y: Floats) -> Floats:
        return (self.layer.prior.residuals(self.rows, y - self.base) - self.fitted) / self.unit

    def outcomes(self, t: Floats | float) -> Floats:
        """For (..., rows) values of t."""
        return self.base + self.layer.prior.outcomes(self.rows, self.fitted + t * self.unit)

    def outward(self, t: Floats) -> Floats:
        """The outcomes at (..., 2, rows) limits, moved out by more than rounding can move them in.

        A new row that ties with a calibration row is then covered, on any processor.
        """
        sides, link = np.array([[-1.0], [1.0]]), self.layer.prior.link
        slack = (
            1e-8 * (np.abs(t) + self.layer.noise) + 1e-12 * (1 + np.abs(self.fitted)) / self.unit
        )
        y = self.outcomes(t + sides * slack)
        reach = np.abs(y) + np.abs(self.base) + (0 if link.bend else abs(link.centre))
        moved: Floats = y + sides * 1e-14 * np.where(np.isinf(y), 0, reach)
        return moved


def make_layer(prior: Prior, fit: RidgeFit) -> Layer:
    noise = float(np.clip(np.abs(fit.errors / np.sqrt(fit.spare)).mean(), 1e-14, 1e14))
    return Layer(prior, fit.coefficients, _blurred_root(fit), noise)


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
