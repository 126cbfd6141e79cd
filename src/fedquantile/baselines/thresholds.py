"""One threshold for all sites: from their sketches of scores, or from one score of each."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import betainc, betaincinv, ndtr

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.ranks import as_fraction
from fedquantile.conformal.scores import Adaptive
from fedquantile.disclosure.messages.scores import Sketch

_TOLERANCE = 1e-9  # of the integral, so that a coverage of exactly the level counts
_BITS = 10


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


class _Surprise:
    """−log p orders labels as 1 − p does, and a sketch still tells tiny probabilities apart."""

    def scores(self, probabilities: Floats) -> Floats:
        return -np.log(np.maximum(probabilities, 1e-300))


SKETCH_SCORES = {"lac": _Surprise, "aps": Adaptive}


def sketch(scores: Floats, weights: Floats | None = None) -> Sketch:
    """A histogram of the scores rounded up to 10 bits: by under 0.2%, and never losing coverage."""
    fraction, exponent = np.frexp(scores)
    return tally(np.ldexp(np.ceil(np.ldexp(fraction, _BITS)), exponent - _BITS), weights)


def tally(scores: Floats, weights: Floats | None = None) -> Sketch:
    """The sketch that rounds nothing."""
    distinct, places = np.unique(scores, return_inverse=True)
    return Sketch(distinct, np.bincount(places, weights).astype(float))


def merge(sketches: Sequence[Sketch]) -> Sketch:
    scores = np.concatenate([part.scores for part in sketches])
    return tally(scores, np.concatenate([part.masses for part in sketches]))


def score_at(part: Sketch, mass: Floats | float) -> Floats:
    """The least score up to which the masses add to `mass`; infinity if there is none."""
    return np.append(part.scores, np.inf)[np.searchsorted(np.cumsum(part.masses), mass)]


def federated_threshold(sketches: Sequence[Sketch], confidence_level: float) -> float:
    """The score of rank ⌈level · (N + K)⌉ among all N scores of K sites (Lu et al. 2023)."""
    merged = merge(sketches)
    rank = math.ceil(as_fraction(confidence_level) * (int(merged.masses.sum()) + len(sketches)))
    return float(score_at(merged, rank))


def weighted_threshold(merged: Sketch, weights: Floats, confidence_level: float) -> Floats:
    """The weighted quantile, when a new row's weight (each of `weights`) sits at infinity."""
    # Equal weights must give the conformal rank, though the product may overshoot a whole number.
    return score_at(merged, confidence_level * (merged.masses.sum() + weights) * (1 - 1e-14))
