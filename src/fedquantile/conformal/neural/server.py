"""The coordinator's end of the rounds that train PFCP's networks. It needs no rows."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Floats
from fedquantile.conformal.estimator import ConformalEstimator
from fedquantile.conformal.neural.engression import require_whole
from fedquantile.conformal.neural.network import (
    Generator,
    GeneratorMixture,
    RatioNetwork,
    TrainedNetworks,
    fixed_noise,
    initial_weights,
)
from fedquantile.conformal.neural.site import network_answerer, require_networks
from fedquantile.conformal.protocols import Borrowed, ScoreFeatures
from fedquantile.conformal.settings import settings_of
from fedquantile.conformal.source import site_scores
from fedquantile.disclosure.federation import Answerer, Federation, LocalFederation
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
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.screen import site_name
from fedquantile.disclosure.site import Site
from fedquantile.errors import InputError, SourceWarning, SummaryError, quoted
from fedquantile.notes import warn
from fedquantile.study.names import column_key
from fedquantile.tables.design import union_columns
from fedquantile.tables.rows import make_rows

ROUNDS = 20
LOCAL_STEPS = 60
_CAUTIOUS_STEPS = 10  # on the classifier, and on a generator of unlike sources, which drift apart
_MOMENTUM = 0.7  # of the averaged generator, from round to round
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
    few, alike = min(int(local_steps), _CAUTIOUS_STEPS), _are_alike(sources)
    velocity = np.zeros_like(generator.weights)
    taken: Counter[str] = Counter()
    for number in range(1, rounds):
        pace = min(1.0, 2 * (rounds - number) / rounds)
        request = TrainRequest(
            target,
            scaling,
            generator,
            ratio,
            few,
            int(local_steps) if alike else few,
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
        averaged = _averaged(generator, {s: replies[s].generator for s in shares}, shares)
        if alike:
            # No correction: over a long local run, its noise would push every step the same way.
            velocity = _MOMENTUM * velocity + averaged.weights - generator.weights
            averaged = Progress((generator.weights + velocity).round(6))
        generator = averaged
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


class FederatedNetworks:
    """Sources for PFCP as its paper configures it. Pass this to `fit` as `sources`.

    `fit` then trains the sources' engression and the density ratio's classifier through encoded
    messages. Every site, the target too, releases weights and gradients, so each needs a policy
    with `allow_networks`.

    Parameters
    ----------
    rounds : int, default=20
        Of federated training.
    local_steps : int, default=60
        That each source takes on the generator in a round. The classifier gets at most 10, and so
        does the generator if the sources' scores lie far apart.

    Examples
    --------
    ::

        cp = PersonalizedConformalRegressor(
            conformity_score="absolute", distribution=Engression(),
            policy=Policy(allow_networks=True),
        )
        sources = FederatedNetworks().add(cp, X_south, y_south, site="south")
        cp.fit(X, y, sources=sources, site="north").conformalize(X_cal, y_cal)
    """

    def __init__(self, *, rounds: int = ROUNDS, local_steps: int = LOCAL_STEPS) -> None:
        self.rounds = rounds
        self.local_steps = local_steps
        self._sites: dict[str, Answerer] = {}

    def add(
        self, cp: Any, X: Any, y: Any, *, site: str, predictions: Any = None, groups: Any = None
    ) -> Self:
        """Add a source, with the arguments of its `summarize`.

        Parameters
        ----------
        cp : PersonalizedConformalRegressor or PersonalizedConformalClassifier
            That site's estimator, which gives its predictor, score, study and policy.
        X : DataFrame or array of shape (n_rows, n_columns)
            The explanatory columns, as a pandas or polars frame or an array.
        y : array-like of shape (n_rows,)
            The outcome.
        site : str
            The site's name.
        predictions : array-like of shape (n_rows,) or (n_rows, k), optional
            A model's predictions for these rows, in place of an `estimator`: points, quantiles or
            class probabilities.
        groups : array-like of shape (n_rows,), optional
            Labels of rows that belong together, such as one patient's. By default the study's id
            column of `X`, if it names one. False says that all rows are independent.

        Returns
        -------
        self
            These sources.
        """
        if not isinstance(cp, ConformalEstimator):
            raise InputError("cp must be a PersonalizedConformalRegressor or Classifier.")
        settings = settings_of(cp)
        rows = settings.rows(X, y, predictions, groups, None, site_name(site))
        if rows.event is not None:
            raise InputError("The networks take no censored times. Exchange summaries instead.")
        door = Site(rows, site=site, policy=settings.policy)
        data = door.data
        if data.site in self._sites:
            raise InputError(f"Site {data.site!r} was added already. Give each site its own name.")
        require_networks(data)
        scores = site_scores(settings, data)
        self._sites[data.site] = network_answerer(door, scores, settings.score_name)
        return self

    def lend(
        self,
        rows: ScoreFeatures,
        scores: Floats,
        *,
        site: str,
        score: str,
        seed: int,
        policy: Policy | None,
    ) -> Borrowed:
        """Run the rounds for the target `site`. The target's `fit` calls this."""
        door = Site(
            make_rows(np.empty((len(scores), 0)), scores, table=rows.table),
            site=site,
            policy=policy,
        )
        # A source of the target's name may hold its calibration rows.
        sites = {k: v for k, v in self._sites.items() if column_key(k) != column_key(site)}
        sites[site] = network_answerer(door, door.data.y, score)
        trained = train_networks(
            LocalFederation(sites),
            target=site,
            rounds=self.rounds,
            local_steps=self.local_steps,
            seed=seed,
        )
        return trained.lend(rows, scores, site=site, score=score)
