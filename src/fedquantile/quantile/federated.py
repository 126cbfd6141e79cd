"""Quantile regression from one summary of each site, whose columns may differ."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import pandas as pd

from fedquantile.disclosure.collect import SummaryLike
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.policy import Policy, as_policy
from fedquantile.disclosure.site import Log, Site
from fedquantile.errors import InputError, quoted
from fedquantile.files import FilePath
from fedquantile.notes import shareable, warn_of
from fedquantile.quantile.combination import fit_summaries
from fedquantile.quantile.combined import CombinedModel
from fedquantile.quantile.model import ModelState, PlanState, RoundsMethod
from fedquantile.quantile.settings import ModelSettings
from fedquantile.quantile.site_fit import coefficient_parts
from fedquantile.quantile.totals.exchanges import rehearsed
from fedquantile.study.plan import require_columns
from fedquantile.study.study import Missing, Study, as_study
from fedquantile.tables.arguments import rows_by_site
from fedquantile.tables.models import column_names, estimator_formula, formula_rows
from fedquantile.tables.rows import Rows, make_rows
from fedquantile.tables.sites import refusal_notes, summarize_sites


class FederatedQuantileRegressor(CombinedModel):
    """Common slopes and an intercept for each site, from summaries in place of rows.

    Each site calls `summarize`, and anyone calls `combine`; `fit` does both on one machine.

    Parameters
    ----------
    quantile : float or list of float, optional
        By default the study's, else 0.1, 0.5 and 0.9.
    formula : str, optional
        The terms, such as `"arm * sex + log(dose)"`; by default every column. A left side such as
        `"log(y) ~"` transforms the outcome, and predictions undo that. One such as `"post - pre ~"`
        is computed from the columns of `X`, and `y` is the first of them.
    method : "auto", "one-shot", "iterative" or "exact", default="auto"
        "one-shot" uses the summaries alone. "iterative" goes on to the pooled fit by sealed totals,
        and "auto" does so where one round leaves people out or is in doubt. "exact" is the same
        without noise, and needs each site's consent.
    rounds : int, default=8
        The most exchanges, the summaries included.
    site_intercepts : bool, optional
        Whether each site has its own intercept. By default it has, unless times are censored.
        Without them, a column of the site itself has a slope, and errors are clustered by site.
    weights : "optimal", "rows", "identity" or dict, default="optimal"
        How the sites' slopes are weighted. A dict maps each site to a number, or to a matrix over
        its slopes.
    covariance : DataFrame, optional
        The terms' covariance within sites, if some pair of columns is held together nowhere.
    conditional_independence : bool, default=False
        Or declare each such pair unrelated, given the other columns.
    random_effects : bool, default=False
        Allow for slopes that differ between sites.
    missing : "auto", "impute" or "drop", default="auto"
        Whether a site imputes its empty cells, or drops those rows. "auto" follows
        the study, or else imputes unless at most 5% of the rows have an empty cell,
        or the site is too small for sound imputation.
    study : Study or path, optional
        The study that all sites share. If it has models, all are fitted: `self[name]` picks one.
    policy : Policy, path, "default" or "strict", default="default"
        The site's disclosure policy.
    n_jobs : int, optional
        The number of processes that `fit` uses; -1 for all cores.

    Attributes
    ----------
    terms_ : tuple of str
        The slopes' names.
    coef_ : array of shape (n_terms,) or (n_quantiles, n_terms)
        The slopes. Arrays have a leading axis over quantiles only if `quantile` is a list.
    intercept_ : float or array of shape (n_quantiles,)
        The mean intercept, weighted by rows, of the sites that hold all columns.
    coef_covariance_ : array of shape (n_terms, n_terms) or (n_quantiles, n_terms, n_terms)
        The slopes' covariance.
    standard_errors_ : str
        How it was estimated, in words.
    site_intercepts_ : dict
        Each site's intercept, to go with its slopes in `site_slopes()`.
    quantiles_ : tuple of float
        The fitted quantiles.
    sites_, sites_left_out_ : tuple of str, dict
        The sites that took part, and the others with the reason.
    n_rows_ : int
        The rows behind the model.
    models_ : tuple of str
        The names of the study's models that were fitted; empty if it has none.
    identified_ : bool
        Whether the coefficients on all columns exist.
    notes_ : tuple of str
        The assumptions behind the result, and every warning.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = pd.DataFrame(rng.normal(size=(600, 2)), columns=["age", "dose"])
    >>> y = X.age + 2 * X.dose + rng.normal(size=600)
    >>> model = FederatedQuantileRegressor(quantile=[0.25, 0.75])
    >>> north = model.summarize(X[:400], y[:400], site="north")
    >>> south = model.summarize(X[400:][["age"]], y[400:], site="south")
    >>> model.combine([north, south]).coef_.round().tolist()
    [[1.0, 2.0], [1.0, 2.0]]
    >>> model.predict(X[["age"]], site="south").shape
    (600, 2)
    """

    def __init__(
        self,
        quantile: float | Sequence[float] | None = None,
        *,
        formula: str | None = None,
        method: RoundsMethod = "auto",
        rounds: int = 8,
        site_intercepts: bool | None = None,
        weights: str | Mapping[str, Any] = "optimal",
        covariance: Any = None,
        conditional_independence: bool = False,
        random_effects: bool = False,
        missing: Missing = "auto",
        study: Study | FilePath | None = None,
        policy: Policy | FilePath | None = "default",
        n_jobs: int | None = None,
    ) -> None:
        self.quantile = quantile
        self.formula = formula
        self.method = method
        self.rounds = rounds
        self.site_intercepts = site_intercepts
        self.weights = weights
        self.covariance = covariance
        self.conditional_independence = conditional_independence
        self.random_effects = random_effects
        self.missing = missing
        self.study = study
        self.policy = policy
        self.n_jobs = n_jobs

    def summarize(
        self,
        X: Any,
        y: Any,
        *,
        site: str,
        sample_weight: Any = None,
        groups: Any = None,
        event: Any = None,
        log: Log = None,
    ) -> Summary:
        """At a site: its summary, under its policy. The estimator is left unchanged.

        Parameters
        ----------
        X, y, sample_weight, groups, event
            As in `fit`.
        site : str
            The site's name.
        log : path or True, optional
            The site's release log, or True for its usual one. The summary is then entered in it at
            once. Otherwise it is entered in the usual one when it is saved.

        Returns
        -------
        Summary
            All that leaves the site.
        """
        settings = self._settings(X)
        rows = _rows(
            X, y, settings, sample_weight=sample_weight, groups=groups, event=event, site=site
        )
        own = _site(rows, site, settings, rows.table.names)
        return own.summarize(**coefficient_parts(own), log=log)

    def combine(self, summaries: Iterable[SummaryLike]) -> Self:
        """Fit the model to the sites' summaries.

        Parameters
        ----------
        summaries : list of Summary or of paths
            One for each site.

        Returns
        -------
        self
            The estimator.
        """
        return self._fit(self._settings(), summaries)

    def fit(
        self,
        X: Any,
        y: Any,
        sites: Any = None,
        *,
        sample_weight: Any = None,
        groups: Any = None,
        event: Any = None,
    ) -> Self:
        """Rehearse the whole study on one machine: summaries, and any sealed totals.

        Nothing leaves, so the noise is from a fixed seed, and the same rows give the same result.

        Parameters
        ----------
        X : DataFrame or array of shape (n_rows, n_columns)
            The explanatory columns, as a pandas or polars frame or an array.
        y : array-like of shape (n_rows,)
            The outcome.
        sites : array-like of shape (n_rows,)
            Each row's site.
        sample_weight : array-like of shape (n_rows,), optional
            Sampling weights, whose scale does not matter. By default the study's weight column of
            `X`, if it names one.
        groups : array-like of shape (n_rows,), optional
            Labels of rows that belong together, such as one patient's. By default the study's id
            column of `X`, if it names one. False says that all rows are independent.
        event : array-like of shape (n_rows,), optional
            If `y` is a time to an event: 1 where it was observed, and 0 where it is censored. By
            default the study's event column of `X`, if it names one. False says that none is.

        Returns
        -------
        self
            The estimator.
        """
        settings = self._settings(X)
        rows = _rows(
            X, y, settings, sample_weight=sample_weight, groups=groups, event=event, sites=sites
        )
        if settings.parsed_formula is not None and settings.study is None:
            require_columns(settings.parsed_formula.columns, rows.table.given, "X")
        if not len(rows):
            raise InputError("X has no rows.")
        by_site = rows_by_site(sites, len(rows))
        results, left_out, notes = summarize_sites(
            _rehearse, rows, by_site, self.n_jobs, settings, rows.table.names
        )
        return self._fit(
            settings,
            [summary for summary, _ in results.values()],
            exchange=rehearsed({n: site for n, (_, site) in results.items()}, rows.table.columns),
            left_out=left_out,
            earlier=[*shareable(notes), *refusal_notes(left_out)],
            columns=rows.table.columns,
        )

    def __getitem__(self, name: str) -> "FederatedQuantileRegressor":
        """One of the study's models, by its name in `models_`, as a fitted estimator."""
        if not self.models_:
            raise InputError(f"There is one model, so none to pick as {name!r}. Use it as it is.")
        return restore_model(self._whole().only(name))

    __iter__ = None  # or Python would count through `__getitem__`

    def _settings(self, X: Any = None) -> ModelSettings:
        given = self.get_params(deep=False) | {"study": as_study(self.study)}
        del given["n_jobs"]
        settings = ModelSettings(**given | {"policy": as_policy(self.policy)})
        if X is None or not settings.is_open:
            return settings
        return replace(settings, dot=column_names(X))

    def _fit(self, settings: ModelSettings, summaries: Iterable[SummaryLike], **more: Any) -> Self:
        # If this fit fails, an earlier result must not pass for it.
        self.__dict__.pop("_state", None)
        self._state = fit_summaries(settings, summaries, **more)
        warn_of(self._state.notes)
        return self


def each_model(fitted: FederatedQuantileRegressor) -> list[FederatedQuantileRegressor]:
    """A plan's models, or the one model."""
    return [fitted[name] for name in fitted.models_] or [fitted]


def pick_model(fitted: Any, name: str | None) -> Any:
    """The model that a command's --model names, if the file has several."""
    names = getattr(fitted, "models_", ())
    if name is None and len(names) > 1:
        raise InputError(f"The file has the models {quoted(names, 50)}. Name one with --model.")
    if name is not None and not names:
        raise InputError("The file has no models to choose from. Leave out --model.")
    return fitted[names[0] if name is None else name] if names else fitted


def restore_model(whole: PlanState) -> FederatedQuantileRegressor:
    """The fitted estimator that has this state, with the settings that gave it."""
    state = whole.models[0]
    quantiles, given = state.result.quantiles.tolist(), state.site_weights
    model = FederatedQuantileRegressor(
        quantiles if state.listed else quantiles[0],
        formula=None if state.name else state.formula.text or None,
        method=state.method,
        rounds=state.most_rounds,
        site_intercepts=state.asked_site_intercepts,
        weights={site: one.as_given() for site, one in given.items()} if given else state.weights,
        conditional_independence=state.conditional_independence,
        random_effects=state.result.between_sites is not None,
        missing=state.missing,
        study=state.study,
        policy=state.policy,
    )
    if not whole.is_single and all(map(_has_planned_quantiles, whole.models)):
        model.quantile = None
    if state.given_covariance:
        terms = list(state.result.terms)
        model.covariance = pd.DataFrame(state.result.column_covariance, terms, terms)
    model._state = whole
    return model


def _has_planned_quantiles(state: ModelState) -> bool:
    if state.family != "quantile":
        return True
    planned = {one.name: [*one.quantiles] for one in state.study.plan} if state.study else None
    return planned is None or (
        state.listed and planned[state.name] == state.result.quantiles.tolist()
    )


def _rows(X: Any, y: Any, settings: ModelSettings, **more: Any) -> Rows:
    if settings.formula is None or isinstance(X, Rows):
        return make_rows(X, y, study=settings.study, **more)
    formula = estimator_formula(settings.formula, settings.study, settings.dot)
    return formula_rows(X, y, formula, settings.study, **more)


def _site(
    rows: Rows,
    name: str,
    settings: ModelSettings,
    columns: Sequence[str],
    rehearsal: int | None = None,
) -> Site:
    if formula := settings.parsed_formula:
        rows = replace(rows, table=rows.table.select(formula.columns))
    return Site(
        rows,
        site=name,
        policy=settings.policy,
        missing=settings.missing,
        plan=settings.plan(columns),
        rehearsal=rehearsal,
    )


def _rehearse(
    rows: Rows, name: str, settings: ModelSettings, columns: Sequence[str]
) -> tuple[Summary, Site]:
    site = _site(rows, name, settings, columns, rehearsal=0)
    return site.summarize(**coefficient_parts(site)), site
