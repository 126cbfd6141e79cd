"""A folder of keys at each end, and the two public files that the ends swap.

The coordinator sends every site its invitation, and each site sends back its card.
No private key travels.
"""

import datetime
import ipaddress
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import ClassVar, NamedTuple

from fedquantile.disclosure import codec, seal
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.noise import site_key
from fedquantile.disclosure.screen import site_name
from fedquantile.disclosure.site import signing_secret
from fedquantile.errors import InputError
from fedquantile.files import read_bytes, write_atomic
from fedquantile.flower import certificates
from fedquantile.flower.certificates import PrivateKey

INVITATION = "invitation.json"
CARD = "card.json"
AUTHORITY = "authority.crt"
SERVER_CERTIFICATE = "server.crt"
SERVER_KEY = "server.key"
SITE_KEY = "site.key"
_COORDINATOR_KEY = "coordinator.key"
LISTEN = "listen.txt"
ROSTER_CODE = "roster.txt"
SITE_FILES = (INVITATION, CARD, AUTHORITY, SITE_KEY, ROSTER_CODE)

_LABEL = r"[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"


class Invitation(Message, frozen=True):
    """Where the coordinator is, and how a site knows it."""

    KIND: ClassVar[str] = "invitation"

    host: str
    port: int
    certificate: str
    public_key: str

    def __post_init__(self) -> None:
        _check_address(self.host, self.port)
        certificates.expiry(self.certificate)
        certificates.check_public(self.public_key)

    @property
    def address(self) -> str:
        return join_address(self.host, self.port)

    @property
    def fingerprint(self) -> str:
        return certificates.fingerprint(self.address, self.certificate, self.public_key)


class Card(Message, frozen=True):
    """A site's name, bound to its key."""

    KIND: ClassVar[str] = "site-card"

    site: str
    public_key: str
    signing_key: str = ""  # as a roster lists it

    def __post_init__(self) -> None:
        require(site_name(self.site) == self.site, "the site's name is not in its plain form")
        certificates.check_public(self.public_key)

    @property
    def fingerprint(self) -> str:
        return certificates.fingerprint(self.site, self.public_key)


class CoordinatorKeys(NamedTuple):
    folder: Path
    invitation: Invitation
    key: PrivateKey
    listen: str


class SiteKeys(NamedTuple):
    folder: Path
    invitation: Invitation
    key: PrivateKey
    card: Card


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def set_up_coordinator(folder: Path, *, host: str, port: int, listen: str) -> CoordinatorKeys:
    """Sites will dial `host`, and the proxy will listen on the interface `listen`."""
    _check_address(host, port)
    _check_listen(listen, "--listen")
    issued, key = certificates.issue(host), certificates.new_key()
    invitation = Invitation(host, port, issued.authority.decode(), certificates.public_text(key))
    with _new_folder(folder, invitation) as draft:
        write_atomic(draft / SERVER_CERTIFICATE, issued.server)
        write_atomic(draft / LISTEN, f"{listen}\n".encode())
        write_atomic(draft / SERVER_KEY, issued.server_key, private=True)
        certificates.save_key(key, draft / _COORDINATOR_KEY)
    return load_coordinator(folder)


def set_up_site(folder: Path, *, site: str, invitation: Path) -> SiteKeys:
    key, name = certificates.new_key(), site_name(site)
    signing = seal.SealKeys(signing_secret(site_key(), name)).signing_key
    with _new_folder(folder, codec.load(invitation, Invitation)) as draft:
        codec.save(Card(name, certificates.public_text(key), signing), draft / CARD)
        certificates.save_key(key, draft / SITE_KEY)
    return load_site(folder, site)


def load_coordinator(folder: Path) -> CoordinatorKeys:
    invitation, key = _load(folder, _COORDINATOR_KEY, "a coordinator's")
    _check_pair(key, invitation.public_key, folder / INVITATION)
    listen = read_bytes(folder / LISTEN, 100).decode(errors="replace").strip()
    _check_listen(listen, str(folder / LISTEN))
    return CoordinatorKeys(folder.resolve(), invitation, key, listen)


def load_site(folder: Path, site: str) -> SiteKeys:
    invitation, key = _load(folder, SITE_KEY, "a site's")
    card = codec.load(folder / CARD, Card)
    _check_pair(key, card.public_key, folder / CARD)
    if card.site != site_name(site):
        raise InputError(
            f"The keys in {folder} are those of site {card.site!r}, not {site!r}. "
            "Correct --site or --keys."
        )
    return SiteKeys(folder.resolve(), invitation, key, card)


def load_cards(paths: Sequence[Path]) -> list[Card]:
    """The invited sites, each with a name and a key of its own."""
    cards = [codec.load(path, Card) for path in paths]
    seen: dict[tuple[str, str], int] = {}
    for position, card in enumerate(cards):
        for mark in (("site's name", card.site), ("key", card.public_key)):
            first = seen.setdefault(mark, position)
            if first != position:
                raise InputError(
                    f"{paths[first]} and {paths[position]} hold the same {mark[0]}. "
                    "Give one card for each site."
                )
    return cards


def _load(folder: Path, key_file: str, whose: str) -> tuple[Invitation, PrivateKey]:
    if not (folder / key_file).exists():
        raise InputError(
            f"{folder} is not {whose} folder of keys. Make one with 'fedquantile live setup'."
        )
    invitation = codec.load(folder / INVITATION, Invitation)
    expiry = certificates.expiry(invitation.certificate)
    if expiry < datetime.datetime.now(datetime.UTC):
        raise InputError(
            f"The coordinator's certificate in {folder} expired on {expiry:%Y-%m-%d}. "
            "The coordinator, then each site, runs 'fedquantile live setup' again."
        )
    return invitation, certificates.load_key(folder / key_file)


def _check_pair(key: PrivateKey, public: str, path: Path) -> None:
    if certificates.public_text(key) != public:
        raise InputError(f"{path} belongs to another key than the one beside it. Restore it.")


def _is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return "%" not in text


def _check_address(host: str, port: int) -> None:
    named = len(host) <= 253 and re.fullmatch(rf"{_LABEL}(\.{_LABEL})*", host) is not None
    require(
        named or _is_ip_address(host),
        f"The host must be a name or an IP address, without a scheme or port; got {host!r}.",
    )
    require(1 <= port <= 65535, f"The port must lie between 1 and 65535; got {port}.")


def _check_listen(listen: str, source: str) -> None:
    if not _is_ip_address(listen):
        raise InputError(f"{source} must give an IP address, such as 0.0.0.0; got {listen!r}.")


@contextmanager
def _new_folder(folder: Path, invitation: Invitation) -> Iterator[Path]:
    """A private folder that takes the name `folder` only once it is complete."""
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is in use, and keys are never overwritten. Name a new folder.")
    draft = None
    try:
        draft = Path(tempfile.mkdtemp(suffix=".partial", dir=folder.resolve().parent))
        codec.save(invitation, draft / INVITATION)
        write_atomic(draft / AUTHORITY, invitation.certificate.encode())
        yield draft
        draft.replace(folder.resolve())
    except OSError as error:
        raise InputError(f"Cannot make {folder}: {error.strerror}. Check the path.") from None
    finally:
        if draft is not None:
            shutil.rmtree(draft, ignore_errors=True)
