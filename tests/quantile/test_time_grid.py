"""The grid of recorded times, and where a censored time goes on it."""

import numpy as np
import pytest

from fedquantile.study.variables import Step, Variable
from fedquantile.tables.time_grid import grid_step, untied


@pytest.mark.parametrize("left", [None, Variable("days", (Step("log"),))])
@pytest.mark.parametrize("step", [1, 7, 0.5, 1 / 12, 1 / 365.25, 86_400])
def test_a_censored_time_follows_its_own_days_events_and_precedes_the_next(step, left):
    rng = np.random.default_rng(0)
    days, event = np.ceil(rng.exponential(20, 500)), rng.random(500) < 0.6
    y = np.log(days * step) if left else days * step
    found = grid_step(y[event], left, 5)
    assert found == pytest.approx(step, rel=1e-3)
    moved = untied(y, event, left, found)
    np.testing.assert_allclose((np.exp(moved) if left else moved) / step, days + 0.5 * ~event, 1e-3)


def test_the_gap_between_a_few_peoples_times_is_not_given():
    assert grid_step(np.array([3.0, 3, 3, 3, 10, 10, 10, 10, 10, 40]), None, 5) == 0
    assert grid_step(np.array([3.0]), None, 1) == 0
