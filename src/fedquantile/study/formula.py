"""A formula's text, read by R's grammar. It comes from another party, so is never run."""

import keyword
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import pairwise
from typing import TypeAlias

from fedquantile.errors import InputError
from fedquantile.study.limits import MAX_FORMULA_LENGTH, MAX_TERMS, require_at_most
from fedquantile.study.names import column_key
from fedquantile.study.variables import (
    ARITHMETIC,
    BINDING,
    FUNCTIONS,
    SIGN_BINDING,
    Call,
    Expression,
    LeftSide,
    Step,
    Variable,
    evaluated,
    names_in,
    written,
)

Effect: TypeAlias = tuple[Variable, ...]  # a main effect, or the variables of an interaction
_Effects: TypeAlias = list[frozenset[Variable]]

_ALLOWED = (
    f"A formula may use + - * : / ^ %in%, I(), ns(), factor(), {'(), '.join(FUNCTIONS)}(), "
    "and `backticks` around unusual names."
)
_SPLINE = "Write a spline as ns(age, knots=[40, 60], boundary=[18, 90])."
_TOO_DEEP = "it is too long, or nested too deeply."
_MOST_DEPTH = 150
_LETTER = r"(?:[\w.]|[^\x00-\x7f\s])"
_NUMBER = r"(?:[0-9](?:_?[0-9])*\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?L?"
_TOKEN = re.compile(rf"`[^`]+`|{_NUMBER}(?!{_LETTER})|(?:\w+::)?{_LETTER}+|\*\*|%\w*%|\S")
_SYNONYMS = {"**": "^", "splines::ns": "ns", "as.factor": "factor"}
_OTHER_FUNCTIONS = ("I", "ns", "factor", "c")
_NOTHING = Call("")  # on the left of a sign
_BRACKETS = {"(": ")", "[": "]", "{": "}"}


@dataclass(frozen=True)
class Formula:
    """The outcome, if the text has a left side, and the effects in R's order."""

    outcome: LeftSide | None
    effects: tuple[Effect, ...]
    # These change no term, and are kept only to be checked against a table.
    removed: tuple[str, ...] = field(default=(), compare=False)  # named, but in no effect
    factors: tuple[str, ...] = field(default=(), compare=False)  # named within factor()

    @property
    def variables(self) -> tuple[Variable, ...]:
        """Those of the right side."""
        return tuple(dict.fromkeys(one for effect in self.effects for one in effect))

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of the columns on the right side."""
        return tuple(dict.fromkeys(variable.column for variable in self.variables))

    @property
    def outcome_columns(self) -> tuple[str, ...]:
        """The names of the columns on the left side."""
        return self.outcome.columns if self.outcome else ()

    @property
    def text(self) -> str:
        """One spelling for all formulas that give these terms."""
        right = " + ".join(":".join(v.text(_quote) for v in effect) for effect in self.effects)
        return f"{self.outcome.text(_quote)} ~ {right}" if self.outcome else right

    def has_reference(self, variable: Variable, effect: Effect) -> bool:
        """R's rule: the first level is left out if an earlier effect holds the other variables."""
        others, earlier = set(effect) - {variable}, self.effects[: self.effects.index(effect)]
        return any(others <= set(one) for one in ((), *earlier))

    def spelt_as(self, names: Iterable[str]) -> "Formula":
        """With these spellings for the columns whose names differ only in case and spacing."""
        spelling = {column_key(name): name for name in names}

        def spelt(name: str) -> str:
            return spelling.get(column_key(name), name)

        return Formula(
            self.outcome and self.outcome.renamed(spelt),
            tuple(tuple(replace(v, column=spelt(v.column)) for v in one) for one in self.effects),
            self.removed,
            tuple(map(spelt, self.factors)),
        )


def parse_formula(text: object, columns: Iterable[str] = ()) -> Formula:
    """The formula that `text` writes, or a refusal that names what is wrong with it.

    A dot stands for those of the `columns` that are not on the left side.
    """
    if not isinstance(text, str):
        raise InputError(f"A formula must be text, such as 'arm * sex + log(dose)'; got {text!r}.")
    require_at_most(len(text), MAX_FORMULA_LENGTH, "The formula", "characters", "Shorten it.")
    try:
        return _parsed(text, tuple(columns) if has_dot(text) else ())
    except (InputError, RecursionError) as error:
        shown = text if len(text) <= 200 else text[:200] + "..."
        fault = error if isinstance(error, InputError) else _TOO_DEEP
        raise InputError(f"In the formula {shown!r}: {fault}") from None


def has_dot(text: object) -> bool:
    """Whether the formula's terms depend on which columns there are."""
    return isinstance(text, str) and "." in _TOKEN.findall(text[:MAX_FORMULA_LENGTH])


@lru_cache(maxsize=256)
def _parsed(text: str, columns: tuple[str, ...]) -> Formula:
    sides = _Grammar(text).sides()
    ours, in_r = (_Expansion(columns, as_in_r).formula(*sides) for as_in_r in (False, True))
    # R lists (a + b:c)^2 in another order than fingerprints do. Only rarely does that matter.
    return ours if ours == in_r or _references(ours) == _references(in_r) else in_r


def _references(formula: Formula) -> set[tuple[frozenset[Variable], Variable]]:
    plain = ((effect, v) for effect in formula.effects for v in effect if v.is_plain)
    return {(frozenset(effect), v) for effect, v in plain if formula.has_reference(v, effect)}


class _Grammar:
    """From text to expressions, with R's precedence."""

    def __init__(self, text: str) -> None:
        self._tokens = ["", *reversed(_TOKEN.findall(text))]  # the next one is the last
        self._previous = ""

    def sides(self) -> tuple[Expression | None, Expression | None]:
        left, right = None, self._side()
        if self._accept("~"):
            left, right = right, self._side()
        if self._tokens[-1]:
            raise self._unexpected()
        return left, right

    def _side(self) -> Expression | None:
        return None if self._tokens[-1] in ("", "~") else self._expression(BINDING["+"])

    def _expression(self, binding: int) -> Expression:
        """As far as the operators bind at least so tightly."""
        left = self._operand()
        while BINDING.get(operator := _SYNONYMS.get(t := self._tokens[-1], t), 0) >= binding:
            self._take()
            left = Call(operator, (left, self._expression(BINDING[operator] + (operator != "^"))))
        return left

    def _operand(self) -> Expression:
        if not re.match(rf"[-+(\[{{]|`.|{_LETTER}", self._tokens[-1], re.DOTALL):
            raise self._unexpected()
        token = self._take()
        if token in ("+", "-"):
            return Call(token, (self._expression(SIGN_BINDING),))
        if token in _BRACKETS:
            items = self._items(_BRACKETS[token])
            return Call("I", items) if token == "{" else Call("c", items) if items[1:] else items[0]
        if re.fullmatch(_NUMBER, token):
            return float(token.removesuffix("L"))
        if self._accept("("):
            if (function := _SYNONYMS.get(token, token)) not in (*FUNCTIONS, *_OTHER_FUNCTIONS):
                raise InputError(f"the function {token!r} is not allowed. {_ALLOWED}")
            return Call(function, self._items(")"))
        return Call(".") if token == "." else token.strip("`")

    def _items(self, closing: str) -> tuple[Expression, ...]:
        items = [self._expression(BINDING["="])]
        while self._accept(",") and self._tokens[-1] != closing:
            items.append(self._expression(BINDING["="]))
        if not self._accept(closing):
            raise self._unexpected()
        return tuple(items)

    def _take(self) -> str:
        self._previous = self._tokens.pop()
        return self._previous

    def _accept(self, token: str) -> bool:
        return self._tokens[-1] == token and bool(self._take())

    def _unexpected(self) -> InputError:
        if not (token := self._tokens[-1]):
            return InputError("it ends too soon. Add the term or the bracket that is missing.")
        place = f"after {self._previous!r}" if self._previous else "at its start"
        return InputError(f"{token!r} cannot stand {place}. {_ALLOWED}")


class _Expansion:
    """From expressions to effects, by the rules of R's `terms`."""

    def __init__(self, columns: Sequence[str], powers_as_in_r: bool) -> None:
        self._columns, self._powers_as_in_r = columns, powers_as_in_r
        self._spellings: dict[str, str] = {}
        self._order: dict[Variable, int] = {}
        self._factors: list[str] = []
        self._intercept = True

    def formula(self, left: Expression | None, right: Expression | None) -> Formula:
        outcome = None if left is None else self._outcome(left)
        self._columns = [name for name in self._columns if column_key(name) not in self._spellings]
        effects = sorted([] if right is None else self._effects(right, True), key=len)
        if not self._intercept:
            raise InputError("the intercept cannot be removed, since each site has its own.")
        if not effects:
            raise InputError("the right side leaves no column. Add one.")
        _require_few(len(effects))
        # An interaction names its variables as the earlier effects do, or else as they were typed.
        order = list(
            dict.fromkeys(v for one in effects for v in sorted(one, key=self._order.__getitem__))
        )
        used = {variable.column for variable in order}
        if outcome and used.issuperset(outcome.columns):
            raise InputError(f"{outcome.columns[0]!r} is on both sides. Remove it from the right.")
        names = [variable.name for variable in order]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise InputError(f"{twice} is there with two sets of knots. Keep one.")
        used.update(outcome.columns if outcome else ())
        return Formula(
            outcome,
            tuple(tuple(sorted(one, key=order.index)) for one in effects),
            tuple(dict.fromkeys(v.column for v in self._order if v.column not in used)),
            tuple(self._factors),
        )

    def _outcome(self, left: Expression) -> LeftSide:
        arithmetic = self._arithmetic(left)
        if isinstance(arithmetic, Call) and len(set(names_in(arithmetic))) > 1:
            return LeftSide.computed(arithmetic)
        variable = _stepwise(arithmetic)
        if not variable.is_increasing:
            raise InputError(
                f"{written(arithmetic)} does not rise with the outcome, so its quantiles could not "
                "be turned back. Use log, sqrt or a positive power."
            )
        return LeftSide(variable.column, variable.steps)

    def _effects(self, expression: Expression, adding: bool) -> _Effects:
        """`adding` is false under a minus, where 1 removes the intercept and 0 restores it."""
        # A long sum is taken in a loop, since it is nested too deeply for recursion.
        later = []
        while isinstance(expression, Call) and expression.function in ("+", "-"):
            *first, last = expression.operands
            later.append((expression.function == "+", last))
            expression = first[0] if first else _NOTHING
        effects = dict.fromkeys(self._product(expression, adding))
        for plus, operand in reversed(later):
            for effect in self._effects(operand, adding == plus):
                if plus:
                    effects[effect] = None
                else:
                    effects.pop(effect, None)
        return list(effects)

    def _product(self, expression: Expression, adding: bool) -> _Effects:
        match expression:
            case Call(""):
                return []
            case 0 | 1:
                self._intercept = adding == bool(expression)
                return []
            case Call("."):
                if not self._columns or any("`" in name or not name for name in self._columns):
                    raise InputError("'.' needs other columns, with plain names. List the terms.")
                return [self._listed(name) for name in self._columns]
            case Call("^", (Call(operator) as base, power)) if operator in (*BINDING, "."):
                if not isinstance(power, float) or power not in range(1, 10):
                    raise InputError("the power of a sum, as in (a + b)^2, must be from 1 to 9.")
                effects = each = self._effects(base, adding)
                for _ in range(int(power) - 1):
                    in_r, ours = _crossed(each, effects), effects + _crossed(effects, each)
                    effects = list(dict.fromkeys(in_r if self._powers_as_in_r else ours))
                return effects
            case Call("^", (_, power)) if not isinstance(power, float):
                raise InputError("a power must be a plain number here. Write others as I(dose^-1).")
            case Call(":" | "*" | "/" | "%in%" as operator, operands):
                left, right = (self._effects(one, adding) for one in operands)
                if operator == ":":
                    return _crossed(left, right)
                if operator == "%in%":
                    return _crossed(left, [frozenset().union(*right)])
                if not left:  # as in R, nothing is then left of the right operand either
                    return []
                if operator == "/":
                    return left + _crossed([frozenset().union(*left)], right)
                return left + right + _crossed(left, right)
        # This takes age^2 for the square. R would silently read it as age, which nobody means.
        return [self._listed(expression)]

    def _listed(self, expression: Expression) -> frozenset[Variable]:
        match expression:
            case Call("ns", operands):
                variable = self._spline(operands)
            case Call("factor", (str() as name,)):
                variable = _stepwise(self._arithmetic(name))
                self._factors.append(variable.column)
            case _:
                variable = _stepwise(self._arithmetic(expression))
        self._order.setdefault(variable, len(self._order))
        return frozenset([variable])

    def _spline(self, operands: Sequence[Expression]) -> Variable:
        given: dict[bool, list[float]] = {}
        for operand in operands[1:]:
            match operand:
                case Call("=", ("knots" | "boundary" | "Boundary.knots" as name, value)):
                    given[name == "knots"] = sorted(self._numbers(value))
                case Call("=", (name, _)):
                    raise InputError(
                        f"ns takes no {written(name)!r}: all sites need the same knots. {_SPLINE}"
                    )
        if len(operands) != 3 or len(given) != 2:
            raise InputError(f"ns needs one column, its knots and its boundary. {_SPLINE}")
        knots, boundary = given[True], given[False]
        every = (*boundary[:1], *knots, *boundary[1:])
        if len(boundary) != 2 or any(a >= b for a, b in pairwise(every)):
            raise InputError(f"ns needs distinct knots between two ends of a boundary. {_SPLINE}")
        return replace(_stepwise(self._arithmetic(operands[0])), knots=every)

    def _numbers(self, expression: Expression) -> list[float]:
        if isinstance(expression, Call) and expression.function == "c":
            return [number for one in expression.operands for number in self._numbers(one)]
        if not isinstance(number := self._arithmetic(expression), float):
            raise InputError(f"{written(expression)!r} is no number. {_SPLINE}")
        return [number]

    def _arithmetic(self, expression: Expression, depth: int = 0) -> Expression:
        """With one spelling for each column, without I(), and with its constants worked out."""
        if depth > _MOST_DEPTH:
            raise InputError(_TOO_DEEP)
        match expression:
            case str():
                return self._spellings.setdefault(column_key(expression), expression)
            case float() if abs(expression) < 1e30:
                return expression
            case float():
                raise InputError("a number is too large, or not defined. Correct it.")
            case Call("I" | "+", (inner,)):
                return self._arithmetic(inner, depth + 1)
            case Call("log", (inner, (2 | 10 as base) | Call("=", ("base", 2 | 10 as base)))):
                return self._arithmetic(Call(f"log{base:g}", (inner,)), depth + 1)
            case Call(name, given) if name in ARITHMETIC or (name in FUNCTIONS and not given[1:]):
                call = Call(name, tuple(self._arithmetic(one, depth + 1) for one in given))
                constant = all(isinstance(one, float) for one in call.operands)
                return self._arithmetic(float(evaluated(call, {}))) if constant else call
        raise InputError(f"{written(expression)!r} is not allowed there. {_ALLOWED}")


def _stepwise(arithmetic: Expression) -> Variable:
    """Arithmetic in which a column occurs once, as the steps from that column."""
    match arithmetic:
        case str():
            return Variable(arithmetic)
        case Call("*" | "/" | "^", operands) if 0 in operands:
            raise InputError("multiplying, dividing or raising by 0 leaves nothing of a column.")
        case Call(function, (inner,)):
            steps = [Step("*", -1.0) if function == "-" else Step(function)]
        case Call("-", (inner, float(number))):
            steps = [Step("+", -number)]
        case Call(function, (inner, float(number))):
            steps = [Step(function, number)]
        case Call("+" | "*" as function, (float(number), inner)):
            steps = [Step(function, number)]
        case Call("-", (float(number), inner)):
            steps = [Step("*", -1.0), Step("+", number)]
        case Call("/", (float(number), inner)):
            steps = [Step("^", -1.0), *[Step("*", number)] * (number != 1)]
        case _:
            raise InputError(
                f"{written(arithmetic)!r} is not a function of one column, named once. Compute it "
                "as a column of the table."
            )
    variable = _stepwise(inner)
    return replace(variable, steps=(*variable.steps, *steps))


def _crossed(left: _Effects, right: _Effects) -> _Effects:
    _require_few(len(left) * len(right))
    return [one | other for one in left for other in right]


def _require_few(count: int) -> None:
    if count > MAX_TERMS:
        raise InputError(f"it is over the limit of {MAX_TERMS:,} terms. Use fewer.")


def _quote(name: str) -> str:
    """Studies' fingerprints hold this spelling, so it must not change."""
    plain = re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII) and not keyword.iskeyword(name)
    return name if plain else f"`{name}`"
