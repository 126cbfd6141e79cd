"""From the sites' summaries, and any further rounds, to a combined model."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from fedquantile.errors import InputError, NotIdentifiedError, quoted
from fedquantile.notes import Note, recorded
from fedquantile.quantile.caveats import notes_on
from fedquantile.quantile.coefficients import INTERCEPT
from fedquantile.quantile.ensemble.align import align, occurring_columns
from fedquantile.quantile.ensemble.combine import Options, combine
from fedquantile.quantile.model import ModelState, Release
from fedquantile.quantile.rounds.refine import refined
from fedquantile.quantile.settings import (
    ModelSettings,
    given_covariance,
    given_weights,
    saved_weights,
)
from fedquantile.release.collect import SummaryLike, collect
from fedquantile.release.federation import Federation


def fit_summaries(
    settings: ModelSettings,
    summaries: Iterable[SummaryLike],
    *,
    federation: Federation | None = None,
    left_out: Mapping[str, str] | None = None,
    earlier: Sequence[Note] = (),
    order: Sequence[str] = (),
) -> ModelState:
    """The model, its warnings kept as notes but not raised. `federation` answers any rounds.

    `left_out` and `earlier` come from the sites' steps, and `order` is that of the user's columns.
    """
    if settings.method != "one-shot" and federation is None:
        raise InputError(
            f"method={settings.method!r} needs more rounds, which summaries cannot answer. "
            "Use fit(X, y, sites=) or a live study, or method='one-shot'."
        )
    study = settings.study
    with recorded() as received:
        found = collect(summaries, study=study, part="quantile", task="regression")
    if not found:
        raise InputError("There are no summaries to combine.")
    # The first release summarized a constant outcome, and gave it no noise at all.
    flat = [one.site for one in found if one.quantile and one.quantile.spread.max() < 1e-80]
    if len(flat) == len(found):
        raise NotIdentifiedError("The outcome is constant at every site. Check its column.")
    if flat:
        found = [summary for summary in found if summary.site not in flat]
        left_out = dict(left_out or {}) | dict.fromkeys(flat, "Its outcome is constant.")
        text = f"Site {quoted(flat)} is left out, because its outcome is constant."
        received.append(Note(text, "DataWarning"))
    # Sorted, so that the order of the files changes nothing.
    found.sort(key=lambda summary: summary.site)
    quantiles = settings.quantiles(found[0].quantile)
    aligned = align(found, quantiles, occurring_columns(found, study, order))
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
        result=combine(aligned, quantiles, options),
        releases=tuple(map(Release.of, found)),
        left_out=dict(left_out or {}),
        notes=(),
        policy=settings.policy,
        missing=settings.missing,
        most_rounds=int(settings.rounds),
        site_weights=saved_weights(settings.weights),
    )
    state = replace(state, notes=(*notes_on(state, found), *received, *earlier))
    if federation is None or settings.method == "one-shot":
        return state
    return refined(state, federation, found, settings.method, settings.rounds)
