"""S1 and S2: Gaussian columns, uneven Gaussian noise, and sources with a flatter mean."""

import re

import numpy as np

from benchmarks.protocols.rows import Draw, Law, Rows, Site

NAME = re.compile(r"(S[12])(?:-d(\d+))?(-noisy)?")
ROWS, SOURCES, TEST_POINTS = 100, 20, 1000


def deviation(scenario: str, X: np.ndarray) -> np.ndarray:
    if scenario == "S1":
        return np.abs((np.abs(X) - np.sqrt(2 / np.pi)).sum(axis=1)) / np.sqrt(X.shape[1])
    return np.abs(np.cos(X.sum(axis=1)))


def draw(name: str, seed: int, rng: np.random.Generator) -> Draw:
    """`name` is like S1, S2-d30 or S1-d20-noisy: 10 columns and quieter sources unless it says."""
    scenario, columns, noisy = NAME.fullmatch(name).groups()
    columns = int(columns or 10)

    def rows(X: np.ndarray, slope: float = 1.0, variance: float = 1.0) -> Rows:
        noise = np.sqrt(variance) * deviation(scenario, X) * rng.standard_normal(len(X))
        return Rows(X, slope * X.sum(axis=1) + noise)

    def fresh(count: int, *law: float) -> Rows:
        return rows(rng.standard_normal((count, columns)), *law)

    points = np.random.default_rng(columns).standard_normal((TEST_POINTS, columns))
    variances = rng.uniform(*((1.0, 1.4) if noisy else (0.8, 1.0)), SOURCES)
    law = Law(points.sum(axis=1), deviation(scenario, points))
    return Draw(
        name=name,
        seed=seed,
        target=Site("target", fresh(ROWS), fresh(ROWS)),
        calibration=fresh(ROWS),
        test=rows(points),
        sources=tuple(
            Site(f"source{k:02}", fresh(ROWS, 1 / 1.5, v), fresh(2 * ROWS, 1 / 1.5, v))
            for k, v in enumerate(variances)
        ),
        clusters=np.arange(TEST_POINTS),
        law=law,
        source_laws=tuple(Law(law.mean / 1.5, np.sqrt(v) * law.deviation) for v in variances),
    )
