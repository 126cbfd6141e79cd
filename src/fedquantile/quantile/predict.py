"""A combined model's quantiles for new rows."""

from typing import Any

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.data.design import Design, fill_cells
from fedquantile.data.meaning.units import Extent, warn_of_unlike_rows
from fedquantile.errors import DataWarning, InputError, NotIdentifiedError, quoted
from fedquantile.notes import warn
from fedquantile.quantile.model import Result, SiteResult
from fedquantile.release.screen import site_name


def predict(result: Result, X: Any, site: object) -> Floats:
    """(rows, quantiles), each row sorted into the order of the quantiles."""
    if site is not None:
        own = _site(result, site)
        held, mean, at_mean, slopes = own.held, own.moments.mean, own.at_mean, own.slopes
    elif result.refusal is not None:
        raise NotIdentifiedError(result.refusal)
    else:
        held, mean = np.arange(len(result.varying)), result.column_mean
        slopes = result.estimates[:, 1:]
        at_mean = result.estimates[:, 0] + slopes @ mean
    matrix = _terms(result, X, result.varying[held], site)
    fill_cells(matrix, mean, result.column_covariance[np.ix_(held, held)])
    fitted: Floats = (matrix - mean) @ slopes.T + at_mean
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


def _terms(result: Result, X: Any, wanted: Ints, site: object) -> Floats:
    """The terms at positions `wanted`, NaN where a cell is empty or its level unknown."""
    whole = Design(result.columns, reference=True)
    design = Design(whole.columns_of(wanted), reference=True)
    # An array may have the site's columns, or all of them.
    has_all = not hasattr(X, "columns") and np.shape(X)[1:] == (len(result.columns),)
    remedy = "Add them, or pass site= to use that site's columns only." if site is None else ""
    table = (whole if has_all else design).read(X, remedy=remedy)
    extents = map(Extent, result.column_mean, np.sqrt(result.column_covariance.diagonal()))
    warn_of_unlike_rows(
        table, dict(zip(np.take(whole.terms, result.varying), extents, strict=True))
    )
    matrix = design.encode(table)
    if gaps := design.describe_gaps(matrix):
        warn(
            DataWarning,
            f"{gaps}. Those cells are set to what the row's other cells suggest, so their "
            "quantiles lie too close together.",
        )
    return matrix[:, whole.positions_in(design)[wanted]]
