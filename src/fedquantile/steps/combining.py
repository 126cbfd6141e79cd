"""A study's coefficients, from its summaries and any sealed answers."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fedquantile.disclosure import codec
from fedquantile.disclosure.collect import SummaryLike, collect
from fedquantile.disclosure.messages.description import Description
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.messages.totals import Answer, Member, Question, Request
from fedquantile.errors import DataWarning, InputError, NotIdentifiedError, SummaryError, quoted
from fedquantile.files import FilePath, read_bytes
from fedquantile.legacy.rounds import OldAnswer, OldRequest, pooled_so_far
from fedquantile.notes import recorded, remark, warn, warn_of
from fedquantile.quantile.combination import Combination, fit_summaries
from fedquantile.quantile.federated import FederatedQuantileRegressor, restore_model
from fedquantile.quantile.model import ModelState, PlanState
from fedquantile.quantile.settings import ModelSettings
from fedquantile.quantile.totals.exchanges import Exchange, Exchanges, opened_totals
from fedquantile.study.study import Study


class Received(NamedTuple):
    """The files that a coordinator has, each answer under its file's name."""

    summaries: list[Path]
    answers: dict[str, Answer]
    old_answers: dict[str, OldAnswer]


class Combined(NamedTuple):
    """If there is no `model` yet, `reason` says why it needs the totals of `request`."""

    model: FederatedQuantileRegressor | None
    request: Request | None = None
    reason: str = ""


def model_settings(study: Study, **settings: Any) -> ModelSettings:
    """The settings of the study's models, checked."""
    if not study.plan:
        raise InputError(
            "This classification study lists no models to combine. Go on to personalize."
        )
    return ModelSettings(study=study, **settings)


def combine(
    study: Study,
    summaries: Sequence[SummaryLike],
    *,
    left_out: Mapping[str, str] | None = None,
    exchange: Exchange | None = None,
    **settings: Any,
) -> FederatedQuantileRegressor:
    """The coefficients, or a refusal if they are not identified. `exchange` gives any totals."""
    checked = model_settings(study, **settings)
    usable, left_out = _for_coefficients(study, summaries, left_out or {})
    return _model(fit_summaries(checked, usable, exchange=exchange, left_out=left_out))


def received(paths: Iterable[FilePath]) -> Received:
    """A folder stands for its summaries and answers, whatever else it holds."""
    found = Received([], {}, {})
    for given in map(Path, paths):
        for path in sorted(given.rglob("*.json*")) if given.is_dir() else [given]:
            content, source = read_bytes(path, codec.MAX_BYTES), str(path)
            kind = codec.kind_of(content, source=source)
            if kind == Answer.KIND:
                found.answers[source] = codec.decode(content, Answer, source=source)
            elif kind == OldAnswer.KIND:
                found.old_answers[source] = codec.decode(content, OldAnswer, source=source)
            elif kind == Summary.KIND or (
                path == given and kind not in (Request.KIND, OldRequest.KIND)
            ):
                found.summaries.append(path)
    if not found.summaries:
        raise InputError(
            "There is no summary among the files. Give the sites' summaries, and any answers."
        )
    return found


def combine_files(study: Study, files: Received, **settings: Any) -> Combined:
    """The result so far, and what the sites are to answer next, if anything."""
    if files.answers or files.old_answers:
        if settings.get("random_effects") or settings.get("method") == "one-shot":
            raise InputError(
                "Answers lead to the pooled fit, which is not of one round and has no random "
                "effects. Leave out that option, or combine the summaries alone."
            )
        settings["method"] = "iterative"
    checked = model_settings(study, **settings)
    usable, left_out = _for_coefficients(study, files.summaries, {})
    combination = Combination(checked, usable, left_out)
    request, settled = None, False
    if files.old_answers:
        fits, rounds = pooled_so_far(files.old_answers, combination.summaries, study)
        combination.go_on_from(fits, rounds)
        settled = not (
            files.answers or any(one.left for sets in fits.values() for one in sets.values())
        )
    if combination.needs_totals and not settled:
        members = _members(combination.summaries, files.answers)
        if len(members) < len(usable):  # a summary of format 1 or 2 has no keys
            request = Request(study=study.fingerprint, question=Question(number=0), roster=())
        else:
            exchanges = combination.start_totals(members)
            _replay(exchanges, files.answers, study)
            request = exchanges.request()
    try:
        return Combined(_model(combination.state(provisional=request is not None)), request)
    except NotIdentifiedError as error:
        if request is None:
            raise
        return Combined(None, request, str(error))


def exact_description(study: Study, files: Received) -> tuple[Description | None, list[ModelState]]:
    """Table 1 of all sites together, if the answers have it, and the models so far."""
    if not files.answers:
        return None, []
    with recorded():  # what is said of the models is for `combine`
        usable, left_out = _for_coefficients(study, files.summaries, {})
        combination = Combination(model_settings(study, method="iterative"), usable, left_out)
        exchanges = combination.start_totals(_members(usable, files.answers))
        _replay(exchanges, files.answers, study)
        try:
            models = combination.state(provisional=exchanges.request() is not None).models
        except NotIdentifiedError:  # Table 1 needs no model
            models = ()
    return exchanges.description, [one for one in models if not one.result.refusal]


def _members(summaries: Sequence[Summary], answers: Mapping[str, Answer]) -> dict[str, Member]:
    answered = {one.member.site: one.member for one in answers.values()}
    members = {one.site: one.member or answered.get(one.site) for one in summaries}
    if rehearsed := [one.site for one in summaries if one.rehearsal]:
        raise InputError(
            f"The summary of {quoted(rehearsed)} is a rehearsal's, so no site can answer for it. "
            "Give --method one-shot, or use run."
        )
    return {site: member for site, member in members.items() if member}


def _replay(exchanges: Exchanges, answers: Mapping[str, Answer], study: Study) -> None:
    """Every answer repeats its question, so the answers so far are the whole state."""
    from fedquantile.disclosure import seal

    code = seal.roster_code(seal.signing_keys(exchanges.roster))
    by_number: dict[int, dict[str, Answer]] = defaultdict(dict)
    for name, answer in answers.items():
        if answer.study != study.fingerprint:
            raise SummaryError(f"{name} is an answer for another study, or another version of it.")
        if answer.roster == code:
            by_number[answer.question.number][name] = answer
    if others := [name for name, one in answers.items() if one.sealed and one.roster != code]:
        remark(f"{quoted(others, 3)}: answered for another roster of sites, and so not used.")
    for number in sorted(by_number):
        if number != exchanges.answered + 1:
            raise SummaryError(
                f"There are answers to request {number}, but none to request "
                f"{exchanges.answered + 1}. Give all the answers so far."
            )
        exchanges.receive(opened_totals(by_number[number], exchanges.roster, exchanges.plan, study))


def _for_coefficients(
    study: Study, summaries: Sequence[SummaryLike], left_out: Mapping[str, str]
) -> tuple[list[Summary], dict[str, str]]:
    found = collect(summaries, study=study, check_units=False)
    lacking = [one.site for one in found if not (one.models or one.models_left_out or one.member)]
    text = f"The summary of {quoted(lacking)} serves predictions only"
    if len(lacking) == len(found):
        raise SummaryError(
            f"{text}, so there is nothing to combine. Summarize without --only predictions."
        )
    if lacking:
        warn(DataWarning, f"{text}, and is left out of the coefficients.")
    reasons = {**left_out, **dict.fromkeys(lacking, "Its summary serves predictions only.")}
    return [one for one in found if one.site not in lacking], reasons


def _model(state: PlanState) -> FederatedQuantileRegressor:
    if all(refusals := [model.result.refusal for model in state.models]):
        raise NotIdentifiedError(refusals[0])
    warn_of(state.notes)
    return restore_model(state)
