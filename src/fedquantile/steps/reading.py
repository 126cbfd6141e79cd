"""Reading a table for a command."""

import numpy as np

from fedquantile.arrays import Ints
from fedquantile.errors import InputError
from fedquantile.files import FilePath
from fedquantile.study.study import Study
from fedquantile.tables.arguments import rows_by_site
from fedquantile.tables.readers.cells import Progress, RawTable, ReadOptions
from fedquantile.tables.readers.files import read_table
from fedquantile.tables.rows import Rows, table_rows
from fedquantile.tables.typing import column_levels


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
    return table_rows(raw, study, predictions, weighted=weighted)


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
