"""Which sources a target sets aside, and why. Only their summaries and its pilot rows are read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.predictors.sources import MOST_SOURCES
from fedquantile.disclosure.collect import outcome_name, summary_extents
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.rules import winsorised
from fedquantile.study.names import column_key, match_levels
from fedquantile.study.study import Study
from fedquantile.tables.checks.units import Extent, extent_of, extents_of, unit_changes
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import Table

# Skill times rows is about twice a log likelihood ratio against a constant.
_NIL, _CLEAR = 3.0, 15.0
_CLEAR_SKILL = 0.15


class Objection(NamedTuple):
    reason: str
    grave: bool = True  # it deserves a warning, not just a note


def objections(
    summaries: Sequence[Summary], pilot: Rows, *, score: str | None = None, correlation: float = 0.0
) -> dict[str, Objection]:
    """To the sources' models of the outcome, or else of this `score`.

    `correlation` is that of the ranks of the pilot rows' outcomes with their predictions.
    """
    found, skills = {}, {}
    own, study = _extents(pilot), pilot.study
    for summary in summaries:
        site, part = summary.site, summary.conformal
        if score is None and summary.predictor is None:
            found[site] = Objection("it has no model of the outcome", grave=False)
        elif score is not None and part is not None and part.score != score:
            found[site] = Objection(f"its score is {part.score!r}, and the target's is {score!r}")
        elif changes := unit_changes(summary_extents(summary, study), own, len(pilot)):
            name, factor = next(iter(changes.items()))
            found[site] = Objection(
                f"its {name!r} is about {factor:.2g} times the target's, and so seems to be in "
                "other units (if not, put units_agree = true in the study)"
            )
        else:
            skills[site] = _skill(summary, score), summary.rows.units
    own_skill = max(correlation, 0) ** 2, len(pilot)
    clear = [skill for skill, rows in (*skills.values(), own_skill) if skill * rows > _CLEAR]
    expected = float(np.median(clear)) if clear else 0.0
    evidence = {site: skill * rows for site, (skill, rows) in skills.items()}
    if score is None and sum(evidence.values()) < _NIL * np.sqrt(len(skills)) and not clear:
        return found | dict.fromkeys(skills, Objection("its models have no skill", grave=False))
    for site, (_, rows) in skills.items():
        if evidence[site] < _NIL and expected > _CLEAR_SKILL and expected * rows > 2 * _CLEAR:
            found[site] = Objection("its predictions hardly follow its outcome, which may be noise")
    # Only the largest are used, so that the time does not grow with the consortium.
    left = sorted((site for site in skills if site not in found), key=lambda s: -skills[s][1])
    return found | dict.fromkeys(
        left[MOST_SOURCES:], Objection("larger sources are used", grave=False)
    )


def seem_alike(summaries: Sequence[Summary], y: Floats) -> bool:
    """Whether the sources' outcomes are like each other's, and like these few of the target's."""
    levels = [(s.moments.outcome_mean or 0.0, s.moments.outcome_spread or 0.0) for s in summaries]
    mean, spread = np.median(levels, axis=0)
    if any(_far_apart(level, (mean, spread)) for level in levels):
        return False
    near = (np.abs(y - mean) <= 3 * spread) & (np.abs(y) >= np.hypot(mean, spread) / 30)
    return bool(near.all())


def know_columns(summaries: Sequence[Summary], pilot: Table, study: Study | None) -> bool:
    """Whether some source has each of the target's columns, and each of these rows' levels."""
    theirs: dict[tuple[str, str], set[str]] = {}
    for column in (column for summary in summaries for column in summary.columns):
        theirs.setdefault((column_key(column.name), column.type), set()).update(column.levels)
    given = set(map(column_key, pilot.given))
    if study is not None:
        given &= {column_key(column.name) for column in study.columns}
    return given <= {name for name, _ in theirs} and all(
        (key := (column_key(column.name), column.type)) in theirs
        and -1 not in match_levels(column.levels, sorted(theirs[key]))
        for column in pilot.columns
    )


def _extents(pilot: Rows) -> dict[str, Extent]:
    """What the sources' units are compared with."""
    if pilot.study and pilot.study.units_agree:
        return {}
    extents = {column_key(name): extent for name, extent in extents_of(pilot.table).items()}
    if not pilot.classes and len(pilot) > 2:
        extents[outcome_name(pilot.study)] = extent_of(winsorised(pilot.y, 1))
    return extents


def _far_apart(one: tuple[float, float], other: tuple[float, float]) -> bool:
    """Whether two outcomes' sizes and spreads both differ by a large factor."""
    if not (one[1] and other[1]):
        return False
    factor = np.hypot(*one) / np.hypot(*other)
    logs = np.log([factor, one[1] / other[1]]) * np.sign(factor - 1)
    apart = abs(one[0] - other[0]) > 2 * max(one[1], other[1])
    return bool(logs.min() > np.log(8) or (apart and (logs > np.log([1.9, 1.4])).all()))


def _skill(summary: Summary, score: str | None) -> float:
    """About the share of the outcome's variance that the source's predictions explain."""
    if score is None:
        return summary.predictor.skill if summary.predictor else 0.0
    return max(summary.conformal.skill, 0) ** 2 if summary.conformal else 0.0
