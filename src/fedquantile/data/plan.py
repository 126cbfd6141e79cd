"""The models of a study's analysis plan."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec.structs import replace

from fedquantile.data.formula.parsing import Formula, parse_formula
from fedquantile.data.formula.variables import LeftSide, Variable
from fedquantile.data.names import column_key, level_text, match_levels
from fedquantile.errors import InputError, naming, quoted

if TYPE_CHECKING:
    from fedquantile.data.study import Column, Study

ONLY_MODEL = "main"  # the name of the model, where there is no plan


class PlannedModel(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One model. What it leaves out is as the study has it: all columns, rows and quantiles."""

    name: str
    formula: str = ""
    # For each column, the levels to keep or a closed range, in which None is no bound.
    where: dict[str, tuple[str | float | None, ...]] = {}
    exposure: str = ""
    quantiles: tuple[float, ...] = ()

    def __hash__(self) -> int:
        return hash(self.name)


def formula_of(model: PlannedModel, study: "Study") -> Formula:
    """The model's formula with both sides, in the study's spelling."""
    outcome, names = LeftSide(study.outcome), [column.name for column in study.columns]
    if not model.formula:
        return Formula(outcome, tuple((Variable(name),) for name in names))
    formula = parse_formula(model.formula, names).spelt_as([study.outcome, *names])
    return dataclasses.replace(formula, outcome=formula.outcome or outcome)


def formula_text(model: PlannedModel, study: "Study") -> str:
    """As summaries and models carry it: empty for all columns."""
    return formula_of(model, study).text if model.formula else ""


def outcome_of(model: PlannedModel, study: "Study") -> LeftSide:
    outcome = formula_of(model, study).outcome
    assert outcome is not None
    return outcome


def subgroup_text(where: Mapping[str, Sequence[Any]], columns: Sequence["Column"]) -> str:
    """Such as 'ward is surgery; age is from 18 to 65'."""
    parts = []
    for column in columns:
        if (kept := where.get(column.name)) is None:
            continue
        if column.levels:
            words = " or ".join(kept)
        elif None in kept:
            words = "at most " if kept[0] is None else "at least "
            words += level_text(kept[kept[0] is None])
        else:
            words = "from " * (kept[0] != kept[1]) + " to ".join(map(level_text, sorted(set(kept))))
        parts.append(f"{column.label or column.name} is {words}")
    return "; ".join(parts)


def model_fields(name: str, settings: Any) -> dict[str, Any]:
    """A section as people type it, where one value may stand for a list, as a model's fields."""
    if not isinstance(settings, Mapping):
        raise InputError(f"Model {name!r} must be a section: [models.{name}]")
    fields = {**settings, "name": name}
    if "quantiles" in fields:
        fields["quantiles"] = _listed(fields["quantiles"])
    if isinstance(fields.get("where"), Mapping):
        fields["where"] = condition_fields(fields["where"])
    return fields


def condition_fields(condition: Mapping[str, Any]) -> dict[str, Any]:
    """A `where` or `only_if` as people type it, with a tuple for each column."""
    return {
        column: tuple(str(one) if isinstance(one, bool) else one for one in _listed(kept))
        for column, kept in condition.items()
    }


def checked_model(model: PlannedModel, study: "Study") -> PlannedModel:
    """The model in the study's spelling, or a refusal."""
    from fedquantile.data.formula.terms import require_study_columns

    if not 0 < len(model.name) <= 100:
        raise InputError("A model's name must have 1 to 100 characters.")
    columns = {column_key(column.name): column for column in study.columns}
    formula = formula_of(model, study)
    require_study_columns(formula, study)
    require_study_outcome(outcome_of(model, study), study)
    if unknown := [name for name in model.where if column_key(name) not in columns]:
        raise InputError(f"where names {quoted(unknown)}. List it among the study's columns.")
    if set(map(column_key, formula.outcome_columns)) <= set(map(column_key, model.where)):
        raise InputError("where selects on the outcome, which distorts its quantiles. Remove that.")
    where = {
        (column := columns[column_key(name)]).name: checked_condition(column, kept, "where")
        for name, kept in model.where.items()
    }
    exposure = {column_key(name): name for name in formula.columns}.get(column_key(model.exposure))
    if model.exposure and exposure is None:
        raise InputError(f"The exposure {model.exposure!r} must be a column of the formula.")
    return replace(model, where=where, exposure=exposure or "")


def require_removed_columns(study: "Study") -> None:
    """Refuse a misspelling in a removed term. A saved model may hold one, and must still open."""
    from fedquantile.data.formula.terms import require_columns

    for model in study.models:
        with naming(f"Model {model.name!r}"):
            require_columns(formula_of(model, study).removed, study.names, "the study")


def require_study_outcome(outcome: LeftSide, study: "Study") -> None:
    """Refuse a left side whose columns have other roles in the study."""
    keys = set(map(column_key, outcome.columns))
    barred = [study.weight, study.id, *(column.name for column in study.columns if column.levels)]
    if keys & {column_key(name) for name in barred if name}:
        raise InputError("The outcome must be numeric, and neither the weight nor the id.")
    if study.event and keys != {column_key(study.outcome)}:
        raise InputError(
            f"The study's event belongs to the time {study.outcome!r}, which must be every model's "
            "outcome. Give another outcome a study of its own."
        )


def model_meaning(model: PlannedModel, study: "Study") -> list[Any]:
    """What the study's fingerprint holds of a model."""
    names = [*study.names, *outcome_of(model, study).columns]
    formula = formula_of(model, study).spelt_as(map(column_key, names))
    return [
        formula.text if model.formula else "",
        condition_meaning(model.where),
        column_key(model.exposure),
        sorted(model.quantiles or study.quantiles),
    ]


def condition_meaning(condition: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """What the study's fingerprint holds of a `where` or `only_if`."""
    return {
        column_key(name): sorted(map(str, kept)) if isinstance(kept[0], str) else kept
        for name, kept in condition.items()
    }


def checked_condition(
    column: "Column", kept: Sequence[Any], setting: str
) -> tuple[str | float | None, ...]:
    """The levels or the range that `setting` asks of a column, in the study's spelling."""
    if column.levels:
        positions = match_levels(map(level_text, kept), column.levels)
        if not kept or min(positions) < 0:
            raise InputError(
                f"{setting} must list levels of {column.name!r}, which are "
                f"{quoted(column.levels, 30)}; got {quoted(map(level_text, kept))}."
            )
        return tuple(column.levels[j] for j in sorted(set(positions)))
    ends = [*kept, *kept] if len(kept) == 1 else kept
    if len(ends) == 2 and all(end is None or isinstance(end, Real) for end in ends):
        low = -math.inf if ends[0] is None else float(ends[0])
        high = math.inf if ends[1] is None else float(ends[1])
        if low <= high and math.isfinite(min(abs(low), abs(high))):
            return tuple(end if math.isfinite(end) else None for end in (low, high))
    raise InputError(
        f"{setting} must give a range of {column.name!r}, such as [18, 65] or [65, inf]; got "
        f"{list(kept)}."
    )


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
