"""The one way out of a site. Python, the commands and Flower all release through it."""

import os
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace as replace_fields

from fedquantile.disclosure import codec
from fedquantile.disclosure.describing import moments_of
from fedquantile.disclosure.log import ReleaseLog, default_path
from fedquantile.disclosure.message import Message
from fedquantile.disclosure.messages.fits import Moments
from fedquantile.disclosure.messages.scores import ScoreSummary
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.messages.totals import Member
from fedquantile.disclosure.noise import derived, rehearsal_key, site_key
from fedquantile.disclosure.planned import model_rows
from fedquantile.disclosure.policy import Policy, as_policy, require_opt_in
from fedquantile.disclosure.screen import RowCounts, ScreenedRows, screen, site_name, with_noise
from fedquantile.errors import DisclosureWarning, InputError, PolicyError, SummaryError, naming
from fedquantile.files import FilePath
from fedquantile.notes import warn
from fedquantile.study.limits import require_few_terms
from fedquantile.study.plan import Model
from fedquantile.study.study import Missing
from fedquantile.tables.checks.conformance import check_against_study, refuse_gaps_by_design
from fedquantile.tables.design import Design
from fedquantile.tables.models import LacksColumn, in_subgroup, modelled, with_outcome
from fedquantile.tables.rows import Rows

# For each type of request that a site answers, its step on the screened rows.
Steps: TypeAlias = Mapping[type[Message], Callable[[ScreenedRows, Any], Message]]
Log: TypeAlias = FilePath | bool | None  # True is the site's usual log
if TYPE_CHECKING:
    from fedquantile.disclosure.seal import SealKeys
M = TypeVar("M", bound=Message)


class Site:
    """A site's rows behind its policy. All that leaves is computed from `data` and `models`.

    With a `rehearsal`'s seed it is simulated: it has no secret and no log.
    """

    def __init__(
        self,
        rows: Rows,
        *,
        site: object,
        policy: Policy | FilePath | None,
        missing: Missing = "auto",
        plan: Sequence[Model] | None = None,
        log: Path | None = None,
        rehearsal: int | None = None,
    ) -> None:
        if policy is None:
            warn(
                DisclosureWarning,
                "No policy is recorded, so the default one applies. If the site has another, call "
                "set_params(policy=...) and summarize again.",
            )
        self.name, self.policy, study = site_name(site), as_policy(policy) or Policy(), rows.study
        self.plan = (study.plan if study else ()) if plan is None else plan
        self.rehearsal, self._log = rehearsal is not None, log
        require_few_terms(len(Design(rows.table.columns).terms), f"Site {self.name!r}")
        self._impute = "impute" in (missing, study and study.missing)
        if study and study.models and missing == study.missing == "auto":
            missing = "impute"  # so that Table 1 and the models are of the same rows
        if study is not None:
            check_against_study(rows, study, self.name)
        with naming(f"Site {self.name!r}"):
            refuse_gaps_by_design(rows, allow_unasked="drop" in (missing, study and study.missing))
        self._key = site_key() if rehearsal is None else rehearsal_key(rehearsal)
        self.given, noise = with_noise(rows, self._key, self.policy)
        formulas = [model.on_all_rows for model in self.plan]
        self.data = screen(
            self.given,
            noise,
            site=self.name,
            policy=self.policy,
            missing=missing,
            formulas=formulas,
        )
        self._unordered = rows

    @cached_property
    def models(self) -> dict[str, ScreenedRows | LacksColumn]:
        """The rows of each model of the plan, or what the site lacks for it."""
        found: dict[str, ScreenedRows | LacksColumn] = {}
        named = bool(self.given.study and self.given.study.models)
        for model in self.plan:
            place = f"Site {self.name!r}" + f", model {model.name!r}" * named
            try:
                with naming(place, but=(LacksColumn,)):
                    found[model.name] = self._model_rows(model)
            except LacksColumn as error:
                found[model.name] = error
        return found

    def _model_rows(self, model: Model) -> ScreenedRows:
        try:
            return model_rows(self.given, self.data, model, impute=self._impute)
        except InputError:
            # Again in the table's own order, so that the refusal names its first faulty line.
            given = self._unordered
            chosen = in_subgroup(given.table, model.where)
            modelled(with_outcome(given, model.formula).take(chosen), model.formula)
            raise

    @cached_property
    def log(self) -> ReleaseLog:
        return ReleaseLog(self.data, self._log or default_path())

    @cached_property
    def keys(self) -> "SealKeys":
        """Its exchange key depends on its rows and policy, so no other rows can answer for it."""
        from fedquantile.disclosure.seal import SealKeys

        study = self.data.study.base_fingerprint if self.data.study else None
        fixed = replace_fields(
            self.policy, max_releases=1, max_answers=1, allow_unsmoothed_rounds=False
        )
        return SealKeys(
            signing_secret(self._key, self.name),
            derived(self.data.noise.secret, "exchange", self.name, study, repr(fixed)),
        )

    @cached_property
    def member(self) -> Member:
        """The site as a roster lists it."""
        able = tuple(name for name, rows in self.models.items() if isinstance(rows, ScreenedRows))
        member = Member(
            site=self.name,
            columns=self.data.table.names,
            models=able,
            min_cell=self.policy.min_cell,
            noise=self.policy.noise,
        )
        return member if self.rehearsal or self.data.study is None else self.keys.signed(member)

    def summarize(self, *, log: Log = None, **parts: Any) -> Summary:
        """The site's summary with these parts, as a reader of its file will have it."""
        data, figures = self.data, not self.data.too_few
        columns = data.common_columns if figures else ()
        timed = UNSET if data.event is None else 0
        if not figures and not self.rehearsal:
            text = (
                f"The summary of site {self.name!r} holds no figure, because "
                f"{data.too_few}. It takes part through sealed totals."
            )
            warn(DisclosureWarning, text, site=self.name, topic="no figures")
        no_moments = Moments(mean=np.zeros(0), variance=np.zeros(0), effective_rows=0)
        summary = Summary(
            site=self.name,
            study=data.study.fingerprint if data.study else None,
            study_base=data.study.base_fingerprint if data.study else None,
            task=data.task,
            rows=data.released_counts if figures else RowCounts(0, events=timed),
            columns=columns,
            classes=data.common_classes if figures else (),
            sparse=data.sparse,
            withheld=tuple(
                n for n in data.table.names if figures and n not in {c.name for c in columns}
            ),
            policy=self.policy,
            noise=data.noise.size,
            rehearsal=self.rehearsal,
            member=self.member if self.plan and "models" in parts else None,
            moments=moments_of(data) if figures else no_moments,
            **parts,
        )
        return self._handed_over(summary, log, exact="figures" * (figures and not data.noise.size))

    def summarize_scores(self, *, log: Log = None, **fields: Any) -> ScoreSummary:
        """The same for a baseline, whose summary holds figures of single rows."""
        require_opt_in(self.policy, "allow_order_statistics", self.name, "figures of single rows")
        self.require_figures()
        return self._handed_over(
            ScoreSummary(site=self.name, rows=len(self.data), **fields), log, exact="figures"
        )

    def require_figures(self) -> None:
        """Refuse a release that sealed totals cannot stand in for, if the rows are too few."""
        if reason := self.data.too_few:
            raise PolicyError(
                f"Site {self.name!r} releases no figure, because {reason}. Add rows, or join it "
                "to another site."
            )

    def _handed_over(self, message: M, log: Log, exact: str) -> M:
        """Saving the message logs it. If a log was named, it is logged at once, as if sent."""
        if not isinstance(log, bool | str | os.PathLike | None):
            raise InputError("log must be the path of the site's release log, or True.")
        message = codec.through_bytes(message)
        if not self.rehearsal:
            own = (
                ReleaseLog(self.data, Path(log)) if isinstance(log, str | os.PathLike) else self.log
            )
            vars(message)["release"] = partial(own.write, exact=exact)
            if log:
                own.record(codec.encode(message), "a Python program", exact=exact)
        return message

    def answer(self, steps: Steps, request: bytes) -> bytes:
        """The site's end of one round of training."""
        self.require_figures()
        kind = codec.kind_of(request, source="The request")
        for cls, step in steps.items():
            if kind == cls.KIND:
                return codec.encode(
                    step(self.data, codec.decode(request, cls, source="The request"))
                )
        raise SummaryError(f"This site answers no request of kind {kind!r}.")


def signing_secret(key: bytes, site: str) -> bytes:
    """It is the same in every study, so a roster's code is too."""
    return derived(key, "signing", site)
