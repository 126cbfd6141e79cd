"""The one way out of a site. Python, the commands and Flower all release through it."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from fedquantile.disclosure import codec
from fedquantile.disclosure.log import ReleaseLog, default_path
from fedquantile.disclosure.message import Message
from fedquantile.disclosure.messages.moments import moments_of
from fedquantile.disclosure.messages.planned import ModelPart
from fedquantile.disclosure.messages.quantile import QuantilePart
from fedquantile.disclosure.messages.scores import ScoreSummary
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.planned import ScreenedModels, released_reason, screen_models
from fedquantile.disclosure.policy import Policy, as_policy, require_opt_in
from fedquantile.disclosure.screen import ScreenedRows, screen
from fedquantile.disclosure.sketch import model_sketches
from fedquantile.errors import DisclosureWarning, InputError, SummaryError
from fedquantile.files import FilePath, all_or_nothing, write_atomic
from fedquantile.notes import warn
from fedquantile.study.limits import require_few_terms
from fedquantile.study.plan import Model
from fedquantile.study.study import Missing
from fedquantile.tables.design import Design
from fedquantile.tables.rows import Rows

# For each type of request that a site answers, its step on the screened rows.
Steps: TypeAlias = Mapping[type[Message], Callable[[ScreenedRows, Any], Message]]
Log: TypeAlias = FilePath | bool | None  # True is the commands' own log
M = TypeVar("M", bound=Message)


class Site:
    """A site's rows behind its policy. All that leaves is computed from `data` and `models`."""

    def __init__(
        self,
        rows: Rows,
        *,
        site: str,
        policy: Policy | FilePath | None,
        missing: Missing = "auto",
        plan: Sequence[Model] | None = None,
    ) -> None:
        if policy is None:
            warn(
                DisclosureWarning,
                "There is no policy, as in a file of format 1, so the default one applies. If the "
                "site has another, call set_params(policy=...) and summarize again.",
            )
        require_few_terms(len(rows.table.columns), f"Site {site!r}")
        self.plan = (rows.study.plan if rows.study else ()) if plan is None else plan
        self._given, formulas = rows, [model.formula for model in self.plan]
        if rows.study and rows.study.models and missing == rows.study.missing == "auto":
            missing = "impute"  # so that Table 1 and the models are of the same rows
        rules = as_policy(policy) or Policy()
        self.data = screen(rows, site=site, policy=rules, missing=missing, formulas=formulas)
        require_few_terms(len(Design(self.data.table.columns).terms), f"Site {site!r}")
        self._log: ReleaseLog | None = None

    @cached_property
    def models(self) -> ScreenedModels:
        """The rows of each model of the plan."""
        again = partial(screen, site=self.data.site, policy=self.data.policy, missing="drop")
        return screen_models(self._given, self.data, self.plan, again)

    def keep_log(self, path: Path) -> None:
        """Keep this log of what leaves, and warn of any release in it on nearly these rows.

        Call it once the summary's parts are computed, so that it covers any `models`.
        """
        models = []
        if "models" in vars(self):
            own = (model.data for model in self.models.rows.values())
            models = model_sketches(self._given, [self.data, *own])
        self._log = ReleaseLog(self.data, path, models)
        self._log.check()

    def summarize(
        self, *, log: Log = None, fits: Mapping[str, QuantilePart] | None = None, **parts: Any
    ) -> Summary:
        """The site's summary with these parts, as a reader of its file will have it.

        `log` is a Python caller's `log=`. The summary is then logged at once, as if sent. `fits`
        are those of the `models`.
        """
        data = self.data
        if fits is not None:
            parts |= self._model_parts(fits)
        summary = Summary(
            site=data.site,
            study=data.study.fingerprint if data.study else None,
            study_base=data.study.base_fingerprint if data.study else None,
            task=data.task,
            rows=data.released_counts,
            columns=data.table.columns,
            classes=data.classes,
            sparse=data.sparse,
            withheld=tuple(data.withheld),
            policy=data.policy,
            moments=moments_of(data),
            **parts,
        )
        return self._handed_over(summary, log)

    def _model_parts(self, fits: Mapping[str, QuantilePart]) -> dict[str, Any]:
        parts, reasons = {}, {}
        for planned in self.plan:
            name = planned.name
            if name not in fits:
                reasons[name] = released_reason(self.models.refusals.get(name))
                continue
            model = self.models.rows[name]
            parts[name] = ModelPart(
                formula=planned.text,
                rows=model.data.released_counts,
                columns=tuple(model.terms.columns),
                terms=model.data.table.columns,
                withheld=tuple(model.data.withheld),
                smallest_cell=model.smallest_cell,
                moments=moments_of(model.data),
                quantile=fits[name],
            )
        return {"models": parts, "models_left_out": reasons}

    def summarize_scores(self, *, log: Log = None, **fields: Any) -> ScoreSummary:
        """The same for a baseline, whose summary holds figures of single rows."""
        data = self.data
        require_opt_in(data.policy, "allow_order_statistics", data.site, "figures of single rows")
        return self._handed_over(ScoreSummary(site=data.site, rows=len(data), **fields), log)

    def _handed_over(self, message: M, log: Log) -> M:
        if not isinstance(log, bool | str | os.PathLike | None):
            raise InputError("log must be the path of the site's release log, or True.")
        message = codec.through_bytes(message)
        if log is not None and log is not False:
            self.keep_log(default_path() if log is True else Path(log))
            self.record(codec.encode(message), "a Python program")
        return message

    def answer(self, steps: Steps, request: bytes) -> bytes:
        """The site's end of one round."""
        kind = codec.kind_of(request, source="The request")
        for cls, step in steps.items():
            if kind == cls.KIND:
                return codec.encode(
                    step(self.data, codec.decode(request, cls, source="The request"))
                )
        raise SummaryError(f"This site answers no request of kind {kind!r}.")

    def logged(self, kind: str) -> int:
        """The summed `count` of the site's logged releases of this kind, for this study."""
        return 0 if self._log is None else self._log.total(kind)

    def record(
        self,
        content: bytes,
        to: str,
        *,
        kind: str | None = None,
        count: int = 1,
        most: int | None = None,
    ) -> None:
        """Log `content`, before it is sent `to` someone. `kind` names what is not a message.

        It is refused if its `count` would take the kind's `logged` total past `most`.
        """
        with self._releasing(kind or codec.kind_of(content), content, to, count, most):
            pass

    def write(
        self, content: bytes, path: FilePath, *, count: int = 1, most: int | None = None
    ) -> None:
        """`record` a message and write its file: both, or neither."""
        kind = codec.kind_of(content)
        with all_or_nothing([path]), self._releasing(kind, content, str(path), count, most):
            write_atomic(path, content)

    def _releasing(
        self, kind: str, content: bytes, to: str, count: int, most: int | None
    ) -> AbstractContextManager[None]:
        if self._log is None:
            return nullcontext()
        return self._log.releasing(kind, content, to, count=count, most=most)
