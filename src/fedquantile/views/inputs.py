"""Whatever a report is written from: a run, or any of a study's files."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from fedquantile.conformal.restore import Personalized
from fedquantile.disclosure.codec import digest
from fedquantile.disclosure.messages.description import Description
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.quantile.combined import model_state, whole_state
from fedquantile.quantile.federated import FederatedQuantileRegressor, each_model
from fedquantile.quantile.model import ModelState, Release
from fedquantile.steps.run import RunResult
from fedquantile.study.study import Study
from fedquantile.views.exposure import effects_table


@dataclass(frozen=True)
class ReportInputs:
    model: FederatedQuantileRegressor | None
    predictors: Sequence[Personalized]
    summaries: Sequence[Summary]
    run: RunResult | None
    refused: Sequence[str] = ()  # sites that could write no summary

    @property
    def absent(self) -> dict[str, str]:
        """The sites that are in no model, with the reason."""
        return {
            **dict.fromkeys(self.refused, "Its policy allowed no summary."),
            **(self.run.refused if self.run else {}),
            **(self.model.sites_left_out_ if self.model else {}),
        }

    @cached_property
    def models(self) -> list[FederatedQuantileRegressor]:
        """Each of a plan's models, or the one model."""
        return [] if self.model is None else each_model(self.model)

    @cached_property
    def states(self) -> list[ModelState]:
        """Of the models whose coefficients are identified."""
        return [model_state(model) for model in self.models if model.identified_]

    @cached_property
    def effects(self) -> pd.DataFrame:
        return effects_table(self.states)

    @cached_property
    def described(self) -> list[Summary]:
        """The summaries that Table 1 is of: none, unless all the model's are there."""
        if self.run is not None:
            return self.run.summaries
        if self.model is None or self.study is None:
            return []
        wanted = [release.checksum for release in whole_state(self.model).releases]
        return [self.given[key] for key in wanted] if self.given.keys() >= {*wanted} else []

    @property
    def description(self) -> Description | None:
        """The exact Table 1, if the model went on to sealed totals."""
        return None if self.model is None else whole_state(self.model).description

    @property
    def study(self) -> Study | None:
        if self.run is not None:
            return self.run.study
        return None if self.model is None else whole_state(self.model).study

    @property
    def outcome(self) -> str | None:
        if self.study is not None:
            return self.study.outcome
        names = {predictor.outcome_ for predictor in self.predictors}
        return names.pop() if len(names) == 1 else None

    @cached_property
    def given(self) -> dict[str, Summary]:
        """The summaries, by checksum."""
        return {digest(summary): summary for summary in self.summaries}

    @cached_property
    def releases(self) -> list[Release]:
        """Each distinct summary that was given, or that the model was combined from."""
        found = (
            {} if self.model is None else {r.checksum: r for r in whole_state(self.model).releases}
        )
        found |= {key: Release.of(one) for key, one in self.given.items() if key not in found}
        return sorted(found.values(), key=lambda release: release.site)


def site_of(predictor: Personalized) -> str:
    return predictor.site_ or "(unnamed site)"
