"""The trained networks, as plain arrays."""

from typing import ClassVar

import numpy as np
from scipy.special import ndtri

from fedquantile.arrays import Floats
from fedquantile.conformal.neural.network import outputs
from fedquantile.conformal.protocols import BorrowedScores, ScoreFeatures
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

NOISE_DRAWS = 500
MAX_FEATURE = 5.0  # in spreads
MAX_SCORE = 30.0


def standard_terms(table: Table, scaling: Scaling) -> Floats:
    """The (n, terms) clipped inputs: NaN where a cell is unknown, 0 where a term has no spread."""
    return Design(scaling.columns).scaled(table, scaling.centre, scaling.spread, MAX_FEATURE)


def standard_scores(scores: Floats, centre: float, spread: float) -> Floats:
    return np.clip(scores - centre, -MAX_SCORE * spread, MAX_SCORE * spread) / spread


def fixed_noise(inputs: int, rng: np.random.Generator) -> Floats:
    """Gaussian draws in opposite pairs, which halves the error of the quantiles' centre."""
    half = rng.standard_normal((NOISE_DRAWS // 2, inputs)).round(4)
    return np.vstack([half, -half])


class Generator(Message):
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


class GeneratorMixture(Message):
    """The sources' generator, at the target's rows."""

    scaling: Scaling
    generator: Generator

    def __post_init__(self) -> None:
        same = self.generator.n_terms == len(self.scaling.centre)
        require(same, "the generator does not match the columns")

    def quantiles(self, rows: ScoreFeatures, probabilities: Floats) -> Floats:
        features = np.nan_to_num(standard_terms(rows.table, self.scaling))
        return self.generator.quantiles(features, probabilities)


class RatioNetwork(Message):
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
    ) -> BorrowedScores:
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
        return BorrowedScores(self.mixture, self.ratio, dict(self.shares))
