"""What a draft cannot know from the cells, and says: whose rows repeat, and doubtful numbers."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.data.meaning.codes import USUAL_CODES, warn_of_codes
from fedquantile.data.meaning.identifiers import (
    clusters_the_outcome,
    may_be_people,
    named_as,
    repeats,
    warn_of_repeated_people,
)
from fedquantile.data.meaning.quantities import doubt_of
from fedquantile.data.names import is_code
from fedquantile.data.reading.levels import column_levels
from fedquantile.data.reading.numbers import is_number, looks_numeric
from fedquantile.data.reading.raw import RawTable
from fedquantile.data.study import Column, Study
from fedquantile.errors import DataWarning, quoted
from fedquantile.notes import warn

_NO_ID = re.compile(r"^-?\d*[.,]\d*[1-9]|^\d{1,4}[-/.]\d\d?[-/.]\d")  # a fraction or a date


def repeating_id(raw: RawTable, positions: Iterable[int], site: int | None) -> int | None:
    """The column among `positions` which shows that some people have several rows."""
    sites = np.zeros(raw.n_rows) if site is None else column_levels(raw, site).codes
    found = {}
    for position in positions:
        name = raw.name(position)
        if not name or raw.positions(name) != [position]:
            continue
        if not may_be_people(name, [cell.strip() for cell in raw.columns[position].head()]):
            continue
        ids = pd.Series(column_levels(raw, position))
        # Sites often number their own people from 1.
        if not repeats(name, ids) or not pd.DataFrame([sites, ids.cat.codes]).T.duplicated().any():
            continue
        if ids.hasnans:
            warn_of_repeated_people(ids.to_frame(name))
        else:
            found[position] = named_as(name) == "person", ids.nunique()
    if not found:
        return None
    best = max(found, key=found.__getitem__)
    warn(
        DataWarning,
        f"Column {raw.name(best)!r} has {found[best][1]:,} values in {raw.n_rows:,} rows, so it is "
        "the study's id: rows with one value stay together, and every site's table needs it. If "
        "it does not say whose row it is, exclude it.",
    )
    return best


def warn_of_clusters(raw: RawTable, positions: Iterable[int], outcome: Any) -> None:
    """For a draft with no id: name the columns of whole numbers or text that behave like one."""
    if isinstance(outcome, pd.Categorical):
        outcome = np.where(outcome.codes < 0, np.nan, outcome.codes)
    found = []
    for position in positions:
        cells = raw.columns[position]
        first = {cell.strip() for cell in cells.head()}
        if len(first) < 30 or any(_NO_ID.search(cell) for cell in first):
            continue
        numbers = looks_numeric(cells)
        if np.isinf(numbers).any():
            codes = column_levels(raw, position).codes.astype(np.int64)
        else:
            codes = pd.factorize(numbers, sort=True)[0]
        if raw.name(position) and clusters_the_outcome(codes, outcome):
            found.append(raw.name(position))
    if found:
        warn(
            DataWarning,
            f"Rows with the same value of {quoted(found)} have very similar outcomes, but each "
            "counts as another person, which makes intervals and standard errors too small. If "
            "such a column says whose row it is, give it as --id.",
        )


def advice_on(study: Study, values: Mapping[str, Any]) -> dict[str, list[str]]:
    """Warn of what the columns may be instead, and return the comments for the study file."""
    advice: dict[str, list[str]] = defaultdict(list)
    doubted = defaultdict(list)
    for column in (study.outcome_column, *study.columns):
        outcome = column.name == study.outcome
        if column.levels:
            codes = _coded_levels(column)
        else:
            codes = warn_of_codes(column, values[column.name], outcome=outcome)
        if codes:
            line = f"{'outcome_' * outcome}missing_codes = [{codes}]"
            advice[column.name] += ["If this stands for a missing value, add:", line]
        if outcome or column.levels:
            continue
        if doubt := doubt_of(column.name, values[column.name]):
            comment = f"These may be {doubt.what}. If so, {doubt.remedy}."
            advice[column.name] += [comment, *doubt.lines]
            doubted[doubt.what].append((column.name, doubt))
    for what, columns in doubted.items():
        name, doubt = columns[0]
        lines = f" For {name!r}: {'; '.join(doubt.lines)}" if doubt.lines else ""
        warn(
            DataWarning,
            f"The numbers in {quoted((name for name, _ in columns), 20)} are taken as quantities, "
            f"but may be {what}. If so, change the study file: {doubt.remedy}.{lines}",
        )
    return dict(advice)


def _coded_levels(column: Column) -> str:
    """A lone number such as -999 among words."""
    numbers = [level for level in column.levels if is_number(level)]
    if len(numbers) != 1 or not is_code(numbers[0], USUAL_CODES):
        return ""
    warn(
        DataWarning,
        f"Column {column.name!r} has the level {numbers[0]!r}, which looks like a code for a "
        f"missing value. If it is, move it from the levels to missing_codes = [{numbers[0]}].",
    )
    return numbers[0]
