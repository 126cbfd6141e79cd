"""Everything that a target learns before calibration, from its fitting rows and its sources."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Ints
from fedquantile.conformal.calibration import FittedPredictor
from fedquantile.conformal.neural.engression import Engression
from fedquantile.conformal.outcomes import OutcomeKind, conformed, what_predicts
from fedquantile.conformal.protocols import TrainedSources
from fedquantile.conformal.reuse import Seen
from fedquantile.conformal.rules import Rule
from fedquantile.conformal.score_model.inputs import common_levels
from fedquantile.conformal.score_model.kernel import NadarayaWatson
from fedquantile.conformal.score_model.localizer import Localizer, fit_localizer, fit_marginal
from fedquantile.conformal.score_model.mixture import Source
from fedquantile.conformal.score_model.sources import Objection, objections
from fedquantile.conformal.settings import Settings
from fedquantile.conformal.state import IntervalState, SetState, SourceRecord
from fedquantile.data.meaning.units import extents_of
from fedquantile.data.names import column_key, sorted_levels
from fedquantile.data.rows import Predictions, Rows
from fedquantile.data.splits import at_most
from fedquantile.data.study import Column, Study
from fedquantile.data.table import Table
from fedquantile.errors import DataWarning, InputError, SourceWarning, quoted
from fedquantile.notes import warn
from fedquantile.predictor.fit import fit_predictor
from fedquantile.predictor.sources import all_useless
from fedquantile.predictor.stack import Stack
from fedquantile.release.codec import digest
from fedquantile.release.collect import collect
from fedquantile.release.messages.summary import Summary
from fedquantile.release.screen import site_name

_OWN_NOTE = "it is the target's own summary, which has seen the calibration rows"
_MAX_NAMED = 5
MIN_FITTING_ROWS = 5


@dataclass(frozen=True)
class Sources:
    """The `sources` argument: other sites' summaries and the target's own, or trained networks."""

    site: str | None
    others: tuple[Summary, ...] = ()
    own: tuple[Summary, ...] = ()
    trained: TrainedSources | None = None


@dataclass(frozen=True)
class Fitting:
    """The fitting rows with their held-out predictions. It stays in memory and is never saved."""

    settings: Settings
    rule: Rule
    sample: Rows
    alone: Predictions  # the predictions that no sources would have given
    sources: tuple[Source, ...]

    def localizer(self, sample: Rows, sources: Sequence[Source]) -> Localizer | None:
        """The score's distribution that the method asks for, from these rows and sources."""
        if self.settings.method == "split":
            return fit_marginal(self.rule, sample) if self.rule.two_sided else None
        columns = common_levels(sample.table)
        return fit_localizer(self.rule, sample, columns, sources, self.settings.distribution)


def fit_target(
    settings: Settings, sources: Sources, given: Rows, fitting: Ints
) -> tuple[FittedPredictor, Fitting, Seen]:
    """Fit the library's predictor unless the rows have predictions, then the score's model.

    `fitting` are the positions of the fitting rows, which all have an outcome.
    """
    rows = given.take(fitting)
    # Fitting rows only: a class that just a calibration row has must not shape the score.
    kind = settings.kind(rows, {label for one in sources.others for label in one.classes})
    rows = _labelled(conformed(kind, rows))
    if len(rows) < MIN_FITTING_ROWS and not settings.learns_nothing(rows):
        raise InputError(
            f"There are {len(rows)} fitting rows with an outcome, and at least "
            f"{MIN_FITTING_ROWS} are needed. Add rows."
        )
    uses = what_predicts(settings.estimator, rows)
    plain = settings.method == "split" and uses != "own"
    columns = () if plain else _known_columns(rows.table, sources, settings.study)
    rows = replace(rows, table=rows.table.select(column.name for column in columns))
    learnt, stack, refused = _fit_models(settings, kind, sources, rows)
    localizer, sample = _fit_with(learnt, sources), learnt.sample
    shares = (
        localizer.source_shares(sample.table, learnt.rule.derived(sample.predicted))
        if localizer
        else {}
    )
    levels = {column.name: set(column.levels) for column in columns}
    study, distribution = settings.study, settings.distribution
    state = (SetState if kind.labels else IntervalState)(
        site=sources.site,
        study=study.fingerprint if study else None,
        outcome=study.outcome if study else None,
        method=settings.method,
        score=settings.score_name,
        uses=uses,
        confidence_levels=settings.confidence_levels,
        seed=settings.seed,
        given=given.table.given,
        columns=columns,
        open_ended=tuple(c.name for c in rows.table.columns if set(c.levels) - levels[c.name]),
        labels=kind.labels,
        ordered_labels=kind.ordered,
        bounds=np.array(kind.bounds, dtype=float),
        nonnegative=learnt.rule.nonnegative,
        rows=len(rows),
        grouped=rows.ids is not None,
        sources=_records(sources, refused, stack, shares),
        notes=(),
        stack=stack,
        policy=settings.policy,
        whole_study=study,
        extents=extents_of(rows.table),
        kernel_settings=distribution if type(distribution) is NadarayaWatson else None,
        network_settings=distribution if type(distribution) is Engression else None,
    )
    predictor = FittedPredictor(state, kind, learnt.rule, localizer, settings.estimator)
    return predictor, learnt, Seen.of(rows, columns)


def _labelled(rows: Rows) -> Rows:
    if unlisted := np.count_nonzero(~rows.has_outcome):
        text = f"{unlisted} fitting rows have a label that is not among the classes"
        warn(DataWarning, f"{text}, and are left out.")
        return rows.take(rows.has_outcome)
    return rows


def _fit_models(
    settings: Settings, kind: OutcomeKind, sources: Sources, rows: Rows
) -> tuple[Fitting, Stack | None, dict[str, Objection]]:
    stack, alone = None, rows.predictions
    if alone is None:
        stack, held_out = fit_predictor(
            rows.table,
            rows.y,
            groups=rows.groups,
            sources=sources.others,
            classes=kind.classes,
            seed=settings.seed,
        )
        rows = replace(rows, predictions=Predictions(held_out.point, held_out.scale))
        alone = Predictions(held_out.alone.point, held_out.alone.scale)
    rule, some = kind.rule(rows.y), at_most(len(rows), settings.seed)
    sample = rows.take(some)
    usable, refused = _usable_sources(sources, settings, rule, sample)
    if stack is not None and all_useless(stack.credits):
        # The errors of useless models say nothing about the target's.
        usable = ()
    return Fitting(settings, rule, sample, alone.take(some), usable), stack, refused


def open_sources(sources: Any, site: Any, settings: Settings) -> Sources:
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
    if isinstance(sources, TrainedSources):
        if settings.method != "pfcp":
            raise InputError(f"Trained networks are for method='pfcp', not {settings.method!r}.")
        return Sources(site, trained=sources)
    summaries = collect(sources, study=settings.study, part="conformal", task=settings.task)
    # Sorted, so that the order of the files changes nothing.
    summaries.sort(key=lambda summary: summary.site)
    # A near miss in spelling counts as the target: dropping a source never costs coverage.
    own = tuple(s for s in summaries if column_key(s.site) == column_key(site))
    others = tuple(s for s in summaries if column_key(s.site) != column_key(site))
    return Sources(site, others, own)


def _usable_sources(
    sources: Sources, settings: Settings, rule: Rule, sample: Rows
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
    """The localizer of all the fitting rows, with the trained networks if there are any."""
    sample, rule = fitting.sample, fitting.rule
    localizer = fitting.localizer(sample, fitting.sources)
    if sources.trained is None or localizer is None or sources.site is None:
        return localizer
    borrowed = sources.trained.lend(
        localizer.inputs.rows(sample.table, rule.derived(sample.predicted)),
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
        warn(SourceWarning, text + " Coverage is not affected.")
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


def _known_columns(table: Table, sources: Sources, study: Study | None) -> tuple[Column, ...]:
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
