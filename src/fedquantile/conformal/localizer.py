"""The score's distribution at the target: its own estimate, aggregated with what it borrows.

The default intervals need none of this: they come straight from a regression's residuals.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, ClassVar, TypeAlias, cast

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Floats
from fedquantile.conformal.curves import (
    LOGITS,
    PROBABILITIES,
    Curve,
    Tilted,
    aggregate,
    curve_through,
    tilt,
)
from fedquantile.conformal.kernel import KernelDistribution
from fedquantile.conformal.neural.network import Generator, GeneratorMixture, RatioNetwork
from fedquantile.conformal.predictors.ridge import Ridge
from fedquantile.conformal.predictors.terms import Terms, with_numbers
from fedquantile.conformal.protocols import Borrowed, ScoreFeatures
from fedquantile.conformal.scores import checked
from fedquantile.disclosure.message import Message, require
from fedquantile.errors import InputError
from fedquantile.legacy.score_model import AveragedSources, ClassifierRatio, ScoreInputs
from fedquantile.tables.table import Table

_LARGEST = 1e90


class RidgeDistribution(Message, tag=True):
    """A regression of the score, and its studentised residual's quantiles at `PROBABILITIES`."""

    ridge: Ridge
    standard: Floats
    reads_table: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.expect("standard", (len(LOGITS),))

    def quantiles(self, rows: ScoreFeatures, probabilities: Floats) -> Floats:
        features = self.ridge.prior.features(with_numbers(rows.table, rows.derived))
        standard = np.interp(probabilities, PROBABILITIES, self.standard)
        outcomes = self.ridge.at_features(features).outcomes(standard[:, None])
        return np.clip(outcomes.T, -_LARGEST, _LARGEST)


class UsersDistribution(Message, tag=True):
    """What a file keeps of one: its quantiles at three rows, by which to know it again."""

    probe: Floats

    def __post_init__(self) -> None:
        self.expect("probe", (3, len(PROBABILITIES)))


Distribution: TypeAlias = (
    RidgeDistribution | AveragedSources | KernelDistribution | Generator | UsersDistribution
)


class Localizer(Message, kw_only=True):
    """One fixed function from a row to its score's distribution."""

    inputs: Terms | ScoreInputs
    unit: float  # the scores' typical size
    own: Distribution  # in memory, a user's fitted object itself
    mixture: RidgeDistribution | AveragedSources | GeneratorMixture | None = None
    ratio: RatioNetwork | ClassifierRatio | None = None
    weight: float = 1.0  # of the tilted part against the target's own; the paper's is 1

    def __post_init__(self) -> None:
        require(0 < self.unit < 1e100 and 0 <= self.weight < 1e12, "a weight is out of range")
        fits = (
            not isinstance(self.own, KernelDistribution)
            or self.own.features.shape[1] == self.inputs.n_terms
        )
        require(fits, "the score's distribution does not match the columns")

    @property
    def is_default(self) -> bool:
        return hasattr(self.own, "reads_table")

    def features(self, table: Table, derived: Mapping[str, Floats]) -> ScoreFeatures:
        return ScoreFeatures(
            table, self.inputs.score_inputs(table, derived), self.inputs.n_terms, derived
        )

    def curve(self, table: Table, derived: Mapping[str, Floats]) -> Curve:
        rows, own = self.features(table, derived), cast(Any, self.own)
        given = rows if self.is_default else rows.features.copy()
        curve = self._curve(own.quantiles(given, PROBABILITIES.copy()), rows)
        return curve if self.mixture is None else aggregate(curve, self._tilted(rows), self.weight)

    def borrowing(
        self, borrowed: Borrowed, rows: ScoreFeatures
    ) -> tuple["Localizer", dict[str, float]]:
        """With the sources' part, and each one's mean share of it: w r(x) / (1 + w r(x)) in all."""
        joined = replace(self, mixture=borrowed.mixture, ratio=borrowed.ratio)
        mass = self.weight * joined._tilted(rows).mass
        part = float(np.mean(mass / (1 + mass)))
        return joined, {site: part * share for site, share in borrowed.shares.items()}

    def for_file(self) -> "Localizer":
        if isinstance(self.own, Message):
            return self
        return replace(self, own=UsersDistribution(self._probe(self.own)))

    def with_users(self, distribution: Any, source: str) -> "Localizer":
        """The inverse of `for_file`, given the user's fitted `distribution` if there was one."""
        if not isinstance(self.own, UsersDistribution):
            return self
        with suppress(AttributeError, ValueError):
            if np.allclose(self._probe(distribution), self.own.probe, 1e-6, 1e-9 * self.unit):
                return replace(self, own=distribution)
        raise InputError(
            f"{source} was calibrated with a distribution of your own, which is not saved. "
            "Pass that fitted object, the predictor's distribution_, as distribution=."
        )

    def _probe(self, distribution: Any) -> Floats:
        features = np.outer([-0.5, 0.0, 0.5], np.ones(self.inputs.n_terms))
        return np.asarray(distribution.quantiles(features, PROBABILITIES.copy()), dtype=float)

    def _curve(self, quantiles: Floats, rows: ScoreFeatures) -> Curve:
        shape = (len(rows.inputs), len(PROBABILITIES))
        return curve_through(checked(quantiles, shape, "distribution"), self.unit)

    def _tilted(self, rows: ScoreFeatures) -> Tilted:
        assert self.mixture is not None
        mixed = self._curve(self.mixture.quantiles(rows, PROBABILITIES), rows)
        if self.ratio is None:
            return Tilted(mixed, np.ones(len(rows.inputs)))
        logs = self.ratio.log_ratio(rows, mixed.scores.T, PROBABILITIES)
        return tilt(mixed, checked(logs, mixed.scores.T.shape, "density ratio", inf=True).T)
