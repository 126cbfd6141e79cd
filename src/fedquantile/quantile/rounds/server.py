"""The coordinator's step of the rounds, for all of a study's models at once. It does no I/O.

Every answer repeats the points that it is about, and the next step is taken from those. So the
answers so far are the whole state, and another processor's last bits change nothing.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fedquantile.disclosure.federation import Federation
from fedquantile.disclosure.messages.sums import Query, RoundAnswer, RoundRequest, Sums
from fedquantile.errors import NotIdentifiedError, SummaryError, quoted
from fedquantile.quantile.rounds.search import Search

_START_AGAIN = "To start the rounds again, combine the summaries alone."


class RoundsServer:
    """Give `receive` the answers to each `request`, until there is none."""

    def __init__(self, study: str | None, models: Mapping[str, Sequence[Search]]) -> None:
        self.answered = 0
        self._study = study
        self._models = models

    def request(self) -> RoundRequest | None:
        """What the searches that have not settled ask next."""
        asked = {
            name: queries
            for name, searches in self._models.items()
            if (queries := tuple(one.query for one in searches if one.query is not None))
        }
        number = self.answered + 1
        return RoundRequest(study=self._study, number=number, models=asked) if asked else None

    def check(self, answers: Mapping[str, RoundAnswer], names: Mapping[str, str]) -> None:
        """Refuse any of a round's answers that do not fit. Both mappings are by site."""
        number = self.answered + 1
        for site, answer in answers.items():
            if (answer.site, answer.study, answer.number) != (site, self._study, number):
                raise SummaryError(f"{names[site]} is not an answer to request {number}.")
        for model, search in self._searches():
            sums = _sums_for(search, model, answers)
            for site in search.sites if search.query is not None else sums:
                if site in answers:
                    _require_fitting(sums.get(site), search.first, site, names[site])
            if sums:
                _require_same_points(search, sums, names)

    def receive(self, answers: Mapping[str, RoundAnswer]) -> None:
        """Take a round's checked answers. A site that was asked and is not among them has left."""
        self.answered += 1
        for model, search in self._searches():
            if (sums := _sums_for(search, model, answers)) or search.query is not None:
                search.receive(sums)

    def run(self, federation: Federation, most: int) -> None:
        """Ask until the slopes settle, or `most` times. A site that misses a round has left."""
        while self.answered < most and (request := self.request()):
            answers = federation.ask(request, RoundAnswer, request.sites)
            if not answers:
                raise NotIdentifiedError(
                    f"None of the sites {quoted(request.sites)} answered. See their logs."
                )
            self.check(answers, {site: f"The answer of site {site!r}" for site in answers})
            self.receive(answers)

    def _searches(self) -> list[tuple[str, Search]]:
        return [(model, search) for model, each in self._models.items() for search in each]


def _sums_for(search: Search, model: str, answers: Mapping[str, RoundAnswer]) -> dict[str, Sums]:
    there = (answers[site] for site in search.sites if site in answers)
    return {answer.site: answer.models[model] for answer in there if model in answer.models}


def _require_fitting(sums: Sums | None, first: Query, site: str, name: str) -> None:
    if sums is not None and not sums.mark.same_rows(first.sites[site]):
        raise SummaryError(
            f"{name} is stale: it rests on other rows than the summary of site {site!r}. Give the "
            f"summary that it goes with. {_START_AGAIN}"
        )
    if (
        sums is None
        or (sums.query.columns, sums.query.smoothed) != (first.columns, first.smoothed)
        or not np.array_equal(sums.query.quantiles, first.quantiles)
    ):
        raise SummaryError(
            f"{name} is stale: its request was made from other summaries, or for another method. "
            f"{_START_AGAIN}"
        )


def _require_same_points(
    search: Search, sums: Mapping[str, Sums], names: Mapping[str, str]
) -> None:
    """Sums add up only at the same slopes. Those that are asked for now show which are stale."""
    spreads = np.sqrt(np.mean([one.covariance.diagonal() for one in sums.values()], axis=0))

    def others(query: Query) -> list[str]:
        slack = 1e-7 * np.abs(query.points * spreads).max()
        return [
            names[site]
            for site, one in sums.items()
            if one.query.points.shape != query.points.shape
            or np.abs((one.query.points - query.points) * spreads).max() > slack
        ]

    if stale := others(next(iter(sums.values())).query):
        if search.query is not None and len(others(search.query)) < len(sums):
            stale = others(search.query)
        raise SummaryError(
            f"{', '.join(stale)}: stale, as an answer to another request than the other sites "
            f"answered. Have it answer theirs. {_START_AGAIN}"
        )
