"""Whole studies with the sites in this process, reached through the same sealed parcels."""

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import fedquantile as fq
from fedquantile.errors import InputError, NotIdentifiedError, SourceWarning
from fedquantile.flower.coordinator import Coordinator, Plan
from fedquantile.flower.environment import LiveError, QuorumError
from fedquantile.flower.parcel import Absence, seal, unseal
from fedquantile.quantile.combined import model_state
from tests.flower.consortium import SITES, STUDY, logged, table


class Direct:
    """A transport. `meddle(site, number, reply)` may replace a site's reply to its nth request."""

    def __init__(self, sites, meddle=lambda site, number, reply: reply):
        self.sites = sites
        self.meddle = meddle
        self.asked = dict.fromkeys(sites, 0)

    def online(self):
        return set(self.sites)

    def exchange(self, parcels, timeout):
        self.asked |= {site: self.asked[site] + 1 for site in parcels}
        return {
            site: self.meddle(site, self.asked[site], self.sites[site].handle(parcel))
            for site, parcel in parcels.items()
        }


@pytest.fixture
def sites(consortium, tmp_path):
    def sites(names=SITES, **settings):
        return {name: consortium.site(name, tmp_path, **settings) for name in names}

    return sites


@pytest.fixture
def run(consortium, tmp_path):
    def run(transport, quorum=None, study=STUDY, **plan):
        session = consortium.session(transport, [], study=study, quorum=quorum)
        coordinator = Coordinator(session, Plan(study, tmp_path / "out", **plan))
        coordinator.run(wait=0)
        return coordinator

    return run


def absences(folder):
    """The reason for each site and stage that it missed, from the written result."""
    rows = pd.read_csv(folder / "out" / "participation.csv").query("not took_part")
    return {(row.site, row.stage): row.reason for row in rows.itertuples()}


def in_process(sites, **settings):
    rows = pd.concat([table(site).assign(site=site) for site in sites])
    model = fq.FederatedQuantileRegressor(study=STUDY, **settings)
    return model.fit(rows[["age", "dose", "smoker"]], rows.cost, sites=rows.site)


def assert_same_fit(model, expected):
    assert model.sites_ == expected.sites_
    pd.testing.assert_frame_equal(model.coef_table(), expected.coef_table(), rtol=1e-9)


@pytest.mark.parametrize("method", ["one-shot", "iterative", "exact"])
def test_each_method_gives_its_result_in_process(sites, run, tmp_path, method):
    policy = fq.Policy(allow_unsmoothed_rounds=method == "exact")
    ends = sites(policy=policy)
    run(Direct(ends), settings={"method": method})
    model = fq.load(tmp_path / "out" / "model.json")
    assert_same_fit(model, in_process(SITES, method=method, policy=policy))
    assert not absences(tmp_path)
    for name, site in ends.items():
        site.require_success()
        assert len(logged(tmp_path / f"{name}.log")) == model_state(model).rounds
        assert fq.load(tmp_path / f"{name}.predictor.json").site_ == name


def test_a_site_that_never_connects_is_named_in_the_result(sites, run, tmp_path):
    model = run(Direct(sites(SITES[:2])), quorum=2).model
    assert_same_fit(model, in_process(SITES[:2]))
    assert model.sites_left_out_ == {"west": "It did not connect in time."}
    stages = ["Connection", "Summaries", "Coefficients", "Predictors"]
    assert absences(tmp_path) == {("west", stage): "did not connect in time" for stage in stages}


def test_below_the_quorum_nothing_is_released_or_written(sites, run, tmp_path):
    ends = sites(SITES[:2])
    with pytest.raises(QuorumError, match=r"2 site.*quorum of 3 \('west' did not connect"):
        run(Direct(ends))
    assert not list(tmp_path.iterdir())
    with pytest.raises(LiveError, match="coordinator stopped the study"):
        ends["north"].require_success()


def test_a_site_that_is_too_slow_in_the_rounds_leaves_the_fit(sites, run, tmp_path):
    def meddle(site, number, reply):
        return Absence.TIMED_OUT if site == "west" and number > 2 else reply

    transport = Direct(sites(), meddle)
    with pytest.warns(SourceWarning, match="west"):
        model = run(transport, quorum=2, settings={"method": "iterative"}).model
    remaining = in_process(SITES[:2], method="iterative")
    assert model.sites_ == remaining.sites_
    assert model.sites_left_out_ == {"west": "It did not answer in time."}
    found, expected = model.coef_table(), remaining.coef_table()
    # The two searches start apart, and each stops once its step is short.
    assert (abs(found.estimate - expected.estimate) < 0.3 * expected.std_error).all()
    np.testing.assert_allclose(found.std_error, expected.std_error, rtol=0.05)
    assert set(absences(tmp_path)) == {("west", "Coefficients"), ("west", "Predictors")}
    assert transport.asked["west"] == 4  # the summary, two rounds and the farewell


def test_a_site_that_refuses_the_rounds_still_gets_its_predictor(sites, run, tmp_path):
    ends = sites(SITES[:2], policy=fq.Policy(allow_unsmoothed_rounds=True)) | sites(["west"])
    with pytest.warns(SourceWarning, match="west"):
        model = run(Direct(ends), quorum=2, settings={"method": "exact"}).model
    assert model.sites_ == SITES[:2]
    assert absences(tmp_path) == {("west", "Coefficients"): Absence.POLICY.meaning}
    with pytest.raises(LiveError, match=r"allow_unsmoothed_rounds.*predictor was written"):
        ends["west"].require_success()


def test_a_quorum_is_not_enough_if_the_model_is_no_longer_identified(sites, run, tmp_path):
    lacking = {"north": "age", "south": "dose"}
    ends = {s: sites([s], frame=table(s).drop(columns=c))[s] for s, c in lacking.items()}
    with pytest.raises(NotIdentifiedError, match=r"'age'.*'dose'.*'west' did not connect"):
        run(Direct(ends), quorum=2)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("fault", ["other key", "old reply", "other name", "cut off", "two"])
def test_a_reply_that_is_not_the_sites_own_is_refused(consortium, sites, run, tmp_path, fault):
    west, south = consortium.keys["west"], consortium.work("south", tmp_path).summary

    def meddle(site, number, sealed):
        if (site, number) != ("west", 1):
            return sealed
        reply = unseal(sealed, west.card.public_key)
        changes = {
            "other key": {},
            "old reply": {"nonce": b"earlier"},
            "other name": {"messages": (south,)},
            "cut off": {"messages": (reply.messages[0][:500],)},
            "two": {"messages": reply.messages * 2},
        }
        signer = consortium.keys["south" if fault == "other key" else "west"]
        return seal(replace(reply, **changes[fault]), signer.key)

    with pytest.raises(QuorumError, match="'west' sent a reply that is damaged, or not its own"):
        run(Direct(sites(), meddle))


def test_a_late_failure_is_reported_and_the_model_is_kept(sites, run, tmp_path):
    ends = sites()
    (tmp_path / "west.predictor.json").mkdir()
    with pytest.raises(QuorumError, match="Predictors: 2 site"):
        run(Direct(ends))
    assert fq.load(tmp_path / "out" / "model.json").sites_ == SITES
    assert absences(tmp_path) == {("west", "Predictors"): Absence.DATA.meaning}


def test_a_classification_has_label_sets_and_no_model(sites, run, tmp_path):
    study = fq.Study(
        outcome="smoker", columns=STUDY.columns[:2], task="classification", classes=("no", "yes")
    )
    assert run(Direct(sites(study=study)), study=study).model is None
    assert len(list((tmp_path / "out" / "summaries").iterdir())) == 3
    predictor = fq.load(tmp_path / "north.predictor.json")
    assert predictor.predict_set(table("new", 5))[1].shape == (5, 2, 1)


def test_neural_rounds_give_their_target_a_predictor_that_covers(sites, run, tmp_path):
    run(Direct(sites(policy=fq.Policy(allow_networks=True))), targets=["north"], network_rounds=5)
    assert not absences(tmp_path)
    kinds = [entry["kind"] for entry in logged(tmp_path / "south.log")]
    assert kinds == ["summary", "network-profile", *["network-train-reply"] * 4]
    predictor, new = fq.load(tmp_path / "north.predictor.json"), table("new", 2000)
    weights = predictor.source_weights_.set_index("source")["score_weight"].to_dict()
    # The sites are alike, so the learnt ratio is near 1 and the sources share about half.
    assert weights["south"] == weights["west"] == pytest.approx(0.25, abs=0.01)
    lower, upper = predictor.predict_interval(new)[1][:, :, 0].T
    # With 49 calibration rows, coverage is Beta(45, 5): outside these limits 1 time in 1,000.
    assert 0.71 < ((lower <= new.cost) & (new.cost <= upper)).mean() < 0.99


def test_a_target_that_refuses_networks_is_named_and_the_rest_go_on(sites, run, tmp_path):
    ends = sites(["north"]) | sites(SITES[1:], policy=fq.Policy(allow_networks=True))
    run(Direct(ends), quorum=2, targets=["north"])
    assert set(absences(tmp_path)) == {("north", "Networks for 'north'"), ("north", "Predictors")}
    assert len(list(tmp_path.glob("*.predictor.json"))) == 2


@pytest.mark.parametrize(
    ("plan", "text"),
    [
        ({"targets": ["east"]}, "'east', which no card"),
        ({"confidence_level": 95}, "between 0 and 1"),
        ({"settings": {"method": "exact", "random_effects": True}}, "random_effects"),
    ],
)
def test_an_impossible_plan_is_refused_before_any_release(tmp_path, plan, text):
    with pytest.raises(InputError, match=text):
        Plan(STUDY, tmp_path, **plan).check(SITES)
