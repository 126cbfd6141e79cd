"""Small designs with categories, ties and repeated rows, against a linear programme.

The tests take the first few. For more: python tests/quantile/solver/designs.py 5000
"""

import sys

import numpy as np
from scipy.optimize import linprog

from fedquantile.quantile.solver.exact import solve


def mean_loss(residuals, tau, weights=None):
    return np.average(residuals * (tau - (residuals < 0)), weights=weights)


def highs_loss(X, y, tau, weights=None):
    """The optimum of the dual linear programme."""
    w = np.ones(len(y)) if weights is None else weights
    A = np.column_stack([np.ones(len(y)), X]).T
    bounds = np.column_stack([(tau - 1) * w, tau * w])
    options = {"presolve": False, "dual_feasibility_tolerance": 1e-10}
    return -linprog(-y, A_eq=A, b_eq=np.zeros(len(A)), bounds=bounds, options=options).fun / w.sum()


def small_design(seed):
    """Of full rank. Its levels often have a whole number of rows below the quantile."""
    rng = np.random.default_rng(seed)
    while True:
        n = rng.choice([10, 20, 40, 100, 200, 400, 600])
        blocks = [rng.normal(size=(n, rng.integers(0, 4))).round(rng.choice([0, 1, 6]))]
        for levels in rng.integers(2, 7, rng.integers(1, 4)):
            shares = rng.dirichlet(np.ones(levels))
            codes = rng.choice(levels, n // 10, p=shares).repeat(10)
            codes = (
                rng.permutation(codes) if rng.random() < 0.6 else rng.choice(levels, n, p=shares)
            )
            blocks.append(codes[:, None] == np.unique(codes)[1:])
        X = np.column_stack(blocks).astype(float)
        y = (X @ rng.normal(size=X.shape[1]) + rng.standard_t(4, n)).round(rng.choice([0, 1, 6, 6]))
        if rng.random() < 0.3:
            again = rng.integers(0, n, n)
            X, y = X[again], y[again]
        if rng.random() < 0.15:
            y = np.maximum(y, np.median(y))
        weights = rng.integers(1, 4, n).astype(float) if rng.random() < 0.2 else None
        if np.linalg.matrix_rank(X - X[0]) == X.shape[1]:
            return X, y, rng.choice([0.02, 0.1, 0.25, 0.5, 0.75, 0.9]), weights


def excess_loss(seed):
    X, y, tau, weights = small_design(seed)
    best = highs_loss(X, y, tau, weights)
    return (mean_loss(solve(X, y, [tau], weights).residuals(X, y)[0], tau, weights) - best) / (
        best + 1e-3
    )


if __name__ == "__main__":
    print("Largest excess loss:", max(abs(excess_loss(seed)) for seed in range(int(sys.argv[1]))))
