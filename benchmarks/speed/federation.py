"""The federated steps at scale, through the public interface, at one thread."""

import multiprocessing
import resource
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

import fedquantile as fq
from benchmarks.harness import Store, markdown
from benchmarks.speed.clock import command_cost, environment, extra_megabytes, timed
from benchmarks.speed.inputs import SEED

COMMAND = Path(sys.executable).with_name("fedquantile")


def table(rng: np.random.Generator, rows: int, columns: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Correlated Gaussian columns, and an outcome whose noise grows with the first."""
    X = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    y = X.sum(axis=1) + (1 + 0.2 * np.abs(X[:, 0])) * rng.normal(size=rows)
    return pd.DataFrame(X).add_prefix("x"), y


def combine(sites: int, columns: int, rows: int, quantiles: tuple[float, ...]) -> dict:
    """As in the paper, a quarter of the sites hold 3/4 of the columns, and the others 5/8."""
    rng, model = np.random.default_rng(SEED), fq.FederatedQuantileRegressor(list(quantiles))
    summaries = []
    for k in range(sites):
        X, y = table(rng, rows, columns)
        held = rng.permutation(columns)[: round(columns * (0.75 if k % 4 == 0 else 0.625))]
        summaries.append(model.summarize(X.iloc[:, np.sort(held)], y, site=f"site{k}"))
    seconds, _ = timed(lambda: model.combine(summaries).coef_table(), budget=2)
    return {"seconds": seconds, "megabytes": resource.getrusage(resource.RUSAGE_SELF)[2] / 1e3}


def pfcp(configuration: str, data: Path, out: Path) -> dict:
    """All sites' work on one draw of S1, up to a calibrated predictor."""
    from benchmarks.conformal import ours
    from benchmarks.protocols import draws_with_predictions

    (draw,) = draws_with_predictions("S1", [0], data, out)
    fit = ours.fit_paper if configuration == "paper" else ours.fit_default
    return {"seconds": timed(lambda: ours.call(fit(draw).conformalize, draw.calibration), 1, 3)[0]}


def personalize(given: bool, counts: tuple[int, ...], rows: int) -> dict:
    """A target of 300 + 200 rows and 10 columns, with each count of sources of 100 rows."""
    rng, cp = np.random.default_rng(SEED), fq.PersonalizedConformalRegressor()

    def arguments(count: int) -> dict:
        X, y = table(rng, count, 10)
        return {"X": X, "y": y, "predictions": X.to_numpy().sum(axis=1) if given else None}

    def predicting(count: int) -> Callable:
        new = arguments(count)
        return partial(cp.predict_interval, new["X"], predictions=new["predictions"])

    sources = [cp.summarize(**arguments(100), site=f"site{k}") for k in range(min(counts))]
    sources += [_copy(sources[k % min(counts)], k) for k in range(min(counts), max(counts))]
    own, calibration, results = arguments(300), arguments(200), {}
    for count in counts:
        fit = timed(partial(cp.fit, **own, sources=sources[:count], site="target")).seconds
        cp.conformalize(**calibration)
        results[count] = {"fit": fit, "rate": rows / timed(predicting(rows), least=3).seconds}
        if count == counts[0]:
            results[count]["megabytes"] = [
                extra_megabytes(predicting(n)) for n in (rows // 2, 5 * rows)
            ]
    return results


def _copy(summary: fq.Summary, number: int) -> fq.Summary:
    """Another site's summary that costs its reader as much, without the minutes to make it."""
    level = summary.moments.outcome_mean + 1e-9 * number
    moments = replace(summary.moments, outcome_mean=level)
    return replace(summary, site=f"site{number}", moments=moments)


def summarize_csv(rows: int) -> dict:
    X, y = table(np.random.default_rng(SEED), rows, 20)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        X.assign(y=y).round(5).to_csv(folder / "rows.csv", index=False)
        fq.Study(outcome="y", columns=list(map(fq.Column, X.columns))).save(folder / "study.toml")
        command = [COMMAND, "summarize", folder / "study.toml", folder / "rows.csv"]
        command += ["--site", "north", "-o", folder / "north.json"]
        return command_cost(command, {**environment(1), "FEDQUANTILE_HOME": name})


def show_help() -> dict:
    costs = [command_cost([COMMAND, "--help"], environment(1)) for _ in range(7)]
    return sorted(costs, key=lambda cost: cost["cpu"])[3]


def in_parallel(sites: int, rows: int) -> dict:
    X, y = table(np.random.default_rng(SEED), sites * rows, 20)
    labels, seconds, tables = np.arange(len(y)) // rows, {}, []
    for jobs in (1, 2):
        fit = partial(fq.FederatedQuantileRegressor(n_jobs=jobs).fit, X, y, sites=labels)
        seconds[jobs], model = timed(fit, threads=2)
        tables.append(model.coef_table())
    return {"seconds": seconds, "same": tables[0].equals(tables[1])}


class FederationTables:
    def __init__(self, store: Store, data: Path, out: Path, quick: bool) -> None:
        self._store, self._data, self._out, self._quick = store, data, out, quick

    def combine(self) -> Iterator[str]:
        cases = [(40, 40, 1000, (0.5,)), (40, 40, 1000, (0.1, 0.5, 0.9))]
        if not self._quick:
            cases += [(100, 100, 300, (0.5,)), (1000, 100, 300, (0.5,))]
        lines = []
        for sites, columns, rows, quantiles in cases:
            cost = self._get(combine, sites, columns, rows, quantiles)
            figures = [f"{cost['seconds']:.2f}", f"{cost['megabytes']:.0f}"]
            lines.append([f"{sites:,}", columns, len(quantiles), *figures])
        yield markdown(["sites", "columns", "quantiles", "seconds", "process's peak MB"], lines)

    def pfcp(self) -> Iterator[str]:
        def seconds(name: str) -> float:
            work = partial(_apart, pfcp, name, self._data, self._out)
            return self._store.get(["pfcp", name], work)["seconds"]

        fast = seconds("one round")
        slow = np.nan if self._quick else seconds("paper")
        figures = [f"{fast:.3f}", f"{slow:.1f}", f"{slow / fast:.0f}"]
        yield markdown(["one round, s", "the paper's configuration, s", "ratio"], [figures])

    def sources(self) -> Iterator[str]:
        counts, lines = (20,) if self._quick else (20, 100, 1000), []
        for given, name in ((True, "given"), (False, "borrowed")):
            results = self._get(personalize, given, counts, 5_000 if self._quick else 20_000)
            for count, cost in results.items():
                memory = ", ".join(f"{size:.0f}" for size in cost.get("megabytes", ()))
                lines.append([name, count, f"{cost['fit']:.2f}", f"{cost['rate']:,.0f}", memory])
        header = [
            "predictor",
            "sources",
            "fit, s",
            "rows a second",
            "extra MB at half the rows; at 5 times",
        ]
        yield markdown(header, lines)

    def commands(self) -> Iterator[str]:
        costs = {"--help": self._store.get(["help"], show_help)}
        for rows in (10_000,) if self._quick else (100_000, 1_000_000):
            costs[f"summarize, {rows:,} x 20"] = self._get(summarize_csv, rows)
        lines = [
            [name, f"{cost['cpu']:.2f}", f"{cost['elapsed']:.2f}", f"{cost['megabytes']:.0f}"]
            for name, cost in costs.items()
        ]
        yield markdown(["command", "CPU s", "elapsed s", "peak MB"], lines)

    def jobs(self) -> Iterator[str]:
        sites, rows = (8, 2_000) if self._quick else (100, 10_000)
        cost = self._store.get(["jobs", sites], partial(in_parallel, sites, rows))
        line = [
            f"{sites} x {rows:,}",
            *(f"{s:.1f}" for s in cost["seconds"].values()),
            cost["same"],
        ]
        yield markdown(["sites x rows", "n_jobs=1, elapsed s", "n_jobs=2", "same table"], [line])

    def _get(self, work: Callable, *arguments) -> dict:
        return self._store.get([work.__name__, *arguments], partial(_apart, work, *arguments))


def _apart(work: Callable, *arguments) -> dict:
    """In a fresh process, so that its peak memory is its own."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_quietly, work, *arguments).result()


def _quietly(work: Callable, *arguments) -> dict:
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return work(*arguments)
