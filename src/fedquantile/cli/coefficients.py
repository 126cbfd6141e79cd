"""The command that gives the coefficients."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedquantile.cli import options as o
from fedquantile.cli.outputs import check_outputs

Summaries = Annotated[
    list[Path], Argument(metavar="SUMMARY", help="The sites' summaries: one or more.")
]


def combine(
    study_file: o.StudyFile,
    summaries: Summaries,
    output: o.Output,
    table: Annotated[Path | None, Option(help="Also write the coefficients as CSV.")] = None,
    confidence_level: Annotated[float, Option(help="Of the coefficients' intervals.")] = 0.95,
    random_effects: o.RandomEffects = False,
    conditional_independence: o.Independence = False,
    covariance: o.Covariance = None,
) -> None:
    """Combine summaries into coefficients with standard errors."""
    from fedquantile.cli import results
    from fedquantile.cli.terminal import say
    from fedquantile.data.study import Study, as_probabilities
    from fedquantile.data.writing import check_table_name, write_frame
    from fedquantile.workflow import combining

    check_outputs([output, table], [study_file, *summaries, covariance])
    as_probabilities(confidence_level, "--confidence-level")
    if table is not None:
        check_table_name(table)
    settings = o.model_settings(random_effects, conditional_independence, covariance)
    model = combining.combine(Study.load(study_file), summaries, **settings)
    coefficients = model.coef_table(confidence_level)
    model.save(output)
    if table is not None:
        write_frame(table, coefficients)
    results.show_model(model, confidence_level)
    say(f"Wrote {output}{f' and {table}' if table else ''}.")
