"""This library's methods. Each takes a draw and returns its test rows' bounds or sets."""

from functools import partial

import numpy as np

import fedquantile as fq
from benchmarks.protocols import Draw, Rows
from fedquantile.conformal.neural.engression import Engression
from fedquantile.conformal.neural.server import FederatedNetworks

LEVEL = 0.9
OPTED_IN = fq.Policy(allow_networks=True, allow_order_statistics=True)


def predictor(draw: Draw, **settings):
    if draw.classes:
        classes = list(range(len(draw.classes)))
        return fq.PersonalizedConformalClassifier(classes=classes, **settings)
    return fq.PersonalizedConformalRegressor(**settings)


def call(step, rows: Rows, **arguments):
    return step(rows.X, rows.y, predictions=rows.predictions, **arguments)


def regions(cp, draw: Draw) -> np.ndarray:
    predict = cp.predict_set if draw.classes else cp.predict_interval
    return predict(draw.test.X, predictions=draw.test.predictions)[1][:, :, 0]


def default(draw: Draw) -> np.ndarray:
    cp, rows = predictor(draw), draw.target.score.join(draw.calibration)
    sources = [call(cp.summarize, site.score, site=site.name) for site in draw.sources]
    return regions(call(cp.fit_conformalize, rows, sources=sources, site=draw.target.name), draw)


def paper(draw: Draw) -> np.ndarray:
    """Engression, and networks trained in 20 rounds; GLCP if the draw has no sources."""
    score = "lac" if draw.classes else "absolute"
    cp = predictor(draw, conformity_score=score, distribution=Engression(), policy=OPTED_IN)
    sources = FederatedNetworks() if draw.sources else None
    for site in draw.sources:
        call(partial(sources.add, cp), site.score, site=site.name)
    call(cp.fit, draw.target.score, sources=sources, site=draw.target.name)
    return regions(call(cp.conformalize, draw.calibration), draw)


def split(draw: Draw) -> np.ndarray:
    """Split conformal on all the target's held-out rows."""
    cp = predictor(draw, method="split")
    return regions(call(cp.fit_conformalize, draw.target.score.join(draw.calibration)), draw)


def baseline(method, draw: Draw) -> np.ndarray:
    cp = method(classes=list(range(len(draw.classes))) or None, policy=OPTED_IN)

    def summaries(**ratio):
        return [call(cp.summarize, site.score, site=site.name, **ratio) for site in draw.sources]

    call(cp.fit, draw.target.score, sources=summaries(), site=draw.target.name)
    call(cp.conformalize, draw.calibration)
    return regions(cp.combine(summaries(ratio=cp.ratio_)) if hasattr(cp, "ratio_") else cp, draw)
