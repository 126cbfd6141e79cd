"""The study: what all sites agree on before any of them writes a summary."""

import math
import re
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import msgspec
from msgspec.structs import force_setattr, replace

from fedquantile.data.fingerprint import fingerprint_of
from fedquantile.data.limits import (
    MAX_MODELS,
    MAX_QUANTILES,
    require_at_most,
    require_few_codes,
    require_few_terms,
)
from fedquantile.data.names import MissingCode, column_key, is_code, level_text, match_levels
from fedquantile.data.plan import (
    PlannedModel,
    checked_condition,
    checked_model,
    condition_fields,
    model_fields,
    outcome_of,
    require_removed_columns,
)
from fedquantile.data.study_layout import study_fields
from fedquantile.data.toml_file import read_toml, study_text
from fedquantile.errors import InputError, naming, quoted
from fedquantile.files import FilePath, write_atomic

Task: TypeAlias = Literal["regression", "classification"]
Missing: TypeAlias = Literal["auto", "impute", "drop"]
_EVENT_VALUES = ("event_observed", "event_censored")
# None is accepted for no bound, as JSON has no infinity. It is made infinite at once.
if TYPE_CHECKING:
    Bound: TypeAlias = float
    Role: TypeAlias = str | Literal[False] | None
else:
    Bound = float | None
    Role = str | bool | None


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
            _refuse_repeats(self.levels, f"The levels of column {self.name!r}")
        if type(self.missing_codes) is not tuple or self.missing_codes:
            force_setattr(self, "missing_codes", _as_codes(self.missing_codes))
        if both := [level for level in self.levels if is_code(level, self.missing_codes)]:
            raise InputError(f"Column {self.name!r} has {both[0]!r} as a level and a missing code.")
        if self.range is not None:
            if self.levels:
                raise InputError(f"Column {self.name!r} has levels, so it takes no range.")
            force_setattr(self, "range", as_bounds(self.range, f"Column {self.name!r}: range"))
        if self.only_if or self.otherwise is not None:
            self._check_only_if()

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


class Study(msgspec.Struct, frozen=True, forbid_unknown_fields=True, kw_only=True):
    """The outcome, columns and settings that all sites share. It is usually a TOML file.

    Parameters
    ----------
    outcome : str
        The column to explain and predict.
    columns : list of Column
        The explanatory columns. A site may lack any of them.
    task : "regression" or "classification", default="regression"
        A classification needs `classes`.
    name : str, default=""
        Tells this study from others with the same columns.
    outcome_unit : str, default=""
        Free text.
    classes : list of str, default=()
        Every class that any site has.
    quantiles : list of float, default=(0.1, 0.5, 0.9)
        Of the quantile regression.
    confidence_levels : list of float, default=(0.9,)
        Of the predictions.
    bounds : pair of float, default=(-inf, inf)
        The least and greatest possible outcome.
    weight : str, optional
        The column of sampling weights, which every site's table must then have.
    id : str or False, optional
        The column that says which rows belong together, such as a patient's number. False says
        that each row is another person.
    event : str or False, optional
        The column that says whether each row's event was observed. The outcome is then a time,
        which is censored where it was not. False says that no time is censored.
    event_observed : list of str, default=()
        That column's values for an event, unless they are usual ones such as 1 or "dead".
    event_censored : list of str, default=()
        Its values for a censored time, to go with `event_observed`.
    missing_codes : list of float or str, default=()
        Values that stand for an empty cell, in the outcome and in every column.
    outcome_missing_codes : list of float or str, default=()
        The same for the outcome alone.
    outcome_label : str, default=""
        How tables and plots name the outcome.
    missing : "auto", "impute" or "drop", default="auto"
        Whether sites impute empty cells or drop those rows. "auto" drops at most 5% of the rows.
    units_agree : bool, default=False
        Says that all sites use the same units, so that any difference in size is real.
    models : dict, optional
        The analysis plan: for each model's name, a dict with any of `formula`, `where`, `exposure`
        and `quantiles`, as in a study file. Without it, the one model is on all columns.

    Attributes
    ----------
    fingerprint : str
        A hash of the study's meaning, which every summary carries.

    Examples
    --------
    >>> Study(outcome="cost", columns=[Column("age", unit="years")]).quantiles
    (0.1, 0.5, 0.9)
    """

    outcome: str
    columns: tuple[Column, ...]
    task: Task = "regression"
    name: str = ""
    outcome_unit: str = ""
    classes: tuple[str, ...] = ()
    quantiles: tuple[float, ...] = (0.1, 0.5, 0.9)
    confidence_levels: tuple[float, ...] = (0.9,)
    bounds: tuple[Bound, Bound] = (-math.inf, math.inf)
    weight: str | None = None
    id: Role = None
    event: Role = None
    event_observed: tuple[str, ...] = ()
    event_censored: tuple[str, ...] = ()
    missing_codes: tuple[MissingCode, ...] = ()
    outcome_missing_codes: tuple[MissingCode, ...] = ()
    outcome_label: str = ""
    missing: Missing = "auto"
    units_agree: bool = False
    models: tuple[PlannedModel, ...] = ()

    def __post_init__(self) -> None:
        force_setattr(self, "columns", tuple(self.columns))
        force_setattr(self, "classes", tuple(level_text(label) for label in self.classes))
        force_setattr(self, "bounds", as_bounds(self.bounds))
        for field in ("quantiles", "confidence_levels"):
            force_setattr(self, field, as_probabilities(getattr(self, field), field))
        for field in ("missing_codes", "outcome_missing_codes"):
            force_setattr(self, field, _as_codes(getattr(self, field)))
        if not self.columns or not all(isinstance(column, Column) for column in self.columns):
            raise InputError("A study needs at least one column, each given as a Column.")
        require_few_terms(sum(len(column.levels) or 1 for column in self.columns), "The study")
        require_at_most(len(self.quantiles), MAX_QUANTILES, "The study", "quantiles", "List fewer.")
        for field in ("id", "event"):
            if not isinstance(role := getattr(self, field), str | None) and role is not False:
                raise InputError(f"{field} must be a column's name, or false; got {role!r}.")
        if not isinstance(self.units_agree, bool):
            raise InputError(f"units_agree must be true or false; got {self.units_agree!r}.")
        force_setattr(self, "columns", tuple(map(self._with_checked_only_if, self.columns)))
        conditional_columns(self.columns)
        self._check_models()
        _refuse_repeats(map(column_key, self.names), "The outcome, weight, id, event and columns")
        _refuse_repeats(self.classes, "The classes")
        require_missing(self.missing)
        self._check_outcome()
        self._check_event()

    def _with_checked_only_if(self, column: Column) -> Column:
        if not column.only_if:
            return column
        listed = {column_key(other.name): other for other in self.columns}
        only_if, otherwise = {}, column.otherwise
        with naming(f"Column {column.name!r}"):
            for name, kept in column.only_if.items():
                if (other := listed.get(column_key(name))) is None:
                    raise InputError(f"only_if names {name!r}. List it among the study's columns.")
                only_if[other.name] = checked_condition(other, kept, "only_if")
            if column.levels:
                if (position := match_levels([str(otherwise)], column.levels)[0]) < 0:
                    raise InputError(f"otherwise is {otherwise!r}. List it among the levels.")
                otherwise = column.levels[position]
        return replace(column, only_if=only_if, otherwise=otherwise)

    def _check_models(self) -> None:
        given: Any = self.models or ()
        force_setattr(self, "models", ())
        require_at_most(len(given), MAX_MODELS, "The study", "models", "List fewer.")
        if given and self.task != "regression":
            raise InputError("Models are quantile regressions, so a classification takes none.")
        models = []
        for entry in given:
            name = entry if isinstance(given, Mapping) else getattr(entry, "name", entry)
            with naming(f"Model {name!r}"):
                model = _as_model(name, given[name]) if isinstance(given, Mapping) else entry
                if not isinstance(model, PlannedModel):
                    raise InputError("models must be a dict from each name to its settings.")
                if model.quantiles:
                    listed = as_probabilities(model.quantiles, "quantiles")
                    require_at_most(len(listed), MAX_QUANTILES, "It", "quantiles", "List fewer.")
                models.append(checked_model(model, self))
        _refuse_repeats((model.name for model in models), "The models")
        force_setattr(self, "models", tuple(models))
        if isinstance(given, Mapping):
            require_removed_columns(self)

    def _check_event(self) -> None:
        for field in _EVENT_VALUES:
            values = getattr(self, field)
            listed = values if isinstance(values, list | tuple) else [values]
            force_setattr(self, field, tuple(map(level_text, listed)))
        declared = self.event_observed + self.event_censored
        _refuse_repeats(map(column_key, declared), "event_observed and event_censored")
        if declared and not (self.event and self.event_observed and self.event_censored):
            raise InputError("event_observed and event_censored need each other, and an event.")
        if self.event and self.task != "regression":
            raise InputError("With an event the outcome is a time, so task must be 'regression'.")

    def _check_outcome(self) -> None:
        if self.task not in ("regression", "classification"):
            raise InputError("task must be 'regression' or 'classification'.")
        if self.task == "regression":
            if self.classes:
                raise InputError("A regression has no classes: remove them, or change the task.")
        elif len(self.classes) < 2:
            raise InputError("A classification must list at least two classes.")
        elif self.weight is not None or any(map(math.isfinite, self.bounds)):
            raise InputError("A classification takes no weight column and no bounds: remove them.")

    @property
    def names(self) -> list[str]:
        """Every column that a site's table may have for this study."""
        roles = [n for n in (self.outcome, self.weight, self.id, self.event) if n]
        return roles + [column.name for column in (*self.columns, *self.other_outcomes)]

    @property
    def other_outcomes(self) -> tuple[Column, ...]:
        """The models' outcomes that are neither the study's nor among its columns."""
        known = {column_key(column.name) for column in (self.outcome_column, *self.columns)}
        names = {column_key(n): n for m in self.models for n in outcome_of(m, self).columns}
        others = (Column(name) for key, name in names.items() if key not in known)
        return tuple(with_codes(column, self.missing_codes) for column in others)

    @property
    def exposures(self) -> tuple[str, ...]:
        """The columns that some model names as its exposure."""
        return tuple(dict.fromkeys(model.exposure for model in self.models if model.exposure))

    @property
    def coded_columns(self) -> tuple[Column, ...]:
        """The columns, each with the study's missing codes beside its own."""
        return tuple(with_codes(column, self.missing_codes) for column in self.columns)

    @property
    def outcome_column(self) -> Column:
        """The outcome's name, classes, unit, label, bounds and missing codes."""
        kind: Any = "categorical" if self.classes else "numeric"
        bounds = self.bounds if any(map(math.isfinite, self.bounds)) else None
        column = Column(
            self.outcome, kind, self.classes, self.outcome_unit, self.outcome_label, bounds
        )
        return with_codes(column, self.outcome_missing_codes + self.missing_codes)

    @property
    def fingerprint(self) -> str:
        """A hash of the study's meaning: not of its comments, labels, order or letter case."""
        return fingerprint_of(self, levels=True)

    @property
    def base_fingerprint(self) -> str:
        """The same without the classes, and the levels after each reference.

        A summary is as valid for a study that lists further levels, which its site never had.
        """
        return fingerprint_of(self, levels=False)

    @classmethod
    def load(cls, path: FilePath) -> "Study":
        """Read a study file.

        Parameters
        ----------
        path : path
            The file.

        Returns
        -------
        Study
            The study that the file describes.
        """
        study = read_toml(path, cls, study_fields)
        with naming(str(path)):
            require_removed_columns(study)
        return study

    def save(self, path: FilePath) -> None:
        """Write the study as commented TOML.

        Parameters
        ----------
        path : path
            The file.
        """
        write_atomic(path, study_file(self))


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


def study_file(
    study: Study,
    left_out: Mapping[str, str] | None = None,
    advice: Mapping[str, Sequence[str]] | None = None,
) -> bytes:
    """A study file's content, with the comments that `study_text` describes."""
    return study_text(msgspec.to_builtins(study), left_out or {}, advice or {}).encode()


def as_study(study: Study | FilePath | None) -> Study | None:
    """The study that a `study=` argument gives."""
    if study is None or isinstance(study, Study):
        return study
    if not isinstance(study, str) and not hasattr(study, "__fspath__"):
        raise InputError("study must be a fedquantile.Study, the path of a study file, or None.")
    return Study.load(study)


def as_probabilities(values: Any, name: str) -> tuple[float, ...]:
    """One number or a list of them, all distinct and strictly between 0 and 1, in given order."""
    listed = isinstance(values, Iterable) and getattr(values, "ndim", 1) > 0
    try:
        numbers = tuple(float(value) for value in (values if listed else [values]))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(0 < number < 1 for number in numbers):
        raise InputError(f"{name} must lie strictly between 0 and 1, such as 0.9; got {values!r}.")
    _refuse_repeats(map(str, numbers), f"The values of {name}")
    return numbers


def as_probability(value: Any, name: str) -> float:
    first, *others = as_probabilities(value, name)
    if others:
        raise InputError(f"{name} must be one number here.")
    return first


def require_missing(missing: object) -> None:
    if not isinstance(missing, str) or missing not in get_args(Missing):
        raise InputError(f"missing must be 'auto', 'impute' or 'drop'; got {missing!r}.")


def as_bounds(bounds: Any, name: str = "bounds") -> tuple[float, float]:
    try:
        low, high = bounds
        low, high = (
            float(-math.inf if low is None else low),
            float(math.inf if high is None else high),
        )
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        raise InputError(f"{name} must be [lowest, highest], such as [0, inf].")
    return low, high


def _as_model(name: str, settings: Any) -> PlannedModel:
    try:
        return msgspec.convert(model_fields(name, settings), PlannedModel)
    except msgspec.ValidationError as error:
        raise InputError(str(error).replace("`$.", "`")) from None


def _as_codes(codes: Any) -> tuple[MissingCode, ...]:
    listed = list(codes) if isinstance(codes, Iterable) and not isinstance(codes, str) else [codes]
    require_few_codes(len(listed))
    if not all(isinstance(c, str) or (isinstance(c, Real) and math.isfinite(c)) for c in listed):
        raise InputError(
            f"missing_codes must list numbers or texts, such as [-999]; got {codes!r}."
        )
    texts = map(level_text, listed)
    number = re.compile(r"-?\d+(\.\d+)?(e[-+]\d+)?")
    return tuple(dict.fromkeys(float(t) if number.fullmatch(t) else t for t in texts))


def _refuse_repeats(names: Iterable[str], what: str) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(f"{what} name {quoted(repeated)} more than once. Keep one of each.")
