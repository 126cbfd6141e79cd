"""A source's step: the parts of its summary from which a target borrows."""

from dataclasses import replace
from typing import Any

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.outcomes import source_rows
from fedquantile.conformal.rules import Rule
from fedquantile.conformal.score_model.sources import conformal_part
from fedquantile.conformal.settings import Settings
from fedquantile.data.rows import Predictions, Rows
from fedquantile.data.splits import at_most
from fedquantile.predictor.fit import summarize_predictor
from fedquantile.release.messages.predictor import PredictorPart
from fedquantile.release.screen import ScreenedRows


def prediction_parts(settings: Settings, data: ScreenedRows) -> dict[str, Any]:
    """The conformal part and, unless the user has a model, the predictor part."""
    rule, sample, predictor = _predicted(settings, data, at_most(len(data), settings.seed))
    conformal = conformal_part(data, rule, settings.score_name, sample)
    return {"conformal": conformal, "predictor": predictor}


def site_scores(settings: Settings, data: ScreenedRows) -> Floats:
    """The scores of all the screened rows, for the methods that send them in other ways."""
    rule, sample, _ = _predicted(settings, data, np.arange(len(data)))
    return rule.scores(sample.y, sample.predicted)


def _predicted(
    settings: Settings, data: ScreenedRows, wanted: Ints
) -> tuple[Rule, Rows, PredictorPart | None]:
    """The `wanted` rows, with predictions that were made without them."""
    kind = settings.kind(data)
    rows = source_rows(kind, data)
    rule, sample, part = kind.rule(rows.y), rows, None
    if len(wanted) < len(rows):
        sample = rows.take(wanted)
    if rows.predictions is None:
        part, held_out = summarize_predictor(
            data, classes=kind.classes, seed=settings.seed, wanted=wanted
        )
        sample = replace(sample, predictions=Predictions(held_out.point, held_out.scale))
    return rule, sample, part
