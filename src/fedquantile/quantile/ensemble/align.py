"""Summaries in common terms: which linear combinations of the slopes each site has estimated."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace
from scipy.linalg import block_diag

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.messages.moments import Moments
from fedquantile.disclosure.messages.quantile import QuantilePart
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.screen import RowCounts
from fedquantile.errors import SummaryError
from fedquantile.quantile.ensemble.covariance import (
    HeldCovariance,
    standardised,
    within_site_variances,
)
from fedquantile.quantile.ensemble.shrinkage import shrunk_sparsity
from fedquantile.quantile.ensemble.smoothing import smoothed_score_covariance
from fedquantile.quantile.linear import inverse, solve_definite, symmetric, whitener
from fedquantile.study.column import Column
from fedquantile.study.names import column_key
from fedquantile.study.study import Study
from fedquantile.tables.design import ABSENT, Design, union_columns
from fedquantile.tables.imputation import COMPLETIONS


class SiteFit(NamedTuple):
    """A site's fit of one model. Its `columns` are the model's terms."""

    site: str
    rows: RowCounts
    policy: Policy
    columns: tuple[Column, ...]
    moments: Moments
    quantile: QuantilePart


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
    bread: Floats  # (quantiles, 1 + slopes, 1 + slopes)
    kernel: Floats | None  # Powell's matrices, whose inverses `bread` stabilises
    scores: Floats  # stacked over quantiles, or one row's moments, which `bridge` multiplies
    bridge: Floats | None
    uncertainty: Floats  # the variance of the logarithm of the site's estimated variance
    inflation: Floats  # the factor by which imputation widens each of the `fits`' standard errors

    @property
    def held(self) -> Ints:
        return self.block.held

    def meat(self, p: int, q: int) -> Floats:
        """The covariance of the summed scores at two quantiles."""
        if self.bridge is not None:
            return np.asarray(self.bridge[p, q] * self.scores)
        size = self.fits.shape[1]
        return self.scores[p * size : (p + 1) * size, q * size : (q + 1) * size]

    @cached_property
    def covariances(self) -> Floats:
        """That of each of the `fits`."""
        return np.array([self._sandwich(bread, q) for q, bread in enumerate(self.bread)])

    @cached_property
    def own_slopes(self) -> tuple[Floats, Floats]:
        """Of the held terms, with errors that are infinite unless it estimates the term alone."""
        involved = np.abs(self.combinations) > 1e-8
        rows, places = np.nonzero(involved & (involved.sum(axis=1) == 1)[:, None])
        factor, shape = self.combinations[rows, places], (len(self.fits), len(self.held))
        slopes, errors = np.zeros(shape), np.full(shape, np.inf)
        slopes[:, places] = self.fits[:, 1 + rows] / factor
        errors[:, places] = np.sqrt(np.einsum("qii->qi", self.covariances))[:, 1 + rows] / abs(
            factor
        )
        return slopes, errors

    def kernel_covariance(self, q: int) -> Floats:
        """The same by Powell's sandwich: noisier, but it assumes less."""
        return self._sandwich(self.bread[q] if self.kernel is None else inverse(self.kernel[q]), q)

    def variance_at_mean(self, multipliers: Floats) -> float:
        """That of a combination over quantiles of the fits at the mean."""
        rows = (multipliers * self.inflation[:, 0])[:, None] * self.bread[:, 0]
        if self.bridge is None:
            return float(rows.ravel() @ self.scores @ rows.ravel())
        return float(np.vdot(rows @ self.scores @ rows.T, self.bridge))

    def _sandwich(self, bread: Floats, q: int) -> Floats:
        bread = self.inflation[q][:, None] * bread
        return symmetric(bread @ self.meat(q, q) @ bread.T)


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
    *,
    further: bool = True,
) -> Aligned:
    """Express summaries that have a quantile part in the terms of `columns`.

    With `further`, if sites lack columns, any other quantiles that all have follow those asked
    for. They help to restore the differences between quantiles.
    """
    design = Design(columns, reference=True)
    size = len(design.terms)
    by_columns = {own: _coding(Design(own), design) for own in {one.columns for one in summaries}}
    codings, wanted = [by_columns[one.columns] for one in summaries], np.arange(len(quantiles))
    if further and any(len(held) < size for held, _ in codings):
        lists = (set(one.quantile.quantiles.tolist()) for one in summaries)
        shared = sorted(set.intersection(*lists))
        quantiles = [
            *quantiles,
            *(q for q in shared if np.abs(np.subtract(quantiles, q)).min() > 1e-12),
        ]
    parts = [_at_quantiles(summary, quantiles) for summary in summaries]
    blocks = [
        HeldCovariance(
            held, coding.T @ _covariance(summary) @ coding, max(part.independent_rows - 1, 1)
        )
        for summary, part, (held, coding) in zip(summaries, parts, codings, strict=True)
    ]
    spread = np.sqrt(within_site_variances(blocks, size))
    sparsities = shrunk_sparsity(parts, [summary.rows.used for summary in summaries])
    sites = []
    for m, (summary, (held, coding)) in enumerate(zip(summaries, codings, strict=True)):
        kept = spread[held] > 0
        scaled = coding[:, kept] / spread[held[kept]]
        try:
            sites.append(
                _site(summary, parts[m], standardised(blocks[m], spread), scaled, sparsities[m])
            )
        except np.linalg.LinAlgError:
            raise _inconsistent(summary) from None
    varying = np.flatnonzero(spread)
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


def position_of(quantile: float, part: QuantilePart) -> int | None:
    """Where a part has this quantile, up to rounding."""
    matches = np.flatnonzero(np.abs(part.quantiles - quantile) < 1e-12)
    return int(matches[0]) if len(matches) else None


def _at_quantiles(summary: SiteFit, quantiles: Sequence[float]) -> QuantilePart:
    part = summary.quantile
    found = [position_of(quantile, part) for quantile in quantiles]
    if found == list(range(len(part.quantiles))):
        return part
    if None in found:
        raise SummaryError(
            f"The summary of site {summary.site!r} has quantiles {part.quantiles.tolist()}, not "
            f"{quantiles[found.index(None)]}. Ask for those, or have it summarize again."
        )
    order, size = np.array(found), len(part.terms) + 1
    stacked = (order[:, None] * size + np.arange(size)).ravel()
    fields = ["quantiles", "at_mean", "slopes", "sparsity", "sparsity_rows", "spread", "tied"]
    fields += ["kernel_trust"] + ["kernel"] * (part.kernel is not None)
    fields += ["imputation"] * (part.imputation is not UNSET)
    return replace(
        part,
        follow_up=UNSET,
        scores=None if part.scores is None else part.scores[np.ix_(stacked, stacked)],
        **{field: getattr(part, field)[order] for field in fields},
    )


def _coding(own: Design, common: Design) -> tuple[Ints, Floats]:
    """The common terms of a site's columns, and the 0/1 matrix from its own terms to those."""
    held = np.flatnonzero(common.positions_in(own) != ABSENT)
    return held, np.equal.outer(own.positions_in(common), held).astype(float)


def _covariance(summary: SiteFit) -> Floats:
    if summary.moments.covariance is None:
        raise _inconsistent(summary)
    return summary.moments.covariance


def _inconsistent(summary: SiteFit) -> SummaryError:
    return SummaryError(
        f"In the summary of site {summary.site!r} the fit and the moments do not agree. "
        "Ask for it to be written again."
    )


def _site(
    summary: SiteFit, part: QuantilePart, block: HeldCovariance, coding: Floats, sparsity: Floats
) -> AlignedSite:
    covariance = _covariance(summary)
    own = np.sqrt(np.diag(covariance)[part.terms])
    if not own.all():
        raise _inconsistent(summary)
    # The site's terms in units of their own spread, so that no matrix depends on the user's units.
    across = covariance[part.terms] / own[:, None]
    gram = across[:, part.terms] / own
    combinations = solve_definite(gram, across)
    combinations[:, part.terms] = np.diag(own)
    moments = block_diag(1.0, gram) if len(own) else np.eye(1)
    units = np.append(1.0, own)
    density = moments if part.density is None else part.density / np.outer(units, units)
    kernel = density if part.kernel is None else part.kernel / np.outer(units, units)
    blended = density + part.kernel_trust[:, None, None] * (kernel - density)
    stacked = np.tile(units, len(part.quantiles))
    independent, names = part.scores is None, Design(summary.columns).terms
    site = AlignedSite(
        name=summary.site,
        rows=summary.rows.used,
        block=block,
        mean=summary.moments.mean @ coding,
        terms=tuple(names[j] for j in part.terms),
        units=own,
        correlation=gram,
        combinations=combinations @ coding,
        fits=np.column_stack([part.at_mean, part.slopes * own]),
        sparsity=sparsity,
        bread=sparsity[:, None, None] * np.array([inverse(one) for one in blended]),
        kernel=None if part.kernel is None else kernel / sparsity[:, None, None],
        scores=(
            moments / summary.rows.used
            if part.scores is None
            else part.scores / np.outer(stacked, stacked)
        ),
        bridge=smoothed_score_covariance(part.quantiles, part.smoothing or 0)
        if independent
        else None,
        uncertainty=4 / part.sparsity_rows + (2 / (part.clusters - 1) if part.clusters else 0),
        inflation=np.ones((len(blended), len(units))),
    )
    meats = [] if independent else [site.meat(q, q) for q in range(len(blended))]
    for matrix in (density, *meats, *([] if part.kernel is None else kernel)):
        whitener(matrix)  # refuses a singular one here, where the site can be named
    if part.imputation is UNSET:
        return site
    ratios = part.imputation * np.square(units) / np.einsum("qii->qi", site.covariances)
    noise = 2 / (COMPLETIONS - 1) * np.square(ratios / (1 + ratios)).mean(axis=1)
    return dataclasses.replace(
        site, inflation=np.sqrt(1 + ratios), uncertainty=site.uncertainty + noise
    )
