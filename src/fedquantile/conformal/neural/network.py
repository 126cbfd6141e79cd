"""A network of one hidden layer: its gradients, and the trained ones as plain arrays."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import numpy as np
from scipy.special import expit, ndtri

from fedquantile.arrays import Floats
from fedquantile.conformal.protocols import Borrowed, ScoreFeatures
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.messages.networks import (
    RATIO_UNITS,
    Scaling,
    expect_weights,
    network_size,
)
from fedquantile.errors import InputError
from fedquantile.tables.design import Design
from fedquantile.tables.table import Table

BATCH_ROWS = 128
_CHUNK_ROWS = 8192
NOISE_DRAWS = 500
MAX_FEATURE = 5.0  # in spreads
MAX_SCORE = 30.0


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


def batch(rows: int, rng: np.random.Generator, size: int = BATCH_ROWS) -> Any:
    """All the rows, or a random `size` of them."""
    return slice(None) if rows <= size else rng.integers(rows, size=size)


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
        projected = slope(output, wanted[rows]).ravel().astype(np.float32)
        hidden = (flat.T * projected) @ active * net.output
        total += np.concatenate([hidden.ravel(), projected @ units, [projected.sum()]])
    return total / len(wanted)


def standard_terms(table: Table, scaling: Scaling) -> Floats:
    """The (n, terms) clipped inputs: NaN where a cell is unknown, 0 where a term has no spread."""
    return Design(scaling.columns).scaled(table, scaling.centre, scaling.spread, MAX_FEATURE)


def standard_scores(scores: Floats, centre: float, spread: float) -> Floats:
    return np.clip(scores - centre, -MAX_SCORE * spread, MAX_SCORE * spread) / spread


def fixed_noise(inputs: int, rng: np.random.Generator) -> Floats:
    """Gaussian draws in opposite pairs, which halves the error of the quantiles' centre."""
    half = rng.standard_normal((NOISE_DRAWS // 2, inputs)).round(4)
    return np.vstack([half, -half])


class Generator(Message, tag=True):
    """score = centre + spread · network(features, noise), over draws of noise that never change."""

    weights: Floats
    noise: Floats  # (NOISE_DRAWS, noise inputs)
    n_terms: int
    centre: float
    spread: float

    def __post_init__(self) -> None:
        inputs = self.n_terms + self.expect("noise", (NOISE_DRAWS, None)).shape[1]
        size = expect_weights(self, "weights")
        valid = 0 <= self.n_terms < inputs and size > 1 and (size - 1) % (inputs + 2) == 0
        require(valid, "the generator's weights do not match its inputs")
        valid = abs(self.centre) < 1e100 and 0 < self.spread < 1e100
        require(valid and bool(np.abs(self.noise).max() < 100), "the generator is out of range")

    def quantiles(self, features: Floats, probabilities: Floats) -> Floats:
        """The (n, m) quantiles: linear in Φ⁻¹(p) between the sorted draws, and beyond them."""
        require(features.shape[1] == self.n_terms, "the generator does not match the columns")
        draws = np.sort(outputs(self.weights, features, self.noise), axis=1)
        knots, z = ndtri((np.arange(NOISE_DRAWS) + 0.5) / NOISE_DRAWS), ndtri(probabilities)
        lower = np.clip(np.searchsorted(knots, z) - 1, 0, NOISE_DRAWS - 2)
        upper = lower + 1
        # The last gap is too noisy a slope for the tail: take that of the outer twentieth.
        lower[z > knots[-1]] -= NOISE_DRAWS // 20
        upper[z < knots[0]] += NOISE_DRAWS // 20
        share = (z - knots[lower]) / (knots[upper] - knots[lower])
        values = draws[:, lower] + share * (draws[:, upper] - draws[:, lower])
        return self.centre + self.spread * values


class GeneratorMixture(Message, tag=True):
    """The sources' generator, at the target's rows."""

    scaling: Scaling
    generator: Generator

    def __post_init__(self) -> None:
        same = self.generator.n_terms == len(self.scaling.centre)
        require(same, "the generator does not match the columns")

    def quantiles(self, rows: ScoreFeatures, probabilities: Floats) -> Floats:
        features = np.nan_to_num(standard_terms(rows.table, self.scaling))
        return self.generator.quantiles(features, probabilities)


class RatioNetwork(Message, tag=True):
    """The log odds of a class-balanced classifier, target against sources: their log ratio."""

    scaling: Scaling
    weights: Floats

    def __post_init__(self) -> None:
        expect_weights(self, "weights", network_size(len(self.scaling.centre) + 1, RATIO_UNITS))

    def log_ratio(self, rows: ScoreFeatures, scores: Floats, probabilities: Floats) -> Floats:
        features = np.nan_to_num(standard_terms(rows.table, self.scaling))
        standard = standard_scores(scores, self.scaling.score_centre, self.scaling.score_spread)
        return outputs(self.weights, features, standard[:, :, None])


class TrainedNetworks(Message):
    """What the rounds give one target. It can be passed to that target's `fit` as `sources`."""

    KIND: ClassVar[str] = "trained-networks"

    target: str
    target_rows: int
    score: str
    mixture: GeneratorMixture
    ratio: RatioNetwork
    shares: dict[str, float]  # of the sources that answered, averaged over the rounds

    def __post_init__(self) -> None:
        shares = list(self.shares.values())
        valid = all(share >= 0 for share in shares) and abs(sum(shares) - 1) < 1e-6
        require(valid and self.target not in self.shares, "the sources' shares are not valid")

    def lend(
        self, rows: ScoreFeatures, scores: Floats, *, site: str, score: str, **_: object
    ) -> Borrowed:
        if (site, score) != (self.target, self.score):
            raise InputError(
                f"These networks were trained for site {self.target!r} and the score "
                f"{self.score!r}, not for {site!r} and {score!r}. Run the rounds again."
            )
        if self.target_rows > len(scores):
            raise InputError(
                f"Site {site!r} trained these networks on {self.target_rows} rows, but has only "
                f"{len(scores)} fitting rows. Keep its calibration rows out of the rounds."
            )
        return Borrowed(self.mixture, self.ratio, dict(self.shares))
