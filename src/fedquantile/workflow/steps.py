"""The steps of a study, the same whether files, a network or a loop connects them."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

from fedquantile.errors import (
    DataWarning,
    DisclosureWarning,
    InputError,
    NotIdentifiedError,
    PolicyError,
    SummaryError,
    quoted,
)
from fedquantile.estimators.federated.regressor import FederatedQuantileRegressor
from fedquantile.estimators.notes import warn_of
from fedquantile.estimators.personalized.classifier import PersonalizedConformalClassifier
from fedquantile.estimators.personalized.regressor import PersonalizedConformalRegressor
from fedquantile.exchange.collect import SummaryLike, collect
from fedquantile.exchange.policy import Policy
from fedquantile.exchange.quantile_part import QuantilePart
from fedquantile.exchange.screen import SiteData, screen
from fedquantile.exchange.summary import Summary, summarize_site
from fedquantile.schema.study import Study
from fedquantile.workflow.site_rows import SiteRows

Predictor: TypeAlias = PersonalizedConformalRegressor | PersonalizedConformalClassifier


def site_data(study: Study, rows: SiteRows, *, site: str, policy: Policy) -> SiteData:
    """The rows that may stand behind this site's releases."""
    return screen(
        rows.X,
        rows.y,
        site=site,
        study=study,
        policy=policy,
        task=study.task,
        sample_weight=rows.weights,
        groups=rows.groups,
    )


def summarize_data(data: SiteData, *, predictions: Any = None, seed: int = 0) -> Summary:
    """Every part that the study needs, less a quantile regression that the rows cannot carry."""
    assert data.study is not None
    parts = predictor_for(data.study, seed=seed)._parts(data, predictions=predictions)
    return summarize_site(data, **{**parts, "quantile": _quantile_part(data.study, data)})


def model_for(study: Study, **settings: Any) -> FederatedQuantileRegressor:
    """The study's quantile regression, not yet combined."""
    if study.task != "regression":
        raise InputError(
            "A classification study has no coefficients to combine. Go on to personalize."
        )
    return FederatedQuantileRegressor(quantile=list(study.quantiles), study=study, **settings)


def combine(
    study: Study,
    summaries: Sequence[SummaryLike],
    *,
    left_out: Mapping[str, str] | None = None,
    **settings: Any,
) -> FederatedQuantileRegressor:
    """The coefficients, or a refusal if they are not identified.

    A site whose rows could not carry a quantile regression is listed as left out, as are those
    in `left_out`.
    """
    model, left_out = model_for(study, **settings), dict(left_out or {})
    model._check_settings()
    found = collect(summaries, study=study, check_units=False)
    if lacking := [summary.site for summary in found if summary.quantile is None]:
        text = f"The summary of {quoted(lacking)} has no quantile part"
        if len(lacking) == len(found):
            raise SummaryError(f"{text}, so there is nothing to combine. Use fewer columns.")
        warnings.warn(f"{text}, and is left out of the coefficients.", DataWarning, stacklevel=2)
        left_out |= dict.fromkeys(lacking, "Its summary has no quantile part.")
    model._combine([one for one in found if one.quantile is not None], left_out=left_out)
    if not model.identified_:
        raise NotIdentifiedError(model._state.result.refusal)
    warn_of(model._state.notes)
    return model


def predictor_for(study: Study, *, seed: int = 0, **settings: Any) -> Predictor:
    """The study's conformal predictor, not yet fitted."""
    regression = study.task == "regression"
    cls = PersonalizedConformalRegressor if regression else PersonalizedConformalClassifier
    return cls(study=study, random_state=seed, **settings)


def personalize(
    study: Study,
    rows: SiteRows,
    sources: Sequence[SummaryLike] | Any,
    *,
    site: str,
    seed: int = 0,
    calibration_share: float | None = None,
    **settings: Any,
) -> Predictor:
    """Fit and calibrate a site's predictor. `sources` are summaries, or networks from rounds."""
    predictor = predictor_for(study, seed=seed, **settings)
    predictor.fit_conformalize(
        rows.X,
        rows.y,
        sources=sources,
        site=site,
        predictions=rows.predictions,
        groups=rows.groups,
        calibration_share=calibration_share,
    )
    return predictor


def _quantile_part(study: Study, data: SiteData) -> QuantilePart | None:
    if study.task != "regression":
        return None
    try:
        return model_for(study)._part(data)
    except InputError as error:
        category = DisclosureWarning if isinstance(error, PolicyError) else DataWarning
        text = f"{error} The summary has no quantile part, and serves for predictions only."
        warnings.warn(text, category, stacklevel=3)
        return None
