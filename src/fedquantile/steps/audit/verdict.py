"""An audit's findings in plain words, with the settings that would lower them."""

import math

from fedquantile.disclosure.messages.summary import Summary, contents
from fedquantile.steps.audit.measure import Audit, Finding
from fedquantile.steps.audit.readings import COEFFICIENTS, DESCRIPTION, LEAST_SQUARES, MOMENTS
from fedquantile.tables.design import Design

LOW = 0.04  # of the members recognised, at 1% false alarms


def verdict(audit: Audit) -> list[str]:
    """A verdict, and then what would lower the worst figure."""
    summary, rows = audit.summary, audit.summary.rows.used
    parts = [one for one in audit.findings if one.part != LEAST_SQUARES]
    if exposed := [one for one in parts if (one.read_off or 0) * rows >= 0.5]:
        worst = max(exposed, key=lambda one: one.read_off or 0)
        return [
            f"Verdict: HIGH risk. Whoever knows people's columns can read off the outcomes of "
            f"about {round((worst.read_off or 0) * rows)} of the {rows:,} rows, from the "
            f"{worst.part}. Do not send this summary.",
            f"To stop that: {_remedy(worst, summary)}.",
        ]
    shares = {one: one.recognised.value for one in parts if one.recognised is not None}
    if not shares:
        return [
            "Verdict: UNKNOWN. No outcome can be read off, but membership was not measured: the "
            "policy refused most samples of these rows, or hardly any row has all its cells.",
            "To change that: add rows, or use fewer columns.",
        ]
    ranked = sorted(shares, key=shares.__getitem__, reverse=True)
    worst, share = ranked[0], shares[ranked[0]]
    head = (
        f"Verdict: {'LOW' if share <= LOW else 'RAISED'} risk. No outcome can be read off. "
        f"Someone who knows a person's whole row would recognise {share:.1%} of the members, from "
        f"the {worst.part}, where guessing gives 1%."
    )
    raised = [one for one in ranked if shares[one] > LOW] or [worst]
    return [head, *(f"To lower it for the {one.part}: {_remedy(one, summary)}." for one in raised)]


def _remedy(finding: Finding, summary: Summary) -> str:
    policy, people = summary.policy, summary.rows.units
    if finding.part == MOMENTS:
        if summary.moments.covariance is None:
            return "use fewer columns, or a lower max_row_share in the policy file"
        terms = len(Design(summary.columns, reference=True).terms)
        return (
            "use fewer columns, or take logarithms of those with outliers. Or set "
            f"max_parameters_per_row = {_rounded_down(terms / people)} in the policy file, which "
            "holds back the covariance and the coefficients"
        )
    if finding.part == COEFFICIENTS:
        if policy.allow_order_statistics:
            return "set allow_order_statistics = false in the policy file"
        return "use fewer columns or quantiles, or summarize with --only predictions"
    if finding.part == DESCRIPTION:
        return "raise min_cell in the policy file, or summarize with --only, which leaves it out"
    if "trees" in finding.part:
        return "set allow_trees = false in the policy file, or summarize with --only coefficients"
    most = max(item.parameters or 0 for item in contents(summary)) / people
    return (
        f"set max_parameters_per_row = {_rounded_down(most / 2)} in the policy file, or summarize "
        "with --only coefficients"
    )


def _rounded_down(value: float) -> str:
    step = 10 ** (math.floor(math.log10(max(value, 1e-9))) - 1)
    return f"{math.floor(value / step) * step:.2g}"
