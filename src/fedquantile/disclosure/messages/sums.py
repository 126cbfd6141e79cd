"""What is asked and answered in a round of pooled quantile regression."""

from typing import ClassVar

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.disclosure.message import Item, Message, require
from fedquantile.disclosure.messages.moments import Moments
from fedquantile.disclosure.policy import Policy
from fedquantile.study.column import Column
from fedquantile.study.limits import MAX_QUANTILES
from fedquantile.tables.design import Design

MAX_POINTS = 4
MAX_MATRIX_CELLS = 4_000_000


class SummaryMark(Message, frozen=True, kw_only=True):
    """By which a site knows the rows and the policy of its summary. It follows from that file."""

    rows: int
    check: float  # a sum over the moments, since a hash would hang on their last bits
    fewest: int  # people behind a smoothed sum

    @classmethod
    def of(cls, rows: int, moments: Moments, policy: Policy) -> "SummaryMark":
        means = np.append(moments.mean, moments.outcome_mean or 0.0)
        spreads = np.append(np.sqrt(moments.variance), moments.outcome_spread or 0.0)
        spreads[spreads == 0] = 1
        check = float(np.sum(np.arcsinh(means / spreads) + np.log(spreads)))
        return cls(rows=rows, check=check, fewest=max(policy.min_leaf, policy.min_cell))

    def same_rows(self, other: "SummaryMark") -> bool:
        return self.rows == other.rows and abs(self.check - other.check) < 1e-9


class Query(Message, frozen=True, kw_only=True):
    """Asks `sites` for the check loss and its gradient at `points`, each at its best intercept."""

    sites: dict[str, SummaryMark]
    columns: tuple[Column, ...]
    quantiles: Floats
    points: Floats  # (points, quantiles, terms): slopes, with no term for a reference level
    window: Floats  # (quantiles,): the share of rows that gives the density; a site may widen it
    smoothed: bool
    levels: tuple[Column, ...] = ()  # a formula's columns, of whose levels `columns` are the terms

    def __post_init__(self) -> None:
        quantiles = self.expect("quantiles", (None,))
        count, size = len(quantiles), len(Design(self.columns, reference=True).terms)
        require(0 < count <= MAX_QUANTILES, f"it needs 1 to {MAX_QUANTILES} quantiles")
        require(0 < count * size**2 <= MAX_MATRIX_CELLS, "it has no terms, or too many")
        require(bool((abs(quantiles - 0.5) <= 0.5 - 1e-9).all()), "a quantile is out of range")
        require(len(set(quantiles)) == count, "a quantile is repeated")
        points = len(self.expect("points", (None, count, size)))
        require(0 < points <= MAX_POINTS, f"it needs 1 to {MAX_POINTS} points")
        require(bool((abs(self.expect("window", (count,)) - 0.5) <= 0.5).all()), "bad window")


class Sums(Message, frozen=True, kw_only=True):
    """A site's answer to a query. Its sums carry the sampling weights, so that sites can be added.

    From `density` on, the fields are for the query's last point. A score is ψ (1, x − near_mean).
    """

    query: Query  # as it was asked, with this site alone
    people: int
    weight: float  # of all rows
    loss: Floats  # (points, quantiles), less that at the first point
    gradient: Floats  # (points, quantiles, terms): Σ w ψ x
    intercepts: Floats  # (points, quantiles)
    density: Floats  # (quantiles,): Σ w f, at the fitted quantile
    mean: Floats  # (terms,), over all rows
    covariance: Floats  # (terms, terms)
    near_mean: Floats  # (quantiles, terms), over a wide window about the fitted quantile
    near_covariance: Floats  # (quantiles, terms, terms)
    near_people: int  # in the narrowest of those windows
    sign_covariance: Floats  # (quantiles, quantiles): of one row's ψ
    scores: Floats | None = None  # with weights or groups, the summed scores' covariance
    imputed: Floats | None = None  # (completions, quantiles, 1 + terms): each one's summed scores

    def __post_init__(self) -> None:
        points, count, size = self.query.points.shape
        require(len(self.query.sites) == 1, "it is not one site's")
        require(1 <= self.near_people <= self.people <= self.rows < 10**12, "a count is wrong")
        require(0 < self.weight < 1e100, "the weight is out of range")
        self.expect("loss", (points, count))
        self.expect("gradient", (points, count, size))
        self.expect("intercepts", (points, count))
        require(bool((self.expect("density", (count,)) > 0).all()), "a density is not positive")
        self.expect("mean", (size,))
        self.expect_covariance("covariance", size)
        self.expect("near_mean", (count, size))
        self.expect_covariance("near_covariance", size, count)
        self.expect_covariance("sign_covariance", count)
        if self.scores is not None:
            self.expect_covariance("scores", count * (size + 1))
        if self.imputed is not None:
            require(len(self.expect("imputed", (None, count, size + 1))) > 1, "one completion")

    @property
    def mark(self) -> SummaryMark:
        return next(iter(self.query.sites.values()))

    @property
    def rows(self) -> int:
        return self.mark.rows

    def contents(self) -> list[Item]:
        """The lines of the steward's sheet."""
        smoothed, everyone = self.query.smoothed, self.people
        window = self.mark.fewest if smoothed else 1
        at_points = "how well each set of slopes fits, and which way it should move"
        intercepts = "the site's intercept for each set of slopes"
        near = self.near_mean.size + self.near_covariance.size
        items = [
            Item("loss, gradient", at_points, self.loss.size + self.gradient.size, window),
            Item("intercepts", intercepts, self.intercepts.size, window, None, not smoothed),
            Item(
                "density, sign_covariance",
                "how closely rows lie around each fit",
                self.density.size + self.sign_covariance.size,
                window,
            ),
            Item(
                "weight, mean, covariance",
                "the rows' total weight, and the columns' moments",
                1 + self.mean.size + self.covariance.size,
                everyone,
            ),
            Item(
                "near_mean, near_covariance",
                "the blurred columns' moments among the rows near each fit",
                near,
                self.near_people,
            ),
        ]
        if self.scores is not None:
            meaning = "the gradient's sampling noise, given the weights and the groups of rows"
            items.append(Item("scores", meaning, self.scores.size, everyone))
        if self.imputed is not None:
            meaning = "how the gradient varies between imputations of the empty cells"
            items.append(Item("imputed", meaning, self.imputed.size, window))
        return items


class RoundRequest(Message, frozen=True, kw_only=True):
    """One file for all sites: for each model, a query to each set of sites with like columns."""

    KIND: ClassVar[str] = "request"

    study: str | None  # the fingerprint
    number: int  # from 1
    models: dict[str, tuple[Query, ...]]

    def __post_init__(self) -> None:
        require(0 < self.number < 10**6 and any(self.models.values()), "it asks for nothing")
        for queries in self.models.values():
            sites = [site for query in queries for site in query.sites]
            require(len(set(sites)) == len(sites), "it asks a site twice about one model")

    @property
    def sites(self) -> list[str]:
        """All that are asked anything."""
        return sorted({site for each in self.models.values() for one in each for site in one.sites})

    def queries_to(self, site: str) -> dict[str, Query]:
        """What is asked of a site, by model."""
        models = self.models.items()
        return {name: query for name, each in models for query in each if site in query.sites}


class RoundAnswer(Message, frozen=True, kw_only=True):
    """All that a site releases in one round."""

    KIND: ClassVar[str] = "answer"

    site: str
    study: str | None
    number: int  # of the request
    models: dict[str, Sums]

    def __post_init__(self) -> None:
        require(0 < self.number < 10**6 and bool(self.models), "it answers nothing")
        own = all(self.site in sums.query.sites for sums in self.models.values())
        require(own, "it holds another site's sums")

    @property
    def points(self) -> int:
        """What it counts for under the policy's `max_answers`."""
        return max(len(sums.query.points) for sums in self.models.values())
