"""A hash of a study's meaning, which every summary carries."""

import hashlib
import json
import re
from typing import TYPE_CHECKING, Any

from fedquantile.data.names import column_key, level_text
from fedquantile.data.plan import condition_meaning, model_meaning

if TYPE_CHECKING:
    from fedquantile.data.study import Study


def fingerprint_of(study: "Study", *, levels: bool) -> str:
    """Without `levels`, it ignores the classes and the levels after each reference."""
    key = _name_in_fingerprint
    meaning: dict[str, Any] = {
        "name": study.name,
        "task": study.task,
        "outcome": [key(study.outcome), study.outcome_unit, sorted(study.classes) * levels],
        "columns": sorted(
            [key(c.name), c.type, c.unit, c.levels[:1], sorted(c.levels) * levels]
            for c in study.columns
        ),
        "quantiles": sorted(study.quantiles),
        "confidence_levels": sorted(study.confidence_levels),
        "bounds": study.bounds,
        "roles": [key(name) if name else None for name in (study.weight, study.id)],
    }
    # These count only where they are used, so that other studies keep their fingerprints.
    optional: dict[str, Any] = {
        "missing": study.missing != "auto" and study.missing,
        "missing_codes": {
            column_key(c.name): sorted(map(level_text, c.missing_codes))
            for c in (study.outcome_column, *study.coded_columns)
            if c.missing_codes
        },
        "ranges": {column_key(c.name): c.range for c in study.columns if c.range},
        "only_if": {
            column_key(c.name): [condition_meaning(c.only_if), c.otherwise]
            for c in study.columns
            if c.only_if
        },
        "event": study.event
        and [column_key(study.event), sorted(study.event_observed), sorted(study.event_censored)],
        "models": {model.name: model_meaning(model, study) for model in study.models},
    }
    meaning |= {setting: value for setting, value in optional.items() if value}
    return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:32]


def _name_in_fingerprint(name: str) -> str:
    return re.sub("_+", "_", column_key(name))
