import hashlib

import pytest

from fedquantile import Policy, Study, Summary
from fedquantile.disclosure import codec
from fedquantile.disclosure.messages.networks import Profile, ProfileRequest
from fedquantile.disclosure.messages.totals import Answer, Question, Request
from fedquantile.disclosure.seal import opened
from fedquantile.errors import InputError, MissingExtraError
from fedquantile.flower.environment import LiveError
from fedquantile.flower.parcel import Absence, Parcel, Sealed, seal, unseal
from fedquantile.flower.site_work import SiteWork
from fedquantile.quantile.totals.answering import order_of
from tests.flower.consortium import MARKER, SITES, SMALL, STUDY, logged, table


@pytest.fixture
def sums_request(consortium, tmp_path):
    def sums_request(noisy=True, number=1, sites=("north",)):
        roster = tuple(consortium.work(site, tmp_path).site.member for site in sites)
        asked = {"order": order_of(STUDY), "locate": ("outcome",), "exact": not noisy}
        question = Question(number=number, **asked)
        return Request(study=STUDY.fingerprint, question=question, roster=roster)

    return sums_request


@pytest.fixture
def ask(consortium):
    def ask(site, step, *messages, to="north", study=STUDY, key=consortium.hub.key, target=None):
        encoded = tuple(m if isinstance(m, bytes) else codec.encode(m) for m in messages)
        request = Parcel(to, study.fingerprint, step, b"once", encoded, target=target)
        signer = consortium.keys[SMALL if to == SMALL else "north"]
        return unseal(site.handle(seal(request, key)), signer.card.public_key)

    return ask


def test_every_release_is_logged_with_its_hash(consortium, ask, sums_request, tmp_path):
    site = consortium.site("north", tmp_path)
    (summary,), (sums,) = (
        ask(site, "summarize").messages,
        ask(site, "round", sums_request()).messages,
    )
    assert codec.decode(summary, Summary).site == "north"
    assert opened([codec.decode(sums, Answer).sealed])[0] == pytest.approx(150, abs=12)
    assert [(entry["kind"], entry["sha256"]) for entry in logged(tmp_path / "north.log")] == [
        (Summary.KIND, hashlib.sha256(summary).hexdigest()),
        (Answer.KIND, hashlib.sha256(sums).hexdigest()),
    ]


def test_what_cannot_be_logged_is_not_released(consortium, ask, tmp_path):
    site = consortium.site("north", tmp_path)
    (tmp_path / "north.log").mkdir()
    reply = ask(site, "summarize")
    assert (reply.messages, reply.refusal) == ((), Absence.DATA)


@pytest.mark.parametrize("step", ["summarize", "round", "personalize"])
def test_a_study_that_the_site_did_not_approve_gets_nothing(
    consortium, ask, sums_request, tmp_path, step
):
    other = Study(outcome="cost", columns=STUDY.columns, quantiles=[0.01])
    reply = ask(consortium.site("north", tmp_path), step, sums_request(), study=other)
    assert (reply.messages, reply.refusal) == ((), Absence.OTHER_STUDY)
    assert [entry["kind"] for entry in logged(tmp_path / "north.log")] == ["refusal: other-study"]
    assert not (tmp_path / "north.predictor.json").exists()


@pytest.mark.parametrize("step", ["summarize", "finish"])
def test_only_the_coordinator_is_obeyed_and_only_in_this_sites_name(
    consortium, ask, tmp_path, step
):
    site = consortium.site("north", tmp_path)
    replies = [
        ask(site, step, key=consortium.keys["south"].key),
        ask(site, step, to="south"),
        unseal(site.handle(Sealed()), consortium.keys["north"].card.public_key),
    ]
    assert {(reply.messages, reply.refusal) for reply in replies} == {((), Absence.UNKNOWN_REQUEST)}
    assert not site.ended
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("messages", [(), (b"{",), (ProfileRequest(), ProfileRequest())])
def test_a_damaged_request_is_refused(consortium, ask, tmp_path, messages):
    reply = ask(consortium.site("north", tmp_path), "round", *messages)
    assert reply.refusal is Absence.UNKNOWN_REQUEST


@pytest.mark.parametrize("opt_in", ["allow_unsmoothed_rounds", "allow_networks"])
def test_the_sites_own_policy_decides(consortium, ask, sums_request, tmp_path, opt_in):
    request_ = ProfileRequest() if opt_in == "allow_networks" else sums_request(False)
    refusing = consortium.site("north", tmp_path)
    assert ask(refusing, "round", request_).refusal is Absence.POLICY
    assert [entry["kind"] for entry in logged(tmp_path / "north.log")] == ["refusal: policy"]
    willing = consortium.site("north", tmp_path, policy=Policy(**{opt_in: True}))
    assert len(ask(willing, "round", request_).messages) == 1


def test_the_policy_caps_the_answers(consortium, ask, sums_request, tmp_path):
    site = consortium.site("north", tmp_path, policy=Policy(max_answers=2))
    refusals = [ask(site, "round", sums_request(number=n)).refusal for n in (1, 2, 1, 3)]
    assert refusals == [None, None, None, Absence.POLICY]


def test_a_small_site_answers_only_the_roster_whose_code_it_has(
    consortium, ask, sums_request, tmp_path
):
    def refusal(sites, code):
        site = consortium.site(SMALL, tmp_path, roster=code)
        return ask(site, "round", sums_request(sites=sites), to=SMALL).refusal

    everyone, code = (*SITES, SMALL), consortium.code((*SITES, SMALL))
    assert refusal(everyone, None) is refusal(everyone, code[:-1]) is Absence.ROSTER
    assert refusal(everyone, code.lower().replace("-", " ")) is None
    assert refusal(everyone, None) is None  # its log remembers
    assert refusal(everyone[1:], code) is refusal([SMALL], code) is Absence.ROSTER


def test_a_request_keeps_its_answer_when_the_roster_is_confirmed_later(
    consortium, ask, sums_request, tmp_path
):
    def answer(number, code, folder=tmp_path):
        site = consortium.site("north", folder, roster=code)
        (message,) = ask(site, "round", sums_request(number=number, sites=SITES)).messages
        return message

    first, code = answer(1, None), consortium.code(SITES)
    assert answer(1, code) == first != answer(1, code, tmp_path / "another log")
    assert answer(2, code) == answer(2, None) == answer(2, code, tmp_path / "another log")
    assert answer(1, code) == first


def test_rounds_are_limited_and_refused_ones_count(consortium, ask, sums_request, tmp_path):
    site = consortium.site("north", tmp_path, max_rounds=2)
    refusals = [ask(site, "round", sums_request(s)).refusal for s in (True, False, True)]
    assert refusals == [None, Absence.POLICY, Absence.ROUND_LIMIT]


@pytest.mark.parametrize(
    ("kind", "code"),
    [
        (KeyError, Absence.FAILED),
        (InputError, Absence.DATA),
        (MissingExtraError, Absence.MISSING_EXTRA),
    ],
)
def test_an_exceptions_text_stays_at_the_site(
    consortium, ask, sums_request, tmp_path, monkeypatch, kind, code
):
    def fail(*_, **__):
        raise kind(MARKER)

    said = []
    site = consortium.site("north", tmp_path, progress=said.append)
    monkeypatch.setattr(SiteWork, "answer", fail)
    reply = ask(site, "round", sums_request())
    assert reply == Parcel("north", STUDY.fingerprint, "round", b"once", (), code)
    assert MARKER in said[-1]


def test_a_targets_calibration_rows_stay_out_of_its_networks(consortium, ask, tmp_path):
    policy = Policy(allow_networks=True)
    held_out = consortium.work("north", tmp_path, policy=policy).split.aside
    changed = table("north")
    changed.loc[held_out, ["dose", "cost"]] += 1
    sites = [consortium.site("north", tmp_path, policy=policy, frame=f) for f in (None, changed)]

    def profiles(target):
        replies = [ask(site, "round", ProfileRequest(), target=target) for site in sites]
        return [codec.decode(reply.messages[0], Profile) for reply in replies]

    as_target, as_source = profiles("north"), profiles("south")
    assert as_target[0] == as_target[1]
    assert as_target[0].rows == 150 - len(held_out) < 150
    assert as_source[0] != as_source[1]


@pytest.mark.parametrize(("step", "text"), [("abort", "stopped the study"), ("finish", "without")])
def test_an_end_without_a_predictor_is_a_failure(consortium, ask, tmp_path, step, text):
    site = consortium.site("north", tmp_path)
    ask(site, step)
    assert site.ended
    with pytest.raises(LiveError, match=text):
        site.require_success()
