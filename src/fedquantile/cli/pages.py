"""The commands that draw: a centile chart, and the report."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedquantile.cli import options as o
from fedquantile.cli.options import check_folder, check_outputs
from fedquantile.errors import InputError, quoted

_PICTURES, _TABLES = (".png", ".svg", ".pdf"), (".csv", ".tsv", ".gz")


def chart(
    file: Annotated[Path, Argument(help="The output of combine or of personalize.")],
    along: Annotated[str, Option(metavar="COLUMN", help="The numeric column on the x axis.")],
    output: Annotated[
        Path, Option("--output", "-o", help="A picture (.png, .svg, .pdf) or a table (.csv).")
    ],
    by: Annotated[str | None, Option(metavar="COLUMN", help="A panel for each level.")] = None,
    model: o.ModelName = None,
    site: Annotated[
        str | None, Option(help="Use this site's columns and intercept [default: all sites'].")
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
        from fedquantile.views.model_plots import chart_image

        write_atomic(output, chart_image(found, kind[1:]))
    else:
        write_frame(output, found.table())
    say(found.caption)
    say(f"Wrote {output}.")


def report(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE", help="Summaries and predictors, or their folder, and a model."),
    ],
    output: o.Output = Path("report.html"),
    refused: o.Refused = None,
) -> None:
    """Write one self-contained HTML page on any of a study's files, and its tables as CSV."""
    from fedquantile.cli.terminal import say
    from fedquantile.disclosure import codec
    from fedquantile.disclosure.messages.summary import Summary
    from fedquantile.files import read_bytes
    from fedquantile.quantile.federated import FederatedQuantileRegressor
    from fedquantile.steps.loading import load
    from fedquantile.views.page import table_files, tables_folder, write_report

    found = (sorted(one.rglob("*.json")) if one.is_dir() else [one] for one in files)
    files = list({file.resolve(): file for some in found for file in some}.values())
    check_outputs([output], files)
    folder = tables_folder(output)
    check_folder(folder, [file.name for file in table_files(output)], files)
    # The model has all that the requests and answers gave.
    kinds = (codec.kind_of(read_bytes(file, codec.MAX_BYTES), source=str(file)) for file in files)
    loaded = [
        load(file)
        for file, kind in zip(files, kinds, strict=True)
        if not kind.endswith(("request", "answer"))
    ]
    models = [one for one in loaded if isinstance(one, FederatedQuantileRegressor)]
    if len(models) > 1:
        raise InputError("A report covers one combined model. Write a report for each.")
    sent = {one.site for one in loaded if isinstance(one, Summary)}
    if both := sent.union(*(model.sites_ for model in models)).intersection(refused or ()):
        raise InputError(f"{quoted(sorted(both))} sent a summary, and so was not refused.")
    write_report(
        output,
        model=models[0] if models else None,
        predictors=[x for x in loaded if not isinstance(x, Summary | FederatedQuantileRegressor)],
        summaries=[one for one in loaded if isinstance(one, Summary)],
        refused=refused or (),
        files=files,
    )
    tables = any(file.is_file() for file in table_files(output))
    say(f"Wrote {output}{f', and its tables in {folder}' if tables else ''}.")
