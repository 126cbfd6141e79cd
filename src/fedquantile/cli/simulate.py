"""The commands that do the whole job on one machine: `demo` and `run`."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from fedquantile.cli import options as o
from fedquantile.cli.options import check_folder
from fedquantile.errors import InputError

if TYPE_CHECKING:
    from fedquantile.steps.run import RunPlan, RunResult, Writers

Folder = Annotated[Path, Option("--output", "-o", help="The folder to write.")]


def demo(output: Folder = Path("fedquantile-demo"), n_jobs: o.Jobs = None) -> None:
    """Do the whole job on real wage data, with nine US regions as sites."""
    from fedquantile.cli.results import show_demo
    from fedquantile.steps.demo import demo_plan
    from fedquantile.tables.writing import write_frame

    check_folder(output, [], [])
    plan, table = demo_plan(n_jobs)
    more = {"wages.csv": partial(write_frame, frame=table)}
    # Nobody can act on the demo's warnings, so it counts them, and the report lists them.
    _carry_out(plan, output, more, [], show_demo, warn=False)


def run(
    data: o.Data,
    outcome: o.Outcome,
    site_column: Annotated[str, Option(metavar="COLUMN", help="It names each row's site.")],
    output: Folder,
    exclude: o.Exclude = None,
    include: o.Include = None,
    id: o.Id = None,
    weight: o.Weight = None,
    event: o.Event = None,
    event_observed: o.EventObserved = None,
    missing_code: o.MissingCodes = None,
    quantile: o.Quantiles = None,
    confidence_level: o.Levels = None,
    task: o.Task = None,
    predictions: o.Predictions = None,
    policy: o.Policy = "default",
    units_agree: Annotated[
        bool, Option("--units-agree", help="Any difference in size between sites is real.")
    ] = False,
    random_effects: o.RandomEffects = False,
    conditional_independence: o.Independence = False,
    covariance: o.Covariance = None,
    seed: o.Seed = 0,
    n_jobs: o.Jobs = None,
    mapping: o.Mapping = None,
    reading: Any = o.reading,
) -> None:
    """Do the whole job on one table, whose sites are simulated."""
    from fedquantile.cli.drafting import draft, read_for_draft, show_draft
    from fedquantile.cli.results import show_run
    from fedquantile.disclosure.policy import as_policy
    from fedquantile.steps.reading import prediction_names, sites_of
    from fedquantile.steps.run import FIXED_NAMES, RunPlan
    from fedquantile.tables.rows import table_rows

    check_folder(output, FIXED_NAMES, [data, covariance, mapping, o.policy_file(policy)])
    rules = as_policy(policy)
    model = o.model_settings(random_effects, conditional_independence, covariance)
    options = o.read_options(reading, mapping)
    raw = read_for_draft(data, [outcome, site_column], options, chosen=bool(include or exclude))
    drafted = draft(
        raw,
        outcome=outcome,
        exclude=[*(exclude or ()), *prediction_names(raw, predictions, outcome)],
        include=include,
        id=id,
        weight=weight,
        event=event,
        event_observed=event_observed or (),
        missing_codes=missing_code or (),
        quantile=quantile,
        confidence_level=confidence_level,
        task=task,
        units_agree=units_agree,
        policy=rules,
        site_column=site_column,
    )
    if model and drafted.study.task == "classification":
        raise InputError("A classification has no coefficients. Omit the options for them.")
    show_draft(drafted)
    plan = RunPlan(
        study=drafted.study,
        left_out=drafted.left_out,
        advice=drafted.advice,
        rows=table_rows(
            raw,
            drafted.study,
            predictions,
            sites=raw.columns[raw.require(site_column)].factorize()[0],
        ),
        sites=sites_of(raw, site_column),
        policy=rules,
        model=model,
        seed=seed,
        n_jobs=n_jobs,
    )
    _carry_out(plan, output, {}, [data], show_run)


def _carry_out(
    plan: "RunPlan",
    folder: Path,
    more: "Writers",
    inputs: list[Path],
    show_result: Callable[["RunResult"], None],
    *,
    warn: bool = True,
) -> None:
    from fedquantile.cli.terminal import progress_bar, say
    from fedquantile.notes import recorded
    from fedquantile.steps.run import run_study, run_writers, write_folder
    from fedquantile.views.page import write_report

    with progress_bar() as advance:
        with nullcontext() if warn else recorded():
            result = run_study(plan, lambda what, done: advance(what, 0.85 * done))
        advance("Writing the report", 0.85)
        writers = {**run_writers(result, plan.sites), **more}

        def report(aside: Path) -> None:
            files = [*inputs, *(aside / name for name in writers)]
            write_report(aside / "report.html", run=result, files=files)

        write_folder(folder, writers, report)
    show_result(result)
    say()
    if warn and result.site_notes:
        say("The report says which rows and cells each site left out or imputed, and why.")
    say(f"Written to {folder}. Start with {folder / 'report.html'}.")
