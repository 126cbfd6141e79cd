"""Options that several commands share, and checks on where a command will write."""

import os
import sys
from collections.abc import Callable, Iterable
from enum import StrEnum
from functools import wraps
from importlib.util import LazyLoader, find_spec, module_from_spec
from inspect import Signature, isfunction, signature
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fedquantile.errors import InputError
from fedquantile.files import write_atomic

if TYPE_CHECKING:
    from fedquantile.tables.readers.cells import ReadOptions

StudyFile = Annotated[Path, Argument(metavar="STUDY", help="The study file that all sites share.")]
Data = Annotated[
    Path, Argument(help="A table: CSV or TSV (or their gzip), Excel, Parquet, SAS, Stata or SPSS.")
]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
SiteName = Annotated[str, Option(help="This site's name.")]
Policy = Annotated[str, Option(help="The site's policy: default, strict, or a TOML file.")]
Log = Annotated[
    Path | None, Option(help="The site's release log [default: ~/.fedquantile/releases.jsonl].")
]
ModelName = Annotated[str | None, Option(metavar="NAME", help="Which of a study's models.")]
Refused = Annotated[
    list[str] | None, Option(metavar="SITE", help="A site that could write no summary.")
]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="Seeds the folds and splits.")]
Jobs = Annotated[
    int | None,
    Option(help="Processes that work on sites; -1 for all cores [default: as many as help]."),
]
Predictions = Annotated[
    str | None,
    Option(
        metavar="COLUMN",
        help="Predictions of a model that you have, which has not seen these rows. For classes, "
        "probabilities in COLUMN_class; of two classes, COLUMN alone is the second's.",
    ),
]
Outcome = Annotated[str, Option(metavar="COLUMN", help="The column to explain and predict.")]
Exclude = Annotated[
    list[str] | None, Option(metavar="COLUMN", help="Leave it out. Repeat, or list with commas.")
]
Include = Annotated[
    list[str] | None,
    Option(metavar="COLUMN", help="Use these columns only. Repeat, or list with commas."),
]
Id = Annotated[
    str | None,
    Option("--id", metavar="COLUMN", help="Rows with one id stay together; false if none do."),
]
MissingCodes = Annotated[
    list[str] | None,
    Option(
        metavar="[COLUMN=]VALUE",
        help="It stands for an empty cell; false if every number is true. Repeat.",
    ),
]
Weight = Annotated[
    str | None, Option(metavar="COLUMN", help="Sampling weights, for the coefficients.")
]
Event = Annotated[
    str | None,
    Option(
        metavar="COLUMN",
        help="The outcome is a time, censored unless this shows an event; false if none is.",
    ),
]
EventObserved = Annotated[
    list[str] | None,
    Option(metavar="VALUE", help="Its value for an event, if not a usual one such as 1. Repeat."),
]
Quantiles = Annotated[
    list[str] | None,
    Option(metavar="NUMBER", help="Repeat, or list with commas [default: 0.1,0.5,0.9]."),
]
Levels = Annotated[
    list[str] | None,
    Option(
        metavar="NUMBER", help="Of the predictions. Repeat, or list with commas [default: 0.9]."
    ),
]

RandomEffects = Annotated[
    bool, Option("--random-effects", help="Allow for slopes that differ between sites.")
]
Independence = Annotated[
    bool,
    Option(
        "--conditional-independence",
        help="Declare columns that no site holds together independent, given the others.",
    ),
]
Covariance = Annotated[
    Path | None,
    Option(help="Or give the terms' covariance: a table with their names across and down."),
]
Mapping = Annotated[
    Path | None,
    Option(help="A TOML file with this site's own column names, level codes and units."),
]


class MethodName(StrEnum):
    auto = "auto"
    one_shot = "one-shot"
    iterative = "iterative"
    exact = "exact"


Method = Annotated[
    MethodName | None,
    Option(
        help="one-shot stops at the summaries, and iterative goes on to sealed totals. auto does "
        "so if one round leaves people out or is in doubt [default: auto]."
    ),
]
Roster = Annotated[
    str | None,
    Option(
        metavar="CODE", help="The roster's code, checked with the other sites. It is needed once."
    ),
]


class TaskName(StrEnum):
    regression = "regression"
    classification = "classification"


Task = Annotated[TaskName | None, Option(help="[default: by the outcome's values]")]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as Typer is to see it.

    A parameter whose default is a function stands for that function's options, and gets its result.
    """
    own = signature(command).parameters.values()
    groups = {one.name: one.default for one in own if isfunction(one.default)}

    @wraps(command)
    def flat(**given: Any) -> None:
        for name, build in groups.items():
            given[name] = build(**{key: given.pop(key) for key in signature(build).parameters})
        _defer_numpy_tools()
        command(**given)

    listed = [one for one in own if one.name not in groups]
    listed += [one for build in groups.values() for one in signature(build).parameters.values()]
    vars(flat)["__signature__"] = Signature(listed)
    flat.__annotations__ = {one.name: one.annotation for one in listed}
    return flat


def _defer_numpy_tools() -> None:
    """SciPy imports these two and uses neither, which takes a tenth of a short command."""
    import numpy as np

    for name in ("f2py", "testing"):
        if name not in vars(np) and (spec := find_spec(f"numpy.{name}")) and spec.loader:
            spec.loader = LazyLoader(spec.loader)
            vars(np)[name] = sys.modules[spec.name] = module = module_from_spec(spec)
            spec.loader.exec_module(module)


def reading(
    separator: Annotated[str | None, Option(help="Between cells, if it is not found.")] = None,
    decimal: Annotated[str | None, Option(help="'.' or ',', if the file is ambiguous.")] = None,
    encoding: Annotated[str | None, Option(help="Such as cp1251, if it is not found.")] = None,
    sheet: Annotated[str | None, Option(help="The sheet of a workbook.")] = None,
    header_line: Annotated[
        int | None, Option(help="The header's line, if it is not found.")
    ] = None,
) -> dict[str, Any]:
    return {
        "separator": separator,
        "decimal": decimal,
        "encoding": encoding,
        "sheet": sheet,
        "header_line": header_line,
    }


def read_options(reading: dict[str, Any], mapping: Path | None) -> "ReadOptions":
    from fedquantile.study.mapping import as_mapping
    from fedquantile.tables.readers.cells import ReadOptions

    return ReadOptions(**reading, mapping=as_mapping(mapping))


def probabilities(values: list[str] | None, flag: str) -> tuple[float, ...] | None:
    """The numbers of a repeated or comma-separated option."""
    from fedquantile.study.column import as_probabilities

    return as_probabilities(",".join(values).split(","), flag) if values else None


def policy_file(policy: str) -> str | None:
    """The file that `--policy` names, if it is not a preset."""
    return None if policy in ("default", "strict") else policy


def model_settings(
    random_effects: bool, conditional_independence: bool, covariance: Path | None
) -> dict[str, Any]:
    """The settings of the quantile regression that differ from its defaults."""
    flags = {"random_effects": random_effects, "conditional_independence": conditional_independence}
    settings: dict[str, Any] = {name: True for name, given in flags.items() if given}
    return settings if covariance is None else {**settings, "covariance": _matrix(covariance)}


def _matrix(path: Path) -> Any:
    import pandas as pd

    from fedquantile.tables.numbers import column_numbers
    from fedquantile.tables.readers.files import read_table

    raw = read_table(path)
    if len(raw.columns) != raw.n_rows + 1:
        raise InputError(f"{path} must be square, with the terms in its header and first column.")
    columns = {raw.name(j): column_numbers(raw, j) for j in range(1, len(raw.columns))}
    return pd.DataFrame(columns, index=[name.strip() for name in raw.columns[0]])


def check_outputs(outputs: Iterable[Path | None], inputs: Iterable[Path | str | None]) -> None:
    """Refuse an output that is an input, another output, a folder, or in no folder."""
    taken = {_identity(Path(path)): "an input" for path in inputs if path is not None}
    for path in outputs:
        if path is None:
            continue
        if clash := taken.get(_identity(path)):
            raise InputError(f"The output {path} is also {clash}. Name another file.")
        if path.is_dir():
            raise InputError(f"The output {path} is a folder. Name a file.")
        if not path.parent.is_dir():
            raise InputError(f"The folder of {path} does not exist. Create it, or name another.")
        _require_writable(path)
        taken[_identity(path)] = "another output"


def check_folder(folder: Path, names: Iterable[str], inputs: Iterable[Path | str | None]) -> None:
    """Refuse a folder that is a file, or in which writing `names` would replace an input."""
    if folder.is_dir():
        check_outputs((folder / name for name in names), inputs)
    elif folder.exists():
        raise InputError(f"The output {folder} is a file. Name a folder.")


def keep_copy(path: Path, content: bytes) -> Path | None:
    """Before `content` replaces a file that a person may have edited, copy it to a new name."""
    if not path.is_file() or (old := path.read_bytes()) == content:
        return None
    copies = (path.with_name(f"{path.name}.{number}.bak") for number in count(1))
    copy = next(copy for copy in copies if not copy.exists() or copy.read_bytes() == old)
    write_atomic(copy, old)
    return copy


def _require_writable(path: Path) -> None:
    """On Windows, a file that is open in Excel can be neither written nor replaced."""
    try:
        if path.is_file() and os.access(path, os.W_OK):
            path.open("r+b").close()
    except PermissionError:
        raise InputError(
            f"Cannot write {path}: another program has it open. Close it, or name another."
        ) from None


def _identity(path: Path) -> object:
    """The same for links to one file, and for its name in another case where that is the same."""
    try:
        status = path.stat()
    except OSError:
        status = None
    if status is None or not status.st_ino:  # on some network drives, every file's is 0
        return os.path.normcase(os.path.realpath(path))
    return status.st_dev, status.st_ino
