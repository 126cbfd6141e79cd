"""Quantile regression from one summary of each site, whose columns may differ."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pandas as pd
from msgspec.structs import replace

from fedquantile.errors import InputError, NotIdentifiedError, PolicyError
from fedquantile.estimators.coef_table import INTERCEPT
from fedquantile.estimators.federated.doubts import notes_on
from fedquantile.estimators.federated.options import NAMED_WEIGHTS, given_covariance, given_weights
from fedquantile.estimators.federated.results import CombinedModel
from fedquantile.estimators.federated.rounds import refined
from fedquantile.estimators.federated.sites import SiteSettings, summarize_all
from fedquantile.estimators.federated.state import Method, Release, State
from fedquantile.estimators.notes import Note, recorded, warn_of
from fedquantile.exchange import codec
from fedquantile.exchange.collect import SummaryLike, collect
from fedquantile.exchange.policy import Policy, as_policy
from fedquantile.exchange.quantile_part import QuantilePart
from fedquantile.exchange.rounds import Federation, LocalFederation
from fedquantile.exchange.screen import SiteData, screen
from fedquantile.exchange.summary import Summary, summarize_site
from fedquantile.files import FilePath
from fedquantile.quantile.combine import Options, combine
from fedquantile.quantile.rounds_site import site_steps
from fedquantile.quantile.site_fit import quantile_part
from fedquantile.quantile.sites import align, occurring_columns
from fedquantile.schema.study import Study, as_probabilities, as_study
from fedquantile.schema.table import as_table

_DEFAULT_QUANTILES = (0.1, 0.5, 0.9)


class FederatedQuantileRegressor(CombinedModel):
    """Common slopes and an intercept for each site, from summaries in place of rows.

    Each site calls `summarize`, and anyone calls `combine`; `fit` does both on one machine.

    `quantile` is one number or a list; by default the study's, else 0.1, 0.5 and 0.9. Results have
    a leading axis over quantiles unless it is one number. `method` is "one-shot", or, for sites
    with the same columns, "iterative" or "exact", which reach the pooled fit in at most `rounds`.
    `weights` is "optimal", "rows", "identity", or a mapping from each site to a number or a matrix
    over its slopes. If some pair of columns is held together nowhere, give the terms' `covariance`
    within sites (a labelled frame), or declare `conditional_independence`. `random_effects` allows
    for slopes that differ between sites. `n_jobs` is the number of processes that `fit` uses.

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
        method: Method = "one-shot",
        rounds: int = 8,
        weights: str | Mapping[str, Any] = "optimal",
        covariance: Any = None,
        conditional_independence: bool = False,
        random_effects: bool = False,
        study: Study | FilePath | None = None,
        policy: Policy | FilePath = "default",
        n_jobs: int | None = None,
    ) -> None:
        self.quantile = quantile
        self.method = method
        self.rounds = rounds
        self.weights = weights
        self.covariance = covariance
        self.conditional_independence = conditional_independence
        self.random_effects = random_effects
        self.study = study
        self.policy = policy
        self.n_jobs = n_jobs

    def summarize(
        self, X: Any, y: Any, *, site: str, sample_weight: Any = None, groups: Any = None
    ) -> Summary:
        """At a site: all that leaves it, from its rows `X` (rows, columns) and `y` (rows,).

        `sample_weight` holds sampling weights, whose scale does not matter. `groups` labels
        clusters, such as one patient's rows. The estimator is left unchanged.
        """
        self._check_settings()
        study, policy = as_study(self.study), as_policy(self.policy)
        data = screen(
            X, y, site=site, study=study, policy=policy, sample_weight=sample_weight, groups=groups
        )
        return summarize_site(data, quantile=self._part(data))

    def combine(self, summaries: Iterable[SummaryLike]) -> Self:
        """Fit the model to summaries, or the paths of their files."""
        self._check_settings()
        if self.method != "one-shot":
            raise InputError(
                f"method={self.method!r} needs more rounds, which summaries cannot answer. "
                "Use fit(X, y, sites=) or a live study, or method='one-shot'."
            )
        self._combine(summaries)
        warn_of(self._state.notes)
        return self

    def fit(
        self, X: Any, y: Any, sites: Any = None, *, sample_weight: Any = None, groups: Any = None
    ) -> Self:
        """Summarize each site's rows and combine them. `sites` (rows,) names each row's site.

        A site that the policy refuses is left out with a warning, and is in `sites_left_out_`.
        """
        self._check_settings()
        study, rounds = as_study(self.study), self.method != "one-shot"
        table = as_table(X, study)
        settings = SiteSettings(self._quantiles(study), study, as_policy(self.policy), rounds)
        outcomes = summarize_all(
            table, y, sites, sample_weight, groups, settings=settings, n_jobs=self.n_jobs
        )
        left_out = {one.site: one.refusal for one in outcomes if one.refusal}
        if len(left_out) == len(outcomes):
            raise PolicyError(f"No site can take part. {outcomes[0].refusal}")
        summaries = [one.summary for one in outcomes if one.summary]
        notes = [note for one in outcomes for note in one.notes]
        self._combine(summaries, left_out=left_out, earlier=notes, order=table.names)
        if rounds:
            steps = {one.site: site_steps(one.data) for one in outcomes if one.data}
            self._refine(LocalFederation(steps), summaries)
        warn_of(self._state.notes)
        return self

    def _part(self, data: SiteData) -> QuantilePart:
        """The quantile part of a site's summary."""
        return quantile_part(data, self._quantiles(data.study))

    def _combine(
        self,
        summaries: Iterable[SummaryLike],
        *,
        left_out: Mapping[str, str] | None = None,
        earlier: Sequence[Note] = (),
        order: Sequence[str] = (),
    ) -> list[Summary]:
        """The one-shot fit, its warnings kept as notes but not raised. Returns the summaries."""
        if self.__sklearn_is_fitted__():
            del self._state
        study = as_study(self.study)
        with recorded() as received:
            found = collect(summaries, study=study, part="quantile", task="regression")
        if not found:
            raise InputError("There are no summaries to combine.")
        # Sorted, so that the order of the files changes nothing.
        found.sort(key=lambda summary: summary.site)
        quantiles = self._quantiles(study, found[0].quantile)
        aligned = align(found, quantiles, occurring_columns(found, study, order))
        if not aligned.terms:
            raise NotIdentifiedError("No column varies within a site, so there is no slope to fit.")
        if INTERCEPT in aligned.terms:
            raise InputError("A column is named 'Intercept', as the model's own is. Rename it.")
        options = Options(
            covariance=given_covariance(self.covariance, aligned),
            independent=bool(self.conditional_independence),
            weights=given_weights(self.weights, aligned),
            random_effects=bool(self.random_effects),
        )
        if options.random_effects and len(found) < 2:
            raise InputError("random_effects=True needs at least two sites.")
        state = State(
            study=study,
            listed=self.quantile is None or np.ndim(self.quantile) > 0,
            weights=self.weights if isinstance(self.weights, str) else "given",
            given_covariance=options.covariance is not None,
            conditional_independence=options.independent,
            result=combine(aligned, quantiles, options),
            releases=tuple(map(Release.of, found)),
            left_out=dict(left_out or {}),
            notes=(),
        )
        self._state = replace(state, notes=(*notes_on(state, found), *received, *earlier))
        return found

    def _refine(self, federation: Federation, summaries: Sequence[Summary]) -> None:
        """After `_combine`: go on in rounds to the pooled fit. Warnings are kept as notes."""
        state = self._fitted()
        # If the rounds fail, the one-shot result must not pass for theirs.
        del self._state
        self._state = refined(state, federation, summaries, self.method, self.rounds)

    def _quantiles(self, study: Study | None, part: QuantilePart | None = None) -> Sequence[float]:
        if self.quantile is not None:
            return as_probabilities(self.quantile, "quantile")
        if study is not None:
            return study.quantiles
        return _DEFAULT_QUANTILES if part is None else part.quantiles.tolist()

    def _check_settings(self) -> None:
        if self.method not in ("one-shot", "iterative", "exact"):
            raise InputError(
                f"method must be 'one-shot', 'iterative' or 'exact'; got {self.method!r}."
            )
        named = isinstance(self.weights, str) and self.weights in NAMED_WEIGHTS
        if not named and not isinstance(self.weights, Mapping):
            raise InputError(
                "weights must be 'optimal', 'rows', 'identity' or a matrix for each site. "
                "Sampling weights are fit's or summarize's sample_weight."
            )
        for name in ("conditional_independence", "random_effects"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise InputError(f"{name} must be True or False.")
        if self.conditional_independence and self.covariance is not None:
            raise InputError("Give covariance or conditional_independence, not both.")
        if not isinstance(self.rounds, int | np.integer) or self.rounds < 3:
            raise InputError(f"rounds must be a whole number from 3; got {self.rounds!r}.")
        one_shot_only = self.random_effects or self.conditional_independence
        one_shot_only |= self.weights != "optimal" or self.covariance is not None
        if self.method != "one-shot" and one_shot_only:
            raise InputError(
                f"method={self.method!r} is the pooled fit on the same columns. It takes "
                "no weights, covariance, conditional_independence or random_effects."
            )

    @classmethod
    def _from_bytes(cls, data: bytes, source: str) -> "FederatedQuantileRegressor":
        state = codec.decode(data, State, source=source)
        quantiles = state.result.quantiles.tolist()
        model = cls(
            quantiles if state.listed else quantiles[0],
            method=state.method,
            weights=state.weights,
            conditional_independence=state.conditional_independence,
            random_effects=state.result.between_sites is not None,
            study=state.study,
        )
        if state.given_covariance:
            terms = list(state.result.terms)
            model.covariance = pd.DataFrame(state.result.column_covariance, terms, terms)
        model._state = state
        return model
