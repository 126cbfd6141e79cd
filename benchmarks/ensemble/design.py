"""The paper's simulation, and what the parts of the benchmark share."""

import zlib
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

from benchmarks.harness import Store

Tables = Iterator[tuple[str, str]]

NOISES = {"normal": stats.norm, "heteroscedastic": stats.norm, "exponential": stats.expon}
NOISES["t(5)"] = stats.t(5)
COLUMNS = {"normal": stats.norm, "t(5)": stats.t(5), "exponential": stats.expon}


def repeated(
    store: Store, arguments: Namespace, key: Sequence[object], count: int, case: Callable
) -> pd.DataFrame:
    """One row for each repeat of `case(rng)`, seeded by the key and the repeat's number."""
    count = 2 if arguments.quick else max(2, round(count * arguments.repeats))
    stream = zlib.crc32("/".join(map(str, key)).encode())
    return pd.DataFrame(
        store.get([*key, repeat], partial(case, np.random.default_rng([stream, repeat])))
        for repeat in range(count)
    )


def check_loss(errors: np.ndarray, quantile: float = 0.5) -> np.ndarray:
    return errors * (quantile - (errors < 0))


@dataclass(frozen=True)
class Design:
    """Appendix A: a covariance with three large eigenvalues, and slopes of variance 10."""

    mixing: np.ndarray
    slopes: np.ndarray
    noise: str
    columns: str

    @classmethod
    def draw(cls, rng, size: int = 40, noise: str = "normal", columns: str = "normal") -> "Design":
        values = rng.uniform(size=size) * np.where(np.arange(size) < 3, 30, 1)
        mixing = np.linalg.qr(rng.normal(size=(size, size))).Q * np.sqrt(values)
        return cls(mixing, rng.normal(size=size) * np.sqrt(10), noise, columns)

    @property
    def names(self) -> list[str]:
        return [f"x{j}" for j in range(len(self.slopes))]

    @property
    def covariance(self) -> np.ndarray:
        return self.mixing @ self.mixing.T * COLUMNS[self.columns].var()

    def rows(self, rng, count: int) -> tuple[pd.DataFrame, np.ndarray]:
        X = COLUMNS[self.columns].rvs(size=(count, len(self.slopes)), random_state=rng)
        X = X @ self.mixing.T
        scale = 2 + 0.1 * X[:, 0] if self.noise == "heteroscedastic" else 1
        y = X @ self.slopes + scale * NOISES[self.noise].rvs(size=count, random_state=rng)
        return pd.DataFrame(X, columns=self.names), y

    def truth(self, quantile: float) -> np.ndarray:
        """The intercept and the slopes."""
        result = np.append(NOISES[self.noise].ppf(quantile), self.slopes)
        if self.noise == "heteroscedastic":
            result[:2] += result[0] * np.array([1, 0.1])
        return result

    def excess(self, error: np.ndarray) -> np.ndarray:
        """The mean squared prediction error beyond the noise, for errors in `truth`."""
        mean = self.mixing.sum(axis=1) * COLUMNS[self.columns].mean()
        slopes = error[..., 1:]
        return (error[..., 0] + slopes @ mean) ** 2 + (slopes @ self.covariance * slopes).sum(-1)

    def held(self, rng, site: int, sites: int) -> np.ndarray:
        """A quarter of the sites hold 30 columns in 40, and the others 25."""
        size = len(self.slopes)
        count = size * 3 // 4 if site < sites / 4 else size * 5 // 8
        return np.sort(rng.choice(size, count, replace=False))
