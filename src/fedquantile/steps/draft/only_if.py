"""Columns that are empty by design: questions asked of some people only, or after the event."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.errors import quoted
from fedquantile.study.column import Column
from fedquantile.study.names import NO, column_key, level_text
from fedquantile.tables.checks.cells import answering_groups
from fedquantile.tables.checks.identifiers import FEW_VALUES, name_words, named_as
from fedquantile.tables.rows import Rows

_BLANK_SHARE = 0.95  # of a group's cells, for the group to count as not asked
_LEAST_DEVIANCE = 30.0  # chance gives so clear a pattern about once in ten million
_NOTHING = NO | {"0", "none", "never"}
# In a year when it was not measured, people still had a blood pressure, and it was not 0.
_OCCASION = re.compile(r"(.*_)?(year|yr|wave|cycle|round|period|visit|survey|cohort|batch|phase)")


class _Gate(NamedTuple):
    """A column that may say who was asked, with the study's name for it."""

    column: Column
    values: Floats  # NaN if not known; a level's position, or -inf if not asked
    is_outcome: bool = False


class _Pattern(NamedTuple):
    deviance: float
    gate: _Gate
    asked: Bools
    unasked: Bools


def conditional_questions(
    rows: Rows, sites: Sequence[Ints], *, chosen: bool
) -> tuple[dict[str, Column], dict[str, str]]:
    """The columns that get an `only_if`, and those that cannot have one, each with the reason.

    Imputing such cells would invent cigarettes for non-smokers, and so distort both slopes. Only
    columns that the user has `chosen` are imputed beyond the ages, say, at which they are known.
    """
    table, drafted, left_out = rows.table, {}, {}
    empty = {name: table.empty_cells(j) for j, name in enumerate(table.names)}
    if not any(cells.any() for cells in empty.values()):
        return {}, {}
    gates = {gate.column.name: gate for gate in _gates(rows)}
    # A question's own follow-up questions have more empty cells than it has.
    for name in sorted(empty, key=lambda name: np.count_nonzero(empty[name])):
        judged = np.zeros(len(rows), bool)
        for site in sites:
            judged[site] = rows.usable[site] & (~empty[name][site]).any()
        own = gates[name]
        others = [g for g in gates.values() if g is not own and named_as(g.column.name) != "place"]
        others = [g for g in others if not chosen or _has_few_values(g)]
        if (found := _clearest(own, empty[name], others, judged)) is None:
            if local := _at_some_site(empty[name], others, sites):
                left_out[name] = _unclear([local])
                del gates[name]
            continue
        gate, answered = found.gate, ~empty[name][found.asked]
        only_if = _condition(found)
        if gate.is_outcome:
            left_out[name] = (
                f"whether it is empty follows from {gate.column.name!r}, so it gives the outcome "
                "away"
            )
        elif only_if is None or answered.mean() < 0.5:
            left_out[name] = _unclear([gate])
        elif second := _clearest(own, empty[name], others, found.asked):
            left_out[name] = _unclear([gate, second.gate])
        else:
            drafted[name] = _with_only_if(own.column, only_if)
            gates[name] = _Gate(drafted[name], own.values)
            if _is_grouping(own):
                codes = np.where(found.unasked & empty[name], -np.inf, own.values)
                gates[name] = _Gate(drafted[name], codes)
        if name in left_out:
            del gates[name]
    return drafted, left_out


def _gates(rows: Rows) -> Iterator[_Gate]:
    assert rows.study is not None
    if rows.event is not None:
        yield _Gate(Column(str(rows.study.event)), rows.event.astype(float), True)
    else:
        yield _Gate(Column(rows.study.outcome), rows.y.astype(float), True)
    listed = {column.name: column for column in rows.study.columns}
    for column, values in zip(rows.table.columns, rows.table.values, strict=True):
        if column.levels:
            places = pd.Index(listed[column.name].levels).get_indexer(column.levels)
            values = np.append(np.where(places < 0, np.nan, places), np.nan)[values]
        yield _Gate(listed[column.name], values)


def _distinct(values: Floats) -> Floats:
    return np.sort(pd.unique(values[np.isfinite(values)]))


def _has_few_values(gate: _Gate) -> bool:
    # The first rows settle it for most quantities.
    few = (len(_distinct(part)) <= FEW_VALUES for part in (gate.values[:200], gate.values))
    return bool(gate.column.levels) or all(few)


def _is_grouping(gate: _Gate) -> bool:
    """Whether each of its values has a term of its own, which takes up any choice of otherwise."""
    return bool(gate.column.levels) or len(_distinct(gate.values)) == 2


def _clearest(own: _Gate, empty: Bools, gates: Sequence[_Gate], judged: Bools) -> _Pattern | None:
    """The column that best tells the judged rows that are all but empty from the others."""
    if np.count_nonzero(empty & judged) < 3:
        return None
    # Some of those who were not asked for an amount have a 0 written in.
    blank = empty if _is_grouping(own) else empty | (own.values == 0)
    patterns = []
    for gate in gates:
        known = judged & ~np.isnan(gate.values)
        unasked = known & _unasked(gate, empty, blank, known)
        asked = known & ~unasked
        if not unasked.any() or not asked.any():
            continue
        deviance = _deviance(empty[known]) - _deviance(empty[asked]) - _deviance(empty[unasked])
        # At one end of a quantity, cells that are missing at random may well all be empty.
        strays = max(np.count_nonzero(empty[asked]), 0.05 * np.count_nonzero(known))
        plain = deviance > _LEAST_DEVIANCE + len(gate.column.levels)
        if plain and (np.count_nonzero(unasked) > strays or _has_few_values(gate)):
            patterns.append(_Pattern(deviance, gate, asked, unasked))
    return max(
        patterns,
        key=lambda one: (round(one.deviance), one.gate.is_outcome, _is_grouping(one.gate)),
        default=None,
    )


def _at_some_site(empty: Bools, gates: Sequence[_Gate], sites: Sequence[Ints]) -> _Gate | None:
    """A column by which a single site did not ask, so that its summary would be refused."""
    gapped = [site for site in sites if 0 < np.count_nonzero(empty[site]) < len(site)]
    for gate in filter(_has_few_values, gates) if gapped else ():
        groups = pd.factorize(gate.values)[0]
        if any(answering_groups(empty[site], groups[site]) is not None for site in gapped):
            return gate
    return None


def _unasked(gate: _Gate, empty: Bools, blank: Bools, known: Bools) -> Bools:
    """The rows of the gate's values, or beyond the range of it, in which nobody has an answer."""
    values = gate.values
    if _has_few_values(gate):
        codes, groups = pd.factorize(values[known])
        sizes = np.bincount(codes)
        silent = np.bincount(codes, blank[known]) >= _BLANK_SHARE * sizes
        return np.isin(values, groups[silent & (np.bincount(codes, empty[known]) > sizes / 2)])
    answered = values[known & ~empty]
    return (values < answered.min(initial=np.inf)) | (values > answered.max(initial=-np.inf))


def _deviance(empty: Bools) -> float:
    counts = np.array([np.count_nonzero(empty), np.count_nonzero(~empty)])
    counts = counts[counts > 0]
    return float(-2 * counts @ np.log(counts / len(empty)))


def _condition(found: _Pattern) -> dict[str, Any] | None:
    """The `only_if`, unless the slopes would hang on a value that the cells do not tell."""
    column, values = found.gate.column, found.gate.values
    if not _is_grouping(found.gate) or np.isinf(values[found.asked]).any():
        return None
    if _OCCASION.fullmatch(name_words(column.name)):
        return None
    kept = _distinct(values[found.asked]).tolist()
    if len(kept) == len(_distinct(values)):
        return column.only_if or None
    listed = [column.levels[int(j)] for j in kept] if column.levels else kept
    return column.only_if | {column.name: listed}


def _with_only_if(column: Column, only_if: dict[str, Any]) -> Column:
    # A level of their own would repeat the gate's term, and neither would have a slope.
    nothing = [level for level in column.levels if column_key(level) in _NOTHING]
    otherwise = next(iter([*nothing, *column.levels]), 0.0)
    label = f"{column.label or column.name} ({level_text(otherwise)} if not asked)"
    return replace(column, only_if=only_if, otherwise=otherwise, label=label)


def _unclear(gates: Sequence[_Gate]) -> str:
    names = quoted(gate.column.name for gate in gates)
    remedy = "give only_if and otherwise"
    if not any(map(_has_few_values, gates)):
        remedy += ", or --include it to impute the rest"
    return f"it is filled for some values of {names} only; to use it, {remedy}"
