"""All of a study's models: from the sites' summaries, through any further rounds, to the result."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain

from msgspec.structs import replace

from fedquantile.arrays import Floats
from fedquantile.disclosure.collect import SummaryLike, collect
from fedquantile.disclosure.federation import Federation
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import InputError, NotIdentifiedError, SummaryError, quoted
from fedquantile.notes import Note, recorded
from fedquantile.quantile.censored.joining import reaching_none
from fedquantile.quantile.ensemble.align import SiteFit
from fedquantile.quantile.fitting import fit_model
from fedquantile.quantile.model import ModelState, PlanState, Release, RoundsMethod
from fedquantile.quantile.model_summaries import (
    lacking_curved_terms,
    model_summaries,
)
from fedquantile.quantile.rounds.refine import Refinement
from fedquantile.quantile.rounds.server import RoundsServer
from fedquantile.quantile.settings import NO_CENSORED_ROUNDS, ModelSettings
from fedquantile.study.column import as_probabilities
from fedquantile.study.formula import parse_formula
from fedquantile.study.names import column_key
from fedquantile.study.plan import ONLY_MODEL, Model, main_effects


def fit_summaries(
    settings: ModelSettings,
    summaries: Iterable[SummaryLike],
    *,
    federation: Federation | None = None,
    left_out: Mapping[str, str] | None = None,
    earlier: Sequence[Note] = (),
    order: Sequence[str] = (),
) -> PlanState:
    """The result, its warnings kept as notes but not raised. `federation` answers any rounds."""
    if settings.method != "one-shot" and federation is None:
        raise InputError(
            f"method={settings.method!r} needs more rounds, which summaries cannot answer. "
            "Use fit(X, y, sites=) or a live study, or method='one-shot'."
        )
    combination = Combination(settings, summaries, left_out or {}, earlier, order)
    if federation is not None and settings.method != "one-shot":
        combination.start_rounds(settings.method).run(federation, int(settings.rounds) - 1)
    return combination.state(remedy="Allow more with rounds=.")


class Combination:
    """The models after one round. In a plan, one that cannot be fitted leaves the others alone.

    `left_out` and `earlier` come from the sites' steps, and `order` is that of the user's columns.
    """

    def __init__(
        self,
        settings: ModelSettings,
        summaries: Iterable[SummaryLike],
        left_out: Mapping[str, str],
        earlier: Sequence[Note] = (),
        order: Sequence[str] = (),
    ) -> None:
        self._left_out, self._order = dict(left_out), order
        with recorded() as received:
            found = collect(summaries, study=settings.study, part="models", task="regression")
        if not found:
            raise InputError("There are no summaries to combine.")
        if settings.is_open and not settings.dot:
            held = sorted(([c.name for c in one.columns] for one in found), key=len, reverse=True)
            settings = dataclasses.replace(settings, dot=[*dict.fromkeys(chain(*held))])
        self._settings = settings
        self._notes = [*received, *earlier]
        # Sorted, so that the order of the files changes nothing.
        self.summaries = sorted(self._without_constant_outcomes(found), key=lambda s: s.site)
        self._starts: dict[str, tuple[ModelState, list[SiteFit]]] = {}
        self._rounds: dict[str, Refinement] = {}
        self._refusals: dict[str, InputError] = {}
        plan = self._plan()
        self._named = settings.has_plan or [model.name for model in plan] != [ONLY_MODEL]
        for model in plan:
            name = model.name
            try:
                self._starts[name] = self._fit(model)
            except InputError as error:
                self._refuse(name, error)
        self._require_a_model(self._starts)

    def start_rounds(self, method: RoundsMethod) -> RoundsServer:
        """The server whose answers `state` will follow."""
        if self.summaries[0].rows.events:
            raise InputError(NO_CENSORED_ROUNDS)
        for name, (start, summaries) in self._starts.items():
            if len(self._starts) == 1 or start.result.refusal is None:
                self._rounds[name] = Refinement(start, summaries, method)
        study = self._settings.study
        searches = {name: one.searches for name, one in self._rounds.items()}
        return RoundsServer(study.fingerprint if study else self.summaries[0].study, searches)

    def state(self, remedy: str) -> PlanState:
        """The result so far. `remedy` is what to do if the rounds have not settled."""
        models = {}
        for name, (start, _) in self._starts.items():
            try:
                models[name] = self._rounds[name].state(remedy) if name in self._rounds else start
            except InputError as error:
                self._refuse(name, error)
        self._require_a_model(models)
        reasons = {site: why for one in models.values() for site, why in one.left_out.items()}
        used = {release.site for one in models.values() for release in one.releases}
        return PlanState(
            models=tuple(models.values()),
            refusals={name: str(error) for name, error in self._refusals.items()},
            releases=tuple(Release.of(one) for one in self.summaries if one.site in used),
            left_out={site: why for site, why in reasons.items() if site not in used},
            own_notes=tuple(self._notes),
        )

    def _without_constant_outcomes(self, found: list[Summary]) -> list[Summary]:
        """The first release summarized a constant outcome, and gave it no noise at all."""
        flat = [
            one.site
            for one in found
            if all(_is_flat(part.quantile.spread) for part in one.models.values())
        ]
        if len(flat) == len(found):
            raise NotIdentifiedError("The outcome is constant at every site. Check its column.")
        if flat:
            self._left_out |= dict.fromkeys(flat, "Its outcome is constant.")
            text = f"Site {quoted(flat)} is left out, because its outcome is constant."
            self._notes.append(Note(text, "DataWarning"))
        return [summary for summary in found if summary.site not in flat]

    def _plan(self) -> list[Model]:
        """The models that the settings give, and otherwise those that the summaries hold."""
        settings = self._settings
        if settings.study or settings.formula is not None:
            plan = settings.plan()
        else:
            texts = {n: part.formula for one in self.summaries for n, part in one.models.items()}
            plan = [
                Model(name, parse_formula(text) if text else main_effects(()), bool(text))
                for name, text in texts.items()
            ]
        if settings.quantile is not None:
            return [
                m._replace(quantiles=as_probabilities(settings.quantile, "quantile")) for m in plan
            ]
        asked = {
            n: tuple(p.quantile.asked) for s in self.summaries[::-1] for n, p in s.models.items()
        }
        return (
            plan if settings.study else [m._replace(quantiles=asked.get(m.name, ())) for m in plan]
        )

    def _fit(self, model: Model) -> tuple[ModelState, list[SiteFit]]:
        found, settings, name, text = self.summaries, self._settings, model.name, model.text
        absent = self._without_model(name, text)
        parts = {one.site: one.models[name].quantile for one in found if one.site not in absent}
        absent |= reaching_none(parts, model.quantiles)
        found = [summary for summary in found if summary.site not in absent]

        def fitted(sites: list[Summary], out: dict[str, str]) -> tuple[ModelState, list[SiteFit]]:
            given = model_summaries(
                sites, name, text, settings.study, self._order, settings.is_open
            )
            state = fit_model(
                settings, given, name * self._named, model.quantiles, self._left_out | out
            )
            return replace(state, notes=(*_absences(out), *state.notes)), given.summaries

        lacking = lacking_curved_terms(found, name, text) if text else {}
        if not lacking:
            return fitted(found, absent)
        others = [summary for summary in found if summary.site not in lacking]
        with suppress(NotIdentifiedError):
            if others and _columns_in(others, name) == _columns_in(found, name):
                state, summaries = fitted(others, absent | lacking)
                if state.result.refusal is None:
                    return state, summaries
        state, summaries = fitted(found, absent)
        assumed = Note(
            f"Site {quoted(lacking, 20)} lacks a spline or an interaction, and the others alone do "
            "not identify the model. The slopes assume that its people have the same means and "
            "spreads of those columns as the other sites' do.",
            "InferenceWarning",
        )
        return replace(state, notes=(assumed, *state.notes)), summaries

    def _without_model(self, name: str, text: str) -> dict[str, str]:
        """The sites that left the model out, with the reason."""
        found = self.summaries
        reasons = {s.site: s.models_left_out.get(name) for s in found if name not in s.models}
        if without := [site for site, reason in reasons.items() if reason is None]:
            raise SummaryError(
                f"The summary of site {quoted(without)} was written without the formula {text!r}. "
                "Have every site summarize with the same formula or study."
            )
        absent = {site: reason for site, reason in reasons.items() if reason is not None}
        if len(absent) == len(found):
            raise NotIdentifiedError(
                f"No site can fit it. {' '.join(dict.fromkeys(absent.values()))}"
            )
        return absent

    def _refuse(self, name: str, error: InputError) -> None:
        if not self._named or isinstance(error, SummaryError):
            raise error
        self._refusals[name] = error

    def _require_a_model(self, fitted: Mapping[str, object]) -> None:
        if not fitted:
            name, error = next(iter(self._refusals.items()))
            raise type(error)(f"No model can be fitted. Model {name!r}: {error}")


def _columns_in(summaries: Sequence[Summary], model: str) -> set[str]:
    return {column_key(column.name) for one in summaries for column in one.models[model].columns}


def _is_flat(spread: Floats) -> bool:
    return bool(len(spread)) and spread.max() < 1e-80


def _absences(reasons: Mapping[str, str]) -> list[Note]:
    sites: dict[str, list[str]] = {}
    for site, reason in reasons.items():
        sites.setdefault(reason, []).append(site)
    return [
        Note(
            f"{'Each of the sites' if names[1:] else 'Site'} {quoted(names, 40)} is left out. "
            + reason,
            "DataWarning",
        )
        for reason, names in sites.items()
    ]
