import ssl
import stat

import pytest

from fedquantile.disclosure import codec
from fedquantile.errors import InputError, SummaryError
from fedquantile.flower import certificates, keys


@pytest.fixture
def hub(tmp_path):
    return keys.set_up_coordinator(
        tmp_path / "hub", host="localhost", port=9443, listen="127.0.0.1"
    )


def join(hub, folder, site):
    invitation = hub.folder / keys.INVITATION
    return keys.set_up_site(hub.folder.parent / folder, site=site, invitation=invitation)


def test_private_keys_are_their_owners_alone_and_in_no_file_that_travels(hub):
    site = join(hub, "north", "north")
    secrets = [*hub.folder.glob("*.key"), *site.folder.glob("*.key")]
    assert len(secrets) == 3
    assert {stat.S_IMODE(path.stat().st_mode) for path in secrets} == {0o600}
    assert stat.S_IMODE(site.folder.stat().st_mode) == 0o700
    for path in (hub.folder / keys.INVITATION, site.folder / keys.CARD):
        assert b"PRIVATE" not in path.read_bytes()
    assert site.invitation.fingerprint == hub.invitation.fingerprint


@pytest.mark.parametrize(("dialled", "trusted"), [("hub.example", True), ("other.example", False)])
def test_the_certificate_passes_a_strict_handshake_for_its_host_only(tmp_path, dialled, trusted):
    hub = keys.set_up_coordinator(tmp_path / "k", host="hub.example", port=1, listen="127.0.0.1")
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(hub.folder / keys.SERVER_CERTIFICATE, hub.folder / keys.SERVER_KEY)
    client = ssl.create_default_context(cadata=hub.invitation.certificate)
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    caller = client.wrap_bio(down, up, server_hostname=dialled)
    for end in (caller, server.wrap_bio(up, down, server_side=True)):
        with pytest.raises(ssl.SSLWantReadError):
            end.do_handshake()
    if trusted:
        caller.do_handshake()
        assert caller.version() == "TLSv1.3"
    else:
        with pytest.raises(ssl.SSLCertVerificationError):
            caller.do_handshake()


def test_keys_are_never_overwritten(hub):
    before = (hub.folder / keys.SERVER_KEY).read_bytes()
    with pytest.raises(InputError, match="never overwritten"):
        keys.set_up_coordinator(hub.folder, host="localhost", port=1, listen="127.0.0.1")
    assert (hub.folder / keys.SERVER_KEY).read_bytes() == before


@pytest.mark.parametrize(
    "settings",
    [
        {"host": "https://hub.example"},
        {"host": "hub.example:443"},
        {"host": "hub.example\n"},
        {"port": 0},
        {"listen": "127.0.0.1; root /"},
    ],
)
def test_a_bad_address_is_refused_and_leaves_nothing(tmp_path, settings):
    valid = {"host": "localhost", "port": 9443, "listen": "127.0.0.1"}
    with pytest.raises(InputError, match="must"):
        keys.set_up_coordinator(tmp_path / "hub", **valid | settings)
    assert not list(tmp_path.iterdir())


def test_a_refused_site_name_leaves_no_folder(hub):
    with pytest.raises(InputError, match="site must be a name"):
        join(hub, "blank", " ")
    assert [path.name for path in hub.folder.parent.iterdir()] == ["hub"]


def test_keys_serve_only_their_own_name_and_role(hub):
    site = join(hub, "north", "../Nörd [east]")
    assert keys.load_site(site.folder, "../Nörd [east]").card == site.card
    with pytest.raises(InputError, match="not 'south'"):
        keys.load_site(site.folder, "south")
    with pytest.raises(InputError, match="not a coordinator's folder"):
        keys.load_coordinator(site.folder)
    (site.folder / keys.CARD).write_bytes(codec.encode(join(hub, "south", "south").card))
    with pytest.raises(InputError, match="another key"):
        keys.load_site(site.folder, "south")


def test_two_cards_may_share_neither_name_nor_key(hub, tmp_path):
    first, second = join(hub, "a", "north"), join(hub, "b", "north")
    codec.save(keys.Card("south", first.card.public_key), tmp_path / "alias.json")
    with pytest.raises(InputError, match="same site's name"):
        keys.load_cards([first.folder / keys.CARD, second.folder / keys.CARD])
    with pytest.raises(InputError, match="same key"):
        keys.load_cards([first.folder / keys.CARD, tmp_path / "alias.json"])


def test_an_edited_card_is_refused(hub):
    card = join(hub, "north", "north").folder / keys.CARD
    card.write_text(card.read_text().replace('"north"', '"south"'))
    with pytest.raises(SummaryError, match="checksum"):
        keys.load_cards([card])


def test_an_expired_certificate_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(certificates, "VALID_DAYS", -0.5)
    with pytest.raises(InputError, match="expired on"):
        keys.set_up_coordinator(tmp_path / "hub", host="localhost", port=1, listen="127.0.0.1")
