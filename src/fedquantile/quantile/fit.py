"""A fitted model, whether of one table, of many sites or of censored times: what it predicts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from fedquantile.arrays import Bools, Floats
from fedquantile.errors import DataWarning, InputError, quoted
from fedquantile.notes import Note, option, warn
from fedquantile.quantile.coefficients import Estimates, coef_table
from fedquantile.quantile.inference import has_thin_tail
from fedquantile.study.column import as_probability
from fedquantile.study.plan import Family
from fedquantile.study.study import Study
from fedquantile.tables.checks.units import Extent
from fedquantile.tables.design import Design
from fedquantile.tables.models import FormulaTerms


@dataclass(frozen=True, kw_only=True)
class Fit(Estimates):
    """The coefficients, with all that is needed to apply them to new rows."""

    formula: FormulaTerms
    extents: Mapping[str, Extent]  # of the fitting rows, with which new rows are compared
    study: Study | None
    rows: int
    events: int | None = None  # among the rows, if any time is censored
    # The slopes' terms' mean and covariance. Without them, a row with an empty cell gets NaN.
    moments: tuple[Floats, Floats] | None = None
    given: Sequence[str] = ()  # the names of an array's columns
    family: Family = "quantile"
    marginal: Floats | None = None  # from the intercept to that of all sites' people together
    marginal_variance: Floats | None = None  # and from the one's variance to the other's

    def for_everyone(self) -> "Fit":
        """With the intercept of all sites' people together, in place of the sites' mean one."""
        if self.marginal is None:
            return self
        shift = np.outer(self.marginal, np.arange(len(self.terms)) == 0)
        blocks = self.covariances.copy()
        blocks[:, 0, 0] += 0 if self.marginal_variance is None else self.marginal_variance
        return replace(self, values=self.values + shift, blocks=blocks, marginal=None)

    def table(self, confidence_level: float) -> pd.DataFrame:
        """`coef_table`, with no quantile for another family, and a logistic model's odds ratios."""
        table = coef_table(self, confidence_level)
        if self.family != "quantile":
            table["quantile"] = np.nan
        if self.family == "logistic":
            ratios = np.exp(table[["estimate", "lower", "upper"]].clip(upper=700)).to_numpy()
            table[["odds_ratio", "odds_ratio_lower", "odds_ratio_upper"]] = ratios
        return table

    def cdf(self, X: Any, y: Floats) -> Floats:
        """Each outcome's centile. Its normal score is linear between and beyond the fits."""
        if self.family != "quantile" or len(self.quantiles) < 2:
            raise InputError(
                "A centile needs several fitted quantiles. Fit a list, such as [0.03, 0.1, 0.5, "
                "0.9, 0.97]."
            )
        fitted, scores = np.sort(self._fitted(X)[1], axis=1), np.sort(special.ndtri(self.quantiles))
        if (outcome := self.formula.formula.outcome) is not None:
            y = outcome.transformed(np.where(outcome.outside_domain(y), np.nan, y))
        upper = np.clip((y[:, None] > fitted).sum(axis=1), 1, len(scores) - 1)
        low, high = (np.take_along_axis(fitted, at[:, None], 1)[:, 0] for at in (upper - 1, upper))
        share = (y - low) / np.maximum(high - low, 1e-12 * (np.abs(high) + np.abs(low)) + 1e-300)
        centiles: Floats = special.ndtr(scores[upper - 1] + share * np.diff(scores)[upper - 1])
        return np.where(np.isnan(fitted).any(axis=1), np.nan, centiles)

    def predict(self, X: Any) -> Floats:
        """(rows, quantiles), on the outcome's own scale."""
        return self._in_order(self._fitted(X)[1])

    def band(self, X: Any, confidence_level: float) -> pd.DataFrame:
        """The fitted quantiles with pointwise confidence limits."""
        level = as_probability(confidence_level, "confidence_level")
        terms, fitted = self._fitted(X)
        rows = np.column_stack([np.ones(len(terms)), terms])
        variances = np.column_stack([_variances(rows, one) for one in self.covariances])
        margins = -special.stdtrit(self.least_df, (1 - level) / 2) * np.sqrt(variances.clip(0))
        return pd.DataFrame(
            {
                "row": np.repeat(np.arange(len(rows)), len(self.quantiles)),
                "quantile": np.tile(self.quantiles, len(rows)),
                "estimate": self._in_order(fitted).ravel(),
                "lower": self._in_order(fitted - margins).ravel(),
                "upper": self._in_order(fitted + margins).ravel(),
            }
        )

    def _fitted(self, X: Any) -> tuple[Floats, Floats]:
        """The rows' terms, and their quantiles on the scale of the fit."""
        terms, slopes = self.terms_of(X), self.values[:, 1:]
        added = np.zeros(len(terms))
        if self.moments is not None:
            added = _fill(terms, slopes.mean(axis=0), *self.moments)
        fitted: Floats = terms @ np.nan_to_num(slopes).T + self.values[:, 0]
        # A slope that censoring leaves unknown spoils only the rows that have its term.
        unknown = np.isnan(slopes).any(axis=0)
        fitted[(terms[:, unknown] != 0) @ np.isnan(slopes[:, unknown]).T] = np.nan
        if self.family == "quantile" and (gaps := added > 0).any():
            fitted[gaps] += _spread_out(self.quantiles, fitted[gaps], added[gaps])
        return terms, fitted

    def terms_of(self, X: Any) -> Floats:
        """NaN where a cell is empty or its level unknown. Only the columns in use are needed."""
        formula, wanted = self.formula, set(self.terms[1:])
        whole = Design(formula.term_columns, reference=True)
        places = [j for j, term in enumerate(whole.terms) if term in wanted]
        design = Design(whole.columns_of(places), reference=True)
        names = {column.name for column in design.columns}
        used = {
            v.column for one in formula.effects if names & {*formula.names_of(one)} for v in one
        }
        has_all = not hasattr(X, "columns") and np.asarray(X).shape[1:] == (len(formula.columns),)
        columns = [column for column in formula.columns if has_all or column.name in used]
        formula = FormulaTerms(formula.formula, columns)
        remedy = f"Add them, or give {option('site')} to use that site's columns only."
        table = formula.read(
            X, self.given, remedy=remedy * bool(self.moments), study=self.study, fitted=self.extents
        )
        matrix = design.encode(formula.table(table))
        if gaps := design.describe_gaps(matrix):
            text = "Their quantiles assume that such a cell is normal, and linear in the others."
            if self.moments is None or (len(self.quantiles) == 1 and self.quantiles[0] != 0.5):
                text = "Their predictions are NaN."
            warn(DataWarning, f"{gaps}. {text}")
        if design.terms == tuple(self.terms[1:]):
            return matrix
        return matrix[:, [design.terms.index(term) for term in self.terms[1:]]]

    def _in_order(self, values: Floats) -> Floats:
        """Sorted as the quantiles are, so that curves never cross. Limits stay around their fit."""
        ordered = np.sort(values, axis=1)[:, np.argsort(np.argsort(self.quantiles))]
        # An undefined limit would be sorted to the end, and the others given to the wrong quantile.
        ordered = np.where(np.isnan(values).any(axis=1, keepdims=True), values, ordered)
        if self.family == "logistic":
            return np.asarray(special.expit(ordered))
        outcome = self.formula.formula.outcome
        return ordered if outcome is None else outcome.undone(ordered)


def notes_of(fit: Fit) -> Iterator[Note]:
    """Why a figure is not given, and what a reader of any fit's coefficients must know."""
    for tau, values, errors in zip(fit.quantiles, fit.values, fit.std_errors, strict=True):
        if reason := _why_not_given(fit, tau, np.isnan(values), np.isnan(errors)):
            yield Note(reason, "InferenceWarning")
    if (outcome := fit.formula.formula.outcome) and outcome.arithmetic:
        yield Note(f"The coefficients and the predictions are of {outcome.name}.")
    elif outcome and not outcome.is_plain:
        yield Note(
            f"The coefficients are on the scale of {outcome.name}, and predictions on that of "
            f"{outcome.column}."
        )
    if fit.events is not None:
        yield Note(
            "The times are censored. The fit assumes that, given the columns, censoring tells "
            "nothing of the time, and that every lower quantile is linear in the terms too."
        )


def _why_not_given(fit: Fit, tau: float, no_value: Bools, no_error: Bools) -> str:
    if no_value.any() and fit.family == "logistic":
        return (
            f"There is separation: with {quoted(compress(fit.terms, no_value))}, everyone or "
            "nearly everyone has the same outcome, so no finite odds ratio can be given (NaN). "
            "Merge levels, or leave the column out."
        )
    if no_value.any():
        return (
            f"At quantile {tau} the events do not determine {quoted(compress(fit.terms, no_value))}"
            " (NaN): those rows have none left. Use a lower quantile, or merge a rare level with "
            "another."
        )
    if no_error.all() and has_thin_tail(fit.rows, len(fit.terms), tau):
        return (
            f"Too few rows for quantile {tau} to have standard errors (NaN). Use more rows, fewer "
            "columns or a less extreme quantile."
        )
    if no_error.all():
        return (
            f"At quantile {tau} the residuals are tied or all zero, so they have no density and "
            "the standard errors are undefined (NaN)."
        )
    if no_error.any():
        return (
            f"At quantile {tau}, too few rows, groups or sites inform "
            f"{quoted(compress(fit.terms, no_error))}, whose standard errors are therefore not "
            "given (NaN). Merge rare levels, or transform columns with far outliers."
        )
    return ""


def _fill(terms: Floats, slopes: Floats, mean: Floats, covariance: Floats) -> Floats:
    """Put its linear prediction in each empty cell. Returns the variance that each row gains."""
    unknown, added = np.isnan(terms), np.zeros(len(terms))
    rows = np.flatnonzero(unknown.any(axis=1))
    patterns, which = np.unique(unknown[rows], axis=0, return_inverse=True)
    for lacks, (_, same) in zip(patterns, pd.Series(rows).groupby(which.ravel()), strict=True):
        across = covariance[np.ix_(~lacks, lacks)]
        onto = np.linalg.solve(covariance[np.ix_(~lacks, ~lacks)], across)
        terms[np.ix_(same, lacks)] = (
            mean[lacks] + (terms[np.ix_(same, ~lacks)] - mean[~lacks]) @ onto
        )
        left = covariance[np.ix_(lacks, lacks)] - across.T @ onto
        added[same] = max(slopes[lacks] @ left @ slopes[lacks], 0)
    return added


def _spread_out(quantiles: Sequence[float], fitted: Floats, added: Floats) -> Floats:
    """How far normal noise of variance `added` moves each quantile.

    The fitted quantiles give the scale of the other noise, so one alone serves only as the median.
    """
    scores = special.ndtri(quantiles)
    if len(scores) == 1:
        return np.where(scores == 0, 0.0, np.nan)
    scale = np.polyfit(scores, np.nan_to_num(fitted).T, 1)[0].clip(0)
    return np.outer(np.sqrt(scale**2 + added) - scale, scores)


def _variances(rows: Floats, covariance: Floats) -> Floats:
    unknown = rows[:, np.isnan(covariance.diagonal())].any(axis=1)
    return np.where(unknown, np.nan, np.einsum("ij,ij->i", rows @ np.nan_to_num(covariance), rows))
