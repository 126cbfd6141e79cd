"""Summaries in common terms: which linear combinations of the slopes each site has estimated."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.linalg import block_diag

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.messages.fits import FitPart, ModelPart
from fedquantile.disclosure.screen import RowCounts
from fedquantile.errors import SummaryError
from fedquantile.linear import power, solve_definite
from fedquantile.quantile.between_sites import shrunk
from fedquantile.quantile.ensemble.covariance import (
    HeldCovariance,
    standardised,
    within_site_variances,
)
from fedquantile.quantile.losses import steadied
from fedquantile.study.column import Column
from fedquantile.study.names import column_key
from fedquantile.study.study import Study
from fedquantile.tables.design import ABSENT, Design, union_columns

# The variance of the logarithm of each estimate, times the rows behind it.
_SPARSITY_NOISE = 1.2
_SPREAD_NOISE = 0.7


class SiteFit(NamedTuple):
    """A site's fit of one model. Its `columns` are the model's terms."""

    site: str
    rows: RowCounts
    columns: tuple[Column, ...]
    mean: Floats
    covariance: Floats
    part: ModelPart  # as it was sent, before any further terms

    @property
    def fit(self) -> FitPart:
        return self.part.fit


@dataclasses.dataclass(frozen=True)
class AlignedSite:
    """One site's fit, each term divided by its spread within sites.

    `fits[q]` is the quantile at `mean`, then the slopes. Those estimate `combinations` times the
    slopes of the terms at `block.held`.
    """

    name: str
    rows: int
    block: HeldCovariance
    mean: Floats
    terms: tuple[str, ...]  # the site's own, of which it has slopes
    units: Floats  # their spreads at the site, by which those slopes are multiplied
    correlation: Floats  # of those terms
    combinations: Floats
    fits: Floats
    sparsity: Floats
    covariances: Floats  # of each of the `fits`
    precisions: Floats  # of their slopes, steadied so that they can be weights
    uncertainty: Floats  # the variance of the logarithm of the site's estimated variance
    noise: float  # the share of the covariances that is secret noise

    @property
    def held(self) -> Ints:
        return self.block.held

    @cached_property
    def roots(self) -> Floats:
        """Of the covariances. Those of two quantiles' fits are correlated as their scores are."""
        moments = block_diag(1.0, self.correlation)
        half = power(moments, 0.5)
        return power(moments, -0.5) @ power(half @ self.covariances @ half, 0.5)

    @cached_property
    def own_slopes(self) -> tuple[Floats, Floats]:
        """Of the held terms, with errors that are infinite unless it estimates the term alone."""
        involved = np.abs(self.combinations) > 1e-8
        rows, places = np.nonzero(involved & (involved.sum(axis=1) == 1)[:, None])
        factor, shape = self.combinations[rows, places], (len(self.fits), len(self.held))
        slopes, errors = np.zeros(shape), np.full(shape, np.inf)
        slopes[:, places] = self.fits[:, 1 + rows] / factor
        spreads = np.sqrt(np.einsum("qii->qi", self.covariances))
        errors[:, places] = spreads[:, 1 + rows] / abs(factor)
        return slopes, errors

    def variance_at_mean(self, multipliers: Floats, linkage: Floats) -> float:
        """That of a combination over quantiles of the fits at the mean."""
        rows = multipliers[:, None] * self.roots[:, 0]
        return float(np.vdot(rows @ rows.T, linkage))


class Aligned(NamedTuple):
    """The sites, and the terms that vary within at least one: those at `varying`."""

    columns: tuple[Column, ...]
    varying: Ints
    spread: Floats
    sites: list[AlignedSite]
    sampling: list[str]  # what the sites' covariances allow for
    quantiles: Floats  # of the sites' fits
    wanted: Ints  # those that were asked for

    @property
    def terms(self) -> tuple[str, ...]:
        names = Design(self.columns, reference=True).terms
        return tuple(names[j] for j in self.varying)


def align(
    summaries: Sequence[SiteFit],
    quantiles: Sequence[float],
    columns: tuple[Column, ...],
    noises: Sequence[float],
) -> Aligned:
    """Express the sites' fits in the terms of `columns`.

    If sites lack columns, any other quantiles that all have follow those asked for. They help to
    restore the differences between quantiles.
    """
    design = Design(columns, reference=True)
    size = len(design.terms)
    by_columns = {own: _coding(Design(own), design) for own in {one.columns for one in summaries}}
    codings, wanted = [by_columns[one.columns] for one in summaries], np.arange(len(quantiles))
    if any(len(held) < size for held, _ in codings):
        lists = (set(one.fit.quantiles.tolist()) for one in summaries)
        shared = sorted(set.intersection(*lists))
        quantiles = [
            *quantiles,
            *(q for q in shared if np.abs(np.subtract(quantiles, q)).min() > 1e-12),
        ]
    parts = [_at_quantiles(summary, quantiles) for summary in summaries]
    blocks = [
        HeldCovariance(
            held, coding.T @ one.covariance @ coding, max(one.part.covariance_rows - 1, 1)
        )
        for one, (held, coding) in zip(summaries, codings, strict=True)
    ]
    spread = np.sqrt(within_site_variances(blocks, size))
    sparsities = _shrunk_sparsity(parts, [summary.rows.used for summary in summaries])
    sites = []
    for m, (summary, (held, coding)) in enumerate(zip(summaries, codings, strict=True)):
        kept = spread[held] > 0
        scaled = coding[:, kept] / spread[held[kept]]
        block = standardised(blocks[m], spread)
        try:
            sites.append(_site(summary, parts[m], block, scaled, sparsities[m], noises[m]))
        except np.linalg.LinAlgError:
            raise _inconsistent(summary) from None
    sites, varying = _with_weights(sites, parts), np.flatnonzero(spread)
    sampling = ["sampling weights"] * any(part.weighted for part in parts)
    sampling += ["clusters within sites"] * any(part.clusters for part in parts)
    return Aligned(columns, varying, spread[varying], sites, sampling, np.array(quantiles), wanted)


def common_columns(
    by_site: Mapping[str, Sequence[Column]], study: Study | None, order: Sequence[str]
) -> tuple[Column, ...]:
    """The columns that some site holds, with the levels that occur at some site.

    They are in the study's order, else in `order`, else in one that agrees with every site's.
    """
    found = {column_key(column.name): column for column in union_columns(by_site)}
    if study is None:
        orders = [order] if order else [[c.name for c in held] for held in by_site.values()]
        return tuple(found[key] for key in _merged_order(orders) if key in found)
    return tuple(
        replace(column, levels=tuple(lv for lv in column.levels if lv in found[key].levels))
        for column in study.columns
        if (key := column_key(column.name)) in found
    )


def _merged_order(orders: Sequence[Sequence[str]]) -> list[str]:
    """Each name after those that precede it at any site; if sites disagree, as first seen."""
    before: dict[str, set[str]] = {}
    for order in orders:
        keys = [column_key(name) for name in order]
        for j, key in enumerate(keys):
            before.setdefault(key, set()).update(keys[j - 1 : j])
    merged: dict[str, None] = {}
    while len(merged) < len(before):
        waiting = [key for key in before if key not in merged]
        ready = [key for key in waiting if all(other in merged for other in before[key])]
        # Where the sites leave the order open, x2 comes before x10.
        merged[min(ready, key=_natural) if ready else waiting[0]] = None
    return list(merged)


def _natural(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name)


def _at_quantiles(summary: SiteFit, quantiles: Sequence[float]) -> FitPart:
    part = summary.fit
    matches = (np.flatnonzero(np.abs(part.quantiles - quantile) < 1e-12) for quantile in quantiles)
    found = [int(match[0]) if len(match) else None for match in matches]
    if found == list(range(len(part.quantiles))):
        return part
    if None in found:
        raise SummaryError(
            f"The summary of site {summary.site!r} has quantiles {part.quantiles.tolist()}, not "
            f"{quantiles[found.index(None)]}. Ask for those, or have it summarize again."
        )
    fields = ("quantiles", "at_mean", "slopes", "errors", "sparsity", "sparsity_rows")
    return replace(part, **{field: getattr(part, field)[np.array(found)] for field in fields})


def _coding(own: Design, common: Design) -> tuple[Ints, Floats]:
    """The common terms of a site's columns, and the 0/1 matrix from its own terms to those."""
    held = np.flatnonzero(common.positions_in(own) != ABSENT)
    return held, np.equal.outer(own.positions_in(common), held).astype(float)


def _inconsistent(summary: SiteFit) -> SummaryError:
    return SummaryError(
        f"In the summary of site {summary.site!r} the fit and the moments do not agree. "
        "Ask for it to be written again."
    )


def _site(
    summary: SiteFit,
    part: FitPart,
    block: HeldCovariance,
    coding: Floats,
    sparsity: Floats,
    noise: float,
) -> AlignedSite:
    own = np.sqrt(np.diag(summary.covariance)[part.terms])
    if not own.all():
        raise _inconsistent(summary)
    # The site's terms in units of their own spread, so that no matrix depends on the user's units.
    across = summary.covariance[part.terms] / own[:, None]
    gram = across[:, part.terms] / own
    combinations = solve_definite(gram, across)
    combinations[:, part.terms] = np.diag(own)
    units = np.append(1.0, own) * (sparsity / part.sparsity)[:, None]
    covariances = part.covariances * units[:, :, None] * units[:, None]
    if not (np.einsum("qii->qi", covariances) > 0).all():
        raise _inconsistent(summary)
    return AlignedSite(
        name=summary.site,
        rows=summary.rows.used,
        block=block,
        mean=summary.mean @ coding,
        terms=tuple(Design(summary.columns).terms[j] for j in part.terms),
        units=own,
        correlation=gram,
        combinations=combinations @ coding,
        fits=np.column_stack([part.at_mean, part.slopes * own]),
        sparsity=sparsity,
        covariances=covariances,
        precisions=covariances[:, 1:, 1:],
        uncertainty=4 / part.sparsity_rows + 2 / _worth(part),
        noise=noise,
    )


def _worth(part: FitPart) -> Floats:
    """The rows behind each quantile's covariance. In a tail, the few beyond the fit decide it."""
    variance = part.quantiles * (1 - part.quantiles)
    worth: Floats = np.maximum(
        min(part.errors_rows, part.clusters or np.inf) * variance / (1 - 3 * variance), 1
    )
    return worth


def _with_weights(sites: list[AlignedSite], parts: Sequence[FitPart]) -> list[AlignedSite]:
    """A small site's covariance is too noisy to be inverted, and a weight must not follow its luck.

    So its shape is drawn to that under even noise, and its size to what the other sites suggest.
    """
    halves = [power(site.correlation, 0.5) for site in sites]
    white = [
        half @ site.covariances[:, 1:, 1:] @ half for half, site in zip(halves, sites, strict=True)
    ]
    sizes = np.array([np.einsum("qii->q", one) / one.shape[1] for one in white])
    usual = np.array([np.square(site.sparsity) / site.rows for site in sites])
    worth = np.array([_worth(part) for part in parts])
    steady = usual * np.exp(shrunk(np.log(sizes / usual), 2 / worth)[0])
    result = []
    for site, half, own, size, wanted, rows in zip(
        sites, halves, white, sizes, steady, worth, strict=True
    ):
        shape = steadied(own / size[:, None, None], 2 * len(half) * (len(half) + 1) / rows)
        precisions = half @ np.linalg.inv(shape) @ half / wanted[:, None, None]
        result.append(dataclasses.replace(site, precisions=precisions))
    return result


def _shrunk_sparsity(parts: Sequence[FitPart], rows: Sequence[int]) -> Floats:
    """The (sites, quantiles) sparsities, by empirical Bayes on the log scale.

    A sparsity is the site's spread, which rests on all its rows, times a shape, which rests on the
    few near the fit. Each is shrunk to the sites' mean as far as the sites agree on it. The result
    is the root of the posterior mean square, so that standardised errors have variance one.
    """
    near = np.array([part.sparsity_rows for part in parts])
    freedom = np.array([[max(n - len(p.terms) - 1, 1)] for p, n in zip(parts, rows, strict=True)])
    spread = np.log([[part.spread] for part in parts]) + 0 * near
    shape = np.log([part.sparsity for part in parts]) - spread
    spread_noise = np.broadcast_to(_SPREAD_NOISE / freedom, near.shape)
    shape_noise = np.maximum(_SPARSITY_NOISE / near - spread_noise, 0.3 / near)
    return _root_mean_square(spread, spread_noise) * _root_mean_square(shape, shape_noise)


def _root_mean_square(logarithms: Floats, noise: Floats) -> Floats:
    # The logarithm of an unbiased estimate is low by half its variance.
    mean, variance = shrunk(logarithms + noise / 2, noise)
    return np.exp(mean + variance)
