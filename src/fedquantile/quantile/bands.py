"""Fitted quantiles of new rows, and their confidence limits."""

from collections.abc import Sequence
from dataclasses import dataclass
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
        return fitted

    def _in_order(self, values: Floats) -> Floats:
        """Sorted as the quantiles are, so that curves never cross. Limits stay around their fit."""
        ordered = np.sort(values, axis=1)[:, np.argsort(np.argsort(self.quantiles))]
        # An undefined limit would be sorted to the end, and the others given to the wrong quantile.
        ordered = np.where(np.isnan(values).any(axis=1, keepdims=True), values, ordered)
        return ordered if self.outcome is None else self.outcome.undone(ordered)


def _variances(rows: Floats, covariance: Floats) -> Floats:
    unknown = rows[:, np.isnan(covariance.diagonal())].any(axis=1)
    return np.where(unknown, np.nan, np.einsum("ij,ij->i", rows @ np.nan_to_num(covariance), rows))
