"""What a combined model offers: coefficients, tests, diagnostics and predictions."""

from copy import copy
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats
from fedquantile.disclosure import codec
from fedquantile.errors import DataWarning, InputError, NotIdentifiedError, quoted
from fedquantile.estimator import require_step
from fedquantile.files import FilePath
from fedquantile.notes import warn
from fedquantile.quantile import diagnostics as tables
from fedquantile.quantile.base import QuantileEstimator
from fedquantile.quantile.diagnostics import heterogeneity
from fedquantile.quantile.fit import Fit
from fedquantile.quantile.model import ModelState, PlanState
from fedquantile.study.column import as_probability
from fedquantile.tables.checks.identifiers import refuse_other_order
from fedquantile.tables.models import new_outcomes


class CombinedModel(QuantileEstimator):
    """The fitted side of `FederatedQuantileRegressor`."""

    _state: PlanState

    @property
    def models_(self) -> tuple[str, ...]:
        """The names of the study's models that were fitted; empty if it has none."""
        return tuple(model.name for model in self._whole().models if model.name)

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
        return tuple(release.site for release in self._whole().releases)

    @property
    def n_rows_(self) -> int:
        """The rows behind the model; after one round, the sum of the sites' rounded counts."""
        return self._fitted().rows.used

    @property
    def sites_left_out_(self) -> dict[str, str]:
        """The sites that took no part, each with the reason."""
        return dict(self._whole().left_out)

    @property
    def identified_(self) -> bool:
        """Whether the coefficients on all columns exist. If not, asking for them says why."""
        return all(model.result.refusal is None for model in self._whole().models)

    @property
    def standard_errors_(self) -> str:
        """How the standard errors were found."""
        return self._fitted().result.errors

    @property
    def notes_(self) -> tuple[str, ...]:  # type: ignore[override]
        """The assumptions behind the result, and every warning raised in reaching it."""
        return tuple(note.text for note in self._whole().notes)

    def coef_table(self, confidence_level: float = 0.95) -> pd.DataFrame:
        """The coefficients with their standard errors, intervals and p-values.

        Parameters
        ----------
        confidence_level : float, default=0.95
            Of the intervals.

        Returns
        -------
        DataFrame
            Columns model (if the study has models), quantile, term, estimate, std_error, lower,
            upper and p_value. Its `attrs` hold the method, as "standard_errors", and the "notes".
        """
        table = tables.coefficients_by_model(self._whole().models, confidence_level)
        table.attrs["notes"] = self.notes_
        return table.drop(columns="model") if not self.models_ else table

    def predict_cdf(self, X: Any, y: Any, site: str | None = None) -> Floats:
        """Each person's centile: the share of people like them whose outcome is no greater.

        Parameters
        ----------
        X : DataFrame or array of shape (n_rows, n_columns)
            The explanatory columns.
        y : array-like of shape (n_rows,)
            The outcome, before any transform. For a left side such as `post - pre`, it is that
            difference, or one of those columns if `X` has the others.
        site : str, optional
            Compare with this site's people. By default it is with those of all sites together.

        Returns
        -------
        array of shape (n_rows,)
            From 0 to 1; NaN where `y` is missing. Beyond the outermost quantiles it is
            extrapolated.
        """
        refuse_other_order(X, y=y)
        fit, state = self._fit_for(X, site).for_everyone(), self._fitted()
        return fit.cdf(X, new_outcomes(state.left_side, state.outcome_columns, X, y))

    def site_table(self) -> pd.DataFrame:
        """What each site gave.

        Returns
        -------
        DataFrame
            Each site's rounded rows (missing if it is too small to give them), rows left_out and
            reasons, rows with an imputed cell, columns, numbers released, and checksum.
        """
        return tables.site_table(self._whole())

    def column_map(self) -> pd.DataFrame:
        """Which site holds which column.

        Returns
        -------
        DataFrame
            Sites by columns. A cell is "held", "constant", "absent", "sparse" or "withheld".
        """
        return tables.column_map(self._fitted())

    def site_slopes(self) -> pd.DataFrame:
        """For each site, quantile and term that it holds, its slope from all sites and alone.

        Returns
        -------
        DataFrame
            `estimate` and `std_error` are the combined model's, projected on the site's columns.
            `own_estimate` and `own_std_error` are NaN where the site alone cannot estimate the
            term. Only where `all_columns` is true is the slope adjusted for every column, as
            `coef_` is.
        """
        return tables.site_slopes(self._fitted().result)

    def lack_of_fit(self, *, by_site: bool = False) -> pd.DataFrame:
        """The test that all sites share one set of slopes.

        Parameters
        ----------
        by_site : bool, default=False
            Give each site's statistic, number of slopes, share and expected_share instead. A site's
            share is in proportion to how far the statistic would fall without it.

        Returns
        -------
        DataFrame
            Columns quantile, statistic, df and p_value, which is NaN if the sites leave nothing to
            test.
        """
        result = self._fitted().result
        return tables.misfit_shares(result) if by_site else tables.lack_of_fit(result)

    def heterogeneity(self, confidence_level: float = 0.95) -> pd.DataFrame:
        """How each slope differs between sites: a random-effects meta-analysis of their own fits.

        Parameters
        ----------
        confidence_level : float, default=0.95
            Of the interval for a new site.

        Returns
        -------
        DataFrame
            For each quantile and term: the number of `sites` that estimate it; the `mean` slope
            over sites and its `std_error`; the slopes' standard deviation over sites, `spread`;
            `i_squared`, from 0 to 1; the `p_value` of Cochran's test; and `new_site_lower` and
            `new_site_upper`, between which a new site's slope is expected. The interval needs
            three sites and the rest two, and is NaN otherwise.
        """
        self._estimates()
        level = as_probability(confidence_level, "confidence_level")
        return heterogeneity(self._fitted().result, level)

    def between_site_spread(self) -> pd.DataFrame:
        """With `random_effects=True`, each slope's standard deviation over sites.

        Returns
        -------
        DataFrame
            Columns quantile, term and spread.
        """
        self._estimates()
        return tables.between_site_spread(self._fitted().result)

    def moment_check(self) -> pd.DataFrame:
        """Each site's terms against the joined covariance, which stands in for missing columns.

        Returns
        -------
        DataFrame
            Columns site, term, mean, spread, mean_shift (in spreads), spread_ratio, correlation_gap
            (the largest with any other term), and whether the spread or a correlation is unusual.
        """
        return tables.moment_check(self._fitted().result)

    def leave_one_site_out(self) -> pd.DataFrame:
        """Each slope without each site's fit; the weights and the columns' covariance stay.

        Returns
        -------
        DataFrame
            Columns site, quantile, term, estimate, shift, shift_in_errors, and identified, which is
            false (and the others NaN) where the remaining sites do not determine the slopes.
        """
        self._estimates()
        return tables.leave_one_site_out(self._fitted().result)

    def save(self, path: FilePath) -> None:
        """Write the results as JSON; `fedquantile.load` reads them.

        Parameters
        ----------
        path : path
            The file.
        """
        codec.save(self._whole(), path)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_state")

    def _title(self) -> str:
        state = self._fitted()
        rounds = "one round" if state.rounds == 1 else f"sealed totals, {state.rounds} exchanges"
        rounds += ", provisional" * state.provisional
        what = f"Model {state.name!r}" if state.name else "Federated quantile regression"
        return f"{what} ({rounds}): {state.rests_on}"

    def __str__(self) -> str:
        return "\n\n".join(map(str, each)) if (each := self._each()) else super().__str__()

    def _repr_html_inner(self) -> str:
        return "".join(one._repr_html_inner() for one in self._each()) or super()._repr_html_inner()

    def _each(self) -> list["CombinedModel"]:
        """The models each by itself, if there are several."""
        state, each = getattr(self, "_state", None), []
        for name in self.models_ if state and len(state.models) + len(state.refusals) > 1 else ():
            each.append(copy(self))
            each[-1]._state = self._state.only(name)
        return each

    def _fitted(self) -> ModelState:
        state = self._whole()
        if len(state.models) + len(state.refusals) > 1:
            raise InputError(
                f"The study has the models {quoted(self.models_, 50)}. Pick one, as in "
                f"model[{self.models_[0]!r}]."
            )
        return state.models[0]

    def _estimates(self) -> Fit:
        state = self._fitted()
        if state.result.refusal is not None:
            raise NotIdentifiedError(state.result.refusal)
        return state.fit

    def _is_listed(self) -> bool:
        return self._fitted().listed

    def _fit_for(self, X: Any, site: str | None) -> Fit:
        if site is None:
            return self._estimates()
        fit = self._fitted().fit_at(site)
        if np.isnan(fit.values[:, 0]).any():
            warn(
                DataWarning,
                f"Where the intercept of site {site!r} is not known, its quantiles are NaN.",
            )
        return fit

    def _whole(self) -> PlanState:
        require_step(self, "_state", "combine(summaries) or fit(X, y, sites=)")
        return self._state


def model_state(model: CombinedModel) -> ModelState:
    """All that one fitted model knows, for the report and the commands."""
    return model._fitted()


def whole_state(model: CombinedModel) -> PlanState:
    """The same of an estimator that may hold a plan's models."""
    return model._whole()
