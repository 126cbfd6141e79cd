"""A fitted conformal predictor as a message, which is what `save` writes."""

from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.curves import PROBABILITIES, TABLE_NODES
from fedquantile.conformal.drift import Reference
from fedquantile.conformal.full import REACHES
from fedquantile.conformal.kernel import KernelDistribution, NadarayaWatson
from fedquantile.conformal.localizer import LayerDistribution, Localizer
from fedquantile.conformal.neural.engression import Engression
from fedquantile.conformal.neural.fitted import Generator, GeneratorMixture, RatioNetwork
from fedquantile.conformal.outcomes import Label, Uses
from fedquantile.conformal.predictors.class_model import ClassModel
from fedquantile.conformal.predictors.layer import Layer
from fedquantile.conformal.predictors.terms import Terms
from fedquantile.conformal.protocols import BorrowedScores
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.messages.conformal import LocationScale
from fedquantile.disclosure.policy import Policy
from fedquantile.errors import InputError
from fedquantile.legacy.score_model import AveragedSources, ClassifierRatio, ScoreInputs
from fedquantile.legacy.stack import Stack
from fedquantile.study.column import Column
from fedquantile.study.study import Study
from fedquantile.tables.checks.units import Extent

Method: TypeAlias = Literal["pfcp", "glcp", "split"]
Censoring: TypeAlias = Literal["any", "independent"]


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


class UpperBounds(Message):
    """Of a time to an event: which rows get an upper bound, as the fitting rows suggested."""

    horizon: Floats  # one number: the greatest prediction of such a row
    share: float  # of the fitting rows
    censored: bool  # whether any of those was

    def __post_init__(self) -> None:
        self.expect("horizon", (1,), finite=False)
        require(0 <= self.share <= 1, "a share is out of range")


class Cell(Message, kw_only=True):
    """The calibration of one group under `coverage_by`, or of all rows."""

    level: str | None  # of the column; None for all rows, or for those where it is empty
    units: int  # the rows, or groups of rows, that calibrated it
    # (confidence levels, ...): a threshold on V; one for each class; or a layer's two limits on
    # t, which in full conformal prediction are tabulated at `REACHES`.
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

    thresholds: Floats | None = None  # format 1 has these in place of `cells`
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
    private_rows: str | None = None  # the checksum of the file that gives the exact limits
    censoring: Censoring | None = None  # what was assumed of it, if any time was censored

    def __post_init__(self) -> None:
        _check_table(self)
        if self.thresholds is not None:
            self.expect("thresholds", (None,), finite=False)
        if self.class_units is not None:
            require(bool((self.expect("class_units", (None,)) >= 0).all()), "a count is negative")
        require(self.rows >= 1 and (self.groups is None or self.groups >= 1), "no calibration rows")
        whole = self.by is None or self.class_units is not None
        require(not whole or len(self.every_cell) == 1, "the calibration is incomplete")
        require(self.assurance is None or 0 < self.assurance < 1, "assurance is out of range")

    @property
    def column(self) -> str | None:
        """The column by which coverage is guaranteed."""
        return self.by if self.class_units is None else None

    @property
    def every_cell(self) -> tuple[Cell, ...]:
        if self.thresholds is None:
            return self.cells
        floors = np.full(len(self.thresholds), -np.inf)
        units, limits = self.groups or self.rows, self.thresholds[:, None]
        return (Cell(level=None, units=units, limits=limits, floors=floors),)


class SavedLocalizer(Message, kw_only=True, omit_defaults=True):
    """One of `layer`, `own`, `kernel`, `generator` and `probe`, and at most one mixture."""

    terms: Terms | None = None
    unit: float
    layer: LayerDistribution | None = None
    kernel: KernelDistribution | None = None
    generator: Generator | None = None
    probe: Floats | None = None  # of a user's distribution, by which to know it again
    layer_mixture: LayerDistribution | None = None
    network_mixture: GeneratorMixture | None = None
    network_ratio: RatioNetwork | None = None
    # Format 1 alone has these.
    inputs: ScoreInputs | None = None
    own: LocationScale | None = None
    averaged: AveragedSources | None = None
    classifier: ClassifierRatio | None = None
    weight: float = 1.0

    def __post_init__(self) -> None:
        own = _count(self.layer, self.own, self.kernel, self.generator, self.probe)
        mixtures = _count(self.averaged, self.network_mixture)
        complete = own == _count(self.terms, self.inputs) == 1
        complete &= mixtures == _count(self.classifier, self.network_ratio)
        complete &= mixtures + _count(self.layer_mixture) <= 1
        require(complete, "the score's distribution is incomplete")
        require(0 < self.unit < 1e100 and 0 <= self.weight < 1e12, "a weight is out of range")
        models = (self.own, self.averaged.model if self.averaged else None)
        tables = [model.location for model in models if model is not None]
        tables += [self.classifier.in_x] if self.classifier else []
        fits = all(self.inputs and len(t.effects) == len(self.inputs.centre) for t in tables)
        fits &= self.kernel is None or self.kernel.features.shape[1] == self._inputs.n_terms
        require(fits, "the score's distribution does not match the columns")
        if self.probe is not None:
            self.expect("probe", (3, len(PROBABILITIES)))

    @property
    def _inputs(self) -> Terms | ScoreInputs:
        inputs = self.terms or self.inputs
        assert inputs is not None
        return inputs

    @classmethod
    def of(cls, localizer: Localizer) -> "SavedLocalizer":
        own, inputs = localizer.own, localizer.inputs
        parts: dict[str, Any] = {_FIELDS[type(inputs)]: inputs}
        if isinstance(own, AveragedSources):
            parts["own"] = own.model
        elif isinstance(own, LayerDistribution):
            parts["layer"] = own
        elif type(own) in _FIELDS:
            parts[_FIELDS[type(own)]] = own
        else:
            parts["probe"] = _probe(own, inputs.n_terms)
        if localizer.borrowed is not None:
            parts["weight"] = float(localizer.borrowed.weight)
            for part in localizer.borrowed[:2]:
                if type(part) in _FIELDS:
                    parts[_FIELDS[type(part)]] = part
                elif part is not None:
                    raise InputError(
                        f"A {type(part).__name__} is not one of the library's mixtures or ratios, "
                        "so this predictor cannot be saved. Fit it with summaries as sources."
                    )
        return cls(unit=localizer.unit, **parts)

    def restore(self, distribution: Any, source: str) -> Localizer:
        """The localizer, with the user's fitted `distribution` if it had one."""
        if self.probe is not None and not self._recognises(distribution):
            raise InputError(
                f"{source} was calibrated with a distribution of your own, which is not saved. "
                "Pass that fitted object, the predictor's distribution_, as distribution=."
            )
        mixture = self.layer_mixture or self.averaged or self.network_mixture
        ratio = self.classifier or self.network_ratio
        borrowed = BorrowedScores(mixture, ratio, {}, self.weight) if mixture else None
        own = AveragedSources(self.own) if self.own else self.layer or self.kernel or self.generator
        return Localizer(self._inputs, self.unit, own or distribution, borrowed)

    def _recognises(self, distribution: Any) -> bool:
        try:
            probe = _probe(distribution, self._inputs.n_terms)
        except (AttributeError, ValueError):
            return False
        assert self.probe is not None
        return probe.shape == self.probe.shape and np.allclose(
            probe, self.probe, 1e-6, 1e-9 * self.unit
        )


class PredictorState(Message, kw_only=True):
    """All that a predictor knows. It holds no rows, unless its localizer has a `kernel`."""

    site: str | None
    study: str | None  # the fingerprint
    outcome: str | None
    method: Method
    score: str
    uses: Uses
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
    layer: Layer | None = None  # the library's own predictor of a number
    class_model: ClassModel | None = None
    stack: Stack | None = None  # either, in format 1
    error_layer: Layer | None = None  # of the signed errors of any predictor
    reads_layer: bool = False  # intervals come straight from a layer's residuals
    localizer: SavedLocalizer | None = None
    comparison: Comparison | None = None
    calibration: Calibration | None = None
    # The estimator's other settings. Format 1 has none of these.
    policy: Policy | None = None
    whole_study: Study | None = None
    kernel_settings: NadarayaWatson | None = None
    network_settings: Engression | None = None
    coverage_by: str | None = None
    assurance: float | None = None
    extents: dict[str, Extent] | None = None  # of the fitting rows, to which new ones are compared
    upper_bounds: UpperBounds | None = None  # if the outcome is a time to an event

    def __post_init__(self) -> None:
        low, high = self.expect("bounds", (2,), finite=False)
        levels = self.confidence_levels
        require(low < high and bool(levels) and all(0 < x < 1 for x in levels), "a bad range")
        own = _count(self.layer, self.class_model, self.stack)
        require(own == (self.uses == "own"), "the predictor is missing")
        require(len(self.labels) > 1 if type(self) is SetState else not self.labels, "bad classes")
        outputs = len(self.class_model.counts) if self.class_model else len(self.labels)
        layers = _count(self.layer, self.error_layer)
        require(outputs == len(self.labels) and not (outputs and layers), "a model's task is wrong")
        require(layers > 0 if self.reads_layer else not self.error_layer, "a layer is missing")
        if self.calibration is not None:
            self._check(self.calibration)

    def _check(self, calibration: Calibration) -> None:
        width = len(self.labels) or 1
        if self.reads_layer:
            width = 2 * len(REACHES) if calibration.full else 2
        shape = (len(self.confidence_levels), 1 if calibration.thresholds is not None else width)
        fits = all(cell.limits.shape == shape for cell in calibration.every_cell)
        fits &= calibration.thresholds is None or not self.reads_layer
        fits &= not calibration.full or self.reads_layer or self.class_model is not None
        timed = self.reads_layer and self.upper_bounds is not None and not calibration.full
        fits &= calibration.censoring is None or timed
        require(fits, "the thresholds do not match the confidence levels")
        counted = calibration.class_units is None or len(calibration.class_units) == len(
            self.labels
        )
        known = calibration.column in (None, *(column.name for column in self.columns))
        require(counted and known, "the calibration's groups are not known")


class IntervalState(PredictorState):
    KIND: ClassVar[str] = "interval-predictor"


class SetState(PredictorState):
    KIND: ClassVar[str] = "set-predictor"


_FIELDS: dict[type, str] = {
    Terms: "terms",
    ScoreInputs: "inputs",
    LayerDistribution: "layer_mixture",
    KernelDistribution: "kernel",
    Generator: "generator",
    AveragedSources: "averaged",
    ClassifierRatio: "classifier",
    GeneratorMixture: "network_mixture",
    RatioNetwork: "network_ratio",
}


def _check_table(holder: Cell | Calibration) -> None:
    if holder.table is not None:
        rising = (np.diff(holder.expect("table", (2, TABLE_NODES))) >= 0).all()
        require(bool(rising), "a distribution does not rise")


def _count(*parts: object) -> int:
    return sum(part is not None for part in parts)


def _probe(distribution: Any, terms: int) -> Floats:
    features = np.outer([-0.5, 0.0, 0.5], np.ones(terms))
    return np.asarray(distribution.quantiles(features, PROBABILITIES.copy()), dtype=float)
