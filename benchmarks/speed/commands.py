"""Whole commands, start-up included."""

import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
from joblib.externals.loky import get_reusable_executor

import fedquantile as fq
from benchmarks.harness import Store, markdown
from benchmarks.speed.clock import command_cost, environment, timed
from benchmarks.speed.tables import study, table

MOST_REPEATS, MOST_SECONDS = 3, 30  # of one case


class Commands:
    """The commands, in a folder of their own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._environment = environment() | {"FEDQUANTILE_HOME": str(folder / "home")}

    def run(self, line: str) -> dict[str, float]:
        shutil.rmtree(self.folder / "home", ignore_errors=True)
        command = [sys.executable, "-m", "fedquantile", *line.split()]
        return command_cost(command, self._environment, self.folder)

    def cost(self, line: str) -> dict[str, float]:
        """The medians of some runs."""
        runs = [self.run(line)]
        while len(runs) < MOST_REPEATS and sum(run["cpu"] for run in runs) < MOST_SECONDS:
            runs.append(self.run(line))
        return {key: float(np.median([run[key] for run in runs])) for key in runs[0]}

    def summaries(self, sites: int, rows: int, whole: bool) -> str:
        command = [sys.executable, "-m", "benchmarks.speed.tables", self.folder, sites, rows]
        command.append(int(whole))
        subprocess.run(list(map(str, command)), check=True, env=self._environment)
        return " ".join(f"s{k}.json" for k in range(sites))

    def write(self, name: str, rows: int, columns: int, seed: int = 0, **more) -> None:
        table(rows, columns, seed).assign(**more).to_csv(self.folder / name, index=False)
        (self.folder / "study.toml").write_text(study(columns))


def summarize(commands: Commands, rows: int, columns: int) -> dict:
    commands.write("t.csv", rows, columns)
    return commands.cost("summarize study.toml t.csv --site a -o a.json")


def run(commands: Commands, sites: int, jobs: int) -> dict:
    commands.write("t.csv", 100 * sites, 10, site=[f"s{j // 100}" for j in range(100 * sites)])
    return commands.cost(f"run t.csv --outcome y --site-column site --n-jobs {jobs} -o out")


def predict(commands: Commands, rows: int) -> dict:
    """By a site of 500 rows that borrows from four others."""
    for k in range(5):
        commands.write("t.csv", 500, 10, k)
        commands.run(f"summarize study.toml t.csv --site s{k} -o s{k}.json")
    sources = " ".join(f"s{k}.json" for k in range(4))
    commands.run(f"personalize study.toml t.csv {sources} --site s4 -o p.json")
    commands.write("new.csv", rows, 10)
    return commands.cost("predict p.json new.csv -o out.csv")


def combine(commands: Commands, sites: int, rows: int, quantiles: int, whole: bool = False) -> dict:
    taus = [round((j + 1) / (quantiles + 1), 4) for j in range(quantiles)]
    (commands.folder / "study.toml").write_text(study(20, taus))
    cost = commands.cost(f"combine study.toml {commands.summaries(sites, rows, whole)} -o m.json")
    return cost | {"file": (commands.folder / "m.json").stat().st_size / 1e6}


def fit(_: Commands, sites: int, jobs: int) -> dict:
    """From Python, with the workers' start."""
    X, times = table(10_000 * sites, 20, 0), []
    y, model = X.pop("y"), fq.FederatedQuantileRegressor([0.1, 0.5, 0.9], n_jobs=jobs)
    for _repeat in range(MOST_REPEATS):
        start = time.perf_counter()
        model.fit(X, y, sites=np.arange(len(y)) // 10_000)
        times.append(time.perf_counter() - start)
        get_reusable_executor().shutdown()
    return {"elapsed": float(np.median(times))}


def lightgbm_seconds(rows: int, columns: int) -> float:
    from lightgbm import LGBMRegressor

    X = table(rows, columns, 0)
    y = X.pop("y")
    return timed(lambda: LGBMRegressor(n_jobs=1, verbose=-1).fit(X, y), least=5).seconds


class CommandTables:
    def __init__(self, store: Store, quick: bool) -> None:
        self._store, self._divisor = store, 10 if quick else 1

    def commands(self) -> Iterator[str]:
        large, sites, new, many = (n // self._divisor for n in (54_000, 40, 1_000_000, 1_000))
        cases = [
            ("`summarize`, 300 x 10", summarize, 300, 10),
            (f"`summarize`, {large:,} x 20", summarize, large, 20),
            (f"`run`, {sites} sites of 100 x 10", run, sites, 1),
            (f"`run`, {10 * sites} sites", run, 10 * sites, 1),
            (f"`predict`, {new:,} x 10", predict, new),
            (f"`combine`, {many:,} sites of 20 columns", combine, many, 300, 3),
            (f"`combine`, {10 * many:,} whole summaries", combine, 10 * many, 300, 3, True),
        ]
        costs = {name: self._get(*case) for name, *case in cases}
        lines = [[name, f"{c['cpu']:.3g}", f"{c['megabytes']:,.0f}"] for name, c in costs.items()]
        yield markdown(["command", "CPU s", "MB"], lines)
        boosting = self._store.get(["lightgbm", large], partial(lightgbm_seconds, large, 20))
        fits = self._get(summarize, large, 20)["cpu"] / boosting
        yield f"The larger `summarize` costs {fits:.1f} default LightGBM fits."

    def jobs(self) -> Iterator[str]:
        few, many, large = (n // self._divisor for n in (40, 400, 100))
        cases = [
            (f"`run`, {few} sites", run, few),
            (f"`run`, {many} sites", run, many),
            (f"`fit`, {large} sites of 10,000 x 20", fit, large),
        ]
        lines = []
        for name, *case in cases:
            one, two = (self._get(*case, jobs)["elapsed"] for jobs in (1, 2))
            lines.append([name, f"{one:.3g}", f"{two:.3g}", f"{one / two:.2f}"])
        yield markdown(["work", "elapsed s", "with two processes", "times as fast"], lines)

    def files(self) -> Iterator[str]:
        lines = []
        for count in (9, 33, 99)[: 3 if self._divisor == 1 else 1]:
            lines.append([count, f"{self._get(combine, 3, 2000, count)['file']:.3g}"])
        yield markdown(["quantiles of 20 columns", "model's file, MB"], lines)

    def _get(self, work: Callable, *arguments) -> dict:
        def measure() -> dict:
            with tempfile.TemporaryDirectory() as folder:
                return work(Commands(Path(folder)), *arguments)

        return self._store.get([work.__name__, *arguments], measure)
