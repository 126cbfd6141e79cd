"""What both quantile estimators offer once fitted: the table, the tests and their printed form."""

from abc import ABCMeta, abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pandas as pd
from sklearn.base import BaseEstimator

from fedquantile.arrays import Floats
from fedquantile.document import Block, Heading, Text, to_notebook, to_text
from fedquantile.errors import NotIdentifiedError
from fedquantile.estimator import NotFittedError
from fedquantile.quantile import coefficients
from fedquantile.quantile.coefficients import coefficient_grid
from fedquantile.quantile.fit import Fit


class QuantileEstimator(BaseEstimator, metaclass=ABCMeta):
    """Subclasses supply `_estimates`, `_title`, `_is_listed` and `notes_`."""

    notes_: tuple[str, ...]

    @property
    def terms_(self) -> tuple[str, ...]:
        """The slopes' names."""
        return tuple(self._estimates().terms[1:])

    @property
    def coef_(self) -> Floats:
        """The slopes, ordered as `terms_`: (terms,), or (quantiles, terms) for a list."""
        return self._by_quantile(self._estimates().values[:, 1:])

    @property
    def intercept_(self) -> Any:
        """The intercept: one number, or one for each quantile of a list."""
        return self._by_quantile(self._estimates().values[:, 0])

    @property
    def coef_covariance_(self) -> Floats:
        """The slopes' covariance: (terms, terms), or (quantiles, terms, terms) for a list."""
        return self._by_quantile(self._estimates().slope_covariances)

    @property
    def standard_errors_(self) -> str:
        """How the standard errors were found, in words."""
        return self._estimates().method

    def predict(self, X: Any, site: str | None = None) -> Floats:
        """The fitted quantiles of new rows. They never cross.

        A row with an empty cell or an unseen level is warned of. A federated model gives it the
        quantiles given its other cells, and a model of one table gives it NaN.

        Parameters
        ----------
        X : DataFrame or array of shape (n_rows, n_columns)
            The explanatory columns, as a pandas or polars frame or an array.
        site : str, optional
            In a federated model, use this site's intercept and columns, and ignore any others.

        Returns
        -------
        array of shape (n_rows,) or (n_rows, n_quantiles)
            The second shape if `quantile` is a list.
        """
        fitted = self._fit_for(X, site).predict(X)
        return fitted if self._is_listed() else fitted[:, 0]

    def predict_band(
        self, X: Any, site: str | None = None, confidence_level: float = 0.95
    ) -> pd.DataFrame:
        """The fitted quantiles of new rows, with confidence limits for each.

        Parameters
        ----------
        X, site
            As in `predict`.
        confidence_level : float, default=0.95
            Of the limits.

        Returns
        -------
        DataFrame
            Columns row (its position in `X`), quantile, estimate, lower and upper.
        """
        return self._fit_for(X, site).band(X, confidence_level)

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
        table.attrs["notes"] = self.notes_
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
    def _estimates(self) -> Fit:
        """The coefficients, or a refusal if they are not fitted or not identified."""

    @abstractmethod
    def _title(self) -> str: ...

    @abstractmethod
    def _is_listed(self) -> bool:
        """Whether arrays have a leading axis over quantiles."""

    @abstractmethod
    def _fit_for(self, X: Any, site: str | None) -> Fit:
        """The fit with which to predict these rows."""

    def _by_quantile(self, values: Floats) -> Any:
        return values if self._is_listed() else values[0]

    def _blocks(self) -> Iterator[Block]:
        yield Heading(self._title())
        with suppress(NotIdentifiedError):
            estimates = self._estimates()
            yield coefficient_grid(estimates.table(0.95), 0.95)
            yield Text(f"Standard errors: {estimates.method}.")
        yield from map(Text, self.notes_)

    def __str__(self) -> str:
        try:
            return to_text(self._blocks())
        except NotFittedError:
            return repr(self)

    def _repr_html_inner(self) -> str:
        try:
            return to_notebook(self._blocks())
        except NotFittedError:
            return str(super()._repr_html_inner())

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": self._repr_html_inner()}
