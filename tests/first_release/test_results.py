import json
from pathlib import Path

import numpy as np
import pytest

from tests.first_release import results

RELEASED = json.loads(Path(__file__).with_name("results.json").read_text())


@pytest.mark.parametrize("name", results.CASES)
def test_a_result_is_that_of_the_first_release(name):
    # Smooth models take single-precision cosines, whose last bit depends on the processor.
    np.testing.assert_allclose(results.result(name), RELEASED[name], rtol=1e-5)
