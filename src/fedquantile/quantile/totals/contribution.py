"""A site's numbers for one request: its sums, with as much noise as that request calls for."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure import codec
from fedquantile.disclosure.messages.totals import (
    MAX_NUMBERS,
    Member,
    Query,
    Request,
)
from fedquantile.disclosure.policy import require_opt_in
from fedquantile.disclosure.rules import count_people
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.disclosure.site import Site
from fedquantile.errors import DataWarning, InputError, SummaryError
from fedquantile.notes import warn
from fedquantile.quantile.totals.census import Census
from fedquantile.quantile.totals.cover import ModelCells
from fedquantile.quantile.totals.start import (
    LOCATE_LARGEST,
    LOCATE_SIZE,
    OUTCOME,
    WEIGHT,
    characteristic,
    column_name,
    model_name,
    times_name,
)
from fedquantile.quantile.totals.sums import BEFORE_COUNTS, FEWEST_SITES, SiteSums, SumsKind, blocks
from fedquantile.study.column import Column
from fedquantile.study.names import column_key
from fedquantile.study.plan import Model
from fedquantile.tables.design import Design
from fedquantile.tables.time_grid import recorded

# At the usual policy, the noise's standard deviation is half of a person's largest contribution.
_NOISE = 1.5
_NOTABLY_LOUD = 5.0
_USUAL_ANSWERS = 3  # with counts; each further one doubles the variance of the noise
_USUAL_PLANES, _USUAL_MODELS = 3, 2  # with more in one answer, each sum gets more noise


class SiteSet(NamedTuple):
    """The sites that hold the same columns of a model."""

    model: Model
    columns: frozenset[str]  # their keys
    sites: tuple[str, ...]

    @property
    def key(self) -> tuple[str, frozenset[str]]:
        return self.model.name, self.columns


def sets_of(plan: Sequence[Model], roster: Sequence[Member]) -> list[SiteSet]:
    """They follow from the roster, so that no request can ask about fewer sites."""
    sets = []
    for model in plan:
        wanted, alike = {*map(column_key, model.formula.columns)}, defaultdict(list)
        for member in sorted((m for m in roster if model.name in m.models), key=lambda m: m.site):
            alike[frozenset(wanted.intersection(map(column_key, member.columns)))].append(
                member.site
            )
        sets += [
            SiteSet(model, columns, tuple(sites)) for columns, sites in alike.items() if columns
        ]
    return sets


def set_of(query: Query, sets: Sequence[SiteSet]) -> SiteSet:
    key = query.model, frozenset(column_key(column.name) for column in query.columns)
    if (found := next((one for one in sets if one.key == key), None)) is None:
        raise SummaryError(
            "The request asks about a model, or a set of columns, that the study and its roster "
            "do not have."
        )
    return found


def repeats(planes: int) -> float:
    """The factor on the noise's variance, for so many planes about each person."""
    return max(planes / _USUAL_PLANES, 1)


class Contribution:
    """A site's numbers for one request, before they are sealed.

    Each site adds so much noise that the others' alone is enough, unless it is not `trusting`.
    `counts` are the roster's, with which it has given so many answers before as are `counted`.
    `uncounted` has the roster's label for each earlier answer without any. `columns` have all
    sites' levels, if no study does.
    """

    def __init__(
        self,
        site: Site,
        request: Request,
        label: str,
        counts: Floats | None = None,
        *,
        columns: Sequence[Column] = (),
        uncounted: Sequence[str] = (),
        counted: int = 0,
        trusting: bool = True,
    ) -> None:
        self._site, self._question, self._trusting = site, request.question, trusting
        self._roster, self._sets = request.roster, sets_of(site.plan, request.roster)
        # The factors on the noise of columns and of outcomes. They grow so fast that many answers
        # together tell little more than the first few.
        growth = np.sqrt(2) ** max(counted + 1 - _USUAL_ANSWERS, 0)
        self._for_whom, self._louder = counts_label(request), (1.0, float(growth))
        self._uncounted = counts is None and trusting
        if self._uncounted:
            again = 1.0 + uncounted.count(self._for_whom)
            self._louder = again, BEFORE_COUNTS * (1 + len(uncounted))
        self._rng = site.data.noise.generator("answer", site.name, label, trusting, self._louder)
        self._columns = site.data.study.columns if site.data.study else columns
        self._census = Census(site.data.study, len(self._sets))
        if request.question.exact:
            require_opt_in(
                site.policy, "allow_unsmoothed_rounds", site.name, "totals without noise"
            )
        # Each site relies on the others' noise, so all follow the strictest. But the entries of an
        # unconfirmed roster may be invented, and must change nothing.
        peers = request.roster if trusting else [site.member]
        self._policy_noise = max(site.policy.noise, *(min(one.noise, 1) for one in peers))
        self._level = _NOISE * self._policy_noise * (not request.question.exact)
        self._fewest = max(one.min_cell for one in peers)
        self._cells = {
            one.key: ModelCells(one.model.formula, self._listed(one)) for one in self._sets
        }
        own = [one for one in self._sets if site.name in one.sites]
        self._covered = {one.key: np.ones(len(self._rows(one)), bool) for one in own}
        self._of_table = np.zeros(0)
        if not trusting:
            counts = np.concatenate([*map(self._cell_counts, self._sets), self._group_counts()])
        if counts is not None:
            ends = np.cumsum([len(cells) for cells in self._cells.values()])
            *of_cells, self._of_table = np.split(counts, ends)
            for one, people in zip(self._sets, of_cells, strict=True):
                if self._level and one.key in self._covered:
                    tiny = people < self._fewest // 2
                    self._covered[one.key] = self._cells[one.key].covered(self._rows(one), tiny)

    def sums(self) -> Floats:
        """What is located; and then for each query the noise's two variances, and its blocks."""
        site, question, parts = self._site, self._question, [np.zeros(0)]
        outcomes = len(site.plan) * (1 if site.data.event is None else 2) + 2
        for name in question.locate:
            spread = LOCATE_LARGEST * self._level * self._share(len(self._roster))
            spread *= 1 if name.startswith(column_name("")) else repeats(outcomes) ** 0.5
            figures = characteristic(*self._number(name))
            parts.append(self._generator_for(name, figures, spread).normal(figures, spread))
        sets = [set_of(query, self._sets) for query in question.queries]
        layouts = [
            blocks(query, self._kind(one))
            for query, one in zip(question.queries, sets, strict=True)
        ]
        if (
            len(question.locate) * LOCATE_SIZE
            + sum(math.prod(b.shape) for layout in layouts for b in layout.values())
            > MAX_NUMBERS
        ):
            raise InputError(
                f"The request asks for over {MAX_NUMBERS:,} sums, which is the limit. Use fewer "
                "models, quantiles or terms."
            )
        own = [
            query
            for query, one in zip(question.queries, sets, strict=True)
            if site.name in one.sites
        ]
        factors = (
            np.sqrt(
                [
                    max(len(own) / _USUAL_MODELS, 1),
                    repeats(sum(len(query.quantiles) for query in own)),
                ]
            )
            * self._louder
        )
        for query, one, layout in zip(question.queries, sets, layouts, strict=True):
            spreads, found, loudness = np.zeros(2), {}, 1.0
            if site.name in one.sites:
                spreads = self._level * factors * self._share(len(one.sites))
                self._require_as_planned(query, one)
                kind, exact = self._kind(one), not self._level
                rows = SiteSums(self._rows(one), self._covered[one.key], one.model, kind, query)
                # The noise shows its own size, so that must not be an exact figure of the rows.
                loudness = 1.0 if exact else rows.loudness(self._rng.lognormal(sigma=0.4))
                # Invented sites would be no cover for the square of this site's own score.
                alone = 1 if self._trusting or not query.by_site else np.sqrt(8)
                local = partial(self._noise, factor=self._level * factors[1] * loudness * alone)
                found = rows.sums(None if exact else local)
            if loudness > _NOTABLY_LOUD:
                text = (
                    f"The values of site {site.name!r} lie far from those that the request "
                    "expects, so its answer carries much more noise. Check its units and missing "
                    "codes."
                )
                warn(DataWarning, text, site=site.name, topic="far")
            parts.append(np.square(spreads))
            if self._uncounted and site.data.clusters is not None:
                # A cluster's other scores magnify one person's, who may yet stand alone.
                layout["meat"] = layout["meat"]._replace(largest=2 * query.bound)
            for name, block in layout.items():
                noise = self._noise(
                    np.broadcast_to(spreads[int(block.of_outcomes)] * block.largest, block.shape)
                )
                parts.append(np.ravel(found.get(name, 0) + loudness * noise))
        return np.concatenate(parts)

    def counts(self) -> Floats:
        """The people in each model's cells, with noise; and in each group of Table 1.

        The latter are lowered at random instead, since an empty group must be known to be empty.
        """
        spread = 2 * _NOISE * self._policy_noise * self._share(len(self._roster))
        # Each part has its own draws, which then do not change with what other sites hold.
        cells = []
        for one in self._sets:
            name, people = str([one.model.name, *sorted(one.columns)]), self._cell_counts(one)
            cells.append(self._generator_for(name, people, spread).normal(people, spread))
        groups = self._group_counts()
        lowered, held = groups.copy(), groups > 0
        lowered[held] *= self._generator_for("", groups[held], 0).uniform(0.6, 1, held.sum())
        if not self._trusting:
            # Invented sites could unmask these, so a small group shows only that it is not empty.
            lowered = np.where(groups < self._fewest, 1e-6 * held, lowered)
        return np.concatenate([*cells, lowered])

    def table(self) -> Floats | None:
        """Its part of Table 1; None if that would stand out."""
        data, sizes, fewest = self._site.data, self._set_sizes(), self._fewest
        allowed = self._census.allowed(self._of_table, fewest)
        if len(self._roster) < 3:
            # The other site can subtract its own.
            own = self._census.allowed(self._group_counts(), fewest)
            if any((given & ~safe).any() for given, safe in zip(allowed, own, strict=True)):
                return None
        holders = Counter(column_key(name) for one in self._roster for name in one.columns)
        alone = {name for name in data.table.names if holders[column_key(name)] < 2}
        return self._census.figures(data, sizes, self._question.grids or {}, allowed, alone)

    @property
    def table_size(self) -> int:
        return self._census.size()

    def _generator_for(self, name: str, figures: Floats, spread: float) -> np.random.Generator:
        """Figures that are asked for again get the same noise, so that it cannot be averaged.

        On other figures, under another name or at another spread, the same draws could be
        cancelled.
        """
        whom, content = self._for_whom * self._trusting, (figures.round(6) + 0.0).tobytes()
        return self._site.data.noise.generator(whom, name, spread, content)

    def _share(self, sites: int) -> float:
        return float(1 / np.sqrt(max(sites - 1, 1))) if self._trusting else 1.0

    def _noise(self, spreads: Floats, factor: float = 1.0) -> Floats:
        return factor * spreads * self._rng.standard_normal(spreads.shape)

    def _kind(self, one: SiteSet) -> SumsKind:
        return SumsKind.of(one.model, self._site.data.event is not None)

    def _rows(self, one: SiteSet) -> ScreenedRows:
        rows = self._site.models[one.model.name]
        assert isinstance(rows, ScreenedRows)
        return rows

    def _require_as_planned(self, query: Query, one: SiteSet) -> None:
        """Fewer levels would pick out a cell, and more planes would repeat a question."""
        study, model = self._site.data.study, one.model
        if query.by_site and (len(one.sites) < FEWEST_SITES or self._uncounted):
            raise SummaryError(
                "The request clusters by too few sites, or before any counts. Ask for it again."
            )
        listed = {
            column_key(c.name): within(c, model).levels for c in (study.columns if study else ())
        }
        if any(listed.get(column_key(c.name), c.levels) != c.levels for c in query.columns) or (
            model.family != "quantile" and len(query.quantiles) > 1
        ):
            raise SummaryError(
                "The request's levels or planes are not those of the study's model. Ask for it "
                "again."
            )
        types = {column_key(column.name): column.type for column in self._site.data.table.columns}
        if any(types[column_key(column.name)] != column.type for column in query.columns):
            raise SummaryError(
                "The request gives a column another type than the study does. Ask for it again."
            )

    def _listed(self, one: SiteSet) -> list[Column]:
        return [column for column in self._columns if column_key(column.name) in one.columns]

    def _cell_counts(self, one: SiteSet) -> Floats:
        cells = self._cells[one.key]
        if one.key not in self._covered:
            return np.zeros(len(cells))
        return cells.counts(self._rows(one), self._covered[one.key])

    def _group_counts(self) -> Floats:
        return self._census.counts(self._site.data, self._set_sizes())

    def _set_sizes(self) -> list[tuple[int, int]]:
        sizes = []
        for one in self._sets:
            if self._site.name not in one.sites:
                sizes.append((0, 0))
                continue
            rows, coded = self._rows(one), [c for c in self._listed(one) if c.levels]
            kept = self._covered[one.key] & ~np.isnan(Design(coded).encode(rows.table)).any(axis=1)
            sizes.append((int(kept.sum()), count_people(kept, rows.groups)))
        return sizes

    def _number(self, name: str) -> tuple[Floats, Ints]:
        data = self._site.data
        numbers = {
            column_name(c.name): v
            for c, v in zip(data.table.columns, data.table.values, strict=True)
            if not c.levels
        }
        numbers |= {WEIGHT: data.weights} | ({} if data.classes else {OUTCOME: data.y})
        for model in self._site.plan:
            if not isinstance(rows := self._site.models[model.name], ScreenedRows):
                continue
            seen = rows.y if rows.event is None else np.where(rows.event, rows.y, np.nan)
            if name == model_name(model.name):
                return seen, rows.people
            if name == times_name(model.name) and rows.event is not None:
                return recorded(seen, model.formula.outcome), rows.people
        return numbers.get(name, np.full(len(data), np.nan)), data.people


def within(column: Column, model: Model) -> Column:
    """The column with only those levels that the model's subgroup has."""
    kept = model.where.get(column.name, column.levels)
    return replace(
        column, levels=tuple(level for level in column.levels if level in kept), level_labels={}
    )


def counts_label(request: Request) -> str:
    return codec.checksum(
        [request.study, sorted((one.site, one.exchange_key) for one in request.roster)]
    )
