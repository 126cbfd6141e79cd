"""The coordinator's end of the rounds that train PFCP's networks. It needs no rows."""

from collections import Counter
from collections.abc import Mapping

import numpy as np
from msgspec.structs import replace

from fedquantile.conformal.neural.engression import require_whole
from fedquantile.conformal.neural.fitted import (
    Generator,
    GeneratorMixture,
    RatioNetwork,
    TrainedNetworks,
    fixed_noise,
)
from fedquantile.conformal.neural.network import initial_weights
from fedquantile.disclosure.federation import Federation
from fedquantile.disclosure.messages.networks import (
    GENERATOR_UNITS,
    MAX_LOCAL_STEPS,
    RATIO_UNITS,
    Profile,
    ProfileRequest,
    Progress,
    Scaling,
    TrainReply,
    TrainRequest,
    Update,
    noise_inputs,
)
from fedquantile.errors import InputError, SourceWarning, SummaryError, quoted
from fedquantile.notes import warn
from fedquantile.tables.design import union_columns

ROUNDS = 20
LOCAL_STEPS = 10
_GENERATOR_FACTOR = 6  # its steps for each of the classifier's; with fewer it lends little
MIN_ROUNDS = 3
RATIO_PENALTY = 2.0  # divided by the smaller class's rows, it is the weight decay
MAX_SPREAD_FACTOR = 10.0  # between a source's scores and the target's


def train_networks(
    federation: Federation,
    *,
    target: str,
    rounds: int = ROUNDS,
    local_steps: int = LOCAL_STEPS,
    seed: int = 0,
) -> TrainedNetworks:
    """The sources' generator and the target's density ratio, in `rounds` rounds in all.

    The generator's loss weights each source by its share π of the rows. The classifier's gives
    the target ½ and each source π/2, so that its odds are the ratio of the two joint densities.
    """
    require_whole(rounds, "rounds", MIN_ROUNDS, 1000)
    require_whole(local_steps, "local_steps", 1, MAX_LOCAL_STEPS)
    profiles = federation.ask(ProfileRequest(), Profile)
    sources = _usable_sources(profiles, target)
    scaling, rng = _common_scaling(profiles[target], sources), np.random.default_rng(seed)
    n_terms = len(scaling.centre)
    generator = Progress(initial_weights(n_terms + noise_inputs(n_terms), GENERATOR_UNITS, rng))
    ratio = Progress(initial_weights(n_terms + 1, RATIO_UNITS, rng))
    decay = RATIO_PENALTY / min(profiles[target].rows, sum(p.rows for p in sources.values()))
    generator_steps = local_steps * (_GENERATOR_FACTOR if _are_alike(sources) else 1)
    taken: Counter[str] = Counter()
    for number in range(1, rounds):
        pace = min(1.0, 2 * (rounds - number) / rounds)
        request = TrainRequest(
            target,
            scaling,
            generator,
            ratio,
            int(local_steps),
            int(min(generator_steps, MAX_LOCAL_STEPS)),
            float(pace),
            decay,
            int(seed),
            number,
        )
        replies = federation.ask(request, TrainReply, sorted([target, *sources]))
        _require_both_sides(replies, target)
        rows = {site: profile.rows for site, profile in sources.items() if site in replies}
        shares = {site: count / sum(rows.values()) for site, count in rows.items()}
        halves = {target: 0.5} | {site: share / 2 for site, share in shares.items()}
        generator = _averaged(generator, {s: replies[s].generator for s in shares}, shares)
        ratio = _averaged(ratio, {site: replies[site].ratio for site in halves}, halves)
        taken.update(shares)
    noise = fixed_noise(noise_inputs(n_terms), rng)
    of_scores = (scaling.score_centre, scaling.score_spread)
    return TrainedNetworks(
        target=target,
        target_rows=profiles[target].rows,
        score=profiles[target].score,
        mixture=GeneratorMixture(scaling, Generator(generator.weights, noise, n_terms, *of_scores)),
        ratio=RatioNetwork(scaling, ratio.weights),
        shares={site: taken[site] / (rounds - 1) for site in sorted(profiles) if site != target},
    )


def _require_both_sides(replies: Mapping[str, object], target: str) -> None:
    if target not in replies or len(replies) < 2:
        raise InputError(
            f"Training the networks needs the target {target!r} and at least one source, but the "
            f"sites that answered are: {quoted(replies) or 'none'}."
        )


def _usable_sources(profiles: Mapping[str, Profile], target: str) -> dict[str, Profile]:
    _require_both_sides(profiles, target)
    union_columns({site: p.scaling.columns for site, p in profiles.items()})  # refuses two types
    own = profiles[target]
    sources = {site: profiles[site] for site in sorted(profiles) if site != target}
    if others := [site for site, profile in sources.items() if profile.score != own.score]:
        raise SummaryError(
            f"The target uses the score {own.score!r}, but {quoted(others)} use another. "
            "Give all sites the same conformity_score."
        )
    factors = {s: p.scaling.score_spread / own.scaling.score_spread for s, p in sources.items()}
    apart = [s for s, f in factors.items() if not 1 / MAX_SPREAD_FACTOR <= f <= MAX_SPREAD_FACTOR]
    skipped = apart if len(apart) < len(sources) else []
    if apart:
        warn(
            SourceWarning,
            f"The scores of {quoted(apart)} differ in spread from the target's by a factor above "
            f"{MAX_SPREAD_FACTOR:g}: check the outcome's units. "
            + ("They are skipped." if skipped else "Borrowing from them is unlikely to help."),
        )
    return {site: profile for site, profile in sources.items() if site not in skipped}


def _are_alike(sources: Mapping[str, Profile]) -> bool:
    """Long local runs pull the generator away from the mixture if the sources' scores lie apart."""
    centres = np.array([profile.scaling.score_centre for profile in sources.values()])
    spread = np.median([profile.scaling.score_spread for profile in sources.values()])
    return bool(centres.std() < spread / 3)


def _common_scaling(own: Profile, sources: Mapping[str, Profile]) -> Scaling:
    """The target's columns, which marginalises those that it lacks, and the sources' scores."""
    centres, spreads = np.array(
        [(p.scaling.score_centre, p.scaling.score_spread) for p in sources.values()]
    ).T
    return replace(
        own.scaling,
        score_centre=float(np.median(centres)),
        score_spread=float(np.hypot(np.median(spreads), centres.std())),
    )


def _averaged(
    progress: Progress, updates: Mapping[str, Update | None], shares: Mapping[str, float]
) -> Progress:
    weights, gradient = np.zeros((2, len(progress.weights)))
    for site, update in updates.items():
        if update is None or len(update.weights) != len(weights):
            raise SummaryError(f"Site {site!r} answered with another network than it was sent.")
        weights += shares[site] * update.weights
        gradient += shares[site] * update.gradient
    return Progress(weights.round(6), Update(progress.weights, gradient.round(6)))
