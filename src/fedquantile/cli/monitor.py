"""The command by which a site watches its predictor."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from fedquantile.cli import options as o
from fedquantile.cli.outputs import check_outputs
from fedquantile.errors import InputError, quoted

if TYPE_CHECKING:
    from fedquantile.steps.monitoring import Watch

COVERAGE_FELL, COLUMNS_DRIFTED = 3, 4


def monitor(
    file: Annotated[Path, Argument(help="The output of personalize.")],
    data: Annotated[Path, Argument(help="All rows since calibration, the oldest first.")],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A plot (.png, .svg or .pdf).")
    ] = None,
    predictions: o.Predictions = None,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    header_line: o.HeaderLine = None,
    mapping: o.Mapping = None,
) -> None:
    """Test new rows. Exit with 3 if coverage has fallen, or else 4 if a column has drifted."""
    from fedquantile.cli.terminal import say
    from fedquantile.cli.times import show_time_coverage
    from fedquantile.files import write_atomic
    from fedquantile.steps import monitoring
    from fedquantile.steps.loading import load

    check_outputs([output], [file, data, mapping])
    if output is not None and output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"Cannot write {output}: the plot is a .png, .svg or .pdf file.")
    options = o.read_options(separator, decimal, encoding, sheet, header_line, mapping)
    found = monitoring.monitor(load(file), data, predictions=predictions, options=options)
    fell, drifted = ([c.name for c in one if c.alarm] for one in (found.coverage, found.columns))
    if found.coverage:
        _show("confidence level", found.coverage)
        show_time_coverage(found.times, quantiles=False)
        say(
            "Coverage HAS FALLEN." if fell else "There is no sign that coverage has fallen.", "bold"
        )
    if found.columns:
        _show("column", found.columns)
        say(
            f"DRIFTED: {quoted(drifted, 30)}." if drifted else "No column has clearly drifted.",
            "bold",
        )
    say()
    if fell or drifted:
        say("Look for a change in how the rows are recorded, or personalize again on recent rows.")
    say(
        f"{found.rows:,} rows were tested. If nothing changes, the chance of ever raising an alarm "
        "is at most 5%, however often this is run on the growing table."
    )
    if output is not None:
        from fedquantile.views.monitor_plots import monitor_image

        write_atomic(output, monitor_image(found, output.suffix.lower()[1:]))
        say(f"Wrote {output}.")
    if fell or drifted:
        raise Exit(COVERAGE_FELL if fell else COLUMNS_DRIFTED)


def _show(what: str, checks: list["Watch"]) -> None:
    from fedquantile.cli.terminal import say, show_table

    rows = [
        [
            one.name,
            one.event,
            f"{one.counted.sum():,}",
            f"{one.share:.1%}" if one.counted.any() else "",
            "{:.0%} to {:.0%}".format(*one.allowed),
            f"at row {one.alarm:,}" if one.alarm else "",
        ]
        for one in checks
    ]
    say()
    show_table([what, "share that is", "rows", "found", "expected", "alarm"], rows, left=2)
