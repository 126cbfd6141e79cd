"""The terms that a target's models read, and how their empty cells are filled."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.predictors.smooth import INDICATOR_SPREAD, centre_and_spread
from fedquantile.conformal.predictors.sources import Source, derived_column
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.messages.models import expect_positions
from fedquantile.errors import InputError
from fedquantile.study.column import Column
from fedquantile.study.formula import parse_formula
from fedquantile.study.names import column_key, sorted_levels
from fedquantile.study.plan import Model
from fedquantile.study.study import Study
from fedquantile.tables.design import Design
from fedquantile.tables.models import FormulaTerms
from fedquantile.tables.table import Table

MOST_TERMS = 2000
_MOST_LEVELS = 200
_FEWEST_CELLS = 3
_ENOUGH_CELLS = 30
_LARGEST = 1e45
_FEATURE_REACH = 3.0  # in spreads


class PlanTerms(Message, dict=True):
    """The splines, functions and interactions in the study's formulas for its outcome."""

    formulas: tuple[str, ...]
    columns: tuple[Column, ...]

    def __post_init__(self) -> None:
        self.effects  # noqa: B018  (a formula that cannot be read is refused at once)

    @classmethod
    def of(cls, study: Study | None) -> "PlanTerms | None":
        models = [one for one in outcome_models(study) if one.written]
        return cls(tuple(one.text for one in models), study.columns) if study and models else None

    @cached_property
    def effects(self) -> list[FormulaTerms]:
        return [FormulaTerms(parse_formula(text), self.columns) for text in self.formulas]

    def added(self, table: Table) -> Table:
        """The table with these terms as further columns."""
        more: dict[str, Floats] = {}
        for effects in self.effects:
            made = effects.table(table)
            more |= {
                n: v for n, v in zip(made.names, made.values, strict=True) if n not in table.names
            }
        return with_numbers(table, more)


def outcome_models(study: Study | None) -> list[Model]:
    """The planned models of the study's own outcome."""
    plan = study.plan if study and study.models else ()
    return [m for m in plan if study and m.formula.outcome_columns == (study.outcome,)]


class Terms(Message, tag=True):
    """The terms of `columns`, then a flag for each term in `flagged`, set where it is empty."""

    columns: tuple[Column, ...]
    centre: Floats
    spread: Floats
    flagged: Ints
    plan: PlanTerms | None = None  # from which the last columns are computed

    def __post_init__(self) -> None:
        size = len(Design(self.columns).terms)
        require(size <= MOST_TERMS, f"the predictor has more than {MOST_TERMS} terms")
        self.expect("centre", (size,))
        require(bool((self.expect("spread", (size,)) > 1e-150).all()), "a spread is not positive")
        expect_positions(self, "flagged", size, size)

    @property
    def n_terms(self) -> int:
        return len(self.centre)

    @property
    def size(self) -> int:
        return len(self.centre) + len(self.flagged)

    def encode(self, table: Table) -> Floats:
        return encoded(self.plan.added(table) if self.plan else table, self.columns)

    def filled(self, X: Floats) -> Floats:
        """X (terms, rows) with the centre in each empty cell, and the flags."""
        empty = np.isnan(X)
        return np.vstack([np.where(empty, self.centre[:, None], X), empty[self.flagged]])

    def unflagged(self, X: Floats) -> Bools:
        """The empty cells of those columns that have no flag."""
        empty = np.isnan(X)
        for place in Design(self.columns).places:
            empty[place] &= place.start not in self.flagged
        return empty

    def score_inputs(self, table: Table, derived: Mapping[str, Floats]) -> Floats:
        """(rows, inputs) of a score's distribution."""
        return self.standard(self.filled(encoded(table, self.columns)), _FEATURE_REACH).T

    def standard(self, filled: Floats, reach: float) -> Floats:
        """A `filled` matrix in spreads from the centre, at most `reach`."""
        result, terms = filled.copy(), len(self.centre)
        result[:terms] -= self.centre[:, None]
        result[:terms] /= self.spread[:, None]
        return np.clip(result, -reach, reach, out=result)


def encoded(table: Table, columns: Sequence[Column]) -> Floats:
    """(terms, rows), with NaN for an empty cell or a level that is not listed."""
    X = Design(columns).encode(table).T
    return np.clip(X, -_LARGEST, _LARGEST, out=X)


def fit_terms(table: Table, columns: Sequence[Column], sources: Sequence[Source]) -> Terms:
    """Centres and spreads from these rows or, where they are few, from the sources' moments.

    A column of which neither has a few cells is left out.
    """
    design = Design(columns)
    if len(design.terms) > MOST_TERMS:
        raise InputError(
            f"The columns and their levels make more than {MOST_TERMS} terms, which is too many. "
            "Pass fewer columns."
        )
    X = encoded(table, columns)
    cells = np.count_nonzero(~np.isnan(X), axis=1)
    sums = np.zeros((3, len(X)))
    for source in sources:
        places = design.positions_in(Design(source.columns))
        moments = np.stack([np.ones(len(source.mean)), source.mean, source.variance])
        sums[:, places >= 0] += moments[:, places[places >= 0]]
    known = [
        c for c, at in design.by_column if cells[at.start] >= _FEWEST_CELLS or sums[0, at].any()
    ]
    if len(known) < len(columns):
        return fit_terms(table, known, sources)
    centre, spread = centre_and_spread(np.where(cells[:, None] < _FEWEST_CELLS, np.nan, X))
    mean, variance = sums[1:] / np.maximum(sums[0], 1)
    borrowed = (cells < _ENOUGH_CELLS) & (variance > 1e-200)
    centre[borrowed], spread[borrowed] = mean[borrowed], np.sqrt(variance[borrowed])
    for column, place in design.by_column:
        if column.levels:
            spread[place] = INDICATOR_SPREAD
    gaps = np.minimum(cells, table.n_rows - cells)
    flagged = [place.start for place in design.places if gaps[place.start] >= _FEWEST_CELLS]
    return Terms(tuple(columns), centre, spread, np.array(flagged, np.int64))


def known_columns(given: Table, pilot: Table, elsewhere: Sequence[Column]) -> tuple[Column, ...]:
    """The given columns, with the pilot rows' common levels and those that `elsewhere` lists.

    Of the other rows, only the columns' names and types count. A level that only a row or two
    have, such as a name, must not reach the predictor's file.
    """
    listed: dict[tuple[str, str], set[str]] = {}
    for column in (*common_levels(pilot), *elsewhere):
        listed.setdefault((column_key(column.name), column.type), set()).update(column.levels)
    typed = {column_key(column.name): column for column in given.columns}
    names = {column_key(name): name for name in given.given}
    for column in elsewhere:
        if (key := column_key(column.name)) in names:
            typed.setdefault(key, replace(column, name=names[key]))
    found = [(typed[key], key) for key in dict.fromkeys([*names, *typed]) if key in typed]
    return tuple(
        replace(column, levels=sorted_levels(listed[key, column.type])) if column.levels else column
        for column, key in found
        if (key, column.type) in listed
    )


def common_levels(table: Table) -> tuple[Column, ...]:
    """The table's columns with only their commoner levels."""
    columns = []
    for column, codes in zip(table.columns, table.values, strict=True):
        if column.levels:
            counts = np.bincount(codes[codes >= 0], minlength=len(column.levels))
            top = np.sort(np.argsort(-counts, kind="stable")[:_MOST_LEVELS])
            if not (levels := tuple(column.levels[j] for j in top if counts[j] >= _FEWEST_CELLS)):
                continue
            column = replace(column, levels=levels)
        columns.append(column)
    return tuple(columns)


def with_numbers(table: Table, more: Mapping[str, Floats]) -> Table:
    """The table with further numeric columns, such as a predictor's output."""
    columns = (*table.columns, *map(derived_column, more))
    return Table(columns, (*table.values, *more.values()), table.n_rows, table.given)
