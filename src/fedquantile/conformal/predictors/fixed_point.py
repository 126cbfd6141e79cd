"""Matrix products whose bits do not depend on the other rows of the batch.

BLAS adds in an order that depends on the shapes. Sums of whole numbers below 2^53 are exact in any
order, so both factors are put on a grid first.
"""

import numpy as np

from fedquantile.arrays import Floats

GRID = 2.0**18  # features are whole multiples of 1 / GRID
REACH = 16.0  # and no larger than this
_FEATURE_BITS = 22


def on_grid(values: Floats) -> Floats:
    """`values`, held within ±REACH, as whole numbers of grid steps."""
    steps: Floats = values.clip(-REACH, REACH)
    steps *= GRID
    return np.rint(steps, out=steps)


def product(weights: Floats, steps: Floats) -> Floats:
    """weights @ (steps / GRID), for weights (outputs, features) and steps (features, rows).

    Each output's weights are rounded to 31 − log2(features) bits of the largest.
    """
    whole, unit = in_units(weights)
    result: Floats = (whole @ steps) * (unit / GRID)
    return result


def precise_product(weights: Floats, steps: Floats) -> Floats:
    """The same, with a second product for what the rounding of the weights leaves."""
    whole, unit = in_units(weights)
    result = product(weights - whole * unit, steps)
    result += (whole @ steps) * (unit / GRID)
    return result


def in_units(weights: Floats) -> tuple[Floats, Floats]:
    """The weights as whole numbers, and the unit of each output's."""
    bits = 53 - _FEATURE_BITS - max(weights.shape[1] - 1, 1).bit_length()
    largest = np.maximum(np.abs(weights).max(axis=1, keepdims=True, initial=0), 1e-200)
    unit = np.ldexp(1.0, np.frexp(largest)[1] - bits)
    return np.rint(weights / unit), unit


def row_sums(values: Floats) -> Floats:
    """Each row's sum, added in the same order however many rows there are."""
    sums: Floats = np.ascontiguousarray(values).sum(axis=-1)
    return sums
