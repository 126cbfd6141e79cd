"""Did borrowing help? The whole method is cross-validated on the fitting rows, both ways."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.calibrators import Residuals
from fedquantile.conformal.fitting import Sources, learn
from fedquantile.conformal.full import passing, ranked, tails_of
from fedquantile.conformal.learning import Fitting, learn_localizer
from fedquantile.conformal.ranks import ranks_outside
from fedquantile.conformal.scores import IntervalRule
from fedquantile.conformal.state import Comparison
from fedquantile.conformal.text import change, verdict, weights_blocks
from fedquantile.document import Block, Text, to_notebook, to_text
from fedquantile.metrics import mean_and_error, row_scores
from fedquantile.tables.splits import COMPARISON, at_most, make_folds
from fedquantile.wording import counted, percent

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
        return to_text(self.blocks())

    def _repr_html_(self) -> str:
        return to_notebook(self.blocks())

    def blocks(self) -> Iterator[Block]:
        yield Text(
            f"By cross-validation on {counted(self.rows, 'fitting row')}, at "
            f"{percent(self.confidence_level)}, "
            + change(self.measure, self.alone, self.gain, self.std_error),
            f"Borrowing {verdict(self.gain, self.std_error)}.",
        )
        yield from weights_blocks(self.weights)


def compare(fitting: Fitting, confidence_level: float) -> Comparison:
    """Paired losses of each fitting row, under models that were fitted without it."""
    some = _judged(fitting)
    alone = borrowing = _losses(fitting, some, confidence_level)
    if fitting.predictor_weights or fitting.score_weights:
        none = Sources(None, earlier=fitting.outdated, changed=True)
        without = learn(fitting.settings, fitting.rule, fitting.given, none, fitting.full)
        alone = _losses(without, some, confidence_level)
    error = np.nan_to_num(mean_and_error(alone - borrowing, fitting.rows.take(some).people)[1])
    return Comparison(
        confidence_level, len(some), float(alone.mean()), float(borrowing.mean()), float(error)
    )


def held_out_loss(fitting: Fitting, level: float) -> float:
    return float(_losses(fitting, _judged(fitting), level).mean())


def _judged(fitting: Fitting) -> Ints:
    first = fitting.outdated * (len(fitting.rows) - fitting.outdated >= _FOLDS)
    return first + at_most(len(fitting.rows) - first, fitting.settings.seed, _MAX_ROWS)


def _losses(fitting: Fitting, some: Ints, level: float) -> Floats:
    """Interval scores or set sizes, at the limits that cover `level` of the held-out rows."""
    rule = fitting.rule
    if isinstance(fitting.calibrator, Residuals):
        return _residual_losses(fitting, fitting.calibrator, some, level)[some]
    rows, held_out = fitting.rows.take(some), []
    rng = np.random.default_rng([fitting.settings.seed, COMPARISON])
    values, losses = np.empty((2, len(rows)))
    likeliest_first = fitting.settings.method != "split"
    for fold in make_folds(len(rows), rows.groups, rng, _FOLDS):
        part, curve = rows.take(fold), None
        if fitting.calibrator.localizer is not None:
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


def _residual_losses(fitting: Fitting, calibrator: Residuals, some: Ints, level: float) -> Floats:
    fit, rows, rule = fitting.regression, fitting.rows, fitting.rule
    assert fit is not None and isinstance(rule, IntervalRule)
    at_rows = fit.at_rows(0.0 if calibrator.errors is None else rule.point(rows.predicted))
    tails = tails_of(max(ranks_outside(level, len(some)), 1), level, fit.ridge.prior, None)
    ones = np.ones(len(some))
    limits = ranked(*passing(fit.held_out[some], ones, [ones], tails), tails)
    low, high = rule.bounds
    low = max(low, 0) if rows.y.min() >= 0 else low
    return row_scores(rows.y, np.clip(at_rows.outcomes(limits[:, None]).T, low, high), level)
