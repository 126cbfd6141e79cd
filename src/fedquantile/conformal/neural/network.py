"""Networks of one hidden ReLU layer, held as a flat vector of weights.

Their gradients are written out, since at this size a framework's overhead is most of the time.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from fedquantile.arrays import Floats


class Layers(NamedTuple):
    """Views of a flat vector."""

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


def energy_gradient(weights: Floats, features: Floats, scores: Floats, noise: Floats) -> Floats:
    """Of the mean energy score ½|g − s| + ½|g′ − s| − ½|g − g′| (Shen and Meinshausen 2024).

    g and g′ are the outputs at a row's features and its two draws in `noise`, (2, n, k).
    """

    def slope(output: Any, wanted: Any) -> Any:
        apart = np.sign(output[0] - output[1])
        return (np.sign(output - wanted) - [apart, -apart]) / 2

    inputs = np.concatenate([np.broadcast_to(features, (2, *features.shape)), noise], axis=2)
    return _mean_gradient(weights, inputs, scores, slope)


def logistic_gradient(weights: Floats, inputs: Floats, labels: Floats) -> Floats:
    """Of the mean cross-entropy of the output, as log odds, against labels from 0 to 1."""
    return _mean_gradient(weights, inputs, labels, lambda output, wanted: expit(output) - wanted)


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
    weights: Floats, inputs: Floats, wanted: Floats, slope: Callable[[Any, Any], Any]
) -> Floats:
    """`slope` is the loss's derivative in the outputs, for (..., rows, inputs) `inputs`."""
    width, total = inputs.shape[-1], np.zeros(len(weights))
    net = layers(weights.astype(np.float32), width)
    for start in range(0, len(wanted), _CHUNK_ROWS):
        rows = slice(start, start + _CHUNK_ROWS)
        chunk = inputs[..., rows, :]
        flat = np.ones((chunk.size // width, width + 1), np.float32)
        flat[:, :width] = chunk.reshape(-1, width)
        units = flat @ np.vstack([net.hidden, net.hidden_bias])
        active = (units > 0).astype(np.float32)
        units *= active
        output = (units @ net.output + net.output_bias).reshape(chunk.shape[:-1])
        pull = slope(output, wanted[rows]).ravel().astype(np.float32)
        hidden = (flat.T * pull) @ active * net.output
        total += np.concatenate([hidden.ravel(), pull @ units, [pull.sum()]])
    return total / len(wanted)
