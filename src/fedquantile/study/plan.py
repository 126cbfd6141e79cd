"""The models of an analysis plan, and the terms of their formulas."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product
from math import prod
from typing import Any, Literal, NamedTuple, TypeAlias

import msgspec

from fedquantile.errors import InputError, quoted
from fedquantile.study.column import (
    Column,
    as_list,
    as_probabilities,
    checked_condition,
    condition_fields,
)
from fedquantile.study.formula import Effect, Formula, parse_formula
from fedquantile.study.limits import MAX_QUANTILES, require_at_most, require_few_terms
from fedquantile.study.names import column_key
from fedquantile.study.variables import LeftSide, Variable

Family: TypeAlias = Literal["quantile", "linear", "logistic"]
ONLY_MODEL = "main"  # the name of the model on all columns, in a study that lists none
DEFAULT_QUANTILES = (0.1, 0.5, 0.9)


class PlannedModel(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One model. What it leaves out is as the study has it: all columns, rows and quantiles."""

    name: str
    formula: str = ""
    # For each column, the levels to keep or a closed range, in which None is no bound.
    where: dict[str, tuple[str | float | None, ...]] = {}
    exposure: str = ""
    quantiles: tuple[float, ...] = ()
    family: Family = "quantile"
    site_intercepts: bool | None = None

    def __hash__(self) -> int:
        return hash(self.name)


class Model(NamedTuple):
    """A planned model with nothing left to the study: it is what a site fits."""

    name: str
    formula: Formula
    written: bool  # whether the formula was given, or stands for all columns
    where: Mapping[str, Sequence[Any]] = {}
    exposure: str = ""
    quantiles: tuple[float, ...] = DEFAULT_QUANTILES  # another family has 0.5, for its one fit
    family: Family = "quantile"
    site_intercepts: bool | None = None  # by default there are, unless times are censored

    @property
    def on_all_rows(self) -> Formula:
        """With slopes of its own in the subgroup, as an imputation of all the rows needs them."""
        effects = list(self.formula.effects)
        for name in self.where:
            others = (one for one in self.formula.effects if name not in {v.column for v in one})
            effects += [(*one, Variable(name)) for one in ((), *others)]
        return Formula(self.formula.outcome, tuple(dict.fromkeys(effects)))

    @property
    def text(self) -> str:
        """The formula as files carry it: empty for all columns."""
        return self.formula.text if self.written else ""


def main_effects(names: Iterable[str], outcome: LeftSide | None = None) -> Formula:
    """The formula of a model on all these columns."""
    return Formula(outcome, tuple((Variable(name),) for name in names))


def resolved(
    planned: PlannedModel, outcome: str, columns: Sequence[Column], quantiles: tuple[float, ...]
) -> Model:
    """The model in the spelling of the study that has this outcome, columns and quantiles."""
    formula = _formula(planned.formula, outcome, tuple(column.name for column in columns))
    return Model(
        planned.name,
        formula,
        bool(planned.formula),
        planned.where,
        planned.exposure,
        (planned.quantiles or quantiles) if planned.family == "quantile" else (0.5,),
        planned.family,
        planned.site_intercepts,
    )


@lru_cache(maxsize=1024)  # every step asks for the whole plan
def _formula(text: str, outcome: str, names: tuple[str, ...]) -> Formula:
    if not text:
        return main_effects(names, LeftSide(outcome))
    own = parse_formula(text, names).spelt_as([outcome, *names])
    return dataclasses.replace(own, outcome=own.outcome or LeftSide(outcome))


def checked_model(model: PlannedModel, formula: Formula, columns: Sequence[Column]) -> PlannedModel:
    """The model with its subgroup and exposure in the columns' spelling, or a refusal."""
    if not 0 < len(model.name) <= 100:
        raise InputError("A model's name must have 1 to 100 characters.")
    if model.quantiles and model.family != "quantile":
        raise InputError(f"A {model.family} model has no quantiles. Remove them.")
    if model.quantiles:
        quantiles = as_probabilities(model.quantiles, "quantiles")
        require_at_most(len(quantiles), MAX_QUANTILES, "It", "quantiles", "List fewer.")
    by_key = {column_key(column.name): column for column in columns}
    if unknown := [name for name in model.where if column_key(name) not in by_key]:
        raise InputError(f"where names {quoted(unknown)}. List it among the study's columns.")
    if set(map(column_key, formula.outcome_columns)) <= set(map(column_key, model.where)):
        raise InputError("where selects on the outcome, which distorts its quantiles. Remove that.")
    where = {
        (column := by_key[column_key(name)]).name: checked_condition(column, kept, "where")
        for name, kept in model.where.items()
    }
    exposure = {column_key(name): name for name in formula.columns}.get(column_key(model.exposure))
    if model.exposure and exposure is None:
        raise InputError(f"The exposure {model.exposure!r} must be a column of the formula.")
    return msgspec.structs.replace(model, where=where, exposure=exposure or "")


def model_fields(name: str, settings: Any) -> dict[str, Any]:
    """A section as people type it, where one value may stand for a list, as a model's fields."""
    if not isinstance(settings, Mapping):
        raise InputError(f"Model {name!r} must be a section: [models.{name}]")
    fields = {**settings, "name": name}
    if "quantiles" in fields:
        fields["quantiles"] = as_list(fields["quantiles"])
    if isinstance(fields.get("where"), Mapping):
        fields["where"] = condition_fields(fields["where"])
    return fields


@dataclass(frozen=True)
class Effects:
    """The effects whose columns are all among `columns`, whose first levels are the references.

    They are coded as in R. A categorical main effect stays a categorical column.

    >>> arm = Column("arm", "categorical", ("a", "b"))
    >>> Effects(parse_formula("arm * log(dose)"), [arm, Column("dose")]).names
    ('arm', 'log(dose)', 'arm[b]:log(dose)')
    """

    formula: Formula
    columns: Sequence[Column]
    withheld: Sequence[str] = ()  # names of effects, which take their interactions with them

    def __post_init__(self) -> None:
        spelt = self.formula.spelt_as(column.name for column in self.columns)
        object.__setattr__(self, "formula", spelt)
        for variable in spelt.variables:
            if not variable.is_plain and self._levels(variable):
                raise InputError(f"{variable.name} needs numbers, but that column has levels.")
            numeric = variable.column in self._by_name and not self._levels(variable)
            if numeric and variable.column in spelt.factors:
                raise InputError(
                    f"factor({variable.column}) needs a column with levels, but that one is "
                    'numeric. List its levels in the study, or convert it by astype("category").'
                )
        widths = (prod(map(len, self._labels(effect))) for effect in self.effects)
        require_few_terms(sum(widths), "The formula")
        if len(set(map(column_key, self.names))) < len(self.names):
            raise InputError(
                "Two of the formula's terms have names that differ at most in letter case and "
                "spacing. Rename a column or level."
            )

    @cached_property
    def effects(self) -> list[Effect]:
        """Those that the columns allow."""
        held, effects = self._by_name.keys(), self.formula.effects
        barred = [set(one) for one in effects if effect_name(one) in self.withheld]
        return [
            one
            for one in effects
            if {v.column for v in one} <= held and not any(part <= set(one) for part in barred)
        ]

    @property
    def names(self) -> tuple[str, ...]:
        """Of the terms."""
        return tuple(name for effect in self.effects for name in self.names_of(effect))

    @property
    def term_columns(self) -> tuple[Column, ...]:
        """The terms, as the columns of a table."""
        plain = {effect[0].column for effect in self.effects if self._is_column(effect)}
        return tuple(self._by_name[n] if n in plain else Column(n) for n in self.names)

    def names_of(self, effect: Effect) -> list[str]:
        if self._is_column(effect):
            return [effect[0].column]
        # As in R, the first variable changes fastest.
        return [":".join(parts[::-1]) for parts in product(*self._labels(effect)[::-1])]

    def _labels(self, effect: Effect) -> list[list[str]]:
        labels = []
        for variable in effect:
            levels = self._levels(variable)
            indices: Sequence[object] = range(1, len(variable.knots))
            if levels:
                indices = levels[self._has_reference(variable, effect) :]
            several = levels or variable.knots
            labels.append(
                [f"{variable.name}[{j}]" for j in indices] if several else [variable.name]
            )
        if all(self._levels(v) and not self._has_reference(v, effect) for v in effect):
            raise InputError(
                f"The formula has {effect_name(effect)} without its main effects, which would "
                f"repeat the intercept. Write {' * '.join(v.name for v in effect)}."
            )
        return labels

    def _has_reference(self, variable: Variable, effect: Effect) -> bool:
        return bool(self._levels(variable)) and self.formula.has_reference(variable, effect)

    def _levels(self, variable: Variable) -> tuple[str, ...]:
        column = self._by_name.get(variable.column)
        return column.levels if column else ()

    @staticmethod
    def _is_column(effect: Effect) -> bool:
        return len(effect) == 1 and effect[0].is_plain

    @cached_property
    def _by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}


def effect_name(effect: Effect) -> str:
    """Such as `arm:ns(age)`."""
    return ":".join(variable.name for variable in effect)


def require_columns(wanted: Iterable[str], names: Sequence[str], owner: str) -> None:
    """Refuse a formula whose `wanted` columns are not all among the `owner`'s `names`."""
    keys = set(map(column_key, names))
    if unknown := [name for name in wanted if column_key(name) not in keys]:
        raise InputError(
            f"The formula names {quoted(unknown)}, which {owner} lacks. Its columns are "
            f"{quoted(names, 30)}."
        )
