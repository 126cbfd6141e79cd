"""What a site computes in a live study, by the same steps as the commands that write files."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from fedquantile.conformal.neural import site as networks
from fedquantile.conformal.neural.engression import Engression
from fedquantile.conformal.neural.fitted import TrainedNetworks
from fedquantile.exchange import codec, rounds
from fedquantile.exchange.policy import Policy
from fedquantile.exchange.quantile_rounds import SumsRequest
from fedquantile.exchange.screen import SiteData
from fedquantile.exchange.summary import Summary
from fedquantile.quantile import rounds_site
from fedquantile.schema.study import Study
from fedquantile.workflow import steps
from fedquantile.workflow.site_rows import SiteRows


class SiteWork:
    """A site's rows under its own policy. Its summary is made at once, so faults show early."""

    def __init__(
        self,
        study: Study,
        rows: SiteRows,
        *,
        site: str,
        policy: Policy,
        output: Path,
        seed: int = 0,
        calibration_share: float | None = None,
    ) -> None:
        self.study = study
        self.output = output
        self.data = steps.site_data(study, rows, site=site, policy=policy)
        self.predictor: steps.Predictor | None = None
        self._rows = rows
        self._seed = seed
        self._share = calibration_share
        self._neural = steps.predictor_for(study, seed=seed, **neural_settings(study))
        self._split = self._neural._split(rows.y, rows.groups, calibration_share, rows.predictions)
        summary = steps.summarize_data(self.data, predictions=rows.predictions, seed=seed)
        self.summary = codec.encode(summary)

    def answer(self, request: bytes, *, as_target: bool) -> bytes:
        """One round: of sums, or of training this site's networks or another's."""
        if codec.kind_of(request, source="The request") == SumsRequest.KIND:
            return rounds.answer(rounds_site.site_steps(self.data), request)
        networks.require_networks(self.data)
        return rounds.answer(self._as_target if as_target else self._as_source, request)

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
        predictor = steps.personalize(
            self.study,
            self._rows,
            sources,
            site=self.data.site,
            seed=self._seed,
            calibration_share=self._share,
            **settings,
        )
        predictor.save(self.output)
        self.predictor = predictor

    @cached_property
    def _as_source(self) -> rounds.Steps:
        return self._network_steps(self.data, self._rows)

    @cached_property
    def _as_target(self) -> rounds.Steps:
        """On the fitting rows only: networks that saw calibration rows would void the guarantee."""
        rows = self._rows.take(self._split.fitting)
        data = steps.site_data(self.study, rows, site=self.data.site, policy=self.data.policy)
        return self._network_steps(data, rows)

    def _network_steps(self, data: SiteData, rows: SiteRows) -> rounds.Steps:
        scores = self._neural._site_scores(data, predictions=rows.predictions)
        return networks.site_steps(data, scores, self._neural._score_name())


def neural_settings(study: Study) -> dict[str, Any]:
    """PFCP as its paper configures it."""
    score = {"conformity_score": "absolute"} if study.task == "regression" else {}
    return {"distribution": Engression(), **score}
