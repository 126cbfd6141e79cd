"""The commands by which a site makes and uses its own predictor."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedquantile.cli import options as o
from fedquantile.cli.outputs import check_outputs
from fedquantile.errors import InputError


class Censoring(StrEnum):
    any = "any"
    independent = "independent"


def personalize(
    study_file: o.StudyFile,
    data: o.Data,
    site: o.Site,
    output: o.Output,
    summaries: Annotated[
        list[Path] | None,
        Argument(metavar="SUMMARY", help="The sites' summaries; none means alone."),
    ] = None,
    predictions: o.Predictions = None,
    calibration_share: Annotated[
        float | None,
        Option(help="Of the rows, to only calibrate [default: rows both fit and calibrate]."),
    ] = None,
    coverage_by: Annotated[
        str | None,
        Option(metavar="COLUMN", help="Guarantee coverage within each level, or each 'class'."),
    ] = None,
    assurance: Annotated[
        float | None, Option(help="The chance that this one calibration reaches the level.")
    ] = None,
    censoring: Annotated[
        Censoring,
        Option(help="What to assume of it. 'independent' gives higher, approximate lower bounds."),
    ] = Censoring.any,
    seed: o.Seed = 0,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    header_line: o.HeaderLine = None,
    mapping: o.Mapping = None,
) -> None:
    """Fit and calibrate a site's own predictor, borrowing from the summaries."""
    from fedquantile.cli import results
    from fedquantile.cli.terminal import progress_bar, say
    from fedquantile.conformal.private import rows_path
    from fedquantile.steps import personalizing
    from fedquantile.steps.reading import read_rows
    from fedquantile.study.study import Study

    sources = summaries or []
    check_outputs([output, Path(rows_path(output))], [study_file, data, mapping, *sources])
    study = Study.load(study_file)
    if censoring is not Censoring.any and not study.event:
        raise InputError("The study names no event, so no time is censored. Omit --censoring.")
    options = o.read_options(separator, decimal, encoding, sheet, header_line, mapping)
    with progress_bar(after_seconds=1) as advance:
        rows = read_rows(
            data, study, predictions=predictions, weighted=False, options=options, progress=advance
        )
        advance("Fitting and calibrating", 0.3)
        predictor = personalizing.personalize(
            rows,
            sources,
            site=site,
            seed=seed,
            calibration_share=calibration_share,
            coverage_by=coverage_by,
            assurance=assurance,
            **({} if censoring is Censoring.any else {"censoring": censoring.value}),
        )
        advance("Comparing with going alone", 0.7)
        predictor.save(output)
    results.show_predictor(predictor)
    say(f"Wrote {output}. It is for this site's own use.")
    if Path(private := rows_path(output)).exists():
        say(f"{private} HOLDS ROWS. Keep it beside the predictor, and never send it.", "bold")


def predict(
    file: Annotated[Path, Argument(help="The output of personalize or of combine.")],
    data: o.Data,
    output: o.Output,
    site: Annotated[
        str | None, Option(help="With a combined model: use this site's columns and intercept.")
    ] = None,
    model: o.Model = None,
    predictions: o.Predictions = None,
    quantiles: Annotated[
        list[str] | None,
        Option(metavar="NUMBER", help="With a predictor: add these quantiles, such as 0.03,0.97."),
    ] = None,
    centile: Annotated[
        bool, Option("--centile", help="With a predictor: add each outcome's centile, from 0 to 1.")
    ] = False,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    header_line: o.HeaderLine = None,
    mapping: o.Mapping = None,
) -> None:
    """Write every row of a table again, with its interval, label set or quantiles."""
    from fedquantile.cli import results
    from fedquantile.cli.terminal import progress_bar, say
    from fedquantile.cli.times import show_time_coverage
    from fedquantile.quantile.federated import pick_model
    from fedquantile.steps.loading import load
    from fedquantile.steps.predict import predict_table
    from fedquantile.tables.writing import check_table_name, write_table

    check_outputs([output], [file, data, mapping])
    check_table_name(output)
    fitted = pick_model(load(file), model)
    options = o.read_options(separator, decimal, encoding, sheet, header_line, mapping)
    with progress_bar(after_seconds=1) as advance:
        predicted = predict_table(
            fitted,
            data,
            site=site,
            predictions=predictions,
            quantiles=o.probabilities(quantiles, "--quantiles"),
            centile=centile,
            options=options,
            progress=advance,
        )
        advance(f"Writing {output}", 0.7)
        write_table(output, predicted.raw, predicted.added)
    of_quantiles = "prediction" not in predicted.added
    if predicted.times is None:
        results.show_coverage(predicted.covered, quantiles=of_quantiles)
    else:
        show_time_coverage(predicted.times, quantiles=of_quantiles)
        if not of_quantiles:
            say("The bounds are on the true time, and the prediction is of the observed one.")
    say(f"Wrote {predicted.raw.n_rows:,} rows to {output}.")
