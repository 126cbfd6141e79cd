import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from scipy.special import softmax
from scipy.stats import norm

import fedquantile as fq
from fedquantile import metrics
from fedquantile.conformal.neural.engression import Engression
from fedquantile.conformal.neural.network import TrainedNetworks
from fedquantile.conformal.neural.server import FederatedNetworks, train_networks
from fedquantile.conformal.neural.site import network_answerer
from fedquantile.conformal.protocols import ScoreFeatures
from fedquantile.disclosure import codec
from fedquantile.disclosure.federation import LocalFederation
from fedquantile.disclosure.messages.networks import ProfileRequest, TrainReply, TrainRequest
from fedquantile.disclosure.site import Site
from fedquantile.tables.rows import make_rows
from fedquantile.tables.typing import as_table

OPEN = fq.Policy(allow_networks=True)


def steps(site, X, scores, policy=OPEN, score="signed"):
    own = Site(make_rows(X, scores), site=site, policy=policy)
    return network_answerer(own, own.data.y, score)  # a site puts its rows in its own order


def gaussian(rng, n, x_mean=0.0, shift=0.0):
    X = x_mean + rng.standard_normal((n, 1))
    return X, X[:, 0] + shift + rng.standard_normal(n)


def rows_at(x):
    return ScoreFeatures(as_table(x[:, None]), np.zeros((len(x), 0)), 0)


class Recording(LocalFederation):
    """It keeps the last request, and loses the site `lost` after three rounds."""

    def ask(self, request, reply, sites=None):
        self.request = request
        replies = super().ask(request, reply, sites)
        return {site: one for site, one in replies.items() if site != "lost" or self.rounds <= 3}


@pytest.fixture(scope="module")
def sites():
    """Given x, the sources' scores are N(x − 2, 1) and N(x + 2, 1), in shares of ¾ and ¼."""
    rng = np.random.default_rng(0)
    return {
        "target": steps("target", *gaussian(rng, 1500, 0.5, -1)),
        "low": steps("low", *gaussian(rng, 1500, 0, -2)),
        "high": steps("high", *gaussian(rng, 500, 0, 2)),
    }


@pytest.fixture(scope="module")
def federation(sites):
    federation = Recording(sites)
    federation.trained = train_networks(federation, target="target")
    return federation


def test_twenty_rounds_find_the_sources_mixture_and_not_their_average(federation):
    x, probabilities = np.linspace(-1, 1, 5), np.array([0.05, 0.25, 0.5, 0.75, 0.95])
    noise = federation.trained.mixture.quantiles(rows_at(x), probabilities) - x[:, None]
    reached = 0.75 * norm.cdf(noise + 2) + 0.25 * norm.cdf(noise - 2)
    assert federation.rounds == 20
    assert federation.trained.shares == {"high": 0.25, "low": 0.75}
    # The average of the two, N(x − 1, 1), would reach 0.19 for 0.05 and 0.77 for 0.95.
    assert np.abs(reached - probabilities).max() < 0.07


def test_twenty_rounds_find_the_true_density_ratio(federation):
    X, scores = gaussian(np.random.default_rng(1), 500, 0.5, -1)
    x, noise = X[:, 0], scores - X[:, 0]
    mixture = norm.pdf(x) * (0.75 * norm.pdf(noise + 2) + 0.25 * norm.pdf(noise - 2))
    truth = np.log(norm.pdf(x - 0.5) * norm.pdf(noise + 1) / mixture)
    found = federation.trained.ratio.log_ratio(rows_at(x), scores[:, None], np.array([0.5]))[:, 0]
    assert np.abs(found - truth).mean() < 0.5 * np.abs(truth).mean()


def test_a_site_keeps_no_state_and_the_target_sends_no_generator(sites, federation):
    request = codec.encode(federation.request)
    assert sites["low"](request) == sites["low"](request)
    assert codec.decode(sites["target"](request), TrainReply).generator is None


def test_the_opt_in_is_enforced_in_every_round(federation):
    closed = steps("shy", *gaussian(np.random.default_rng(2), 50), policy=fq.Policy())
    for request in (ProfileRequest(), federation.request):
        with pytest.raises(fq.PolicyError, match=r"'shy'.*allow_networks"):
            closed(codec.encode(request))


def test_a_request_cannot_ask_for_unbounded_work(federation):
    request: TrainRequest = federation.request
    for change in ({"local_steps": 10**6}, {"ratio": request.generator}, {"pace": np.nan}):
        with pytest.raises(fq.SummaryError):
            replace(request, **change)


def test_sources_may_drop_out_or_use_other_units_but_not_another_score():
    rng = np.random.default_rng(3)
    sites = {site: steps(site, *gaussian(rng, 50)) for site in ("kept", "lost", "target")}
    X, scores = gaussian(rng, 50)
    federation = Recording(sites | {"grams": steps("grams", X, 1000 * scores)})
    with pytest.warns(fq.SourceWarning, match="'grams'.*units"):
        trained = train_networks(federation, target="target", rounds=5, local_steps=1)
    assert trained.shares == {"grams": 0, "kept": 0.75, "lost": 0.25}
    with pytest.raises(fq.InputError, match="needs the target 'lost'"):
        train_networks(Recording(sites), target="lost", rounds=5, local_steps=1)
    with pytest.raises(fq.SummaryError, match="'odd' use another"):
        odd = steps("odd", X, scores, score="absolute")
        train_networks(Recording(sites | {"odd": odd}), target="target")


def test_networks_trained_elsewhere_serve_only_their_target_and_its_fitting_rows(federation):
    trained = codec.decode(codec.encode(federation.trained), TrainedNetworks)
    X, y = gaussian(np.random.default_rng(4), 1500, 0.5, -1)
    cp, zero = fq.PersonalizedConformalRegressor(), np.zeros(1500)
    cp.fit(X, y, predictions=zero, sources=trained, site="target")
    assert sorted(cp.source_weights_["source"]) == ["high", "low"]
    with pytest.raises(fq.InputError, match="trained for site 'target'"):
        cp.fit(X, y, predictions=zero, sources=trained, site="low")
    with pytest.raises(fq.InputError, match="calibration rows out"):
        cp.fit_conformalize(X, y, predictions=zero, sources=trained, site="target")


def frame(rng, n):
    X = pd.DataFrame({"x": rng.standard_normal(n), "ward": rng.choice(["calm", "wild"], n)})
    return X, np.where(X["ward"] == "wild", 3, 0.5) * rng.standard_normal(n), np.zeros(n)


def test_the_papers_configuration_from_frames_to_a_file_that_needs_no_pytorch(tmp_path):
    rng = np.random.default_rng(5)
    cp = fq.PersonalizedConformalRegressor(
        conformity_score="absolute", distribution=Engression(steps=150), policy=OPEN
    )
    sources = FederatedNetworks(rounds=8)
    for site, columns in {"same": ["ward", "x"], "narrow": ["x"], "NORTH": ["x"]}.items():
        X, y, zero = frame(rng, 200)
        sources.add(cp, X[columns].assign(extra=X["x"] ** 2), y, site=site, predictions=zero)
    X, y, zero = frame(rng, 3000)
    cp.fit(X[:100], y[:100], predictions=zero[:100], sources=sources, site="north")
    cp.conformalize(X[100:1000], y[100:1000], predictions=zero[100:1000])
    bounds = cp.predict_interval(X[1000:], predictions=zero[1000:])[1]
    by_ward = metrics.coverage_by_group(y[1000:], bounds, X["ward"][1000:])
    assert sorted(cp.source_weights_["source"]) == ["narrow", "same"]
    # 3.3 standard errors, of calibration and test rows together: a false-alarm rate of 0.1%.
    assert metrics.coverage(y[1000:], bounds) == pytest.approx(0.9, abs=0.04)
    assert by_ward["size"][1] > 2 * by_ward["size"][0]

    cp.save(tmp_path / "predictor.json")
    X[1000:1001].to_json(tmp_path / "row.json", double_precision=15)
    program = (
        "import sys, fedquantile as fq, pandas as pd\n"
        "cp, row = fq.load('predictor.json'), pd.read_json('row.json')\n"
        "print(cp.predict_interval(row, predictions=[0])[1][0, 1, 0], 'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", program]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120)
    upper, imported = output.split()
    assert (float(upper), imported) == (pytest.approx(bounds[0, 1, 0], rel=1e-9), "False")


def test_label_sets_and_the_targets_own_opt_in():
    rng = np.random.default_rng(6)
    X = rng.standard_normal((3000, 3))
    p, classes = softmax(2 * X, axis=1), ["a", "b", "c"]
    y = np.array(classes)[(2 * X + rng.gumbel(size=X.shape)).argmax(axis=1)]
    cp = fq.PersonalizedConformalClassifier(classes=classes, policy=OPEN)
    sources = FederatedNetworks(rounds=5).add(cp, X[:200], y[:200], site="s", predictions=p[:200])
    target = {"X": X[200:1500], "y": y[200:1500], "predictions": p[200:1500], "site": "t"}
    cp.fit_conformalize(**target, sources=sources)
    sets = cp.predict_set(X[1500:], predictions=p[1500:])[1]
    # 3.3 standard errors.
    assert metrics.coverage(y[1500:], sets, classes=classes) == pytest.approx(0.9, abs=0.047)
    with pytest.raises(fq.PolicyError, match=r"'t'.*allow_networks"):
        cp.set_params(policy="default").fit(**target, sources=sources)


def test_many_small_alike_sources_learn_a_spread_that_turns_with_one_column():
    rng = np.random.default_rng(7)

    def site(n):
        X = rng.standard_normal((n, 6))
        spread = np.where(np.abs(X[:, 0]) < 0.7, 2.0, 0.5)
        return X, spread * np.abs(rng.standard_normal(n)), spread

    sites = {name: steps(name, *site(200)[:2]) for name in ["target", *"abcdefgh"]}
    mixture = train_networks(LocalFederation(sites), target="target").mixture
    X, _, spread = site(1000)
    rows = ScoreFeatures(as_table(X), np.zeros((len(X), 0)), 0)
    reached = 2 * norm.cdf(mixture.quantiles(rows, np.array([0.9]))[:, 0] / spread) - 1
    # The 0.9 quantile that ignores the columns is 0.097 off on average.
    assert np.abs(reached - 0.9).mean() < 0.09
