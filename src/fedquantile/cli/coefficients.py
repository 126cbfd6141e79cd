"""The commands that give the coefficients and Table 1, and that by which a site answers."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedquantile.cli import options as o
from fedquantile.cli.options import check_outputs
from fedquantile.document import Heading, Text

Files = Annotated[
    list[Path], Argument(metavar="FILE", help="The sites' summaries, and all their answers so far.")
]
Request = Annotated[
    Path | None,
    Option(help="Go on to the pooled fit: write here what the sites are to answer, if anything."),
]


def combine(
    study_file: o.StudyFile,
    summaries: Files,
    output: o.Output,
    table: Annotated[Path | None, Option(help="Also write the coefficients as CSV.")] = None,
    request: Request = None,
    quantile: Annotated[
        list[str] | None,
        Option(metavar="NUMBER", help="Only these of the study's. Repeat, or list with commas."),
    ] = None,
    confidence_level: Annotated[float, Option(help="Of the coefficients' intervals.")] = 0.95,
    random_effects: o.RandomEffects = False,
    conditional_independence: o.Independence = False,
    covariance: o.Covariance = None,
) -> None:
    """Combine summaries, and any answers, into coefficients with standard errors."""
    from fedquantile.cli import results
    from fedquantile.cli.terminal import say
    from fedquantile.disclosure import codec
    from fedquantile.errors import quoted
    from fedquantile.files import all_or_nothing
    from fedquantile.steps import combining
    from fedquantile.study.column import as_probabilities
    from fedquantile.study.study import Study
    from fedquantile.tables.writing import check_table_name, write_frame

    check_outputs([output, table, request], [study_file, *summaries, covariance])
    as_probabilities(confidence_level, "--confidence-level")
    if table is not None:
        check_table_name(table)
    earlier = request is not None and _holds_request(request)
    settings = o.model_settings(random_effects, conditional_independence, covariance)
    if quantile:
        settings["quantile"] = list(o.probabilities(quantile, "--quantile") or ())
    model, asked = combining.combine_files(
        Study.load(study_file), summaries, ask=request is not None, **settings
    )
    coefficients = model.coef_table(confidence_level)
    with all_or_nothing([output, table, request]):
        model.save(output)
        if table is not None:
            write_frame(table, coefficients)
        if request and asked:
            codec.save(asked, request)
        elif request and earlier:
            request.unlink()
    results.show_model(model, confidence_level)
    say(f"Wrote {output}{f' and {table}' if table else ''}.")
    if asked:
        say(
            f"Wrote request {asked.number} to {request}. For the pooled fit, have "
            f"{quoted(asked.sites, 20)} answer it, and combine again with all the files."
        )
    elif request:
        say(f"No further exchange is needed{f', so {request} was removed' if earlier else ''}.")


def answer(
    study_file: o.StudyFile,
    data: o.Data,
    request: Annotated[Path, Argument(help="The request that combine wrote.")],
    site: o.SiteName,
    output: o.Output,
    policy: o.Policy = "default",
    log: o.Log = None,
    reading: Any = o.reading,
    mapping: o.Mapping = None,
) -> None:
    """Write a site's answer to a request, from the rows of its summary."""
    from fedquantile.cli.terminal import progress_bar, say
    from fedquantile.disclosure import codec
    from fedquantile.disclosure import log as release_log
    from fedquantile.disclosure.messages.sums import RoundAnswer, RoundRequest
    from fedquantile.disclosure.policy import as_policy
    from fedquantile.disclosure.site import Site
    from fedquantile.steps import summarizing as answering
    from fedquantile.steps.reading import read_rows
    from fedquantile.study.study import Study

    inputs = [study_file, data, request, o.policy_file(policy), mapping]
    check_outputs([log], inputs)
    check_outputs([output], [*inputs, log or release_log.default_path()])
    study, rules, asked = (
        Study.load(study_file),
        as_policy(policy),
        codec.load(request, RoundRequest),
    )
    options = o.read_options(reading, mapping)
    with progress_bar(after_seconds=1) as advance:
        rows = read_rows(data, study, options=options, progress=advance)
        advance("Computing the sums", 0.2)
        door = Site(rows, site=site, policy=rules)
        door.keep_log(log or release_log.default_path())
        content = answering.answer(door, codec.encode(asked))
    door.write(content, output, **answering.cap(door, content))
    say(
        f"Answered request {asked.number}. The site has been asked about "
        f"{door.logged(RoundAnswer.KIND)} of the {rules.max_answers} sets of slopes that its "
        "policy allows (max_answers)."
    )
    say(f"Wrote {output}. Before it leaves, read: fedquantile inspect {output}")


def _holds_request(path: Path) -> bool:
    """Whether an earlier request is there, which must not outlive its use. Nothing else may be."""
    from fedquantile.disclosure import codec
    from fedquantile.disclosure.messages.sums import RoundRequest
    from fedquantile.errors import InputError, SummaryError
    from fedquantile.files import read_bytes

    if not path.is_file() or not (content := read_bytes(path, codec.MAX_BYTES)):
        return False
    with suppress(SummaryError):
        if codec.kind_of(content) == RoundRequest.KIND:
            return True
    raise InputError(f"--request would replace {path}, which is not a request. Name another file.")


def describe(
    study_file: o.StudyFile,
    summaries: Annotated[
        list[Path], Argument(metavar="SUMMARY", help="The sites' summaries: one or more.")
    ],
    output: Annotated[Path, Option("--output", "-o", help="Table 1 as CSV, with every site.")],
    numbers: Annotated[
        Path | None, Option(help="Also write its figures as CSV, one to a line.")
    ] = None,
    flow: Annotated[Path | None, Option(help="Also write the flow of rows as CSV.")] = None,
    refused: o.Refused = None,
) -> None:
    """Describe the rows: Table 1, overall, by exposure and by site, and their flow."""
    from fedquantile.cli.terminal import say, show
    from fedquantile.disclosure.collect import collect
    from fedquantile.files import all_or_nothing
    from fedquantile.steps.table_one import (
        descriptive_statistics,
        flow_grid,
        flow_note,
        flow_of_rows,
        table_grid,
        table_notes,
        table_one,
    )
    from fedquantile.study.study import Study
    from fedquantile.tables.writing import check_table_name, write_frame

    paths = [path for path in (output, numbers, flow) if path is not None]
    check_outputs(paths, [study_file, *summaries])
    for path in paths:
        check_table_name(path)
    study = Study.load(study_file)
    found = collect(summaries, study=study)
    table = table_one(study, found)
    passage = flow_of_rows(found, dict.fromkeys(refused or (), ""))
    with all_or_nothing(paths):
        write_frame(output, table)
        if numbers is not None:
            write_frame(numbers, descriptive_statistics(study, found))
        if flow is not None:
            write_frame(flow, passage)
    show(Heading("The flow of rows"), flow_grid(passage), Text(flow_note(found)))
    show(Heading("Table 1"), table_grid(table.iloc[:, : -len(found)]))
    show(map(Text, table_notes(study, found)))
    say(f"Wrote {', '.join(map(str, paths))}. The file has each site's figures too.")
