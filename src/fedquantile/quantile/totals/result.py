"""From the fit of each set of sites to the model, with a line for every site."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Floats
from fedquantile.disclosure.messages.fits import ModelPart
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.quantile.coefficients import INTERCEPT
from fedquantile.quantile.ensemble.align import SiteFit
from fedquantile.quantile.model import ModelState, Result, SiteMoments, SiteResult
from fedquantile.quantile.model_summaries import fit_model, model_release
from fedquantile.quantile.settings import ModelSettings
from fedquantile.quantile.totals.pooled import Pooled
from fedquantile.study.plan import Model
from fedquantile.tables.design import UNSEEN, Design


def pooled_model(
    settings: ModelSettings,
    model: Model,
    sets: Mapping[tuple[str, ...], Pooled],
    summaries: Sequence[Summary],
    first: tuple[ModelState, list[SiteFit]] | None,
    order: Sequence[str],
    *,
    site_intercepts: bool,
) -> tuple[ModelState, list[SiteFit]]:
    """The ensemble joins the `sets` as it would sites. Each site's line is from `first`."""
    state, fits = fit_model(settings, model, [pooled.summary for pooled in sets.values()], order)
    result, each = state.result, list(sets.values())
    largest = max(each, key=lambda one: (len(one.summary.columns), one.summary.rows.used))
    part = largest.summary.models[model.name]
    rows = np.searchsorted(part.fit.quantiles, result.quantiles)
    by_name = {one.site: one for one in summaries}
    alone = _FirstRound(first, result, site_intercepts)
    sites = [
        alone.site(site, whole)
        for members, whole in zip(sets, result.sites, strict=True)
        for site in members
    ]
    sites.sort(key=lambda site: site.name)
    result = replace(
        result,
        sites=tuple(sites),
        df=_joint_df(each, model, result)[rows],
        noise=largest.noise[rows][:, np.maximum(_places(part, result), 0)],
        marginal=largest.marginal[rows],
        marginal_variance=None if each[1:] else largest.marginal_variance[rows],
        no_error=tuple(dict.fromkeys(term for one in each for term in one.no_error)),
        no_value=tuple(
            term for term in largest.no_value if all(term in one.no_value for one in each)
        ),
        errors=largest.errors
        + "; sets of sites with other columns joined by the ensemble" * (len(each) > 1),
        misfit_df=alone.result.misfit_df if alone.result else 0,
        misfit_error_df=alone.result.misfit_error_df if alone.result else result.misfit_error_df,
        reweighting=0.0,
    )
    below = largest.below and replace(largest.below, shares=largest.below.shares[rows])
    releases = tuple(model_release(by_name[site.name], model.name) for site in sites)
    held = {
        site: tuple(c.name for c in one.summary.columns)
        for members, one in sets.items()
        for site in members
    }
    releases = tuple(
        replace(release, columns=held[release.site], withheld=()) for release in releases
    )
    return replace(
        state,
        result=result,
        releases=releases,
        totals=state.rows,
        site_intercepts=site_intercepts,
        below=below,
    ), fits


def _joint_df(sets: Sequence[Pooled], model: Model, result: Result) -> Floats:
    """Satterthwaite's, as if the sets that hold a term were weighted by their rows."""
    parts, dfs = [], []
    for one in sets:
        part = one.summary.models[model.name]
        places = np.array(_places(part, result))
        variances = np.einsum("qii->qi", part.fit.covariances)[:, places]
        parts.append((places >= 0) * part.rows.used**2 * variances + 1e-300)
        dfs.append(one.df[:, places])
    shares = parts / np.sum(parts, axis=0)
    return np.asarray(np.maximum(1 / (np.square(shares) / dfs).sum(axis=0), 1))


def _places(part: ModelPart, result: Result) -> list[int]:
    """Of the result's coefficients among a set's; -1 for those that it lacks."""
    own = (INTERCEPT, *(Design(part.terms).terms[j] for j in part.fit.terms))
    return [own.index(term) if term in own else -1 for term in (INTERCEPT, *result.terms)]


class _FirstRound:
    """The sites' own fits, in the terms of the pooled `result`."""

    def __init__(
        self, first: tuple[ModelState, list[SiteFit]] | None, result: Result, site_intercepts: bool
    ) -> None:
        self._terms, self._site_intercepts = np.array(result.terms), site_intercepts
        self._whole = result
        self.result = first[0].result if first else None
        references = {column.name: column.levels[:1] for column in result.columns}
        if self.result and any(references.get(c.name) != c.levels[:1] for c in self.result.columns):
            self.result = None
        self._sites = {site.name: site for site in self.result.sites} if self.result else {}
        self._fits = {fit.site: fit for fit in first[1]} if first else {}

    def site(self, name: str, whole: SiteResult) -> SiteResult:
        """`whole` is the result of the site's set."""
        nothing, terms = np.zeros(len(whole.at_mean)), self._terms[whole.held]
        site = replace(
            whole,
            name=name,
            at_mean=nothing + np.inf if self._site_intercepts else whole.at_mean,
            moments=replace(whole.moments, unusual=np.zeros(len(terms), bool)),
            own_errors=np.full(whole.slopes.shape, np.inf),
            misfit=nothing,
            misfit_df=0,
            misfit_without=nothing,
            shift=None,
        )
        if (own := self._sites.get(name)) is None or self.result is None:
            return site
        _, here, there = np.intersect1d(
            terms, np.array(self.result.terms)[own.held], return_indices=True
        )

        def merged(values: Any, own: Any) -> Any:
            values = np.array(values)
            values[..., here] = own[..., there]
            return values

        # The site's fit is for someone of no rare level, and at its own mean of the columns that it
        # hid.
        fit, design = self._fits[name], Design(self._whole.columns, reference=True)
        places = design.positions_in(Design(fit.columns))[self._whole.varying[whole.held]]
        mean = np.where(
            places >= 0, fit.mean[places], np.where(places == UNSEEN, 0, whole.moments.mean)
        )
        moments = {
            field: merged(getattr(site.moments, field), getattr(own.moments, field))
            for field in ("spread", "correlation_gap", "unusual")
        }
        shift = None
        if own.shift is not None and self.result.terms == tuple(self._terms):
            shift = own.shift
        return replace(
            site,
            moments=SiteMoments(mean=mean, **moments),
            at_mean=own.at_mean
            if self._site_intercepts
            else whole.at_mean + whole.slopes @ (mean - whole.moments.mean),
            at_mean_errors=own.at_mean_errors if self._site_intercepts else whole.at_mean_errors,
            own_slopes=merged(site.own_slopes, own.own_slopes),
            own_errors=merged(site.own_errors, own.own_errors),
            misfit=own.misfit,
            misfit_df=own.misfit_df,
            misfit_without=own.misfit_without,
            shift=shift,
        )
