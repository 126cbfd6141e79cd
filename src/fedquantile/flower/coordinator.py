"""The coordinator's end of a live study: its stages in order, and what it writes."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from msgspec.structs import replace

from fedquantile.conformal.neural import server as networks
from fedquantile.disclosure import codec
from fedquantile.disclosure.collect import collect
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.messages.totals import Answer, Request
from fedquantile.disclosure.seal import roster_code, signing_keys
from fedquantile.errors import InputError, NotIdentifiedError, SummaryError, quoted
from fedquantile.files import write_atomic
from fedquantile.flower.environment import LiveError
from fedquantile.flower.federation import Session, Stage, only_message
from fedquantile.flower.parcel import Absence, described
from fedquantile.quantile.combined import whole_state
from fedquantile.quantile.federated import FederatedQuantileRegressor, each_model, restore_model
from fedquantile.quantile.totals.exchanges import Absent, Totals, opened_totals
from fedquantile.steps import combining
from fedquantile.steps.run import file_names, write_folder
from fedquantile.study.column import as_probabilities
from fedquantile.study.study import Study
from fedquantile.tables.writing import write_frame

RESULTS = MODEL, COEFFICIENTS, PARTICIPATION = "model.json", "coefficients.csv", "participation.csv"
_COEFFICIENTS = "Coefficients"


@dataclass(frozen=True)
class Plan:
    """What to compute. `settings` are the quantile regression's; `targets` get the neural PFCP."""

    study: Study
    folder: Path
    settings: Mapping[str, Any] = field(default_factory=dict)
    confidence_level: float = 0.95
    targets: Sequence[str] = ()
    network_rounds: int | None = None

    def check(self, sites: Sequence[str]) -> None:
        """Refuse what cannot work, before any site has released anything."""
        as_probabilities(self.confidence_level, "--confidence-level")
        place = self.folder.resolve()
        nearest = next(path for path in (place, *place.parents) if path.exists())
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise InputError(f"Cannot write in {self.folder}. Name another folder.")
        if self.targets and self.study.event:
            raise InputError("The networks take no censored times. Name no target for them.")
        if self.study.plan or self.settings:
            combining.model_settings(self.study, **self.settings)
        if unknown := [target for target in self.targets if target not in sites]:
            raise InputError(f"--neural names {quoted(unknown)}, which no card does.")
        if self.targets and len(sites) < 2:
            raise InputError("--neural needs at least two sites.")


class Coordinator:
    """Runs `plan` with the sites of `session`. It sees summaries and sealed totals, never rows."""

    def __init__(self, session: Session, plan: Plan) -> None:
        self.model: FederatedQuantileRegressor | None = None
        self._session = session
        self._plan = plan
        self._files: dict[str, bytes] = {}
        self._summaries: dict[str, Summary] = {}
        self._answers: list[Answer] = []  # those behind the model

    def run(self, wait: float) -> None:
        """All stages, after waiting up to `wait` seconds for the sites. They learn how it ended."""
        completed = False
        try:
            self._collect(self._session.gather(wait))
            if self._plan.study.plan:
                self.model = self._combine()
            # Now, so that a later failure does not cost the sites a second release.
            self._write()
            try:
                self._personalize()
            finally:
                write_frame(self._plan.folder / PARTICIPATION, self.participation())
            completed = True
        finally:
            with suppress(LiveError):
                self._session.dismiss(completed=completed)

    def participation(self) -> pd.DataFrame:
        """A row for each invited site and stage: site, key, stage, took_part, reason.

        Each of a plan's models is a stage, since a site can be in one and not in another.
        """
        rows = []
        for site, card in self._session.cards.items():
            why = None
            for stage in self._session.stages:
                why = stage.absent.get(site, why)
                parts = {stage.name: ""}
                if stage.name == _COEFFICIENTS and self.model is not None:
                    parts = _by_model(self.model, site)
                for name, left_out in parts.items():
                    reason = why.meaning if why and site not in stage.sites else left_out
                    rows.append((site, card.fingerprint, name, not reason, reason))
        return pd.DataFrame(rows, columns=["site", "key", "stage", "took_part", "reason"])

    @property
    def _small(self) -> list[str]:
        """Their summaries hold no figure. They train no networks, and may have no predictor."""
        return [site for site, summary in self._summaries.items() if not summary.rows.used]

    def _collect(self, sites: Sequence[str]) -> None:
        stage = self._session.stage("Summaries", sites)
        self._summaries = stage.request("summarize", (), self._read_summary)
        if not self._plan.study.plan:
            collect(self._summaries.values(), study=self._plan.study, check_units=False)

    def _read_summary(self, site: str, messages: tuple[bytes, ...]) -> Summary:
        summary = only_message(site, messages, Summary)
        if summary.site != site:
            raise SummaryError(f"Site {site!r} sent a summary in the name of {summary.site!r}.")
        collect([summary], study=self._plan.study, check_units=False)
        self._files[site] = messages[0]
        return summary

    def _combine(self) -> FederatedQuantileRegressor:
        stage = self._session.stage(_COEFFICIENTS, self._summaries)
        for site in stage.sites:
            if not (self._summaries[site].models or self._summaries[site].member):
                stage.drop(site, Absence.NO_QUANTILE_PART)
        stage.require_quorum()
        try:
            return self._fit(stage)
        except NotIdentifiedError as error:
            if not (absences := self._session.absences):
                raise
            raise NotIdentifiedError(f"{error} Left out: {described(absences)}.") from None

    def _fit(self, stage: Stage) -> FederatedQuantileRegressor:
        study, settings = self._plan.study, self._plan.settings
        summaries = [self._summaries[site] for site in stage.sites]
        model = combining.combine(
            study,
            summaries,
            left_out=self._left_out(),
            exchange=partial(self._exchange, stage),
            **settings,
        )
        whole = whole_state(model)
        # The rounds know who dropped out, but not why.
        causes = self._left_out()
        reasons = {site: causes.get(site, reason) for site, reason in whole.left_out.items()}
        whole = replace(whole, left_out=reasons)
        if self._answers and settings.get("method", "auto") == "auto":
            # As `combine` records it, once it is given answers.
            models = tuple(replace(one, method="iterative") for one in whole.models)
            whole = replace(whole, models=models)
        return restore_model(whole)

    def _exchange(self, stage: Stage, request: Request) -> Totals:
        sites, study = [member.site for member in request.roster], self._plan.study
        if request.question.number == 1:
            self._announce(request)
        answers = stage.ask(request, Answer, sites)
        if absent := [site for site in sites if site not in answers]:
            self._answers.clear()
            raise Absent("No total can be read without every site's answer.", absent)
        self._answers += answers.values()
        withheld = [site for site, answer in answers.items() if not answer.gives_table]
        if request.question.grids is not None and withheld:
            self._session.progress(
                f"There is no exact Table 1, since {quoted(withheld)} withheld a part. A site "
                "gives it for one roster only, and only if it has that roster's code."
            )
        named = {f"The reply of {site!r}": answer for site, answer in answers.items()}
        return opened_totals(named, request.roster, study.plan, study)

    def _announce(self, request: Request) -> None:
        listed, say = signing_keys(request.roster), self._session.progress
        say(f"Going on to sealed totals of {quoted(listed)}, with the code {roster_code(listed)}.")
        if small := [site for site in listed if site in self._small]:
            say(f"Site {quoted(small)} is too small for a summary, and must be given that code.")

    def _left_out(self) -> dict[str, str]:
        return {site: f"It {why.meaning}." for site, why in self._session.absences.items()}

    def _write(self) -> None:
        names = file_names(self._session.cards)
        writers: dict[str, Any] = {
            f"summaries/{names[site]}": partial(write_atomic, data=content)
            for site, content in self._files.items()
        }
        for answer in self._answers:
            stem = Path(names[answer.member.site]).stem
            writers[f"answers/{stem}-{answer.question.number}.json"] = partial(codec.save, answer)
        writers[PARTICIPATION] = partial(write_frame, frame=self.participation())
        if self.model is not None:
            table = self.model.coef_table(self._plan.confidence_level)
            writers[MODEL] = self.model.save
            writers[COEFFICIENTS] = partial(write_frame, frame=table)
        write_folder(self._plan.folder, writers, lambda _: None)
        self._session.progress(f"Wrote the results so far to {self._plan.folder}.")

    def _personalize(self) -> None:
        targets = [site for site in self._summaries if site in self._plan.targets]
        trained = {target: self._train(target) for target in targets}
        stage = self._session.stage("Predictors", self._summaries, excused=self._small)
        for target, result in trained.items():
            if isinstance(result, Absence):
                stage.drop(target, result)
        stage.require_quorum()
        for target, result in trained.items():
            if isinstance(result, bytes):
                _deliver(stage, [result], [target])
        others = [site for site in stage.sites if site not in trained]
        _deliver(stage, list(self._files.values()), others)

    def _train(self, target: str) -> bytes | Absence:
        """The target's networks, or why it dropped out of their training."""
        stage = self._session.stage(
            f"Networks for {target!r}", self._summaries, target, excused=self._small
        )
        try:
            rounds = self._plan.network_rounds or networks.ROUNDS
            trained = networks.train_networks(stage, target=target, rounds=rounds)
        except InputError:
            if target in stage.absent:
                return stage.absent[target]
            raise
        return codec.encode(trained)


def _by_model(fitted: FederatedQuantileRegressor, site: str) -> dict[str, str]:
    """For each model's stage, why the site is not in that model; empty if it is."""
    reasons = {}
    for model in each_model(fitted):
        name, why = "".join(model.models_), model.sites_left_out_.get(site, "")
        text = f"is left out of {repr(name) if name else 'the model'}. {why}".rstrip(". ")
        reasons[name] = "" if site in model.sites_ else text
    for name in whole_state(fitted).refusals:
        reasons[name] = f"is not in {name!r}, which could not be fitted"
    return {_COEFFICIENTS + f" of {name!r}" * bool(name): why for name, why in reasons.items()}


def _deliver(stage: Stage, messages: Sequence[bytes], sites: Sequence[str]) -> None:
    """The sites write their predictors, and say only that they have."""
    if sites:
        stage.request("personalize", messages, lambda site, reply: None, sites)
