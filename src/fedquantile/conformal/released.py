"""What each model in a summary says of given rows, for anyone who has the file."""

from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.data.design import Design
from fedquantile.data.table import Table
from fedquantile.format1.source_models import scores_of
from fedquantile.predictor.link import backward, stretch
from fedquantile.predictor.losses import log_shares
from fedquantile.predictor.site_models import predict_scale
from fedquantile.release.messages.predictor import FAMILIES
from fedquantile.release.messages.summary import Summary


class ModelOutput(NamedTuple):
    point: Floats  # (rows,) in the outcome's units, or (rows, classes) probabilities
    scale: Floats | None = None  # the mean absolute error that the model expects


def released_outputs(summary: Summary, table: Table) -> dict[str, ModelOutput]:
    """By the model's name. The table has no empty cell, and only the summary's levels."""
    if (part := summary.predictor) is None:
        return {}
    X, link = Design(summary.columns).encode(table).T, part.link
    scores = {n: scores_of(m, X) for n, m in zip(FAMILIES, part.models, strict=True) if m}
    if link is None:
        return {name: ModelOutput(np.exp(log_shares(one)).T) for name, one in scores.items()}
    outputs = {name: ModelOutput(backward(link, one[0])) for name, one in scores.items()}
    if part.scale is not None and outputs:
        point = np.mean([one.point for one in outputs.values()], axis=0)
        logs = predict_scale(part.scale, X, point)
        outputs["scale"] = ModelOutput(point, np.exp(logs) * stretch(link, point))
    return outputs
