"""How the rows of each real table are dealt to the target and the sources."""

from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from sklearn.cluster import KMeans

from benchmarks.protocols import tables
from benchmarks.protocols.rows import Draw, Rows, Site
from benchmarks.protocols.tables import Data

DERMA_SHARES = (0.12, 0.22, 0.17, 0.05, 0.17, 0.22, 0.05)


class Deal(NamedTuple):
    """Row positions, in random order."""

    target: np.ndarray
    sources: list[np.ndarray]


class Protocol(NamedTuple):
    table: Callable[[Path], Data]
    deal: Callable[[Data, np.random.Generator], Deal]
    rows: int  # of the target, for each of its predictor, its score distribution and calibration
    source_train: int
    test: int | None  # None is all that is left
    clusters: int | None  # None takes the classes


def around(y: np.ndarray, free: np.ndarray, decile: int, gaps: float, count: int, rng):
    """`count` of the rows `free`, with Gaussian weights in y centred on a decile."""
    below, centre, above = np.quantile(y, np.array([decile - 1, decile, decile + 1]) / 10)
    log_weight = -0.5 * np.square((y[free] - centre) / (gaps * (above - below)))
    # The largest log weights plus Gumbel noise are a weighted draw without replacement.
    chosen = np.argpartition(-log_weight - rng.gumbel(size=len(free)), count)[:count]
    return rng.permutation(free[np.sort(chosen)])  # a partition's order depends on the processor


def _others(data: Data, taken: np.ndarray) -> np.ndarray:
    return np.setdiff1d(np.arange(len(data.y)), taken)


def _at_random(data: Data, pool: np.ndarray, sources: int, size: int, rng) -> Deal:
    rest = rng.permutation(_others(data, pool))[: sources * size]
    return Deal(rng.permutation(pool), np.split(rest, sources))


def _bio(data: Data, rng: np.random.Generator) -> Deal:
    pool = around(data.y, np.arange(len(data.y)), 9, 0.5, 3300, np.random.default_rng(0))
    free, sources = _others(data, pool), []
    for decile in rng.integers(1, 10, size=20):
        sources.append(around(data.y, free, decile, 0.5, 300, rng))
        free = free[~np.isin(free, sources[-1])]
    return Deal(rng.permutation(pool), sources)


def _bike(data: Data, rng: np.random.Generator) -> Deal:
    frame = data.frame
    in_target = ((frame["season"] == 4) & (frame["yr"] == 1)).to_numpy()
    month = np.where(in_target, -1, 12 * frame["yr"] + frame["mnth"])
    months = [rows for m in range(24, 0, -1) if len(rows := np.flatnonzero(month == m)) >= 400]
    sources = [rng.permutation(months[k])[:300] for k in rng.permutation(12)]
    return Deal(rng.permutation(np.flatnonzero(in_target)), sources)


def _crime(data: Data, rng: np.random.Generator) -> Deal:
    smallest = np.argsort(data.frame["population"].to_numpy(), kind="stable")[:500]
    return _at_random(data, smallest, 4, 300, rng)


def _star(data: Data, rng: np.random.Generator) -> Deal:
    return _at_random(data, np.flatnonzero(data.frame["g3surban"] == "SUBURBAN"), 8, 300, rng)


def _concrete(data: Data, rng: np.random.Generator) -> Deal:
    pool = around(data.y, np.arange(len(data.y)), 3, 1.0, 250, np.random.default_rng(0))
    return _at_random(data, pool, 5, 150, rng)


def _derma(data: Data, rng: np.random.Generator) -> Deal:
    by_class = [
        rng.choice(np.flatnonzero(data.y == label), round(800 * share), replace=False)
        for label, share in enumerate(DERMA_SHARES)
    ]
    return _at_random(data, np.concatenate(by_class), 4, 500, rng)


PROTOCOLS = {
    "BIO": Protocol(tables.bio, _bio, 100, 150, 3000, 30),
    "BIKE": Protocol(tables.bike, _bike, 100, 100, 500, 20),
    "CRIME": Protocol(tables.crime, _crime, 100, 100, 200, 20),
    "STAR": Protocol(tables.star, _star, 100, 100, None, 20),
    "CONCRETE": Protocol(tables.concrete, _concrete, 50, 50, 100, 10),
    "DERMA": Protocol(tables.derma, _derma, 200, 250, 200, None),
}


@cache
def _clusters(name: str, folder: Path) -> np.ndarray:
    """Every row's cluster, by k-means on the target's features."""
    protocol = PROTOCOLS[name]
    data = protocol.table(folder)
    if protocol.clusters is None:
        return data.y
    pool = np.sort(protocol.deal(data, np.random.default_rng(0)).target)
    return KMeans(protocol.clusters, n_init=3, random_state=0).fit(data.X[pool]).predict(data.X)


def draw(name: str, seed: int, rng: np.random.Generator, folder: Path) -> Draw:
    protocol = PROTOCOLS[name]
    data = protocol.table(folder)
    deal, n, everything = protocol.deal(data, rng), protocol.rows, Rows(data.X, data.y)
    first_test = 3 * n if protocol.test is None else len(deal.target) - protocol.test
    train, score, calibration, test = np.split(deal.target, [n, 2 * n, first_test])
    return Draw(
        name=name,
        seed=seed,
        target=Site("target", everything.take(train), everything.take(score)),
        calibration=everything.take(calibration),
        test=everything.take(test),
        sources=tuple(
            Site(f"source{k:02}", *map(everything.take, np.split(rows, [protocol.source_train])))
            for k, rows in enumerate(deal.sources)
        ),
        clusters=_clusters(name, folder)[test],
        classes=tables.DERMA_CLASSES if name == "DERMA" else (),
    )
