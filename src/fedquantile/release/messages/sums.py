"""What is asked and answered in a round of pooled quantile regression."""

from typing import ClassVar

from fedquantile.arrays import Floats
from fedquantile.data.design import Design
from fedquantile.data.study import Column
from fedquantile.release.message import Message, require

MAX_QUANTILES = 99
MAX_MATRIX_CELLS = 4_000_000


class SumsRequest(Message, frozen=True, kw_only=True):
    """Asks for the check loss's gradient at `slopes`, the site's intercept being at its best."""

    KIND: ClassVar[str] = "quantile-sums-request"

    columns: tuple[Column, ...]
    quantiles: Floats
    slopes: Floats  # (quantiles, terms), with no term for a reference level
    window: Floats  # (quantiles,): the share of rows to smooth over; a site may widen it
    smoothed: bool
    with_matrices: bool
    with_intercepts: bool

    def __post_init__(self) -> None:
        quantiles = self.expect("quantiles", (None,))
        count, size = len(quantiles), len(Design(self.columns, reference=True).terms)
        require(0 < count <= MAX_QUANTILES, f"it needs 1 to {MAX_QUANTILES} quantiles")
        require(0 < count * size**2 <= MAX_MATRIX_CELLS, "it has no terms, or too many")
        require(bool((abs(quantiles - 0.5) <= 0.5 - 1e-9).all()), "a quantile is out of range")
        self.expect("slopes", (count, size))
        require(bool((abs(self.expect("window", (count,)) - 0.5) <= 0.5).all()), "bad window")


class Matrices(Message, frozen=True, kw_only=True):
    """What the Newton steps and the standard errors need. It is sent in two rounds only."""

    mean: Floats  # (terms,), over all rows
    covariance: Floats  # (terms, terms)
    near_mean: Floats  # (quantiles, terms), over a wide window about the fitted quantile
    near_covariance: Floats  # (quantiles, terms, terms)
    score_covariance: Floats  # (quantiles, quantiles)

    def __post_init__(self) -> None:
        count, size = self.expect("near_mean", (None, None)).shape
        self.expect("mean", (size,))
        self.expect_covariance("covariance", size)
        self.expect_covariance("near_covariance", size, count)
        self.expect_covariance("score_covariance", count)


class Sums(Message, frozen=True, kw_only=True):
    """A site's answer. Its sums carry the sampling weights, so that sites can be added."""

    KIND: ClassVar[str] = "quantile-sums"

    rows: int
    weight: float  # of all rows
    independent: bool  # no groups, and equal weights
    gradient: Floats  # (quantiles, terms): Σ w ψ x
    density: Floats  # (quantiles,): Σ w f, at the fitted quantile
    intercepts: Floats | None  # (quantiles,)
    matrices: Matrices | None

    def __post_init__(self) -> None:
        count, size = self.expect("gradient", (None, None)).shape
        require(1 < self.rows < 10**12 and 0 < self.weight < 1e100, "rows or weight out of range")
        require(bool((self.expect("density", (count,)) > 0).all()), "a density is not positive")
        if self.intercepts is not None:
            self.expect("intercepts", (count,))
        if self.matrices is not None:
            require(self.matrices.near_mean.shape == (count, size), "its shapes disagree")
