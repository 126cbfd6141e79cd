"""The conformal part of a summary: a small model of the site's scores given its columns."""

from collections.abc import Sequence

import numpy as np
from msgspec import field

from fedquantile.arrays import Floats
from fedquantile.disclosure.message import Message, require
from fedquantile.study.column import Column
from fedquantile.tables.design import Design

# An input's effect is a broken line through these points, in spreads from its mean; flat beyond.
KNOTS = np.linspace(-3.0, 3.0, 13)
MAX_DERIVED = 4
DISTANCE = "distance"  # the last derived input: of a row from the middle of its site's
MAX_SKEW = 1.5
MAX_TAIL = 0.5


class Additive(Message):
    """A constant plus one broken line for each input."""

    constant: float
    effects: Floats  # (inputs, knots)

    def __post_init__(self) -> None:
        self.expect("effects", (None, len(KNOTS)))
        require(abs(self.constant) < 1e100, "a constant is out of range")


class Shape(Message):
    """Tukey's g-and-h law: centre + spread · (e^{gz} − 1)/g · e^{hz²/2} of a standard normal z."""

    centre: float
    spread: float
    skew: float
    tail: float

    def __post_init__(self) -> None:
        valid = abs(self.centre) < 1e6 and 0 <= self.spread < 1e6
        valid = valid and abs(self.skew) <= MAX_SKEW and 0 <= self.tail <= MAX_TAIL
        require(valid, "the shape of the scores is out of range")


class LocationScale(Message):
    """score = location(inputs) + exp(log_scale(inputs)) · a draw from `shape`."""

    location: Additive
    log_scale: Additive
    shape: Shape

    def __post_init__(self) -> None:
        same = self.location.effects.shape == self.log_scale.effects.shape
        require(same, "the location and the scale have different inputs")
        bounded = np.abs(self.log_scale.effects).max(initial=0) < 100
        require(bool(bounded) and abs(self.log_scale.constant) < 230, "the scale is out of range")


class ConformalPart(Message, kw_only=True):
    """The inputs are the summary's terms, then those `derived` from the predictions."""

    score: str
    derived: tuple[str, ...] = field(name="hints")
    centre: Floats  # of each input
    spread: Floats
    model: LocationScale
    size: float  # the mean absolute score, its extremes pulled in
    skill: float  # the rank correlation of predictions and outcomes
    parameters: float  # the effective degrees of freedom of the whole model
    fewest_rows: int

    def __post_init__(self) -> None:
        inputs = len(self.model.location.effects)
        self.expect("centre", (inputs,))
        require(bool((self.expect("spread", (inputs,)) >= 0).all()), "a spread is negative")
        require(
            len(set(self.derived)) == len(self.derived) <= MAX_DERIVED,
            "the derived inputs are not valid",
        )
        require(all(0 < len(name) <= 200 for name in (self.score, *self.derived)), "a bad name")
        valid = 0 <= self.size < 1e100 and abs(self.skill) <= 1 and 0 <= self.parameters < 1e12
        require(valid and self.fewest_rows >= 1, "a figure of the conformal part is out of range")

    def check(self, columns: Sequence[Column]) -> None:
        inputs = len(Design(columns).terms) + len(self.derived)
        require(len(self.centre) == inputs, "the conformal part does not match the columns")
