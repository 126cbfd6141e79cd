"""A site's end of a live study: which requests it answers, and all that it ever says."""

import re
import time
from collections.abc import Callable
from contextlib import suppress

from fedquantile.disclosure import codec
from fedquantile.disclosure.messages.totals import MAX_ROSTER, Request
from fedquantile.disclosure.seal import roster_code, signing_keys
from fedquantile.errors import (
    FedQuantileError,
    MissingExtraError,
    PolicyError,
    SummaryError,
    quoted,
)
from fedquantile.files import read_bytes
from fedquantile.flower.environment import LiveError
from fedquantile.flower.keys import ROSTER_CODE, SiteKeys
from fedquantile.flower.parcel import Absence, Parcel, Sealed, seal, unseal
from fedquantile.flower.processes import POLL_SECONDS
from fedquantile.flower.site_work import SiteWork
from fedquantile.quantile.totals.answering import SealedAnswer, confirmed_rosters


class _Refusal(FedQuantileError):
    def __init__(self, code: Absence, text: str) -> None:
        super().__init__(text)
        self.code = code


_CODES = {
    PolicyError: Absence.POLICY,
    SummaryError: Absence.UNKNOWN_REQUEST,
    MissingExtraError: Absence.MISSING_EXTRA,
    FedQuantileError: Absence.DATA,
}


class SiteEndpoint:
    """Turns each sealed request into a sealed reply: a logged message, or a refusal's code."""

    def __init__(
        self,
        keys: SiteKeys,
        work: SiteWork,
        *,
        roster: str | None,
        max_rounds: int,
        progress: Callable[[str], None],
    ) -> None:
        self.ended = False
        self._keys = keys
        self._work = work
        self._roster, self._roster_file = roster or "", keys.folder / ROSTER_CODE
        self._shown_code = ""
        self._max_rounds = max_rounds
        self._progress = progress
        self._rounds = 0
        self._completed = False
        self._problem = ""

    def handle(self, sealed: Sealed) -> Sealed:
        """It raises nothing, so no exception's text can reach Flower, which would send it on."""
        name, study = self._keys.card.site, self._work.study.fingerprint
        request = unseal(sealed, self._keys.invitation.public_key)
        if request is None or request.site != name:
            self._progress("Refused a request that the coordinator did not sign for this site.")
            reply = Parcel(name, "", "abort", b"", refusal=Absence.UNKNOWN_REQUEST)
            return seal(reply, self._keys.key)
        messages: tuple[bytes, ...] = ()
        refusal = None
        try:
            messages = self._answer(request, study)
        except Exception as error:
            refusal = self._refuse(error)
        reply = Parcel(name, request.study, request.step, request.nonce, messages, refusal)
        return seal(reply, self._keys.key)

    def require_success(self) -> None:
        """Raise unless the study was completed, and this site did all that it was asked."""
        if self._problem:
            kept = (
                " The predictor was written all the same."
                if self._work.predictor is not None
                else ""
            )
            raise LiveError(f"This site did not take full part. {self._problem}{kept}")
        if not self._completed:
            raise LiveError("The coordinator stopped the study before its end. Ask it why.")
        if self._work.predictor is None:
            raise LiveError("The study ended without this site, which came or answered too late.")

    def _answer(self, request: Parcel, study: str) -> tuple[bytes, ...]:
        if request.step in ("finish", "abort"):
            self.ended, self._completed = True, request.step == "finish"
            return ()
        if request.study != study:
            raise _Refusal(
                Absence.OTHER_STUDY,
                f"The coordinator runs the study with fingerprint {request.study[:32]!r}, but this "
                f"site approved {study!r}. Ask for its study file, and read it.",
            )
        if request.step == "personalize":
            self._work.personalize(request.messages)
            self._progress(f"Wrote the predictor to {self._work.output}.")
            return ()
        message, facts = self._work.summary if request.step == "summarize" else self._round(request)
        self._work.site.log.record(message, self._keys.invitation.address, **facts)
        self._progress(f"Released: {codec.kind_of(message)}, {len(message):,} bytes.")
        return (message,)

    def _round(self, request: Parcel) -> SealedAnswer:
        # Refused rounds count too: a refusal also tells the coordinator something.
        self._rounds += 1
        if self._rounds > self._max_rounds:
            raise _Refusal(
                Absence.ROUND_LIMIT,
                f"The coordinator asked for more than {self._max_rounds} rounds (--max-rounds).",
            )
        if len(request.messages) != 1:
            raise SummaryError("A round's request must hold one message.")
        (message,), source = request.messages, "The request"
        if codec.kind_of(message, source=source) != Request.KIND:
            return self._work.train(message, as_target=request.target == request.site)
        asked = codec.decode(message, Request, source=source)
        # Half of the coordinator's patience, so that a refusal still reaches it in time.
        return self._work.answer(asked, self._confirmed_code(asked, request.timeout / 2))

    def _confirmed_code(self, request: Request, seconds: float) -> str | None:
        """The roster's code, if the site has confirmed it. A small site waits `seconds` for that.

        The roster changes when a site drops out, so a code can also be given while the study runs.
        """
        site, listed = self._work.site, signing_keys(request.roster)
        code, deadline = roster_code(listed), time.monotonic() + seconds
        new, self._shown_code = code != self._shown_code, code
        if new:
            self._progress(f"The roster has the code {code}, and is {quoted(listed, MAX_ROSTER)}.")
        if listed in confirmed_rosters(site, site.log.earlier()) or self._was_given(code):
            return code
        if not site.data.too_few:
            if new:
                self._progress(
                    "This site was not given that code, so it adds all the noise itself and "
                    "withholds its part of the exact Table 1."
                )
            return None
        remedy = "Check by telephone that the roster's other sites have the same code, and"
        self._progress(
            f"This site is too small to answer until it is given that code. {remedy} write it in "
            f"{self._roster_file} within {seconds:.0f} s."
        )
        while not self._was_given(code):
            if not time.monotonic() < deadline:
                raise _Refusal(
                    Absence.ROSTER,
                    f"It was not given the code of the roster {quoted(listed, 20)}. {remedy} give "
                    "it as --roster when the coordinator runs the study again.",
                )
            time.sleep(POLL_SECONDS)
        return code

    def _was_given(self, code: str) -> bool:
        file = self._roster_file
        written = read_bytes(file, 2**16).decode(errors="replace") if file.exists() else ""
        return code.replace("-", "") in re.sub("[^A-Z2-7]", "", (self._roster + written).upper())

    def _refuse(self, error: Exception) -> Absence:
        """Show the cause at the site, and choose the code that leaves it."""
        if isinstance(error, _Refusal):
            code = error.code
        else:
            code = next((c for cls, c in _CODES.items() if isinstance(error, cls)), Absence.FAILED)
        self._problem = str(error)
        if not isinstance(error, FedQuantileError):
            self._problem = f"An unforeseen {type(error).__name__}: {error}"
        self._progress(f"Told the coordinator only {code.value!r}. The cause: {self._problem}")
        # The code leaves even if the log fails: that may be the very cause.
        with suppress(FedQuantileError):
            to = self._keys.invitation.address
            self._work.site.log.record(code.value.encode(), to, kind=f"refusal: {code.value}")
        return code
