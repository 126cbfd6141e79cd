"""The unsealed requests and answers of format 2, and the pooled fit that they had reached."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from msgspec.structs import replace
from scipy.linalg import block_diag

from fedquantile.arrays import Floats
from fedquantile.disclosure.message import Message
from fedquantile.disclosure.messages.fits import FitPart, ModelPart, Moments, with_references
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.screen import RowCounts
from fedquantile.errors import SummaryError, quoted
from fedquantile.linear import packed, symmetric
from fedquantile.quantile.totals.pooled import Pooled
from fedquantile.study.column import Column
from fedquantile.study.study import Study
from fedquantile.tables.design import Design

_SETTLED = 1.0  # standard errors


class Mark(Message, frozen=True, kw_only=True):
    rows: int
    check: float
    fewest: int


class OldQuery(Message, frozen=True, kw_only=True):
    """It asked `sites` for the loss and its gradient at the slopes in `points`."""

    sites: dict[str, Mark]
    columns: tuple[Column, ...]  # the terms
    quantiles: Floats
    points: Floats
    window: Floats
    smoothed: bool
    levels: tuple[Column, ...] = ()


class Sums(Message, frozen=True, kw_only=True):
    """One site's own. From `density` on, they are at the last point."""

    query: OldQuery
    people: int
    weight: float
    loss: Floats
    gradient: Floats
    intercepts: Floats
    density: Floats
    mean: Floats
    covariance: Floats
    near_mean: Floats
    near_covariance: Floats
    near_people: int
    sign_covariance: Floats
    scores: Floats | None = None
    imputed: Floats | None = None


class OldRequest(Message, frozen=True, kw_only=True):
    KIND: ClassVar[str] = "request"

    study: str | None
    number: int
    models: dict[str, tuple[OldQuery, ...]]


class OldAnswer(Message, frozen=True, kw_only=True):
    KIND: ClassVar[str] = "answer"

    site: str
    study: str | None
    number: int
    models: dict[str, Sums]


def pooled_so_far(
    answers: Mapping[str, OldAnswer], summaries: Sequence[Summary], study: Study
) -> tuple[dict[str, dict[tuple[str, ...], Pooled]], int]:
    """Each model's fit in each set of sites with like columns; and the exchanges behind them."""
    by_site, latest = {one.site: one for one in summaries}, defaultdict[str, dict[str, Sums]](dict)
    for file, answer in sorted(answers.items(), key=lambda item: item[1].number):
        if answer.study != study.fingerprint or answer.site not in by_site:
            raise SummaryError(
                f"{file} goes with another study, or with a summary that is not given."
            )
        for name, sums in answer.models.items():
            latest[name][answer.site] = sums
    fits: dict[str, dict[tuple[str, ...], Pooled]] = {}
    for name, each in latest.items():
        sets = defaultdict(list)
        for site in sorted(one.site for one in summaries if name in one.models):
            part = by_site[site].models[name]
            sets[each[site].query.columns if site in each else part.terms].append(site)
        fits[name] = {
            tuple(sites): _pooled(name, [by_site[site] for site in sites], each)
            for sites in sets.values()
        }
    return fits, max(answer.number for answer in answers.values())


def _pooled(name: str, summaries: Sequence[Summary], answered: Mapping[str, Sums]) -> Pooled:
    sites, parts = [one.site for one in summaries], [one.models[name] for one in summaries]
    each = [answered[site] for site in sites if site in answered]
    if not each and len(parts) == 1:  # a site alone in its set was not asked
        return _as_pooled(name, summaries[0], parts[0], 0.0)
    if len(each) < len(sites) or any(
        not np.array_equal(one.query.points, each[0].query.points) for one in each
    ):
        raise SummaryError(
            f"The sites {quoted(sites, 20)} have not all answered the same last request. Add the "
            "missing answers, or leave out all the answers to that request."
        )
    query, weights = each[0].query, np.array([one.weight for one in each])
    shares, means = weights / weights.sum(), np.array([one.mean for one in each])
    within = np.tensordot(shares, [one.covariance for one in each], 1)
    free = np.flatnonzero(within.diagonal() > 0)
    curvature = np.sum([one.density[:, None, None] * one.near_covariance for one in each], axis=0)
    bread = np.linalg.pinv(curvature[:, free][:, :, free], hermitian=True)
    meat = np.sum([_meat(one) for one in each], axis=0)
    if imputed := [one.imputed for one in each if one.imputed is not None]:
        apart = np.sum(imputed, axis=0) - np.sum(imputed, axis=0).mean(axis=0)
        meat += np.einsum("cqi,cqj->qij", apart, apart) / (len(apart) - 1) * (1 + 1 / len(apart))
    errors = symmetric(bread @ meat[:, 1 + free][:, :, 1 + free] @ bread)
    step = np.einsum("qij,qj->qi", bread, sum(one.gradient[-1][:, free] for one in each))
    left = float(np.abs(step / np.sqrt(np.einsum("qii->qi", errors))).max(initial=0))
    density = np.sum([one.density for one in each], axis=0)
    at_mean = shares @ [one.intercepts[-1] + query.points[-1] @ one.mean for one in each]
    apart = means - shares @ means
    mean, covariance, places = with_references(
        query.columns, shares @ means, within + apart.T * shares @ apart
    )
    rows = RowCounts(sum(part.rows.used for part in parts), people=sum(one.people for one in each))
    fit = FitPart(
        asked=parts[0].fit.asked,
        quantiles=query.quantiles,
        terms=places[free],
        at_mean=at_mean,
        slopes=query.points[-1][:, free] + step / max(left / _SETTLED, 1),
        errors=packed(np.array([*map(block_diag, meat[:, 0, 0] / density**2, errors)])),
        sparsity=weights.sum() / density,
        sparsity_rows=np.full(len(density), float(sum(one.near_people for one in each))),
        spread=float(np.mean(weights.sum() / density)),
        errors_rows=1e9,
        smoothed=query.smoothed,
    )
    known = {column.name: column for column in (*query.columns, *query.levels)}
    part = replace(
        parts[0],
        rows=rows,
        columns=tuple(known.get(column.name, column) for column in parts[0].columns),
        terms=query.columns,
        mean=mean,
        covariance=packed(covariance),
        covariance_rows=sum(part.covariance_rows for part in parts),
        fit=fit,
    )
    joined = replace(summaries[0], **_joined_moments(summaries, part.columns))
    return _as_pooled(name, joined, part, left * (left > _SETTLED))


def _meat(sums: Sums) -> Floats:
    """The covariance of the summed scores of an intercept and the slopes, at each quantile."""
    count, size = sums.near_mean.shape
    if sums.scores is not None:
        return np.array(np.einsum("qiqj->qij", sums.scores.reshape(2 * (count, size + 1))))
    apart = np.column_stack([np.ones(count), sums.mean - sums.near_mean])
    moments = block_diag(0, sums.covariance) + apart[:, :, None] * apart[:, None, :]
    return np.array(sums.weight * sums.sign_covariance.diagonal()[:, None, None] * moments)


def _joined_moments(summaries: Sequence[Summary], columns: tuple[Column, ...]) -> dict[str, Any]:
    terms, rows = Design(columns).terms, [one.rows.used for one in summaries]
    each = []
    for one in summaries:
        powers = np.column_stack([one.moments.mean, one.moments.variance + one.moments.mean**2])
        own = dict(zip(Design(one.columns).terms, powers, strict=True))
        each.append([own.get(term, (0, 0)) for term in terms])
    mean, square = np.average(np.array(each), axis=0, weights=rows).T
    moments = Moments(mean=mean, variance=np.maximum(square - mean**2, 0), effective_rows=sum(rows))
    return {
        "columns": columns,
        "moments": moments,
        "conformal": None,
        "predictor": None,
        "description": None,
    }


def _as_pooled(name: str, summary: Summary, part: ModelPart, left: float) -> Pooled:
    count, size = part.fit.slopes.shape
    return Pooled(
        summary=replace(summary, rows=part.rows, models={name: part}),
        marginal=np.zeros(count),
        marginal_variance=np.zeros(count),
        df=np.full((count, size + 1), max(part.rows.units - size - 1.0, 1)),
        noise=np.zeros((count, size + 1)),
        no_error=(),
        no_value=(),
        errors="a sandwich, from the sites' unsealed sums",
        below=None,
        left=left,
    )
