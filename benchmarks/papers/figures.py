"""Our versions of the papers' figures. Every bar is one standard error either way."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.ensemble.design import Design
from benchmarks.papers import conformal, ensemble
from benchmarks.papers.measures import Estimate, Runs, mean_of, miscoverage_of, ratio_of
from benchmarks.papers.ours import LEVEL

COLOURS = {"Naive-Local": "C7", "Naive-OSFL": "C1", ensemble.GIVEN: "C0", ensemble.ESTIMATED: "C9"}
COLOURS |= {"default": "C3", "pooled": "k", "GLCP": "C2", "PFCP": "C0"}
COLOURS |= dict(zip(conformal.BASELINES, ("C1", "C4", "C5", "C7"), strict=True))


def covariance(path: Path) -> None:
    figure = Figure(figsize=(4.5, 3.8), layout="constrained")
    axes, matrix = figure.subplots(), Design.draw(np.random.default_rng(0)).covariance
    limit = np.abs(matrix).max()
    figure.colorbar(axes.imshow(matrix, cmap="RdBu_r", vmin=-limit, vmax=limit))
    axes.set(title="One draw of Σ", xlabel="column", ylabel="column")
    figure.savefig(path, dpi=80)


def errors(runs: Runs, noise: str, path: Path) -> None:
    ours = (ensemble.GIVEN, ensemble.ESTIMATED, "default")
    panels = {
        "norm": ("‖β̂ − β‖", ensemble.METHODS[1:]),
        "slopes": ("slopes' prediction error", ensemble.METHODS),
        "mean": ("mean of β̂ − β", ours),
        "variance": ("variance of β̂ − β", ours),
    }
    figure = Figure(figsize=(10, 9), layout="constrained")
    grid = figure.subplots(len(panels), len(ensemble.QUANTILES), sharex=True, sharey="row")
    by_rows = {rows: runs["noise", noise, rows] for rows in ensemble.FIGURE_ROWS}
    for row, (field, (label, methods)) in zip(grid, panels.items(), strict=True):
        row[0].set(ylabel=label, xscale="log", yscale="linear" if field == "mean" else "log")
        for at, axes in enumerate(row):
            for method in methods:
                found = {rows: mean_of(run, method, field, at) for rows, run in by_rows.items()}
                _line(axes, method, found)
            axes.set_xticks(list(by_rows), list(map(str, by_rows)))
            axes.set_xticks([], minor=True)
            if field == "mean":
                axes.axhline(0, color="k", linewidth=0.6)
    for quantile, top, bottom in zip(ensemble.QUANTILES, grid[0], grid[-1], strict=True):
        top.set_title(f"τ = {quantile}, {noise} noise")
        bottom.set_xlabel("rows at a site")
    _save(figure, grid[1, 0], path)


def columns(runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(9, 6.5), layout="constrained")
    grid = figure.subplots(2, 2, sharex=True, sharey="row")
    for (top, bottom), scenario in zip(grid.T, ("S1", "S2"), strict=True):
        # A miscoverage falls with the repeats, so every point has the same number.
        by_columns = {d: runs[conformal.wide(scenario, d),] for d in conformal.COLUMNS}
        count = min(run.seed.nunique() if len(run) else 0 for run in by_columns.values())
        by_columns = {d: run[run.seed < count] for d, run in by_columns.items() if count}
        for method in (*conformal.METHODS, "default"):
            _line(top, method, {d: mean_of(r, method, "coverage") for d, r in by_columns.items()})
        for method in ("GLCP", "PFCP", "default"):
            _line(bottom, method, {d: miscoverage_of(r, method) for d, r in by_columns.items()})
        top.axhline(LEVEL, color="k", linewidth=0.6)
        top.set_title(scenario)
        bottom.set(xlabel="columns", xticks=conformal.COLUMNS)
    grid[0, 0].set_ylabel("coverage")
    grid[1, 0].set_ylabel("miscoverage")
    _save(figure, grid[0, 0], path)


def sources(runs: Runs, path: Path) -> None:
    panels: dict[str, Callable[[pd.DataFrame, str, str], Estimate]] = {
        "miscoverage": lambda run, method, _: miscoverage_of(run, method),
        "width, over no sources'": partial(ratio_of, field="size"),
        "score, over no sources'": partial(ratio_of, field="score"),
    }
    figure = Figure(figsize=(10, 5.5), layout="constrained")
    grid = figure.subplots(len(conformal.FEWER_SOURCES), len(panels))
    for row, (name, counts) in zip(grid, conformal.FEWER_SOURCES.items(), strict=True):
        for axes, (label, measure) in zip(row, panels.items(), strict=True):
            for method, alone in (("PFCP", "GLCP"), ("default", "alone")):
                names = {0: alone} | {n: f"{method} {n}" for n in counts} | {counts[-1]: method}
                found = {n: measure(runs[name,], one, alone) for n, one in names.items()}
                _line(axes, method, found)
            axes.set(title=f"{name}: {label}", xlabel="sources", xticks=[0, *counts])
    _save(figure, grid[0, 0], path)


def _line(axes: Axes, method: str, points: Mapping[int, Estimate]) -> None:
    values, bars = np.array(list(points.values())).reshape(-1, 2).T
    axes.errorbar(
        list(points), values, bars, fmt="o-", markersize=3, label=method, color=COLOURS[method]
    )


def _save(figure: Figure, labelled: Axes, path: Path) -> None:
    figure.legend(*labelled.get_legend_handles_labels(), loc="outside upper center", ncols=7)
    figure.savefig(path, dpi=80)
