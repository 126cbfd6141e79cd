"""A source's step: the models that it lends, and what they say of given rows."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Floats
from fedquantile.conformal.outcomes import source_rows
from fedquantile.conformal.predictors.choosing import Modelled
from fedquantile.conformal.predictors.losses import (
    Huber,
    Softmax,
    backward,
    choose_link,
    forward,
    log_shares,
    softmax,
    standardising,
    stretch,
)
from fedquantile.conformal.predictors.site_models import (
    distance,
    fit_models,
    fit_scale,
    make_sample,
    predict_scale,
    skew_of,
    with_input,
    with_scale_inputs,
)
from fedquantile.conformal.predictors.smooth import (
    Lending,
    Sample,
    fit_smooth,
    predict_additive,
    tabulated,
)
from fedquantile.conformal.predictors.terms import encoded
from fedquantile.conformal.scores import LOG_SCALE, PREDICTION, Rule
from fedquantile.conformal.settings import Settings
from fedquantile.disclosure.messages.conformal import (
    DISTANCE,
    KNOTS,
    Additive,
    ConformalPart,
    LocationScale,
    Shape,
)
from fedquantile.disclosure.messages.predictor import FAMILIES, PredictorPart
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.policy import Policy, parameter_budget
from fedquantile.disclosure.rules import (
    noisy_moments,
    usual_value,
    winsorised,
)
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.errors import PolicyError
from fedquantile.legacy.source_models import scores_of
from fedquantile.tables.design import Design, standardise
from fedquantile.tables.rows import Predictions, Rows
from fedquantile.tables.splits import learning_rows
from fedquantile.tables.table import Table

_REACH = 6.0  # in spreads: a row beyond it looks the same wherever it lies


def prediction_parts(settings: Settings, data: ScreenedRows) -> dict[str, Any]:
    """The conformal part and, unless the user has a model of numbers, the predictor part.

    A site with too few people, or with next to one class, lends nothing.
    """
    if data.too_few or (data.classes and not data.common_classes):
        return {}
    rule, rows, sample, predictor = _predicted(settings, data, every_row=False)
    predicted = rows.predicted
    derived = {k: v for k, v in rule.derived(predicted).items() if k != LOG_SCALE}
    conformal = score_part(
        data,
        replace(rows, y=rule.scores(rows.y, predicted)),
        sample,
        derived,
        rule.modelled_around(predicted),
        score=settings.score_name,
        skill=_blurred(rule.skill(rows.y, predicted), data, "skill"),
    )
    return {"conformal": conformal, "predictor": predictor}


def site_scores(settings: Settings, data: ScreenedRows) -> Floats:
    """The scores of all the screened rows, for the methods that send them in other ways."""
    rule, rows, _, _ = _predicted(settings, data, every_row=True)
    return rule.scores(rows.y, rows.predicted)


def _predicted(
    settings: Settings, data: ScreenedRows, *, every_row: bool
) -> tuple[Rule, Rows, Sample, PredictorPart | None]:
    """The rows to learn from, with predictions that were made without them."""
    # With folds that anyone could repeat, one cell would change them all in a way that shows.
    kind, rng = settings.kind(data), data.noise.generator("folds", settings.seed)
    rows, part = source_rows(kind, data), None
    rule = kind.rule(rows.y)
    if not every_row:
        chosen = learning_rows(len(rows), rows.groups, rng)
        if data.classes:  # the models know only the classes that the site may name
            chosen &= np.isin(np.array(rows.classes)[rows.y], data.common_classes)
        rows = rows if chosen.all() else rows.take(chosen)
    classes = data.classes if every_row else data.common_classes
    sample = source_sample(data, rows, rng)
    if sample.budget < 2:
        raise PolicyError(
            f"Site {data.site!r} has too few rows for even a mean and a spread under its policy "
            "(max_parameters_per_row). Add rows."
        )
    if rows.predictions is None or rows.classes:
        part, held_out = predictor_part(data, rows.with_classes(classes), sample, rng)
        if data.classes:
            held_out = kind.arranged(held_out._replace(names=classes))
        rows = replace(rows, predictions=rows.predictions or held_out)
    return rule, rows, sample, part


def source_sample(data: ScreenedRows, rows: Rows, rng: np.random.Generator) -> Sample:
    """What the models learn from. `rows` are all the screened rows, or a random part of them."""
    X, policy = np.nan_to_num(encoded(rows.table, data.common_columns)), data.policy
    for term in X:
        if (usual := usual_value(term, policy.min_cell, rows.groups)) is not None:
            term[:] = usual
    sample, secret = make_sample(X, rows.people, rng), data.noise.weights(rows.people)
    moments = partial(
        noisy_moments,
        weights=sample.shares,
        secret=secret,
        people=rows.people,
        min_cell=policy.min_cell,
    )
    return sample._replace(
        weights=sample.shares * secret,
        # Weights do not move a rank, so about one in ten has no say in the knots.
        people=sample.people[secret[sample.people] >= 1 - 1.2 * data.noise.size],
        min_leaf=max(policy.min_leaf, policy.min_cell),
        budget=parameter_budget(policy, rows.n_people),
        lending=Lending(moments, np.zeros(0), np.zeros(0)).with_terms(X),
    )


def predictor_part(
    data: ScreenedRows, rows: Rows, sample: Sample, rng: np.random.Generator
) -> tuple[PredictorPart, Predictions]:
    """The models of the outcome, and each row's prediction from those that did not see it."""
    link, policy = None, data.policy
    if rows.classes:
        y = (rows.y == np.arange(len(rows.classes))[:, None]).astype(float)
    else:
        link = choose_link(
            sample.X, rows.y, winsorised(rows.y, _fewest_rows(policy, rows)), sample.weights
        )
        y = np.clip(forward(link, rows.y), -_REACH, _REACH)[None]
    loss = Softmax() if rows.classes else Huber()
    smooth, trees, held_out = fit_models(sample, y, loss, rng, trees=policy.allow_trees)
    scores, constant = held_out.mean(axis=0), loss.constant(y, sample.weights)
    left, whole = (loss.of(y, one) @ sample.weights for one in (scores, constant + 0 * y))
    # The share explained is blurred as a correlation, whose error is the same at any size.
    skill = 1 - float(left / whole) if whole > 1e-12 else 0.0
    root = _blurred(float(np.sign(skill) * abs(skill) ** 0.5), data, "explained")
    part = PredictorPart(
        link=link,
        constant=constant[:, 0],
        skill=round(root * abs(root), 4),
        fewest_rows=policy.min_cell,
        smooth=smooth,
        trees=trees,
    )
    if link is None:
        return part, Predictions(softmax(scores).T)
    point, errors = backward(link, scores[0]), y[0] - scores[0]
    scale, logs = fit_scale(with_scale_inputs(sample, point), errors)
    part = replace_fields(
        part, scale=scale, skew=_blurred(skew_of(errors * np.exp(-logs[0])), data, "skew")
    )
    return part, Predictions(point, np.exp(logs[0]) * stretch(link, point))


def score_part(
    data: ScreenedRows,
    rows: Rows,
    sample: Sample,
    derived: Mapping[str, Floats],
    modelled: Modelled,
    *,
    score: str,
    skill: float,
) -> ConformalPart:
    """The location and scale of the scores, which are `rows.y`, given the terms and `derived`."""
    policy = data.policy
    far = distance(sample.X, *sample.moments)
    for values in derived.values():
        sample = with_input(sample, _fenced(values, policy, rows))
    sample = with_input(sample, far)
    # Half each, so that the location and the scale keep the limit even together.
    sample = sample._replace(budget=sample.budget / 2)
    centre, spread = sample.moments
    scores = _fenced(rows.y, policy, rows)
    pulled, weights = winsorised(rows.y, _fewest_rows(policy, rows)), sample.weights
    link = (
        standardising(np.append(pulled, -pulled), weights=np.tile(weights, 2))
        if modelled.magnitude
        else standardising(pulled, weights=weights)
    )
    errors, freedom = forward(link, scores), 1.0
    location = Additive(0.0, np.zeros((len(centre), len(KNOTS))))
    if modelled.located:
        model, held_out = fit_smooth(sample, errors[None], Huber())
        location, errors = tabulated(model, centre, spread), errors - held_out[0]
        freedom = model.degrees_of_freedom
    model, logs = fit_scale(sample, errors)
    scale = tabulated(model, centre, spread)
    skew = 0.0 if modelled.magnitude else _blurred(skew_of(errors * np.exp(-logs[0])), data, "skew")
    return ConformalPart(
        score=score,
        derived=(*derived, DISTANCE),
        centre=centre,
        spread=spread,
        model=LocationScale(
            Additive(link.centre + link.spread * location.constant, link.spread * location.effects),
            Additive(scale.constant + float(np.log(link.spread)), scale.effects),
            Shape(0.0, 1.25, skew, 0.0),
        ),
        size=error_size(pulled, modelled, weights),
        skill=skill,
        parameters=freedom + model.degrees_of_freedom,
        fewest_rows=policy.min_cell,
    )


def error_size(scores: Floats, modelled: Modelled, weights: Floats | None = None) -> float:
    """The scores' mean absolute deviation; from zero, if they are sizes themselves."""
    centre = 0 if modelled.magnitude else np.average(scores, weights=weights)
    return float(np.average(np.abs(scores - centre), weights=weights))


def _fenced(values: Floats, policy: Policy, rows: Rows) -> Floats:
    pulled = winsorised(values, _fewest_rows(policy, rows))
    return np.clip(values, *(pulled.mean() + _REACH * pulled.std() * np.array([-1, 1])))


def _fewest_rows(policy: Policy, rows: Rows) -> int:
    return policy.min_cell * len(rows) // rows.n_people


def _blurred(figure: float, data: ScreenedRows, purpose: str) -> float:
    """A figure between -1 and 1, whose standard error is about that of a correlation."""
    noise = 3 * float(data.noise.blur((), purpose)) / data.n_people**0.5
    return round(float(np.clip(figure + noise, -1, 1)), 2)


class ModelOutput(NamedTuple):
    point: Floats  # (rows,) in the outcome's units, or (rows, classes) probabilities
    scale: Floats | None = None  # the mean absolute error that the model expects


def released_outputs(
    summary: Summary, table: Table, predictions: Floats | None = None
) -> dict[str, ModelOutput]:
    """By the model's name. The table has no empty cell, and only the summary's levels.

    `predictions` are those of the user's model, if the summary is of its errors.
    """
    X = Design(summary.columns).encode(table).T
    outputs = {} if summary.predictor is None else _of_predictor(summary.predictor, X)
    point, part = outputs["scale"].point if "scale" in outputs else predictions, summary.conformal
    signed = part is not None and (part.score, part.derived) == ("signed", (PREDICTION, DISTANCE))
    if part is not None and signed and point is not None and point.ndim == 1:
        Z = np.vstack([X, point, distance(X, part.centre[: len(X)], part.spread[: len(X)])])
        standardise(Z.T, part.centre, part.spread, KNOTS[-1])
        shift, logs = (predict_additive(m, Z) for m in (part.model.location, part.model.log_scale))
        outputs["errors"] = ModelOutput(point + shift, np.exp(logs))
    return outputs


def _of_predictor(part: PredictorPart, X: Floats) -> dict[str, ModelOutput]:
    link = part.link
    scores = {n: scores_of(m, X) for n, m in zip(FAMILIES, part.models, strict=True) if m}
    if link is None:
        return {name: ModelOutput(np.exp(log_shares(one)).T) for name, one in scores.items()}
    outputs = {name: ModelOutput(backward(link, one[0])) for name, one in scores.items()}
    if part.scale is not None and outputs:
        point = np.mean([one.point for one in outputs.values()], axis=0)
        logs = predict_scale(part.scale, X, point)
        outputs["scale"] = ModelOutput(point, np.exp(logs) * stretch(link, point))
    return outputs
