from hypothesis import given
from hypothesis import strategies as st

from fedquantile.flower import certificates
from fedquantile.flower.parcel import Absence, Parcel, seal, unseal

KEY = certificates.new_key()
PUBLIC = certificates.public_text(KEY)
PARCEL = Parcel("north", "study", "round", b"nonce", (b"first", b"second"))


def test_only_the_signers_key_opens_a_parcel():
    assert unseal(seal(PARCEL, KEY), PUBLIC) == PARCEL
    assert unseal(seal(PARCEL, certificates.new_key()), PUBLIC) is None


@given(st.integers(0, 10_000), st.integers(1, 255))
def test_any_changed_byte_or_cut_is_refused(place, change):
    data = bytearray(seal(PARCEL, KEY))
    place %= len(data)
    assert unseal(bytes(data[:place]), PUBLIC) is None
    data[place] ^= change
    assert unseal(bytes(data), PUBLIC) is None


def test_a_refusal_can_only_be_one_of_the_listed_codes():
    wordy = Parcel("north", "study", "round", b"nonce", refusal="row 7 holds 51.3")
    assert unseal(seal(wordy, KEY), PUBLIC) is None
    assert len({why.meaning for why in Absence}) == len(Absence)
