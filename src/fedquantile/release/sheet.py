"""What a summary holds and reveals, for the data steward who must approve it."""

from typing import NamedTuple

from fedquantile.release.message import Item
from fedquantile.release.messages.summary import Summary, contents
from fedquantile.release.policy import Policy, parameter_budget

NOT_PRIVATE = (
    "This is not differential privacy: no noise is added, and the rules only limit what one "
    "file shows."
)
INFERABLE = (
    "The number of rows, the column names, which levels and classes occur, and how often.",
    "Each column's mean and spread, and from the covariance, the two-way table of any two "
    "categorical or two-valued columns. Only the strict policy checks those tables' cells.",
    "The outcome that the models expect for any values of the columns. For an unusual person this "
    "can be near the true outcome, and can hint that the person is among the rows.",
    "A quantile regression passes exactly through as many rows as it has coefficients. Someone "
    "who knows a whole row can test whether it is one of those.",
    "Someone who knows all other rows, or has a second file on nearly the same rows, can work "
    "out the rest.",
)


class Check(NamedTuple):
    """One rule of the policy, and how the summary stands against it."""

    rule: str
    found: str
    verdict: str  # "pass", "FAIL", or "off" where the policy does not ask for it


def rules(summary: Summary) -> list[Check]:
    """Each rule of the policy under which `summary` was written."""
    policy, rows, items = summary.policy, summary.rows.used, contents(summary)
    parameters = max((item.parameters or 0 for item in items), default=0)
    cell = summary.moments.smallest_cell
    withheld = f"{len(summary.withheld)} column(s) withheld by these rules"
    return [
        Check(f"at least {policy.min_rows} rows", f"{rows}", _verdict(rows >= policy.min_rows)),
        Check(
            f"at most {policy.max_parameters_per_row:g} parameters a row in any model",
            f"{parameters / rows:.3f}",
            _verdict(parameters <= parameter_budget(policy, rows)),
        ),
        Check(
            f"no level or class of fewer than {policy.min_cell} rows",
            f"smallest level {cell}; {summary.rows.rare} row(s) dropped",
            _verdict(cell >= policy.min_cell),
        ),
        # These two need the rows: a column that failed them is not in the file.
        Check(
            f"no row with over {policy.max_row_share:.0%} of a column's variation", withheld, "pass"
        ),
        Check(
            f"no cross-tabulated cell of fewer than {policy.min_cell} rows",
            *(("as above", "pass") if policy.check_cross_tabs else ("not checked", "off")),
        ),
        _tree_rule(policy, items),
        Check("no networks, order statistics or unsmoothed rounds", "none in a summary", "pass"),
    ]


def loosened(policy: Policy) -> list[str]:
    """The limits that are weaker than the defaults, as they would be written in a policy file."""
    default = Policy()
    values = {name: (getattr(policy, name), getattr(default, name)) for name in _LIMITS}
    return [
        f"{name} = {own}"
        for name, (own, usual) in values.items()
        if (own < usual if name.startswith("min_") else own > usual)
    ]


_LIMITS = (
    "min_rows",
    "min_cell",
    "min_leaf",
    "max_parameters_per_row",
    "max_row_share",
    "max_answers",
)


def _tree_rule(policy: Policy, items: list[Item]) -> Check:
    leaves = [item.fewest_rows for item in items if "tree" in item.field and item.numbers]
    rule = f"at least {policy.min_leaf} rows in each leaf" if policy.allow_trees else "no trees"
    if not leaves:
        return Check(rule, "no trees", "pass")
    passed = policy.allow_trees and min(leaves) >= policy.min_leaf
    return Check(rule, f"smallest leaf {min(leaves)}", _verdict(passed))


def _verdict(passed: bool) -> str:
    return "pass" if passed else "FAIL"
