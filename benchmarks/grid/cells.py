"""The factors of the grid, and the cells in which every pair of their settings occurs."""

import random
from itertools import combinations
from typing import NamedTuple

FACTORS = {
    "terms": ["plain", "interaction", "spline", "rare-level", "rare-confounder"],
    "sites": ["three", "thirty", "one-huge", "unlike"],
    "gaps": ["none", "cells", "column"],
    "rows": ["independent", "weighted", "repeated"],
    "outcome": ["normal", "skewed", "whole", "censored", "tail"],
    "route": ["one-table", "one-round", "totals", "subgroup", "strict"],
}


class Cell(NamedTuple):
    """One setting of each factor."""

    terms: str = "plain"
    sites: str = "three"
    gaps: str = "none"
    rows: str = "independent"
    outcome: str = "normal"
    route: str = "one-round"

    def __str__(self) -> str:
        return " ".join(self)


# Where three features met and gave a wrong number, which no design of pairs is sure to visit.
KNOWN = [
    Cell(terms="interaction", route="totals"),
    Cell(terms="interaction", gaps="cells", outcome="censored"),
    Cell(terms="interaction", sites="unlike", gaps="column"),
    Cell(terms="spline", sites="unlike", gaps="column"),
]
# Other families, a column of the site itself, a survey, long tails, and the smallest sites.
FURTHER = [
    Cell("interaction", "three", "cells", "weighted", "logistic", "totals"),
    Cell("rare-confounder", "unlike", "column", "repeated", "logistic", "subgroup"),
    Cell("plain", "thirty", "none", "independent", "logistic", "totals"),
    Cell("spline", "thirty", "none", "repeated", "linear", "strict"),
    Cell("rare-level", "one-huge", "cells", "weighted", "linear", "totals"),
    Cell("site-column", "thirty", "none", "independent", "skewed", "totals"),
    Cell("site-column", "ten", "cells", "repeated", "normal", "totals"),
    Cell("site-column", "ten", "none", "weighted", "linear", "totals"),
    Cell("interaction", "unlike", "none", "survey", "normal", "totals"),
    Cell("plain", "three", "cells", "survey", "logistic", "totals"),
    Cell("plain", "thirty", "none", "independent", "long-tail", "totals"),
    Cell("site-column", "tiny", "none", "independent", "long-tail", "totals"),
    Cell("plain", "thirty", "none", "independent", "mean-costs", "totals"),
    Cell("plain", "tiny", "none", "independent", "fanning", "totals"),
    Cell("plain", "three", "none", "independent", "low-costs", "one-table"),
]
# Censoring that differs by arm: at once, or on the days of events. Many rows show a small bias.
TIMES = [
    Cell("plain", "large", "none", "independent", "lost-early", "totals"),
    Cell("interaction", "three", "cells", "repeated", "lost-early", "one-round"),
    Cell("plain", "large", "none", "independent", "tied-times", "totals"),
    Cell("plain", "large", "none", "weighted", "tied-times", "one-round"),
    Cell("interaction", "tiny", "none", "independent", "tied-times", "totals"),
    Cell("plain", "tiny", "none", "independent", "tied-logs", "totals"),
    Cell("plain", "tiny", "none", "weighted", "tied-midpoints", "totals"),
    Cell("interaction", "three", "cells", "repeated", "tied-twelfths", "totals"),
    Cell("plain", "three", "none", "independent", "tied-visits", "totals"),
]


def cells() -> list[Cell]:
    """The known cells, and two designs that each hold every pair.

    The first is of the ordinary settings alone, so that a fault with rare levels or small sites
    cannot hide another.
    """
    hard = {"rare-level", "rare-confounder", "thirty", "one-huge"}
    ordinary = {name: [s for s in each if s not in hard] for name, each in FACTORS.items()}
    return list(
        dict.fromkeys([*KNOWN, *every_pair(ordinary), *every_pair(FACTORS), *FURTHER, *TIMES])
    )


def every_pair(factors: dict[str, list[str]]) -> list[Cell]:
    """Few cells that hold every pair: each is the random candidate that adds the most."""
    rng, chosen = random.Random(0), []
    wanted = {
        ((first, a), (second, b))
        for first, second in combinations(factors, 2)
        for a in factors[first]
        for b in factors[second]
    }
    while wanted:
        start = dict(min(wanted))
        drawn = ({name: rng.choice(each) for name, each in factors.items()} for _ in range(500))
        best = max((one | start for one in drawn), key=lambda one: len(_pairs(one) & wanted))
        wanted -= _pairs(best)
        chosen.append(Cell(**best))
    return chosen


def _pairs(settings: dict[str, str]) -> set[tuple[tuple[str, str], ...]]:
    return set(combinations(settings.items(), 2))
