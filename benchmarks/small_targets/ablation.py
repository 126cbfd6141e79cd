"""What each part of the predictor gains, mostly on tables that it was not tuned on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import fedquantile as fq
from benchmarks.small_targets import draws
from benchmarks.small_targets.tables import Rows, protocol_sites
from fedquantile.conformal.predictors.site_models import fit_models


def _no_distance(X, *_):
    return np.zeros(X.shape[1])


# What to replace in fedquantile.conformal.predictors so as to leave a part out.
AT_TARGET = {
    "the sources' differences": {"choosing.SOURCE_VARIANCE": 1e-9},
    "the columns in the layer": {"choosing.COLUMN_VARIANCES": (1e-9, 0.3)},
    "refitting their variance": {"choosing._column_precision": lambda prior, *_: prior.precision},
    "the sources' scale": {"choosing.SCALE_SLOPE": 0.0},
    "the target's own models": {"choosing.FEWEST_FOR_MODELS": np.inf},
    "widening for empty cells": {"choosing._gaps": lambda _, terms, __: 0 * terms.centre},
    "the skew": {"choosing.skew_of": lambda _: 0.0, "sources.SourceModel.skew": 0.0},
}
AT_SOURCES = {
    "the sources' trees": {"lending.fit_models": lambda *a, **_: fit_models(*a, trees=False)},
    "the link": {"link.BENDS": ()},
    "the distance": {f"{m}.distance": _no_distance for m in ("site_models", "lending", "sources")},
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


def cases(data: str, repeats: int) -> Iterator[tuple[str, list[tuple], bool]]:
    """Each case's name, its draws, and whether it is around a user's model."""

    def case(name: str, make: Callable, table: str, size: int, count: int, given: bool = False):
        return name, [make(table, size, repeat, data) for repeat in range(count)], given

    for table in ("stroke", "electricity", "card"):
        yield case(f"{table}, 60", table_case, table, 60, repeats)
    yield case("electricity, 60, around a model", table_case, "electricity", 60, repeats, True)
    for name, size in (("CONCRETE", 120), ("BIO", 120), ("STAR", 300), ("S1", 300)):
        yield case(f"{name}, {size}", protocol_case, name, size, repeats // 2)
    yield case("CONCRETE, 120, cells emptied", emptied_case, "CONCRETE", 120, repeats // 2)


_summaries: dict[tuple, fq.Summary] = {}


def scores(part: str | None, found: list[tuple], given: bool) -> list[float]:
    """The interval score in each draw, without `part`."""

    def model(X) -> dict:
        return {"predictions": 3 * X.square_feet + 5000 if given else None}

    cp, results = fq.PersonalizedConformalRegressor(), []
    with ExitStack() as stack:
        for target, value in PARTS.get(part, {}).items():
            stack.enter_context(patch(f"fedquantile.conformal.predictors.{target}", value))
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


def ablation(store, data: str, repeats: int) -> dict[str, dict[str, list[float]]]:
    """By case, the scores with every part (under "") and without each."""
    return {
        name: {
            part: store.get((name, part, repeats), partial(scores, part, found, given))
            for part in ("", *PARTS)
        }
        for name, found, given in cases(data, repeats)
    }
