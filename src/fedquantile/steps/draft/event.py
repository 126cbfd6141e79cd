"""A draft's event: its coding, and the columns and quantiles that the events can carry."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.rules import coded_columns
from fedquantile.disclosure.site import Door
from fedquantile.errors import FedQuantileError, InputError, quoted
from fedquantile.notes import recorded
from fedquantile.steps.draft.advice import NONE
from fedquantile.study.names import is_code, plain_spelling, sorted_levels
from fedquantile.tables.events import (
    as_events,
    event_levels,
    is_likely_event,
    kaplan_meier,
    may_be_event,
)
from fedquantile.tables.readers.cells import RawTable
from fedquantile.tables.rows import Rows
from fedquantile.tables.splits import random_order

_QUANTILES = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75)
_MOST_VALUES = 10
_MOST_SITES, _MOST_ROWS = 7, 3000  # at which, and on which, the fit is tried
_MOST_WITHOUT_EVENTS = 0.1  # of the rows; with more, a fit reaches no quantile


def event_settings(
    raw: RawTable, position: int, observed: Sequence[str], y: Floats
) -> tuple[dict[str, Any], Any]:
    """The study's settings for this event column, and its cells."""
    name, cells = raw.name(position), event_levels(raw, position)
    values = sorted_levels(map(plain_spelling, cells.categories))
    censored = [value for value in values if observed and not is_code(value, observed)]
    if observed and (not 0 < len(censored) < len(values) or len(values) > _MOST_VALUES):
        raise InputError(
            f"{raw.source}: column {name!r} has the values {quoted(values)}. --event-observed must "
            "list those that mean an event, and leave a few that mean a censored time."
        )
    where = f"{raw.source}: column {name!r}"
    event = as_events(cells, raw.n_rows, where, column=name, observed=observed, censored=censored)
    known = ~np.isnan(event) & ~np.isnan(y)
    if not event[known].any():
        raise InputError(f"{where} shows no event in any row with a time. Check --event.")
    return {"event": name, "event_observed": [*observed], "event_censored": censored}, cells


def require_no_event(raw: RawTable, outcome: str, positions: Iterable[int]) -> None:
    """Refuse a time beside a likely event column, since each censored time would be an event."""
    likely = [
        name
        for position in positions
        if may_be_event(name := raw.name(position), outcome)
        and is_likely_event(name, pd.Series(event_levels(raw, position)), outcome)
    ]
    if not likely:
        return
    flag = f"--event {likely[0]}" if len(likely) == 1 else "--event and the one that ends this time"
    raise InputError(
        f"The outcome {outcome!r} looks like a time, and {quoted(likely)} like its event. If some "
        f"times are censored, give {flag}. If none is, give --event {NONE}."
    )


def without_events(rows: Rows, policy: Policy) -> dict[str, str]:
    """The columns with large levels that have hardly any event, such as a reason for leaving."""
    if rows.event is None:
        return {}
    rows, found = rows.take(rows.usable), {}
    assert rows.event is not None
    for name, codes in coded_columns(rows.table).items():
        known = ~rows.table.select([name]).empty_cells(0)
        few = np.bincount(codes[known], rows.event[known]) < policy.min_cell
        if few[codes[known]].mean() > _MOST_WITHOUT_EVENTS:
            found[name] = f"many rows are in its levels with fewer than {policy.min_cell} events"
    return found


def reached_quantiles(rows: Rows, sites: Sequence[Ints], policy: Policy) -> tuple[float, ...]:
    """Quantiles well within the follow-up, which the fit reaches in all arms at most sites."""
    from fedquantile.quantile.site_models import site_part

    used = rows.take(rows.usable)
    assert used.event is not None
    times, surviving = kaplan_meier(used.y, used.event)
    share = 1 - surviving[times.searchsorted(np.quantile(used.y, 0.95, method="lower"))]
    reaches = []
    for site in sorted(sites, key=len, reverse=True)[:_MOST_SITES]:
        some = site[np.sort(random_order(len(site))[:_MOST_ROWS])]
        try:
            with recorded():
                data = Door(rows.take(some), site="draft", policy=policy).data
                reaches.append(site_part(data, _QUANTILES[:1]).reach)
        except FedQuantileError:
            continue  # its own summary will say why
    enough = sorted(reach for reach in reaches if reach >= _QUANTILES[0])
    if reaches and not enough:
        raise InputError(
            "The events are too few for any quantile of a model on all these columns. Choose "
            "fewer with --include, or give --quantile if other sites have more events."
        )
    reach = enough[(len(enough) - 1) // 2] if enough else 1.0
    if used.event.mean() > 0.95 and reach >= 0.9:
        return (0.1, 0.5, 0.9)
    reached = [quantile for quantile in _QUANTILES if quantile <= min(0.8 * share, reach)]
    return tuple(reached[len(reached) > 1 :][-3:]) or _QUANTILES[:1]
