"""What all of a site's answers in the rounds say of candidate rows."""

import msgspec
import numpy as np

from fedquantile.steps.audit.readings import Reading, read_planes
from fedquantile.study.column import Column
from fedquantile.tables.design import Design


def read_answers(answers, rows):
    """A member lies near the planes, and pulls each gradient its own way."""
    design = Design(msgspec.convert(answers["columns"], list[Column]), reference=True)
    X, quantiles = design.encode(rows.table), np.array(answers["quantiles"])
    centred = X - answers["mean"]
    spread = np.sqrt(np.diag(answers["covariance"]))
    spread = np.where(spread > 0, spread, np.inf)
    inverse = np.linalg.pinv(answers["covariance"] / np.outer(spread, spread), hermitian=True)
    whitened = (centred / spread) @ inverse / spread
    points = answers["points"]
    stated = [one for one in points if one["intercepts"] is not None]
    planes = [one["intercepts"] + X @ np.transpose(one["slopes"]) for one in stated]
    fits = [read_planes(plane, quantiles, rows.y) for plane in planes]
    at_mean = stated[-1]["intercepts"] + np.array(stated[-1]["slopes"]) @ answers["mean"]
    pulls = [
        (quantiles - (rows.y[:, None] < at_mean + centred @ np.transpose(one["slopes"])))
        * (whitened @ np.transpose(one["gradient"]))
        for one in points
    ]
    distance = np.min([fit.distance for fit in fits], axis=0)
    return Reading(-np.mean(pulls, axis=0), distance)
