"""Drafting a study from one table, so that it works unedited."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from msgspec.structs import replace

from fedquantile.arrays import Ints
from fedquantile.disclosure.policy import Policy, as_policy, parameter_budget
from fedquantile.disclosure.rules import count_people
from fedquantile.disclosure.screen import FEW_ROWS
from fedquantile.errors import InputError, naming
from fedquantile.files import FilePath
from fedquantile.notes import recorded
from fedquantile.quantile.totals.search import most_terms
from fedquantile.steps.draft.advice import (
    NONE,
    advice_on,
    event_settings,
    found_id,
    given_codes,
    listed_codes,
    reached_quantiles,
    require_no_event,
    suggested_spline,
    with_settled_codes,
    without_events,
)
from fedquantile.steps.draft.kinds import (
    Kind,
    column_kind,
    level_counts,
    numbers_or_levels,
    redundant_columns,
)
from fedquantile.steps.draft.only_if import conditional_questions
from fedquantile.study.column import Column, conditional_columns, with_codes
from fedquantile.study.limits import MAX_DRAFT_COLUMNS, MAX_TERMS, require_at_most
from fedquantile.study.names import column_key
from fedquantile.study.study import Study, Task
from fedquantile.tables.checks.conformance import FEWEST_IN_LEVEL
from fedquantile.tables.checks.identifiers import FEW_VALUES
from fedquantile.tables.design import Design
from fedquantile.tables.numbers import column_numbers
from fedquantile.tables.readers.cells import RawTable
from fedquantile.tables.rows import Rows, table_rows
from fedquantile.tables.typing import column_levels, column_values

_MOST_UNLISTED = 0.2  # of the rows

MAX_LEVELS = 60  # a column with more is taken for names or free text
MAX_CLASSES = 200


@dataclasses.dataclass(frozen=True)
class Draft:
    """A study, and the table's other columns, each with the reason why it is not in the study."""

    study: Study
    left_out: dict[str, str]
    advice: dict[str, list[str]]  # comments for the study file, by column
    splines: tuple[str, ...] = ()  # a formula's terms, for the columns whose knots were asked for


def draft_study(
    raw: RawTable,
    *,
    outcome: str,
    exclude: Iterable[str] = (),
    include: Sequence[str] = (),
    knots: Sequence[str] = (),
    id: str | Literal[False] | None = None,
    weight: str | None = None,
    event: str | Literal[False] | None = None,
    event_observed: Sequence[str] = (),
    missing_codes: Sequence[str] = (),
    units_agree: bool = False,
    task: Task | None = None,
    quantiles: Sequence[float] | None = None,
    confidence_levels: Sequence[float] | None = None,
    policy: Policy | FilePath = "default",
    site_column: str | None = None,
) -> Draft:
    """A study of `outcome` on every usable column of `raw`, under the table's own names.

    It lists only the levels and classes that pass `policy`. With `site_column`, the table holds
    several sites, and a column is redundant only if it is so at each of them. With `include`, only
    those columns are drafted, even if they look like identifiers or dates. A spline is suggested
    for each column in `knots`. `missing_codes` are as `--missing-code` takes them.
    """
    policy = as_policy(policy)
    roles = _roles(raw, outcome=outcome, id=id, weight=weight, event=event, site=site_column)
    if event_observed and not event:
        raise InputError("--event-observed lists values of the column that --event names. Give it.")
    if event and task == "classification":
        raise InputError("With --event the outcome is a time, not classes. Leave out --task.")
    excluded, included = _excluded(raw, exclude, roles), set(map(raw.require, include))
    if both := excluded & included:
        raise InputError(f"Column {raw.name(min(both))!r} cannot be both included and excluded.")
    require_draftable(len(included) or len(raw.columns) - len(excluded), raw.source)
    codes = given_codes(raw, missing_codes)
    labels = {roles.get(role) for role in ("id", "site", "weight", "event")}
    for name, listed in codes.items():
        for position in [raw.require(name)] if name else set(range(len(raw.columns))) - labels:
            raw = raw.without(position, listed_codes(listed))
    classes, y = _outcome(
        _uncoded(raw, roles["outcome"]), roles["outcome"], task, policy, timed=bool(event)
    )
    others = sorted(set(range(len(raw.columns))) - set(roles.values()))
    if event is None and not classes:
        require_no_event(raw, raw.name(roles["outcome"]), others)
    site_codes = np.zeros(raw.n_rows, np.int64)
    if "site" in roles:
        site_codes = raw.columns[roles["site"]].factorize()[0]
    if id is None and (found := found_id(raw, others, site_codes, y, policy.min_rows)) is not None:
        if found in included:
            raise InputError(
                f"Column {raw.name(found)!r} seems to say whose row it is. If it does, give it as "
                f"--id and not with --include. If each row is another person, give --id {NONE}."
            )
        roles["id"] = found
    columns, values, left_out = _columns(raw, excluded, included, roles)
    names = {role: raw.name(position) for role, position in roles.items()}
    values[names["outcome"]] = y
    about = _declared(
        Column(names["outcome"], "categorical" if classes else "numeric", classes),
        raw,
        roles["outcome"],
    )
    about, *columns = with_settled_codes([about, *columns], values, codes)
    settings: dict[str, Any] = {
        "confidence_levels": confidence_levels,
        "quantiles": quantiles,
        "event": event,
    }
    if event:
        of_event, values[names["event"]] = event_settings(raw, roles["event"], event_observed, y)
        settings |= of_event
    if "id" in roles:
        values[names["id"]] = column_levels(raw, roles["id"])
    if "weight" in roles:
        values[names["weight"]] = column_values(
            raw, roles["weight"], Column(names["weight"]), site_codes=False
        )
    left_out |= _too_wide(columns, MAX_TERMS - len(columns))
    study = Study(
        outcome=about.name,
        columns=_remaining(raw, columns, left_out),
        task="classification" if classes else "regression",
        classes=classes,
        bounds=about.range or (-math.inf, math.inf),
        id=names.get("id", id),
        weight=names.get("weight"),
        outcome_label=about.label,
        outcome_missing_codes=about.missing_codes,
        missing_codes=listed_codes(codes.get("", ())),
        units_agree=units_agree,
        **{key: value for key, value in settings.items() if value is not None and value != []},
    )
    sites = list(pd.Series(site_codes).groupby(site_codes).indices.values())
    frame = pd.DataFrame(values, copy=False)
    rows = _judged(raw, frame, study, policy, sites, left_out, chosen=bool(included))
    assert rows.study is not None
    kept = {column.name: column for column in rows.study.columns}
    study = replace(study, columns=tuple(kept[c.name] for c in columns if c.name in kept))
    if event and not quantiles:
        study = replace(study, quantiles=reached_quantiles(rows))
    advice, splines = advice_on(study, values), []
    for name in dict.fromkeys(raw.name(raw.require(name)) for name in knots):
        if not any(column.name == name and not column.levels for column in study.columns):
            raise InputError(f"--knots takes numeric columns of the draft, and {name!r} is none.")
        used = ~pd.isna(y)
        people = column_levels(raw, roles["id"]).codes if study.id else np.arange(raw.n_rows)
        splines.append(suggested_spline(name, values[name][used], people[used], policy))
        advice.setdefault(name, []).append(f"For a model's formula: {splines[-1]}")
    return Draft(study, left_out, advice, tuple(splines))


def require_draftable(columns: int, source: str) -> None:
    """Refuse more columns than a draft considers."""
    remedy = f"A study has at most {MAX_TERMS:,} terms: name its columns with --include."
    require_at_most(columns, MAX_DRAFT_COLUMNS, source, "columns to draft from", remedy)


def _judged(
    raw: RawTable,
    frame: pd.DataFrame,
    study: Study,
    policy: Policy,
    sites: Sequence[Ints],
    left_out: dict[str, str],
    *,
    chosen: bool,
) -> Rows:
    """The rows under a study of the columns that a fit can use. The others join `left_out`."""

    def rows_with(columns: Iterable[Column]) -> Rows:
        with naming(raw.source), recorded():
            return table_rows(frame, replace(study, columns=_remaining(raw, columns, left_out)))

    def without(found: dict[str, str]) -> Rows:
        left_out.update(found)
        kept = _remaining(raw, columns, left_out)
        table = rows.table.select(column.name for column in kept)
        return dataclasses.replace(rows, table=table, study=replace(study, columns=kept))

    rows = rows_with(study.columns)
    conditional, unclear = conditional_questions(rows, sites, chosen=chosen)
    left_out |= unclear
    # Of columns that repeat each other the first is kept, and an only_if needs its own.
    gates = {name for column in conditional.values() for name in column.only_if}
    columns = [conditional.get(column.name, column) for column in study.columns]
    columns.sort(key=lambda column: column.name not in gates)
    rows = rows_with(columns) if conditional else rows
    rows = without(without_events(rows, policy))
    counted = rows.usable if rows.event is None else rows.usable & rows.event
    # Either the usual site can fit the model alone, or sealed totals can.
    each = [
        count_people(counted[at], None if rows.groups is None else rows.groups[at]) for at in sites
    ]
    budget = max(parameter_budget(policy, int(np.median(each))), most_terms(sum(each)))
    rows = without(_too_wide(_remaining(raw, columns, left_out), budget))
    while True:
        found = redundant_columns(rows, policy, sites)
        if not found and not chosen and not rows.classes:
            found = _too_many(_remaining(raw, columns, left_out), budget)
        if not found:
            return rows
        # Without one column, more rows may be complete, and other columns held.
        rows = without(found)


def _roles(raw: RawTable, **names: str | Literal[False] | None) -> dict[str, int]:
    roles: dict[str, int] = {}
    for role, name in names.items():
        if isinstance(name, str):
            position = raw.require(name)
            for other in roles:
                if roles[other] == position:
                    raise InputError(f"Column {name!r} cannot be both the {other} and the {role}.")
            roles[role] = position
    return roles


def _excluded(raw: RawTable, names: Iterable[str], roles: dict[str, int]) -> set[int]:
    excluded: set[int] = set()
    for name in names:
        excluded.update(raw.positions(name) or [raw.require(name)])
    if roles["outcome"] in excluded:
        raise InputError(f"The outcome {raw.name(roles['outcome'])!r} cannot also be excluded.")
    return excluded


def _uncoded(raw: RawTable, position: int) -> RawTable:
    mapping = raw.options.mapping
    return raw.without(position, mapping.missing_codes) if mapping else raw


def _declared(column: Column, raw: RawTable, position: int) -> Column:
    """With the label and missing codes that the file declares."""
    if (declared := raw.columns[position].declared) is None:
        return column
    return with_codes(replace(column, label=declared.label), declared.missing_codes)


def _outcome(
    raw: RawTable, position: int, task: Task | None, policy: Policy, *, timed: bool
) -> tuple[tuple[str, ...], Any]:
    """The classes, of which a regression has none, and the outcome's values."""
    where = f"{raw.source}: the outcome {raw.name(position)!r}"
    task = "regression" if timed else task
    kind = Kind() if task else numbers_or_levels(raw, position)
    if task == "regression" or kind.reason:
        kind = Kind(numbers=column_numbers(raw, position))
    if kind.numbers is not None:
        distinct = np.unique(kind.numbers[~np.isnan(kind.numbers)])
        if len(distinct) < 2:
            raise InputError(f"{where} has fewer than two different values. Choose another.")
        if len(distinct) > 2:
            return (), kind.numbers
        if task:
            raise InputError(
                f"{where} has only two values, and their quantiles tell nothing. Leave out "
                f"{'--event' if timed else '--task'} to take them as classes, or choose another."
            )
    counts = kind.counts or level_counts(raw, position)
    classes = tuple(level for level, rows in counts.items() if rows >= policy.min_cell)
    if not 2 <= len(classes) <= MAX_CLASSES or _rare_share(counts, classes) > 0.5:
        raise InputError(
            f"{where} has {len(counts):,} different values, {len(classes):,} of them in at least "
            f"{policy.min_cell} rows. A classification needs 2 to {MAX_CLASSES} such classes that "
            "hold most rows. Choose another outcome, or give --task regression."
        )
    return classes, column_levels(raw, position, classes)


def _columns(
    raw: RawTable, excluded: set[int], included: set[int], roles: dict[str, int]
) -> tuple[list[Column], dict[str, Any], dict[str, str]]:
    """The usable columns, their values, and the reason for each of the others."""
    columns, values, left_out = [], {}, {}
    drafted = {column_key(raw.name(j)): raw.name(j) for j in roles.values()}
    for position, cells in enumerate(raw.columns):
        name = raw.name(position)
        first, *twins = raw.positions(name)
        if position in roles.values() or (name and position != first):
            continue
        if position in excluded:
            kind = Kind(reason="it was excluded")
        elif included and position not in included:
            kind = Kind(reason="it was not included")
        elif not name:
            name, kind = f"(column {position + 1})", Kind(reason="it has no name")
        elif any(raw.columns[j] != cells for j in twins):
            kind = Kind(reason="several columns have this name")
        elif twin := drafted.get(column_key(name)):
            kind = Kind(reason=f"its name is {twin!r} but for case or spacing; rename it")
        else:
            table = _uncoded(raw, position)
            kind = column_kind(table, position)
            if kind.reason and included:
                kind = numbers_or_levels(table, position)
        if reason := kind.reason or _fault(kind):
            left_out[name] = reason
            continue
        drafted[column_key(name)] = name
        levels = _listed_levels(kind.counts or {})
        column = Column(name, "categorical" if levels else "numeric", levels)
        columns.append(_declared(column, raw, position))
        values[name] = column_levels(table, position, levels) if levels else kind.numbers
    return columns, values, left_out


def _fault(kind: Kind) -> str:
    if kind.numbers is not None:
        known = kind.numbers[~np.isnan(kind.numbers)]
        return "" if (known != known[:1]).any() else "it has one value"
    if not kind.counts:
        return "it is empty"
    levels = _listed_levels(kind.counts)
    if len(kind.counts) == 1:
        return "it has one value"
    if len(levels) > MAX_LEVELS or _rare_share(kind.counts, levels) > _MOST_UNLISTED:
        return f"it looks like an identifier or free text ({len(kind.counts):,} different values)"
    return "" if len(levels) > 1 else f"only one of its levels has {FEWEST_IN_LEVEL} rows or more"


def _listed_levels(counts: dict[str, int]) -> tuple[str, ...]:
    """The study file leaves the site, and a text that one or two rows have may be a name."""
    return tuple(level for level, rows in counts.items() if rows >= FEWEST_IN_LEVEL)


def _rare_share(counts: dict[str, int], common: Sequence[str]) -> float:
    return 1 - sum(counts[level] for level in common) / sum(counts.values())


def _too_wide(columns: Sequence[Column], budget: float) -> dict[str, str]:
    """The columns of many levels without which the rows could carry a model."""
    excess = 1 + len(Design(columns, reference=True).terms) - budget
    dropped = {}
    for column in sorted(columns, key=lambda column: -len(column.levels)):
        if excess > 0 and len(column.levels) > FEW_VALUES:
            dropped[column.name] = f"its {len(column.levels)} levels are too many for the rows"
            excess -= len(column.levels) - 1
    return dropped


def _too_many(columns: Sequence[Column], budget: float) -> dict[str, str]:
    """The last columns, if the rows could not carry a model on them all."""
    terms = 1 + np.cumsum([len(Design([column], reference=True).terms) for column in columns])
    # A few rows may yet be left out.
    most = max((1 - FEW_ROWS) * budget, terms[0])
    reason = "the rows are too few for more columns; choose among them with --include"
    return {c.name: reason for c, count in zip(columns, terms, strict=True) if count > most}


def _remaining(
    raw: RawTable, columns: Iterable[Column], left_out: dict[str, str]
) -> tuple[Column, ...]:
    """The columns that are not `left_out`, to which those whose only_if needs one are added."""
    columns = list(columns)
    for column in conditional_columns(columns):
        if needed := [name for name in column.only_if if name in left_out]:
            left_out.setdefault(column.name, f"it is asked by {needed[0]!r}, which is left out")
    kept = tuple(column for column in columns if column.name not in left_out)
    if not kept:
        why = "; ".join(f"{name!r}: {reason}" for name, reason in list(left_out.items())[:3])
        raise InputError(
            f"{raw.source} has no column that could explain the outcome ({why or 'no others'}). "
            "Add one, name one with --include, or check --separator."
        )
    return kept
