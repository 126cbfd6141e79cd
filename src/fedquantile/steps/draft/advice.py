"""What a draft cannot know from the cells: whose rows repeat, codes, events and knots."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.rules import coded_columns
from fedquantile.errors import InputError, quoted
from fedquantile.study.column import Column, with_codes
from fedquantile.study.formula import Formula
from fedquantile.study.names import MissingCode, is_code, level_text, plain_spelling, sorted_levels
from fedquantile.study.study import Study
from fedquantile.study.variables import Variable
from fedquantile.tables.checks.cells import USUAL_CODES, doubt_of, suspect_codes, unexplained_codes
from fedquantile.tables.checks.identifiers import (
    FEW_VALUES,
    clusters_the_outcome,
    may_be_people,
    name_words,
    named_as,
    repeats,
)
from fedquantile.tables.events import (
    as_events,
    event_levels,
    is_likely_event,
    kaplan_meier,
    may_be_event,
)
from fedquantile.tables.numbers import is_number, looks_numeric
from fedquantile.tables.readers.cells import RawTable
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import without_codes
from fedquantile.tables.typing import column_levels

NONE = "false"  # as an option's value: there is no id, no event or no missing code
_NO_ID = re.compile(r"^-?\d*[.,]\d*[1-9]|^\d{1,4}[-/.]\d\d?[-/.]\d")  # a fraction or a date
_SITE = re.compile(r"hosp|site|cent(re|er)|clinic")
_QUANTILES = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75)
_MOST_VALUES = 10
_MOST_SITES, _MOST_ROWS = 7, 3000  # at which, and on which, the fit is tried
_MOST_WITHOUT_EVENTS = 0.1  # of the rows; with more, a fit reaches no quantile
# Harrell's placements for a restricted cubic spline. The outer two are the boundary.
_FOUR, _THREE = (0.05, 0.35, 0.65, 0.95), (0.1, 0.5, 0.9)
_PEOPLE_FOR_FOUR = 100


def found_id(
    raw: RawTable, positions: Sequence[int], sites: Ints, outcome: Any, min_rows: int
) -> int | None:
    """The column among `positions` which shows that rows belong together. `sites` are codes."""
    named = [j for j in positions if raw.name(j) and raw.positions(raw.name(j)) == [j]]
    position = _repeating_id(raw, named, sites)
    if position is None and (position := _clustering(raw, named, sites, outcome)) is None:
        return None
    name, ids = raw.name(position), pd.Series(column_levels(raw, position))
    most = ids.groupby(sites).nunique().max()
    if ids.hasnans or most < min_rows:
        fault = (
            f"{ids.isna().sum():,} of its cells are empty. If it does, fill them."
            if ids.hasnans
            else f"no site has more than {most} of its values, and the policy needs {min_rows} "
            f"people. If it does, give --id {_typed(name)}, and a policy with a lower min_rows."
        )
        raise InputError(
            f"{raw.source}: column {name!r} seems to say whose row it is, but {fault} If each row "
            f"is another person, give --id {NONE}."
        )
    return position


def _repeating_id(raw: RawTable, positions: Iterable[int], sites: Ints) -> int | None:
    """An identifier of people, by its name or cells, in which some have several rows."""
    found = {}
    for position in positions:
        name = raw.name(position)
        if not may_be_people(name, [cell.strip() for cell in raw.columns[position].head()]):
            continue
        ids = pd.Series(column_levels(raw, position))
        # Sites often number their own people from 1.
        pairs = pd.DataFrame({"site": sites, "id": ids}).dropna()
        if repeats(name, ids) and pairs.duplicated().any():
            found[position] = named_as(name) == "person", ids.nunique()
    return max(found, key=found.__getitem__, default=None)


def _clustering(raw: RawTable, positions: Iterable[int], sites: Ints, outcome: Any) -> int | None:
    """A column of whole numbers or text whose rows have very similar outcomes within a site."""
    if isinstance(outcome, pd.Categorical):
        outcome = np.where(outcome.codes < 0, np.nan, outcome.codes)
    found = {}
    for position in positions:
        name, cells = raw.name(position), raw.columns[position]
        first = {cell.strip() for cell in cells.head()}
        # In a table of several hospitals, each will be a site with an intercept of its own.
        if len(first) < 30 or any(map(_NO_ID.search, first)) or _SITE.search(name_words(name)):
            continue
        numbers = looks_numeric(cells)
        if np.isinf(numbers).any():
            codes = column_levels(raw, position).codes.astype(np.int64)
        else:
            codes = pd.factorize(numbers, sort=True)[0]
        # No person has so many of the rows as a usual value of a quantity, such as 0, has.
        if codes.min() < 0 or np.bincount(codes).max() > 0.1 * len(codes):
            continue
        ranks = pd.Series(outcome).groupby(sites).rank(pct=True).to_numpy()
        within = sites.astype(np.int64) * (codes.max() + 1) + codes
        # The square of an outcome also has the same value wherever the outcome has.
        if (
            clusters_the_outcome(within, ranks)
            and abs(pd.Series(ranks).corr(pd.Series(codes))) < 0.9
        ):
            found[position] = named_as(name) is not None, -codes.max()
    return max(found, key=found.__getitem__, default=None)


def given_codes(raw: RawTable, options: Iterable[str]) -> dict[str, list[str]]:
    """The values of `--missing-code`, by the column's name, with "" for all columns."""
    codes: dict[str, list[str]] = defaultdict(list)
    for option in options:
        name, _, listed = option.rpartition("=")
        codes[name and raw.name(raw.require(name))] += listed.split(",")
    return dict(codes)


def with_settled_codes(
    columns: Iterable[Column], values: Mapping[str, Any], given: Mapping[str, list[str]]
) -> list[Column]:
    """The columns with their `given` codes, or a range that admits those which are true values.

    A likely code that is neither is refused.
    """
    settled, open_codes = [], {}
    for column in columns:
        own = given.get(column.name, [])
        column = with_codes(column, listed_codes(own))
        numbers = np.zeros(0) if column.levels else values[column.name]
        numbers = without_codes(numbers, column.missing_codes)
        found = unexplained_codes(column, numbers)
        if found and NONE in (*given.get("", ()), *own):
            # So wide that it tells no row's value, and refuses no other site's.
            end = 10.0 ** math.ceil(math.log10(np.nanmax(np.abs(numbers))) + 2)
            ends = -end if found[0] <= 0 else -math.inf, end if found[-1] > 0 else math.inf
            column = replace(column, range=ends)
        elif found:
            open_codes[column.name] = ",".join(map(level_text, found))
        settled.append(column)
    if open_codes:
        found_in = "; ".join(f"{codes} in {name!r}" for name, codes in open_codes.items())
        options = (f"--missing-code {_typed(f'{n}={codes}')}" for n, codes in open_codes.items())
        raise InputError(
            f"Some numbers look like codes for a missing value: {found_in}. If they are, give "
            f"{' '.join(options)}. For true values, put {NONE} in place of the numbers."
        )
    return settled


def listed_codes(listed: Iterable[str]) -> tuple[MissingCode, ...]:
    """The codes that `--missing-code` lists, as a study has them."""
    return Column("", missing_codes=tuple(code for code in listed if code != NONE)).missing_codes


def _typed(argument: str) -> str:
    """As any shell takes it."""
    return argument if re.fullmatch(r"[\w.,=-]+", argument) else f'"{argument}"'


def advice_on(study: Study, values: Mapping[str, Any]) -> dict[str, list[str]]:
    """What the columns may be instead, as comments for the study file."""
    advice: dict[str, list[str]] = defaultdict(list)
    if not study.classes and pd.Series(values[study.outcome]).nunique() <= FEW_VALUES:
        advice[study.outcome] += ["If its few values are classes, give --task classification."]
    for column in (study.outcome_column, *study.columns):
        outcome = column.name == study.outcome
        numbers = [level for level in column.levels if is_number(level)]
        if len(numbers) == 1 and is_code(numbers[0], USUAL_CODES):
            line = f"{'outcome_' * outcome}missing_codes = [{numbers[0]}]"
            advice[column.name] += [f"If {numbers[0]} means missing, take it out and add:", line]
        if outcome or column.levels:
            continue
        if doubt := doubt_of(column.name, values[column.name]):
            comment = f"These may be {doubt.what}. If so, {doubt.remedy}."
            advice[column.name] += [comment, *doubt.lines]
    return dict(advice)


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
        events, sizes = np.bincount(codes[known], rows.event[known]), np.bincount(codes[known])
        # At a small site every level has few events, and the totals need no more than that.
        few = events < np.minimum(policy.min_cell, sizes * rows.event.mean() / 4)
        if few[codes[known]].mean() > _MOST_WITHOUT_EVENTS:
            found[name] = "many rows are in its levels with hardly any event"
    return found


def reached_quantiles(rows: Rows) -> tuple[float, ...]:
    """Quantiles well within the follow-up of all the rows together, in every common level."""
    used = rows.take(rows.usable)
    assert used.event is not None
    if used.event.mean() > 0.95:
        return (0.1, 0.5, 0.9)
    groups, end = [np.ones(len(used), bool)], np.quantile(used.y, 0.95, method="lower")
    groups += [
        codes == code for codes in coded_columns(used.table).values() for code in np.unique(codes)
    ]
    shares = []
    for group in (group for group in groups if group.mean() > _MOST_WITHOUT_EVENTS):
        times, surviving = kaplan_meier(used.y[group], used.event[group])
        shares.append(1 - surviving[times <= end].min(initial=1))
    reached = [quantile for quantile in _QUANTILES if quantile <= 0.8 * min(shares)]
    return tuple(reached[len(reached) > 1 :][-3:]) or _QUANTILES[:1]


def suggested_spline(name: str, values: Floats, people: Ints, policy: Policy) -> str:
    """A formula's term for a spline of this column."""
    known = ~np.isnan(values) & ~np.isin(values, suspect_codes(values))
    if knots := suggested_knots(values[known], people[known], policy):
        return Formula(None, ((Variable(name, knots=knots),),)).text
    raise InputError(
        f"Column {name!r} has too few rows or different values for knots that pass the policy. "
        "Leave it out of --knots, or draft at a larger site."
    )


def suggested_knots(values: Floats, people: Ints, policy: Policy) -> tuple[float, ...]:
    """Round numbers near set quantiles, boundary included; none if the values are too few.

    Enough people lie between any two, and beyond the boundary.
    """
    count, least = len(np.unique(people)), max(policy.min_cell, policy.min_leaf)
    if count < 4 * least:
        return ()

    def heads(rows: np.ndarray) -> int:
        return len(np.unique(people[rows]))

    edge = min(1.5 * least / count, 0.25)
    for shares in (_FOUR, _THREE)[count < _PEOPLE_FOR_FOUR :]:
        aims = np.quantile(values, np.clip(shares, edge, 1 - edge))
        gaps = np.diff(aims, prepend=-np.inf, append=np.inf)
        knots = [-math.inf]
        for aim, gap in zip(aims, np.minimum(gaps[:-1], gaps[1:]), strict=True):
            passing = (
                knot
                for knot in _round_numbers(aim, gap)
                if heads((values > knots[-1]) & (values <= knot)) >= least
                and heads(values > knot) >= least
            )
            if (knot := next(passing, None)) is not None:
                knots.append(knot)
        if len(knots) > len(shares):
            return tuple(knots[1:])
    return ()


def _round_numbers(aim: float, gap: float) -> list[float]:
    """Those near `aim`, nearest first, in steps of 1, 2 or 5 that are a fraction of `gap`."""
    if not gap > 0:
        return []
    power = math.floor(math.log10(gap / 3))
    digit = max(digit for digit in (1, 2, 5) if digit == 1 or digit * 10.0**power <= gap / 3)
    middle = round(aim / (digit * 10.0**power))
    near = (float(f"{digit * multiple}e{power}") for multiple in range(middle - 2, middle + 3))
    return sorted(near, key=lambda number: abs(number - aim))
