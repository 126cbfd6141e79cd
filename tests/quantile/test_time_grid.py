"""The grid of recorded times, and where a censored time goes on it."""

import numpy as np
import pytest

from fedquantile.study.variables import Step, Variable
from fedquantile.tables.time_grid import grid_step, untied


def fitted(y, event, left=None):
    step = grid_step(y[event], np.arange(event.sum()), left, 5)
    return untied(y, event, np.arange(len(y)), left, step, 5)


@pytest.mark.parametrize("left", [None, Variable("days", (Step("log"),))])
@pytest.mark.parametrize("step", [1, 7, 0.5, 1 / 12, 1 / 365.25, 86_400])
def test_a_censored_time_follows_its_own_days_events_and_precedes_the_next(step, left):
    rng = np.random.default_rng(0)
    days, event = np.ceil(rng.exponential(20, 500)), rng.random(500) < 0.6
    y = np.log(days * step) if left else days * step
    found = grid_step(y[event], np.arange(event.sum()), left, 5)
    assert found == pytest.approx(step, rel=1e-3)
    moved = fitted(y, event, left)
    np.testing.assert_allclose((np.exp(moved) if left else moved) / step, days + 0.5 * ~event, 1e-3)


def test_the_gap_between_a_few_peoples_times_is_not_given():
    assert grid_step(np.repeat([3.0, 10, 40], [4, 5, 1]), np.arange(10), None, 5) == 0
    assert grid_step(37.3 * np.arange(12), np.zeros(12, int), None, 5) == 0


@pytest.mark.parametrize("visits", [[1, 3, 6, 12, 24, 36, 48, 60], [7, 14, 21, 28, 90]])
def test_a_censored_time_lies_midway_between_uneven_visits(visits):
    rng = np.random.default_rng(0)
    y, event = rng.choice(visits, 500).astype(float), rng.random(500) < 0.6
    at, earlier = np.searchsorted(visits, y), y < max(visits)
    expected = y + np.diff(visits, append=np.nan)[at] / 2 * ~event
    np.testing.assert_allclose(fitted(y, event)[earlier], expected[earlier])


@pytest.mark.parametrize("form", [np.log, np.log1p, lambda days: days - 0.5])
def test_a_site_of_three_places_times_that_were_logged_or_shifted_beforehand(form):
    days, event = np.array([20.0, 3, 54]), np.array([True, False, False])
    moved = untied(form(days), event, np.arange(3), None, 1, 5)
    np.testing.assert_allclose(moved, form(days + 0.5 * ~event))


def test_censored_times_that_the_user_has_put_between_days_stay_there():
    for event in ([True, False, False], [False] * 3):
        days = np.array([20.0, 3, 54]) + 0.5 * ~np.array(event)
        assert (untied(days, np.array(event), np.arange(3), None, 1, 5) == days).all()
