"""Which of a site's rows and columns may stand behind a release."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from msgspec import UNSET, UnsetType

from fedquantile.arrays import Bools, Ints
from fedquantile.data.conformance import check_against_study
from fedquantile.data.design import Design
from fedquantile.data.names import column_key, level_text
from fedquantile.data.rows import Rows
from fedquantile.data.table import Table
from fedquantile.errors import DataWarning, DisclosureWarning, InputError, PolicyError, quoted
from fedquantile.notes import warn
from fedquantile.release import rules
from fedquantile.release.message import Message, require
from fedquantile.release.policy import Policy, parameter_budget

MIN_COMPLETE_SHARE = 0.5  # below it, the emptiest column counts as not held
MAX_RARE_SHARE = 0.2  # above it, a column is withheld rather than its rare levels' rows dropped
MAX_SITE_NAME = 200


class RowCounts(Message):
    """What became of a site's rows."""

    used: int
    no_outcome: int = 0
    zero_weight: int = 0
    incomplete: int = 0
    rare: int = 0
    people: int | UnsetType = UNSET  # behind the rows used, where there is an id

    def __post_init__(self) -> None:
        counts = (self.used - 1, self.no_outcome, self.zero_weight, self.incomplete, self.rare)
        require(all(0 <= count < 10**12 for count in counts), "a row count is out of range")
        require(1 <= self.units <= self.used, "the count of people is out of range")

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


class _Choice(NamedTuple):
    rows: Ints
    complete: Ints
    sparse: list[str]
    failing: dict[str, str]


def screen(given: Rows, *, site: str, policy: Policy) -> ScreenedRows:
    """Apply the rule for empty cells and the policy, and warn of what they leave out."""
    site, table = site_name(site), given.table
    usable = np.flatnonzero(given.usable)
    _require_rows(given, usable, site, policy)
    if given.study is not None:
        check_against_study(given, given.study, site, policy.min_cell)

    withheld: dict[str, str] = {}
    while True:
        held = table.select(name for name in table.names if name not in withheld)
        choice = _choose(replace(given, table=held), usable, policy)
        if not choice.failing:
            break
        # Start again: rows that were dropped on account of these columns may come back.
        withheld.update(choice.failing)
    rows = choice.rows
    _require_rows(given, rows, site, policy)
    held = held.select(name for name in held.names if name not in choice.sparse)
    used = replace(given, table=held)
    if len(rows) < len(given):
        used = used.take(rows)
    if given.groups is not None:
        # In their order among all given rows, so that folds do not hang on who is left out.
        used = replace(used, groups=np.unique(given.groups[rows], return_inverse=True)[1])
    data = ScreenedRows(
        **vars(used.with_classes(used.occurring_classes)),
        site=site,
        policy=policy,
        positions=rows,
        counts=RowCounts.of(given, len(choice.complete), len(rows)),
        released_counts=_released_counts(given, choice, policy.min_cell),
        sparse=tuple(choice.sparse),
        withheld=withheld,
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


def _choose(given: Rows, usable: Ints, policy: Policy) -> _Choice:
    """The rows to use with these columns, unless some column fails on them."""
    complete, sparse = _complete_rows(given, usable, policy.min_rows)
    table = given.table.select(name for name in given.table.names if name not in sparse)
    rows, cell, word = complete, policy.min_cell, rules.counted(given.groups)
    coded = {c.name: v for c, v in zip(table.columns, table.values, strict=True) if c.levels}

    def too_costly(dropped: Bools) -> bool:
        left = rows[~dropped]
        few = len(left) < (1 - MAX_RARE_SHARE) * len(complete)
        return bool(dropped.any()) and (few or _people(given, left) < policy.min_rows)

    # Dropping one level's rows can make another level rare.
    while len(rows):
        groups = None if given.groups is None else given.groups[rows]
        rare = {name: rules.in_rare_level(v[rows], cell, groups) for name, v in coded.items()}
        dropped = np.any([np.zeros(len(rows), bool), *rare.values()], axis=0)
        if too_costly(dropped):
            worst = max(rare, key=lambda name: np.count_nonzero(rare[name]))
            reason = f"too many rows are in levels of fewer than {cell} {word}"
            return _Choice(rows, complete, sparse, {worst: reason})
        if given.classes:
            dropped |= rules.in_rare_level(given.y[rows], cell, groups)
        if not dropped.any():
            kept = table if len(rows) == table.n_rows else table.take(rows)
            weights = None if given.weights is None else given.weights[rows]
            failing = rules.failing_numbers(kept, weights, groups, policy)
            if policy.check_cross_tabs and not failing:
                failing = rules.worst_cross_tab(kept, groups, cell)
            people = _people(given, rows)
            if failing or cell == 1 or not has_room_for_covariance(kept, people, policy):
                return _Choice(rows, complete, sparse, failing)
            dropped, column = rules.singled_out(kept, groups)
            if column is None:
                break
            if too_costly(dropped):
                reason = "with other columns it singles someone out"
                return _Choice(rows, complete, sparse, {column: reason})
        rows = rows[~dropped]
    return _Choice(rows, complete, sparse, {})


def has_room_for_covariance(table: Table, people: int, policy: Policy) -> bool:
    """Whether the people are enough for a covariance, or an unpenalised fit, of these columns."""
    return len(Design(table.columns, reference=True).terms) + 1 <= parameter_budget(policy, people)


def _complete_rows(given: Rows, usable: Ints, min_rows: int) -> tuple[Ints, list[str]]:
    """Give up the emptiest columns until half the rows, and `min_rows` people, are complete."""
    table = given.table
    empty = {name: table.empty_cells(j)[usable] for j, name in enumerate(table.names)}
    gaps = sum(empty.values(), start=np.zeros(len(usable), np.int64))
    sparse = []
    for name in sorted(empty, key=lambda name: (-np.count_nonzero(empty[name]), column_key(name))):
        rows = usable[gaps == 0]
        if len(rows) >= MIN_COMPLETE_SHARE * len(usable) and _people(given, rows) >= min_rows:
            break
        gaps -= empty[name]
        sparse.append(name)
    return usable[gaps == 0], sparse


def _people(given: Rows, rows: Ints) -> int:
    return len(rows) if given.groups is None else len(np.unique(given.groups[rows]))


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
    return RowCounts(used, no_outcome, zero_weight, incomplete, rare, behind)


def _require_rows(given: Rows, rows: Ints, site: str, policy: Policy) -> None:
    people = _people(given, rows)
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
    if not data.classes and rules.few_rows_differ(data.y, cell, groups):
        raise PolicyError(
            f"At site {data.site!r} the outcome differs from one value in fewer than {cell} "
            f"{rules.counted(groups)} (min_cell), which any model of it would reveal. Add rows, "
            "or choose another outcome."
        )
    if data.weights is None and groups is None:
        return
    weights = np.ones(len(data)) if data.weights is None else data.weights
    if rules.largest_share(weights, groups) * cell > 1 + 1e-9:
        what, remedy = (
            ("rows", "Keep fewer of that person's rows")
            if data.weights is None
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
        warn(DataWarning, text)
    for name, reason in data.withheld.items():
        text = f"Site {site!r}: column {name!r} is withheld, because {reason}."
        warn(DisclosureWarning, text)
    if counts.left_out:
        text = (
            f"Site {site!r}: {counts.left_out} of {counts.used + counts.left_out} rows are left "
            f"out of its summary ({counts.reasons()})."
        )
        warn(DataWarning, text)
