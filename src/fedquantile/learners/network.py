"""Networks of one hidden ReLU layer and one output, held as a flat vector of weights."""

from typing import Any, NamedTuple

import numpy as np

from fedquantile.arrays import Floats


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
