"""The study: what all sites agree on before any of them writes a summary."""

import hashlib
import json
import math
import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, get_args

import msgspec
from msgspec.structs import force_setattr, replace

from fedquantile.errors import InputError, naming, quoted
from fedquantile.files import FilePath, write_atomic
from fedquantile.study.column import (
    Bound,
    Column,
    as_bounds,
    as_codes,
    as_list,
    as_probabilities,
    checked_condition,
    condition_meaning,
    conditional_columns,
    refuse_repeats,
    with_codes,
)
from fedquantile.study.formula import Formula
from fedquantile.study.limits import MAX_MODELS, MAX_QUANTILES, require_at_most, require_few_terms
from fedquantile.study.names import MissingCode, column_key, level_text, match_levels
from fedquantile.study.plan import (
    DEFAULT_QUANTILES,
    ONLY_MODEL,
    Effects,
    Family,
    Model,
    PlannedModel,
    checked_model,
    model_fields,
    require_columns,
    resolved,
)
from fedquantile.study.toml import read_toml, study_fields, study_text

Task: TypeAlias = Literal["regression", "classification"]
Missing: TypeAlias = Literal["auto", "impute", "drop"]
# A column's name, or false to say that there is none. msgspec cannot decode the narrower type.
if TYPE_CHECKING:
    Role: TypeAlias = str | Literal[False] | None
else:
    Role = str | bool | None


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
    strata, cluster : str, optional
        The columns of a survey's design. The standard errors then come from how the clusters of
        each stratum differ.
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
    site_intercepts : bool, optional
        Whether each site has its own intercept. By default it has, unless there is an event.
    models : dict, optional
        The analysis plan: for each model's name, a dict with any of `formula`, `where`, `exposure`,
        `quantiles`, `family` and `site_intercepts`, as in a study file. Without it,
        the one model is on all columns.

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
    quantiles: tuple[float, ...] = DEFAULT_QUANTILES
    confidence_levels: tuple[float, ...] = (0.9,)
    bounds: tuple[Bound, Bound] = (-math.inf, math.inf)
    weight: str | None = None
    id: Role = None
    strata: str | None = None
    cluster: str | None = None
    event: Role = None
    event_observed: tuple[str, ...] = ()
    event_censored: tuple[str, ...] = ()
    missing_codes: tuple[MissingCode, ...] = ()
    outcome_missing_codes: tuple[MissingCode, ...] = ()
    outcome_label: str = ""
    missing: Missing = "auto"
    units_agree: bool = False
    site_intercepts: bool | None = None
    models: tuple[PlannedModel, ...] = ()

    def __post_init__(self) -> None:
        force_setattr(self, "columns", tuple(self.columns))
        force_setattr(self, "classes", tuple(level_text(label) for label in self.classes))
        force_setattr(self, "bounds", as_bounds(self.bounds))
        for field in ("quantiles", "confidence_levels"):
            force_setattr(self, field, as_probabilities(getattr(self, field), field))
        for field in ("missing_codes", "outcome_missing_codes"):
            force_setattr(self, field, as_codes(getattr(self, field)))
        if not self.columns or not all(isinstance(column, Column) for column in self.columns):
            raise InputError("A study needs at least one column, each given as a Column.")
        require_few_terms(sum(len(column.levels) or 1 for column in self.columns), "The study")
        require_at_most(len(self.quantiles), MAX_QUANTILES, "The study", "quantiles", "List fewer.")
        for field in ("id", "event"):
            if not isinstance(role := getattr(self, field), str | None) and role is not False:
                raise InputError(f"{field} must be a column's name, or false; got {role!r}.")
        if not isinstance(self.units_agree, bool):
            raise InputError(f"units_agree must be true or false; got {self.units_agree!r}.")
        if not isinstance(self.site_intercepts, bool | None):
            raise InputError(
                f"site_intercepts must be true or false; got {self.site_intercepts!r}."
            )
        for column in self.columns:
            if unknown := column.level_labels.keys() - {*column.levels}:
                raise InputError(
                    f"Column {column.name!r} has a label for {quoted(unknown)}, which is not "
                    "among its levels."
                )
        force_setattr(self, "columns", tuple(map(self._with_checked_only_if, self.columns)))
        conditional_columns(self.columns)
        self._check_models()
        refuse_repeats(map(column_key, self.names), "The outcome, the columns and the other roles")
        refuse_repeats(self.classes, "The classes")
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
        models = []
        for entry in given:
            name = entry if isinstance(given, Mapping) else getattr(entry, "name", entry)
            with naming(f"Model {name!r}"):
                model = _as_model(name, given[name]) if isinstance(given, Mapping) else entry
                if not isinstance(model, PlannedModel):
                    raise InputError("models must be a dict from each name to its settings.")
                formula = resolved(model, self.outcome, self.columns, self.quantiles).formula
                self.check_formula(formula, model.family)
                models.append(checked_model(model, formula, self.columns))
        refuse_repeats((model.name for model in models), "The models")
        force_setattr(self, "models", tuple(models))
        if isinstance(given, Mapping):
            self._check_removed_terms()

    def check_formula(self, formula: Formula, family: Family = "quantile") -> None:
        """Refuse a formula that the study's columns cannot give."""
        require_columns(formula.columns, [column.name for column in self.columns], "the study")
        Effects(formula, self.columns)
        keys = set(map(column_key, formula.outcome_columns))
        coded = {column_key(c.name) for c in (self.outcome_column, *self.columns) if c.levels}
        if keys & {column_key(name) for name in self.design_columns}:
            raise InputError("The outcome cannot be the weight, the id, the strata or the cluster.")
        if keys & coded and family != "logistic":
            raise InputError('The outcome must be numeric. For classes, give family = "logistic".')
        if family == "logistic" and formula.outcome and not formula.outcome.is_plain:
            raise InputError("A logistic model's outcome must be one column, with no transform.")
        if self.event and family != "quantile" and column_key(self.outcome) in keys:
            raise InputError(f"A {family} model takes no censored time. Give it another outcome.")
        if self.event and family == "quantile" and keys - {column_key(self.outcome)}:
            raise InputError(
                f"The study's event belongs to the time {self.outcome!r}, which must be every "
                "quantile model's outcome. Give another outcome a study of its own."
            )

    def _check_removed_terms(self) -> None:
        """Not for a saved study, which must open even if a removed term is misspelt."""
        for model in self.plan:
            with naming(f"Model {model.name!r}"):
                require_columns(model.formula.removed, self.names, "the study")

    def _check_event(self) -> None:
        for field in ("event_observed", "event_censored"):
            values = getattr(self, field)
            force_setattr(self, field, tuple(map(level_text, as_list(values))))
        declared = self.event_observed + self.event_censored
        refuse_repeats(map(column_key, declared), "event_observed and event_censored")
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
        elif (self.weight and not self.models) or any(map(math.isfinite, self.bounds)):
            raise InputError("A classification takes no bounds, and a weight only for its models.")

    @property
    def plan(self) -> tuple[Model, ...]:
        """The listed models, or else the one on all columns, unless the outcome has classes."""
        models = self.models or (PlannedModel(ONLY_MODEL),) * (self.task == "regression")
        plan = (resolved(one, self.outcome, self.columns, self.quantiles) for one in models)
        usual = self.site_intercepts
        return tuple(
            m._replace(site_intercepts=usual) if m.site_intercepts is None else m for m in plan
        )

    @property
    def design_columns(self) -> list[str]:
        """Those that say how the rows were sampled."""
        return [name for name in (self.weight, self.id, self.strata, self.cluster) if name]

    @property
    def names(self) -> list[str]:
        """Every column that a site's table may have for this study."""
        roles = [n for n in (self.outcome, *self.design_columns, self.event) if n]
        return roles + [column.name for column in (*self.columns, *self.other_outcomes)]

    @property
    def other_outcomes(self) -> tuple[Column, ...]:
        """The models' outcomes that are neither the study's nor among its columns."""
        known = {column_key(column.name) for column in (self.outcome_column, *self.columns)}
        names = {column_key(n): n for model in self.plan for n in model.formula.outcome_columns}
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
            study._check_removed_terms()
        return study

    def save(self, path: FilePath) -> None:
        """Write the study as commented TOML.

        Parameters
        ----------
        path : path
            The file.
        """
        write_atomic(path, study_file(self))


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
    if not isinstance(study, str | os.PathLike):
        raise InputError("study must be a fedquantile.Study, the path of a study file, or None.")
    return Study.load(study)


def require_missing(missing: object) -> None:
    if not isinstance(missing, str) or missing not in get_args(Missing):
        raise InputError(f"missing must be 'auto', 'impute' or 'drop'; got {missing!r}.")


def _as_model(name: str, settings: Any) -> PlannedModel:
    try:
        return msgspec.convert(model_fields(name, settings), PlannedModel)
    except msgspec.ValidationError as error:
        raise InputError(str(error).replace("`$.", "`")) from None


def fingerprint_of(study: Study, *, levels: bool) -> str:
    """Without `levels`, it ignores the classes and the levels after each reference."""
    key = _name_in_fingerprint
    meaning: dict[str, Any] = {
        "name": study.name,
        "task": study.task,
        "outcome": [key(study.outcome), study.outcome_unit, sorted(study.classes) * levels],
        "columns": sorted(
            [key(c.name), c.type, c.unit, c.levels[:1], sorted(c.levels) * levels]
            for c in study.columns
        ),
        "quantiles": sorted(study.quantiles),
        "confidence_levels": sorted(study.confidence_levels),
        "bounds": study.bounds,
        "roles": [key(name) if name else None for name in (study.weight, study.id)],
    }
    # These count only where they are used, so that other studies keep their fingerprints.
    optional: dict[str, Any] = {
        "missing": study.missing != "auto" and study.missing,
        "missing_codes": {
            column_key(c.name): sorted(map(level_text, c.missing_codes))
            for c in (study.outcome_column, *study.coded_columns)
            if c.missing_codes
        },
        "ranges": {column_key(c.name): c.range for c in study.columns if c.range},
        "only_if": {
            column_key(c.name): [condition_meaning(c.only_if), c.otherwise]
            for c in study.columns
            if c.only_if
        },
        "event": study.event
        and [column_key(study.event), sorted(study.event_observed), sorted(study.event_censored)],
        "design": (study.strata or study.cluster)
        and [column_key(name or "") for name in (study.strata, study.cluster)],
        "site_intercepts": study.site_intercepts is not None and [study.site_intercepts],
        "models": study.models and {one.name: _meaning(one, study) for one in study.plan},
    }
    meaning |= {setting: value for setting, value in optional.items() if value}
    return hashlib.sha256(json.dumps(meaning, sort_keys=True).encode()).hexdigest()[:32]


def _meaning(model: Model, study: Study) -> list[Any]:
    formula = model.formula.spelt_as(map(column_key, study.names))
    where, exposure = condition_meaning(model.where), column_key(model.exposure)
    meaning = [formula.text if model.written else "", where, exposure, sorted(model.quantiles)]
    kind = [model.family, model.site_intercepts]
    return meaning if kind == ["quantile", None] else meaning + kind


def _name_in_fingerprint(name: str) -> str:
    return re.sub("_+", "_", column_key(name))
