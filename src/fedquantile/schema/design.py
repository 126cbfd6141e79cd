"""From typed columns to the terms of a design matrix."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from fedquantile.arrays import Floats
from fedquantile.errors import InputError
from fedquantile.schema.names import column_key, match_levels, sorted_levels
from fedquantile.schema.study import Column, Study
from fedquantile.schema.table import Table, as_numbers, factorize, recode


def terms(columns: Sequence[Column], *, reference: bool = False) -> tuple[str, ...]:
    """Names such as `age` and `smoker[yes]`. With `reference`, each first level has no term."""
    return tuple(
        term
        for c in columns
        for term in (
            [f"{c.name}[{level}]" for level in c.levels[reference:]] if c.levels else [c.name]
        )
    )


def term_slices(columns: Sequence[Column], *, reference: bool = False) -> list[slice]:
    """Where each column's terms lie among `terms(columns)`."""
    slices, start = [], 0
    for column in columns:
        width = len(column.levels) - reference if column.levels else 1
        slices.append(slice(start, start + width))
        start += width
    return slices


def encode(table: Table, columns: Sequence[Column], *, reference: bool = False) -> Floats:
    """The (rows, terms) matrix of `columns`, which are matched to the table's by name.

    All of a column's terms are NaN where its cell is empty, its level is not in `columns`, or the
    table does not hold it. The matrix is in column-major order.
    """
    slices = term_slices(columns, reference=reference)
    matrix = np.empty((table.n_rows, slices[-1].stop if slices else 0), order="F")
    held = {column_key(name): j for j, name in enumerate(table.names)}
    for column, place in zip(columns, slices, strict=True):
        position = held.get(column_key(column.name))
        if position is None:
            matrix[:, place] = np.nan
            continue
        cells = cells_as(column, table.columns[position], table.values[position])
        if column.levels:
            matrix[:, place] = cells[:, None] == np.arange(int(reference), len(column.levels))
            matrix[cells < 0, place] = np.nan
        else:
            matrix[:, place.start] = cells
    return matrix


def cells_as(wanted: Column, held: Column, values: Any) -> Any:
    """A held column's values in the type and levels of `wanted`; an unknown level is -1."""
    if wanted.levels:
        codes, found = (values, held.levels) if held.levels else factorize(pd.Series(values))
        return recode(codes, match_levels(found, wanted.levels))
    if not held.levels:
        return values
    texts = pd.Series(pd.Categorical.from_codes(values, pd.Index(held.levels)))
    return as_numbers(texts, f"Column {wanted.name!r}")


def union_columns(
    by_site: Mapping[str, Sequence[Column]], study: Study | None = None
) -> tuple[Column, ...]:
    """The study's columns, or else every site's: in order of appearance, levels sorted."""
    if study is not None:
        return study.columns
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
