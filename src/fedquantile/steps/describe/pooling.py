"""The sites' descriptions, added up. Each figure is of the rows whose sites gave it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from fedquantile.arrays import Floats
from fedquantile.disclosure.messages.description import EVENT_LEVELS, Described, Description, Group
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.study.column import Column
from fedquantile.study.names import column_key
from fedquantile.study.study import Study
from fedquantile.tables.design import Design

QUARTILES = {"lower quartile": 0.25, "median": 0.5, "upper quartile": 0.75}
_GRID = ndtri((np.arange(400) + 0.5) / 400)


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
    levels: tuple[str, ...]  # that occur at the site
    own: Described
    whole: Described  # of all the site's rows


class _Member(NamedTuple):
    """One site's part in a group, by the key of each column that it holds."""

    rows: int
    people: int
    shares: dict[str, _Contribution]


def descriptive_statistics(study: Study, summaries: Sequence[Summary]) -> pd.DataFrame:
    """One line for each figure: site, exposure, group, column, level, statistic, value and rows.

    The site is empty for all sites together, and the exposure and its `group` for all their rows.
    """
    sites, exposed = {}, defaultdict(list)
    for summary in summaries:
        first, *others = (summary.description or _from_moments(study, summary)).groups
        sites[summary.site] = _member(study, summary, first, first)
        for group in others:
            member = _member(study, summary, group, first)
            exposed[column_key(group.exposure), group.level].append(member)
    columns, everyone = described_columns(study), list(sites.values())
    binary = {c.name for c in columns if not c.levels and _is_binary(_shares(c, everyone))}
    groups = {("", "", ""): everyone}
    for column in study.columns:
        for level in ("0", "1") if column.name in binary else column.levels:
            if members := exposed.get((column_key(column.name), level)):
                groups["", column.name, level] = members
    groups |= {(site, "", ""): [member] for site, member in sites.items()}
    lines = []
    for key, members in groups.items():
        rows = sum(member.rows for member in members)
        figures = [Figure("", "", "rows", rows, rows)]
        if study.id:
            figures.append(Figure("", "", "people", sum(one.people for one in members), rows))
        for column in columns:
            if column.name != key[1]:
                figures += _of_column(column, _shares(column, members), rows, column.name in binary)
        lines += [(*key, *figure) for figure in figures]
    frame = pd.DataFrame(lines, columns=["site", "exposure", "group", *Figure._fields])
    return frame.astype({"value": float})


def described_columns(study: Study) -> list[Column]:
    """In the order of Table 1."""
    event = [Column(study.event, "categorical", EVENT_LEVELS)] if study.event else []
    return [*study.columns, study.outcome_column, *event]


def _member(study: Study, summary: Summary, group: Group, whole: Group) -> _Member:
    levels = {column.name: column.levels for column in summary.columns}
    named = {name: (levels[name], own, whole.columns[name]) for name, own in group.columns.items()}
    named[study.outcome] = summary.classes, group.outcome, whole.outcome
    if study.event:
        named[study.event] = EVENT_LEVELS, group.event or Described(), whole.event or Described()
    shares = {}
    for name, (occurring, own, of_all) in named.items():
        rows = group.rows - own.empty
        shares[column_key(name)] = _Contribution(rows, own.weight or rows, occurring, own, of_all)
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
            counted = dict(zip(column.levels, counts.clip(0).astype(int).tolist(), strict=True))
            columns[column.name] = Described(counts=counted)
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
    """Whether every site's values are 0 and 1."""
    moments = [(s.own.mean, s.own.spread or 0) for s in shares if s.own.mean is not None]
    two_valued = not any(share.own.centiles for share in shares)
    return two_valued and bool(moments) and all(abs(s**2 - m * (1 - m)) < 1e-9 for m, s in moments)


def _of_column(
    column: Column, shares: list[_Contribution], rows: int, binary: bool
) -> Iterator[Figure]:
    name, empty = column.name, sum(share.own.empty for share in shares)
    known = sum(share.rows for share in shares)
    yield Figure(name, "", "known", known, rows)
    yield Figure(name, "", "empty", empty, rows)
    yield Figure(name, "", "not held", rows - known - empty, rows)
    shares = [share for share in shares if share.rows]
    for level in column.levels:
        if given := [s for s in shares if level in s.whole.counts or level not in s.levels]:
            least, most, weight = map(
                sum, zip(*(_in_level(one, level) for one in given), strict=True)
            )
            counts = {"count": least} if least == most else {"at least": least, "at most": most}
            yield from _counted(name, level, counts, weight, given)
    if given := [share for share in shares if share.own.mean is not None]:
        behind, weights = sum(s.rows for s in given), np.array([s.weight for s in given])
        means, spreads = np.array([(s.own.mean, s.own.spread) for s in given]).T
        mean = weights @ means / weights.sum()
        if not binary:
            squares = weights @ (spreads**2 + (means - mean) ** 2) / weights.sum()
            yield Figure(name, "", "mean", mean, behind)
            yield Figure(name, "", "sd", np.sqrt(squares * behind / max(behind - 1, 1)), behind)
        else:
            # A weighted mean does not tell how many rows there are.
            counts = {} if any(s.own.weight for s in given) else {"count": round(mean * behind)}
            yield from _counted(name, "1", counts, mean * weights.sum(), given)
    if given := [share for share in shares if share.own.centiles]:
        for statistic, value in zip(QUARTILES, _quartiles(given), strict=True):
            yield Figure(name, "", statistic, value, sum(share.rows for share in given))


def _in_level(share: _Contribution, level: str) -> tuple[float, float, float]:
    """The least and most rows that the totals allow, and their weight if held back evenly."""
    own, whole = share.own, share.whole
    weights, totals = own.weights or own.counts, whole.weights or whole.counts
    if level in own.counts or level not in share.levels:
        return own.counts.get(level, 0), own.counts.get(level, 0), weights.get(level, 0)
    hidden = whole.counts.keys() - own.counts.keys()
    rest, others = share.rows - sum(own.counts.values()), hidden - {level}
    least = max(rest - sum(whole.counts[one] for one in others), 0)
    part = totals[level] / (sum(totals[one] for one in hidden) or 1)
    return least, min(rest, whole.counts[level]), part * (share.weight - sum(weights.values()))


def _counted(
    name: str, level: str, counts: Mapping[str, float], weight: float, given: list[_Contribution]
) -> Iterator[Figure]:
    behind = sum(share.rows for share in given)
    for statistic, count in counts.items():
        yield Figure(name, level, statistic, count, behind)
    yield Figure(name, level, "percent", 100 * weight / sum(s.weight for s in given), behind)


def _quartiles(shares: list[_Contribution]) -> Floats:
    """Of the mixture of the sites' laws, each linear in normal scores between its centiles."""
    if len(shares) == 1:
        step = (len(shares[0].own.centiles) + 1) // 4
        return np.array(shares[0].own.centiles[step - 1 :: step])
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
