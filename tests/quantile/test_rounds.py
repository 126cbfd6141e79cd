"""Further rounds against the pooled fit with an intercept for each site."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import fedquantile as fq
from fedquantile.disclosure.site import Site
from fedquantile.quantile.combined import model_state
from fedquantile.quantile.federated import restore_model
from fedquantile.quantile.model import PlanState
from fedquantile.quantile.rounds.refine import Refinement
from fedquantile.quantile.rounds.server import RoundsServer
from fedquantile.quantile.rounds.site import site_answer
from fedquantile.quantile.solver.exact import solve
from fedquantile.tables.rows import make_rows
from tests.quantile.federations import SLOPES, fitted, noted, rows, site_fits, z_scores

OPEN = fq.Policy(allow_unsmoothed_rounds=True)
QUANTILES = [0.2, 0.5]
pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")


def study(sites, size, columns=3, seed=0):
    rng = np.random.default_rng(seed)
    site = np.arange(sites * size) // size
    X = rng.normal(size=(len(site), columns)) + rng.normal(size=(sites, 1))[site]
    return X, X.sum(axis=1) + rng.normal(size=sites)[site] + rng.normal(size=len(site)), site


def run(data, method="iterative", quantiles=QUANTILES, **more):
    return fitted(data, quantiles, method=method, policy=OPEN, **more)


def pooled(X, y, site, weights=None, quantiles=QUANTILES):
    dummies = site[:, None] == np.unique(site)[1:]
    return solve(np.column_stack([X, dummies]), y, quantiles, weights).coef[:, : X.shape[1]]


def errors(model):
    return model.coef_table()["std_error"].to_numpy().reshape(len(model.quantiles_), -1)


def loss(slopes, X, y, site):
    """At each quantile, with each site's best intercept."""
    total = np.zeros(len(QUANTILES))
    for q, tau in enumerate(QUANTILES):
        for r in (y[site == k] - X[site == k] @ slopes[q] for k in np.unique(site)):
            r = r - np.quantile(r, tau, method="inverted_cdf")
            total[q] += r @ (tau - (r < 0))
    return total


class Stepped:
    """One model's rounds from any start, with its sites' rows at hand."""

    def __init__(self, X, y, site, start=None):
        self.sites = {
            str(k): Site(make_rows(X[site == k], y[site == k]), site=str(k), policy=OPEN).data
            for k in np.unique(site)
        }
        model = fq.FederatedQuantileRegressor(QUANTILES)
        summaries = [
            model.summarize(X[site == k], y[site == k], site=str(k)) for k in np.unique(site)
        ]
        self.model = Refinement(
            model_state(model.combine(summaries)), site_fits(summaries).summaries, "iterative"
        )
        (self.search,) = self.model.searches
        if start is not None:
            self.search.query = replace(self.search.query, points=np.tile(start, (1, 2, 1)))

    def result(self):
        return restore_model(alone(self.model.state("Go on.")))


def steps(models, gone=()):
    """Yields each request once it is answered. The sites `gone` answer only the first."""
    server = RoundsServer(None, {name: one.model.searches for name, one in models.items()})
    while server.answered < 12 and (request := server.request()):
        answers = {
            site: site_answer({name: one.sites[site] for name, one in models.items()}, request)
            for site in request.sites
            if request.number == 1 or site not in gone
        }
        server.check(answers, dict.fromkeys(answers, ""))
        server.receive(answers)
        yield request


@pytest.mark.parametrize(("method", "apart", "rounds"), [("iterative", 1, 3), ("exact", 0.3, 8)])
def test_the_rounds_reach_the_pooled_fit_with_site_intercepts(method, apart, rounds):
    X, y, site = study(20, 50)
    model = run((X, y, site), method)
    assert model_state(model).rounds <= rounds
    assert np.abs(z_scores(model, pooled(X, y, site))).max() < apart
    below = [y[site == k, None] < model.predict(X[site == k], site=str(k)) for k in range(20)]
    np.testing.assert_allclose(np.vstack(below).mean(axis=0), QUANTILES, atol=0.015)


@pytest.mark.parametrize("method", ["iterative", "exact"])
def test_standard_errors_tend_to_the_known_ones(method):
    X, y, site = study(4, 5000)
    model = run((X + 10, y, site), method, rounds=3)
    known = np.array([0.4 / 0.28, 0.5 / 0.3989]) / np.sqrt(len(y))
    lever = np.sqrt(1 + np.square((X + 10).mean(axis=0)).sum())
    np.testing.assert_allclose(errors(model), np.outer(known, [lever, 1, 1, 1]), rtol=0.12)
    across = model_state(model).result.covariance[1, 5]
    assert across / errors(model)[:, 1].prod() == pytest.approx(0.5, abs=0.05)


def test_units_only_rescale_the_fit():
    X, y, site = study(4, 150)
    scales = np.array([1e-6, 1, 1e9])
    plain, other = run((X, y, site)), run((X * scales + [0, 1e6, 0], 1e9 * y, site))
    assert np.abs(z_scores(plain, other.coef_ * scales / 1e9)).max() < 0.3
    np.testing.assert_allclose(errors(other)[:, 1:] * scales / 1e9, errors(plain)[:, 1:], rtol=0.2)


@settings(max_examples=8)
@given(seed=st.integers(0, 999), start=st.sampled_from([-30.0, 0.0, 3.0, 1e4]))
def test_from_any_start_no_round_makes_the_loss_worse(seed, start):
    X, y, site = study(4, 100, seed=seed)
    X[:, 2] = np.arange(400) % 25 == 0
    one = Stepped(X, y + 20 * X[:, 2], site, np.full(3, start))
    data = X, y + 20 * X[:, 2], site
    losses = [loss(np.full((2, 3), start), *data)]
    losses += [loss(one.result().coef_, *data) for _ in steps({"one": one})]
    assert (np.diff(losses, axis=0) < 3e-3 * np.array(losses[1:])).all()
    if not noted(one.result(), "still moving"):
        assert (losses[-1] < 1.01 * loss(pooled(*data), *data)).all()


def test_slopes_that_have_not_settled_say_so():
    one = Stepped(*study(5, 40), start=[4.0, -3, 0])
    next(steps({"one": one}))
    assert noted(one.result(), "still moving") and (one.result().coef_ == [4, -3, 0]).all()
    assert noted(run(study(5, 40), quantiles=[0.04]), "fewer than 2 rows beyond")


@pytest.mark.parametrize("seed", range(3))
def test_a_level_of_28_rows_over_seven_sites_stays_near_the_pooled_fit(seed):
    X, y, site = study(7, 200, seed=seed)
    X[:, 2] = np.arange(1400) % 50 == 0
    y = np.exp(y / 3) + 5 * X[:, 2] * np.random.default_rng(seed).exponential(size=1400)
    model = run((X, y, site), quantiles=[0.1, 0.9])
    error = np.sqrt(0.9 * 0.1 / 28) / (0.1 / 5)  # the level's, at 0.9, from its exponential law
    best = fq.QuantileRegressor([0.1, 0.9])
    best.fit(pd.DataFrame(X).assign(site=site.astype(str)), y)
    assert np.abs(model.coef_ - best.coef_[:, :3])[:, :2].max() < 0.06
    assert np.abs(model.coef_ - best.coef_[:, :3])[:, 2].max() < 2 * error
    assert noted(model, "0.9, too few rows near the pooled fit inform 'x2'")


def test_whole_numbers_give_the_jittered_fit():
    X, y, site = study(5, 300)
    X, y = (X > 0).astype(float), np.round(y / 2)
    noises = np.random.default_rng(0).uniform(-0.5, 0.5, (20, len(y)))
    jittered = np.mean([pooled(X, y + noise, site) for noise in noises], axis=0)
    assert np.abs(z_scores(run((X, y, site)), jittered)).max() < 0.6


def test_a_site_of_mostly_zeros_counts_as_it_does_in_the_pooled_fit():
    X, y, site = study(3, 400, columns=1)
    y[(site == 0) & (np.arange(1200) % 4 > 0)] = 0
    assert np.abs(z_scores(run((X, y, site)), pooled(X, y, site))).max() < 0.6


def test_a_site_may_lack_a_level():
    X, y, site = study(4, 200, columns=1)
    arm = np.where(site == 0, 1 + np.arange(800) % 2, np.arange(800) % 3)
    frame = pd.DataFrame({"x": X[:, 0], "arm": np.array(list("abc"))[arm], "region": site // 2})
    best = pooled(np.column_stack([X, arm == 1, arm == 2]), y + arm, site)
    assert np.abs(z_scores(run((frame, y + arm, site), "exact"), best)).max() < 0.5


def test_sites_with_different_columns_are_pooled_in_sets_and_joined():
    """Of 160 intervals at 90%."""
    scores = []
    for seed in range(40):
        data = rows(seed, [100] * 5, lacks=["a", "a", "d"])
        model = fitted(data, method="iterative")
        scores.append(z_scores(model, SLOPES))
    assert 0.83 < np.mean(np.abs(scores) < 1.645) < 0.96
    assert "then joined" in model.standard_errors_ and model.sites_ == tuple(np.unique(data.sites))
    below = data.y[:100] < model.predict(data.X[:100], site="s0")
    assert below.mean() == pytest.approx(0.5, abs=0.05)
    apart = fitted(rows(0, [100] * 2, lacks=["a"]), method="iterative")
    assert noted(apart, "nothing to pool") and model_state(apart).rounds == 1


def test_a_set_of_sites_may_lack_the_reference_level():
    X, y, site = study(4, 300, columns=2)
    arm = np.where(site < 2, 1 + np.arange(1200) % 2, np.arange(1200) % 3)
    frame = pd.DataFrame({"x": X[:, 0], "z": X[:, 1], "arm": np.array(list("abc"))[arm]})
    model = run((frame.assign(z=frame.z.where(site >= 2)), y + arm, site))
    assert np.abs(z_scores(model, [1, 1, 1, 2])).max() < 3


def test_weights_and_groups_are_honoured_at_three_sites():
    X, y, site = study(3, 2000, columns=1)
    weights = np.where(X[:, 0] * (y - X[:, 0]) > 0, 300.0, 100.0)
    model = run((X, y, site), sample_weight=weights)
    assert np.abs(z_scores(model, pooled(X, y, site, weights))).max() < 0.5
    assert np.abs(z_scores(model, pooled(X, y, site))).min() > 2
    table = pd.DataFrame({"x": X[:, 0], "site": site.astype(str)})
    best = fq.QuantileRegressor(QUANTILES).fit(table, y, weights)
    np.testing.assert_allclose(errors(model)[:, 1] ** 2, best.coef_covariance_[:, 0, 0], rtol=0.4)

    copies = [a.repeat(4, axis=0) for a in (X, y, site, np.arange(len(y)))]
    grouped = run(copies[:3], groups=copies[3])
    assert "clusters within sites" in grouped.standard_errors_
    np.testing.assert_allclose(errors(grouped), errors(run((X, y, site))), rtol=0.2)


def test_a_site_that_drops_out_is_named_and_left_out():
    X, y, site = study(5, 80)
    one = Stepped(X, y, site, start=np.full(3, 0.7))
    list(steps({"one": one}, gone={"1"}))
    model, rest = one.result(), [a[site != 1] for a in (X, y, site)]
    assert model.sites_ == ("0", "2", "3", "4") and noted(model, "'1' dropped out")
    assert np.abs(z_scores(model, pooled(*rest))).max() < 0.7


def test_one_request_serves_several_models_each_on_its_own_rows():
    X, y, site = study(3, 200)
    few = X[:, 2] > np.median(X[:, 2]) - 2
    cases = {"all": (X, y, site), "few": (X[few, :2], y[few], site[few])}
    together = {name: Stepped(*case) for name, case in cases.items()}
    assert set(next(iter(list(steps(together)))).models) == set(cases)
    for name, case in cases.items():
        list(steps({name: (alone := Stepped(*case))}))
        np.testing.assert_array_equal(together[name].result().coef_, alone.result().coef_)


def alone(state):
    return PlanState(
        models=(state,), refusals={}, releases=state.releases, left_out=state.left_out, own_notes=()
    )
