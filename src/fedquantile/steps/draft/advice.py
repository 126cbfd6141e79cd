"""What a draft cannot know from the cells: whose rows repeat, codes, and doubtful numbers."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from msgspec.structs import replace

from fedquantile.arrays import Ints
from fedquantile.errors import InputError
from fedquantile.study.column import Column, with_codes
from fedquantile.study.names import MissingCode, is_code, level_text
from fedquantile.study.study import Study
from fedquantile.tables.checks.cells import USUAL_CODES, doubt_of, unexplained_codes
from fedquantile.tables.checks.identifiers import (
    FEW_VALUES,
    clusters_the_outcome,
    may_be_people,
    name_words,
    named_as,
    repeats,
)
from fedquantile.tables.numbers import is_number, looks_numeric
from fedquantile.tables.readers.cells import RawTable
from fedquantile.tables.table import without_codes
from fedquantile.tables.typing import column_levels

NONE = "false"  # as an option's value: there is no id, no event or no missing code
_NO_ID = re.compile(r"^-?\d*[.,]\d*[1-9]|^\d{1,4}[-/.]\d\d?[-/.]\d")  # a fraction or a date
_SITE = re.compile(r"hosp|site|cent(re|er)|clinic")


def found_id(
    raw: RawTable, positions: Sequence[int], sites: Ints, outcome: Any, min_rows: int
) -> int | None:
    """The column among `positions` which shows that rows belong together. `sites` are codes."""
    named = [j for j in positions if raw.name(j) and raw.positions(raw.name(j)) == [j]]
    position = _repeating_id(raw, named, sites)
    if position is None and (position := _clustering(raw, named, sites, outcome)) is None:
        return None
    name, ids = raw.name(position), pd.Series(column_levels(raw, position))
    most = ids.groupby(sites).nunique().max()
    if ids.hasnans or most < min_rows:
        fault = (
            f"{ids.isna().sum():,} of its cells are empty. If it does, fill them."
            if ids.hasnans
            else f"no site has more than {most} of its values, and the policy needs {min_rows} "
            f"people. If it does, give --id {_typed(name)}, and a policy with a lower min_rows."
        )
        raise InputError(
            f"{raw.source}: column {name!r} seems to say whose row it is, but {fault} If each row "
            f"is another person, give --id {NONE}."
        )
    return position


def _repeating_id(raw: RawTable, positions: Iterable[int], sites: Ints) -> int | None:
    """An identifier of people, by its name or cells, in which some have several rows."""
    found = {}
    for position in positions:
        name = raw.name(position)
        if not may_be_people(name, [cell.strip() for cell in raw.columns[position].head()]):
            continue
        ids = pd.Series(column_levels(raw, position))
        # Sites often number their own people from 1.
        pairs = pd.DataFrame({"site": sites, "id": ids}).dropna()
        if repeats(name, ids) and pairs.duplicated().any():
            found[position] = named_as(name) == "person", ids.nunique()
    return max(found, key=found.__getitem__, default=None)


def _clustering(raw: RawTable, positions: Iterable[int], sites: Ints, outcome: Any) -> int | None:
    """A column of whole numbers or text whose rows have very similar outcomes within a site."""
    if isinstance(outcome, pd.Categorical):
        outcome = np.where(outcome.codes < 0, np.nan, outcome.codes)
    found = {}
    for position in positions:
        name, cells = raw.name(position), raw.columns[position]
        first = {cell.strip() for cell in cells.head()}
        # In a table of several hospitals, each will be a site with an intercept of its own.
        if len(first) < 30 or any(map(_NO_ID.search, first)) or _SITE.search(name_words(name)):
            continue
        numbers = looks_numeric(cells)
        if np.isinf(numbers).any():
            codes = column_levels(raw, position).codes.astype(np.int64)
        else:
            codes = pd.factorize(numbers, sort=True)[0]
        # No person has so many of the rows as a usual value of a quantity, such as 0, has.
        if codes.min() < 0 or np.bincount(codes).max() > 0.1 * len(codes):
            continue
        ranks = pd.Series(outcome).groupby(sites).rank(pct=True).to_numpy()
        within = sites.astype(np.int64) * (codes.max() + 1) + codes
        # The square of an outcome also has the same value wherever the outcome has.
        if (
            clusters_the_outcome(within, ranks)
            and abs(pd.Series(ranks).corr(pd.Series(codes))) < 0.9
        ):
            found[position] = named_as(name) is not None, -codes.max()
    return max(found, key=found.__getitem__, default=None)


def given_codes(raw: RawTable, options: Iterable[str]) -> dict[str, list[str]]:
    """The values of `--missing-code`, by the column's name, with "" for all columns."""
    codes: dict[str, list[str]] = defaultdict(list)
    for option in options:
        name, _, listed = option.rpartition("=")
        codes[name and raw.name(raw.require(name))] += listed.split(",")
    return dict(codes)


def with_settled_codes(
    columns: Iterable[Column], values: Mapping[str, Any], given: Mapping[str, list[str]]
) -> list[Column]:
    """The columns with their `given` codes, or a range that admits those which are true values.

    A likely code that is neither is refused.
    """
    settled, open_codes = [], {}
    for column in columns:
        own = given.get(column.name, [])
        column = with_codes(column, listed_codes(own))
        numbers = np.zeros(0) if column.levels else values[column.name]
        numbers = without_codes(numbers, column.missing_codes)
        found = unexplained_codes(column, numbers)
        if found and NONE in (*given.get("", ()), *own):
            # So wide that it tells no row's value, and refuses no other site's.
            end = 10.0 ** math.ceil(math.log10(np.nanmax(np.abs(numbers))) + 2)
            ends = -end if found[0] <= 0 else -math.inf, end if found[-1] > 0 else math.inf
            column = replace(column, range=ends)
        elif found:
            open_codes[column.name] = ",".join(map(level_text, found))
        settled.append(column)
    if open_codes:
        found_in = "; ".join(f"{codes} in {name!r}" for name, codes in open_codes.items())
        options = (f"--missing-code {_typed(f'{n}={codes}')}" for n, codes in open_codes.items())
        raise InputError(
            f"Some numbers look like codes for a missing value: {found_in}. If they are, give "
            f"{' '.join(options)}. For true values, put {NONE} in place of the numbers."
        )
    return settled


def listed_codes(listed: Iterable[str]) -> tuple[MissingCode, ...]:
    """The codes that `--missing-code` lists, as a study has them."""
    return Column("", missing_codes=tuple(code for code in listed if code != NONE)).missing_codes


def _typed(argument: str) -> str:
    """As any shell takes it."""
    return argument if re.fullmatch(r"[\w.,=-]+", argument) else f'"{argument}"'


def advice_on(study: Study, values: Mapping[str, Any]) -> dict[str, list[str]]:
    """What the columns may be instead, as comments for the study file."""
    advice: dict[str, list[str]] = defaultdict(list)
    if not study.classes and pd.Series(values[study.outcome]).nunique() <= FEW_VALUES:
        advice[study.outcome] += ["If its few values are classes, give --task classification."]
    for column in (study.outcome_column, *study.columns):
        outcome = column.name == study.outcome
        numbers = [level for level in column.levels if is_number(level)]
        if len(numbers) == 1 and is_code(numbers[0], USUAL_CODES):
            line = f"{'outcome_' * outcome}missing_codes = [{numbers[0]}]"
            advice[column.name] += [f"If {numbers[0]} means missing, take it out and add:", line]
        if outcome or column.levels:
            continue
        if doubt := doubt_of(column.name, values[column.name]):
            comment = f"These may be {doubt.what}. If so, {doubt.remedy}."
            advice[column.name] += [comment, *doubt.lines]
    return dict(advice)
