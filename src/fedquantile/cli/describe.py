"""The command that gives Table 1."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fedquantile.cli import options as o
from fedquantile.cli.outputs import check_outputs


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
    from fedquantile.cli.terminal import heading, say, show_table
    from fedquantile.disclosure.collect import collect
    from fedquantile.files import all_or_nothing
    from fedquantile.steps.describe.flow import flow_note, flow_of_rows
    from fedquantile.steps.describe.pooling import descriptive_statistics
    from fedquantile.steps.describe.table import table_notes, table_one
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
    say("The flow of rows", "bold")
    cells = passage.to_numpy(object, na_value="")
    lines = [[site, remark, *(c if c == "" else f"{c:,}" for c in n)] for site, *n, remark in cells]
    show_table(["Site", "Remark", *passage.columns[1:-1]], lines, left=2)
    say(flow_note(found))
    heading("Table 1")
    shown = table.iloc[:, : -len(found)].copy()
    shown.iloc[shown.iloc[:, 0].duplicated(), 0] = ""
    show_table(list(shown.columns), shown.to_numpy().tolist(), left=2)
    for note in table_notes(study, found):
        say(note)
    say(f"Wrote {', '.join(map(str, paths))}. The file has each site's figures too.")
