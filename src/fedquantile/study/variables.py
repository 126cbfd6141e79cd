"""A formula's variables and outcome: columns, and a short list of functions of them."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.study.names import level_text

# Each rises, and comes with its inverse.
FUNCTIONS: dict[str, tuple[Callable[[Floats], Floats], Callable[[Floats], Floats]]] = {
    "log": (np.log, np.exp),
    "log2": (np.log2, np.exp2),
    "log10": (np.log10, lambda x: 10**x),
    "log1p": (np.log1p, np.expm1),
    "exp": (np.exp, lambda x: np.log(np.maximum(x, 0))),
    "sqrt": (np.sqrt, lambda x: np.maximum(x, 0) ** 2),
}
ARITHMETIC: dict[str, Callable[[Any, Any], Any]] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
    "^": lambda x, power: np.where(np.isnan(x + power), np.nan, x**power),  # NaN ** 0 would be 1
}
# How tightly each operator binds in R. A sign binds less tightly than a power alone.
BINDING = {"=": 1, "+": 2, "-": 2, "*": 3, "/": 3, "%in%": 4, ":": 5, "^": 7}
SIGN_BINDING = 6


class Call(NamedTuple):
    """A function or an operator, with its operands."""

    function: str
    operands: tuple["Expression", ...] = ()


Expression: TypeAlias = Call | str | float  # text is a column's name


class Step(NamedTuple):
    """One function of the value so far; `number` is the second operand of arithmetic."""

    function: str  # one of FUNCTIONS, or + * / ^
    number: float = 0.0

    def of(self, inner: Expression) -> Call:
        if self.function in FUNCTIONS:
            return Call(self.function, (inner,))
        if self.function == "+" and self.number < 0:
            return Call("-", (inner, -self.number))
        return Call(self.function, (inner, self.number))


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
        inner = self._expression
        return written(Call("ns", (inner,)) if self.knots else _protected(inner))

    def text(self, quote: Callable[[str], str]) -> str:
        """As a formula writes it, with the column's name passed through `quote`."""
        if not self.knots:
            return written(_protected(self._expression), quote)
        inner, (low, *knots, high) = written(self._expression, quote), map(level_text, self.knots)
        return f"ns({inner}, knots=[{', '.join(knots)}], boundary=[{low}, {high}])"

    def transformed(self, values: Floats) -> Floats:
        """The values after the steps. One outside their domain is NaN, like an empty cell."""
        return evaluated(self._expression, {self.column: values})

    def outside_domain(self, values: Floats) -> Bools:
        """Which values have no result."""
        outside: Bools = ~np.isfinite(self.transformed(values)) & ~np.isnan(values)
        return outside

    @property
    def is_increasing(self) -> bool:
        """Whether its quantiles are those of the column, transformed."""
        return not self.knots and all(n > 0 for f, n in self.steps if f in ("*", "/", "^"))

    def undone(self, values: Floats) -> Floats:
        """The inverse of an increasing `transformed`. A root or power below zero counts as zero."""
        with np.errstate(over="ignore", divide="ignore"):
            for function, number in reversed(self.steps):
                if function in FUNCTIONS:
                    values = FUNCTIONS[function][1](values)
                elif function == "^":
                    values = np.maximum(values, 0) ** (1 / number)
                else:
                    values = ARITHMETIC[{"+": "-", "*": "/", "/": "*"}[function]](values, number)
        return values

    @property
    def _expression(self) -> Expression:
        expression: Expression = self.column
        for step in self.steps:
            expression = step.of(expression)
        return expression


@dataclass(frozen=True)
class LeftSide(Variable):
    """A left side. Its `column` is what is predicted, and is fitted after the `steps`.

    That column is a table's own, or is computed by `arithmetic` and named by it, as `post - pre`.
    """

    arithmetic: Call | None = None

    @classmethod
    def computed(cls, arithmetic: Call) -> "LeftSide":
        return cls(written(arithmetic), arithmetic=arithmetic)

    @property
    def is_plain(self) -> bool:
        return not self.steps and not self.arithmetic

    @property
    def columns(self) -> tuple[str, ...]:
        """Those of a table from which it comes."""
        return tuple(dict.fromkeys(names_in(self.arithmetic or self.column)))

    def text(self, quote: Callable[[str], str]) -> str:
        return written(_protected(self.arithmetic or self._expression), quote)

    def renamed(self, rename: Callable[[str], str]) -> "LeftSide":
        if self.arithmetic is None:
            return replace(self, column=rename(self.column))
        return LeftSide.computed(_renamed(self.arithmetic, rename))

    def values(self, cells: Mapping[str, Floats]) -> Floats:
        """Before the steps: NaN where a cell is empty, and infinite where it is not defined."""
        values = evaluated(self.arithmetic or self.column, cells)
        empty = np.isnan([cells[name] for name in self.columns]).any(axis=0)
        return np.where(np.isnan(values) & ~empty, np.inf, values)

    def outside_domain(self, values: Floats) -> Bools:
        """A power must be undone, so it is of no negative number."""
        outside = super().outside_domain(values)
        for j, step in enumerate(self.steps):
            if step.function == "^":
                outside |= Variable(self.column, self.steps[:j]).transformed(values) < 0
        return outside


def evaluated(expression: Expression, cells: Mapping[str, Floats]) -> Floats:
    """The values of arithmetic on these columns, NaN where any part of it is not finite."""
    if not isinstance(expression, Call):
        return cells[expression] if isinstance(expression, str) else np.array(expression)
    function, operands = expression.function, [evaluated(e, cells) for e in expression.operands]
    with np.errstate(all="ignore"):
        if function in FUNCTIONS:
            values = FUNCTIONS[function][0](*operands)
        else:
            values = ARITHMETIC[function](*[0, *operands][-2:])
    return np.where(np.isfinite(values), values, np.nan)


def names_in(expression: Expression) -> list[str]:
    """The columns, each as often as it occurs."""
    if isinstance(expression, Call):
        return [name for operand in expression.operands for name in names_in(operand)]
    return [expression] if isinstance(expression, str) else []


def written(expression: Expression, quote: Callable[[str], str] = str, binding: int = 0) -> str:
    """Its text, in parentheses if it binds less tightly than `binding`."""
    if isinstance(expression, str):
        return quote(expression)
    if not isinstance(expression, Call):
        text = level_text(expression)
        return f"({text})" if expression < 0 and binding > BINDING["^"] else text
    function, operands = expression
    if function not in BINDING:
        listed = ", ".join(written(one, quote) for one in operands)
        return function if function == "." else f"{function}({listed})"
    if len(operands) == 1:
        own, text = SIGN_BINDING, function + written(operands[0], quote, SIGN_BINDING + 1)
    else:
        own, power = BINDING[function], function == "^"
        left = written(operands[0], quote, own + power)
        right = written(operands[1], quote, own + (not power))
        text = left + (function if function in "^:=" else f" {function} ") + right
    return f"({text})" if own < binding else text


def _protected(expression: Expression) -> Expression:
    """Within I() if it is arithmetic, which a formula would otherwise read as terms."""
    bare = isinstance(expression, Call) and expression.function in ARITHMETIC
    return Call("I", (expression,)) if bare else expression


def _renamed(call: Call, rename: Callable[[str], str]) -> Call:
    operands = (
        _renamed(e, rename) if isinstance(e, Call) else rename(e) if isinstance(e, str) else e
        for e in call.operands
    )
    return Call(call.function, tuple(operands))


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
