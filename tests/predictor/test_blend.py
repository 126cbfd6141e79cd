import numpy as np
from scipy.optimize import minimize

from fedquantile.predictor.blend import blend, even_prior
from fedquantile.predictor.losses import LogScale, Robust, Softmax, softmax


def test_it_recovers_weights_and_gives_none_to_a_harmful_candidate():
    rng = np.random.default_rng(0)
    candidates = rng.normal(size=(3, 1, 2000))
    y = 5 + np.tensordot([1.5, 0.3, -1], candidates, 1) + 0.1 * rng.standard_t(2, 2000)
    fitted = blend(candidates, y, Robust(), even_prior(3, 0.4))
    np.testing.assert_allclose(fitted.weights[:2], [1.5, 0.3], atol=0.06)
    np.testing.assert_allclose(fitted.intercept, 5, atol=0.06)
    assert fitted.weights[2] == 0


def test_for_classes_it_agrees_with_a_general_optimiser():
    rng = np.random.default_rng(1)
    candidates = rng.normal(size=(3, 4, 500))
    truth = np.tensordot([1.2, 0.4, -0.5], candidates, 1) + np.arange(4)[:, None] / 2
    y = np.eye(4)[(truth + rng.gumbel(size=(4, 500))).argmax(axis=0)].T

    def shares(values):
        return softmax(np.tensordot(values[:3], candidates, 1) + values[3:, None])

    bounds = [(0, None)] * 3 + [(None, None)] * 4
    best = minimize(lambda v: -(y * np.log(shares(v))).sum(), np.zeros(7), bounds=bounds).x
    fitted = blend(candidates, y, Softmax(), even_prior(3, prior_sd=100))
    np.testing.assert_allclose(softmax(fitted.scores(candidates)), shares(best), atol=0.01)


def test_a_log_scale_is_stretched_to_the_errors_true_size():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(1, 1, 5000))
    errors = np.abs(rng.normal(size=5000)) * np.exp(0.7 * x[0] - 2)
    fitted = blend(x / 2, errors, LogScale(), even_prior(1, 0.4))
    np.testing.assert_allclose(fitted.weights, 1.4, atol=0.06)
    np.testing.assert_allclose(np.exp(fitted.intercept + 2), np.sqrt(2 / np.pi), rtol=0.05)
