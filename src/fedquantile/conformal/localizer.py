"""The score's distribution at the target: its own estimate, aggregated with what it borrows.

The default intervals need none of this: they read their layer directly.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.aggregate import Tilted, aggregate, tilt
from fedquantile.conformal.curves import LOGITS, PROBABILITIES, Curve, curve_through
from fedquantile.conformal.predictors.layer import Layer
from fedquantile.conformal.predictors.terms import Terms, encoded, with_numbers
from fedquantile.conformal.protocols import BorrowedScores, FittedDistribution, ScoreFeatures
from fedquantile.conformal.rules import checked
from fedquantile.disclosure.message import Message
from fedquantile.legacy.score_model import AveragedSources, ScoreInputs
from fedquantile.tables.table import Table

_FEATURE_REACH = 3.0  # in spreads
_LARGEST = 1e90


class LayerDistribution(Message):
    """A layer of the score, and the quantiles of its studentised residual at `PROBABILITIES`."""

    layer: Layer
    standard: Floats

    def __post_init__(self) -> None:
        self.expect("standard", (len(LOGITS),))

    def quantiles(self, rows: ScoreFeatures, probabilities: Floats) -> Floats:
        placed = self.layer.at(with_numbers(rows.table, rows.derived))
        standard = np.interp(probabilities, PROBABILITIES, self.standard)
        return np.clip(placed.outcomes(standard[:, None]).T, -_LARGEST, _LARGEST)


@dataclass(frozen=True)
class Localizer:
    """One fixed function from a row to its score's distribution."""

    inputs: Terms | ScoreInputs
    unit: float  # the scores' typical size
    own: LayerDistribution | AveragedSources | FittedDistribution
    borrowed: BorrowedScores | None = None

    def curve(self, table: Table, derived: Mapping[str, Floats]) -> Curve:
        rows = score_features(self.inputs, table, derived)
        if isinstance(self.own, LayerDistribution | AveragedSources):
            quantiles = self.own.quantiles(rows, PROBABILITIES)
        else:
            quantiles = self.own.quantiles(rows.features.copy(), PROBABILITIES.copy())
        own = self._curve(quantiles, rows)
        if self.borrowed is None:
            return own
        return aggregate(own, self._tilted(self.borrowed, rows), self.borrowed.weight)

    def source_shares(self, table: Table, derived: Mapping[str, Floats]) -> dict[str, float]:
        """Each source's part of the aggregate, w r(x) / (1 + w r(x)) on average at these rows."""
        if self.borrowed is None:
            return {}
        rows = score_features(self.inputs, table, derived)
        mass = self.borrowed.weight * self._tilted(self.borrowed, rows).mass
        part = float(np.mean(mass / (1 + mass)))
        return {site: part * share for site, share in self.borrowed.shares.items()}

    def _curve(self, quantiles: Floats, rows: ScoreFeatures) -> Curve:
        shape = (len(rows.inputs), len(PROBABILITIES))
        return curve_through(checked(quantiles, shape, "distribution"), self.unit)

    def _tilted(self, borrowed: BorrowedScores, rows: ScoreFeatures) -> Tilted:
        mixed = self._curve(borrowed.mixture.quantiles(rows, PROBABILITIES), rows)
        if borrowed.ratio is None:
            return Tilted(mixed, np.ones(len(rows.inputs)))
        logs = borrowed.ratio.log_ratio(rows, mixed.scores.T, PROBABILITIES)
        return tilt(mixed, checked(logs, mixed.scores.T.shape, "density ratio", inf=True).T)


def score_features(
    inputs: Terms | ScoreInputs, table: Table, derived: Mapping[str, Floats]
) -> ScoreFeatures:
    if isinstance(inputs, ScoreInputs):
        return ScoreFeatures(table, inputs.standard(table, derived), inputs.n_terms, derived)
    standard = inputs.standard(inputs.filled(encoded(table, inputs.columns)), _FEATURE_REACH)
    return ScoreFeatures(table, standard.T, inputs.n_terms, derived)
