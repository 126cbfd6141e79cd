"""The receiver's step where follow-up differs: each quantile from the sites that reach it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Floats
from fedquantile.disclosure.messages.quantile import QuantilePart
from fedquantile.errors import NotIdentifiedError, quoted
from fedquantile.notes import Note, option
from fedquantile.quantile.censored.one_table import highest, listed
from fedquantile.quantile.diagnostics import estimates
from fedquantile.quantile.ensemble.align import SiteFit
from fedquantile.quantile.joint import linked_quantiles
from fedquantile.quantile.linear import correlation
from fedquantile.quantile.model import ModelState, Result, SiteResult

Ensemble = Callable[[Sequence[SiteFit], Sequence[float]], Result]

_BY_QUANTILE = ["at_mean", "at_mean_errors", "slopes", "errors", "own_slopes", "own_errors"]
_BY_QUANTILE += ["misfit", "misfit_without", "shift"]


def reaching_none(parts: Mapping[str, QuantilePart], quantiles: Sequence[float]) -> dict[str, str]:
    """The sites that reach no quantile, with the reason. One that no site reaches is refused."""
    reach = max(part.reach for part in parts.values())
    if beyond := [quantile for quantile in quantiles if quantile > reach]:
        fitted = sorted({q for part in parts.values() for q in part.quantiles.tolist()})
        remedy = f"These summaries serve for {listed(fitted)} ({option('quantile')})."
        raise NotIdentifiedError(
            f"No site's follow-up reaches quantile {listed(beyond)}. {highest(reach)} "
            + (remedy if fitted else "Have the sites summarize again for lower quantiles.")
        )
    return {
        site: f"Its follow-up does not reach quantile {min(quantiles):g}."
        for site, part in parts.items()
        if part.reach < min(quantiles)
    }


def where_reached(
    ensemble: Ensemble, summaries: Sequence[SiteFit], quantiles: Sequence[float]
) -> Result:
    """The ensemble at each quantile of the sites that reach it. Every site reaches the lowest."""
    sites = {q: [one for one in summaries if _reach(one) >= q] for q in sorted(quantiles)}
    # Each set of sites is also fitted at the lower quantiles, for the covariance with those.
    tops = {len(reaching): top for top, reaching in sites.items()}.values()
    if len(tops) == 1:
        return ensemble(summaries, quantiles)
    results = [ensemble(sites[top], [q for q in sites if q <= top]) for top in tops]
    first = results[0]
    for result in results[1:]:
        if lacking := [term for term in first.terms if term not in result.terms]:
            raise NotIdentifiedError(
                f"Quantile {result.quantiles[-1]:g} is reached only at "
                f"{quoted(site.name for site in result.sites)}, where there is no slope for "
                f"{quoted(lacking)}. Leave out that quantile, or those columns."
            )
    places = [next((r, [*sites].index(q)) for r in results if q in r.quantiles) for q in quantiles]

    def each(field: str) -> Any:
        return np.array([getattr(result, field)[q] for result, q in places])

    taus = np.array(quantiles)
    linked, blocks = linked_quantiles(taus), None
    if len(linked) < len(taus):
        covariance = where_reached(ensemble, summaries, taus[linked].tolist()).covariance
        blocks = np.array([estimates(result).covariances[q] for result, q in places])
    else:
        width = first.estimates.shape[1]
        order = np.add.outer([q * width for _, q in places], np.arange(width)).ravel()
        covariance = _covariance(results)[np.ix_(order, order)]
    refusals = (f"At quantile {r.quantiles[-1]:g}: {r.refusal}" for r in results if r.refusal)
    return replace(
        first,
        quantiles=taus,
        estimates=each("estimates"),
        covariance=covariance,
        blocks=blocks,
        df=each("df"),
        errors=max((result.errors for result in results), key=len),
        refusal=first.refusal or next(refusals, None),
        unseen_pairs=results[-1].unseen_pairs,
        intercept_identified=all(result.intercept_identified for result in results),
        misfit_error_df=each("misfit_error_df"),
        between_sites=None if first.between_sites is None else each("between_sites"),
        reweighting=max(result.reweighting for result in results),
        survived=first.survived,
        restored=first.restored,
        sites=tuple(_site(site, places) for site in first.sites),
    )


def follow_up_notes(state: ModelState, summaries: Sequence[SiteFit]) -> Iterator[Note]:
    """What a fit of censored times assumes, and which sites it lacks at which quantiles."""
    if not state.censored:
        return
    for quantile in state.result.quantiles:
        if short := [one.site for one in summaries if _reach(one) < quantile]:
            yield Note(
                f"At quantile {quantile:g}, site {quoted(short, 40)} is left out, because its "
                "follow-up does not reach so far. The intercept there is that of the other sites.",
                "DataWarning",
            )


def _reach(summary: SiteFit) -> float:
    return summary.quantile.reach


def _covariance(results: Sequence[Result]) -> Floats:
    """Of the fits in rising order.

    Fewer sites' fits at the lower quantiles are those of more sites plus independent noise, as with
    any efficient estimate. So a higher fit's regression on the former holds for the latter.
    """
    total = results[0].covariance
    for result in results[1:]:
        low, high = slice(len(total)), slice(len(total), None)
        own, scale = result.covariance, np.sqrt(result.covariance.diagonal())
        unit = correlation(own)
        slopes = unit[high, low] @ np.linalg.pinv(unit[low, low], 1e-10, hermitian=True)
        across = slopes @ (total / np.outer(scale[low], scale[low]))
        # Where the weights are not the efficient ones, this could explain more than all.
        explained = np.linalg.lstsq(unit[high, high], across @ slopes.T)[0]
        across /= np.sqrt(max(np.linalg.eigvals(explained).real.max(), 1))
        across *= np.outer(scale[high], scale[low])
        total = np.block([[total, across.T], [across, own[high, high]]])
    return total


def _site(whole: SiteResult, places: Sequence[tuple[Result, int]]) -> SiteResult:
    """Beyond its follow-up a site has the others' slopes, and no intercept."""
    rows = []
    for result, q in places:
        own = next((site for site in result.sites if site.name == whole.name), None)
        if own is not None:
            rows.append({f: None if (v := getattr(own, f)) is None else v[q] for f in _BY_QUANTILE})
            continue
        columns, held = result.column_covariance, whole.held
        projection = np.linalg.lstsq(columns[np.ix_(held, held)], columns[held])[0]
        covariance = projection @ estimates(result).slope_covariances[q] @ projection.T
        rows.append(
            {
                "at_mean": np.inf,
                "at_mean_errors": 0.0,
                "slopes": projection @ result.estimates[q, 1:],
                "errors": np.sqrt(covariance.diagonal()),
                "own_slopes": np.zeros(len(held)),
                "own_errors": np.full(len(held), np.inf),
                "misfit": 0.0,
                "misfit_without": sum(site.misfit[q] for site in result.sites),
                "shift": np.zeros(len(columns)),
            }
        )
    fields: dict[str, Any] = {field: [row[field] for row in rows] for field in _BY_QUANTILE}
    if any(shift is None for shift in fields["shift"]):
        fields["shift"] = None
    return replace(whole, **fields)
