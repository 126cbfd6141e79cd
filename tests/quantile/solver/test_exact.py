import itertools
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog

from fedquantile.errors import InputError, NotIdentifiedError, SolverError
from fedquantile.quantile.solver import interior, pilot, reduction
from fedquantile.quantile.solver.exact import solve
from tests.quantile.solver.designs import excess_loss, highs_loss, mean_loss

KINDS = [
    "gaussian",
    "skewed",
    "wild outcomes",
    "wild columns",
    "unequal noise",
    "rare dummy",
    "weights",
    "mostly exact",
    "ties",
    "counts",
    "zeros",
    "groups",
    "sorted",
]


def problem(kind, n, p, seed=0):
    rng = np.random.default_rng(seed)
    X, slopes, noise = rng.normal(size=(n, p)), rng.normal(size=p), rng.normal(size=n)
    if kind == "skewed":
        X = np.exp(1.5 * X)
        noise = rng.standard_t(2, n) * (1 + X[:, 0])
    elif kind == "wild outcomes":
        noise = rng.standard_cauchy(n)
    elif kind == "wild columns":
        X = rng.standard_cauchy((n, p))
    elif kind == "unequal noise":
        noise *= np.exp(1.5 * X[:, 0])
    elif kind == "rare dummy":
        X[:, -1], slopes[-1] = np.isin(np.arange(n), rng.choice(n, 3, replace=False)), 50
    elif kind == "mostly exact":
        noise *= rng.random(n) < 0.2
    elif kind == "groups":
        X = (np.arange(n)[:, None] % (p + 1) == np.arange(p)).astype(float)
    y = X @ slopes + noise
    if kind == "ties":
        X = (X > 0).astype(float)
        y = np.round(X.sum(axis=1) + noise)
    elif kind == "counts":
        y = rng.poisson(np.exp(0.3 * X[:, 0])).astype(float)
    elif kind == "zeros":
        y = np.maximum(noise + 0.1 * X[:, 0] - 0.7, 0)
    elif kind == "sorted":
        X, y = X[np.argsort(y)], np.sort(y)
    return X, y, np.exp(2 * rng.normal(size=n)) if kind == "weights" else None


def assert_optimal(X, y, quantiles, weights=None):
    solution = solve(X, y, quantiles, weights)
    for tau, r, loss in zip(quantiles, solution.residuals(X, y), solution.loss, strict=True):
        best = highs_loss(X, y, tau, weights)
        assert mean_loss(r, tau, weights) == pytest.approx(best, rel=1e-8, abs=1e-12)
        assert loss == pytest.approx(best, rel=1e-8, abs=1e-12)
    assert all(certificate.holds for certificate in solution.certificates)


def assert_no_descent(X, y, tau, residuals):
    """Optimality at sizes too large for a full programme: only rows on the plane are free."""
    A = np.column_stack([np.ones(len(y)), X])
    on = np.abs(residuals) < 1e-9
    pull = (tau - (residuals[~on] < 0)) @ A[~on]
    distinct, counts = np.unique(A[on], axis=0, return_counts=True)
    bounds = np.column_stack([(tau - 1) * counts, tau * counts])
    assert linprog(np.zeros(len(counts)), A_eq=distinct.T, b_eq=-pull, bounds=bounds).success


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("n", "p"), [(60, 12), (1500, 6), (4000, 2)])
def test_the_loss_is_that_of_highs(kind, n, p):
    X, y, weights = problem(kind, n, p)
    assert_optimal(X, y, [0.5, 0.01, 0.8], weights)


@pytest.mark.parametrize("kind", ["rare dummy", "sorted", "ties", "skewed", "unequal noise"])
def test_100_000_hard_rows_are_solved_exactly(kind):
    X, y, _ = problem(kind, 100_000, 4)
    quantiles = [0.01, 0.5]
    for tau, residuals in zip(quantiles, solve(X, y, quantiles).residuals(X, y), strict=True):
        assert_no_descent(X, y, tau, residuals)


def test_3_000_000_rows_need_only_a_few_vectors():
    X, y, _ = problem("gaussian", 3_000_000, 2)
    tracemalloc.start()
    solution = solve(X, y, [0.7])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * y.nbytes
    assert_no_descent(X, y, 0.7, solution.residuals(X, y)[0])


@given(
    cells=st.lists(
        st.tuples(*[st.integers(-3, 3)] * 3, st.integers(1, 4)), min_size=4, max_size=30
    ),
    tau=st.sampled_from([0.001, 0.1, 0.25, 0.5, 0.999]),
)
def test_small_degenerate_problems_are_solved_or_refused(cells, tau):
    table = np.array(cells, dtype=float)
    X, y, weights = table[:, :2], table[:, 2], table[:, 3]
    if np.linalg.matrix_rank(X - X[0]) == 2:
        assert_optimal(X, y, [tau], weights)
    else:
        with pytest.raises(NotIdentifiedError):
            solve(X, y, [tau], weights)


@pytest.mark.parametrize("n", [200, 20_000])
@pytest.mark.parametrize("factor", [1e-6, 1e9, 1e-60])
def test_units_and_origins_only_rescale_the_fit(n, factor):
    X, y, _ = problem("gaussian", n, 3)
    plain = solve(X, y, [0.3])
    scales = np.array([factor, 3600.0, 1 / factor])
    moved = solve(X * scales + [0, 1.7e9, 0], (y + 2000) * factor, [0.3])
    np.testing.assert_allclose(moved.coef * scales / factor, plain.coef, rtol=1e-8)
    np.testing.assert_allclose(moved.loss / factor, plain.loss, rtol=1e-8)


def test_powers_of_the_year_fit_as_well_as_centred_ones():
    rng = np.random.default_rng(1)
    year = rng.integers(1990, 2021, (3000, 1)).astype(float)
    y = np.sin(year[:, 0] / 5) + rng.normal(size=3000)
    raw, centred = year ** [1, 2, 3], (year - 2005) ** [1, 2, 3]
    residuals = solve(raw, y, [0.6]).residuals(raw, y)[0]
    assert mean_loss(residuals, 0.6) == pytest.approx(highs_loss(centred, y, 0.6), rel=1e-8)


@pytest.mark.parametrize("n", [100, 20_000])
def test_how_far_an_outlier_lies_does_not_move_the_fit(n):
    X, y, _ = problem("gaussian", n, 3)
    fits = [solve(X, np.where(np.arange(n) < 3, far, y), [0.5]).coef for far in (1e2, 1e15)]
    np.testing.assert_allclose(*fits, rtol=1e-9)


@pytest.mark.parametrize("n", [240, 6000])
def test_edges_on_which_the_loss_is_all_but_flat_are_followed(n):
    X, y, _ = problem("groups", n, 5)
    X = np.column_stack([X, np.random.default_rng(4).normal(size=(n, 3))])
    solution = solve(X, y, 0.5 + 10.0 ** -np.arange(6, 15))
    assert solution.loss[-1] == pytest.approx(highs_loss(X, y, 0.5), rel=1e-9)
    assert max(certificate.infeasibility for certificate in solution.certificates) < 1e-10


@pytest.mark.parametrize("n", [240, 6000])
def test_among_many_optima_the_choice_does_not_depend_on_units(n):
    X, y, _ = problem("groups", n, 5)
    rescaled = solve(X * 1e-6, y * 1e9, [0.5]).coef / 1e15
    np.testing.assert_allclose(rescaled, solve(X, y, [0.5]).coef, atol=1e-6)


def test_whole_weights_repeat_rows():
    X, y, _ = problem("gaussian", 300, 3)
    counts = np.random.default_rng(2).integers(0, 4, 300)
    repeated = solve(X.repeat(counts, axis=0), y.repeat(counts), [0.37])
    np.testing.assert_allclose(solve(X, y, [0.37], 1e-9 * counts).coef, repeated.coef, rtol=1e-8)


@pytest.mark.parametrize("n", [50, 30_000])
def test_an_exact_plane_and_a_constant_are_recovered(n):
    X, _, _ = problem("gaussian", n, 3)
    exact = solve(X, 4 + X @ [1, -2, 3], [0.1, 0.5])
    np.testing.assert_allclose(exact.coef, [[1, -2, 3]] * 2, atol=1e-11)
    constant = solve(X, np.full(n, 7.0), [0.5])
    assert constant.intercept[0] == 7 and not constant.coef.any()


@pytest.mark.parametrize("n", [101, 10_001])
def test_without_columns_the_fit_is_the_sample_quantile(n):
    y = np.random.default_rng(3).normal(size=n)
    intercepts = solve(np.empty((n, 0)), y, [0.25, 0.5]).intercept
    np.testing.assert_allclose(intercepts, np.quantile(y, [0.25, 0.5], method="inverted_cdf"))


def test_collinear_and_constant_columns_are_named():
    X, y, _ = problem("gaussian", 700, 2)
    days = (np.arange(700)[:, None] % 7 == np.arange(7)).astype(float)
    with pytest.raises(NotIdentifiedError, match=r"Columns 'b', 'c' are collinear"):
        solve(np.column_stack([X, 1e9 + 1e3 * X[:, 1]]), y, [0.5], names="abc")
    with pytest.raises(NotIdentifiedError, match=r"Columns 'M', 'T', 'W', 'R', 'F', 'S', 'U' are"):
        solve(np.column_stack([X, days]), y, [0.5], names="abMTWRFSU")
    with pytest.raises(NotIdentifiedError, match=r"Constant.*'c'"):
        solve(np.column_stack([X, np.full(700, 0.1)]), y, [0.5], names="abc")


@pytest.mark.parametrize(
    "change",
    [
        {"quantiles": [1.0]},
        {"y": np.array([0, 1, np.nan])},
        {"X": np.array([[0], [1], [np.inf]])},
        {"weights": np.array([1, 1, -1])},
    ],
)
def test_unusable_arguments_are_refused(change):
    arguments = {"X": np.array([[0], [1], [2]]), "y": np.arange(3), "quantiles": [0.5]}
    with pytest.raises(InputError):
        solve(**{**arguments, **change})


def test_a_useless_guess_costs_only_time(monkeypatch):
    def useless(self, tau, sides):
        return pilot.Band(np.full(4, 5.0), np.arange(20), 1e-3)

    monkeypatch.setattr(pilot.Pilot, "band", useless)
    assert_optimal(*problem("gaussian", 2000, 3)[:2], [0.4])


def test_small_designs_with_categories_ties_and_repeated_rows_are_solved():
    assert max(abs(excess_loss(seed)) for seed in range(2000)) < 1e-8


def test_a_table_on_which_the_interior_point_method_stalls_is_solved():
    table = pd.read_csv(Path(__file__).with_name("stalls.csv"))
    for columns, order in itertools.product(itertools.permutations("abg"), "CF"):
        X = np.array(table[list(columns)], order=order)
        assert 600 * solve(X, table.y, [0.9]).loss[0] == pytest.approx(112.98001, abs=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_the_simplex_method_finishes_what_the_interior_point_method_leaves(monkeypatch, kind):
    monkeypatch.setattr(interior, "_MAX_ITERATIONS", 1)
    X, y, weights = problem(kind, 300, 4)
    assert_optimal(X, y, [0.03, 0.5], weights)


def test_the_certificate_rejects_methods_that_stop_early(monkeypatch):
    monkeypatch.setattr(interior, "_CONVERGED", 0.5)
    monkeypatch.setattr(interior, "_TRY_VERTEX", 0)
    monkeypatch.setattr(reduction, "simplex", interior.interior_point)
    with pytest.raises(SolverError, match="could not be certified"):
        solve(*problem("gaussian", 100, 3)[:2], [0.4])


@pytest.mark.parametrize("weighted", [False, True])
def test_a_plane_through_many_tied_rows_needs_no_interior_point(monkeypatch, weighted):
    X, y, _ = problem("ties", 3000, 5)
    weights = np.random.default_rng(1).uniform(0.5, 2, len(y)) if weighted else None
    monkeypatch.delattr(reduction, "interior_point")
    assert_optimal(X, y, [0.2, 0.5, 0.8], weights)
