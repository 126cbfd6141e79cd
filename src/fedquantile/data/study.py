"""The study: what all sites agree on before any of them writes a summary."""

import hashlib
import json
import math
import sys
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

import msgspec
from msgspec.structs import force_setattr

from fedquantile.data.names import column_key, level_text
from fedquantile.data.toml_file import read_toml, study_text
from fedquantile.errors import InputError, quoted
from fedquantile.files import FilePath, write_atomic

Task: TypeAlias = Literal["regression", "classification"]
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

    Examples
    --------
    >>> Column("smoker", "categorical", levels=("no", "yes")).levels[0]
    'no'
    """

    name: str
    type: Literal["numeric", "categorical"] = "numeric"
    levels: tuple[str, ...] = ()
    unit: str = ""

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
        _refuse_repeats(self.levels, f"The levels of column {self.name!r}")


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
    id : str, optional
        The column that says which rows belong together, such as a patient's number.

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
    id: str | None = None

    def __post_init__(self) -> None:
        force_setattr(self, "columns", tuple(self.columns))
        force_setattr(self, "classes", tuple(level_text(label) for label in self.classes))
        force_setattr(self, "bounds", as_bounds(self.bounds))
        for field in ("quantiles", "confidence_levels"):
            force_setattr(self, field, as_probabilities(getattr(self, field), field))
        if not self.columns or not all(isinstance(column, Column) for column in self.columns):
            raise InputError("A study needs at least one column, each given as a Column.")
        roles = [name for name in (self.outcome, self.weight, self.id) if name is not None]
        names = roles + [column.name for column in self.columns]
        _refuse_repeats(map(column_key, names), "The outcome, weight, id and columns")
        _refuse_repeats(self.classes, "The classes")
        self._check_outcome()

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
    def fingerprint(self) -> str:
        """A hash of the study's meaning: not of its comments, order or letter case."""
        meaning = {
            "name": self.name,
            "task": self.task,
            "outcome": [column_key(self.outcome), self.outcome_unit, sorted(self.classes)],
            "columns": sorted(
                [column_key(c.name), c.type, c.unit, c.levels[:1], sorted(c.levels)]
                for c in self.columns
            ),
            "quantiles": sorted(self.quantiles),
            "confidence_levels": sorted(self.confidence_levels),
            "bounds": self.bounds,
            "roles": [name and column_key(name) for name in (self.weight, self.id)],
        }
        return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:32]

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
        return read_toml(path, cls, _from_file)

    def save(self, path: FilePath) -> None:
        """Write the study as commented TOML.

        Parameters
        ----------
        path : path
            The file.
        """
        write_atomic(path, study_file(self))


def study_file(study: Study, left_out: Mapping[str, str] | None = None) -> bytes:
    """A study file's content. `left_out` maps the table's other columns to the reason."""
    return study_text(msgspec.to_builtins(study), left_out).encode()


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


def as_bounds(bounds: Any) -> tuple[float, float]:
    try:
        low, high = bounds
        low, high = (
            float(-math.inf if low is None else low),
            float(math.inf if high is None else high),
        )
    except (TypeError, ValueError):
        low = high = math.nan
    if not low < high:
        raise InputError("bounds must be [lowest, highest], such as [0, inf].")
    return low, high


def _refuse_repeats(names: Iterable[str], what: str) -> None:
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(f"{what} name {quoted(repeated)} more than once. Keep one of each.")


def _from_file(settings: dict[str, Any]) -> dict[str, Any]:
    """The file's layout, made for people, as the class's fields."""
    fields = dict(settings)
    if "confidence_level" in fields and "confidence_levels" not in fields:
        fields["confidence_levels"] = fields.pop("confidence_level")
    for key in ("quantiles", "confidence_levels"):
        if isinstance(fields.get(key), float):
            fields[key] = [fields[key]]
    _levels_as_text(fields, "classes")
    if isinstance(fields.get("columns"), dict):
        for name, column in fields["columns"].items():
            if not isinstance(column, dict):
                raise InputError(f"Column {name!r} must be a section: [columns.{name}]")
            _levels_as_text(column, "levels")
        fields["columns"] = [{"name": name, **rest} for name, rest in fields["columns"].items()]
    return fields


def _levels_as_text(fields: dict[str, Any], key: str) -> None:
    if isinstance(fields.get(key), Sequence) and not isinstance(fields[key], str):
        fields[key] = [level_text(level) for level in fields[key]]
