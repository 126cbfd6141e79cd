"""From a one-shot model to the pooled fit, by further rounds with the same sites."""

from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Floats
from fedquantile.data.design import Design
from fedquantile.data.study import Column
from fedquantile.errors import InputError, NotIdentifiedError, quoted
from fedquantile.notes import Note, recorded
from fedquantile.quantile.caveats import small_site_notes
from fedquantile.quantile.model import ModelState, Result, RoundsMethod, SiteResult
from fedquantile.quantile.rounds.server import PooledFit, fit_in_rounds
from fedquantile.release.federation import Federation
from fedquantile.release.messages.summary import Summary

_DIAGNOSTICS = Note("lack_of_fit() and leave_one_site_out() rest on the first round's summaries.")


def refined(
    state: ModelState,
    federation: Federation,
    summaries: Sequence[Summary],
    method: RoundsMethod,
    rounds: int,
) -> ModelState:
    """The state after at most `rounds` rounds, the summaries' included."""
    start = state.result
    columns = _common_columns(start, method)
    rows = {release.site: release.rows.used for release in state.releases}
    with recorded() as raised:
        pooled = fit_in_rounds(
            federation,
            rows,
            columns,
            start.quantiles.tolist(),
            start.estimates[:, 1:],
            smoothed=method == "iterative",
            rounds=int(rounds) - 1,
        )
    mended = {note.text for note in small_site_notes(start, summaries)}
    kept = [note for note in state.notes if note.text not in mended]
    lost = {site: "It dropped out of the rounds." for site in rows if site not in pooled.sites}
    return replace(
        state,
        method=method,
        rounds=pooled.rounds + 1,
        result=_result(start, pooled),
        releases=tuple(release for release in state.releases if release.site not in lost),
        left_out=state.left_out | lost,
        notes=(*raised, *kept, _DIAGNOSTICS),
    )


def _common_columns(start: Result, method: RoundsMethod) -> list[Column]:
    """The columns with slopes, which every site must hold."""
    for site in start.sites:
        if lacks := [term for j, term in enumerate(start.terms) if j not in site.held]:
            raise InputError(
                f"method={method!r} needs the same columns at every site, but site {site.name!r} "
                f"does not hold {quoted(lacks)}. Leave those out, or use method='one-shot'."
            )
    if start.refusal is not None:
        raise NotIdentifiedError(start.refusal)
    columns = Design(start.columns, reference=True).columns_of(start.varying)
    if constant := [
        term for term in Design(columns, reference=True).terms if term not in start.terms
    ]:
        raise NotIdentifiedError(
            f"{quoted(constant)} is constant within every site. Merge that level with another, or "
            "use method='one-shot'."
        )
    return columns


def _result(start: Result, pooled: PooledFit) -> Result:
    estimates = np.column_stack([pooled.intercept, pooled.slopes])
    errors = np.sqrt(pooled.covariance.diagonal()).reshape(estimates.shape)[:, 1:]
    by_name = {site.name: site for site in start.sites}
    intercepts = dict(zip(pooled.sites, pooled.site_intercepts, strict=True))
    sites = [
        _site(by_name[name], intercepts[name], pooled.slopes, errors)
        for name in by_name
        if name in intercepts
    ]
    lost = sum(site.misfit_df for name, site in by_name.items() if name not in intercepts)
    return replace(
        start,
        estimates=estimates,
        covariance=pooled.covariance,
        df=np.full(estimates.shape, pooled.df),
        errors=pooled.standard_errors,
        misfit_df=max(start.misfit_df - lost, 0),
        sites=tuple(sites),
    )


def _site(site: SiteResult, intercept: Floats, slopes: Floats, errors: Floats) -> SiteResult:
    return replace(
        site, at_mean=intercept + slopes @ site.moments.mean, slopes=slopes, errors=errors
    )
