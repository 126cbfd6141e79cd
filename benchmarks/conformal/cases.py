"""Running one method on some repeats of one set, with the results kept by method."""

import re
import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.conformal import ours, peers
from benchmarks.harness import Store
from benchmarks.protocols import Draw, draws_with_predictions
from fedquantile import FedQuantileWarning, baselines, metrics

DEFAULT, ALONE, UNTILTED = "default", "default, no sources", "default, untilted"
GLCP, PFCP, PFCP_UNTILTED = "GLCP", "PFCP", "PFCP, untilted"
SPLIT, CONDITIONAL = "split conformal", "MAPIE conditional"
BASELINES = {
    "FedCP": baselines.FedCP,
    "FedCP-QQ": baselines.FedCPQQ,
    "CPlab": baselines.CPlab,
    "CPhet": baselines.CPhet,
}


def peers_of(name: str) -> dict[str, Callable]:
    return peers.SETS if name == "DERMA" else peers.INTERVALS


def first_sources(draw: Draw, count: int | None) -> Draw:
    return replace(draw, sources=draw.sources[:count])


def measure(draw: Draw, regions: np.ndarray) -> dict:
    """Coverage by cluster, size and score (for sets, the size); exact if the law is known."""
    size = score = metrics.mean_size(regions)[0]
    if draw.law is not None:
        inside = draw.law.coverage(*regions.T)
        score = draw.law.interval_score(*regions.T, ours.LEVEL).mean() if size < np.inf else size
    elif draw.classes:
        inside = metrics.covered(draw.test.y, regions, classes=range(len(draw.classes)))[:, 0]
    else:
        inside = metrics.covered(draw.test.y, regions)[:, 0]
        score = metrics.interval_score(draw.test.y, regions, ours.LEVEL)[0]
    return {
        "rows": np.bincount(draw.clusters),
        "covered": np.bincount(draw.clusters, inside).round(4),
        "size": size,
        "score": score,
        "calibration_rows": len(draw.calibration),
    }


class Runner:
    """Results by set, method and seed. A case is computed only if its method's file lacks it."""

    def __init__(self, data: Path, out: Path, first_seed: int = 0) -> None:
        self.data, self.out, self.first_seed = data, out, first_seed
        self.networks = out / "conformal" / "networks"
        self._stores: dict[str, Store] = {}

    def store(self, name: str) -> Store:
        if name not in self._stores:
            self._stores[name] = Store(self.out / "conformal", re.sub(r"\W+", "-", name))
        return self._stores[name]

    def seeds(self, repeats: int) -> range:
        return range(self.first_seed, self.first_seed + repeats)

    def over_draws(self, name: str, repeats: int, cases: dict[tuple, Callable]) -> list[list]:
        """Each case's results by seed. Its key is its store's name, then what else marks it."""

        def key(case: tuple, seed: int) -> tuple:
            return (name, *case[1:], seed)

        def lacking(seed: int) -> bool:
            return any("/".join(map(str, key(c, seed))) not in self.store(c[0]).done for c in cases)

        seeds = self.seeds(repeats)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FedQuantileWarning)
            for draw in draws_with_predictions(name, filter(lacking, seeds), self.data, self.out):
                for case, compute in cases.items():
                    self.store(case[0]).get(key(case, draw.seed), partial(compute, draw))
        return [[self.store(c[0]).get(key(c, seed), dict) for seed in seeds] for c in cases]

    def run(self, name: str, methods, repeats: int, sources: int | None = None) -> dict[str, list]:
        """The `measure` of each repeat, for each method, with the first `sources` sources."""
        known = self._methods() | peers_of(name)

        def case(method: str, draw: Draw) -> dict:
            start = time.process_time()
            regions = known[method](first_sources(draw, sources))
            return {"seconds": time.process_time() - start} | measure(draw, regions)

        cases = {(method, sources): partial(case, method) for method in methods}
        return dict(zip(methods, self.over_draws(name, repeats, cases), strict=True))

    def _methods(self) -> dict[str, Callable]:
        paper = partial(ours.fit_paper, folder=self.networks)
        return {
            DEFAULT: lambda d: ours.calibrated(ours.fit_default(d), d),
            ALONE: lambda d: ours.calibrated(ours.fit_default(first_sources(d, 0)), d),
            UNTILTED: lambda d: ours.calibrated(ours.untilted(ours.fit_default(d)), d),
            GLCP: lambda d: ours.calibrated(paper(first_sources(d, 0)), d),
            PFCP: lambda d: ours.calibrated(paper(d), d),
            PFCP_UNTILTED: lambda d: ours.calibrated(ours.untilted(paper(d)), d),
            SPLIT: ours.split,
            CONDITIONAL: peers.mapie_conditional,
            **{name: partial(ours.baseline, cls) for name, cls in BASELINES.items()},
        }
