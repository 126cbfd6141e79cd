"""The conformal paper's experiments: eight sets, more columns, and fewer sources."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.papers import ours, peers
from benchmarks.papers.cases import Case
from benchmarks.protocols import Draw, draws_with_predictions
from fedquantile import baselines, metrics

# By cost, which grows with the sources.
REPEATS = {"CONCRETE": 30, "BIKE": 16, "CRIME": 20, "DERMA": 20, "STAR": 12}
REPEATS |= {"BIO": 10, "S1": 10, "S2": 10}
COLUMNS, WIDE_REPEATS = (10, 20, 30), 4
FEWER_SOURCES = {"BIKE": (2, 6, 12), "STAR": (2, 4, 8)}  # the last is all of them
BASELINES = {
    "FedCP": baselines.FedCP,
    "FedCP-QQ": baselines.FedCPQQ,
    "CPlab": baselines.CPlab,
    "CPhet": baselines.CPhet,
}
METHODS = ("GLCP", "PFCP", *BASELINES)
# The paper's Table 1, in the order of METHODS.
PUBLISHED = {
    "coverage": {
        "BIO": (0.902, 0.903, 0.993, 0.970, 0.978, 0.981),
        "BIKE": (0.900, 0.900, 0.885, 0.890, 0.885, 0.883),
        "CRIME": (0.900, 0.896, 0.866, 0.852, 0.862, 0.864),
        "STAR": (0.898, 0.899, 0.897, 0.892, 0.897, 0.898),
        "CONCRETE": (0.903, 0.905, 0.947, 0.963, 0.949, 0.946),
        "DERMA": (0.895, 0.899, 0.824, 0.809, 0.880, 0.868),
    },
    "miscoverage": {
        "BIO": (0.0315, 0.0199, 0.0941, 0.0753, 0.0822, 0.0844),
        "BIKE": (0.0234, 0.0193, 0.0678, 0.0647, 0.0681, 0.0690),
        "CRIME": (0.0387, 0.0268, 0.0426, 0.0495, 0.0439, 0.0429),
        "STAR": (0.0392, 0.0244, 0.0502, 0.0507, 0.0498, 0.0493),
        "CONCRETE": (0.0366, 0.0238, 0.0582, 0.0675, 0.0600, 0.0580),
        "DERMA": (0.0300, 0.0230, 0.0884, 0.0976, 0.0616, 0.0659),
    },
    "size": {
        "BIO": (0.5144, 0.5032, 0.9991, 0.7087, 0.8054, 0.8271),
        "BIKE": (4.0968, 3.9645, 4.0044, 4.0910, 3.9959, 3.9671),
        "CRIME": (5.1830, 4.4961, 3.9176, 3.7724, 3.8802, 3.8855),
        "STAR": (48.4987, 43.2931, 42.7556, 42.1185, 42.8081, 43.0090),
        "CONCRETE": (34.4859, 28.3797, 34.7115, 38.9746, 35.1545, 34.6905),
        "DERMA": (2.4926, 2.4430, 1.2490, 1.1943, 1.5649, 1.4810),
    },
}


def wide(scenario: str, columns: int) -> str:
    return scenario if columns == COLUMNS[0] else f"{scenario}-d{columns}"


def peers_of(name: str) -> dict[str, Callable]:
    return peers.SETS if name == "DERMA" else peers.INTERVALS


def cases(data: Path, out: Path) -> list[Case]:
    def draw(name: str, seed: int) -> Draw:
        return next(draws_with_predictions(name, [seed], data, out))

    repeats = REPEATS | {wide(s, d): WIDE_REPEATS for d in COLUMNS[1:] for s in ("S1", "S2")}
    return [
        Case("conformal", (name,), count, partial(draw, name), {"paper": _papers, "default": _ours})
        for name, count in repeats.items()
    ]


def _papers(draw: Draw) -> dict[str, dict]:
    methods = {"GLCP": partial(_with_sources, 0, ours.paper)} | _by_sources(
        "PFCP", ours.paper, draw
    )
    methods |= {name: partial(ours.baseline, method) for name, method in BASELINES.items()}
    return _measured(methods | (peers_of(draw.name) if draw.name in REPEATS else {}), draw)


def _ours(draw: Draw) -> dict[str, dict]:
    methods = {"split": ours.split, "alone": partial(_with_sources, 0, ours.default)}
    return _measured(methods | _by_sources("default", ours.default, draw), draw)


def _by_sources(name: str, method: Callable, draw: Draw) -> dict[str, Callable]:
    fewer = FEWER_SOURCES.get(draw.name, ())[:-1]
    return {name: method} | {f"{name} {n}": partial(_with_sources, n, method) for n in fewer}


def _with_sources(count: int, method: Callable, draw: Draw) -> np.ndarray:
    return method(replace(draw, sources=draw.sources[:count]))


def _measured(methods: Mapping[str, Callable], draw: Draw) -> dict[str, dict]:
    return {name: _measures(method(draw), draw) for name, method in methods.items()}


def _measures(regions: np.ndarray, draw: Draw) -> dict:
    """Exact if the law is known. The score of label sets is their size."""
    y, size = draw.test.y, metrics.mean_size(regions)[0]
    if draw.law is not None:
        covered = draw.law.coverage(*regions.T)
        score = draw.law.interval_score(*regions.T, ours.LEVEL).mean()
    elif draw.classes:
        covered, score = metrics.covered(y, regions, classes=range(len(draw.classes))), size
    else:
        covered, score = (
            metrics.covered(y, regions),
            metrics.interval_score(y, regions, ours.LEVEL)[0],
        )
    return {
        "coverage": covered.mean(),
        "size": size,
        "score": score,
        "hits": np.bincount(draw.clusters, covered.ravel()).round(4),
        "rows": np.bincount(draw.clusters),
    }
