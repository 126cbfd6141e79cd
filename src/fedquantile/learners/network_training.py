"""Gradients of the networks' losses, by PyTorch, and Adam's steps. Only training needs PyTorch."""

from collections.abc import Callable
from typing import Any

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.errors import MissingExtraError
from fedquantile.learners.network import layers

BATCH_ROWS = 128
_CHUNK_ROWS = 8192


def require_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise MissingExtraError.naming("neural", "Training a network") from None
    return torch


def energy_gradient(weights: Floats, features: Floats, scores: Floats, noise: Floats) -> Floats:
    """Of the mean energy score ½|g − s| + ½|g′ − s| − ½|g − g′| (Shen and Meinshausen 2024).

    g and g′ are the outputs at a row's features and its two draws in `noise`, (2, n, k).
    """

    def loss(output: Any, wanted: Any) -> Any:
        first, second = output.chunk(2)
        return ((first - wanted).abs() + (second - wanted).abs() - (first - second).abs()).sum() / 2

    inputs = np.concatenate([np.broadcast_to(features, (2, *features.shape)), noise], axis=2)
    return _mean_gradient(weights, inputs, scores, loss)


def logistic_gradient(weights: Floats, inputs: Floats, labels: Floats) -> Floats:
    """Of the mean cross-entropy of the output, as log odds, against labels from 0 to 1."""

    def loss(output: Any, wanted: Any) -> Any:
        functional = require_torch().nn.functional
        return functional.binary_cross_entropy_with_logits(output, wanted, reduction="sum")

    return _mean_gradient(weights, inputs, labels, loss)


def batch(rows: int, rng: np.random.Generator) -> Any:
    """All the rows, or a random `BATCH_ROWS` of them."""
    return slice(None) if rows <= BATCH_ROWS else rng.integers(rows, size=BATCH_ROWS)


def adam(weights: Floats, gradient: Callable[[Floats], Floats], steps: int, rate: float) -> Floats:
    """The weights after `steps` of Adam, from a fresh state."""
    mean, square = np.zeros_like(weights), np.zeros_like(weights)
    for step in range(1, steps + 1):
        slope = gradient(weights)
        mean += 0.1 * (slope - mean)
        square += 0.001 * (slope * slope - square)
        spread = np.sqrt(square / (1 - 0.999**step)) + 1e-8
        weights = weights - rate / (1 - 0.9**step) * mean / spread
    return weights


def _mean_gradient(
    weights: Floats, inputs: Floats, wanted: Floats, loss: Callable[[Any, Any], Any]
) -> Floats:
    torch = require_torch()

    def tensor(values: Floats) -> Any:
        return torch.from_numpy(values.astype(np.float32))

    # The caller may be inside torch.no_grad(), for a model of their own.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [tensor(np.asarray(p)).requires_grad_() for p in layers(weights, inputs.shape[-1])]
        hidden, hidden_bias, output, output_bias = leaves
        for start in range(0, len(wanted), _CHUNK_ROWS):
            rows = slice(start, start + _CHUNK_ROWS)
            chunk = tensor(inputs[..., rows, :].reshape(-1, inputs.shape[-1]))
            units = torch.addmm(hidden_bias, chunk, hidden).relu_()
            loss(torch.addmv(output_bias, units, output), tensor(wanted[rows])).backward()
    return np.concatenate([leaf.grad.numpy().ravel() for leaf in leaves], dtype=float) / len(wanted)
