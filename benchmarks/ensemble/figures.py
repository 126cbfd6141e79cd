"""The paper's figures: two for each noise law, and the covariance's heat map."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.ensemble.design import Design


def draw(runs: dict, quantiles: Sequence[float], methods: Sequence[str], folder: Path) -> None:
    """`runs` has a frame of repeats for each noise law and number of rows."""
    errors = {
        "median ‖β̂ − β‖": {method: f"{method} norm" for method in methods},
        "median MSPE beyond the noise": {method: f"{method} excess" for method in methods},
    }
    moments = {"mean of β̂ − β": {"OSW": "mean"}, "variance of β̂ − β": {"OSW": "variance"}}
    for noise in dict.fromkeys(noise for noise, _ in runs):
        by_rows = {rows: run for (law, rows), run in runs.items() if law == noise}
        for name, panels in (("errors", errors), ("moments", moments)):
            figure = _panels(by_rows, quantiles, panels)
            figure.suptitle(f"{noise} noise")
            figure.savefig(folder / f"ensemble-{name}-{noise.partition('(')[0]}.png", dpi=80)
    figure = Figure(figsize=(5, 4), layout="constrained")
    axes = figure.subplots()
    covariance = Design.draw(np.random.default_rng(0)).covariance
    limit = np.abs(covariance).max()
    figure.colorbar(axes.imshow(covariance, cmap="RdBu_r", vmin=-limit, vmax=limit))
    axes.set_title("One draw of the columns' covariance")
    figure.savefig(folder / "ensemble-covariance.png", dpi=80)


def _panels(by_rows: dict, quantiles: Sequence[float], panels: dict) -> Figure:
    figure = Figure(figsize=(11, 6), layout="constrained")
    grid = figure.subplots(len(panels), len(quantiles), sharex=True, sharey="row")
    for row, (title, lines) in zip(grid, panels.items(), strict=True):
        for q, axes in enumerate(row):
            for label, field in lines.items():
                centre = np.mean if field == "mean" else np.median
                values = [centre([one[q] for one in run[field]]) for run in by_rows.values()]
                colour = f"C{list(lines).index(label) if len(lines) > 1 else 2}"
                axes.plot(list(by_rows), values, "o-", label=label, color=colour)
            axes.set(xscale="log", yscale="linear" if field == "mean" else "log")
            axes.set_xticks(list(by_rows), list(map(str, by_rows)))
        row[0].set_ylabel(title)
    for quantile, top, bottom in zip(quantiles, grid[0], grid[-1], strict=True):
        top.set_title(f"τ = {quantile}")
        bottom.set_xlabel("rows a site")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside right center")
    return figure
