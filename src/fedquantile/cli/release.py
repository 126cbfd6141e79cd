"""The commands by which a site releases a file, and its steward reads it."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedquantile.cli import options as o
from fedquantile.cli.options import check_outputs
from fedquantile.document import Grid, Heading
from fedquantile.errors import InputError

AnyFile = Annotated[Path, Argument(help="A summary, request, answer, model or predictor.")]
_SMALL_SITE = 100  # rows, below which a bootstrap sample has too few distinct ones


class Purpose(StrEnum):
    coefficients = "coefficients"
    predictions = "predictions"


Only = Annotated[
    Purpose | None, Option(help="Release only what this needs [default: both, and Table 1].")
]


def summarize(
    study_file: o.StudyFile,
    data: o.Data,
    site: o.SiteName,
    output: Annotated[Path | None, Option("--output", "-o", help="The file to write.")] = None,
    policy: o.Policy = "default",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the steward's sheet, and write nothing.")
    ] = False,
    only: Only = None,
    predictions: o.Predictions = None,
    log: o.Log = None,
    seed: o.Seed = 0,
    reading: Any = o.reading,
    mapping: o.Mapping = None,
) -> None:
    """Write a site's summary: the one file that leaves it."""
    from fedquantile.cli import sheets
    from fedquantile.cli.terminal import progress_bar, say
    from fedquantile.disclosure import codec
    from fedquantile.disclosure import log as release_log
    from fedquantile.disclosure.policy import as_policy
    from fedquantile.disclosure.site import Site
    from fedquantile.steps import summarizing
    from fedquantile.steps.reading import read_rows
    from fedquantile.study.study import Study

    if output is None and not dry_run:
        raise InputError("Name the file to write with -o, or give --dry-run.")
    inputs = [study_file, data, mapping, o.policy_file(policy)]
    check_outputs([log], inputs)
    check_outputs([output], [*inputs, log or release_log.default_path()])
    study, rules = Study.load(study_file), as_policy(policy)
    options = o.read_options(reading, mapping)
    with progress_bar(after_seconds=1) as advance:
        rows = read_rows(data, study, predictions=predictions, options=options, progress=advance)
        advance("Applying the policy", 0.1)
        own = Site(rows, site=site, policy=rules, log=log)
        advance("Fitting the models", 0.3)
        summary = summarizing.study_summary(own, seed=seed, only=only)
    content = codec.encode(summary)
    if output is None or dry_run:
        sheets.show_sheet(summary, content, "Dry run: nothing was written or logged")
        return
    summary.save(output)
    sheets.show_holdings(summary, study)
    say(f"Wrote {output}. Before it leaves, read: fedquantile inspect {output}")


def inspect(file: AnyFile) -> None:
    """Show what a file holds and reveals, on one page."""
    from fedquantile.cli.sheets import show_file

    show_file(file)


def audit(
    study_file: o.StudyFile,
    data: o.Data,
    policy: o.Policy = "default",
    only: Only = None,
    predictions: o.Predictions = None,
    seed: o.Seed = 0,
    reading: Any = o.reading,
    mapping: o.Mapping = None,
) -> None:
    """Measure what a summary of these rows would reveal. Nothing is released."""
    from fedquantile.cli.terminal import progress_bar, say, show
    from fedquantile.disclosure.policy import as_policy
    from fedquantile.disclosure.screen import MAX_SITE_NAME
    from fedquantile.steps.audit import measure
    from fedquantile.steps.reading import read_rows
    from fedquantile.study.study import Study

    study, rules = Study.load(study_file), as_policy(policy)
    options = o.read_options(reading, mapping)
    site = data.name[-MAX_SITE_NAME:]  # for the warnings
    with progress_bar() as advance:
        advance("Reading", 0)
        rows = read_rows(data, study, predictions=predictions, options=options)
        result = measure.audit(
            rows, policy=rules, site=site, only=only, seed=seed, progress=advance
        )
    used = result.summary.rows.used
    show(Heading(f"What a summary of about {used:,} rows of {data} would reveal"))
    lines = [
        [
            part,
            "-" if read_off is None else f"{read_off:.1%}",
            "-" if found is None else f"{found.value:.1%} ± {found.error:.1%}",
        ]
        for part, read_off, found in result.findings
    ]
    show(Grid(["part", "outcomes read off", "members recognised"], "n", lines))
    say()
    say("Read off: a released model gives the exact outcome, to someone who knows the columns.")
    say(
        "Recognised: picked out by someone who knows the whole row, and who wrongly picks 1% of "
        f"other people. It is measured on {result.draws} summaries of samples of {result.rows:,} "
        f"rows{', which reveal more of each than one of all would' * (result.rows < used)}. "
        "Least squares is for comparison, and is not released. Other attacks may find more."
        + " With so few rows, these figures can be twice the true ones."
        * (used < _SMALL_SITE)
    )
    if result.last_cell:
        say(
            f"Someone who knows every other cell of {result.last_cell.rows:,} rows tells the last "
            f"one's level from another {result.last_cell.share:.0%} of the time. Guessing gives "
            "50%."
        )
    first, *remedies = measure.verdict(result)
    show(Heading(first))
    for line in remedies:
        say(line)
    say("Nothing was written, logged or sent.")
