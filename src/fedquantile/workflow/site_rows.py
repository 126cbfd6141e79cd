"""A site's table, sorted into the roles that the study gives its columns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Ints
from fedquantile.errors import InputError, quoted
from fedquantile.files import FilePath
from fedquantile.schema.study import Study
from fedquantile.schema.vectors import rows_by_site
from fedquantile.workflow.tables.frames import study_names, typed_frame
from fedquantile.workflow.tables.levels import column_levels
from fedquantile.workflow.tables.numbers import column_numbers
from fedquantile.workflow.tables.raw import Progress, RawTable, ReadOptions
from fedquantile.workflow.tables.reading import read_table


@dataclass(frozen=True)
class SiteRows:
    """The arguments of `summarize` and `fit`, as a table supplies them."""

    X: pd.DataFrame
    y: pd.Series
    weights: pd.Series | None = None
    groups: pd.Series | None = None
    predictions: Any = None

    def take(self, rows: Ints) -> "SiteRows":
        parts = (self.X, self.y, self.weights, self.groups, self.predictions)
        return SiteRows(*(None if part is None else part.iloc[rows] for part in parts))


def read_rows(
    path: FilePath,
    study: Study,
    *,
    predictions: str | None = None,
    options: ReadOptions | None = None,
    progress: Progress | None = None,
) -> SiteRows:
    """Read a site's table. `predictions` names the column of a model that the user has."""
    raw = read_table(
        path, expect=[study.outcome], known=study_names(study), options=options, progress=progress
    )
    return rows_of(raw, study, predictions=predictions, progress=progress)


def rows_of(
    raw: RawTable, study: Study, *, predictions: str | None = None, progress: Progress | None = None
) -> SiteRows:
    # Sites may lack columns, but without its weights or ids a site's errors would be wrong.
    for name in (study.outcome, study.weight, study.id):
        if name is not None:
            raw.require(name)
    frame = typed_frame(raw, study, progress=progress)
    held = [column.name for column in study.columns if column.name in frame]
    # The names of the other columns too, so that a misspelt one can be pointed out.
    spare = {raw.name(j): np.nan for j in _unused(raw, study) if raw.name(j)}
    return SiteRows(
        X=frame[held].assign(**spare) if len(held) < len(study.columns) else frame[held],
        y=frame[study.outcome],
        weights=frame[study.weight] if study.weight else None,
        groups=frame[study.id] if study.id else None,
        predictions=None
        if predictions is None
        else read_predictions(raw, predictions, study.classes),
    )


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


def _prediction_columns(raw: RawTable, name: str, classes: Sequence[str]) -> list[str]:
    """The columns that `--predictions NAME` stands for.

    For classes they are NAME_class for each class; of two classes, NAME alone is the second's.
    """
    each = [f"{name}_{label}" for label in classes]
    if classes and all(raw.find(column) is not None for column in each):
        return each
    if len(classes) > 2 or (classes and raw.find(name) is None):
        raise InputError(f"{raw.source} needs a probability for each class, in {quoted(each)}.")
    return [name]


def read_predictions(raw: RawTable, name: str, classes: Sequence[str]) -> Any:
    """A series of predictions, or a frame of probabilities with a column for each class."""
    values = [column_numbers(raw, raw.require(c)) for c in _prediction_columns(raw, name, classes)]
    if not classes:
        return pd.Series(values[0])
    values = values if len(values) > 1 else [1 - values[0], values[0]]
    return pd.DataFrame(dict(zip(classes, values, strict=True)))


def _unused(raw: RawTable, study: Study) -> list[int]:
    used = {position for name in study_names(study) for position in raw.positions(name)}
    return [j for j, name in enumerate(raw.header) if j not in used and raw.positions(name)[0] == j]
