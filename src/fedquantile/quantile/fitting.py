"""From the sites' summaries to one combined model."""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from fedquantile.errors import InputError, NotIdentifiedError
from fedquantile.notes import option
from fedquantile.quantile.caveats import notes_on
from fedquantile.quantile.censored.joining import follow_up_notes, where_reached
from fedquantile.quantile.censored.one_table import METHOD
from fedquantile.quantile.coefficients import INTERCEPT
from fedquantile.quantile.ensemble.align import SiteFit, align
from fedquantile.quantile.ensemble.combine import Options, combine
from fedquantile.quantile.model import ModelState, Result
from fedquantile.quantile.model_summaries import ModelSummaries
from fedquantile.quantile.settings import (
    ModelSettings,
    given_covariance,
    given_weights,
    saved_weights,
)
from fedquantile.study.column import Column


def fit_model(
    settings: ModelSettings,
    given: ModelSummaries,
    name: str,
    quantiles: Sequence[float],
    left_out: Mapping[str, str],
) -> ModelState:
    """One model after one round, its warnings kept as notes. `name` is its name in a plan."""
    found, study = given.summaries, settings.study
    censored = any(one.quantile.reach < 1 for one in found)
    ensemble = partial(_ensemble, settings, given.columns, censored)
    result = where_reached(ensemble, found, quantiles)
    if censored:
        result = replace(result, errors="; ".join([METHOD, *result.errors.split("; ")[1:]]))
    state = ModelState(
        study=study,
        listed=settings.quantile is None or np.ndim(settings.quantile) > 0,
        weights=settings.weights if isinstance(settings.weights, str) else "given",
        given_covariance=settings.covariance is not None,
        conditional_independence=bool(settings.conditional_independence),
        result=result,
        releases=given.releases,
        left_out=dict(left_out),
        name=name,
        formula=given.formula,
        censored=censored,
        notes=(),
        policy=settings.policy,
        missing=settings.missing,
        most_rounds=int(settings.rounds),
        site_weights=saved_weights(settings.weights),
    )
    return replace(state, notes=(*follow_up_notes(state, found), *notes_on(state, found)))


def _ensemble(
    settings: ModelSettings,
    columns: tuple[Column, ...],
    censored: bool,
    found: Sequence[SiteFit],
    quantiles: Sequence[float],
) -> Result:
    aligned = align(found, quantiles, columns)
    if not aligned.terms:
        raise NotIdentifiedError("No column varies within a site, so there is no slope to fit.")
    if INTERCEPT in aligned.terms:
        raise InputError("A column is named 'Intercept', as the model's own is. Rename it.")
    options = Options(
        covariance=given_covariance(settings.covariance, aligned),
        independent=bool(settings.conditional_independence),
        weights=given_weights(settings.weights, aligned),
        random_effects=bool(settings.random_effects),
        censored=censored,
    )
    if options.random_effects and len(found) < 2:
        raise InputError(
            f"{option('random_effects', True)} needs at least two sites at every quantile."
        )
    return combine(aligned, options)
