"""Borrowing the predictor: against going alone, MAPIE, the paper's PFCP and pooled rows."""

import logging
import warnings
from argparse import Namespace
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import harness
from benchmarks.borrowing import methods, tables
from benchmarks.borrowing.cases import TABLES, Case, protocol_case, resplit_case, spoilt, table_case
from benchmarks.protocols import NAMES


class Repeats(NamedTuple):
    main: int  # of ours, ours alone and MAPIE
    pooled: int
    paper: int
    spoilt: int  # of noise and of other units


REPEATS = {
    "CONCRETE": Repeats(10, 10, 10, 3),
    "BIKE": Repeats(4, 4, 4, 0),
    "BIKE, resplit": Repeats(2, 2, 0, 0),
    "BIO": Repeats(3, 3, 3, 0),
    "CRIME": Repeats(3, 3, 3, 2),
    "STAR": Repeats(2, 2, 2, 0),
    "S1": Repeats(2, 2, 2, 0),
    "S2": Repeats(2, 2, 2, 0),
    "DERMA": Repeats(2, 2, 2, 0),
    "electricity, 50": Repeats(10, 3, 0, 5),
    "electricity, 100": Repeats(10, 3, 0, 5),
    "electricity, 120": Repeats(10, 3, 2, 5),
    "electricity, 300": Repeats(10, 3, 0, 5),
    "heart, 50": Repeats(8, 8, 0, 8),
    "heart, 100": Repeats(8, 8, 0, 8),
    "heart, 120": Repeats(8, 8, 4, 8),
    "ham10000, 50": Repeats(4, 2, 0, 4),
    "ham10000, 100": Repeats(4, 2, 0, 4),
    "ham10000, 120": Repeats(4, 2, 2, 4),
    "ham10000, 300": Repeats(4, 2, 0, 4),
}
QUICK = {"CONCRETE": Repeats(2, 2, 0, 2), "heart, 120": Repeats(2, 2, 0, 2)}
METHODS: dict[str, Callable[[Case], dict]] = {
    "ours": methods.ours,
    "alone": methods.alone,
    "mapie": methods.mapie,
    "pooled": methods.pooled,
    "paper": methods.paper,
    "noise": lambda case: methods.ours(spoilt(case, "noise")),
    "units": lambda case: methods.ours(spoilt(case, "units")),
}
CLASSIFICATIONS = ("DERMA", "heart", "ham10000")


def case_of(label: str, seed: int, data: Path) -> Case:
    name, _, variant = label.partition(", ")
    if name in TABLES:
        return table_case(name, int(variant), seed, data)
    return (resplit_case if variant else protocol_case)(name, seed, data)


def run(label: str, repeats: Repeats, arguments: Namespace) -> dict[str, list]:
    """Each method's results, one for each seed."""
    counts = dict.fromkeys(METHODS, repeats.main) | {
        "pooled": repeats.pooled,
        "paper": repeats.paper,
        "noise": repeats.spoilt,
        "units": 0 if label.startswith(CLASSIFICATIONS) else repeats.spoilt,
    }
    case = cache(partial(case_of, label, data=arguments.data))
    results = {}
    for method, count in counts.items():
        if not (count := count * arguments.times):
            continue
        if method == "paper" and label in NAMES:
            # The conformal benchmark runs the same repeats, so the two share these results.
            from benchmarks.conformal.cases import PFCP, Runner

            runner = Runner(arguments.data, arguments.out, arguments.first_seed)
            results[method] = runner.run(label, [PFCP], count)[PFCP]
            continue
        store = harness.Store(arguments.out / "borrowing", method)
        seeds = range(arguments.first_seed, arguments.first_seed + count)
        results[method] = [store.get((label, s), partial(_apply, method, case, s)) for s in seeds]
    return results


def _apply(method: str, case: Callable[[int], Case], seed: int) -> dict:
    return METHODS[method](case(seed))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--set", choices=REPEATS, action="append", help="run only this set")
    parser.add_argument("--times", type=int, default=1, help="multiply all the repeats")
    parser.add_argument("--first-seed", type=int, default=0, help="use 1000 or more for tuning")
    arguments = parser.parse_args()
    # Small targets and spoilt sources warn by design, and MAPIE logs each crossing of quantiles.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    sets = QUICK if arguments.quick else REPEATS
    results = {
        label: run(label, sets.get(label, Repeats(2, 2, 0, 0)), arguments)
        for label in arguments.set or sets
    }
    for table in (tables.comparison, tables.against_paper, tables.bad_sources, tables.overall):
        print(table(results), end="\n\n")


if __name__ == "__main__":
    main()
