"""The solver's inputs: Gaussian, hard and real."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

SEED = 2024


class Input(NamedTuple):
    kind: str
    rows: int = 0  # none for a real table
    columns: int = 0
    quantile: float = 0.8


def load(case: Input, data: Path) -> tuple[np.ndarray, np.ndarray]:
    if case.kind == "protein":
        frame = pd.read_csv(data / "protein.csv.gz")
        return frame.drop(columns="RMSD").to_numpy(float), frame["RMSD"].to_numpy(float)
    if case.kind == "bike":
        frame = pd.read_csv(data / "bike_hour.csv.gz")
        coded = ["season", "hr", "weekday", "weathersit"]
        X = frame[["yr", "holiday", "temp", "hum", "windspeed", *coded]]
        X = pd.get_dummies(X, columns=coded, drop_first=True)
        return X.to_numpy(float), frame["cnt"].to_numpy(float)
    return _simulated(case.kind, case.rows, case.columns)


def _simulated(kind: str, n: int, p: int) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng([SEED, n, p])
    X, slopes, noise = rng.normal(size=(n, p)), rng.normal(size=p), rng.normal(size=n)
    if kind == "skewed and dummy columns":
        half = p // 2
        X[:, :half] = np.exp(X[:, :half])
        X[:, half:] = rng.random((n, p - half)) < np.geomspace(0.01, 0.5, p - half)
        noise = rng.standard_t(3, n) * (1 + X[:, 0])
    elif kind == "noise that grows":
        X[:, 0] = np.exp(X[:, 0])
        noise = rng.standard_t(3, n) * X[:, 0]
    elif kind == "heavy tails":
        X, noise = rng.standard_t(3, (n, p)), rng.standard_t(3, n)
    elif kind == "a dummy with three ones":
        X[:, -1] = np.isin(np.arange(n), rng.choice(n, 3, replace=False))
    elif kind == "ties":
        X = (X > 0).astype(float)
        return X, np.round(X[:, :3].sum(axis=1) + noise)
    y = X @ slopes + noise
    return (X[y.argsort()], np.sort(y)) if kind == "sorted rows" else (X, y)
