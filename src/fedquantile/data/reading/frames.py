"""From a file's cells to a frame of numbers and levels, and on to a site's rows."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats, Ints
from fedquantile.data.events import may_be_event
from fedquantile.data.mapping import SiteMapping, refuse_turned_event
from fedquantile.data.meaning.identifiers import named_as
from fedquantile.data.names import level_text
from fedquantile.data.reading.files import read_table
from fedquantile.data.reading.levels import column_levels
from fedquantile.data.reading.numbers import column_numbers
from fedquantile.data.reading.raw import Progress, RawTable, ReadOptions
from fedquantile.data.rows import Rows, frame_rows, named_predictions
from fedquantile.data.study import Column, Study, with_codes
from fedquantile.data.table import RANGE_REMEDY, as_table, outside_range, range_fault, without_codes
from fedquantile.data.vectors import rows_by_site
from fedquantile.errors import InputError, naming
from fedquantile.files import FilePath


def typed_frame(
    raw: RawTable,
    study: Study | Sequence[Column],
    *,
    numeric: Iterable[str] = (),
    text: Iterable[str] = (),
    progress: Progress | None = None,
) -> pd.DataFrame:
    """The study's outcome, roles and columns, under the study's names; or just these columns.

    Those that the table lacks are left out, whereas the further `numeric` and `text` columns must
    be there. Numbers are floats; text is categorical, in the study's spelling where it is listed.
    """
    columns = _columns(study) if isinstance(study, Study) else list(study)
    values: dict[str, Any] = {}
    for done, column in enumerate(columns, start=1):
        if (position := raw.find(column.name)) is not None:
            weight = isinstance(study, Study) and column.name == study.weight
            values[column.name] = column_values(raw, position, column, site_codes=not weight)
        if progress is not None:
            progress(f"Checking {raw.source}", done / len(columns))
    if isinstance(study, Study) and study.id and (position := raw.find(study.id)) is not None:
        values[study.id] = column_levels(raw, position)
    if isinstance(study, Study) and study.event and (position := raw.find(study.event)) is not None:
        values[study.event] = study_event_levels(raw, position, study)
    for name in numeric:
        values.setdefault(name, column_values(raw, raw.require(name), Column(name)))
    for name in text:
        values.setdefault(name, column_levels(raw, raw.require(name)))
    return pd.DataFrame(values, index=pd.RangeIndex(raw.n_rows), copy=False)


def column_values(raw: RawTable, position: int, column: Column, *, site_codes: bool = True) -> Any:
    """A column's numbers in the study's units, or its levels, without the missing codes."""
    mapping = raw.options.mapping or SiteMapping()
    codes = with_codes(column, mapping.missing_codes if site_codes else ()).missing_codes
    if column.levels or any(isinstance(code, str) for code in codes):
        raw = raw.without(position, codes)
    if column.levels:
        return column_levels(raw, position, column.levels)
    source = mapping.source(column.name)
    codes += source.missing_codes
    values = without_codes(column_numbers(raw, position, codes), codes)
    return source.converted(column, values) if source.converts else values


def event_levels(raw: RawTable, position: int) -> pd.Categorical:
    """An event column's texts, without the site's missing codes."""
    mapping = raw.options.mapping or SiteMapping()
    return column_levels(raw.without(position, mapping.missing_codes), position)


def study_event_levels(raw: RawTable, position: int, study: Study) -> pd.Categorical:
    """`event_levels`, unless the table's own name or label for them says the opposite."""
    cells, declared = event_levels(raw, position), raw.columns[position].declared
    source = (raw.options.mapping or SiteMapping()).source(str(study.event))
    label = declared.label if declared and not study.event_observed else ""
    with naming(raw.source):
        refuse_turned_event(cells, study, source, label)
    return cells


def _columns(study: Study) -> list[Column]:
    weight = [Column(study.weight)] if study.weight else []
    return [study.outcome_column, *study.coded_columns, *study.other_outcomes, *weight]


def read_rows(
    path: FilePath,
    study: Study,
    *,
    predictions: str | None = None,
    weighted: bool = True,
    options: ReadOptions | None = None,
    progress: Progress | None = None,
) -> Rows:
    """Read a site's table. `predictions` names the column of a model that the user has."""
    raw = read_table(
        path, expect=[study.outcome], known=study.names, options=options, progress=progress
    )
    return rows_of(raw, study, predictions=predictions, weighted=weighted, progress=progress)


def rows_of(
    raw: RawTable,
    study: Study,
    *,
    predictions: str | None = None,
    weighted: bool = True,
    site_column: str | None = None,
    progress: Progress | None = None,
) -> Rows:
    """A table's rows. A step that is not `weighted` has no use for the study's weights."""
    if raw.options.mapping is not None:
        with naming(raw.source):
            raw.options.mapping.check(study, predictions, raw.header)
    for name in (study.outcome, study.weight if weighted else None, study.id, study.event):
        if name:
            raw.require(name)
    frame = typed_frame(raw, study, progress=progress)
    held = [column.name for column in study.columns if column.name in frame]
    # The names of the other columns too, so that a misspelt one can be pointed out.
    spare = [raw.name(j) for j in _unused(raw, study) if raw.name(j)]
    given = None if predictions is None else read_predictions(raw, predictions, study.classes)
    # Unused columns can show that the study lacks an id or an event.
    for j in _unused(raw, study):
        if named_as(raw.name(j)) == "person" or may_be_event(raw.name(j), study.outcome):
            frame[raw.name(j)] = column_levels(raw, j)
    sites = raw.columns[raw.require(site_column)].factorize()[0] if site_column else None
    with naming(raw.source):
        _require_ranges(raw, frame, study)
        table = as_table(frame[held], study)
        table = replace(table, given=(*table.given, *spare))
        rows = frame_rows(
            frame, study, predictions=given, weighted=weighted, table=table, sites=sites
        )
    return replace(rows, labels=pd.Index(raw.lines, name="line"))


def _require_ranges(raw: RawTable, frame: pd.DataFrame, study: Study) -> None:
    """As `as_table` does, but with the file's line."""
    for column in study.columns:
        if column.range and column.name in frame:
            values = frame[column.name].to_numpy()
            if len(rows := outside_range(column, values)):
                first = f"{level_text(values[rows[0]])} on line {raw.lines[rows[0]]}"
                raise InputError(f"{range_fault(column, len(rows), first)} {RANGE_REMEDY}")


def sites_of(raw: RawTable, site_column: str) -> dict[str, Ints]:
    """Each site's rows, in a table that holds several sites."""
    position = raw.require(site_column)
    # As typed: 'NA' is a good name for a site.
    codes, names = raw.columns[position].factorize()
    names = [name.strip() for name in names]
    if len(empty := np.flatnonzero(np.array([not name for name in names])[codes])):
        raise InputError(
            f"{raw.source} has no site in {len(empty)} rows, first on line {raw.lines[empty[0]]}. "
            f"Fill in {site_column!r}, or remove those rows."
        )
    sites = rows_by_site(np.array(names, dtype=object)[codes], raw.n_rows)
    if 2 * len(sites) > raw.n_rows:
        raise InputError(f"{site_column!r} has {len(sites):,} values. Is it the site's column?")
    return sites


def prediction_names(raw: RawTable, name: str | None, outcome: str) -> list[str]:
    """The columns that `--predictions NAME` may stand for, before the classes are known."""
    if name is None:
        return []
    labels = column_levels(raw, raw.require(outcome), ()).categories
    return [c for c in (name, *(f"{name}_{label}" for label in labels)) if raw.positions(c)]


def read_predictions(raw: RawTable, name: str, classes: Sequence[str]) -> Any:
    """The predictions that `--predictions NAME` stands for, as `named_predictions` gives them."""

    def numbers(column: str) -> Floats | None:
        position = raw.find(column) if classes else raw.require(column)
        return (
            None
            if position is None
            else column_values(raw, position, Column(column), site_codes=False)
        )

    return named_predictions(numbers, name, classes)


def _unused(raw: RawTable, study: Study) -> list[int]:
    used = {position for name in study.names for position in raw.positions(name)}
    return [j for j, name in enumerate(raw.header) if j not in used and raw.positions(name)[0] == j]
