"""The library's own predictor in format 1: a stack of the target's and the sources' models."""

from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.predictors.fixed_point import on_grid, product, row_sums
from fedquantile.conformal.predictors.losses import backward, log_shares, stretch
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.messages.models import (
    MAX_COEFFICIENT,
    MAX_INPUTS,
    MAX_OUTPUTS,
    LentModel,
    Link,
    Smooth,
    Trees,
    check_model,
    expect_positions,
    expect_within,
)
from fedquantile.disclosure.messages.predictor import FAMILIES
from fedquantile.legacy.source_models import (
    SourceModels,
    scores_of,
    source_log_scale,
    source_scores,
)
from fedquantile.study.column import Column
from fedquantile.tables.design import Design
from fedquantile.tables.rows import Predicted, Predictions, Rows
from fedquantile.tables.table import Table

MOST_SOURCES = 20
_MOST_OWN = 8
_MOST_TERMS = MAX_INPUTS // 2 - 1
_SCALE_REACH = 3.0  # log scales stay this near to the typical one
_LARGEST = 1e45
_FAR = 5.0  # in spreads from the mean


class PredictorInputs(Message):
    """The target's terms, followed by a flag for each term in `flagged`, set where it is empty.

    An empty cell or unknown level gets its linear prediction from the row's other columns.
    """

    columns: tuple[Column, ...]
    mean: Floats
    spread: Floats
    regression: Floats | None  # of each standardised term on the other columns' terms
    flagged: Ints

    def __post_init__(self) -> None:
        size = len(Design(self.columns).terms)
        require(size <= _MOST_TERMS, f"the predictor has more than {_MOST_TERMS} terms")
        expect_within(self, "mean", (size,), _LARGEST * 2)
        require(bool((self.expect("spread", (size,)) > 1e-150).all()), "a spread is not positive")
        if self.regression is not None:
            expect_within(self, "regression", (size, size), 1e3)
        expect_positions(self, "flagged", size, size)

    @property
    def size(self) -> int:
        return len(self.mean) + len(self.flagged)


class FilledMatrix(NamedTuple):
    X: Floats  # (terms and flags, rows)
    empty: Bools  # (terms, rows)


def matrix_of(inputs: PredictorInputs, table: Table) -> FilledMatrix:
    X = np.clip(Design(inputs.columns).encode(table).T, -_LARGEST, _LARGEST)
    empty = np.isnan(X)
    if len(rows := np.flatnonzero(empty.any(axis=0))):
        gaps, mean, spread = empty[:, rows], inputs.mean[:, None], inputs.spread[:, None]
        standard = np.where(gaps, 0, (X[:, rows] - mean) / spread)
        if inputs.regression is not None:
            # A row's other gaps stay at their means: no system to solve for each pattern of gaps.
            standard = np.clip(product(inputs.regression, on_grid(standard)), -3, 3)
        X[:, rows] = np.where(gaps, mean + spread * standard, X[:, rows])
    return FilledMatrix(np.vstack([X, empty[inputs.flagged]]) if len(inputs.flagged) else X, empty)


def remoteness(inputs: PredictorInputs, X: Floats) -> Floats:
    """Zero for an ordinary row, and up to 10 for each term that is far outside the fitting rows."""
    distance = np.abs(X[: len(inputs.mean)] - inputs.mean[:, None]) / inputs.spread[:, None]
    excess = np.clip(distance - _FAR, 0, 30) / 3
    return np.sqrt(row_sums(np.square(excess).T))


class Point(Message):
    """A weighted sum of the site's own models and the sources', bent by `shape`."""

    intercept: Floats
    smooth: tuple[Smooth, ...]
    trees: tuple[Trees, ...]
    weights: Floats  # of `smooth`, then of `trees`
    sources: tuple[SourceModels, ...]
    source_weights: Floats  # (sources, families)
    shape: Smooth | None

    def __post_init__(self) -> None:
        outputs = len(self.expect("intercept", (None,)))
        require(0 < outputs <= MAX_OUTPUTS, "the number of outputs is out of range")
        own = len(self.smooth) + len(self.trees)
        require(own <= _MOST_OWN and len(self.sources) <= MOST_SOURCES, "it has too many models")
        expect_within(self, "weights", (own,), MAX_COEFFICIENT)
        expect_within(self, "source_weights", (len(self.sources), len(FAMILIES)), MAX_COEFFICIENT)
        check_model(self.shape, "shape", 1, 1)
        require(self.shape is None or outputs == 1, "only a regression has a shape")


class Scale(Message):
    """The log of the absolute error on the link's scale, from the terms and the prediction."""

    typical: float
    intercept: float
    own: Smooth | None
    source_weights: Floats
    gaps: Floats  # the absolute error that filling in each term's column adds

    def __post_init__(self) -> None:
        require(abs(self.typical) < 50 and abs(self.intercept) < 1e12, "a scale is out of range")
        expect_within(self, "source_weights", (None,), MAX_COEFFICIENT)
        expect_within(self, "gaps", (None,), 1e7)


class Credit(Message):
    """What became of one source."""

    site: str
    share: float
    note: str = ""
    suspect: bool = False

    def __post_init__(self) -> None:
        require(0 <= self.share <= 1.000001, "a source's share is out of range")


class Stack(Message, tag=True):
    """A fitted predictor. A regression has a `link` and a `scale`; a classification has neither."""

    inputs: PredictorInputs
    link: Link | None
    point: Point
    scale: Scale | None
    credits: tuple[Credit, ...] = ()

    def __post_init__(self) -> None:
        point, size, outputs = self.point, self.inputs.size, self.outputs
        require((self.link is None) == (self.scale is None), "a regression needs a link and scale")
        require(self.link is None or outputs == 1, "a regression has one output")
        own: list[LentModel] = [*point.smooth, *point.trees]
        for model in own:
            check_model(model, "site's own", size, outputs)
        for source in point.sources:
            fits = (source.positions < size).all() and (source.classes < outputs).all()
            require(bool(fits), "a source's models do not match the columns or classes")
            require((source.part.link is None) == (self.link is None), "a source has another task")
        if self.scale is not None:
            check_model(self.scale.own, "scale", size + 1, 1)
            sizes = len(self.scale.source_weights), len(self.scale.gaps)
            require(sizes == (len(point.sources), len(self.inputs.mean)), "the scale does not fit")

    @property
    def outputs(self) -> int:
        return len(self.point.intercept)

    def at(self, rows: Rows) -> Predicted:
        """A row's result has the same bits alone and in any batch."""
        matrix = matrix_of(self.inputs, rows.table)
        scores = point_scores(self.point, matrix.X, self.link)
        if self.scale is None or self.link is None:
            return Predicted(Predictions(np.exp(log_shares(scores)).T))
        point = backward(self.link, scores[0])
        logs = self._log_scale(self.scale, self.link, matrix.X, point)
        scale = widened(self.scale, self.inputs, matrix, logs) * stretch(self.link, point)
        return Predicted(Predictions(point, scale))

    def _log_scale(self, scale: Scale, link: Link, X: Floats, point: Floats) -> Floats:
        of_sources, own = np.zeros(len(point)), np.log(stretch(link, point))
        for j in np.flatnonzero(scale.source_weights):
            theirs = source_log_scale(self.point.sources[j], X, point)
            of_sources += scale.source_weights[j] * (theirs - own)
        logs = scale.intercept + of_sources
        if scale.own is not None:
            logs += scores_of(scale.own, np.vstack([X, point]))[0]
        return logs


def point_scores(point: Point, X: Floats, link: Link | None) -> Floats:
    """(outputs, rows): values on the link's scale, or log odds."""
    scores = point.intercept[:, None] + np.zeros(X.shape[1])
    own = [scores_of(model, X) for model in point.smooth]
    own += [scores_of(model, X) for model in point.trees]
    for weight, values in zip(point.weights, own, strict=True):
        scores += weight * values
    for source, weights in zip(point.sources, point.source_weights, strict=True):
        released = source_scores(source, X, link, len(scores))
        for family in np.flatnonzero(weights):
            scores += weights[family] * released[family]
    if point.shape is not None:
        scores += scores_of(point.shape, scores)
    return scores


def widened(scale: Scale, inputs: PredictorInputs, matrix: FilledMatrix, logs: Floats) -> Floats:
    """The scale for these log scales, larger where cells were filled in or a row is far out."""
    size = np.exp(np.clip(logs, scale.typical - _SCALE_REACH, scale.typical + _SCALE_REACH))
    added = row_sums(np.where(matrix.empty.T, np.square(scale.gaps), 0.0))
    far = remoteness(inputs, matrix.X) * np.maximum(size, np.exp(scale.typical))
    result: Floats = np.sqrt(size * size + added + far * far)
    return result
