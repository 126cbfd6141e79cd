"""The report's words and tables on a time to an event."""

from collections.abc import Iterator, Sequence
from functools import partial

import pandas as pd

from fedquantile.document import Block, Gallery, Grid, Heading, Text
from fedquantile.quantile.model import ModelState
from fedquantile.steps.descriptive import CURVES_NOTE
from fedquantile.steps.run import RunResult
from fedquantile.study.column import Column
from fedquantile.study.study import Study
from fedquantile.views.model_plots import draw_survival
from fedquantile.views.style import picture
from fedquantile.wording import centile, percent


def reading(states: Sequence[ModelState]) -> Iterator[Block]:
    """What a quantile of a time means."""
    if timed := [state for state in states if state.censored]:
        quantile = float(timed[0].result.quantiles.min())
        yield Text(
            f"The outcome is a time to an event, and some times are censored. Its "
            f"{centile(quantile)} is the time by which {percent(quantile)} of people with those "
            "columns have had the event, so a positive slope means that the event comes later."
        )


def methods(states: Sequence[ModelState]) -> Iterator[str]:
    if not (timed := [state for state in states if state.censored]):
        return
    who = "each site fitted" if all(state.totals is None for state in timed) else "we fitted"
    yield (
        f"Times were right-censored, and {who} Portnoy's censored regression quantiles, "
        "assuming that censoring was independent of the time given the variables."
    )


def survival(study: Study, curves: pd.DataFrame) -> Iterator[Block]:
    """Kaplan and Meier's curves by each exposure, with the numbers at risk."""
    columns = {column.name: column for column in study.columns}
    split = curves[curves["exposure"] != ""]
    for name, own in (split if len(split) else curves).groupby("exposure", sort=False):
        column = columns.get(str(name), Column("All sites"))
        title = column.label or column.name
        own = own.assign(group=[column.label_of(level) or title for level in own["group"]])
        draw = partial(draw_survival, curves=own, outcome=study.outcome_column)
        yield Heading(about := f"Kaplan-Meier curves{f' by {title}' * bool(name)}")
        yield Gallery([picture(draw, about, 3.0, 5.0)])
        at_risk = own.pivot_table("at_risk", "group", "time", sort=False).sort_index(axis=1)
        rows = [
            [str(group), *("" if pd.isna(n) else f"{n:,.0f}" for n in row)]
            for group, row in at_risk.iterrows()
        ]
        yield Grid(["At risk at time", *(f"{time:g}" for time in at_risk.columns)], "n", rows)
    yield Text(CURVES_NOTE, small=True)


def findings(run: RunResult) -> Iterator[Block]:
    for row in run.overall.query("method == 'borrowing'").itertuples():
        upper = f"{row.with_upper:.0%} of the rows" if row.with_upper else "No row"
        yield Text(
            f"With those that censoring leaves open, it is {row.coverage_at_most:.1%}. The "
            f"median lower bound is {row.median_lower:.3g}. {upper} got an upper bound.",
            f"The {percent(row.confidence_level)} bounds surely held {row.coverage:.1%} of "
            f"{row.rows:,} held-out times.",
        )
