"""The command that writes the report."""

from pathlib import Path
from typing import Annotated

from typer import Argument

from fedquantile.cli import options as o
from fedquantile.cli.outputs import check_outputs
from fedquantile.errors import InputError


def report(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE", help="Any number of summaries and predictors, and a model."),
    ],
    output: o.Output = Path("report.html"),
) -> None:
    """Write one self-contained HTML page on any of a study's files."""
    from fedquantile.cli.terminal import say
    from fedquantile.quantile.federated import FederatedQuantileRegressor
    from fedquantile.release.messages.summary import Summary
    from fedquantile.report.page import write_report
    from fedquantile.workflow.loading import load

    check_outputs([output], files)
    loaded = [load(file) for file in files]
    models = [one for one in loaded if isinstance(one, FederatedQuantileRegressor)]
    if len(models) > 1:
        raise InputError("A report covers one combined model. Write a report for each.")
    write_report(
        output,
        model=models[0] if models else None,
        predictors=[x for x in loaded if not isinstance(x, Summary | FederatedQuantileRegressor)],
        summaries=[one for one in loaded if isinstance(one, Summary)],
        files=files,
    )
    say(f"Wrote {output}.")
