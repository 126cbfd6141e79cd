"""A fitted conformal predictor as a message, which is what `save` writes."""

from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.neural.engression import Engression
from fedquantile.conformal.neural.fitted import Generator, GeneratorMixture, RatioNetwork
from fedquantile.conformal.outcomes import Label, Uses
from fedquantile.conformal.protocols import BorrowedScores
from fedquantile.conformal.score_model.curves import PROBABILITIES
from fedquantile.conformal.score_model.inputs import ScoreInputs
from fedquantile.conformal.score_model.kernel import KernelDistribution, NadarayaWatson
from fedquantile.conformal.score_model.localizer import Localizer
from fedquantile.conformal.score_model.mixture import AveragedSources
from fedquantile.conformal.score_model.ratio import ClassifierRatio
from fedquantile.data.meaning.units import Extent
from fedquantile.data.study import Column, Study
from fedquantile.errors import InputError
from fedquantile.predictor.stack import Stack
from fedquantile.release.message import Message, require
from fedquantile.release.messages.conformal import LocationScale
from fedquantile.release.policy import Policy

Method: TypeAlias = Literal["pfcp", "glcp", "split"]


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


class Calibration(Message):
    """The threshold on the conformity for each level."""

    thresholds: Floats
    rows: int
    groups: int | None  # only where some group has several rows
    notes: tuple[str, ...]

    def __post_init__(self) -> None:
        self.expect("thresholds", (None,), finite=False)
        require(self.rows >= 1 and (self.groups is None or self.groups >= 1), "no calibration rows")


class SavedLocalizer(Message, kw_only=True, omit_defaults=True):
    """One of `own`, `kernel`, `generator` and `probe`; and a mixture with its ratio, or neither."""

    inputs: ScoreInputs
    unit: float
    own: LocationScale | None = None
    kernel: KernelDistribution | None = None
    generator: Generator | None = None
    probe: Floats | None = None  # of a user's distribution, by which to know it again
    averaged: AveragedSources | None = None
    classifier: ClassifierRatio | None = None
    network_mixture: GeneratorMixture | None = None
    network_ratio: RatioNetwork | None = None
    weight: float = 1.0

    def __post_init__(self) -> None:
        own = sum(part is not None for part in (self.own, self.kernel, self.generator, self.probe))
        mixtures = sum(part is not None for part in (self.averaged, self.network_mixture))
        ratios = sum(part is not None for part in (self.classifier, self.network_ratio))
        require(own == 1 and mixtures == ratios <= 1, "the score's distribution is incomplete")
        require(0 < self.unit < 1e100 and 0 <= self.weight < 1e12, "a weight is out of range")
        models = (self.own, self.averaged.model if self.averaged else None)
        tables = [model.location for model in models if model is not None]
        tables += [self.classifier.in_x] if self.classifier else []
        fits = all(len(table.effects) == len(self.inputs.centre) for table in tables)
        fits &= self.kernel is None or self.kernel.features.shape[1] == self.inputs.n_terms
        require(fits, "the score's distribution does not match the columns")
        if self.probe is not None:
            self.expect("probe", (3, len(PROBABILITIES)))

    @classmethod
    def of(cls, localizer: Localizer) -> "SavedLocalizer":
        parts: dict[str, Any] = {}
        if type(localizer.own) in _FIELDS:
            parts[_FIELDS[type(localizer.own)]] = localizer.own
        else:
            parts["probe"] = _probe(localizer.own, localizer.inputs)
        if localizer.borrowed is not None:
            parts["weight"] = float(localizer.borrowed.weight)
            for part in localizer.borrowed[:2]:
                if type(part) not in _FIELDS:
                    raise InputError(
                        f"A {type(part).__name__} is not one of the library's mixtures or ratios, "
                        "so this predictor cannot be saved. Fit it with summaries as sources."
                    )
                parts[_FIELDS[type(part)]] = part
        return cls(inputs=localizer.inputs, unit=localizer.unit, **parts)

    def restore(self, distribution: Any, source: str) -> Localizer:
        """The localizer, with the user's fitted `distribution` if it had one."""
        if self.probe is not None and not self._recognises(distribution):
            raise InputError(
                f"{source} was calibrated with a distribution of your own, which is not saved. "
                "Pass that fitted object, the predictor's distribution_, as distribution=."
            )
        mixture, ratio = (
            self.averaged or self.network_mixture,
            self.classifier or self.network_ratio,
        )
        borrowed = BorrowedScores(mixture, ratio, {}, self.weight) if mixture and ratio else None
        own = self.own or self.kernel or self.generator or distribution
        return Localizer(self.inputs, self.unit, own, borrowed)

    def _recognises(self, distribution: Any) -> bool:
        try:
            probe = _probe(distribution, self.inputs)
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
    stack: Stack | None
    localizer: SavedLocalizer | None = None
    comparison: Comparison | None = None
    calibration: Calibration | None = None
    # The estimator's other settings. Format 1 has none of these.
    policy: Policy | None = None
    whole_study: Study | None = None
    kernel_settings: NadarayaWatson | None = None
    network_settings: Engression | None = None
    extents: dict[str, Extent] | None = None  # of the fitting rows, to which new ones are compared

    def __post_init__(self) -> None:
        low, high = self.expect("bounds", (2,), finite=False)
        levels = self.confidence_levels
        require(low < high and bool(levels) and all(0 < x < 1 for x in levels), "a bad range")
        require((self.uses == "own") == (self.stack is not None), "the predictor is missing")
        calibrated = self.calibration is None or len(self.calibration.thresholds) == len(levels)
        require(calibrated, "the thresholds do not match the confidence levels")
        require(len(self.labels) > 1 if type(self) is SetState else not self.labels, "bad classes")


class IntervalState(PredictorState):
    KIND: ClassVar[str] = "interval-predictor"


class SetState(PredictorState):
    KIND: ClassVar[str] = "set-predictor"


_FIELDS: dict[type, str] = {
    LocationScale: "own",
    KernelDistribution: "kernel",
    Generator: "generator",
    AveragedSources: "averaged",
    ClassifierRatio: "classifier",
    GeneratorMixture: "network_mixture",
    RatioNetwork: "network_ratio",
}


def _probe(distribution: Any, inputs: ScoreInputs) -> Floats:
    features = np.outer([-0.5, 0.0, 0.5], np.ones(inputs.n_terms))
    return np.asarray(distribution.quantiles(features, PROBABILITIES.copy()), dtype=float)
