"""The score's distribution in format 1: location, scale and shape, and a classifier's ratio."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from msgspec import field
from scipy.special import ndtri

from fedquantile.arrays import Floats
from fedquantile.conformal.predictors.smooth import predict_additive
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.messages.conformal import (
    DISTANCE,
    KNOTS,
    MAX_DERIVED,
    Additive,
    LocationScale,
)
from fedquantile.study.column import Column
from fedquantile.tables.design import Design, standardise
from fedquantile.tables.table import Table

_MAX_LOG_SCALE = 4.0
_MAX_LOG_RATIO_IN_X = 1.0
_MAX_NORMAL_SCORE = 2.5


class ScoreInputs(Message, kw_only=True, tag=True):
    """The standardisation of the terms of `columns`, then of the `derived` inputs."""

    columns: tuple[Column, ...]
    derived: tuple[str, ...] = field(name="hints")
    centre: Floats
    spread: Floats  # zero for an input that is not used

    def __post_init__(self) -> None:
        size = len(Design(self.columns).terms) + len(self.derived)
        self.expect("centre", (size,))
        require(bool((self.expect("spread", (size,)) >= 0).all()), "a spread is negative")
        require(
            len(self.derived) <= MAX_DERIVED and self.derived[-1:] == (DISTANCE,),
            "wrong derived inputs",
        )

    @property
    def n_terms(self) -> int:
        return len(self.centre) - len(self.derived)

    def score_inputs(self, table: Table, derived: Mapping[str, Floats]) -> Floats:
        """(rows, inputs), clipped. An empty cell, or an unseen level, becomes the centre."""
        given = [derived[name] for name in self.derived[:-1]]
        values = np.vstack([Design(self.columns).encode(table).T, *given, np.zeros(table.n_rows)])
        standardise(values[:-1].T, self.centre[:-1], self.spread[:-1], KNOTS[-1])
        values[np.isnan(values)] = 0
        for term in values[: self.n_terms]:
            values[-1] += np.abs(term)
        values[-1] /= max(self.n_terms, 1)
        standardise(values[-1:].T, self.centre[-1:], self.spread[-1:], KNOTS[-1])
        return values.T


class AveragedSources(Message, tag=True):
    """A location, a log scale and a shape, at rows whose `inputs` are those of `ScoreInputs`."""

    model: LocationScale
    reads_table: ClassVar[bool] = True

    def quantiles(self, rows: Any, probabilities: Floats) -> Floats:
        model, shape, z = self.model, self.model.shape, ndtri(probabilities)
        skew = shape.skew if abs(shape.skew) >= 1e-9 else 1e-9
        tails = np.exp(shape.tail * z**2 / 2)
        law = shape.centre + shape.spread * np.expm1(skew * z) / skew * tails
        logs, usual = predict_additive(model.log_scale, rows.inputs.T), model.log_scale.constant
        scale = np.exp(np.clip(logs, usual - _MAX_LOG_SCALE, usual + _MAX_LOG_SCALE))
        return (predict_additive(model.location, rows.inputs.T) + law[:, None] * scale).T


class ClassifierRatio(Message, tag=True):
    """log r = a bounded additive part in x + Σ_k (a_k + b_k · u) · He_k(normal score).

    u is the first derived input.
    The normal score is that of s under the mixture, and He_1 to He_3 are Hermite polynomials.
    """

    in_x: Additive
    coef: Floats  # (2, 3): the a and the b

    def __post_init__(self) -> None:
        self.expect("coef", (2, 3))

    def log_ratio(self, rows: Any, scores: Floats, probabilities: Floats) -> Floats:
        in_x = np.clip(
            predict_additive(self.in_x, rows.inputs.T), -_MAX_LOG_RATIO_IN_X, _MAX_LOG_RATIO_IN_X
        )
        constant, slope = (self.coef[:, None] * _hermite(probabilities)).sum(axis=2)
        return (in_x + constant[:, None] + slope[:, None] * rows.inputs[:, rows.n_terms]).T


def _hermite(probabilities: Floats) -> Floats:
    z = np.clip(ndtri(probabilities), -_MAX_NORMAL_SCORE, _MAX_NORMAL_SCORE)
    return np.column_stack([z, (z * z - 1) / np.sqrt(2), z * (z * z - 3) / np.sqrt(6)])
