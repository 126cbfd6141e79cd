"""What both quantile estimators offer once fitted: the table, the tests and their printed form."""

import html
from abc import ABCMeta, abstractmethod
from collections.abc import Iterable
from typing import Any

import pandas as pd
from sklearn.base import BaseEstimator

from fedquantile.data.formula.parsing import Formula
from fedquantile.errors import NotIdentifiedError, printable
from fedquantile.estimator import NotFittedError
from fedquantile.quantile import coefficients


class QuantileEstimator(BaseEstimator, metaclass=ABCMeta):
    """Subclasses supply `_estimates`, `_title` and `_notes`."""

    def coef_table(self, confidence_level: float = 0.95) -> pd.DataFrame:
        """The coefficients with their standard errors, intervals and p-values.

        Parameters
        ----------
        confidence_level : float, default=0.95
            Of the intervals.

        Returns
        -------
        DataFrame
            Columns quantile, term, estimate, std_error, lower, upper and p_value. Its `attrs` hold
            the method, as "standard_errors", and the "notes".
        """
        table = coefficients.coef_table(self._estimates(), confidence_level)
        table.attrs["notes"] = self._notes()
        return table

    def wald_test(self, hypotheses: Any, value: Any = 0.0) -> pd.DataFrame:
        """At each quantile, the joint F test that each hypothesis equals its value.

        Parameters
        ----------
        hypotheses : str, dict or list of them
            A term (`"age"`); all terms of a categorical column, spline or interaction (`"arm"`,
            `"ns(age)"`, `"arm:sex"`); or a combination (`{"age": 1, "tenure": -1}`).
        value : float or list of float, default=0.0
            One for all hypotheses, or one for each.

        Returns
        -------
        DataFrame
            Columns quantile, statistic, df, df_denominator and p_value.
        """
        return coefficients.wald_test(self._estimates(), hypotheses, value)

    def equal_slopes_test(self, terms: str | Iterable[str] | None = None) -> pd.DataFrame:
        """F tests that the slopes are the same at every fitted quantile.

        A federated model of more than nine quantiles is tested at nine, spread evenly over them.

        Parameters
        ----------
        terms : str or list of str, optional
            Terms or categorical columns. By default all.

        Returns
        -------
        DataFrame
            The first row tests the terms jointly, and the others one at a time. Its `attrs`
            hold the "quantiles" that were compared.
        """
        return coefficients.equal_slopes_test(self._estimates(), terms)

    @abstractmethod
    def _estimates(self) -> coefficients.Estimates:
        """The coefficients, or a refusal if they are not fitted or not identified."""

    @abstractmethod
    def _title(self) -> str: ...

    @abstractmethod
    def _notes(self) -> tuple[str, ...]: ...

    def __str__(self) -> str:
        try:
            return coefficients.as_text(self._estimates(), self._title(), self._notes())
        except NotFittedError:
            return repr(self)
        except NotIdentifiedError:
            return "\n".join(map(printable, [self._title(), "", *self._notes()]))

    def _repr_html_inner(self) -> str:
        try:
            return coefficients.as_html(self._estimates(), self._title(), self._notes())
        except NotFittedError:
            return str(super()._repr_html_inner())
        except NotIdentifiedError:
            return f'<pre style="white-space: pre-wrap">{html.escape(str(self))}</pre>'

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": self._repr_html_inner()}


def transform_notes(formula: Formula | None) -> list[str]:
    """What a reader of the coefficients must know of a transformed outcome."""
    if formula is None or formula.outcome is None or formula.outcome.is_plain:
        return []
    name, column = formula.outcome.name, formula.outcome.column
    if formula.outcome.arithmetic:
        return [f"The coefficients and the predictions are of {name}."]
    return [f"The coefficients are on the scale of {name}, and predictions on that of {column}."]
