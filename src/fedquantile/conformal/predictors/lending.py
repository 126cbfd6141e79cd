"""The models that a source releases: of its outcome, and of its conformity score."""

from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Floats
from fedquantile.conformal.predictors.choosing import Form
from fedquantile.conformal.predictors.link import (
    backward,
    choose_link,
    forward,
    standardising,
    stretch,
)
from fedquantile.conformal.predictors.losses import Huber, Softmax, softmax
from fedquantile.conformal.predictors.site_models import (
    distance,
    fit_models,
    fit_scale,
    make_sample,
    skew_of,
    with_input,
    with_scale_inputs,
)
from fedquantile.conformal.predictors.smooth import Sample, centre_and_spread, fit_smooth, tabulated
from fedquantile.conformal.predictors.terms import encoded
from fedquantile.disclosure.messages.conformal import (
    DISTANCE,
    KNOTS,
    Additive,
    ConformalPart,
    LocationScale,
    Shape,
)
from fedquantile.disclosure.messages.predictor import PredictorPart
from fedquantile.disclosure.policy import Policy, parameter_budget
from fedquantile.disclosure.rules import coded_columns, few_rows_differ, people_by_code, winsorised
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.tables.rows import Predictions, Rows

_REACH = 6.0  # in spreads: a row beyond it looks the same wherever it lies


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
    part = replace(part, scale=scale, skew=round(skew_of(errors * np.exp(-logs[0])), 2))
    return part, Predictions(point, np.exp(logs[0]) * stretch(link, point))


def score_part(
    data: ScreenedRows,
    rows: Rows,
    sample: Sample,
    derived: Mapping[str, Floats],
    form: Form,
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
    link = standardising(np.append(pulled, -pulled) if form.magnitude else pulled)
    errors, freedom = forward(link, scores), 1.0
    location = Additive(0.0, np.zeros((len(centre), len(KNOTS))))
    if form.located:
        model, held_out = fit_smooth(sample, errors[None], Huber())
        location, errors = tabulated(model, centre, spread), errors - held_out[0]
        freedom = model.degrees_of_freedom
    model, logs = fit_scale(sample, errors)
    scale = tabulated(model, centre, spread)
    skew = 0.0 if form.magnitude else round(skew_of(errors * np.exp(-logs[0])), 2)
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
        size=error_size(pulled, form),
        skill=round(skill, 2),
        parameters=freedom + model.degrees_of_freedom,
        fewest_rows=min(sample.min_leaf, _smallest_cell(data)),
    )


def error_size(scores: Floats, form: Form) -> float:
    """The scores' mean absolute deviation; from zero, if they are sizes themselves."""
    return float(np.abs(scores if form.magnitude else scores - scores.mean()).mean())


def _fenced(values: Floats, policy: Policy, rows: Rows) -> Floats:
    pulled = winsorised(values, policy.min_cell, rows.groups)
    return np.clip(values, *(pulled.mean() + _REACH * pulled.std() * np.array([-1, 1])))


def _smallest_cell(data: ScreenedRows) -> int:
    coded = [*coded_columns(data.table).values(), *([data.y] if data.classes else [])]
    return min((int(people_by_code(c, data.groups).min()) for c in coded), default=data.n_people)
