"""Networks of one hidden ReLU layer, held as a flat vector of weights. Training needs PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.errors import MissingExtraError


class Layers(NamedTuple):
    """Views of a flat NumPy or PyTorch vector."""

    hidden: Any  # (inputs, units)
    hidden_bias: Any
    output: Any  # (units,)
    output_bias: Any


def layers(weights: Any, inputs: int) -> Layers:
    units = (len(weights) - 1) // (inputs + 2)
    end = inputs * units
    hidden = weights[:end].reshape(inputs, units)
    return Layers(hidden, weights[end : end + units], weights[end + units : -1], weights[-1])


def initial_weights(inputs: int, units: int, rng: np.random.Generator) -> Floats:
    """Uniform within 1/√(a layer's inputs)."""
    bound = np.repeat([inputs**-0.5, units**-0.5], [(inputs + 1) * units, units + 1])
    return np.asarray(rng.uniform(-bound, bound))


def outputs(weights: Floats, features: Floats, extras: Floats) -> Floats:
    """The (n, m) outputs at each row's features followed by each of m extra inputs.

    `extras` is (m, k), the same for all rows, or (n, m, k). Rows go one at a time, since a
    product of whole matrices may round a row differently in another batch.
    """
    width = features.shape[1]
    net = layers(weights, width + extras.shape[-1])
    common = extras @ net.hidden[width:] if extras.ndim == 2 else None
    result = np.empty((len(features), extras.shape[-2]))
    for i, row in enumerate(np.ascontiguousarray(features)):
        extra = np.dot(extras[i], net.hidden[width:]) if common is None else common
        hidden = extra + (row @ net.hidden[:width] + net.hidden_bias)
        result[i] = np.maximum(hidden, 0, out=hidden) @ net.output
    return result + net.output_bias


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
