"""The coordinator's view of the sites: signed requests out, checked replies in, and a quorum."""

import secrets
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Protocol, TypeVar

from fedquantile.disclosure import codec
from fedquantile.disclosure.message import Message
from fedquantile.errors import InputError, SummaryError
from fedquantile.flower.certificates import PrivateKey
from fedquantile.flower.environment import QuorumError
from fedquantile.flower.keys import Card
from fedquantile.flower.parcel import Absence, Parcel, Sealed, Step, described, seal, unseal

T = TypeVar("T")
R = TypeVar("R", bound=Message)

# A site that is absent for one of these is asked nothing more. One that refused may still do
# the next stage.
_OUT_OF_TOUCH = {Absence.NEVER_CONNECTED, Absence.DISCONNECTED, Absence.TIMED_OUT}
_FAREWELL_SECONDS = 30


class Transport(Protocol):
    def online(self) -> set[str]:
        """The sites that are connected now."""

    def exchange(
        self, parcels: Mapping[str, Sealed], timeout: float
    ) -> dict[str, Sealed | Absence]:
        """Each site's reply to its parcel, or why there is none after `timeout` seconds."""


def checked_quorum(quorum: int | None, invited: int) -> int:
    """By default every invited site is needed."""
    if quorum is not None and not 1 <= quorum <= invited:
        raise InputError(f"--quorum must lie between 1 and the {invited} sites; got {quorum}.")
    return invited if quorum is None else quorum


class Session:
    """One study's dealings with the invited sites. `stages` records who took part in each."""

    def __init__(
        self,
        transport: Transport,
        cards: Sequence[Card],
        key: PrivateKey,
        *,
        study: str,
        quorum: int | None,
        timeout: float,
        progress: Callable[[str], None],
    ) -> None:
        self.cards = {card.site: card for card in cards}
        self.study = study
        self.quorum = checked_quorum(quorum, len(cards))
        self.timeout = timeout
        self.progress = progress
        self.stages: list[Stage] = []
        self._transport = transport
        self._key = key

    @property
    def absences(self) -> dict[str, Absence]:
        """The latest reason of each site that has missed any stage."""
        return {site: why for stage in self.stages for site, why in stage.absent.items()}

    def gather(self, wait: float) -> list[str]:
        """The sites that connect within `wait` seconds."""
        stage = self.stage("Connection", self.cards)
        deadline = time.monotonic() + wait
        greeted: set[str] = set()
        while True:
            online = self._transport.online()
            for site in sorted(online - greeted):
                self.progress(f"Site {site!r} is connected.")
            greeted |= online
            if online >= self.cards.keys() or time.monotonic() >= deadline:
                break
            time.sleep(0.5)
        for site in self.cards:
            if site not in online:
                gone = Absence.DISCONNECTED if site in greeted else Absence.NEVER_CONNECTED
                stage.drop(site, gone)
        stage.require_quorum()
        return stage.sites

    def stage(
        self,
        name: str,
        sites: Iterable[str],
        target: str | None = None,
        excused: Collection[str] = (),
    ) -> "Stage":
        """A new stage for those of `sites` that are still in touch.

        The `excused` may be unable to do it, and count towards the quorum even if they refuse.
        """
        lost = self.absences
        stage = Stage(self, name, list(sites), target, excused)
        stage.absent.update({s: lost[s] for s in stage.sites if lost.get(s) in _OUT_OF_TOUCH})
        self.stages.append(stage)
        stage.require_quorum()
        return stage

    def dismiss(self, *, completed: bool) -> None:
        """Tell every connected site that the study is over, and how it ended."""
        sites = sorted(self._transport.online())
        step: Step = "finish" if completed else "abort"
        self.send(step, (), sites, timeout=min(self.timeout, _FAREWELL_SECONDS))

    def send(
        self,
        step: Step,
        messages: Sequence[bytes],
        sites: Sequence[str],
        *,
        timeout: float,
        target: str | None = None,
    ) -> dict[str, tuple[bytes, ...] | Absence]:
        nonce = secrets.token_bytes(16)
        requests = {
            site: Parcel(site, self.study, step, nonce, tuple(messages), None, target, timeout)
            for site in sites
        }
        sealed = {site: seal(request, self._key) for site, request in requests.items()}
        replies = self._transport.exchange(sealed, timeout)
        return {site: self._open(request, replies[site]) for site, request in requests.items()}

    def _open(self, request: Parcel, data: Sealed | Absence) -> tuple[bytes, ...] | Absence:
        if isinstance(data, Absence):
            return data
        reply = unseal(data, self.cards[request.site].public_key)
        if reply is None or reply.site != request.site:
            return Absence.INVALID_REPLY
        # A site that could not open the request does not know its nonce.
        if reply.nonce != request.nonce and reply.refusal is not Absence.UNKNOWN_REQUEST:
            return Absence.INVALID_REPLY
        return reply.messages if reply.refusal is None else reply.refusal


class Stage:
    """Some rounds with one purpose. It is the `Federation` that a server step is given."""

    def __init__(
        self,
        session: Session,
        name: str,
        invited: Sequence[str],
        target: str | None,
        excused: Collection[str],
    ) -> None:
        self.name = name
        self.absent: dict[str, Absence] = {}
        self.rounds = 0
        self._session = session
        self._invited = invited
        self._target = target
        self._excused = excused

    @property
    def sites(self) -> list[str]:
        """Those that have answered every time, in the order of their cards."""
        return [site for site in self._invited if site not in self.absent]

    def ask(
        self, request: Message, reply: type[R], sites: Sequence[str] | None = None
    ) -> dict[str, R]:
        def read(site: str, messages: tuple[bytes, ...]) -> R:
            return only_message(site, messages, reply)

        return self.request("round", [codec.encode(request)], read, sites)

    def request(
        self,
        step: Step,
        messages: Sequence[bytes],
        read: Callable[[str, tuple[bytes, ...]], T],
        sites: Sequence[str] | None = None,
    ) -> dict[str, T]:
        """One round. A site whose reply is missing, or that `read` refuses, leaves the stage."""
        present = self.sites
        asked = present if sites is None else [site for site in sites if site in present]
        self.rounds += 1
        answers: dict[str, T] = {}
        replies = self._session.send(
            step, messages, asked, timeout=self._session.timeout, target=self._target
        )
        for site, reply in replies.items():
            if isinstance(reply, Absence):
                self.drop(site, reply)
                continue
            try:
                answers[site] = read(site, reply)
            except SummaryError as error:
                self._session.progress(str(error))
                self.drop(site, Absence.INVALID_REPLY)
        label = f"{self.name}, round {self.rounds}" if step == "round" else self.name
        self._session.progress(f"{label}: {len(answers)} of {len(asked)} sites answered.")
        self.require_quorum()
        return answers

    def drop(self, site: str, why: Absence) -> None:
        self.absent[site] = why
        self._session.progress(f"Site {site!r} {why.meaning}.")

    def require_quorum(self) -> None:
        refused = {site for site, why in self.absent.items() if why not in _OUT_OF_TOUCH}
        counted = {*self.sites, *refused.intersection(self._excused)}
        left, quorum = len(counted), self._session.quorum
        if left < quorum:
            missing = {s: why for s, why in self._session.absences.items() if s not in counted}
            raise QuorumError(
                f"{self.name}: {left} site(s) remain, below the quorum of {quorum} "
                f"({described(missing)}). Bring them back, or lower --quorum."
            )


def only_message(site: str, messages: tuple[bytes, ...], cls: type[R]) -> R:
    source = f"The reply of site {site!r}"
    if len(messages) != 1:
        raise SummaryError(f"{source} holds {len(messages)} messages, where one is needed.")
    return codec.decode(messages[0], cls, source=source)
