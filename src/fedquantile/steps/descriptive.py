"""The figures of Table 1: from the sites' descriptions, or from their exact totals."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from fedquantile.arrays import Floats
from fedquantile.disclosure.messages.description import EVENT_LEVELS, Described, Description, Group
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.quantile.totals.census import described_columns
from fedquantile.study.column import Column
from fedquantile.study.names import column_key
from fedquantile.study.study import Study
from fedquantile.tables.design import Design

QUARTILES = {"lower quartile": 0.25, "median": 0.5, "upper quartile": 0.75}
_GRID = ndtri((np.arange(400) + 0.5) / 400)
NOT_HELD = "absent or sparse"
LEAST_COUNT, LEAST_PERCENT = "at least", "at least percent"
FEWEST_FOR_PERCENT = 50  # rows of one site; with fewer, rounding to fives can move it by 15 points
_ROUNDING = 4  # the most that it moves a count
CURVES_NOTE = (
    "The Kaplan-Meier estimates are joined by straight lines, each over enough events that it "
    "shows no one's time. Where events are sparse a line is long, and values on it are rough."
)


class Figure(NamedTuple):
    column: str
    level: str
    statistic: str
    value: float
    rows: int  # behind it


class _Contribution(NamedTuple):
    """One site's part in one column of one group."""

    rows: int  # with a value
    weight: float
    own: Described

    @property
    def exact(self) -> bool:
        return self.own.known is not None

    @property
    def usual(self) -> float | None:
        """The value of all but a few, which a site gives in place of a mean."""
        return self.own.mean if self.own.spread == 0 and not self.exact else None


class _Member(NamedTuple):
    """One site's part in a group, by the key of each column that it holds."""

    rows: int
    people: int
    shares: dict[str, _Contribution]


def descriptive_statistics(
    study: Study, summaries: Sequence[Summary], exact: Description | None = None
) -> pd.DataFrame:
    """One line for each figure: site, exposure, group, column, level, statistic, value and rows.

    The site is empty for all sites together, and the exposure and its `group` for all their rows.
    Those figures are the `exact` ones, if there are any.
    """
    described = {
        one.site: one.description or _from_moments(study, one) for one in summaries if one.rows.used
    }
    sites = {site: _member(study, one.groups[0]) for site, one in described.items()}
    everyone, exposed = [], defaultdict(list)
    for first, *others in (one.groups for one in ([exact] if exact else described.values())):
        everyone.append(_member(study, first))
        for group in others:
            exposed[column_key(group.exposure), group.level].append(_member(study, group))
    columns = described_columns(study)
    binary = {c.name for c in columns if not c.levels and _is_binary(_shares(c, everyone))}
    released = [_member(study, group) for one in described.values() for group in one.groups]
    whole = {c.name for c in columns if _is_whole(_shares(c, released))}
    groups = {("", "", ""): everyone}
    for column in study.columns:
        for level in ("0", "1") if column.name in binary else column.levels:
            if members := exposed.get((column_key(column.name), level)):
                groups["", column.name, level] = members
    groups |= {(site, "", ""): [member] for site, member in sites.items()}
    lines, cell = [], max(one.policy.min_cell for one in summaries)
    for key, members in groups.items():
        rows = sum(member.rows for member in members)
        figures = [Figure("", "", "rows", rows, rows)]
        if study.id:
            figures.append(Figure("", "", "people", sum(one.people for one in members), rows))
        for column in columns:
            if (name := column.name) == key[1]:
                continue
            figures += _of_gaps(name, shares := _shares(column, members), rows)
            shares = [share for share in shares if share.rows]
            if not column.levels and name not in binary:
                figures += _of_number(name, shares, cell, whole=name in whole)
            elif any(share.own.counts or share.own.mean is not None for share in shares):
                for level in column.levels or ("1",):
                    figures += _of_level(column, level, shares, cell)
        lines += [
            (*key, *figure)
            for figure in figures
            if not (figure.statistic in ("empty", NOT_HELD) and 0 < figure.value < cell)
        ]
    frame = pd.DataFrame(lines, columns=["site", "exposure", "group", *Figure._fields])
    return frame.astype({"value": float})


def survival_table(exact: Description | None) -> pd.DataFrame:
    """Kaplan and Meier's curves: exposure, group, time, surviving and, at round times, at_risk."""
    lines = []
    for curve in exact.curves if exact else ():
        at_risk = {float(time): count for time, count in curve.at_risk.items()}
        for time in sorted({*curve.times, *at_risk}) if curve.times else ():
            # Each step sums the events of many people, which lie between its two ends.
            surviving = np.interp(time, [0, *curve.times], [1, *curve.surviving])
            lines.append((curve.exposure, curve.level, time, surviving, at_risk.get(time, np.nan)))
    return pd.DataFrame(lines, columns=["exposure", "group", "time", "surviving", "at_risk"])


def _member(study: Study, group: Group) -> _Member:
    named = group.columns | {study.outcome: group.outcome}
    if study.event:
        named[study.event] = group.event or Described()
    shares = {}
    for name, own in named.items():
        rows = max(group.rows - own.empty, 0) if own.known is None else own.known
        shares[column_key(name)] = _Contribution(rows, own.weight or rows, own)
    return _Member(group.rows, group.people, shares)


def _shares(column: Column, members: Sequence[_Member]) -> list[_Contribution]:
    key = column_key(column.name)
    return [member.shares[key] for member in members if key in member.shares]


def _from_moments(study: Study, summary: Summary) -> Description:
    """What a summary without a description gives. Under weights that is only its rows."""
    moments, rows, columns = summary.moments, summary.rows.used, {}
    for column, place in Design(summary.columns).by_column:
        if study.weight:
            columns[column.name] = Described()
        elif column.levels:
            counts = np.diff(np.rint(rows * moments.mean[place].cumsum().clip(0, 1)), prepend=0)
            each = zip(column.levels, counts.astype(int).tolist(), strict=True)
            columns[column.name] = Described(
                counts={lv: n for lv, n in each if n >= summary.policy.min_cell}
            )
        else:
            mean, variance = moments.mean[place.start], moments.variance[place.start]
            columns[column.name] = Described(mean=float(mean), spread=float(np.sqrt(variance)))
    event, events = None, summary.rows.events
    if events and not study.weight:
        event = Described(counts=dict(zip(EVENT_LEVELS, (rows - events, events), strict=True)))
    people = summary.rows.units
    group = Group(rows=rows, people=people, outcome=Described(), columns=columns, event=event)
    return Description((group,))


def _is_binary(shares: Sequence[_Contribution]) -> bool:
    """Whether every site's values are 0 and 1, as far as its rounded figures tell."""
    given = [(s.own.mean, s.own.spread or 0, s.rows) for s in shares if s.own.mean is not None]
    two_valued = all({*share.own.centiles} <= {0, 1} for share in shares)
    return (
        two_valued
        and bool(given)
        and all(abs(s**2 - m * (1 - m)) < 0.05 / max(n, 1) ** 0.5 for m, s, n in given)
    )


def _is_whole(shares: Sequence[_Contribution]) -> bool:
    """Whether each quartile is most often one whole number, as those of a score are."""
    given = [_own_quartiles(share) for share in shares if share.own.centiles]
    modes = [Counter(each).most_common(1)[0] for each in zip(*given, strict=True)]
    heaped = all(value % 1 == 0 and times >= max(2, len(given) / 4) for value, times in modes)
    return heaped and len({value for value, _ in modes}) > 1  # one heap may be a mere floor


def _of_gaps(name: str, shares: list[_Contribution], rows: int) -> Iterator[Figure]:
    known, empty = sum(share.rows for share in shares), sum(share.own.empty for share in shares)
    yield Figure(name, "", "known", known, rows)
    yield Figure(name, "", "empty", empty, rows)
    yield Figure(name, "", NOT_HELD, max(rows - known - empty, 0), rows)


def _of_number(
    name: str, shares: list[_Contribution], cell: int, *, whole: bool
) -> Iterator[Figure]:
    given = [share for share in shares if share.own.mean is not None]
    # The few who differ from a usual value could move the mean anywhere.
    if given and all(share.usual is None for share in given):
        behind, weights = sum(s.rows for s in given), np.array([s.weight for s in given])
        means, spreads = np.array([(s.own.mean, s.own.spread) for s in given]).T
        mean = weights @ means / weights.sum()
        squares = weights @ (spreads**2 + (means - mean) ** 2) / weights.sum()
        yield Figure(name, "", "mean", mean, behind)
        yield Figure(name, "", "sd", np.sqrt(squares * behind / max(behind - 1, 1)), behind)
    given = [share for share in shares if share.own.centiles] + [
        share._replace(own=Described(centiles=(share.usual,) * 3))
        for share in shares
        if share.usual is not None and _nearly_all(share, cell) > 0.75 * share.rows
    ]
    if given:
        quartiles = _quartiles(given)
        if whole and not given[0].exact:
            quartiles = np.rint(quartiles) + 0.0
        for statistic, value in zip(QUARTILES, quartiles, strict=True):
            yield Figure(name, "", statistic, value, sum(share.rows for share in given))


def _of_level(
    column: Column, level: str, shares: list[_Contribution], cell: int
) -> Iterator[Figure]:
    """A count and a percentage of every site's rows, or lower limits if a part is held back."""
    known, exact = sum(share.rows for share in shares), shares[0].exact
    weighted = any(share.own.weight for share in shares)
    counts, fractions, given = zip(*(_part(s, column, level, cell) for s in shares), strict=True)
    count, complete = round(sum(counts)), all(given)
    fraction = np.average(fractions, weights=[share.weight for share in shares])
    # The rest would be a small count, or a false 0 after rounding.
    if known - count < cell and not (exact and known == count):
        count, fraction = min(count, sum(_nearly_all(share, cell) for share in shares)), 0
        complete = False
    if 0 < count < cell:
        count, fraction, complete = 0, 0, False
    # A weighted mean does not tell how many rows there are.
    if column.levels or not weighted:
        yield Figure(column.name, level, "count" if complete else LEAST_COUNT, count, known)
    elif not complete:
        yield Figure(column.name, level, LEAST_COUNT, 0, known)
    percent = 100 * float(fraction if weighted else count / known)
    rough = column.levels and not exact and known < FEWEST_FOR_PERCENT * len(shares) ** 0.5
    if (complete or percent) and not rough:
        yield Figure(column.name, level, "percent" if complete else LEAST_PERCENT, percent, known)


def _part(share: _Contribution, column: Column, level: str, cell: int) -> tuple[float, float, bool]:
    """A site's count of a level, the level's part of its weight, and whether those are complete."""
    own = share.own
    if share.usual is not None:
        return _nearly_all(share, cell) * share.usual, 0, False
    if own.mean is not None:
        return own.mean * share.rows, own.mean, True
    shown = sum(own.weights.values())
    total = shown if len(own.weights) == len(column.levels) else max(share.weight, shown)
    return own.counts.get(level, 0), own.weights.get(level, 0) / (total or 1), level in own.counts


def _nearly_all(share: _Contribution, cell: int) -> int:
    """The least that all but a few of the rows can be."""
    return max(share.rows - (cell - 1) - _ROUNDING * (not share.exact), 0)


def _own_quartiles(share: _Contribution) -> tuple[float, ...]:
    step = (len(share.own.centiles) + 1) // 4
    return share.own.centiles[step - 1 :: step]


def _quartiles(shares: list[_Contribution]) -> Floats:
    """Of the mixture of the sites' laws, each linear in normal scores between its centiles."""
    if len(shares) == 1:
        return np.array(_own_quartiles(shares[0]))
    values = []
    for share in shares:
        centiles = np.array(share.own.centiles)
        scores = ndtri(np.arange(1, len(centiles) + 1) / (len(centiles) + 1))
        slopes = np.diff(centiles) / np.diff(scores)
        beyond = _GRID - _GRID.clip(scores[0], scores[-1])
        tails = beyond * np.where(beyond < 0, slopes[0], slopes[-1])
        values.append(np.interp(_GRID, scores, centiles) + tails)
    weights = np.repeat([share.weight for share in shares], len(_GRID))
    wanted = list(QUARTILES.values())
    return np.quantile(np.concatenate(values), wanted, weights=weights, method="inverted_cdf")
