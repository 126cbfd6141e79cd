"""No setting is lost between a study, Python, the commands and a saved file."""

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.cli.main import run_command
from tests.formats.test_frozen_kinds import FIRST

Regressor = fq.PersonalizedConformalRegressor
COLUMNS = [fq.Column("age"), fq.Column("height")]
STUDY = fq.Study(outcome="cost", columns=COLUMNS, id="patient", weight="w", quantiles=[0.5])


def visits(seed, patients=60, each=3):
    """A patient's visits are nearly copies of each other."""
    rng = np.random.default_rng(seed)
    own = pd.DataFrame(rng.normal(size=(patients, 3)), columns=["age", "height", "cost"])
    rows = own.assign(cost=own.cost + own.age, patient=own.index, w=rng.integers(1, 5, patients))
    rows = rows.loc[own.index.repeat(each)].reset_index(drop=True)
    return rows.assign(cost=rows.cost + 0.05 * rng.normal(size=len(rows))).round(4)


def test_a_studys_id_keeps_patients_together_and_new_patients_covered():
    shares = []
    for seed in range(12):
        rows, new = visits(seed, 45, 8), visits(100 + seed, 300, 1)
        cp = Regressor(study=STUDY, random_state=seed).fit_conformalize(rows, rows.cost)
        shares.append(fq.metrics.coverage(new.cost, cp.predict_interval(new)[1])[0])
    assert "calibration groups" in cp.guarantee_
    assert 0.86 < np.mean(shares) < 0.98


def test_a_studys_id_and_weight_are_read_from_the_frame():
    rows = visits(0)
    summary = fq.FederatedQuantileRegressor(study=STUDY).summarize(rows, rows.cost, site="north")
    part = summary.models["main"].fit
    assert part == fq.summarize(STUDY, rows, site="north").models["main"].fit
    assert part.weighted and part.clusters == 60
    lent = Regressor(study=STUDY).summarize(rows, rows.cost, site="north")
    assert lent.predictor == fq.summarize(STUDY, rows, site="north").predictor
    assert lent.rows.people == 60


@pytest.mark.parametrize("column", ["patient", "w"])
def test_an_absent_id_or_weight_is_refused_unless_an_argument_gives_it(column):
    rows, model = visits(0), fq.FederatedQuantileRegressor(study=STUDY)
    X, sites = rows.drop(columns=column), rows.patient % 2
    for call in (
        lambda: model.summarize(X, rows.cost, site="north"),
        lambda: model.fit(X, rows.cost, sites),
        lambda: Regressor(study=STUDY).summarize(X, rows.cost, site="north"),
        lambda: fq.summarize(STUDY, X, site="north"),
    ):
        with pytest.raises(fq.InputError, match=f"column '{column}', which X lacks"):
            call()
    given = model.summarize(X, rows.cost, site="n", sample_weight=rows.w, groups=rows.patient)
    assert given == model.summarize(rows, rows.cost, site="n")


def test_calibration_takes_the_id_too_even_after_loading(tmp_path):
    rows = visits(0)
    first, second = rows[:90], rows[90:]
    cp = Regressor(study=STUDY).fit(first, first.cost)
    with pytest.raises(fq.InputError, match="both the fitting and the calibration"):
        cp.conformalize(rows, rows.cost)
    cp.save(tmp_path / "cp.json")
    loaded = fq.load(tmp_path / "cp.json")
    with pytest.raises(fq.InputError, match="column 'patient'"):
        loaded.conformalize(second.drop(columns="patient"), second.cost)
    with pytest.raises(fq.InputError, match="both the fitting and the calibration"):
        loaded.conformalize(rows, rows.cost)
    assert "30 calibration groups" in loaded.conformalize(second, second.cost).guarantee_


def test_a_baseline_refuses_an_id_that_repeats():
    rows = visits(0)
    cp = fq.baselines.FedCP(study=STUDY, policy=fq.Policy(allow_order_statistics=True))
    with pytest.raises(fq.InputError, match="independent rows"):
        cp.summarize(rows, rows.cost, site="north", predictions=rows.age)


@pytest.mark.parametrize("flags", [[], ["--predictions", "guess", "--seed", "3"]])
def test_summarize_gives_the_very_summary_of_the_command(flags, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = visits(1).assign(guess=lambda rows: rows.age)
    rows.to_csv("t.csv", index=False)
    STUDY.save("study.toml")
    line = ["summarize", "study.toml", "t.csv", "--site", "north", "--policy", "strict"]
    assert run_command([*line, "-o", "command.json", *flags]) == 0
    more = {"predictions": "guess", "random_state": 3} if flags else {}
    for table in (rows, "t.csv"):
        fq.summarize("study.toml", table, site="north", policy="strict", **more).save("own.json")
        assert (tmp_path / "own.json").read_bytes() == (tmp_path / "command.json").read_bytes()


def test_a_loaded_estimator_keeps_its_policy_and_study(tmp_path):
    rows = visits(2)
    for fitted in (
        Regressor(study=STUDY, policy="strict").fit_conformalize(rows, rows.cost),
        fq.FederatedQuantileRegressor(study=STUDY, policy="strict").fit(
            rows, rows.cost, rows.index < len(rows) / 2
        ),
    ):
        fitted.save(tmp_path / "saved.json")
        summary = fq.load(tmp_path / "saved.json").summarize(rows, rows.cost, site="north")
        assert summary == fitted.summarize(rows, rows.cost, site="north")
        assert summary.policy == fq.Policy.strict() and summary.study == STUDY.fingerprint


def test_a_file_of_format_1_says_that_it_recorded_no_policy():
    rows = visits(2)
    with pytest.warns(fq.DisclosureWarning, match="No policy"):
        fq.load(FIRST / "model-random-effects.json").summarize(rows[["age"]], rows.cost, site="n")


def test_a_loaded_predictor_keeps_its_distribution(tmp_path):
    rows, kernel = visits(3, each=1), fq.distributions.NadarayaWatson(bandwidth=0.7)
    cp = Regressor(distribution=kernel).fit(rows[["age"]], rows.cost, predictions=rows.age)
    with pytest.warns(fq.DisclosureWarning):
        cp.save(tmp_path / "cp.json")
    assert fq.load(tmp_path / "cp.json").distribution == kernel


def test_a_loaded_model_combines_again_with_its_weights(tmp_path):
    labelled = pd.DataFrame([[2, 0.5], [0.5, 1]], ["Height", "age"], ["Height", "age"])
    weights = {"a": 3, "b": np.diag([1.0, 4.0]), "c": labelled}
    model = fq.FederatedQuantileRegressor(0.5, weights=weights, rounds=5)
    tables = {site: visits(seed, each=1) for seed, site in enumerate(weights)}
    summaries = [model.summarize(t[["age", "height"]], t.cost, site=s) for s, t in tables.items()]
    model.combine(summaries).save(tmp_path / "model.json")
    again = fq.load(tmp_path / "model.json").combine(summaries)
    pd.testing.assert_frame_equal(again.coef_table(), model.coef_table())
    assert again.rounds == 5
    with pytest.raises(fq.InputError, match="Pass them again"):
        fq.load(FIRST / "model-given-weights.json").combine(summaries)


@pytest.mark.filterwarnings("ignore::fedquantile.errors.InferenceWarning")
@pytest.mark.parametrize("cls", [fq.PersonalizedConformalClassifier, fq.FederatedQuantileRegressor])
def test_balanced_trials_are_not_taken_for_the_same_rows(cls):
    X = pd.DataFrame({"arm": ["a", "b"] * 40, "dose": np.repeat([1.0, 2, 3, 4], 20)})
    rng = np.random.default_rng(0)
    y = np.arange(80) % 2 if cls is fq.PersonalizedConformalClassifier else np.arange(80)
    outcomes = {"north": rng.permutation(y), "south": rng.permutation(y)}
    outcomes["copy"] = outcomes["north"]
    north, south, copy = (cls().summarize(X, y, site=site) for site, y in outcomes.items())

    def use(summaries):
        if cls is fq.FederatedQuantileRegressor:
            return cls().combine(summaries).sites_
        return tuple(cls().fit(X, rng.permutation(y), sources=summaries, site="t").source_hashes_)

    assert use([north, south]) == ("north", "south")
    with pytest.raises(fq.SummaryError, match="same rows twice"):
        use([north, copy])
