"""An audit's findings in plain words, with the settings that would lower them."""

from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.sheet import EXACT
from fedquantile.steps.audit.measure import Audit, Finding
from fedquantile.steps.audit.readings import COEFFICIENTS, DESCRIPTION, LEAST_SQUARES, MOMENTS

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
    if not summary.noise:
        return [
            f"Verdict: HIGH risk. This summary {EXACT}",
            f"To stop that: {_remedy(parts[0], summary)}.",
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
    policy = summary.policy
    if policy.allow_order_statistics:
        return "set allow_order_statistics = false in the policy file"
    if finding.part == MOMENTS:
        return (
            "use fewer columns, take logarithms of those with outliers, or raise noise in "
            "the policy file"
        )
    if finding.part == COEFFICIENTS:
        return "use fewer columns or quantiles, or summarize with --only predictions"
    if finding.part == DESCRIPTION:
        return (
            "raise noise or min_cell in the policy file, or summarize with --only, which "
            "leaves it out"
        )
    if "trees" in finding.part:
        return "set allow_trees = false in the policy file, or summarize with --only coefficients"
    return "raise noise in the policy file, or summarize with --only coefficients"
