"""From a file's cells to a frame of numbers and levels, and on to a site's rows."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats, Ints
from fedquantile.data.reading.files import read_table
from fedquantile.data.reading.levels import column_levels
from fedquantile.data.reading.numbers import column_numbers
from fedquantile.data.reading.raw import Progress, RawTable, ReadOptions
from fedquantile.data.rows import Rows, frame_rows, named_predictions
from fedquantile.data.study import Column, Study
from fedquantile.data.table import as_table
from fedquantile.data.vectors import rows_by_site
from fedquantile.errors import InputError, naming
from fedquantile.files import FilePath


def study_names(study: Study) -> list[str]:
    """Every column name that a table of this study may have."""
    return [column.name for column in _columns(study)] + ([study.id] if study.id else [])


def typed_frame(
    raw: RawTable,
    study: Study | Sequence[Column],
    *,
    numeric: Iterable[str] = (),
    text: Iterable[str] = (),
    progress: Progress | None = None,
) -> pd.DataFrame:
    """The study's outcome, weight, id and columns, under the study's names; or just these columns.

    Those that the table lacks are left out, whereas the further `numeric` and `text` columns must
    be there. Numbers are floats; text is categorical, in the study's spelling where it is listed.
    """
    columns = _columns(study) if isinstance(study, Study) else list(study)
    plan: dict[str, tuple[int | None, Sequence[str] | None]] = {
        column.name: (raw.find(column.name), column.levels or None) for column in columns
    }
    if isinstance(study, Study) and study.id:
        plan[study.id] = raw.find(study.id), ()
    for names, levels in ((numeric, None), (text, ())):
        for name in names:
            required = raw.require(name)
            plan.setdefault(name, (required, levels))
    values: dict[str, Any] = {}
    for done, (name, (position, listed)) in enumerate(plan.items(), start=1):
        if position is not None and listed is None:
            values[name] = column_numbers(raw, position)
        elif position is not None and listed is not None:
            values[name] = column_levels(raw, position, listed)
        if progress is not None:
            progress(f"Checking {raw.source}", done / len(plan))
    return pd.DataFrame(values, index=pd.RangeIndex(raw.n_rows), copy=False)


def _columns(study: Study) -> list[Column]:
    outcome = Column(study.outcome, "categorical" if study.classes else "numeric", study.classes)
    return [outcome, *study.columns, *([Column(study.weight)] if study.weight else [])]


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
        path, expect=[study.outcome], known=study_names(study), options=options, progress=progress
    )
    return rows_of(raw, study, predictions=predictions, weighted=weighted, progress=progress)


def rows_of(
    raw: RawTable,
    study: Study,
    *,
    predictions: str | None = None,
    weighted: bool = True,
    progress: Progress | None = None,
) -> Rows:
    """A table's rows. A step that is not `weighted` has no use for the study's weights."""
    for name in (study.outcome, study.weight if weighted else None, study.id):
        if name is not None:
            raw.require(name)
    frame = typed_frame(raw, study, progress=progress)
    held = [column.name for column in study.columns if column.name in frame]
    # The names of the other columns too, so that a misspelt one can be pointed out.
    spare = {raw.name(j): np.nan for j in _unused(raw, study) if raw.name(j)}
    given = None if predictions is None else read_predictions(raw, predictions, study.classes)
    with naming(raw.source):
        table = as_table(
            frame[held].assign(**spare) if len(held) < len(study.columns) else frame[held], study
        )
        return frame_rows(frame, study, predictions=given, weighted=weighted, table=table)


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
        return None if position is None else column_numbers(raw, position)

    return named_predictions(numbers, name, classes)


def _unused(raw: RawTable, study: Study) -> list[int]:
    used = {position for name in study_names(study) for position in raw.positions(name)}
    return [j for j, name in enumerate(raw.header) if j not in used and raw.positions(name)[0] == j]
