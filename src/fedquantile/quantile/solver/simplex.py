"""HiGHS's simplex method, for the rare problem on which the interior-point method stalls."""

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.quantile.solver.interior import Optimum

_FAR = 1e7  # in units of `scale`; beyond it only a residual's sign matters
_TOLERANCES = {"primal_feasibility_tolerance": 1e-10, "dual_feasibility_tolerance": 1e-10}


def simplex(Z: Floats, r: Floats, tau: float, linear: Floats, scale: float) -> Optimum:
    """A corner of the optima of the problem that `interior_point` solves."""
    from scipy.optimize import linprog

    found = linprog(
        -(r / scale).clip(-_FAR, _FAR),
        A_eq=Z,
        b_eq=-linear,
        bounds=(tau - 1, tau),
        method="highs-ds",
        options={"presolve": False, **_TOLERANCES},
    )
    if not found.success:
        return Optimum(np.zeros(len(Z)), None, found.nit)
    return Optimum(-scale * found.eqlin.marginals, found.x, found.nit)
