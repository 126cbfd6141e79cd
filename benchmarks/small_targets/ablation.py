"""What each part of the predictor gains, on the tables where it should matter."""

from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd

import fedquantile as fq
from benchmarks.small_targets import draws
from benchmarks.small_targets.tables import Rows, protocol_sites
from fedquantile.conformal.predictors.site_models import fit_models


def _no_distance(X, *_):
    return np.zeros(X.shape[1])


# What to replace in fedquantile.conformal so as to leave a part out.
AT_TARGET = {
    "the sources' differences": {"predictors.choosing.SOURCE_VARIANCE": 1e-9},
    "the columns in the regression": {"predictors.choosing.COLUMN_VARIANCES": (1e-9, 1e-9)},
    "the sources' scale": {"predictors.choosing.SCALE_SLOPE": 0.0},
    "the target's own models": {"predictors.choosing.FEWEST_FOR_MODELS": np.inf},
    "widening for empty cells": {
        "predictors.choosing._gaps": lambda _, terms, __: 0 * terms.centre
    },
    "the skew": {
        "predictors.choosing.skew_of": lambda _: 0.0,
        "predictors.sources.SourceModel.skew": 0.0,
    },
}
AT_SOURCES = {
    "the sources' trees": {
        "source.fit_models": lambda *a, **k: fit_models(*a, **k | {"trees": False})
    },
    "the link": {"predictors.losses.BENDS": ()},
    "the distance": {
        f"{module}.distance": _no_distance
        for module in ("predictors.site_models", "source", "predictors.sources")
    },
}
PARTS = AT_TARGET | AT_SOURCES


def table_case(table: str, size: int, repeat: int, data: str) -> tuple:
    site, rows, test = draws.draw(table, size, repeat, data)
    others = {s: one for s, one in draws.sites_of(table, data).items() if s != site}
    return (
        rows,
        test,
        {(table, s): draws.source_rows(one, np.random.default_rng(0)) for s, one in others.items()},
    )


@cache
def protocol_case(name: str, size: int, repeat: int, data: str) -> tuple:
    rows, test, sources = protocol_sites(name, repeat, Path(data))
    some = np.random.default_rng(repeat).permutation(len(rows.y))[:size]
    return rows.take(some), test, {(name, repeat, s): one for s, one in list(sources.items())[:5]}


def emptied_case(name: str, size: int, repeat: int, data: str) -> tuple:
    """A tenth of the target's cells are empty."""
    *target, sources = protocol_case(name, size, repeat, data)
    rng = np.random.default_rng(repeat)
    return *(Rows(X.mask(rng.random(X.shape) < 0.1), y) for X, y in target), sources


def simulated_case(law: str, size: int, repeat: int, data: str) -> tuple:
    """Six sources of 300 rows, with a heavy tail, two laws, another law, or a column too few."""
    rng = np.random.default_rng(repeat)

    def site(n: int, j: int) -> Rows:
        X = pd.DataFrame(rng.normal(size=(n, 4))).add_prefix("x")
        other = j % 2 == 0 if law == "two laws" else j == 0 and law == "another law"
        y = (X.x2 - X.x0 + np.abs(X.x3) if other else X.x0 + np.sin(2 * X.x1) + X.x3).to_numpy()
        y = y + 0.6 * rng.normal(size=n)
        X = X.drop(columns="x3") if j and law == "a column too few" else X
        return Rows(X, np.exp(0.7 * y) if law == "heavy tail" else y)

    return site(size, 0), site(1000, 0), {(law, repeat, str(j)): site(300, j) for j in range(1, 7)}


# For each part: how the case is made, its name and size, and whether it is around a user's model.
CASES = {
    "the sources' differences": (simulated_case, "two laws", 60, False),
    "the columns in the regression": (simulated_case, "a column too few", 60, False),
    "the sources' scale": (protocol_case, "CONCRETE", 120, False),
    "the target's own models": (protocol_case, "S1", 300, False),
    "widening for empty cells": (emptied_case, "CONCRETE", 120, False),
    "the skew": (table_case, "electricity", 60, True),
    "the sources' trees": (table_case, "bike", 60, False),
    "the link": (simulated_case, "heavy tail", 60, False),
    "the distance": (protocol_case, "S1", 300, False),
}
_summaries: dict[tuple, fq.Summary] = {}


def scores(part: str | None, found: list[tuple], given: bool) -> list[float]:
    """The interval score in each draw, without `part`."""

    def model(X) -> dict:
        return {"predictions": 3 * X.square_feet + 5000 if given else None}

    cp, results = fq.PersonalizedConformalRegressor(), []
    with ExitStack() as stack:
        for target, value in PARTS.get(part, {}).items():
            stack.enter_context(patch(f"fedquantile.conformal.{target}", value))
        for rows, test, sources in found:
            keys = {(*key, given, part in AT_SOURCES and part): key for key in sources}
            for key in keys.keys() - _summaries.keys():
                X, y = sources[keys[key]]
                _summaries[key] = cp.summarize(X, y, site=keys[key][-1], **model(X))
            lent = [_summaries[key] for key in keys]
            cp.fit_conformalize(*rows, sources=lent, site="target", **model(rows.X))
            bounds = cp.predict_interval(test.X, **model(test.X))[1]
            results.append(draws.measure(test, bounds, [])["score"])
    return results


def ablation(store, data: str, repeats: int, part: str) -> list[list[float]]:
    """The scores on the part's case without it, and with it."""
    make, name, size, given = CASES[part]
    repeats *= 4 if make is table_case else 1  # real tables are noisier
    found = [make(name, size, repeat, data) for repeat in range(repeats)]
    key = (make.__name__, name, size, repeats)
    return [store.get((*key, one), partial(scores, one, found, given)) for one in (part, "")]
