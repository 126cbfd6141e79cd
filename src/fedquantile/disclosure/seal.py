"""Sealing a site's numbers, so that only the total over a roster of sites can be read.

Each pair of sites derives a mask from its shared secret and the hash of the whole request. One adds
it and the other subtracts it. docs/sealing.md has the protocol.
"""

import base64
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeVar

import msgspec
import numpy as np
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from msgspec.structs import replace

from fedquantile.arrays import Floats
from fedquantile.disclosure import codec
from fedquantile.disclosure.messages.totals import Answer, Member, SealedCounts
from fedquantile.errors import InputError, SummaryError

S = TypeVar("S", Member, Answer, SealedCounts)

# A number is 16 bytes, of which 40 bits follow the point. The offset keeps it positive, and leaves
# room for the sum of a whole roster, so that nothing carries into the next number.
_BYTES, _UNIT, _OFFSET = 16, 2**40, 2**110
LARGEST = _OFFSET / _UNIT


class SealKeys:
    """A site's two private keys: the one by which it is known, and the one for its masks."""

    def __init__(self, signing: bytes, exchange: bytes = bytes(32)) -> None:
        self._signing = Ed25519PrivateKey.from_private_bytes(signing)
        self._exchange = X25519PrivateKey.from_private_bytes(exchange)
        self.signing_key = self._signing.public_key().public_bytes_raw().hex()
        self._shared: dict[str, bytes] = {}

    def signed(self, message: S) -> S:
        if isinstance(message, Member):
            exchange = self._exchange.public_key().public_bytes_raw().hex()
            message = replace(message, signing_key=self.signing_key, exchange_key=exchange)
        return replace(message, signature=self._signing.sign(_content(message)).hex())

    def seal(
        self, site: str, numbers: Floats, roster: Sequence[Member], label: str, spoilt: int = 0
    ) -> str:
        """The numbers under the masks of `label`, which names the request and what they are.

        The last `spoilt` are replaced by random ones, so that not even their total can be read.
        """
        if not (np.abs(numbers) < LARGEST).all():
            raise InputError(
                f"At site {site!r} a sum is too large to be sealed (an overflow), so nothing was "
                "released. Look for a wild value or a missing code in the table."
            )
        # The first number is the check word: in a true total it is zero.
        whole = (_OFFSET + round(number * _UNIT) for number in [0.0, *numbers.tolist()])
        plain = b"".join(one.to_bytes(_BYTES, "little") for one in whole)
        total = int.from_bytes(
            plain[: len(plain) - spoilt * _BYTES] + self._random(label, spoilt * _BYTES), "little"
        )
        for other in roster:
            if other.site != site:
                # With the names, or a site that copied a third's key would cancel that one's mask.
                pair = f"{label} {sorted([site, other.site])}"
                mask = int.from_bytes(_stream(self._secret(other), pair, len(plain)), "little")
                total += mask if site < other.site else -mask
        return base64.b64encode((total % 256 ** len(plain)).to_bytes(len(plain), "little")).decode()

    def _random(self, label: str, size: int) -> bytes:
        return _stream(self._exchange.private_bytes_raw(), f"spoilt {label}", size)

    def _secret(self, other: Member) -> bytes:
        if other.exchange_key not in self._shared:
            try:
                public = X25519PublicKey.from_public_bytes(bytes.fromhex(other.exchange_key))
                self._shared[other.exchange_key] = self._exchange.exchange(public)
            except ValueError:
                raise SummaryError(
                    f"The key of site {other.site!r} is not valid. Ask for a new request."
                ) from None
        return self._shared[other.exchange_key]


def is_signed(message: S, by: Member) -> bool:
    try:
        key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(by.signing_key))
        key.verify(bytes.fromhex(message.signature), _content(message))
    except (InvalidSignature, ValueError):
        return False
    return True


def opened(sealed: Sequence[str]) -> Floats:
    """The total of a whole roster's sealed numbers."""
    total, sizes = 0, set()
    for text in sealed:
        try:
            data = base64.b64decode(text, validate=True)
        except ValueError:
            data = b""
        total += int.from_bytes(data, "little")
        sizes.add(len(data))
    size, offset = max(sizes), len(sealed) * _OFFSET
    plain = (total % 256**size).to_bytes(size, "little")
    whole = [
        int.from_bytes(plain[j : j + _BYTES], "little") - offset for j in range(0, size, _BYTES)
    ]
    if len(sizes) > 1 or whole[:1] != [0]:
        raise SummaryError(
            "The answers do not add up (their check word is wrong), so some site was sent another "
            "request or another roster. Have all sites answer the same request."
        )
    return np.array([one / _UNIT for one in whole[1:]])


def roster_code(keys: Mapping[str, str]) -> str:
    """What the sites compare by another channel: a hash of each one's name and signing key."""
    text = base64.b32encode(
        hashlib.sha256(msgspec.json.encode(sorted(keys.items()))).digest()
    ).decode()
    return "-".join(text[start : start + 5] for start in range(0, 25, 5))


def signing_keys(roster: Iterable[Member]) -> dict[str, str]:
    return {member.site: member.signing_key for member in roster}


def _stream(secret: bytes, label: str, size: int) -> bytes:
    key = HKDF(SHA256(), 32, None, f"fedquantile {label}".encode()).derive(secret)
    return Cipher(ChaCha20(key, bytes(16)), None).encryptor().update(bytes(size))


def _content(message: S) -> bytes:
    unsigned = replace(message, signature="")
    return (
        f"fedquantile {type(message).__name__} {codec.checksum([codec.to_body(unsigned)])}".encode()
    )
