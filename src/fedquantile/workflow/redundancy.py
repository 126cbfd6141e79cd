"""Columns that tell nothing new at any site, and would leave the coefficients undetermined."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace
from scipy.linalg import solve_triangular

from fedquantile.arrays import Floats, Ints
from fedquantile.data.design import Design
from fedquantile.data.rows import frame_rows
from fedquantile.data.study import Study
from fedquantile.errors import DataWarning, InputError, quoted
from fedquantile.notes import recorded, warn
from fedquantile.release.door import Door
from fedquantile.release.policy import Policy
from fedquantile.release.screen import ScreenedRows

_TOLERANCE = 1e-10  # of a term's variance that the terms before it leave unexplained


class _Dependence(NamedTuple):
    columns: list[str]
    whole: bool = True  # otherwise only some levels follow, as of a finer grouping


def redundant_columns(
    frame: pd.DataFrame, study: Study, policy: Policy, sites: list[Ints], *, check_outcome: bool
) -> dict[str, str]:
    """The columns that the ones before them determine, at every site that would release them.

    With `check_outcome`, it also warns if some columns add up to the outcome.
    """
    reasons: dict[str, str] = {}
    useful: set[str] = set()
    study = replace(study, id=None, weight=None)  # which `frame` does not hold
    for position, rows in enumerate(sorted(sites, key=len, reverse=True)):
        data = _screened(frame if len(sites) == 1 else frame.iloc[rows], study, policy)
        found = (
            None
            if data is None
            else _dependencies(data, check_outcome=check_outcome and position == 0)
        )
        if data is None or found is None:
            continue
        useful |= set(data.table.names) - found.keys()
        for name, others in found.items():
            if name not in reasons or others.columns:
                reasons[name] = _reason(others, study.outcome, several=len(sites) > 1)
        if len(useful) == len(study.columns):
            break
    return {name: reason for name, reason in reasons.items() if name not in useful}


def _reason(dependence: _Dependence, outcome: str, *, several: bool) -> str:
    others = dependence.columns
    if not dependence.whole:
        return f"some of its levels follow exactly from {quoted(others)}; to keep it, exclude that"
    if others == [outcome]:
        return "it is the outcome again"
    if others:
        return f"it follows exactly from {quoted(others)}"
    return "it has one value within each site" if several else "it has one value in the rows used"


def _screened(frame: pd.DataFrame, study: Study, policy: Policy) -> ScreenedRows | None:
    """The rows that a summary would use. Their faults are reported when one is made."""
    try:
        with recorded():
            return Door(frame_rows(frame, study), site="draft", policy=policy, missing="drop").data
    except InputError:
        return None


def _dependencies(data: ScreenedRows, *, check_outcome: bool) -> dict[str, _Dependence] | None:
    """Each dependent column with those that determine it; None if the rows are too few to tell."""
    assert data.study is not None
    columns, outcome = data.table.columns, data.study.outcome
    design = Design(columns, reference=True).encode(data.table)
    if len(design) < design.shape[1] + 3:
        return None
    correlation = _correlation(np.column_stack([design, data.y]))
    slices = Design(columns, reference=True).places
    owners = [c.name for c, s in zip(columns, slices, strict=True) for _ in range(s.start, s.stop)]
    basis = _GrowingFactor(correlation)
    found: dict[str, _Dependence] = {}
    for column, place in zip(columns, slices, strict=True):
        terms = range(place.start, place.stop)
        if not terms:
            found[column.name] = _Dependence([])
        elif len(terms) == 1 and 1 - correlation[terms[0], -1] ** 2 < _TOLERANCE:
            found[column.name] = _Dependence([outcome])
        elif (others := basis.extend(terms)) is not None:
            names = list({owners[j]: 0 for j in others if j not in terms})
            found[column.name] = _Dependence(names, not names or basis.determines(terms))
    if (
        check_outcome
        and not data.classes
        and (others := basis.extend(range(len(owners), len(owners) + 1)))
    ):
        warn(
            DataWarning,
            f"The outcome {outcome!r} follows exactly from {quoted({owners[j]: 0 for j in others})}"
            ". If those are parts of it, exclude them.",
        )
    return found


def _correlation(matrix: Floats) -> Floats:
    """Correlations, with zeros for a constant. `matrix` is overwritten."""
    matrix -= matrix[0].copy()
    matrix /= np.maximum(np.maximum(matrix.max(axis=0), -matrix.min(axis=0)), 1e-300)
    matrix -= matrix.mean(axis=0)
    gram = matrix.T @ matrix
    spread = np.sqrt(np.where(np.diag(gram) > 0, np.diag(gram), 1))
    correlation: Floats = gram / np.outer(spread, spread)
    return correlation


class _GrowingFactor:
    """A Cholesky factor of the terms accepted so far, which grows a column at a time."""

    def __init__(self, correlation: Floats) -> None:
        self._correlation = correlation
        self._factor = np.zeros_like(correlation)
        self._kept: list[int] = []

    def determines(self, terms: range) -> bool:
        """Whether the accepted terms determine every one of these."""
        size = len(self._kept)
        block = self._correlation[np.ix_(self._kept, terms)]
        rows = solve_triangular(self._factor[:size, :size], block, lower=True)
        explained = np.square(rows).sum(axis=0)
        return bool((np.diag(self._correlation)[terms] - explained < _TOLERANCE).all())

    def extend(self, terms: range) -> list[int] | None:
        """Accept all of `terms`, or none and return the terms that determine one of them."""
        kept = list(self._kept)
        for term in terms:
            size = len(kept)
            factor = self._factor[:size, :size]
            row = self._correlation[kept, term]
            row = solve_triangular(factor, row, lower=True) if size else row
            left = self._correlation[term, term] - row @ row
            if left < _TOLERANCE:
                slopes = solve_triangular(factor.T, row) if size else row
                return [j for j, slope in zip(kept, slopes, strict=True) if abs(slope) > 1e-4]
            self._factor[size, : size + 1] = [*row, np.sqrt(left)]
            kept.append(term)
        self._kept = kept
        return None
