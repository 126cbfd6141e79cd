"""Methods of several rounds: how a server step reaches the sites' steps, without their rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol, TypeAlias, TypeVar

from fedquantile.disclosure import codec
from fedquantile.disclosure.message import Message

R = TypeVar("R", bound=Message)

Answerer: TypeAlias = Callable[[bytes], bytes]  # a site's end of a round


class Federation(Protocol):
    """All that a server step knows of the sites."""

    def ask(
        self, request: Message, reply: type[R], sites: Sequence[str] | None = None
    ) -> dict[str, R]:
        """One round: the replies of `sites` (by default all), less any that dropped out."""


class LocalFederation:
    """Sites in this process, reached through the same bytes as over a network."""

    def __init__(self, sites: Mapping[str, Answerer]) -> None:
        self._sites = sites
        self.rounds = 0

    def ask(
        self, request: Message, reply: type[R], sites: Sequence[str] | None = None
    ) -> dict[str, R]:
        self.rounds += 1
        data = codec.encode(request)
        return {
            site: codec.decode(self._sites[site](data), reply, source=f"Site {site!r}")
            for site in (self._sites if sites is None else sites)
        }
