import re
from pathlib import Path

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

PAGE = Path(__file__).parents[2] / "docs/mathematics/baselines.md"


@pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")
def test_the_manuals_example_of_the_papers_configuration_runs():
    rng, names = np.random.default_rng(0), {}
    for suffix in ("", "_south", "_west", "_cal"):
        X = rng.normal(size=(60, 2))
        names |= {f"X{suffix}": X, f"y{suffix}": X.sum(axis=1) + rng.normal(size=60)}
    names["model"] = LinearRegression().fit(np.eye(3)[:, :2], [1, 1, 0])
    (code,) = re.findall(r"```python notest\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    exec(code, names)
    bounds = names["cp"].predict_interval(names["X"])[1]
    assert 2 < np.median(bounds[:, 1] - bounds[:, 0]) < 6  # 3.3 for the true law
