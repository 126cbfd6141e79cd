"""PFCP's networks trained in federated rounds, with every site in this process."""

from typing import Any, Self

from fedquantile.arrays import Floats
from fedquantile.conformal.neural.server import LOCAL_STEPS, ROUNDS, train_networks
from fedquantile.conformal.neural.site import require_networks, site_steps
from fedquantile.conformal.protocols import Borrowed, Rows
from fedquantile.errors import InputError
from fedquantile.estimators.personalized.base import ConformalEstimator
from fedquantile.exchange.policy import Policy, as_policy
from fedquantile.exchange.rounds import LocalFederation, Steps
from fedquantile.exchange.screen import screen
from fedquantile.schema.names import column_key


class FederatedNetworks:
    """Sources for PFCP as its paper configures it. Pass this to `fit` as `sources`.

    `fit` then trains the sources' engression and the density ratio's classifier in `rounds` rounds
    of `local_steps` steps, through encoded messages. It needs the `neural` extra. Every site, the
    target too, releases weights and gradients, so each needs a policy with `allow_networks`.

    Example::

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
        self._sites: dict[str, Steps] = {}

    def add(
        self, cp: Any, X: Any, y: Any, *, site: str, predictions: Any = None, groups: Any = None
    ) -> Self:
        """Add a source, with the arguments of its `summarize`.

        `cp` is that site's personalized regressor or classifier, which gives its predictor, score,
        study and policy.
        """
        if not isinstance(cp, ConformalEstimator):
            raise InputError("cp must be a PersonalizedConformalRegressor or Classifier.")
        study, policy = cp._settings().study, as_policy(cp.policy)
        data = screen(X, y, site=site, study=study, policy=policy, task=cp._TASK, groups=groups)
        if data.site in self._sites:
            raise InputError(f"Site {data.site!r} was added already. Give each site its own name.")
        require_networks(data)
        scores = cp._site_scores(data, X=X, predictions=predictions)
        self._sites[data.site] = site_steps(data, scores, cp._score_name())
        return self

    def lend(
        self, rows: Rows, scores: Floats, *, site: str, score: str, seed: int, policy: Policy
    ) -> Borrowed:
        """Run the rounds for the target `site`. The target's `fit` calls this."""
        data = screen(rows.table, scores, site=site, study=None, policy=policy)
        # A source of the target's name may hold its calibration rows.
        sites = {k: v for k, v in self._sites.items() if column_key(k) != column_key(site)}
        sites[site] = site_steps(data, scores[data.rows], score)
        trained = train_networks(
            LocalFederation(sites),
            target=site,
            rounds=self.rounds,
            local_steps=self.local_steps,
            seed=seed,
        )
        return trained.lend(rows, scores, site=site, score=score)
