"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from fedquantile.errors import InputError

if TYPE_CHECKING:
    from fedquantile.tables.readers.cells import ReadOptions


class TaskName(StrEnum):
    regression = "regression"
    classification = "classification"


StudyFile = Annotated[Path, Argument(metavar="STUDY", help="The study file that all sites share.")]
Data = Annotated[
    Path, Argument(help="A table: CSV or TSV (or their gzip), Excel, Parquet, SAS, Stata or SPSS.")
]
Output = Annotated[Path, Option("--output", "-o", help="The file to write.")]
Site = Annotated[str, Option(help="This site's name.")]
Policy = Annotated[str, Option(help="The site's policy: default, strict, or a TOML file.")]
Log = Annotated[
    Path | None, Option(help="The site's release log [default: ~/.fedquantile/releases.jsonl].")
]
Model = Annotated[str | None, Option(metavar="NAME", help="Which of a study's models.")]
Refused = Annotated[
    list[str] | None, Option(metavar="SITE", help="A site that could write no summary.")
]
Seed = Annotated[int, Option(min=0, max=2**31 - 1, help="Seeds the folds and splits.")]
Jobs = Annotated[int, Option("--n-jobs", help="Processes that work on sites; -1 for all cores.")]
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
Task = Annotated[TaskName | None, Option(help="[default: by the outcome's values]")]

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

Separator = Annotated[str | None, Option(help="Between cells, if it is not found.")]
Decimal = Annotated[str | None, Option(help="'.' or ',', if the file is ambiguous.")]
Encoding = Annotated[str | None, Option(help="Such as cp1251, if it is not found.")]
Sheet = Annotated[str | None, Option(help="The sheet of a workbook.")]
HeaderLine = Annotated[int | None, Option(help="The header's line, if it is not found.")]
Mapping = Annotated[
    Path | None,
    Option(help="A TOML file with this site's own column names, level codes and units."),
]


def read_options(
    separator: str | None,
    decimal: str | None,
    encoding: str | None,
    sheet: str | None,
    header_line: int | None,
    mapping: Path | None = None,
) -> "ReadOptions":
    from fedquantile.study.mapping import as_mapping
    from fedquantile.tables.readers.cells import ReadOptions

    return ReadOptions(
        separator=separator,
        decimal=decimal,
        encoding=encoding,
        sheet=sheet,
        header_line=header_line,
        mapping=as_mapping(mapping),
    )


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
