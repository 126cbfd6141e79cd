"""A case is one setting of a paper. Its repeats are run in turn with the other cases', and kept."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import pandas as pd

from benchmarks.harness import Store

# The paper's methods with the peers, and our default. Each has a file, so either can be run again.
GROUPS = ("paper", "default")


@dataclass(frozen=True)
class Case:
    """`draw(seed)` gives a repeat's rows. Each group's function maps them to measures by method."""

    part: str
    key: tuple
    repeats: int
    draw: Callable[[int], Any]
    groups: Mapping[str, Callable[[Any], dict[str, dict]]]


class Results:
    def __init__(self, folder: Path) -> None:
        self._store = cache(lambda part, group: Store(folder, f"papers-{part}-{group}"))

    def run(self, case: Case, seed: int, groups: Sequence[str]) -> None:
        draw = cache(partial(case.draw, seed))
        for group in groups:
            measure = case.groups[group]
            self._store(case.part, group).get([*case.key, seed], lambda f=measure: f(draw()))

    def of(self, case: Case) -> pd.DataFrame:
        """A row for each method and seed, for the seeds that both groups have finished."""
        rows = []
        for seed in range(case.repeats):
            name = "/".join(map(str, [*case.key, seed]))
            found = [self._store(case.part, group).done.get(name) for group in GROUPS]
            if all(found):
                rows += [{"method": m, "seed": seed, **v} for one in found for m, v in one.items()]
        return pd.DataFrame(rows)


def in_turn(cases: Sequence[Case]) -> list[tuple[Case, int]]:
    """Two repeats of every case, and then the others at the same pace."""
    turns = [(case, seed) for case in cases for seed in range(case.repeats)]
    return sorted(
        turns, key=lambda turn: min(turn[1], 2) + (turn[1] > 1) * turn[1] / turn[0].repeats
    )
