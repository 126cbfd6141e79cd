"""All of a study's models: from the sites' summaries, through any sealed totals, to the result."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import TypeAlias

from msgspec import UNSET
from msgspec.structs import replace

from fedquantile.disclosure.collect import SummaryLike, collect
from fedquantile.disclosure.messages.summary import Summary, held_columns
from fedquantile.disclosure.messages.totals import Member
from fedquantile.errors import InputError, NotIdentifiedError, SummaryError, quoted
from fedquantile.notes import Note, recorded
from fedquantile.quantile.agreement import by_totals, doubt
from fedquantile.quantile.caveats import absences, notes_on, standing_in, unsettled
from fedquantile.quantile.ensemble.align import SiteFit
from fedquantile.quantile.model import ModelState, PlanState, Release
from fedquantile.quantile.model_summaries import fit_model, fitted_columns, lacking_curved_terms
from fedquantile.quantile.settings import ModelSettings
from fedquantile.quantile.totals.exchanges import Absent, Drowned, Exchange, Exchanges
from fedquantile.quantile.totals.pooled import Pooled
from fedquantile.quantile.totals.result import pooled_model
from fedquantile.quantile.totals.search import NotReached
from fedquantile.quantile.totals.sums import SumsKind
from fedquantile.study.column import Column
from fedquantile.study.formula import parse_formula
from fedquantile.study.names import column_key
from fedquantile.study.plan import ONLY_MODEL, Model, main_effects

_Fitted: TypeAlias = tuple[ModelState, list[SiteFit]]
_FAR_FROM_SETTLED = 5.0  # the last step, in standard errors


def fit_summaries(
    settings: ModelSettings,
    summaries: Iterable[SummaryLike],
    *,
    exchange: Exchange | None = None,
    left_out: Mapping[str, str] | None = None,
    earlier: Sequence[Note] = (),
    columns: Sequence[Column] = (),
) -> PlanState:
    """The result, its warnings kept as notes but not raised. `exchange` gives any totals."""
    if settings.method in ("iterative", "exact") and exchange is None:
        raise InputError(
            f"method={settings.method!r} needs more rounds, which summaries cannot answer. "
            "Use fit(X, y, sites=), the commands, or method='one-shot'."
        )
    combination = Combination(settings, summaries, left_out or {}, earlier, columns)
    if exchange is None or not combination.needs_totals:
        return combination.state()
    exchanges = combination.start_totals()
    try:
        while request := exchanges.request():
            exchanges.receive(exchange(request))
    except Absent as absent:
        others = [one for one in combination.summaries if one.site not in absent.sites]
        if not others:
            raise NotIdentifiedError(
                f"None of the sites {quoted(absent.sites)} answered. See their logs."
            ) from None
        lost = {
            **(left_out or {}),
            **dict.fromkeys(absent.sites, "It dropped out of the exchanges."),
        }
        note = Note(
            f"Site {quoted(absent.sites)} dropped out of the exchanges, and is not in the result.",
            "SourceWarning",
        )
        return fit_summaries(
            settings,
            others,
            exchange=exchange,
            left_out=lost,
            earlier=[*earlier, note],
            columns=columns,
        )
    return combination.state()


def _distinct(held: Iterable[Sequence[str]]) -> list[str]:
    """Each column once, in its first spelling."""
    names: dict[str, str] = {}
    for name in chain(*held):
        names.setdefault(column_key(name), name)
    return list(names.values())


class Combination:
    """The models after one round. In a plan, one that cannot be fitted leaves the others alone.

    `left_out` and `earlier` come from the sites' steps. `columns` are the user's, if there is no
    study.
    """

    def __init__(
        self,
        settings: ModelSettings,
        summaries: Iterable[SummaryLike],
        left_out: Mapping[str, str],
        earlier: Sequence[Note] = (),
        columns: Sequence[Column] = (),
    ) -> None:
        self._left_out = dict(left_out)
        self._columns = settings.study.columns if settings.study else columns
        self._order = [column.name for column in columns]
        with recorded() as received:
            found = collect(summaries, study=settings.study, part="models")
        if not found:
            raise InputError("There are no summaries to combine.")
        if settings.is_open and not settings.dot:
            held = sorted(map(held_columns, found), key=len, reverse=True)
            settings = dataclasses.replace(settings, dot=_distinct(held))
        self._settings, self._notes = settings, [*received, *earlier]
        # Sorted, so that the order of the files changes nothing.
        self.summaries = sorted(found, key=lambda one: one.site)
        self._timed = any(one.rows.events is not UNSET for one in found)
        self._firsts: dict[str, _Fitted] = {}
        self._refusals: dict[str, InputError] = {}
        self._exchanges: Exchanges | None = None
        self._earlier: dict[str, dict[tuple[str, ...], Pooled]] = {}
        self._earlier_rounds = 0
        self.plan = self._plan()
        self._named = settings.has_plan or [model.name for model in self.plan] != [ONLY_MODEL]
        for model in self.plan:
            try:
                self._firsts[model.name] = self._first_round(model)
                self._require_one_round(model)
            except InputError as error:
                self._refuse(model.name, error)

    @property
    def needs_totals(self) -> bool:
        """Whether the pooled fit is asked for, or one round leaves people out or is in doubt."""
        if not self._settings.may_pool or not self._poolable:
            return False
        return self._settings.method != "auto" or any(
            self._in_doubt(model) for model in self._poolable
        )

    def go_on_from(self, fits: dict[str, dict[tuple[str, ...], Pooled]], rounds: int) -> None:
        """Take earlier exchanges' pooled fits as the result so far, and the start of any more."""
        self._earlier, self._earlier_rounds = fits, rounds

    def start_totals(self, members: Mapping[str, Member] | None = None) -> Exchanges:
        """The exchanges that `state` will follow. `members` are for summaries that lack one."""
        roster = [(members or {}).get(one.site) or one.member for one in self.summaries]
        starts = self._firsts | {
            m.name: self._joined(m, self._earlier[m.name])
            for m in self.plan
            if m.name in self._earlier
        }
        self._exchanges = Exchanges(
            self._settings,
            self.plan,
            self.summaries,
            [one for one in roster if one],
            self._columns,
            starts,
            self._poolable,
        )
        return self._exchanges

    def state(self, *, provisional: bool = False) -> PlanState:
        """The result so far."""
        models, refusals = {}, {}
        for model in self.plan:
            try:
                state = self._model_state(model, provisional)
                models[model.name] = replace(state, provisional=provisional)
            except InputError as error:
                if not self._named or isinstance(error, SummaryError):
                    raise
                refusals[model.name] = error
        if not models:
            name, first = next(iter(refusals.items()))
            raise type(first)(f"No model can be fitted. Model {name!r}: {first}")
        reasons = {site: why for one in models.values() for site, why in one.left_out.items()}
        used = {release.site for one in models.values() for release in one.releases}
        notes = [*self._notes]
        if any(one.rehearsal for one in self.summaries):
            text = "the sites were simulated, and their noise is from a seed."
            notes.append(Note(f"These files are a rehearsal's: {text}"))
        return PlanState(
            models=tuple(models.values()),
            refusals={name: str(error) for name, error in refusals.items()},
            releases=tuple(Release.of(one) for one in self.summaries if one.site in used),
            left_out={site: why for site, why in reasons.items() if site not in used},
            own_notes=tuple(notes),
            description=self._exchanges.description if self._exchanges else None,
        )

    @property
    def _poolable(self) -> list[Model]:
        """A site's intercept of a censored time is known only as far as its follow-up reaches."""
        return [m for m in self.plan if not (self._kind(m).censored and m.site_intercepts)]

    def _kind(self, model: Model) -> SumsKind:
        return SumsKind.of(model, self._timed)

    def _in_doubt(self, model: Model) -> bool:
        kind = self._kind(model)
        usual = model.family == "quantile" and kind.site_intercepts and not kind.axis
        if model.name in self._refusals or not usual:
            return True
        state, fits = self._firsts[model.name]
        return bool(
            any(model.name not in one.models for one in self._able(model)) or doubt(state, fits)
        )

    def _able(self, model: Model) -> list[Summary]:
        """The summaries of the sites that hold what the model needs."""
        return [
            one for one in self.summaries if one.member is None or model.name in one.member.models
        ]

    def _model_state(self, model: Model, provisional: bool) -> ModelState:
        """From the totals; or from one round, where there are none or their noise hides a term."""
        exchanges, name = self._exchanges, model.name
        first = self._firsts.get(name) if name not in self._refusals else None
        usable, notes = first is not None and first[0].result.refusal is None, []
        reason = "The noise would hide some of its terms. Use fewer columns, or merge levels."
        try:
            pooled = self._pooled_state(model, provisional)
            if pooled is not None and not (pooled.result.refusal and usable):
                return pooled
        except NotIdentifiedError as error:
            if not usable or isinstance(error, NotReached | Drowned):
                raise
            reason = str(error)
        if first is None:
            raise self._refusals[name]
        if tried := exchanges is not None and model in self._poolable and not provisional:
            text = f"Sealed totals gave no fit, so the result is from the summaries. {reason}"
            notes.append(Note(text, "InferenceWarning"))
        state, fits = replace(first[0], name=name * self._named), first[1]
        notes += [*absences(state.left_out, self._left_out), *state.notes]
        notes += notes_on(state, fits, self._columns, advise=not (provisional or tried))
        return replace(state, notes=tuple(notes))

    def _pooled_state(self, model: Model, provisional: bool) -> ModelState | None:
        exchanges, name = self._exchanges, model.name
        if exchanges is not None and name in exchanges.refusals:
            raise exchanges.refusals[name]
        searches = exchanges.searches.get(name, []) if exchanges else []
        found = {tuple(one.sites): one.pooled for one in searches if one.pooled}
        if not (sets := found or self._earlier.get(name)):
            return None
        state, fits = self._joined(model, sets)
        left_out = exchanges.left_out[name] if exchanges and searches else {}
        rounds = 1 + self._earlier_rounds + (exchanges.answered if exchanges else 0)
        state = replace(
            state, name=name * self._named, rounds=rounds, left_out=self._left_out | left_out
        )
        held = {release.site: release.columns for release in state.releases}
        if exchanges and searches and all(sizes := [exchanges.exact_rows(one) for one in searches]):
            rows, people = map(sum, zip(*filter(None, sizes), strict=True))
            state = replace(
                state, totals=replace(state.rows, used=rows, people=people), exact_totals=True
            )
        left = 0 if provisional else max(one.left for one in sets.values())
        if left > _FAR_FROM_SETTLED:
            raise NotIdentifiedError(
                f"After {rounds} exchanges the slopes are far from settled. Merge rare levels, use "
                "less extreme quantiles, or take the logarithm of a skewed outcome. If many people "
                "share one value, such as zero, ask only for quantiles beyond it."
            )
        return replace(
            state,
            notes=(
                *unsettled(left, rounds),
                *absences(left_out, {}),
                *standing_in(lacking_curved_terms(held, model.formula)),
                *notes_on(state, fits, self._columns, advise=False),
            ),
        )

    def _joined(self, model: Model, sets: Mapping[tuple[str, ...], Pooled]) -> _Fitted:
        own = self._kind(model).site_intercepts
        return pooled_model(
            self._settings,
            model,
            sets,
            self.summaries,
            self._firsts.get(model.name),
            self._order,
            site_intercepts=own,
        )

    def _plan(self) -> list[Model]:
        """The models that the settings give, and otherwise those that the summaries hold."""
        settings = self._settings
        if settings.study or settings.formula is not None or self._order:
            plan = settings.plan(self._order)
        else:
            texts = {n: part.formula for one in self.summaries for n, part in one.models.items()}
            texts = texts or {name: "" for one in self.summaries for name in one.models_left_out}
            every = main_effects(_distinct(map(held_columns, self.summaries)))
            plan = [
                settings.applied(Model(name, parse_formula(text) if text else every, bool(text)))
                for name, text in texts.items()
            ]
        if settings.quantile is not None or settings.study:
            return plan
        asked = {n: p.fit.asked for s in self.summaries[::-1] for n, p in s.models.items()}
        return [model._replace(quantiles=asked.get(model.name, model.quantiles)) for model in plan]

    def _first_round(self, model: Model) -> _Fitted:
        name, absent = model.name, self._without_model(model)
        found = [summary for summary in self.summaries if summary.site not in absent]
        if self._kind(model).censored:
            self._require_reach(model, found)
        parts = {one.site: one.models[name] for one in found}
        held = {site: fitted_columns(part) for site, part in parts.items()}
        every = {column_key(column) for columns in held.values() for column in columns}
        released = {
            column_key(column.name)
            for part in parts.values()
            for column in part.columns
            if column.name not in part.adjusted
        }
        lacking = lacking_curved_terms(held, model.formula, every - released)
        if model.family == "logistic":
            lacking = {
                site: "It lacks a column, and a logistic model needs them all."
                for site, own in held.items()
                if len(own) < len(every)
            }
        others = [summary for summary in found if summary.site not in lacking]
        at_others = {column_key(column) for one in others for column in held[one.site]}
        if lacking and others and at_others == every:
            with suppress(NotIdentifiedError):
                state, fits = fit_model(self._settings, model, others, self._order)
                if state.result.refusal is None:
                    return replace(state, left_out=self._left_out | absent | lacking), fits
        if lacking and model.family == "logistic":
            raise NotIdentifiedError(
                "No site holds all the columns of this logistic model. Leave some out."
            )
        state, fits = fit_model(self._settings, model, found, self._order)
        notes = tuple(standing_in(lacking))
        return replace(state, left_out=self._left_out | absent, notes=notes), fits

    def _require_reach(self, model: Model, found: Sequence[Summary]) -> None:
        """The sites that happen to reach a quantile are those whose people died early."""
        reach = {one.site: one.models[model.name].fit.reach for one in found}
        reach = {one.site: reach.get(one.site, 0.0) for one in self._able(model) if one.rows.used}
        if short := [site for site, highest in reach.items() if highest < max(model.quantiles)]:
            lower = f", or ask for at most {min(reach.values()):g}" * (min(reach.values()) > 0)
            raise NotIdentifiedError(
                f"The follow-up at site {quoted(short)} does not reach quantile "
                f"{max(model.quantiles):g}, and the other sites alone would give too early a "
                f"time. Go on to sealed totals ({by_totals()}){lower}."
            )

    def _require_one_round(self, model: Model) -> None:
        study = self._settings.study
        needs = f"needs sealed totals, which summaries alone do not give ({by_totals()})."
        if model.site_intercepts is False:
            raise NotIdentifiedError(f"One intercept for all sites {needs}")
        if study and (study.strata or study.cluster):
            raise NotIdentifiedError(f"A survey's design {needs}")

    def _without_model(self, model: Model) -> dict[str, str]:
        """The sites that left the model out, with the reason."""
        found, name = self.summaries, model.name
        reasons = {s.site: s.models_left_out.get(name) for s in found if name not in s.models}
        if without := [
            one.site for one in found if one.rows.used and reasons.get(one.site, "") is None
        ]:
            raise SummaryError(
                f"The summary of site {quoted(without)} was written without the formula "
                f"{model.text!r}. Have every site summarize with the same formula or study."
            )
        absent = {
            site: reason or "Its summary holds no figure." for site, reason in reasons.items()
        }
        if len(absent) == len(found):
            remedy = f" Go on to sealed totals ({by_totals()})." * bool(self._able(model))
            raise NotIdentifiedError(
                f"No site can fit it alone. {' '.join(dict.fromkeys(absent.values()))}{remedy}"
            )
        return absent

    def _refuse(self, name: str, error: InputError) -> None:
        if not isinstance(error, NotIdentifiedError) and (
            not self._named or isinstance(error, SummaryError)
        ):
            raise error
        self._refusals[name] = error
