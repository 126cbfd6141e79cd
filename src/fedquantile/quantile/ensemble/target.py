"""The sources' combined slopes for a target's own columns, without inference or warnings."""

from collections.abc import Sequence

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.data.design import ABSENT, Design
from fedquantile.data.study import Column
from fedquantile.errors import NotIdentifiedError
from fedquantile.quantile.ensemble.align import align, occurring_columns, position_of
from fedquantile.quantile.ensemble.estimate import Evidence, point_estimate
from fedquantile.quantile.ensemble.projection import Projection
from fedquantile.quantile.linear import inverse, solve_definite
from fedquantile.release.messages.summary import Summary


def slopes_for(summaries: Sequence[Summary], columns: Sequence[Column]) -> Floats:
    """Slopes for `Design(columns)`, at the sources' quantile nearest the median.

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
    known, wanted = Design(aligned.columns, reference=True), Design(columns)
    held = np.flatnonzero(known.positions_in(wanted)[aligned.varying] != ABSENT)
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
    padded = np.zeros(len(known.terms) + 1)
    padded[aligned.varying[held]] = slopes / aligned.spread[held]
    return padded[np.maximum(wanted.positions_in(known), -1)]
