"""What the conformal baselines exchange. Sites must opt in: `allow_order_statistics`."""

from typing import ClassVar

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.disclosure import codec
from fedquantile.disclosure.message import Message, require
from fedquantile.files import FilePath
from fedquantile.study.column import Column
from fedquantile.tables.design import Design


class Sketch(Message):
    """Rising scores, and the number or the weight of the rows at each."""

    scores: Floats
    masses: Floats

    def __post_init__(self) -> None:
        scores = self.expect("scores", (None,), finite=False)
        masses = self.expect("masses", (len(scores),))
        valid = len(scores) > 0 and (scores[1:] > scores[:-1]).all() and (masses >= 0).all()
        require(bool(valid), "the scores do not rise, or a mass is negative")


class Density(Message):
    """A Gaussian for each class, with one covariance. A regression has one unnamed class.

    Its coordinates are the terms of `columns`, then a regression's outcome.
    """

    columns: tuple[Column, ...]
    classes: tuple[str, ...]
    counts: Floats
    means: Floats
    covariance: Floats

    def __post_init__(self) -> None:
        size, classes = len(Design(self.columns).terms) + (not self.classes), len(self.classes) or 1
        require(bool((self.expect("counts", (classes,)) > 0).all()), "a count is not positive")
        self.expect("means", (classes, size))
        self.expect_covariance("covariance", size)


class Ratio(Message):
    """The densities of a target, first, and of its sources, in the same coordinates."""

    KIND: ClassVar[str] = "score-ratio"

    target: str
    densities: tuple[Density, ...]

    def __post_init__(self) -> None:
        layouts = {(density.columns, density.classes) for density in self.densities}
        require(len(layouts) == 1, "the densities have different columns or classes")

    def save(self, path: FilePath) -> None:
        """Write it as JSON. A source's `summarize` takes the path as `ratio`."""
        codec.save(self, path)


class ScoreSummary(Message, kw_only=True, dict=True):
    """One site's release to a baseline: its scores' sketch, or in a first round its density."""

    KIND: ClassVar[str] = "score-summary"

    site: str
    study: str | None
    method: str
    score: str
    rows: int
    sketch: Sketch | None = None
    density: Density | None = None
    ratio: str | None = None  # the checksum of the ratio by which the sketch is weighted

    def __post_init__(self) -> None:
        require(1 <= self.rows < 10**12, "the row count is out of range")
        require((self.sketch is None) != (self.density is None), "it needs a sketch or a density")
        if self.sketch is not None:
            masses = self.sketch.masses
            counted = masses.sum() == self.rows and np.array_equal(masses, masses.round())
            valid = counted if self.ratio is None else masses.sum() <= self.rows * 1.000001
            require(bool(valid), "the sketch does not match the row count")

    def save(self, path: FilePath) -> None:
        """Write it as JSON. A baseline takes the path as one of its sources."""
        codec.save(self, path)
