"""Other solvers. Each gives its seconds and coefficients, and those in R their memory."""

import importlib.util
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.speed.clock import environment, timed

IN_R = ("fn", "pfn", "pfnb", "conquer")


def run(names: Sequence[str], X, y, quantiles: Sequence[float]) -> dict[str, dict]:
    """The peers that are installed and that finish."""
    results = _in_r([name for name in names if name in IN_R], X, y, quantiles)
    for name in names:
        if name in _IN_PYTHON and importlib.util.find_spec(name):
            seconds, coef = timed(_IN_PYTHON[name](X, y, quantiles[0]))
            results[name] = {"seconds": seconds, "coef": np.array([coef])}
    return results


def _in_r(names: list[str], X, y, quantiles: Sequence[float]) -> dict[str, dict]:
    if not names or not shutil.which("Rscript"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        np.ascontiguousarray(X.T).tofile(Path(folder) / "X")
        y.tofile(Path(folder) / "y")
        command = ["Rscript", Path(__file__).with_name("peers.R"), folder, str(len(y))]
        command += [",".join(map(str, quantiles)), *names]
        output = subprocess.run(command, env=environment(), capture_output=True, text=True)
    results = {}
    for name, *numbers in map(str.split, output.stdout.replace("NA", "nan").splitlines()):
        if name in names:
            seconds, megabytes, *coef = map(float, numbers)
            planes = np.reshape(coef, (len(quantiles), -1))
            results[name] = {"seconds": seconds, "megabytes": megabytes, "coef": planes}
    return results


def _statsmodels(X, y, quantile: float):
    from statsmodels.regression.quantile_regression import QuantReg

    with_ones = np.column_stack([np.ones(len(y)), X])
    return lambda: QuantReg(y, with_ones).fit(quantile).params


def _sklearn(X, y, quantile: float):
    from sklearn.linear_model import QuantileRegressor

    def fit():
        model = QuantileRegressor(quantile=quantile, alpha=0, solver="highs-ipm").fit(X, y)
        return np.append(model.intercept_, model.coef_)

    return fit


def _pyfixest(X, y, quantile: float):
    import pyfixest

    frame = pd.DataFrame(X).add_prefix("x")
    formula, frame = "y ~ " + " + ".join(frame.columns), frame.assign(y=y)
    settings = {"quantile": quantile, "method": "pfn", "vcov": "iid", "seed": 1}
    order = ["Intercept", *frame.columns[:-1]]
    return lambda: pyfixest.quantreg(formula, frame, **settings).coef()[order].to_numpy()


_IN_PYTHON = {"statsmodels": _statsmodels, "sklearn": _sklearn, "pyfixest": _pyfixest}
