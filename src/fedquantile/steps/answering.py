"""A site's answer to a request of a study, by files or live."""

from typing import Any

from fedquantile.disclosure import codec
from fedquantile.disclosure.messages.sums import RoundAnswer, RoundRequest
from fedquantile.disclosure.site import Door
from fedquantile.errors import PolicyError
from fedquantile.quantile.rounds.site import sums_steps


def answer(door: Door, request: bytes) -> bytes:
    """The answer, which may leave once the door has logged it under its `cap`."""
    data, asked = door.data, codec.decode(request, RoundRequest, source="The request")
    assert data.study is not None
    # Each further quantile would be further points, which the cap does not count.
    planned = {model.name: {*model.quantiles} for model in door.plan}
    queries = asked.queries_to(data.site).items()
    listed = all({*one.quantiles} <= planned.get(name, set()) for name, one in queries)
    if asked.study == data.study.fingerprint and not listed:
        raise PolicyError(
            f"The request asks site {data.site!r} about quantiles that the study does not list."
        )
    return door.answer(sums_steps(door), request)


def cap(door: Door, content: bytes) -> dict[str, Any]:
    """The door's arguments for logging an answer: each of its points counts."""
    points = codec.decode(content, RoundAnswer).points
    return {"count": points, "most": door.data.policy.max_answers}
