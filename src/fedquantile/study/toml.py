"""The TOML files that people edit: reading any of them, and a study's layout with its comments."""

import math
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from fedquantile.errors import InputError, printable
from fedquantile.files import FilePath, read_bytes
from fedquantile.study.limits import MAX_KEY_PARTS
from fedquantile.study.names import level_text
from fedquantile.study.plan import model_fields

T = TypeVar("T")
MAX_TOML_BYTES = 4 * 2**20
# The parser's time and memory grow with the square of a key's parts.
_KEY_PART = rb"""\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+"""
_LONG_KEY = re.compile(b"(?:%b){%d}" % (_KEY_PART, MAX_KEY_PARTS))
_OTHER_TASK = {"regression": "classification", "classification": "regression"}

_MODEL_EXAMPLE = (
    "The one model is on all columns, unless sections like this one list the models:",
    "[models.adjusted]",
    'formula = "log(cost) ~ arm * sex + ns(age, knots=[40, 60], boundary=[18, 90])"',
    'exposure = "arm"',
    'where = { ward = ["surgery"], age = [18, 65] }',
)


def read_toml(
    path: FilePath, cls: type[T], arrange: Callable[[dict[str, Any]], dict[str, Any]]
) -> T:
    """Read `path`, let `arrange` turn its settings into fields, and validate those as `cls`."""
    data = read_bytes(path, MAX_TOML_BYTES)
    if found := _LONG_KEY.search(data):
        line = data.count(b"\n", 0, found.start()) + 1
        raise InputError(f"{path}, line {line} has a key of over {MAX_KEY_PARTS} parts. Mend it.")
    try:
        return msgspec.convert(arrange(tomllib.loads(data.decode("utf-8-sig"))), cls)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8.") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"{path} is not valid TOML: {error}. Mend that line.") from None
    except (msgspec.ValidationError, InputError) as error:
        raise InputError(f"{path}: {str(error).replace('`$.', '`')}") from None
    except (ValueError, OverflowError):
        raise InputError(f"{path} has a whole number with too many digits. Mend it.") from None


def toml_value(value: Any) -> str:
    """Text, a number or a list of them, as TOML."""
    import tomlkit  # only a draft is written, and the other commands start sooner without it

    return str(tomlkit.item(value).as_string())


def study_text(
    study: Mapping[str, Any], left_out: Mapping[str, str], advice: Mapping[str, Sequence[str]]
) -> str:
    """A study's fields as a commented file.

    `left_out` maps the table's other columns to the reason, and `advice` a column to comments.
    """
    levels, codes = study["confidence_levels"], _whole(study["missing_codes"]) or None
    missing = None if study["missing"] == "auto" else study["missing"]
    lines = [
        "# A fedquantile study. Agree on it first, then give every site the same copy.",
        "# Comments, labels and order are free to change, and levels to add after the first.",
        "# Any other edit means new summaries everywhere.",
        "",
        _setting("name", study["name"], "tells this study from others with the same columns"),
        _setting("task", study["task"], "or " + toml_value(_OTHER_TASK[study["task"]])),
        _setting("outcome", study["outcome"], "the column to explain and predict"),
        *_if_given(study, "outcome_label", "outcome_missing_codes"),
        *_comments(advice.get(study["outcome"], ())),
        *_outcome_settings(study),
        _setting(
            "confidence_level",
            levels[0] if len(levels) == 1 else levels,
            "of the predictions; a list gives several",
        ),
        _setting("id", study["id"], "rows with the same id stay together", example="patient"),
        _setting("missing_codes", codes, "in any column, these mean an empty cell", [-999]),
        _setting("missing", missing, 'for empty cells: "auto", "impute" or "drop"', "drop"),
        *_if_given(study, "units_agree", "strata", "cluster"),
        *_if_set(study, "site_intercepts"),
        "",
        "# A site may lack any of these columns. The first of the levels is the reference.",
        "# List every level that any site has, and agree on the units.",
        '# A column may also have label = "Age", range = [18, 110] and its own missing_codes.',
    ]
    for column in study["columns"]:
        name = column["name"]
        lines += ["", f"[columns.{_key(name)}]"]
        lines.append(_setting("type", column.get("type", "numeric")))
        if column.get("levels"):
            lines.append(_setting("levels", column["levels"]))
        if column.get("unit") or not column.get("levels"):
            lines.append(_setting("unit", column.get("unit", "")))
        lines += _if_given(column, "label", "range", "missing_codes")
        if labels := column.get("level_labels"):
            pairs = (f"{toml_value(level)} = {toml_value(text)}" for level, text in labels.items())
            lines.append(f"level_labels = {{ {', '.join(pairs)} }}")
        if column.get("only_if"):
            lines.append(condition_text("only_if", column["only_if"]))
            lines.append(_setting("otherwise", _whole(column["otherwise"])))
        lines += _comments(advice.get(name, ()))
    if study["task"] == "regression" or study["models"]:
        lines += _model_lines(study["models"])
    if left_out:
        lines += ["", "# Left out of the draft:"]
        lines += [
            f"#   {toml_value(name)}: {toml_value(why)[1:-1]}" for name, why in left_out.items()
        ]
    return "\n".join(lines) + "\n"


def _outcome_settings(study: Mapping[str, Any]) -> list[str]:
    if study["task"] == "classification":
        classes = _setting("classes", study["classes"], "every class that any site has")
        return [
            classes,
            *_if_given(study, "weight"),
            *_if_given(study, "quantiles") * bool(study["models"]),
        ]
    bounds = study["bounds"] if any(map(math.isfinite, study["bounds"])) else None
    return [
        _setting("outcome_unit", study["outcome_unit"]),
        _setting("event", study["event"], "makes the outcome a time that may be censored", "died"),
        *_if_given(study, "event_observed", "event_censored"),
        _setting("bounds", bounds, "the least and greatest possible outcome", [0, math.inf]),
        _setting("quantiles", study["quantiles"], "of the quantile regression"),
        _setting("weight", study["weight"], "sampling weights, for the coefficients", "weight"),
    ]


def _model_lines(models: Sequence[Mapping[str, Any]]) -> list[str]:
    if not models:
        return ["", *_comments(_MODEL_EXAMPLE)]
    lines = []
    for model in models:
        lines += ["", f"[models.{_key(model['name'])}]"]
        lines += _if_given(model, "formula", "family", "exposure", "quantiles")
        lines += _if_set(model, "site_intercepts")
        lines += [condition_text("where", model["where"])] if model.get("where") else []
    return lines


def condition_text(setting: str, condition: Mapping[str, Sequence[Any]]) -> str:
    pairs = (
        f"{_key(name)} = {toml_value(_whole(_with_infinities(kept)))}"
        for name, kept in condition.items()
    )
    return f"{setting} = {{ {', '.join(pairs)} }}"


def _with_infinities(kept: Sequence[Any]) -> list[Any]:
    return [(math.inf if j else -math.inf) if end is None else end for j, end in enumerate(kept)]


def _key(name: str) -> str:
    return name if name.replace("-", "_").isidentifier() and name.isascii() else toml_value(name)


def _if_given(fields: Mapping[str, Any], *keys: str) -> list[str]:
    return [_setting(key, _whole(fields[key])) for key in keys if fields.get(key)]


def _if_set(fields: Mapping[str, Any], key: str) -> list[str]:
    return [] if fields.get(key) is None else [_setting(key, fields[key])]


def _whole(value: Any) -> Any:
    """-999.0 as people write it."""
    if isinstance(value, list | tuple):
        return list(map(_whole, value))
    whole = isinstance(value, float) and value % 1 == 0 and abs(value) < 1e15
    return int(value) if whole else value


def _comments(lines: Sequence[str]) -> list[str]:
    return [f"# {printable(line)}" for line in lines]


def _setting(key: str, value: Any, comment: str = "", example: Any = None) -> str:
    line = f"# {key} = {toml_value(example)}" if value is None else f"{key} = {toml_value(value)}"
    return f"{line:<30}  # {comment}" if comment else line


def study_fields(settings: dict[str, Any]) -> dict[str, Any]:
    """The file's layout, made for people, as the class's fields."""
    fields = dict(settings)
    if "confidence_level" in fields and "confidence_levels" not in fields:
        fields["confidence_levels"] = fields.pop("confidence_level")
    for key in ("quantiles", "confidence_levels"):
        if isinstance(fields.get(key), float):
            fields[key] = [fields[key]]
    _levels_as_text(fields, "classes")
    for key in ("event_observed", "event_censored"):
        if isinstance(fields.get(key), str | int | float):
            fields[key] = [fields[key]]
        _levels_as_text(fields, key)
    if isinstance(fields.get("columns"), dict):
        for name, column in fields["columns"].items():
            if not isinstance(column, dict):
                raise InputError(f"Column {name!r} must be a section: [columns.{name}]")
            _levels_as_text(column, "levels")
            if isinstance(column.get("otherwise"), bool):
                column["otherwise"] = str(column["otherwise"])
        fields["columns"] = [{"name": name, **rest} for name, rest in fields["columns"].items()]
    if isinstance(fields.get("models"), dict):
        fields["models"] = [model_fields(*section) for section in fields["models"].items()]
    return fields


def _levels_as_text(fields: dict[str, Any], key: str) -> None:
    if isinstance(fields.get(key), Sequence) and not isinstance(fields[key], str):
        fields[key] = [level_text(level) for level in fields[key]]
