"""From the options of `init` and `run` to a draft of the study."""

from collections.abc import Sequence
from typing import Any

from fedquantile.cli.options import TaskName, probabilities
from fedquantile.cli.terminal import say
from fedquantile.data.reading.raw import RawTable
from fedquantile.errors import InputError, quoted
from fedquantile.workflow.draft import Draft, draft_study


def draft(
    raw: RawTable,
    *,
    exclude: Sequence[str] | None,
    quantile: list[str] | None,
    confidence_level: list[str] | None,
    task: TaskName | None,
    **roles: Any,
) -> Draft:
    """`roles` are the other arguments of `draft_study`."""
    # A column's own name may hold a comma.
    lists = [[name] if raw.positions(name) else name.split(",") for name in exclude or ()]
    result = draft_study(
        raw,
        exclude=[name for names in lists for name in names],
        quantiles=probabilities(quantile, "--quantile"),
        confidence_levels=probabilities(confidence_level, "--confidence-level"),
        task=task.value if task else None,
        **roles,
    )
    if quantile and result.study.task == "classification":
        raise InputError("A classification has no quantiles. Omit --quantile, or give --task.")
    return result


def show_draft(result: Draft) -> None:
    study = result.study
    kind = f"classes {quoted(study.classes, 12)}" if study.classes else "regression"
    say(f"Outcome {study.outcome!r} ({kind}), on {quoted((c.name for c in study.columns), 30)}.")
    by_reason: dict[str, list[str]] = {}
    for name, reason in result.left_out.items():
        by_reason.setdefault(reason, []).append(name)
    for reason, names in by_reason.items():
        say(f"Left out {quoted(names)}: {reason}")
