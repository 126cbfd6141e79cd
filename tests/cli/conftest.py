import shlex
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest

from fedquantile.cli.main import run_command


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs a command line in a fresh folder, and by default requires that it succeeds."""
    monkeypatch.chdir(tmp_path)

    def run(line, ok=True):
        ended = Ended(run_command(shlex.split(line)), *capsys.readouterr())
        assert (ended.status == 0) == ok, ended.err
        assert "unforeseen" not in ended.err
        return ended

    return run


@pytest.fixture(scope="session")
def patients():
    """cost = 0.1 age + 2 smoker + noise, and whether it is high."""

    def draw(seed, n):
        rng = np.random.default_rng(seed)
        age, smoker = rng.normal(55, 10, n).round(1), rng.random(n) < 0.4
        mean = 0.1 * age + 2 * smoker
        return pd.DataFrame(
            {
                "record": [f"{seed:03}{i:04}" for i in range(n)],
                "age": age,
                "bmi": rng.normal(27, 4, n).round(1),
                "smoker": np.where(smoker, "yes", "no"),
                "cost": (mean + rng.normal(size=n)).round(3),
                "model": mean,
                "high": np.where(mean + rng.normal(size=n) > 6.3, "high", "low"),
            }
        )

    return draw
