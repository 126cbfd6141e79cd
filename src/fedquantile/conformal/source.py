"""A source's step: the models that it lends, and what they say of given rows."""

from collections.abc import Mapping
from dataclasses import replace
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
    Sample,
    centre_and_spread,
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
from fedquantile.disclosure.rules import coded_columns, few_rows_differ, people_by_code, winsorised
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.errors import PolicyError
from fedquantile.legacy.source_models import scores_of
from fedquantile.tables.design import Design, standardise
from fedquantile.tables.rows import Predictions, Rows
from fedquantile.tables.splits import learning_rows
from fedquantile.tables.table import Table

_REACH = 6.0  # in spreads: a row beyond it looks the same wherever it lies


def prediction_parts(settings: Settings, data: ScreenedRows) -> dict[str, Any]:
    """The conformal part and, unless the user has a model of numbers, the predictor part."""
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
        skill=rule.skill(rows.y, predicted),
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
    kind, rng = settings.kind(data), np.random.default_rng(settings.seed)
    rows, part = source_rows(kind, data), None
    rule = kind.rule(rows.y)
    if not every_row and not (chosen := learning_rows(len(rows), rows.groups, rng)).all():
        rows = rows.take(chosen)
    sample = source_sample(data, rows, rng)
    if sample.budget < 2:
        raise PolicyError(
            f"Site {data.site!r} has too few rows for even a mean and a spread under its policy "
            "(max_parameters_per_row). Add rows."
        )
    if rows.predictions is None or rows.classes:
        # The models know only the classes that the site releases.
        part, held_out = predictor_part(data, rows.with_classes(data.classes), sample, rng)
        if data.classes:
            held_out = kind.arranged(held_out._replace(names=data.classes))
        rows = replace(rows, predictions=rows.predictions or held_out)
    return rule, rows, sample, part


def source_sample(data: ScreenedRows, rows: Rows, rng: np.random.Generator) -> Sample:
    """What the models learn from. `rows` are all the screened rows, or a random part of them."""
    X, policy = encoded(rows.table, data.table.columns), data.policy
    if len(rows) < len(data):
        # The policy was applied to all the rows, and a part of them may have a smaller cell.
        X[[few_rows_differ(term, policy.min_cell, rows.groups) for term in X]] = 0
    budget, leaf = parameter_budget(policy, rows.n_people), max(policy.min_leaf, policy.min_cell)
    return make_sample(np.nan_to_num(X), rows.people, rng, min_leaf=leaf, budget=budget)


def predictor_part(
    data: ScreenedRows, rows: Rows, sample: Sample, rng: np.random.Generator
) -> tuple[PredictorPart, Predictions]:
    """The models of the outcome, and each row's prediction from those that did not see it."""
    link, policy = None, data.policy
    if rows.classes:
        y = (rows.y == np.arange(len(rows.classes))[:, None]).astype(float)
    else:
        link = choose_link(sample.X, rows.y, winsorised(rows.y, policy.min_cell, rows.groups))
        y = np.clip(forward(link, rows.y), -_REACH, _REACH)[None]
    loss = Softmax() if rows.classes else Huber()
    if len(rows.classes) == 1:  # as at a hospital with no cases, there is nothing to tell apart
        smooth, trees, held_out = None, None, np.zeros((1, *y.shape))
    else:
        smooth, trees, held_out = fit_models(sample, y, loss, rng, trees=policy.allow_trees)
    scores, constant = held_out.mean(axis=0), loss.constant(y, sample.weights)
    left, whole = (loss.of(y, one) @ sample.weights for one in (scores, constant + 0 * y))
    part = PredictorPart(
        link=link,
        constant=constant[:, 0],
        skill=round(max(1 - float(left / whole), -1.0), 3) if whole > 1e-12 else 0.0,
        fewest_rows=min(sample.min_leaf, _smallest_cell(data)),
        smooth=smooth,
        trees=trees,
    )
    if link is None:
        return part, Predictions(softmax(scores).T)
    point, errors = backward(link, scores[0]), y[0] - scores[0]
    scale, logs = fit_scale(with_scale_inputs(sample, point), errors)
    part = replace_fields(part, scale=scale, skew=round(skew_of(errors * np.exp(-logs[0])), 2))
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
    far = distance(sample.X, *centre_and_spread(sample.X))
    for values in derived.values():
        sample = with_input(sample, _fenced(values, policy, rows))
    sample = with_input(sample, far)
    # Half each, so that the location and the scale keep the limit even together.
    sample = sample._replace(budget=sample.budget / 2)
    centre, spread = centre_and_spread(sample.X)
    scores = _fenced(rows.y, policy, rows)
    pulled = winsorised(rows.y, policy.min_cell, rows.groups)
    link = standardising(np.append(pulled, -pulled) if modelled.magnitude else pulled)
    errors, freedom = forward(link, scores), 1.0
    location = Additive(0.0, np.zeros((len(centre), len(KNOTS))))
    if modelled.located:
        model, held_out = fit_smooth(sample, errors[None], Huber())
        location, errors = tabulated(model, centre, spread), errors - held_out[0]
        freedom = model.degrees_of_freedom
    model, logs = fit_scale(sample, errors)
    scale = tabulated(model, centre, spread)
    skew = 0.0 if modelled.magnitude else round(skew_of(errors * np.exp(-logs[0])), 2)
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
        size=error_size(pulled, modelled),
        skill=round(skill, 2),
        parameters=freedom + model.degrees_of_freedom,
        fewest_rows=min(sample.min_leaf, _smallest_cell(data)),
    )


def error_size(scores: Floats, modelled: Modelled) -> float:
    """The scores' mean absolute deviation; from zero, if they are sizes themselves."""
    return float(np.abs(scores if modelled.magnitude else scores - scores.mean()).mean())


def _fenced(values: Floats, policy: Policy, rows: Rows) -> Floats:
    pulled = winsorised(values, policy.min_cell, rows.groups)
    return np.clip(values, *(pulled.mean() + _REACH * pulled.std() * np.array([-1, 1])))


def _smallest_cell(data: ScreenedRows) -> int:
    coded = [*coded_columns(data.table).values(), *([data.y] if data.classes else [])]
    return min((int(people_by_code(c, data.groups).min()) for c in coded), default=data.n_people)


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
