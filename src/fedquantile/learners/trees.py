"""Evaluating boosted trees: every tree at once, on eight rows to the byte."""

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.exchange.models import Trees

_FEW_ROWS = 512


def predict_trees(model: Trees, X: Floats) -> Floats:
    """The (outputs, rows) scores of X (terms, rows). Leaves are whole, so their sum is exact."""
    rows = X.shape[1]
    above = np.packbits(X[model.cut_terms] > model.thresholds[:, None], axis=1)
    # Position −1, a node that does not split, finds a cut that no row is above.
    above = np.vstack([above, np.zeros((1, above.shape[1]), np.uint8)])
    trees, width, outputs = model.leaves.shape
    reached = np.full((1, trees, above.shape[1]), 255, np.uint8)
    leaf = np.zeros((trees, rows), np.uint8)
    while (nodes := len(reached)) < width:
        right = reached & above[model.nodes[:, nodes - 1 : 2 * nodes - 1].T]
        leaf += leaf
        leaf += np.unpackbits(np.bitwise_or.reduce(right), axis=1, count=rows)
        reached = np.stack([reached ^ right, right], axis=1).reshape(2 * nodes, *right.shape[1:])
    values = model.leaves.astype(np.int32)
    if rows < _FEW_ROWS:
        total = values[np.arange(trees)[:, None], leaf].sum(axis=0)
    else:
        total = np.zeros((rows, outputs), np.int32)
        for tree, reached_leaf in zip(values, leaf, strict=True):
            total += tree.take(reached_leaf, axis=0, mode="clip")
    scores: Floats = model.intercept[:, None] + model.step * np.ascontiguousarray(total.T)
    return scores
