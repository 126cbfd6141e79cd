"""The models that a target fits, for each method, score and kind of predictor.

The first rows are the pilot, by which everything is chosen. Any others enter only a layer's
coefficients or the class counts, and so may calibrate as well.
"""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Floats
from fedquantile.conformal.curves import LOGITS, curve_of_table, tabulate
from fedquantile.conformal.localizer import LayerDistribution, Localizer, score_features
from fedquantile.conformal.predictors.choosing import Form, PilotRows, fit_prior
from fedquantile.conformal.predictors.class_model import ClassModel, fit_classes, probabilities
from fedquantile.conformal.predictors.layer import Layer, Placed, RidgeFit, fit_ridge, make_layer
from fedquantile.conformal.predictors.lending import error_size
from fedquantile.conformal.predictors.prior import Features
from fedquantile.conformal.predictors.sources import (
    Source,
    derived_column,
    outcome_source,
    score_source,
    weights_of,
)
from fedquantile.conformal.predictors.terms import fit_terms, known_columns, with_numbers
from fedquantile.conformal.protocols import BorrowedScores
from fedquantile.conformal.rules import Rule
from fedquantile.conformal.settings import Settings
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import InputError
from fedquantile.study.column import Column
from fedquantile.tables.rows import Predictions, Rows
from fedquantile.tables.splits import make_folds


class LayerFit(NamedTuple):
    """A layer with its rows. It stays in memory."""

    layer: Layer
    rows: Features
    ridge: RidgeFit
    held_out: Floats  # each row's error over its scale, from a fit without it
    weights: dict[str, float]  # of the sources
    misfit: bool  # of the sources, on the pilot rows

    def placed(self, base: Floats | float = 0.0) -> Placed:
        """At its own rows, each as a fit without it would have it."""
        placed, scale = self.layer.placed(self.rows, base), self.rows.scale
        fitted = placed.fitted + (self.ridge.errors - self.held_out) * scale
        return placed._replace(fitted=fitted, unit=scale)


@dataclass
class Models:
    """What was learnt. `rows` have predictions from fits without them."""

    rows: Rows
    pilot: int
    predictor: LayerFit | None = None
    classes: ClassModel | None = None
    log_odds: Floats | None = None  # of `classes`, at the rows
    errors: LayerFit | None = None  # a layer of the signed errors of a fixed predictor
    localizer: Localizer | None = None
    predictor_weights: dict[str, float] = field(default_factory=dict)
    score_weights: dict[str, float] = field(default_factory=dict)
    lone_classes: tuple[int, ...] = ()  # that are known from one calibration row alone

    @property
    def last_layer(self) -> LayerFit:
        fit = self.errors or self.predictor
        assert fit is not None
        return fit


def learn_predictor(
    settings: Settings, rows: Rows, pilot: int, usable: Sequence[Summary]
) -> Models:
    """The library's own predictor."""
    sources = [outcome_source(summary) for summary in usable]
    if rows.classes:
        return _learn_classes(settings, rows, pilot, sources)
    borrows = settings.method == "pfcp"
    fit = _fit_layer(settings, rows, pilot, sources, Form(borrows_scale=borrows))
    prior = fit.layer.prior
    slope = prior.slope + fit.layer.coefficients[-len(prior.sources) - 2] if sources else 0.0
    return Models(
        replace(rows, predictions=fit.placed().predictions),
        pilot,
        predictor=fit,
        predictor_weights=_scaled(fit.weights, slope),
        score_weights=fit.weights if borrows else {},
    )


def learn_errors(settings: Settings, rule: Rule, models: Models, usable: Sequence[Summary]) -> None:
    """A layer of the signed errors of the rows' predictions."""
    models.errors = _score_layer(settings, rule, models.rows, models.pilot, usable)
    models.score_weights = models.errors.weights


def learn_localizer(
    settings: Settings, rule: Rule, rows: Rows, usable: Sequence[Summary]
) -> tuple[Localizer, dict[str, float]]:
    """The score's whole distribution, and the sources' shares of it."""
    predicted = rows.predicted
    derived, scores = rule.derived(predicted), rule.scores(rows.y, predicted)
    terms = fit_terms(rows.table, known_columns(rows.table, rows.table, ()), ())
    unit = error_size(scores, rule.form_around(predicted))
    unit = unit if unit > max(1e-12 * np.abs(scores).max(), 1e-90) else 1.0
    borrowed = None
    if usable or settings.distribution is None:
        fit = _score_layer(settings, rule, rows, len(rows), usable)
        standard = curve_of_table(tabulate(fit.held_out), 1).inverse(LOGITS[:, None])[:, 0]
        default = LayerDistribution(fit.layer, standard)
        if settings.distribution is None:
            return Localizer(terms, unit, default), fit.weights
        borrowed = BorrowedScores(default, None, fit.weights)
    features = score_features(terms, rows.table, derived).features
    own = deepcopy(settings.distribution).fit(features.copy(), scores.copy())
    if not hasattr(own, "quantiles"):
        raise InputError("distribution.fit must return an object with a quantiles method.")
    localizer = Localizer(terms, unit, own, borrowed)
    return localizer, localizer.source_shares(rows.table, derived)


def _score_layer(
    settings: Settings, rule: Rule, rows: Rows, pilot: int, usable: Sequence[Summary]
) -> LayerFit:
    predicted = rows.predicted
    form, derived = rule.form_around(predicted), rule.derived(predicted)
    table = with_numbers(rows.table, derived)
    if settings.method == "split":
        form, table, derived = form._replace(located=False, scaled=False), table.select(()), {}
    scored = replace(rows, table=table, y=rule.scores(rows.y, predicted))
    sources = [score_source(summary) for summary in usable]
    return _fit_layer(settings, scored, pilot, sources, form, tuple(map(derived_column, derived)))


def _fit_layer(
    settings: Settings,
    rows: Rows,
    pilot: int,
    sources: Sequence[Source],
    form: Form,
    derived: tuple[Column, ...] = (),
) -> LayerFit:
    prior, features, misfit = fit_prior(
        _pilot(settings, rows, pilot, sources, derived), sources, form
    )
    if pilot < len(rows):
        features = features.joined(prior.features(rows.table.take(slice(pilot, None))))
    ridge = fit_ridge(features, prior.residuals(features, rows.y), prior.precision)
    folds = None
    if rows.n_people < len(rows):
        folds = make_folds(len(rows), rows.groups, np.random.default_rng(settings.seed), 10)
    return LayerFit(
        make_layer(prior, ridge), features, ridge, ridge.held_out(folds), _shares(sources), misfit
    )


def _learn_classes(settings: Settings, rows: Rows, pilot: int, sources: Sequence[Source]) -> Models:
    model, odds = fit_classes(_pilot(settings, rows, pilot, sources), sources, rows.classes)
    own = (rows.y == np.arange(len(rows.classes))[:, None]).astype(float)
    if pilot < len(rows):
        odds = np.hstack([odds, model.log_odds(rows.table.take(slice(pilot, None)))])
        model = replace_fields(model, counts=model.counts + own[:, pilot:].sum(axis=1))
    held_out = Predictions(probabilities(odds, np.maximum(model.counts[:, None] - own, 1e-9)))
    return Models(
        replace(rows, predictions=held_out),
        pilot,
        classes=model,
        log_odds=odds,
        predictor_weights=_shares(sources),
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
    return PilotRows(pilot.table, pilot.y, pilot.people, columns, settings.seed)


def _shares(sources: Sequence[Source]) -> dict[str, float]:
    return {one.site: float(w) for one, w in zip(sources, weights_of(sources), strict=True)}


def _scaled(weights: dict[str, float], slope: float) -> dict[str, float]:
    return {site: weight * float(np.clip(slope, 0, 1)) for site, weight in weights.items()}
