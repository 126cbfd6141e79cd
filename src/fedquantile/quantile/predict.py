"""A combined model's quantiles for new rows."""

from typing import Any

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from fedquantile.arrays import Floats, Ints
from fedquantile.data.design import Design
from fedquantile.data.formula.terms import FormulaTerms
from fedquantile.data.table import Table
from fedquantile.errors import DataWarning, InputError, NotIdentifiedError, quoted
from fedquantile.notes import warn
from fedquantile.quantile.bands import Planes
from fedquantile.quantile.diagnostics import estimates
from fedquantile.quantile.linear import correlation
from fedquantile.quantile.model import ModelState, Result, SiteResult
from fedquantile.release.screen import site_name


def planes(state: ModelState, X: Any, site: object) -> Planes:
    """The model's planes or one site's, and the terms of `X`."""
    result = state.result
    if site is not None:
        own = _site(result, site)
        held, mean = own.held, own.moments.mean
        origin = mean
        values = np.column_stack([np.where(own.reached, own.at_mean, np.nan), own.slopes])
        if not own.reached.all():
            warn(DataWarning, f"Beyond the follow-up of site {own.name!r}, its quantiles are NaN.")
    elif result.refusal is not None:
        raise NotIdentifiedError(result.refusal)
    else:
        held, mean = np.arange(len(result.varying)), result.column_mean
        origin, values = np.zeros(len(held)), result.estimates
    matrix = _terms(state, X, result.varying[held], site)
    outcome = state.formula.terms.formula.outcome if state.formula else None
    found = Planes(result.quantiles.tolist(), matrix - origin, values, outcome)
    return found.filled(mean - origin, result.column_covariance[np.ix_(held, held)])


def band(state: ModelState, X: Any, site: object, confidence_level: float) -> pd.DataFrame:
    """The fitted quantiles with their confidence limits."""
    found, fit = planes(state, X, site), estimates(state.result)
    if site is None:
        return found.band(fit.covariances, fit.least_df, confidence_level)
    own, columns = _site(state.result, site), state.result.column_covariance
    if own.at_mean_errors is None:
        raise InputError(
            "This model's file is of format 1, which holds no error of a site's intercept. Combine "
            "the summaries again, or leave out the site."
        )
    # The site's slopes take up those of the terms that it lacks, so they are correlated as these.
    projection = np.linalg.solve(columns[np.ix_(own.held, own.held)], columns[own.held])
    linked = [correlation(projection @ one @ projection.T) for one in fit.slope_covariances]
    covariances = [
        block_diag(at_mean**2, link * np.outer(errors, errors))
        for at_mean, link, errors in zip(own.at_mean_errors, linked, own.errors, strict=True)
    ]
    return found.band(np.array(covariances), fit.least_df, confidence_level)


def _site(result: Result, site: object) -> SiteResult:
    by_name = {one.name: one for one in result.sites}
    if (name := site_name(site)) not in by_name:
        raise InputError(
            f"Site {name!r} is not in the model, whose sites are {quoted(by_name, 20)}. Without "
            "site=, it predicts from all columns."
        )
    return by_name[name]


def _terms(state: ModelState, X: Any, wanted: Ints, site: object) -> Floats:
    """The terms at positions `wanted`, NaN where a cell is empty or its level unknown."""
    whole = Design(state.result.columns, reference=True)
    design = Design(whole.columns_of(wanted), reference=True)
    remedy = "Add them, or pass site= to use that site's columns only." if site is None else ""
    matrix = design.encode(_read(state, design, X, remedy))
    if gaps := design.describe_gaps(matrix):
        text = "Their quantiles assume that such a cell is normal, and linear in the row's others."
        if len(quantiles := state.result.quantiles) == 1 and quantiles[0] != 0.5:
            text = "Their quantile is NaN. A model of several quantiles could allow for that."
        warn(DataWarning, f"{gaps}. {text}")
    return matrix[:, whole.positions_in(design)[wanted]]


def _read(state: ModelState, design: Design, X: Any, remedy: str) -> Table:
    # An array may have the site's columns, or all of them.
    has_all = not hasattr(X, "columns") and np.shape(X)[1:] == (len(state.columns),)
    how: dict[str, Any] = {"remedy": remedy, "study": state.study, "fitted": state.extents}
    if state.formula is None:
        return (Design(state.columns) if has_all else design).read(X, **how).table
    terms, names = state.formula.terms, {column.name for column in design.columns}
    used = {v.column for one in terms.effects if names & {*terms.names_of(one)} for v in one}
    columns = [column for column in state.columns if has_all or column.name in used]
    terms = FormulaTerms(terms.formula, columns)
    return terms.table(terms.read(X, **how))
