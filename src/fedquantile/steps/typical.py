"""Made-up rows on which a model is shown: one column varies, and the others stay typical."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats
from fedquantile.errors import InputError, quoted
from fedquantile.quantile.model import ModelState
from fedquantile.study.column import Column
from fedquantile.study.names import column_key, level_text, match_levels
from fedquantile.study.variables import Variable
from fedquantile.tables.checks.units import Extent, is_indicator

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
            f"{c.label or c.name} = {'unknown' if pd.isna(value) else level_text(value)}"
            for c, value in held.items()
        )

    def _limits(self, column: Column) -> tuple[float, float]:
        low, high = column.range or (-math.inf, math.inf)
        least, most = self.where.get(column.name, (None, None))
        return max(low, low if least is None else least), min(high, high if most is None else most)


def _rounded(value: float, spread: float) -> float:
    """To the second digit of `spread`."""
    return round(float(value), 1 - math.floor(math.log10(spread))) if spread > 0 else float(value)
