"""The quantile part of a summary: a site's own fit, and what its covariance is made from."""

from collections.abc import Sequence

import numpy as np
from msgspec import UNSET, UnsetType, field

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.message import Item, Message, require
from fedquantile.study.column import Column
from fedquantile.tables.design import Design

MAX_QUANTILES = 199


class FollowUp(Message):
    """Where the outcome is a time that may be censored: which quantiles the site could fit."""

    asked: tuple[float, ...]
    reach: float  # the highest; the part has those `asked` that are not beyond it

    def __post_init__(self) -> None:
        require(0 < len(self.asked) <= MAX_QUANTILES, "there are no quantiles, or too many")
        require(all(0 < q < 1 for q in self.asked) and 0 <= self.reach <= 1, "bad follow-up")


class QuantilePart(Message, frozen=True, kw_only=True):
    """One fit for each quantile, on an intercept and the centred `terms`.

    `terms` are positions among the moments' terms. Those left out are constant at the site, or
    linear in the ones listed, and the moments say how. The covariance of the fits at quantiles p
    and q is sparsity[p] sparsity[q] H[p]⁻¹ scores[p, q] H[q]⁻¹, where H[q] is `density` moved
    `kernel_trust[q]` of the way to `kernel[q]`. A matrix that is left out has its form for
    independent, identically distributed errors, which the moments give. With empty cells, the
    fits are means over imputations, and each variance grows by its entry in `imputation`.
    """

    quantiles: Floats
    terms: Ints
    at_mean: Floats = field(name="level")  # the fitted quantile at the column means
    slopes: Floats
    smoothing: float | UnsetType = UNSET  # the kernel's width over the noise's scale, if any
    sparsity: Floats  # the reciprocal of the errors' mean density at the quantile
    sparsity_rows: Floats  # the rows that it rests on
    spread: Floats  # the errors' scale, from nearly all rows
    tied: Bools  # whether many rows lie exactly on the fit
    density: Floats | None = None  # the moments, weighted by a model of the errors' density
    kernel: Floats | None = None  # the same by Powell's kernel, for each quantile
    kernel_trust: Floats
    kernel_rows: int
    scores: Floats | None = None
    imputation: Floats | UnsetType = UNSET  # the variance that it adds to `at_mean` and each slope
    weighted: bool = False
    clusters: int | None = None
    independent_rows: float  # what the moments are worth, given the weights and clusters
    follow_up: FollowUp | UnsetType = UNSET

    def __post_init__(self) -> None:
        quantiles = self.expect("quantiles", (None,))
        count, size = len(quantiles), len(self.expect("terms", (None,)))
        require(0 < len(self.asked) <= MAX_QUANTILES, "there are no quantiles, or too many")
        reached = [quantile for quantile in self.asked if quantile <= self.reach]
        require(reached == quantiles.tolist(), "the quantiles are not those that are reached")
        inside = bool(((quantiles > 0) & (quantiles < 1)).all())
        require(inside and len(set(quantiles)) == count, "a quantile is repeated or out of range")
        require(bool((np.diff(self.terms, prepend=-1) > 0).all()), "terms are not in order")
        self.expect("at_mean", (count,))
        self.expect("slopes", (count, size))
        self.expect("tied", (count,))
        require(self.smoothing is UNSET or 0 < self.smoothing < 10, "smoothing is out of range")
        for name in ("sparsity", "spread"):
            require(bool((self.expect(name, (count,)) > 1e-100).all()), f"{name} is not positive")
        rows = np.append(self.expect("sparsity_rows", (count,)), self.independent_rows)
        require(bool(((rows >= 1) & (rows < 1e12)).all()), "a count of rows is out of range")
        require(self.clusters is None or 1 < self.clusters < 10**12, "clusters is out of range")
        if self.density is not None:
            self.expect_covariance("density", size + 1)
        if self.kernel is not None:
            self.expect_covariance("kernel", size + 1, count)
        trust = self.expect("kernel_trust", (count,))
        require(bool(((trust >= 0) & (trust <= 1)).all()), "kernel_trust is out of range")
        require(1 <= self.kernel_rows < 10**12, "kernel_rows is out of range")
        if self.scores is not None:
            self.expect_covariance("scores", count * (size + 1))
        if self.imputation is not UNSET:
            added = self.expect("imputation", (count, size + 1))
            require(bool((added >= 0).all()), "imputation has a negative variance")

    @property
    def asked(self) -> list[float]:
        """The quantiles, with any that the follow-up does not reach."""
        return list(self.follow_up.asked) if self.follow_up else self.quantiles.tolist()

    @property
    def reach(self) -> float:
        return self.follow_up.reach if self.follow_up else 1.0

    def check(self, columns: Sequence[Column]) -> None:
        """Refuse terms that the summary's columns do not have."""
        require(
            bool((self.terms < len(Design(columns).terms)).all()), "a fitted term is not a column's"
        )

    def contents(self, rows: int) -> list[Item]:
        """The lines of the steward's sheet."""
        count, parameters = len(self.quantiles), len(self.terms) + 1
        people = self.clusters or rows
        near = min(int(self.sparsity_rows.min(initial=people)), people)
        fits = "each quantile's coefficients; a fit passes through as many rows as it has of them"
        if self.smoothing and self.reach < 1:
            fits = "each quantile's coefficients, from event times with secret noise"
        elif self.smoothing:
            fits = "each quantile's coefficients, from a smoothed fit that passes through no row"
        noise = "how closely rows lie around each fit, and whether many lie on it"
        items = [
            Item(
                "quantile.level, slopes",
                fits,
                count * parameters,
                people,
                parameters,
                bool(count) and not self.smoothing,
            ),
            Item("quantile.sparsity, spread, tied", noise, 5 * count, near),
        ]
        if self.density is not None:
            meaning = "the columns' moments, with more weight where the outcome is less noisy"
            items.append(Item("quantile.density", meaning, self.density.size, people))
        if self.kernel is not None:
            meaning = "the columns' moments among the rows near each fit"
            items.append(Item("quantile.kernel", meaning, self.kernel.size, self.kernel_rows))
        if self.scores is not None:
            meaning = "the fits' sampling noise, given any weights, groups and censoring"
            items.append(Item("quantile.scores", meaning, self.scores.size, people))
        if self.imputation is not UNSET:
            meaning = "how much each coefficient varies between imputations of the empty cells"
            items.append(Item("quantile.imputation", meaning, self.imputation.size, people))
        if self.follow_up:
            meaning = f"the highest quantile that the follow-up reaches, which is {self.reach:g}"
            items.append(Item("quantile.follow_up", meaning, 1, people))
        return items
