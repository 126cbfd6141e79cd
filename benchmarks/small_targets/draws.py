"""The draws, and the library on them."""

import time
import warnings
import zlib
from functools import cache
from pathlib import Path

import numpy as np

import fedquantile as fq
from benchmarks.real_tables import REGRESSIONS, sited_table
from benchmarks.small_targets.tables import Rows, labelled_sites
from fedquantile import metrics

CLASSIFICATIONS = ("heart", "ham10000")
TABLES = REGRESSIONS + CLASSIFICATIONS
SIZES = (30, 60, 120, 1000)
LEVEL = 0.9
SITES, SOURCE_ROWS, TEST_ROWS, FEWEST_TEST_ROWS = 9, 300, 1000, 50


@cache
def sites_of(table: str, data: str) -> dict[str, Rows]:
    """The table's largest sites."""
    if table in CLASSIFICATIONS:
        return labelled_sites(table, Path(data))
    X, y, sites = sited_table(table, Path(data))
    rows = Rows(X, y.to_numpy(float))
    largest = sorted(set(sites), key=lambda site: (-(sites == site).sum(), site))[:SITES]
    return {site: rows.take(np.flatnonzero(sites == site)) for site in largest}


def targets(table: str, size: int, data: str) -> list[str]:
    sites = sites_of(table, data)
    return [site for site, rows in sites.items() if len(rows.y) >= size + FEWEST_TEST_ROWS]


def draw(table: str, size: int, repeat: int, data: str) -> tuple[str, Rows, Rows]:
    """The target, its rows and its test rows. Sites take turns."""
    able = targets(table, size, data)
    site = able[repeat % len(able)]
    rows = sites_of(table, data)[site]
    order = np.random.default_rng([zlib.crc32(table.encode()), size, repeat]).permutation(
        len(rows.y)
    )
    return site, rows.take(order[:size]), rows.take(order[size : size + TEST_ROWS])


def classes_of(table: str, data: str) -> list[str]:
    if table not in CLASSIFICATIONS:
        return []
    return sorted({label for rows in sites_of(table, data).values() for label in rows.y.tolist()})


def estimator(table: str, data: str):
    if classes := classes_of(table, data):
        return fq.PersonalizedConformalClassifier(confidence_level=LEVEL, classes=classes)
    return fq.PersonalizedConformalRegressor(confidence_level=LEVEL)


def source_rows(rows: Rows, rng: np.random.Generator) -> Rows:
    return rows.take(rng.permutation(len(rows.y))[:SOURCE_ROWS])


def lent_rows(table: str, site: str, data: str) -> Rows:
    """Those behind the site's `summary`."""
    return source_rows(
        sites_of(table, data)[site], np.random.default_rng(zlib.crc32(site.encode()))
    )


@cache
def summary(table: str, site: str, sources: str, data: str) -> fq.Summary:
    """`sources` is "real", "noise" (outcomes shuffled) or "units" (outcomes times 1,000)."""
    rng = np.random.default_rng(zlib.crc32(site.encode()))
    X, y = source_rows(sites_of(table, data)[site], rng)
    y = rng.permutation(y) if sources == "noise" else 1000 * y if sources == "units" else y
    return estimator(table, data).summarize(X, y, site=site)


def measure(test: Rows, regions: np.ndarray, classes: list[str]) -> dict[str, float]:
    """Coverage, and the interval score or the sets' mean size."""
    if classes:
        covered = metrics.coverage(test.y, regions, classes=classes)[0]
        return {"coverage": covered, "score": metrics.mean_size(regions)[0]}
    score = metrics.interval_score(test.y, regions, LEVEL)[0]
    return {"coverage": metrics.coverage(test.y, regions)[0], "score": score}


def one_repeat(table: str, size: int, repeat: int, sources: str, data: str) -> dict[str, float]:
    """`fit_conformalize` with its defaults. `sources` is "none", or as for `summary`."""
    warnings.simplefilter("ignore")
    site, rows, test = draw(table, size, repeat, data)
    others = [] if sources == "none" else [s for s in sites_of(table, data) if s != site]
    summaries = [summary(table, other, sources, data) for other in others]
    cp = estimator(table, data).fit_conformalize(*rows, sources=summaries, site=site)
    classes = classes_of(table, data)
    result = measure(test, (cp.predict_set if classes else cp.predict_interval)(test.X)[1], classes)
    if not classes and hasattr(cp, "predict_quantiles"):
        taus = np.arange(1, 20) / 20
        errors = test.y[:, None] - cp.predict_quantiles(test.X, taus)
        result["ranked"] = 2 * np.mean(errors * (taus - (errors < 0))) / test.y.std()
    return result


def seconds(table: str, data: str) -> list[float]:
    """CPU time to fit a target of 120 rows, and to predict 30,000 rows; the best of three."""
    warnings.simplefilter("ignore")
    site, rows, test = draw(table, 120, 0, data)
    summaries = [summary(table, s, "real", data) for s in sites_of(table, data) if s != site]
    cp, new, times = estimator(table, data), test.take(np.arange(30_000) % len(test.y)), []
    for _ in range(3):
        start = time.process_time()
        cp.fit_conformalize(*rows, sources=summaries, site=site)
        fitted = time.process_time()
        cp.predict_interval(new.X)
        times.append([fitted - start, time.process_time() - fitted])
    return np.min(times, axis=0).tolist()
