"""The tables by site, each with its outcome."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from benchmarks.protocols import draw
from benchmarks.protocols.tables import read

LESIONS_A_SITE = 600


class Rows(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray

    def take(self, rows) -> "Rows":
        return Rows(self.X.iloc[rows].reset_index(drop=True), self.y[rows])


def protocol_sites(name: str, seed: int, data: Path) -> tuple[Rows, Rows, dict[str, Rows]]:
    """One of the PFCP paper's draws: the target's rows, its test rows and the sources."""
    one = draw(name, seed, data)

    def rows(part) -> Rows:
        return Rows(pd.DataFrame(part.X).add_prefix("x"), part.y)

    sources = {site.name: rows(site.rows) for site in one.sources}
    return rows(one.target.rows.join(one.calibration)), rows(one.test), sources


@cache
def labelled_sites(name: str, data: Path) -> dict[str, Rows]:
    if name == "heart":
        frame = read(data, "heart_four_hospitals.csv")
        # One hospital recorded the slope only where there was a depression.
        X = frame.drop(columns=["hospital", "num", "disease", "slope"])
        X = X.astype(dict.fromkeys(["cp", "restecg", "thal"], "category"))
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
