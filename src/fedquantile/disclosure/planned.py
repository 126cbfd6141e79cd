"""Applies a site's policy to a study's models, each in itself and all as a whole."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedquantile.arrays import Bools, Ints
from fedquantile.disclosure import rules
from fedquantile.disclosure.gaps import MIN_COMPLETE_SHARE, gaps_by_row
from fedquantile.disclosure.joint_sums import JointSums
from fedquantile.disclosure.overlap import fewest_differing, rows_to_drop
from fedquantile.disclosure.policy import parameter_budget
from fedquantile.disclosure.screen import (
    MAX_RARE_SHARE,
    RowCounts,
    ScreenedRows,
    has_room_for_covariance,
    with_imputed,
)
from fedquantile.disclosure.shared_cells import SharedCells
from fedquantile.errors import DataWarning, DisclosureWarning, InputError, PolicyError, naming
from fedquantile.notes import Note, by_model, recorded, warn_of
from fedquantile.study.column import Column
from fedquantile.study.formula import Effect, Formula
from fedquantile.study.plan import Model, effect_name
from fedquantile.study.variables import Variable
from fedquantile.tables.design import Design
from fedquantile.tables.models import (
    FormulaTerms,
    LacksColumn,
    further_terms,
    in_subgroup,
    modelled,
    outcome_cells,
    with_outcome,
    within_domains,
)
from fedquantile.tables.rows import Rows
from fedquantile.tables.splits import random_order
from fedquantile.tables.table import Table

Screen: TypeAlias = Callable[[Rows], ScreenedRows]  # the door's own, which imputes nothing

_UNFIT = (PolicyError, LacksColumn)  # any other refusal is of the table, and so of all models


@dataclass(frozen=True)
class ModelRows:
    """One model's rows once they pass the policy. The columns of `data` are its terms."""

    terms: FormulaTerms
    data: ScreenedRows
    smallest_cell: int | None

    def coded(self, levels: tuple[Column, ...]) -> ScreenedRows:
        """`data` with the further terms that all sites' `levels` give, which tell nothing new."""
        if not levels:
            return self.data
        further, data = further_terms(self.terms, levels), self.data
        completions = tuple(map(further.appended, data.completions))
        return replace(data, table=further.appended(data.table), completions=completions)


class ScreenedModels(NamedTuple):
    """A site's models by name: those that pass its policy, and the others' refusals."""

    rows: dict[str, ModelRows]
    refusals: dict[str, InputError]


def screen_models(
    given: Rows, base: ScreenedRows, models: Sequence[Model], screen: Screen
) -> ScreenedModels:
    """Screen the models in turn, and warn of what that leaves out."""
    plan, found, notes = _PlanScreen(given, base, screen), ScreenedModels({}, {}), {}
    named = bool(given.study and given.study.models)
    for name, formula, _, where, *_ in models:
        try:
            with naming(f"Site {base.site!r}" + f", model {name!r}" * named, but=_UNFIT):
                found.rows[name], notes[name] = plan.add(formula, where)
        except _UNFIT as error:
            found.refusals[name] = error
            category = DisclosureWarning if isinstance(error, PolicyError) else DataWarning
            text = f"Site {base.site!r} leaves it out. {error}"
            notes[name] = [
                Note(text, category.__name__, base.site, f"left out: {category.__name__}")
            ] * named
    warn_of(by_model(notes) if named else chain(*notes.values()))
    return found


def released_reason(refusal: InputError | None) -> str:
    """Why a model is not in a summary, without the refusal's counts."""
    if isinstance(refusal, LacksColumn):
        return str(refusal)
    if refusal is None:
        return "The model could not be fitted to its rows."
    return "Its rows are too few, or too alike, for its policy."


class _PlanScreen:
    """Screens models in turn, each against the site's rows in `base` and the models before it."""

    def __init__(self, given: Rows, base: ScreenedRows, screen: Screen) -> None:
        self._screen = screen
        self._given, self._base, self._policy = given, base, base.policy
        self._sets = [self._mask(base.positions)]
        self._joint = JointSums(base, given)
        self._shared = SharedCells(given.table, base)
        self._terms: set[tuple[Effect, str]] = set()
        self._splines: dict[str, list[Variable]] = defaultdict(list)

    def add(
        self, formula: Formula, where: Mapping[str, Sequence[Any]]
    ) -> tuple[ModelRows, list[Note]]:
        """The model's rows. A `PolicyError` or `LacksColumn` leaves the plan as it was."""
        inside = in_subgroup(self._given.table, where)
        rows = replace(with_outcome(self._given, formula), study=None, predictions=None)
        rows = modelled(replace(rows, table=self._shared.observed).take(inside), formula)
        # Imputed from other rows, a column that the subgroup hardly has would only seem complete.
        seen = {n: ~rows.table.empty_cells(j) for j, n in enumerate(rows.table.names)}
        held = [
            n
            for n, s in seen.items()
            if (s & rows.usable).sum() >= MIN_COMPLETE_SHARE * rows.usable.sum()
        ]
        filled = within_domains(formula, self._shared.filled.select(held).take(inside))
        first = raw = self._screened(replace(rows, table=filled), np.flatnonzero(inside))
        withheld, padded = dict(first.withheld), 0
        while True:
            terms = FormulaTerms(formula, raw.table.columns, tuple(withheld))
            if not terms.effects:
                raise LacksColumn("It holds none of the model's terms.")
            data = replace(raw, table=terms.table(raw.table))
            cells = {effect: self._cells(effect, terms, raw.table) for effect in terms.effects}
            dropped, failing = self._faults(terms, data, cells, len(first))
            if failing:
                withheld |= failing
                continue
            if not dropped.any():
                near = self._too_near(formula, terms, raw.positions, where, inside)
                if not len(near):
                    near = self._joint.rows_to_drop(data)
                if not len(near):
                    break
                dropped, padded = np.isin(raw.positions, near), padded + len(near)
            raw = self._screened(raw.take(~dropped), raw.positions[~dropped])
            withheld |= raw.withheld
        for name, values in outcome_cells(self._given, formula).items():
            # Models with and without that column would differ in those few people alone.
            if rules.few_rows_differ(values[raw.positions], self._policy.min_cell, data.groups):
                raise PolicyError(f"Too few rows differ from one value of {name!r} (min_cell).")
        self._admit(terms, data)
        observed = self._shared.observed.take(raw.positions)
        observed = observed.select(v.column for effect in terms.effects for v in effect)
        imputed = gaps_by_row(observed).any()
        # Counts of rows left out could be subtracted from the site's, so a model has none.
        counts = RowCounts(len(data), people=data.released_counts.people)
        data = replace(
            data,
            study=self._given.study,
            withheld=withheld,
            observed=observed,
            completions=self._shared.completions(raw, terms) if imputed else (),
            released_counts=with_imputed(counts, observed, self._policy.min_cell, data.groups),
        )
        people = [rules.people_by_code(c, data.groups) for c in cells.values() if c is not None]
        smallest = min((int(one[one > 0].min()) for one in people), default=None)
        sparse = [n for n in seen if n not in held or n in first.sparse]
        sparse = [n for n in sparse if n not in self._base.sparse]
        return ModelRows(terms, data, smallest), [*_notes(first, data, sparse, padded)]

    def _screened(self, rows: Rows, positions: Ints) -> ScreenedRows:
        with recorded():
            found = self._screen(rows)
        return replace(found, positions=positions[found.positions])

    def _faults(
        self,
        terms: FormulaTerms,
        data: ScreenedRows,
        cells: Mapping[Effect, Ints | None],
        most_rows: int,
    ) -> tuple[Bools, dict[str, str]]:
        """Rows to drop or, if that would cost too many, an effect to withhold and the reason."""
        policy, groups, table = self._policy, data.groups, data.table
        cell, word = policy.min_cell, rules.counted(groups)
        effect_of = {name: effect_name(e) for e in terms.effects for name in terms.names_of(e)}

        def too_costly(dropped: Bools) -> bool:
            lost = max(rules.count_people(dropped, groups), fewest_differing(policy))
            few = np.count_nonzero(~dropped) < (1 - MAX_RARE_SHARE) * most_rows
            return bool(dropped.any() and (few or data.n_people - lost < policy.min_rows))

        none = np.zeros(len(data), bool)
        rare = {e: rules.in_rare_level(c, cell, groups) for e, c in cells.items() if c is not None}
        dropped: Bools = np.any([none, *rare.values()], axis=0)
        if too_costly(dropped):
            worst = max(rare, key=lambda effect: np.count_nonzero(rare[effect]))
            reason = f"too many rows are in its cells or intervals of fewer than {cell} {word}"
            return none, {effect_name(worst): reason}
        if dropped.any():
            return dropped, {}
        failing = rules.failing_numbers(table, data.weights, groups, policy)
        if policy.check_cross_tabs and not failing:
            failing = rules.worst_cross_tab(table, groups, cell)
        if not failing and cell > 1 and has_room_for_covariance(table, data.n_people, policy):
            dropped, term = rules.singled_out(table, groups)
            if term is not None and too_costly(dropped):
                failing = {term: "with other terms it singles someone out"}
        return dropped, {effect_of[term]: reason for term, reason in failing.items()}

    def _cells(self, effect: Effect, terms: FormulaTerms, table: Table) -> Ints | None:
        """Each row's cell: its levels, and the interval between knots in which it lies."""
        if len(effect) == 1 and not effect[0].knots:
            return None
        codes = list(rules.coded_columns(table.select(v.column for v in effect)).values())
        for column in {variable.column for variable in effect if variable.knots}:
            own = [v for v in terms.formula.variables if v.knots and v.column == column]
            first, *others = dict.fromkeys([*self._splines[column], *own])
            values = table.select([column]).values[0]
            for spline in (first, *others):
                # Beyond one boundary a spline is straight, but several could mark off the end.
                ends = (first.knots[0], first.knots[-1]) if spline.steps == first.steps else ()
                knots = [knot for knot in spline.knots if knot not in ends]
                codes.append(np.searchsorted(knots, spline.transformed(values)))
        return _crossed(codes) if codes else None

    def _too_near(
        self,
        formula: Formula,
        terms: FormulaTerms,
        positions: Ints,
        where: Mapping[str, Any],
        inside: Bools,
    ) -> Ints:
        """Rows that must go, for the model's to differ enough from those of the earlier ones."""
        chosen, policy = self._mask(positions), self._policy
        if policy.min_cell == 1 or any(np.array_equal(chosen, one) for one in self._sets):
            return positions[:0]
        used = np.flatnonzero(np.any([chosen, *self._sets], axis=0))
        table = self._shared.filled.select([*formula.columns, *where]).take(used)
        # Covariances give the columns' sums within each level and cell, which subtract too.
        codings = [
            *rules.coded_columns(table).values(),
            *(c for e in terms.effects if (c := self._cells(e, terms, table)) is not None),
            inside[used].astype(np.int64),
        ]
        # The commonest kind of row goes first, so that few levels have a difference to hide.
        kinds, order = _crossed(codings), random_order(len(used))
        order = order[np.lexsort([kinds[order], -np.bincount(kinds)[kinds[order]]])]

        # Table 1 has each column's sums over the rows in which it is not empty.
        seen = self._base.observed.select(where)
        described = [
            self._mask(self._base.positions[~seen.empty_cells(j)]) for j in range(len(seen.columns))
        ]

        def within(rows: Ints, fewest: int) -> Ints:
            sets = [one[rows] for one in (*self._sets, *described)]
            return rows[rows_to_drop(chosen[rows], sets, self._given.people[rows], fewest)]

        found = within(used[order], fewest_differing(policy))
        for codes in codings:
            for code in np.unique(codes) if not len(found) else ():
                found = np.append(found, within(used[order[codes[order] == code]], policy.min_cell))
        return found

    def _admit(self, terms: FormulaTerms, data: ScreenedRows) -> None:
        """Add the model to those that later ones are judged with, if the site has room for it."""
        site, policy = data.site, self._policy
        own = {
            (effect, name)
            for effect in terms.effects
            for name in Design(data.table.select(terms.names_of(effect)).columns, True).terms
        }
        people = max(self._base.n_people, data.n_people)
        for count, what, among in (
            (len(own), "coefficients", data.n_people),
            (len(own | self._terms), "distinct terms in this and the earlier models", people),
        ):
            if count + 1 > parameter_budget(policy, among):
                raise PolicyError(
                    f"Site {site!r} has {among} {rules.counted(data.groups)} for {count + 1} "
                    f"{what}, and its policy allows {policy.max_parameters_per_row} for each "
                    "(max_parameters_per_row). Use fewer terms, or join it to another site."
                )
        self._terms |= own
        self._joint.add(data)
        self._sets.append(self._mask(data.positions))
        for variable in (v for effect in terms.effects for v in effect if v.knots):
            self._splines[variable.column].append(variable)

    def _mask(self, positions: Ints) -> Bools:
        mask = np.zeros(len(self._given), bool)
        mask[positions] = True
        return mask


def _crossed(codings: Sequence[Ints]) -> Ints:
    """One code for each combination of theirs."""
    cells = np.zeros(len(codings[0]), np.int64)
    for codes in codings:
        cells = np.unique(cells * (codes.max() + 2) + codes + 1, return_inverse=True)[1]
    return cells


def _notes(
    first: ScreenedRows, data: ScreenedRows, sparse: Sequence[str], padded: int
) -> Iterable[Note]:
    site = f"Site {data.site!r}"
    for name in sparse:
        yield Note(
            f"{site}: too many cells of {name!r} are empty.",
            DataWarning.__name__,
            data.site,
            f"sparse {name}",
        )
    for name, reason in data.withheld.items():
        yield Note(
            f"{site}: {name!r} is withheld, because {reason}.",
            DisclosureWarning.__name__,
            data.site,
            f"withheld {name}",
        )
    reasons = {
        "in rare levels or cells": first.counts.rare + len(first) - len(data) - padded,
        "so that no two models differ by just a few people": padded,
    }
    if any(reasons.values()):
        listed = ", ".join(f"{count} {why}" for why, count in reasons.items() if count)
        text = f"{site}: the policy leaves out some rows ({listed}), and {len(data)} remain."
        yield Note(text, DisclosureWarning.__name__, data.site, "rows left out by the policy")
