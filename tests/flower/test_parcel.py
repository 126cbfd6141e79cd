from hypothesis import given
from hypothesis import strategies as st

from fedquantile.flower import certificates
from fedquantile.flower.parcel import Absence, Parcel, Sealed, seal, unseal

KEY = certificates.new_key()
PUBLIC = certificates.public_text(KEY)
PARCEL = Parcel("north", "study", "round", b"nonce", (b"first", b"second"))


def test_only_the_signers_key_opens_a_parcel():
    assert unseal(seal(PARCEL, KEY), PUBLIC) == PARCEL
    assert unseal(seal(PARCEL, certificates.new_key()), PUBLIC) is None
    assert unseal(Sealed(), PUBLIC) is None


@given(st.integers(0, 3), st.integers(0, 1000), st.integers(1, 255))
def test_any_changed_byte_is_refused(part, place, change):
    label, signature, messages = seal(PARCEL, KEY)
    parts = [bytearray(part) for part in (label, signature, *messages)]
    parts[part][place % len(parts[part])] ^= change
    label, signature, *messages = map(bytes, parts)
    assert unseal(Sealed(label, signature, tuple(messages)), PUBLIC) is None


def test_messages_cannot_be_dropped_joined_or_reordered():
    for messages in [(b"first",), (b"firstsecond",), (b"second", b"first")]:
        assert unseal(seal(PARCEL, KEY)._replace(messages=messages), PUBLIC) is None


def test_a_refusal_can_only_be_one_of_the_listed_codes():
    wordy = Parcel("north", "study", "round", b"nonce", refusal="row 7 holds 51.3")
    assert unseal(seal(wordy, KEY), PUBLIC) is None
    assert len({why.meaning for why in Absence}) == len(Absence)
