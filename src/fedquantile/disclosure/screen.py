"""Which of a site's rows and columns may stand behind a release."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from msgspec import UNSET, UnsetType
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Bools, Ints
from fedquantile.disclosure import rules
from fedquantile.disclosure.gaps import (
    Filled,
    fill,
    gaps_by_row,
    people_in,
    rows_and_sparse,
    without_cells,
)
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.policy import Policy, parameter_budget
from fedquantile.errors import (
    DataWarning,
    DisclosureWarning,
    InputError,
    PolicyError,
    naming,
    quoted,
)
from fedquantile.notes import warn
from fedquantile.study.formula import Formula
from fedquantile.study.names import level_text
from fedquantile.study.study import Missing
from fedquantile.tables.checks.conformance import check_against_study, refuse_gaps_by_design
from fedquantile.tables.design import Design
from fedquantile.tables.imputation import COMPLETIONS
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import Table

MAX_RARE_SHARE = 0.2  # of the rows in a column's rare levels, above which it is withheld
MAX_SITE_NAME = 200


class RowCounts(Message):
    """What became of a site's rows."""

    used: int
    no_outcome: int = 0
    zero_weight: int = 0
    incomplete: int = 0
    rare: int = 0
    people: int | UnsetType = UNSET  # behind the rows used, where there is an id
    imputed: int | UnsetType = UNSET  # rows used that had an empty cell or a rare level
    imputed_cells: int | UnsetType = UNSET
    events: int | UnsetType = UNSET  # rows used whose time is not censored, if the outcome is one

    def __post_init__(self) -> None:
        counts = (self.used - 1, self.no_outcome, self.zero_weight, self.incomplete, self.rare)
        require(all(0 <= count < 10**12 for count in counts), "a row count is out of range")
        require(1 <= self.units <= self.used, "the count of people is out of range")
        require(0 <= (self.events or 0) <= self.used, "the count of events is out of range")
        rows, cells = self.imputed or 0, self.imputed_cells or 0
        require(0 <= rows <= min(self.used, cells) and cells < 10**15, "too many rows are imputed")

    @classmethod
    def of(cls, given: Rows, complete: int, used: int) -> "RowCounts":
        """Of the `given` rows, `complete` were usable and had no empty cell."""
        known, usable = int(given.has_outcome.sum()), int(given.usable.sum())
        return cls(used, len(given) - known, known - usable, usable - complete, complete - used)

    @property
    def units(self) -> int:
        """What the policy's rules count: people, or with no id, rows."""
        return self.used if self.people is UNSET else self.people

    @property
    def left_out(self) -> int:
        return self.no_outcome + self.zero_weight + self.incomplete + self.rare

    def reasons(self) -> str:
        """Why rows were left out, such as '3 with no outcome, 5 with empty cells'."""
        counts = {
            "no outcome": self.no_outcome,
            "zero weight": self.zero_weight,
            "empty cells": self.incomplete,
            "a rare level or class": self.rare,
        }
        return ", ".join(f"{count} with {why}" for why, count in counts.items() if count)


@dataclass(frozen=True, kw_only=True)
class ScreenedRows(Rows):
    """A site's rows once they pass its policy. No cell is empty, and every class occurs."""

    site: str
    policy: Policy
    positions: Ints  # among the rows that were given
    counts: RowCounts  # for the site's own eyes
    released_counts: RowCounts  # with 0 for a count of fewer than `min_cell` people
    sparse: tuple[str, ...]  # columns with too many empty cells
    withheld: dict[str, str]  # columns that fail the policy, with the reason
    observed: Table  # `table` before it was filled; a rare level is an empty cell there
    # Further imputations of `table`. Only means over them may leave, since the moments of two
    # could be subtracted to give the few rows in which they differ.
    completions: tuple[Table, ...] = ()


class _Choice(NamedTuple):
    rows: Ints
    complete: Ints
    sparse: list[str]
    failing: dict[str, str]
    filled: Filled | None = None


def screen(
    given: Rows,
    *,
    site: str,
    policy: Policy,
    missing: Missing = "auto",
    formulas: Sequence[Formula] = (),
) -> ScreenedRows:
    """Apply the rule for empty cells and the policy, and warn of what they leave out or fill.

    With "auto" the study's rule applies, if it has one. Imputation allows for the `formulas`.
    """
    site, table = site_name(site), given.table
    missing = given.study.missing if given.study and missing == "auto" else missing
    usable = np.flatnonzero(given.usable)
    _require_rows(given, usable, site, policy)
    if given.study is not None:
        check_against_study(given, given.study, site, policy.min_cell)
    with naming(f"Site {site!r}"):
        refuse_gaps_by_design(given, allow_unasked=missing == "drop")

    withheld: dict[str, str] = {}
    while True:
        held = table.select(name for name in table.names if name not in withheld)
        choice = _choose(replace(given, table=held), usable, policy, missing, formulas)
        if not choice.failing:
            break
        # Start again: rows that were dropped on account of these columns may come back.
        withheld.update(choice.failing)
    rows = choice.rows
    _require_rows(given, rows, site, policy)
    assert choice.filled is not None
    observed, filled, further = choice.filled
    used = replace(given if len(rows) == len(given) else given.take(rows), table=filled)
    if given.groups is not None:
        # In their order among all given rows, so that folds do not hang on who is left out.
        used = replace(used, people=np.unique(given.groups[rows], return_inverse=True)[1])
    data = ScreenedRows(
        **vars(used.with_classes(used.occurring_classes)),
        site=site,
        policy=policy,
        positions=rows,
        counts=with_imputed(RowCounts.of(given, len(choice.complete), len(rows)), observed),
        released_counts=with_imputed(
            _released_counts(given, choice, policy.min_cell), observed, policy.min_cell, used.groups
        ),
        sparse=tuple(choice.sparse),
        withheld=withheld,
        observed=observed,
        completions=() if given.classes else tuple(islice(further, COMPLETIONS)),
    )
    _check_outcome_and_weights(data)
    _report(data)
    return data


def site_name(site: object) -> str:
    """A site's name as summaries carry it."""
    name = level_text(site) if site is not None else ""
    if not 0 < len(name) <= MAX_SITE_NAME:
        raise InputError(f"site must be a name of 1 to {MAX_SITE_NAME} characters; got {site!r}.")
    return name


def _choose(
    given: Rows, usable: Ints, policy: Policy, missing: Missing, formulas: Sequence[Formula]
) -> _Choice:
    """The rows to use with these columns, unless some column fails on them."""
    complete, sparse = rows_and_sparse(given, usable, policy.min_rows, missing)
    table = given.table.select(name for name in given.table.names if name not in sparse)
    given, rows = replace(given, table=table), complete
    cell, word = policy.min_cell, rules.counted(given.groups)
    coded = {c.name: v for c, v in zip(table.columns, table.values, strict=True) if c.levels}

    def too_costly(dropped: Bools) -> bool:
        left = rows[~dropped]
        few = len(left) < (1 - MAX_RARE_SHARE) * len(complete)
        return bool(dropped.any()) and (few or people_in(given, left) < policy.min_rows)

    # Dropping some rows can make another level rare.
    while len(rows):
        groups = None if given.groups is None else given.groups[rows]
        rare = {
            name: rules.in_rare_level(v[rows] + 1, cell, groups) & (v[rows] >= 0)
            for name, v in coded.items()
        }
        dropped = np.any([np.zeros(len(rows), bool), *rare.values()], axis=0)
        if too_costly(dropped):
            worst = max(rare, key=lambda name: np.count_nonzero(rare[name]))
            reason = f"too many rows are in levels of fewer than {cell} {word}"
            return _Choice(rows, complete, sparse, {worst: reason})
        dropped &= missing == "drop"
        if given.classes:
            dropped |= rules.in_rare_level(given.y[rows], cell, groups)
        if not dropped.any():
            kept = given if len(rows) == len(given) else given.take(rows)
            seen = without_cells(kept, rare)
            failing = rules.failing_numbers(seen.table, seen.weights, groups, policy)
            # A column whose cells all lay in rare levels, or in rows that have been dropped.
            failing |= dict.fromkeys(
                [name for name in table.names if name not in seen.table.names],
                f"fewer than {cell} {word} have a value that may be released",
            )
            if failing:
                return _Choice(rows, complete, sparse, failing)
            filled = fill(seen, only_rare=not gaps_by_row(kept.table).any(), formulas=formulas)
            if policy.check_cross_tabs:
                failing = rules.worst_cross_tab(filled.table, groups, cell)
            people = people_in(given, rows)
            if failing or cell == 1 or not has_room_for_covariance(filled.table, people, policy):
                return _Choice(rows, complete, sparse, failing, filled)
            dropped, column = rules.singled_out(filled.table, groups)
            if column is None:
                return _Choice(rows, complete, sparse, {}, filled)
            if too_costly(dropped):
                reason = "with other columns it singles someone out"
                return _Choice(rows, complete, sparse, {column: reason})
        rows = rows[~dropped]
    return _Choice(rows, complete, sparse, {})


def has_room_for_covariance(table: Table, people: int, policy: Policy) -> bool:
    """Whether the people are enough for a covariance, or an unpenalised fit, of these columns."""
    return len(Design(table.columns, reference=True).terms) + 1 <= parameter_budget(policy, people)


def _released_counts(given: Rows, choice: _Choice, min_cell: int) -> RowCounts:
    """No total is released, so a count that is given as 0 cannot be had by subtraction."""
    # How far each row got: 0 is no outcome, 1 zero weight, 2 empty cells, 3 rare and 4 used.
    fate = given.has_outcome.astype(np.int64) + given.usable
    fate[choice.complete] += 1
    fate[choice.rows] += 1
    people = rules.people_by_code(fate, given.groups)
    left_out = np.where(people >= min_cell, np.bincount(fate), 0)[:4].tolist()
    no_outcome, zero_weight, incomplete, rare = left_out
    used, behind = len(choice.rows), UNSET if given.groups is None else int(people[4])
    counts = RowCounts(used, no_outcome, zero_weight, incomplete, rare, behind)
    if given.event is None:
        return counts
    few_censored = people_in(given, choice.rows[~given.event[choice.rows]]) < min_cell
    events = used if few_censored else int(given.event[choice.rows].sum())
    return replace_fields(counts, events=events)


def with_imputed(
    counts: RowCounts, observed: Table, min_cell: int = 1, groups: Ints | None = None
) -> RowCounts:
    gaps = gaps_by_row(observed)
    if rules.count_people(gaps > 0, groups) < min_cell:
        return counts
    return replace_fields(
        counts, imputed=int(np.count_nonzero(gaps)), imputed_cells=int(gaps.sum())
    )


def _require_rows(given: Rows, rows: Ints, site: str, policy: Policy) -> None:
    people = people_in(given, rows)
    if people >= policy.min_rows:
        return
    if people == len(rows):
        raise PolicyError(
            f"Site {site!r} has {people} usable rows, and its policy needs at least "
            f"{policy.min_rows} (min_rows). Add rows, or join it to another site."
        )
    raise PolicyError(
        f"Site {site!r} has {len(rows)} usable rows from only {people} id(s) or groups, and its "
        f"policy needs at least {policy.min_rows} people (min_rows). Add people, or join it to "
        "another site. If each id is a cluster of many people, the site may lower min_rows."
    )


def _check_outcome_and_weights(data: ScreenedRows) -> None:
    cell, groups = data.policy.min_cell, data.groups
    if data.event is not None and (events := rules.count_people(data.event, groups)) < cell:
        raise PolicyError(
            f"Site {data.site!r} has {events} {rules.counted(groups)} with the event, and its "
            f"policy needs at least {cell} (min_cell). Check the event's column, or join it to "
            "another site."
        )
    if not data.classes and rules.few_rows_differ(data.y, cell, groups):
        raise PolicyError(
            f"At site {data.site!r} the outcome differs from one value in fewer than {cell} "
            f"{rules.counted(groups)} (min_cell), which any model of it would reveal. Add rows, "
            "or choose another outcome."
        )
    if not data.weighted and groups is None:
        return
    weights = data.weights
    if rules.largest_share(weights, groups) * cell > 1 + 1e-9:
        what, remedy = (
            ("rows", "Keep fewer of that person's rows")
            if not data.weighted
            else ("weight", "Trim the sampling weights")
        )
        raise PolicyError(
            f"At site {data.site!r} one {'row' if groups is None else 'person'} has more than "
            f"1/{cell} of all the {what} (min_cell), so the means would reveal it. {remedy}."
        )
    if rules.few_rows_differ(weights, cell, groups):
        raise PolicyError(
            f"At site {data.site!r} the weights differ from one value in fewer than {cell} "
            f"{rules.counted(groups)} (min_cell), which weighted less unweighted sums would "
            "reveal. Give them the common weight, or leave them out."
        )


def _report(data: ScreenedRows) -> None:
    site, counts = data.site, data.counts
    if data.sparse:
        text = f"Site {site!r}: too many cells of {quoted(data.sparse)} are empty, so not held."
        warn(DataWarning, text, site=site, topic=f"sparse {data.sparse}")
    for name, reason in data.withheld.items():
        text = f"Site {site!r}: column {name!r} is withheld, because {reason}."
        warn(DisclosureWarning, text, site=site, topic=f"withheld {name}")
    if counts.left_out:
        text = (
            f"Site {site!r}: {counts.left_out} of {counts.used + counts.left_out} rows are left "
            f"out of its summary ({counts.reasons()})."
        )
        warn(DataWarning, text, site=site, topic="rows left out")
    if counts.imputed:
        table = data.observed
        names = quoted(name for j, name in enumerate(table.names) if table.empty_cells(j).any())
        text = (
            f"Site {site!r}: {counts.imputed} of {counts.used} rows have an empty cell or a rare "
            f"level in {names}. They stay in, and those {counts.imputed_cells} cells are "
            + ("imputed." if data.completions or data.classes else "given the commonest level.")
        )
        warn(DataWarning, text, site=site, topic="imputed")
