"""Thresholds from the scores of all sites, by way of sketches that merge."""

import math
from collections.abc import Sequence

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.ranks import as_fraction
from fedquantile.conformal.scores import Adaptive
from fedquantile.disclosure.messages.scores import Sketch

_BITS = 10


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
