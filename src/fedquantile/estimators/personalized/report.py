"""Did borrowing help? The whole method is cross-validated on the fitting rows, both ways."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.localizer import Sample, at_most
from fedquantile.conformal.metrics import row_scores
from fedquantile.conformal.mixture import Source
from fedquantile.conformal.rules import IntervalRule
from fedquantile.estimators.personalized.fitting import Fitting
from fedquantile.estimators.personalized.state import Comparison
from fedquantile.estimators.personalized.text import as_html, as_text

_FOLDS = 5
_MAX_ROWS = 3_000


@dataclass(frozen=True, eq=False, repr=False)
class BorrowingReport:
    """`measure` alone and with borrowing, from the target's fitting `rows`. Lower is better.

    `gain` is `alone` less `borrowing`, and `std_error` is that difference's. `weights` is the
    predictor's `source_weights_`.
    """

    measure: str
    confidence_level: float
    rows: int
    alone: float
    borrowing: float
    std_error: float
    weights: pd.DataFrame

    @property
    def gain(self) -> float:
        return self.alone - self.borrowing

    def __repr__(self) -> str:
        return as_text(*self._content())

    def _repr_html_(self) -> str:
        return as_html(*self._content())

    def _content(self) -> tuple[str, dict[str, str], pd.DataFrame]:
        if abs(self.gain) <= 2 * self.std_error:
            verdict = "No clear difference"
        else:
            verdict = "Borrowing helped" if self.gain > 0 else "Borrowing did worse"
        share = f" ({self.gain / self.alone:.0%})" if self.alone > 0 else ""
        facts = {
            "alone": f"{self.alone:.4g}",
            "with borrowing": f"{self.borrowing:.4g}",
            "gain": f"{self.gain:.3g}{share}, standard error {self.std_error:.2g}",
        }
        title = f"{verdict}: {self.measure} at {self.confidence_level}, on {self.rows} fitting rows"
        return title, facts, self.weights


def compare(fitting: Fitting, confidence_level: float) -> Comparison:
    """Paired losses of each fitting row, under methods fitted without its fold."""
    rng = np.random.default_rng([fitting.settings.seed, 2])
    rows = at_most(len(fitting.sample.y), fitting.settings.seed, _MAX_ROWS)
    sample = fitting.sample.take(rows)
    units = np.arange(len(rows)) if sample.groups is None else sample.groups
    count = int(units.max()) + 1
    folds = (rng.permutation(count) % _FOLDS)[units] if count > 1 else np.arange(len(rows)) % 2
    lone = replace(sample, predicted=fitting.alone.take(rows))
    alone = _losses(fitting, lone, (), folds, confidence_level)
    borrowing = alone
    if fitting.sources or not np.array_equal(lone.predicted.values, sample.predicted.values):
        borrowing = _losses(fitting, sample, fitting.sources, folds, confidence_level)
    gains = alone - borrowing
    totals = np.bincount(units, gains - gains.mean())
    error = np.sqrt(totals @ totals * count / max(count - 1, 1)) / len(rows)
    return Comparison(
        confidence_level, len(rows), float(alone.mean()), float(borrowing.mean()), float(error)
    )


def _losses(
    fitting: Fitting, sample: Sample, sources: Sequence[Source], folds: Ints, level: float
) -> Floats:
    """Interval scores or set sizes, at the threshold that covers `level` of the held-out rows."""
    rule, held_out = fitting.rule, []
    values, losses = np.empty(len(folds)), np.empty(len(folds))
    for fold in np.unique(folds):
        rows = np.flatnonzero(folds == fold)
        localizer = fitting.localizer(sample.take(np.flatnonzero(folds != fold)), sources)
        part = sample.take(rows)
        curve = localizer.curve(part.table, rule.hints(part.predicted)) if localizer else None
        values[rows] = rule.conformity(curve, part.y, part.predicted)
        held_out.append((rows, part, curve))
    threshold = np.quantile(values, [level], method="inverted_cdf")
    for rows, part, curve in held_out:
        regions = rule.regions(curve, threshold, part.predicted)[:, :, 0]
        if isinstance(rule, IntervalRule):
            losses[rows] = row_scores(np.asarray(part.y, float), regions.astype(float), level)
        else:
            losses[rows] = regions.sum(axis=1)
    return losses
