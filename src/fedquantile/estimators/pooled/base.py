"""What the four baselines that pool scores have in common."""

import os
import warnings
from collections import Counter
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
from sklearn.base import BaseEstimator, clone

from fedquantile.arrays import Bools, Floats
from fedquantile.conformal.pooled import SET_SCORES
from fedquantile.conformal.scores import Absolute
from fedquantile.errors import CalibrationWarning, InputError, SummaryError, quoted
from fedquantile.estimators.personalized.predictions import (
    Classification,
    Regression,
    Task,
    Uses,
    choose_classes,
    given_predictions,
    what_predicts,
)
from fedquantile.estimators.steps import NotFittedError
from fedquantile.exchange import codec
from fedquantile.exchange.policy import as_policy, require_opt_in
from fedquantile.exchange.score_summary import ScoreSummary
from fedquantile.exchange.screen import SiteData, screen, site_name
from fedquantile.schema.names import column_key
from fedquantile.schema.study import Study, as_probabilities, as_study
from fedquantile.schema.table import Table, as_table
from fedquantile.schema.vectors import as_series


class Scored(NamedTuple):
    """A source's screened rows, and their scores."""

    data: SiteData
    scores: Floats


@dataclass(frozen=True)
class Fitted:
    site: str | None
    task: Task
    uses: Uses
    levels: tuple[float, ...]
    study: Study | None
    sources: tuple[ScoreSummary, ...]


class PooledBaseline(BaseEstimator):
    """A threshold from all sites' scores, around each site's own `estimator` or `predictions`.

    `conformity_score` is "absolute", or for classes "lac" (1 − p) or "aps". "auto" is "lac" if
    `classes`, the study or the estimator shows a classification. Rows must be independent.
    """

    guarantee: ClassVar[str]

    def __init__(
        self,
        estimator: Any = None,
        *,
        confidence_level: Any = None,
        conformity_score: str = "auto",
        classes: Any = None,
        study: Any = None,
        policy: Any = "default",
    ) -> None:
        self.estimator = estimator
        self.confidence_level = confidence_level
        self.conformity_score = conformity_score
        self.classes = classes
        self.study = study
        self.policy = policy

    def __sklearn_clone__(self) -> Any:
        settings = self.get_params(deep=False)
        return type(self)(settings.pop("estimator"), **clone(settings, safe=False))

    def predict_interval(self, X: Any, *, predictions: Any = None) -> tuple[Floats, Floats]:
        """The (n,) predictions and the (n, 2, levels) bounds."""
        task = self._calibrated("predict_interval").task
        if not isinstance(task, Regression):
            raise InputError("This baseline was fitted to classes. Call predict_set.")
        table, values = self._read(X, predictions)
        point, score = np.clip(values, *task.bounds), Absolute()
        bounds = [
            (score.interval(below, point)[0], score.interval(above, point)[1])
            for below, above in self._interval_limits(table, point)
        ]
        return point, np.clip(np.transpose(bounds, (2, 1, 0)), *task.bounds)

    def predict_set(self, X: Any, *, predictions: Any = None) -> tuple[Any, Bools]:
        """The (n,) likeliest labels and the (n, classes, levels) sets, which always hold them."""
        task = self._calibrated("predict_set").task
        if not isinstance(task, Classification):
            raise InputError("This baseline was fitted to numbers. Pass classes=[...] to fit sets.")
        table, probabilities = self._read(X, predictions)
        sets = task.score.scores(probabilities)[:, :, None] <= self._set_limits(table)
        likeliest = probabilities.argmax(axis=1)
        sets[np.arange(len(sets)), likeliest] = True
        return self.classes_[likeliest], sets

    def _interval_limits(self, table: Table, point: Floats) -> Floats:
        """The (levels, 2, n) thresholds below and above the predictions."""
        return self.thresholds_[:, None, None] + np.zeros((2, len(point)))

    def _set_limits(self, table: Table) -> Floats:
        """Thresholds that broadcast to (n, classes, levels)."""
        return self.thresholds_

    def _score_name(self) -> str:
        study, name = as_study(self.study), self.conformity_score
        labels = self.classes is not None or hasattr(self.estimator, "predict_proba")
        labels = labels or (study is not None and study.task == "classification")
        allowed = list(SET_SCORES) if labels else ["absolute", *SET_SCORES]
        if name != "auto" and name not in allowed:
            raise InputError(f"conformity_score must be one of {quoted(allowed)}; got {name!r}.")
        return allowed[0] if name == "auto" else name

    def _task(self, y: Any, n_rows: int, predictions: Any) -> Task:
        name, study = self._score_name(), as_study(self.study)
        if what_predicts(self.estimator, predictions) == "own":
            raise InputError("A baseline has no predictor. Give a fitted estimator or predictions.")
        if name == "absolute":
            return Regression(Absolute(), study.bounds if study else (-np.inf, np.inf))
        return choose_classes(
            SET_SCORES[name](),
            classes=self.classes,
            study=study,
            estimator=self.estimator,
            y=as_series(y, n_rows, "y"),
            predictions=predictions,
            others=(),
        )

    def _screen(self, table: Table, y: Any, site: Any) -> SiteData:
        policy, site = as_policy(self.policy), site_name(site)
        require_opt_in(policy, "allow_order_statistics", site, "figures of single rows")
        task: Any = "regression" if self._score_name() == "absolute" else "classification"
        study = as_study(self.study) if table.columns else None
        return screen(table, y, site=site, study=study, policy=policy, task=task)

    def _scored(self, X: Any, y: Any, site: Any, predictions: Any) -> Scored:
        table = as_table(X, as_study(self.study))
        task = self._task(y, table.n_rows, predictions)
        # Without its columns, so that no score is dropped on account of an empty cell.
        data = self._screen(self._modelled(table), y, site)
        uses = what_predicts(self.estimator, predictions)
        values = _predictions(task, uses, self.estimator, X, predictions, table.n_rows)
        outcomes = task.outcomes(y, table.n_rows)[0][data.rows]
        if task.classes and (outcomes < 0).any():
            raise InputError(
                f"Site {data.site!r} has labels that are not among the classes. "
                "List every label in classes=."
            )
        return Scored(data, _scores(task, outcomes, values[data.rows]))

    def _modelled(self, table: Table) -> Table:
        """The columns that the method uses."""
        return table.select(())

    def _summary(self, data: SiteData, **parts: Any) -> ScoreSummary:
        study = as_study(self.study)
        summary = ScoreSummary(
            site=data.site,
            study=study.fingerprint if study else None,
            method=type(self).__name__,
            score=self._score_name(),
            rows=data.table.n_rows,
            **parts,
        )
        return codec.through_bytes(summary)

    def _start(self, X: Any, y: Any, sources: Any, site: Any, predictions: Any) -> Fitted:
        """Forget any earlier fit, and check the arguments of a new one."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        study, level = as_study(self.study), self.confidence_level
        if level is None:
            level = study.confidence_levels if study else 0.9
        task = self._task(y, as_table(X, study).n_rows, predictions)
        if isinstance(task, Classification):
            mixed = len(set(map(type, task.labels))) > 1
            self.classes_ = np.array(task.labels, dtype=object if mixed else None)
        return Fitted(
            site=None if site is None else site_name(site),
            task=task,
            uses=what_predicts(self.estimator, predictions),
            levels=as_probabilities(level, "confidence_level"),
            study=study,
            sources=self._open(sources, site),
        )

    def _open(self, sources: Any, site: Any) -> tuple[ScoreSummary, ...]:
        """The summaries of other sites, checked."""
        single = isinstance(sources, ScoreSummary | str | os.PathLike)
        given = [sources] if single else list(() if sources is None else sources)
        if given and site is None:
            raise InputError("site is required with sources, so that its own can be dropped.")
        if not all(isinstance(one, ScoreSummary | str | os.PathLike) for one in given):
            raise InputError(
                f"Sources must come from {type(self).__name__}.summarize, or be paths."
            )
        summaries = [
            s if isinstance(s, ScoreSummary) else codec.load(s, ScoreSummary) for s in given
        ]
        if twice := [name for name, n in Counter(s.site for s in summaries).items() if n > 1]:
            raise SummaryError(f"There is more than one summary of {quoted(twice)}. Keep one.")
        study = as_study(self.study)
        wanted = (type(self).__name__, self._score_name(), study.fingerprint if study else None)
        if foreign := [s.site for s in summaries if (s.method, s.score, s.study) != wanted]:
            raise SummaryError(
                f"The summaries of {quoted(foreign)} are for another baseline, score or study. "
                f"Have them written by {wanted[0]} with the score {wanted[1]!r} and this study."
            )
        others = (s for s in summaries if column_key(s.site) != column_key(site_name(site)))
        return tuple(sorted(others, key=lambda summary: summary.site))

    def _fitted(self, step: str) -> Fitted:
        if not hasattr(self, "_fitted_"):
            raise NotFittedError(f"Call fit before {step}.")
        fitted: Fitted = self._fitted_  # type: ignore[has-type]
        return fitted

    def _calibrated(self, step: str) -> Fitted:
        fitted = self._fitted(step)
        if not hasattr(self, "thresholds_"):
            raise NotFittedError(f"Call conformalize before {step}.")
        return fitted

    def _read(self, X: Any, predictions: Any) -> tuple[Table, Floats]:
        fitted = self._fitted("predicting")
        table = as_table(X, fitted.study)
        task, rows = fitted.task, table.n_rows
        return table, _predictions(task, fitted.uses, self.estimator, X, predictions, rows)

    def _calibration(self, X: Any, y: Any, predictions: Any) -> tuple[Table, Any, Floats]:
        """The calibration rows' columns, outcomes and scores."""
        task = self._fitted("conformalize").task
        table, values = self._read(X, predictions)
        outcomes, missing = task.outcomes(y, table.n_rows)
        if missing.any() or not table.n_rows:
            raise InputError(
                f"y is missing in {np.count_nonzero(missing)} of {table.n_rows} calibration rows. "
                "Give at least one row, and only rows with an outcome."
            )
        if task.classes and (unknown := np.count_nonzero(outcomes < 0)):
            text = f"{unknown} calibration labels are not among the classes, and score infinity."
            warnings.warn(text, CalibrationWarning, stacklevel=3)
        return table, outcomes, _scores(task, outcomes, values)

    def _keep(self, thresholds: list[Any]) -> None:
        self.thresholds_: Floats = np.array(thresholds, dtype=float)
        if np.isinf(self.thresholds_).any():
            text = (
                "The sites' rows are too few for a finite threshold. Add rows, or lower the level."
            )
            warnings.warn(text, CalibrationWarning, stacklevel=3)


def _predictions(task: Task, uses: Uses, estimator: Any, X: Any, given: Any, rows: int) -> Floats:
    predicted = given_predictions(task, uses, estimator, X, given, rows)
    assert predicted is not None
    return predicted.values


def _scores(task: Task, outcomes: Any, values: Floats) -> Floats:
    if isinstance(task, Regression):
        return Absolute().scores(outcomes, np.clip(values, *task.bounds))
    scores = task.score.scores(values)[np.arange(len(outcomes)), outcomes]
    return np.where(outcomes < 0, np.inf, scores)
