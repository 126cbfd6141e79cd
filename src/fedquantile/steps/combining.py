"""A study's coefficients, from its summaries and any further rounds."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedquantile.disclosure import codec
from fedquantile.disclosure.collect import SummaryLike, collect
from fedquantile.disclosure.federation import Federation
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.messages.sums import RoundAnswer, RoundRequest
from fedquantile.errors import (
    DataWarning,
    InputError,
    NotIdentifiedError,
    SummaryError,
    quoted,
)
from fedquantile.files import FilePath, read_bytes
from fedquantile.notes import warn, warn_of
from fedquantile.quantile.combination import Combination, fit_summaries
from fedquantile.quantile.federated import FederatedQuantileRegressor, restore_model
from fedquantile.quantile.model import PlanState
from fedquantile.quantile.rounds.by_files import replay
from fedquantile.quantile.settings import ModelSettings
from fedquantile.study.study import Study


def model_settings(study: Study, **settings: Any) -> ModelSettings:
    """The settings of the study's quantile regression, checked."""
    if study.task != "regression":
        raise InputError(
            "A classification study has no coefficients to combine. Go on to personalize."
        )
    return ModelSettings(study=study, **settings)


def combine(
    study: Study,
    summaries: Sequence[SummaryLike],
    *,
    left_out: Mapping[str, str] | None = None,
    federation: Federation | None = None,
    **settings: Any,
) -> FederatedQuantileRegressor:
    """The coefficients, or a refusal if they are not identified. `federation` answers any rounds.

    A site whose rows could not carry a quantile regression is listed as left out, as are those
    in `left_out`.
    """
    checked = model_settings(study, **settings)
    usable, left_out = _with_quantile_part(study, summaries, left_out or {})
    return _model(fit_summaries(checked, usable, federation=federation, left_out=left_out))


def combine_files(
    study: Study, paths: Sequence[FilePath], *, ask: bool, **settings: Any
) -> tuple[FederatedQuantileRegressor, RoundRequest | None]:
    """The coefficients from the summaries and answers in `paths`, and what to `ask` next."""
    summaries, answers = _sorted_files(paths)
    if not (ask or answers):
        return combine(study, summaries, **settings), None
    if settings.get("random_effects"):
        raise InputError(
            "Requests and answers lead to the pooled fit, which has no random effects. Leave out "
            "--random-effects, or combine the summaries alone."
        )
    checked = model_settings(study, **settings)
    usable, left_out = _with_quantile_part(study, summaries, {})
    model = Combination(checked, usable, left_out)
    server = model.start_rounds("iterative")
    replay(server, answers, study.fingerprint, [summary.site for summary in model.summaries])
    if server.answered + 1 >= checked.rounds:
        return _model(model.state("Merge rare levels, or use less extreme quantiles.")), None
    remedy = "Another exchange is needed" + ("." if ask else ": give --request.")
    return _model(model.state(remedy)), server.request() if ask else None


def _sorted_files(
    paths: Sequence[FilePath],
) -> tuple[list[FilePath], list[tuple[str, RoundAnswer]]]:
    summaries, answers = [], []
    for path in paths:
        content = read_bytes(path, codec.MAX_BYTES)
        kind = codec.kind_of(content, source=str(path))
        if kind == RoundRequest.KIND:
            raise SummaryError(f"{path} is a request. Give only the summaries and the answers.")
        if kind == RoundAnswer.KIND:
            answers.append((str(path), codec.decode(content, RoundAnswer, source=str(path))))
        else:
            summaries.append(path)
    if not summaries:
        raise InputError("There are only answers. Give the sites' summaries too.")
    return summaries, answers


def _with_quantile_part(
    study: Study, summaries: Sequence[SummaryLike], left_out: Mapping[str, str]
) -> tuple[list[Summary], dict[str, str]]:
    found = collect(summaries, study=study, check_units=False)
    if lacking := [summary.site for summary in found if not summary.models]:
        text = f"The summary of {quoted(lacking)} has no quantile part"
        if len(lacking) == len(found):
            raise SummaryError(
                f"{text}, so there is nothing to combine. Summarize without --only predictions, "
                "or use fewer columns."
            )
        warn(DataWarning, f"{text}, and is left out of the coefficients.")
    reasons = {**left_out, **dict.fromkeys(lacking, "Its summary has no quantile part.")}
    return [summary for summary in found if summary.models], reasons


def _model(state: PlanState) -> FederatedQuantileRegressor:
    if all(refusals := [model.result.refusal for model in state.models]):
        raise NotIdentifiedError(refusals[0])
    warn_of(state.notes)
    return restore_model(state)
