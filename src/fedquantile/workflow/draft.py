"""Drafting a study from one table, so that it works unedited."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from fedquantile.arrays import Ints
from fedquantile.data.design import Design
from fedquantile.data.reading.kinds import (
    FEW_VALUES,
    Kind,
    column_kind,
    level_counts,
    numbers_or_levels,
)
from fedquantile.data.reading.levels import column_levels
from fedquantile.data.reading.numbers import column_numbers
from fedquantile.data.reading.raw import RawTable
from fedquantile.data.study import Column, Study, Task
from fedquantile.errors import DataWarning, InputError
from fedquantile.files import FilePath
from fedquantile.notes import warn
from fedquantile.release.policy import Policy, as_policy, parameter_budget
from fedquantile.release.screen import MAX_RARE_SHARE
from fedquantile.workflow.redundancy import redundant_columns

MAX_LEVELS = 60  # a column with more is taken for names or free text
MAX_CLASSES = 200


@dataclass(frozen=True)
class Draft:
    """A study, and the table's other columns, each with the reason why it is not in the study."""

    study: Study
    left_out: dict[str, str]


def draft_study(
    raw: RawTable,
    *,
    outcome: str,
    exclude: Iterable[str] = (),
    id: str | None = None,
    weight: str | None = None,
    task: Task | None = None,
    quantiles: Sequence[float] | None = None,
    confidence_levels: Sequence[float] | None = None,
    policy: Policy | FilePath = "default",
    site_column: str | None = None,
) -> Draft:
    """A study of `outcome` on every usable column of `raw`, under the table's own names.

    It lists only the levels and classes that pass `policy`. With `site_column`, the table holds
    several sites, and a column is redundant only if it is so at each of them.
    """
    policy = as_policy(policy)
    roles = _roles(raw, outcome=outcome, id=id, weight=weight, site=site_column)
    classes, y = _outcome(raw, roles["outcome"], task, policy)
    columns, values, left_out = _columns(raw, _excluded(raw, exclude, roles), roles, policy)
    names = {role: raw.name(position) for role, position in roles.items()}
    sites = _site_rows(raw, roles.get("site"))
    budget = parameter_budget(policy, int(np.median([len(rows) for rows in sites])))
    left_out |= _too_wide(columns, budget)
    settings: dict[str, Any] = {"quantiles": quantiles, "confidence_levels": confidence_levels}
    study = Study(
        outcome=names["outcome"],
        columns=_remaining(raw, columns, left_out),
        task="classification" if classes else "regression",
        classes=classes,
        id=names.get("id"),
        weight=names.get("weight"),
        **{key: value for key, value in settings.items() if value is not None and value != []},
    )
    frame = pd.DataFrame({study.outcome: y, **values}, copy=False)
    redundant = redundant_columns(frame, study, policy, sites, check_outcome=True)
    while redundant:
        left_out |= redundant
        study = replace(study, columns=_remaining(raw, columns, left_out))
        # Without one column, more rows may be complete, and other columns held.
        redundant = redundant_columns(frame, study, policy, sites, check_outcome=False)
    return Draft(study, left_out)


def _roles(raw: RawTable, **names: str | None) -> dict[str, int]:
    roles: dict[str, int] = {}
    for role, name in names.items():
        if name is not None:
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


def _outcome(
    raw: RawTable, position: int, task: Task | None, policy: Policy
) -> tuple[tuple[str, ...], Any]:
    """The classes, of which a regression has none, and the outcome's values."""
    if task not in (None, "regression", "classification"):
        raise InputError("The task must be 'regression' or 'classification'.")
    where = f"{raw.source}: the outcome {raw.name(position)!r}"
    kind = Kind() if task else numbers_or_levels(raw, position)
    if task == "regression" or kind.reason:
        kind = Kind(numbers=column_numbers(raw, position))
    if kind.numbers is not None:
        distinct = np.unique(kind.numbers[~np.isnan(kind.numbers)])
        if len(distinct) < 2:
            raise InputError(f"{where} has fewer than two different values. Choose another.")
        if task or len(distinct) > 2:
            if not task and len(distinct) <= FEW_VALUES < raw.n_rows / 2:
                text = f"{where} has only {len(distinct)} values, and is taken for a quantity."
                advice = " If they are classes, give --task classification."
                warn(DataWarning, text + advice)
            return (), kind.numbers
    counts = kind.counts or level_counts(raw, position)
    classes = _common_levels(counts, policy)
    if not 2 <= len(classes) <= MAX_CLASSES or _rare_share(counts, classes) > 0.5:
        raise InputError(
            f"{where} has {len(counts):,} different values, {len(classes):,} of them in at least "
            f"{policy.min_cell} rows. A classification needs 2 to {MAX_CLASSES} such classes that "
            "hold most rows. Choose another outcome, or give --task regression."
        )
    return classes, column_levels(raw, position, classes)


def _columns(
    raw: RawTable, excluded: set[int], roles: dict[str, int], policy: Policy
) -> tuple[list[Column], dict[str, Any], dict[str, str]]:
    """The usable columns, their values, and the reason for each of the others."""
    columns, values, left_out = [], {}, {}
    for position, cells in enumerate(raw.columns):
        name = raw.name(position)
        first, *twins = raw.positions(name)
        if position in roles.values() or (name and position != first):
            continue
        if position in excluded:
            kind = Kind(reason="it was excluded")
        elif not name:
            name, kind = f"(column {position + 1})", Kind(reason="it has no name")
        elif any(raw.columns[j] != cells for j in twins):
            kind = Kind(reason="several columns have this name")
        else:
            kind = column_kind(raw, position)
        if reason := kind.reason or _fault(kind, policy):
            left_out[name] = reason
        elif kind.counts is None:
            columns.append(Column(name))
            values[name] = kind.numbers
        else:
            columns.append(Column(name, "categorical", _common_levels(kind.counts, policy)))
            values[name] = column_levels(raw, position, columns[-1].levels)
    return columns, values, left_out


def _fault(kind: Kind, policy: Policy) -> str:
    if kind.numbers is not None:
        known = kind.numbers[~np.isnan(kind.numbers)]
        return "" if (known != known[:1]).any() else "it has one value"
    if not kind.counts:
        return "it is empty"
    levels = _common_levels(kind.counts, policy)
    if len(kind.counts) == 1:
        return "it has one value"
    if len(levels) > MAX_LEVELS or _rare_share(kind.counts, levels) > MAX_RARE_SHARE:
        return f"it looks like an identifier or free text ({len(kind.counts):,} different values)"
    return "" if len(levels) > 1 else f"only one of its levels has {policy.min_cell} rows or more"


def _common_levels(counts: dict[str, int], policy: Policy) -> tuple[str, ...]:
    return tuple(level for level, rows in counts.items() if rows >= policy.min_cell)


def _rare_share(counts: dict[str, int], common: Sequence[str]) -> float:
    return 1 - sum(counts[level] for level in common) / sum(counts.values())


def _site_rows(raw: RawTable, position: int | None) -> list[Ints]:
    if position is None:
        return [np.arange(raw.n_rows)]
    codes = column_levels(raw, position).codes
    return list(pd.Series(codes).groupby(codes).indices.values())


def _too_wide(columns: Sequence[Column], budget: float) -> dict[str, str]:
    """The columns of many levels without which a typical site could release a model."""
    excess = 1 + len(Design(columns, reference=True).terms) - budget
    dropped = {}
    for column in sorted(columns, key=lambda column: -len(column.levels)):
        if excess > 0 and len(column.levels) > FEW_VALUES:
            dropped[column.name] = f"its {len(column.levels)} levels are too many for the rows"
            excess -= len(column.levels) - 1
    return dropped


def _remaining(
    raw: RawTable, columns: Sequence[Column], left_out: dict[str, str]
) -> tuple[Column, ...]:
    kept = tuple(column for column in columns if column.name not in left_out)
    if not kept:
        why = "; ".join(f"{name!r}: {reason}" for name, reason in list(left_out.items())[:3])
        raise InputError(
            f"{raw.source} has no column that could explain the outcome ({why or 'no others'}). "
            "Add one, or check --separator."
        )
    return kept
