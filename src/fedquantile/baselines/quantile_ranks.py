"""The quantile of quantiles of FedCP-QQ (Humbert, Le Bars, Bellet and Arlot 2023)."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import betainc, betaincinv, ndtr

from fedquantile.arrays import Floats, Ints
from fedquantile.baselines.sketches import score_at
from fedquantile.disclosure.messages.scores import Sketch

_TOLERANCE = 1e-9  # of the integral, so that a coverage of exactly the level counts


class Ranks(NamedTuple):
    """The threshold is the `across`-th smallest of the sites' `within`-th smallest scores."""

    within: tuple[int, ...]
    across: int
    coverage: float


def quantile_of_quantiles(sketches: Sequence[Sketch], confidence_level: float) -> float:
    """The threshold; infinity if the rows are too few."""
    ranks = choose_ranks(tuple(int(part.masses.sum()) for part in sketches), confidence_level)
    if ranks is None:
        return np.inf
    scores = [float(score_at(*pair)) for pair in zip(sketches, ranks.within, strict=True)]
    return sorted(scores)[ranks.across - 1]


@lru_cache(maxsize=32)
def choose_ranks(sizes: tuple[int, ...], confidence_level: float) -> Ranks | None:
    """The ranks whose coverage is least above the level, if any reach it.

    Where sizes differ, a site of n rows takes rank ⌈l · n / largest size⌉.
    """
    rows, most = np.array(sizes), max(sizes)

    def within(rank: int) -> Ints:
        return -(-rank * rows // most)

    at_rank = cache(lambda rank: rank_coverages(rows, within(rank)))
    choices = []
    for k in range(len(sizes)):
        wanted = confidence_level - _TOLERANCE
        rank = bisect_left(range(most + 1), wanted, lo=1, key=lambda rank: at_rank(rank)[k])
        if rank <= most:
            choices.append(Ranks(tuple(within(rank).tolist()), k + 1, float(at_rank(rank)[k])))
    return min(choices, key=lambda ranks: ranks.coverage, default=None)


def rank_coverages(sizes: Ints, ranks: Ints) -> Floats:
    """For k = 1, ..., K: ∫₀¹ P(fewer than k sites have their order statistic at most t) dt.

    For uniform scores, a site's is Beta(l, n − l + 1). The count of sites is Poisson-binomial.
    """
    a, b = ranks[:, None], (sizes - ranks + 1)[:, None]
    # Panels follow the Beta laws of a few sizes, so that the narrow ones are resolved too.
    sample = np.unique(np.log2(sizes).astype(int), return_index=True)[1]
    edges = betaincinv(a[sample], b[sample], ndtr(np.linspace(-7, 7, 41)))
    edges = np.unique(np.append(edges, [0, 1]))
    nodes, weights = np.polynomial.legendre.leggauss(6)
    half = np.diff(edges)[:, None] / 2
    t = (edges[:-1, None] + half * (nodes + 1)).ravel()
    counts = np.zeros((len(sizes) + 1, len(t)))
    counts[0] = 1
    for seen, below in enumerate(betainc(a, b, t), start=1):
        moved = counts[:seen] * below
        counts[:seen] -= moved
        counts[1 : seen + 1] += moved
    return np.cumsum(counts[:-1] @ (half * weights).ravel())
