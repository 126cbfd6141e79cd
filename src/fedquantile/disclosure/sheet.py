"""What a summary holds and reveals, for the data steward who must approve it.

Every line is computed from the file, so it also judges one that other software wrote or edited.
"""

from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from msgspec import UNSET

from fedquantile.arrays import Floats
from fedquantile.disclosure.message import Item
from fedquantile.disclosure.messages.moments import Moments
from fedquantile.disclosure.messages.summary import Summary, contents
from fedquantile.disclosure.policy import Policy, parameter_budget
from fedquantile.study.column import Column
from fedquantile.tables.design import Design

NOT_PRIVATE = (
    "This is not differential privacy: no noise is added, and the rules only limit what one "
    "file shows."
)
THROUGH_ROWS = (
    "passes through rows: an exact quantile regression lies on as many rows as it has "
    "coefficients, and whoever knows those people's columns can read off their outcomes."
)


class Check(NamedTuple):
    """One rule of the policy, and how the summary stands against it."""

    rule: str
    found: str
    verdict: str  # "pass" or "FAIL"; "off" or "ALLOWED" where the policy does not ask for it


def rules(summary: Summary) -> list[Check]:
    """Each rule, of the policy under which `summary` was written, that a file can show."""
    policy, counts, items = summary.policy, summary.rows, contents(summary)
    people, cell = counts.units, policy.min_cell
    one, several = ("row", "rows") if people == counts.used else ("person", "people")
    models = summary.models.values()
    has_cells = any(model.formula for model in models)
    parameters, among = max(
        [(max((item.parameters or 0 for item in items), default=0), people)]
        + [(len(model.quantile.terms) + 1, model.rows.units) for model in models],
        key=lambda pair: pair[0] / pair[1],
    )
    fewest = min([people, *(model.rows.units for model in models)])
    levels, cells = _counts_in_moments(summary.columns, summary.moments, counts.used)
    for model in models:
        if model.terms == summary.columns and model.rows.used == counts.used:
            continue
        own = _counts_in_moments(model.terms, model.moments, model.rows.used)
        levels += [*own[0], model.moments.smallest_cell, model.smallest_cell or model.rows.units]
        cells += own[1]
    level = min([summary.moments.smallest_cell, *levels])
    left_out = [counts.no_outcome, counts.zero_weight, counts.incomplete, counts.rare]
    left_out.append(counts.imputed or 0)
    least = min(filter(None, left_out), default=None)
    described = min(summary.description.counts()) if summary.description else None
    small = sum(count < cell for count in cells)
    return [
        Check(
            f"at least {policy.min_rows} {several}",
            f"{fewest}",
            _verdict(fewest >= policy.min_rows),
        ),
        Check(
            f"at most {policy.max_parameters_per_row:g} parameters a {one} in any model",
            f"{parameters / among:.3f}",
            _verdict(parameters <= parameter_budget(policy, among)),
        ),
        Check(
            f"no level{', cell' * has_cells} or class of fewer than {cell} {several}",
            f"smallest level {level}",
            _verdict(level >= cell),
        ),
        Check(
            f"no count of fewer than {cell} rows left out or imputed",
            "none given" if least is None else f"smallest count {least}",
            _verdict(least is None or least >= cell),
        ),
        Check(
            f"no cross-tabulated cell of fewer than {cell} rows",
            f"{small} of {len(cells)} cells" if cells else "no such counts",
            _verdict(not small) if policy.check_cross_tabs else "off",
        ),
        Check(
            f"no count of fewer than {cell} in Table 1, even by subtraction",
            "no such table" if described is None else f"smallest count {described}",
            _verdict(described is None or described >= cell),
        ),
        *_event_rule(summary),
        _tree_rule(policy, items, several),
        _order_statistics_rule(policy, items),
    ]


def _event_rule(summary: Summary) -> list[Check]:
    policy, events = summary.policy, summary.rows.events
    if events is UNSET:
        return []
    parts = [model.quantile for model in summary.models.values()]
    parameters = max((len(part.terms) + 1 for part in parts if part.reach < 1), default=0)
    return [
        Check(
            f"at least {policy.min_cell} events, and at most "
            f"{policy.max_parameters_per_row:g} coefficients for each",
            f"{events} events, {parameters} coefficients",
            _verdict(policy.min_cell <= events and parameters <= parameter_budget(policy, events)),
        )
    ]


def order_statistics(items: Iterable[Item]) -> list[str]:
    """The fields that are, or give, single rows' values."""
    # A model of format 1 has only the words.
    return [i.field for i in items if i.order_statistics or "passes through as many" in i.meaning]


def inferable(items: Sequence[Item]) -> list[str]:
    """What someone who has these fields can still work out."""
    lines = [
        "The number of rows, the column names, which levels and classes occur and how often, and "
        "each column's mean and spread."
    ]
    if any(item.field == "moments.covariance" for item in items):
        described = any(item.field.startswith("description") for item in items)
        lines.append(
            "From the covariance, the two-way table of any two categorical columns."
            + " Unless check_cross_tabs is on, that includes cells which Table 1 holds back."
            * described
        )
    if any(item.parameters for item in items):
        lines.append(
            "The outcome that the models expect for any values of the columns. For an unusual "
            "person it can be near the true one, and hint that the person is among the rows. "
            "'fedquantile audit' measures this."
        )
    if any(item.field.endswith("slopes") for item in items):
        lines.append("Roughly, the outcomes in a level of just a few people, from its quantiles.")
    lines.append("Any row, given all the others, or a second file on nearly the same rows.")
    return lines


def loosened(policy: Policy) -> list[str]:
    """The settings that are weaker than the defaults, as a policy file would have them."""
    default = Policy()
    values = {n: (getattr(policy, n), getattr(default, n)) for n in policy.__struct_fields__}
    return [
        f"{name} = {str(own).lower()}"
        for name, (own, usual) in values.items()
        if (own > usual if name.startswith(("max_", "allow_")) else own < usual)
    ]


def _counts_in_moments(
    columns: Sequence[Column], moments: Moments, rows: int
) -> tuple[list[int], list[int]]:
    """The rows in each level, and in each occupied cell of each two-way table.

    These are of the categorical and 0/1 columns. Under unequal weights the moments are not counts.
    """
    if moments.effective_rows < rows * (1 - 1e-9):
        return [], []
    size = len(moments.mean)
    # For each column, the indicators of its values as combinations of the terms and a constant.
    unit, indicators = np.eye(size + 1), []
    for column, place in Design(columns).by_column:
        mean, variance = moments.mean[place.start], moments.variance[place.start]
        if column.levels:
            indicators.append(unit[place])
        elif np.isclose(variance, mean * (1 - mean), rtol=1e-9, atol=0):
            indicators.append(np.array([unit[place.start], unit[size] - unit[place.start]]))

    def occupied(shares: Floats) -> list[int]:
        return [int(count) for count in np.rint(rows * shares).flat if count > 0]

    means = np.append(moments.mean, 1)
    levels = [count for one in indicators for count in occupied(one @ means)]
    if moments.covariance is None:
        return levels, []
    products = np.pad(moments.covariance, (0, 1)) + np.outer(means, means)
    tables = (a @ products @ b.T for a, b in combinations(indicators, 2))
    return levels, [count for table in tables for count in occupied(table)]


def _tree_rule(policy: Policy, items: list[Item], several: str) -> Check:
    leaves = [item.fewest_rows for item in items if "tree" in item.field and item.numbers]
    rule = f"at least {policy.min_leaf} {several} in each leaf"
    rule = rule if policy.allow_trees else "no trees"
    if not leaves:
        return Check(rule, "no trees", "pass")
    passed = policy.allow_trees and min(leaves) >= policy.min_leaf
    return Check(rule, f"smallest leaf {min(leaves)}", _verdict(passed))


def _order_statistics_rule(policy: Policy, items: list[Item]) -> Check:
    rule = "no order statistics or fits through rows"
    if not (fields := order_statistics(items)):
        return Check(rule, "none", "pass")
    return Check(rule, "; ".join(fields), "ALLOWED" if policy.allow_order_statistics else "FAIL")


def _verdict(passed: bool) -> str:
    return "pass" if passed else "FAIL"
