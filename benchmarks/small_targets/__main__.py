"""Predictions at small real targets: against going alone, MAPIE and crepes."""

import warnings
from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np

import fedquantile as fq
from benchmarks import harness
from benchmarks.harness import Store, markdown, paired_ratio
from benchmarks.real_tables import REGRESSIONS
from benchmarks.small_targets import draws
from benchmarks.small_targets.ablation import CASES, ablation, simulated_case
from benchmarks.small_targets.draws import CLASSIFICATIONS, SIZES, TABLES
from benchmarks.small_targets.tables import protocol_sites

KINDS = {"intervals": REGRESSIONS, "label sets": CLASSIFICATIONS}


class Runs:
    """Each method's results, one for each repeat. They are computed once."""

    def __init__(self, arguments: Namespace) -> None:
        self.data, self.repeats = str(arguments.data), 4 if arguments.quick else 36
        self.store = Store(arguments.out, "small-targets")

    def ours(self, table: str, size: int, sources: str = "real", measure: str = "score") -> list:
        keys = [(table, size, repeat, sources) for repeat in self._repeats(size)]
        found = [self.store.get(key, partial(draws.one_repeat, *key, self.data)) for key in keys]
        return [one[measure] for one in found]

    def peers(self, table: str, size: int) -> dict[str, list[float]]:
        from benchmarks.small_targets.peers import peers

        keys = [(table, size, repeat) for repeat in range(self.repeats // 2)]
        found = [self.store.get((*key, "peers"), partial(peers, *key, self.data)) for key in keys]
        return {name: [one[name]["score"] for one in found] for name in found[0]}

    def _repeats(self, size: int) -> range:
        return range(self.repeats if size < 1000 else max(self.repeats // 4, 2))


def figure(ratio: tuple[float, float] | None) -> str:
    return "{:.3f} ± {:.3f}".format(*ratio) if ratio else ""


def overall(ratios: list[tuple[float, float] | None]) -> tuple[float, float] | None:
    """The geometric mean over tables."""
    if not (found := [one for one in ratios if one]):
        return None
    values, errors = np.transpose(found)
    mean = np.exp(np.log(values).mean())
    return mean, mean * np.linalg.norm(errors / values) / len(values)


def coverage(runs: Runs) -> str:
    able = {(t, n) for t in TABLES for n in SIZES if draws.targets(t, n, runs.data)}
    rows = []

    def pooled(measure: str, tables: tuple[str, ...], size: int) -> list[float]:
        return [x for t in tables if (t, size) in able for x in runs.ours(t, size, measure=measure)]

    coverages = [pooled("coverage", TABLES, n) for n in SIZES]
    rows.append(
        ["coverage; its spread", *(f"{np.mean(c):.3f}; {np.std(c):.3f}" for c in coverages)]
    )
    ranked = [f"{np.mean(pooled('ranked', REGRESSIONS, n)):.3f}" for n in SIZES[:-1]]
    return markdown(
        ["table", *(f"{n:,} rows" for n in SIZES)], [*rows, ["ranked score", *ranked, ""]]
    )


def against_peers(runs: Runs) -> str:
    rows = []
    for kind, tables in KINDS.items():
        ratios = []
        for table in tables:
            ours, alone, peers = (
                runs.ours(table, 120),
                runs.ours(table, 120, "none"),
                runs.peers(table, 120),
            )
            name = min(peers, key=lambda one: np.mean(peers[one]))
            pair = [paired_ratio(ours, alone), paired_ratio(ours, peers[name])]
            ratios.append([*pair, max(pair)])
            rows.append([table, *map(figure, ratios[-1]), name])
        rows.append(
            [f"**{kind}**", *(figure(overall(list(one))) for one in zip(*ratios, strict=True)), ""]
        )
    return markdown(
        ["120 rows", "over alone", "over the best peer", "over the better", "best peer"], rows
    )


def bad_sources(runs: Runs) -> str:
    rows = []
    for how in ("noise", "units"):
        cells = []
        for n in (30, 120):
            tables = TABLES if how == "noise" else REGRESSIONS
            cells.append(
                max(paired_ratio(runs.ours(t, n, how), runs.ours(t, n, "none")) for t in tables)
            )
        rows.append([f"{how}, the worst table", *map(figure, cells)])
    for name in ("BIO", "S1", "another law"):
        repeats = range(runs.repeats // 2)
        found = np.array(
            [runs.store.get((name, r), partial(other_law, name, r, runs.data)) for r in repeats]
        )
        rows.append([name, *(figure(paired_ratio(*found[:, j].T)) for j in range(2))])
    return markdown(["sources", "30 rows", "120 rows"], rows)


def other_law(name: str, repeat: int, data: str) -> list[list[float]]:
    """At 30 and at 120 rows, the score with five sources and alone."""
    if name == "another law":
        rows, test, sources = simulated_case(name, 120, repeat, data)
        sources = {key[-1]: one for key, one in sources.items()}
    else:
        rows, test, sources = protocol_sites(name, repeat, Path(data))
    cp, order = (
        fq.PersonalizedConformalRegressor(),
        np.random.default_rng(repeat).permutation(len(rows.y)),
    )
    lent = [cp.summarize(*one, site=site) for site, one in list(sources.items())[:5]]

    def score(size: int, used: list) -> float:
        cp.fit_conformalize(*rows.take(order[:size]), sources=used, site="target")
        return draws.measure(test, cp.predict_interval(test.X)[1], [])["score"]

    return [[score(size, lent), score(size, [])] for size in (30, 120)]


def parts(runs: Runs) -> str:
    rows = []
    for part, (_, name, size, _) in CASES.items():
        ratio = paired_ratio(*ablation(runs.store, runs.data, runs.repeats // 2, part))
        rows.append([part, f"{name}, {size} rows", figure(ratio)])
    return markdown(["without", "case", "score"], rows)


PARTS = {
    "coverage": coverage,
    "peers": against_peers,
    "bad": bad_sources,
    "ablation": parts,
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--part", choices=PARTS, action="append", help="run only this")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    runs = Runs(arguments)
    for part in arguments.part or PARTS:
        print(PARTS[part](runs), end="\n\n", flush=True)


if __name__ == "__main__":
    main()
