"""The sources' combined slopes for a target's own columns, without inference or warnings."""

from collections.abc import Sequence

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.errors import NotIdentifiedError
from fedquantile.exchange.summary import Summary
from fedquantile.quantile.ensemble import Evidence, point_estimate
from fedquantile.quantile.linear import inverse, solve_definite
from fedquantile.quantile.projection import Projection
from fedquantile.quantile.sites import align, occurring_columns, position_of
from fedquantile.schema.design import term_slices, terms
from fedquantile.schema.names import column_key, match_levels
from fedquantile.schema.study import Column


def slopes_for(summaries: Sequence[Summary], columns: Sequence[Column]) -> Floats:
    """Slopes for `encode(table, columns)`, at the sources' quantile nearest the median.

    Columns that the target lacks are projected on those it holds. A column or level that no source
    estimates gets zero. Summaries without that quantile are passed over. Pairs that no source holds
    together are taken as conditionally independent, so the result is only for a caller that tests
    it on the target's rows.
    """
    parts = [(summary, summary.quantile) for summary in summaries if summary.quantile is not None]
    if not parts:
        raise NotIdentifiedError("No source has a quantile part.")
    quantile = min((q for _, part in parts for q in part.quantiles), key=lambda q: abs(q - 0.5))
    usable = [summary for summary, part in parts if position_of(quantile, part) is not None]
    aligned = align(usable, [quantile], occurring_columns(usable))
    shared, places = _matched(aligned.columns, columns)
    held = np.flatnonzero(np.isin(aligned.varying, shared))
    if not len(held):
        raise NotIdentifiedError("The sources estimate no slope for the target's columns.")
    try:
        projection = Projection(aligned.sites, len(aligned.varying))
        weights = [inverse(site.covariance(0)[1:, 1:]) for site in aligned.sites]
        evidence = Evidence([site.fits[0, 1:] for site in aligned.sites], weights)
        moved = projection.covariance[held] @ point_estimate(projection, evidence).slopes
        slopes = solve_definite(projection.covariance[np.ix_(held, held)], moved)
    except np.linalg.LinAlgError:
        raise NotIdentifiedError("The sources' columns are too nearly collinear.") from None
    padded = np.zeros(len(terms(aligned.columns, reference=True)) + 1)
    padded[aligned.varying[held]] = slopes / aligned.spread[held]
    return padded[places]


def _matched(known: Sequence[Column], wanted: Sequence[Column]) -> tuple[list[int], list[int]]:
    """The known terms of the wanted columns, and each wanted term's position among all, or -1."""
    slices = term_slices(known, reference=True)
    by_key = {column_key(c.name): (c, place) for c, place in zip(known, slices, strict=True)}
    shared: list[int] = []
    places: list[int] = []
    for column in wanted:
        match, place = by_key.get(column_key(column.name), (None, slice(0)))
        if match is None or match.type != column.type:
            places += [-1] * len(terms([column]))
            continue
        shared += range(place.start, place.stop)
        levels = match_levels(column.levels, match.levels)
        places += [place.start + j - 1 if j > 0 else -1 for j in levels] or [place.start]
    return shared, places
