"""The commands by which a site releases a file, and its steward reads it."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedquantile.cli import options as o
from fedquantile.cli.outputs import check_outputs
from fedquantile.errors import InputError

AnyFile = Annotated[Path, Argument(help="A summary, request, answer, model or predictor.")]


class Purpose(StrEnum):
    coefficients = "coefficients"
    predictions = "predictions"


Only = Annotated[
    Purpose | None, Option(help="Release only what this needs [default: both, and Table 1].")
]


def summarize(
    study_file: o.StudyFile,
    data: o.Data,
    site: o.Site,
    output: Annotated[Path | None, Option("--output", "-o", help="The file to write.")] = None,
    policy: o.Policy = "default",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the steward's sheet, and write nothing.")
    ] = False,
    only: Only = None,
    predictions: o.Predictions = None,
    log: o.Log = None,
    seed: o.Seed = 0,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    header_line: o.HeaderLine = None,
    mapping: o.Mapping = None,
) -> None:
    """Write a site's summary: the one file that leaves it."""
    from fedquantile.cli import sheets
    from fedquantile.cli.terminal import progress_bar, say
    from fedquantile.disclosure import codec
    from fedquantile.disclosure import log as release_log
    from fedquantile.disclosure.policy import as_policy
    from fedquantile.disclosure.site import Door
    from fedquantile.steps import summarizing
    from fedquantile.steps.reading import read_rows
    from fedquantile.study.study import Study

    if output is None and not dry_run:
        raise InputError("Name the file to write with -o, or give --dry-run.")
    inputs = [study_file, data, mapping, o.policy_file(policy)]
    check_outputs([log], inputs)
    check_outputs([output], [*inputs, log or release_log.default_path()])
    study, rules = Study.load(study_file), as_policy(policy)
    options = o.read_options(separator, decimal, encoding, sheet, header_line, mapping)
    with progress_bar(after_seconds=1) as advance:
        rows = read_rows(data, study, predictions=predictions, options=options, progress=advance)
        advance("Applying the policy", 0.1)
        door = Door(rows, site=site, policy=rules)
        advance("Fitting the models", 0.3)
        summary = summarizing.study_summary(door, seed=seed, only=only)
    door.keep_log(log or release_log.default_path())
    content = codec.encode(summary)
    if output is None or dry_run:
        sheets.show_sheet(summary, content, "Dry run: nothing was written or logged")
        return
    door.write(content, output)
    sheets.show_holdings(summary, study)
    say(f"Wrote {output}. Before it leaves, read: fedquantile inspect {output}")


def inspect(file: AnyFile) -> None:
    """Show what a file holds and reveals, on one page."""
    from fedquantile.cli.round_sheets import show_round
    from fedquantile.cli.sheets import show_file

    if not show_round(file):
        show_file(file)
