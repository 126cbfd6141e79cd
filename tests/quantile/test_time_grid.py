"""The grid of recorded times, and where a censored time goes on it."""

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.study.variables import Step, Variable
from fedquantile.tables.time_grid import NO_GRID, TimeGrid, time_grid, untied


def grid_of(y):
    return time_grid(y, np.arange(len(y)), 5)


@pytest.mark.parametrize("left", [None, Variable("days", (Step("log"),))])
@pytest.mark.parametrize("step", [1, 7, 0.5, 1 / 12, 1 / 365.25, 86_400])
def test_a_censored_time_follows_its_own_days_events_and_precedes_the_next(step, left):
    rng = np.random.default_rng(0)
    days, event = np.ceil(rng.exponential(20, 500)), rng.random(500) < 0.6
    y = np.log(days * step) if left else days * step
    grid = grid_of(days[event] * step)
    assert grid == (pytest.approx(step, rel=1e-3), False, ())
    moved = untied(y, event, left, grid)
    np.testing.assert_allclose((np.exp(moved) if left else moved) / step, days + 0.5 * ~event, 1e-3)


def test_the_times_and_gaps_of_a_few_people_are_not_given():
    assert grid_of(np.repeat([3.0, 10, 40], [4, 5, 1])) == NO_GRID
    assert time_grid(37.3 * np.arange(12), np.zeros(12, int), 5) == NO_GRID
    assert grid_of(np.repeat([1.0, 2, 5, 17, 40], [9, 9, 9, 4, 9])) == (1, False, ((2, 3),))


@pytest.mark.parametrize("visits", [[1, 3, 6, 12, 24, 36, 48, 60], [7, 14, 21, 28, 90]])
def test_a_censored_time_lies_midway_between_uneven_visits(visits):
    rng = np.random.default_rng(0)
    y, event = rng.choice(visits, 500).astype(float), rng.random(500) < 0.6
    at, earlier = np.searchsorted(visits, y), y < max(visits)
    expected = y + np.diff(visits, append=np.nan)[at] / 2 * ~event
    moved = untied(y, event, None, grid_of(np.append(y[event], 25.3)))
    np.testing.assert_allclose(moved[earlier], expected[earlier])


@pytest.mark.parametrize("form", [np.log, np.log1p, lambda days: days - 0.5])
def test_times_may_be_logged_or_shifted_beforehand(form):
    grid = grid_of(form(np.repeat([1.0, 2, 3], [20, 15, 2])))
    days, event = np.array([20.0, 3, 54, 900]), np.array([True, False, False, False])
    np.testing.assert_allclose(untied(form(days), event, None, grid), form(days + 0.5 * ~event))


def test_a_time_moves_whatever_the_sites_other_times_are():
    y, event = np.array([0, 0.5, 4, 4, 6.5, 1000]), np.arange(6) < 3
    assert untied(y, event, None, TimeGrid(1.0)).tolist() == [0, 0.5, 4, 4.5, 6.5, 1000.5]


def test_a_grid_cannot_move_a_time_out_of_the_formulas_domain():
    y, grid = np.exp([1.0, 3.0]), TimeGrid(1e-9, False, ((42.0, 2000.0),))
    assert np.isfinite(untied(y, np.zeros(2, bool), Variable("t", (Step("exp"),)), grid)).all()


@pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")
def test_two_subgroups_a_person_apart_give_one_grid():
    times = np.repeat([1.0, 3, 6, 12], [60, 60, 60, 11])
    rows = pd.DataFrame({"t": times, "order": np.arange(191.0), "died": 1})
    models = {f"to{n}": {"formula": "t ~ order", "where": {"order": [0, n]}} for n in (189, 190)}
    study = fq.Study(outcome="t", event="died", columns=[fq.Column("order")], models=models)
    summary = fq.FederatedQuantileRegressor(study=study).summarize(
        rows, rows.t, event=rows.died, site="s"
    )
    first, second = (one.grid for one in summary.outcomes.values())
    assert first == second and first.uneven
