"""The federated quantile regression as one of the stacked predictors."""

from collections.abc import Sequence

import numpy as np

from fedquantile.data.design import Design
from fedquantile.errors import FedQuantileError
from fedquantile.predictor.link import backward
from fedquantile.predictor.smooth import lines
from fedquantile.predictor.training import Training
from fedquantile.quantile.ensemble.site_fit import quantile_part
from fedquantile.quantile.ensemble.target import slopes_for
from fedquantile.release.messages.models import MAX_COEFFICIENT, Smooth
from fedquantile.release.messages.quantile import QuantilePart
from fedquantile.release.messages.summary import Summary
from fedquantile.release.screen import ScreenedRows

# Beyond this the combination takes far longer than everything else in a fit.
_MOST_TERMS = 120


def median_part(data: ScreenedRows) -> QuantilePart | None:
    """A median regression to go with the point models, if the policy and the rows allow one."""
    if data.classes or len(Design(data.table.columns, reference=True).terms) > _MOST_TERMS:
        return None
    try:
        return quantile_part(data, [0.5])
    except FedQuantileError:
        return None


def federated_model(summaries: Sequence[Summary], rows: Training) -> Smooth | None:
    """The sources' combined slopes as a linear model on the target's terms and scale."""
    inputs, link = rows.inputs, rows.link
    if link is None or len(Design(inputs.columns, reference=True).terms) > _MOST_TERMS:
        return None
    try:
        slopes = slopes_for(summaries, inputs.columns)
    except FedQuantileError:
        return None
    basis = lines(rows.problem.X)
    # On a bent scale this is a rough conversion; the stack's weight makes up the difference.
    spread = backward(link, rows.problem.y[0]).std() if link.bend else link.spread
    coefficients = np.append(slopes, np.zeros(len(inputs.flagged))) * basis.spread
    if not (np.abs(coefficients) < MAX_COEFFICIENT * spread).all():
        return None
    return Smooth(basis, np.zeros(1), coefficients[:, None] / spread, 0.0)
