"""A site's end of the rounds that train PFCP's networks (Min, Zhang, Peng and Zou 2025).

Plain averaging of local steps fails for the classifier, since each site holds one class, and for
the generator of unlike sources, since their average is narrower than their mixture. The request
then holds the last round's gradient over all sites, and every local gradient is corrected by its
difference from this site's, as in SCAFFOLD (Karimireddy et al. 2020). The site recomputes its own
term from the request, and so keeps no state.
"""

import zlib
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.neural.engression import centre_and_spread, noisy_gradient
from fedquantile.conformal.neural.network import (
    BATCH_ROWS,
    adam,
    batch,
    logistic_gradient,
    standard_scores,
    standard_terms,
)
from fedquantile.disclosure.describing import moments_of
from fedquantile.disclosure.federation import Answerer
from fedquantile.disclosure.messages.networks import (
    Profile,
    ProfileRequest,
    Progress,
    Scaling,
    TrainReply,
    TrainRequest,
    Update,
)
from fedquantile.disclosure.policy import require_opt_in
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.disclosure.site import Site, Steps
from fedquantile.tables.design import Design

GENERATOR_RATE = 0.008
RATIO_RATE = 0.01
_PLAIN_BATCH_ROWS = 32
_DECIMALS = 6

# A mean gradient at some weights, given a source of noise and the rows to use.
Gradient = Callable[[Floats, np.random.Generator, Any], Floats]


def network_answerer(door: Site, scores: Floats, score: str) -> Answerer:
    """A site's end of the rounds, given its screened rows' (n,) scores and the kind of score.

    The target's door must hold only its fitting rows.
    """
    steps: Steps = {
        ProfileRequest: lambda data, _: profile(data, scores, score),
        TrainRequest: lambda data, request: train(data, scores, request),
    }
    return partial(door.answer, steps)


def require_networks(data: ScreenedRows) -> None:
    require_opt_in(data.policy, "allow_networks", data.site, "network weights and gradients")


def profile(data: ScreenedRows, scores: Floats, score: str) -> Profile:
    require_networks(data)
    moments = moments_of(data)
    of_scores = centre_and_spread(scores, data.policy.min_cell)
    scaling = Scaling(data.table.columns, moments.mean, np.sqrt(moments.variance), *of_scores)
    return Profile(data.table.n_rows, score, scaling)


def train(data: ScreenedRows, scores: Floats, request: TrainRequest) -> TrainReply:
    """One round's local steps. The classifier's label is 1 at the target and 0 at a source."""
    require_networks(data)
    scaling, is_target = request.scaling, data.site == request.target
    stream = (request.seed, zlib.crc32(data.site.encode(errors="replace")))
    features = _features(data, scaling, np.random.default_rng(stream))
    standard = standard_scores(scores, scaling.score_centre, scaling.score_spread)
    inputs, labels = np.column_stack([features, standard]), np.full(len(scores), float(is_target))

    def of_ratio(weights: Floats, _: np.random.Generator, rows: Any) -> Floats:
        return logistic_gradient(weights, inputs[rows], labels[rows]) + request.decay * weights

    def of_generator(weights: Floats, rng: np.random.Generator, rows: Any) -> Floats:
        return noisy_gradient(weights, features, standard, rng, rows)

    steps = partial(_local_steps, request, stream, len(scores))
    return TrainReply(
        generator=None
        if is_target
        else steps(request.generator, of_generator, GENERATOR_RATE, request.generator_steps),
        # The first round has no correction yet, and only gathers the classifier's gradients.
        ratio=steps(request.ratio, of_ratio, RATIO_RATE, request.local_steps * (request.round > 1)),
    )


def _local_steps(
    request: TrainRequest,
    stream: tuple[int, int],
    rows: int,
    progress: Progress,
    gradient: Gradient,
    rate: float,
    steps: int,
) -> Update:
    """Adam along g(w), less g(previous w) and plus all sites' gradient there if that is given."""
    # The same noise as last round, so that the sites' corrections cancel in the average.
    before, rng = (np.random.default_rng((*stream, request.round - lag)) for lag in (1, 0))
    at_start = gradient(progress.weights, rng, slice(None))
    drift, size = np.zeros_like(at_start), _PLAIN_BATCH_ROWS
    if (previous := progress.previous) is not None:
        drift = previous.gradient - gradient(previous.weights, before, slice(None))
        size = BATCH_ROWS
    weights = adam(
        progress.weights,
        lambda weights: gradient(weights, rng, batch(rows, rng, size)) + drift,
        steps,
        rate * request.pace,
    )
    return Update(weights.round(_DECIMALS), at_start.round(_DECIMALS))


def _features(data: ScreenedRows, scaling: Scaling, rng: np.random.Generator) -> Floats:
    """The target's terms. Those that this site lacks are drawn like the target's, at random."""
    features = standard_terms(data.table, scaling)
    for column, place in Design(scaling.columns).by_column:
        unknown = np.flatnonzero(np.isnan(features[:, place.start]))
        centre, spread = scaling.centre[place], scaling.spread[place]
        if column.levels:
            edges = np.cumsum(centre[:-1])
            level = (rng.random((len(unknown), 1)) > edges).sum(axis=1, keepdims=True)
            centred = (level == np.arange(len(centre))) - centre
        else:
            centred = spread * rng.standard_normal((len(unknown), 1))
        features[unknown, place] = centred / np.where(spread > 0, spread, np.inf)
    return features
