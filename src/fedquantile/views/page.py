"""One self-contained HTML page on a study."""

from collections.abc import Iterator, Sequence
from importlib.resources import files as package_files
from pathlib import Path
from string import Template

import pandas as pd

from fedquantile.conformal.restore import Personalized
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.document import Block, Bullets, Fold, Text, escaped, to_html
from fedquantile.errors import InputError
from fedquantile.files import FilePath, all_or_nothing, write_atomic
from fedquantile.quantile.federated import FederatedQuantileRegressor
from fedquantile.steps.descriptive import survival_table
from fedquantile.steps.effects import joint_tests
from fedquantile.steps.flow import flow_grid, flow_note, flow_of_rows
from fedquantile.steps.run import RunResult
from fedquantile.steps.table_one import table_grid, table_notes, table_one
from fedquantile.tables.writing import write_frame
from fedquantile.views import methods, predictions, provenance, regression, times
from fedquantile.views.inputs import ReportInputs
from fedquantile.wording import counted

_TABLES = ("table1", "flow", "survival", "exposure", "coefficients", "joint-tests")


def write_report(
    path: FilePath,
    *,
    model: FederatedQuantileRegressor | None = None,
    predictors: Sequence[Personalized] = (),
    summaries: Sequence[Summary] = (),
    run: RunResult | None = None,
    refused: Sequence[str] = (),
    files: Sequence[FilePath] = (),
) -> None:
    """Write the report on a `run`, or on any mix of the others. It lists the `files`' hashes.

    Its tables are written as CSV files too, in the folder `tables_folder(path)`.
    """
    if (run is None) == (model is None and not predictors and not summaries):
        raise InputError("A report is on a run, or else on a model, predictors or summaries.")
    if run is not None:
        model, predictors, summaries = run.model, list(run.predictors.values()), run.summaries
    inputs = ReportInputs(model, predictors, summaries, run, refused)
    tables, folder = _descriptive_tables(inputs) | _result_tables(inputs), tables_folder(path)
    page = _html(inputs, tables, files)
    with all_or_nothing([Path(path), *table_files(path)]):
        write_atomic(path, page.encode())
        if tables:
            folder.mkdir(exist_ok=True)
        for file in table_files(path):
            if file.stem in tables:
                write_frame(file, tables[file.stem])
            elif file.is_file():
                file.unlink()  # it is of an earlier report


def tables_folder(report: FilePath) -> Path:
    return Path(report).with_name(f"{Path(report).stem}-tables")


def table_files(report: FilePath) -> list[Path]:
    """All that a report may write beside its page."""
    return [tables_folder(report) / f"{name}.csv" for name in _TABLES]


def _descriptive_tables(inputs: ReportInputs) -> dict[str, pd.DataFrame]:
    """Table 1 and the flow; neither without the study and its summaries."""
    if inputs.study is None or not (found := inputs.described):
        return {}
    sent = {summary.site for summary in inputs.summaries}
    refused = {site: reason for site, reason in inputs.absent.items() if site not in sent}
    exact = inputs.description
    frames = {
        "table1": table_one(inputs.study, found, exact),
        "flow": flow_of_rows(found, refused, exact, inputs.states),
    }
    return frames | ({} if (curves := survival_table(exact)).empty else {"survival": curves})


def _result_tables(inputs: ReportInputs) -> dict[str, pd.DataFrame]:
    if inputs.model is None or not inputs.states:
        return {}
    tests = pd.concat({state.name: joint_tests(state) for state in inputs.states}, names=["model"])
    tables = {
        "coefficients": inputs.model.coef_table(),
        "exposure": inputs.effects,
        "joint-tests": tests.reset_index("model", drop=not inputs.model.models_),
    }
    return {name: table for name, table in tables.items() if len(table)}


def _html(inputs: ReportInputs, tables: dict[str, pd.DataFrame], files: Sequence[FilePath]) -> str:
    caveats = provenance.warnings_of(inputs)
    parts = {
        "found": ("What was found", _findings(inputs, len(caveats))),
        "baseline": ("Table 1: the rows", _baseline(inputs, tables)),
        "coefficients": ("Coefficients", regression.blocks(inputs)),
        "methods": ("Methods, for a manuscript", methods.blocks(inputs)),
        "predictions": ("Predictions", predictions.blocks(inputs)),
        "sites": ("Sites and columns", provenance.sites(inputs)),
        "guarantees": ("Guarantees and assumptions", provenance.assumptions(inputs)),
        "warnings": ("Warnings", iter([Bullets(caveats) if caveats else Text("There were none.")])),
        "released": ("What each site released", provenance.releases(inputs)),
        "versions": ("Versions and hashes", provenance.versions(inputs, files)),
    }
    shown = {
        anchor: (title, body)
        for anchor, (title, blocks) in parts.items()
        if (body := to_html(blocks))
    }
    sections = [
        f'<section id="{anchor}">\n<h2>{title}</h2>\n{body}\n</section>'
        for anchor, (title, body) in shown.items()
    ]
    links = " ".join(
        f'<a href="#{anchor}">{title}</a>' for anchor, (title, _) in list(shown.items())[1:]
    )
    sections.insert(1, f'<nav aria-label="Contents">{links}</nav>')
    folder, study = package_files("fedquantile.views"), inputs.study
    return Template((folder / "page.html").read_text("utf-8")).substitute(
        title=escaped((study and study.name) or f"Study of {inputs.outcome or 'several sites'}"),
        subtitle=escaped(_subtitle(inputs)),
        sections="\n".join(sections),
        style=(folder / "page.css").read_text("utf-8"),
    )


def _subtitle(inputs: ReportInputs) -> str:
    parts = []
    if inputs.outcome:
        unit = inputs.study and inputs.study.outcome_unit
        name = (inputs.study and inputs.study.outcome_label) or inputs.outcome
        event = inputs.study and inputs.study.event
        name += f" ({unit})" * bool(unit) + f", with the event {event!r}" * bool(event)
        parts.append(f"Outcome: {name}")
    if sizes := {release.site: release.rows.used for release in inputs.releases}:
        rows = f"about {counted(sum(sizes.values()), 'row')} summarized"
        if exact := inputs.description:
            rows = counted(exact.groups[0].rows, "row")
        parts += [counted(len(sizes), "site"), rows]
    if inputs.predictors and inputs.run is None:
        parts.append(counted(len(inputs.predictors), "predictor"))
    return " · ".join(parts)


def _findings(inputs: ReportInputs, warnings: int) -> Iterator[Block]:
    yield from regression.findings(inputs)
    yield from predictions.findings(inputs)
    if inputs.model is None and not inputs.predictors:
        yield Text(
            "Combine them for coefficients, or personalize a site for predictions.",
            "These are the sites' summaries, and no results yet.",
        )
    if warnings:
        yield Text("See the list below.", f"{counted(warnings, 'warning')}.")
    if inputs.run is not None:
        yield Text(inputs.run.simulated, small=True)


def _baseline(inputs: ReportInputs, frames: dict[str, pd.DataFrame]) -> Iterator[Block]:
    if inputs.study is None:
        return
    if not (found := inputs.described):
        yield Text("For Table 1, give the summaries of all the model's sites to the report too.")
        return
    table, sites = frames["table1"], sum(bool(one.rows.used) for one in found)
    yield table_grid(table.iloc[:, : table.shape[1] - sites])
    yield Text(" ".join(table_notes(inputs.study, found, inputs.description)), small=True)
    if "survival" in frames:
        yield from times.survival(inputs.study, frames["survival"])
    if sites:
        yield Fold("Table 1 by site", [table_grid(table.iloc[:, [0, 1, *range(-sites, 0)]])])
    grid = flow_grid(frames["flow"])
    yield Fold(
        "The flow of rows, from read to analysed", [grid, Text(flow_note(found), small=True)]
    )
