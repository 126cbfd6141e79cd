"""The audit of a site's own rows, which stand in for the population that they came from.

Each draw is a bootstrap sample, summarized as the site would do it. A row that is drawn once is a
member, and a row that is not drawn is an outsider, so both are real rows of the same site.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace as replace_fields
from threadpoolctl import threadpool_limits

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.screen import gaps_by_row
from fedquantile.disclosure.sheet import EXACT
from fedquantile.disclosure.site import Site
from fedquantile.errors import InputError
from fedquantile.notes import recorded
from fedquantile.steps.audit import attacks
from fedquantile.steps.audit.attacks import Share
from fedquantile.steps.audit.last_cell import LastCell, last_cell
from fedquantile.steps.audit.readings import (
    COEFFICIENTS,
    DESCRIPTION,
    LEAST_SQUARES,
    MOMENTS,
    Reading,
    least_squares,
    read_summary,
)
from fedquantile.steps.summarizing import study_summary
from fedquantile.tables.rows import Rows
from fedquantile.tables.splits import at_most

MOST_ROWS = 2000  # a summary of more reveals less of each
_ROWS_IN_ALL = 24_000  # of the draws together, which sets their number
_FEWEST_DRAWS, _MOST_DRAWS = 14, 36
_FEWEST_CANDIDATES = 10
_LOW = 0.04  # the most members recognised, at 1% false alarms, for a verdict of low risk


class Finding(NamedTuple):
    """What one part reveals. A share is None where it cannot be measured, or has no meaning."""

    part: str
    read_off: float | None
    recognised: Share | None


@dataclass(frozen=True)
class Audit:
    """The findings on `rows` of the site's rows, least squares last."""

    summary: Summary
    rows: int
    draws: int
    findings: list[Finding]
    last_cell: LastCell | None


class _Draw(NamedTuple):
    reading: Reading
    members: Bools
    absent: Bools


@threadpool_limits.wrap(limits=1)  # on a busy machine, a second thread makes small fits much slower
def audit(
    given: Rows,
    *,
    policy: Policy,
    site: str = "site",
    only: str | None = None,
    seed: int = 0,
    progress: Callable[[str, float], None] = lambda what, fraction: None,
) -> Audit:
    """Measure what a summary of these rows would reveal. Nothing is written or logged."""
    progress("Summarizing", 0)
    own = Site(given, site=site, policy=policy, rehearsal=seed)
    own.require_figures()
    summary, data = study_summary(own, seed=seed, only=only), own.data
    rows = replace(own.given, table=own.given.table.select(data.table.names)).take(data.positions)
    real = read_summary(summary, rows) | {LEAST_SQUARES: least_squares(data, rows)}
    people = at_most(rows.n_people, seed, max(MOST_ROWS * rows.n_people // len(rows), 20))
    some = rows.take(np.flatnonzero(np.isin(rows.people, people)))
    count = int(np.clip(_ROWS_IN_ALL // len(some), _FEWEST_DRAWS, _MOST_DRAWS))
    # The site has passed the rule on its size, which a sample of it need not.
    policy = replace_fields(policy, min_rows=min(policy.min_rows, some.n_people // 2 + 1))
    rng, drawn = np.random.default_rng(seed), defaultdict(list)
    for done in range(count):
        progress(f"Attacking summary {done + 1} of {count}", (done + 1) / (count + 1))
        times = rng.multinomial(some.n_people, np.full(some.n_people, 1 / some.n_people))
        for part, draw in _draw(some, times, policy, only, seed + done).items():
            drawn[part].append(draw)
    findings = [_finding(part, one, rows.y, drawn[part], some) for part, one in real.items()]
    progress("Guessing the last cell", count / (count + 1))
    return Audit(summary, len(some), count, findings, last_cell(rows, policy, seed))


def _draw(rows: Rows, times: Ints, policy: Policy, only: str | None, seed: int) -> dict[str, _Draw]:
    """The readings of a summary that has each person so many `times`; none if it is refused."""
    each = times[rows.people]
    chosen = np.repeat(np.arange(len(rows)), each)
    sample = rows.take(chosen)
    if rows.groups is not None:
        copy = np.arange(len(chosen)) - np.repeat(np.cumsum(each) - each, each)
        labels = copy * rows.n_people + rows.groups[chosen]
        groups = np.unique(labels, return_inverse=True)[1]
        sample = replace(sample, ids=groups.astype(str), people=groups)
    with recorded():
        try:
            site = Site(sample, site="draw", policy=policy, rehearsal=seed)
            site.require_figures()
            summary = study_summary(site, seed=seed, only=only)
        except InputError:
            return {}
    readings = read_summary(summary, rows) | {LEAST_SQUARES: least_squares(site.data, rows)}
    return {part: _Draw(reading, each == 1, each == 0) for part, reading in readings.items()}


def _finding(part: str, real: Reading, y: Floats, draws: list[_Draw], some: Rows) -> Finding:
    """Outcomes are read off the site's real summary, and members recognised in the draws."""
    members = np.array([one.members for one in draws], bool).reshape(-1, len(some))
    absent = np.array([one.absent for one in draws], bool).reshape(-1, len(some))
    read_off = recognised = None
    if real.distance is not None:
        distances = np.array([one.reading.distance for one in draws]).reshape(-1, len(some))
        found = attacks.on_outcome(real.distance, y)
        chance = attacks.chance_of(attacks.on_outcome(distances, y), absent)
        read_off = max(float(found.mean() - chance.mean()), 0)
    # The attacker knows a whole row, so people who have none are no candidates.
    whole = (np.bincount(some.people, gaps_by_row(some.table) == 0) > 0)[some.people]
    if len(draws) >= _FEWEST_DRAWS // 2 and whole.sum() >= _FEWEST_CANDIDATES:
        readings = [one.reading for one in draws]
        found_by = attacks.recognised(readings, members & whole, absent & whole, some.groups)
        recognised = max(found_by.values())
    return Finding(part, read_off, recognised)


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
        f"Verdict: {'LOW' if share <= _LOW else 'RAISED'} risk. No outcome can be read off. "
        f"Someone who knows a person's whole row would recognise {share:.1%} of the members, from "
        f"the {worst.part}, where guessing gives 1%."
    )
    raised = [one for one in ranked if shares[one] > _LOW] or [worst]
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
