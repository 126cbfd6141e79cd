"""The arguments that have one value for each row: outcome, labels, weights, groups and sites."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats, Ints
from fedquantile.errors import InputError, quoted
from fedquantile.tables.readers.frames import to_pandas
from fedquantile.tables.table import factorize, in_listed_order
from fedquantile.tables.typing import as_numbers


def as_series(values: Any, n_rows: int, name: str) -> pd.Series:
    """`values` as one series of `n_rows`. Rows are matched by position, never by index."""
    if values is None:
        raise InputError(f"{name} is None, but needs one value for each of the {n_rows} rows.")
    values = to_pandas(values)
    if isinstance(values, pd.DataFrame) and values.shape[1] == 1:
        values = values.iloc[:, 0]
    if isinstance(values, pd.Categorical | np.ma.MaskedArray) and values.ndim == 1:
        values = pd.Series(values)
    if not isinstance(values, pd.Series):
        listed = isinstance(values, list | tuple)
        array = np.array(values, dtype=object) if listed else np.asarray(values)
        if array.dtype.names:
            raise InputError(
                f"{name} has the fields {quoted(array.dtype.names)}, but here it must be one value "
                "for each row. Pass that field alone."
            )
        if array.ndim != 1 and array.shape[1:] != (1,):
            raise InputError(
                f"{name} must have one value for each row, but has shape {array.shape}."
            )
        values = pd.Series(array.reshape(-1), copy=False).infer_objects()
    if len(values) != n_rows:
        raise InputError(f"{name} has {len(values)} values, but X has {n_rows} rows.")
    series: pd.Series = values
    return series


def time_and_event(y: Any, event: Any) -> tuple[Any, Any]:
    """The two apart, if `y` is scikit-survival's record of a true or false event and a time."""
    fields = list(y.dtype.names or ()) if isinstance(y, np.ndarray) else []
    if len(fields) != 2 or y.dtype[0].kind != "b":
        return y, event
    if event is not None:
        raise InputError(f"y holds the event already, in its field {fields[0]!r}. Omit event=.")
    return y[fields[1]], y[fields[0]]


def as_outcome(y: Any, n_rows: int, name: str = "y") -> Floats:
    """A numeric outcome or prediction, NaN where it is missing."""
    plain = type(y) is np.ndarray and y.dtype == np.float64 and y.shape == (n_rows,)
    if plain and not np.isinf(y).any():
        return np.asarray(y)  # a series would cost more than a small fit does
    return as_numbers(as_series(y, n_rows, name), name)


def as_labels(
    y: Any, n_rows: int, classes: Sequence[str] = (), name: str = "y"
) -> tuple[Ints, tuple[str, ...]]:
    """Codes (-1 where missing) and their texts: `classes`, then any other labels, sorted."""
    return in_listed_order(*factorize(as_series(y, n_rows, name)), classes)


def as_weights(sample_weight: Any, n_rows: int, name: str = "sample_weight") -> Floats:
    """Sampling weights: none missing or negative, and not all zero."""
    if sample_weight is None:
        return np.ones(n_rows)
    weights = as_outcome(sample_weight, n_rows, name)
    if bad := np.count_nonzero(~(weights >= 0)):
        raise InputError(f"{name} has {bad} missing or negative values. Correct them.")
    if not weights.any():
        raise InputError(f"Every weight is zero: {name} needs a positive value.")
    return weights


def as_ids(groups: Any, n_rows: int, name: str = "groups") -> np.ndarray | None:
    """Each row's group as text, which is comparable from one call to the next."""
    if groups is None:
        return None
    codes, texts = as_labels(groups, n_rows, name=name)
    if missing := np.count_nonzero(codes < 0):
        raise InputError(f"{name} is missing in {missing} rows. Fill it in, or drop those rows.")
    return np.array(texts, dtype=object)[codes]


def as_groups(labels: np.ndarray) -> Ints:
    """Codes 0, 1, ... of the rows with equal labels, in order of first appearance."""
    return np.asarray(pd.factorize(labels)[0], dtype=np.int64)


def rows_by_site(sites: Any, n_rows: int) -> dict[str, Ints]:
    """Each site's row positions, the sites sorted by name."""
    codes, names = as_labels(sites, n_rows, name="sites")
    if missing := np.count_nonzero(codes < 0):
        raise InputError(f"The site is missing in {missing} rows. Fill it in, or drop those rows.")
    order = np.argsort(codes, kind="stable")
    return dict(zip(names, np.split(order, np.cumsum(np.bincount(codes))[:-1]), strict=False))
