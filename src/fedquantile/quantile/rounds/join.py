"""Sites that hold different columns: each set's pooled fit enters the ensemble as one site."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from scipy.linalg import block_diag

from fedquantile.arrays import Floats, Ints
from fedquantile.quantile.ensemble.align import AlignedSite, SiteFit, align
from fedquantile.quantile.ensemble.combine import Options, combine
from fedquantile.quantile.ensemble.covariance import merge_patterns
from fedquantile.quantile.linear import correlation, inverse, solve_definite, submatrix
from fedquantile.quantile.model import ModelState, Result
from fedquantile.quantile.rounds.search import PooledFit
from fedquantile.study.column import Column
from fedquantile.tables.design import Design


def term_places(result: Result, held: Ints, columns: Sequence[Column]) -> Ints:
    """Where the result's terms at `held` lie among the terms of `columns`."""
    whole = Design(result.columns, reference=True)
    return whole.positions_in(Design(columns, reference=True))[result.varying[held]]


def joined(start: ModelState, fits: Sequence[PooledFit], summaries: Sequence[SiteFit]) -> Result:
    """The ensemble of the pooled `fits` and of the other sites. Diagnostics stay as they were."""
    first = start.result
    aligned = align(summaries, first.quantiles.tolist(), first.columns, further=False)
    by_name = {site.name: site for site in aligned.sites}
    sets = [
        _as_one_site(first, fit, [by_name.pop(s) for s in fit.sums], aligned.spread) for fit in fits
    ]
    covariance = first.column_covariance / np.outer(aligned.spread, aligned.spread)
    result = combine(
        aligned._replace(sites=[*sets, *by_name.values()]),
        Options(covariance if start.given_covariance else None, start.conditional_independence),
    )
    found = {site.name: site for site in result.sites[len(sets) :]}
    for fit, whole in zip(fits, result.sites, strict=False):
        for site, at_mean in zip(fit.sums, fit.at_means, strict=True):
            found[site] = replace(whole, at_mean=at_mean)
    return replace(
        first,
        estimates=result.estimates,
        covariance=result.covariance,
        blocks=result.blocks,
        survived=result.survived,
        restored=result.restored,
        df=result.df,
        errors=f"pooled by rounds among sites with the same columns, then joined; {result.errors}",
        refusal=result.refusal,
        sites=tuple(
            replace(site, at_mean=new.at_mean, slopes=new.slopes, errors=new.errors)
            for site in first.sites
            for new in [found[site.name]]
        ),
    )


def _as_one_site(
    first: Result, fit: PooledFit, members: Sequence[AlignedSite], spread: Floats
) -> AlignedSite:
    (block,) = merge_patterns(member.block for member in members)
    places, units = term_places(first, block.held, fit.query.columns), spread[block.held]
    free = np.flatnonzero(np.isin(places, fit.free))
    # The slope of a free term takes up those of the terms that are linear in it at these sites.
    combinations = solve_definite(submatrix(block.covariance, free), block.covariance[free])
    rows = [member.rows for member in members]
    sparsity = 1 / np.average([1 / member.sparsity for member in members], axis=0, weights=rows)
    moments = block_diag(1.0, correlation(submatrix(block.covariance, free)))
    # The scores that have the pooled fit's covariance, under the Hessian of even noise.
    to_scores = np.kron(np.diag(1 / sparsity), moments * np.append(1.0, units[free]))
    return dataclasses.replace(
        members[0],
        rows=sum(rows),
        block=block,
        mean=fit.shares @ np.array([member.mean for member in members]),
        terms=tuple(first.terms[j] for j in block.held[free]),
        units=units[free],
        correlation=moments[1:, 1:],
        combinations=combinations,
        fits=np.column_stack(
            [fit.shares @ fit.at_means, (fit.slopes[:, places] * units) @ combinations.T]
        ),
        sparsity=sparsity,
        bread=sparsity[:, None, None] * inverse(moments),
        kernel=None,
        scores=to_scores @ fit.covariance.reshape(len(to_scores), -1) @ to_scores.T,
        bridge=None,
        inflation=np.ones((len(fit.slopes), len(free) + 1)),
        uncertainty=np.full(len(fit.slopes), 4 / sum(one.near_people for one in fit.sums.values())),
    )
