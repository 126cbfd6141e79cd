"""Fitted quantiles of new rows, and their confidence limits."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from fedquantile.arrays import Floats
from fedquantile.data.formula.variables import Variable
from fedquantile.data.study import as_probabilities
from fedquantile.errors import InputError


@dataclass(frozen=True)
class Planes:
    """Each quantile's fit, and the rows at which to evaluate it."""

    quantiles: Sequence[float]
    terms: Floats  # (rows, slopes), measured from the point at which the first value is the fit
    values: Floats  # (quantiles, 1 + slopes)
    outcome: Variable | None = None  # the transform that the fit is of
    unseen: Floats | None = None  # (rows,): the variance that a row's empty cells add to its noise

    def filled(self, mean: Floats, covariance: Floats) -> "Planes":
        """With each empty cell at its linear prediction from the row's other terms."""
        unknown, slopes = np.isnan(self.terms), self.values[:, 1:].mean(axis=0)
        if not unknown.any():
            return self
        terms, unseen = np.where(unknown, mean, self.terms), np.zeros(len(unknown))
        rows = np.flatnonzero(unknown.any(axis=1))
        patterns, which = np.unique(unknown[rows], axis=0, return_inverse=True)
        for lacks, (_, same) in zip(patterns, pd.Series(rows).groupby(which.ravel()), strict=True):
            across = covariance[np.ix_(~lacks, lacks)]
            onto = np.linalg.solve(covariance[np.ix_(~lacks, ~lacks)], across)
            terms[np.ix_(same, lacks)] += (terms[np.ix_(same, ~lacks)] - mean[~lacks]) @ onto
            left = covariance[np.ix_(lacks, lacks)] - across.T @ onto
            unseen[same] = max(slopes[lacks] @ left @ slopes[lacks], 0)
        return replace(self, terms=terms, unseen=unseen)

    def predict(self) -> Floats:
        """(rows, quantiles), on the outcome's own scale."""
        return self._in_order(self._fitted())

    def band(self, covariances: Floats, df: Floats, confidence_level: Any) -> pd.DataFrame:
        """Pointwise limits, given each quantile's covariance of `values` and degrees of freedom."""
        levels = as_probabilities(confidence_level, "confidence_level")
        if len(levels) != 1:
            raise InputError("confidence_level must be one number, such as 0.95.")
        rows = np.column_stack([np.ones(len(self.terms)), self.terms])
        variances = np.column_stack([_variances(rows, one) for one in covariances])
        margins = -special.stdtrit(df, (1 - levels[0]) / 2) * np.sqrt(np.maximum(variances, 0))
        fitted = self._fitted()
        return pd.DataFrame(
            {
                "row": np.repeat(np.arange(len(rows)), len(self.quantiles)),
                "quantile": np.tile(self.quantiles, len(rows)),
                "estimate": self._in_order(fitted).ravel(),
                "lower": self._in_order(fitted - margins).ravel(),
                "upper": self._in_order(fitted + margins).ravel(),
            }
        )

    def _fitted(self) -> Floats:
        slopes = self.values[:, 1:]
        fitted: Floats = self.terms @ np.nan_to_num(slopes).T + self.values[:, 0]
        # A slope that censoring leaves unknown spoils only the rows that have its term.
        unknown = np.isnan(slopes).any(axis=0)
        fitted[(self.terms[:, unknown] != 0) @ np.isnan(slopes[:, unknown]).T] = np.nan
        if self.unseen is not None:
            gaps = self.unseen > 0
            fitted[gaps] += self._spread_out(fitted[gaps], self.unseen[gaps])
        return fitted

    def _spread_out(self, fitted: Floats, added: Floats) -> Floats:
        """How far normal noise of variance `added` moves each quantile.

        The fitted quantiles give the scale of the rest, so one alone gives nothing but the median.
        """
        scores = special.ndtri(self.quantiles)
        if len(scores) == 1:
            return np.where(scores == 0, 0.0, np.nan)
        scale = np.polyfit(scores, np.nan_to_num(fitted).T, 1)[0].clip(0)
        return np.outer(np.sqrt(scale**2 + added) - scale, scores)

    def _in_order(self, values: Floats) -> Floats:
        """Sorted as the quantiles are, so that curves never cross. Limits stay around their fit."""
        ordered = np.sort(values, axis=1)[:, np.argsort(np.argsort(self.quantiles))]
        # An undefined limit would be sorted to the end, and the others given to the wrong quantile.
        ordered = np.where(np.isnan(values).any(axis=1, keepdims=True), values, ordered)
        return ordered if self.outcome is None else self.outcome.undone(ordered)


def _variances(rows: Floats, covariance: Floats) -> Floats:
    unknown = rows[:, np.isnan(covariance.diagonal())].any(axis=1)
    return np.where(unknown, np.nan, np.einsum("ij,ij->i", rows @ np.nan_to_num(covariance), rows))
