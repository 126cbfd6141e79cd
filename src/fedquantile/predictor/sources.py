"""Which sources' models the target can use, and why it cannot use the others."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.data.design import ABSENT, Design
from fedquantile.data.names import match_levels
from fedquantile.errors import quoted
from fedquantile.predictor.draws import Draws, plan_draws
from fedquantile.predictor.link import backward
from fedquantile.predictor.source_blend import SourceScores, prior_weights
from fedquantile.predictor.source_models import SourceModels, source_scores
from fedquantile.predictor.stack import MOST_SOURCES, Credit
from fedquantile.predictor.training import Training
from fedquantile.release.messages.summary import Summary

NO_SKILL = "its models predict its own rows no better than a constant"
NO_HELP = "its models did not help on this site's rows"
_OTHER_UNITS = "its outcome seems to be in other units"
_LEAST_SKILL = 0.005
_LEAST_EVIDENCE = 2.0  # skill times rows: noise reaches about this by chance
_UNITS_FACTOR = 5.0
_MOST_SCORES = 4_000_000


class Admitted(NamedTuple):
    summaries: list[Summary]
    sources: list[SourceModels]
    offers: SourceScores
    refused: list[Credit]


def has_skill(summary: Summary) -> bool:
    """Whether the source's models beat a constant on its own rows, out of fold."""
    least = max(_LEAST_SKILL, _LEAST_EVIDENCE / summary.rows.used)
    return summary.predictor is not None and summary.predictor.skill >= least


def all_useless(credits: Sequence[Credit]) -> bool:
    """Whether no source has any weight, and most are without skill or in other units."""
    useless = sum(credit.note in (NO_SKILL, _OTHER_UNITS) for credit in credits)
    return 2 * useless > len(credits) and not any(credit.share for credit in credits)


def admit(summaries: Sequence[Summary], rows: Training, classes: Sequence[str]) -> Admitted:
    """Fit each source's models to the target's terms, and evaluate them on its rows."""
    adapted = [(s, _adapt(s, summaries, rows, classes)) for s in summaries]
    refused = [result for _, result in adapted if isinstance(result, Credit)]
    usable = [(s, result) for s, result in adapted if isinstance(result, SourceModels)]
    X, y = rows.problem.X, rows.problem.y
    if len(usable) > 2 * MOST_SOURCES and len(usable) * y.size > _MOST_SCORES:
        # Too many scores to hold: shortlist the sources on a sample of the rows.
        some = slice(None, None, -(-len(usable) * y.size // _MOST_SCORES))
        weighted = prior_weights(_offers(usable, X[:, some], rows), y[:, some], rows.problem.loss)
        order = np.argsort(-weighted, kind="stable")
        refused += [Credit(usable[j][0].site, 0.0, NO_HELP) for j in order[2 * MOST_SOURCES :]]
        usable = [usable[j] for j in order[: 2 * MOST_SOURCES]]
    offers = _offers(usable, X, rows)
    kept = np.ones(len(usable), bool)
    for j, (summary, _) in enumerate(usable):
        if rows.link and _other_units(summary, offers.scores[j, offers.present[j]], rows):
            kept[j] = False
            refused.append(Credit(summary.site, 0.0, _OTHER_UNITS, suspect=True))
    return Admitted(
        [summary for (summary, _), keep in zip(usable, kept, strict=True) if keep],
        [source for (_, source), keep in zip(usable, kept, strict=True) if keep],
        SourceScores(offers.scores[kept], offers.present[kept], offers.rows[kept]),
        refused,
    )


def _offers(
    usable: Sequence[tuple[Summary, SourceModels]], X: Floats, rows: Training
) -> SourceScores:
    outputs = len(rows.problem.y)
    scores = [source_scores(source, X, rows.link, outputs) for _, source in usable]
    return SourceScores(
        np.array(scores),
        np.array([[model is not None for model in source.part.models] for _, source in usable]),
        np.array([float(summary.rows.used) for summary, _ in usable]),
    )


def _adapt(
    summary: Summary, everyone: Sequence[Summary], rows: Training, classes: Sequence[str]
) -> SourceModels | Credit:
    part, site = summary.predictor, summary.site
    if part is None or not any(part.models):
        return Credit(site, 0.0, "it released no point models")
    if (part.link is None) != (rows.link is None) or part.outputs != max(len(summary.classes), 1):
        return Credit(site, 0.0, "its models are for another kind of outcome", suspect=True)
    if not has_skill(summary):
        return Credit(site, 0.0, NO_SKILL)
    positions = Design(summary.columns).positions_in(Design(rows.inputs.columns))
    if (positions == ABSENT).all():
        return Credit(site, 0.0, "it shares no column with this site", suspect=True)
    draws = None
    if (positions == ABSENT).any() and not (draws := _draws(summary, everyone, positions)):
        note = (
            f"its models need {absent_columns(summary, positions)}, which this site lacks, and no "
            "summary gives their covariance with the other columns"
        )
        return Credit(site, 0.0, note, suspect=True)
    places = match_levels(summary.classes, classes) if classes else [0]
    return SourceModels(part, positions, np.array(places, np.int64), draws)


def absent_columns(summary: Summary, positions: Ints) -> str:
    places = Design(summary.columns).by_column
    return quoted(column.name for column, place in places if positions[place.start] == ABSENT)


def _draws(summary: Summary, everyone: Sequence[Summary], positions: Ints) -> Draws | None:
    """From the source's own covariance, or else that of the largest site with all its terms."""
    absent, moments = positions == ABSENT, summary.moments
    if moments.covariance is not None:
        rows = summary.rows.used
        return plan_draws(summary.columns, absent, moments.mean, moments.covariance, rows)
    for other in sorted(everyone, key=lambda other: -other.rows.used):
        if (covariance := other.moments.covariance) is not None:
            at = Design(summary.columns).positions_in(Design(other.columns))
            if (at >= 0).all():
                mean, block = other.moments.mean[at], covariance[np.ix_(at, at)]
                return plan_draws(summary.columns, absent, mean, block, other.rows.used)
    return None


def _other_units(summary: Summary, scores: Floats, rows: Training) -> bool:
    """Whether its outcome's spread is far off, and its predictions as they stand are of no use."""
    link = rows.link
    spread = summary.moments.outcome_spread
    if link is None or not spread:
        return False
    y = rows.problem.y
    own = backward(link, y[0]).std() + 1e-300
    apart = abs(np.log(spread) - np.log(own)) > np.log(_UNITS_FACTOR)
    return bool(apart and np.abs(scores - y).mean() > 0.9 * np.abs(y - y.mean()).mean())
