"""`QuantileRegressor.fit`, with its validation and standard errors, against other solvers."""

import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits

import fedquantile as fq
from benchmarks.harness import Store, markdown
from benchmarks.speed import peers
from benchmarks.speed.clock import extra_megabytes, timed
from benchmarks.speed.inputs import Input, load

NINETEEN = [k / 20 for k in range(1, 20)]
UNEVEN = ("heavy tails", "skewed and dummy columns")
HARD = (*UNEVEN, "a dummy with three ones", "ties", "sorted rows")
OTHERS = ("conquer", "statsmodels", "sklearn", "pyfixest")


def measure(
    case: Input, quantiles: Sequence[float], names: Sequence[str], data: Path, threads: int
):
    """Our cost and the peers', and how far each peer's loss is above ours."""
    X, y = load(case, data)

    def losses(coef: np.ndarray) -> np.ndarray:
        residuals = (y - X @ plane[1:] - plane[0] for plane in coef)
        return np.array([r @ (tau - (r < 0)) for r, tau in zip(residuals, quantiles, strict=True)])

    def fit(taus=quantiles):
        return fq.QuantileRegressor(list(taus)).fit(X, y)

    with threadpool_limits(threads), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = fit()  # the first call pays for the imports
        result = {"shape": X.shape, "input": X.nbytes / 1e6, "megabytes": extra_megabytes(fit)}
        result["seconds"] = timed(fit, threads, least=3).seconds
        result["squares"] = timed(lambda: np.linalg.solve(X.T @ X, X.T @ y), threads, 0.5, 3)[0]
        if len(quantiles) > 1:
            result["one"] = timed(partial(fit, [0.5]), threads, least=3).seconds
        result["peers"] = peers.run(names, X, y, quantiles, threads)
    ours = losses(np.column_stack([model.intercept_, model.coef_]))
    for name, peer in result["peers"].items():
        excess = losses(peer.pop("coef")) / ours - 1
        if excess.min() < -1e-9:
            raise AssertionError(f"{name} found a lower loss than ours on {case}")
        peer["excess"] = excess.max()
    return result


class SolverTables:
    def __init__(self, store: Store, data: Path, threads: int, quick: bool) -> None:
        self._store, self._data, self._threads = store, data, threads
        self._sizes = [(5_000, 30), (100_000, 20), (1_000_000, 20)][: 1 if quick else 3]
        self._quick = quick

    def gaussian(self) -> Iterator[str]:
        results = []
        for rows, columns in self._sizes:
            # The slowest peers take minutes on the larger inputs.
            others = {5_000: ("fn", *OTHERS), 100_000: ("fn", "conquer", "statsmodels", "pyfixest")}
            names = ("pfn", *others.get(rows, ("conquer",)))
            results.append(self._get(Input("Gaussian", rows, columns), names))
        shapes = [_shape(result) for result in results]
        lines = [["ours", *(_seconds(result["seconds"]) for result in results), ""]]
        for name in ("fn", "pfn", *OTHERS):
            excess = [r["peers"][name]["excess"] for r in results if name in r["peers"]]
            lines.append([name, *(_cell(r, name) for r in results), _excess(excess)])
        yield markdown(["solver", *shapes, "loss above ours"], lines)
        header = ["input", "ours / least squares", "X, MB", "extra MB: ours", "fn", "pfn"]
        yield markdown(header, map(_limits, results))

    def hard(self) -> Iterator[str]:
        cases = [Input("Gaussian", *size) for size in ((1_200, 2), (1_200, 10), (5_000, 2))]
        for rows, columns in self._sizes[:2]:
            cases += [Input(kind, rows, columns) for kind in HARD]
            cases.append(Input("Gaussian", rows, columns, 0.01))
        cases += [Input(kind, *size) for size in self._sizes[2:] for kind in UNEVEN]
        if (self._data / "protein.csv.gz").exists() and not self._quick:
            cases += [Input(name, quantile=q) for name in ("protein", "bike") for q in (0.5, 0.01)]
        lines = []
        for case in cases:
            result = self._get(case, ("fn", "pfn") if case.rows < 1_000_000 else ("pfn",))
            cells = [_seconds(result["seconds"]), _cell(result, "fn"), _cell(result, "pfn")]
            excess = _excess([peer["excess"] for peer in result["peers"].values()])
            lines.append([case.kind, _shape(result), case.quantile, *cells, excess])
        yield markdown(["input", "size", "quantile", "ours", "fn", "pfn", "loss above ours"], lines)

    def quantiles(self) -> Iterator[str]:
        lines = []
        for rows, columns in self._sizes:
            names = ("pfnb",) if rows <= 100_000 else ()
            result = self._get(Input("Gaussian", rows, columns), names, NINETEEN)
            excess = _excess([peer["excess"] for peer in result["peers"].values()])
            times = [_seconds(result["seconds"]), f"{result['seconds'] / result['one']:.1f}"]
            lines.append([_shape(result), *times, _cell(result, "pfnb"), excess])
        yield markdown(["input", "ours", "times the median's", "pfnb", "loss above ours"], lines)

    def _get(self, case: Input, names: Sequence[str], quantiles: Sequence[float] = ()) -> dict:
        quantiles = quantiles or [case.quantile]
        work = partial(measure, case, quantiles, names, self._data, self._threads)
        return self._store.get([*case, len(quantiles), self._threads], work)


def _shape(result: dict) -> str:
    return "{:,} x {}".format(*result["shape"])


def _seconds(seconds: float) -> str:
    return f"{seconds * 1e3:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def _cell(result: dict, name: str) -> str:
    if name not in result["peers"]:
        return "–"
    seconds = result["peers"][name]["seconds"]
    return f"{_seconds(seconds)} ({seconds / result['seconds']:.1f}×)"


def _excess(values: Sequence[float]) -> str:
    return f"{max(*values, 0):.0e}" if values else "–"


def _limits(result: dict) -> list[str]:
    theirs = [result["peers"].get(name, {}).get("megabytes", np.nan) for name in ("fn", "pfn")]
    sizes = [result["input"], result["megabytes"], *theirs]
    ratio = result["seconds"] / result["squares"]
    return [_shape(result), f"{ratio:.1f}", *(f"{size:.1f}" for size in sizes)]
