"""A site's end of a live study: which requests it answers, and all that it ever says."""

from collections.abc import Callable
from contextlib import suppress

from fedquantile.disclosure import codec
from fedquantile.errors import FedQuantileError, MissingExtraError, PolicyError, SummaryError
from fedquantile.flower.environment import LiveError
from fedquantile.flower.keys import SiteKeys
from fedquantile.flower.parcel import Absence, Parcel, Sealed, seal, unseal
from fedquantile.flower.site_work import SiteWork
from fedquantile.quantile.totals.answering import SealedAnswer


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
        max_rounds: int,
        progress: Callable[[str], None],
    ) -> None:
        self.ended = False
        self._keys = keys
        self._work = work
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
        return self._work.answer(request.messages[0], as_target=request.target == request.site)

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
