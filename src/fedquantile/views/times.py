"""The report's words and tables on a time to an event."""

from collections.abc import Iterator, Sequence

from fedquantile.document import Block, Text
from fedquantile.quantile.model import ModelState
from fedquantile.steps.run import RunResult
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
    yield (
        "Times were right-censored, and each site fitted Portnoy's censored regression quantiles, "
        "assuming that censoring was independent of the time given the variables."
    )
    if any(not site.reached.all() for state in timed for site in state.result.sites):
        yield "Each quantile was estimated from the sites whose follow-up reached it."


def findings(run: RunResult) -> Iterator[Block]:
    for row in run.overall.query("method == 'borrowing'").itertuples():
        upper = f"{row.with_upper:.0%} of the rows" if row.with_upper else "No row"
        yield Text(
            f"With those that censoring leaves open, it is {row.coverage_at_most:.1%}. The "
            f"median lower bound is {row.median_lower:.3g}. {upper} got an upper bound.",
            f"The {percent(row.confidence_level)} bounds surely held {row.coverage:.1%} of "
            f"{row.rows:,} held-out times.",
        )
