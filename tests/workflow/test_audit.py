import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr, ndtri

import fedquantile as fq
from fedquantile.cli.main import run_command
from fedquantile.disclosure.log import default_path
from fedquantile.steps.audit import attacks, measure
from fedquantile.steps.audit.last_cell import last_cell
from fedquantile.steps.audit.measure import verdict
from fedquantile.steps.audit.readings import Reading, read_summary
from fedquantile.tables.rows import table_rows

STUDY = fq.Study(outcome="price", columns=[fq.Column(name) for name in "abcde"])
EXACT = fq.Policy(allow_order_statistics=True)


@pytest.fixture(autouse=True)
def few_draws(monkeypatch):
    monkeypatch.setattr(measure, "_MOST_DRAWS", 20)


def sales(n, seed=0, step=0.01):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(n, 5)), columns=[*"abcde"])
    return frame.assign(price=((frame.a + rng.normal(size=n)) / step).round() * step)


def coefficients(frame, policy, study=STUDY):
    result = measure.audit(table_rows(frame, study), policy=policy, only="coefficients")
    return result, next(one for one in result.findings if one.part == "coefficients")


@pytest.mark.parametrize("shift", [0, 1, 2])
def test_the_comparison_has_the_power_that_normal_theory_gives(shift):
    rng = np.random.default_rng(0)
    members = rng.random((200, 300)) < 0.3
    # Each row has a level and a spread of its own, which only the comparison can learn.
    losses = 10 * rng.normal(size=300) + rng.lognormal(size=300) * (
        rng.normal(size=members.shape) - shift * members
    )
    found = attacks.recognised([Reading(one[:, None]) for one in losses], members, ~members)
    assert found["comparison"].value == pytest.approx(ndtr(shift + ndtri(0.01)), rel=0.2)


def test_a_part_that_says_the_same_of_everyone_recognises_one_in_a_hundred():
    members = np.random.default_rng(0).random((20, 50)) < 0.5
    found = attacks.recognised([Reading(np.ones((50, 1)), np.ones(50))] * 20, members, ~members)
    assert [share.value for share in found.values()] == pytest.approx([0.01, 0.01])


@pytest.mark.filterwarnings("ignore:Too few rows for quantile")
@pytest.mark.filterwarnings("ignore::fedquantile.InferenceWarning")
def test_an_exact_fit_gives_away_the_rows_that_a_hand_calculation_finds():
    frame = sales(40)
    planes = fq.QuantileRegressor(list(STUDY.quantiles)).fit(frame[[*"abcde"]], frame.price)
    gaps = planes.predict(frame[[*"abcde"]]) - frame[["price"]].to_numpy()
    through = (np.abs(gaps) < 1e-8).any(axis=1).sum()
    result, found = coefficients(frame, EXACT)
    assert found.read_off == pytest.approx(through / 40)
    assert found.recognised.value > 0.3
    assert f"about {through} of the 40 rows" in verdict(result)[0]
    assert "allow_order_statistics = false" in verdict(result)[1]


@pytest.mark.parametrize("step", [0.01, 1])
@pytest.mark.parametrize("n", [30, 41, 300])
def test_no_outcome_is_read_off_a_default_summary(n, step):
    frame = sales(n, n, step)
    readings = read_summary(fq.summarize(STUDY, frame, site="n"), table_rows(frame, STUDY))
    assert {"moments", "coefficients"} < readings.keys()
    for part, reading in readings.items():
        # A rounded quartile is as often the outcome of someone who is not among the rows.
        if reading.distance is not None and part != "Table 1":
            assert not attacks.on_outcome(reading.distance, frame.price).any()


def test_the_default_fit_is_about_as_safe_as_least_squares():
    result, found = coefficients(sales(300), fq.Policy())
    assert found.read_off == 0
    assert 0.005 < found.recognised.value < 0.04
    assert "LOW risk" in verdict(result)[0]


@pytest.mark.parametrize(("policy", "rows"), [(EXACT, 2 * (2 + 3) - 1), (fq.Policy(), 0)])
def test_the_outcomes_of_every_model_of_a_plan_are_looked_for(policy, rows):
    models = {
        "crude": {"formula": "a", "quantiles": [0.1]},
        "other": {"formula": "log(rent) ~ a + b", "where": {"c": [-0.5, 9]}, "quantiles": [0.8]},
    }
    study = fq.Study(outcome="price", columns=STUDY.columns, models=models)
    frame = sales(61).assign(rent=np.exp(sales(61, 1).price))
    assert coefficients(frame, policy, study)[1].read_off == pytest.approx(rows / 61)


def test_rows_with_empty_cells_are_no_obstacle():
    frame = pd.concat([sales(60), sales(40, 1).assign(a=np.nan)])
    study = fq.Study(outcome="price", columns=STUDY.columns)
    with pytest.warns(fq.DataWarning, match="imputed"):
        assert 0.005 < coefficients(frame, fq.Policy(), study)[1].recognised.value < 0.08


def test_the_model_of_a_users_errors_is_read():
    frame = sales(400).assign(model=lambda f: f.a - 2 * f.b)
    summary = fq.summarize(STUDY, frame, site="n", predictions="model", only="predictions")
    readings = read_summary(summary, table_rows(frame, STUDY, predictions="model"))
    # The user's model is off by 2 b, which the summary's corrects.
    left = readings["predictions: errors"].distance.mean()
    assert left == pytest.approx((frame.price - frame.a).abs().mean(), rel=0.15)


def test_people_are_drawn_whole():
    study = fq.Study(outcome="price", columns=STUDY.columns, id="buyer")
    _, found = coefficients(sales(80).assign(buyer=np.arange(80) // 2), EXACT, study)
    assert found.recognised.value > 0.15


@pytest.mark.parametrize("outcome", ["price", "dear"])
def test_the_command_ends_in_a_verdict_and_releases_nothing(tmp_path, capsys, monkeypatch, outcome):
    monkeypatch.setattr(measure, "_MOST_DRAWS", 8)
    monkeypatch.chdir(tmp_path)
    frame = sales(60)
    frame.assign(dear=np.where(frame.price > 0, "yes", "no")).to_csv("d.csv", index=False)
    task = {"task": "classification", "classes": ("no", "yes")} if outcome == "dear" else {}
    fq.Study(outcome=outcome, columns=STUDY.columns[:2], **task).save("s.toml")
    assert run_command(["audit", "s.toml", "d.csv"]) == 0
    said = capsys.readouterr().out
    assert all(
        words in said for words in ("predictions:", "least squares", "Verdict:", "To lower")
    ), said
    assert {path.name for path in tmp_path.iterdir()} == {"d.csv", "s.toml"}
    assert not default_path().exists()


@pytest.mark.parametrize(("policy", "least", "most"), [(EXACT, 0.99, 1), (fq.Policy(), 0.55, 0.9)])
def test_the_last_cell_is_told_surely_only_from_exact_figures(policy, least, most):
    frame = sales(120).assign(a=np.arange(120) % 2, b=lambda rows: rows.b.mask(rows.index < 20))
    assert least <= last_cell(table_rows(frame, STUDY), policy, 0).share <= most
