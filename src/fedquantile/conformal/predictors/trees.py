"""Predict with boosted trees; split results are bit-packed for speed."""

from itertools import pairwise
from typing import Any

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.disclosure.messages.models import Trees

_FEW_ROWS = 512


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
    edges = np.flatnonzero(np.diff(model.cut_terms, prepend=-1, append=-1))
    for start, end in pairwise(edges):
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
