"""On S1, the distances to the true distribution of the absolute residual (Lemma 2, Theorem 3).

Densities are taken on cells of the score, at the first test points. All sites share the law of
x, so the true r(x) is 1, and f_mix · r is the target's density f.
"""

from dataclasses import replace

import numpy as np
from scipy.special import expit, ndtr

from benchmarks.conformal import ours
from benchmarks.protocols import Draw, Law
from fedquantile.conformal.aggregate import MAX_LOG_RATIO
from fedquantile.conformal.curves import PROBABILITIES, Curve, curve_through
from fedquantile.data.rows import Predictions
from fedquantile.data.table import as_table

POINTS, CELL = 200, 0.05
EDGES = np.arange(CELL, 12, CELL)[:, None] + np.zeros(POINTS)


def _cells(below: np.ndarray) -> np.ndarray:
    """(cells, points) masses. The first cell takes any mass below 0, and the last all beyond."""
    return np.diff(below, axis=0, prepend=0, append=1)


def _true(law: Law, predictions: np.ndarray) -> np.ndarray:
    bias, deviation = (law.mean - predictions)[:POINTS], law.deviation[:POINTS]
    return _cells(ndtr((EDGES - bias) / deviation) - ndtr((-EDGES - bias) / deviation))


def _estimated(curve: Curve) -> np.ndarray:
    return _cells(expit(curve.at(EDGES)))


def distances(draw: Draw, cp) -> dict[str, float]:
    """Means over the points, for a `cp` that is fitted with sources and the absolute score."""
    localizer, rule = cp._predictor.localizer, cp._predictor.rule
    table = as_table(draw.test.X[:POINTS])
    derived = rule.derived(Predictions(draw.test.predictions[:POINTS]))
    rows, (mixture, ratio, _, weight) = localizer.inputs.rows(table, derived), localizer.borrowed
    truth = _true(draw.law, draw.test.predictions)
    sources = zip(draw.source_laws, draw.sources, strict=True)
    true_mixture = np.mean([_true(law, site.at_test) for law, site in sources], axis=0)

    def variation(curve: Curve) -> np.ndarray:
        return np.abs(_estimated(curve) - truth).sum(axis=0) / 2

    own = variation(replace(localizer, borrowed=None).curve(table, derived))
    aggregate = variation(localizer.curve(table, derived))
    mixed = curve_through(mixture.quantiles(rows, PROBABILITIES), localizer.unit)
    at_nodes = ratio.log_ratio(rows, mixed.scores.T, PROBABILITIES)
    middles = np.append(EDGES[:, 0], EDGES[-1, 0] + CELL) - CELL / 2
    logs = [np.interp(middles, *pair) for pair in zip(mixed.scores.T, at_nodes, strict=True)]
    r = np.exp(np.clip(logs, -MAX_LOG_RATIO, MAX_LOG_RATIO)).T
    mass = (r * _estimated(mixed)).sum(axis=0)
    ratio_error = np.abs(r * true_mixture - truth).sum(axis=0)
    mixture_error = np.sqrt(np.square(_estimated(mixed) - true_mixture).sum(axis=0) / CELL)
    norm = np.sqrt(np.square(r).sum(axis=0) * CELL)
    bound = 2 * own + weight * (ratio_error + np.abs(mass - 1) + norm * mixture_error)
    bounds = ours.calibrated(cp, draw)
    results = {
        "δ₁ of the target's own estimate": own,
        "δ₁ of the sources' mixture": variation(mixed),
        "δ₁ of the untilted aggregate": variation(
            ours.untilted(cp)._predictor.localizer.curve(table, derived)
        ),
        "δ₁ of the aggregate": aggregate,
        "Theorem 3's bound on it": bound / (2 * (1 + weight * mass)),
        "δ(x; r̂)": ratio_error,
        "error of r̂(x)": np.abs(mass - 1),
        "δ₂ of the mixture": mixture_error,
        "miscoverage at x": np.abs(draw.law.coverage(*bounds.T)[:POINTS] - ours.LEVEL),
    }
    return {name: float(values.mean()) for name, values in results.items()}
