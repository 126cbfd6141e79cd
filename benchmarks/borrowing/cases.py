"""The cases: who holds which rows, from the paper's protocols and from tables with real sites."""

import zlib
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.protocols import Law, draw
from benchmarks.protocols.tables import read

TABLES = ("electricity", "heart", "ham10000")
FEWEST_TEST_ROWS = 50
LESIONS_A_SITE = 600
# A target's rows, and how many of them calibrate: about a third, as in fit_conformalize.
CALIBRATION_ROWS = {50: 19, 100: 29, 120: 39, 300: 99}


class Rows(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray

    def take(self, rows) -> "Rows":
        return Rows(self.X.iloc[rows].reset_index(drop=True), self.y[rows])


def joined(*parts: Rows) -> Rows:
    X = pd.concat([part.X for part in parts], ignore_index=True)
    return Rows(X, np.concatenate([part.y for part in parts]))


@dataclass(frozen=True)
class Case:
    """`lenders` names the sources' rows, so that cases which share them share their summaries."""

    site: str
    fitting: Rows
    calibration: Rows
    test: Rows
    sources: dict[str, Rows]
    lenders: tuple
    classes: tuple[str, ...] = ()
    law: Law | None = None


def protocol_case(name: str, seed: int, data: Path) -> Case:
    one = draw(name, seed, data)

    def rows(part) -> Rows:
        y = np.array(one.classes)[part.y] if one.classes else part.y
        return Rows(pd.DataFrame(part.X).add_prefix("x"), y)

    sources = {site.name: rows(site.rows) for site in one.sources}
    target = map(rows, (one.target.rows, one.calibration, one.test))
    return Case("target", *target, sources, (name, seed), one.classes, one.law)


def resplit_case(name: str, seed: int, data: Path) -> Case:
    """The protocol with a third of the target's rows for calibration, and the rest for fitting."""
    case = protocol_case(name, seed, data)
    rows = joined(case.fitting, case.calibration)
    cut = len(rows.y) * 2 // 3
    return replace(case, fitting=rows.take(slice(cut)), calibration=rows.take(slice(cut, None)))


def table_case(name: str, size: int, seed: int, data: Path) -> Case:
    """Sites take turns as the target, with `size` rows; its other rows are the test rows."""
    sites = real_sites(name, data)
    able = [site for site, rows in sites.items() if len(rows.y) >= size + FEWEST_TEST_ROWS]
    site = able[seed % len(able)]
    rng = np.random.default_rng([zlib.crc32(name.encode()), size, seed])
    fitting = size - CALIBRATION_ROWS[size]
    parts = np.split(rng.permutation(len(sites[site].y)), [fitting, size])
    labels = np.concatenate([rows.y for rows in sites.values()])
    classes = () if name == "electricity" else tuple(np.unique(labels).tolist())
    sources = {other: rows for other, rows in sites.items() if other != site}
    return Case(site, *map(sites[site].take, parts), sources, (name,), classes)


def spoilt(case: Case, how: str) -> Case:
    """The case with every source's outcome shuffled ('noise') or multiplied by 1,000 ('units')."""
    rng = np.random.default_rng(0)
    sources = {
        site: Rows(rows.X, rng.permutation(rows.y) if how == "noise" else 1000 * rows.y)
        for site, rows in case.sources.items()
    }
    return replace(case, sources=sources, lenders=(*case.lenders, how))


@cache
def real_sites(name: str, data: Path) -> dict[str, Rows]:
    if name == "electricity":
        frame = read(data, "household_electricity.csv.gz")
        return _by_site(frame.drop(columns=["division", "kwh"]), frame["kwh"] * 1.0, frame.division)
    if name == "heart":
        frame = read(data, "heart_four_hospitals.csv")
        X = frame.drop(columns=["hospital", "num", "disease"])
        X = X.astype(dict.fromkeys(["cp", "restecg", "slope", "thal"], "category"))
        return _by_site(X, frame["disease"].astype(str), frame["hospital"])
    frame = read(data, "ham10000_8x8_rgb.csv.gz").drop_duplicates("lesion_id")
    frame = frame.sample(frac=1, random_state=0).groupby("source").head(LESIONS_A_SITE)
    X = frame[["age", "sex", "localization"]].assign(**_colours(frame))
    return _by_site(X, frame["dx"], frame["source"])


def _colours(frame: pd.DataFrame) -> dict[str, np.ndarray]:
    """Fixed features of an image, so that none is learnt from another site's rows."""
    images = frame.filter(like="pixel").to_numpy(float).reshape(-1, 64, 3)
    red, green, blue = np.moveaxis(images, 2, 0)
    channels = {"light": images.mean(axis=2), "red": red - green, "blue": blue - green}
    ring = np.abs(np.indices((8, 8)) - 3.5).max(axis=0).ravel()
    features = {}
    for name, values in channels.items():
        centre, edge = values[:, ring < 1].mean(axis=1), values[:, ring > 3].mean(axis=1)
        features[f"{name}_centre"] = centre
        features[f"{name}_contrast"] = centre - edge
        features[f"{name}_middle"] = values[:, (ring > 1) & (ring < 3)].mean(axis=1) - edge
        features[f"{name}_spread"] = values[:, ring < 3].std(axis=1)
    return features


def _by_site(X: pd.DataFrame, y: pd.Series, sites: pd.Series) -> dict[str, Rows]:
    everything = Rows(X, np.array(y.tolist()))
    return {site: everything.take(np.flatnonzero(sites == site)) for site in sorted(set(sites))}
