"""Agent-dependent stability (Definition 4.10) and the generalisation gap (Theorem 4.12)."""

from argparse import Namespace
from functools import partial

import numpy as np

import fedquantile as fq
from benchmarks.ensemble.design import Design, Tables, check_loss, repeated
from benchmarks.harness import Store, markdown, mean_and_error

SITES = COLUMNS = 10
TEST_ROWS = 50_000


def run(store: Store, arguments: Namespace) -> Tables:
    lines = []
    for rows in [100] if arguments.quick else [100, 400, 1600]:
        found = repeated(store, arguments, ["stability", rows], 10, partial(_draw, rows=rows))
        root = np.sqrt(SITES * rows)
        measures = [(found.change, 4), (found.change * root, 2)]
        measures += [(found.gap.abs(), 4), (found.gap.abs() * root, 2)]
        lines.append([rows, len(found), *(mean_and_error(*measure) for measure in measures)])
    header = ["rows a site", "repeats", "μ", "μ √N", "absolute gap", "gap √N"]
    yield "Stability and generalisation, in check loss at the median", markdown(header, lines)


def _draw(rng, rows: int) -> dict:
    """Sites come in twins that lack the same two columns. One hands its rows to its twin."""
    design = Design.draw(rng, COLUMNS)
    (X, y), (X_test, y_test) = design.rows(rng, SITES * rows), design.rows(rng, TEST_ROWS)
    sites = np.repeat(np.arange(SITES), rows)
    held = X.mask(np.arange(COLUMNS) // 2 == sites[:, None] // 2)
    removed = rng.integers(SITES)
    whole, without = (
        fq.FederatedQuantileRegressor(0.5).fit(held, y, labels)
        for labels in (sites, np.where(sites == removed, removed ^ 1, sites))
    )
    losses = [check_loss(y_test - model.predict(X_test)) for model in (whole, without)]
    return {
        "change": np.abs(losses[0] - losses[1]).mean(),
        "gap": losses[0].mean() - check_loss(y - whole.predict(X)).mean(),
    }
