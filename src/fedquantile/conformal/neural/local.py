"""PFCP's networks trained in federated rounds, with every site in this process."""

from typing import Any, Self

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.conformal.estimator import ConformalEstimator
from fedquantile.conformal.neural.server import LOCAL_STEPS, ROUNDS, train_networks
from fedquantile.conformal.neural.site import network_answerer, require_networks
from fedquantile.conformal.protocols import BorrowedScores, ScoreFeatures
from fedquantile.conformal.settings import settings_of
from fedquantile.conformal.source import site_scores
from fedquantile.disclosure.federation import Answerer, LocalFederation
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.screen import site_name
from fedquantile.disclosure.site import Door
from fedquantile.errors import InputError
from fedquantile.study.names import column_key
from fedquantile.tables.rows import make_rows


class FederatedNetworks:
    """Sources for PFCP as its paper configures it. Pass this to `fit` as `sources`.

    `fit` then trains the sources' engression and the density ratio's classifier through encoded
    messages. Every site, the target too, releases weights and gradients, so each needs a policy
    with `allow_networks`.

    Parameters
    ----------
    rounds : int, default=20
        Of federated training.
    local_steps : int, default=10
        That each site takes on the classifier in a round. The generator gets six times as many,
        up to 200, unless the sources' scores lie far apart.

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
        door = Door(rows, site=site, policy=settings.policy)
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
    ) -> BorrowedScores:
        """Run the rounds for the target `site`. The target's `fit` calls this."""
        door = Door(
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
