"""Table 1 and the flow of rows, from the sites' descriptions."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy.special import ndtri

from fedquantile.arrays import Floats
from fedquantile.disclosure.messages.description import EVENT_LEVELS, Described, Description, Group
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.document import Grid
from fedquantile.errors import InputError, quoted
from fedquantile.study.column import Column
from fedquantile.study.names import column_key
from fedquantile.study.study import Study
from fedquantile.tables.design import Design

QUARTILES = {"lower quartile": 0.25, "median": 0.5, "upper quartile": 0.75}
_GRID = ndtri((np.arange(400) + 0.5) / 400)
NOT_GIVEN, NOT_HELD = "not given", "not held"

_LEFT_OUT = {
    "No outcome": "no_outcome",
    "Zero weight": "zero_weight",
    "Empty cells": "incomplete",
    "Too rare to release": "rare",
}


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


_Figures: TypeAlias = dict[tuple[str, str, str], Figure]  # by column, level and statistic


def table_one(
    study: Study, summaries: Sequence[Summary], *, by_exposure: bool = True, by_site: bool = True
) -> pd.DataFrame:
    """Texts: Characteristic, Statistic, All sites, each level of each exposure, and each site."""
    labels = {column.name: column.label or column.name for column in study.columns}
    found: dict[tuple[str, str, str], _Figures] = {}
    for site, exposure, group, *rest in descriptive_statistics(study, summaries).to_numpy():
        if (by_site or not site) and (by_exposure or not exposure):
            figure = Figure(*rest)
            found.setdefault((site, exposure, group), {})[figure[:3]] = figure
    groups = list(found.values())
    by_name = {summary.site: summary.policy.min_cell for summary in summaries}
    cells = [by_name.get(site, 1) for site, _, _ in found]
    lines = [
        [name.capitalize(), "n", *(f"{one['', '', name].value:,.0f}" for one in groups)]
        for name in ("rows", "people")
        if ("", "", name) in groups[0]
    ]
    for column in described_columns(study):
        if study.event and column.name == study.outcome:
            column = replace(column, label=f"Follow-up: {column.label or column.name}")
        lines += _lines(column, groups, cells)
    names = [f"{labels[by]}: {group}" if by else site or "All sites" for site, by, group in found]
    return pd.DataFrame(lines, columns=["Characteristic", "Statistic", *names])


def table_notes(study: Study, summaries: Sequence[Summary]) -> list[str]:
    """What a reader of that table must know."""
    cell = max(summary.policy.min_cell for summary in summaries)
    described = {s.site: s.description for s in summaries if s.description is not None}
    notes = [
        "The table is of the rows that were analysed. A percentage is of those with a value.",
        f"Sites hold back a figure that would show fewer than {cell} people, and enough others to "
        "hide it. A count is then the range that the totals allow, with an estimated percentage, "
        "and a figure that rests on fewer rows says on how many.",
        f"A level of fewer than {cell} people at a site counts as empty there, so its total can be "
        f"too low. Fewer than {cell} empty cells count as the values with which they were filled.",
    ]
    if described:
        notes.append(
            "Quartiles are estimated from means of neighbouring values at each site, and the "
            "outcome's mean and SD are rounded there, so that neither gives any row's value."
        )
    if study.event:
        notes.append(
            "Follow-up is the time to the event or to censoring, whichever came first. Its mean "
            "and median are not those of the time to the event."
        )
    if study.weight:
        notes.append(f"All but the counts and empty cells are weighted by {study.weight!r}.")
    if bare := [summary.site for summary in summaries if summary.site not in described]:
        gives = (
            "only rows" if study.weight else "only counts, means and SDs, imputed cells included"
        )
        notes.append(
            f"The summary of {quoted(bare)} is of format 1, or was written for one purpose. It "
            f"gives {gives}: no outcome, quartiles, empty cells or exposure groups."
        )
    for exposure in study.exposures:
        split = {
            s for s, one in described.items() if any(g.exposure == exposure for g in one.groups)
        }
        if not split:
            notes.append(
                f"No site splits its rows by {exposure!r}. That takes a few levels, or 0 and 1."
            )
        elif unsplit := [summary.site for summary in summaries if summary.site not in split]:
            notes.append(f"The groups of {exposure!r} lack the rows of {quoted(unsplit)}.")
    return notes


def _lines(column: Column, groups: list[_Figures], cells: list[int]) -> Iterator[list[str]]:
    """`cells` has each site's `min_cell`, below which it releases no level; 1 for other groups."""
    name, whole = column.name, groups[0]
    title = (column.label or name) + (f" ({column.unit})" if column.unit else "")

    def line(statistic: str, level: str, form: str, *wanted: str, places: int = 0) -> list[str]:
        return [
            title,
            statistic,
            *(_cell(one, name, level, form, wanted, places) for one in groups),
        ]

    binary = (name, "1", "percent") in whole
    for level in ("1",) if binary and not column.levels else column.levels:
        texts = line(f"{level}, n (%)", level, "", "percent")
        for position, cell in enumerate(cells, start=2):
            if column.levels and cell > 1 and texts[position] == "0 (0.0)":
                texts[position] = f"<{cell}"
        yield texts
    if not column.levels and not binary:
        sd = whole[name, "", "sd"].value if (name, "", "sd") in whole else 0
        yield line("mean (SD)", "", "{} ({})", "mean", "sd", places=_places(sd, 3))
        if (name, "", "median") in whole:
            low, _, high = (whole[name, "", statistic].value for statistic in QUARTILES)
            wanted, places = (
                ("median", "lower quartile", "upper quartile"),
                _places(high - low or sd, 2),
            )
            yield line("median (quartiles)", "", "{} ({} to {})", *wanted, places=places)
    for statistic in ("empty", NOT_HELD):
        if whole[name, "", statistic].value:
            found = (one.get((name, "", statistic)) for one in groups)
            counts = (f"{f.value:,.0f} ({100 * f.value / f.rows:.1f})" if f else "" for f in found)
            yield [title, f"{statistic}, n (%)", *counts]


def _cell(
    figures: _Figures, name: str, level: str, form: str, wanted: Sequence[str], places: int
) -> str:
    if (known := figures.get((name, "", "known"))) is None:
        return ""  # the exposure itself
    if (first := figures.get((name, level, wanted[0]))) is None:
        return NOT_HELD if figures[name, "", NOT_HELD].value == known.rows else NOT_GIVEN
    fewer = first.rows < known.value
    if count := figures.get((name, level, "count")):
        return f"{count.value:,.0f}{f'/{first.rows:,}' * fewer} ({first.value:.1f})"
    if least := figures.get((name, level, "at least")):
        most = figures[name, level, "at most"].value
        return f"{least.value:,.0f} to {most:,.0f}{f'/{first.rows:,}' * fewer} ({first.value:.1f})"
    values = (f"{figures[name, level, one].value:z,.{places}f}" for one in wanted)
    text = form.format(*values) if form else f"{first.value:.1f}%"
    return text + f", of {first.rows:,}" * fewer


def _places(spread: float, digits: int) -> int:
    """The decimal places that give `spread` so many digits."""
    return min(max(digits - 1 - math.floor(math.log10(spread)), 0), 12) if spread > 0 else 2


def table_grid(table: pd.DataFrame) -> Grid:
    """Some columns of `table_one`, with each variable named once."""
    shown = table.copy()
    shown.iloc[shown.iloc[:, 0].duplicated(), 0] = ""
    return Grid(list(shown.columns), "nn", shown.to_numpy().tolist())


def flow_of_rows(
    summaries: Sequence[Summary], refused: Mapping[str, str] | None = None
) -> pd.DataFrame:
    """A line for each site, for each `refused` one with its reason, and last for all.

    The columns are Site, Read, each reason for which any row was left out, Analysed, Imputed (if
    any of those were), 'In NAME' for each model of a plan, and Remark. A refused site's counts are
    missing.
    """
    if both := [summary.site for summary in summaries if summary.site in (refused or {})]:
        raise InputError(f"{quoted(both)} sent a summary, and so was not refused.")
    lines = []
    models = dict.fromkeys(
        name for one in summaries for name in (*one.models, *one.models_left_out)
    )
    for summary in summaries:
        rows, cell = summary.rows, summary.policy.min_cell
        # Format 1 has smaller counts.
        out = {t: n * (n >= cell) for t, field in _LEFT_OUT.items() for n in [getattr(rows, field)]}
        counts = {"Read": rows.used + sum(out.values()), **out, "Analysed": rows.used}
        in_models = {
            f"In {name}": summary.models[name].rows.used if name in summary.models else 0
            for name in models
        }
        lines.append(counts | {"Imputed": rows.imputed or 0} | in_models)
    counted = pd.DataFrame(lines, dtype="Int64")
    counted = counted.loc[:, counted.any() | counted.columns.str.startswith("In ")]
    absent = counted.reindex(range(-len(refused or {}), 0))
    frame = pd.concat([counted, absent, counted.sum().to_frame().T], ignore_index=True)
    frame.insert(0, "Site", [*(one.site for one in summaries), *(refused or {}), "All sites"])
    reasons = (f"Refused. {reason}".strip() for reason in (refused or {}).values())
    return frame.assign(Remark=[*map(_remark, summaries), *reasons, ""])


def flow_note(summaries: Sequence[Summary]) -> str:
    """What a reader of that flow must know."""
    cell = max(summary.policy.min_cell for summary in summaries)
    return (
        f"A site gives a count of fewer than {cell} people as 0, so it may have read a few more "
        "rows than are shown. A refused site gives no count."
    )


def _remark(summary: Summary) -> str:
    remarks = {
        f"Withholds {quoted(summary.withheld)}.": summary.withheld,
        f"Too many empty cells in {quoted(summary.sparse)}.": summary.sparse,
        "In no coefficient.": summary.task == "regression" and not summary.models,
    }
    remarks |= {f"Not in {name!r}. {why}": True for name, why in summary.models_left_out.items()}
    return " ".join(text for text, applies in remarks.items() if applies)


def flow_grid(flow: pd.DataFrame) -> Grid:
    cells = flow.to_numpy(object, na_value="")
    rows = [[c if isinstance(c, str) else f"{c:,}" for c in row] for row in cells]
    return Grid(list(flow.columns), "n".ljust(flow.shape[1] - 1, "f") + "t", rows)
