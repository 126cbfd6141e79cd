"""Table 1 as a paper prints it, and the notes that go under it."""

import math
from collections.abc import Iterator, Sequence
from typing import TypeAlias

import pandas as pd
from msgspec.structs import replace

from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import quoted
from fedquantile.steps.describe.pooling import (
    QUARTILES,
    Figure,
    described_columns,
    descriptive_statistics,
)
from fedquantile.study.column import Column
from fedquantile.study.study import Study

NOT_GIVEN, NOT_HELD = "not given", "not held"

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
