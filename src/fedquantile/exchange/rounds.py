"""Methods of several rounds: how a server step reaches the sites' steps, without their rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias, TypeVar

from fedquantile.errors import SummaryError
from fedquantile.exchange import codec
from fedquantile.exchange.message import Message

R = TypeVar("R", bound=Message)

# For each type of request that a site answers, its step, with the site's data already bound.
Steps: TypeAlias = Mapping[type[Message], Callable[[Any], Message]]


class Federation(Protocol):
    """All that a server step knows of the sites."""

    def ask(
        self, request: Message, reply: type[R], sites: Sequence[str] | None = None
    ) -> dict[str, R]:
        """One round: the replies of `sites` (by default all), less any that dropped out."""


def answer(steps: Steps, request: bytes) -> bytes:
    """A site's end of one round."""
    kind = codec.kind_of(request, source="The request")
    for cls, step in steps.items():
        if kind == cls.KIND:
            return codec.encode(step(codec.decode(request, cls, source="The request")))
    raise SummaryError(f"This site answers no request of kind {kind!r}.")


class LocalFederation:
    """Sites in this process, reached through the same bytes as over a network."""

    def __init__(self, sites: Mapping[str, Steps]) -> None:
        self._sites = sites
        self.rounds = 0

    def ask(
        self, request: Message, reply: type[R], sites: Sequence[str] | None = None
    ) -> dict[str, R]:
        self.rounds += 1
        data = codec.encode(request)
        return {
            site: codec.decode(answer(self._sites[site], data), reply, source=f"Site {site!r}")
            for site in (self._sites if sites is None else sites)
        }
