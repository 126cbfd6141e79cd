"""The receiver's step: from aligned sites to the model at every quantile, with its covariance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.errors import NotIdentifiedError, quoted
from fedquantile.linear import correlation, inverse, symmetric
from fedquantile.notes import option
from fedquantile.quantile.ensemble import estimate as ensemble
from fedquantile.quantile.ensemble import heterogeneity, misfit
from fedquantile.quantile.ensemble.align import Aligned
from fedquantile.quantile.ensemble.differences import Restored, median_weights, restore
from fedquantile.quantile.ensemble.estimate import Estimate, Evidence
from fedquantile.quantile.ensemble.heterogeneity import RandomSlopes
from fedquantile.quantile.ensemble.misfit import Misfit, Weighting
from fedquantile.quantile.ensemble.projection import Anchor, Projection, anchor, marginal_shift
from fedquantile.quantile.inference import score_covariance
from fedquantile.quantile.joint import JointCovariance, linked_quantiles
from fedquantile.quantile.model import Result, SiteResult

_MOST_PAIRS = 12
_WHAT_REMAINS = "Each site's own model is identified: see predict(X, site=) and site_slopes()."


class Options(NamedTuple):
    """The user's choices. Matrices are for the standardised terms."""

    covariance: Floats | None = None
    independent: bool = False
    weights: Sequence[Floats] | None = None
    random_effects: bool = False


class _AtQuantile(NamedTuple):
    estimate: Estimate
    misfit: Misfit
    parts: Floats  # of the misfit, by site
    shifts: list[Floats | None]
    random: RandomSlopes | None
    pooled: Weighting | None
    moved: Floats  # the slopes less those under inverse covariances

    def influence(self, m: int) -> Floats:
        """Of site m's errors on the slopes."""
        plain, pooled = self.estimate.influence[m], self.pooled
        return plain if pooled is None else pooled.stretch @ plain * pooled.widening[m]


class _Combined(NamedTuple):
    """The slopes' covariances are before and after their differences are `restored`."""

    fits: list[_AtQuantile]
    wanted: Ints
    before: Floats
    restored: Restored | None
    covariances: Floats


def combine(aligned: Aligned, options: Options) -> Result:
    """The one-shot weighted ensemble with its inference and diagnostics. It raises no warning."""
    quantiles = aligned.quantiles.tolist()
    try:
        projection = Projection(aligned.sites, len(aligned.varying), options.covariance)
        fits = [_at_quantile(projection, q, tau, options) for q, tau in enumerate(quantiles)]
        return _result(aligned, projection, fits, options)
    except np.linalg.LinAlgError:
        raise NotIdentifiedError(
            "The summaries do not determine the slopes: the columns are too nearly collinear, or "
            "the sites' covariances contradict each other. Remove a column that others nearly "
            "determine, check the units, or supply "
            f"{option('covariance')}."
        ) from None


def _at_quantile(projection: Projection, q: int, quantile: float, options: Options) -> _AtQuantile:
    slopes = [site.fits[q, 1:] for site in projection.sites]
    evidence = Evidence(slopes, [site.precisions[q] for site in projection.sites])
    estimate = ensemble.optimal(projection, evidence)
    found, best = misfit.misfit_of(projection, evidence, estimate), estimate.slopes
    p_value = misfit.misfit_p_value(projection, q, found.statistic)
    random = pooled = None
    if options.random_effects:
        random = heterogeneity.random_slopes(projection, q, best)
    if options.weights is not None:
        estimate = ensemble.weighted(projection, Evidence(slopes, options.weights))
    elif random is not None:
        weights = heterogeneity.widened(
            projection, [inverse(one) for one in evidence.weights], random.variances
        )
        estimate = ensemble.optimal(projection, Evidence(slopes, weights))
    elif pooled := misfit.as_pooled(projection, q, quantile, evidence, p_value):
        estimate = ensemble.optimal(projection, Evidence(slopes, pooled.weights))
    shifts = [heterogeneity.shift_without(projection, b, estimate, m) for m, b in enumerate(slopes)]
    return _AtQuantile(estimate, found, found.parts, shifts, random, pooled, estimate.slopes - best)


def _result(
    aligned: Aligned, projection: Projection, fits: list[_AtQuantile], options: Options
) -> Result:
    sites, unit, base = aligned.sites, aligned.spread, anchor(projection)
    at_means = base.shares @ np.array([site.fits[:, 0] for site in sites])
    planes = np.column_stack([at_means, [fit.estimate.slopes for fit in fits]])
    # From (mean quantile, slopes) to (intercept, slopes).
    shift = np.eye(projection.size + 1)
    shift[0, 1:] = -base.centre
    quantiles, wanted = aligned.quantiles, aligned.wanted
    linked = linked_quantiles(quantiles[wanted])
    needed = np.union1d(wanted[linked], np.flatnonzero(median_weights(quantiles)))
    joint = JointCovariance(len(fits), len(shift), needed)
    linkage = correlation(score_covariance(quantiles))
    df, noise = _add_covariance(joint, projection, fits, base, shift, linkage)
    refused, restored = _refusal(aligned, projection, options.independent), None
    combined = _Combined(fits, wanted, joint.blocks[:, 1:, 1:], None, joint.blocks[:, 1:, 1:])
    if refused is None:
        estimates = [fit.estimate for fit in fits]
        restored = restore(projection, quantiles, estimates, planes, joint, base.shares)
    if restored is not None:
        planes = restored.fits
        combined = combined._replace(restored=restored, covariances=joint.blocks[:, 1:, 1:])
    errors = np.sqrt(np.einsum("qii->qi", combined.covariances))[wanted]
    fits = [fits[q] for q in wanted]
    joint.keep(wanted, linked)
    shift /= np.append(1.0, unit)[:, None]
    joint.transform(np.tile(shift, (len(fits), 1, 1)))
    dispensable = heterogeneity.dispensable(projection)
    between = [fit.random.variances for fit in fits if fit.random]
    reweighted = options.weights is None and not between
    return Result(
        quantiles=quantiles[wanted],
        columns=aligned.columns,
        varying=aligned.varying,
        estimates=planes[wanted] @ shift.T,
        covariance=joint.among_linked,
        blocks=joint.blocks_beyond,
        df=df[wanted],
        noise=noise[wanted],
        marginal=marginal_shift(projection, base, planes[:, 1:], quantiles)[wanted],
        errors=_errors(aligned, projection, options, fits),
        refusal=refused,
        unseen_pairs=_unseen_pairs(aligned, projection),
        intercept_identified=base.identified,
        column_mean=base.column_mean * unit,
        column_covariance=symmetric(projection.covariance) * np.outer(unit, unit),
        misfit_df=misfit.misfit_df(projection),
        misfit_error_df=misfit.misfit_error_df(projection)[wanted],
        between_sites=np.sqrt(between) / unit if between else None,
        reweighting=float(np.abs([fit.moved for fit in fits] / errors).max()) * reweighted,
        survived=None if restored is None else restored.survived,
        restored=restored is not None and restored.slopes,
        sites=tuple(
            _site_result(projection, m, combined, base, unit, bool(dispensable[m]))
            for m in range(len(sites))
        ),
    )


def _add_covariance(
    joint: JointCovariance,
    projection: Projection,
    fits: list[_AtQuantile],
    base: Anchor,
    shift: Floats,
    linkage: Floats,
) -> tuple[Floats, Floats]:
    """Add that of the mean quantiles and slopes, whose correlation over quantiles is `linkage`.

    Returns each coefficient's degrees of freedom after the `shift`, and its share of secret noise.

    It is the sandwich Σ PₘVₘPₘᵀ, plus the terms for Σ̂, imputed means and random slopes.
    Satterthwaite's degrees of freedom allow for the error in each Vₘ.
    """
    count, width = len(fits), projection.size + 1
    noise, secret = np.zeros((2, count, width))

    def variances(blocks: Floats) -> Floats:
        return np.asarray((shift @ blocks * shift).sum(axis=2))

    for m, site in enumerate(projection.sites):
        influence = np.zeros((count, width, site.fits.shape[1]))
        influence[:, 0, 0] = base.shares[m]
        influence[:, 1:, 1:] = [fit.influence(m) for fit in fits]
        loadings = influence @ site.roots
        part = joint.add(loadings, loadings, linkage)
        secret += site.noise * variances(part)
        noise += np.square(variances(part)) * site.uncertainty[:, None]
    slopes = np.array([fit.estimate.slopes for fit in fits])
    joint.add_to_first(slopes @ base.mean_covariance @ slopes.T)
    if errors := [fit.estimate.error for fit in fits if fit.estimate.error]:
        gradients, solved = np.reshape(errors, (count, 2, width - 1, -1)).swapaxes(0, 1)
        joint.add(_of_slopes(gradients), _of_slopes(solved))
    df = 2 * np.square(variances(joint.blocks)) / noise
    if fits[0].random is not None:
        _add_random_part(joint, projection, fits, base)
        df = np.minimum(df, np.maximum(_sites_behind(projection, base) - 1, 1))
    return np.asarray(df), secret / variances(joint.blocks)


def _of_slopes(loadings: Floats) -> Floats:
    """With none for the mean quantile."""
    return np.pad(loadings, ((0, 0), (1, 0), (0, 0)))


def _add_random_part(
    joint: JointCovariance, projection: Projection, fits: list[_AtQuantile], base: Anchor
) -> None:
    """What slopes and intercepts that vary over sites add to the covariance."""
    random = [fit.random for fit in fits if fit.random]
    # For each slope, a root of its covariance across quantiles, correlated as the sites' gaps are.
    gaps = np.array([one.gaps for one in random]).transpose(2, 0, 1)
    linked = np.array([correlation(one @ one.T) for one in gaps])
    values, vectors = np.linalg.eigh(linked)
    spreads = np.sqrt([one.variances for one in random]).T
    roots = spreads[:, :, None] * vectors * np.sqrt(np.maximum(values, 0))[:, None, :]
    roots = roots[:, :, -len(projection.sites) :]  # the rank of the gaps
    for m, design in enumerate(projection.designs):
        moved = np.array([fit.estimate.influence[m] @ design for fit in fits])
        loadings = _of_slopes(
            np.einsum("qij,jqk->qijk", moved, roots).reshape(*moved.shape[:2], -1)
        )
        joint.add(loadings, loadings)
    used = np.flatnonzero(base.shares)
    if len(used) > 1:
        sites = [projection.sites[m] for m in used.tolist()]
        slopes = np.array([fit.estimate.slopes for fit in fits])
        intercepts = np.array([site.fits[:, 0] for site in sites]) - base.means[used] @ slopes.T
        observed = np.atleast_2d(np.cov(intercepts.T))
        noise = np.mean([site.covariances[:, 0, 0] for site in sites], axis=0)
        spread = np.sqrt(np.maximum(np.diag(observed) - noise, 0) * (base.shares @ base.shares))
        joint.add_to_first(correlation(observed) * np.outer(spread, spread))


def _sites_behind(projection: Projection, base: Anchor) -> Floats:
    """How many sites stand behind the intercept and each slope."""
    counts = np.zeros(projection.size)
    for site in projection.sites:
        counts[site.held] += np.diag(site.block.covariance) > 0
    return np.append(np.count_nonzero(base.shares), counts)


def _site_result(
    projection: Projection,
    m: int,
    combined: _Combined,
    base: Anchor,
    unit: Floats,
    dispensable: bool,
) -> SiteResult:
    site, fits = projection.sites[m], combined.fits
    scale = unit[site.held]
    at_site = [fit.estimate.at_sites[m] for fit in fits]
    slopes = np.array([at.values for at in at_site])
    if (restored := combined.restored) is not None:
        before, after = np.array([fit.estimate.slopes for fit in fits]), restored.fits[:, 1:]
        middle = restored.centre @ before
        slopes += (middle + restored.kappas[m] * (after - middle) - before) @ projection.maps[m].T
    covariances = combined.covariances if len(scale) == len(unit) else combined.before
    variances = [
        at.own + (at.map @ covariance * at.map).sum(axis=1)
        for at, covariance in zip(at_site, covariances, strict=True)
    ]
    own, errors = site.own_slopes
    spreads = np.sqrt(np.einsum("qii->qi", site.covariances))
    wanted = combined.wanted
    fits = [fits[q] for q in wanted]
    shifts = [fit.shifts[m] for fit in fits]
    identified = dispensable and all(shift is not None for shift in shifts)
    return SiteResult(
        name=site.name,
        held=site.held,
        moments=heterogeneity.compare_moments(site, projection, base.column_mean, unit),
        at_mean=site.fits[wanted, 0],
        at_mean_errors=spreads[wanted, 0],
        slopes=slopes[wanted] / scale,
        errors=np.sqrt(np.maximum(variances, 0))[wanted] / scale,
        own_slopes=own[wanted] / scale,
        own_errors=errors[wanted] / scale,
        misfit=np.array([fit.parts[m] for fit in fits]),
        misfit_without=np.maximum([fit.misfit.statistic - fit.misfit.falls[m] for fit in fits], 0),
        misfit_df=len(site.combinations),
        shift=np.array(shifts) / unit if identified else None,
    )


def _errors(
    aligned: Aligned, projection: Projection, options: Options, fits: list[_AtQuantile]
) -> str:
    parts = ["sandwich with stabilised kernel densities"]
    parts += aligned.sampling
    if projection.uncertain:
        parts.append("delta method for the estimated column covariance")
    if any(fit.pooled for fit in fits):
        parts.append("widened for the sites' misfit")
    if options.random_effects:
        parts.append("random slopes across sites")
    return "; ".join(parts)


def _refusal(aligned: Aligned, projection: Projection, independent: bool) -> str | None:
    """The reason that the full coefficients are not identified, or None if they are."""
    names = aligned.terms
    if len(projection.relations):
        involved = np.flatnonzero(np.abs(projection.relations).max(axis=0) > 1e-4)
        return (
            f"The terms {quoted([names[j] for j in involved], 20)} are collinear within every site "
            "that holds them all, or so nearly that noise hides the difference. So their "
            "coefficients are not identified. Remove "
            f"{len(projection.relations)} of them, or merge levels. {_WHAT_REMAINS}"
        )
    if projection.unseen.any() and not independent:
        pairs = pairs_in_words(_unseen_pairs(aligned, projection))
        return (
            f"No site holds these pairs together, with both varying: {pairs}. Their covariance is "
            "unknown, so the coefficients on all columns are not identified. "
            f"Supply {option('covariance')}, or declare "
            f"{option('conditional_independence', True)} if each pair is unrelated given the "
            f"other columns. {_WHAT_REMAINS}"
        )
    return None


def _unseen_pairs(aligned: Aligned, projection: Projection) -> tuple[tuple[str, str], ...]:
    """The pairs of terms that no site sees together."""
    names = aligned.terms
    return tuple((names[j], names[k]) for j, k in np.argwhere(np.triu(projection.unseen)))


def pairs_in_words(pairs: Sequence[tuple[str, str]]) -> str:
    text = ", ".join(f"({quoted(pair)})" for pair in pairs[:_MOST_PAIRS])
    return text + (f" and {len(pairs) - _MOST_PAIRS} more" if len(pairs) > _MOST_PAIRS else "")
