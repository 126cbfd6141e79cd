"""From cells as typed to a frame of numbers and levels."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from fedquantile.schema.study import Column, Study
from fedquantile.workflow.tables.levels import column_levels
from fedquantile.workflow.tables.numbers import column_numbers
from fedquantile.workflow.tables.raw import Progress, RawTable


def study_names(study: Study) -> list[str]:
    """Every column name that a table of this study may have."""
    return [column.name for column in _columns(study)] + ([study.id] if study.id else [])


def typed_frame(
    raw: RawTable,
    study: Study | Sequence[Column],
    *,
    numeric: Iterable[str] = (),
    text: Iterable[str] = (),
    progress: Progress | None = None,
) -> pd.DataFrame:
    """The study's outcome, weight, id and columns, under the study's names; or just these columns.

    Those that the table lacks are left out, whereas the further `numeric` and `text` columns must
    be there. Numbers are floats; text is categorical, in the study's spelling where it is listed.
    """
    columns = _columns(study) if isinstance(study, Study) else list(study)
    plan: dict[str, tuple[int | None, Sequence[str] | None]] = {
        column.name: (raw.find(column.name), column.levels or None) for column in columns
    }
    if isinstance(study, Study) and study.id:
        plan[study.id] = raw.find(study.id), ()
    for names, levels in ((numeric, None), (text, ())):
        for name in names:
            required = raw.require(name)
            plan.setdefault(name, (required, levels))
    values: dict[str, Any] = {}
    for done, (name, (position, listed)) in enumerate(plan.items(), start=1):
        if position is not None and listed is None:
            values[name] = column_numbers(raw, position)
        elif position is not None and listed is not None:
            values[name] = column_levels(raw, position, listed)
        if progress is not None:
            progress(f"Checking {raw.source}", done / len(plan))
    return pd.DataFrame(values, index=pd.RangeIndex(raw.n_rows), copy=False)


def _columns(study: Study) -> list[Column]:
    outcome = Column(study.outcome, "categorical" if study.classes else "numeric", study.classes)
    return [outcome, *study.columns, *([Column(study.weight)] if study.weight else [])]
