"""From a study file's layout to the fields of a `Study`."""

from collections.abc import Sequence
from typing import Any

from fedquantile.data.names import level_text
from fedquantile.data.plan import model_fields
from fedquantile.errors import InputError


def study_fields(settings: dict[str, Any]) -> dict[str, Any]:
    """The file's layout, made for people, as the class's fields."""
    fields = dict(settings)
    if "confidence_level" in fields and "confidence_levels" not in fields:
        fields["confidence_levels"] = fields.pop("confidence_level")
    for key in ("quantiles", "confidence_levels"):
        if isinstance(fields.get(key), float):
            fields[key] = [fields[key]]
    _levels_as_text(fields, "classes")
    for key in ("event_observed", "event_censored"):
        if isinstance(fields.get(key), str | int | float):
            fields[key] = [fields[key]]
        _levels_as_text(fields, key)
    if isinstance(fields.get("columns"), dict):
        for name, column in fields["columns"].items():
            if not isinstance(column, dict):
                raise InputError(f"Column {name!r} must be a section: [columns.{name}]")
            _levels_as_text(column, "levels")
            if isinstance(column.get("otherwise"), bool):
                column["otherwise"] = str(column["otherwise"])
        fields["columns"] = [{"name": name, **rest} for name, rest in fields["columns"].items()]
    if isinstance(fields.get("models"), dict):
        fields["models"] = [model_fields(*section) for section in fields["models"].items()]
    return fields


def _levels_as_text(fields: dict[str, Any], key: str) -> None:
    if isinstance(fields.get(key), Sequence) and not isinstance(fields[key], str):
        fields[key] = [level_text(level) for level in fields[key]]
