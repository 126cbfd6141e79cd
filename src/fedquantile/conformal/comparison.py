"""Did borrowing help? The whole method is cross-validated on the fitting rows, both ways."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from fedquantile.arrays import Bools, Floats
from fedquantile.conformal.fitting import Fitting
from fedquantile.conformal.rules import IntervalRule
from fedquantile.conformal.score_model.mixture import Source
from fedquantile.conformal.state import Comparison
from fedquantile.conformal.text import as_html, as_text
from fedquantile.data.rows import Rows
from fedquantile.data.splits import COMPARISON, at_most, make_folds
from fedquantile.metrics import mean_and_error, row_scores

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
    rng = np.random.default_rng([fitting.settings.seed, COMPARISON])
    rows = at_most(len(fitting.sample.y), fitting.settings.seed, _MAX_ROWS)
    sample = fitting.sample.take(rows)
    folds = make_folds(len(rows), sample.groups, rng, _FOLDS)
    lone = replace(sample, predictions=fitting.alone.take(rows))
    alone = _losses(fitting, lone, (), folds, confidence_level)
    borrowing = alone
    if fitting.sources or not np.array_equal(lone.predicted.values, sample.predicted.values):
        borrowing = _losses(fitting, sample, fitting.sources, folds, confidence_level)
    error = np.nan_to_num(mean_and_error(alone - borrowing, sample.units)[1])
    return Comparison(
        confidence_level, len(rows), float(alone.mean()), float(borrowing.mean()), float(error)
    )


def _losses(
    fitting: Fitting, sample: Rows, sources: Sequence[Source], folds: Bools, level: float
) -> Floats:
    """Interval scores or set sizes, at the threshold that covers `level` of the held-out rows."""
    rule, held_out = fitting.rule, []
    values, losses = np.empty(len(sample)), np.empty(len(sample))
    for fold in folds:
        rows = np.flatnonzero(fold)
        localizer = fitting.localizer(sample.take(~fold), sources)
        part = sample.take(rows)
        curve = localizer.curve(part.table, rule.derived(part.predicted)) if localizer else None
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
