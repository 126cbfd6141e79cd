"""Exact quantile regression on one table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from fedquantile.arrays import Floats
from fedquantile.errors import InputError, quoted
from fedquantile.estimator import require_step
from fedquantile.files import FilePath
from fedquantile.notes import Note, warn_of
from fedquantile.quantile import coefficients as tables
from fedquantile.quantile.base import QuantileEstimator
from fedquantile.quantile.censored import one_table as censored
from fedquantile.quantile.complete_cases import CompleteCases, complete_cases
from fedquantile.quantile.fit import Fit, notes_of
from fedquantile.quantile.inference import (
    BOOTSTRAP_DRAWS,
    ErrorMethod,
    Inference,
    fit_with_covariance,
    has_thin_tail,
)
from fedquantile.quantile.small_samples import (
    allowing_for_few_groups,
    allowing_for_ties,
    rare_terms,
    without_unsupported,
)
from fedquantile.quantile.solver.certificate import check_loss
from fedquantile.study.column import as_probabilities
from fedquantile.study.plan import main_effects
from fedquantile.study.study import Study, as_study
from fedquantile.tables.arguments import as_outcome, as_weights
from fedquantile.tables.design import Design
from fedquantile.tables.models import (
    FormulaTerms,
    column_names,
    estimator_formula,
    formula_rows,
    with_outcome,
)

_METHODS = {
    "auto": "ker (Powell's kernel sandwich)",
    "ker": "ker (Powell's kernel sandwich)",
    "iid": "iid (one density for all rows)",
    "nid": "nid (Hendricks and Koenker's sandwich)",
    "bootstrap": f"bootstrap ({BOOTSTRAP_DRAWS} draws of exponential weights)",
}


class QuantileRegressor(RegressorMixin, QuantileEstimator):
    """Linear quantile regression on one table: exact, unpenalised, and with standard errors.

    Printing the fitted model shows its table.

    Parameters
    ----------
    quantile : float or list of float, default=0.5
        The quantiles to fit.
    formula : str, optional
        The terms, such as `"arm * sex + log(dose)"`; by default every column. A left side such as
        `"log(y) ~"` transforms the outcome, and predictions undo that. One such as `"post - pre ~"`
        is computed from the columns of `X`, and `y` is the first of them.
    standard_errors : "auto", "ker", "nid", "iid" or "bootstrap", default="auto"
        Powell's sandwich or Hendricks and Koenker's, which allow for unequal noise, or one density
        for all rows, each as in R's `quantreg`. "auto" is "ker", corrected where few rows lie
        beyond the quantile. All but "iid" allow for weights and groups.
    random_state : int or None, default=0
        Seeds the bootstrap.
    study : Study or path, optional
        Gives the columns with their levels, codes and ranges, and names the weight, id, cluster
        and event. The standard errors take no credit for a survey's strata. `quantile` and
        `formula` say what to fit.

    Attributes
    ----------
    terms_ : tuple of str
        The slopes' names.
    coef_ : array of shape (n_terms,) or (n_quantiles, n_terms)
        The slopes. Arrays have a leading axis over quantiles only if `quantile` is a list.
    intercept_ : float or array of shape (n_quantiles,)
        The intercept.
    coef_covariance_ : array of shape (n_terms, n_terms) or (n_quantiles, n_terms, n_terms)
        The slopes' covariance.
    standard_errors_ : str
        How it was estimated, in words.
    loss_ : float or array of shape (n_quantiles,)
        The mean check loss; NaN with censored times.
    optimality_gap_ : float or array of shape (n_quantiles,)
        The certified share of the loss that any other fit could save.
    n_rows_, n_left_out_ : int
        The rows that were used, and those that were not.
    n_events_ : int or None
        The events among them, if any time is censored.
    n_features_in_, feature_names_in_ : int, array of str
        The columns of `X`, as in scikit-learn.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = pd.DataFrame({"dose": rng.random(500), "arm": rng.choice(["a", "b"], 500)})
    >>> model = QuantileRegressor(quantile=[0.1, 0.9]).fit(X, X.dose + rng.normal(size=500))
    >>> model.terms_, model.coef_.shape, model.predict(X).shape
    (('dose', 'arm[b]'), (2, 2), (500, 2))
    """

    def __init__(
        self,
        quantile: float | Sequence[float] = 0.5,
        *,
        formula: str | None = None,
        standard_errors: ErrorMethod = "auto",
        random_state: int | None = 0,
        study: Study | FilePath | None = None,
    ) -> None:
        self.quantile = quantile
        self.formula = formula
        self.standard_errors = standard_errors
        self.random_state = random_state
        self.study = study

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, groups: Any = None, event: Any = None
    ) -> Self:
        """Fit each quantile.

        Rows with an empty cell, no outcome or zero weight are left out, with a warning.

        Parameters
        ----------
        X : DataFrame or array of shape (n_rows, n_columns)
            The explanatory columns, as a pandas or polars frame or an array.
        y : array-like of shape (n_rows,)
            The outcome.
        sample_weight : array-like of shape (n_rows,), optional
            Sampling weights, whose scale does not matter.
        groups : array-like of shape (n_rows,), optional
            Labels of clusters, such as one patient's rows. They change the standard errors alone.
            False says that all rows are independent.
        event : array-like of shape (n_rows,), optional
            If `y` is a time to an event: 1 where it was observed, and 0 where it is censored. A
            quantile that the follow-up does not reach is refused. False says that none is censored.

        Returns
        -------
        self
            The estimator.
        """
        quantiles = as_probabilities(self.quantile, "quantile")
        if not isinstance(self.standard_errors, str) or self.standard_errors not in _METHODS:
            raise InputError(
                f"standard_errors must be one of {quoted(_METHODS)}; got {self.standard_errors!r}."
            )
        seed = self.random_state
        if seed is not None and not (isinstance(seed, int | np.integer) and seed >= 0):
            raise InputError(f"random_state must be a whole number from 0, or None; got {seed!r}.")
        study = self._study = as_study(self.study)
        formula = None
        if self.formula is not None:
            formula = estimator_formula(self.formula, study, column_names(X))
        if study and (study.missing == "impute" or (study.models and formula is None)):
            raise InputError(
                "A fit on one table imputes nothing and takes no plan. Give formula= and a study "
                'without missing = "impute", or use FederatedQuantileRegressor.'
            )
        rows = complete_cases(X, y, sample_weight, groups, formula, event, study)
        if rows.event is not None and rows.event.all():
            rows = rows._replace(event=None)
        if rows.event is not None and self.standard_errors not in ("auto", "ker"):
            raise InputError(
                "Censored times have standard errors of their own. Leave out standard_errors=."
            )
        weighted = rows.matrix.weights is not None
        if self.standard_errors == "iid" and (weighted or rows.groups is not None):
            raise InputError(
                "standard_errors='iid' does not hold with sampling weights or groups. Use 'ker'."
            )
        if rows.groups is not None and not rows.groups.any():
            raise InputError("All rows are in one group, which leaves no standard errors.")
        names = Design(rows.columns, reference=True).terms
        if tables.INTERCEPT in names:
            raise InputError("A column is named 'Intercept', as the model's own is. Rename it.")
        fit = _fitted(rows, quantiles, self.standard_errors, seed, names)
        self._store(rows, fit, quantiles, names)
        if hasattr(X, "columns") and all(isinstance(name, str) for name in list(X.columns)):
            self.feature_names_in_ = np.array(rows.given, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        notes = [Note(text, "DataWarning") for text in _left_out(rows, study)]
        notes += notes_of(self._fit)
        if self.standard_errors in ("ker", "nid", "iid"):
            notes += [
                Note(
                    f"Few rows lie beyond quantile {tau}, and standard_errors="
                    f"{self.standard_errors!r} assumes many. The default does not.",
                    "InferenceWarning",
                )
                for tau in quantiles
                if has_thin_tail(rows.matrix.n_rows, rows.matrix.size, tau)
            ]
        self.notes_ = tuple(note.text for note in notes)
        warn_of(notes)
        return self

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of a constant's check loss that the model saves, averaged over quantiles.

        This is Koenker and Machado's R¹: R² would reward the mean, and so punish a good tail fit.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        float
            At most 1; higher is better.
        """
        fitted = self.predict(X)
        if self.n_events_ is not None:
            raise InputError("The check loss of censored times is not known, so there is no score.")
        outcome, weights = as_outcome(y, len(fitted)), as_weights(sample_weight, len(fitted))
        formula = self._fit.formula.formula
        if formula.outcome and formula.outcome.arithmetic:
            outcome = with_outcome(formula_rows(X, y, formula, self._study), formula).y
        residuals = outcome - fitted.reshape(len(outcome), -1).T
        if unscored := np.count_nonzero(np.isnan(residuals[0])):
            raise InputError(f"{unscored} rows have no outcome or no prediction. Leave them out.")
        shares = []
        for tau, errors in zip(self._fit.quantiles, residuals, strict=True):
            constant = np.quantile(outcome, tau, method="inverted_cdf", weights=weights)
            loss, base = (check_loss(r * weights, tau) for r in (errors, outcome - constant))
            shares.append(1 - loss / base if base else float(loss == 0))
        return float(np.mean(shares))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _estimates(self) -> Fit:
        require_step(self, "_fit", "fit(X, y)")
        return self._fit

    def _is_listed(self) -> bool:
        return self._listed

    def _fit_for(self, X: Any, site: str | None) -> Fit:
        fit = self._estimates()
        if site is not None:
            raise InputError("A fit on one table has no sites. Leave out site=.")
        shape: Any = (
            () if hasattr(X, "columns") or hasattr(X, "toarray") else np.shape(np.asarray(X))
        )
        if len(shape) == 2 and shape[1] != self.n_features_in_:
            raise InputError(
                f"X has {shape[1]} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input. Pass a frame to match by name."
            )
        return fit

    def _title(self) -> str:
        fit = self._estimates()
        events = "" if fit.events is None else f" with {fit.events:,} events"
        return f"Quantile regression on {fit.rows:,} rows{events}"

    def _store(
        self,
        rows: CompleteCases,
        fit: Inference,
        quantiles: Sequence[float],
        names: tuple[str, ...],
    ) -> None:
        matrix, solution = rows.matrix, fit.solution
        method, df = _METHODS[self.standard_errors], matrix.n_rows - matrix.size
        self.n_events_ = None if rows.event is None else int(rows.event.sum())
        if rows.event is not None:
            method = censored.METHOD
        elif np.isfinite(fit.df).any() and rows.groups is None:
            method += ", corrected in thin tails"
        if fit.tied:
            method += ", allowing for ties"
        if matrix.weights is not None:
            method += ", with sampling weights"
        if rows.groups is not None:
            method += f", clustered in {rows.groups.max() + 1:,} groups"
        df = np.minimum(fit.df, max(df, 1))
        columns = (column.name for column in rows.columns)
        self._fit = Fit(
            quantiles=quantiles,
            terms=(tables.INTERCEPT, *names),
            values=fit.values,
            covariance=fit.covariance,
            method=method,
            df=df,
            formula=rows.formula or FormulaTerms(main_effects(columns), rows.columns),
            extents=rows.extents,
            study=self._study,
            rows=rows.counts.used,
            events=self.n_events_,
            given=rows.given,
        )
        self._listed = np.ndim(self.quantile) > 0
        self.loss_ = self._by_quantile(solution.loss)
        self.optimality_gap_ = self._by_quantile(
            np.array([one.gap for one in solution.certificates])
        )
        self.n_rows_, self.n_left_out_ = rows.counts.used, rows.counts.left_out
        self.n_features_in_ = len(rows.given)


def _left_out(rows: CompleteCases, study: Study | None) -> Iterator[str]:
    columns = rows.formula.columns if rows.formula else rows.columns
    listed = [column.name for column in study.columns] if study else rows.given
    wanted = rows.formula.formula.columns if rows.formula else listed
    if len(columns) < len(wanted):
        held = {column.name for column in columns}
        yield f"Empty in every row, and left out: {quoted(n for n in wanted if n not in held)}."
    if single := [column.name for column in columns if len(column.levels) == 1]:
        yield f"Only one level occurs in {quoted(single)}, which leaves nothing to estimate."
    if left_out := rows.counts.left_out:
        total = left_out + rows.counts.used
        yield f"{left_out:,} of {total:,} rows are left out ({rows.counts.reasons()})."


def _fitted(
    rows: CompleteCases,
    quantiles: Sequence[float],
    method: ErrorMethod,
    seed: int | None,
    names: Sequence[str],
) -> Inference:
    matrix, groups, event = rows.matrix, rows.groups, rows.event

    def fitted(y: Floats) -> Inference:
        if event is None:
            return fit_with_covariance(matrix, y, quantiles, method, groups, seed)
        return censored.censored_fit(matrix, y, event, quantiles, groups, names)

    auto = method == "auto"
    fit = allowing_for_ties(fitted, matrix, rows.y, event) if auto else fitted(rows.y)
    rare = fit.unsupported | rare_terms(matrix, np.array(quantiles))
    fit = replace(fit, unsupported=rare & auto)
    if groups is not None:
        fit = allowing_for_few_groups(fit, matrix, groups)
    return without_unsupported(fit)
