"""Whether a site's rows keep to the study."""

import difflib
from collections.abc import Sequence

import numpy as np
import pandas as pd

from fedquantile.arrays import Ints
from fedquantile.errors import DataWarning, InputError
from fedquantile.notes import warn
from fedquantile.study.names import column_key
from fedquantile.study.study import Study
from fedquantile.study.toml import condition_text, toml_value
from fedquantile.tables.checks.cells import answering_groups
from fedquantile.tables.checks.identifiers import FEW_VALUES, named_as
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import Table
from fedquantile.wording import counted

FEWEST_IN_LEVEL = 3  # rows, from which a study must list it


def check_against_study(rows: Rows, study: Study, site: str) -> None:
    """Refuse unlisted levels and outcomes out of bounds, and warn of misspelt columns.

    An unlisted level of a row or two is most likely a slip, so it only warns.
    """
    table, outcome, classes = rows.table, rows.y, rows.classes
    if not table.columns:
        raise InputError(f"Site {site!r} holds none of the study's columns. Check their names.")
    listed = {column.name: column.levels for column in study.columns}
    for column, codes in zip(table.columns, table.values, strict=True):
        if column.levels:
            where = f"Site {site!r}: column {column.name!r}"
            _check_listed(codes, column.levels, listed[column.name], where, "levels")
    if study.task == "classification":
        where = f"Site {site!r}: the outcome {study.outcome!r}"
        _check_listed(outcome, classes, study.classes, where, "classes")
    elif outside := np.count_nonzero((outcome < study.bounds[0]) | (outcome > study.bounds[1])):
        raise InputError(
            f"Site {site!r}: {outside} values of {study.outcome!r} are outside the study's bounds "
            f"{list(study.bounds)}. Correct or empty them."
        )
    _warn_of_misspellings(table, site, study)


def refuse_gaps_by_design(rows: Rows, *, allow_unasked: bool) -> None:
    """Refuse a column that is empty just for the censored times, or for some values of another.

    Imputing it would invent cigarettes for non-smokers, and dropping it would change the question.
    """
    table = rows.table
    gaps = {
        name: empty for j, name in enumerate(table.names) if (empty := table.empty_cells(j)).any()
    }
    events = None if rows.event is None else np.where(rows.has_outcome, rows.event, -1)
    for name, empty in gaps.items():
        if events is not None and answering_groups(empty, events) is not None:
            raise InputError(
                f"Column {name!r} is empty just when the time is censored, or just when it is "
                "not, so it is known only afterwards. Leave it out."
            )
    gaps = {c.name: gaps[c.name] for c in table.columns if c.name in gaps and not c.only_if}
    if allow_unasked or not gaps:
        return
    for other, values in zip(table.columns, table.values, strict=True):
        if not other.levels and len(pd.unique(values[:200])) > FEW_VALUES:
            continue
        codes, distinct = (values, other.levels) if other.levels else pd.factorize(values)
        if len(distinct) > FEW_VALUES or named_as(other.name) == "place":
            continue
        for name, empty in gaps.items():
            if name == other.name or (asked := answering_groups(empty, codes)) is None:
                continue
            # A few odd values of a quantity, which are empty elsewhere too, are no such design.
            odd = not other.levels and len(distinct) > 2 and np.isin(codes, asked).mean() > 0.95
            if not odd and _is_used_across(rows.study, name, other.name):
                listed = [distinct[j] if other.levels else distinct[j].item() for j in asked]
                listed = listed if other.levels else sorted({min(listed), max(listed)})
                raise InputError(
                    f"Column {name!r} is empty in all rows with some values of {other.name!r}, as "
                    "if those people were not asked. If so, fill in what that stands for, or give "
                    f"the column {condition_text('only_if', {other.name: listed})} and a value "
                    "such as otherwise = 0 in the study. If not, leave one of the two columns out."
                )


def _is_used_across(study: Study | None, name: str, other: str) -> bool:
    """Whether some model uses the column `name` in rows with any value of `other`."""
    plan = study.plan if study else ()
    return not plan or any(other not in one.where and name in one.formula.columns for one in plan)


def _check_listed(
    codes: Ints, found: Sequence[str], listed: Sequence[str], where: str, key: str
) -> None:
    counts = np.bincount(codes[codes >= 0], minlength=len(found))
    unlisted = {lv: int(n) for lv, n in zip(found, counts, strict=True) if lv not in listed}
    if not unlisted:
        return
    shown = sorted(unlisted, key=lambda level: -unlisted[level])[:8]
    sizes = (f"{level!r} ({counted(unlisted[level], 'row')})" for level in shown)
    text = (
        f"{where} has {', '.join(sizes)}"
        f"{' and more' if len(unlisted) > len(shown) else ''}, which the study does not list."
    )
    line = f"{key} = {toml_value([*listed, *shown])}"
    if max(unlisted.values()) >= FEWEST_IN_LEVEL:
        raise InputError(
            f"{text} Correct the cells, or map them in the site's mapping. If they are new {key}, "
            f"the other sites' summaries stay valid when the study's line reads: {line}"
        )
    warn(
        DataWarning, f"{text} Those rows are in no sealed total. Correct them, or list them: {line}"
    )


def _warn_of_misspellings(table: Table, site: str, study: Study) -> None:
    given = {column_key(name): name for name in table.given}
    unused = given.keys() - set(map(column_key, study.names))
    for column in study.columns:
        key = column_key(column.name)
        if key not in given and (near := difflib.get_close_matches(key, unused, 1, cutoff=0.85)):
            warn(
                DataWarning,
                f"Site {site!r} has no column {column.name!r}, so it counts as not held. "
                f"If {given[near[0]]!r} is meant, rename it, or name it in the site's mapping.",
            )
