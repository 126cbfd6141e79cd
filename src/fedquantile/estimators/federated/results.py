"""What a combined model offers: coefficients, tests, diagnostics and predictions."""

import html
from collections.abc import Iterable
from typing import Any

import pandas as pd
from sklearn.base import BaseEstimator

from fedquantile.arrays import Floats
from fedquantile.errors import NotIdentifiedError, printable
from fedquantile.estimators import coef_table as coefficients
from fedquantile.estimators.federated import tables
from fedquantile.estimators.federated.predict import predict
from fedquantile.estimators.federated.state import State
from fedquantile.estimators.steps import require_step
from fedquantile.exchange import codec
from fedquantile.files import FilePath


class CombinedModel(BaseEstimator):
    """The fitted side of `FederatedQuantileRegressor`."""

    _state: State

    @property
    def coef_(self) -> Floats:
        """The slopes, ordered as `terms_`: (terms,), or (quantiles, terms) for a list."""
        return self._by_quantile(self._estimates().values[:, 1:])

    @property
    def intercept_(self) -> Any:
        """The mean intercept, weighted by rows, of the sites that hold all columns."""
        return self._by_quantile(self._estimates().values[:, 0])

    @property
    def coef_covariance_(self) -> Floats:
        """The slopes' covariance: (terms, terms), or (quantiles, terms, terms) for a list."""
        return self._by_quantile(self._estimates().slope_covariances)

    @property
    def site_intercepts_(self) -> dict[str, Any]:
        """Each site's intercept, to go with its slopes in `site_slopes()`."""
        sites = self._fitted().result.sites
        return {site.name: self._by_quantile(site.intercept) for site in sites}

    @property
    def terms_(self) -> tuple[str, ...]:
        """The slopes' names. A term that is constant within every site has no slope."""
        return self._fitted().result.terms

    @property
    def quantiles_(self) -> tuple[float, ...]:
        """The fitted quantiles."""
        return tuple(self._fitted().result.quantiles.tolist())

    @property
    def sites_(self) -> tuple[str, ...]:
        """The sites that took part, sorted."""
        return tuple(site.name for site in self._fitted().result.sites)

    @property
    def sites_left_out_(self) -> dict[str, str]:
        """The sites that took no part, each with the reason."""
        return dict(self._fitted().left_out)

    @property
    def identified_(self) -> bool:
        """Whether the coefficients on all columns exist. If not, asking for them says why."""
        return self._fitted().result.refusal is None

    @property
    def standard_errors_(self) -> str:
        """How the standard errors were found."""
        return self._fitted().result.errors

    @property
    def notes_(self) -> tuple[str, ...]:
        """The assumptions behind the result, and every warning raised in reaching it."""
        return tuple(note.text for note in self._fitted().notes)

    def predict(self, X: Any, site: str | None = None) -> Floats:
        """The fitted quantiles: (rows,), or (rows, quantiles) for a list. They never cross.

        With `site`, that site's intercept and columns are used, and other columns are ignored.
        An empty cell or unseen level is set to its linear prediction, with a warning.
        """
        state = self._fitted()
        fitted = predict(state.result, X, site)
        return fitted if state.listed else fitted[:, 0]

    def coef_table(self, confidence_level: float = 0.95) -> pd.DataFrame:
        """Columns quantile, term, estimate, std_error, lower, upper and p_value.

        The frame's `attrs` hold the method, as "standard_errors", and the "notes".
        """
        table = coefficients.coef_table(self._estimates(), confidence_level)
        table.attrs["notes"] = self.notes_
        return table

    def wald_test(self, hypotheses: Any, value: Any = 0.0) -> pd.DataFrame:
        """Joint tests of linear hypotheses, as in `QuantileRegressor.wald_test`."""
        return coefficients.wald_test(self._estimates(), hypotheses, value)

    def equal_slopes_test(self, terms: str | Iterable[str] | None = None) -> pd.DataFrame:
        """Tests of equal slopes at all quantiles, as in `QuantileRegressor.equal_slopes_test`."""
        return coefficients.equal_slopes_test(self._estimates(), terms)

    def site_table(self) -> pd.DataFrame:
        """Each site's rows, rows left_out and reasons, columns, numbers released, and checksum."""
        return tables.site_table(self._fitted())

    def column_map(self) -> pd.DataFrame:
        """Sites by columns. A cell is "held", "constant", "absent", "sparse" or "withheld"."""
        return tables.column_map(self._fitted())

    def site_slopes(self) -> pd.DataFrame:
        """For each site, quantile and term that it holds, its slope from all sites and alone.

        `estimate` and `std_error` are the combined model's, projected on the site's columns.
        `own_estimate` and `own_std_error` are NaN where the site alone cannot estimate the term.
        Only where `all_columns` is true is the slope adjusted for every column, as `coef_` is.
        """
        return tables.site_slopes(self._fitted().result)

    def lack_of_fit(self, *, by_site: bool = False) -> pd.DataFrame:
        """The test that all sites share one set of slopes: quantile, statistic, df and p_value.

        The p-value is NaN if the sites leave nothing to test. `by_site` gives each site's
        statistic, number of slopes, share, and expected_share.
        """
        result = self._fitted().result
        return tables.misfit_shares(result) if by_site else tables.lack_of_fit(result)

    def between_site_spread(self) -> pd.DataFrame:
        """With `random_effects=True`, each slope's standard deviation over sites."""
        self._estimates()
        return tables.between_site_spread(self._fitted().result)

    def moment_check(self) -> pd.DataFrame:
        """Each site's terms against the joined covariance, which stands in for missing columns.

        Columns: site, term, mean, spread, mean_shift (in spreads), spread_ratio, correlation_gap
        (the largest with any other term), and whether the spread or a correlation is unusual.
        """
        return tables.moment_check(self._fitted().result)

    def leave_one_site_out(self) -> pd.DataFrame:
        """Each slope without each site's fit; the weights and the columns' covariance stay.

        Columns: site, quantile, term, estimate, shift, shift_in_errors, and identified, which is
        false (and the others NaN) where the remaining sites do not determine the slopes.
        """
        self._estimates()
        return tables.leave_one_site_out(self._fitted().result)

    def save(self, path: FilePath) -> None:
        """Write the results as JSON; `fedquantile.load` reads them."""
        codec.save(self._fitted(), path)

    def __str__(self) -> str:
        if not self.__sklearn_is_fitted__():
            return repr(self)
        if not self.identified_:
            return "\n".join(map(printable, [self._title(), "", *self.notes_]))
        return coefficients.as_text(self._estimates(), self._title(), self.notes_)

    def _repr_html_inner(self) -> str:
        if not self.__sklearn_is_fitted__():
            return str(super()._repr_html_inner())
        if not self.identified_:
            return f'<pre style="white-space: pre-wrap">{html.escape(str(self))}</pre>'
        return coefficients.as_html(self._estimates(), self._title(), self.notes_)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/html": self._repr_html_inner(), "text/plain": str(self)}

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_state")

    def _title(self) -> str:
        state = self._fitted()
        rows = sum(release.rows.used for release in state.releases)
        rounds = "one round" if state.rounds == 1 else f"{state.method}, {state.rounds} rounds"
        return f"Federated quantile regression ({rounds}): {len(self.sites_)} sites, {rows:,} rows"

    def _fitted(self) -> State:
        require_step(self, "_state", "combine(summaries) or fit(X, y, sites=)")
        return self._state

    def _estimates(self) -> coefficients.Estimates:
        result = self._fitted().result
        if result.refusal is not None:
            raise NotIdentifiedError(result.refusal)
        return tables.estimates(result)

    def _by_quantile(self, values: Floats) -> Any:
        return values.copy() if self._fitted().listed else values[0].copy()
