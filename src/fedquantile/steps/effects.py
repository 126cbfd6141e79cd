"""A model's effects, at typical values of the other columns."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import null_space

from fedquantile.arrays import Floats
from fedquantile.errors import FedQuantileError, InputError, quoted
from fedquantile.notes import recorded
from fedquantile.quantile import coefficients
from fedquantile.quantile.model import ModelState
from fedquantile.study.column import Column
from fedquantile.study.formula import Effect
from fedquantile.study.names import column_key, match_levels
from fedquantile.study.plan import effect_name
from fedquantile.study.variables import Variable, natural_spline
from fedquantile.tables.checks.units import Extent, is_indicator
from fedquantile.tables.design import Design

_MOST_COMPARISONS = 24
_MOST_STEPS = 125


@dataclass(frozen=True)
class TypicalRows:
    """A model's columns, with their `extents` by term, its subgroup and its formula's variables."""

    columns: Sequence[Column]
    extents: Mapping[str, Extent]
    where: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    variables: Sequence[Variable] = ()

    @classmethod
    def of(cls, state: ModelState) -> "TypicalRows":
        where = state.planned.where if state.planned else {}
        return cls(
            state.columns, state.formula.extents, where, state.formula.terms.formula.variables
        )

    def column(self, name: str, option: str) -> Column:
        """The column that the user's `option` names."""
        for column in self.columns:
            if column_key(column.name) == column_key(name):
                return column
        names = quoted((column.name for column in self.columns), 30)
        raise InputError(f"{option} names {name!r}, but the model's columns are {names}.")

    def frame(self, given: Mapping[str, Any]) -> pd.DataFrame:
        """Rows with the `given` values, one or many for a column, and else typical ones."""
        rows = max((np.size(values) for values in given.values()), default=1)
        cells = {c.name: given.get(c.name, self.value(c)) for c in self.columns}
        return pd.DataFrame(cells, index=range(rows))

    def value(self, column: Column) -> Any:
        """The commonest level (the first, if that is not known), or the mean, rounded."""
        if column.levels:
            terms = (self.extents.get(f"{column.name}[{level}]") for level in column.levels[1:])
            shares = [extent.mean if extent else 0 for extent in terms]
            return column.levels[int(np.argmax([1 - sum(shares), *shares]))]
        if (extent := self.extents.get(column.name)) is None:
            return math.nan
        if is_indicator(extent):
            return float(extent.mean > 0.5)
        return float(np.clip(_rounded(extent.mean, extent.spread), *self._limits(column)))

    def groups(self, column: Column) -> Sequence[Any]:
        """The levels, or 0 and 1; none of any other numeric column."""
        extent = self.extents.get(column.name)
        return column.levels or ((0.0, 1.0) if extent and is_indicator(extent) else ())

    def parsed(self, column: Column, text: str) -> Any:
        """A value that the user typed."""
        if column.levels and (position := match_levels([text], column.levels)[0]) >= 0:
            return column.levels[position]
        number = pd.to_numeric(text, errors="coerce")
        if not column.levels and math.isfinite(number):
            return float(number)
        allowed = f"one of {quoted(column.levels, 30)}" if column.levels else "a number"
        raise InputError(f"The value of {column.name!r} must be {allowed}; got {text!r}.")

    def ends(self, column: Column) -> tuple[float, float]:
        """A spline's boundary, or else the range of evenly spread values of that mean and SD."""
        own = (one for one in self.variables if one.column == column.name and one.knots)
        spline = next((one for one in own if Variable("", one.steps).is_increasing), None)
        extent = self.extents.get(column.name)
        if spline is not None:
            low, high = spline.undone(np.array([spline.knots[0], spline.knots[-1]]))
        elif extent is not None and extent.spread > 0:
            low, high = (extent.mean + sign * 3**0.5 * extent.spread for sign in (-1, 1))
            low = max(low, 0) if extent.mean > extent.spread else low
        else:
            raise InputError(f"The file has no spread of {column.name!r}. Give --range LOW HIGH.")
        least, most = self._limits(column)
        if max(low, least) < min(high, most):
            return max(low, least), min(high, most)
        return max(least, most - (high - low)), min(most, least + (high - low))

    def grid(self, column: Column, low: float, high: float) -> Floats:
        """Round values from `low` to `high`, at which all the column's terms are defined."""
        if not -1e100 < low < high < 1e100:
            raise InputError(
                f"The range must run from a lower to a higher number; got {low:g}, {high:g}."
            )
        places = -math.floor(math.log10((high - low) / _MOST_STEPS))
        step = next(s for k in (1, 2, 5, 10) if (high - low) / (s := k / 10**places) <= _MOST_STEPS)
        count = np.arange(math.ceil(low / step - 1e-9), math.floor(high / step + 1e-9) + 1)
        values: Floats = np.round(count * step, places)
        values = values[self.defined(column, values)]
        if len(values) < 2:
            raise InputError(
                f"The model is not defined for {column.name!r} from {low:g} to {high:g}. Give "
                "another --range."
            )
        return values

    def defined(self, column: Column, values: Floats) -> Any:
        """Which values lie in the column's range, the subgroup and its terms' domains."""
        least, most = self._limits(column)
        own = (one.outside_domain(values) for one in self.variables if one.column == column.name)
        return ~np.any([values < least, values > most, *own], axis=0)

    def described(self, given: Mapping[str, Any], varied: Sequence[str]) -> str:
        """Such as 'Age = 52, ward = medicine': where the columns that do not vary are held."""
        held = {c: given.get(c.name, self.value(c)) for c in self.columns if c.name not in varied}
        return ", ".join(
            f"{c.label or c.name} = {'unknown' if pd.isna(value) else c.label_of(value)}"
            for c, value in held.items()
        )

    def _limits(self, column: Column) -> tuple[float, float]:
        low, high = column.range or (-math.inf, math.inf)
        least, most = self.where.get(column.name, (None, None))
        return max(low, low if least is None else least), min(high, high if most is None else most)


def exposure_of(state: ModelState) -> Column | None:
    """The model's own exposure, or else the first of the study's that it has."""
    own = [state.planned.exposure] if state.planned and state.planned.exposure else []
    wanted = own or (state.study.exposures if state.study else ())
    return next((c for name in wanted for c in state.columns if c.name == name), None)


def exposure_effects(state: ModelState, exposure: Column) -> pd.DataFrame:
    """Like `coef_table`, with a comparison in place of a term, and `among` whom it is made.

    Under an interaction the exposure's own slope is that at zero, so each group has its effect.
    """
    rows, effects = TypicalRows.of(state), state.formula.terms.effects
    own = [effect for effect in effects if exposure.name in (v.column for v in effect)]
    modifiers = {v.column for effect in own for v in effect} - {exposure.name}
    modifying = [column for column in state.columns if column.name in modifiers]
    each = product(*(rows.groups(column) or [rows.value(column)] for column in modifying))
    straight = all(v.is_plain for effect in own for v in effect if v.column == exposure.name)
    fit, tables = state.result.coefficients, []
    compared = list(product(each, _comparisons(rows, exposure, straight)))
    for values, (name, pair) in compared[:_MOST_COMPARISONS]:
        among = dict(zip(modifying, values, strict=True))
        X = rows.frame({c.name: value for c, value in among.items()} | {exposure.name: pair})
        with recorded():
            before, after = state.fit.terms_of(X)
        if not (change := np.append(0, after - before)).any():
            continue  # the sites cannot tell these two apart
        # Another term that has no estimate must not spoil this effect.
        used, change = change != 0, change[change != 0]
        variances = fit.covariances[:, used][:, :, used] @ change @ change
        df = np.broadcast_to(fit.df, fit.values.shape)[:, used].min(axis=1)
        size, error = fit.values[:, used] @ change, np.sqrt(variances)
        margin = -special.stdtrit(df, 0.025) * error
        p = 2 * special.stdtr(df, -np.abs(size) / error)
        table = {
            "estimate": size,
            "std_error": error,
            "lower": size - margin,
            "upper": size + margin,
            "p_value": p,
        }
        group = ", ".join(
            f"{c.label or c.name} = {c.label_of(value)}" for c, value in among.items()
        )
        tables.append(
            pd.DataFrame({"comparison": name, "among": group, "quantile": fit.quantiles, **table})
        )
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def _comparisons(rows: TypicalRows, column: Column, straight: bool) -> Iterator[tuple[str, Any]]:
    """Each with its two values: a level and the reference, one unit, or one SD from the mean."""
    first, *others = rows.groups(column) or [rows.value(column)]
    if not others and not column.levels:
        if straight:
            unit = re.sub(r"^(year|month|week|day|hour|minute)s$", r"\1", column.unit or "unit")
            yield f"each further {unit}", [first, first + 1]
            return
        spread = float(f"{rows.extents[column.name].spread:.2g}")
        candidates = np.round(first + np.array([spread, -spread]), 12)
        others = candidates[rows.defined(column, candidates)][:1].tolist()
    for other in others:
        yield f"{column.label_of(other)} against {column.label_of(first)}", [first, other]


def joint_tests(state: ModelState) -> pd.DataFrame:
    """Of splines, factors and interactions: effect, test, and the columns of `wald_test`."""
    terms, fit, tables = state.formula.terms, state.result.coefficients, []
    for effect in terms.effects:
        # By itself, a main effect under an interaction is only that at the reference level.
        with_it = [one for one in terms.effects if set(effect) <= set(one)]
        own = [term for one in with_it for term in terms_of_effect(state, one)]
        against = "no effect" if len(with_it) == 1 else "no effect or interaction"
        tests: dict[str, Any] = {against: own} if len(own) > (len(effect) == 1) else {}
        if len(effect) == len(with_it) == 1 and len(own) == len(knots := effect[0].knots) - 1:
            # The slopes of a straight line are in one ratio, so any others are a bend.
            line = np.linalg.solve(
                natural_spline(np.array(knots[1:]), knots), np.subtract(knots[1:], knots[0])
            )
            bends = [dict(zip(own, row, strict=True)) for row in null_space(line[None]).T]
            tests["a straight line"] = bends
        for name, hypotheses in tests.items():
            try:
                table = coefficients.wald_test(fit, hypotheses)
            except FedQuantileError:  # too few sites for so many terms
                table = pd.DataFrame({"quantile": fit.quantiles})
            tables.append(table.assign(effect=effect_name(effect), test=name))
    names = ["effect", "test", "quantile", "statistic", "df", "df_denominator", "p_value"]
    found = pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()
    return found.reindex(columns=names)


def terms_of_effect(state: ModelState, effect: Effect) -> list[str]:
    """Those that have a slope."""
    names = set(state.formula.terms.names_of(effect))
    columns = [column for column in state.result.columns if column.name in names]
    fitted = set(state.result.terms)
    return [term for term in Design(columns, reference=True).terms if term in fitted]


def _rounded(value: float, spread: float) -> float:
    """To the second digit of `spread`."""
    return round(float(value), 1 - math.floor(math.log10(spread))) if spread > 0 else float(value)
