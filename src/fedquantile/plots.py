"""Plots of models and predictions. Each draws on `ax`, or on a new figure, and returns the axes.

They need no colour. Without `ax`, the figure grows with the number of sites or groups.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from fedquantile import metrics
from fedquantile.arrays import Floats
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import InputError, quoted
from fedquantile.quantile.coefficients import INTERCEPT
from fedquantile.quantile.combined import model_state
from fedquantile.study.column import as_probabilities
from fedquantile.tables.arguments import as_labels, as_outcome
from fedquantile.views import model_plots, prediction_plots
from fedquantile.views.wording import target

__all__ = [
    "borrowing",
    "coefficients",
    "column_map",
    "coverage",
    "forest",
    "intervals",
    "source_weights",
]


def coefficients(
    model: Any,
    term: str | None = None,
    *,
    confidence_level: float = 0.95,
    compare: Any = None,
    ax: Axes | None = None,
) -> Axes:
    """One term's coefficient over the quantiles, with its pointwise band.

    Parameters
    ----------
    model : fitted estimator
        A quantile regression.
    term : str, optional
        By default the first slope.
    confidence_level : float, default=0.95
        Of the intervals.
    compare : fitted estimator, optional
        A second quantile regression, or a linear model of a plan, drawn as a dashed line.
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure.

    Returns
    -------
    matplotlib Axes
        The axes drawn on.

    Examples
    --------
    >>> X = pd.DataFrame({"age": np.random.default_rng(0).normal(size=200)})
    >>> model = fq.FederatedQuantileRegressor().fit(X, X.age + np.sin(X.index), X.index % 2)
    >>> ax = fq.plots.coefficients(model, "age")
    """
    table = _term_rows(_member(model, "coef_table", "model")(confidence_level), term)
    if table["quantile"].isna().all():
        raise InputError("This model has no quantiles. Give it as compare=, or use forest.")
    other = mean = None
    if compare is not None:
        other = _term_rows(_member(compare, "coef_table", "compare")(), table["term"].iloc[0])
        if other["quantile"].isna().all():
            mean, other = other["estimate"].iloc[0], None
    return model_plots.draw_coefficients(ax, table, confidence_level, other, "comparison", mean)


def forest(
    model: Any,
    term: str | None = None,
    *,
    quantile: float | None = None,
    confidence_level: float = 0.95,
    ax: Axes | None = None,
) -> Axes:
    """Each site's own slope against the combined one, with I² and a new site's interval.

    A site that lacks columns estimates another quantity. Its marker is hollow, and a tick shows
    what the combined model expects there.

    Parameters
    ----------
    model : fitted estimator
        A federated quantile regression.
    term : str, optional
        By default the first slope.
    quantile : float, optional
        By default the one nearest 0.5.
    confidence_level : float, default=0.95
        Of the intervals.
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure.

    Returns
    -------
    matplotlib Axes
        The axes drawn on.

    Examples
    --------
    >>> X = pd.DataFrame({"age": np.random.default_rng(0).normal(size=200)})
    >>> model = fq.FederatedQuantileRegressor().fit(X, X.age + np.sin(X.index), X.index % 2)
    >>> ax = fq.plots.forest(model, "age", quantile=0.9)
    """
    sites = _member(model, "site_slopes", "model")()
    table = model.coef_table(confidence_level)
    table = _term_rows(table[table["term"] != INTERCEPT], term).fillna({"quantile": 0.5})
    distance = np.abs(table["quantile"].to_numpy() - (0.5 if quantile is None else quantile))
    if quantile is not None and not distance.min() < 1e-9:
        raise InputError(f"The model has no quantile {quantile}, only {list(model.quantiles_)}.")
    combined = table.iloc[distance.argmin()]
    chosen = (sites["term"] == combined["term"]) & (sites["quantile"] == combined["quantile"])
    between = model.heterogeneity(confidence_level).set_index(["quantile", "term"])
    between = between.loc[combined["quantile"], combined["term"]]
    of = target(model_state(model), combined["quantile"])
    return model_plots.draw_forest(ax, sites[chosen], combined, between, confidence_level, of)


def column_map(model: Any, *, ax: Axes | None = None) -> Axes:
    """Which site holds which column.

    Parameters
    ----------
    model : fitted estimator, or list of Summary
        A federated quantile regression, or the sites' summaries.
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure.

    Returns
    -------
    matplotlib Axes
        The axes drawn on.

    Examples
    --------
    >>> X = pd.DataFrame({"age": np.random.default_rng(0).normal(size=200)})
    >>> model = fq.FederatedQuantileRegressor().fit(X, X.age + np.sin(X.index), X.index % 2)
    >>> ax = fq.plots.column_map(model)
    """
    if isinstance(model, Sequence) and model and all(isinstance(s, Summary) for s in model):
        return model_plots.draw_column_map(ax, model_plots.column_states(model))
    return model_plots.draw_column_map(ax, _member(model, "column_map", "model")())


def intervals(
    y: Any, point: Any, bounds: Any, *, level_index: int = 0, ax: Axes | None = None
) -> Axes:
    """Intervals against outcomes.

    Of more than 200 rows, 200 are drawn, evenly spaced in order of prediction.

    Parameters
    ----------
    y : array-like of shape (n_rows,)
        The outcome.
    point : array-like of shape (n_rows,)
        The predictions.
    bounds : array of shape (n_rows, 2, k)
        Lower and upper bounds at k confidence levels. The last axis may be left out for one.
    level_index : int, default=0
        Which confidence level to take along the last axis.
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure.

    Returns
    -------
    matplotlib Axes
        The axes drawn on.

    Examples
    --------
    >>> ax = fq.plots.intervals([1, 5], [0.5, 3], [[0, 1], [2, 4]])
    """
    bounds = _one_level(bounds, level_index, "bounds")
    if bounds.dtype == bool:
        raise InputError("bounds holds label sets. Plot those with coverage or borrowing.")
    metrics.covered(y, bounds)  # refuses other shapes, and missing values
    centres = as_outcome(point, len(bounds), "point")
    if np.isnan(centres).any():
        raise InputError("point has missing values. Leave those rows out.")
    name = getattr(y, "name", None) or "Outcome"
    return prediction_plots.draw_intervals(
        ax, as_outcome(y, len(bounds)), centres, bounds.astype(float), str(name)
    )


def coverage(
    y: Any,
    regions: Any,
    by: Any,
    *,
    confidence_level: float,
    classes: Sequence[Any] | None = None,
    level_index: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Coverage within each group, with binomial 95% intervals and the nominal line.

    Rows count as independent.

    Parameters
    ----------
    y : array-like of shape (n_rows,)
        The outcome.
    regions : array of shape (n_rows, 2, k) or (n_rows, n_classes, k)
        Bounds or label sets at k confidence levels. The last axis may be left out for one.
    by : array-like of shape (n_rows,)
        Each row's group.
    confidence_level : float
        That of the regions.
    classes : list, optional
        The labels along the second axis of label sets: the predictor's `classes_`.
    level_index : int, default=0
        Which confidence level to take along the last axis.
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure.

    Returns
    -------
    matplotlib Axes
        The axes drawn on.

    Examples
    --------
    >>> ax = fq.plots.coverage([1, 5], [[0, 1], [2, 4]], ["f", "m"], confidence_level=0.9)
    """
    regions = _one_level(regions, level_index, "regions")
    table = metrics.coverage_by_group(y, regions, by, classes=classes).set_index("group")
    return prediction_plots.draw_coverage(ax, {"observed": table}, _level(confidence_level))


def borrowing(
    y: Any,
    alone: Any,
    borrowed: Any,
    *,
    confidence_level: float,
    by: Any = None,
    level_index: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """How borrowing changes width and interval score, or set size, with paired 95% intervals.

    Parameters
    ----------
    y : array-like of shape (n_rows,)
        The outcome.
    alone : array
        Bounds or label sets without sources.
    borrowed : array
        The same for the same rows, with sources.
    confidence_level : float
        That of the regions.
    by : array-like of shape (n_rows,), optional
        Each row's group.
    level_index : int, default=0
        Which confidence level to take along the last axis.
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure.

    Returns
    -------
    matplotlib Axes
        The axes drawn on.

    Examples
    --------
    >>> ax = fq.plots.borrowing([1, 3], [[0, 4], [0, 5]], [[0, 2], [2, 4]], confidence_level=0.9)
    """
    level = _level(confidence_level)
    first = _one_level(alone, level_index, "alone")
    second = _one_level(borrowed, level_index, "borrowed")
    if first.shape != second.shape or (first.dtype == bool) != (second.dtype == bool):
        raise InputError("alone and borrowed must be of one kind and shape, for the same rows.")
    codes, names = as_labels(["All rows"] * len(first) if by is None else by, len(first), name="by")
    if (codes < 0).any():
        raise InputError("by has missing values. Leave those rows out.")
    before, after = _measures(y, first, level), _measures(y, second, level)
    series = {}
    for name in before:
        rows = pd.DataFrame({"alone": before[name], "gain": before[name] - after[name]})
        bounded = pd.Series(np.isfinite(rows["gain"])).groupby(codes).all()
        groups = rows.where(np.isfinite(rows)).groupby(codes)
        table = groups.mean().assign(error=groups["gain"].sem()).where(bounded, axis=0)
        series[name] = table.set_axis(list(names))
    return prediction_plots.draw_borrowing(ax, series)


def source_weights(predictor: Any, *, ax: Axes | None = None) -> Axes:
    """Each source's share of a fitted predictor's prediction and spread.

    Parameters
    ----------
    predictor : fitted estimator
        A personalized regressor or classifier that has sources.
    ax : matplotlib Axes, optional
        Where to draw. By default a new figure.

    Returns
    -------
    matplotlib Axes
        The axes drawn on.
    """
    _member(type(predictor), "source_weights_", "predictor")
    weights = predictor.source_weights_
    if weights.empty:
        raise InputError("This predictor has no sources. Fit it with sources=summaries.")
    return prediction_plots.draw_source_weights(ax, weights)


def _member(owner: Any, name: str, argument: str) -> Any:
    if not hasattr(owner, name):
        raise InputError(f"{argument} must be a fitted estimator that has {name}.")
    return getattr(owner, name)


def _term_rows(table: pd.DataFrame, term: str | None) -> pd.DataFrame:
    if len(models := set(table.get("model", ()))) > 1:
        raise InputError(f"The study has several models. Pick one, as in model[{min(models)!r}].")
    names = list(dict.fromkeys(table["term"]))
    term = term or next((name for name in names if name != INTERCEPT), INTERCEPT)
    if term not in names:
        raise InputError(f"There is no term {term!r} to plot. Choose one of {quoted(names, 20)}.")
    return table[table["term"] == term]


def _level(confidence_level: float) -> float:
    levels = as_probabilities(confidence_level, "confidence_level")
    if len(levels) != 1:
        raise InputError("confidence_level must be one number: that of level_index.")
    return levels[0]


def _one_level(regions: Any, level_index: int, name: str) -> np.ndarray:
    metrics.mean_size(regions)  # refuses what is neither bounds nor sets
    array = np.atleast_3d(np.asarray(regions))
    if not 0 <= level_index < array.shape[2]:
        raise InputError(f"{name} has {array.shape[2]} levels, so no level_index={level_index}.")
    return array[:, :, level_index]


def _measures(y: Any, regions: np.ndarray, level: float) -> dict[str, pd.Series]:
    if regions.dtype == bool:
        as_labels(y, len(regions))
        return {"set size": pd.Series(regions.sum(axis=1), dtype=float)}
    metrics.covered(y, regions)
    outcome: Floats = as_outcome(y, len(regions))
    bounds = regions.astype(float)
    width, score = bounds[:, 1] - bounds[:, 0], metrics.row_scores(outcome, bounds, level)
    return {"width": pd.Series(width), "interval score": pd.Series(score)}
