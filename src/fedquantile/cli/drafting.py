"""From the options of `init` and `run` to a draft of the study."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fedquantile.cli.options import TaskName, probabilities
from fedquantile.cli.terminal import say
from fedquantile.errors import InputError, quoted
from fedquantile.steps.draft.advice import NONE
from fedquantile.steps.draft.study import Draft, draft_study, require_draftable
from fedquantile.study.column import subgroup_text
from fedquantile.study.names import level_text
from fedquantile.tables.readers.cells import RawTable, ReadOptions
from fedquantile.tables.readers.files import read_table


def read_for_draft(
    data: Path, expect: list[str], options: ReadOptions, *, chosen: bool
) -> RawTable:
    """Unless some columns are `chosen`, one of too many is refused before its rows are read."""

    def check(header: Sequence[str]) -> None:
        require_draftable(0 if chosen else len(header), str(data))

    return read_table(data, expect=expect, options=options, check_header=check)


def draft(
    raw: RawTable,
    *,
    exclude: Sequence[str] | None,
    include: Sequence[str] | None,
    quantile: list[str] | None,
    confidence_level: list[str] | None,
    task: TaskName | None,
    id: str | None,
    event: str | None,
    knots: Sequence[str] | None = None,
    **roles: Any,
) -> Draft:
    """`roles` are the other arguments of `draft_study`."""
    result = draft_study(
        raw,
        exclude=_listed(raw, exclude),
        include=_listed(raw, include),
        knots=_listed(raw, knots),
        quantiles=probabilities(quantile, "--quantile"),
        confidence_levels=probabilities(confidence_level, "--confidence-level"),
        id=False if id == NONE else id,
        event=False if event == NONE else event,
        task=task.value if task else None,
        **roles,
    )
    if quantile and result.study.task == "classification":
        raise InputError("A classification has no quantiles. Omit --quantile, or give --task.")
    return result


def _listed(raw: RawTable, values: Sequence[str] | None) -> list[str]:
    # A column's own name may hold a comma.
    lists = ([value] if raw.positions(value) else value.split(",") for value in values or ())
    return [name for names in lists for name in names]


def show_draft(result: Draft) -> None:
    study = result.study
    kind = f"classes {quoted(study.classes, 12)}" if study.classes else "regression"
    say(f"Outcome {study.outcome!r} ({kind}), on {quoted((c.name for c in study.columns), 30)}.")
    if study.event:
        quantiles = ", ".join(f"{quantile:g}" for quantile in study.quantiles)
        say(
            f"It is a time, censored unless {study.event!r} shows an event. Quantiles: {quantiles}."
        )
    if study.id:
        say(
            f"Rows with one value of {study.id!r} belong together, so every site's table needs it. "
            f"If they do not, give --id {NONE}."
        )
    for column in (column for column in study.columns if column.only_if):
        say(
            f"{column.name!r} is asked only where {subgroup_text(column.only_if, study.columns)}. "
            f"Elsewhere an empty cell counts as {level_text(column.otherwise)}."
        )
    by_reason: dict[str, list[str]] = {}
    for name, reason in result.left_out.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        say(f"Left out {quoted(names)}: {reason}")
    if result.advice:
        say(f"The study file has comments on {quoted(result.advice)}.")
    for spline in result.splines:
        say(f"For a model's formula: {spline}")
