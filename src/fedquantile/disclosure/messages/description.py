"""The part of a summary from which Table 1 is made."""

from collections.abc import Iterator, Sequence

from msgspec import field

from fedquantile.disclosure.message import MAX_MAGNITUDE, Item, Message, require
from fedquantile.study.column import Column

MAX_CENTILES = 19
EVENT_LEVELS = ("censored", "event")


class Described(Message, kw_only=True, omit_defaults=True):
    """One column in one group of rows. A level or a figure that is left out is held back."""

    empty: int = 0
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
        require(1 <= self.people <= self.rows < 10**12, "a group's count is out of range")
        rest = (self.uncounted(one) for one in self.described)
        require(min(rest) >= 0, "a group has more counts than rows")

    @property
    def described(self) -> list[Described]:
        return [self.outcome, *self.columns.values(), *filter(None, [self.event])]

    def uncounted(self, one: Described) -> int:
        """The rows with a value that is in none of the counts."""
        return self.rows - one.empty - sum(one.counts.values())


class Description(Message):
    """The first group is all the rows."""

    groups: tuple[Group, ...]

    def __post_init__(self) -> None:
        keys = [(group.exposure, group.level) for group in self.groups]
        valid = keys[:1] == [("", "")] and len(set(keys)) == len(keys)
        require(valid, "the description lacks all rows, or has a group twice")
        whole = self.groups[0].columns.keys()
        require(all(g.columns.keys() <= whole for g in self.groups), "a group has other columns")
        require(len({g.event is None for g in self.groups}) == 1, "a group lacks the events")
        for exposure in {exposure for exposure, _ in keys}:
            rows = sum(group.rows for group in self.groups if group.exposure == exposure)
            require(rows == self.groups[0].rows, "an exposure's groups do not add up")

    def check(self, columns: Sequence[Column]) -> None:
        levels = {column.name: set(column.levels) for column in columns}
        for group in self.groups:
            known = all(
                n in levels and levels[n] >= d.counts.keys() for n, d in group.columns.items()
            )
            require(known and group.exposure in ("", *levels), "it describes an unknown column")

    def counts(self) -> Iterator[int]:
        """Every count of rows that it gives, also by subtraction from a group's total."""
        for group in self.groups:
            yield group.people
            for one in group.described:
                yield from filter(None, (one.empty, group.uncounted(one), *one.counts.values()))

    def contents(self, rows: int) -> list[Item]:
        each = [(min(g.people, g.rows - d.empty), d) for g in self.groups for d in g.described]
        means = [people for people, one in each if one.mean is not None]
        centiles = [people for people, one in each if one.centiles]
        counts = sum(1 + len(d.counts) + len(d.weights) + (d.weight is not None) for _, d in each)
        exposures = dict.fromkeys(group.exposure for group in self.groups[1:])
        split = f", also by {', '.join(exposures)}" if exposures else ""
        events = "events, " if self.groups[0].event else ""
        return [
            Item(
                "description.counts",
                f"for Table 1: rows, {events}empty cells and levels{split}",
                2 * len(self.groups) + counts,
                min(self.counts()),
            ),
            Item(
                "description.mean, spread",
                "for Table 1, in the same groups",
                2 * len(means),
                min(means, default=rows),
            ),
            Item(
                "description.centiles",
                "for Table 1's quartiles; each is a rounded mean of several people's values",
                sum(len(one.centiles) for _, one in each),
                min(centiles, default=rows),
            ),
        ]
