"""A site's rows made ready for the models, and a fitted stack's predictions for all of them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.data.splits import learning_rows, make_folds
from fedquantile.data.study import Column
from fedquantile.data.table import Table
from fedquantile.predictor.families import LearningProblem, Limits
from fedquantile.predictor.inputs import FilledMatrix, PredictorInputs, learn_inputs, matrix_of
from fedquantile.predictor.link import choose_link, fenced, forward, stretch
from fedquantile.predictor.losses import Robust, Softmax
from fedquantile.predictor.scale import fit_scale, gap_errors
from fedquantile.predictor.stack import Stack, StackOutput, outcomes, widened
from fedquantile.predictor.stacking import Stacked
from fedquantile.release.messages.models import Link
from fedquantile.release.rules import few_rows_differ, in_rare_level


@dataclass(frozen=True)
class Training:
    table: Table
    learning: Bools  # all the rows, unless they are very many
    inputs: PredictorInputs
    matrix: FilledMatrix
    link: Link | None
    problem: LearningProblem


def prepare(
    table: Table,
    y: Any,
    *,
    columns: tuple[Column, ...],
    groups: Ints | None,
    classes: int,
    limits: Limits,
    seed: int,
) -> Training:
    """`y` holds outcomes if `classes` is 0, and otherwise positions among that many classes."""
    rng = np.random.default_rng(seed)
    learning = learning_rows(table.n_rows, groups, rng)
    if limits.for_release and not learning.all():
        learning &= ~_rare(table, y if classes else None, learning, limits.min_cell)
    used = table if learning.all() else table.take(learning)
    inputs = learn_inputs(used, columns)
    matrix = matrix_of(inputs, used)
    y, link = y[learning], None
    if classes:
        scores: Floats = (y == np.arange(classes)[:, None]).astype(float)
    else:
        link = choose_link(matrix.X.T, y, limits.min_cell)
        scores = fenced(forward(link, y), limits.min_cell)[None]
    folds = make_folds(used.n_rows, None if groups is None else groups[learning], rng)
    loss = Softmax() if classes else Robust()
    problem = LearningProblem(matrix.X, scores, loss, folds, limits, int(rng.integers(2**32)))
    return Training(table, learning, inputs, matrix, link, problem)


def complete(rows: Training, stacked: Stacked, *, final: bool) -> tuple[Stack, StackOutput]:
    """Add the scale, and give the learning rows' out-of-fold predictions.

    Only a `final` stack, one that will meet new rows, learns what empty cells cost.
    """
    link, point = rows.link, outcomes(stacked.held_out, rows.link)
    scale = sizes = None
    if link is not None:
        scale, logs = fit_scale(rows.problem, link, stacked.point, stacked.held_out)
        gaps = np.zeros(len(rows.inputs.mean))
        if final:
            gaps = gap_errors(rows.inputs, stacked.point, link, rows.matrix.X)
        scale = replace(scale, gaps=gaps)
        sizes = widened(scale, rows.inputs, rows.matrix, logs) * stretch(link, point)
    return Stack(rows.inputs, link, stacked.point, scale), StackOutput(point, sizes)


def at_rows(
    rows: Training, stack: Stack, held_out: StackOutput, wanted: Ints | None
) -> StackOutput:
    """Predictions without the row, at `wanted` or everywhere: by its fold, or as one left out."""
    if wanted is None and rows.learning.all():
        return held_out
    wanted = np.arange(rows.table.n_rows) if wanted is None else wanted
    result = stack.predict(rows.table.take(wanted))
    learnt = rows.learning[wanted]
    places = (np.cumsum(rows.learning) - 1)[wanted[learnt]]
    result.point[learnt] = held_out.point[places]
    if result.scale is not None and held_out.scale is not None:
        result.scale[learnt] = held_out.scale[places]
    return result


def _rare(table: Table, labels: Ints | None, sample: Bools, min_cell: int) -> Bools:
    """The rows of a level, class or odd value that passed the policy but is rare in `sample`."""
    coded = [] if labels is None else [labels]
    for column, values in zip(table.columns, table.values, strict=True):
        if column.levels:
            coded.append(values)
        elif few_rows_differ(values[sample], min_cell):
            coded.append((values != np.median(values[sample])).astype(np.int64))
    rare = np.zeros(table.n_rows, bool)
    for codes in coded:
        rare[sample] |= in_rare_level(codes[sample], min_cell)
    return rare
