"""Everything that a target learns before calibration, from its fitting rows and its sources."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Ints
from fedquantile.conformal.inputs import common_levels
from fedquantile.conformal.localizer import Localizer, Sample, at_most, fit_localizer, fit_marginal
from fedquantile.conformal.mixture import Source
from fedquantile.conformal.protocols import Lender
from fedquantile.conformal.rules import Predicted, Rule
from fedquantile.conformal.sources import Objection, objections
from fedquantile.errors import FedQuantileWarning, InputError, SourceWarning, quoted
from fedquantile.estimators.borrowing.predictor import fit_predictor
from fedquantile.estimators.borrowing.sources import all_useless
from fedquantile.estimators.personalized.predictions import Task
from fedquantile.estimators.personalized.settings import Settings
from fedquantile.estimators.personalized.state import SourceRecord
from fedquantile.exchange.collect import collect
from fedquantile.exchange.screen import site_name
from fedquantile.exchange.summary import Summary, digest
from fedquantile.learners.stack import Stack
from fedquantile.schema.names import column_key, sorted_levels
from fedquantile.schema.study import Column, Study
from fedquantile.schema.table import Table

_OWN_NOTE = "it is the target's own summary, which has seen the calibration rows"
_MAX_NAMED = 5


@dataclass
class Notes:
    """Warnings, kept for the predictor's file as well as raised."""

    raised: list[tuple[type[Warning], str]] = field(default_factory=list)

    def add(self, category: type[Warning], text: str) -> None:
        self.raised.append((category, text))

    @property
    def texts(self) -> tuple[str, ...]:
        return tuple(text for kind, text in self.raised if issubclass(kind, FedQuantileWarning))

    def warn(self, stacklevel: int = 3) -> None:
        for category, text in self.raised:
            warnings.warn(text, category, stacklevel=stacklevel)


@dataclass(frozen=True)
class Sources:
    """The `sources` argument: other sites' summaries and the target's own, or a lender."""

    site: str | None
    others: tuple[Summary, ...] = ()
    own: tuple[Summary, ...] = ()
    lender: Lender | None = None


@dataclass(frozen=True)
class Fitting:
    """The fitting rows with their held-out predictions. It stays in memory and is never saved."""

    settings: Settings
    rule: Rule
    sample: Sample
    alone: Predicted  # the predictions that no sources would have given
    sources: tuple[Source, ...]

    def localizer(self, sample: Sample, sources: Sequence[Source]) -> Localizer | None:
        """The score's distribution that the method asks for, from these rows and sources."""
        if self.settings.method == "split":
            return fit_marginal(self.rule, sample) if self.rule.two_sided else None
        columns = common_levels(sample.table)
        return fit_localizer(self.rule, sample, columns, sources, self.settings.distribution)


class Learnt(NamedTuple):
    fitting: Fitting
    stack: Stack | None
    localizer: Localizer | None
    records: tuple[SourceRecord, ...]


def learn(
    settings: Settings,
    task: Task,
    sources: Sources,
    notes: Notes,
    *,
    table: Table,
    y: Any,
    given: Predicted | None,
    groups: Ints | None,
) -> Learnt:
    """Fit the library's predictor unless predictions are `given`, then the score's distribution."""
    stack, predicted, alone = None, given, given
    if predicted is None or alone is None:
        stack, held_out = fit_predictor(
            table,
            y,
            groups=groups,
            sources=sources.others,
            classes=task.classes,
            seed=settings.seed,
        )
        predicted = Predicted(held_out.point, held_out.scale)
        alone = Predicted(held_out.alone.point, held_out.alone.scale)
    rule, rows = task.rule(y), at_most(len(y), settings.seed)
    sample = Sample(table, y, predicted, groups).take(rows)
    usable, refused = _usable_sources(sources, settings, rule, sample)
    if stack is not None and all_useless(stack.credits):
        # The errors of useless models say nothing about the target's.
        usable = ()
    fitting = Fitting(settings, rule, sample, alone.take(rows), usable)
    localizer = _fit_with(fitting, sources)
    shares = (
        localizer.source_shares(sample.table, rule.hints(sample.predicted)) if localizer else {}
    )
    return Learnt(fitting, stack, localizer, _records(sources, refused, stack, shares, notes))


def open_sources(sources: Any, site: Any, settings: Settings, notes: Notes) -> Sources:
    """Load and check the sources, and set the target's own summary aside."""
    if site is None:
        if sources is None or (isinstance(sources, list | tuple) and not sources):
            return Sources(None)
        raise InputError(
            "site is required with sources, so that the target's own summary, which has seen the "
            "calibration rows, can be dropped. Pass site='the name of this site'."
        )
    site = site_name(site)
    if sources is None:
        return Sources(site)
    if isinstance(sources, Lender):
        if settings.method != "pfcp":
            raise InputError(f"Trained networks are for method='pfcp', not {settings.method!r}.")
        return Sources(site, lender=sources)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        summaries = collect(sources, study=settings.study, part="conformal", task=settings.task)
    for warning in caught:
        notes.add(warning.category, str(warning.message))
    # Sorted, so that the order of the files changes nothing.
    summaries.sort(key=lambda summary: summary.site)
    # A near miss in spelling counts as the target: dropping a source never costs coverage.
    own = tuple(s for s in summaries if column_key(s.site) == column_key(site))
    others = tuple(s for s in summaries if column_key(s.site) != column_key(site))
    return Sources(site, others, own)


def _usable_sources(
    sources: Sources, settings: Settings, rule: Rule, sample: Sample
) -> tuple[tuple[Source, ...], dict[str, Objection]]:
    """The sources whose scores the method may borrow, and why any other may not be."""
    if settings.method != "pfcp" or not sources.others:
        return (), {}
    refused = objections(sources.others, rule, settings.score_name, sample)
    usable = tuple(
        Source(s.site, s.rows.used, s.columns, s.conformal)
        for s in sources.others
        if s.site not in refused and s.conformal is not None
    )
    return usable, refused


def _fit_with(fitting: Fitting, sources: Sources) -> Localizer | None:
    """The localizer of all the fitting rows, with a lender's parts if there is one."""
    sample, rule = fitting.sample, fitting.rule
    localizer = fitting.localizer(sample, fitting.sources)
    if sources.lender is None or localizer is None or sources.site is None:
        return localizer
    borrowed = sources.lender.lend(
        localizer.inputs.rows(sample.table, rule.hints(sample.predicted)),
        rule.scores(sample.y, sample.predicted),
        site=sources.site,
        score=fitting.settings.score_name,
        seed=fitting.settings.seed,
        policy=fitting.settings.policy,
    )
    return replace(localizer, borrowed=borrowed)


def _records(
    sources: Sources,
    refused: dict[str, Objection],
    stack: Stack | None,
    shares: dict[str, float],
    notes: Notes,
) -> tuple[SourceRecord, ...]:
    """Each source's weights, with one warning for all those that were set aside."""
    weights, unused = (stack.source_weights, stack.notes) if stack else ({}, {})
    suspect = {site: unused.get(site, "") for site in (stack.suspect if stack else ())}
    suspect |= {site: why.reason for site, why in refused.items() if why.grave}
    unused = unused | {site: why.reason for site, why in refused.items()}
    if suspect:
        named = [f"{site!r}, because {why}" for site, why in list(suspect.items())[:_MAX_NAMED]]
        more = f"; and {quoted(list(suspect)[_MAX_NAMED:])}" if len(suspect) > _MAX_NAMED else ""
        text = f"Sources given little or no weight: {'; '.join(named)}{more}."
        notes.add(SourceWarning, text + " Coverage is not affected.")
    records = [
        SourceRecord(
            source=s.site,
            rows=s.rows.used,
            digest=digest(s),
            predictor_weight=float(weights.get(s.site, 0.0)),
            score_weight=float(shares.pop(s.site, 0.0)),
            note=unused.get(s.site, ""),
        )
        for s in sources.others
    ]
    records += [SourceRecord(site, None, None, 0.0, float(w), "") for site, w in shares.items()]
    records += [SourceRecord(s.site, s.rows.used, None, 0.0, 0.0, _OWN_NOTE) for s in sources.own]
    return tuple(records)


def known_columns(table: Table, sources: Sources, study: Study | None) -> tuple[Column, ...]:
    """The table's columns, with its common levels and those that the study or a source lists.

    A level that only a row or two have, such as a name, must not reach the predictor's file.
    """
    listed: dict[str, set[str]] = {}
    elsewhere = study.columns if study else [c for s in sources.others for c in s.columns]
    for column in (*common_levels(table), *elsewhere):
        listed.setdefault(column_key(column.name), set()).update(column.levels)
    return tuple(
        replace_fields(c, levels=sorted_levels(listed[column_key(c.name)])) if c.levels else c
        for c in table.columns
        if not c.levels or listed.get(column_key(c.name))
    )
