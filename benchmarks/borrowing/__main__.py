"""Borrowing the predictor: against going alone, MAPIE, the paper's PFCP and pooled rows."""

import logging
import warnings
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path

from benchmarks import harness
from benchmarks.borrowing import methods, tables
from benchmarks.borrowing.cases import TABLES, Case, protocol_case, sizes_of, spoilt, table_case

REPEATS = {
    "CONCRETE": 20,
    "BIKE": 10,
    "BIO": 6,
    "CRIME": 10,
    "STAR": 6,
    "S1": 4,
    "S2": 4,
    "DERMA": 6,
    "electricity": 10,
    "heart": 20,
    "ham10000": 8,
}
PAPER_REPEATS = {"CONCRETE": 10, "S1": 3, "S2": 3}  # where it has fewer
QUICK = ("CONCRETE", "heart")
SPOILT_REPEATS = 3  # on the protocols, where every repeat needs new summaries
METHODS: dict[str, Callable[[Case], dict]] = {
    "ours": methods.ours,
    "alone": methods.alone,
    "mapie": methods.mapie,
    "pooled": methods.pooled,
    "noise": lambda case: methods.ours(spoilt(case, "noise")),
    "units": lambda case: methods.ours(spoilt(case, "units")),
}
CLASSIFICATIONS = ("DERMA", "heart", "ham10000")


def sets_of(name: str, data: Path) -> dict[str, Callable[[int], Case]]:
    """A protocol, or a table at each size of target, as functions of the seed."""
    if name not in TABLES:
        return {name: partial(protocol_case, name, data=data)}
    return {f"{name}, {n}": partial(table_case, name, n, data=data) for n in sizes_of(name, data)}


def repeats_of(name: str, method: str, repeats: int) -> int:
    if method == "units" and name in CLASSIFICATIONS:
        return 0
    if method in ("noise", "units") and name not in TABLES:
        return min(repeats, SPOILT_REPEATS)
    return repeats


def run(name: str, repeats: int, arguments) -> dict[str, dict[str, list]]:
    results: dict[str, dict[str, list]] = {}
    for label, make in sets_of(name, arguments.data).items():
        case, found = cache(make), results.setdefault(label, {})
        for method in arguments.method or METHODS:
            store = harness.Store(arguments.out / "borrowing", method)
            for repeat in range(repeats_of(name, method, repeats)):
                seed = arguments.first_seed + repeat
                result = store.get((label, seed), partial(_apply, method, case, seed))
                found.setdefault(method, []).append(result)
    if name not in TABLES and not arguments.quick and not arguments.method:
        from benchmarks.conformal.cases import PFCP, Runner

        runner = Runner(arguments.data, arguments.out, arguments.first_seed)
        count = PAPER_REPEATS.get(name, repeats)
        results[name]["paper"] = runner.run(name, [PFCP], count)[PFCP]
    return results


def _apply(method: str, case: Callable[[int], Case], seed: int) -> dict:
    return METHODS[method](case(seed))


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--set", choices=REPEATS, action="append", help="run only this set")
    parser.add_argument("--method", choices=METHODS, action="append", help="only fill its store")
    parser.add_argument("--first-seed", type=int, default=0, help="use 1000 or more for tuning")
    arguments = parser.parse_args()
    # Small targets and spoilt sources warn by design, and MAPIE logs each crossing of quantiles.
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    results = {}
    for name in arguments.set or (QUICK if arguments.quick else REPEATS):
        results |= run(name, 2 if arguments.quick else REPEATS[name], arguments)
    if not arguments.method:
        for table in (tables.comparison, tables.against_paper, tables.bad_sources, tables.overall):
            print(table(results), end="\n\n")


if __name__ == "__main__":
    main()
