"""A formula's variables: a column, or one of a short list of functions of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.data.names import level_text


class Step(NamedTuple):
    """One function of the value so far; `number` is the second operand of arithmetic."""

    function: Literal["log", "sqrt", "+", "*", "/", "^"]
    number: float = 0.0


@dataclass(frozen=True)
class Variable:
    """A column after its `steps`, and then the natural spline with these `knots`, if any."""

    column: str
    steps: tuple[Step, ...] = ()
    knots: tuple[float, ...] = ()  # the boundary's are the first and the last

    @property
    def is_plain(self) -> bool:
        return not self.steps and not self.knots

    @property
    def name(self) -> str:
        """As terms show it, such as `log(dose)` or `ns(age)`."""
        return f"ns({self._expression(str)})" if self.knots else self.text(str)

    def text(self, quote: Callable[[str], str]) -> str:
        """As a formula writes it, with the column's name passed through `quote`."""
        inner = self._expression(quote)
        if self.knots:
            low, *knots, high = map(level_text, self.knots)
            return f"ns({inner}, knots=[{', '.join(knots)}], boundary=[{low}, {high}])"
        return inner if not self.steps or self.steps[-1].function.isalpha() else f"I({inner})"

    def transformed(self, values: Floats) -> Floats:
        """The values after the steps. One outside their domain is NaN, like an empty cell."""
        with np.errstate(all="ignore"):
            for function, number in self.steps:
                values = _FORWARD[function](values, number)
                values = np.where(np.isfinite(values), values, np.nan)
        return values

    def outside_domain(self, values: Floats, *, outcome: bool = False) -> Bools:
        """Which values have no result. An `outcome`'s power must be undone, so is of no minus."""
        outside: Bools = np.isnan(self.transformed(values)) & ~np.isnan(values)
        for j, step in enumerate(self.steps):
            if outcome and step.function == "^":
                outside |= Variable(self.column, self.steps[:j]).transformed(values) < 0
        return outside

    @property
    def is_increasing(self) -> bool:
        """Whether its quantiles are those of the column, transformed."""
        return not self.knots and all(n > 0 for f, n in self.steps if f in ("*", "/", "^"))

    def undone(self, values: Floats) -> Floats:
        """The inverse of an increasing `transformed`. A root or power below zero counts as zero."""
        with np.errstate(over="ignore"):
            for function, number in reversed(self.steps):
                values = _BACKWARD[function](values, number)
        return values

    def _expression(self, quote: Callable[[str], str]) -> str:
        text, binding = quote(self.column), 3
        for function, number in self.steps:
            if function.isalpha():
                text, binding = f"{function}({text})", 3
                continue
            needed = {"+": 0, "*": 1, "/": 1, "^": 3}[function]
            text, binding = text if binding >= needed else f"({text})", min(needed, 2)
            if function == "+":
                text += f" {'-' if number < 0 else '+'} {level_text(abs(number))}"
            else:
                text += ("^" if function == "^" else f" {function} ") + level_text(number)
        return text


_FORWARD: dict[str, Callable[[Floats, float], Floats]] = {
    "log": lambda x, _: np.log(x),
    "sqrt": lambda x, _: np.sqrt(x),
    "+": np.add,
    "*": np.multiply,
    "/": np.divide,
    "^": lambda x, power: np.where(np.isnan(x), x, x**power),  # NaN ** 0 would be 1
}
_BACKWARD: dict[str, Callable[[Floats, float], Floats]] = {
    "log": lambda x, _: np.exp(x),
    "sqrt": lambda x, _: np.maximum(x, 0) ** 2,
    "+": np.subtract,
    "*": np.divide,
    "/": np.multiply,
    "^": lambda x, power: np.maximum(x, 0) ** (1 / power),
}


def natural_spline(values: Floats, knots: Sequence[float]) -> Floats:
    """The basis of R's `ns`, (rows, knots − 1): cubic within the boundary and linear beyond it."""
    from scipy.interpolate import BSpline

    low, high = knots[0], knots[-1]
    padded = np.r_[[low] * 3, knots, [high] * 3]
    cubics = np.eye(len(padded) - 4)[:, 1:]  # the first is left to the intercept
    curvature = BSpline(padded, cubics, 3)([low, high], 2)
    straight_at_ends = np.linalg.qr(curvature.T, mode="complete")[0][:, 2:]
    spline = BSpline(padded, cubics @ straight_at_ends, 3)
    inside = np.clip(values, low, high)
    basis: Floats = spline(inside) + (values - inside)[:, None] * spline(inside, 1)
    return basis
