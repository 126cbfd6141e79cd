"""What the four baselines that merge all sites' scores have in common."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.baselines.thresholds import SKETCH_SCORES
from fedquantile.conformal.full import rounded_up
from fedquantile.conformal.outcomes import (
    Classification,
    OutcomeKind,
    Regression,
    Uses,
    calibration_rows,
    choose_classes,
    conformed,
    new_rows,
    source_rows,
)
from fedquantile.conformal.scores import Absolute
from fedquantile.conformal.users_model import user_predictions
from fedquantile.disclosure import codec
from fedquantile.disclosure.messages.scores import ScoreSummary
from fedquantile.disclosure.screen import site_name
from fedquantile.disclosure.site import Site
from fedquantile.errors import CalibrationWarning, InputError, SummaryError, quoted
from fedquantile.estimator import KeepsEstimator, NotFittedError
from fedquantile.notes import warn
from fedquantile.study.column import as_probabilities
from fedquantile.study.names import column_key
from fedquantile.study.study import Study, Task, as_study
from fedquantile.tables.rows import UNKNOWN, Rows, make_rows
from fedquantile.tables.table import Table
from fedquantile.tables.typing import as_table


@dataclass(frozen=True)
class BaselineState:
    site: str | None
    kind: OutcomeKind
    uses: Uses
    levels: tuple[float, ...]
    study: Study | None
    sources: tuple[ScoreSummary, ...]


class ScoreBaseline(KeepsEstimator):
    """A threshold from all sites' scores, around each site's own `estimator` or `predictions`."""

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

    def predict_interval(self, X: Any, *, predictions: Any = None) -> tuple[Floats, Floats]:
        """The intervals of new rows.

        Parameters
        ----------
        X, predictions
            As in `fit`.

        Returns
        -------
        point : array of shape (n_rows,)
            The predictions.
        bounds : array of shape (n_rows, 2, k)
            The lower and upper bounds, ends included, at k confidence levels.
        """
        kind = self._calibrated("predict_interval").kind
        if not isinstance(kind, Regression):
            raise InputError("This baseline was fitted to classes. Call predict_set.")
        table, values = self._read(X, predictions)
        point, score = np.clip(values, *kind.bounds), Absolute()
        bounds = [
            (score.interval(below, point)[0], score.interval(above, point)[1])
            for below, above in self._interval_limits(table, point)
        ]
        return point, np.clip(np.transpose(bounds, (2, 1, 0)), *kind.bounds)

    def predict_set(self, X: Any, *, predictions: Any = None) -> tuple[Any, Bools]:
        """The label sets of new rows, which always hold the likeliest label.

        Parameters
        ----------
        X, predictions
            As in `fit`.

        Returns
        -------
        labels : array of shape (n_rows,)
            The likeliest labels.
        sets : bool array of shape (n_rows, n_classes, k)
            Whether each class is in the set, at k confidence levels.
        """
        kind = self._calibrated("predict_set").kind
        if not isinstance(kind, Classification):
            raise InputError("This baseline was fitted to numbers. Pass classes=[...] to fit sets.")
        table, probabilities = self._read(X, predictions)
        sets = kind.score.scores(probabilities)[:, :, None] <= self._set_limits(table)
        likeliest = probabilities.argmax(axis=1)
        sets[np.arange(len(sets)), likeliest] = True
        return self.classes_[likeliest], sets

    def __getstate__(self) -> dict[str, Any]:
        """A threshold is one row's score, so a pickle or a copy has it rounded up."""
        state = dict(super().__getstate__())
        if "thresholds_" in state:
            state["thresholds_"] = rounded_up(state["thresholds_"])
        return state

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
        allowed = list(SKETCH_SCORES) if labels else ["absolute", *SKETCH_SCORES]
        if name != "auto" and name not in allowed:
            raise InputError(f"conformity_score must be one of {quoted(allowed)}; got {name!r}.")
        return allowed[0] if name == "auto" else name

    def _rows(self, X: Any, y: Any, predictions: Any) -> tuple[OutcomeKind, Rows]:
        name, study = self._score_name(), as_study(self.study)
        task: Task = "regression" if name == "absolute" else "classification"
        given = user_predictions(self.estimator, X, predictions, task)
        if given is None:
            raise InputError("A baseline has no predictor. Give a fitted estimator or predictions.")
        rows = _independent(
            make_rows(X, y, study=study, task=task, predictions=given, weighted=False)
        )
        if rows.event is not None:
            raise InputError("The baselines take no censored outcome, but the study has an event.")
        if task == "regression":
            return Regression(Absolute(), study.bounds if study else (-np.inf, np.inf)), rows
        score = SKETCH_SCORES[name]()
        return choose_classes(score, rows, classes=self.classes, estimator=self.estimator), rows

    def _door(self, rows: Rows, site: Any) -> Site:
        # Without the other columns, so that no score is dropped on account of an empty cell.
        table = self._modelled(rows.table)
        rows = replace(rows, table=table, study=rows.study if table.columns else None)
        return Site(rows, site=site, policy=self.policy, missing="drop")

    def _scored(self, X: Any, y: Any, site: Any, predictions: Any) -> tuple[Site, Floats]:
        kind, rows = self._rows(X, y, predictions)
        door = self._door(rows, site)
        return door, _scores(kind, source_rows(kind, door.data))

    def _summary(self, door: Site, **parts: Any) -> ScoreSummary:
        study = as_study(self.study)
        return door.summarize_scores(
            study=study.fingerprint if study else None,
            method=type(self).__name__,
            score=self._score_name(),
            **parts,
        )

    def _modelled(self, table: Table) -> Table:
        """The columns that the method uses."""
        return table.select(())

    def _start(
        self, X: Any, y: Any, sources: Any, site: Any, predictions: Any
    ) -> tuple[BaselineState, Rows]:
        """Forget any earlier fit, and check the arguments of a new one."""
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        study, level = as_study(self.study), self.confidence_level
        if level is None:
            level = study.confidence_levels if study else 0.9
        kind, rows = self._rows(X, y, predictions)
        if isinstance(kind, Classification):
            self.classes_ = kind.label_array
        fitted = BaselineState(
            site=None if site is None else site_name(site),
            kind=kind,
            uses="estimator"
            if self.estimator is not None
            else "own"
            if rows.predictions is None
            else "predictions",
            levels=as_probabilities(level, "confidence_level"),
            study=study,
            sources=self._open(sources, site),
        )
        return fitted, rows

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

    def _fitted(self, step: str) -> BaselineState:
        if not hasattr(self, "_fitted_"):
            raise NotFittedError(f"Call fit before {step}.")
        fitted: BaselineState = self._fitted_  # type: ignore[has-type]
        return fitted

    def _calibrated(self, step: str) -> BaselineState:
        fitted = self._fitted(step)
        if not hasattr(self, "thresholds_"):
            raise NotFittedError(f"Call conformalize before {step}.")
        return fitted

    def _read(self, X: Any, predictions: Any) -> tuple[Table, Floats]:
        fitted = self._fitted("predicting")
        table = as_table(X, fitted.study)
        rows = new_rows(
            fitted.kind, fitted.uses, self.estimator, X, UNKNOWN, predictions, table=table
        )
        return table, conformed(fitted.kind, rows).predicted.values

    def _calibration(self, X: Any, y: Any, predictions: Any) -> tuple[Rows, Floats]:
        """The calibration rows, and their scores."""
        fitted = self._fitted("conformalize")
        given = new_rows(
            fitted.kind, fitted.uses, self.estimator, X, y, predictions, study=fitted.study
        )
        rows = calibration_rows(fitted.kind, _independent(given))
        return rows, _scores(fitted.kind, rows)

    def _keep(self, thresholds: list[Any]) -> None:
        self.thresholds_: Floats = np.array(thresholds, dtype=float)
        if np.isinf(self.thresholds_).any():
            text = (
                "The sites' rows are too few for a finite threshold. Add rows, or lower the level."
            )
            warn(CalibrationWarning, text)


def _independent(rows: Rows) -> Rows:
    if rows.n_people < len(rows):
        raise InputError(
            "The study's id repeats, and the baselines need independent rows. Keep one row for "
            "each id, or use the personalized estimators."
        )
    return rows


def _scores(kind: OutcomeKind, rows: Rows) -> Floats:
    outcomes, values = rows.y, rows.predicted.values
    if isinstance(kind, Regression):
        return Absolute().scores(outcomes, np.clip(values, *kind.bounds))
    scores = kind.score.scores(values)[np.arange(len(outcomes)), outcomes]
    return np.where(outcomes < 0, np.inf, scores)
