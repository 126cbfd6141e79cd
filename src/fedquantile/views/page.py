"""One self-contained HTML page on a study."""

from collections.abc import Iterator, Sequence
from importlib.resources import files as package_files
from pathlib import Path

import jinja2
import pandas as pd
from markupsafe import Markup

from fedquantile.conformal.restore import Personalized
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import InputError, printable
from fedquantile.files import FilePath, all_or_nothing, write_atomic
from fedquantile.quantile.federated import FederatedQuantileRegressor
from fedquantile.steps.effects import joint_tests
from fedquantile.steps.run import RunResult
from fedquantile.tables.writing import write_frame
from fedquantile.views import baseline, methods, predictions, provenance, regression
from fedquantile.views.blocks import Block, Bullets, Section, Text, counted
from fedquantile.views.material import Material

_TABLES = ("table1", "flow", "exposure", "coefficients", "joint-tests")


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
    material = Material(model, predictors, summaries, run, refused)
    tables, folder = baseline.tables(material) | _result_tables(material), tables_folder(path)
    page = _html(material, tables, files)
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


def _result_tables(material: Material) -> dict[str, pd.DataFrame]:
    if material.model is None or not material.states:
        return {}
    tests = pd.concat(
        {state.name: joint_tests(state) for state in material.states}, names=["model"]
    )
    tables = {
        "coefficients": material.model.coef_table(),
        "exposure": material.effects,
        "joint-tests": tests.reset_index("model", drop=not material.model.models_),
    }
    return {name: table for name, table in tables.items() if len(table)}


def _html(material: Material, tables: dict[str, pd.DataFrame], files: Sequence[FilePath]) -> str:
    caveats = provenance.warnings_of(material)
    parts = {
        "found": ("What was found", _findings(material, len(caveats))),
        "baseline": ("Table 1: the rows", baseline.blocks(material, tables)),
        "coefficients": ("Coefficients", regression.blocks(material)),
        "methods": ("Methods, for a manuscript", methods.blocks(material)),
        "predictions": ("Predictions", predictions.blocks(material)),
        "sites": ("Sites and columns", provenance.sites(material)),
        "guarantees": ("Guarantees and assumptions", provenance.assumptions(material)),
        "warnings": ("Warnings", iter([Bullets(caveats) if caveats else Text("There were none.")])),
        "released": ("What each site released", provenance.releases(material)),
        "versions": ("Versions and hashes", provenance.versions(material, files)),
    }
    sections = [Section(anchor, title, list(blocks)) for anchor, (title, blocks) in parts.items()]
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(value),
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    folder, study = package_files("fedquantile.views"), material.study
    return environment.from_string((folder / "page.html").read_text("utf-8")).render(
        title=(study and study.name) or f"Study of {material.outcome or 'several sites'}",
        subtitle=_subtitle(material),
        sections=[section for section in sections if section.blocks],
        style=Markup((folder / "page.css").read_text("utf-8")),
    )


def _subtitle(material: Material) -> str:
    parts = []
    if material.outcome:
        unit = material.study and material.study.outcome_unit
        name = (material.study and material.study.outcome_label) or material.outcome
        event = material.study and material.study.event
        name += f" ({unit})" * bool(unit) + f", the time to {event!r}" * bool(event)
        parts.append(f"Outcome: {name}")
    if sizes := {release.site: release.rows.used for release in material.releases}:
        parts += [counted(len(sizes), "site"), f"{counted(sum(sizes.values()), 'row')} summarized"]
    if material.predictors and material.run is None:
        parts.append(counted(len(material.predictors), "predictor"))
    return " · ".join(parts)


def _findings(material: Material, warnings: int) -> Iterator[Block]:
    yield from regression.findings(material)
    yield from predictions.findings(material)
    if material.model is None and not material.predictors:
        yield Text(
            "Combine them for coefficients, or personalize a site for predictions.",
            "These are the sites' summaries, and no results yet.",
        )
    if warnings:
        yield Text("See the list below.", f"{counted(warnings, 'warning')}.")
    if material.run is not None:
        yield Text(material.run.simulated, small=True)
