"""Monitoring and updating a saved predictor with a table of new rows."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.conformal.estimator import ConformalEstimator
from fedquantile.conformal.fitted import predictor_state
from fedquantile.conformal.monitoring import Monitored, monitored
from fedquantile.conformal.state import PredictorState
from fedquantile.errors import InputError
from fedquantile.files import FilePath
from fedquantile.notes import remark
from fedquantile.steps.predict import PredictedTable, predict_table
from fedquantile.study.names import level_text, match_levels, named
from fedquantile.tables.design import Design


def monitor(fitted: Any, path: FilePath, **reading: Any) -> Monitored:
    """Test the table's rows in their order. `reading` goes to `predict_table`."""
    state, predicted = _read(fitted, path, reading)
    table = Design(state.columns).read(predicted.frame, study=state.whole_study).table
    outcome, classes = predicted.outcome, [level_text(label) for label in state.labels]
    labels = np.array(match_levels(map(str, outcome), classes)) if classes else None
    first = np.ones(table.n_rows, bool)
    if (ids := _ids(predicted, state)) is not None:
        first = (~ids.duplicated() | (ids == "")).to_numpy()
    elif state.grouped:
        remark("The predictor's rows came in groups. Give one row of each, or alarms may be false.")
    found = monitored(state, table, outcome.notna().to_numpy(), labels, predicted.covered, first)
    return replace(found, times=predicted.times or {})


def update(fitted: Any, path: FilePath, **reading: Any) -> PredictedTable:
    """Update the predictor in place. The result is what it predicted for these rows before."""
    state, predicted = _read(fitted, path, reading)
    if (ids := _ids(predicted, state)) is None and state.grouped:
        raise InputError(
            f"The predictor's rows came in groups, so {predicted.raw.source} needs the study's id "
            "column. If there is no study, call update in Python with groups=."
        )
    y, event = (
        None if one is None else np.asarray(one) for one in (predicted.outcome, predicted.event)
    )
    groups = False if ids is None else ids.to_numpy()
    fitted.update(predicted.frame, y, predictions=predicted.given, groups=groups, event=event)
    return predicted


def _read(
    fitted: Any, path: FilePath, reading: dict[str, Any]
) -> tuple[PredictorState, PredictedTable]:
    if not isinstance(fitted, ConformalEstimator):
        raise InputError(
            "Only a predictor can be monitored or updated. Give the output of personalize."
        )
    state, predicted = predictor_state(fitted), predict_table(fitted, path, **reading)
    if not predicted.covered and (state.study is None or reading.get("outcome")):
        name = reading.get("outcome") or state.outcome
        fault = (
            f"has no outcome {name!r}"
            if name
            else "may have the outcome, but its name is not known"
        )
        raise InputError(f"{predicted.raw.source} {fault}. Name its column with --outcome.")
    return state, predicted


def _ids(predicted: PredictedTable, state: PredictorState) -> pd.Series | None:
    study, raw = state.whole_study, predicted.raw
    if state.grouped and study and study.id and (found := named(raw.header, study.id)):
        return pd.Series(list(raw.columns[found[0]]), dtype=str).str.strip()
    return None
