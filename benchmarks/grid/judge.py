"""Whether a cell's repeated fits are right: bias, standard errors, coverage and invariance."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from benchmarks.grid.cells import Cell
from benchmarks.grid.studies import true_slopes

COVERAGE, MOST_BIAS = (0.91, 0.98), 0.3


class Verdict(NamedTuple):
    """Of one kind of term. The bias is its worst term's, in that term's true standard errors."""

    kind: str
    repeats: int
    bias: float
    error_ratio: float  # the reported standard error over the estimates' spread
    coverage: float

    def margin(self) -> float:
        """How far inside the limits the figures lie, in their own standard errors."""
        sides = (self.coverage - COVERAGE[0]) / 0.29, (COVERAGE[1] - self.coverage) / 0.14
        return min(*sides, MOST_BIAS - abs(self.bias)) * self.repeats**0.5


def verdicts(cell: Cell, fits: list[dict]) -> list[Verdict]:
    """A slope that a fit gives without limits counts as refused, and not as wrong."""
    kinds = defaultdict(list)
    for term, truth in true_slopes(cell).items():
        given = [fit["slopes"][term] for fit in fits if term in fit.get("slopes", ())]
        given = np.array([one for one in given if np.isfinite(one).all()])
        if len(given) < 10:
            continue
        estimate, error, lower, upper = given.T
        spread, covered = estimate.std(ddof=1), (lower <= truth) & (truth <= upper)
        figures = len(given), (estimate.mean() - truth) / spread, error.mean() / spread
        kinds["spline" if term.startswith("ns(") else term].append((*figures, covered.mean()))
    return [
        Verdict(kind, min(repeats), max(bias, key=abs), np.mean(ratios), np.mean(coverage))
        for kind, terms in kinds.items()
        for repeats, bias, ratios, coverage in [zip(*terms, strict=True)]
    ]


def recoding_changes(plain: dict, recoded: dict) -> tuple[float, float]:
    """The most that recoding moved a slope, in standard errors, and the factor on an error."""
    alike = {"arm[treated]:year": ("arm[untreated]:year", -10)}
    if "arm[treated]:year" not in plain["slopes"]:
        alike = {"arm[treated]": ("arm[untreated]", -1), "year": ("year", 10)}
    moves, factors = [], []
    for term, (estimate, error, *_) in plain["slopes"].items():
        if term in alike or term not in ("arm[treated]", "year"):
            name, unit = alike.get(term, (term, 1))
            other, other_error, *_ = recoded["slopes"].get(name, [np.nan] * 2)
            moves.append(abs(other * unit - estimate) / error)
            factors.append(np.exp(abs(np.log(other_error * abs(unit) / error))))
    return float(np.nanmax(moves)), float(np.nanmax(factors))
