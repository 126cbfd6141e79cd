"""Which sources a target sets aside, and why. Only their summaries and its pilot rows are read."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.data.names import column_key, match_levels
from fedquantile.data.study import Study
from fedquantile.data.table import Table
from fedquantile.predictor.choosing import FEWEST_TO_CHOOSE
from fedquantile.predictor.sources import MOST_SOURCES
from fedquantile.release.messages.summary import Summary
from fedquantile.release.rules import winsorised

# Skill times rows is about twice a log likelihood ratio against a constant.
_NIL, _CLEAR = 3.0, 15.0
_CLEAR_SKILL = 0.15


class Objection(NamedTuple):
    reason: str
    grave: bool = True  # it deserves a warning, not just a note


def objections(
    summaries: Sequence[Summary], y: Floats, *, score: str | None = None, correlation: float = 0.0
) -> dict[str, Objection]:
    """To the sources' models of the outcome, or else of this `score`.

    `y` are the pilot rows' outcomes, and `correlation` is that of their ranks with the predictions.
    """
    found, skills = {}, {}
    own = _level(y)
    for summary in summaries:
        site, part = summary.site, summary.conformal
        if score is None and summary.predictor is None:
            found[site] = Objection("it has no model of the outcome", grave=False)
        elif score is not None and part is not None and part.score != score:
            found[site] = Objection(f"its score is {part.score!r}, and the target's is {score!r}")
        elif factor := _other_units(summary, own):
            reason = (
                f"its outcome is about {factor:.2g} times the target's: it may be in other units"
            )
            found[site] = Objection(reason)
        else:
            skills[site] = _skill(summary, score), summary.rows.units
    pilot = max(correlation, 0) ** 2, len(y)
    clear = [skill for skill, rows in (*skills.values(), pilot) if skill * rows > _CLEAR]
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
    if any(_other_units(summary, (mean, spread)) for summary in summaries):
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


def _level(y: Floats) -> tuple[float, float] | None:
    if len(y) < FEWEST_TO_CHOOSE:
        return None
    pulled = winsorised(y, 1)
    return float(pulled.mean()), float(pulled.std())


def _other_units(summary: Summary, level: tuple[float, float] | None) -> float | None:
    """The factor, if the outcome's size and spread both differ by one that sites hardly do."""
    mean, spread = summary.moments.outcome_mean, summary.moments.outcome_spread
    if level is None or mean is None or not spread or not level[1]:
        return None
    factor = float(np.hypot(mean, spread) / np.hypot(*level))
    logs = np.log([factor, spread / level[1]]) * np.sign(factor - 1)
    # Pounds and kilograms differ little, but then the two ranges hardly overlap.
    apart = abs(mean - level[0]) > 2 * max(spread, level[1])
    return (
        factor if logs.min() > np.log(8) or (apart and (logs > np.log([1.9, 1.4])).all()) else None
    )


def _skill(summary: Summary, score: str | None) -> float:
    """About the share of the outcome's variance that the source's predictions explain."""
    if score is None:
        return summary.predictor.skill if summary.predictor else 0.0
    return max(summary.conformal.skill, 0) ** 2 if summary.conformal else 0.0
