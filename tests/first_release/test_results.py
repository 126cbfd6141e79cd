import json
from pathlib import Path

import numpy as np
import pytest

from tests.first_release import results

RELEASED = json.loads(Path(__file__).with_name("results.json").read_text())


ROUNDS = ["smoothed_rounds", "unsmoothed_rounds"]


@pytest.mark.parametrize("name", [name for name in results.CASES if name not in ROUNDS])
def test_a_result_is_that_of_the_first_release(name):
    np.testing.assert_allclose(results.result(name), RELEASED[name], rtol=1e-5)


@pytest.mark.parametrize("name", ROUNDS)
def test_rounds_take_other_steps_towards_the_same_fit(name):
    new, old = (np.reshape(one, (-1, 2)).T for one in (results.result(name), RELEASED[name]))
    assert (np.abs(new[0] - old[0]) < 0.5 * old[1]).all()
    np.testing.assert_allclose(new[1], old[1], rtol=0.3)
