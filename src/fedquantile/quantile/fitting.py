"""From the sites' summaries to one combined model."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from fedquantile.errors import InputError, NotIdentifiedError
from fedquantile.quantile.caveats import notes_on
from fedquantile.quantile.coefficients import INTERCEPT
from fedquantile.quantile.ensemble.align import align
from fedquantile.quantile.ensemble.combine import Options, combine
from fedquantile.quantile.model import ModelState
from fedquantile.quantile.model_summaries import ModelSummaries
from fedquantile.quantile.settings import (
    ModelSettings,
    given_covariance,
    given_weights,
    saved_weights,
)


def fit_model(
    settings: ModelSettings, given: ModelSummaries, name: str, left_out: Mapping[str, str]
) -> ModelState:
    """One model after one round, its warnings kept as notes. `name` is its name in a plan."""
    found, study = given.summaries, settings.study
    quantiles = settings.quantiles(found[0].quantile)
    aligned = align(found, quantiles, given.columns)
    if not aligned.terms:
        raise NotIdentifiedError("No column varies within a site, so there is no slope to fit.")
    if INTERCEPT in aligned.terms:
        raise InputError("A column is named 'Intercept', as the model's own is. Rename it.")
    options = Options(
        covariance=given_covariance(settings.covariance, aligned),
        independent=bool(settings.conditional_independence),
        weights=given_weights(settings.weights, aligned),
        random_effects=bool(settings.random_effects),
    )
    if options.random_effects and len(found) < 2:
        raise InputError("random_effects=True needs at least two sites.")
    state = ModelState(
        study=study,
        listed=settings.quantile is None or np.ndim(settings.quantile) > 0,
        weights=settings.weights if isinstance(settings.weights, str) else "given",
        given_covariance=options.covariance is not None,
        conditional_independence=options.independent,
        result=combine(aligned, options),
        releases=given.releases,
        left_out=dict(left_out),
        name=name,
        formula=given.formula,
        notes=(),
        policy=settings.policy,
        missing=settings.missing,
        most_rounds=int(settings.rounds),
        site_weights=saved_weights(settings.weights),
    )
    return replace(state, notes=tuple(notes_on(state, found)))
