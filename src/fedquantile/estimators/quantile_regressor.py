"""Exact quantile regression on one table."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin

from fedquantile.arrays import Floats
from fedquantile.errors import DataWarning, InferenceWarning, InputError, quoted
from fedquantile.estimators import coef_table as tables
from fedquantile.estimators.fitting_rows import FittingRows, fitting_rows
from fedquantile.estimators.steps import require_step
from fedquantile.quantile.density import effective_rows
from fedquantile.quantile.inference import Inference, Method, fit_with_covariance
from fedquantile.quantile.solver.certificate import check_loss
from fedquantile.schema.design import encode, term_slices, terms
from fedquantile.schema.names import column_key
from fedquantile.schema.study import as_probabilities
from fedquantile.schema.table import as_table
from fedquantile.schema.vectors import as_outcome, as_weights

_METHODS = {"ker": "ker (Powell's kernel sandwich)", "iid": "iid (one density for all rows)"}
_FEWEST_TAIL_ROWS = 10
_FEWEST_GROUPS = 20
_MOST_TIED_SHARE = 0.02


class QuantileRegressor(RegressorMixin, BaseEstimator):
    """Linear quantile regression: exact, unpenalised, and with standard errors.

    `quantile` is one number or a list. `standard_errors` is "ker" (Powell's sandwich, which
    allows for unequal noise, weights and groups) or "iid"; both are as in R's `quantreg`.

    After `fit`, with a leading axis over quantiles only if `quantile` is a list:
    `intercept_`; `coef_` (terms,), ordered as `terms_`; `coef_covariance_` (terms, terms);
    `loss_`, the mean check loss; `optimality_gap_`, the certified share of it that any other fit
    could save. Also `n_rows_`, `n_left_out_` and `standard_errors_`, the method in words.
    Printing the fitted model shows its table.

    >>> rng = np.random.default_rng(0)
    >>> X = pd.DataFrame({"dose": rng.random(500), "arm": rng.choice(["a", "b"], 500)})
    >>> model = QuantileRegressor(quantile=[0.1, 0.9]).fit(X, X.dose + rng.normal(size=500))
    >>> model.terms_, model.coef_.shape, model.predict(X).shape
    (('dose', 'arm[b]'), (2, 2), (500, 2))
    """

    def __init__(
        self, quantile: float | Sequence[float] = 0.5, *, standard_errors: Method = "ker"
    ) -> None:
        self.quantile = quantile
        self.standard_errors = standard_errors

    def fit(self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None) -> Self:
        """Fit to a frame or array (rows, columns) and an outcome (rows,).

        Rows with an empty cell, no outcome or zero weight are left out, with a warning.
        `sample_weight` holds sampling weights, whose scale does not matter. `groups` labels
        clusters, such as one patient's rows; it changes the standard errors alone.
        """
        quantiles = as_probabilities(self.quantile, "quantile")
        if not isinstance(self.standard_errors, str) or self.standard_errors not in _METHODS:
            raise InputError(
                f"standard_errors must be 'ker' or 'iid'; got {self.standard_errors!r}."
            )
        rows = fitting_rows(X, y, sample_weight, groups)
        weighted = rows.design.weights is not None
        if self.standard_errors == "iid" and (weighted or rows.groups is not None):
            raise InputError(
                "standard_errors='iid' does not hold with sampling weights or groups. Use 'ker'."
            )
        if rows.groups is not None and not rows.groups.any():
            raise InputError("All rows are in one group, which leaves no standard errors.")
        names = terms(rows.columns, reference=True)
        if tables.INTERCEPT in names:
            raise InputError("A column is named 'Intercept', as the model's own is. Rename it.")
        fit = fit_with_covariance(rows.design, rows.y, quantiles, self.standard_errors, rows.groups)
        self._store(rows, fit, quantiles, names)
        if hasattr(X, "columns") and all(isinstance(name, str) for name in list(X.columns)):
            self.feature_names_in_ = np.array(rows.given, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        left_out, doubts = list(_left_out(rows)), list(_doubts(rows, fit, self._estimates))
        self._notes = (*left_out, *doubts)
        for note in self._notes:
            warnings.warn(note, DataWarning if note in left_out else InferenceWarning, stacklevel=2)
        return self

    def predict(self, X: Any) -> Floats:
        """The fitted quantiles: (rows,), or (rows, quantiles) for a list.

        Where the planes cross, a row's values are sorted into the order of their quantiles. A row
        with an empty cell or an unseen level gets NaN, with a warning.
        """
        estimates = self._fitted()
        design = self._encoded(X)
        fitted = design @ estimates.values[:, 1:].T + estimates.values[:, 0]
        fitted[:, np.argsort(estimates.quantiles)] = np.sort(fitted, axis=1)
        result: Floats = fitted if self.coef_.ndim == 2 else fitted[:, 0]
        return result

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of a constant's check loss that the model saves, averaged over quantiles.

        This is Koenker and Machado's R¹: R² would reward the mean, and so punish a good tail fit.
        """
        fitted = self.predict(X)
        outcome, weights = as_outcome(y, len(fitted)), as_weights(sample_weight, len(fitted))
        residuals = outcome - fitted.reshape(len(outcome), -1).T
        if unscored := np.count_nonzero(np.isnan(residuals[0])):
            raise InputError(f"{unscored} rows have no outcome or no prediction. Leave them out.")
        shares, scale = [], 1.0 if weights is None else weights
        for tau, errors in zip(self._estimates.quantiles, residuals, strict=True):
            constant = np.quantile(outcome, tau, method="inverted_cdf", weights=weights)
            loss, base = (check_loss(r * scale, tau) for r in (errors, outcome - constant))
            shares.append(1 - loss / base if base else float(loss == 0))
        return float(np.mean(shares))

    def coef_table(self, confidence_level: float = 0.95) -> pd.DataFrame:
        """Columns quantile, term, estimate, std_error, lower, upper and p_value.

        The frame's `attrs["standard_errors"]` names the method.
        """
        return tables.coef_table(self._fitted(), confidence_level)

    def wald_test(self, hypotheses: Any, value: Any = 0.0) -> pd.DataFrame:
        """At each quantile, the joint F test that each hypothesis equals its `value`.

        A hypothesis is a term (`"age"`), a categorical column (all its terms), or a combination
        (`{"age": 1, "tenure": -1}`). Give one or a list. The columns are quantile, statistic, df,
        df_denominator and p_value.
        """
        return tables.wald_test(self._fitted(), hypotheses, value)

    def equal_slopes_test(self, terms: str | Iterable[str] | None = None) -> pd.DataFrame:
        """F tests that the slopes (of `terms`, or all) are the same at every fitted quantile.

        The first row tests them jointly, and the others one at a time.
        """
        return tables.equal_slopes_test(self._fitted(), terms)

    def __str__(self) -> str:
        if not hasattr(self, "_estimates"):
            return repr(self)
        return tables.as_text(self._estimates, self._title(), self._notes)

    def _repr_html_inner(self) -> str:
        if not hasattr(self, "_estimates"):
            return str(super()._repr_html_inner())
        return tables.as_html(self._estimates, self._title(), self._notes)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": str(self), "text/html": self._repr_html_inner()}

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _fitted(self) -> tables.Estimates:
        require_step(self, "_estimates", "fit(X, y)")
        return self._estimates

    def _title(self) -> str:
        return f"Quantile regression on {self.n_rows_:,} rows"

    def _store(
        self, rows: FittingRows, fit: Inference, quantiles: Sequence[float], names: tuple[str, ...]
    ) -> None:
        design, solution = rows.design, fit.solution
        method, df = _METHODS[self.standard_errors], design.n_rows - design.size
        if design.weights is not None:
            method += ", with sampling weights"
        if rows.groups is not None:
            method += f", clustered in {rows.groups.max() + 1:,} groups"
            df = min(df, int(rows.groups.max()))
        values = np.column_stack([solution.intercept, solution.coef])
        self._estimates = tables.Estimates(
            quantiles, (tables.INTERCEPT, *names), values, fit.covariance, method, max(df, 1)
        )
        self._columns, self._given = rows.columns, rows.given
        pick = slice(None) if np.ndim(self.quantile) else 0
        self.intercept_ = solution.intercept[pick]
        self.coef_ = solution.coef[pick]
        self.coef_covariance_ = self._estimates.slope_covariances[pick]
        self.loss_ = solution.loss[pick]
        self.optimality_gap_ = np.array([proof.gap for proof in solution.certificates])[pick]
        self.terms_ = names
        self.standard_errors_ = method
        self.n_rows_, self.n_left_out_ = rows.counts.used, rows.counts.left_out
        self.n_features_in_ = len(rows.given)

    def _encoded(self, X: Any) -> Floats:
        if not hasattr(X, "columns") and hasattr(X, "__array__"):
            X = np.asanyarray(X)
        if isinstance(X, np.ndarray | list) and len(shape := np.shape(X)) == 2:
            if shape[1] != self.n_features_in_:
                raise InputError(
                    f"X has {shape[1]} features, but {type(self).__name__} is expecting "
                    f"{self.n_features_in_} features as input. Pass a frame to match by name."
                )
            X = pd.DataFrame(X, columns=list(self._given), copy=False)
        table = as_table(X, like=self._columns)
        given = set(map(column_key, table.given))
        if absent := [c.name for c in self._columns if column_key(c.name) not in given]:
            raise InputError(
                f"X lacks the columns {quoted(absent)}, which the model was fitted on."
            )
        design = encode(table, self._columns, reference=True)
        unknown = np.isnan(design)
        if unknown.any():
            places = zip(self._columns, term_slices(self._columns, reference=True), strict=True)
            text = (
                f"{np.count_nonzero(unknown.any(axis=1))} rows have an empty cell or an unseen "
                f"level in {quoted(c.name for c, at in places if unknown[:, at].any())}, so their "
                "predictions are NaN."
            )
            warnings.warn(text, DataWarning, stacklevel=3)
        return design


def _left_out(rows: FittingRows) -> Iterator[str]:
    if len(rows.columns) < len(rows.given):
        held = {column.name for column in rows.columns}
        yield f"Empty in every row, and left out: {quoted(n for n in rows.given if n not in held)}."
    if single := [column.name for column in rows.columns if len(column.levels) == 1]:
        yield f"Only one level occurs in {quoted(single)}, which leaves nothing to estimate."
    if left_out := rows.counts.left_out:
        total = left_out + rows.counts.used
        yield f"{left_out:,} of {total:,} rows are left out ({rows.counts.reasons()})."


def _doubts(rows: FittingRows, fit: Inference, estimates: tables.Estimates) -> Iterator[str]:
    """Why the standard errors may not be trusted: the chief reason at each quantile."""
    design = rows.design
    n = design.n_rows if design.weights is None else effective_rows(design.weights)
    if rows.groups is not None and (count := rows.groups.max() + 1) < _FEWEST_GROUPS:
        yield f"With only {count} groups, clustered standard errors are often too small."
    needed = max(_FEWEST_TAIL_ROWS, design.size)
    undefined = np.isnan(estimates.std_errors[:, 0])
    for j, tau in enumerate(estimates.quantiles):
        tail = min(tau, 1 - tau)
        if n * tail < needed * (1 - 1e-9):
            yield (
                f"Too few rows for quantile {tau}: of {n:.0f}, about {n * tail:.2g} lie beyond it, "
                f"for {design.size} coefficients. The standard errors are "
                f"{'undefined (NaN)' if undefined[j] else 'unreliable'}. Use at least "
                f"{needed / tail:.0f} rows, fewer columns or a less extreme quantile."
            )
        elif undefined[j]:
            yield (
                f"At quantile {tau} the residuals are tied or all zero, so they have no density "
                "and the standard errors are undefined (NaN)."
            )
        elif fit.on_plane[j] > design.size + max(3, _MOST_TIED_SHARE * design.n_rows):
            yield (
                f"At quantile {tau}, {fit.on_plane[j]:,} rows are tied on the fitted plane. The "
                "fit is exact, but its standard errors need a continuous outcome: distrust them."
            )
        elif fit.unsupported[j].any():
            names = quoted(compress(estimates.terms, fit.unsupported[j]))
            yield (
                f"At quantile {tau}, too few rows near the fit inform {names}, whose standard "
                "errors are unreliable. Merge rare levels, or transform columns with far outliers."
            )
