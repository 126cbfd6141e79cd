"""The paper's design against the first release, on the same draws. That runs this module too."""

import time
import warnings
from argparse import Namespace
from functools import partial

import numpy as np
import pandas as pd

import fedquantile as fq
from benchmarks.ensemble.design import NOISES, Design, Tables
from benchmarks.first_release import FirstRelease
from benchmarks.harness import Store, markdown, mean_and_error

QUANTILES = [0.2, 0.5, 0.8]
SITES = 40
REPEATS = {100: 48, 1000: 16}


def one_draw(rows: int, repeat: int) -> dict:
    """The noise laws take turns."""
    rng = np.random.default_rng([rows, repeat])
    design = Design.draw(rng, noise=list(NOISES)[repeat % len(NOISES)])
    model = fq.FederatedQuantileRegressor(QUANTILES, conditional_independence=True)
    with warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning):
        summaries = design.summaries(rng, model, *design.rows(rng, SITES * rows), SITES)
        start = time.process_time()
        table = model.combine(summaries).coef_table()
    seconds = time.process_time() - start
    truth = np.array([design.truth(quantile)[1:] for quantile in QUANTILES])
    estimate, lower, upper = (
        table.pivot(index="quantile", columns="term", values=field)[design.names].to_numpy()
        for field in ("estimate", "lower", "upper")
    )
    return {
        "error": ((estimate - truth) @ design.covariance * (estimate - truth)).sum(axis=1).mean(),
        "coverage": 100 * ((lower <= truth) & (truth <= upper)).mean(),
        "seconds": seconds,
    }


def run(store: Store, arguments: Namespace) -> Tables:
    before, lines = partial(FirstRelease().call, __name__, "one_draw"), []
    for rows, count in ({100: 2} if arguments.quick else REPEATS).items():
        pairs = [
            [
                store.get(["released", name, rows, repeat], partial(compute, rows, repeat))
                for name, compute in (("now", one_draw), ("before", before))
            ]
            for repeat in range(max(2, round(count * arguments.repeats)))
        ]
        new, old = (pd.DataFrame(found) for found in zip(*pairs, strict=True))
        ratios = [mean_and_error(new[field] / old[field], 2) for field in ("error", "seconds")]
        coverages = [mean_and_error(found.coverage, 1) for found in (new, old)]
        lines.append([rows, len(pairs), ratios[0], *coverages, ratios[1]])
    header = ["rows a site", "repeats", "error, over the first release's", "coverage, %"]
    header += ["the first release's, %", "time of combine, over the first release's"]
    yield "Against the first release", markdown(header, lines)
