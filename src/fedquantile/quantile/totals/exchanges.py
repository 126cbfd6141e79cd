"""The coordinator's side of the totals, for all of a study's models at once. It does no I/O."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from msgspec import UNSET
from msgspec.structs import astuple, replace
from scipy.special import ndtri

from fedquantile.arrays import Floats
from fedquantile.disclosure.messages.description import Description
from fedquantile.disclosure.messages.fits import OutcomeScale
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.messages.totals import (
    MAX_ROSTER,
    Answer,
    Member,
    Query,
    Question,
    Request,
    SealedCounts,
)
from fedquantile.disclosure.screen import RowCounts
from fedquantile.disclosure.site import Site
from fedquantile.errors import (
    FedQuantileError,
    InputError,
    NotIdentifiedError,
    SummaryError,
    quoted,
)
from fedquantile.quantile.density import normal_density
from fedquantile.quantile.ensemble.align import SiteFit
from fedquantile.quantile.model import ModelState
from fedquantile.quantile.model_summaries import column_moments, lacking_curved_terms
from fedquantile.quantile.settings import ModelSettings
from fedquantile.quantile.totals.answering import order_of
from fedquantile.quantile.totals.census import Census, grid_of
from fedquantile.quantile.totals.contribution import (
    Contribution,
    SiteSet,
    repeats,
    set_of,
    sets_of,
    within,
)
from fedquantile.quantile.totals.search import NotReached, Search
from fedquantile.quantile.totals.start import (
    LOCATE_SIZE,
    OUTCOME,
    WEIGHT,
    Start,
    column_name,
    located,
    model_name,
    summarized,
    times_name,
)
from fedquantile.quantile.totals.sums import SumsKind, blocks
from fedquantile.study.column import Column
from fedquantile.study.limits import require_at_most
from fedquantile.study.names import column_key
from fedquantile.study.plan import Model
from fedquantile.study.study import Study
from fedquantile.tables.design import Design

_SMALL_SITE = 10  # rows, as a guess for a site that gives no count
_FEWEST_TO_LOCATE = 20
_DROWNED = 25.0  # times the usual variance of the noise


class Totals(NamedTuple):
    """What one exchange gave."""

    question: Question
    sums: Floats
    table: Floats | None  # the exact Table 1, if every site gave its part
    counts: tuple[SealedCounts, ...] = ()


class Absent(FedQuantileError):
    """Some sites did not answer, so there is no total."""

    def __init__(self, text: str, sites: Sequence[str]) -> None:
        super().__init__(text)
        self.sites = sites


class Drowned(NotIdentifiedError):
    """A site's noise is so loud that the total says nothing."""


Exchange: TypeAlias = Callable[[Request], Totals]


def opened_totals(
    answers: Mapping[str, Answer],
    roster: Sequence[Member],
    plan: Sequence[Model],
    study: Study | None,
) -> Totals:
    """From one exchange's answers, by the name of each one's file."""
    from fedquantile.disclosure import seal

    listed, by_site = {member.site: member for member in roster}, dict[str, tuple[str, Answer]]()
    for name, answer in answers.items():
        site = answer.member.site
        if site in by_site and by_site[site][1] != answer:
            raise SummaryError(
                f"{name} and {by_site[site][0]} are different answers of site {site!r} to "
                f"request {answer.question.number}. Keep one."
            )
        if answer.member != listed.get(site):
            raise SummaryError(
                f"{name} is stale: it goes with another summary of site {site!r}. Leave out the "
                "old answers, and start the requests again."
            )
        if not seal.is_signed(answer, listed[site]):
            raise SummaryError(
                f"{name}, the answer of site {site!r}, was changed or damaged. Ask for it as it "
                "was written."
            )
        by_site[site] = name, answer
    question = next(iter(answers.values())).question
    if question.order != order_of(study):
        raise SummaryError(
            "The answers are for a study file that lists the columns, levels or models in "
            "another order. Use that very file."
        )
    if missing := [site for site in listed if site not in by_site]:
        raise Absent(
            f"The answer of site {quoted(missing, 20)} to request {question.number} is missing, "
            "and no total can be read without it. Add it; or leave out that site's summary, and "
            "the others get a new request.",
            missing,
        )
    usual = Counter(answer.request for answer in answers.values()).most_common(1)[0][0]
    if others := [site for site, (_, answer) in by_site.items() if answer.request != usual]:
        raise SummaryError(
            f"Site {quoted(others, 20)} answered another request {question.number} than the "
            "others did. Have it answer the same file."
        )
    ordered = [by_site[site][1] for site in listed]
    numbers = seal.opened([answer.sealed for answer in ordered])
    size = 0 if question.grids is None else Census(study, len(sets_of(plan, roster))).size()
    table = (
        numbers[len(numbers) - size :]
        if size and all(answer.gives_table for answer in ordered)
        else None
    )
    return Totals(
        question,
        numbers[: len(numbers) - size],
        table,
        tuple(a.counts for a in ordered if a.counts),
    )


def rehearsed(sites: Mapping[str, Site], columns: Sequence[Column] = ()) -> Exchange:
    """The exchanges of simulated sites. Their masks would cancel exactly, and so are left out."""
    counts: Floats | None = None

    def exchange(request: Request) -> Totals:
        nonlocal counts
        question = request.question
        counts = None if question.count else counts
        label, before = str(question.number), max(question.number - 2, 0)
        parts = [
            Contribution(sites[one.site], request, label, counts, columns=columns, counted=before)
            for one in request.roster
        ]
        if question.count:
            counts = np.sum([part.counts() for part in parts], axis=0)
        tables = [part.table() for part in parts] if question.grids is not None else [None]
        table = None if any(one is None for one in tables) else np.sum(np.array(tables), axis=0)
        return Totals(question, np.sum([part.sums() for part in parts], axis=0), table)

    return exchange


class Exchanges:
    """Give `receive` the totals for each `request`, until there is none.

    `firsts` are the one-round fits, from which the searches start. `columns` have all sites'
    levels.
    """

    def __init__(
        self,
        settings: ModelSettings,
        plan: Sequence[Model],
        summaries: Sequence[Summary],
        roster: Sequence[Member],
        columns: Sequence[Column],
        firsts: Mapping[str, tuple[ModelState, list[SiteFit]]],
        wanted_models: Sequence[Model],
    ) -> None:
        require_at_most(
            len(roster), MAX_ROSTER, "The roster", "sites", "Join small sites, or use one round."
        )
        self.plan, self.roster, self.answered = plan, tuple(roster), 0
        self.searches: dict[str, list[Search]] = {model.name: [] for model in plan}
        self.left_out: dict[str, dict[str, str]] = {model.name: {} for model in plan}
        self.refusals: dict[str, InputError] = {}
        self.description: Description | None = None
        self._settings, self._columns, self._firsts = settings, columns, firsts
        self._summaries = {one.site: one for one in summaries}
        self._timed = any(one.rows.events is not UNSET for one in summaries)
        self._sets, self._sizes = sets_of(plan, roster), np.zeros((0, 2), np.int64)
        self._used = [one for model in wanted_models for one in self._usable_sets(model)]
        self._known = summarized(summaries, columns)
        self._counts: tuple[SealedCounts, ...] | None = None
        self._census_done = False
        held = {column_key(name) for member in roster for name in member.columns}
        wanted = [
            column_name(c.name) for c in columns if not c.levels and column_key(c.name) in held
        ]
        wanted += [WEIGHT, *(model_name(one.model.name) for one in self._used)]
        wanted += [OUTCOME] * bool(settings.study and not settings.study.classes)
        timed = (one.model for one in self._used if SumsKind.of(one.model, self._timed).censored)
        wanted += [times_name(m.name) for m in timed if model_name(m.name) not in self._known]
        self._unknown = tuple(dict.fromkeys(name for name in wanted if name not in self._known))
        if not self._unknown:
            self._begin()

    def request(self) -> Request | None:
        queries = tuple(
            one.query for each in self.searches.values() for one in each if one.query is not None
        )
        if not (queries or self._unknown) or self.answered + 1 >= self._settings.rounds + bool(
            self._unknown
        ):
            return None
        census = self._counts is not None and not self._census_done and not self._unknown
        question = Question(
            number=self.answered + 1,
            order=order_of(self._settings.study),
            locate=self._unknown,
            queries=queries,
            exact=self._settings.method == "exact",
            count=self._counts is None,
            grids=self._grids() if census else None,
        )
        study = self._settings.study
        return Request(
            study=study.fingerprint if study else None,
            question=question,
            roster=self.roster,
            counts=self._counts or (),
        )

    def receive(self, totals: Totals) -> None:
        question, numbers = totals.question, _Reader(totals.sums)
        self.answered += 1
        if question.count:
            self._counts = totals.counts
        if question.grids is not None:
            self._census_done = True
            if totals.table is not None:
                fewest = max(member.min_cell for member in self.roster)
                self.description, self._sizes = Census(self._settings.study, len(self._sets)).read(
                    totals.table, question.grids, fewest
                )
        if question.locate:
            self._locate({name: numbers.take((LOCATE_SIZE,)) for name in question.locate})
        for query in question.queries:
            one = set_of(query, self._sets)
            layout, spreads = (
                blocks(query, SumsKind.of(one.model, self._timed)),
                np.sqrt(np.abs(numbers.take((2,)))),
            )
            sums = {name: numbers.take(block.shape) for name, block in layout.items()}
            # A ratio of under 2 may be chance.
            heard = np.square(sums["silence"]).mean() / spreads[0] ** 2 if spreads[0] else 1
            spreads *= np.sqrt(heard) if heard > 2 else 1
            if heard > _DROWNED:
                self.refusals[query.model] = Drowned(
                    "At some site the values lie so far from the others' that its noise drowns the "
                    "total. That site was warned when it answered: have it check its units and "
                    "missing codes, or leave it out."
                )
                self.searches[query.model].clear()
            noise = {
                name: spreads[int(block.of_outcomes)] * block.largest
                for name, block in layout.items()
            }
            for search in [
                search for search in self.searches[query.model] if search.sites == one.sites
            ]:
                self._step(search, query, sums, noise)

    def exact_rows(self, search: Search) -> tuple[int, int] | None:
        """The set's rows and people, if Table 1 gave them."""
        for one, (rows, people) in zip(self._sets, self._sizes.tolist(), strict=False):
            if (one.model.name, one.sites) == (search.model.name, search.sites) and rows:
                return rows, people
        return None

    def _step(
        self, search: Search, query: Query, sums: dict[str, Floats], noise: dict[str, Any]
    ) -> None:
        try:
            search.receive(query, sums, noise)
        except NotIdentifiedError as error:
            each = self.searches[query.model]
            each.remove(search)
            self.left_out[query.model] |= dict.fromkeys(search.sites, str(error))
            # Leaving out the sites that do not reach a quantile would leave those whose people died
            # early.
            if not each or isinstance(error, NotReached):
                self.refusals[query.model] = error
                each.clear()

    def _usable_sets(self, model: Model) -> list[SiteSet]:
        sets, left_out = (
            [one for one in self._sets if one.model.name == model.name],
            self.left_out[model.name],
        )
        every = frozenset().union(*(one.columns for one in sets))
        reasons = lacking_curved_terms({one.sites[0]: one.columns for one in sets}, model.formula)
        if model.family == "logistic":
            # An odds ratio changes with what it is adjusted for, even if that is unrelated to the
            # rest.
            reasons = {
                one.sites[
                    0
                ]: f"It lacks {quoted(sorted(every - one.columns))}, and a logistic model needs "
                "all its columns."
                for one in sets
                if one.columns != every
            }
        kept = [one for one in sets if one.sites[0] not in reasons]
        if (
            frozenset().union(*(one.columns for one in kept)) != every
            and model.family != "logistic"
        ):
            kept, reasons = sets, {}
        left_out |= {
            site: reasons[one.sites[0]]
            for one in sets
            for site in one.sites
            if one.sites[0] in reasons
        }
        inside = {site for one in sets for site in one.sites}
        for site in (member.site for member in self.roster if member.site not in inside):
            left_out[site] = self._summaries[site].models_left_out.get(
                model.name, "It holds none of the model's terms."
            )
        if not kept:
            self.refusals[model.name] = NotIdentifiedError(
                f"No site can fit it. {' '.join(dict.fromkeys(left_out.values()))}"
            )
        return kept

    def _locate(self, sums: Mapping[str, Floats]) -> None:
        people = max(
            sum(one.rows.units for one in self._summaries.values()),
            *(one[0] for one in sums.values()),
            1,
        )
        for name, own in sums.items():
            if own[0] >= _FEWEST_TO_LOCATE:
                self._known[name] = located(own, people)
        self._unknown = ()
        self._begin()

    def _begin(self) -> None:
        planes = Counter[str]()
        for one in self._used:
            planes.update(
                dict.fromkeys(
                    one.sites,
                    len(self._quantiles(one.model))
                    + 4 * SumsKind.of(one.model, self._timed).censored,
                )
            )
        for one in self._used:
            name = one.model.name
            if model_name(name) not in self._known:
                self.refusals[name] = NotIdentifiedError(
                    "All the sites together have too few people, or too few events, for it."
                )
                continue
            study = self._settings.study
            columns = [
                within(c, one.model) for c in self._columns if column_key(c.name) in one.columns
            ]
            search = Search(
                one.model,
                SumsKind.of(one.model, self._timed),
                columns,
                one.sites,
                self._start(one, columns),
                quantiles=self._quantiles(one.model),
                repeats=repeats(max(planes.values())),
                exact=self._settings.method == "exact",
                surveyed=bool(study and (study.strata or study.cluster)),
            )
            self.searches[name].append(search)

    def _quantiles(self, model: Model) -> list[float]:
        """With the median, if it is needed to restore what missing columns take from the others."""
        several = sum(one.model.name == model.name for one in self._used) > 1 and not self._timed
        return [
            *model.quantiles,
            *[0.5] * (several and not min(model.quantiles) <= 0.5 <= max(model.quantiles)),
        ]

    def _start(self, one: SiteSet, columns: Sequence[Column]) -> Start:
        mean, spread, _ = column_moments(columns, list(self._summaries.values()))
        for column, at in Design(columns).by_column:
            if not column.levels:
                mean[at], spread[at] = astuple(
                    self._known.get(column_name(column.name), OutcomeScale(0.0, 1.0))
                )[:2]
        counts = self._row_counts(one)
        rows = np.array([count.used or _SMALL_SITE for count in counts], float)
        wider = (
            o for o in self._used if o.model.name == one.model.name and o.columns >= one.columns
        )
        in_all = sum(count.used or _SMALL_SITE for o in wider for count in self._row_counts(o))
        first, fits = self._firsts.get(one.model.name, (None, []))
        scales = np.zeros(0)
        if first is not None:
            fits = [fit for fit in fits if fit.site in one.sites] or fits
            taus, sizes = first.result.quantiles, [fit.rows.used for fit in fits]
            each = [
                np.interp(taus, *_in_order(fit.fit.quantiles, fit.fit.sparsity)) for fit in fits
            ]
            scales = normal_density(ndtri(taus)) / np.average(
                1 / np.array(each), axis=0, weights=sizes
            )
            if first.family != "quantile":
                scales = np.array([np.mean([fit.fit.spread for fit in fits])])
        outcome = self._known[model_name(one.model.name)]
        if times := self._known.get(times_name(one.model.name)):
            outcome = replace(outcome, grid=times.grid)
        weight = self._known.get(WEIGHT, OutcomeScale(1.0, 0.0))
        return Start(
            mean,
            spread,
            outcome,
            weight if weight.mean > 0 else OutcomeScale(weight.spread or 1.0, weight.spread),
            rows,
            max(
                sum(count.used for count in counts) / max(sum(count.units for count in counts), 1),
                1.0,
            ),
            float(rows.sum() / in_all),
            first if first is not None and first.result.refusal is None else None,
            scales,
        )

    def _row_counts(self, one: SiteSet) -> list[RowCounts]:
        summaries = (self._summaries[site] for site in one.sites)
        return [s.models.get(one.model.name, s).rows for s in summaries]

    def _grids(self) -> dict[str, tuple[float, float]]:
        if (study := self._settings.study) is None:
            return {}
        names = {c.name: column_name(c.name) for c in study.columns} | {study.outcome: OUTCOME}
        return {
            name: grid_of(self._known[key], from_zero=key == OUTCOME and bool(study.event))
            for name, key in names.items()
            if key in self._known
        }


class _Reader:
    def __init__(self, numbers: Floats) -> None:
        self._numbers = numbers

    def take(self, shape: tuple[int, ...]) -> Floats:
        taken, self._numbers = np.split(self._numbers, [math.prod(shape)])
        if taken.size < math.prod(shape):
            raise SummaryError(
                "The answers are not of this study's models. Leave them out, and start the "
                "requests again."
            )
        return taken.reshape(shape)


def _in_order(quantiles: Floats, values: Floats) -> tuple[Floats, Floats]:
    return np.sort(quantiles), values[np.argsort(quantiles)]
