"""A study's column, and the conditions that a `where` or an `only_if` puts on one."""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import msgspec
from msgspec.structs import force_setattr, replace

from fedquantile.errors import InputError, quoted
from fedquantile.study.limits import require_few_codes
from fedquantile.study.names import MissingCode, column_key, is_code, level_text, match_levels

# None is accepted for no bound, as JSON has no infinity. It is made infinite at once.
if TYPE_CHECKING:
    Bound: TypeAlias = float
else:
    Bound = float | None


class Column(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """One explanatory column of a study.

    Parameters
    ----------
    name : str
        Matched to a table's whatever the letter case and spacing.
    type : "numeric" or "categorical", default="numeric"
        A categorical column has a term for each level but the first.
    levels : tuple of str, default=()
        Every level that any site has. The first is the reference.
    unit : str, default=""
        Free text, on which the sites agree.
    label : str, default=""
        How tables and plots name the column.
    range : pair of float, optional
        The least and greatest plausible value. A site's rows outside it are refused, and in new
        rows such a cell counts as empty.
    missing_codes : tuple of float or str, default=()
        Values that stand for an empty cell in this column, besides the study's.
    only_if : dict, optional
        For a question that is asked of some people only: the levels, or the range, that other
        columns have for those people, such as `{"smoker": ["yes"]}`.
    otherwise : float or str, optional
        The number or level that an empty cell has where `only_if` is false.
    level_labels : dict, optional
        How tables and plots name some of the levels, such as `{"F": "fully alert"}`.

    Examples
    --------
    >>> Column("smoker", "categorical", levels=("no", "yes")).levels[0]
    'no'
    """

    name: str
    type: Literal["numeric", "categorical"] = "numeric"
    levels: tuple[str, ...] = ()
    unit: str = ""
    label: str = ""
    range: tuple[Bound, Bound] | None = None
    missing_codes: tuple[MissingCode, ...] = ()
    only_if: dict[str, Any] = {}
    otherwise: float | str | None = None
    level_labels: dict[str, str] = {}

    def __hash__(self) -> int:
        return hash(self.name)

    def __post_init__(self) -> None:
        force_setattr(self, "levels", tuple(level_text(level) for level in self.levels))
        if self.type not in ("numeric", "categorical"):
            raise InputError(f"Column {self.name!r}: type must be 'numeric' or 'categorical'.")
        # msgspec omits a default by identity, and equal columns must give equal bytes.
        force_setattr(self, "type", sys.intern(str(self.type)))
        if (self.type == "categorical") != bool(self.levels):
            raise InputError(
                f"Column {self.name!r}: list levels if, and only if, its type is 'categorical'."
            )
        if self.levels:
            refuse_repeats(self.levels, f"The levels of column {self.name!r}")
        if type(self.missing_codes) is not tuple or self.missing_codes:
            force_setattr(self, "missing_codes", as_codes(self.missing_codes))
        if both := [level for level in self.levels if is_code(level, self.missing_codes)]:
            raise InputError(f"Column {self.name!r} has {both[0]!r} as a level and a missing code.")
        if self.range is not None:
            if self.levels:
                raise InputError(f"Column {self.name!r} has levels, so it takes no range.")
            force_setattr(self, "range", as_bounds(self.range, f"Column {self.name!r}: range"))
        if self.only_if or self.otherwise is not None:
            self._check_only_if()
        if self.level_labels:
            labels = {level_text(level): str(text) for level, text in self.level_labels.items()}
            force_setattr(self, "level_labels", labels)

    def label_of(self, value: object) -> str:
        """A level or a number, as a paper names it."""
        return self.level_labels.get(text := level_text(value), text)

    def _check_only_if(self) -> None:
        value: Any = self.otherwise
        if not (self.only_if and isinstance(self.only_if, Mapping)) or value is None:
            raise InputError(
                f"Column {self.name!r}: only_if and otherwise need each other, as in "
                'only_if = { smoker = ["yes"] } and otherwise = 0.'
            )
        force_setattr(self, "only_if", condition_fields(self.only_if))
        if self.levels:
            value = level_text(value)
        elif isinstance(value, Real) and math.isfinite(value):
            value = float(value)
        else:
            raise InputError(f"Column {self.name!r} is numeric, so otherwise must be a number.")
        force_setattr(self, "otherwise", value)


def with_codes(column: Column, codes: Iterable[MissingCode]) -> Column:
    """The column with these missing codes too, except any that it lists as a level."""
    more = [code for code in codes if not any(is_code(lv, [code]) for lv in column.levels)]
    return replace(column, missing_codes=(*column.missing_codes, *more)) if more else column


def conditional_columns(columns: Sequence[Column]) -> list[Column]:
    """The columns with an `only_if`, each after those on which it depends."""
    conditional = {column.name: column for column in columns if column.only_if}
    order = TopologicalSorter({name: column.only_if for name, column in conditional.items()})
    try:
        return [conditional[name] for name in order.static_order() if name in conditional]
    except CycleError as error:
        raise InputError(
            f"The only_if of {quoted(error.args[1][1:])} goes round in a circle. Remove one."
        ) from None


def as_bounds(bounds: Any, name: str = "bounds") -> tuple[float, float]:
    try:
        low, high = bounds
        low = float(-math.inf if low is None else low)
        high = float(math.inf if high is None else high)
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        raise InputError(f"{name} must be [lowest, highest], such as [0, inf].")
    return low, high


def as_codes(codes: Any) -> tuple[MissingCode, ...]:
    listed = list(codes) if isinstance(codes, Iterable) and not isinstance(codes, str) else [codes]
    require_few_codes(len(listed))
    if not all(isinstance(c, str) or (isinstance(c, Real) and math.isfinite(c)) for c in listed):
        raise InputError(
            f"missing_codes must list numbers or texts, such as [-999]; got {codes!r}."
        )
    texts = map(level_text, listed)
    number = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")
    return tuple(dict.fromkeys(float(t) if number.fullmatch(t) else t for t in texts))


def refuse_repeats(names: Iterable[str], what: str) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(f"{what} name {quoted(repeated)} more than once. Keep one of each.")


def subgroup_text(where: Mapping[str, Sequence[Any]], columns: Sequence[Column]) -> str:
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


def condition_fields(condition: Mapping[str, Any]) -> dict[str, Any]:
    """A `where` or `only_if` as people type it, with a tuple for each column."""
    return {
        column: tuple(str(one) if isinstance(one, bool) else one for one in as_list(kept))
        for column, kept in condition.items()
    }


def condition_meaning(condition: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    """What the study's fingerprint holds of a `where` or `only_if`."""
    return {
        column_key(name): sorted(map(str, kept)) if isinstance(kept[0], str) else kept
        for name, kept in condition.items()
    }


def checked_condition(
    column: Column, kept: Sequence[Any], setting: str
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


def as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def as_probabilities(values: Any, name: str) -> tuple[float, ...]:
    """One number or a list of them, all distinct and strictly between 0 and 1, in given order."""
    listed = isinstance(values, Iterable) and getattr(values, "ndim", 1) > 0
    try:
        numbers = tuple(float(value) for value in (values if listed else [values]))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(0 < number < 1 for number in numbers):
        raise InputError(f"{name} must lie strictly between 0 and 1, such as 0.9; got {values!r}.")
    refuse_repeats(map(str, numbers), f"The values of {name}")
    return numbers


def as_probability(value: Any, name: str) -> float:
    first, *others = as_probabilities(value, name)
    if others:
        raise InputError(f"{name} must be one number here.")
    return first
