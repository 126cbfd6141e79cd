"""The commands by which a site makes and uses its own predictor."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from fedquantile.cli import options as o
from fedquantile.cli.options import check_outputs
from fedquantile.errors import InputError

COVERAGE_FELL, COLUMNS_DRIFTED = 3, 4
Outcome = Annotated[
    str | None, Option(metavar="COLUMN", help="The outcome, if the predictor has no name for it.")
]


class Censoring(StrEnum):
    any = "any"
    independent = "independent"


def personalize(
    study_file: o.StudyFile,
    data: o.Data,
    site: o.SiteName,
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
    reading: Any = o.reading,
    mapping: o.Mapping = None,
) -> None:
    """Fit and calibrate a site's own predictor, borrowing from the summaries."""
    from fedquantile.cli.terminal import progress_bar
    from fedquantile.conformal.state import rows_path
    from fedquantile.steps import personalizing
    from fedquantile.steps.reading import read_rows
    from fedquantile.study.study import Study

    sources = summaries or []
    check_outputs([output, Path(rows_path(output))], [study_file, data, mapping, *sources])
    study = Study.load(study_file)
    if censoring is not Censoring.any and not study.event:
        raise InputError("The study names no event, so no time is censored. Omit --censoring.")
    options = o.read_options(reading, mapping)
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
    _show_saved(predictor, output)


def predict(
    file: Annotated[Path, Argument(help="The output of personalize or of combine.")],
    data: o.Data,
    output: o.Output,
    site: Annotated[
        str | None, Option(help="With a combined model: use this site's columns and intercept.")
    ] = None,
    model: o.ModelName = None,
    predictions: o.Predictions = None,
    quantiles: Annotated[
        list[str] | None,
        Option(metavar="NUMBER", help="With a predictor: add these quantiles, such as 0.03,0.97."),
    ] = None,
    centile: Annotated[
        bool, Option("--centile", help="Add each outcome's centile, from 0 to 1, and its z-score.")
    ] = False,
    reading: Any = o.reading,
    mapping: o.Mapping = None,
) -> None:
    """Write every row of a table again, with its interval, label set or quantiles."""
    from fedquantile.cli import results
    from fedquantile.cli.terminal import progress_bar, say
    from fedquantile.quantile.federated import pick_model
    from fedquantile.steps.loading import load
    from fedquantile.steps.predict import predict_table
    from fedquantile.tables.writing import check_table_name, write_table
    from fedquantile.wording import counted

    check_outputs([output], [file, data, mapping])
    check_table_name(output)
    fitted = pick_model(load(file), model)
    options = o.read_options(reading, mapping)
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
        results.show_time_coverage(predicted.times, quantiles=of_quantiles)
        if not of_quantiles:
            say("The bounds are on the true time, and the prediction is of the observed one.")
    say(f"Wrote {counted(predicted.raw.n_rows, 'row')} to {output}.")


def monitor(
    file: Annotated[Path, Argument(help="The output of personalize.")],
    data: Annotated[
        Path, Argument(help="All rows since calibration or the last update, the oldest first.")
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="A plot (.png, .svg or .pdf).")
    ] = None,
    outcome: Outcome = None,
    predictions: o.Predictions = None,
    reading: Any = o.reading,
    mapping: o.Mapping = None,
) -> None:
    """Test new rows. Exit with 3 if coverage has fallen, or else 4 if a column has drifted."""
    from fedquantile.cli.results import show_time_coverage
    from fedquantile.cli.terminal import say, show
    from fedquantile.files import write_atomic
    from fedquantile.steps import monitoring
    from fedquantile.steps.loading import load

    check_outputs([output], [file, data, mapping])
    if output is not None and output.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"Cannot write {output}: the plot is a .png, .svg or .pdf file.")
    options = o.read_options(reading, mapping)
    found = monitoring.monitor(
        load(file), data, predictions=predictions, outcome=outcome, options=options
    )
    show(found.blocks())
    show_time_coverage(found.times, quantiles=False)
    if output is not None:
        from fedquantile.views.prediction_plots import monitor_image

        write_atomic(output, monitor_image(found, output.suffix.lower()[1:]))
        say(f"Wrote {output}.")
    if found.alarm:
        raise Exit(COVERAGE_FELL if found.coverage_fell else COLUMNS_DRIFTED)


def update(
    file: Annotated[Path, Argument(help="The output of personalize, or of an earlier update.")],
    data: Annotated[Path, Argument(help="The rows since the last update, the oldest first.")],
    output: o.Output,
    outcome: Outcome = None,
    predictions: o.Predictions = None,
    reading: Any = o.reading,
    mapping: o.Mapping = None,
) -> None:
    """Let a predictor learn from new rows with an outcome. The output may be its own file."""
    from fedquantile.cli import results
    from fedquantile.conformal.state import rows_path
    from fedquantile.steps import monitoring
    from fedquantile.steps.loading import load

    check_outputs([output, Path(rows_path(output))], [data, mapping])
    predictor, options = load(file), o.read_options(reading, mapping)
    before = monitoring.update(
        predictor, data, predictions=predictions, outcome=outcome, options=options
    )
    predictor.save(output)
    if before.times is None:
        results.show_coverage(before.covered, quantiles=False)
    _show_saved(predictor, output)


def _show_saved(predictor: Any, output: Path) -> None:
    from fedquantile.cli import results
    from fedquantile.cli.terminal import say
    from fedquantile.conformal.state import rows_path

    results.show_predictor(predictor)
    say(f"Wrote {output}. It is for this site's own use.")
    say(lead=f"{rows_path(output)} HOLDS ROWS. Keep it beside the predictor, and never send it.")
