"""The sources' models at a target: which of them to use, and their values at its rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.predictors.losses import backward, forward, log_shares, stretch
from fedquantile.conformal.predictors.site_models import distance, predict_models, predict_scale
from fedquantile.conformal.predictors.smooth import predict_additive
from fedquantile.disclosure.collect import outcome_name, summary_extents
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.messages.conformal import DISTANCE, KNOTS, ConformalPart
from fedquantile.disclosure.messages.models import MAX_INPUTS, Link, Smooth, expect_within
from fedquantile.disclosure.messages.predictor import PredictorPart
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.rules import winsorised
from fedquantile.study.column import Column
from fedquantile.study.names import column_key, match_levels
from fedquantile.study.study import Study
from fedquantile.tables.checks.units import Extent, extent_of, extents_of, unit_changes
from fedquantile.tables.design import ABSENT, Design, standardise
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import Table

MOST_SOURCES = 12
_REACH = 6.0  # of a prediction, in the outcome's spreads
_RATIO_FLOOR = -8.0
# Skill times rows is about twice a log likelihood ratio against a constant.
_NIL, _CLEAR = 3.0, 15.0
_CLEAR_SKILL = 0.15


class Source(NamedTuple):
    """A summary's models of its outcome or of its score, and the terms that they read."""

    site: str
    rows: int
    columns: tuple[Column, ...]
    mean: Floats
    variance: Floats
    classes: tuple[str, ...]
    part: PredictorPart | ConformalPart


def derived_column(name: str) -> Column:
    """The column of a predictor's output, under a name that no table is likely to have."""
    return Column(f"fedquantile {name}")


def outcome_source(summary: Summary) -> Source:
    part, moments = summary.predictor, summary.moments
    assert part is not None
    if part.smooth is not None and len(part.smooth.basis.phases):
        part = replace(part, smooth=None)  # format 1's Fourier features; its other models serve
    elif part.smooth is not None:
        part = replace(part, linear=None)
    rows = summary.rows.used
    return Source(
        summary.site, rows, summary.columns, moments.mean, moments.variance, summary.classes, part
    )


def score_source(summary: Summary) -> Source:
    part = summary.conformal
    assert part is not None
    columns = (*summary.columns, *map(derived_column, part.derived))
    return Source(summary.site, summary.rows.used, columns, part.centre, part.spread**2, (), part)


class SourceModel(Message, omit_defaults=True):
    """A source's models, with each of their terms' and classes' position at the target."""

    positions: Ints
    mean: Floats  # of each term, for an empty cell or a column that the target lacks
    classes: Ints  # −1 for a class that the target does not know
    outcome: PredictorPart | None = None
    score: ConformalPart | None = None

    def __post_init__(self) -> None:
        terms = len(expect_within(self, "positions", (None,), MAX_INPUTS))
        self.expect("mean", (terms,))
        require((self.outcome is None) != (self.score is None), "a source has no model")
        outputs = self.outcome.outputs if self.outcome else 1
        require(bool((self.expect("classes", (outputs,)) >= -1).all()), "classes is out of range")
        require(not self.score or len(self.score.centre) == terms, "a score's model does not fit")
        if self.outcome:
            self.outcome.check_terms(terms)
            for model in self.outcome.models:
                cosines = len(model.basis.phases) if isinstance(model, Smooth) else 0
                require(not cosines, "a source's model has Fourier features")

    @property
    def skew(self) -> float:
        """Of its errors."""
        if self.score is not None:
            return self.score.model.shape.skew
        return (self.outcome and self.outcome.skew) or 0.0

    @classmethod
    def of(
        cls, source: Source, columns: Sequence[Column], classes: Sequence[str] = ()
    ) -> "SourceModel":
        positions = Design(source.columns).positions_in(Design(columns))
        places = np.array(match_levels(source.classes, classes) or [0], np.int64)
        if isinstance(source.part, ConformalPart):
            return cls(positions, source.mean, places, score=source.part)
        return cls(positions, source.mean, places, outcome=source.part)

    def location_and_scale(self, X: Floats, link: Link) -> tuple[Floats, Floats]:
        """(models, rows) predictions on the link's scale, and the log of the error to expect.

        A score's location is in the source's own typical errors, so that units do not matter.
        """
        Z, empty = self._inputs(X)
        if (scores := self.score) is not None:
            if scores.derived[-1:] == (DISTANCE,):
                terms = slice(len(Z) - len(scores.derived))
                Z[-1] = distance(Z[terms], scores.centre[terms], scores.spread[terms])
            standardise(Z.T, scores.centre, scores.spread, KNOTS[-1])
            location = scores.model.location
            moved = (predict_additive(location, Z) - location.constant) / (scores.size + 1e-90)
            log_scale = predict_additive(scores.model.log_scale, Z) - np.log(link.spread)
            return np.clip(moved, -_REACH, _REACH)[None], log_scale
        part = self.outcome
        assert part is not None and part.link is not None
        latent = np.clip(self._scores(Z, empty)[:, 0], -_REACH, _REACH)
        point = backward(part.link, latent.mean(axis=0))
        logs = np.log(stretch(part.link, point) / stretch(link, point))
        if part.scale is not None:
            logs += predict_scale(part.scale, Z, point)
        return np.clip(forward(link, backward(part.link, latent)), -_REACH, _REACH), logs

    def log_ratios(self, X: Floats, outputs: int) -> Floats:
        """(classes, rows): log p(class | x) / p(class), and zero for a class that it lacks."""
        assert self.outcome is not None
        logs = log_shares(self._scores(*self._inputs(X)).mean(axis=0))
        result, known = np.zeros((outputs, X.shape[1])), self.classes >= 0
        ratios = np.maximum(logs - self.outcome.constant[:, None], _RATIO_FLOOR)
        result[self.classes[known]] = ratios[known]
        return result

    def _inputs(self, X: Floats) -> tuple[Floats, Bools]:
        Z = np.zeros((len(self.positions), X.shape[1]))
        Z[self.positions >= 0] = X[self.positions[self.positions >= 0]]
        Z[self.positions == ABSENT] = np.nan
        empty = np.isnan(Z)
        np.copyto(Z, self.mean[:, None], where=empty)
        return Z, empty

    def _scores(self, Z: Floats, empty: Bools) -> Floats:
        assert self.outcome is not None
        scores = predict_models([model for model in self.outcome.models if model], Z, empty)
        return np.stack(scores or [self.outcome.constant[:, None] + np.zeros(Z.shape[1])])


def weights_of(sources: Sequence[Source]) -> Floats:
    """By size alone: weights that follow a few of the target's rows do no better."""
    weights: Floats = np.sqrt([float(source.rows) for source in sources])
    return weights / max(weights.sum(), 1)


class Objection(NamedTuple):
    reason: str
    grave: bool = True  # it deserves a warning, not just a note


def objections(
    summaries: Sequence[Summary],
    pilot: Rows,
    *,
    score: str | None = None,
    correlation: float = 0.0,
    few: bool = False,
) -> dict[str, Objection]:
    """To the sources' models of the outcome, or else of this `score`.

    `correlation` is that of the ranks of the pilot rows' outcomes with their predictions. A
    target with `few` rows needs even sources without skill, for the outcome's level and spread.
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
    if (
        score is None
        and sum(evidence.values()) < _NIL * np.sqrt(len(skills))
        and not (clear or few)
    ):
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
