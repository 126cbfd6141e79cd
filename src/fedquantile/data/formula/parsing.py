"""A formula's text. It comes from another party, so it is parsed and never evaluated."""

import ast
import keyword
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeAlias

from fedquantile.data.formula.variables import Step, Variable
from fedquantile.data.limits import MAX_FORMULA_LENGTH, MAX_TERMS, require_at_most
from fedquantile.data.names import column_key
from fedquantile.errors import InputError

Effect: TypeAlias = tuple[Variable, ...]  # a main effect, or the variables of an interaction

_ALLOWED = "A formula may use +, -, *, :, log(), sqrt(), powers such as I(age^2), and ns()."
_SPLINE = "Write a spline as ns(age, knots=[40, 60], boundary=[18, 90])."
_QUOTED = re.compile(r"_quoted(\d+)_")


@dataclass(frozen=True)
class Formula:
    """The outcome, if the text has a left side, and the effects in R's order."""

    outcome: Variable | None
    effects: tuple[Effect, ...]

    @property
    def variables(self) -> tuple[Variable, ...]:
        """Those of the right side."""
        return tuple(dict.fromkeys(one for effect in self.effects for one in effect))

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns on the right side."""
        return tuple(dict.fromkeys(variable.column for variable in self.variables))

    @property
    def text(self) -> str:
        """One spelling for all formulas that give these terms."""
        right = " + ".join(":".join(v.text(_quote) for v in effect) for effect in self.effects)
        return f"{self.outcome.text(_quote)} ~ {right}" if self.outcome else right

    def spelt_as(self, names: Iterable[str]) -> "Formula":
        """With these spellings for the columns whose names differ only in case and spacing."""
        spelling = {column_key(name): name for name in names}

        def spelt(one: Variable) -> Variable:
            return replace(one, column=spelling.get(column_key(one.column), one.column))

        effects = tuple(tuple(map(spelt, effect)) for effect in self.effects)
        return Formula(self.outcome and spelt(self.outcome), effects)


def parse_formula(text: object) -> Formula:
    """The formula that `text` writes, or a refusal that names what is wrong with it."""
    if not isinstance(text, str):
        raise InputError(f"A formula must be text, such as 'arm * sex + log(dose)'; got {text!r}.")
    require_at_most(len(text), MAX_FORMULA_LENGTH, "The formula", "characters", "Shorten it.")
    try:
        return _parsed(text)
    except InputError as error:
        shown = text if len(text) <= 200 else text[:200] + "..."
        raise InputError(f"In the formula {shown!r}: {error}") from None


@lru_cache(maxsize=256)
def _parsed(text: str) -> Formula:
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    reader = _Reader()
    # Within a function the parser follows Python, where ^ is no power and `yield` no name.
    plain = re.sub(rf"`([^`]*)`|\b({'|'.join(keyword.kwlist)})\b", reader.stand_in, text).replace(
        "^", "**"
    )
    try:
        return reader.formula(DefaultFormulaParser(include_intercept=False).get_ast(plain))
    except InputError:
        raise
    except FormulaicError as error:
        raise InputError(reader.restored(str(error).splitlines()[0]) + f" {_ALLOWED}") from None
    except (RecursionError, MemoryError):
        raise InputError("it is too long, or nested too deeply.") from None
    except (SyntaxError, ValueError, LookupError, AttributeError) as error:
        part = repr(reader.restored(getattr(error, "text", None) or "").strip() or "it")
        advice = _SPLINE if "ns(" in part else "Put unusual names of columns in `backticks`."
        raise InputError(f"{part} cannot be read. {_ALLOWED} {advice}") from None


class _Reader:
    """Walks the parser's tree, and accepts only what is listed here."""

    def __init__(self) -> None:
        self._quoted: list[str] = []
        self._spellings: dict[str, str] = {}
        self._order: dict[Variable, int] = {}

    def stand_in(self, found: re.Match[str]) -> str:
        self._quoted.append(found[found.lastindex or 0])
        return f"_quoted{len(self._quoted) - 1}_"

    def restored(self, text: str) -> str:
        quoted = dict(enumerate(self._quoted))
        return _QUOTED.sub(lambda found: quoted.get(int(found[1]), found[0]), text)

    def formula(self, tree: Any) -> Formula:
        outcome = None
        if _symbol(tree) == "~":
            *left, tree = tree.args
            outcome = self._outcome(left[0]) if left else None
        effects = sorted(filter(None, [] if tree is None else self._effects(tree)), key=len)
        if not effects:
            raise InputError("the right side names no column. Add one.")
        # An interaction names its variables as the earlier effects do, or else as they were typed.
        order = list(
            dict.fromkeys(v for one in effects for v in sorted(one, key=self._order.__getitem__))
        )
        formula = Formula(outcome, tuple(tuple(sorted(one, key=order.index)) for one in effects))
        if outcome and outcome.column in formula.columns:
            raise InputError(f"{outcome.column!r} is on both sides. Remove it from the right.")
        names = [variable.name for variable in formula.variables]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"{twice} is there with two sets of knots. Keep one.")
        return formula

    def _outcome(self, node: Any) -> Variable:
        effects = self._effects(node)
        if len(effects) != 1 or len(effects[0]) != 1:
            raise InputError("the left side must be one outcome, such as cost or log(cost).")
        (outcome,) = effects[0]
        if not outcome.is_increasing:
            raise InputError(
                f"{outcome.name} does not rise with the outcome, so its quantiles could not be "
                "turned back. Use log, sqrt or a positive power."
            )
        return outcome

    def _effects(self, node: Any) -> list[frozenset[Variable]]:
        """The empty set is the intercept."""
        symbol = _symbol(node)
        if symbol is None:
            return [frozenset() if node.token == "1" else self._listed(self._variable(node))]
        if symbol not in ("+", "-", "*", ":", "**"):
            raise InputError(f"the operator {symbol!r} is not allowed. {_ALLOWED}")
        if symbol == "**":
            return self._power(*node.args)
        right: list[frozenset[Variable]]
        left, right = [[], *map(self._effects, node.args)][-2:]
        if symbol == "-":
            if frozenset() in right:
                raise InputError("the intercept cannot be removed, since each site has its own.")
            return [effect for effect in left if effect not in right]
        crossed = [] if symbol == "+" else _crossed(left, right)
        return list(dict.fromkeys(crossed if symbol == ":" else left + right + crossed))

    def _power(self, base: Any, exponent: Any) -> list[frozenset[Variable]]:
        if _symbol(exponent) or exponent.kind.name != "VALUE":
            raise InputError("a power must be a plain number here. Write others as I(dose^-1).")
        power = self._number(ast.parse(exponent.token, mode="eval").body)
        if not _symbol(base):
            # R would silently read age^2 as age, which nobody means.
            return [self._listed(_then(self._variable(base), Step("^", power)))]
        if not power.is_integer() or not 1 <= power <= 9:
            raise InputError("the power of a sum, as in (a + b)^2, must be from 1 to 9.")
        effects = each = self._effects(base)
        for _ in range(int(power) - 1):
            effects = list(dict.fromkeys(effects + _crossed(effects, each)))
        return effects

    def _listed(self, variable: Variable) -> frozenset[Variable]:
        self._order.setdefault(variable, len(self._order))
        return frozenset([variable])

    def _variable(self, token: Any) -> Variable:
        if token.kind.name == "NAME":
            return self._column(token.token)
        if token.kind.name != "PYTHON":
            raise InputError(f"{self.restored(token.token)} is no column. {_ALLOWED}")
        node = ast.parse(token.token, mode="eval").body
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "ns":
            return self._spline(node)
        return self._function(node)

    def _column(self, name: str) -> Variable:
        name = self.restored(name)
        return Variable(self._spellings.setdefault(column_key(name), name))

    def _function(self, node: ast.expr) -> Variable:
        match node:
            case ast.Name() | ast.Attribute() if re.fullmatch(r"[\w.]+", ast.unparse(node)):
                return self._column(ast.unparse(node))
            case ast.Call(ast.Name("I"), [inner], []):
                return self._function(inner)
            case ast.Call(ast.Name("log" | "sqrt" as function), [inner], []):
                return _then(self._function(inner), Step(function))
            case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right) if _is_number(left):
                return self._arithmetic(right, operator, left)
            case ast.BinOp(left, ast.Div(), right) if _is_number(left):
                inverse, times = _then(self._function(right), Step("^", -1)), self._number(left)
                return inverse if times == 1 else _then(inverse, Step("*", times))
            case ast.BinOp(left, operator, right) if type(operator) in _STEPS and _is_number(right):
                return self._arithmetic(left, operator, right)
        raise self._refusal(node)

    def _arithmetic(self, inner: ast.expr, operator: ast.operator, operand: ast.expr) -> Variable:
        number = self._number(operand) * (-1 if isinstance(operator, ast.Sub) else 1)
        if number == 0 and not isinstance(operator, ast.Add | ast.Sub):
            raise InputError("multiplying, dividing or raising by 0 leaves nothing of a column.")
        return _then(self._function(inner), Step(_STEPS[type(operator)], number))

    def _spline(self, call: ast.Call) -> Variable:
        given = {one.arg: one.value for one in call.keywords}
        if other := [name or "**" for name in given if name not in ("knots", "boundary")]:
            raise InputError(f"ns takes no {other[0]!r}: all sites need the same knots. {_SPLINE}")
        if len(call.args) != 1 or len(given) != 2 or len(call.keywords) != 2:
            raise InputError(f"ns needs one column, its knots and its boundary. {_SPLINE}")
        knots, boundary = (self._numbers(given[name]) for name in ("knots", "boundary"))
        every = (*boundary[:1], *sorted(knots), *boundary[1:])
        if len(boundary) != 2 or not knots or any(a >= b for a, b in pairwise(every)):
            raise InputError(f"ns needs distinct knots between two ends of a boundary. {_SPLINE}")
        return replace(self._function(call.args[0]), knots=every)

    def _numbers(self, node: ast.expr) -> list[float]:
        match node:
            case ast.List(items) | ast.Tuple(items) | ast.Call(ast.Name("c"), items, []):
                return list(map(self._number, items))
        return [self._number(node)]

    def _number(self, node: ast.expr) -> float:
        match node:
            case ast.Constant(int() | float() as value) if abs(value) < 1e30:
                return float(value)
            case ast.UnaryOp(ast.USub(), inner):
                return -self._number(inner)
            case ast.BinOp(left, ast.Div(), right) if self._number(right):
                if math.isfinite(ratio := self._number(left) / self._number(right)):
                    return ratio
        raise self._refusal(node)

    def _refusal(self, node: ast.expr) -> InputError:
        what = repr(self.restored(ast.unparse(node)))
        if isinstance(node, ast.Call) and ast.unparse(node.func) not in ("log", "sqrt", "I", "ns"):
            what = f"the function {self.restored(ast.unparse(node.func))!r}"
        return InputError(f"{what} is not allowed. {_ALLOWED} Each takes one column.")


_STEPS: dict[type, Any] = {ast.Add: "+", ast.Sub: "+", ast.Mult: "*", ast.Div: "/", ast.Pow: "^"}


def _symbol(node: Any) -> str | None:
    """An operator's; None for a leaf of the tree."""
    return node.operator.symbol if hasattr(node, "operator") else None


def _is_number(node: ast.expr) -> bool:
    return not any(isinstance(part, ast.Name) for part in ast.walk(node))


def _then(variable: Variable, step: Step) -> Variable:
    if variable.knots:
        raise InputError(f"{variable.name} has several terms, so it takes no power.")
    return replace(variable, steps=(*variable.steps, step))


def _crossed(
    left: list[frozenset[Variable]], right: list[frozenset[Variable]]
) -> list[frozenset[Variable]]:
    if len(left) * len(right) > MAX_TERMS:
        raise InputError(f"its interactions are over the limit of {MAX_TERMS:,} terms.")
    return [one | other for one in left for other in right]


def _quote(name: str) -> str:
    plain = re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and not keyword.iskeyword(name)
    return name if plain else f"`{name}`"
