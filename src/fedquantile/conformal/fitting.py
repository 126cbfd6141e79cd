"""Everything that a target learns before calibration, from its fitting rows and its sources."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Ints
from fedquantile.conformal.calibrators import Residuals
from fedquantile.conformal.kernel import NadarayaWatson
from fedquantile.conformal.learning import Fitting
from fedquantile.conformal.neural.engression import Engression
from fedquantile.conformal.outcomes import OutcomeKind, Uses, conformed
from fedquantile.conformal.predicting import FittedPredictor, column_for
from fedquantile.conformal.predictors.choosing import FEWEST_TO_CHOOSE
from fedquantile.conformal.predictors.sources import Objection, know_columns, objections, seem_alike
from fedquantile.conformal.predictors.terms import known_columns
from fedquantile.conformal.protocols import TrainedSources
from fedquantile.conformal.ranks import pilot_size, rows_needed
from fedquantile.conformal.scores import Rule
from fedquantile.conformal.settings import MIN_FITTING_ROWS, Settings
from fedquantile.conformal.state import IntervalState, SetState, SourceRecord
from fedquantile.disclosure.codec import digest
from fedquantile.disclosure.collect import collect, summary_extents
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.screen import site_name
from fedquantile.errors import DataWarning, InputError, SourceWarning, quoted
from fedquantile.notes import warn
from fedquantile.study.names import column_key
from fedquantile.tables.checks.conformance import refuse_gaps_by_design
from fedquantile.tables.checks.units import extents_of
from fedquantile.tables.rows import Rows
from fedquantile.tables.splits import learning_rows
from fedquantile.wording import counted

_OWN_NOTE = "it is the target's own summary, which has seen the calibration rows"
_MAX_NAMED = 5
# The pilot's share of a target's rows, by their number: for intervals and for label sets if the
# sources fit, and if none does. The target's own models learn from the pilot alone.
_SIZES = (30, 60, 120, 300, 1000)
_BORROWING = {"regression": (0, 0.15, 0.1, 0.4, 0.8), "classification": (0, 0, 0.35, 0.5, 0.8)}
_ALONE = (0.35, 0.5, 0.5, 0.6, 0.8)
_AROUND_A_CLASSIFIER = (0, 0, 0, 0.35, 0.5)  # where there is less to learn


@dataclass(frozen=True)
class Sources:
    """The `sources` argument: other sites' summaries and the target's own, or trained networks."""

    site: str | None
    others: tuple[Summary, ...] = ()
    own: tuple[Summary, ...] = ()
    trained: TrainedSources | None = None
    earlier: int = 0  # the number of first rows that may fit, but not calibrate
    changed: bool = False  # whether the population has drifted since those rows


def fit_target(
    settings: Settings, sources: Sources, every: Rows, fitting: Ints, *, full: bool
) -> tuple[FittedPredictor, Fitting]:
    """Fit the library's predictor unless the rows have predictions, then the score's model.

    `fitting` are the positions of the fitting rows, which all have an outcome. With `full` they are
    in random order, and only the first few make any choice, so that the others can calibrate too.
    """
    given = every.take(fitting)
    refuse_gaps_by_design(every, allow_unasked=True)  # a predictor learns what a gap means
    if given.event is None and (timed := [s.site for s in sources.others if s.rows.events]):
        raise InputError(f"The outcome of {quoted(timed)} is a time to an event. Give event= too.")
    if given.event is not None and sources.trained is not None:
        raise InputError("The networks take no censored times. Give summaries as sources.")
    elsewhere = {label for one in sources.others for label in one.classes}
    kind = settings.kind(given, elsewhere)
    rows = conformed(kind, given) if full else _labelled(conformed(kind, given))
    if len(rows) < MIN_FITTING_ROWS and not (full or settings.learns_nothing(rows)):
        raise _too_few(settings, every, len(rows))
    study = settings.study
    listed = study.columns if study else [c for s in sources.others for c in s.columns]
    # These say only how new rows are read. The models have their own, from the pilot rows.
    table = rows.table if len(rows) else every.table
    columns = known_columns(table, table, listed)
    by = None
    if settings.coverage_by is not None and not settings.by_class:
        by = column_for(settings.coverage_by, columns, table)
    # The mean of a cell or two would be a row's value.
    filled = [n for j, n in enumerate(table.names) if (~table.empty_cells(j)).sum() > 2]
    if settings.method == "split" and rows.predictions is not None:
        columns = tuple(column for column in columns if column.name == by)
    rows = replace(rows, table=rows.table.select(column.name for column in columns))
    chosen = learning_rows(max(len(rows), 1), rows.groups, np.random.default_rng(settings.seed))
    sample = rows if chosen.all() else rows.take(chosen)
    learnt = learn(settings, kind.rule(sample.y), sample, sources, full)
    distribution = settings.distribution
    levels = {column.name: set(column.levels) for column in columns}
    nonnegative = learnt.rule.nonnegative
    if isinstance(learnt.calibrator, Residuals):
        nonnegative = bool(learnt.pilot and sample.y[: learnt.pilot].min() >= 0)
    extents = extents_of(table.select(filled))
    if settings.has_few(rows) and learnt.usable:  # so few rows would make most others look odd
        theirs = summary_extents(max(learnt.usable, key=lambda one: one.rows.used), None)
        extents = {c.name: theirs[key] for c in columns if (key := column_key(c.name)) in theirs}
    state = (SetState if kind.labels else IntervalState)(
        site=sources.site,
        study=study.fingerprint if study else None,
        outcome=study.outcome if study else None,
        method=settings.method,
        score=settings.score_name,
        confidence_levels=settings.confidence_levels,
        seed=settings.seed,
        given=given.table.given,
        columns=columns,
        open_ended=tuple(c.name for c in rows.table.columns if set(c.levels) - levels[c.name]),
        labels=kind.labels,
        ordered_labels=kind.ordered,
        bounds=np.array(kind.bounds, dtype=float),
        nonnegative=nonnegative,
        rows=len(rows),
        grouped=rows.ids is not None,
        sources=_records(sources, learnt),
        notes=(),
        uses="own" if given.predictions is None else _users(settings),
        trains=settings.trains,
        keeps_rows=True,
        lone_classes=_lone_classes(kind, rows, elsewhere) if full and not kind.ordered else (),
        predictor=learnt.predictor,
        calibrator=learnt.calibrator,
        coverage_by=settings.coverage_by,
        assurance=settings.assurance,
        policy=settings.policy,
        whole_study=study,
        extents=extents,
        kernel_settings=distribution if type(distribution) is NadarayaWatson else None,
        network_settings=distribution if type(distribution) is Engression else None,
    )
    return FittedPredictor(state, settings.score, settings.estimator), learnt


def _users(settings: Settings) -> Uses:
    return "predictions" if settings.estimator is None else "estimator"


def _too_few(settings: Settings, every: Rows, fitting: int) -> InputError:
    known, needed = int(every.has_outcome.sum()), rows_needed(max(settings.confidence_levels))
    some = f", of which {fitting} are fitting rows" * (fitting < known)
    return InputError(
        f"The site has {counted(known, 'row')} with an outcome{some}. Without sources that can "
        f"stand in, fitting needs {MIN_FITTING_ROWS} and calibration {needed} more. Add rows, or "
        "give other sites' summaries to fit_conformalize with its default settings."
    )


def _labelled(rows: Rows) -> Rows:
    if unlisted := np.count_nonzero(~rows.has_outcome):
        text = f"{unlisted} fitting rows have a label that is not among the classes"
        warn(DataWarning, f"{text}, and are left out.")
        return rows.take(rows.has_outcome)
    return rows


def _lone_classes(kind: OutcomeKind, rows: Rows, elsewhere: set[str]) -> tuple[int, ...]:
    counts = np.bincount(rows.y, minlength=len(kind.classes))
    return tuple(
        j for j, name in enumerate(kind.classes) if counts[j] == 1 and name not in elsewhere
    )


def learn(settings: Settings, rule: Rule, rows: Rows, sources: Sources, full: bool) -> Fitting:
    """Choose everything on the pilot rows only, so that the other rows stay exchangeable.

    The pilot is small if the sources fit it, and else large enough for the target's own models.
    """
    if not full:
        return _learn_on(settings, rule, rows, sources, len(rows), full)
    if sources.changed and sources.earlier:
        return _learn_on(settings, rule, rows, sources, sources.earlier, full)
    small, large = (max(size, sources.earlier) for size in _pilot_sizes(settings, rows))
    few = settings.has_few(rows)
    pilot, summaries = rows.take(slice(small)), _candidates(settings, rows, sources)
    screened = _screened(settings, rule, pilot, summaries, few) if small < large or few else None
    usable = screened[0] if screened else []
    if few and not usable and len(rows) < MIN_FITTING_ROWS:
        raise _too_few(settings, rows, len(rows))
    if (few and usable) or (rows.classes and rows.predictions is not None):
        return _learn_on(settings, rule, rows, sources, small, full, screened)
    alike = usable and (rows.classes or small >= FEWEST_TO_CHOOSE or seem_alike(usable, pilot.y))
    if alike and know_columns(usable, pilot.table, settings.study):
        learnt = _learn_on(settings, rule, rows, sources, small, full, screened)
        if learnt.regression is None or not learnt.regression.misfit:
            return learnt
    return _learn_on(settings, rule, rows, sources, large, full)


def _pilot_sizes(settings: Settings, given: Rows) -> list[int]:
    """The number of pilot rows if the sources suit the target, and if they do not."""
    sizes, rows = [], len(given)
    users = given.classes and given.predictions is not None
    for shares, fewest in (
        (_AROUND_A_CLASSIFIER if users else _BORROWING[settings.task], 1),
        (_ALONE, MIN_FITTING_ROWS),
    ):
        share = float(np.interp(np.log(max(rows, 1)), np.log(_SIZES), shares))
        if settings.coverage_by:  # small groups need as many calibration rows as possible
            sizes.append(max(round(rows * min(share, 1 / 3)), fewest))
        else:
            wanted = max(round(rows * share), fewest)
            sizes.append(pilot_size(rows, wanted, fewest, max(settings.confidence_levels)))
    return sizes


def _candidates(settings: Settings, rows: Rows, sources: Sources) -> Sequence[Summary]:
    """The library's predictor borrows under any method, and a score's model under one."""
    return sources.others if not settings.wraps(rows) or settings.method == "pfcp" else ()


def _learn_on(
    settings: Settings,
    rule: Rule,
    rows: Rows,
    sources: Sources,
    pilot: int,
    full: bool,
    screened: tuple[list[Summary], dict[str, Objection]] | None = None,
) -> Fitting:
    learnt = Fitting(settings, rule, rows, pilot, full, sources.earlier * sources.changed)
    summaries = _candidates(settings, rows, sources)
    learnt.usable, learnt.refused = screened or _screened(
        settings, rule, rows.take(slice(pilot)), summaries, settings.has_few(rows)
    )
    learnt.learn_predictor()
    approach = settings.approach(rows)
    if approach == "localized" and not settings.wraps(rows):
        # The errors of useless models say nothing about the target's.
        summaries = _candidates(settings, learnt.rows, sources)
        kept = [one for one in summaries if one.site not in learnt.refused or not one.predictor]
        learnt.usable, more = _screened(settings, rule, learnt.rows, kept)
        learnt.refused |= more
    learnt.learn_calibrator(approach)
    if sources.trained is not None:
        _train(learnt, sources)
    return learnt


def _screened(
    settings: Settings, rule: Rule, pilot: Rows, summaries: Sequence[Summary], few: bool = False
) -> tuple[list[Summary], dict[str, Objection]]:
    """The sources to use, and why any other is not used."""
    if not summaries:
        return [], {}
    if not settings.wraps(pilot):
        refused = objections(summaries, pilot, few=few)
    else:
        skill = rule.skill(pilot.y, pilot.predicted) if len(pilot) else 0.0
        refused = objections(summaries, pilot, score=settings.score_name, correlation=skill)
    return [summary for summary in summaries if summary.site not in refused], refused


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
    summaries = collect(sources, study=settings.study, task=settings.task, check_units=False)
    # A site that is too small to lend anything is skipped, but not one that wrote other parts.
    summaries = [one for one in summaries if one.conformal or one.models]
    collect(summaries, study=settings.study, part="conformal", check_units=False)
    # Sorted, so that the order of the files changes nothing.
    summaries.sort(key=lambda summary: summary.site)
    # A near miss in spelling counts as the target: dropping a source never costs coverage.
    own = tuple(s for s in summaries if column_key(s.site) == column_key(site))
    others = tuple(s for s in summaries if column_key(s.site) != column_key(site))
    return Sources(site, others, own)


def _train(learnt: Fitting, sources: Sources) -> None:
    """Add the sources' networks to the score's distribution."""
    settings, rule, rows = learnt.settings, learnt.rule, learnt.rows
    localizer = learnt.calibrator.localizer
    assert localizer is not None and sources.trained is not None and sources.site is not None
    features = localizer.features(rows.table, rule.derived(rows.predicted))
    borrowed = sources.trained.lend(
        features,
        rule.scores(rows.y, rows.predicted),
        site=sources.site,
        score=settings.score_name,
        seed=settings.seed,
        policy=settings.policy,
    )
    localizer, learnt.score_weights = localizer.borrowing(borrowed, features)
    learnt.calibrator = replace_fields(learnt.calibrator, localizer=localizer)


def _records(sources: Sources, learnt: Fitting) -> tuple[SourceRecord, ...]:
    """Each source's weights, with one warning for all those that were set aside."""
    weights, shares, refused = learnt.predictor_weights, dict(learnt.score_weights), learnt.refused
    suspect = {site: why.reason for site, why in refused.items() if why.grave}
    unused = {site: why.reason for site, why in refused.items()}
    if suspect:
        named = [f"{site!r}, because {why}" for site, why in list(suspect.items())[:_MAX_NAMED]]
        more = f"; and {quoted(list(suspect)[_MAX_NAMED:])}" if len(suspect) > _MAX_NAMED else ""
        text = f"Sources given little or no weight: {'; '.join(named)}{more}."
        text += " Coverage is not affected."
        warn(SourceWarning, text, topic=text)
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
