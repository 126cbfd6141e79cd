"""What each model in a summary says of given rows, for anyone who has the file."""

from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.predictors.link import backward, stretch
from fedquantile.conformal.predictors.losses import log_shares
from fedquantile.conformal.predictors.site_models import distance, predict_scale
from fedquantile.conformal.predictors.smooth import predict_additive
from fedquantile.conformal.rules import PREDICTION
from fedquantile.disclosure.messages.conformal import DISTANCE, KNOTS
from fedquantile.disclosure.messages.predictor import FAMILIES, PredictorPart
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.legacy.source_models import scores_of
from fedquantile.tables.design import Design, standardise
from fedquantile.tables.table import Table


class ModelOutput(NamedTuple):
    point: Floats  # (rows,) in the outcome's units, or (rows, classes) probabilities
    scale: Floats | None = None  # the mean absolute error that the model expects


def released_outputs(
    summary: Summary, table: Table, predictions: Floats | None = None
) -> dict[str, ModelOutput]:
    """By the model's name. The table has no empty cell, and only the summary's levels.

    `predictions` are those of the user's model, if the summary is of its errors.
    """
    X = Design(summary.columns).encode(table).T
    outputs = {} if summary.predictor is None else _of_predictor(summary.predictor, X)
    point, part = outputs["scale"].point if "scale" in outputs else predictions, summary.conformal
    signed = part is not None and (part.score, part.derived) == ("signed", (PREDICTION, DISTANCE))
    if part is not None and signed and point is not None and point.ndim == 1:
        Z = np.vstack([X, point, distance(X, part.centre[: len(X)], part.spread[: len(X)])])
        standardise(Z.T, part.centre, part.spread, KNOTS[-1])
        shift, logs = (predict_additive(m, Z) for m in (part.model.location, part.model.log_scale))
        outputs["errors"] = ModelOutput(point + shift, np.exp(logs))
    return outputs


def _of_predictor(part: PredictorPart, X: Floats) -> dict[str, ModelOutput]:
    link = part.link
    scores = {n: scores_of(m, X) for n, m in zip(FAMILIES, part.models, strict=True) if m}
    if link is None:
        return {name: ModelOutput(np.exp(log_shares(one)).T) for name, one in scores.items()}
    outputs = {name: ModelOutput(backward(link, one[0])) for name, one in scores.items()}
    if part.scale is not None and outputs:
        point = np.mean([one.point for one in outputs.values()], axis=0)
        logs = predict_scale(part.scale, X, point)
        outputs["scale"] = ModelOutput(point, np.exp(logs) * stretch(link, point))
    return outputs
