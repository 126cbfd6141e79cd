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
KINDS = ("Gaussian", "heavy tails", "noise that grows", "skewed and dummy columns")
SMALLER_KINDS = ("a dummy with three ones", "ties", "sorted rows")  # not run at a million rows
OTHERS = ("conquer", "statsmodels", "sklearn", "pyfixest")


def measure(case: Input, quantiles: Sequence[float], names: Sequence[str], data: Path) -> dict:
    """Our cost and the peers', none of which may have a lower loss."""
    X, y = load(case, data)

    def losses(coef: np.ndarray) -> np.ndarray:
        residuals = (y - X @ plane[1:] - plane[0] for plane in coef)
        return np.array([r @ (tau - (r < 0)) for r, tau in zip(residuals, quantiles, strict=True)])

    def fit():
        return fq.QuantileRegressor(list(quantiles)).fit(X, y)

    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        model = fit()  # the first call pays for the imports
        result = {"megabytes": extra_megabytes(fit), "seconds": timed(fit, least=5).seconds}
        result["peers"] = peers.run(names, X, y, quantiles)
    ours = losses(np.column_stack([model.intercept_, model.coef_]))
    for name, peer in result["peers"].items():
        if (losses(peer.pop("coef")) / ours).min() < 1 - 1e-9:
            raise AssertionError(f"{name} found a lower loss than ours on {case}")
    return result


class SolverTables:
    def __init__(self, store: Store, data: Path, quick: bool) -> None:
        self._store, self._data = store, data
        self._sizes = [(5_000, 30), (100_000, 20), (1_000_000, 20)][: 1 if quick else 3]
        self._shapes = ["{:,} x {}".format(*size) for size in self._sizes]

    def exact(self) -> Iterator[str]:
        """Against the faster of quantreg's `fn` and `pfn`, and at many quantiles its `pfnb`."""
        lines = []
        for kind in KINDS + SMALLER_KINDS:
            sizes = self._sizes if kind in KINDS else self._sizes[:2]
            lines.append([kind, *(_against(self._quantreg(Input(kind, *size))) for size in sizes)])
        many = (self._get(Input("Gaussian", *s), ("pfnb",), NINETEEN) for s in self._sizes[:2])
        lines.append(["Gaussian, 19 quantiles", *map(_against, many)])
        width = 1 + len(self._sizes)
        yield markdown(["input", *self._shapes], ([*line, "–"][:width] for line in lines))
        singles = {"1,200 x 2": Input("Gaussian", 1_200, 2)}
        if (self._data / "protein.csv.gz").exists():
            singles |= {name: Input(name, quantile=0.5) for name in ("protein", "bike")}
        for name, case in singles.items():
            yield f"{name}: {_against(self._quantreg(case))}"
        largest = self._quantreg(Input("Gaussian", *self._sizes[-1]))
        theirs = largest["peers"].get("pfn", {}).get("megabytes", np.nan)
        yield f"Extra MB at {self._shapes[-1]}: {largest['megabytes']:.0f}; pfn {theirs:.0f}"

    def peers(self) -> Iterator[str]:
        lines = []
        for size, shape in zip(self._sizes[:2], self._shapes, strict=False):
            # scikit-learn takes minutes on the larger input.
            names = [name for name in OTHERS if name != "sklearn" or size[0] < 10_000]
            result = self._get(Input("Gaussian", *size), names)
            times = {n: peer["seconds"] / result["seconds"] for n, peer in result["peers"].items()}
            lines.append([shape, *(f"{times[n]:.1f}" if n in times else "–" for n in OTHERS)])
        yield markdown(["their time over ours", *OTHERS], lines)

    def _quantreg(self, case: Input) -> dict:
        return self._get(case, ("fn", "pfn") if case.rows < 1_000_000 else ("pfn",))

    def _get(self, case: Input, names: Sequence[str], quantiles: Sequence[float] = ()) -> dict:
        work = partial(measure, case, quantiles or [case.quantile], names, self._data)
        return self._store.get([*case, *names], work)


def _against(result: dict) -> str:
    """Our milliseconds, and how many times as fast as the fastest peer that finished."""
    ours, theirs = result["seconds"], [peer["seconds"] for peer in result["peers"].values()]
    shown = f"{float(f'{ours * 1e3:.3g}'):,g} ms"
    return f"{shown} ({min(theirs) / ours:.1f}×)" if theirs else shown
