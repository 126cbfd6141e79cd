"""Around a given model, on the PFCP paper's protocols: against its methods, MAPIE and crepes."""

import warnings
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import harness
from benchmarks.conformal import ours, peers
from benchmarks.protocols import NAMES, Draw, draws_with_predictions
from fedquantile import baselines, metrics

# The networks cost seconds a repeat, so by default they run on two sets.
REPEATS = dict.fromkeys(NAMES, 10) | {"CONCRETE": 30, "BIKE": 30}
NETWORKS = ("CONCRETE", "BIKE")
BASELINES = (baselines.FedCP, baselines.FedCPQQ, baselines.CPlab, baselines.CPhet)


def alone(method: Callable, draw: Draw) -> np.ndarray:
    return method(replace(draw, sources=()))


def peers_of(name: str) -> dict[str, Callable]:
    return peers.SETS if name == "DERMA" else peers.INTERVALS


def methods_of(name: str, everything: bool) -> dict[str, Callable]:
    methods = {"split": ours.split, "default": ours.default, "alone": partial(alone, ours.default)}
    if everything or name in NETWORKS:
        methods |= {"GLCP": partial(alone, ours.paper), "PFCP": ours.paper}
    if everything:
        methods |= {cls.__name__: partial(ours.baseline, cls) for cls in BASELINES}
    return methods | peers_of(name)


def measure(method: Callable, draw: Draw) -> list[float]:
    """Coverage, and the interval score or the sets' size; exact if the law is known."""
    regions, y = method(draw), draw.test.y
    if draw.law is not None:
        score = draw.law.interval_score(*regions.T, ours.LEVEL).mean()
        return [draw.law.coverage(*regions.T).mean(), score]
    if draw.classes:
        covered = metrics.coverage(y, regions, classes=range(len(draw.classes)))[0]
        return [covered, metrics.mean_size(regions)[0]]
    return [metrics.coverage(y, regions)[0], metrics.interval_score(y, regions, ours.LEVEL)[0]]


def line(name: str, arguments: Namespace) -> dict[str, object]:
    store, methods = harness.Store(arguments.out, "conformal"), methods_of(name, arguments.all)
    seeds, results = range(2 if arguments.quick else REPEATS[name]), {m: [] for m in methods}
    for draw in draws_with_predictions(name, seeds, arguments.data, arguments.out):
        for label, method in methods.items():
            results[label].append(
                store.get((name, label, draw.seed), partial(measure, method, draw))
            )
    coverage, scores = ({m: np.array(r)[:, j] for m, r in results.items()} for j in (0, 1))
    # Chosen on the reported scores, which favours the peers. Only sets that cover are compared.
    able = [m for m in peers_of(name) if name != "DERMA" or coverage[m].mean() > ours.LEVEL - 0.02]
    best = min(able, key=lambda m: np.nan_to_num(scores[m].mean(), nan=np.inf))
    shown = {m: m for m in methods if m not in (*peers_of(name), "split")} | {"best peer": best}
    ratios = {k: harness.paired_ratio(scores[m], scores["split"]) for k, m in shown.items()}
    cells = {k: "{:.3f} ± {:.3f}".format(*ratio) for k, ratio in ratios.items()}
    return {
        "set": name,
        "repeats": len(seeds),
        "coverage": f"{coverage['default'].mean():.3f}",
    } | cells


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--set", action="append", choices=NAMES, help="run only this set")
    parser.add_argument("--all", action="store_true", help="networks and baselines on every set")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    names = arguments.set or (
        NETWORKS[:1] if arguments.quick else [*dict.fromkeys(NETWORKS + NAMES)]
    )
    lines = [line(name, arguments) for name in names]
    header = list(max(lines, key=len))
    print(harness.markdown(header, ([one.get(key, "") for key in header] for one in lines)))


if __name__ == "__main__":
    main()
