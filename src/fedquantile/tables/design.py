"""The design matrix: its terms, and how they are encoded, matched, scaled and filled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from fedquantile.arrays import Floats, Ints
from fedquantile.errors import InputError, quoted
from fedquantile.study.column import Column
from fedquantile.study.names import column_key, match_levels, sorted_levels
from fedquantile.study.study import Study
from fedquantile.tables.checks.units import Extent, NewTable, without_doubtful_cells
from fedquantile.tables.readers.frames import array_frame, to_pandas
from fedquantile.tables.table import Table, factorize, recode
from fedquantile.tables.typing import as_numbers, as_table

ABSENT = -1  # the other design lacks the term's column
UNSEEN = -2  # it has the column, but no term for the level


@dataclass(frozen=True)
class Design:
    """The terms of `columns`. A formula's terms become columns first, in `tables/models.py`.

    A numeric column is one term, and a categorical one has a term for each level, less the first
    with `reference`. Matrices are (rows, terms).

    >>> arm = Column("arm", "categorical", ("a", "b"))
    >>> Design([arm, Column("age")], reference=True).terms
    ('arm[b]', 'age')
    """

    columns: Sequence[Column]
    reference: bool = False

    @cached_property
    def terms(self) -> tuple[str, ...]:
        """Names such as `age` and `smoker[yes]`."""
        return tuple(name for column in self.columns for name in self._names(column))

    @cached_property
    def places(self) -> list[slice]:
        """Where the terms of each column lie."""
        widths = (len(self._names(column)) for column in self.columns)
        return [slice(*ends) for ends in pairwise(accumulate(widths, initial=0))]

    @property
    def by_column(self) -> list[tuple[Column, slice]]:
        """Each column with the place of its own terms."""
        return list(zip(self.columns, self.places, strict=True))

    def columns_of(self, positions: Ints | Sequence[int]) -> list[Column]:
        """The columns from which the terms at `positions` are made."""
        chosen = np.zeros(len(self.terms), bool)
        chosen[np.asarray(positions, np.int64)] = True
        return [column for column, place in self.by_column if chosen[place].any()]

    def read(
        self,
        X: Any,
        given: Sequence[str] = (),
        *,
        remedy: str = "",
        study: Study | None = None,
        fitted: Mapping[str, Extent] | None = None,
    ) -> NewTable:
        """New rows, which must have all the columns. `given` names an array's, by position.

        Their cells are compared with the `fitted` columns, those outside the design too.
        """
        X = to_pandas(X)
        if given and not isinstance(X, pd.DataFrame):
            X = array_frame(X)
            if X.shape[1] != len(given):
                raise InputError(
                    f"X is an array of {X.shape[1]} columns, but the fitting rows had "
                    f"{len(given)}. Pass a frame, whose columns are matched by name."
                )
            X.columns = list(given)
        fitted = fitted or {}
        listed = {column.name: column for column in study.coded_columns} if study else {}
        unused = set(fitted) & set(given) - {column.name for column in self.columns}
        columns = [*self.columns, *(listed.get(name, Column(name)) for name in sorted(unused))]
        table = as_table(X, study, like=columns)
        self.require(table, remedy)
        new = without_doubtful_cells(table, fitted, units_agree=bool(study and study.units_agree))
        return new._replace(table=new.table.select(column.name for column in self.columns))

    def require(self, table: Table, remedy: str = "") -> None:
        """Refuse a table that was not given all the columns."""
        present = set(map(column_key, table.given))
        if absent := [c.name for c in self.columns if column_key(c.name) not in present]:
            raise InputError(
                f"X lacks the columns {quoted(absent)}, which the model was fitted on. "
                + (remedy or "Add them; their cells may be empty.")
            )

    def conformed(self, table: Table) -> Table:
        """These columns of a table that holds them all. A level not listed is an empty cell."""
        held = [table.select([column.name]) for column in self.columns]
        pairs = zip(self.columns, held, strict=True)
        values = tuple(_cells_as(column, one.columns[0], one.values[0]) for column, one in pairs)
        return Table(tuple(self.columns), values, table.n_rows, table.given)

    def encode(self, table: Table) -> Floats:
        """The matrix of the table's rows, in column-major order. Columns are matched by name.

        All of a column's terms are NaN where its cell is empty, its level is not listed, or the
        table does not hold it.
        """
        matrix = np.empty((table.n_rows, len(self.terms)), order="F")
        held = {column_key(name): j for j, name in enumerate(table.names)}
        for column, place in self.by_column:
            position = held.get(column_key(column.name))
            if position is None:
                matrix[:, place] = np.nan
                continue
            cells = _cells_as(column, table.columns[position], table.values[position])
            if column.levels:
                listed = np.arange(int(self.reference), len(column.levels))
                matrix[:, place] = cells[:, None] == listed
                matrix[cells < 0, place] = np.nan
            else:
                matrix[:, place.start] = cells
        return matrix

    def scaled(self, table: Table, centre: Floats, spread: Floats, bound: float) -> Floats:
        """The matrix as `standardise` leaves it."""
        return standardise(self.encode(table), centre, spread, bound)

    def describe_gaps(self, matrix: Floats) -> str:
        """Which rows and columns of an encoded matrix are NaN, in words; empty if none is."""
        unknown = np.isnan(matrix)
        if not unknown.any():
            return ""
        names = quoted(c.name for c, place in self.by_column if unknown[:, place].any())
        rows = np.count_nonzero(unknown.any(axis=1))
        return f"{rows} rows have an empty cell or an unseen level in {names}"

    def positions_in(self, other: "Design") -> Ints:
        """Each term's position among those of another site's design, or `ABSENT` or `UNSEEN`.

        A column of another type is absent.
        """
        positions = []
        for column, place in self.by_column:
            theirs, at = other._by_key.get(column_key(column.name), (None, place))
            if theirs is None or theirs.type != column.type:
                positions += [ABSENT] * (place.stop - place.start)
            elif column.levels:
                matches = match_levels(column.levels[self.reference :], theirs.levels)
                first = int(other.reference)
                positions += [at.start + j - first if j >= first else UNSEEN for j in matches]
            else:
                positions.append(at.start)
        return np.array(positions, np.int64)

    @cached_property
    def _by_key(self) -> dict[str, tuple[Column, slice]]:
        return {column_key(column.name): (column, place) for column, place in self.by_column}

    def _names(self, column: Column) -> list[str]:
        if not column.levels:
            return [column.name]
        return [f"{column.name}[{level}]" for level in column.levels[self.reference :]]


def standardise(matrix: Floats, centre: Floats, spread: Floats, bound: float) -> Floats:
    """Centre, scale and clip each term in place. One with no spread becomes zero; NaN stays."""
    with np.errstate(over="ignore", invalid="ignore"):
        matrix -= centre
        matrix /= np.where(spread > 0, spread, np.inf)
    return np.clip(matrix, -bound, bound, out=matrix)


def fill_cells(matrix: Floats, mean: Floats) -> Floats:
    """Replace each NaN in place by its term's mean."""
    np.copyto(matrix, mean, where=np.isnan(matrix))
    return matrix


def _cells_as(wanted: Column, held: Column, values: Any) -> Any:
    """A held column's values in the type and levels of `wanted`; an unknown level is -1."""
    if wanted.levels:
        codes, found = (values, held.levels) if held.levels else factorize(pd.Series(values))
        return recode(codes, match_levels(found, wanted.levels))
    if not held.levels:
        return values
    texts = pd.Series(pd.Categorical.from_codes(values, pd.Index(held.levels)))
    return as_numbers(texts, f"Column {wanted.name!r}")


def union_columns(by_site: Mapping[str, Sequence[Column]]) -> tuple[Column, ...]:
    """Every site's columns, in order of appearance, their levels sorted."""
    union: dict[str, tuple[str, Column]] = {}
    for site, columns in by_site.items():
        for column in columns:
            first_site, first = union.setdefault(column_key(column.name), (site, column))
            if first.type != column.type:
                raise InputError(
                    f"Column {column.name!r} is {first.type} at site {first_site!r} but "
                    f"{column.type} at site {site!r}. Give it one type, or share a study."
                )
            if column.levels:
                merged = replace(first, levels=sorted_levels(first.levels + column.levels))
                union[column_key(column.name)] = (first_site, merged)
    return tuple(column for _, column in union.values())
