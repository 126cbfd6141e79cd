"""Personalized conformal prediction against its paper, its baselines, MAPIE and crepes."""

from functools import partial
from typing import NamedTuple

from benchmarks import harness
from benchmarks.conformal import cases, ours, tables, uneven
from benchmarks.conformal.cases import DEFAULT, GLCP, PFCP, SPLIT, Runner
from benchmarks.conformal.distances import distances

VARIANTS = [
    f"{scenario}-d{columns}{noise}"
    for scenario in ("S1", "S2")
    for columns in (10, 20, 30)
    for noise in ("", "-noisy")
    if noise or columns > 10
]
SOURCE_COUNTS = {"BIO": (0, 1, 2, 4, 8, 20), "BIKE": (0, 1, 2, 4, 8, 12)}


class Repeats(NamedTuple):
    fast: int
    glcp: int
    slow: int


class Sizes(NamedTuple):
    sets: dict[str, Repeats]
    variants: int
    curve: int
    distances: int
    uneven: int


# A network's rounds cost about a CPU second for each site, so sets of many sites get few repeats.
FULL = Sizes(
    sets={
        "S1": Repeats(10, 10, 2),
        "S2": Repeats(10, 10, 2),
        "BIO": Repeats(100, 20, 3),
        "BIKE": Repeats(100, 20, 10),
        "CRIME": Repeats(50, 20, 10),
        "STAR": Repeats(100, 20, 3),
        "CONCRETE": Repeats(100, 20, 10),
        "DERMA": Repeats(30, 20, 5),
    },
    variants=2,
    curve=10,
    distances=2,
    uneven=5,
)
QUICK = Sizes({"CONCRETE": Repeats(3, 2, 2), "DERMA": Repeats(3, 2, 2)}, 2, 2, 2, 2)


def fast_methods(name: str) -> list[str]:
    return [DEFAULT, cases.ALONE, SPLIT, *cases.peers_of(name)]


def slow_methods(name: str) -> list[str]:
    papers = [PFCP, cases.PFCP_UNTILTED, GLCP, *cases.BASELINES]
    return [DEFAULT, cases.UNTILTED, *papers, SPLIT, cases.CONDITIONAL, *cases.peers_of(name)]


def compare(runner: Runner, sizes: Sizes) -> None:
    fast, glcp, slow = {}, {}, {}
    for name, repeats in sizes.sets.items():
        fast[name] = runner.run(name, fast_methods(name), repeats.fast)
        glcp[name] = runner.run(name, [DEFAULT, GLCP], repeats.glcp)
        slow[name] = runner.run(name, slow_methods(name), repeats.slow)
    methods = [DEFAULT, GLCP, *cases.BASELINES]
    names = VARIANTS[:1] if sizes is QUICK else VARIANTS
    variants = {name: runner.run(name, methods, sizes.variants) for name in names}
    show("The default against the others", tables.against(fast, glcp, slow))
    show("Coverage", tables.coverage_test(fast | variants))
    show("The fast methods", tables.comparison(fast))
    show("All methods, on fewer repeats", tables.comparison(slow))
    show("Cost", tables.seconds(slow))
    show(f"Coverage / miscoverage, {sizes.variants} repeats", tables.grid(variants))


def by_sources(runner: Runner, sizes: Sizes) -> None:
    def line(name: str, counts: tuple[int, ...]) -> dict:
        # The last count is all the sources, which the comparison has run already.
        limits = zip(counts, (*counts[:-1], None), strict=True)
        return {k: runner.run(name, [DEFAULT], sizes.curve, limit)[DEFAULT] for k, limit in limits}

    counts = {"CONCRETE": (0, 1, 5)} if sizes is QUICK else SOURCE_COUNTS
    lines = {name: line(name, k) for name, k in counts.items()}
    show(f"Interval score / miscoverage, {sizes.curve} repeats", tables.curve(lines))


def to_the_truth(runner: Runner, sizes: Sizes) -> None:
    fits = {DEFAULT: partial(ours.fit_default, conformity_score="absolute")}
    if sizes is not QUICK:
        fits[PFCP] = partial(ours.fit_paper, folder=runner.networks)
    work = {(m, "distances"): lambda d, fit=fit: distances(d, fit(d)) for m, fit in fits.items()}
    results = dict(zip(fits, runner.over_draws("S1", sizes.distances, work), strict=True))
    show(f"Distances on S1, {sizes.distances} repeats", tables.distances(results))


def around_a_linear_model(runner: Runner, sizes: Sizes) -> None:
    store = runner.store(DEFAULT)
    results = {
        name: [
            store.get((name, seed), partial(uneven.repeat, name, runner.data, seed))
            for seed in runner.seeds(sizes.uneven)
        ]
        for name in (uneven.TABLES[:1] if sizes is QUICK else uneven.TABLES)
    }
    show(f"Around a linear model, {sizes.uneven} repeats", tables.uneven(results))


def show(title: str, text: str) -> None:
    print(f"## {title}\n\n{text}\n", flush=True)


PARTS = {
    "compare": compare,
    "sources": by_sources,
    "distances": to_the_truth,
    "uneven": around_a_linear_model,
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="run only this")
    parser.add_argument("--first-seed", type=int, default=0, help="use 1000 or more for tuning")
    arguments = parser.parse_args()
    runner = Runner(arguments.data, arguments.out, arguments.first_seed)
    for part in arguments.part or PARTS:
        PARTS[part](runner, QUICK if arguments.quick else FULL)


if __name__ == "__main__":
    main()
