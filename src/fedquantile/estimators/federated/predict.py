"""A combined model's quantiles for new rows."""

import warnings
from typing import Any

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.errors import DataWarning, InputError, NotIdentifiedError, quoted
from fedquantile.exchange.screen import site_name
from fedquantile.quantile.linear import solve_definite
from fedquantile.quantile.result import Result, SiteResult
from fedquantile.schema.design import encode, term_slices
from fedquantile.schema.names import column_key
from fedquantile.schema.study import Column
from fedquantile.schema.table import as_table


def predict(result: Result, X: Any, site: object) -> Floats:
    """(rows, quantiles), each row sorted into the order of the quantiles."""
    if site is not None:
        own = _site(result, site)
        held, mean, level, slopes = own.held, own.moments.mean, own.level, own.slopes
    elif result.refusal is not None:
        raise NotIdentifiedError(result.refusal)
    else:
        held, mean = np.arange(len(result.varying)), result.column_mean
        slopes = result.estimates[:, 1:]
        level = result.estimates[:, 0] + slopes @ mean
    centred = _design(result, X, result.varying[held], site) - mean
    _fill(centred, result.column_covariance[np.ix_(held, held)])
    fitted: Floats = centred @ slopes.T + level
    fitted[:, np.argsort(result.quantiles)] = np.sort(fitted, axis=1)
    return fitted


def _site(result: Result, site: object) -> SiteResult:
    by_name = {one.name: one for one in result.sites}
    if (name := site_name(site)) not in by_name:
        raise InputError(
            f"Site {name!r} is not in the model, whose sites are {quoted(by_name, 20)}. Without "
            "site=, it predicts from all columns."
        )
    return by_name[name]


def _design(result: Result, X: Any, wanted: Ints, site: object) -> Floats:
    """The terms at positions `wanted`, NaN where a cell is empty or its level unknown."""
    columns: list[Column] = []
    kept: list[bool] = []
    for column, place in zip(
        result.columns, term_slices(result.columns, reference=True), strict=True
    ):
        used = np.isin(np.arange(place.start, place.stop), wanted)
        if used.any():
            columns.append(column)
            kept += used.tolist()
    # An array may have the site's columns, or all of them.
    whole = not hasattr(X, "columns") and np.shape(X)[1:] == (len(result.columns),)
    table = as_table(X, like=result.columns if whole else columns)
    given = set(map(column_key, table.given))
    if absent := [column.name for column in columns if column_key(column.name) not in given]:
        remedy = "Add them, or pass site= to use that site's columns only."
        raise InputError(f"X lacks the columns {quoted(absent)}. {remedy if site is None else ''}")
    design = encode(table, columns, reference=True)
    unknown = np.isnan(design)
    if unknown.any():
        places = zip(columns, term_slices(columns, reference=True), strict=True)
        text = (
            f"{np.count_nonzero(unknown.any(axis=1))} rows have an empty cell or an unseen level "
            f"in {quoted(c.name for c, at in places if unknown[:, at].any())}. Those cells are set "
            "to what the row's other cells suggest, so their quantiles lie too close together."
        )
        warnings.warn(text, DataWarning, stacklevel=4)
    return design[:, kept]


def _fill(centred: Floats, covariance: Floats) -> None:
    """Replace each NaN by its linear prediction from the row's other terms."""
    unknown = np.isnan(centred)
    rows = np.flatnonzero(unknown.any(axis=1))
    if not len(rows):
        return
    patterns, which, counts = np.unique(
        unknown[rows], axis=0, return_inverse=True, return_counts=True
    )
    groups = np.split(rows[np.argsort(which.ravel(), kind="stable")], np.cumsum(counts)[:-1])
    for lacks, same in zip(patterns, groups, strict=True):
        onto = solve_definite(covariance[np.ix_(~lacks, ~lacks)], covariance[np.ix_(~lacks, lacks)])
        centred[np.ix_(same, lacks)] = centred[np.ix_(same, ~lacks)] @ onto
