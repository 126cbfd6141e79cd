"""The ways from a predictor's output and some calibration rows to the regions of new rows.

A calibrator has `limits`, which it takes from the calibration rows of each group, and `regions`,
which it makes of them. One with a predictive distribution has `standard` and `outcomes` too.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, TypeAlias, cast

import numpy as np
from scipy.special import bdtr

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.curves import Curve
from fedquantile.conformal.full import (
    REACHES,
    CalibrationRows,
    estimated_law,
    limits_without_rows,
    passing,
    ranked,
    tails_at,
)
from fedquantile.conformal.localizer import Localizer
from fedquantile.conformal.predictors.ridge import Ridge, RidgeAtRows
from fedquantile.conformal.predictors.terms import with_numbers
from fedquantile.conformal.ranks import as_fraction, threshold
from fedquantile.conformal.scores import IntervalRule, Rule, SetRule
from fedquantile.disclosure.message import Message
from fedquantile.errors import CalibrationWarning
from fedquantile.notes import option, warn
from fedquantile.tables.rows import Predictions, Rows

Censoring: TypeAlias = Literal["any", "independent"]
_MOST_NAMED = 8


class Batch(NamedTuple):
    """Some rows, and what the predictor says of them."""

    rows: Rows
    predicted: Predictions
    output: Any  # the result of the predictor's `at`


@dataclass(frozen=True, kw_only=True)
class CalibrationSample:
    """The calibration rows, with what is asked of them."""

    rows: Rows
    groups: list[Ints]  # the positions of each group that `coverage_by` makes
    batches: Callable[[], Iterable[Batch]]  # of all the rows, in order
    rule: Any
    levels: tuple[float, ...]
    assurance: float | None
    by_class: bool
    censoring: Censoring
    ridge: Ridge | None  # the regression whose residuals give the intervals
    own_fit: CalibrationRows | None = None  # its fit at these rows, if they entered it
    estimated: tuple[float, ...] = ()  # the levels for which the sources stand in
    predictor: Any = None
    full: bool = False  # these rows fitted too
    lone_classes: tuple[int, ...] = ()  # that are known from one calibration row alone

    def joined(self, value: Callable[[Batch], Floats]) -> Floats:
        return np.concatenate([value(batch) for batch in self.batches()], axis=-1)

    def thresholds(self, values: Floats, at: Ints) -> Floats:
        people = self.rows.people[at]
        return np.array([threshold(values[at], people, one, self.assurance) for one in self.levels])


class FoundLimits(NamedTuple):
    """What a calibrator takes from its sample."""

    limits: list[Floats]  # of each group, (confidence levels, ...)
    scores: Floats  # of each row; a change in their distribution is drift
    floors: Any = -np.inf  # the least outcome, which broadcasts to (groups, confidence levels)
    standard: Floats | None = None  # of each row, if there is a predictive distribution
    censoring: Censoring | None = None  # what was assumed of it, if any time was censored


class GroupLimits(NamedTuple):
    """What the calibration set for the new rows of one group."""

    limits: Floats
    floors: Floats
    levels: tuple[float, ...]
    full: bool
    censored: bool
    private: CalibrationRows | None  # the group's own


class Residuals(Message, tag=True):
    """Intervals from a regression's studentised residuals t, by full or split conformal."""

    errors: Ridge | None = None  # of another predictor's errors; None if it is the predictor itself
    localizer: ClassVar[None] = None

    def widths(self, classes: int) -> tuple[int, ...]:
        """How many limits there may be at each confidence level."""
        return 2, 2 * len(REACHES)

    def limits(self, sample: CalibrationSample) -> FoundLimits:
        if (fit := sample.own_fit) is not None:
            errors, variances = fit.errors, fit.variances
        else:
            errors, variances = self._residuals(sample), np.ones(len(sample.rows))
        assert sample.ridge is not None
        limits, floors, t = [], [], errors / np.sqrt(variances)
        for at in sample.groups:
            people = sample.rows.people[at]
            # The beta law behind an assurance is for a score that does not depend on other rows.
            marks = sample.rule.nonnegative and sample.assurance is None
            negative = sample.rows.y[at] < 0 if marks else None
            units, own = len(np.unique(people)), []
            every = tails_at(sample.levels, units, sample.assurance, sample.ridge.prior, negative)
            for level, tails in zip(sample.levels, every, strict=True):
                if level in sample.estimated:
                    ends = estimated_law(sample.ridge.prior, t, 0.5 + np.array([-level, level]) / 2)
                    own.append(np.repeat(ends, len(REACHES)))
                    continue
                if sample.full:
                    own.append(limits_without_rows(errors[at], variances[at], tails).ravel())
                    continue
                low, high = passing(errors[at], variances[at], [variances[at]], tails)
                if units == len(at):
                    own.append(ranked(low, high, tails))
                    continue
                share = level if tails.shift is not None else (1 + as_fraction(level)) / 2
                own.append(
                    np.array([-threshold(-low, people, share), threshold(high, people, share)])
                )
            limits.append(np.array(own))
            floors.append([tails.floor for tails in every])
        standard = t
        if sample.estimated:
            standard = estimated_law(sample.ridge.prior, t, np.arange(1, 200) / 200)
        return FoundLimits(limits, t, np.reshape(floors, (-1, len(sample.levels))), standard)

    def regions(self, batch: Batch, rule: IntervalRule, group: GroupLimits) -> Floats:
        fit, point = self._at(batch, rule), rule.point(batch.predicted)
        shrunk = fit.rows.scale / fit.unit
        if (rows := group.private) is not None:
            negative = rows.negative if rule.nonnegative else None
            tails = tails_at(group.levels, len(rows.errors), None, fit.ridge.prior, negative)
            limits = rows.limits(fit.rows, tails) * shrunk
        else:
            limits = group.limits.reshape(len(group.levels), 2, -1)
            reaches = REACHES[: limits.shape[2] - 1]
            limits = limits[:, :, np.searchsorted(reaches, np.sqrt(1 - np.square(shrunk)))]
        bounds = fit.outward(limits)
        bounds[:, 0] = np.minimum(np.maximum(bounds[:, 0], group.floors[:, None]), point)
        bounds[:, 1] = np.maximum(bounds[:, 1], point)
        # Each level has its own shift, so a narrower interval could stick out of a wider one.
        order = np.argsort(group.levels)
        bounds[order, 0] = np.minimum.accumulate(bounds[order, 0])
        bounds[order, 1] = np.maximum.accumulate(bounds[order, 1])
        result: Floats = np.clip(bounds.T, *rule.bounds) + 0.0
        return result

    def standard(self, batch: Batch, rule: IntervalRule, y: Floats) -> Floats:
        """The outcomes on a scale on which all rows should have one distribution."""
        return self._at(batch, rule).studentised(y)

    def outcomes(self, batch: Batch, rule: IntervalRule, standard: Floats) -> Floats:
        """The inverse of `standard`, for (m, rows) values."""
        return self._at(batch, rule).outcomes(standard)

    def _residuals(self, sample: CalibrationSample) -> Floats:
        return sample.joined(lambda batch: self.standard(batch, sample.rule, batch.rows.y))

    def _at(self, batch: Batch, rule: IntervalRule) -> RidgeAtRows:
        if self.errors is None:
            return cast(RidgeAtRows, batch.output)
        inputs = with_numbers(batch.rows.table, rule.derived(batch.predicted))
        return self.errors.at_features(
            self.errors.prior.features(inputs), rule.point(batch.predicted)
        )


class _Localized(Message):
    localizer: Localizer | None = None  # without one, it is plain split conformal prediction

    def _curve(self, batch: Batch, rule: Rule) -> Curve | None:
        return (
            self.localizer.curve(batch.rows.table, rule.derived(batch.predicted))
            if self.localizer
            else None
        )


class Scores(_Localized, tag=True):
    """Intervals from a threshold on any score, or on its place in its distribution."""

    def widths(self, classes: int) -> tuple[int, ...]:
        return (1,)

    def limits(self, sample: CalibrationSample) -> FoundLimits:
        rule: IntervalRule = sample.rule
        has_distribution = rule.two_sided or (self.localizer is None and rule.modelled.magnitude)

        def both(batch: Batch) -> Floats:
            given = self._curve(batch, rule), batch.rows.y, batch.predicted
            return np.stack([rule.conformity(*given), rule.standard(*given)])

        values, standard = sample.joined(both)
        limits = [sample.thresholds(values, at)[:, None] for at in sample.groups]
        if has_distribution:
            return FoundLimits(limits, standard, standard=standard)
        return FoundLimits(limits, values)

    def regions(self, batch: Batch, rule: IntervalRule, group: GroupLimits) -> Floats:
        return rule.regions(self._curve(batch, rule), group.limits[:, 0], batch.predicted)

    def standard(self, batch: Batch, rule: IntervalRule, y: Floats) -> Floats:
        return rule.standard(self._curve(batch, rule), y, batch.predicted)

    def outcomes(self, batch: Batch, rule: IntervalRule, standard: Floats) -> Floats:
        return rule.outcomes(self._curve(batch, rule), standard, batch.predicted)


class Sets(_Localized, tag=True):
    """Label sets from a threshold for each class.

    In full conformal prediction the class counts hold the calibration rows, so each candidate class
    is judged with one more row of its own.
    """

    likeliest_first: bool = True  # if that class is always in, the other sets can be smaller

    def widths(self, classes: int) -> tuple[int, ...]:
        return 1, classes

    def limits(self, sample: CalibrationSample) -> FoundLimits:
        y, classes = sample.rows.y, np.arange(len(sample.rows.classes))

        def own(batch: Batch) -> Floats:
            at = np.arange(len(batch.rows)), batch.rows.y
            return np.stack([every[at] for every in self._values(batch, sample.rule, sample.full)])

        values = np.where(y < 0, np.inf, sample.joined(own) if len(y) else classes[:, None] * y)
        for lone in sample.lone_classes:
            # Had such a row been the new one, no set could have held its class.
            values[np.ix_(classes != lone, y == lone)] = np.inf
        if sample.by_class:
            values = np.broadcast_to(values, (len(classes), len(y)))
        limits = [
            np.column_stack(
                [
                    sample.thresholds(one, at[y[at] == c] if sample.by_class else at)
                    for c, one in enumerate(values)
                ]
            )
            for at in sample.groups
        ]
        for level in sample.estimated if limits else ():
            drawn, odds = sample.predictor.simulated()
            each = self._values(Batch(sample.rows, odds.predictions, odds), sample.rule, True)
            guessed = np.concatenate([one[drawn == c, c] for c, one in enumerate(each)])
            least = np.quantile(guessed, level, method="higher")
            lower = limits[0][np.less(sample.levels, level)]
            limits[0][sample.levels.index(level)] = max(
                least, lower[lower < np.inf].max(initial=least)
            )
        if len(limits) == 1 and not sample.by_class:
            highest = limits[0][np.argmax(sample.levels)]
            hits = (values <= highest[:, None])[y % len(values), np.arange(len(y))]
            _warn_of_classes(hits, sample)
        return FoundLimits(limits, values[y % len(values), np.arange(len(y))])

    def regions(self, batch: Batch, rule: SetRule, group: GroupLimits) -> Bools:
        each = self._values(batch, rule, group.full)
        values = (
            np.column_stack([one[:, c] for c, one in enumerate(each)]) if group.full else next(each)
        )
        return rule.sets(values, group.limits.T, batch.predicted)

    def _values(self, batch: Batch, rule: SetRule, full: bool) -> Iterator[Floats]:
        """(rows, classes) values of V: for each candidate class, or once for all."""
        if not full:
            yield rule.values(self._curve(batch, rule), batch.predicted, self.likeliest_first)
            return
        for candidate in range(len(batch.output.counts)):
            yield rule.values(
                None, batch.output.with_one_more(candidate).predictions, self.likeliest_first
            )


def _warn_of_classes(hits: Bools, sample: CalibrationSample) -> None:
    """Name each class whose calibration rows are covered far less often than the level."""
    level, found = max(sample.levels), []
    for c, label in enumerate(sample.rows.classes):
        own = hits[sample.rows.y == c]
        count = int(own.sum())
        if count < (level - 0.25) * len(own) and bdtr(count, len(own), level) < 0.002:
            found.append(f"{label!r} in {count} of its {len(own)} calibration rows")
    if found:
        warn(
            CalibrationWarning,
            f"Coverage of {level} holds over all classes together, but the sets hold "
            f"{'; '.join(found[:_MOST_NAMED])}. To guarantee it for each class, set "
            f"{option('coverage_by', 'class')}.",
            topic=f"Coverage of {level} holds over all classes together, but not in each. "
            f"{option('coverage_by', 'class')} would guarantee that.",
        )
