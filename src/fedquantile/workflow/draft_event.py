"""A draft's event: its coding, quantiles that the follow-up reaches, and the hint to name one."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.data.events import as_events, kaplan_meier
from fedquantile.data.names import column_key, is_code, plain_spelling, sorted_levels
from fedquantile.data.reading.frames import event_levels
from fedquantile.data.reading.raw import RawTable
from fedquantile.errors import DataWarning, InputError, quoted
from fedquantile.notes import warn

_TIME = re.compile(
    r"time|day|week|month|year|surviv|follow|duration|(^|_)(t|os|[dpre]fs|tte|fu|aval)($|_)"
)
_EVENT = re.compile(
    r"die[ds]|death|dead|deceas|event|cens|cnsr|alive|relaps|recur|fail|(^|[_.]|f)stat(us)?$"
)
_NOT_EVENT = re.compile(r"marital|smok|employ|insur|nod(e|al)|receptor|prevent|licens|_or_")
_QUANTILES = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75)
_MOST_VALUES = 10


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
    settings = {"event": name, "event_observed": [*observed], "event_censored": censored}
    return settings | {"quantiles": _reached(y[known], event[known] == 1)}, cells


def hint_of_event(raw: RawTable, outcome: str, positions: Iterable[int]) -> list[str]:
    """Warn of a time beside a likely event column, and return the comments for the study file."""
    likely = [
        name
        for position in positions
        if _EVENT.search(column_key(name := raw.name(position)))
        and not _NOT_EVENT.search(column_key(name))
        and 2 <= len(set(map(plain_spelling, event_levels(raw, position).categories))) <= 3
    ]
    if not likely or not _TIME.search(column_key(outcome)):
        return []
    flag = f"--event {likely[0]}" if len(likely) == 1 else "--event and the one that ends this time"
    warn(
        DataWarning,
        f"The outcome {outcome!r} looks like a time, and {quoted(likely)} like its event. If some "
        f"times are censored, give {flag}: otherwise each counts as an event, and "
        "the results are wrong.",
    )
    return [f"If some times are censored, draft again with {flag}."]


def _reached(y: Floats, event: Any) -> tuple[float, ...]:
    """Quantiles well within the follow-up, since a site's subgroups run out of events sooner."""
    times, surviving = kaplan_meier(y, event)
    share = 1 - surviving[times.searchsorted(np.quantile(y, 0.95, method="lower"))]
    if event.mean() > 0.95:
        return (0.1, 0.5, 0.9)
    reached = [quantile for quantile in _QUANTILES if quantile <= 0.8 * share]
    return tuple(reached[len(reached) > 1 :][-3:]) or _QUANTILES[:1]
