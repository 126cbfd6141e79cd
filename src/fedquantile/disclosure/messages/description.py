"""The part of a summary from which Table 1 is made."""

from collections.abc import Sequence

from msgspec import field

from fedquantile.disclosure.message import MAX_MAGNITUDE, Message, require
from fedquantile.study.column import Column

MAX_CENTILES = 19
EVENT_LEVELS = ("censored", "event")


class Described(Message, kw_only=True, omit_defaults=True):
    """One column in one group of rows. A level or a figure that is left out is held back."""

    empty: int = 0
    known: int | None = None  # the rows with a value, where not all the others have one
    counts: dict[str, int] = field(default_factory=dict)
    mean: float | None = None
    spread: float | None = None  # divided by n, as the moments are
    centiles: tuple[float, ...] = ()  # at 1/(k + 1), 2/(k + 1), ..., so with the quartiles
    # With sampling weights: that of the rows with a value, and that of each level in `counts`.
    weight: float | None = None
    weights: dict[str, float] = field(default_factory=dict)

    def __post_init__(self) -> None:
        sizes = [self.empty, self.spread or 0, self.weight or 0]
        sizes += [*self.counts.values(), *self.weights.values()]
        figures = [*sizes, self.mean or 0, *self.centiles]
        valid = min(sizes) >= 0 and all(abs(figure) < MAX_MAGNITUDE for figure in figures)
        require(valid, "a figure of the description is out of range")
        require((self.mean is None) == (self.spread is None), "a mean has no spread")
        count, rising = len(self.centiles), list(self.centiles) == sorted(self.centiles)
        require(rising and count in (0, *range(3, MAX_CENTILES + 1, 4)), "bad centiles")
        weighted = {} if self.weight is None else self.counts
        require(self.weights.keys() == weighted.keys(), "the weights do not match the levels")


class Group(Message, kw_only=True, omit_defaults=True):
    """All of a site's rows, or those with one `level` of an `exposure`."""

    exposure: str = ""
    level: str = ""
    rows: int
    people: int
    outcome: Described
    columns: dict[str, Described]
    event: Described | None = None  # with it, the outcome is the time to an event or censoring

    def __post_init__(self) -> None:
        require(0 <= self.people <= self.rows < 10**12, "a group's count is out of range")


class SurvivalCurve(Message):
    """Kaplan and Meier's estimate in one group, at times between which enough events lie."""

    exposure: str
    level: str
    times: tuple[float, ...]
    surviving: tuple[float, ...]
    at_risk: dict[str, int]  # by time; 0 if they are too few

    def __post_init__(self) -> None:
        require(len(self.times) == len(self.surviving), "a curve is not whole")


class Description(Message, omit_defaults=True):
    """The first group is all the rows."""

    groups: tuple[Group, ...]
    curves: tuple[SurvivalCurve, ...] = ()

    def __post_init__(self) -> None:
        keys = [(group.exposure, group.level) for group in self.groups]
        valid = keys[:1] == [("", "")] and len(set(keys)) == len(keys)
        require(valid, "the description lacks all rows, or has a group twice")
        whole = self.groups[0].columns.keys()
        require(all(g.columns.keys() <= whole for g in self.groups), "a group has other columns")
        require(len({g.event is None for g in self.groups}) == 1, "a group lacks the events")

    def check(self, columns: Sequence[Column]) -> None:
        levels = {column.name: set(column.levels) for column in columns}
        for group in self.groups:
            known = all(levels.get(n, set()) >= d.counts.keys() for n, d in group.columns.items())
            require(known and group.exposure in ("", *levels), "it describes an unknown column")
