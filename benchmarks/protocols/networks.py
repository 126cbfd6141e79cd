"""The paper's point predictors: 30 + 30 leaky-ReLU units, many trained side by side.

Adam at 0.01, batches of 32, 200 epochs, on squared error or cross-entropy. Each network has its
own random stream, so its result does not depend on which others share the batch.
"""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from scipy.special import softmax

from benchmarks.protocols.rows import Rows

UNITS, LEAK, RATE, BATCH, EPOCHS = 30, np.float32(0.01), 0.01, 32, 200


def train(sites: Sequence[Rows], classes: int, seeds: Sequence[Sequence[int]]) -> np.ndarray:
    """One row of weights for each site. All sites have the same numbers of rows and columns."""
    X = np.stack([site.X for site in sites]).astype(np.float32)
    wanted = np.stack([np.eye(classes)[s.y] if classes else s.y[:, None] for s in sites])
    wanted = wanted.astype(np.float32)
    count, rows, columns = X.shape
    sizes = _sizes(columns, classes)
    bound = np.concatenate([np.full((a + 1) * b, a**-0.5) for a, b in pairwise(sizes)])
    streams = [np.random.default_rng(seed) for seed in seeds]
    weights = np.stack([stream.uniform(-bound, bound) for stream in streams]).astype(np.float32)
    orders = np.stack([s.permuted(np.tile(np.arange(rows), (EPOCHS, 1)), axis=1) for s in streams])

    gradient, mean, square = (np.zeros_like(weights) for _ in range(3))
    layers, slopes = _layers(weights, sizes), _layers(gradient, sizes)
    site, step = np.arange(count)[:, None], 0
    for epoch in range(EPOCHS):
        inputs, outputs = X[site, orders[:, epoch]], wanted[site, orders[:, epoch]]
        for start in range(0, rows, BATCH):
            batch = slice(start, start + BATCH)
            _backpropagate(layers, slopes, inputs[:, batch], outputs[:, batch], bool(classes))
            step += 1
            mean += 0.1 * (gradient - mean)
            square += 0.001 * (gradient * gradient - square)
            scale = (1 - 0.999**step) ** 0.5
            weights -= RATE * scale / (1 - 0.9**step) * mean / (np.sqrt(square) + 1e-8 * scale)
    return weights


def predict(weights: np.ndarray, X: np.ndarray, classes: int) -> np.ndarray:
    """One network's predictions: (n,), or probabilities (n, classes)."""
    layers = _layers(weights[None].astype(float), _sizes(X.shape[1], classes))
    output = _forward(layers, X[None])[-1][0]
    return softmax(output, axis=1) if classes else output[:, 0]


def _sizes(columns: int, classes: int) -> tuple[int, ...]:
    return (columns, UNITS, UNITS, classes or 1)


def _layers(flat: np.ndarray, sizes: Sequence[int]) -> list[np.ndarray]:
    """Views of shape (networks, inputs + 1, outputs); the last row is the bias."""
    ends = np.cumsum([(a + 1) * b for a, b in pairwise(sizes)])
    parts = np.split(flat, ends[:-1], axis=1)
    return [part.reshape(len(flat), -1, b) for part, b in zip(parts, sizes[1:], strict=True)]


def _forward(layers: list[np.ndarray], X: np.ndarray) -> list[np.ndarray]:
    values = [X]
    for layer in layers:
        value = values[-1] @ layer[:, :-1]
        value += layer[:, -1:]
        values.append(value if layer is layers[-1] else np.maximum(value, LEAK * value))
    return values


def _backpropagate(layers, slopes, X: np.ndarray, wanted: np.ndarray, labels: bool) -> None:
    *values, output = _forward(layers, X)
    error = (softmax(output, axis=2) - wanted if labels else 2 * (output - wanted)) / X.shape[1]
    ones = np.ones((1, X.shape[1]), np.float32)
    for depth in reversed(range(len(layers))):
        np.matmul(values[depth].transpose(0, 2, 1), error, out=slopes[depth][:, :-1])
        np.matmul(ones, error, out=slopes[depth][:, -1:])
        if depth:
            error = error @ layers[depth][:, :-1].transpose(0, 2, 1)
            error *= np.maximum(np.sign(values[depth]), LEAK)
