"""Someone who knows every cell of the table but one, and tells its two values apart.

The attacker works out the exact figures under each value, and takes the one that is nearer to
the released figures, each counted by its precision.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from msgspec.structs import replace as replace_fields

from fedquantile.disclosure import codec
from fedquantile.disclosure.describing import description_of, moments_of
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.rules import coded_columns, count_people
from fedquantile.disclosure.screen import gaps_by_row
from fedquantile.disclosure.site import Site
from fedquantile.notes import recorded
from fedquantile.quantile.site_fit import coefficient_parts
from fedquantile.tables.rows import Rows
from fedquantile.tables.splits import at_most

_MOST_PEOPLE = 500  # a summary of more reveals less of each
_SUMMARIES, _CELLS = 16, 12
_UNTELLING = ("fit", "centiles", "covariance_rows", "effective_rows")


class LastCell(NamedTuple):
    share: float  # of the guesses that are right
    rows: int


def last_cell(rows: Rows, policy: Policy, seed: int) -> LastCell | None:
    """Over cells of the columns with levels or two values; None if there is no such cell."""
    # The attacker knows every other cell, so none is imputed.
    sampled = np.isin(rows.people, at_most(rows.n_people, seed, _MOST_PEOPLE))
    known = (gaps_by_row(rows.table) == 0) & sampled
    if count_people(known, rows.groups) < policy.min_rows:
        return None
    rows = rows.take(known)
    table, rng = rows.table, np.random.default_rng(seed)
    coded = [j for j, name in enumerate(table.names) if name in coded_columns(table)]
    if not (coded := [j for j in coded if np.ptp(table.values[j])]):
        return None
    drawn = [_figures(rows, policy, seed + n) for n in range(_SUMMARIES)]
    released = pd.DataFrame(drawn).dropna(axis=1)
    exact, right = _figures(rows, policy, None), []
    noise, variance = released - released.mean(), released.var()
    for j in rng.choice(coded, _CELLS):
        values, row = table.values[j].copy(), rng.integers(len(rows))
        values[row] = rng.choice(values[values != values[row]])
        other = replace(table, values=(*table.values[:j], values, *table.values[j + 1 :]))
        changed = _figures(replace(rows, table=other), policy, None)
        apart = (changed - exact).reindex(released.columns).fillna(0)
        # A figure that never varies is exact, unless it is only rounded.
        telling = (variance > 1e-20) | policy.allow_order_statistics
        weights = apart / (variance + (1e-9 * released.mean()) ** 2 + 1e-300) * telling
        right.append(np.mean(np.sign(apart @ weights / 2 - noise @ weights) + 1) / 2)
    return LastCell(float(np.mean(right)), len(rows))


def _figures(rows: Rows, policy: Policy, seed: int | None) -> pd.Series:
    """The counts and moments, which show a column's cell best. Without a seed they are exact."""
    with recorded():
        if seed is None:
            policy = replace_fields(policy, allow_order_statistics=True)
        site = Site(rows, site="draw", policy=policy, rehearsal=seed or 0)
        models = coefficient_parts(site)["models"]
        parts = {
            "moments": moments_of(site.data),
            "description": description_of(site.data),
            **{f"model {n}": m for n, m in models.items()},
        }
    return pd.Series(
        dict(numbers_in({name: codec.to_body(part) for name, part in parts.items()}, _UNTELLING)),
        dtype=float,
    )


def numbers_in(
    value: Any, without: Collection[str] = (), path: str = ""
) -> Iterator[tuple[str, float]]:
    """Each number in a message's body, by its path."""
    if isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if key not in without:
                yield from numbers_in(item, without, f"{path}/{key}")
    elif isinstance(value, int | float):
        yield path, value
