"""Which of a site's rows and columns may stand behind a release."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.data.conformance import check_against_study
from fedquantile.data.names import column_key, level_text
from fedquantile.data.rows import Rows
from fedquantile.data.table import Table
from fedquantile.errors import DataWarning, DisclosureWarning, InputError, PolicyError, quoted
from fedquantile.notes import warn
from fedquantile.release import rules
from fedquantile.release.message import Message, require
from fedquantile.release.policy import Policy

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

    def __post_init__(self) -> None:
        counts = (self.used - 1, self.no_outcome, self.zero_weight, self.incomplete, self.rare)
        require(all(0 <= count < 10**12 for count in counts), "a row count is out of range")

    @classmethod
    def of(cls, given: Rows, complete: int, used: int) -> "RowCounts":
        """Of the `given` rows, `complete` were usable and had no empty cell."""
        known, usable = int(given.has_outcome.sum()), int(given.usable.sum())
        return cls(used, len(given) - known, known - usable, usable - complete, complete - used)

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
    counts: RowCounts
    sparse: tuple[str, ...]  # columns with too many empty cells
    withheld: dict[str, str]  # columns that fail the policy, with the reason


class _Choice(NamedTuple):
    rows: Ints
    complete: int
    sparse: list[str]
    failing: dict[str, str]


def screen(given: Rows, *, site: str, policy: Policy) -> ScreenedRows:
    """Apply the rule for empty cells and the policy, and warn of what they leave out."""
    site, table = site_name(site), given.table
    usable = np.flatnonzero(given.usable)
    _require_rows(len(usable), site, policy)
    if given.study is not None:
        check_against_study(given, given.study, site, policy.min_cell)

    withheld: dict[str, str] = {}
    while True:
        held = table.select(name for name in table.names if name not in withheld)
        choice = _choose(held, usable, given.y if given.classes else None, given.weights, policy)
        if not choice.failing:
            break
        # Start again: rows that were dropped on account of these columns may come back.
        withheld.update(choice.failing)
    rows = choice.rows
    _require_rows(len(rows), site, policy)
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
        counts=RowCounts.of(given, choice.complete, len(rows)),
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


def _choose(
    table: Table, usable: Ints, labels: Ints | None, weights: Floats | None, policy: Policy
) -> _Choice:
    """The rows to use with these columns, unless some column fails on them."""
    rows, sparse = _complete_rows(table, usable, policy.min_rows)
    table = table.select(name for name in table.names if name not in sparse)
    complete = len(rows)
    coded = {c.name: v for c, v in zip(table.columns, table.values, strict=True) if c.levels}
    # Dropping one level's rows can make another level rare.
    while len(rows):
        rare = {name: rules.in_rare_level(v[rows], policy.min_cell) for name, v in coded.items()}
        dropped = np.any([np.zeros(len(rows), bool), *rare.values()], axis=0)
        left = len(rows) - np.count_nonzero(dropped)
        if dropped.any() and left < max(policy.min_rows, (1 - MAX_RARE_SHARE) * complete):
            worst = max(rare, key=lambda name: np.count_nonzero(rare[name]))
            reason = f"too many rows are in levels of fewer than {policy.min_cell} rows"
            return _Choice(rows, complete, sparse, {worst: reason})
        if labels is not None:
            dropped |= rules.in_rare_level(labels[rows], policy.min_cell)
        if not dropped.any():
            break
        rows = rows[~dropped]
    failing: dict[str, str] = {}
    if len(rows):
        table = table if len(rows) == table.n_rows else table.take(rows)
        failing = rules.failing_numbers(table, None if weights is None else weights[rows], policy)
        if policy.check_cross_tabs and not failing:
            failing = rules.worst_cross_tab(table, policy.min_cell)
    return _Choice(rows, complete, sparse, failing)


def _complete_rows(table: Table, usable: Ints, min_rows: int) -> tuple[Ints, list[str]]:
    """Give up the emptiest columns until at least half the rows, and `min_rows`, are complete."""
    empty = {name: table.empty_cells(j)[usable] for j, name in enumerate(table.names)}
    gaps = sum(empty.values(), start=np.zeros(len(usable), np.int64))
    sparse = []
    for name in sorted(empty, key=lambda name: (-np.count_nonzero(empty[name]), column_key(name))):
        if np.count_nonzero(gaps == 0) >= max(min_rows, MIN_COMPLETE_SHARE * len(usable)):
            break
        gaps -= empty[name]
        sparse.append(name)
    return usable[gaps == 0], sparse


def _require_rows(count: int, site: str, policy: Policy) -> None:
    if count < policy.min_rows:
        raise PolicyError(
            f"Site {site!r} has {count} usable rows, and its policy needs at least "
            f"{policy.min_rows} (min_rows). Add rows, or join it to another site."
        )


def _check_outcome_and_weights(data: ScreenedRows) -> None:
    cell = data.policy.min_cell
    if not data.classes and rules.few_rows_differ(data.y, cell):
        raise PolicyError(
            f"At site {data.site!r} the outcome differs from one value in fewer than {cell} rows "
            "(min_cell), which any model of it would reveal. Add rows, or choose another outcome."
        )
    if data.weights is not None and data.weights.max() * cell > data.weights.sum() * (1 + 1e-9):
        raise PolicyError(
            f"At site {data.site!r} one row has more than 1/{cell} of all the weight (min_cell), "
            "so the means would reveal it. Trim the sampling weights."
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
