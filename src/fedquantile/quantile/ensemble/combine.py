"""The receiver's step: from aligned sites to the model at every quantile, with its covariance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag

from fedquantile.arrays import Floats
from fedquantile.errors import NotIdentifiedError
from fedquantile.quantile.ensemble import estimate as ensemble
from fedquantile.quantile.ensemble import heterogeneity
from fedquantile.quantile.ensemble.align import Aligned, AlignedSite
from fedquantile.quantile.ensemble.estimate import Estimate, Evidence
from fedquantile.quantile.ensemble.heterogeneity import RandomSlopes
from fedquantile.quantile.ensemble.identification import refusal, unseen_pairs
from fedquantile.quantile.ensemble.intercept import Anchor, anchor
from fedquantile.quantile.ensemble.projection import Projection
from fedquantile.quantile.linear import correlation, inverse, symmetric
from fedquantile.quantile.model import Result, SiteResult


class Options(NamedTuple):
    """The user's choices. Matrices are for the standardised terms."""

    covariance: Floats | None = None
    independent: bool = False
    weights: Sequence[Floats] | None = None
    random_effects: bool = False


class _AtQuantile(NamedTuple):
    estimate: Estimate
    misfit: Floats
    shifts: list[Floats | None]
    random: RandomSlopes | None


def combine(aligned: Aligned, quantiles: Sequence[float], options: Options) -> Result:
    """The one-shot weighted ensemble with its inference and diagnostics. It raises no warning."""
    try:
        projection = Projection(aligned.sites, len(aligned.varying), options.covariance)
        fits = [_at_quantile(projection, q, options) for q in range(len(quantiles))]
        return _result(aligned, np.array(quantiles), projection, fits, options)
    except np.linalg.LinAlgError:
        raise NotIdentifiedError(
            "The summaries do not determine the slopes: the columns are too nearly collinear, or "
            "the sites' covariances contradict each other. Remove a column that others nearly "
            "determine, check the units, or supply covariance=."
        ) from None


def _at_quantile(projection: Projection, q: int, options: Options) -> _AtQuantile:
    slopes = [site.fits[q, 1:] for site in projection.sites]
    covariances = [site.covariance(q)[1:, 1:] for site in projection.sites]
    evidence = Evidence(slopes, [inverse(one) for one in covariances])
    estimate = ensemble.optimal(projection, evidence)
    misfit, random = estimate.misfit, None
    if any(site.kernel is not None for site in projection.sites):
        # Where the linear model is only an approximation, the test needs the full sandwich.
        weights = [inverse(site.kernel_covariance(q)[1:, 1:]) for site in projection.sites]
        misfit = ensemble.misfit_under(projection, evidence, estimate, weights)
    if options.random_effects:
        random = heterogeneity.random_slopes(projection, slopes, covariances)
    if options.weights is not None:
        evidence = Evidence(slopes, options.weights)
        estimate = ensemble.weighted(projection, evidence)
    elif random is not None:
        weights = heterogeneity.widened(projection, covariances, random.variances)
        evidence = Evidence(slopes, weights)
        estimate = ensemble.optimal(projection, evidence)
    shifts = [
        heterogeneity.shift_without(projection, evidence, estimate, m) for m in range(len(slopes))
    ]
    return _AtQuantile(estimate, misfit, shifts, random)


def _result(
    aligned: Aligned,
    quantiles: Floats,
    projection: Projection,
    fits: list[_AtQuantile],
    options: Options,
) -> Result:
    sites, unit, base = aligned.sites, aligned.spread, anchor(projection)
    slopes = np.array([fit.estimate.slopes for fit in fits])
    at_means = base.shares @ np.array([site.fits[:, 0] for site in sites])
    covariance, df = _covariance(projection, fits, base)
    width = projection.size + 1
    blocks = [covariance[j + 1 : j + width, j + 1 : j + width] for j in range(0, df.size, width)]
    units = np.append(1.0, unit)
    stacked = np.tile(units, len(fits))
    counts = np.array([len(site.combinations) for site in sites])
    noise = np.square(counts / counts.sum()) @ np.array([site.uncertainty for site in sites])
    dispensable = heterogeneity.dispensable(projection)
    between = [fit.random.variances for fit in fits if fit.random]
    return Result(
        quantiles=quantiles,
        columns=aligned.columns,
        varying=aligned.varying,
        estimates=np.column_stack([at_means - slopes @ base.centre, slopes]) / units,
        covariance=covariance / np.outer(stacked, stacked),
        df=df,
        errors=_errors(aligned, projection, options),
        refusal=refusal(aligned, projection, options.independent),
        unseen_pairs=unseen_pairs(aligned, projection),
        intercept_identified=base.identified,
        column_mean=base.column_mean * unit,
        column_covariance=symmetric(projection.covariance) * np.outer(unit, unit),
        misfit_df=max(int(counts.sum()) - projection.size + len(projection.relations), 0),
        misfit_error_df=2 / noise,
        between_sites=np.sqrt(between) / unit if between else None,
        sites=tuple(
            _site_result(projection, m, fits, blocks, base, unit, bool(dispensable[m]))
            for m in range(len(sites))
        ),
    )


def _covariance(
    projection: Projection, fits: list[_AtQuantile], base: Anchor
) -> tuple[Floats, Floats]:
    """The covariance of all quantiles' intercepts and slopes, and their degrees of freedom.

    It is the sandwich Σ PₘVₘPₘᵀ, plus the terms for Σ̂, imputed means and random slopes.
    Satterthwaite's degrees of freedom allow for the error in each Vₘ.
    """
    count, width = len(fits), projection.size + 1
    # From (mean quantile, slopes) to (intercept, slopes).
    shift = np.eye(width)
    shift[0, 1:] = -base.centre
    total, noise = np.zeros((count * width,) * 2), np.zeros(count * width)
    for m, site in enumerate(projection.sites):
        influence = np.zeros((count, width, site.fits.shape[1]))
        influence[:, 0, 0] = base.shares[m]
        influence[:, :, 1:] = shift[:, 1:] @ np.array([f.estimate.influence[m] for f in fits])
        part = _sandwich(site, influence * site.inflation[:, None] @ site.bread)
        total += part
        noise += np.square(part.diagonal()) * np.repeat(site.uncertainty, width)
    slopes = np.array([fit.estimate.slopes for fit in fits])
    total[::width, ::width] += slopes @ base.mean_covariance @ slopes.T
    errors = [fit.estimate.error for fit in fits if fit.estimate.error]
    if errors:
        gradients = np.vstack([shift[:, 1:] @ e.gradients.reshape(width - 1, -1) for e in errors])
        solved = np.vstack([shift[:, 1:] @ e.solved.reshape(width - 1, -1) for e in errors])
        total += gradients @ solved.T
    df = (2 * np.square(total.diagonal()) / noise).reshape(count, width)
    if fits[0].random is not None:
        total += _random_part(projection, fits, base)
        df = np.minimum(df, np.maximum(_sites_behind(projection, base) - 1, 1))
    return symmetric(total), df


def _sandwich(site: AlignedSite, influence: Floats) -> Floats:
    if site.bridge is None:
        apart = block_diag(*influence)
        return np.asarray(apart @ site.scores @ apart.T)
    count, width, size = influence.shape
    stacked = influence.reshape(-1, size)
    products = (stacked @ site.scores @ stacked.T).reshape(count, width, count, width)
    return np.asarray(products * site.bridge[:, None, :, None]).reshape(len(stacked), -1)


def _random_part(projection: Projection, fits: list[_AtQuantile], base: Anchor) -> Floats:
    """What slopes and intercepts that vary over sites add to the covariance."""
    random = [fit.random for fit in fits if fit.random]
    count, width = len(fits), projection.size + 1
    # For each slope, a root of its covariance across quantiles, correlated as the sites' pulls are.
    pulls = np.array([one.pulls for one in random]).transpose(2, 0, 1)
    linked = np.array([correlation(one @ one.T) for one in pulls])
    values, vectors = np.linalg.eigh(linked)
    spreads = np.sqrt([one.variances for one in random]).T
    roots = spreads[:, :, None] * vectors * np.sqrt(np.maximum(values, 0))[:, None, :]
    total = np.zeros((count * width,) * 2)
    for m, design in enumerate(projection.designs):
        moved = np.array([fit.estimate.influence[m] @ design for fit in fits])
        moved = np.concatenate([-(base.centre @ moved)[:, None], moved], axis=1)
        loadings = np.einsum("qij,jqk->qijk", moved, roots).reshape(count * width, -1)
        total += loadings @ loadings.T
    used = np.flatnonzero(base.shares)
    if len(used) > 1:
        sites = [projection.sites[m] for m in used.tolist()]
        slopes = np.array([fit.estimate.slopes for fit in fits])
        intercepts = np.array([site.fits[:, 0] for site in sites]) - base.means[used] @ slopes.T
        observed = np.atleast_2d(np.cov(intercepts.T))
        noise = np.mean([[s.covariance(q)[0, 0] for q in range(count)] for s in sites], axis=0)
        spread = np.sqrt(np.maximum(np.diag(observed) - noise, 0) * (base.shares @ base.shares))
        total[::width, ::width] += correlation(observed) * np.outer(spread, spread)
    return total


def _sites_behind(projection: Projection, base: Anchor) -> Floats:
    """How many sites stand behind the intercept and each slope."""
    counts = np.zeros(projection.size)
    for site in projection.sites:
        counts[site.held] += np.diag(site.block.covariance) > 0
    return np.append(np.count_nonzero(base.shares), counts)


def _site_result(
    projection: Projection,
    m: int,
    fits: list[_AtQuantile],
    covariances: list[Floats],
    base: Anchor,
    unit: Floats,
    dispensable: bool,
) -> SiteResult:
    site = projection.sites[m]
    scale = unit[site.held]
    combined = [fit.estimate.at_sites[m] for fit in fits]
    variances = [
        at.own + (at.map @ covariance * at.map).sum(axis=1)
        for at, covariance in zip(combined, covariances, strict=True)
    ]
    # The site alone estimates a term's slope if one of its combinations is that term only.
    involved = np.abs(site.combinations) > 1e-8
    rows, places = np.nonzero(involved & (involved.sum(axis=1) == 1)[:, None])
    factor = site.combinations[rows, places]
    own, errors = np.zeros((len(fits), len(scale))), np.full((len(fits), len(scale)), np.inf)
    own[:, places] = site.fits[:, 1 + rows] / factor
    for q, row in enumerate(errors):
        row[places] = np.sqrt(np.diag(site.covariance(q))[1 + rows]) / np.abs(factor)
    shifts = [fit.shifts[m] for fit in fits]
    identified = dispensable and all(shift is not None for shift in shifts)
    return SiteResult(
        name=site.name,
        held=site.held,
        moments=heterogeneity.compare_moments(site, projection, base.column_mean, unit),
        at_mean=site.fits[:, 0],
        at_mean_errors=np.sqrt([site.covariance(q)[0, 0] for q in range(len(fits))]),
        slopes=np.array([at.values for at in combined]) / scale,
        errors=np.sqrt(np.maximum(variances, 0)) / scale,
        own_slopes=own / scale,
        own_errors=errors / scale,
        misfit=np.array([fit.misfit[m] for fit in fits]),
        misfit_df=len(site.combinations),
        shift=np.array(shifts) / unit if identified else None,
    )


def _errors(aligned: Aligned, projection: Projection, options: Options) -> str:
    parts = ["sandwich with stabilised kernel densities"]
    parts += aligned.sampling
    if projection.uncertain:
        parts.append("delta method for the estimated column covariance")
    if options.random_effects:
        parts.append("random slopes across sites")
    return "; ".join(parts)
