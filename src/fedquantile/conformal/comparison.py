"""Did borrowing help? The whole method is cross-validated on the fitting rows, both ways."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.fitting import Fitting
from fedquantile.conformal.full import passing, ranked, tails_of
from fedquantile.conformal.learning import Models, learn_localizer
from fedquantile.conformal.ranks import ranks_outside
from fedquantile.conformal.rules import IntervalRule
from fedquantile.conformal.state import Comparison
from fedquantile.conformal.text import as_html, as_text
from fedquantile.metrics import mean_and_error, row_scores
from fedquantile.tables.splits import COMPARISON, at_most, make_folds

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
    """Paired losses of each fitting row, under models that were fitted without it."""
    some = at_most(len(fitting.rows), fitting.settings.seed, _MAX_ROWS)
    alone = borrowing = _losses(fitting, some, confidence_level)
    if fitting.models.predictor_weights or fitting.models.score_weights:
        alone = _losses(fitting.alone(), some, confidence_level)
    error = np.nan_to_num(mean_and_error(alone - borrowing, fitting.rows.take(some).people)[1])
    return Comparison(
        confidence_level, len(some), float(alone.mean()), float(borrowing.mean()), float(error)
    )


def _losses(fitting: Fitting, some: Ints, level: float) -> Floats:
    """Interval scores or set sizes, at the limits that cover `level` of the held-out rows."""
    rule, models = fitting.rule, fitting.models
    if fitting.settings.reads_layer():
        assert isinstance(rule, IntervalRule)
        return _layer_losses(models, rule, level)[some]
    rows, held_out = models.rows.take(some), []
    rng = np.random.default_rng([fitting.settings.seed, COMPARISON])
    values, losses = np.empty((2, len(rows)))
    likeliest_first = fitting.settings.method != "split"
    for fold in make_folds(len(rows), rows.groups, rng, _FOLDS):
        part, curve = rows.take(fold), None
        if models.localizer is not None:
            localizer = learn_localizer(fitting.settings, rule, rows.take(~fold), fitting.usable)[0]
            curve = localizer.curve(part.table, rule.derived(part.predicted))
        if isinstance(rule, IntervalRule):
            values[fold], every = rule.conformity(curve, part.y, part.predicted), np.zeros(0)
        else:
            every = rule.values(curve, part.predicted, likeliest_first)
            values[fold] = every[np.arange(len(part)), part.y]
        held_out.append((fold, part, curve, every))
    threshold = np.quantile(values, [level], method="inverted_cdf")
    for fold, part, curve, every in held_out:
        if isinstance(rule, IntervalRule):
            bounds = rule.regions(curve, threshold, part.predicted)[:, :, 0]
            losses[fold] = row_scores(part.y, bounds, level)
        else:
            losses[fold] = rule.sets(every, threshold, part.predicted).sum(axis=(1, 2))
    return losses


def _layer_losses(models: Models, rule: IntervalRule, level: float) -> Floats:
    fit, rows = models.last_layer, models.rows
    placed = fit.placed(0.0 if models.errors is None else rule.point(rows.predicted))
    tails = tails_of(max(ranks_outside(level, len(rows)), 1), level, fit.layer.prior, None)
    ones = np.ones(len(rows))
    limits = ranked(*passing(fit.held_out, ones, [ones], tails), tails)
    low, high = rule.bounds
    low = max(low, 0) if rows.y.min() >= 0 else low
    return row_scores(rows.y, np.clip(placed.outcomes(limits[:, None]).T, low, high), level)
