"""CPlab and CPhet: all sites' scores, weighted by a density ratio, in two rounds."""

import os
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from msgspec.structs import replace
from scipy.linalg import solve_triangular
from scipy.special import softmax

from fedquantile.arrays import Floats, Ints
from fedquantile.baselines.base import BaselineState, ScoreBaseline
from fedquantile.baselines.thresholds import merge, sketch, tally, weighted_threshold
from fedquantile.conformal.full import rounded_up
from fedquantile.disclosure import codec
from fedquantile.disclosure.codec import digest
from fedquantile.disclosure.messages.scores import Density, Ratio, ScoreSummary, Sketch
from fedquantile.disclosure.policy import parameter_budget
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.disclosure.site import Log
from fedquantile.errors import InputError, PolicyError, SummaryError, quoted
from fedquantile.estimator import NotFittedError
from fedquantile.study.column import Column
from fedquantile.study.names import column_key, match_levels
from fedquantile.tables.design import Design, fill_cells
from fedquantile.tables.table import Table

_CANDIDATES = 5  # outcomes at which a new row's weight is taken, on each side
# Rows' worth of the all-site estimate that is added to each site's.
_PRIOR_FOR_MEAN = 2.0
_PRIOR_FOR_COVARIANCE = 10.0  # for each coordinate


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

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy has the target's scores rounded up, so that none is a row's own."""
        state = dict(super().__getstate__())
        for name in state.keys() & {"_own_", "_merged_"}:
            state[name] = tally(rounded_up(state[name].scores), state[name].masses)
        return state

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


def fit_density(table: Table, y: Any, classes: tuple[str, ...]) -> Density:
    """From complete rows. `y` is floats, or positions in `classes`, which all occur."""
    points = Design(table.columns).encode(table)
    points, labels = (points, y) if classes else (np.c_[points, y], np.zeros(len(y), np.int64))
    means = np.array([points[labels == label].mean(axis=0) for label in range(len(classes) or 1)])
    centred = points - means[labels]
    counts = np.bincount(labels).astype(float)
    return Density(table.columns, classes, counts, means, centred.T @ centred / len(y))


def fit_density_ratio(
    target: str, own: Density, rows: int, sources: Sequence[Density], classes: tuple[str, ...]
) -> Ratio:
    """The sites' densities on the columns that all hold, each shrunk towards their average.

    `rows` is the number of the target's scores among all sites'.
    """
    columns = _shared_columns([own, *sources])
    sites = [_aligned(density, columns, classes) for density in (own, *sources)]
    counts, means, covariances = (np.array(part) for part in zip(*sites, strict=True))
    sizes, dimension = counts.sum(axis=1), means.shape[2]
    centre = np.einsum("kc,kcd->d", counts, means) / sizes.sum()
    totals = counts.sum(axis=0)[:, None]
    by_class = centre + np.einsum("kc,kcd->cd", counts, means - centre) / np.maximum(totals, 1)
    common = np.average(covariances, axis=0, weights=sizes)
    # Keeps the covariance definite when a column is constant, or levels add up to one.
    between = np.einsum("kc,kcd->d", counts, np.square(means - centre)) / sizes.sum()
    floor = 1e-3 * (np.diag(common) + between) + 1e-20 * np.square(centre)
    floor = np.diag(np.where(floor > 0, floor, 1))
    densities = []
    for k, scores in enumerate([rows, *sizes[1:]]):
        trust = (counts[k] / (counts[k] + _PRIOR_FOR_MEAN))[:, None]
        share = sizes[k] / (sizes[k] + _PRIOR_FOR_COVARIANCE * dimension)
        densities.append(
            Density(
                columns,
                classes,
                scores * (counts[k] + 0.5) / (counts[k] + 0.5).sum(),
                by_class + trust * (means[k] - by_class),
                share * covariances[k] + (1 - share) * common + floor,
            )
        )
    return Ratio(target, tuple(densities))


def weights(ratio: Ratio, table: Table, y: Any) -> Floats:
    """n₀p₀ / Σ nₖpₖ at each row: the target's density over all sites', scaled to be at most 1.

    `y` is (n,) or (m, n): outcomes, or positions in the ratio's classes (−1 has weight 1).
    An empty cell counts as the target's mean.
    """
    own = ratio.densities[0]
    features = Design(own.columns).encode(table)
    usual = np.average(own.means, axis=0, weights=own.counts)[: features.shape[1]]
    fill_cells(features, usual)
    result = []
    for outcomes in np.atleast_2d(y):
        labels = outcomes if own.classes else np.zeros(len(outcomes), np.int64)
        points = features if own.classes else np.c_[features, outcomes]
        logs = np.array([_log_density(density, points, labels) for density in ratio.densities])
        result.append(np.where(labels < 0, 1, softmax(logs, axis=0)[0]))
    return np.reshape(result, np.shape(y))


def _log_density(density: Density, points: Floats, labels: Ints) -> Floats:
    log_count = np.log(density.counts)[labels]
    if not points.shape[1]:
        return log_count
    root = np.linalg.cholesky(density.covariance)
    z = solve_triangular(root, (points - density.means[labels]).T, lower=True)
    distance = np.square(np.clip(z, -1e100, 1e100)).sum(axis=0)
    return log_count - distance / 2 - np.log(np.diag(root)).sum()


def _shared_columns(densities: Sequence[Density]) -> tuple[Column, ...]:
    """The first site's columns and levels, less those that any other lacks."""
    shared = []
    for column in densities[0].columns:
        key = (column_key(column.name), column.type)
        held = [c for d in densities for c in d.columns if (column_key(c.name), c.type) == key]
        levels = tuple(level for level in column.levels if all(level in c.levels for c in held))
        if len(held) == len(densities) and (levels or not column.levels):
            shared.append(replace(column, levels=levels))
    return tuple(shared)


def _aligned(
    density: Density, columns: tuple[Column, ...], classes: tuple[str, ...]
) -> tuple[Floats, Floats, Floats]:
    """A site's counts, means and covariance for these columns and classes."""
    kept = Design(columns).positions_in(Design(density.columns)).tolist()
    kept += [] if classes else [-1]
    counts, means = np.zeros(len(classes) or 1), np.zeros((len(classes) or 1, len(kept)))
    for j, place in enumerate(match_levels(density.classes, classes) if classes else [0]):
        if place >= 0:
            counts[place], means[place] = density.counts[j], density.means[j, kept]
    return counts, means, density.covariance[kept][:, kept]
