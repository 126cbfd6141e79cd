"""Gradient boosting (Friedman 2001) that grows the trees of all folds side by side.

It is written here because the policy constrains the training itself: where thresholds may lie, and
how many degrees of freedom the whole ensemble may spend.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.predictors.cuts import thresholds
from fedquantile.conformal.predictors.losses import Loss
from fedquantile.conformal.predictors.smooth import RELEASED_FREEDOM, Sample
from fedquantile.disclosure.messages.models import MAX_LEAF_STEPS, Trees

_FEW_ROWS = 512
_STEP = 2.0**-13
_MOST_CUTS = 2048
_SEARCH_ROWS = 4096  # splits are sought on this many rows; leaves are fitted on all
_GRADIENT_STEPS = 2**11  # with _SEARCH_ROWS, sums stay exact in single precision
_RATE = 0.3
_DEPTH = 3  # one more from 80 people, and again from 500
_ROUNDS = 80  # and half as many again from 1,000 rows
_PATIENCE = 8  # rounds without a gain
_PENALTY = 1.0  # on a leaf's value, in rows


def predict_trees(model: Trees, X: Floats) -> Floats:
    """The (outputs, rows) scores of X (terms, rows). Leaves are whole, so their sum is exact."""
    rows = X.shape[1]
    above = np.packbits(_above(model, X), axis=1)
    trees, width, outputs = model.leaves.shape
    reached = np.full((1, trees, above.shape[1]), 255, np.uint8)
    leaf: Any = np.zeros((trees, rows), np.uint8)
    while (nodes := len(reached)) < width:
        right = reached & above[model.nodes[:, nodes - 1 : 2 * nodes - 1].T]
        leaf += leaf
        leaf += np.unpackbits(np.bitwise_or.reduce(right), axis=1, count=rows)
        reached = np.stack([reached ^ right, right], axis=1).reshape(2 * nodes, *right.shape[1:])
    values: Any = model.leaves.astype(np.int32)
    if rows < _FEW_ROWS:
        total = values[np.arange(trees)[:, None], leaf].sum(axis=0)
    else:
        if width <= 16 and trees > 1:
            values, leaf = _in_pairs(values, leaf)
        total = np.zeros((rows, outputs), np.int32)
        for tree, reached_leaf in zip(values, leaf, strict=True):
            total += tree.take(reached_leaf, axis=0, mode="clip")
    scores: Floats = model.intercept[:, None] + model.step * np.ascontiguousarray(total.T)
    return scores


def _above(model: Trees, X: Floats) -> Bools:
    """(cuts + 1, rows). Position −1, a node that does not split, finds a cut with no row above."""
    above = np.zeros((len(model.thresholds) + 1, X.shape[1]), bool)
    if X.shape[1] < _FEW_ROWS:
        np.greater(X[model.cut_terms], model.thresholds[:, None], out=above[:-1])
        return above
    for start, end in pairwise(np.flatnonzero(np.diff(model.cut_terms, prepend=-1, append=-1))):
        values = X[model.cut_terms[start]]
        np.greater(values, model.thresholds[start:end, None], out=above[start:end])
    return above


def _in_pairs(values: Any, leaf: Any) -> tuple[list[Any], list[Any]]:
    """Two small trees' leaves fit in one byte, which halves the look-ups."""
    trees, width, outputs = values.shape
    even = trees - trees % 2
    sums = values[0:even:2, :, None] + values[1:even:2, None]
    places = leaf[0:even:2] * np.uint8(width) + leaf[1:even:2]
    return [*sums.reshape(-1, width**2, outputs), *values[even:]], [*places, *leaf[even:]]


class Boosted(NamedTuple):
    model: Trees
    held_out: Floats


class _Tree(NamedTuple):
    nodes: Ints
    leaves: Floats
    fewest_rows: int
    freedom: float  # of the ensemble so far


class _Cuts(NamedTuple):
    terms: Ints
    thresholds: Floats
    above: Bools  # (cuts + 1, rows); no row is above the last
    below: list[Bools]  # its opposite on every k-th row, from each of the first k


def boost(
    sample: Sample, y: Floats, loss: Loss, offset: Floats | float, rng: np.random.Generator
) -> Boosted | None:
    """Trees for what `offset` leaves of y (outputs, rows). None if no tree is possible."""
    (outputs, rows), people = y.shape, len(sample.people)
    cuts = _cuts(sample)
    if not len(cuts.terms):
        return None
    depth = _DEPTH + int(np.searchsorted([80, 500], people))
    rounds = _ROUNDS if people < 1000 else 3 * _ROUNDS // 2
    members = np.vstack([~sample.folds, np.ones(rows, bool)])
    trains, counted = members * sample.weights, members * sample.shares
    level = np.mean(offset + 0 * y, axis=1, keepdims=True)
    constants = np.stack([loss.constant(y, weights) - level for weights in trains])
    scores = constants + offset + np.zeros_like(y)
    fold, every = sample.folds.argmax(axis=0), np.arange(rows)
    share = max(outputs - 1, 1) / outputs
    first_leaves = np.arange(len(trains) * outputs).reshape(-1, outputs, 1) * 2**depth
    budget = min(sample.budget, RELEASED_FREEDOM * people) if sample.lending else np.inf
    trees: list[_Tree] = []
    best, least, held_out, freedom = 0, np.inf, y, share * outputs
    while len(trees) < min(rounds, best + _PATIENCE):
        slope, curvature = (part * trains[:, None] for part in loss.newton(y, scores))
        nodes, leaf = _grow(cuts, slope, counted, depth, sample.min_leaf, rng)
        places = first_leaves + leaf[:, None]
        mass = _leaf_sums(places, curvature, 2**depth)
        penalised = mass + _PENALTY / min(outputs, 2)
        values = _RATE * share * _leaf_sums(places, slope, 2**depth) / penalised
        # A bound on the trace of the hat matrix, given the trees' shapes (Bühlmann and Yu 2003).
        freedom += _RATE * share * float((mass / penalised)[-1].sum())
        if freedom > budget:
            break
        scores += values.take(places)
        counts = np.bincount(leaf[-1], sample.shares)
        trees.append(_Tree(nodes[-1], values[-1].T, round(counts[counts > 0].min()), freedom))
        outside = scores[fold, :, every].T
        if (error := float(loss.of(y, outside) @ sample.weights)) < least:
            best, least, held_out = len(trees), error, outside
    if not trees:
        return None
    kept = trees[:best]
    return Boosted(_model(kept, cuts, len(sample.X), constants[-1, :, 0]), held_out - offset)


def _leaf_sums(places: Ints, values: Floats, leaves: int) -> Floats:
    """(fits, outputs, leaves): the sums of values (fits, outputs, rows) by their flat `places`."""
    shape = (*values.shape[:2], leaves)
    sums = np.bincount(places.ravel(), values.ravel(), math.prod(shape))
    return np.asarray(sums, float).reshape(shape)


def _cuts(sample: Sample) -> _Cuts:
    X = sample.X
    most = max(min(_MOST_CUTS // max(len(X), 1), len(sample.people) // 5, 48), 1)
    found = [
        thresholds(values[sample.people], most, sample.min_leaf, (centre, spread))
        for values, centre, spread in zip(X, *sample.moments, strict=True)
    ]
    terms = np.repeat(np.arange(len(X)), [len(cuts) for cuts in found])
    above = [values > cuts[:, None] for values, cuts in zip(X, found, strict=True)]
    every = np.vstack([*above, np.zeros((1, X.shape[1]), bool)])
    stride = -(-X.shape[1] // _SEARCH_ROWS)
    below = [~every[:, first::stride] for first in range(stride)]
    return _Cuts(terms, np.concatenate([np.zeros(0), *found]), every, below)


def _grow(
    cuts: _Cuts, slope: Floats, trains: Floats, depth: int, min_leaf: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """One tree for each fit, from a random share of the cuts: its nodes, and each row's leaf."""
    fits, outputs, rows = slope.shape
    count = len(cuts.terms)
    tried = np.append(rng.permutation(count)[: int(min(max(0.8 * count, 48), 224))], -1)
    first = int(rng.integers(len(cuts.below)))
    some = slice(first, None, len(cuts.below))
    below = cuts.below[first][tried].T.astype(np.float32)  # its last column gives a node's totals
    if outputs == 2:
        slope = slope[:, :1]  # the second class mirrors the first
    whole = np.rint(slope[..., some] * (_GRADIENT_STEPS / max(np.abs(slope).max(), 1e-100)))
    parts = np.concatenate([trains[None, :, some], whole.transpose(1, 0, 2)], dtype=np.float32)
    leaf, nodes = np.zeros((fits, rows), np.int64), []
    each, every = np.arange(fits)[:, None], np.arange(rows)
    sums = (parts.reshape(-1, len(below)) @ below).reshape(len(parts), fits, 1, -1)
    for layer in range(depth):
        if layer:
            # A right child's sums are its parent's less its sibling's, which halves the work.
            member = (leaf[:, None, some] == np.arange(0, 2**layer, 2)[:, None]).astype(np.float32)
            left = (parts[:, :, None] * member).reshape(-1, len(below)) @ below
            left = left.reshape(sums.shape)
            sums = np.concatenate([left, sums - left], axis=3)
            sums = sums.reshape(len(parts), fits, 2**layer, -1)
        nodes.append(tried[_best_cuts(sums, min_leaf)])
        places = (nodes[-1] % (count + 1) * rows).take(leaf + each * 2**layer)
        places += every
        leaf += leaf
        leaf += cuts.above.take(places)
    return np.concatenate(nodes, axis=1), leaf


def _best_cuts(left: Floats, min_leaf: int) -> Ints:
    """From counts and gradient sums (1 + outputs, fits, nodes, cuts); the last cut is no split."""
    right = left[..., -1:] - left
    gain = np.square(left[1:]).sum(axis=0) / (left[0] + _PENALTY)
    gain += np.square(right[1:]).sum(axis=0) / (right[0] + _PENALTY)
    unsplit = gain[..., -1] * 1.00001 + 1e-3
    gain *= np.minimum(left[0], right[0]) > min_leaf - 0.01
    gain[..., -1] = unsplit
    chosen: Ints = gain.argmax(axis=-1)
    return chosen


def _model(trees: list[_Tree], cuts: _Cuts, terms: int, intercept: Floats) -> Trees:
    nodes = np.array([tree.nodes for tree in trees])
    used = np.unique(nodes[nodes >= 0])
    leaves = np.rint(np.array([tree.leaves for tree in trees]) / _STEP)
    return Trees(
        terms=terms,
        intercept=intercept,
        cut_terms=cuts.terms[used],
        thresholds=cuts.thresholds[used],
        nodes=np.where(nodes >= 0, np.searchsorted(used, nodes), -1),
        leaves=np.clip(leaves, -MAX_LEAF_STEPS, MAX_LEAF_STEPS).astype(np.int64),
        step=_STEP,
        fewest_rows=min(tree.fewest_rows for tree in trees),
        degrees_of_freedom=trees[-1].freedom,
    )
