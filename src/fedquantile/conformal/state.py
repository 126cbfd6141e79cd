"""A fitted conformal predictor as a message, which is what `save` writes."""

import os
from contextlib import suppress
from typing import ClassVar, Literal, TypeAlias

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.calibrators import Censoring, Residuals, Scores, Sets
from fedquantile.conformal.censored import Times
from fedquantile.conformal.curves import TABLE_NODES
from fedquantile.conformal.drift import Drift, Reference
from fedquantile.conformal.kept import PrivateRows
from fedquantile.conformal.kernel import KernelDistribution, NadarayaWatson
from fedquantile.conformal.neural.engression import Engression
from fedquantile.conformal.outcomes import Label, UsersModel, Uses
from fedquantile.conformal.predictors.class_model import ClassModel
from fedquantile.conformal.predictors.ridge import Ridge
from fedquantile.conformal.users_model import ModelProbe
from fedquantile.disclosure import codec
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.policy import Policy
from fedquantile.errors import CalibrationWarning, FedQuantileError
from fedquantile.files import FilePath, all_or_nothing
from fedquantile.legacy.stack import Stack
from fedquantile.notes import remark, warn
from fedquantile.study.column import Column
from fedquantile.study.study import Study
from fedquantile.tables.checks.units import Extent

Method: TypeAlias = Literal["pfcp", "glcp", "split"]
# Each has `at(rows)`, whose result has the rows' `predictions`.
Predictor: TypeAlias = UsersModel | Ridge | ClassModel | Stack
Calibrator: TypeAlias = Residuals | Times | Scores | Sets
# Not .json, so that a pattern that gathers predictors to send leaves it out.
SUFFIX = ".private-rows"


class SourceRecord(Message):
    """What one source gave. A weight is its share of the predictor, or of the score's law."""

    source: str
    rows: int | None
    digest: str | None
    predictor_weight: float
    score_weight: float
    note: str


class Comparison(Message):
    """The held-out loss on the fitting rows, alone and with borrowing."""

    confidence_level: float
    rows: int
    alone: float
    borrowing: float
    std_error: float  # of their difference


class Cell(Message, kw_only=True):
    """The calibration of one group under `coverage_by`, or of all rows."""

    level: str | None  # of the column; None for all rows, or for those where it is empty
    units: int  # the rows, or groups of rows, that calibrated it
    # (confidence levels, ...): a threshold on V; one for each class; or two limits on
    # the studentised residual t, which full conformal prediction tabulates at `REACHES`.
    limits: Floats
    floors: Floats  # the least outcome at each confidence level
    table: Floats | None = None  # as that of all rows, if the group has enough

    def __post_init__(self) -> None:
        levels = len(self.expect("limits", (None, None), finite=False))
        self.expect("floors", (levels,), finite=False)
        _check_table(self)
        require(0 <= self.units < 10**12, "a count is out of range")


class Calibration(Message, kw_only=True, omit_defaults=True):
    """The limits that the calibration rows set."""

    rows: int
    groups: int | None  # only where some group has several rows
    notes: tuple[str, ...]
    cells: tuple[Cell, ...] = ()
    table: Floats | None = None  # the distribution of t, or of logit F, from `tabulate`
    nonnegative: bool = False  # no row's outcome was negative
    by: str | None = None  # `coverage_by`
    assurance: float | None = None
    class_units: Ints | None = None  # of each class, if coverage is by class
    columns: tuple[Reference, ...] = ()  # with which `monitor` compares new rows
    full: bool = False  # the calibration rows fitted too
    cross_fitted: bool = False  # some of them trained the user's model
    estimated: tuple[float, ...] = ()  # the levels for which they are too few, and sources stand in
    drift: Drift | None = None  # once an update has found that the rows changed
    censoring: Censoring | None = None  # what was assumed of it, if any time was censored

    def __post_init__(self) -> None:
        _check_table(self)
        if self.class_units is not None:
            require(bool((self.expect("class_units", (None,)) >= 0).all()), "a count is negative")
        require(
            self.rows >= (not self.estimated) and (self.groups is None or self.groups >= 1),
            "no calibration rows",
        )
        whole = self.by is None or self.class_units is not None
        require(not whole or len(self.cells) == 1, "the calibration is incomplete")
        require(self.assurance is None or 0 < self.assurance < 1, "assurance is out of range")

    @property
    def column(self) -> str | None:
        """The column by which coverage is guaranteed."""
        return self.by if self.class_units is None else None


class PredictorState(Message, kw_only=True):
    """All that a predictor knows. It holds no rows, but for a kernel distribution's."""

    site: str | None
    study: str | None  # the fingerprint
    outcome: str | None
    method: Method
    score: str
    confidence_levels: tuple[float, ...]
    seed: int
    given: tuple[str, ...]  # every column of the fitting rows, by which an array's are named
    columns: tuple[Column, ...]  # those that are used, with their known levels
    open_ended: tuple[str, ...]  # columns whose rarer levels are not listed
    labels: tuple[Label, ...]
    ordered_labels: bool
    bounds: Floats
    nonnegative: bool
    rows: int
    grouped: bool
    sources: tuple[SourceRecord, ...]
    notes: tuple[str, ...]
    uses: Uses  # whose predictions come with the rows
    predictor: Predictor
    calibrator: Calibrator
    comparison: Comparison | None = None
    calibration: Calibration | None = None
    extents: dict[str, Extent] | None = None  # of the fitting rows, to which new ones are compared
    trains: bool = False  # the user's model came unfitted
    probe: ModelProbe | None = None  # by which the user's model is known again
    lone_classes: tuple[int, ...] = ()  # that are known from one calibration row alone
    keeps_rows: bool = False  # formats 1 and 2 kept no labelled rows
    private_rows: str | None = None  # the checksum of the file beside this one
    # The estimator's other settings.
    policy: Policy | None = None
    whole_study: Study | None = None
    kernel_settings: NadarayaWatson | None = None
    network_settings: Engression | None = None
    coverage_by: str | None = None
    assurance: float | None = None

    def __post_init__(self) -> None:
        low, high = self.expect("bounds", (2,), finite=False)
        levels, classes = self.confidence_levels, len(self.labels)
        require(low < high and bool(levels) and all(0 < x < 1 for x in levels), "a bad range")
        sets, counted = isinstance(self.calibrator, Sets), isinstance(self.predictor, ClassModel)
        require(sets == (type(self) is SetState) == (classes > 1), "the classes are wrong")
        fits = len(getattr(self.predictor, "counts", self.labels)) == classes
        fits &= not (sets and isinstance(self.predictor, Ridge))
        model = self.predictor.prior if isinstance(self.predictor, Ridge) else self.predictor
        reads = isinstance(model, UsersModel) or getattr(model, "users_weight", None) is not None
        fits &= reads == (self.uses != "own")
        require(
            fits and isinstance(self.calibrator, Residuals) == (self.ridge is not None),
            "a model's task is wrong",
        )
        if (found := self.calibration) is None:
            return
        shapes = [(len(levels), width) for width in self.calibrator.widths(classes)]
        fits = all(cell.limits.shape in shapes for cell in found.cells)
        fits &= not found.full or counted or self.ridge is not None
        fits &= found.censoring is None or isinstance(self.calibrator, Times)
        require(fits, "the thresholds do not match the confidence levels")
        known = found.column in (None, *(column.name for column in self.columns))
        known &= found.class_units is None or len(found.class_units) == classes
        require(known, "the calibration's groups are not known")

    @property
    def ridge(self) -> Ridge | None:
        """The regression whose residuals give the intervals, if one does."""
        if not isinstance(self.calibrator, Residuals):
            return None
        return self.calibrator.errors or (
            self.predictor if isinstance(self.predictor, Ridge) else None
        )

    @property
    def has_exact_limits(self) -> bool:
        """Whether the calibration rows give narrower intervals than the predictor's file alone."""
        found = self.calibration
        return bool(found and found.full and not found.estimated and self.ridge)

    @property
    def censored(self) -> bool:
        """Whether some fitting row's time was."""
        return isinstance(self.calibrator, Times) and self.calibrator.censored

    @property
    def holds_rows(self) -> bool:
        localizer = self.calibrator.localizer
        return localizer is not None and isinstance(localizer.own, KernelDistribution)


class IntervalState(PredictorState):
    KIND: ClassVar[str] = "interval-predictor"


class SetState(PredictorState):
    KIND: ClassVar[str] = "set-predictor"


def _check_table(holder: Cell | Calibration) -> None:
    if holder.table is not None:
        rising = (np.diff(holder.expect("table", (2, TABLE_NODES))) >= 0).all()
        require(bool(rising), "a distribution does not rise")


def rows_path(predictor: FilePath) -> str:
    return os.fspath(predictor) + SUFFIX


def save_predictor(state: PredictorState, rows: PrivateRows | None, path: FilePath) -> None:
    """Write both files or neither. With no rows, remove those of the predictor that was there."""
    if localizer := state.calibrator.localizer:
        state = replace(state, calibrator=replace(state.calibrator, localizer=localizer.for_file()))
    with all_or_nothing([path, rows_path(path)]):
        if rows is not None:
            state = replace(state, private_rows=codec.checksum(codec.to_body(rows)))
        codec.save(state, path)
        if rows is not None:
            codec.save(rows, rows_path(path), private=True)
            return
        with suppress(FedQuantileError, OSError):
            codec.load(rows_path(path), PrivateRows)
            os.remove(rows_path(path))


def load_rows(state: PredictorState, predictor: FilePath) -> PrivateRows | None:
    """The rows that the predictor names by their checksum, if they are there."""
    path = rows_path(predictor)
    if state.private_rows is None:
        return None
    result = "Without it the predictor cannot be updated."
    if state.has_exact_limits:
        result += " The intervals are slightly wider, and still guaranteed."
    if not os.path.exists(path):
        if state.has_exact_limits:
            remark(f"There is no {path}. {result}")
        return None
    try:
        rows = codec.load(path, PrivateRows)
    except FedQuantileError as error:
        warn(CalibrationWarning, f"{error} {result}")
        return None
    fits = codec.digest(rows) == state.private_rows
    if exact := rows.exact:
        cells = state.calibration.cells if state.calibration else ()
        fits &= state.ridge is not None and state.ridge.root.shape == exact.root.shape
        fits &= all((exact.cells == j).sum() == cell.units for j, cell in enumerate(cells))
    if not fits:
        warn(CalibrationWarning, f"{path} belongs to another predictor, and is not used. {result}")
        return None
    return rows
