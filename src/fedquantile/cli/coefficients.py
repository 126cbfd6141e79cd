"""The commands that give the coefficients and Table 1, and that by which a site answers."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from fedquantile.cli import options as o
from fedquantile.cli.options import check_outputs
from fedquantile.document import Grid, Heading, Text

Files = Annotated[
    list[Path],
    Argument(
        metavar="FILE",
        help="The sites' summaries and all their answers so far, or a folder of them.",
    ),
]
Request = Annotated[
    Path | None,
    Option(
        help="Go on to the pooled fit, and write any request here [default: request.json, beside "
        "the model]."
    ),
]


def combine(
    study_file: o.StudyFile,
    summaries: Files,
    output: o.Output,
    table: Annotated[Path | None, Option(help="Also write the coefficients as CSV.")] = None,
    request: Request = None,
    method: o.Method = None,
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
    from fedquantile.errors import InputError
    from fedquantile.files import all_or_nothing
    from fedquantile.steps import combining
    from fedquantile.study.column import as_probabilities
    from fedquantile.study.study import Study
    from fedquantile.tables.writing import check_table_name, write_frame

    files, place = combining.received(summaries), request or output.with_name("request.json")
    inputs = [
        study_file,
        *files.summaries,
        *map(Path, {**files.answers, **files.old_answers}),
        covariance,
    ]
    check_outputs([output, table, request], inputs)
    as_probabilities(confidence_level, "--confidence-level")
    if table is not None:
        check_table_name(table)
    settings = o.model_settings(random_effects, conditional_independence, covariance)
    if quantile:
        settings["quantile"] = list(o.probabilities(quantile, "--quantile") or ())
    if request and (random_effects or method == "one-shot"):
        raise InputError(
            "--request leads to the pooled fit, which is not of one round and has no random "
            "effects. Leave out one of the two options."
        )
    settings["method"] = str(method or ("iterative" if request else "auto"))
    model, asked, reason = combining.combine_files(Study.load(study_file), files, **settings)
    earlier = _holds_request(place)
    if (asked or request) and not earlier and place.is_file() and place.stat().st_size:
        raise InputError(
            f"The request would replace {place}, which is not a request. Name another file with "
            "--request."
        )
    if asked:
        check_outputs([output, table, place], inputs)
    with all_or_nothing([output, table, place]):
        if model is not None:
            model.save(output)
            if table is not None:
                write_frame(table, model.coef_table(confidence_level))
        if asked:
            codec.save(asked, place)
        elif earlier and (request or files.answers):
            place.unlink()  # it must not outlive its use
    if model is None:
        say(f"There are no coefficients yet. {reason}")
    else:
        results.show_model(model, confidence_level)
        say(f"Wrote {output}{f' and {table}' if table else ''}.")
    if asked:
        _show_next_step(asked, place, study_file)
    elif request or files.answers:
        say(f"No further exchange is needed{f', so {place} was removed' if earlier else ''}.")


def _show_next_step(request: Any, place: Path, study_file: Path) -> None:
    from shlex import join

    from fedquantile.cli.terminal import say, say_line
    from fedquantile.disclosure import seal

    command = ["fedquantile", "answer", study_file.name, "DATA", place.name, "--site", "NAME"]
    command += ["-o", f"NAME-{request.question.number}.json"]
    say(
        f"Wrote request {request.question.number} to {place}. Send it to all the sites, and "
        "combine again with their summaries and all their answers."
    )
    if request.roster:
        command += ["--roster", seal.roster_code(seal.signing_keys(request.roster))]
        say(
            "Before its first answer, each site reads the roster (fedquantile inspect), checks "
            "that it knows every site there, and compares the code for --roster with theirs."
        )
    say("Each site runs:")
    say_line(join(command))


def answer(
    study_file: o.StudyFile,
    data: o.Data,
    request: Annotated[Path, Argument(help="The request that combine wrote.")],
    site: o.SiteName,
    output: o.Output,
    roster: o.Roster = None,
    policy: o.Policy = "default",
    log: o.Log = None,
    reading: Any = o.reading,
    mapping: o.Mapping = None,
) -> None:
    """Write a site's sealed answer to a request, from the rows of its summary."""
    from fedquantile.cli.terminal import progress_bar, say
    from fedquantile.disclosure import log as release_log
    from fedquantile.disclosure.policy import as_policy
    from fedquantile.disclosure.site import Site
    from fedquantile.notes import recorded
    from fedquantile.quantile.totals.answering import sealed_answer
    from fedquantile.steps.reading import read_rows
    from fedquantile.study.study import Study

    inputs = [study_file, data, request, o.policy_file(policy), mapping]
    check_outputs([log], inputs)
    check_outputs([output], [*inputs, log or release_log.default_path()])
    study, rules, asked = Study.load(study_file), as_policy(policy), _read_request(request)
    options = o.read_options(reading, mapping)
    with progress_bar(after_seconds=1) as advance, recorded():  # summarize gave the warnings
        rows = read_rows(data, study, options=options, progress=advance)
        advance("Computing the sums", 0.2)
        own = Site(rows, site=site, policy=rules, log=log)
    content, facts = sealed_answer(own, asked, roster)
    own.log.write(content, output, **facts)
    say(
        f"Answered request {asked.question.number}. That is {len(own.log.used('max_answers'))} of "
        f"the {rules.max_answers} answers that the site's policy allows (max_answers)."
    )
    say(f"Wrote {output}. Before it leaves, read: fedquantile inspect {output}")


def _read_request(path: Path) -> Any:
    from fedquantile.disclosure import codec
    from fedquantile.disclosure.messages import totals
    from fedquantile.errors import PolicyError
    from fedquantile.files import read_bytes
    from fedquantile.legacy.rounds import OldRequest

    content = read_bytes(path, codec.MAX_BYTES)
    if codec.kind_of(content, source=str(path)) == OldRequest.KIND:
        raise PolicyError(
            f"{path} is a request of format 2, whose answers were not sealed. Ask the coordinator "
            "to combine its files again with this release, which goes on from where they stopped."
        )
    return codec.decode(content, totals.Request, source=str(path))


def _holds_request(path: Path) -> bool:
    from fedquantile.disclosure import codec
    from fedquantile.errors import SummaryError
    from fedquantile.files import read_bytes

    with suppress(SummaryError):
        if path.is_file():
            return codec.kind_of(read_bytes(path, codec.MAX_BYTES)).endswith("request")
    return False


def describe(
    study_file: o.StudyFile,
    summaries: Files,
    output: Annotated[Path, Option("--output", "-o", help="Table 1 as CSV, with every site.")],
    numbers: Annotated[
        Path | None, Option(help="Also write its figures as CSV, one to a line.")
    ] = None,
    flow: Annotated[Path | None, Option(help="Also write the flow of rows as CSV.")] = None,
    curves: Annotated[
        Path | None, Option(help="Also write the Kaplan-Meier curves as CSV.")
    ] = None,
    refused: o.Refused = None,
) -> None:
    """Describe the rows: Table 1, overall, by exposure and by site, and their flow."""
    from fedquantile.cli.terminal import say, show
    from fedquantile.disclosure.collect import collect
    from fedquantile.errors import InputError
    from fedquantile.files import all_or_nothing
    from fedquantile.steps import combining
    from fedquantile.steps.descriptive import CURVES_NOTE, descriptive_statistics, survival_table
    from fedquantile.steps.flow import flow_grid, flow_note, flow_of_rows
    from fedquantile.steps.table_one import table_grid, table_notes, table_one
    from fedquantile.study.study import Study
    from fedquantile.tables.writing import check_table_name, write_frame

    paths = [path for path in (output, numbers, flow, curves) if path is not None]
    files = combining.received(summaries)
    check_outputs(paths, [study_file, *files.summaries, *map(Path, files.answers)])
    for path in paths:
        check_table_name(path)
    study = Study.load(study_file)
    found = collect(files.summaries, study=study)
    exact, models = combining.exact_description(study, files)
    table, survival = table_one(study, found, exact), survival_table(exact)
    if curves and survival.empty:
        raise InputError(
            "--curves needs a time to an event, and the sites' answers to the first two requests."
        )
    passage = flow_of_rows(found, dict.fromkeys(refused or (), ""), exact, models)
    with all_or_nothing(paths):
        write_frame(output, table)
        if numbers is not None:
            write_frame(numbers, descriptive_statistics(study, found, exact))
        if flow is not None:
            write_frame(flow, passage)
        if curves is not None:
            write_frame(curves, survival)
    show(Heading("The flow of rows"), flow_grid(passage), Text(flow_note(found)))
    show(Heading("Table 1"), table_grid(table_one(study, found, exact, by_site=False)))
    if len(at_risk := survival.dropna(subset="at_risk")):
        columns = {column.name: column for column in study.columns}
        lines = [
            [f"{e}: {columns[e].label_of(g)}" if e else "All", f"{t:g}", f"{s:.3f}", f"{n:,.0f}"]
            for e, g, t, s, n in at_risk.to_numpy()
        ]
        show(
            Heading("Kaplan-Meier estimates"),
            Grid(["group", "time", "surviving", "at risk"], "n", lines),
            Text(CURVES_NOTE),
        )
    show(map(Text, table_notes(study, found, exact)))
    say(f"Wrote {', '.join(map(str, paths))}. The file has each site's figures too.")
