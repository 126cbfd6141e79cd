"""Keeps the rows of a site's models from differing by a few people.

Means of two such sets of rows could be subtracted to give those people, and so could those of
all patients, the men and the women, if one patient's sex is not known.
"""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.policy import Policy

_NEAR = 10
_ROUNDING = 1e-6


def fewest_differing(policy: Policy) -> int:
    """The fewest people by which two releases may differ, if they differ at all."""
    return max(_NEAR, policy.min_cell)


def rows_to_drop(chosen: Bools, earlier: Sequence[Bools], units: Ints, fewest: int) -> Ints:
    """Rows of `chosen` without which it is nearer to being safe; none if it is safe.

    It is safe if it equals a linear combination of the `earlier` sets, or differs from every one
    by `fewest` people. Only `chosen` gives way, so that a model never costs an earlier one a row.
    Where any of its people will do, those whose rows come first go.
    """
    nothing = np.zeros(0, np.int64)
    if any(np.array_equal(chosen, one) for one in earlier):
        return nothing
    # An atom is the rows that lie in the same sets.
    sets = [*earlier, chosen]
    patterns, atom = np.unique(
        sum(one.astype(np.int64) << j for j, one in enumerate(sets)), return_inverse=True
    )
    members = (patterns[:, None] >> np.arange(len(sets))) & 1
    # A person whose rows lie in several atoms counts for a share in each.
    unit, where = np.divmod(np.unique(units * len(patterns) + atom), len(patterns))
    people = np.bincount(where, 1 / np.bincount(unit)[unit]).astype(float)
    if people[patterns > 0].min(initial=fewest) >= fewest:
        return nothing
    excess = _least_residuals(members[:, :-1], members[:, -1], people)
    distance = people @ np.abs(excess)
    if not _ROUNDING < distance < fewest - _ROUNDING:
        return nothing
    surplus = np.flatnonzero(chosen & (excess > _ROUNDING)[atom])
    if len(surplus) and excess.min() > -_ROUNDING:
        return surplus
    # Rows that it lacks cannot be added, so others join them.
    joining = pd.unique(units[chosen])[: math.ceil(fewest - distance - _ROUNDING)]
    return np.flatnonzero(chosen & np.isin(units, joining))


def _least_residuals(X: Ints, y: Ints, weights: Floats) -> Floats:
    """Those of the regression through the origin with the least weighted absolute error."""
    from scipy.optimize import linprog

    dual = linprog(-y, A_eq=X.T, b_eq=np.zeros(X.shape[1]), bounds=np.c_[-weights, weights])
    residuals: Floats = y + X @ dual.eqlin.marginals
    return residuals
