"""What the sites' differences mean for a combined model, each in proportion to its effect."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.special import fdtrc

from fedquantile.errors import quoted
from fedquantile.notes import Note, either, option
from fedquantile.quantile.diagnostics import lack_of_fit
from fedquantile.quantile.ensemble.align import SiteFit
from fedquantile.quantile.model import ModelState

_WARNING = "HeterogeneityWarning"
_MISFIT_LEVEL = 0.01  # over all quantiles together
_NOTABLE_MISFIT = 1.5  # times its degrees of freedom
_NOTABLE_SHIFT = 1.0  # in standard errors
_CORRELATION_GAP = 0.25  # by which a missing column may be taken wrongly


def misfit_notes(state: ModelState) -> Iterator[Note]:
    """Whether the sites share their slopes, and if not, which is at fault."""
    result = state.result
    if result.between_sites is not None:
        yield Note("The slopes are means over sites, and their errors allow for sites differing.")
        return
    table = lack_of_fit(result)
    level = _MISFIT_LEVEL / len(table)
    if not table.p_value.min() < level:
        return
    ratios = table.statistic / table.df
    q = int(ratios.argmax() if table.p_value.min() == 0 else table.p_value.argmin())
    site = max(result.sites, key=lambda one: one.misfit[q])
    assert site.misfit_without is not None
    df = table.df[q] - site.misfit_df
    rest = site.misfit_without[q] / max(df, 1)
    names = [one.name for one in result.sites if one.misfit_df]
    alone = len(names) > 2 and not fdtrc(df, result.misfit_error_df[q], rest) < level
    errors = result.coefficients.std_errors[:, 1:]
    shift = np.inf if site.shift is None else float(np.abs(site.shift / errors).max())
    if len(names) == 2:
        where = f"sites {quoted(names)} disagree"
    else:
        where = f"site {site.name!r} has {site.misfit[q] / table.statistic[q]:.0%} of it"
        where += ", and the others agree" if alone else ", the most"
    p = "p < 1e-12" if table.p_value[q] < 1e-12 else f"p = {table.p_value[q]:.1g}"
    at = f" at quantile {table['quantile'][q]}" * (state.family == "quantile")
    text = f"The sites do not share one set of slopes (lack of fit{at}: {p}; {where})"
    if max(shift, result.reweighting) < _NOTABLE_SHIFT and (alone or rest < _NOTABLE_MISFIT):
        yield Note(f"{text}, but without that site no slope moves by a standard error.")
        return
    yield Note(
        f"{text}. The intervals are for these sites together, and too narrow for the mean slope "
        f"over sites like them. See {either('heterogeneity()', 'the report')}, or use "
        f"{option('random_effects', True)}.",
        _WARNING,
    )


def moment_notes(state: ModelState) -> Iterator[Note]:
    """Whether the joined covariance may stand in badly for the columns that sites lack."""
    result = state.result
    unusual = [site for site in result.sites if site.moments.unusual.any()]
    lacking = [site for site in unusual if len(site.held) < len(result.varying)]
    if unusual and _worst_bias(state) > _NOTABLE_SHIFT / 2:
        text = (
            f"At site {quoted([site.name for site in lacking or unusual])} the columns' spreads or "
            "correlations are unlike the other sites'. The slopes assume that a missing column "
            "still depends on the others in the same way at every site: see "
            f"{either('moment_check()', 'the report')}."
        )
        yield Note(text, _WARNING)


def _worst_bias(state: ModelState) -> float:
    """In standard errors, if columns were correlated otherwise where they are missing."""
    result = state.result
    spread = np.sqrt(result.column_covariance.diagonal())
    correlations = result.column_covariance / np.outer(spread, spread)
    slopes, total = result.estimates[:, 1:] * spread, np.zeros(len(result.quantiles))
    rows = np.array([release.rows.used or 1 for release in state.releases])
    for site, share in zip(result.sites, rows / rows.sum(), strict=True):
        lacks = np.delete(np.arange(len(spread)), site.held)
        squares = (slopes[:, lacks] @ correlations[lacks][:, lacks] * slopes[:, lacks]).sum(axis=1)
        total += _CORRELATION_GAP * share * np.sqrt(np.maximum(squares, 0))
    return float((total / (result.coefficients.std_errors[:, 1:] * spread).min(axis=1)).max())


def doubt(state: ModelState, summaries: Sequence[SiteFit]) -> str:
    """Why the pooled fit may differ from one round's; empty if it is unlikely to."""
    result = state.result
    if hidden := dict.fromkeys(name for one in summaries for name in one.part.adjusted):
        return f"some sites have too few people in part of {quoted(hidden)} to release its slopes"
    if result.refusal or len({site.held.tobytes() for site in result.sites}) == len(result.sites):
        return ""
    rows = np.array([one.rows.units for one in summaries])
    tail = 0.5 - np.abs(result.quantiles - 0.5).max()
    # A small fit's bias does not average away, while the standard errors fall with the sites.
    needed = max(5.0, len(rows) / 2, (len(result.terms) + 1) * len(rows) ** 0.5 / 2)
    # A heavy person draws it towards itself, so sampling weights make that bias larger.
    needed *= 3 if any(one.fit.weighted for one in summaries) else 1
    if rows @ rows / rows.sum() * tail < needed:
        return "the sites are too small for their own fits to be unbiased"
    if result.reweighting > _NOTABLE_SHIFT:
        return (
            "the sites differ so much that their weights alone move a slope by "
            f"{result.reweighting:.1f} standard errors"
        )
    return ""


def advice(state: ModelState, summaries: Sequence[SiteFit]) -> Iterator[Note]:
    """One line on whether further exchanges are worth their while."""
    if state.result.refusal or state.result.between_sites is not None or state.weights != "optimal":
        return
    if reason := doubt(state, summaries):
        yield Note(
            f"Sealed totals are advised ({by_totals()}), because {reason}.", "InferenceWarning"
        )
    elif len(summaries) > 1 and not state.censored:
        yield Note("One round is enough: the pooled fit is unlikely to differ materially.")


def by_totals() -> str:
    """How to get the sealed totals."""
    return either(
        "fit(X, y, sites=) with method='auto', or the commands combine and answer",
        "combine, then answer",
    )
