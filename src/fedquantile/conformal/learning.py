"""The models that a target fits, for each method, score and kind of predictor.

The first rows are the pilot, by which everything is chosen. Any others enter only a regression's
coefficients or the class counts, and so may calibrate as well.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Floats
from fedquantile.conformal.calibrators import Residuals, Scores, Sets
from fedquantile.conformal.censored import Times
from fedquantile.conformal.curves import LOGITS, curve_of_table, tabulate
from fedquantile.conformal.full import CalibrationRows
from fedquantile.conformal.localizer import Localizer, RidgeDistribution
from fedquantile.conformal.outcomes import UsersModel
from fedquantile.conformal.predictors.choosing import Modelled, PilotRows, fit_prior
from fedquantile.conformal.predictors.class_model import (
    fit_classes,
    probabilities,
)
from fedquantile.conformal.predictors.ridge import (
    Features,
    Ridge,
    RidgeAtRows,
    RidgeFit,
    fit_ridge,
    make_ridge,
)
from fedquantile.conformal.predictors.sources import (
    Objection,
    Source,
    derived_column,
    outcome_source,
    score_source,
    weights_of,
)
from fedquantile.conformal.predictors.terms import fit_terms, known_columns, with_numbers
from fedquantile.conformal.protocols import Borrowed
from fedquantile.conformal.scores import Rule
from fedquantile.conformal.settings import Approach, Settings
from fedquantile.conformal.source import error_size
from fedquantile.conformal.state import Calibrator, Predictor
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import InputError
from fedquantile.study.column import Column
from fedquantile.tables.rows import Predictions, Rows
from fedquantile.tables.splits import make_folds


class RidgeWithRows(NamedTuple):
    """A regression with the rows that it was fitted to."""

    ridge: Ridge
    rows: Features
    fit: RidgeFit
    held_out: Floats  # each row's error over its scale, from a fit without it
    weights: dict[str, float]  # of the sources
    misfit: bool  # of the sources, on the pilot rows

    def at_rows(self, base: Floats | float = 0.0) -> RidgeAtRows:
        """At its own rows, each as a fit without it would have it."""
        at_rows, scale = self.ridge.at_features(self.rows, base), self.rows.scale
        fitted = at_rows.fitted + (self.fit.errors - self.held_out) * scale
        return at_rows._replace(fitted=fitted, unit=scale)


@dataclass
class Fitting:
    """The fitting rows and what was learnt from them. It stays in memory and is never saved."""

    settings: Settings
    rule: Rule
    given: Rows
    pilot: int
    full: bool
    outdated: int = 0  # the first rows, from before a change. They only help to choose the prior
    rows: Rows = field(init=False)  # with predictions from fits without them
    predictor: Predictor = field(init=False)
    calibrator: Calibrator = field(init=False)
    regression: RidgeWithRows | None = None  # the last one that was fitted
    usable: Sequence[Summary] = ()  # the sources of the score's distribution
    refused: dict[str, Objection] = field(default_factory=dict)
    predictor_weights: dict[str, float] = field(default_factory=dict)
    score_weights: dict[str, float] = field(default_factory=dict)

    def learn_predictor(self) -> None:
        """The library's own, unless a user's predictions are taken as they are."""
        settings, rows = self.settings, self.given
        if settings.wraps(rows):
            self.predictor, self.rows = UsersModel(), rows
            return
        sources = [outcome_source(summary) for summary in self.usable]
        if rows.classes:
            self._learn_classes(sources)
            return
        borrows = settings.method == "pfcp"
        modelled = Modelled(borrows_scale=borrows)
        fit = _fit_ridge(settings, rows, self.pilot, sources, modelled, outdated=self.outdated)
        self.regression, self.predictor = fit, fit.ridge
        self.rows = replace(rows, predictions=fit.at_rows().predictions)
        prior, slope = fit.ridge.prior, 0.0
        if sources:
            slope = prior.slope + fit.ridge.coefficients[-prior.borrowed_features]
            slope *= 1 - (prior.users_weight or 0)
        self.predictor_weights = {
            s: w * float(np.clip(slope, 0, 1)) for s, w in fit.weights.items()
        }
        self.score_weights = fit.weights if borrows else {}

    def learn_calibrator(self, approach: Approach) -> None:
        settings, rule, rows = self.settings, self.rule, self.rows
        users = isinstance(self.predictor, UsersModel)
        if approach != "residuals":
            localizer, self.score_weights = None, {}
            if approach == "localized":
                localizer, self.score_weights = learn_localizer(settings, rule, rows, self.usable)
            likeliest_first = settings.method != "split"
            self.calibrator = (
                Sets(localizer, likeliest_first) if rows.classes else Scores(localizer)
            )
            return
        errors = None
        if users or settings.method == "split":
            usable = self.usable if users else ()
            fit = _score_ridge(settings, rule, rows, self.pilot, usable, self.outdated)
            self.regression, self.score_weights, errors = fit, fit.weights, fit.ridge
        if rows.event is None:
            self.calibrator = Residuals(errors)
        else:
            points = np.asarray(rule.point(rows.predicted), float)
            self.calibrator = Times.of(errors, points, rows.event, max(settings.confidence_levels))

    def after_pilot(self) -> CalibrationRows | None:
        """The regression's fit at the rows that calibrate too."""
        if self.regression is None:
            return None
        fit, own = self.regression.fit, slice(self.pilot, None)
        influence, negative = fit.whitened[:, own].T @ fit.root, self.rows.y[own] < 0
        cells = np.zeros(len(negative), np.int64)
        return CalibrationRows(
            fit.root, influence, fit.errors[own], fit.variances[own], cells, negative
        )

    def _learn_classes(self, sources: Sequence[Source]) -> None:
        rows, pilot = self.given, self.pilot
        model, odds = fit_classes(
            _pilot(self.settings, rows, pilot, sources), sources, rows.classes
        )
        own = (rows.y == np.arange(len(rows.classes))[:, None]).astype(float)
        if pilot < len(rows):
            odds = np.hstack([odds, model.at(rows.take(slice(pilot, None))).log_odds])
            model = replace_fields(model, counts=model.counts + own[:, pilot:].sum(axis=1))
        held_out = Predictions(probabilities(odds, np.maximum(model.counts[:, None] - own, 1e-9)))
        self.rows, self.predictor = replace(rows, predictions=held_out), model
        self.predictor_weights = _shares(sources)
        if model.users_weight is not None:
            share = float(min(model.weights.sum(axis=0).mean(), 1))
            self.predictor_weights = {s: share * w for s, w in self.predictor_weights.items()}


def learn_localizer(
    settings: Settings, rule: Rule, rows: Rows, usable: Sequence[Summary]
) -> tuple[Localizer, dict[str, float]]:
    """The score's whole distribution, and the sources' shares of it."""
    predicted = rows.predicted
    derived, scores = rule.derived(predicted), rule.scores(rows.y, predicted)
    terms = fit_terms(rows.table, known_columns(rows.table, rows.table, ()), ())
    unit = error_size(scores, rule.modelled_around(predicted))
    unit = unit if unit > max(1e-12 * np.abs(scores).max(), 1e-90) else 1.0
    borrowed = None
    if usable or settings.distribution is None:
        fit = _score_ridge(settings, rule, rows, len(rows), usable)
        standard = curve_of_table(tabulate(fit.held_out), 1).inverse(LOGITS[:, None])[:, 0]
        default = RidgeDistribution(fit.ridge, standard)
        if settings.distribution is None:
            return Localizer(inputs=terms, unit=unit, own=default), fit.weights
        borrowed = Borrowed(default, None, fit.weights)
    features = terms.score_inputs(rows.table, derived)[:, : terms.n_terms]
    own = deepcopy(settings.distribution).fit(features.copy(), scores.copy())
    if not hasattr(own, "quantiles"):
        raise InputError("distribution.fit must return an object with a quantiles method.")
    localizer = Localizer(inputs=terms, unit=unit, own=own)
    if borrowed is None:
        return localizer, {}
    return localizer.borrowing(borrowed, localizer.features(rows.table, derived))


def _score_ridge(
    settings: Settings,
    rule: Rule,
    rows: Rows,
    pilot: int,
    usable: Sequence[Summary],
    outdated: int = 0,
) -> RidgeWithRows:
    predicted = rows.predicted
    modelled, derived = rule.modelled_around(predicted), rule.derived(predicted)
    table = with_numbers(rows.table, derived)
    if settings.method == "split":
        modelled, table, derived = (
            modelled._replace(located=False, scaled=False),
            table.select(()),
            {},
        )
    scored = replace(rows, table=table, y=rule.scores(rows.y, predicted), predictions=None)
    sources = [score_source(summary) for summary in usable]
    return _fit_ridge(
        settings, scored, pilot, sources, modelled, tuple(map(derived_column, derived)), outdated
    )


def _fit_ridge(
    settings: Settings,
    rows: Rows,
    pilot: int,
    sources: Sequence[Source],
    modelled: Modelled,
    derived: tuple[Column, ...] = (),
    outdated: int = 0,
) -> RidgeWithRows:
    prior, features, misfit = fit_prior(
        _pilot(settings, rows, pilot, sources, derived), sources, modelled, settings.has_few(rows)
    )
    if pilot < len(rows):
        rest = rows.take(slice(pilot, None))
        features = features.joined(prior.features(rest.table, rest.predictions))
    fit = fit_ridge(features, prior.residuals(features, rows.y), prior.precision, outdated)
    folds = None
    if rows.n_people < len(rows):
        folds = make_folds(len(rows), rows.groups, np.random.default_rng(settings.seed), 10)
    return RidgeWithRows(
        make_ridge(prior, fit), features, fit, fit.held_out(folds), _shares(sources), misfit
    )


def _pilot(
    settings: Settings,
    rows: Rows,
    size: int,
    sources: Sequence[Source],
    derived: tuple[Column, ...] = (),
) -> PilotRows:
    pilot = rows.take(slice(size))
    listed = settings.study.columns if settings.study else ()
    elsewhere = [*listed, *(column for source in sources for column in source.columns), *derived]
    columns = known_columns(rows.table, pilot.table, elsewhere)
    return PilotRows(
        pilot.table,
        pilot.y,
        pilot.people,
        columns,
        settings.seed,
        pilot.predictions,
        settings.study,
    )


def _shares(sources: Sequence[Source]) -> dict[str, float]:
    return {one.site: float(w) for one, w in zip(sources, weights_of(sources), strict=True)}
