"""Fill `page.md` with the tables, and draw its pictures."""

import math
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.ensemble.design import NOISES
from benchmarks.harness import markdown
from benchmarks.papers import conformal, ensemble, figures
from benchmarks.papers.measures import Runs, mean_of, median_of, miscoverage_of, ratio_of, shown
from benchmarks.papers.ours import LEVEL

SETS = ("S1", "S2", *conformal.PUBLISHED["size"])


def write(runs: Runs, docs: Path) -> Path:
    images, path = docs / "images", docs / "benchmarks/papers.md"
    for folder in (images, path.parent):
        folder.mkdir(parents=True, exist_ok=True)
    figures.covariance(images / "papers-covariance.png")
    for noise in NOISES:
        figures.errors(runs, noise, images / f"papers-{noise.partition('(')[0]}.png")
    figures.columns(runs, images / "papers-columns.png")
    figures.sources(runs, images / "papers-sources.png")
    wide = [(conformal.wide(s, d),) for s in ("S1", "S2") for d in conformal.COLUMNS[1:]]
    text = Path(__file__).with_name("page.md").read_text("utf-8")
    text = text.format(
        noise_repeats=_repeats(*(run for key, run in runs.items() if key[0] == "noise")),
        noises=_noises(runs),
        table_1=_ensemble_table(runs, "t(5)"),
        table_2=_ensemble_table(runs, "exponential"),
        table_3=_ensemble_table(runs, "California"),
        wide_repeats=_repeats(*(runs[key] for key in wide)),
        **{measure: _conformal_table(runs, measure) for measure in conformal.PUBLISHED},
        gains=_gains(runs),
    )
    path.write_text(text, "utf-8", newline="\n")
    return path


def _repeats(*runs: pd.DataFrame) -> str:
    counts = [run.seed.nunique() if len(run) else 0 for run in runs]
    return " to ".join(map(str, sorted({min(counts), max(counts)})))


def _noises(runs: Runs) -> str:
    measures = {
        "slopes' prediction error": ("slopes", [0, 1, 2]),
        "with the intercept, τ = 0.5": ("excess", 1),
        "with the intercept, τ = 0.2 and 0.8": ("excess", [0, 2]),
        "coverage of the slopes' 95% intervals": ("coverage", [0, 1, 2]),
    }
    methods, lines = ensemble.METHODS[1:-1], []
    for label, (field, at) in measures.items():
        for rows in ensemble.FIGURE_ROWS:
            run = pd.concat(runs["noise", noise, rows] for noise in NOISES)
            cells = [shown(mean_of(run, method, field, at)) for method in methods]
            lines.append([label if rows == ensemble.FIGURE_ROWS[0] else "", f"{rows:,}", *cells])
    return markdown(["measure", "rows at a site", *methods], lines)


def _ensemble_table(runs: Runs, name: str) -> str:
    def cell(run: pd.DataFrame, method: str) -> str:
        if name == "California":
            refused = (run.method == "refused").sum() if method == "default" else 0
            return shown(median_of(run, method, "squared")) + f"; {refused} refused" * bool(refused)
        excess, error = mean_of(run, method, "excess", 0)
        return shown((1 + excess, error))

    lines, methods = [], ensemble.METHODS[: None if name == "California" else -1]
    for rows, published in ensemble.PUBLISHED[name].items():
        run = runs[(name, rows) if name == "California" else ("columns", name, rows)]
        lines.append([f"{rows:,}", "paper", *(f"{value:.2f}" for value in published)])
        lines[-1] += [""] * (len(methods) - len(published))
        lines.append(["", f"ours ({_repeats(run)})", *(cell(run, method) for method in methods)])
    return markdown(["rows at a site", "", *methods], lines)


def _conformal_table(runs: Runs, field: str) -> str:
    measure = miscoverage_of if field == "miscoverage" else partial(mean_of, field=field)
    methods, lines = (*conformal.METHODS, "default"), []
    for name in SETS:
        if published := conformal.PUBLISHED[field].get(name):
            digits = 3 if field == "coverage" else 4
            lines.append([name, "paper", *(f"{value:.{digits}f}" for value in published), ""])
        cells = [shown(measure(runs[name,], method)) for method in methods]
        lines.append(["" if published else name, f"ours ({_repeats(runs[name,])})", *cells])
    return markdown(["set", "", *methods], lines)


def _gains(runs: Runs) -> str:
    lines = []
    for name in SETS:
        run, published = runs[name,], conformal.PUBLISHED["size"].get(name)
        best = _best_peer(run, name)
        pairs = [("PFCP", "GLCP"), *((m, "split") for m in ("PFCP", best, "alone", "default"))]
        lines.append(
            [name, f"{published[1] / published[0]:.3f}" if published else ""]
            + [shown(ratio_of(run, "PFCP", "GLCP", "size"))]
            + [shown(ratio_of(run, *pair, "score")) for pair in pairs]
        )
    header = ["set", "size, PFCP / GLCP: paper", "ours", "score, PFCP / GLCP", "PFCP / split"]
    return markdown(
        [*header, "best peer / split", "default alone / split", "default / split"], lines
    )


def _best_peer(run: pd.DataFrame, name: str) -> str:
    """By the reported scores, which favours the peers. Label sets must cover to be compared."""

    def score(peer: str) -> float:
        short = name == "DERMA" and mean_of(run, peer, "coverage")[0] < LEVEL - 0.02
        return math.inf if short else np.nan_to_num(mean_of(run, peer, "score")[0], nan=math.inf)

    return min(conformal.peers_of(name), key=score)
