"""The steps that the conformal regressor and classifier share: summarize, fit, conformalize."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.localizer import Sample, at_most
from fedquantile.conformal.rules import Predicted, Rule
from fedquantile.conformal.sources import conformal_part
from fedquantile.errors import DataWarning, InputError
from fedquantile.estimators.borrowing.predictor import median_part, summarize_predictor
from fedquantile.estimators.personalized import split as apart
from fedquantile.estimators.personalized.fitted import FittedConformal
from fedquantile.estimators.personalized.fitting import (
    Learnt,
    Notes,
    Sources,
    known_columns,
    learn,
    open_sources,
)
from fedquantile.estimators.personalized.predictions import (
    Task,
    Uses,
    given_predictions,
    what_predicts,
)
from fedquantile.estimators.personalized.predictor import NewRows, Predictor
from fedquantile.estimators.personalized.settings import Settings, read_settings
from fedquantile.estimators.personalized.state import State
from fedquantile.exchange.predictor_part import PredictorPart
from fedquantile.exchange.screen import SiteData, screen
from fedquantile.exchange.summary import Summary, summarize_site
from fedquantile.schema.names import match_levels
from fedquantile.schema.study import Column
from fedquantile.schema.table import Table, as_table
from fedquantile.schema.vectors import as_labels, as_series


@dataclass(frozen=True)
class _Target:
    """The arguments of `fit`, read once for all the given rows."""

    settings: Settings
    sources: Sources
    uses: Uses
    X: Any
    table: Table
    y: pd.Series
    predictions: Any
    ids: np.ndarray | None
    known: Ints  # the rows that have an outcome
    notes: Notes


class ConformalEstimator(FittedConformal):
    """Subclasses store the settings, choose the task and predict."""

    def summarize(
        self, X: Any, y: Any, *, site: str, predictions: Any = None, groups: Any = None
    ) -> Summary:
        """At a source: its summary, under its policy. The estimator is left unchanged.

        The summary holds a small model of the site's scores and, with neither an estimator nor
        `predictions`, small point models too. A user's model should not have seen these rows.
        """
        settings = self._settings()
        study, policy = settings.study, settings.policy
        data = screen(X, y, site=site, study=study, policy=policy, task=self._TASK, groups=groups)
        parts = self._parts(data, X, predictions)
        if parts["predictor"] is not None and not data.classes:
            parts["quantile"] = median_part(data)
        return summarize_site(data, **parts)

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sources: Any = None,
        site: str | None = None,
        predictions: Any = None,
        groups: Any = None,
    ) -> Self:
        """At the target: learn from its fitting rows and the sources. It discards any calibration.

        `sources` are summaries or their paths; none means alone. `site`, the target's name, is
        required with them, so that its own summary is dropped. Rows with no outcome are left out.
        """
        target = self._target(X, y, sources, site, predictions, groups)
        self._learn(target, target.known)
        target.notes.warn()
        return self

    def conformalize(self, X: Any, y: Any, *, predictions: Any = None, groups: Any = None) -> Self:
        """Calibrate on rows that neither `fit` nor any model has seen.

        With `groups`, no group may also be among the fitting rows, each counts once whatever its
        size, and the guarantee is for a row of a new group.
        """
        predictor, notes = self._needs("fit", "conformalize"), Notes()
        self._keep(calibration=None)
        new = predictor.read(X, predictions)
        outcome, missing = predictor.task.outcomes(y, new.table.n_rows)
        if missing.any():
            raise InputError(
                f"y is missing in {np.count_nonzero(missing)} of the {len(missing)} calibration "
                "rows. Drop those rows; the guarantee is then for rows whose outcome is known."
            )
        ids = apart.group_ids(groups, len(outcome))
        apart.check_groups(self._seen, predictor.state.grouped, ids, notes)
        if self._seen is not None and (predictor.localizer or predictor.state.stack):
            apart.check_rows(self._seen, new.table, outcome, notes)
        self._calibrate(new, outcome, ids, notes)
        notes.warn()
        return self

    def fit_conformalize(
        self,
        X: Any,
        y: Any,
        *,
        sources: Any = None,
        site: str | None = None,
        predictions: Any = None,
        groups: Any = None,
        calibration_share: float | None = None,
    ) -> Self:
        """`fit` and `conformalize` in one call, on a random split of the rows that have an outcome.

        Whole groups stay on one side. Unless `calibration_share` says otherwise, about a third of
        the rows (or groups) calibrate the library's own predictor, and about half a user's. That
        number is at most 2,000, is raised to what the highest level needs if 10 are left to fit,
        and is moved by up to a sixth to where the conformal rank wastes least. Plain split
        conformal around a user's model has nothing to fit, and calibrates on every row.
        """
        target = self._target(X, y, sources, site, predictions, groups)
        fitting, rows = _split(
            target.settings, target.uses, target.known, target.ids, calibration_share
        )
        outcome, given = self._learn(target, fitting)
        new = NewRows(target.table.take(rows), None if given is None else given.take(rows))
        notes = Notes()
        self._calibrate(new, outcome[rows], None if target.ids is None else target.ids[rows], notes)
        target.notes.warn()
        notes.warn()
        return self

    @abstractmethod
    def _task(self, settings: Settings, y: pd.Series, predictions: Any, others: set[str]) -> Task:
        """The outcome's kind, given some outcomes and the sources' classes."""

    def _settings(self) -> Settings:
        return read_settings(self.get_params(deep=False), self._TASK)

    def _parts(self, data: SiteData, X: Any = None, predictions: Any = None) -> dict[str, Any]:
        """The conformal and predictor parts. `X` and `predictions` are of all given rows."""
        settings = self._settings()
        rows = at_most(data.table.n_rows, settings.seed)
        rule, sample, predictor = self._site_sample(settings, data, X, predictions, rows)
        conformal = conformal_part(data, rule, settings.score_name, sample)
        return {"conformal": conformal, "predictor": predictor}

    def _site_scores(self, data: SiteData, X: Any = None, predictions: Any = None) -> Floats:
        """The scores of a site's screened rows, for the methods that send them in other ways."""
        rows = np.arange(data.table.n_rows)
        rule, sample, _ = self._site_sample(self._settings(), data, X, predictions, rows)
        return rule.scores(sample.y, sample.predicted)

    def _split(
        self,
        y: Any,
        groups: Any = None,
        calibration_share: float | None = None,
        predictions: Any = None,
    ) -> apart.Split:
        """The positions that `fit_conformalize` gives each part, if `random_state` is a number."""
        settings, known = self._settings(), _with_outcome(as_series(y, len(y), "y"))
        uses, ids = _uses(settings, self.estimator, predictions), apart.group_ids(groups, len(y))
        return _split(settings, uses, known, ids, calibration_share)

    def _score_name(self) -> str:
        return self._settings().score_name

    def _site_sample(
        self, settings: Settings, data: SiteData, X: Any, predictions: Any, rows: Ints
    ) -> tuple[Rule, Sample, PredictorPart | None]:
        uses = _uses(settings, self.estimator, predictions)
        labels = pd.Series(data.classes or data.y, dtype=object if data.classes else float)
        task = self._task(settings, labels, predictions, set())
        y: Any = task.outcomes(labels, len(labels))[0]
        if data.classes:
            if unlisted := [c for c in data.classes if match_levels([c], task.classes) == [-1]]:
                raise InputError(
                    f"Site {data.site!r} has {len(unlisted)} labels that are not among the "
                    "classes. List every label in classes=."
                )
            y = y[data.y]
        n_given, part = data.counts.used + data.counts.left_out, None
        given = given_predictions(task, uses, self.estimator, X, predictions, n_given, data.rows)
        if given is not None:
            predicted = given.take(data.rows[rows])
        else:
            part, held_out = summarize_predictor(
                data, classes=task.classes, seed=settings.seed, wanted=rows
            )
            predicted = Predicted(held_out.point, held_out.scale)
        groups = (
            None if data.groups is None else np.unique(data.groups[rows], return_inverse=True)[1]
        )
        return task.rule(y), Sample(data.table.take(rows), y[rows], predicted, groups), part

    def _target(
        self, X: Any, y: Any, sources: Any, site: Any, predictions: Any, groups: Any
    ) -> _Target:
        self._forget()
        settings, notes = self._settings(), Notes()
        uses = _uses(settings, self.estimator, predictions)
        opened = open_sources(sources, site, settings, notes)
        table = as_table(X, settings.study)
        y = as_series(y, table.n_rows, "y")
        known, ids = _with_outcome(y), apart.group_ids(groups, len(y))
        if missing := len(y) - len(known):
            notes.add(DataWarning, f"{missing} of {len(y)} rows have no outcome and are left out.")
        return _Target(settings, opened, uses, X, table, y, predictions, ids, known, notes)

    def _learn(self, target: _Target, rows: Ints) -> tuple[Any, Predicted | None]:
        """Fit on `rows`. It returns the outcomes and the user's predictions of all given rows."""
        settings, sources, n = target.settings, target.sources, target.table.n_rows
        others = {label for summary in sources.others for label in summary.classes}
        # Fitting rows only: a class that just a calibration row has must not shape the score.
        task = self._task(settings, target.y.iloc[rows], target.predictions, others)
        y = task.outcomes(target.y, n)[0]
        given = given_predictions(
            task, target.uses, self.estimator, target.X, target.predictions, n, target.known
        )
        if task.classes and (unlisted := np.count_nonzero(y[rows] < 0)):
            text = f"{unlisted} fitting rows have a label that is not among the classes"
            target.notes.add(DataWarning, f"{text}, and are left out.")
            rows = rows[y[rows] >= 0]
        if len(rows) < apart.MIN_FITTING_ROWS and not _learns_nothing(settings, target.uses):
            raise InputError(
                f"There are {len(rows)} fitting rows with an outcome, and at least "
                f"{apart.MIN_FITTING_ROWS} are needed. Add rows."
            )
        table, ids = target.table.take(rows), None if target.ids is None else target.ids[rows]
        plain = settings.method == "split" and target.uses != "own"
        columns = () if plain else known_columns(table, sources, settings.study)
        table = table.select(column.name for column in columns)
        learnt = learn(
            settings,
            task,
            sources,
            target.notes,
            table=table,
            y=y[rows],
            given=None if given is None else given.take(rows),
            groups=apart.group_codes(ids),
        )
        state = self._new_state(target, task, learnt, table, columns)
        self._predictor = Predictor(
            state, task, learnt.fitting.rule, learnt.localizer, self.estimator
        )
        self._fitting = None if sources.lender else learnt.fitting
        self._seen = apart.Seen.of(table, columns, y[rows], ids)
        return y, given

    def _new_state(
        self, target: _Target, task: Task, learnt: Learnt, table: Table, columns: tuple[Column, ...]
    ) -> State:
        settings = target.settings
        levels = {column.name: set(column.levels) for column in columns}
        return self._STATE(
            site=target.sources.site,
            study=settings.study.fingerprint if settings.study else None,
            outcome=settings.study.outcome if settings.study else None,
            method=settings.method,
            score=settings.score_name,
            uses=target.uses,
            confidence_levels=settings.confidence_levels,
            seed=settings.seed,
            given=target.table.given,
            columns=columns,
            open_ended=tuple(c.name for c in table.columns if set(c.levels) - levels[c.name]),
            labels=task.labels,
            ordered_labels=task.ordered,
            bounds=np.array(task.bounds, dtype=float),
            nonnegative=learnt.fitting.rule.nonnegative,
            rows=table.n_rows,
            grouped=target.ids is not None,
            sources=learnt.records,
            notes=target.notes.texts,
            stack=learnt.stack,
        )

    def _calibrate(self, new: NewRows, y: Any, ids: np.ndarray | None, notes: Notes) -> None:
        predictor, levels = self._needs("fit", "conformalize"), self._settings().confidence_levels
        calibration = predictor.calibrate(new, y, apart.group_codes(ids), levels, notes)
        self._keep(calibration=calibration, confidence_levels=levels)


def _uses(settings: Settings, estimator: Any, predictions: Any) -> Uses:
    uses = what_predicts(estimator, predictions)
    if uses == "own" and settings.score_name == "quantile":
        raise InputError(
            "The 'quantile' score needs predicted quantiles: give estimators, or predictions of "
            "shape (n, 2) or (n, 3)."
        )
    return uses


def _learns_nothing(settings: Settings, uses: Uses) -> bool:
    two_sided = settings.score_name in ("signed", "outcome")
    return settings.method == "split" and uses != "own" and not two_sided


def _with_outcome(y: pd.Series) -> Ints:
    missing = y.isna().to_numpy() if y.dtype.kind in "fiub" else as_labels(y, len(y))[0] < 0
    return np.flatnonzero(~missing)


def _split(
    settings: Settings, uses: Uses, known: Ints, ids: np.ndarray | None, share: float | None
) -> apart.Split:
    units = np.asarray(pd.factorize(known if ids is None else ids[known])[0], dtype=np.int64)
    count = int(units.max(initial=-1)) + 1
    if share is not None:
        size = round(apart.as_share(share) * count)
    elif _learns_nothing(settings, uses):
        size = count
    else:
        level = max(settings.confidence_levels)
        size = apart.calibration_size(count, 1 / 3 if uses == "own" else 1 / 2, level)
    return apart.Split(*(known[rows] for rows in apart.split_rows(units, size, settings.seed)))
