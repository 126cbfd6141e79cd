"""The library's own predictor, as it is saved and evaluated. It holds no rows."""

from dataclasses import dataclass

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.data.study import Column
from fedquantile.data.table import Table
from fedquantile.predictor.fixed_point import row_sums
from fedquantile.predictor.inputs import FilledMatrix, PredictorInputs, matrix_of, remoteness
from fedquantile.predictor.link import backward, stretch
from fedquantile.predictor.losses import log_shares
from fedquantile.predictor.smooth import predict_smooth
from fedquantile.predictor.source_models import SourceModels, source_log_scale, source_scores
from fedquantile.predictor.trees import predict_trees
from fedquantile.release.message import Message, require
from fedquantile.release.messages.models import (
    MAX_COEFFICIENT,
    MAX_OUTPUTS,
    Link,
    Model,
    Smooth,
    Trees,
    check_model,
    expect_within,
)
from fedquantile.release.messages.predictor import FAMILIES

MOST_SOURCES = 20
_MOST_OWN = 8
_CHUNK_ROWS = 2048
_SCALE_REACH = 3.0  # log scales stay this near to the typical one


@dataclass(frozen=True)
class StackOutput:
    """Outcomes (rows,) with the absolute errors to expect, or probabilities (rows, classes)."""

    point: Floats
    scale: Floats | None


@dataclass(frozen=True)
class OutOfFold(StackOutput):
    """The fitting rows' predictions, each from models that did not see its row or group."""

    alone: StackOutput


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


class Stack(Message):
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
        own: list[Model] = [*point.smooth, *point.trees]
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

    @property
    def columns(self) -> tuple[Column, ...]:
        return self.inputs.columns

    @property
    def source_weights(self) -> dict[str, float]:
        """Each source's share of the weight. The rest is the site's own."""
        return {credit.site: credit.share for credit in self.credits}

    @property
    def notes(self) -> dict[str, str]:
        """Why a source has no weight, or how it was used."""
        return {credit.site: credit.note for credit in self.credits if credit.note}

    @property
    def suspect(self) -> tuple[str, ...]:
        """The sources that the user should hear of: noise, other units, unusable columns."""
        return tuple(credit.site for credit in self.credits if credit.suspect)

    def predict(self, table: Table) -> StackOutput:
        """A row's result has the same bits alone and in any batch."""
        rows = table.n_rows
        point = np.empty((rows, self.outputs) if self.link is None else rows)
        scale = None if self.link is None else np.empty(rows)
        for start in range(0, rows, _CHUNK_ROWS):
            chunk = slice(start, start + _CHUNK_ROWS)
            matrix = matrix_of(self.inputs, table.take(chunk) if rows > _CHUNK_ROWS else table)
            point[chunk] = outcomes(point_scores(self.point, matrix.X, self.link), self.link)
            if scale is not None and self.scale is not None and self.link is not None:
                logs = self._log_scale(self.scale, self.link, matrix.X, point[chunk])
                scale[chunk] = widened(self.scale, self.inputs, matrix, logs)
                scale[chunk] *= stretch(self.link, point[chunk])
        return StackOutput(point, scale)

    def _log_scale(self, scale: Scale, link: Link, X: Floats, point: Floats) -> Floats:
        logs = scale.intercept + sources_log_scale(
            self.point.sources, scale.source_weights, X, point, link
        )
        if scale.own is not None:
            logs += predict_smooth(scale.own, np.vstack([X, point]))[0]
        return logs


def point_scores(point: Point, X: Floats, link: Link | None) -> Floats:
    """(outputs, rows): values on the link's scale, or log odds."""
    scores = point.intercept[:, None] + np.zeros(X.shape[1])
    own = [predict_smooth(model, X) for model in point.smooth]
    own += [predict_trees(model, X) for model in point.trees]
    for weight, values in zip(point.weights, own, strict=True):
        scores += weight * values
    for source, weights in zip(point.sources, point.source_weights, strict=True):
        released = source_scores(source, X, link, len(scores))
        for family in np.flatnonzero(weights):
            scores += weights[family] * released[family]
    if point.shape is not None:
        scores += predict_smooth(point.shape, scores)
    return scores


def outcomes(scores: Floats, link: Link | None) -> Floats:
    """Scores as outcomes (rows,), or as probabilities (rows, classes)."""
    return np.exp(log_shares(scores)).T if link is None else backward(link, scores[0])


def sources_log_scale(
    sources: tuple[SourceModels, ...], weights: Floats, X: Floats, point: Floats, link: Link
) -> Floats:
    """The weighted sum of the sources' log scales, on the target's link's scale."""
    total, own = np.zeros(len(point)), np.log(stretch(link, point))
    for j in np.flatnonzero(weights):
        total += weights[j] * (source_log_scale(sources[j], X, point) - own)
    return total


def widened(scale: Scale, inputs: PredictorInputs, matrix: FilledMatrix, logs: Floats) -> Floats:
    """The scale for these log scales, larger where cells were filled in or a row is far out."""
    size = np.exp(np.clip(logs, scale.typical - _SCALE_REACH, scale.typical + _SCALE_REACH))
    added = row_sums(np.where(matrix.empty.T, np.square(scale.gaps), 0.0))
    far = remoteness(inputs, matrix.X) * np.maximum(size, np.exp(scale.typical))
    result: Floats = np.sqrt(size * size + added + far * far)
    return result
