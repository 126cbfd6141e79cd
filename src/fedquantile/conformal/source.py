"""A source's step: the parts of its summary from which a target borrows."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.outcomes import source_rows
from fedquantile.conformal.predictors.lending import predictor_part, score_part, source_sample
from fedquantile.conformal.predictors.smooth import Sample
from fedquantile.conformal.rules import LOG_SCALE, Rule
from fedquantile.conformal.settings import Settings
from fedquantile.disclosure.messages.predictor import PredictorPart
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.errors import PolicyError
from fedquantile.tables.rows import Rows
from fedquantile.tables.splits import learning_rows


def prediction_parts(settings: Settings, data: ScreenedRows) -> dict[str, Any]:
    """The conformal part and, unless the user has a model, the predictor part."""
    rule, rows, sample, predictor = _predicted(settings, data, every_row=False)
    predicted = rows.predicted
    derived = {k: v for k, v in rule.derived(predicted).items() if k != LOG_SCALE}
    conformal = score_part(
        data,
        replace(rows, y=rule.scores(rows.y, predicted)),
        sample,
        derived,
        rule.form_around(predicted),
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
    if rows.predictions is None:
        # The models know only the classes that the site releases.
        part, held_out = predictor_part(data, rows.with_classes(data.classes), sample, rng)
        if data.classes:
            held_out = kind.arranged(held_out._replace(names=data.classes))
        rows = replace(rows, predictions=held_out)
    return rule, rows, sample, part
