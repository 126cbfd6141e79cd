"""This library's methods. Each takes a draw and returns its test rows' bounds or sets."""

import hashlib
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np

import fedquantile as fq
from benchmarks.protocols import Draw, Rows
from fedquantile.conformal.aggregate import tilt
from fedquantile.conformal.curves import Curve
from fedquantile.conformal.neural.fitted import Generator, TrainedNetworks
from fedquantile.distributions import Engression, FederatedNetworks
from fedquantile.release import codec
from fedquantile.release.message import Message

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


def calibrated(cp, draw: Draw) -> np.ndarray:
    return regions(call(cp.conformalize, draw.calibration), draw)


def fit_default(draw: Draw, **settings):
    cp = predictor(draw, **settings)
    sources = [call(cp.summarize, site.score, site=site.name) for site in draw.sources]
    return call(cp.fit, draw.target.score, sources=sources, site=draw.target.name)


def fit_paper(draw: Draw, folder: Path | None = None):
    """Engression, and networks trained in 20 rounds; GLCP if the draw has no sources.

    Trained networks are kept in `folder`, so that GLCP, PFCP and its ablation share them.
    """
    cp = predictor(
        draw,
        conformity_score="lac" if draw.classes else "absolute",
        distribution=_KeptEngression(folder) if folder else Engression(),
        policy=OPTED_IN,
    )
    sources = FederatedNetworks() if draw.sources else None
    for site in draw.sources:
        call(partial(sources.add, cp), site.score, site=site.name)
    if folder and sources:
        sources = _KeptNetworks(sources, folder, f"{draw.name}-{draw.seed}-{len(draw.sources)}")
    return call(cp.fit, draw.target.score, sources=sources, site=draw.target.name)


def paper_pfcp(draw: Draw, folder: Path | None = None) -> np.ndarray:
    return calibrated(fit_paper(draw, folder), draw)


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


def untilted(cp):
    """The slides' mixture: r(x) weights the sources' distribution, which keeps its shape."""
    localizer = cp._predictor.localizer
    if localizer.borrowed is not None:
        borrowed = localizer.borrowed._replace(ratio=_Untilted(localizer.borrowed.ratio))
        cp._predictor = replace(cp._predictor, localizer=replace(localizer, borrowed=borrowed))
    return cp


@dataclass(frozen=True)
class _Untilted:
    ratio: object

    def log_ratio(self, rows, scores, probabilities):
        log_ratio = self.ratio.log_ratio(rows, scores, probabilities)
        mass = tilt(Curve(scores.T, scores.T), log_ratio.T, probabilities).mass
        return np.log(mass)[:, None] + np.zeros_like(scores)


class _SavedGenerator(Message):
    KIND: ClassVar[str] = "benchmark-generator"

    generator: Generator


def _kept(folder: Path, name: str, arrays, cls, compute):
    digest = hashlib.sha256(b"".join(array.round(6).tobytes() for array in arrays)).hexdigest()
    path = folder / f"{name}-{digest[:16]}.json"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        codec.save(compute(), path)
    return codec.load(path, cls)


@dataclass(frozen=True)
class _KeptEngression:
    folder: Path

    def fit(self, features, scores):
        def compute():
            return _SavedGenerator(Engression().fit(features, scores))

        return _kept(self.folder, "own", (features, scores), _SavedGenerator, compute).generator


@dataclass(frozen=True)
class _KeptNetworks:
    sources: FederatedNetworks
    folder: Path
    name: str

    def lend(self, rows, scores, *, site, score, **settings):
        def compute():
            borrowed = self.sources.lend(rows, scores, site=site, score=score, **settings)
            return TrainedNetworks(
                site, len(scores), score, borrowed.mixture, borrowed.ratio, borrowed.shares
            )

        trained = _kept(self.folder, self.name, (scores,), TrainedNetworks, compute)
        return trained.lend(rows, scores, site=site, score=score)
