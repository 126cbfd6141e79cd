"""Measures of prediction intervals and label sets, in the shapes that the predictors return."""

from fedquantile.conformal.metrics import (
    coverage,
    coverage_by_group,
    covered,
    interval_score,
    mean_size,
    miscoverage,
    per_repeat_miscoverage,
)

__all__ = [
    "coverage",
    "coverage_by_group",
    "covered",
    "interval_score",
    "mean_size",
    "miscoverage",
    "per_repeat_miscoverage",
]
