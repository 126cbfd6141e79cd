"""A saved model's or predictor's columns for a table of new rows."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from fedquantile.arrays import Bools, Floats
from fedquantile.conformal.censored import CensoringModel, TimeCoverage, time_coverage
from fedquantile.conformal.fitted import predictor_state
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import CalibrationWarning, DataWarning, InputError, naming, quoted
from fedquantile.files import FilePath
from fedquantile.metrics import covered
from fedquantile.notes import recorded, warn
from fedquantile.quantile.combined import model_state
from fedquantile.quantile.federated import FederatedQuantileRegressor
from fedquantile.study.column import Column, with_codes
from fedquantile.study.names import level_text
from fedquantile.study.study import Study
from fedquantile.tables.checks.cells import unexplained_codes
from fedquantile.tables.events import table_events
from fedquantile.tables.readers.cells import Progress, RawTable, ReadOptions
from fedquantile.tables.readers.files import read_table
from fedquantile.tables.rows import read_predictions
from fedquantile.tables.typing import as_table, typed_frame


class PredictedTable(NamedTuple):
    """The rows as typed, the columns to add, and for each level which known outcomes are covered.

    For a combined model, covered means at or below the predicted quantile. With censored times, it
    means not shown to be missed.
    """

    raw: RawTable
    added: dict[str, Any]
    covered: dict[float, Bools]
    frame: pd.DataFrame  # the model's columns
    outcome: pd.Series
    times: dict[float, TimeCoverage] | None = None  # of censored times; empty without their event
    given: Any = None  # the predictions of a user's model
    event: Floats | None = None


def predict_table(
    fitted: Any,
    path: FilePath,
    *,
    site: str | None = None,
    predictions: str | None = None,
    outcome: str | None = None,
    quantiles: Sequence[float] | None = None,
    centile: bool = False,
    options: ReadOptions | None = None,
    progress: Progress | None = None,
) -> PredictedTable:
    """Predict every row of the table at `path`."""
    _check_arguments(fitted, site, predictions)
    combined = isinstance(fitted, FederatedQuantileRegressor)
    if (quantiles or centile) and not hasattr(fitted, "predict_cdf"):
        raise InputError("--quantiles and --centile are for a numeric outcome. Omit them.")
    if quantiles and combined:
        raise InputError("A combined model gives the quantiles of its study. Omit --quantiles.")
    classes = tuple(map(level_text, getattr(fitted, "classes_", ())))
    if combined:
        state = model_state(fitted)
        study, columns, outcomes = state.study, state.columns, state.outcome_columns
    else:
        study, columns, outcome = fitted.study, fitted.columns_, outcome or fitted.outcome_
        agreed = study.outcome_column if study else Column("")
        kind: Any = "categorical" if classes else "numeric"
        own = Column(outcome or "", kind, classes, range=agreed.range)
        outcomes = (with_codes(own, agreed.missing_codes),) if outcome else ()
        # A user's model may read columns that the intervals do not, and those are checked too.
        unused = (predictor_state(fitted).extents or {}).keys() - {c.name for c in columns}
        columns = (*columns, *map(Column, sorted(unused)))
    only_outcomes = [c for c in outcomes if c.name not in {column.name for column in columns}]
    columns = (*columns, *only_outcomes)
    if study:
        asked = {name for column in study.columns for name in column.only_if}
        wanted = asked | {column.name for column in columns}
        listed = {c.name: c for c in study.coded_columns if c.name in wanted}
        columns = (*listed.values(), *(column for column in columns if column.name not in listed))
    names = [column.name for column in columns] + ([study.event] if study and study.event else [])
    raw = read_table(path, known=names, options=options, progress=progress)
    if study and raw.options.mapping:
        raw.options.mapping.check(study, predictions)
    X = typed_frame(raw, columns)
    y = pd.Series(np.nan, X.index)
    if outcomes and all(column.name in X for column in outcomes):
        for column in () if classes else only_outcomes:
            X[column.name] = _without_codes(X[column.name], column)
        y = X[outcomes[0].name]
        if combined and (left := state.left_side) and left.arithmetic:
            values = left.values({name: X[name].to_numpy() for name in left.columns})
            y = pd.Series(values, X.index, name=left.column).replace(np.inf, np.nan)
    X = X.drop(columns=[column.name for column in only_outcomes], errors="ignore")
    event = _events(raw, study)
    y = y if event is None else y.mask(np.isnan(event))
    known = y.notna().to_numpy()
    if centile and (not known.any() or (event is not None and combined)):
        raise InputError(f"--centile needs the outcome in {raw.source}, and not a censored one.")
    if combined:
        values = fitted.predict(X, site=site).reshape(len(X), -1)
        if state.family != "quantile" and not centile:
            return PredictedTable(raw, {"prediction": values[:, 0]}, {}, X, y)
        by_level = dict(zip(fitted.quantiles_, values.T, strict=True))
        added = {f"quantile_{q}": v for q, v in by_level.items()}
        if centile:
            added |= _placed(fitted.predict_cdf(X, y, site=site))
        if event is not None:
            limits = {q: (np.full(len(v), -np.inf), v) for q, v in by_level.items()}
            return _with_times(raw, added, X, y.to_numpy(), event, limits)
        below = {q: y.to_numpy()[known] <= v[known] for q, v in by_level.items() if known.any()}
        return PredictedTable(raw, added, below, X, y)

    if absent := [column.name for column in fitted.columns_ if column.name not in X]:
        raise InputError(
            f"{raw.source} lacks {quoted(absent)}, which the predictor uses. Add those columns; "
            "their cells may be empty."
        )
    given = None if predictions is None else read_predictions(raw, predictions, classes)
    predict = fitted.predict_set if classes else fitted.predict_interval
    point, regions = predict(X, predictions=given)
    if (found := predictor_state(fitted).calibration) and found.estimated:
        warn(CalibrationWarning, fitted.guarantee_)
    levels, inside = fitted.confidence_levels_, {}
    if known.any():
        hits = covered(y[known], regions[known], classes=classes or None)
        inside = dict(zip(levels, hits.T, strict=True))
    added = {"prediction": point, **_region_columns(regions, levels, classes)}
    with recorded():  # these rows have been warned of
        if classes:
            shares = fitted.predict_proba(X, predictions=given)
            added |= {f"probability_{c}": p for c, p in zip(classes, shares.T, strict=True)}
        if quantiles:
            values = fitted.predict_quantiles(X, quantiles, predictions=given)
            added |= {f"quantile_{q}": v for q, v in zip(quantiles, values.T, strict=True)}
        if centile:
            added |= _placed(fitted.predict_cdf(X, y, predictions=given))
    if event is not None:
        limits = {level: (*regions[:, :, j].T,) for j, level in enumerate(levels)}
        timed = _with_times(raw, added, X, y.to_numpy(), event, limits)
        return timed._replace(given=given, event=event)
    return PredictedTable(raw, added, inside, X, y, given=given)


def _placed(centiles: Floats) -> dict[str, Floats]:
    return {"centile": centiles, "z_score": ndtri(centiles.clip(1e-15, 1 - 1e-15))}


def _without_codes(y: pd.Series, column: Column) -> pd.Series:
    """Outcomes are unknown where they are plainly codes. A 99 may be a true miss, and stays."""
    codes = [code for code in unexplained_codes(column, y.to_numpy()) if not 0 < code < 999]
    if codes:
        warn(
            DataWarning,
            f"The outcome {column.name!r} has {', '.join(map(level_text, codes))} in "
            f"{y.isin(codes).sum():,} rows, which is taken for a missing code and counts as empty.",
        )
    return y.mask(y.isin(codes))


def _events(raw: RawTable, study: Study | None) -> Floats | None:
    """None unless the study has an event. Without its column, no row's outcome is known."""
    if study is None or not study.event:
        return None
    if (position := raw.find(study.event)) is None:
        if raw.find(study.outcome) is not None:
            text = f"{raw.source} lacks the event, {study.event!r}, so coverage cannot be judged."
            warn(DataWarning, text)
        return np.full(raw.n_rows, np.nan)
    with naming(raw.source):
        return table_events(raw, position, study)


def _with_times(
    raw: RawTable,
    added: dict[str, Any],
    X: pd.DataFrame,
    y: Floats,
    event: Floats,
    limits: Mapping[float, tuple[Floats, ...]],
) -> PredictedTable:
    """Judged by what censored times show. `limits` has each level's lower and upper bounds."""
    known, times, outcome = ~np.isnan(y), {}, pd.Series(y)
    if known.any():
        y, happened = y[known], event[known] == 1
        with recorded():
            model = CensoringModel(as_table(X[known]), y, happened)
        times = {
            level: time_coverage(model, y, happened, lower[known], upper[known])
            for level, (lower, upper) in limits.items()
            if not np.isnan(upper).any()
        }
    possibly = {level: one.possibly for level, one in times.items()}
    return PredictedTable(raw, added, possibly, X, outcome, times)


def _check_arguments(fitted: Any, site: str | None, predictions: str | None) -> None:
    if isinstance(fitted, Summary):
        raise InputError("A summary does not predict. Give the output of personalize or combine.")
    combined = isinstance(fitted, FederatedQuantileRegressor)
    if not combined and site is not None and level_text(site) != fitted.site_:
        raise InputError(f"This predictor is valid for site {fitted.site_!r} only. Omit --site.")
    wraps = not combined and fitted.uses_ == "predictions"
    if wraps and predictions is None:
        raise InputError("This predictor wraps your own model. Give --predictions COLUMN.")
    if predictions is not None and not wraps:
        raise InputError("This file makes its own predictions. Omit --predictions.")


def _region_columns(
    regions: Any, levels: tuple[float, ...], classes: tuple[str, ...]
) -> dict[str, Any]:
    added = {}
    for position, level in enumerate(levels):
        suffix, region = f"_{level}" if len(levels) > 1 else "", regions[:, :, position]
        if classes:
            sets, which = np.unique(region, axis=0, return_inverse=True)
            texts = [json.dumps(np.array(classes)[s].tolist(), ensure_ascii=False) for s in sets]
            added[f"label_set{suffix}"] = np.array(texts, dtype=object)[which.ravel()]
        else:
            added[f"lower{suffix}"], added[f"upper{suffix}"] = region.T
    return added
