"""The small models that travel. They are plain arrays, and `predictor` evaluates them.

A model reads the terms of some columns, every level's indicator included, and has one output in a
regression and one for each class in a classification.
"""

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.message import Message, require

MAX_OUTPUTS = 1000
MAX_INPUTS = 4096
MAX_RAMPS = 2048
MAX_COSINES = 512
MAX_FREQUENCY = 2**12
MAX_CUTS = 8192
MAX_TREES = 1000
MAX_DEPTH = 6
MAX_LEAF_NUMBERS = 1_000_000
MAX_LEAF_STEPS = 2**20
# Outputs are standardised outcomes or log odds, so no honest coefficient comes near this.
MAX_COEFFICIENT = 1e6


class Link(Message):
    """The scale on which a regression's models work: (t(y) − centre) / spread.

    t(y) is y, or asinh(y / bend) for a skewed outcome, which is a logarithm well above `bend`.
    """

    centre: float
    spread: float
    bend: float | None = None

    def __post_init__(self) -> None:
        require(abs(self.centre) < 1e90 and 1e-100 < self.spread < 1e90, "the link is out of range")
        if self.bend is not None:
            bounded = 1e-100 < self.bend < 1e90 and abs(self.centre) + self.spread < 100
            require(bounded, "the link's bend is out of range")


class Basis(Message):
    """The features of a smooth model: lines, then ramps, then cosines.

    Line j is (term j − centre) / spread. A ramp rises from 0 to 1 as its term goes from `start` to
    `end`. A cosine is the cosine of its `phase` plus a combination, by `frequencies` / 256, of the
    terms' positions; a position is the sum of the term's ramps or, if it has none, its line.
    """

    centre: Floats
    spread: Floats
    ramp_terms: Ints
    ramp_starts: Floats
    ramp_ends: Floats
    frequencies: Ints  # (cosines, terms)
    phases: Floats

    def __post_init__(self) -> None:
        terms = len(self.expect("centre", (None,)))
        require(terms <= MAX_INPUTS, f"a model has more than {MAX_INPUTS} terms")
        require(bool((self.expect("spread", (terms,)) > 1e-150).all()), "a spread is not positive")
        ramps = len(expect_positions(self, "ramp_terms", terms, MAX_RAMPS))
        widths = self.expect("ramp_ends", (ramps,)) - self.expect("ramp_starts", (ramps,))
        require(bool((widths > 1e-150).all()), "a ramp does not end after its start")
        onward, apart = np.diff(self.ramp_terms), self.ramp_starts[1:] >= self.ramp_ends[:-1]
        require(bool(((onward > 0) | (onward == 0) & apart).all()), "the ramps are out of order")
        cosines = len(expect_within(self, "phases", (None,), 1e4))
        require(cosines <= MAX_COSINES, f"a model has more than {MAX_COSINES} cosines")
        expect_within(self, "frequencies", (cosines, terms), MAX_FREQUENCY)

    @property
    def size(self) -> int:
        return len(self.centre) + len(self.ramp_terms) + len(self.phases)


class Smooth(Message):
    """intercept + features · coefficients. With lines alone it is a linear model."""

    basis: Basis
    intercept: Floats
    coefficients: Floats  # (features, outputs)
    degrees_of_freedom: float

    def __post_init__(self) -> None:
        _expect_head(self)
        shape = (self.basis.size, len(self.intercept))
        expect_within(self, "coefficients", shape, MAX_COEFFICIENT)

    @property
    def terms(self) -> int:
        return len(self.basis.centre)

    @property
    def numbers(self) -> int:
        basis = self.basis
        return (
            2 * self.terms
            + 3 * len(basis.ramp_terms)
            + len(basis.phases) * (1 + self.terms)
            + len(self.intercept) * (1 + basis.size)
        )


class Trees(Message):
    """intercept + step · the sum of one leaf from each tree.

    Trees are stored whole, layer by layer, so no file can describe a cycle or a dangling child:
    node i leads to 2i + 1, or to 2i + 2 if its cut's term is above the cut's threshold. A node
    holds its cut's position, or −1 if it does not split, and then all rows go left.
    """

    terms: int
    intercept: Floats
    cut_terms: Ints
    thresholds: Floats
    nodes: Ints  # (trees, 2^depth − 1)
    leaves: Ints  # (trees, 2^depth, outputs)
    step: float
    fewest_rows: int  # behind any leaf
    degrees_of_freedom: float

    def __post_init__(self) -> None:
        _expect_head(self)
        require(0 < self.terms <= MAX_INPUTS, "the trees' number of terms is out of range")
        require(0 < self.step <= 1, "the trees' step is out of range")
        require(1 <= self.fewest_rows < 10**12, "the trees' fewest_rows is out of range")
        cuts = len(expect_positions(self, "cut_terms", self.terms, MAX_CUTS))
        self.expect("thresholds", (cuts,))
        trees, width = self.expect("nodes", (None, None)).shape
        require(0 < trees <= MAX_TREES, f"there must be 1 to {MAX_TREES} trees")
        whole = width + 1 in [2**depth for depth in range(1, MAX_DEPTH + 1)]
        require(whole, f"the trees are not whole, or not of depth 1 to {MAX_DEPTH}")
        require(-1 <= self.nodes.min() <= self.nodes.max() < cuts, "a node names no cut")
        shape = (trees, width + 1, len(self.intercept))
        leaves = expect_within(self, "leaves", shape, MAX_LEAF_STEPS)
        require(leaves.size <= MAX_LEAF_NUMBERS, f"over {MAX_LEAF_NUMBERS:,} numbers in leaves")
        self._check_structure()

    def _check_structure(self) -> None:
        splits = self.nodes >= 0
        parents = (np.arange(1, splits.shape[1]) - 1) // 2
        require(not (splits[:, 1:] & ~splits[:, parents]).any(), "a tree splits below a leaf")
        reached = np.ones((len(splits), 1), bool)
        while (width := reached.shape[1]) <= splits.shape[1]:
            right = reached & splits[:, width - 1 : 2 * width - 1]
            reached = np.stack([reached, right], axis=2).reshape(len(splits), -1)
        require(not self.leaves[~reached].any(), "a leaf that no row reaches holds a value")

    @property
    def numbers(self) -> int:
        return len(self.intercept) + 2 * len(self.thresholds) + self.nodes.size + self.leaves.size


LentModel = Smooth | Trees


def check_model(model: LentModel | None, name: str, terms: int, outputs: int) -> None:
    """Refuse a model that does not read `terms` terms or give `outputs` outputs."""
    if model is not None:
        require(model.terms == terms, f"the {name} model does not match the columns")
        require(len(model.intercept) == outputs, f"the {name} model does not match the outcome")


def expect_within(
    message: Message, field: str, shape: tuple[int | None, ...], bound: float
) -> Floats:
    """`Message.expect`, for a field whose numbers lie between −bound and bound."""
    array: Floats = message.expect(field, shape)
    require(not np.count_nonzero((array < -bound) | (array > bound)), f"{field} is out of range")
    return array


def expect_positions(message: Message, field: str, below: int, most: int) -> Ints:
    """`Message.expect`, for a list of at most `most` positions among `below` things."""
    positions: Ints = message.expect(field, (None,))
    require(len(positions) <= most, f"{field} has more than the limit of {most} entries")
    require(bool(((positions >= 0) & (positions < below)).all()), f"{field} is out of range")
    return positions


def _expect_head(model: LentModel) -> None:
    outputs = len(expect_within(model, "intercept", (None,), MAX_COEFFICIENT))
    require(0 < outputs <= MAX_OUTPUTS, f"a model must have 1 to {MAX_OUTPUTS} outputs")
    require(0 <= model.degrees_of_freedom < 1e9, "degrees_of_freedom is out of range")
