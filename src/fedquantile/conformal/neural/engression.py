"""Engression (Shen and Meinshausen 2024): a generator network trained on the energy score."""

from dataclasses import dataclass
from numbers import Integral, Real

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.neural.network import (
    Generator,
    adam,
    batch,
    energy_gradient,
    fixed_noise,
    initial_weights,
    standard_scores,
)
from fedquantile.disclosure.messages.networks import GENERATOR_UNITS, noise_inputs
from fedquantile.disclosure.rules import winsorised
from fedquantile.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Engression:
    """The score's conditional distribution as a network of the features and of Gaussian noise.

    It has as many noise inputs as features.

    Parameters
    ----------
    units : int, default=100
        Of the one hidden layer.
    steps : int, default=300
        Of Adam. Each sees all the rows, or a random 128.
    learning_rate : float, default=0.001
        Of Adam.
    random_state : int, default=0
        Seeds the first weights, the noise and the batches.

    Examples
    --------
    >>> from fedquantile import PersonalizedConformalRegressor
    >>> cp = PersonalizedConformalRegressor(method="glcp", distribution=Engression(steps=500))
    """

    units: int = GENERATOR_UNITS
    steps: int = 300
    learning_rate: float = 0.001
    random_state: int = 0

    def fit(self, features: Floats, scores: Floats) -> Generator:
        """Train the network.

        Parameters
        ----------
        features : array of shape (n_rows, n_terms)
            The standardised columns.
        scores : array of shape (n_rows,)
            The conformity scores.

        Returns
        -------
        FittedDistribution
            An object with a `quantiles` method.
        """
        require_whole(self.units, "units", 1)
        require_whole(self.steps, "steps", 1)
        require_whole(self.random_state, "random_state", 0)
        if not (isinstance(self.learning_rate, Real) and 0 < self.learning_rate <= 1):
            raise InputError(f"learning_rate must be in (0, 1]; got {self.learning_rate!r}.")
        rng, n_terms = np.random.default_rng(self.random_state), features.shape[1]
        centre, spread = centre_and_spread(scores)
        standard = standard_scores(scores, centre, spread)
        weights = adam(
            initial_weights(n_terms + noise_inputs(n_terms), self.units, rng),
            lambda weights: noisy_gradient(
                weights, features, standard, rng, batch(len(scores), rng)
            ),
            self.steps,
            self.learning_rate,
        )
        return Generator(weights, fixed_noise(noise_inputs(n_terms), rng), n_terms, centre, spread)


def noisy_gradient(
    weights: Floats, features: Floats, scores: Floats, rng: np.random.Generator, rows: slice
) -> Floats:
    """The energy score's gradient on these rows, with fresh noise."""
    features, scores = features[rows], scores[rows]
    noise = rng.standard_normal((2, len(scores), noise_inputs(features.shape[1])))
    return energy_gradient(weights, features, scores, noise)


def centre_and_spread(scores: Floats, min_cell: int = 1) -> tuple[float, float]:
    """The scores' mean and spread, with at least `min_cell` at each end pulled in."""
    pulled = winsorised(scores, min_cell)
    centre = float(pulled.mean())
    return centre, float(pulled.std()) if np.ptp(pulled) > 0 else abs(centre) or 1.0


def require_whole(value: object, name: str, least: int, most: float = np.inf) -> None:
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not least <= int(value) <= most
    ):
        limit = f" to {most}" if most < np.inf else ""
        raise InputError(f"{name} must be a whole number from {least}{limit}; got {value!r}.")
