"""The time and memory of `combine`, with standard errors and all diagnostics."""

import resource
import time
from argparse import Namespace
from functools import partial

import numpy as np

import fedquantile as fq
from benchmarks.ensemble.design import Design, Tables
from benchmarks.harness import Store, markdown

QUANTILES = [0.2, 0.5, 0.8]


def run(store: Store, arguments: Namespace) -> Tables:
    sizes = [(40, 40, 1000), (100, 100, 250), (1000, 100, 250)]
    lines = []
    for size in sizes[:1] if arguments.quick else sizes:
        found = store.get(["scale", *size], partial(_measure, *size))
        lines.append([*size, *(f"{found[k]:.2f}" for k in ("one", "three")), f"{found['MB']:.0f}"])
    header = ["sites", "columns", "rows a site", "one quantile, s", "three, s", "peak MB"]
    yield "Combining, in CPU seconds on one thread", markdown(header, lines)


def _measure(sites: int, columns: int, rows: int) -> dict:
    """The best of three runs where they are quick. Memory is the process's peak so far."""
    rng = np.random.default_rng(0)
    design = Design.draw(rng, columns)
    model = fq.FederatedQuantileRegressor(QUANTILES, conditional_independence=True)
    summaries = design.summaries(rng, model, *design.rows(rng, sites * rows), sites)

    def seconds(quantile) -> float:
        start = time.process_time()
        model.set_params(quantile=quantile).combine(summaries).coef_table()
        return time.process_time() - start

    repeats = 3 if sites * columns < 5000 else 1
    one, three = (min(seconds(q) for _ in range(repeats)) for q in (0.5, QUANTILES))
    return {
        "one": one,
        "three": three,
        "MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3,
    }
