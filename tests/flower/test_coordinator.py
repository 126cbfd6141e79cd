"""Whole studies with the sites in this process, reached through the same sealed parcels."""

import hashlib

import pandas as pd
import pytest
from msgspec.structs import replace

import fedquantile as fq
from fedquantile.errors import InputError, NotIdentifiedError, SourceWarning
from fedquantile.flower.coordinator import Coordinator, Plan
from fedquantile.flower.environment import LiveError, QuorumError
from fedquantile.flower.parcel import Absence, seal, unseal
from fedquantile.notes import at_commands, recorded
from fedquantile.quantile.combined import model_state
from tests.flower.consortium import SITES, SMALL, STUDY, by_files, command, logged, table

EVERYONE = (*SITES, SMALL)
pytestmark = pytest.mark.filterwarnings("ignore:The site has 9 rows with an outcome, too few")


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
def said():
    return []


@pytest.fixture
def run(consortium, tmp_path, said):
    def run(transport, quorum=None, study=STUDY, invited=SITES, **plan):
        session = consortium.session(transport, said, sites=invited, study=study, quorum=quorum)
        coordinator = Coordinator(session, Plan(study, tmp_path / "out", **plan))
        with at_commands():
            coordinator.run(wait=0)
        return coordinator

    return run


def absences(folder):
    """The reason for each site and stage that it missed, from the written result."""
    rows = pd.read_csv(folder / "out" / "participation.csv").query("not took_part")
    return {(row.site, row.stage): row.reason for row in rows.itertuples()}


def assert_same_fit(model, folder):
    expected = fq.load(folder / "model.json")
    assert (model.sites_, model.n_rows_) == (expected.sites_, expected.n_rows_)
    pd.testing.assert_frame_equal(model.coef_table(), expected.coef_table(), check_exact=True)


def assert_near_the_pooled_fit(model, tables, within):
    """`within` is in standard errors."""
    rows = pd.concat(tables, names=["site"]).reset_index()
    X = rows[["age", "dose", "smoker", "site"]]
    with recorded():  # of the small sites' intercepts
        pooled = fq.QuantileRegressor([0.25, 0.5]).fit(X, rows.cost).coef_table()
    both = model.coef_table().merge(pooled, on=["quantile", "term"]).query("term != 'Intercept'")
    assert len(both) == 6
    assert (abs(both.estimate_x - both.estimate_y) < within * both.std_error_y).all()


def silent(site, after):
    """The site answers so many requests, and no more."""
    return lambda name, n, reply: Absence.TIMED_OUT if name == site and n > after else reply


@pytest.mark.parametrize(
    ("invited", "method", "exchanges"),
    [(SITES, "auto", 1), (SITES, "one-shot", 1), (SITES, "iterative", 3), (EVERYONE, "auto", 3)],
)
def test_the_results_are_the_file_workflows_and_all_is_logged(
    consortium, sites, run, tmp_path, invited, method, exchanges
):
    ends = sites(invited, roster=consortium.code(invited))
    model = run(Direct(ends), invited=invited, settings={"method": method}).model
    out, files = tmp_path / "out", by_files(tmp_path / "files", invited, "--method", method)
    for name in ("model.json", "coefficients.csv"):
        assert (out / name).read_bytes() == (files / name).read_bytes()
    assert (model_state(model).rounds, set(model.sites_)) == (exchanges, set(invited))
    assert not absences(tmp_path)
    for name, site in ends.items():
        site.require_success()
        sent = [*out.glob(f"summaries/*{name}.json"), *sorted(out.glob(f"answers/*{name}*"))]
        hashes = [hashlib.sha256(path.read_bytes()).hexdigest() for path in sent]
        assert len(hashes) == exchanges
        for log in (tmp_path / f"{name}.log", files / f"{name}.home/releases.jsonl"):
            assert [entry["sha256"] for entry in logged(log)] == hashes
        assert fq.load(tmp_path / f"{name}.predictor.json").site_ == name
    for source, output in ((out, "live.csv"), ("in", "files.csv")):
        assert command(files, "describe", "study.toml", source, "-o", output) == 0
    live, by_hand = (pd.read_csv(files / name) for name in ("live.csv", "files.csv"))
    pd.testing.assert_frame_equal(live, by_hand, check_like=True)


def test_totals_without_noise_give_the_pooled_fit(sites, run):
    ends = sites(policy=fq.Policy(allow_unsmoothed_rounds=True))
    model = run(Direct(ends), settings={"method": "exact"}).model
    assert_near_the_pooled_fit(model, {site: table(site) for site in SITES}, within=0.5)


def test_a_doubtful_round_goes_on_to_totals_which_need_no_code_at_large_sites(sites, run, said):
    tables = {site: table(site, 30) for site in SITES}
    model = run(Direct({s: sites([s], frame=rows)[s] for s, rows in tables.items()})).model
    assert model_state(model).rounds > 1
    assert model.sites_ == SITES
    assert any(line.startswith("There is no exact Table 1, since 'north'") for line in said)


@pytest.mark.parametrize("sizes", [(150, 150, 150, 1), (150, 150, 19, 3), (18, 17, 19, 16)])
def test_sites_of_any_size_take_part(consortium, sites, run, tmp_path, sizes):
    tables = {site: table(site, rows) for site, rows in zip(EVERYONE, sizes, strict=True)}
    code = consortium.code(EVERYONE)
    ends = {s: sites([s], frame=rows, roster=code)[s] for s, rows in tables.items()}
    with recorded():  # a small site's predictor has its warnings
        model = run(Direct(ends), invited=EVERYONE).model
    assert (set(model.sites_), model.n_rows_) == (set(EVERYONE), sum(sizes))
    assert_near_the_pooled_fit(model, tables, within=3)
    assert not absences(tmp_path)
    for site in ends.values():
        site.require_success()


def test_a_site_too_small_for_any_predictor_counts_and_fails_no_other(
    consortium, sites, run, tmp_path
):
    sizes, code = {"north": 19, "south": 18, "west": 19, SMALL: 4}, consortium.code(EVERYONE)
    ends = {s: sites([s], frame=table(s, rows), roster=code)[s] for s, rows in sizes.items()}
    with recorded():
        assert run(Direct(ends), invited=EVERYONE).model.n_rows_ == 60
    assert absences(tmp_path) == {(SMALL, "Predictors"): Absence.DATA.meaning}
    ends["north"].require_success()
    with pytest.raises(LiveError, match="The site has 4 rows"):
        ends[SMALL].require_success()


def test_a_small_site_without_the_code_is_told_how_and_is_in_the_next_run(
    consortium, sites, run, tmp_path, said
):
    heard, code = [], consortium.code(EVERYONE)
    ends = sites(EVERYONE, progress=heard.append)
    with pytest.raises(QuorumError, match=r"'east' refused: it is too small.*the roster's code"):
        run(Direct(ends), invited=EVERYONE)
    assert code in "".join(said) and code in "".join(heard)
    assert f"write it in {tmp_path / 'roster.txt'}" in "".join(heard)
    with pytest.raises(LiveError, match=r"same code, and give it as --roster"):
        ends[SMALL].require_success()
    assert [entry["kind"] for entry in logged(tmp_path / "east.log")][1:] == ["refusal: roster"]
    # The others have answered the first request, and their logs allow it no second answer.
    assert run(Direct(sites(EVERYONE, roster=code)), invited=EVERYONE).model.n_rows_ == 459


def test_when_a_site_falls_silent_a_small_one_is_given_the_new_code(
    consortium, sites, run, tmp_path, said
):
    others = ("north", "south", SMALL)

    def steward(line):
        if "write it in" in line:
            (tmp_path / "roster.txt").write_text(consortium.code(others) + "\n")

    ends = sites(EVERYONE, roster=consortium.code(EVERYONE), progress=steward)
    with pytest.warns(SourceWarning, match="west"):
        model = run(Direct(ends, silent("west", after=1)), quorum=3, invited=EVERYONE).model
    assert "Site 'west' did not answer in time." in said
    assert consortium.code(others) in "".join(said)
    assert (set(model.sites_), model.n_rows_) == (set(others), 309)
    assert_near_the_pooled_fit(model, {site: table(site) for site in others}, within=1.5)
    assert set(absences(tmp_path)) == {("west", "Coefficients"), ("west", "Predictors")}
    assert not list(tmp_path.glob("out/answers/*west*"))


@pytest.mark.parametrize("method", ["one-shot", "auto"])
def test_participation_is_true_for_each_model(consortium, sites, run, tmp_path, method):
    models = {
        "all": {"formula": "age + dose"},
        "smokers": {"formula": "age", "where": {"smoker": ["yes"]}},
        "nowhere": {"formula": "bmi"},
    }
    columns = [*STUDY.columns, fq.Column("bmi")]
    study = fq.Study(outcome="cost", columns=columns, quantiles=[0.5], models=models)
    given = {"study": study, "roster": consortium.code(EVERYONE)}
    ends = sites(["north", "south", SMALL], **given)
    ends |= sites(["west"], frame=table("west").drop(columns="smoker"), **given)
    with recorded():
        model = run(Direct(ends), study=study, invited=EVERYONE, settings={"method": method}).model
    rows = pd.read_csv(tmp_path / "out" / "participation.csv")
    small = {SMALL} if method == "auto" else set()
    expected = {"all": {*SITES, *small}, "smokers": {"north", "south", *small}, "nowhere": set()}
    for name, inside in expected.items():
        stage = rows[rows.stage == f"Coefficients of {name!r}"]
        assert (list(stage.site), set(stage.site[stage.took_part])) == (list(EVERYONE), inside)
        assert not inside or set(model[name].sites_) == inside
    assert (rows.reason.isna() == rows.took_part).all()
    assert "'smoker'" in absences(tmp_path)["west", "Coefficients of 'smokers'"]


def test_a_site_that_never_connects_is_named_in_the_result(sites, run, tmp_path):
    model = run(Direct(sites(SITES[:2])), quorum=2).model
    assert_same_fit(model, by_files(tmp_path / "files", SITES[:2]))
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


@pytest.mark.parametrize("answered", [1, 2])
def test_a_site_that_is_too_slow_in_the_rounds_leaves_the_fit(
    consortium, sites, run, tmp_path, answered
):
    ends = sites(roster=consortium.code(SITES[:2]))
    transport = Direct(ends, silent("west", after=answered))
    with pytest.warns(SourceWarning, match="west"):
        model = run(transport, quorum=2, settings={"method": "iterative"}).model
    assert_same_fit(model, by_files(tmp_path / "files", SITES[:2], "--method", "iterative"))
    assert model.sites_left_out_ == {"west": "It did not answer in time."}
    assert set(absences(tmp_path)) == {("west", "Coefficients"), ("west", "Predictors")}
    assert transport.asked["west"] == answered + 2  # the one that it missed, and the farewell


@pytest.mark.filterwarnings("ignore:After 8 exchanges the slopes still moved")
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
    west, south = consortium.keys["west"], consortium.work("south", tmp_path).summary.content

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


def test_networks_are_trained_without_a_small_site(sites, run, tmp_path):
    ends, plan = sites(EVERYONE, policy=fq.Policy(allow_networks=True)), {"method": "one-shot"}
    with recorded():
        run(Direct(ends), invited=EVERYONE, settings=plan, targets=["north"], network_rounds=3)
    assert set(absences(tmp_path)) == {(SMALL, "Coefficients"), (SMALL, "Networks for 'north'")}
    assert len(list(tmp_path.glob("*.predictor.json"))) == 4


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
