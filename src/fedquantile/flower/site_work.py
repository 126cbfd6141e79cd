"""What a site computes in a live study, by the same steps as the commands that write files."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from fedquantile.conformal.neural import site as networks
from fedquantile.conformal.neural.engression import Engression
from fedquantile.conformal.neural.network import TrainedNetworks
from fedquantile.conformal.restore import Personalized
from fedquantile.conformal.settings import settings_of
from fedquantile.conformal.source import site_scores
from fedquantile.disclosure import codec
from fedquantile.disclosure.federation import Answerer
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.messages.totals import Request
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.site import Site
from fedquantile.quantile.totals.answering import SealedAnswer, sealed_answer
from fedquantile.steps import personalizing, summarizing
from fedquantile.study.study import Study
from fedquantile.tables.rows import Rows


class SiteWork:
    """A site's rows under its own policy. Its summary is made at once, so faults show early."""

    def __init__(
        self,
        study: Study,
        rows: Rows,
        *,
        site: str,
        policy: Policy,
        output: Path,
        seed: int = 0,
        calibration_share: float | None = None,
        log: Path | None = None,
    ) -> None:
        self.study = study
        self.output = output
        self.site = Site(rows, site=site, policy=policy, log=log)
        self.predictor: Personalized | None = None
        self._rows = rows
        self._seed = seed
        self._share = calibration_share
        self._neural = settings_of(
            personalizing.predictor_for(study, seed=seed, **neural_settings(study))
        )
        self.split = self._neural.split(rows, calibration_share)
        summary = summarizing.study_summary(self.site, seed=seed)
        exact = "figures" * bool(summary.rows.used and not summary.noise)
        self.summary = SealedAnswer(codec.encode(summary), {"exact": exact})

    def answer(self, request: Request, code: str | None) -> SealedAnswer:
        """Its part of some totals. `code` is the roster's, if the site has it from the others."""
        return sealed_answer(self.site, request, code, must_confirm=False)

    def train(self, request: bytes, *, as_target: bool) -> SealedAnswer:
        """One round of training networks."""
        networks.require_networks(self.site.data)
        return SealedAnswer((self._as_target if as_target else self._as_source)(request), {})

    def personalize(self, messages: Sequence[bytes]) -> None:
        """Write the site's predictor, from all summaries or from the networks trained for it."""
        source = "A message from the coordinator"
        sources: Any
        settings: dict[str, Any] = {}
        if len(messages) == 1 and codec.kind_of(messages[0], source=source) == TrainedNetworks.KIND:
            sources = codec.decode(messages[0], TrainedNetworks, source=source)
            settings = neural_settings(self.study)
        else:
            sources = [codec.decode(message, Summary, source=source) for message in messages]
        predictor = personalizing.personalize(
            self._rows,
            sources,
            site=self.site.data.site,
            seed=self._seed,
            calibration_share=self._share,
            **settings,
        )
        predictor.save(self.output)
        self.predictor = predictor

    @cached_property
    def _as_source(self) -> Answerer:
        return self._answerer(self.site)

    @cached_property
    def _as_target(self) -> Answerer:
        """On the fitting rows only: networks that saw calibration rows would void the guarantee."""
        rows, data = self._rows.take(self.split.fitting), self.site.data
        return self._answerer(Site(rows, site=data.site, policy=data.policy))

    def _answerer(self, site: Site) -> Answerer:
        scores = site_scores(self._neural, site.data)
        return networks.network_answerer(site, scores, self._neural.score_name)


def neural_settings(study: Study) -> dict[str, Any]:
    """PFCP as its paper configures it."""
    score = {"conformity_score": "absolute"} if study.task == "regression" else {}
    return {"distribution": Engression(), **score}
