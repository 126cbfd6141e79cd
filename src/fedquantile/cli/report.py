"""The command that writes the report."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from fedquantile.cli import options as o
from fedquantile.cli.outputs import check_folder, check_outputs
from fedquantile.errors import InputError, quoted


def report(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE", help="Any number of summaries and predictors, and a model."),
    ],
    output: o.Output = Path("report.html"),
    refused: o.Refused = None,
) -> None:
    """Write one self-contained HTML page on any of a study's files, and its tables as CSV."""
    from fedquantile.cli.terminal import say
    from fedquantile.disclosure.messages.summary import Summary
    from fedquantile.quantile.federated import FederatedQuantileRegressor
    from fedquantile.steps.loading import load
    from fedquantile.views.page import table_files, tables_folder, write_report

    check_outputs([output], files)
    folder = tables_folder(output)
    check_folder(folder, [file.name for file in table_files(output)], files)
    loaded = [load(file) for file in files]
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
