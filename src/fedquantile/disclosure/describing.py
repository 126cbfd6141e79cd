"""A site's figures for Table 1, of all its rows and of each level of an exposure.

What is held back must not follow from the totals, so a small cell never goes alone.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import block_array, csr_array
from scipy.sparse.csgraph import connected_components

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure import rules
from fedquantile.disclosure.messages.description import (
    EVENT_LEVELS,
    MAX_CENTILES,
    Described,
    Description,
    Group,
)
from fedquantile.disclosure.policy import Policy, parameter_budget
from fedquantile.disclosure.screen import ScreenedRows

MAX_EXPOSURE_LEVELS = 12
_NARROWEST_WINDOW = 0.02  # of the rows, behind a centile


class _Partition(NamedTuple):
    exposure: str
    levels: tuple[str, ...]
    codes: Ints

    @property
    def groups(self) -> list[Bools]:
        return [self.codes == code for code in range(len(self.levels))]


class _Values(NamedTuple):
    """A numeric column in some rows."""

    values: Floats
    weights: Floats | None
    groups: Ints | None
    people: int

    @property
    def largest_share(self) -> float:
        """The greatest part that one person has in their weight."""
        if self.weights is None and self.groups is None:
            return 1 / self.people
        weights = np.ones(len(self.values)) if self.weights is None else self.weights
        return rules.largest_share(weights, self.groups)


def description_of(data: ScreenedRows) -> Description:
    """The figures of the rows that every other part of the summary rests on."""
    site, partitions = _Describer(data), _partitions(data)
    exposures = [partition.exposure for partition in partitions]
    known = {
        name: site.known(data.observed.empty_cells(j), partitions)
        for j, name in enumerate(data.table.names)
    }
    groups = []
    for partition in partitions:
        every = np.ones(len(data), bool)
        # Other parts have the outcome's mean without its extremes. The difference would be them.
        outcomes = site.describe(data.y, data.classes, every, partition, outcome=True)
        events = None
        if data.event is not None:
            events = site.describe(data.event, EVENT_LEVELS, every, partition)
        columns = {
            column.name: site.describe(
                values,
                column.levels,
                known[column.name],
                partition,
                # The table of two exposures is given both ways, and one must not fill the other.
                all_or_none=column.name in exposures,
            )
            for column, values in zip(data.table.columns, data.table.values, strict=True)
            if column.name != partition.exposure
        }
        groups += [
            Group(
                exposure=partition.exposure,
                level=partition.levels[g],
                rows=int(rows.sum()),
                people=site.people(rows),
                outcome=outcomes[g],
                event=events[g] if events else None,
                columns={name: each[g] for name, each in columns.items()},
            )
            for g, rows in enumerate(partition.groups)
        ]
    return Description(tuple(groups))


def _partitions(data: ScreenedRows) -> list[_Partition]:
    """All rows as one group, and then each categorical or 0/1 exposure.

    An exposure is taken as imputed, as the moments have it, so that the two differ in no row.
    """
    found = [_Partition("", ("",), np.zeros(len(data), np.int64))]
    for column, values in zip(data.table.columns, data.table.values, strict=True):
        if data.study is None or column.name not in data.study.exposures:
            continue
        if column.levels:
            new = _Partition(column.name, column.levels, values)
        elif np.isin(values, (0, 1)).all():
            distinct, codes = np.unique(values, return_inverse=True)
            new = _Partition(column.name, tuple(str(int(value)) for value in distinct), codes)
        else:
            continue
        if len(new.levels) <= MAX_EXPOSURE_LEVELS and not any(
            _nearly_agree(old, new, data) for old in found
        ):
            found.append(new)
    return found


def _nearly_agree(one: _Partition, other: _Partition, data: ScreenedRows) -> bool:
    """Whether some groups of one, less some of the other, leave just a few people."""
    shape = len(one.levels), len(other.levels)
    cells = rules.people_by_code(one.codes * shape[1] + other.codes, data.groups)
    cells = np.pad(cells, (0, shape[0] * shape[1] - len(cells))).reshape(shape)

    def pieces(least: int) -> int:
        joined = csr_array(cells >= least)
        return int(connected_components(block_array([[None, joined], [joined.T, None]]))[0])

    return pieces(data.policy.min_cell) > pieces(1)


class _Describer:
    def __init__(self, data: ScreenedRows) -> None:
        self._data, self._policy = data, data.policy

    def people(self, rows: Bools) -> int:
        return rules.count_people(rows, self._data.groups)

    def known(self, empty: Bools, partitions: Sequence[_Partition]) -> Bools:
        """The cells to describe. Where few of a group's are empty, or few not, imputed ones too."""
        groups = [rows for one in partitions for rows in one.groups] if empty.any() else []
        while few := [
            rows
            for rows in groups
            if (rows & empty).any() and (self._few(rows & empty) or self._few(rows & ~empty))
        ]:
            empty = empty & ~np.any(few, axis=0)
        return ~empty

    def describe(
        self,
        values: Any,
        levels: tuple[str, ...],
        known: Bools,
        partition: _Partition,
        *,
        outcome: bool = False,
        all_or_none: bool = False,
    ) -> list[Described]:
        """One column in each of the partition's groups."""
        weights, groups = (
            (self._data.weights if self._data.weighted else None),
            [rows & known for rows in partition.groups],
        )
        fields: list[dict[str, Any]] = [
            {"empty": int(np.count_nonzero(rows & ~known)), "counts": {}, "weights": {}}
            for rows in partition.groups
        ]
        if weights is not None:
            for own, rows in zip(fields, groups, strict=True):
                own["weight"] = float(weights[rows].sum())
        if levels:
            parts = [known & (values == code) for code in range(len(levels))]
            given = _given(parts, lambda p: not any(self._few(p & g) for g in groups), all_or_none)
            for own, rows in zip(fields, groups, strict=True):
                own["counts"] = {levels[j]: int(np.count_nonzero(rows & parts[j])) for j in given}
                if weights is not None:
                    own["weights"] = {levels[j]: float(weights @ (rows & parts[j])) for j in given}
        else:
            # Times of censoring are often known, and a mean would then give the few others.
            events = self._data.event if outcome else None

            def safe(rows: Bools) -> bool:
                few_events = events is not None and self._few(rows & events)
                return not rows.any() or (not few_events and self._may_average(sample(rows)))

            def sample(rows: Bools) -> _Values:
                at, people = np.flatnonzero(rows), self._data.groups
                own = None if weights is None else weights[at]
                whose = None if people is None else people[at]
                return _Values(values[at], own, whose, self.people(rows))

            given = _given(groups, safe, all_or_none)
            two_valued = ((values == values.min()) | (values == values.max())).all()
            for g, one in ((g, sample(rows)) for g, rows in enumerate(groups) if rows.any()):
                if g in given:
                    fields[g] |= _moments(one, rounded=outcome)
                # Of two values, centiles would be counts.
                if not two_valued:
                    fields[g]["centiles"] = _centiles(one, self._policy)
        return [Described(**own) for own in fields]

    def _few(self, rows: Bools) -> bool:
        return 0 < self.people(rows) < self._policy.min_cell

    def _may_average(self, one: _Values) -> bool:
        policy = self._policy
        share = rules.largest_variation_share(one.values, one.weights, one.groups)
        return (
            parameter_budget(policy, one.people) >= 2
            and one.largest_share * policy.min_cell <= 1 + 1e-9
            and not rules.few_rows_differ(one.values, policy.min_cell, one.groups)
            and share <= policy.max_row_share
        )


def _moments(one: _Values, *, rounded: bool) -> dict[str, float]:
    shifted = one.values - one.values[0]
    offset = np.average(shifted, weights=one.weights)
    variance = np.average(np.square(shifted - offset), weights=one.weights)
    figures = np.array([one.values[0] + offset, np.sqrt(variance)])
    if rounded:
        figures = rules.rounded(figures, figures[1], one.people)
    return {"mean": float(figures[0]), "spread": float(figures[1])}


def _centiles(one: _Values, policy: Policy) -> tuple[float, ...]:
    """Each is the mean of a window of the sorted values, clear of the least and the greatest.

    No one has more than 1/`min_cell` of a window, and `min_leaf` people lie between centiles.
    """
    most = one.largest_share
    half = max(policy.min_cell * most, _NARROWEST_WINDOW) / 2
    if half + most > 0.25 + 1e-9:
        return ()
    gap = max(policy.min_leaf * most, 2 * half + most)
    steps = 4 * int(np.clip(0.25 / gap + 1e-9, 1, (MAX_CENTILES + 1) // 4))
    if one.weights is None:
        ordered, edges = np.sort(one.values), np.linspace(0, 1, len(one.values) + 1)
    else:
        order = np.argsort(one.values)
        ordered, edges = one.values[order], np.append(0, one.weights[order].cumsum())
        edges /= edges[-1]
    centiles = []
    for low, high in np.arange(1, steps)[:, None] / steps + [-half, half]:
        start, stop = edges.searchsorted([low + 1e-12, high - 1e-12]) - [1, 0]
        window, within = ordered[start:stop], np.diff(edges[start : stop + 1].clip(low, high))
        centiles.append(window[0] + (window - window[0]) @ within / (high - low))
    found = np.maximum.accumulate(centiles)
    between = found[3 * steps // 4 - 1] - found[steps // 4 - 1] or np.ptp(found)
    return tuple(rules.rounded(found, between, one.people).tolist())


def _given(parts: list[Bools], safe: Callable[[Bools], bool], all_or_none: bool) -> list[int]:
    """The parts that are safe, less the smallest until what is held back is safe as a whole."""
    given = [j for j, part in enumerate(parts) if safe(part)]
    if len(given) == len(parts):
        return given
    hidden = np.any([part for j, part in enumerate(parts) if j not in given], axis=0)
    given.sort(key=lambda j: -np.count_nonzero(parts[j]))
    while given and (all_or_none or not safe(hidden)):
        hidden = hidden | parts[given.pop()]
    return sorted(given)
