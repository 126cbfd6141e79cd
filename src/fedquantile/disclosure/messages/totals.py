"""What is asked and answered in an exchange of sealed totals."""

from typing import ClassVar

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.messages.fits import check_grid
from fedquantile.study.column import Column
from fedquantile.study.limits import MAX_QUANTILES
from fedquantile.study.names import column_key
from fedquantile.tables.design import Design
from fedquantile.tables.time_grid import NO_GRID, TimeGrid

MAX_ROSTER = 2_000
MAX_NUMBERS = 1_000_000  # in one answer


class Member(Message, kw_only=True, omit_defaults=True):
    """A site as a roster lists it. A rehearsal's has no keys."""

    site: str
    columns: tuple[str, ...]  # that it holds
    models: tuple[str, ...]  # whose outcome and subgroup it can tell
    min_cell: int
    noise: float = 0.0  # its policy's
    signing_key: str = ""
    exchange_key: str = ""
    signature: str = ""  # of the rest


class Query(Message, frozen=True, kw_only=True):
    """Asks the sites that hold just these columns of a model for its score and curvature.

    A row's terms x count as z = (x − centre) · whitener, and a plane is an intercept and slopes in
    z. Whatever is asked, a site weights down anyone whose squared length in z is over `bound`, and
    the noise is set by that alone.
    """

    model: str
    columns: tuple[Column, ...]
    quantiles: Floats  # rising
    on_the_way: tuple[float, ...] = ()  # those that only serve a wanted one
    grid: TimeGrid = NO_GRID
    centre: Floats
    whitener: Floats
    planes: Floats
    marginal: Floats  # beside site intercepts, the intercept of all sites' people together
    scales: Floats  # of the errors near each plane
    widths: Floats  # of the kernel that smooths the loss
    windows: Floats  # of the wider one that gives the curvature
    spread: float  # of the outcome about the planes, between sites too
    bound: float
    unit_weight: float  # the mean sampling weight
    repeats: float = 1.0  # the usual rows of a person, whose matrices are so much below the bound
    heavy: float = 1.0  # a large sampling weight, over that mean
    column_centre: Floats  # of each column and level
    column_spread: Floats
    by_site: float = 0.0  # if the errors are clustered by site, the weight of all their rows

    def __post_init__(self) -> None:
        quantiles, size = self.expect("quantiles", (None,)), len(self.expect("centre", (None,)))
        rising = bool((np.diff(quantiles, prepend=0, append=1) > 0).all())
        require(
            rising and 0 < len(quantiles) <= MAX_QUANTILES + 10, "the quantiles are out of range"
        )
        self.expect("whitener", (size, size))
        self.expect("planes", (len(quantiles), size + 1))
        self.expect("marginal", (len(quantiles),))
        terms = len(self.expect("column_centre", (len(Design(self.columns).terms),)))
        scales = [self.expect(name, (len(quantiles),)) for name in ("scales", "widths", "windows")]
        scales += [self.expect("column_spread", (terms,)), [self.spread, self.unit_weight]]
        require(
            all(1e-90 < one < 1e90 for one in np.concatenate(scales)), "a scale is out of range"
        )
        require(1 <= self.bound < 1e9 and 0 <= self.by_site < 1e15, "the bound is out of range")
        check_grid(self.grid)
        require(1 <= self.heavy < 1e4 and 1 <= self.repeats < 1e4, "a weight is out of range")


class Question(Message, frozen=True, kw_only=True, omit_defaults=True):
    """What a request asks. Every answer repeats it, so the answers so far are the whole state."""

    number: int
    order: str = ""  # a hash of the order of the study's columns, levels and models
    locate: tuple[str, ...] = ()  # numbers of which no summary gives the centre and spread
    queries: tuple[Query, ...] = ()
    exact: bool = False  # with no noise
    count: bool = False  # the people in each cell of the models, and each group of Table 1
    # If it asks for Table 1 itself, each number's centre and step.
    grids: dict[str, tuple[float, float]] | None = None

    def __post_init__(self) -> None:
        steps = [(abs(centre), step) for centre, step in (self.grids or {}).values()]
        valid = all(centre < 1e90 and 1e-90 < step < 1e90 for centre, step in steps)
        require(len({*self.locate}) == len(self.locate), "a number is asked for twice")
        sets = {(q.model, frozenset(column_key(c.name) for c in q.columns)) for q in self.queries}
        require(len(sets) == len(self.queries), "a model is asked of the same sites twice")
        require(valid and 0 <= self.number < 10**6, "a figure of the question is out of range")


class SealedCounts(Message, array_like=True):
    """A site's sealed counts, signed, so that the other sites can add them up for themselves."""

    request: str
    sealed: str
    signature: str


class Request(Message, frozen=True, kw_only=True):
    """One file for all sites. Without a roster, it asks them for their keys."""

    KIND: ClassVar[str] = "sealed-request"

    study: str | None  # the fingerprint
    question: Question
    roster: tuple[Member, ...]
    counts: tuple[SealedCounts, ...] = ()  # in the roster's order, once they are known

    def __post_init__(self) -> None:
        names = [member.site for member in self.roster]
        require(
            len(set(names)) == len(names) <= MAX_ROSTER, "the roster repeats a site, or is too long"
        )
        require(len(self.counts) in (0, len(names)), "the counts are not the roster's")
        require(not (self.counts and self.question.count), "the counts are asked for again")


class Answer(Message, frozen=True, kw_only=True):
    """What a site sends in one exchange. Its numbers can be read only in the roster's total."""

    KIND: ClassVar[str] = "sealed-answer"

    study: str | None
    member: Member
    roster: str  # its code
    request: str  # its hash, on which the masks depend
    question: Question
    sealed: str = ""
    counts: SealedCounts | None = None
    gives_table: bool = False  # whether it has its part of the exact Table 1
    signature: str = ""  # of the rest
