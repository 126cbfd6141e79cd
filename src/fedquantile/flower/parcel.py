"""The signed wrapper in which encoded messages travel, and the reasons why one does not come.

Flower authenticates a node's calls, but takes its word for who sent a message. So the
coordinator signs each request for one site, and that site signs its reply.
"""

import enum
import hashlib
from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

import msgspec
from msgspec.structs import replace

from fedquantile.flower import certificates
from fedquantile.flower.certificates import PrivateKey

Step: TypeAlias = Literal["summarize", "round", "personalize", "finish", "abort"]

# Keeps these signatures apart from those that Flower makes with a site's key.
_CONTEXT = b"fedquantile parcel 1\n"


class Absence(enum.Enum):
    """Why a site did not answer. A site can say no more about a fault than one of these."""

    NEVER_CONNECTED = "never-connected"
    DISCONNECTED = "disconnected"
    TIMED_OUT = "timed-out"
    INVALID_REPLY = "invalid-reply"
    UNKNOWN_REQUEST = "unknown-request"
    OTHER_STUDY = "other-study"
    POLICY = "policy"
    ROSTER = "roster"
    ROUND_LIMIT = "round-limit"
    MISSING_EXTRA = "missing-extra"
    NO_QUANTILE_PART = "no-quantile-part"
    DATA = "data"
    FAILED = "failed"

    @property
    def meaning(self) -> str:
        return _MEANINGS[self]


_MEANINGS = {
    Absence.NEVER_CONNECTED: "did not connect in time",
    Absence.DISCONNECTED: "lost its connection",
    Absence.TIMED_OUT: "did not answer in time",
    Absence.INVALID_REPLY: "sent a reply that is damaged, or not its own",
    Absence.UNKNOWN_REQUEST: "could not read the request, or does not know its sender",
    Absence.OTHER_STUDY: "has approved another study, not this one",
    Absence.POLICY: "refused: its policy or its columns do not allow the release",
    Absence.ROSTER: "refused: it is too small for a summary, and was not given the roster's code",
    Absence.ROUND_LIMIT: "refused: it has answered as many rounds as it allows",
    Absence.MISSING_EXTRA: "lacks an extra that the method needs",
    Absence.NO_QUANTILE_PART: "sent a summary that has no quantile part",
    Absence.DATA: "could not do this with its rows (the cause is shown there)",
    Absence.FAILED: "failed (the cause is shown there)",
}


def described(absences: Mapping[str, Absence], most: int = 8) -> str:
    """Absent sites and their reasons, for a message."""
    each = [f"{site!r} {why.meaning}" for site, why in absences.items()]
    return "; ".join(each[:most]) + (f"; and {len(each) - most} more" if len(each) > most else "")


class Parcel(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A request to `site`, or its reply, which repeats the request's `nonce`.

    `messages` are exactly the bytes that the files would hold.
    """

    site: str
    study: str
    step: Step
    nonce: bytes
    messages: tuple[bytes, ...] = ()
    refusal: Absence | None = None
    target: str | None = None  # the site whose networks a round trains
    timeout: float = 0  # the seconds for which the coordinator waits for the reply


class Sealed(NamedTuple):
    """A parcel on its way. Flower stores `messages` once, however many sites are sent them."""

    label: bytes = b""
    signature: bytes = b""
    messages: tuple[bytes, ...] = ()


def seal(parcel: Parcel, key: PrivateKey) -> Sealed:
    label = msgspec.msgpack.encode(replace(parcel, messages=()))
    return Sealed(label, certificates.sign(key, _signed(label, parcel.messages)), parcel.messages)


def unseal(sealed: Sealed, public_key: str) -> Parcel | None:
    """The parcel, if that key signed it. Nothing is parsed before the signature is checked."""
    label, signature, messages = sealed
    if not certificates.is_signed(public_key, _signed(label, messages), signature):
        return None
    try:
        return replace(msgspec.msgpack.decode(label, type=Parcel), messages=messages)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None


def _signed(label: bytes, messages: tuple[bytes, ...]) -> bytes:
    return _CONTEXT + b"".join(hashlib.sha256(part).digest() for part in (label, *messages))
