"""The command that draws centile curves."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedquantile.cli import options as o
from fedquantile.cli.outputs import check_outputs
from fedquantile.errors import InputError

_PICTURES, _TABLES = (".png", ".svg", ".pdf"), (".csv", ".tsv", ".gz")


def chart(
    file: Annotated[Path, Argument(help="The output of combine or of personalize.")],
    along: Annotated[str, Option(metavar="COLUMN", help="The numeric column on the x axis.")],
    output: Annotated[
        Path, Option("--output", "-o", help="A picture (.png, .svg, .pdf) or a table (.csv).")
    ],
    by: Annotated[str | None, Option(metavar="COLUMN", help="A panel for each level.")] = None,
    model: o.Model = None,
    site: Annotated[
        str | None, Option(help="Use this site's columns and intercept [default: the mean one].")
    ] = None,
    at: Annotated[
        list[str] | None,
        Option(metavar="COLUMN=VALUE", help="Fix another column [default: at a typical value]."),
    ] = None,
    ends: Annotated[
        tuple[float, float] | None,
        Option("--range", metavar="LOW HIGH", help="Of the x axis [default: a spline's boundary]."),
    ] = None,
    quantile: Annotated[
        list[str] | None, Option(metavar="NUMBER", help="The curves [default: all of a model's].")
    ] = None,
    confidence_level: Annotated[
        float | None, Option(help="Of a model's bands [default: 0.95].")
    ] = None,
) -> None:
    """Draw centile curves along one column, or write them as a table."""
    from fedquantile.cli.terminal import say
    from fedquantile.files import write_atomic
    from fedquantile.quantile.federated import pick_model
    from fedquantile.steps import chart as charting
    from fedquantile.steps.loading import load
    from fedquantile.tables.writing import write_frame

    check_outputs([output], [file])
    if (kind := output.suffix.lower()) not in (*_PICTURES, *_TABLES):
        raise InputError(
            f"Cannot write {output}: a chart is a .png, .svg, .pdf, .csv or .tsv file."
        )
    fixed = dict(pair.partition("=")[::2] for pair in at or ())
    if len(fixed) < len(at or ()) or not all(fixed.values()):
        raise InputError("Give --at once for each column, as in --at sex=female.")
    found = charting.chart(
        pick_model(load(file), model),
        along,
        by=by,
        at=fixed,
        ends=ends,
        quantiles=o.probabilities(quantile, "--quantile"),
        site=site,
        confidence_level=confidence_level,
    )
    if kind in _PICTURES:
        from fedquantile.views.centile_plots import chart_image

        write_atomic(output, chart_image(found, kind[1:]))
    else:
        write_frame(output, found.table())
    say(found.caption)
    say(f"Wrote {output}.")
