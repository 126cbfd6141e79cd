"""The fixed function of a row on which a `Layer` is fitted: its features, offset and scale."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.predictors.fixed_point import on_grid
from fedquantile.conformal.predictors.link import forward, inverse
from fedquantile.conformal.predictors.site_models import predict_models, predict_scale
from fedquantile.conformal.predictors.sources import MOST_SOURCES, SourceModel
from fedquantile.conformal.predictors.terms import Terms, encoded
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.messages.conformal import MAX_SKEW
from fedquantile.disclosure.messages.models import Link, Smooth, Trees, check_model, expect_within
from fedquantile.tables.table import Table

MOST_LAYER_TERMS = 100  # with more, only the site's own models read the columns
_TERM_REACH = 5.0  # in spreads
_SCALE_REACH = 2.5  # of its logarithm
_COMPRESSION = 10.0  # in mean absolute errors


class Features(NamedTuple):
    """Rows as the layer sees them."""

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
        check_model(self.scale, "scale", size + 2, 1)
        features = 1 + layer_terms(self.terms) + len(self.own) + (count + 2 if count else 0)
        for name, length in (("gaps", len(self.terms.centre)), ("precision", features)):
            require(bool((self.expect(name, (length,)) >= 0).all()), f"{name} is negative")
        numbers = (self.slope, self.level, self.scale_slope, self.scale_level)
        valid = all(abs(number) < 1e7 for number in numbers) and abs(self.skew) <= MAX_SKEW
        require(valid and 1e-30 < self.size < 1e30, "a bad prior")

    @property
    def own(self) -> list[Smooth | Trees]:
        return [model for model in (self.smooth, self.trees) if model is not None]

    def features(self, table: Table) -> Features:
        """A row's features have the same bits alone and in any batch."""
        X = encoded(table, self.terms.columns)
        values = (source.location_and_scale(X, self.link) for source in self.sources)
        said = averaged(values, self.weights, table.n_rows)
        own = self._own_values(X, said)
        logs = self.scale_level + self.scale_slope * said.log_scale
        if self.scale is not None:
            logs += predict_scale(self.scale, self.terms.filled(X), self._offset(said, own))
        return self.assemble(X, said, own, logs)

    def offset_of(self, X: Floats, said: SourceValues) -> Floats:
        return self._offset(said, self._own_values(X, said))

    def _own_values(self, X: Floats, said: SourceValues) -> list[Floats]:
        if not self.own:
            return []
        inputs = np.vstack([self.terms.filled(X), said.mean])
        return [one[0] for one in predict_models(self.own, inputs, self.terms.unflagged(X))]

    def _offset(self, said: SourceValues, own: Sequence[Floats]) -> Floats:
        offset = self.level + self.slope * said.mean
        for values in own:
            offset += values / len(own)
        return offset

    def assemble(
        self, X: Floats, said: SourceValues, own: Sequence[Floats], logs: Floats
    ) -> Features:
        """The features, given the values of the site's own models and the log scale."""
        borrowed = [said.mean, *said.contrasts] if self.sources else []
        terms = self.terms.standard(self.terms.filled(X), _TERM_REACH)[: layer_terms(self.terms)]
        steps = on_grid(np.vstack([np.ones(X.shape[1]), terms, *own, *borrowed]))
        variance = np.exp(2 * np.clip(logs, -_SCALE_REACH, _SCALE_REACH))
        for j in np.flatnonzero(self.gaps):
            variance += self.gaps[j] * np.isnan(X[j])
        return Features(self._offset(said, own), steps, np.sqrt(variance))

    def residuals(self, rows: Features, y: Floats) -> Floats:
        """What the layer fits. Far ones are compressed, so that an outlier cannot ruin the fit."""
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


def layer_terms(terms: Terms) -> int:
    """How many of the layer's features are the terms themselves."""
    return terms.size if terms.size <= MOST_LAYER_TERMS else 0
