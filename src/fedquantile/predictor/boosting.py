"""Gradient boosting (Friedman 2001) that grows the trees of all folds side by side.

It is written here because the policy constrains the training itself: where thresholds may lie, and
how many degrees of freedom the whole ensemble may spend.
"""

import math
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.predictor.cuts import thresholds
from fedquantile.predictor.losses import Loss
from fedquantile.release.messages.models import MAX_LEAF_NUMBERS, MAX_LEAF_STEPS, Trees

_STEP = 2.0**-13
_MOST_CUTS = 2048
_SEARCH_ROWS = 4096  # splits are sought on this many rows; leaves are fitted on all
_GRADIENT_STEPS = 2**11  # with _SEARCH_ROWS, sums stay exact in single precision
_PROBES = 32
_RATE = 0.2
_ROUNDS = 80  # and half as many again from 1,000 rows
_PENALTY = 1.0  # on a leaf's value, in rows


class Boosted(NamedTuple):
    model: Trees  # stopped where cross-validation says
    released: Trees  # run on for longer, within the budget: averaging over sites removes variance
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


def boost(
    X: Floats,
    y: Floats,
    loss: Loss,
    folds: Bools,
    *,
    offset: Floats | None,
    min_leaf: int,
    budget: float,
    overrun: float,
    rng: np.random.Generator,
) -> Boosted | None:
    """Boost on X (terms, rows), from `offset` or the best constant. None if no tree is possible."""
    outputs, rows = y.shape
    cuts = _cuts(X, min_leaf)
    if not len(cuts.terms):
        return None
    depth = 3 + int(np.searchsorted([80, 1000], rows))
    rounds = min(
        _ROUNDS if rows < 1000 else 3 * _ROUNDS // 2, MAX_LEAF_NUMBERS // 2**depth // outputs
    )
    trains = np.vstack([~folds, np.ones(rows, bool)])
    constants = np.stack([loss.constant(y[:, train]) for train in trains]) * (offset is None)
    scores = constants + (np.zeros_like(y) if offset is None else offset)
    fold, every = folds.argmax(axis=0), np.arange(rows)
    meter = _Freedom(outputs, rows, rounds * _RATE * 2**depth * outputs + outputs > budget, rng)
    rate = _RATE * max(outputs - 1, 1) / outputs
    first_leaves = np.arange(len(trains) * outputs).reshape(-1, outputs, 1) * 2**depth
    trees: list[_Tree] = []
    best, least, held_out = 0, np.inf, y
    while len(trees) < min(rounds, overrun * best + 12):
        slope, curvature = (part * trains[:, None] for part in loss.newton(y, scores))
        nodes, leaf = _grow(cuts, slope, trains, depth, min_leaf, rng)
        places = first_leaves + leaf[:, None]
        mass = _leaf_sums(places, curvature, 2**depth) + _PENALTY / min(outputs, 2)
        values = rate * _leaf_sums(places, slope, 2**depth) / mass
        freedom = meter.add(leaf[-1], curvature[-1], mass[-1])
        if freedom > budget:
            break
        scores += values.take(places)
        counts = np.bincount(leaf[-1])
        trees.append(_Tree(nodes[-1], values[-1].T, int(counts[counts > 0].min()), freedom))
        outside = scores[fold, :, every].T
        if (error := loss.of(y, outside).mean()) < least:
            best, least, held_out = len(trees), error, outside
    if not trees:
        return None
    model, released = (
        _model(trees[:count], cuts, len(X), constants[-1, :, 0]) for count in (best, len(trees))
    )
    return Boosted(model, released, held_out)


def _leaf_sums(places: Ints, values: Floats, leaves: int) -> Floats:
    """(fits, outputs, leaves): the sums of values (fits, outputs, rows) by their flat `places`."""
    shape = (*values.shape[:2], leaves)
    sums = np.bincount(places.ravel(), values.ravel(), math.prod(shape))
    return np.asarray(sums, float).reshape(shape)


def _cuts(X: Floats, min_leaf: int) -> _Cuts:
    most = max(min(_MOST_CUTS // max(len(X), 1), X.shape[1] // 5, 48), 1)
    found = [thresholds(values, most, min_leaf) for values in X]
    terms = np.repeat(np.arange(len(X)), [len(cuts) for cuts in found])
    above = [values > cuts[:, None] for values, cuts in zip(X, found, strict=True)]
    never = np.zeros((1, X.shape[1]), bool)
    return _Cuts(terms, np.concatenate([np.zeros(0), *found]), np.vstack([*above, never]))


def _grow(
    cuts: _Cuts, slope: Floats, trains: Bools, depth: int, min_leaf: int, rng: np.random.Generator
) -> tuple[Ints, Ints]:
    """One tree for each fit, from a random share of the cuts: its nodes, and each row's leaf."""
    fits, outputs, rows = slope.shape
    count = len(cuts.terms)
    tried = np.append(rng.permutation(count)[: int(np.clip(0.8 * count, 48, 224))], -1)
    above = cuts.above[tried]
    stride = -(-rows // _SEARCH_ROWS)
    some = slice(int(rng.integers(stride)), None, stride)
    below = (~above[:, some]).T.astype(np.float32)  # its last column gives a node's totals
    if outputs == 2:
        slope = slope[:, :1]  # the second class mirrors the first
    whole = np.rint(slope[..., some] * (_GRADIENT_STEPS / max(np.abs(slope).max(), 1e-100)))
    parts = np.concatenate([trains[None, :, some], whole.transpose(1, 0, 2)], dtype=np.float32)
    leaf, nodes = np.zeros((fits, rows), np.int64), []
    each, every = np.arange(fits)[:, None], np.arange(rows)
    for layer in range(depth):
        member = (leaf[:, None, some] == np.arange(2**layer)[:, None]).astype(np.float32)
        sums = (parts[:, :, None] * member).reshape(-1, len(below)) @ below
        chosen = _best_cuts(sums.reshape(len(parts), fits, 2**layer, -1), min_leaf)
        nodes.append(tried[chosen])
        leaf = 2 * leaf + above.take(chosen[each, leaf] * rows + every)
    return np.hstack(nodes), leaf


def _best_cuts(left: Floats, min_leaf: int) -> Ints:
    """From counts and gradient sums (1 + outputs, fits, nodes, cuts); the last cut is no split."""
    right = left[..., -1:] - left
    gain = np.square(left[1:]).sum(axis=0) / (left[0] + _PENALTY)
    gain += np.square(right[1:]).sum(axis=0) / (right[0] + _PENALTY)
    unsplit = gain[..., -1] * 1.00001 + 1e-3
    gain *= np.minimum(left[0], right[0]) >= min_leaf
    gain[..., -1] = unsplit
    chosen: Ints = gain.argmax(axis=-1)
    return chosen


class _Freedom:
    """The trace of the ensemble's hat matrix, given the trees' shapes (Bühlmann and Yu 2003).

    A tree adds at most the rate times its leaves. Where that bound could exceed the budget, random
    probes go through the same steps as the residuals, and the trace is taken two errors high.
    """

    def __init__(self, outputs: int, rows: int, probe: bool, rng: np.random.Generator) -> None:
        self.share = max(outputs - 1, 1) / outputs
        self.bound = 0.0
        self.outputs = outputs
        count = max(_PROBES // outputs, 6) if probe else 0
        self.probes = rng.choice([-1.0, 1.0], (outputs, rows, count))
        self.left = self.probes.copy()

    def add(self, leaf: Ints, curvature: Floats, mass: Floats) -> float:
        """The degrees of freedom with one more tree, whose leaves have penalised `mass`."""
        self.bound += _RATE * float((curvature / mass[:, leaf]).sum())
        trace = self.bound
        if self.probes.size:
            member = (leaf == np.arange(mass.shape[1])[:, None]).astype(float)
            means = member * curvature[:, None] / mass[..., None] @ self.left
            self.left -= member.T @ (_RATE * means)
            traces = self.probes[..., 0].size - np.einsum("kij,kij->j", self.probes, self.left)
            error = traces.std(ddof=1) / np.sqrt(len(traces))
            trace = min(trace, max(float(traces.mean() + 2 * error), 0))
        return self.share * (self.outputs + trace)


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
