"""A model's outcome, terms and quantiles, in a paper's words."""

from dataclasses import replace
from itertools import product

from fedquantile.quantile.model import ModelState
from fedquantile.study.column import subgroup_text
from fedquantile.study.formula import Effect
from fedquantile.study.variables import Step, Variable
from fedquantile.wording import centile

TIMES = " \N{MULTIPLICATION SIGN} "


def outcome_name(state: ModelState, *, transformed: bool = False) -> str:
    name = (state.outcome.label or state.outcome.name) if state.outcome else "the outcome"
    if state.family == "logistic" and state.outcome and state.outcome.levels:
        name += f" ({state.outcome.label_of(state.outcome.levels[-1])})"
    variable = state.formula.terms.formula.outcome
    return replace(variable, column=name).name if transformed and variable else name


def is_ratio(state: ModelState) -> bool:
    """Whether the model is of a logarithm, so that an effect multiplies what it describes."""
    variable = state.formula.terms.formula.outcome
    return state.family == "logistic" or (variable is not None and variable.steps == (Step("log"),))


def target(state: ModelState, quantile: float) -> str:
    """What of the outcome a model describes."""
    if state.family == "quantile":
        return centile(quantile)
    if state.family == "logistic":
        return "log odds"
    return "geometric mean" if is_ratio(state) else "mean"


def subgroup(state: ModelState) -> str:
    """Empty for a model of all rows."""
    if state.study is None or state.planned is None:
        return ""
    return subgroup_text(state.planned.where, state.study.columns)


def effect_label(state: ModelState, effect: Effect) -> str:
    return TIMES.join(_label(state, variable) for variable in effect)


def term_labels(state: ModelState, effect: Effect) -> dict[str, str]:
    """For each term that an effect with no spline may have."""
    columns, parts = {column.name: column for column in state.columns}, []
    for variable in effect:
        column, label = columns[variable.column], _label(state, variable)
        unit = f" ({column.unit})" if column.unit and effect == (Variable(column.name),) else ""
        levels = [
            (f"{variable.name}[{lv}]", f"{label}: {column.label_of(lv)}") for lv in column.levels
        ]
        parts.append(levels or [(variable.name, label + unit)])
    pairs = (tuple(zip(*one, strict=True)) for one in product(*parts))
    return {":".join(names): TIMES.join(labels) for names, labels in pairs}


def slope_labels(state: ModelState) -> dict[str, str]:
    """For all terms but a spline's."""
    plain = (e for e in state.formula.terms.effects if not any(v.knots for v in e))
    return {term: label for e in plain for term, label in term_labels(state, e).items()}


def _label(state: ModelState, variable: Variable) -> str:
    label = next(c.label or c.name for c in state.columns if c.name == variable.column)
    return replace(variable, column=label, knots=()).name + " (spline)" * bool(variable.knots)
