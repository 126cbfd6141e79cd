"""CPlab and CPhet: all sites' scores, weighted by a density ratio, in two rounds."""

import os
from typing import Any, Self

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.pooled import merge, sketch, tally, weighted_threshold
from fedquantile.conformal.pooled_ratio import fit_density, fit_ratio, weights
from fedquantile.errors import InputError, PolicyError, SummaryError, quoted
from fedquantile.estimators.pooled.base import Fitted, PooledBaseline
from fedquantile.estimators.steps import NotFittedError
from fedquantile.exchange import codec
from fedquantile.exchange.policy import parameter_budget
from fedquantile.exchange.score_summary import Density, Ratio, ScoreSummary, Sketch
from fedquantile.exchange.screen import SiteData
from fedquantile.schema.design import terms
from fedquantile.schema.names import column_key, match_levels
from fedquantile.schema.table import Table, as_table

_CANDIDATES = 5  # outcomes at which a new row's weight is taken, on each side


class _Weighted(PooledBaseline):
    def summarize(
        self, X: Any, y: Any, *, site: str, predictions: Any = None, ratio: Any = None
    ) -> ScoreSummary:
        """A source's density; or, given the target's `ratio_` or its path, its weighted scores."""
        data, scores = self._scored(X, y, site, predictions)
        if ratio is None:
            return self._summary(data, density=_density(data))
        if isinstance(ratio, str | os.PathLike):
            ratio = codec.load(ratio, Ratio)
        if not isinstance(ratio, Ratio) or bool(ratio.densities[0].classes) != bool(data.classes):
            raise InputError("ratio must be the ratio_ of this baseline's target, or its path.")
        places = match_levels(data.classes, ratio.densities[0].classes)
        outcomes = np.array(places)[data.y] if data.classes else data.y
        weighted = sketch(scores, weights(ratio, data.table, outcomes))
        return self._summary(data, sketch=weighted, ratio=_checksum(ratio))

    def fit(
        self, X: Any, y: Any, *, sources: Any = None, site: Any = None, predictions: Any = None
    ) -> Self:
        """Learn the target's density, and take the sources' first summaries or their paths."""
        fitted = self._start(X, y, sources, site, predictions)
        if late := [s.site for s in fitted.sources if s.density is None]:
            raise SummaryError(f"fit needs the summaries of {quoted(late)} written with no ratio.")
        if fitted.sources:
            table = self._modelled(as_table(X, fitted.study))
            self._density_ = _density(self._screen(table, y, site))
        self._fitted_ = fitted
        return self

    def conformalize(self, X: Any, y: Any, *, predictions: Any = None) -> Self:
        """Weight the target's scores. With sources it sets `ratio_`, for their second summaries."""
        fitted = self._fitted("conformalize")
        table, outcomes, scores = self._calibration(X, y, predictions)
        self.__dict__.pop("thresholds_", None)
        if fitted.site is None or not fitted.sources:
            self._finish(fitted, tally(scores))
            return self
        densities = [s.density for s in fitted.sources if s.density is not None]
        self.ratio_ = codec.through_bytes(
            fit_ratio(fitted.site, self._density_, len(scores), densities, fitted.task.classes)
        )
        self._own_ = tally(scores, self._weights(table, outcomes))
        return self

    def combine(self, summaries: Any) -> Self:
        """Take every source's second summary. `thresholds_` are then the most that a row gets."""
        fitted = self._fitted("combine")
        if not hasattr(self, "ratio_"):
            raise NotFittedError("Call fit with sources, and then conformalize, before combine.")
        checksum = _checksum(self.ratio_)
        given = {s.site: s for s in self._open(summaries, fitted.site) if s.ratio == checksum}
        if wrong := sorted(given.keys() ^ {s.site for s in fitted.sources}):
            raise SummaryError(
                f"combine needs a summary from each source of fit, and from no other, written with "
                f"ratio= this target's present ratio_. Check {quoted(wrong)}."
            )
        sketches = [s.sketch for s in given.values() if s.sketch is not None]
        self._finish(fitted, merge([self._own_, *sketches]))
        return self

    def _finish(self, fitted: Fitted, pooled: Sketch) -> None:
        self._pooled_ = pooled
        self._keep([weighted_threshold(pooled, np.ones(()), level) for level in fitted.levels])

    def _calibrated(self, step: str) -> Fitted:
        if hasattr(self, "ratio_") and not hasattr(self, "thresholds_"):
            raise NotFittedError(
                f"Before {step}, have each source call summarize(..., ratio=) with this target's "
                "ratio_, and pass those summaries to combine."
            )
        return super()._calibrated(step)

    def _weights(self, table: Table, outcomes: Any) -> Floats:
        if not hasattr(self, "ratio_"):
            return np.ones(np.shape(outcomes))
        given, needed = set(map(column_key, table.given)), self.ratio_.densities[0].columns
        if absent := [column.name for column in needed if column_key(column.name) not in given]:
            raise InputError(f"X lacks {quoted(absent)}, which the fitting rows had. Add them.")
        return weights(self.ratio_, table, outcomes)

    def _interval_limits(self, table: Table, point: Floats) -> Floats:
        """A new row's weight depends on its outcome: take the greatest near each end."""
        pooled, limits = self._pooled_, []
        for level, most in zip(self._fitted_.levels, self.thresholds_, strict=True):
            span = np.minimum(
                [weighted_threshold(pooled, np.zeros(()), level), most], pooled.scores[-1]
            )
            reach = np.linspace(span[0], span[1], _CANDIDATES)[:, None]
            ends = [self._weights(table, point + side * reach).max(axis=0) for side in (-1, 1)]
            limits.append(weighted_threshold(pooled, np.array(ends), level))
        return np.array(limits)

    def _set_limits(self, table: Table) -> Floats:
        labels = np.arange(len(self.classes_))[:, None] + np.zeros(table.n_rows, np.int64)
        weight = self._weights(table, labels).T
        limits = [
            weighted_threshold(self._pooled_, weight, level) for level in self._fitted_.levels
        ]
        return np.stack(limits, axis=2)


class CPlab(_Weighted):
    """Conformal prediction under label shift (Plassier et al. 2023): weights in the outcome.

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
    """Weights in the columns and the outcome (Plassier et al. 2024). It is used as `CPlab`."""

    guarantee = (
        "Coverage at the target approaches the level if the sites share a predictor and each "
        "site's rows are Gaussian (within each class, with one covariance)."
    )

    def _modelled(self, table: Table) -> Table:
        return table


def _density(data: SiteData) -> Density:
    size, rows = len(terms(data.table.columns, reference=True)) + 2, data.table.n_rows
    if size > parameter_budget(data.policy, rows):
        raise PolicyError(
            f"Site {data.site!r} has too few rows ({rows}) to release a covariance of side {size} "
            "(max_parameters_per_row). Use fewer columns."
        )
    return fit_density(data.table, data.y, data.classes)


def _checksum(ratio: Ratio) -> str:
    return codec.checksum(codec.to_body(ratio))
