"""The commands of a study that exchanges files, in the order in which it uses them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedquantile.cli import options as o
from fedquantile.cli.outputs import check_outputs, keep_copy
from fedquantile.errors import InputError

Summaries = Annotated[
    list[Path], Argument(metavar="SUMMARY", help="The sites' summaries: one or more.")
]
AnyFile = Annotated[Path, Argument(help="A summary, a combined model or a predictor.")]


def init(
    data: o.Data,
    outcome: o.Outcome,
    output: o.Output = Path("study.toml"),
    exclude: o.Exclude = None,
    id: o.Id = None,
    weight: o.Weight = None,
    quantile: o.Quantiles = None,
    confidence_level: o.Levels = None,
    task: o.Task = None,
    policy: o.Policy = "default",
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    header_line: o.HeaderLine = None,
) -> None:
    """Draft the study that all sites share, from one site's table."""
    from fedquantile.cli.drafting import draft, show_draft
    from fedquantile.cli.terminal import say
    from fedquantile.files import write_atomic
    from fedquantile.schema.study import study_file
    from fedquantile.workflow.tables.reading import read_table

    check_outputs([output], [data, o.policy_file(policy)])
    options = o.read_options(separator, decimal, encoding, sheet, header_line)
    drafted = draft(
        read_table(data, expect=[outcome], options=options),
        outcome=outcome,
        exclude=exclude,
        id=id,
        weight=weight,
        quantile=quantile,
        confidence_level=confidence_level,
        task=task,
        policy=policy,
    )
    content = study_file(drafted.study, drafted.left_out)
    show_draft(drafted)
    if copy := keep_copy(output, content):
        say(f"The earlier {output} is kept as {copy}.")
    write_atomic(output, content)
    say(f"Wrote {output}. Add the units, and other sites' columns and levels, before sharing it.")


def summarize(
    study_file: o.StudyFile,
    data: o.Data,
    site: o.Site,
    output: Annotated[Path | None, Option("--output", "-o", help="The file to write.")] = None,
    policy: o.Policy = "default",
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the steward's sheet, and write nothing.")
    ] = False,
    predictions: o.Predictions = None,
    log: o.Log = None,
    seed: o.Seed = 0,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    header_line: o.HeaderLine = None,
) -> None:
    """Write a site's summary: the one file that leaves it."""
    from fedquantile.cli import sheets
    from fedquantile.cli.terminal import progress_bar, say
    from fedquantile.exchange import codec
    from fedquantile.exchange.policy import as_policy
    from fedquantile.files import write_atomic
    from fedquantile.schema.study import Study
    from fedquantile.workflow import release_log, steps
    from fedquantile.workflow.site_rows import read_rows

    if output is None and not dry_run:
        raise InputError("Name the file to write with -o, or give --dry-run.")
    inputs = [study_file, data, o.policy_file(policy)]
    check_outputs([log], inputs)
    check_outputs([output], [*inputs, log or release_log.default_path()])
    study, rules = Study.load(study_file), as_policy(policy)
    options = o.read_options(separator, decimal, encoding, sheet, header_line)
    with progress_bar(after_seconds=1) as advance:
        rows = read_rows(data, study, predictions=predictions, options=options, progress=advance)
        advance("Applying the policy", 0.1)
        screened = steps.site_data(study, rows, site=site, policy=rules)
        releases = release_log.ReleaseLog(screened, log)
        releases.check()
        advance("Fitting the models", 0.3)
        summary = steps.summarize_data(screened, predictions=rows.predictions, seed=seed)
    content = codec.encode(summary)
    if output is None or dry_run:
        sheets.show_sheet(summary, content, "Dry run: nothing was written or logged")
        return
    releases.record(summary.KIND, content, str(output))
    write_atomic(output, content)
    sheets.show_holdings(summary, study)
    say(f"Wrote {output}. Before it leaves, read: fedquantile inspect {output}")


def inspect(file: AnyFile) -> None:
    """Show what a file holds and reveals, on one page."""
    from fedquantile.cli.sheets import show_file

    show_file(file)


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
    from fedquantile.schema.study import Study, as_probabilities
    from fedquantile.workflow import steps
    from fedquantile.workflow.tables.writing import check_table_name, write_frame

    check_outputs([output, table], [study_file, *summaries, covariance])
    as_probabilities(confidence_level, "--confidence-level")
    if table is not None:
        check_table_name(table)
    settings = o.model_settings(random_effects, conditional_independence, covariance)
    model = steps.combine(Study.load(study_file), summaries, **settings)
    coefficients = model.coef_table(confidence_level)
    model.save(output)
    if table is not None:
        write_frame(table, coefficients)
    results.show_model(model, confidence_level)
    say(f"Wrote {output}{f' and {table}' if table else ''}.")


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
        float | None, Option(help="Of the rows [default: about 1/3; 1/2 with --predictions].")
    ] = None,
    seed: o.Seed = 0,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    header_line: o.HeaderLine = None,
) -> None:
    """Fit and calibrate a site's own predictor, borrowing from the summaries."""
    from fedquantile.cli import results
    from fedquantile.cli.terminal import progress_bar, say
    from fedquantile.schema.study import Study
    from fedquantile.workflow import steps
    from fedquantile.workflow.site_rows import read_rows

    sources = summaries or []
    check_outputs([output], [study_file, data, *sources])
    study = Study.load(study_file)
    options = o.read_options(separator, decimal, encoding, sheet, header_line)
    with progress_bar(after_seconds=1) as advance:
        rows = read_rows(data, study, predictions=predictions, options=options, progress=advance)
        advance("Fitting and calibrating", 0.3)
        predictor = steps.personalize(
            study, rows, sources, site=site, seed=seed, calibration_share=calibration_share
        )
        advance("Comparing with going alone", 0.7)
        predictor.save(output)
    results.show_predictor(predictor)
    say(f"Wrote {output}. It is for this site's own use.")


def predict(
    file: Annotated[Path, Argument(help="The output of personalize or of combine.")],
    data: o.Data,
    output: o.Output,
    site: Annotated[
        str | None, Option(help="With a combined model: use this site's columns and intercept.")
    ] = None,
    predictions: o.Predictions = None,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    header_line: o.HeaderLine = None,
) -> None:
    """Write every row of a table again, with its interval, label set or quantiles."""
    from fedquantile.cli import results
    from fedquantile.cli.terminal import progress_bar, say
    from fedquantile.estimators.loading import load
    from fedquantile.workflow.predict import predict_table
    from fedquantile.workflow.tables.writing import check_table_name, write_table

    check_outputs([output], [file, data])
    check_table_name(output)
    fitted = load(file)
    options = o.read_options(separator, decimal, encoding, sheet, header_line)
    with progress_bar(after_seconds=1) as advance:
        predicted = predict_table(
            fitted, data, site=site, predictions=predictions, options=options, progress=advance
        )
        advance(f"Writing {output}", 0.7)
        write_table(output, predicted.raw, predicted.added)
    results.show_coverage(predicted.covered, quantiles="prediction" not in predicted.added)
    say(f"Wrote {predicted.raw.n_rows:,} rows to {output}.")


def report(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE", help="Any number of summaries and predictors, and a model."),
    ],
    output: o.Output = Path("report.html"),
) -> None:
    """Write one self-contained HTML page on any of a study's files."""
    from fedquantile.cli.terminal import say
    from fedquantile.estimators.federated.regressor import FederatedQuantileRegressor
    from fedquantile.estimators.loading import load
    from fedquantile.exchange.summary import Summary
    from fedquantile.report.page import write_report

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


COMMANDS = (init, summarize, inspect, combine, personalize, predict, report)
