import numpy as np
import pytest
import torch
from engression import engression
from scipy.stats import norm

import fedquantile as fq
from fedquantile.conformal.neural import network
from fedquantile.conformal.neural.engression import Engression

PROBABILITIES = np.array([0.05, 0.25, 0.5, 0.75, 0.95])


def spread(X):
    return 0.3 + 0.4 * (X[:, 1] + 1.7)


@pytest.fixture(scope="module")
def site():
    rng = np.random.default_rng(0)
    X = rng.uniform(-1.7, 1.7, (1000, 2))
    return X, X[:, 0] + spread(X) * rng.standard_normal(1000), rng.uniform(-1.5, 1.5, (200, 2))


@pytest.fixture(scope="module")
def generator(site):
    return Engression(steps=1000, learning_rate=0.002).fit(*site[:2])


def test_it_finds_the_true_quantiles_as_well_as_the_engression_package(site, generator):
    X, y, new = site
    torch.manual_seed(0)
    package = engression(
        torch.tensor(X).float(),
        torch.tensor(y[:, None]).float(),
        num_layer=2,
        hidden_dim=100,
        noise_dim=2,
        lr=0.005,
        num_epochs=200,
        verbose=False,
    )
    draws = package.sample(torch.tensor(new).float(), sample_size=400).numpy()[:, 0]
    theirs, ours = (
        np.quantile(draws, PROBABILITIES, axis=1).T,
        generator.quantiles(new, PROBABILITIES),
    )
    truth = new[:, :1] + spread(new)[:, None] * norm.ppf(PROBABILITIES)
    # Quantiles that ignore the columns are 0.8 from the truth.
    assert np.abs(ours - theirs).mean() < 0.15
    assert np.abs(ours - truth).mean() < min(0.15, 1.5 * np.abs(theirs - truth).mean())


def test_it_is_one_strictly_rising_function_of_a_single_row(site, generator):
    new, probabilities = site[2], norm.cdf(np.linspace(-6, 6, 200))
    together = generator.quantiles(np.asfortranarray(new), probabilities)
    assert (np.diff(together, axis=1) > 0).all()
    for row in (0, 7, 199):
        assert (generator.quantiles(new[row : row + 1], probabilities)[0] == together[row]).all()


def test_gradients_are_those_of_pytorch():
    rng = np.random.default_rng(0)
    X, y, noise = rng.normal(size=(50, 2)), rng.random(50), rng.normal(size=(2, 50, 1))
    weights = network.initial_weights(3, 7, rng)

    def by_pytorch(loss):
        flat = torch.tensor(weights, requires_grad=True)
        hidden, hidden_bias, output, output_bias = network.layers(flat, 3)
        inputs = torch.tensor(np.dstack([[X, X], noise]))
        loss(*((inputs @ hidden + hidden_bias).relu() @ output + output_bias)).mean().backward()
        return flat.grad.numpy()

    s = torch.tensor(y)
    energy = by_pytorch(lambda a, b: ((a - s).abs() + (b - s).abs() - (a - b).abs()) / 2)
    np.testing.assert_allclose(network.energy_gradient(weights, X, y, noise), energy, atol=1e-6)
    entropy = by_pytorch(lambda a, _: torch.nn.functional.binary_cross_entropy_with_logits(a, s))
    found = network.logistic_gradient(weights, np.c_[X, noise[0]], y)
    np.testing.assert_allclose(found, entropy, atol=1e-6)


def test_a_fit_follows_the_units(site):
    X, y, new = site
    plain = Engression(steps=20).fit(X, y).quantiles(new, PROBABILITIES)
    scaled = Engression(steps=20).fit(X, 1e9 * y + 5e9).quantiles(new, PROBABILITIES)
    assert scaled / 1e9 - 5 == pytest.approx(plain, abs=1e-4)


def test_glcp_with_it_covers_and_follows_the_noise(site):
    (X, y, new), coverage = site, []
    cp = fq.PersonalizedConformalRegressor(
        method="glcp", conformity_score="absolute", distribution=Engression()
    ).fit(X, y, predictions=X[:, 0])
    rng = np.random.default_rng(1)
    for _ in range(30):
        rows = rng.uniform(-1.7, 1.7, (149, 2))
        outcomes = rows[:, 0] + spread(rows) * rng.standard_normal(149)
        cp.conformalize(rows[:49], outcomes[:49], predictions=rows[:49, 0])
        upper = cp.predict_interval(rows[49:], predictions=rows[49:, 0])[1][:, 1, 0]
        coverage.append(np.mean(2 * norm.cdf((upper - rows[49:, 0]) / spread(rows[49:])) - 1))
    # False-alarm rate 0.1%.
    assert abs(np.mean(coverage) - 0.9) < 3.7 * np.std(coverage, ddof=1) / np.sqrt(30)
    widths = np.diff(cp.predict_interval(new, predictions=new[:, 0])[1][:, :, 0])[:, 0]
    assert np.corrcoef(widths, spread(new))[0, 1] > 0.9


def test_equal_scores_and_no_features():
    fit = Engression(steps=200).fit(np.zeros((30, 0)), np.full(30, 7.0))
    assert fit.quantiles(np.zeros((1, 0)), PROBABILITIES) == pytest.approx(7, abs=0.7)
