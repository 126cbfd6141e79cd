"""A study's coefficients, from its summaries and any further rounds."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedquantile.data.study import Study
from fedquantile.errors import (
    DataWarning,
    InputError,
    NotIdentifiedError,
    SummaryError,
    quoted,
)
from fedquantile.notes import warn, warn_of
from fedquantile.quantile.federated import FederatedQuantileRegressor, restore_model
from fedquantile.quantile.fitting import fit_summaries
from fedquantile.quantile.settings import ModelSettings
from fedquantile.release.collect import SummaryLike, collect
from fedquantile.release.federation import Federation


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
    checked, left_out = model_settings(study, **settings), dict(left_out or {})
    found = collect(summaries, study=study, check_units=False)
    if lacking := [summary.site for summary in found if summary.quantile is None]:
        text = f"The summary of {quoted(lacking)} has no quantile part"
        if len(lacking) == len(found):
            raise SummaryError(f"{text}, so there is nothing to combine. Use fewer columns.")
        warn(DataWarning, f"{text}, and is left out of the coefficients.")
        left_out |= dict.fromkeys(lacking, "Its summary has no quantile part.")
    usable = [one for one in found if one.quantile is not None]
    state = fit_summaries(checked, usable, federation=federation, left_out=left_out)
    if state.result.refusal is not None:
        raise NotIdentifiedError(state.result.refusal)
    warn_of(state.notes)
    return restore_model(state)
