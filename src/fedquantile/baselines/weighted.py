"""CPlab and CPhet: all sites' scores, weighted by a density ratio, in two rounds."""

import os
from typing import Any, Self

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.baselines.base import BaselineState, ScoreBaseline
from fedquantile.baselines.density_ratio import fit_density, fit_density_ratio, weights
from fedquantile.baselines.sketches import merge, sketch, tally, weighted_threshold
from fedquantile.disclosure import codec
from fedquantile.disclosure.codec import digest
from fedquantile.disclosure.messages.scores import Density, Ratio, ScoreSummary, Sketch
from fedquantile.disclosure.policy import parameter_budget
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.disclosure.site import Log
from fedquantile.errors import InputError, PolicyError, SummaryError, quoted
from fedquantile.estimator import NotFittedError
from fedquantile.study.names import match_levels
from fedquantile.tables.design import Design
from fedquantile.tables.table import Table

_CANDIDATES = 5  # outcomes at which a new row's weight is taken, on each side


class _Weighted(ScoreBaseline):
    def summarize(
        self,
        X: Any,
        y: Any,
        *,
        site: str,
        predictions: Any = None,
        ratio: Any = None,
        log: Log = None,
    ) -> ScoreSummary:
        """A source's density or, given the target's ratio, its weighted scores.

        Parameters
        ----------
        X : DataFrame or array of shape (n_rows, n_columns)
            The explanatory columns, as a pandas or polars frame or an array.
        y : array-like of shape (n_rows,)
            The outcome.
        site : str
            The site's name.
        predictions : array-like of shape (n_rows,) or (n_rows, k), optional
            A model's predictions for these rows, in place of an `estimator`: points, quantiles or
            class probabilities.
        ratio : object or path, optional
            The target's `ratio_`.
        log : path or True, optional
            The site's release log, or True for the commands' own. The summary is checked against
            it, and entered in it as released.

        Returns
        -------
        ScoreSummary
            All that leaves the site. It has a `save` method.
        """
        door, scores = self._scored(X, y, site, predictions)
        data = door.data
        if ratio is None:
            return self._summary(door, density=_density(data), log=log)
        if isinstance(ratio, str | os.PathLike):
            ratio = codec.load(ratio, Ratio)
        if not isinstance(ratio, Ratio) or bool(ratio.densities[0].classes) != bool(data.classes):
            raise InputError("ratio must be the ratio_ of this baseline's target, or its path.")
        places = match_levels(data.classes, ratio.densities[0].classes)
        outcomes = np.array(places)[data.y] if data.classes else data.y
        weighted = sketch(scores, weights(ratio, data.table, outcomes))
        return self._summary(door, sketch=weighted, ratio=digest(ratio), log=log)

    def fit(
        self, X: Any, y: Any, *, sources: Any = None, site: Any = None, predictions: Any = None
    ) -> Self:
        """Learn the target's density, and take the sources' first summaries.

        Parameters
        ----------
        X : DataFrame or array of shape (n_rows, n_columns)
            The explanatory columns, as a pandas or polars frame or an array.
        y : array-like of shape (n_rows,)
            The outcome.
        sources : list of summaries or of paths, optional
            From this baseline's `summarize` at the other sites.
        site : str, optional
            The target's name. It is required with `sources`, so that its own summary is dropped.
        predictions : array-like of shape (n_rows,) or (n_rows, k), optional
            A model's predictions for these rows, in place of an `estimator`: points, quantiles or
            class probabilities.

        Returns
        -------
        self
            The estimator.
        """
        fitted, rows = self._start(X, y, sources, site, predictions)
        if late := [s.site for s in fitted.sources if s.density is None]:
            raise SummaryError(f"fit needs the summaries of {quoted(late)} written with no ratio.")
        if fitted.sources:
            door = self._door(rows, site)
            # The ratio holds the target's density, and goes to the sources.
            self._density_ = self._summary(door, density=_density(door.data)).density
        self._fitted_ = fitted
        return self

    def conformalize(self, X: Any, y: Any, *, predictions: Any = None) -> Self:
        """Weight the target's scores. With sources it sets `ratio_`, for their second summaries.

        Parameters
        ----------
        X : DataFrame or array of shape (n_rows, n_columns)
            The explanatory columns, as a pandas or polars frame or an array.
        y : array-like of shape (n_rows,)
            The outcome.
        predictions : array-like of shape (n_rows,) or (n_rows, k), optional
            A model's predictions for these rows, in place of an `estimator`: points, quantiles or
            class probabilities.

        Returns
        -------
        self
            The estimator.
        """
        fitted = self._fitted("conformalize")
        rows, scores = self._calibration(X, y, predictions)
        self.__dict__.pop("thresholds_", None)
        if fitted.site is None or not fitted.sources:
            self._finish(fitted, tally(scores))
            return self
        assert self._density_ is not None
        densities = [s.density for s in fitted.sources if s.density is not None]
        self.ratio_ = codec.through_bytes(
            fit_density_ratio(
                fitted.site, self._density_, len(scores), densities, fitted.kind.classes
            )
        )
        self._own_ = tally(scores, self._weights(rows.table, rows.y))
        return self

    def combine(self, summaries: Any) -> Self:
        """Take every source's second summary. `thresholds_` are then the most that a row gets.

        Parameters
        ----------
        summaries : list of summaries or of paths
            Each written with this target's `ratio_`.
        log : path or True, optional
            The site's release log, or True for the commands' own. The summary is checked against
            it, and entered in it as released.

        Returns
        -------
        self
            The estimator.
        """
        fitted = self._fitted("combine")
        if not hasattr(self, "ratio_"):
            raise NotFittedError("Call fit with sources, and then conformalize, before combine.")
        checksum = digest(self.ratio_)
        given = {s.site: s for s in self._open(summaries, fitted.site) if s.ratio == checksum}
        if wrong := sorted(given.keys() ^ {s.site for s in fitted.sources}):
            raise SummaryError(
                f"combine needs a summary from each source of fit, and from no other, written with "
                f"ratio= this target's present ratio_. Check {quoted(wrong)}."
            )
        sketches = [s.sketch for s in given.values() if s.sketch is not None]
        self._finish(fitted, merge([self._own_, *sketches]))
        return self

    def _finish(self, fitted: BaselineState, merged: Sketch) -> None:
        self._merged_ = merged
        self._keep([weighted_threshold(merged, np.ones(()), level) for level in fitted.levels])

    def _calibrated(self, step: str) -> BaselineState:
        if hasattr(self, "ratio_") and not hasattr(self, "thresholds_"):
            raise NotFittedError(
                f"Before {step}, have each source call summarize(..., ratio=) with this target's "
                "ratio_, and pass those summaries to combine."
            )
        return super()._calibrated(step)

    def _weights(self, table: Table, outcomes: Any) -> Floats:
        if not hasattr(self, "ratio_"):
            return np.ones(np.shape(outcomes))
        Design(self.ratio_.densities[0].columns).require(table)
        return weights(self.ratio_, table, outcomes)

    def _interval_limits(self, table: Table, point: Floats) -> Floats:
        """A new row's weight depends on its outcome: take the greatest near each end."""
        merged, limits = self._merged_, []
        for level, most in zip(self._fitted_.levels, self.thresholds_, strict=True):
            span = np.minimum(
                [weighted_threshold(merged, np.zeros(()), level), most], merged.scores[-1]
            )
            reach = np.linspace(span[0], span[1], _CANDIDATES)[:, None]
            ends = [self._weights(table, point + side * reach).max(axis=0) for side in (-1, 1)]
            limits.append(weighted_threshold(merged, np.array(ends), level))
        return np.array(limits)

    def _set_limits(self, table: Table) -> Floats:
        labels = np.arange(len(self.classes_))[:, None] + np.zeros(table.n_rows, np.int64)
        weight = self._weights(table, labels).T
        limits = [
            weighted_threshold(self._merged_, weight, level) for level in self._fitted_.levels
        ]
        return np.stack(limits, axis=2)


class CPlab(_Weighted):
    """Conformal prediction under label shift (Plassier et al. 2023): weights in the outcome.

    Parameters
    ----------
    estimator : fitted model, optional
        Without one, pass `predictions` to every step.
    confidence_level : float or list of float, optional
        By default the study's, or else 0.9.
    conformity_score : str, default="auto"
        "absolute", or for classes "lac" (1 − p) or "aps". "auto" is "lac" if `classes`, the study
        or the estimator shows a classification.
    classes : list, optional
        The labels, which make it a classifier.
    study : Study or path, optional
        The study that all sites share. Its id must not repeat.
    policy : Policy or path, default="default"
        It must have `allow_order_statistics`.

    Attributes
    ----------
    thresholds_ : array of shape (k,)
        The threshold on the score at each confidence level.
    guarantee : str
        What the method promises, in words.
    ratio_ : object
        The density ratio, for the sources' second summaries. It has a `save` method.

    Examples
    --------
    The weights depend on the target, so the sources summarize twice::

        cp = CPlab(model, policy=Policy(allow_order_statistics=True))
        first = cp.summarize(X_south, y_south, site="south")
        cp.fit(X, y, sources=[first], site="north").conformalize(X_cal, y_cal)
        second = cp.summarize(X_south, y_south, site="south", ratio=cp.ratio_)
        point, bounds = cp.combine([second]).predict_interval(X_new)
    """

    guarantee = (
        "Coverage at the target approaches the level if the sites share a predictor and differ "
        "only in their classes' shares, or in the mean and spread of a Gaussian outcome."
    )


class CPhet(_Weighted):
    """Weights in the columns and the outcome (Plassier et al. 2024). It is used as `CPlab`.

    Parameters
    ----------
    estimator : fitted model, optional
        Without one, pass `predictions` to every step.
    confidence_level : float or list of float, optional
        By default the study's, or else 0.9.
    conformity_score : str, default="auto"
        "absolute", or for classes "lac" (1 − p) or "aps". "auto" is "lac" if `classes`, the study
        or the estimator shows a classification.
    classes : list, optional
        The labels, which make it a classifier.
    study : Study or path, optional
        The study that all sites share. Its id must not repeat.
    policy : Policy or path, default="default"
        It must have `allow_order_statistics`.

    Attributes
    ----------
    thresholds_ : array of shape (k,)
        The threshold on the score at each confidence level.
    guarantee : str
        What the method promises, in words.
    ratio_ : object
        The density ratio, for the sources' second summaries. It has a `save` method.
    """

    guarantee = (
        "Coverage at the target approaches the level if the sites share a predictor and each "
        "site's rows are Gaussian (within each class, with one covariance)."
    )

    def _modelled(self, table: Table) -> Table:
        return table


def _density(data: ScreenedRows) -> Density:
    size, rows = len(Design(data.table.columns, reference=True).terms) + 2, data.table.n_rows
    if size > parameter_budget(data.policy, rows):
        raise PolicyError(
            f"Site {data.site!r} has too few rows ({rows}) to release a covariance of side {size} "
            "(max_parameters_per_row). Use fewer columns."
        )
    return fit_density(data.table, data.y, data.classes)
