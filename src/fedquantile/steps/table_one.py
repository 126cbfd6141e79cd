"""Table 1 as a paper prints it."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np
import pandas as pd
from msgspec.structs import replace

from fedquantile.disclosure.messages.description import Description
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.document import Grid
from fedquantile.errors import quoted
from fedquantile.quantile.totals.census import described_columns
from fedquantile.steps.descriptive import (
    FEWEST_FOR_PERCENT,
    LEAST_COUNT,
    LEAST_PERCENT,
    NOT_HELD,
    QUARTILES,
    Figure,
    descriptive_statistics,
)
from fedquantile.study.column import Column
from fedquantile.study.study import Study

NOT_GIVEN, HELD_BACK = "not given", "held back"
_AT_LEAST = "\N{GREATER-THAN OR EQUAL TO}"
_Figures: TypeAlias = dict[tuple[str, str, str], Figure]  # by column, level and statistic


def table_one(
    study: Study,
    summaries: Sequence[Summary],
    exact: Description | None = None,
    *,
    by_site: bool = True,
) -> pd.DataFrame:
    """Texts: Characteristic, Statistic, All sites, each level of each exposure, and each site.

    After an exposure's levels comes the largest standardised difference between two of them.
    """
    columns = {column.name: column for column in study.columns}
    found: dict[tuple[str, str, str], _Figures] = {}
    for site, exposure, group, *rest in descriptive_statistics(study, summaries, exact).to_numpy():
        if by_site or not site:
            figure = Figure(*rest)
            found.setdefault((site, exposure, group), {})[figure[:3]] = figure
    groups = list(found.values())
    lines = [
        [name.capitalize(), "n", *(f"{one['', '', name].value:,.0f}" for one in groups)]
        for name in ("rows", "people")
        if ("", "", name) in groups[0]
    ]
    for column in described_columns(study):
        if study.event and column.name == study.outcome:
            column = replace(column, label=f"Follow-up: {column.label or column.name}")
        lines += _lines(column, groups)
    names = [
        f"{columns[by].label or by}: {columns[by].label_of(group)}" if by else site or "All sites"
        for site, by, group in found
    ]
    table = pd.DataFrame(
        [line[: 2 + len(names)] for line in lines], columns=["Characteristic", "Statistic", *names]
    )
    exposures = [by for _, by, _ in found]
    for by in reversed(dict.fromkeys(filter(None, exposures))):
        arms = [one for name, one in zip(exposures, groups, strict=True) if name == by]
        texts = [
            _difference(arms, *line[-2:]) if len(line) > 2 + len(names) else "" for line in lines
        ]
        title = "SMD" + f" by {columns[by].label or by}" * (len({*exposures}) > 2)
        table.insert(2 + exposures.index(by) + len(arms), title, texts, allow_duplicates=True)
    return table


def _difference(arms: Sequence[_Figures], name: str, level: str) -> str:
    """The standardised difference of a mean, or of a level's share."""
    if level:
        means = np.array(
            [one[key].value / 100 for one in arms if (key := (name, level, "percent")) in one]
        )
        variances = means * (1 - means)
    else:
        given = [one for one in arms if (name, "", "sd") in one]
        means, spreads = (
            np.array([one[name, "", key].value for one in given]) for key in ("mean", "sd")
        )
        variances = np.square(spreads)
    if len(means) < max(len(arms), 2) or not variances.any():
        return ""
    pooled = np.sqrt(np.maximum(variances + variances[:, None], 1e-300) / 2)
    return f"{(np.abs(means - means[:, None]) / pooled).max():.2f}"


def table_notes(
    study: Study, summaries: Sequence[Summary], exact: Description | None = None
) -> list[str]:
    """What a reader of that table must know."""
    cell = max(summary.policy.min_cell for summary in summaries)
    described = {s.site: s.description for s in summaries if s.description is not None}
    notes = [
        "The table is of the rows that were analysed. A percentage is of those with a value.",
        f"A count of fewer than {cell} people is held back, and a site gives so few empty cells as "
        "0. A figure that rests on fewer rows says on how many. "
        f"{_AT_LEAST} marks a lower limit, where some count is held back.",
    ]
    if exact:
        notes.append(
            "The figures of all sites together are exact, from sealed totals. Quartiles are read "
            "from a fine grid. Each site's own figures carry noise, and so do not add up to them. "
            "A count that is held back may follow from the others, so merge such a level before "
            "you publish."
        )
    elif any(summary.noise for summary in summaries):
        notes.append(
            "Every figure carries a little secret noise, and each site rounds its counts at "
            "random to fives. For the exact table, ask for sealed totals with "
            "`combine --method iterative`."
        )
    notes.append(
        f"A site of fewer than {FEWEST_FOR_PERCENT} rows has no percentage of a rounded count. "
        f"{NOT_HELD!r} counts all the rows of a site that lacks the column, or has over half of "
        "it empty."
    )
    if not exact and (silent := [one.site for one in summaries if not one.rows.used]):
        notes.append(f"It lacks the people of {quoted(silent)}, whose summaries hold no figure.")
    if study.exposures:
        notes.append("SMD is the standardised mean difference, or the largest between two groups.")
    summaries = [] if exact else [one for one in summaries if one.rows.used]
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
        each = {"": exact} if exact else described
        levels = {
            site: {group.level for group in one.groups if group.exposure == exposure}
            for site, one in each.items()
        }
        if not (every := set().union(*levels.values())):
            notes.append(
                f"The rows are not split by {exposure!r}. That takes a few levels, or 0 and 1, "
                "with enough people in each."
            )
        elif unsplit := [one.site for one in summaries if levels.get(one.site) != every]:
            notes.append(
                f"The groups of {exposure!r} may lack rows of {quoted(unsplit)}, since a site "
                "leaves out a small group."
            )
    return notes


def _lines(column: Column, groups: list[_Figures]) -> Iterator[list[str]]:
    """A line that has a standardised difference ends with its column's name and its level."""
    name, whole = column.name, groups[0]
    title = (column.label or name) + (f" ({column.unit})" if column.unit else "")

    def line(statistic: str, form: str, wanted: Sequence[str], places: int) -> list[str]:
        return [title, statistic, *(_number(one, name, form, wanted, places) for one in groups)]

    binary = any(key[:2] == (name, "1") for key in whole)
    for level in column.levels or ("1",) * binary:
        counts = (_count(one, name, level) for one in groups)
        yield [title, f"{column.label_of(level)}, n (%)", *counts, name, level]
    if not column.levels and not binary:
        sd = next((one[name, "", "sd"].value for one in groups if (name, "", "sd") in one), 0)
        yield [*line("mean (SD)", "{} ({})", ("mean", "sd"), _places(sd, 3)), name, ""]
        if (name, "", "median") in whole:
            low, _, high = (whole[name, "", statistic].value for statistic in QUARTILES)
            wanted = "median", "lower quartile", "upper quartile"
            yield line("median (quartiles)", "{} ({} to {})", wanted, _places(high - low or sd, 2))
    for statistic in ("empty", NOT_HELD):
        if (overall := whole.get((name, "", statistic))) is None or overall.value:
            yield [title, f"{statistic}, n (%)", *(_gaps(one, name, statistic) for one in groups)]


def _gaps(figures: _Figures, name: str, statistic: str) -> str:
    if (found := figures.get((name, "", statistic))) is None:
        return HELD_BACK * ((name, "", "known") in figures)
    return f"{found.value:,.0f} ({100 * found.value / found.rows:.1f})"


def _lacking(figures: _Figures, name: str) -> str:
    if (known := figures.get((name, "", "known"))) is None:
        return ""  # the exposure itself
    lacking = figures.get((name, "", NOT_HELD))
    return NOT_HELD if (lacking and lacking.value == known.rows) else NOT_GIVEN


def _count(figures: _Figures, name: str, level: str) -> str:
    count, percent, least, least_percent = (
        figures.get((name, level, statistic))
        for statistic in ("count", "percent", LEAST_COUNT, LEAST_PERCENT)
    )
    sign, count, percent = _AT_LEAST * bool(least), count or least, percent or least_percent
    number = f"{sign}{count.value:,.0f}" if count and (count.value or not least) else ""
    if percent is None:
        return number or (HELD_BACK if least else _lacking(figures, name))
    share = f"{sign}{percent.value:.1f}"
    return f"{number} ({share})" if number else f"{share}%"


def _number(figures: _Figures, name: str, form: str, wanted: Sequence[str], places: int) -> str:
    if (first := figures.get((name, "", wanted[0]))) is None:
        return _lacking(figures, name)
    values = [figures[name, "", statistic].value for statistic in wanted]
    if "median" in wanted and not any(value % 1 for value in values):
        places = 0
    text = form.format(*(f"{value:z,.{places}f}" for value in values))
    return text + f", of {first.rows:,}" * (first.rows < figures[name, "", "known"].value)


def _places(spread: float, digits: int) -> int:
    """The decimal places that give `spread` so many digits."""
    return min(max(digits - 1 - math.floor(math.log10(spread)), 0), 12) if spread > 0 else 2


def table_grid(table: pd.DataFrame) -> Grid:
    """Some columns of `table_one`, with each variable named once."""
    shown = table.copy()
    shown.iloc[shown.iloc[:, 0].duplicated(), 0] = ""
    return Grid(list(shown.columns), "nn", shown.to_numpy().tolist())
