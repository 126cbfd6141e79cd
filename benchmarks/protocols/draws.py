"""A protocol's repeats by name and seed, with or without the point networks' predictions."""

import io
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.protocols import networks, real, synthetic
from benchmarks.protocols.rows import Draw, Rows, Site
from fedquantile.files import write_atomic

REAL = tuple(real.PROTOCOLS)
NAMES = ("S1", "S2", *REAL)
DATA, RESULTS = Path("../shared/data"), Path("benchmarks/results")
_REPEATS_AT_ONCE = 5


def draw(name: str, seed: int, data: Path = DATA) -> Draw:
    """One repeat's raw rows. `name` is in `NAMES`, or a variant such as S1-d30 or S2-d20-noisy."""
    rng = np.random.default_rng([zlib.crc32(name.encode()), seed])
    if synthetic.NAME.fullmatch(name):
        return synthetic.draw(name, seed, rng)
    return real.draw(name, seed, rng, Path(data))


def draws_with_predictions(
    name: str, seeds: Iterable[int], data: Path = DATA, out: Path = RESULTS
) -> Iterator[Draw]:
    """Repeats whose rows carry their site's predictions. The networks are kept under `out`."""
    seeds, folder = list(seeds), Path(out) / "networks"
    folder.mkdir(parents=True, exist_ok=True)
    for start in range(0, len(seeds), _REPEATS_AT_ONCE):
        draws = [draw(name, seed, data) for seed in seeds[start : start + _REPEATS_AT_ONCE]]
        paths = [folder / f"{name}-{one.seed}-{_fingerprint(one)}.npy" for one in draws]
        missing = [k for k, path in enumerate(paths) if not path.exists()]
        for k, weights in zip(missing, train_networks([draws[k] for k in missing]), strict=True):
            np.save(buffer := io.BytesIO(), weights)
            write_atomic(paths[k], buffer.getvalue())
        for one, path in zip(draws, paths, strict=True):
            yield with_predictions(one, np.load(path))


def train_networks(draws: Sequence[Draw]) -> list[np.ndarray]:
    """For each draw, the weights of its target's network and then of its sources'."""
    sites = {
        (i, k): site.train
        for i, one in enumerate(draws)
        for k, site in enumerate((one.target, *one.sources))
    }
    alike = defaultdict(list)
    for key, rows in sites.items():
        alike[rows.X.shape, len(draws[key[0]].classes)].append(key)
    weights = {}
    for (_, classes), keys in alike.items():
        seeds = [(draws[i].seed, k) for i, k in keys]
        trained = networks.train([sites[key] for key in keys], classes, seeds)
        weights.update(zip(keys, trained, strict=True))
    return [
        np.stack([weights[i, k] for k in range(len(one.sources) + 1)])
        for i, one in enumerate(draws)
    ]


def with_predictions(one: Draw, weights: np.ndarray) -> Draw:
    """The draw with each site's predictions, from one entry of `train_networks`."""

    def predicted(rows: Rows, k: int) -> Rows:
        return replace(rows, predictions=networks.predict(weights[k], rows.X, len(one.classes)))

    target, *sources = (
        Site(
            site.name,
            predicted(site.train, k),
            predicted(site.score, k),
            predicted(one.test, k).predictions if one.law else None,
        )
        for k, site in enumerate((one.target, *one.sources))
    )
    return replace(
        one,
        target=target,
        sources=tuple(sources),
        calibration=predicted(one.calibration, 0),
        test=predicted(one.test, 0),
    )


def _fingerprint(one: Draw) -> str:
    """Of the training rows, so that other data never meet these networks."""
    rows = [site.train for site in (one.target, *one.sources)]
    values = np.vstack([np.column_stack([part.X, part.y]) for part in rows])
    return f"{zlib.crc32((values.round(4) + 0.0).tobytes()):08x}"
