import numpy as np
import pytest
from scipy.linalg import block_diag

import fedquantile as fq
from fedquantile.quantile.ensemble import estimate as ensemble
from fedquantile.quantile.ensemble import information
from fedquantile.quantile.ensemble.align import align
from fedquantile.quantile.ensemble.projection import Projection
from tests.quantile.federations import fitted, rows, site_fits, summaries

MODEL = fq.FederatedQuantileRegressor(0.5)


def test_optimal_is_least_squares_with_the_covariances_error_written_out():
    """Against numerical derivatives of the projections and of the likelihood."""
    found = summaries(MODEL, rows(0, (900, 600, 300, 200), ["a", "bc", "d"]))
    given = site_fits(found)
    sites = align(given.summaries, [0.5], given.columns, [0.1] * 4).sites
    projection = Projection(sites, 4)
    slopes, noise = [s.fits[0, 1:] for s in sites], [s.covariances[0, 1:, 1:] for s in sites]
    evidence = ensemble.Evidence(slopes, [np.linalg.inv(one) for one in noise])
    start = ensemble.point_estimate(projection, evidence).slopes
    fitted, pairs = projection.covariance, np.transpose(np.triu_indices(4))
    steps = [1e-4 * (np.outer(*np.eye(4)[p]) + np.outer(*np.eye(4)[p[::-1]])) for p in pairs]

    def design(covariance):
        blocks = [
            np.linalg.solve(covariance[np.ix_(s.held, s.held)], covariance[s.held]) for s in sites
        ]
        return np.vstack([s.combinations @ one for s, one in zip(sites, blocks, strict=True)])

    def deviance(covariance):
        total = -np.linalg.slogdet(covariance)[1]
        for held, own, count in (site.block for site in sites):
            part = covariance[np.ix_(held, held)]
            total += count * (np.linalg.slogdet(part)[1] + np.trace(np.linalg.solve(part, own)))
        return total

    def curvature(a, b):
        return sum(s * t * deviance(fitted + s * a + t * b) for s in (1, -1) for t in (1, -1)) / 8

    moves = np.array([(design(fitted + s) - design(fitted - s)) @ start / 2 for s in steps]).T
    hessian = [[curvature(a, b) for a in steps] for b in steps]
    weight = np.linalg.inv(block_diag(*noise) + moves @ np.linalg.solve(hessian, moves.T))
    T, b = design(fitted), np.concatenate(slopes)
    covariance = np.linalg.inv(T.T @ weight @ T)
    expected = covariance @ T.T @ weight @ b

    estimate = ensemble.optimal(projection, evidence)
    assert estimate.slopes == pytest.approx(expected, abs=1e-5)
    assert estimate.misfit.sum() == pytest.approx((b - T @ expected) @ weight @ b, rel=1e-3)
    sandwich = sum(p @ v @ p.T for p, v in zip(estimate.influence, noise, strict=True))
    delta = np.tensordot(*estimate.error, axes=([1, 2], [1, 2]))
    assert sandwich + delta == pytest.approx(covariance, rel=1e-3)


@pytest.mark.parametrize("lacks", [["a", "bc", "d"], ["a", "d", "a", "d"]])
@pytest.mark.parametrize("limit", ["MAX_DENSE_TERMS", "MAX_DOUBLE_TERMS"])
def test_the_solvers_for_many_terms_agree_with_the_plain_one(lacks, limit, monkeypatch):
    data = rows(1, (500, 400, 300, 200), lacks)
    dense = fitted(data, conditional_independence=True)
    monkeypatch.setattr(information, limit, 0)
    iterative = fitted(data, conditional_independence=True)
    assert iterative.coef_ == pytest.approx(dense.coef_, abs=1e-4)
    assert iterative.coef_covariance_ == pytest.approx(dense.coef_covariance_, abs=1e-6)
    errors = [model.site_slopes().std_error.to_numpy() for model in (iterative, dense)]
    assert errors[0] == pytest.approx(errors[1], rel=0.15)
