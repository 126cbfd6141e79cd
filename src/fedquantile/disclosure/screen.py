"""The rows that stand behind a site's releases: in a fixed order, filled in, with their noise."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import pandas as pd
from msgspec import UNSET, UnsetType
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.noise import Noise, canonical_order, derived
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.rules import common_levels, count_people, noisy_moments, usual_value
from fedquantile.errors import DataWarning, InputError, PolicyError, quoted
from fedquantile.notes import warn
from fedquantile.study.column import Column
from fedquantile.study.formula import Formula
from fedquantile.study.names import column_key, level_text
from fedquantile.study.study import Missing
from fedquantile.tables.arguments import as_groups
from fedquantile.tables.imputation import COMPLETIONS, completions
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import Table
from fedquantile.wording import counted

MAX_SITE_NAME = 200
MIN_COMPLETE_SHARE = 0.5  # of a column's cells, or of the rows if the others are dropped
FEW_ROWS = 0.05  # the share that is not worth imputing


class RowCounts(Message):
    """What became of a site's rows. In a release, 0 also stands for a count that is too small."""

    used: int
    no_outcome: int = 0
    zero_weight: int = 0
    incomplete: int = 0
    rare: int = 0
    people: int | UnsetType = UNSET  # behind the rows used, where there is an id
    imputed: int | UnsetType = UNSET  # rows used that had an empty cell
    imputed_cells: int | UnsetType = UNSET
    events: int | UnsetType = UNSET  # rows used whose time is not censored, if the outcome is one

    def __post_init__(self) -> None:
        counts = (self.used, self.no_outcome, self.zero_weight, self.incomplete, self.rare)
        require(all(0 <= count < 10**12 for count in counts), "a row count is out of range")
        require(0 <= self.units <= self.used, "the count of people is out of range")
        others = (self.events, self.imputed, self.imputed_cells)
        require(all(0 <= (count or 0) < 10**15 for count in others), "a count is out of range")

    @classmethod
    def of(cls, given: Rows, used: int) -> "RowCounts":
        """Of the `given` rows, so many were usable and had no cell left empty."""
        known, usable = int(given.has_outcome.sum()), int(given.usable.sum())
        return cls(used, len(given) - known, known - usable, usable - used)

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


def site_name(site: object) -> str:
    """A site's name as summaries carry it."""
    name = level_text(site) if site is not None else ""
    if not 0 < len(name) <= MAX_SITE_NAME:
        raise InputError(f"site must be a name of 1 to {MAX_SITE_NAME} characters; got {site!r}.")
    return name


@dataclass(frozen=True, kw_only=True)
class ScreenedRows(Rows):
    """Some of a site's rows, of which no cell is empty."""

    site: str
    policy: Policy
    noise: Noise  # of this set of rows
    secret: Floats  # each row's secret weight
    positions: Ints  # among the site's given rows
    counts: RowCounts  # for the site's own eyes
    observed: Table  # `table` before it was filled
    completions: tuple[Table, ...] = ()  # further imputations of `table`
    sparse: tuple[str, ...] = ()  # columns with too many empty cells

    def shown(self, chosen: Bools) -> int:
        """The count of these rows as it may leave."""
        if count_people(chosen, self.groups) < self.policy.min_cell:
            return 0
        return self.noise.count(int(chosen.sum()), self.policy.min_cell)

    @property
    def released_counts(self) -> RowCounts:
        counts, fewest, gaps = self.counts, self.policy.min_cell, gaps_by_row(self.observed)
        used, imputed = self.noise.count(len(self), 1), self.shown(gaps > 0)
        # A person may have several of the rows that are left out, as of those that are used.
        fewest_rows = fewest * len(self) // self.n_people
        return RowCounts(
            used,
            no_outcome=self.noise.count(counts.no_outcome, fewest_rows),
            zero_weight=self.noise.count(counts.zero_weight, fewest_rows),
            incomplete=self.noise.count(counts.incomplete, fewest_rows),
            people=UNSET if self.ids is None else min(self.noise.count(self.n_people, 1), used),
            imputed=imputed or UNSET,
            imputed_cells=self.noise.count(int(gaps.sum()), 1) if imputed else UNSET,
            events=UNSET if self.event is None else min(self.shown(self.event), used),
        )

    @property
    def too_few(self) -> str:
        """Why these rows may give no figure of their own; empty if they may."""
        policy, who = self.policy, "usable rows" if self.ids is None else "people"
        if self.n_people < policy.min_rows:
            return f"it has fewer than {policy.min_rows} {who} (min_rows)"
        if not self.classes and usual_value(self.y, policy.min_cell, self.groups) is not None:
            return f"fewer than {policy.min_cell} {who} differ from one outcome (min_cell)"
        return ""

    @property
    def between_imputations(self) -> float:
        """The factor on the scatter of the `completions`' fits that gives their added variance.

        It is Rubin's, and more by the share of empty cells, since no parameter was drawn.
        """
        table, count = self.observed, len(self.completions)
        empty = max(table.empty_cells(j).mean() for j in range(len(table.columns)))
        return float(1 + empty + 1 / count) / (count - 1)

    def moments(self, values: Floats, chosen: Bools | None = None) -> tuple[float, float]:
        """The noisy mean and spread of some values, in the `chosen` rows."""
        at = np.ones(len(self), bool) if chosen is None else chosen
        # The summary and Table 1 mostly ask for the same figures.
        key = hashlib.sha256(at.tobytes() + values.tobytes()).digest()
        if key not in self._moments:
            secret, people = self.secret_within(at), as_groups(self.people[at])
            fewest = self.policy.min_cell
            self._moments[key] = noisy_moments(values[at], self.weights[at], secret, people, fewest)
        return self._moments[key]

    @cached_property
    def _moments(self) -> dict[bytes, tuple[float, float]]:
        return {}

    def secret_within(self, chosen: Bools) -> Floats:
        """The weights of a part of the rows.

        Each person keeps their weight, so that many like parts cannot be averaged, and gets a fresh
        one too, so that two cannot be subtracted.
        """
        if chosen.all():
            return self.secret
        fresh = self.noise.of(np.packbits(chosen).tobytes()).weights(self.people)
        return (self.secret * fresh)[chosen]

    @cached_property
    def common_columns(self) -> tuple[Column, ...]:
        """The columns, with those of their levels that may be named."""
        columns = []
        for column, codes in zip(self.table.columns, self.table.values, strict=True):
            if not column.levels:
                columns.append(column)
            elif levels := common_levels(codes, column.levels, self.groups, self.policy.min_cell):
                columns.append(replace_fields(column, levels=levels, level_labels={}))
        return tuple(columns)

    @cached_property
    def common_classes(self) -> tuple[str, ...]:
        """No class, unless two are common: one alone would be nearly everyone's."""
        if not self.classes:
            return ()
        common = common_levels(self.y, self.classes, self.groups, self.policy.min_cell)
        return common if len(common) > 1 else ()


def with_noise(rows: Rows, key: bytes, policy: Policy) -> tuple[Rows, Noise]:
    """The rows in their canonical order, and the noise that is theirs under this key."""
    order, digest = canonical_order(rows)
    ordered = rows.take(order)
    ordered = replace(ordered, people=pd.factorize(ordered.people)[0])
    if ordered.strata is not None and ordered.clusters is not None:
        strata, clusters = pd.factorize(ordered.strata)[0], pd.factorize(ordered.clusters)[0]
        ordered = replace(ordered, strata=strata, clusters=clusters)
    return ordered, Noise(derived(key, digest), policy.noise * (not policy.allow_order_statistics))


def screen(
    given: Rows,
    noise: Noise,
    *,
    site: str,
    policy: Policy,
    missing: Missing,
    formulas: Sequence[Formula],
) -> ScreenedRows:
    """Apply the rule for empty cells, and warn of what it leaves out or fills.

    With "auto" the study's rule applies, if it has one. Imputation allows for the `formulas`.
    """
    missing = given.study.missing if given.study and missing == "auto" else missing
    if not given.usable.any():
        raise PolicyError(f"Site {site!r} has no row with an outcome and a positive weight.")
    kept, sparse = rows_and_sparse(given, np.flatnonzero(given.usable), missing)
    rows = given if len(kept) == len(given) else given.take(kept)
    observed = rows.table.select(name for name in rows.table.names if name not in sparse)
    rows = replace(rows, table=observed)
    further: tuple[Table, ...] = ()
    if gaps_by_row(observed).any():
        drawn = completions(rows, formulas, noise.generator("imputation"))
        rows = replace(rows, table=next(drawn))
        further = tuple(islice(drawn, COMPLETIONS if formulas else 0))
    data = ScreenedRows(
        **vars(rows.with_classes(rows.occurring_classes)),
        site=site,
        policy=policy,
        noise=noise,
        secret=noise.weights(given.people)[kept],
        positions=kept,
        counts=RowCounts.of(given, len(kept)),
        observed=observed,
        completions=further,
        sparse=tuple(sparse),
    )
    _report(data)
    return data


def rows_and_sparse(given: Rows, usable: Ints, missing: Missing) -> tuple[Ints, list[str]]:
    """The `usable` rows that the rule keeps, and the columns that it gives up."""
    table = given.table
    empty = {name: table.empty_cells(j)[usable] for j, name in enumerate(table.names)}
    for column in (column for column in table.columns if column.only_if):
        # The cells of those who were not asked tell nothing of the others' answers.
        unanswered = empty[column.name][table.meets(column.only_if)[0][usable]]
        if unanswered.sum() > (1 - MIN_COMPLETE_SHARE) * len(unanswered):
            empty[column.name] = np.ones(len(usable), bool)
    gaps, sparse = sum(empty.values(), np.zeros(len(usable), np.int64)), []
    for name in sorted(empty, key=lambda name: (-np.count_nonzero(empty[name]), column_key(name))):
        if (gaps == 0).mean() >= MIN_COMPLETE_SHARE:
            break
        gaps -= empty[name]
        sparse.append(name)
    hopeless = [name for name in sparse if (~empty[name]).mean() < MIN_COMPLETE_SHARE]
    cheap = hopeless == sparse and (gaps > 0).mean() <= FEW_ROWS
    if missing == "drop" or (missing == "auto" and cheap):
        return usable[gaps == 0], sparse
    return usable, hopeless


def gaps_by_row(table: Table) -> Ints:
    """The number of empty cells in each row."""
    gaps = np.zeros(table.n_rows, np.int64)
    for j in range(len(table.columns)):
        gaps += table.empty_cells(j)
    return gaps


def _report(data: ScreenedRows) -> None:
    def tell(topic: str, figures: str = "") -> None:
        text = f"Site {data.site!r}: {topic} {figures}".strip()
        warn(DataWarning, text, site=data.site, topic=topic)

    counts, table = data.counts, data.observed
    if data.sparse:
        tell(f"Too many cells of {quoted(data.sparse)} are empty, so not held.")
    if counts.left_out:
        tell("Some rows are left out of its summary.", f"They are {counts.reasons()}.")
    if imputed := int(np.count_nonzero(gaps_by_row(table))):
        names = quoted(name for j, name in enumerate(table.names) if table.empty_cells(j).any())
        tell(
            "Some rows have an empty cell. They stay in, and those cells are imputed.",
            f"That is {counted(imputed, 'row')}, in {names}.",
        )
