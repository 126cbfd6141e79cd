"""Which columns a model can use: numbers and levels that sites would release, and that differ."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.linalg import solve_triangular

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.screen import gaps_by_row, rows_and_sparse
from fedquantile.disclosure.site import Site
from fedquantile.errors import InputError, quoted
from fedquantile.notes import recorded, remark
from fedquantile.study.names import MISSING, NO, YES, column_key, plain_spelling, sorted_levels
from fedquantile.tables.checks.cells import not_a_quantity
from fedquantile.tables.checks.identifiers import FEW_VALUES, name_words, named_as
from fedquantile.tables.design import Design
from fedquantile.tables.numbers import (
    DATE,
    WITH_UNIT,
    answer_lists,
    column_numbers,
    is_number,
    looks_numeric,
)
from fedquantile.tables.readers.cells import Cells, RawTable
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import Table
from fedquantile.tables.typing import column_levels

_STRAY_SHARE = 0.05  # up to it, words among numbers are slips to correct
_REDCAP = re.compile(
    r"redcap_(repeat_instance|repeat_instrument|data_access_group|survey_identifier)"
)
_FORM_STATES = {"0", "1", "2", "incomplete", "unverified", "complete", ""}
_MOST_IMPUTED = 5000  # rows; a larger site's columns are judged without imputing them
_TOLERANCE = 1e-10  # of a term's variance that the terms before it leave unexplained


class Kind(NamedTuple):
    """A column's numbers, or the rows of each of its levels, or why it is of no use."""

    numbers: Floats | None = None
    counts: dict[str, int] | None = None
    reason: str = ""


def column_kind(table: RawTable, position: int) -> Kind:
    """The kind of an explanatory column. A few words among its numbers are refused."""
    cells, name = table.columns[position], table.name(position)
    if _is_bookkeeping(table, position):
        return Kind(reason="it is REDCap's own record of the forms")
    head, role = cells.head(), named_as(name)
    padded = sum(bool(re.fullmatch(r"\s*0\d{2,}\s*", cell)) for cell in head)
    if role == "place" and not name_words(name).endswith("id"):
        # A ward's name is a level like any other, and a 'centre' of 0.5 is a quantity.
        whole = all(
            re.fullmatch(r"\d+(\.0)?", c.strip()) or c.strip().casefold() in MISSING for c in head
        )
        role = role if whole else None
    if (role or padded > 1) and set(cells) != {"0", "1"} and not _is_labelled(cells):
        if len(set(cells)) > min(FEW_VALUES, table.n_rows / 5):
            return Kind(reason="it looks like an identifier or a code")
        return Kind(counts=level_counts(table, position))
    if place := answer_lists(table, position):
        return Kind(reason=f"it seems to list several answers in a cell ({place})")
    kind = numbers_or_levels(table, position)
    if kind.numbers is not None and (reason := not_a_quantity(name, kind.numbers)):
        return Kind(reason=reason)
    if kind.counts and _looks_merged(cells, kind.counts, table.n_rows):
        return Kind(reason="its labels stand above empty cells, as if merged; fill them down")
    return kind


def _is_bookkeeping(table: RawTable, position: int) -> bool:
    name = table.name(position).lower()
    if not name.endswith("_complete"):
        return bool(_REDCAP.fullmatch(name))
    states = {cell.strip().casefold() for cell in table.columns[position]}
    # Elsewhere, treatment_complete of 0 and 1 is data.
    exported = any(re.search("^redcap_|^record_id$|___", other) for other in table.header)
    return states <= _FORM_STATES and (exported or not states <= {"0", "1", ""})


def _is_labelled(cells: Cells) -> bool:
    """Whether the file's value labels name the values, and not just the ends of a scale."""
    labels = cells.value_labels
    found = set(cells) - {""} if labels else set()
    return len(found & labels.keys()) > max(0.7 * len(found), 1)


def _looks_merged(cells: Cells, counts: dict[str, int], n_rows: int) -> bool:
    once = len(counts) > 1 and max(counts.values()) == 1
    filled = [bool(cell.strip()) for cell in cells.head()]
    return once and filled[0] and 3 * len(counts) < n_rows and not any(map(all, pairwise(filled)))


def numbers_or_levels(table: RawTable, position: int) -> Kind:
    """The kind of a column by its cells alone."""
    cells = table.columns[position]
    if _is_labelled(cells):
        # Stata's `encode` makes labels of numbers that were imported as text.
        numbers = sum(map(is_number, cells.value_labels.values()))
        if numbers > max(FEW_VALUES, 0.9 * len(cells.value_labels)):
            return Kind(numbers=column_numbers(table, position))
        return Kind(counts=level_counts(table, position))
    first = looks_numeric(cells.head())
    if np.isinf(first).mean() < 0.9:
        values = looks_numeric(cells)
        finite, words = values[np.isfinite(values)], np.flatnonzero(np.isinf(values))
        if len(finite) and not len(words):
            return Kind(numbers=column_numbers(table, position))
        # Among few distinct numbers, a word that recurs is a level, as in 0, 1, 2, 3+.
        many = len(np.unique(finite)) > FEW_VALUES
        slips = len(words) <= max(2, len(finite) * (_STRAY_SHARE if many else 0.002))
        if slips and len(finite) > len(words):
            return Kind(numbers=column_numbers(table, position))
        if many:
            where = table.place(int(words[0]), position)
            return Kind(reason=f"{len(words):,} of its cells are not numbers ({where})")
    texts = {cell.strip() for cell, value in zip(cells, first, strict=False) if np.isinf(value)}
    if sum(bool(DATE.fullmatch(text)) for text in texts) > 0.8 * len(texts):
        return Kind(reason="it holds dates or times; turn them into a number, such as days")
    if sum(bool(WITH_UNIT.fullmatch(t)) for t in texts) > max(0.8 * len(texts), 2 * FEW_VALUES):
        return Kind(reason="its numbers are written with a unit or sign; write them alone")
    return Kind(counts=level_counts(table, position))


def level_counts(table: RawTable, position: int) -> dict[str, int]:
    """The rows of each level, in order, under the commonest of its spellings."""
    column = column_levels(table, position)
    rows = np.bincount(column.codes[column.codes >= 0], minlength=len(column.categories))
    typed = Counter(dict(zip(column.categories, map(int, rows), strict=True)))
    keys = _level_keys(list(typed))
    spellings: dict[str, list[str]] = {}
    for text, _ in typed.most_common():
        spellings.setdefault(keys[text], []).append(text)
    counts = {
        re.sub(r"^(-?\d+)[.,]0$", r"\1", group[0]): sum(typed[text] for text in group)
        for group in spellings.values()
    }
    merged = next((group for group in spellings.values() if len(group) > 1), None)
    if merged and len(counts) <= table.n_rows / 2:
        remark(
            f"{table.source}: in column {table.name(position)!r}, {quoted(merged)} are one level."
        )
    order = sorted_levels(counts)
    if labels := table.columns[position].value_labels:
        ranks = {labels[value]: j for j, value in enumerate(sorted_levels(labels))}
        order = tuple(sorted(order, key=lambda level: ranks.get(level, len(ranks))))
    if spellings.keys() == {"yes", "no"}:
        order = tuple(sorted(order, key=lambda level: column_key(level) in YES))
    return {level: counts[level] for level in order}


def _level_keys(texts: list[str]) -> dict[str, str]:
    """What spellings of one level have in common."""
    keys = {text: column_key(plain_spelling(text)) for text in texts}
    found = set(keys.values())
    if found <= YES | NO and found & YES and found & NO and ("f" not in found or "t" in found):
        return {text: "yes" if key in YES else "no" for text, key in keys.items()}
    # Genotypes such as AA, Aa and aa differ in nothing but case.
    return {text: text if re.fullmatch(r"(([a-z])\2)+", k) else k for text, k in keys.items()}


class _Dependence(NamedTuple):
    columns: list[str]
    whole: bool = True  # otherwise only some levels follow, as of a finer grouping
    outcome: bool = False  # the outcome is needed too


class _Site(NamedTuple):
    offered: set[str]  # before the policy
    held: set[str]
    dependent: dict[str, _Dependence]


def redundant_columns(rows: Rows, policy: Policy, sites: Sequence[Ints]) -> dict[str, str]:
    """The columns that those before them determine, at every site that releases them together.

    Of several sites, one must also release the column.
    """
    assert rows.study is not None
    names, judged = [column.name for column in rows.study.columns], []
    for positions in sorted(sites, key=len, reverse=True):
        site = _judged(rows if len(sites) == 1 else rows.take(positions), policy)
        if site is not None and len(site.held) == len(names) and not site.dependent:
            return {}
        judged += [site] if site else []
    reasons = {}
    for name in names:
        if len(sites) > 1 and judged and not any(name in site.held for site in judged):
            reasons[name] = "at every site it is mostly empty, or withheld by the policy"
        found = (site.dependent[name] for site in judged if name in site.dependent)
        for one in sorted(found, key=lambda one: not one.columns):
            together = (site for site in judged if site.held >= {name, *one.columns})
            if all(name in site.dependent for site in together):
                reasons.setdefault(name, _reason(one, several=len(sites) > 1))
    return reasons or _never_together(names, judged)


def _never_together(names: Sequence[str], sites: Sequence[_Site]) -> dict[str, str]:
    """One of each pair that some site has, but that none releases with both varying."""
    if len(sites) < 2:
        return {}
    offered = np.array([[name in site.offered for name in names] for site in sites], float)
    constant = _Dependence([])
    varying = np.array(
        [[n in site.held and site.dependent.get(n) != constant for n in names] for site in sites],
        float,
    )
    reasons: dict[str, str] = {}
    for pair in np.argwhere(np.triu((offered.T @ offered > 0) & (varying.T @ varying == 0), 1)):
        rarer, other = (names[j] for j in sorted(pair, key=lambda j: (varying[:, j].sum(), -j)))
        if other not in reasons:
            reasons.setdefault(rarer, f"no site has enough variation in both it and {other!r}")
    return reasons


def _reason(dependence: _Dependence, *, several: bool) -> str:
    others = quoted(dependence.columns)
    if dependence.outcome:
        return f"with {others} it adds up to the outcome" if others else "it is the outcome again"
    if not dependence.whole:
        return f"some of its levels follow exactly from {others}; to keep it, exclude that"
    if others:
        return f"it follows exactly from {others}"
    return "it has one value within each site" if several else "it has one value in the rows used"


def _judged(rows: Rows, policy: Policy) -> _Site | None:
    """A site's columns on the rows that its fit will use; None if they are refused."""
    kept, sparse = rows_and_sparse(rows, np.flatnonzero(rows.usable), "auto")
    table = rows.table.select(name for name in rows.table.names if name not in sparse).take(kept)
    offered, y = set(table.names), None if rows.classes else rows.y[kept]
    found: dict[str, _Dependence] = {}
    if len(kept) <= _MOST_IMPUTED or not gaps_by_row(table).any():
        try:
            with recorded():
                data = Site(rows, site="draft", policy=policy, rehearsal=0).data
        except InputError:
            return None
        table, y = data.observed, None if rows.classes else data.y
        found |= _dependencies(data.table, y)
    if gaps_by_row(table).any():  # imputed cells blur a dependency
        found |= _where_filled(table, y)
    return _Site(offered, set(table.names), found)


def _where_filled(table: Table, y: Floats | None) -> dict[str, _Dependence]:
    """The dependencies that hold in every row which has the columns in question."""

    def among(names: Sequence[str]) -> dict[str, _Dependence]:
        part = table.select(name for name in table.names if name in names)
        rows = gaps_by_row(part) == 0
        return _dependencies(part.take(rows), None if y is None else y[rows])

    # In the complete rows alone, a column may follow from others by chance or by design.
    return {
        name: confirmed
        for name, one in among(table.names).items()
        if (confirmed := among([name, *one.columns]).get(name))
    }


def _dependencies(table: Table, y: Floats | None) -> dict[str, _Dependence]:
    """Each dependent column with those that determine it; none if the rows are too few to tell."""
    design = Design(table.columns, reference=True)
    if not table.columns or table.n_rows < len(design.terms) + 3:
        return {}
    outcome = np.zeros(table.n_rows) if y is None else y
    basis = _GrowingFactor(_correlation(np.column_stack([design.encode(table), outcome])))
    owners = [c.name for c, place in design.by_column for _ in range(place.start, place.stop)]
    last, varies = range(len(owners), len(owners) + 1), np.ptp(outcome) > 0
    found: dict[str, _Dependence] = {}
    for column, place in design.by_column:
        terms = range(place.start, place.stop)
        if not terms:
            found[column.name] = _Dependence([])
        elif (others := basis.extend(terms)) is not None:
            names = list({owners[j]: 0 for j in others if j not in terms})
            found[column.name] = _Dependence(names, not names or basis.determines(terms))
        elif varies and basis.determines(last):
            names = list({owners[j]: 0 for j in basis.extend(last) or () if j not in terms})
            found[column.name] = _Dependence(names, outcome=True)
            basis.take_back(terms)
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

    def take_back(self, terms: range) -> None:
        """Forget the terms that were accepted last."""
        del self._kept[-len(terms) :]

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
