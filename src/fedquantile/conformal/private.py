"""The file of private rows that lies beside a predictor's, and makes its intervals exact."""

import os
from contextlib import suppress

from msgspec.structs import replace

from fedquantile.conformal.full import CalibrationRows
from fedquantile.conformal.state import PredictorState
from fedquantile.disclosure import codec
from fedquantile.errors import CalibrationWarning, FedQuantileError
from fedquantile.files import FilePath, all_or_nothing
from fedquantile.notes import remark, warn

# Not .json, so that a pattern that gathers predictors to send leaves it out.
SUFFIX = ".private-rows"


def rows_path(predictor: FilePath) -> str:
    return os.fspath(predictor) + SUFFIX


def save_predictor(state: PredictorState, rows: CalibrationRows | None, path: FilePath) -> None:
    """Write both files or neither. With no rows, remove those of the predictor that was there."""
    with all_or_nothing([path, rows_path(path)]):
        if rows is not None and state.calibration is not None:
            named = replace(state.calibration, private_rows=codec.checksum(codec.to_body(rows)))
            state = replace(state, calibration=named)
        codec.save(state, path)
        if rows is not None:
            codec.save(rows, rows_path(path), private=True)
            return
        with suppress(FedQuantileError, OSError):
            codec.load(rows_path(path), CalibrationRows)
            os.remove(rows_path(path))


def load_rows(state: PredictorState, predictor: FilePath) -> CalibrationRows | None:
    """The rows that the predictor names by their checksum, if they are there."""
    calibration, path = state.calibration, rows_path(predictor)
    if calibration is None or calibration.private_rows is None:
        return None
    result = "The intervals are slightly wider without it, and still guaranteed."
    if not os.path.exists(path):
        remark(f"There is no {path}. {result}")
        return None
    try:
        rows = codec.load(path, CalibrationRows)
    except FedQuantileError as error:
        warn(CalibrationWarning, f"{error} {result}")
        return None
    layer = state.error_layer or state.layer
    counts = [int((rows.cells == j).sum()) for j in range(len(calibration.cells))]
    fits = layer is not None and layer.root.shape == rows.root.shape
    fits &= counts == [cell.units for cell in calibration.cells]
    if not fits or codec.digest(rows) != calibration.private_rows:
        warn(CalibrationWarning, f"{path} belongs to another predictor, and is not used. {result}")
        return None
    return rows
