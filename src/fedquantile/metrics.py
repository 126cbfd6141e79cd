"""Measures of prediction intervals and label sets.

`regions` is what the predictors return: bounds of shape (n, 2, levels), or boolean sets of shape
(n, classes, levels). The last axis may be left out for one level; results always have it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import betaincinv

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.errors import InputError
from fedquantile.study.column import as_probabilities, as_probability
from fedquantile.study.names import level_text
from fedquantile.tables.arguments import as_labels, as_outcome
from fedquantile.tables.table import Table
from fedquantile.tables.typing import as_table

__all__ = [
    "coverage",
    "coverage_by_group",
    "covered",
    "interval_score",
    "mean_size",
    "miscoverage",
    "per_repeat_miscoverage",
    "worst_bands",
]


def covered(y: Any, regions: Any, *, classes: Sequence[Any] | None = None) -> Bools:
    """Whether each outcome is in its interval (ends included) or set.

    A label that is not among the classes is not covered.

    Parameters
    ----------
    y : array-like of shape (n_rows,)
        The outcome.
    regions : array of shape (n_rows, 2, k) or (n_rows, n_classes, k)
        Bounds or label sets at k confidence levels. The last axis may be left out for one.
    classes : list, optional
        The labels along the second axis of label sets: the predictor's `classes_`.

    Returns
    -------
    bool array of shape (n_rows, k)
        One column for each confidence level.

    Examples
    --------
    >>> covered([1, 5], [[0, 1], [2, 4]]).tolist()
    [[True], [False]]
    """
    regions = _as_regions(regions)
    if regions.dtype != bool:
        if classes is not None:
            raise InputError("classes is for boolean label sets, but these regions are bounds.")
        outcome = _outcomes(y, len(regions))
        return (regions[:, 0] <= outcome) & (outcome <= regions[:, 1])
    names = () if classes is None else tuple(level_text(label) for label in classes)
    if len(names) != regions.shape[1] or len(set(names)) != len(names):
        raise InputError(
            f"The sets have {regions.shape[1]} classes. Name them in order: classes=cp.classes_."
        )
    codes, _ = as_labels(y, len(regions), names)
    _refuse_missing(codes < 0, "y")
    known = codes < len(names)
    return regions[np.arange(len(codes)), np.where(known, codes, 0)] & known[:, None]


def coverage(y: Any, regions: Any, *, classes: Sequence[Any] | None = None) -> Floats:
    """The share of outcomes inside their interval or set.

    Parameters
    ----------
    y : array-like of shape (n_rows,)
        The outcome.
    regions : array of shape (n_rows, 2, k) or (n_rows, n_classes, k)
        Bounds or label sets at k confidence levels. The last axis may be left out for one.
    classes : list, optional
        The labels along the second axis of label sets: the predictor's `classes_`.

    Returns
    -------
    array of shape (k,)
        One for each confidence level.

    Examples
    --------
    >>> coverage(["b", "b"], [[True, True], [True, False]], classes=["a", "b"])
    array([0.5])
    """
    return covered(y, regions, classes=classes).mean(axis=0)


def mean_size(regions: Any) -> Floats:
    """The mean width of intervals, or the mean number of labels in sets.

    Parameters
    ----------
    regions : array of shape (n_rows, 2, k) or (n_rows, n_classes, k)
        Bounds or label sets at k confidence levels. The last axis may be left out for one.

    Returns
    -------
    array of shape (k,)
        One for each confidence level.

    Examples
    --------
    >>> mean_size([[0, 1], [2, 4]])
    array([1.5])
    """
    regions = _as_regions(regions)
    sizes = regions.sum(axis=1) if regions.dtype == bool else _widths(regions)
    return sizes.mean(axis=0)


def interval_score(y: Any, bounds: Any, confidence_level: float | Sequence[float]) -> Floats:
    """Winkler's score, averaged over the rows. Lower is better.

    It is the width plus 2 / (1 − confidence_level) times the distance by which y falls outside.

    Parameters
    ----------
    y : array-like of shape (n_rows,)
        The outcome.
    bounds : array of shape (n_rows, 2, k)
        Lower and upper bounds at k confidence levels. The last axis may be left out for one.
    confidence_level : float or list of float
        Those of the bounds.

    Returns
    -------
    array of shape (k,)
        One for each confidence level.

    Examples
    --------
    >>> interval_score([1, 5], [[0, 1], [2, 4]], 0.9).round(6)
    array([11.5])
    """
    bounds = _as_regions(bounds)
    if bounds.dtype == bool:
        raise InputError("The interval score is for bounds. For label sets, use mean_size.")
    levels = np.array(as_probabilities(confidence_level, "confidence_level"))
    if len(levels) != bounds.shape[2]:
        raise InputError(
            f"The bounds have {bounds.shape[2]} levels, but confidence_level lists {len(levels)}."
        )
    return row_scores(_outcomes(y, len(bounds)), bounds, levels).mean(axis=0)


def row_scores(y: Floats, bounds: Floats, confidence_level: float | Floats) -> Floats:
    """Each row's interval score, unchecked. `bounds` has the two ends along its second axis."""
    outside = np.maximum(bounds[:, 0] - y, 0) + np.maximum(y - bounds[:, 1], 0)
    return _widths(bounds) + 2 / (1 - confidence_level) * outside


def binomial_interval(hits: Any, misses: Any, level: float = 0.95) -> tuple[Any, Any]:
    """Clopper and Pearson's exact interval for the share of hits."""
    tail = (1 - level) / 2
    lower = np.where(hits > 0, betaincinv(hits, misses + 1, tail), 0)
    return lower, np.where(misses > 0, betaincinv(hits + 1, misses, 1 - tail), 1)


def coverage_by_group(
    y: Any,
    regions: Any,
    by: Any,
    *,
    classes: Sequence[Any] | None = None,
    binomial_level: float = 0.95,
) -> pd.DataFrame:
    """Coverage within each group, with Clopper and Pearson's binomial interval.

    Parameters
    ----------
    y : array-like of shape (n_rows,)
        The outcome.
    regions : array of shape (n_rows, 2, k) or (n_rows, n_classes, k)
        Bounds or label sets at k confidence levels. The last axis may be left out for one.
    by : array-like of shape (n_rows,)
        Each row's group.
    classes : list, optional
        The labels along the second axis of label sets: the predictor's `classes_`.
    binomial_level : float, default=0.95
        The confidence of that interval, which treats the rows as independent.

    Returns
    -------
    DataFrame
        Columns group, level_index (the position on the regions' last axis), rows, covered,
        coverage, lower, upper and size.

    Examples
    --------
    >>> table = coverage_by_group([1, 5, 3], [[0, 1], [2, 4], [2, 4]], ["a", "b", "b"])
    >>> table["coverage"].tolist()
    [1.0, 0.5]
    """
    regions = _as_regions(regions)
    inside = covered(y, regions, classes=classes)
    codes, names = as_labels(by, len(inside), name="by")
    _refuse_missing(codes < 0, "by")
    sizes = regions.sum(axis=1) if regions.dtype == bool else _widths(regions)
    levels = inside.shape[1]
    rows = np.repeat(np.bincount(codes), levels)
    hits, total = (
        np.column_stack([np.bincount(codes, column) for column in values.T]).ravel()
        for values in (inside, sizes)
    )
    lower, upper = binomial_interval(
        hits, rows - hits, as_probability(binomial_level, "binomial_level")
    )
    return pd.DataFrame(
        {
            "group": np.repeat(names, levels),
            "level_index": np.tile(np.arange(levels), len(names)),
            "rows": rows,
            "covered": hits.astype(np.int64),
            "coverage": hits / rows,
            "lower": lower,
            "upper": upper,
            "size": total / rows,
        }
    )


def worst_bands(
    y: Any, regions: Any, X: Any, *, classes: Sequence[Any] | None = None, share: float = 0.02
) -> pd.DataFrame:
    """The band of each column in which coverage is lowest.

    A band is a level, the empty cells, or a `share` of the rows in the column's order, with ties
    together. The lowest of many noisy shares is too low, so give each band some hundreds of rows.

    Parameters
    ----------
    y, regions, classes
        As in `coverage`.
    X : DataFrame or array of shape (n_rows, n_columns)
        The columns.
    share : float, default=0.02
        Of the rows, in one band. A band with under half as many is left out.

    Returns
    -------
    DataFrame
        Columns column, level_index, band, rows, coverage, and its 95% interval, lower and upper.

    Examples
    --------
    >>> table = worst_bands([1, 1, 1, 5], [[0, 2]] * 4, [[1], [2], [3], [4]], share=0.5)
    >>> table[["band", "coverage"]].values.tolist()
    [['50 to 100% of its order', 0.5]]
    """
    inside, share = covered(y, regions, classes=classes), as_probability(share, "share")
    if (table := as_table(X)).n_rows != len(inside):
        raise InputError(f"X has {table.n_rows} rows, but there are {len(inside)} regions.")
    bands = bands_of(table, share)
    parts = [
        lowest_bands(bands, hits, share * len(hits) / 2).assign(level_index=j)
        for j, hits in enumerate(inside.T)
    ]
    names = ["column", "level_index", "band", "rows", "coverage", "lower", "upper"]
    return pd.concat(parts, ignore_index=True)[names]


def bands_of(table: Table, share: float) -> pd.DataFrame:
    """The name of each cell's band. A band of numbers is named by its ranks, not by its values."""
    bands, count = {}, max(round(1 / share), 1)
    ranges = [
        f"{100 * j / count:.3g} to {100 * (j + 1) / count:.3g}% of its order" for j in range(count)
    ]
    for column, values in zip(table.columns, table.values, strict=True):
        names, codes = list(map(repr, column.levels)), values
        if not names:
            ranks = pd.Series(values).rank(pct=True).to_numpy() - 0.5 / len(values)
            names, codes = ranges, np.nan_to_num(ranks * count, nan=-1).astype(np.int64)
        bands[column.name] = pd.Categorical.from_codes(
            codes % (len(names) + 1), pd.Index([*names, "empty"])
        )
    return pd.DataFrame(bands, index=range(table.n_rows))


def lowest_bands(bands: pd.DataFrame, hits: Bools, fewest: float) -> pd.DataFrame:
    """For each column of `bands_of`, the least covered band of at least `fewest` rows."""
    found = []
    for name, band in bands.items():
        codes, names = pd.factorize(band, sort=True)
        rows, held = np.bincount(codes + 1)[1:], np.bincount(codes + 1, hits)[1:]
        if len(large := np.flatnonzero(rows >= fewest)):
            j = large[np.argmin(held[large] / rows[large])]
            ends = binomial_interval(held[j], rows[j] - held[j])
            found.append((name, names[j], int(rows[j]), held[j] / rows[j], *map(float, ends)))
    return pd.DataFrame(found, columns=["column", "band", "rows", "coverage", "lower", "upper"])


def miscoverage(coverages: Any, confidence_level: float, *, rows: Any = None) -> float:
    """The PFCP paper's measure: each group's coverage, averaged over repeats, against the aim.

    Averaging first forgives noisy thresholds, and the figure falls with more repeats, so report
    `per_repeat_miscoverage` beside it.

    Parameters
    ----------
    coverages : array of shape (n_repeats, n_groups)
        Each group's coverage in each repeat.
    confidence_level : float
        Of the intervals.
    rows : array of shape (n_repeats, n_groups), optional
        The rows behind each entry, which weight both means. An entry with none is ignored.

    Returns
    -------
    float
        The mean distance from the confidence level.

    Examples
    --------
    >>> round(miscoverage([[0.8, 0.7], [1.0, 0.7]], 0.9), 6)
    0.1
    """
    errors, weights = _errors_and_weights(coverages, confidence_level, rows)
    return float(np.abs((errors * weights).sum(axis=0)).sum() / weights.sum())


def per_repeat_miscoverage(coverages: Any, confidence_level: float, *, rows: Any = None) -> float:
    """As `miscoverage`, with the absolute value taken inside each repeat.

    Parameters
    ----------
    coverages : array of shape (n_repeats, n_groups)
        Each group's coverage in each repeat.
    confidence_level : float
        Of the intervals.
    rows : array of shape (n_repeats, n_groups), optional
        The rows behind each entry, which weight both means. An entry with none is ignored.

    Returns
    -------
    float
        The mean distance from the confidence level.

    Examples
    --------
    >>> round(per_repeat_miscoverage([[0.8, 0.7], [1.0, 0.7]], 0.9), 6)
    0.15
    """
    errors, weights = _errors_and_weights(coverages, confidence_level, rows)
    return float((np.abs(errors) * weights).sum() / weights.sum())


def _errors_and_weights(coverages: Any, level: float, rows: Any) -> tuple[Floats, Floats]:
    shares = np.atleast_2d(_as_floats(coverages, "coverages"))
    weights = np.ones_like(shares) if rows is None else np.atleast_2d(_as_floats(rows, "rows"))
    if shares.ndim != 2 or weights.shape != shares.shape:
        raise InputError("coverages must be (repeats, groups), and rows of the same shape.")
    if not (np.isfinite(weights) & (weights >= 0)).all() or not weights.any():
        raise InputError("rows must be counts, and at least one of them above zero.")
    shares = np.where(weights > 0, shares, 0)
    if not ((shares >= 0) & (shares <= 1)).all():
        raise InputError("coverages must be from 0 to 1. For an empty group, give it 0 in rows.")
    return shares - as_probability(level, "confidence_level"), weights


def _as_floats(values: Any, name: str) -> Floats:
    try:
        return np.asarray(values, dtype=float)
    except (TypeError, ValueError):
        raise InputError(f"{name} must be a rectangular array of numbers.") from None


def _as_regions(regions: Any) -> Any:
    if isinstance(regions, tuple) and len(regions) == 2 and np.ndim(regions[1]) == 3:
        raise InputError("That is a (prediction, regions) pair. Pass its second item.")
    array: Any = _as_floats(regions, "The bounds or sets")
    if np.asarray(regions).dtype == bool:
        array = array.astype(bool)
    if array.ndim not in (2, 3) or not array.size or (array.dtype != bool and array.shape[1] != 2):
        raise InputError(
            "Pass bounds of shape (n, 2, levels) or boolean sets of shape (n, classes, levels); "
            f"got shape {array.shape}."
        )
    array = np.atleast_3d(array)
    if array.dtype != bool:
        _refuse_missing(np.isnan(array).any(axis=(1, 2)), "A bound")
        if crossed := np.count_nonzero((array[:, 0] > array[:, 1]).any(axis=1)):
            raise InputError(f"The lower bound is above the upper in {crossed} rows. Sort them.")
    return array


def _widths(bounds: Floats) -> Floats:
    lower, upper = bounds[:, 0], bounds[:, 1]
    return np.subtract(upper, lower, out=np.zeros_like(upper), where=upper > lower)


def _outcomes(y: Any, n_rows: int) -> Floats:
    outcome = as_outcome(y, n_rows)
    _refuse_missing(np.isnan(outcome), "y")
    return outcome[:, None]


def _refuse_missing(missing: Bools, name: str) -> None:
    if count := np.count_nonzero(missing):
        raise InputError(f"{name} is missing in {count} rows. Leave those rows out.")


def mean_and_error(values: Floats, units: Ints) -> tuple[float, float]:
    """The mean, and its standard error if only different `units` are independent."""
    totals = np.bincount(units, values - values.mean())
    spread = totals @ totals * len(totals) / (len(totals) - 1) if len(totals) > 1 else np.nan
    return float(values.mean()), float(np.sqrt(spread) / len(values))
