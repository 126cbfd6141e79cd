"""The signed wrapper in which encoded messages travel, and the reasons why one does not come.

Flower authenticates a node's calls, but takes its word for who sent a message. So the
coordinator signs each request for one site, and that site signs its reply.
"""

import enum
from typing import Literal, TypeAlias

import msgspec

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
    ROUND_LIMIT = "round-limit"
    MISSING_EXTRA = "missing-extra"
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
    Absence.POLICY: "refused: its policy forbids the release",
    Absence.ROUND_LIMIT: "refused: it has answered as many rounds as it allows",
    Absence.MISSING_EXTRA: "lacks an extra that the method needs",
    Absence.DATA: "could not do this with its rows; the cause is shown at the site",
    Absence.FAILED: "failed; the cause is shown at the site",
}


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


def seal(parcel: Parcel, key: PrivateKey) -> bytes:
    body = msgspec.msgpack.encode(parcel)
    signature = certificates.sign(key, _CONTEXT + body)
    return bytes([len(signature)]) + signature + body


def unseal(data: bytes, public_key: str) -> Parcel | None:
    """The parcel, if that key signed it. Nothing is parsed before the signature is checked."""
    end = 1 + int.from_bytes(data[:1])
    signature, body = data[1:end], data[end:]
    if not certificates.is_signed(public_key, _CONTEXT + body, signature):
        return None
    try:
        return msgspec.msgpack.decode(body, type=Parcel)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
