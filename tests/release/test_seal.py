"""The masks."""

import base64

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace
from scipy.stats import chisquare

import fedquantile as fq
from benchmarks.disclosure.forged import FORGERIES, forged_requests, singled_out
from benchmarks.disclosure.recover import POLICIES
from fedquantile.disclosure import seal
from fedquantile.disclosure.message import InvalidMessage
from fedquantile.disclosure.messages.totals import Member, Question

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")

KEYS = {name: seal.SealKeys(bytes([k]) * 32, bytes([k + 9]) * 32) for k, name in enumerate("abc")}
ROSTER = [
    keys.signed(Member(site=name, columns=(), models=(), min_cell=11))
    for name, keys in KEYS.items()
]


def sealed(numbers, label="request"):
    return [
        keys.seal(name, own, ROSTER, label)
        for (name, keys), own in zip(KEYS.items(), numbers, strict=True)
    ]


def test_the_masks_cancel_in_the_total():
    numbers = np.random.default_rng(0).normal(size=(3, 500)) * 1e3
    np.testing.assert_allclose(seal.opened(sealed(numbers)), numbers.sum(axis=0), atol=1e-3)


def test_one_answer_or_all_but_one_looks_like_uniform_noise():
    first, second, _ = (
        np.frombuffer(base64.b64decode(one), "<u8") for one in sealed(np.zeros((3, 4000)))
    )
    again = np.frombuffer(base64.b64decode(sealed(np.zeros((3, 4000)), "another")[0]), "<u8")
    for words in (first, first + second, first - again):
        assert chisquare(np.bincount(words.view(np.uint8), minlength=256)).pvalue > 1e-4


def test_a_sum_too_large_for_its_bits_is_refused():
    with pytest.raises(fq.FedQuantileError, match="an overflow"):
        sealed(np.full((3, 2), seal.LARGEST))


def test_a_site_that_copies_anothers_key_does_not_unmask_the_third():
    roster = [replace(ROSTER[0], exchange_key=ROSTER[2].exchange_key), *ROSTER[1:]]
    with pytest.raises(fq.SummaryError, match="check word"):
        seal.opened([KEYS["b"].seal("b", np.ones(5), roster, "request")])


def test_a_number_cannot_be_asked_for_twice():
    with pytest.raises(InvalidMessage, match="twice"):
        Question(number=1, locate=("outcome", "outcome"))


@pytest.mark.parametrize("forgery", ["slopes of a million", "a metric that isolates a site of one"])
def test_a_forged_request_finds_an_outcome_only_where_there_is_no_noise(forgery):
    rng = np.random.default_rng(0)
    whole = pd.DataFrame(
        rng.normal([70, 20, 160], [10, 10, 25], (400, 3)), columns=["age", "delay", "y"]
    )
    settings, right = FORGERIES[forgery] | {"alone": True}, {}
    for name, policy in POLICIES.items():
        samples = (whole.sample(40, random_state=seed) for seed in range(8))
        found = [forged_requests(one, whole, policy, 0, **settings) for one in samples]
        right[name] = sum(abs(truth - guess) < 2.5 for truth, guess, _ in found)
    assert right["unprotected"] >= 6 and right["default"] <= 3


@pytest.mark.parametrize(("counted", "most"), [(True, 0.65), (False, 0.85)])
def test_all_of_a_forgers_answers_do_not_tell_the_outcome_of_a_levels_only_person(counted, most):
    whole, right = pd.DataFrame({"y": np.random.default_rng(0).normal(160, 25, 40)}), {}
    for name, policy in POLICIES.items():
        found = [
            singled_out(whole, whole, policy, seed, by="level", counted=counted, binary=True)
            for seed in range(40 if name == "default" else 6)
        ]
        right[name] = np.mean([truth == guess for truth, guess, _ in found])
    assert right["unprotected"] == 1 and right["default"] <= most
