"""The rows of each model of a plan, and which of its terms a site may release."""

from dataclasses import replace

import numpy as np
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.noise import fingerprints
from fedquantile.disclosure.rules import (
    capped_weights,
    coded_columns,
    common_levels,
    people_by_code,
    usual_value,
)
from fedquantile.disclosure.screen import MIN_COMPLETE_SHARE, RowCounts, ScreenedRows, gaps_by_row
from fedquantile.errors import InputError, PolicyError
from fedquantile.linear import correlation, independent_terms, scatter, whitened
from fedquantile.study.formula import Effect, Formula
from fedquantile.study.names import match_levels
from fedquantile.study.plan import Model
from fedquantile.tables.arguments import as_groups
from fedquantile.tables.design import Design
from fedquantile.tables.models import (
    FormulaTerms,
    in_subgroup,
    modelled,
    with_outcome,
    within_domains,
)
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import Table

# Of the people's mean leverage, the most that one keeps. Twice that marks a cell of a few.
_LEVERAGE, _LEAST_CAP = 3.0, 0.1
# Imputation flattens a slope in proportion to the share of empty cells, times the terms over the
# rows that have a value. That adds up over many small sites.
_MOST_FLATTENING = 0.05


def model_rows(given: Rows, base: ScreenedRows, model: Model, *, impute: bool) -> ScreenedRows:
    """A model's rows, with its columns and its outcome. They may be none.

    All models share the imputations of the rows in `base`, since two could be subtracted. A site
    that is too small for sound ones uses its complete rows, unless it is told to `impute`.
    """
    formula = model.formula
    rows = replace(with_outcome(given, formula), study=None, predictions=None)
    if model.family != "quantile":
        rows = replace(rows, event=None)
    chosen = in_subgroup(given.table, model.where) & rows.usable
    held = given.table.select(name for name in base.table.names)
    observed = held.select(formula.columns)
    y = modelled(replace(rows, table=observed).take(chosen), formula).y
    if model.family == "logistic" and not np.isin(y, (0, 1)).all():
        raise InputError("A logistic model needs an outcome of 0 and 1, or one with levels.")
    rows = replace(rows, y=np.zeros(len(rows)))
    rows.y[chosen] = y
    gaps, wanted = [observed.empty_cells(j) for j in range(len(observed.columns))], chosen.sum()
    # Imputed from other rows, a column that the subgroup hardly has would only seem complete.
    dropped = [one for one in gaps if one[chosen].sum() > (1 - MIN_COMPLETE_SHARE) * wanted]
    size = len(Design(held.columns, reference=True).terms) + 1
    shares = [one[base.positions].mean() * (not impute) for one in gaps]
    few = [
        one
        for one, share in zip(gaps, shares, strict=True)
        if share * size > _MOST_FLATTENING * (1 - share) * len(base)
    ]
    if (chosen & ~np.any(few, axis=0)).sum() >= MIN_COMPLETE_SHARE * wanted:
        dropped += few
    chosen &= ~np.any(dropped, axis=0)
    first, *further = (
        within_domains(formula, _filled(observed, base.positions, table))
        for table in (base.table, *base.completions)
    )
    chosen &= gaps_by_row(first) == 0
    same = np.array_equal(np.flatnonzero(chosen), base.positions)
    noise = base.noise if same else base.noise.of(np.packbits(chosen).tobytes())
    table = _rows_of(first, chosen)
    terms = FormulaTerms(formula, table.columns).table(table)
    noise = noise.sharing(repr([model.family, *fingerprints(terms, y)]))
    secret = noise.weights(given.people) * (1 if same else base.noise.weights(given.people))
    imputed = any((empty & chosen).any() for empty in gaps)
    return ScreenedRows(
        **vars(replace(rows.take(chosen), table=table)),
        site=base.site,
        policy=base.policy,
        noise=noise,
        secret=secret[chosen],
        positions=np.flatnonzero(chosen),
        counts=base.counts
        if same
        else RowCounts(int(chosen.sum()), incomplete=int(wanted - chosen.sum())),
        observed=_rows_of(observed, chosen),
        completions=tuple(_rows_of(_or_else(one, first), chosen) for one in further if imputed),
    )


def _filled(observed: Table, positions: Ints, cells: Table) -> Table:
    """The table with the rows at `positions` as `cells` has them."""
    conformed, values = Design(observed.columns).conformed(cells), []
    for own, new in zip(observed.values, conformed.values, strict=True):
        values.append(own.copy())
        values[-1][positions] = new
    return replace(observed, values=tuple(values))


def _or_else(table: Table, other: Table) -> Table:
    """A value that a model cannot take gives way to the first imputation's."""
    values = (
        np.where(table.empty_cells(j), other.values[j], own) for j, own in enumerate(table.values)
    )
    return replace(table, values=tuple(values))


def _rows_of(table: Table, chosen: Bools) -> Table:
    """Unlike `take`, this keeps every column and level."""
    return replace(
        table, values=tuple(values[chosen] for values in table.values), n_rows=int(chosen.sum())
    )


class ReleasedTerms:
    """A model's terms at a site. All are fitted, so that every slope is adjusted for them all.

    The slopes of a rare level, or of a column that singles a few people out, are not released.
    `order` lists the terms that are fitted: first the `hidden` ones, and then the released ones.
    """

    def __init__(self, data: ScreenedRows, formula: Formula, budget: float) -> None:
        self._data, self._formula, fewest = data, formula, data.policy.min_cell
        # Of a censored time, a level with few events would give their times.
        self._counted = np.ones(len(data), bool) if data.event is None else data.event
        self.weights = data.weights / data.weights.mean()
        common, whole, self._usual = {}, [], {}
        for column, values in zip(data.table.columns, data.table.values, strict=True):
            if not column.levels:
                whole.append(column)
                common[column.name] = column
                if (usual := usual_value(values[self._counted], fewest, self._people)) is not None:
                    self._usual[column.name] = usual
                continue
            levels = common_levels(values[self._counted], column.levels, self._people, fewest)
            rare = (column.levels[j] for j in np.unique(values) if column.levels[j] not in levels)
            whole.append(replace_fields(column, levels=(*levels, *rare)))
            if levels:
                common[column.name] = replace_fields(column, levels=levels, level_labels={})
        self._whole, self._common = FormulaTerms(formula, whole), common
        self._design = Design(self._whole.term_columns, reference=True)
        if len(self._design.terms) + 1 > budget:
            raise PolicyError(
                "its rows, or events, are too few for so many terms (max_parameters_per_row)"
            )
        self.matrix = self.encode(data.table)
        self._hidden = {column.name for column in whole} - common.keys() | self._in_small_cells()
        while (name := self._settle()) is not None:
            self._hidden.add(name)

    @property
    def adjusted(self) -> tuple[str, ...]:
        """The columns that are fitted, but of which some or all slopes are not released."""
        rare = {
            c.name
            for c in self._whole.columns
            if c.name in self._common and c.levels != self._common[c.name].levels
        }
        varying = {
            name for name in self._usual if np.ptp(self._data.table.select([name]).values[0])
        }
        return tuple(c.name for c in self._whole.columns if c.name in self._hidden | rare | varying)

    @property
    def unusual(self) -> Bools:
        """The rows of the rare levels, and those that are off a column's usual value."""
        table, unusual = self._data.table, np.zeros(len(self._data), bool)
        for column, values in zip(table.columns, table.values, strict=True):
            if column.name in self._usual:
                unusual |= values != self._usual[column.name]
            elif column.levels and column.name in self._common:
                unusual |= ~np.isin(
                    values, match_levels(self._common[column.name].levels, column.levels)
                )
        return unusual

    def encode(self, table: Table) -> Floats:
        return self._design.encode(self._whole.table(Design(self._whole.columns).conformed(table)))

    def centre(self, weights: Floats) -> Floats:
        """The terms' means, but for a person of no rare level and with every usual value."""
        table = Design(self._whole.columns).conformed(self._data.table)
        values = list(table.values)
        for j, column in enumerate(table.columns):
            if column.name in self._hidden:
                continue
            if column.name in self._usual:
                values[j] = np.full(table.n_rows, self._usual[column.name])
            elif column.levels:
                values[j] = np.where(
                    values[j] < len(self._common[column.name].levels), values[j], 0
                )
        matrix = self.encode(replace(table, values=tuple(values)))
        centre: Floats = matrix[0] + np.average(matrix - matrix[0], axis=0, weights=weights)
        return centre

    @property
    def _people(self) -> Ints:
        return self._data.people[self._counted]

    def _in_small_cells(self) -> set[str]:
        """The columns of each interaction that has a cell of a few people, or a usual value."""
        found, coded = set(), coded_columns(self._data.table)
        for effect in (one for one in self._whole.effects if len(one) > 1):
            names = [variable.column for variable in effect]
            cells, common = np.zeros(len(self._data), np.int64), np.ones(len(self._data), bool)
            for name in filter(coded.__contains__, names):
                own = people_by_code(coded[name][self._counted], self._people)
                common &= np.isin(coded[name], np.flatnonzero(own >= self._data.policy.min_cell))
                cells = as_groups(cells * (coded[name].max() + 1) + coded[name])
            people = people_by_code(cells[self._counted], self._people)
            large = np.flatnonzero(people >= self._data.policy.min_cell)
            if not np.isin(cells[common], large).all():
                found.update(names)
        return found

    def _settle(self) -> str | None:
        """Choose the terms and weights. Returns a column that must be hidden first, if any."""
        data, effects = self._data, self._whole.effects
        # A slope means another thing beside a hidden interaction, so it is hidden too.
        while (
            more := {v.column for e in effects if self._hidden & {v.column for v in e} for v in e}
            - self._hidden
        ):
            self._hidden |= more
        self.columns = tuple(c for name, c in self._common.items() if name not in self._hidden)
        self.released = FormulaTerms(self._formula, self.columns)
        names = Design(self.released.term_columns, reference=True).terms
        self.places = np.array([self._design.terms.index(name) for name in names], np.int64)
        owners = self._owners()
        shown = [j for j in self.places if not {v.column for v in owners[j]} & self._usual.keys()]
        order = np.array([*(j for j in range(len(owners)) if j not in shown), *shown], np.int64)
        self.order = order[
            independent_terms(correlation(scatter(self.matrix[:, order], self.weights)))
        ]
        self.hidden = int(np.count_nonzero(~np.isin(self.order, shown)))
        self.shown = np.isin(self.places, shown)
        if not data.noise.size or self.hidden == len(self.order):
            return None
        white, root = whitened(self.matrix[:, self.order], data.weights)
        own = white[:, np.r_[0, 1 + self.hidden : white.shape[1]]]
        cap = min(
            max(_LEVERAGE * own.shape[1] / data.n_people, _LEAST_CAP),
            2 / 3 * data.policy.max_row_share,
        )
        # The cap follows the columns as far as it can, since a sampling weight may follow the
        # outcome, and trimming it would bias the slopes.
        most = min(2 * cap, data.policy.max_row_share)
        self.weights, leverage = capped_weights(own, np.ones(len(data)), data.people, cap)
        if data.weighted and leverage.max() < most:
            weights = self.weights * data.weights / data.weights.mean()
            self.weights, leverage = capped_weights(own, weights, data.people, 0.8 * most)
        if leverage.max() < most:
            return None
        terms = white[data.people == leverage.argmax(), 1 + self.hidden :]
        sizes = np.square(terms @ np.linalg.inv(root[1 + self.hidden :, 1 + self.hidden :])).sum(
            axis=0
        )
        spreads = np.square(root[1 + self.hidden :, 1 + self.hidden :]).sum(axis=1)
        return owners[self.order[self.hidden + (sizes * spreads).argmax()]][0].column

    def _owners(self) -> list[Effect]:
        """The effect of each term."""
        effect_of = {name: one for one in self._whole.effects for name in self._whole.names_of(one)}
        return [
            effect_of[c.name]
            for c, place in self._design.by_column
            for _ in range(place.start, place.stop)
        ]
