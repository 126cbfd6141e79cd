"""The messages with which sites train PFCP's two networks. Sites must opt in: `allow_networks`."""

from typing import ClassVar

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.disclosure.message import Message, require
from fedquantile.study.column import Column
from fedquantile.study.limits import MAX_TERMS
from fedquantile.tables.design import Design

GENERATOR_UNITS = 100
RATIO_UNITS = 30
MAX_LOCAL_STEPS = 200
MAX_WEIGHT = 1e4  # far above any trained weight, and safe in single precision


def network_size(inputs: int, units: int) -> int:
    return (inputs + 2) * units + 1


def noise_inputs(n_terms: int) -> int:
    """A generator has as many noise inputs as terms, and at least one."""
    return max(n_terms, 1)


def expect_weights(message: Message, field: str, size: int | None = None) -> int:
    """Check a vector of weights or of their gradients, and return its length."""
    values = message.expect(field, (size,))
    require(bool((np.abs(values) <= MAX_WEIGHT).all()), f"{field} is beyond {MAX_WEIGHT}")
    return len(values)


class Scaling(Message):
    """How every site standardises its terms and scores before they meet a network."""

    columns: tuple[Column, ...]
    centre: Floats
    spread: Floats
    score_centre: float
    score_spread: float

    def __post_init__(self) -> None:
        size = len(Design(self.columns).terms)
        require(size <= MAX_TERMS, f"there are more than the limit of {MAX_TERMS} terms")
        self.expect("centre", (size,))
        require(bool((self.expect("spread", (size,)) >= 0).all()), "a spread is negative")
        valid = abs(self.score_centre) < 1e100 and 0 < self.score_spread < 1e100
        require(valid, "the scores' centre or spread is out of range")


class ProfileRequest(Message):
    """The first round."""

    KIND: ClassVar[str] = "network-profile-request"


class Profile(Message):
    """A site's row count, kind of score, and its own means and spreads."""

    KIND: ClassVar[str] = "network-profile"

    rows: int
    score: str
    scaling: Scaling

    def __post_init__(self) -> None:
        require(1 <= self.rows < 10**12, "the row count is out of range")
        require(0 < len(self.score) <= 200, "the score's name is empty or too long")


class Update(Message):
    """Weights, and a mean gradient: see the messages that hold one."""

    weights: Floats
    gradient: Floats

    def __post_init__(self) -> None:
        expect_weights(self, "gradient", expect_weights(self, "weights"))


class Progress(Message):
    """A network's weights, and the last round's with the gradient of all sites' loss there."""

    weights: Floats
    previous: Update | None = None

    def __post_init__(self) -> None:
        size = None if self.previous is None else len(self.previous.weights)
        expect_weights(self, "weights", size)


class TrainRequest(Message):
    """One round of training. The target trains only the ratio network."""

    KIND: ClassVar[str] = "network-train-request"

    target: str
    scaling: Scaling
    generator: Progress
    ratio: Progress
    local_steps: int  # on the ratio network
    generator_steps: int
    pace: float  # the share of the full learning rates
    decay: float  # of the ratio network's weights
    seed: int
    round: int

    def __post_init__(self) -> None:
        size = len(self.scaling.centre)
        expected = (
            network_size(size + noise_inputs(size), GENERATOR_UNITS),
            network_size(size + 1, RATIO_UNITS),
        )
        found = (len(self.generator.weights), len(self.ratio.weights))
        require(found == expected, "the networks do not match the columns")
        for steps in (self.local_steps, self.generator_steps):
            require(1 <= steps <= MAX_LOCAL_STEPS, "local_steps is out of range")
        require(0 < self.pace <= 1 and 0 <= self.decay <= 1, "pace or decay is out of range")
        require(0 <= self.seed < 2**63 and 1 <= self.round < 10**6, "seed or round is out of range")


class TrainReply(Message):
    """For each network, the weights after the local steps and the gradient before them."""

    KIND: ClassVar[str] = "network-train-reply"

    generator: Update | None
    ratio: Update
