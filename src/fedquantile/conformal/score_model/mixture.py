"""The sources' models, carried over to the target's inputs and averaged into one."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.protocols import ScoreFeatures, place_on_knots
from fedquantile.conformal.score_model import location_scale
from fedquantile.conformal.score_model.additive import evaluate
from fedquantile.conformal.score_model.inputs import ScoreInputs, pulled_in
from fedquantile.conformal.score_model.location_scale import Form, Guide
from fedquantile.data.design import Design
from fedquantile.data.study import Column
from fedquantile.release.message import Message
from fedquantile.release.messages.conformal import KNOTS, Additive, ConformalPart, LocationScale

_EVIDENCE_FLOOR = 3.0
_SIZE_SPREAD = 0.7
_UNSHRINK = 0.3
_MAX_EFFECT = 1e3  # no honest source comes near it, and any other cannot upset the arithmetic


class Source(NamedTuple):
    """What the mixture takes from a summary."""

    site: str
    rows: int
    columns: tuple[Column, ...]
    part: ConformalPart


class Carried(NamedTuple):
    """A source's model and moments on the target's knots. An input that it lacks has no effect."""

    location: Floats
    log_scale: Floats
    mean: Floats
    variance: Floats


class AveragedSources(Message):
    """F_mix: the sources' average location, log scale and shape, refitted at the target."""

    model: LocationScale

    def quantiles(self, rows: ScoreFeatures, probabilities: Floats) -> Floats:
        return location_scale.quantiles(self.model, rows, probabilities)


def carry(source: Source, inputs: ScoreInputs, unit: float) -> Carried:
    """Read a source's effects off at the target's knots, matching inputs by name.

    Effects are centred at the source, so dropping one that the target lacks averages over it.
    `unit` is the typical size of the target's scores.
    """
    part, size = source.part, len(inputs.centre)
    theirs = _positions(source, inputs)
    ours = np.flatnonzero(theirs >= 0)
    ours = ours[(part.spread[theirs[ours]] > 1e-90) & (inputs.spread[ours] > 1e-90)]
    theirs = theirs[ours]
    shift = part.centre[theirs] - inputs.centre[ours]
    knots = inputs.spread[ours, None] * KNOTS - shift[:, None]
    below, way = place_on_knots(knots / part.spread[theirs, None])

    def effects(model: Additive, bound: float) -> Floats:
        table = np.zeros((size, len(KNOTS)))
        low, high = (model.effects[theirs[:, None], knot] for knot in (below, below + 1))
        table[ours] = low + way * (high - low)
        return np.clip(table, -bound, bound)

    mean, variance = np.zeros(size), np.ones(size)
    mean[ours] = np.clip(shift / inputs.spread[ours], -5, 5)
    variance[ours] = np.square(np.clip(part.spread[theirs] / inputs.spread[ours], 0.2, 5))
    location = effects(part.model.location, _MAX_EFFECT * unit)
    return Carried(location, effects(part.model.log_scale, np.log(_MAX_EFFECT)), mean, variance)


def weigh(
    sources: Sequence[Source],
    carried: Sequence[Carried],
    rows: ScoreFeatures,
    scores: Floats,
    form: Form,
) -> Floats:
    """Each source's share: by its rows, its scores' size, and its fit to the target's scores.

    No source has seen these rows, so the fit is out of sample. The evidence is tempered, since
    an average of several sources beats the one that happens to fit best.
    """
    evidence = np.array([_log_likelihood(one, rows, scores, form) for one in carried])
    behind = evidence.max() - evidence
    log_shares = -behind / max(_EVIDENCE_FLOOR, float(np.median(behind)))
    log_shares += np.log([min(source.rows, 20 * len(scores)) for source in sources])
    sizes = np.array([source.part.size for source in sources]) + 1e-300
    apart = np.log(sizes) - np.log(location_scale.typical_size(scores, form) + 1e-300)
    log_shares -= np.square(apart / _SIZE_SPREAD) / 2
    shares = np.exp(log_shares - log_shares.max())
    return shares / shares.sum()


def average(sources: Sequence[Source], carried: Sequence[Carried], shares: Floats) -> Guide:
    """The weighted average of the sources' effects and shapes."""
    # Each source shrank its effects against its own noise, of which the average has less.
    boost = 1 + _UNSHRINK * (1 - shares @ shares)
    shapes = [source.part.model.shape for source in sources]
    return Guide(
        location=boost * np.tensordot(shares, [one.location for one in carried], 1),
        log_scale=boost * np.tensordot(shares, [one.log_scale for one in carried], 1),
        skew=float(shares @ [shape.skew for shape in shapes]),
        tail=float(shares @ [shape.tail for shape in shapes]),
    )


def _log_likelihood(carried: Carried, rows: ScoreFeatures, scores: Floats, form: Form) -> float:
    """Under a Laplace law, with the source's effects and the best constants."""
    errors = scores
    if form.located:
        errors = scores - evaluate(Additive(0.0, carried.location), rows)
        errors -= np.median(errors)
    log_scale = evaluate(Additive(0.0, carried.log_scale), rows)
    log_scale = np.clip(log_scale - log_scale.mean(), -4, 4)
    size = pulled_in(np.abs(errors) * np.exp(-log_scale), 1).mean()
    return float(-log_scale.sum() - len(scores) * np.log(size + 1e-300))


def _positions(source: Source, inputs: ScoreInputs) -> np.ndarray:
    """For each of the target's inputs, its position among the source's, negative if it has none."""
    positions = Design(inputs.columns).positions_in(Design(source.columns)).tolist()
    derived, start = source.part.derived, len(source.part.centre) - len(source.part.derived)
    positions += [start + derived.index(name) if name in derived else -1 for name in inputs.derived]
    return np.array(positions)
