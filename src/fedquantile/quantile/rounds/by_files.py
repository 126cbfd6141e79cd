"""Rounds whose answers come as files: all of them, every time, in any order."""

from collections import defaultdict
from collections.abc import Collection, Sequence

from fedquantile.disclosure.messages.sums import RoundAnswer
from fedquantile.errors import SummaryError, quoted
from fedquantile.quantile.rounds.server import RoundsServer


def replay(
    server: RoundsServer,
    files: Sequence[tuple[str, RoundAnswer]],
    study: str,
    sites: Collection[str],
) -> None:
    """Step a new server through the answers, by file name, of the `sites` that have a summary."""
    rounds: dict[int, dict[str, str]] = defaultdict(dict)
    for name, answer in files:
        if answer.study != study:
            raise SummaryError(
                f"{name} is an answer for another study, or another version of it. Leave it out."
            )
        if answer.site not in sites:
            raise SummaryError(
                f"{name} is an answer of site {answer.site!r}, which has no summary in this fit. "
                "Add its summary, or leave the answer out."
            )
        if twin := rounds[answer.number].get(answer.site):
            raise SummaryError(
                f"{name} and {twin} are both answers of site {answer.site!r} to request "
                f"{answer.number}. Keep one."
            )
        rounds[answer.number][answer.site] = name
    by_name = dict(files)
    for number in range(1, max(rounds, default=0) + 1):
        names, request = rounds[number], server.request()
        answers = {site: by_name[name] for site, name in names.items()}
        # First, since a stale answer may be why another seems to be missing.
        server.check(answers, names)
        asked = request.sites if request else ()
        if missing := [site for site in asked if site not in names]:
            raise SummaryError(
                f"The answer of site {quoted(missing, 20)} to request {number} is missing. Add it, "
                "or go on without that site by leaving out its summary and answers. If the request "
                "did not ask it, combine the summaries alone to start the rounds again."
            )
        server.receive(answers)
