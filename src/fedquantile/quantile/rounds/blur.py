"""A site's rows with secret noise, from which its answers are computed.

Sums at several points are many exact equations in few rows, and someone who knows the rows' columns
could solve them. With noise that is the same in every answer, they solve for the noisy values only.
"""

import hashlib
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.quantile.linear import correlation

# In standard deviations. The first two move the slopes; the matrices only scale steps and errors.
OUTCOME_BLUR, GRADIENT_BLUR, MATRIX_BLUR = 0.008, 0.05, 0.25
_SMALL_SITE_BLUR = 2.0  # over the people: a small site's wide window leaves room for more


class Blurred(NamedTuple):
    """The outcome with its noise, and two draws of noise with the terms' own covariance."""

    y: Floats
    width: float  # the smaller deviations of the outcome's noise
    for_gradient: Floats
    for_matrices: Floats


def secret_draws(data: ScreenedRows) -> tuple[np.random.Generator, Ints]:
    """A generator that the rows seed, so that no one else can draw from it; and each row's draw."""
    columns = (*data.table.values, data.y, *([] if data.event is None else [data.event]))
    order = np.lexsort(columns)
    cells = np.array([values[order] for values in columns], dtype=float)
    rng = np.random.default_rng(int.from_bytes(hashlib.sha256(cells.tobytes()).digest()))
    return rng, np.argsort(order)


def blurred(data: ScreenedRows, centred: Floats) -> Blurred:
    rng, place = secret_draws(data)
    scales = noise_scales(data.y, centred) * max(OUTCOME_BLUR, _SMALL_SITE_BLUR / data.n_people)
    y = data.y + scales * rng.standard_normal(len(place))[place]
    covariance = centred.T @ centred / len(place)
    values, vectors = np.linalg.eigh(correlation(covariance))
    root = vectors * np.sqrt(values.clip(0)) @ vectors.T * np.sqrt(covariance.diagonal())
    first, second = rng.standard_normal((2, *centred.shape))[:, place] @ root
    width = float(np.quantile(scales, 0.1))
    return Blurred(y, width, GRADIENT_BLUR * first, MATRIX_BLUR * second)


def noise_scales(y: Floats, centred: Floats) -> Floats:
    """The residuals' spread, or less for a row among close outcomes, as in a skewed law's foot."""
    distinct, rank = np.unique(y, return_inverse=True)
    reach = max(len(distinct) // 10, 1)
    low, high = np.maximum(rank - reach, 0), np.minimum(rank + reach, len(distinct) - 1)
    local = 0.4 * len(distinct) * (distinct[high] - distinct[low]) / np.maximum(high - low, 1)
    pulled = y.clip(distinct[reach // 4], distinct[-1 - reach // 4])
    pulled = pulled - pulled.mean()
    spreads = np.linalg.norm(centred, axis=0)
    unit = centred / np.where(spreads > 0, spreads, 1)
    residuals = pulled - unit @ np.linalg.lstsq(unit, pulled)[0]
    # An outcome that is exactly linear still needs a window.
    floor = max(1e-6 * float(np.median(np.abs(pulled))), 1e-60)
    scales: Floats = np.minimum(local, 1.48 * np.median(np.abs(residuals))).clip(floor)
    return scales
