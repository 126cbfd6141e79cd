"""The command that drafts a study."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from fedquantile.cli import options as o
from fedquantile.cli.options import check_outputs, keep_copy


def init(
    data: o.Data,
    outcome: o.Outcome,
    output: o.Output = Path("study.toml"),
    exclude: o.Exclude = None,
    include: o.Include = None,
    knots: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="Suggest a spline's knots. Repeat, or list with commas."),
    ] = None,
    id: o.Id = None,
    weight: o.Weight = None,
    event: o.Event = None,
    event_observed: o.EventObserved = None,
    missing_code: o.MissingCodes = None,
    quantile: o.Quantiles = None,
    confidence_level: o.Levels = None,
    task: o.Task = None,
    policy: o.Policy = "default",
    mapping: o.Mapping = None,
    reading: Any = o.reading,
) -> None:
    """Draft the study that all sites share, from one site's table."""
    from fedquantile.cli.drafting import draft, read_for_draft, show_draft
    from fedquantile.cli.terminal import say
    from fedquantile.files import write_atomic
    from fedquantile.study.study import study_file

    check_outputs([output], [data, mapping, o.policy_file(policy)])
    options = o.read_options(reading, mapping)
    drafted = draft(
        read_for_draft(data, [outcome], options, chosen=bool(include or exclude)),
        outcome=outcome,
        exclude=exclude,
        include=include,
        knots=knots,
        id=id,
        weight=weight,
        event=event,
        event_observed=event_observed or (),
        missing_codes=missing_code or (),
        quantile=quantile,
        confidence_level=confidence_level,
        task=task,
        policy=policy,
    )
    content = study_file(drafted.study, drafted.left_out, drafted.advice)
    show_draft(drafted)
    if copy := keep_copy(output, content):
        say(f"The earlier {output} is kept as {copy}.")
    write_atomic(output, content)
    say(f"Wrote {output}. Add the units, and other sites' columns and levels, before sharing it.")
