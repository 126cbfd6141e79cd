"""The library's own predictor: what a source releases, and how the target stacks it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Floats, Ints
from fedquantile.data.names import match_levels
from fedquantile.data.splits import MOST_ROWS
from fedquantile.data.table import Table
from fedquantile.errors import InputError
from fedquantile.predictor.families import CrossFitted, LearningProblem, Limits, fit_families
from fedquantile.predictor.inputs import usable_columns
from fedquantile.predictor.median import federated_model, median_part
from fedquantile.predictor.smooth import predict_smooth
from fedquantile.predictor.source_blend import blend_sources, prior_weights
from fedquantile.predictor.sources import (
    NO_HELP,
    NO_SKILL,
    Admitted,
    absent_columns,
    admit,
    all_useless,
    has_skill,
)
from fedquantile.predictor.stack import Credit, OutOfFold, Stack, StackOutput
from fedquantile.predictor.stacking import (
    Stacked,
    clearly_worse,
    error_of,
    stack_alone,
    stack_borrowed,
)
from fedquantile.predictor.training import Training, at_rows, complete, prepare
from fedquantile.release.messages.models import MAX_OUTPUTS, Smooth, Trees
from fedquantile.release.messages.predictor import PredictorPart
from fedquantile.release.messages.summary import Summary
from fedquantile.release.policy import parameter_budget
from fedquantile.release.rules import coded_columns
from fedquantile.release.screen import ScreenedRows

__all__ = ["fit_predictor", "median_part", "summarize_predictor"]

# A source with no skill is worth a warning only if its rows should have shown the target's skill.
_CLEAR_SKILL = 0.25
_CLEAR_EVIDENCE = 15.0  # skill times rows


def summarize_predictor(
    data: ScreenedRows, *, classes: Sequence[str], seed: int, wanted: Ints | None = None
) -> tuple[PredictorPart, OutOfFold]:
    """The models that a source releases, and its own predictions at the `wanted` rows, or at all.

    Probabilities have their columns in the order of `classes`.
    """
    table, policy = data.table, data.policy
    _check_classes(data.classes)
    limits = Limits(
        min_leaf=max(policy.min_leaf, policy.min_cell),
        min_cell=policy.min_cell,
        budget=parameter_budget(policy, min(table.n_rows, MOST_ROWS)),
        trees=policy.allow_trees,
        for_release=True,
    )
    rows = prepare(
        table,
        data.y,
        columns=table.columns,
        groups=data.groups,
        classes=len(data.classes),
        limits=limits,
        seed=seed,
    )
    fitted = fit_families(rows.problem)
    alone = stack_alone(rows.problem, [one for one in fitted if one])
    stack, held_out = complete(rows, alone, final=False)
    held_out = at_rows(rows, stack, held_out, wanted)
    linear, smooth, trees = (one.released if one else None for one in fitted)
    assert not isinstance(linear, Trees) and not isinstance(smooth, Trees)
    assert not isinstance(trees, Smooth)
    part = PredictorPart(
        link=rows.link,
        constant=rows.problem.loss.constant(rows.problem.y)[:, 0],
        skill=round(_skill(alone, rows.problem), 3),
        fewest_rows=_fewest_rows(data, limits),
        linear=linear,
        smooth=smooth,
        trees=trees,
        scale=stack.scale.own if stack.scale else None,
    )
    if data.classes:
        held_out = StackOutput(_in_order(held_out.point, data.classes, classes), None)
    return part, OutOfFold(held_out.point, held_out.scale, held_out)


def fit_predictor(
    table: Table,
    y: Any,
    *,
    groups: Ints | None,
    sources: Sequence[Summary],
    classes: Sequence[str],
    seed: int,
) -> tuple[Stack, OutOfFold]:
    """Stack the target's models with the sources'. `y` is outcomes, or positions in `classes`."""
    if table.n_rows < 2:
        raise InputError("The library's own predictor needs at least 2 fitting rows. Add rows.")
    _check_classes(classes)
    # By name, so that the order in which the files were given cannot matter.
    summaries = sorted(sources, key=lambda summary: summary.site)
    columns = usable_columns(table, (summary.columns for summary in filter(has_skill, summaries)))
    rows = prepare(
        table, y, columns=columns, groups=groups, classes=len(classes), limits=Limits(), seed=seed
    )
    own = [one for one in fit_families(rows.problem) if one]
    alone = stack_alone(rows.problem, own)
    admitted = admit(summaries, rows, classes)
    chosen, shares = _borrow(rows, own, alone, admitted) or (alone, np.zeros(len(admitted.sources)))
    by_site = _credits(summaries, admitted, shares, _skill(chosen, rows.problem))
    credits = tuple(by_site[summary.site] for summary in sources)
    if all_useless(credits):
        # Exactly as without them: even the levels that they list would alter the target's models.
        stack, lone = fit_predictor(table, y, groups=groups, sources=(), classes=classes, seed=seed)
        return replace(stack, credits=credits), lone
    stack, held_out = complete(rows, chosen, final=True)
    held_out = on_its_own = at_rows(rows, stack, held_out, None)
    if chosen is not alone:
        on_its_own = at_rows(rows, *complete(rows, alone, final=False), None)
    return replace(stack, credits=credits), OutOfFold(held_out.point, held_out.scale, on_its_own)


def _borrow(
    rows: Training, own: Sequence[CrossFitted], alone: Stacked, admitted: Admitted
) -> tuple[Stacked, Floats] | None:
    """The stack with the sources in it, and each one's share of it; None to go alone."""
    problem = rows.problem
    if not admitted.sources:
        return None
    weighted = np.flatnonzero(prior_weights(admitted.offers, problem.y, problem.loss))
    federated = federated_model([admitted.summaries[j] for j in weighted], rows)
    shared = [federated] if federated else []
    scores = np.array([predict_smooth(model, problem.X) for model in shared])
    blended = blend_sources(admitted.offers, scores.reshape(len(shared), *problem.y.shape), problem)
    if blended is None:
        return None
    stacked = stack_borrowed(problem, own, alone, blended, admitted.sources, shared)
    shares = stacked.source_shares.copy()
    if stacked.shared_share:
        behind = [j for j in weighted if admitted.summaries[j].quantile]
        sizes = admitted.offers.rows[behind]
        shares[behind] += stacked.shared_share * sizes / sizes.sum()
    if not shares.any() or clearly_worse(stacked, alone, problem):
        return None
    return stacked, shares


def _credits(
    summaries: Sequence[Summary], admitted: Admitted, shares: Floats, skill: float
) -> dict[str, Credit]:
    credits = {credit.site: credit for credit in admitted.refused}
    for summary in summaries:
        plain = skill > _CLEAR_SKILL and skill * summary.rows.used > _CLEAR_EVIDENCE
        if plain and summary.site in credits and credits[summary.site].note == NO_SKILL:
            credits[summary.site] = Credit(summary.site, 0.0, NO_SKILL, suspect=True)
    for summary, source, share in zip(admitted.summaries, admitted.sources, shares, strict=True):
        note = "" if share else NO_HELP
        if share and source.draws:
            absent = absent_columns(summary, source.positions)
            note = f"its models were averaged over {absent}, which this site lacks"
        credits[summary.site] = Credit(summary.site, float(share), note)
    return credits


def _skill(stacked: Stacked, problem: LearningProblem) -> float:
    """The share of a constant's out-of-fold loss that the stack removes."""
    constant = error_of(stack_alone(problem, []), problem)
    return max(1 - error_of(stacked, problem) / constant, -1.0) if constant > 1e-12 else 0.0


def _fewest_rows(data: ScreenedRows, limits: Limits) -> int:
    coded = [*coded_columns(data.table).values(), *([data.y] if data.classes else [])]
    return min(limits.min_leaf, data.table.n_rows, *(int(np.bincount(c).min()) for c in coded))


def _in_order(probabilities: Floats, own: Sequence[str], wanted: Sequence[str]) -> Floats:
    """The columns of `wanted`; a class that never occurs gets a token probability."""
    result = np.full((len(probabilities), len(wanted)), 1e-9)
    places = np.array(match_levels(own, wanted))
    result[:, places[places >= 0]] += probabilities[:, places >= 0]
    shares: Floats = result / result.sum(axis=1, keepdims=True)
    return shares


def _check_classes(classes: Sequence[str]) -> None:
    if len(classes) > MAX_OUTPUTS:
        raise InputError(
            f"The outcome has {len(classes):,} classes, and the library's own predictor takes at "
            f"most {MAX_OUTPUTS:,}. Use the regressor for a number, or pass a model of your own."
        )
