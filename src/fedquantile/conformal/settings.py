"""A conformal estimator's constructor arguments, checked when they are first needed."""

import numbers
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from fedquantile.conformal.calibrators import Censoring
from fedquantile.conformal.outcomes import OutcomeKind, Regression, choose_classes
from fedquantile.conformal.protocols import ConditionalDistribution, IntervalScore, SetScore
from fedquantile.conformal.ranks import calibration_size, rows_needed
from fedquantile.conformal.scores import INTERVAL_SCORES, SET_SCORES
from fedquantile.conformal.state import Method
from fedquantile.conformal.users_model import NotFittedModel, user_predictions
from fedquantile.disclosure.policy import Policy, as_policy
from fedquantile.errors import InputError, quoted
from fedquantile.study.column import as_bounds, as_probabilities
from fedquantile.study.study import Study, Task, as_study
from fedquantile.tables.rows import Rows, make_rows
from fedquantile.tables.splits import CALIBRATION, Split, split_rows

# A regression's residuals, a score's place in its distribution, or the score itself.
Approach: TypeAlias = Literal["residuals", "localized", "plain"]
CUSTOM = "custom "
_MOST_FULL_CLASSES = 100  # each needs its own pass over the rows
MIN_FITTING_ROWS, _FEWEST_FULL_ROWS = 5, 10
MOST_FULL_ROWS = 2000  # with more, a split loses next to nothing


@dataclass(frozen=True, kw_only=True)
class Settings:
    task: Task
    estimator: Any
    method: Method
    score: Any
    score_name: str
    distribution: Any
    confidence_levels: tuple[float, ...]
    bounds: Any
    classes: Any
    study: Study | None
    policy: Policy | None
    seed: int
    coverage_by: str | None
    assurance: float | None
    censoring: Censoring
    networks: bool = False  # the sources are trained networks
    trains: bool = False  # the estimator came unfitted

    @property
    def by_class(self) -> bool:
        return self.task == "classification" and self.coverage_by == "class"

    def wraps(self, rows: Rows) -> bool:
        """Whether a user's predictions are taken as they are, and the library fits no predictor."""
        improves = self.task == "classification" or (self.trains and self.score_name == "signed")
        improves &= self.method == "pfcp" and self.distribution is None and not self.networks
        return (rows.predictions is not None or self.trains) and not improves

    def approach(self, rows: Rows) -> Approach:
        """What is calibrated. The library's class probabilities have used the columns already."""
        own_distribution = self.distribution is not None or self.networks
        if self.score_name == "signed" and not own_distribution:
            return "residuals"
        if self.task == "classification" and not self.wraps(rows):
            return "localized" if own_distribution else "plain"
        return "plain" if self.method == "split" and self.score_name != "outcome" else "localized"

    def every_row_fits(self, rows: Rows, borrows: bool = False) -> bool:
        """Whether `fit_conformalize` is full conformal prediction, and not a split."""
        known = rows.take(rows.has_outcome)
        fewest = 0 if borrows and self.may_estimate(rows) else _FEWEST_FULL_ROWS
        few = fewest <= known.n_people == len(known) <= MOST_FULL_ROWS
        exact = self.method != "split" and self.approach(rows) != "localized"
        exact &= known.event is None or bool(known.event.all())
        return few and exact and self.assurance is None and len(rows.classes) <= _MOST_FULL_CLASSES

    def has_few(self, rows: Rows) -> bool:
        """Whether the rows are too few to both fit and calibrate at 0.9 without sources."""
        return len(rows) < MIN_FITTING_ROWS + rows_needed(0.9)

    def may_estimate(self, rows: Rows) -> bool:
        """Whether the sources can stand in for calibration rows that are too few."""
        simulated = self.task == "regression" or rows.predictions is None
        return simulated and self.coverage_by is None and rows.event is None

    def rows(
        self, X: Any, y: Any, predictions: Any, groups: Any, event: Any, site: object = None
    ) -> Rows:
        """The rows that these arguments stand for. Only a source, named `site`, needs weights."""
        try:
            given = user_predictions(self.estimator, X, predictions, self.task)
        except NotFittedModel:
            given = None
        roles = {"groups": groups, "event": event, "predictions": given, "site": site}
        rows = make_rows(X, y, study=self.study, task=self.task, weighted=site is not None, **roles)
        if rows.event is not None and self.approach(rows) != "residuals":
            raise InputError(
                "Censored times need conformity_score='signed', and take no distribution."
            )
        if rows.event is None and self.censoring != "any":
            raise InputError("censoring= is for a time to an event. Give event=, or leave it out.")
        unfitted = self.estimator is not None and site is None
        if rows.predictions is None and self.score_name == "quantile" and not unfitted:
            raise InputError(
                "The 'quantile' score needs predicted quantiles: give estimators, or predictions "
                "of shape (n, 2) or (n, 3)."
            )
        return rows

    def kind(self, rows: Rows, others: Iterable[str] = ()) -> OutcomeKind:
        """The outcome's kind, given some rows and the sources' classes."""
        if self.task == "regression":
            return Regression(self.score, declared_bounds(self.bounds, self.study))
        return choose_classes(
            self.score, rows, classes=self.classes, estimator=self.estimator, others=others
        )

    def learns_nothing(self, rows: Rows) -> bool:
        """Whether this is plain split conformal around a user's model."""
        two_sided = self.score_name in ("signed", "outcome")
        return (
            self.method == "split"
            and rows.predictions is not None
            and not (two_sided or self.trains)
        )

    def split(self, rows: Rows, share: float | None = None) -> Split:
        """The positions of the fitting and the calibration rows, among those with an outcome."""
        known = np.flatnonzero(rows.has_outcome)
        usable = rows.take(known)
        if share is not None:
            if not isinstance(share, float | np.floating) or not 0 < share < 1:
                raise InputError(
                    f"calibration_share must lie strictly between 0 and 1; got {share!r}."
                )
            size = round(share * usable.n_people)
        elif self.learns_nothing(rows):
            size = usable.n_people
        else:
            plain = not self.wraps(rows) and not (self.assurance or self.coverage_by)
            share, level = 1 / 3 if plain else 1 / 2, max(self.confidence_levels)
            size = calibration_size(usable.n_people, share, level, self.assurance)
            if self.coverage_by:  # small groups need as many calibration rows as possible
                size = max(size, usable.n_people // 2)
        fitting, aside = split_rows(usable.people, size, self.seed, CALIBRATION)
        return Split(known[fitting], known[aside])


def settings_of(estimator: Any) -> Settings:
    """The settings that a conformal regressor's or classifier's arguments stand for."""
    params = estimator.get_params(deep=False)
    return _checked(params, "classification" if "classes" in params else "regression")


def study_settings(study: Study, seed: int) -> Settings:
    """Those of the study's default estimator, without the wait for scikit-learn's import."""
    unset = "estimator confidence_level distribution coverage_by assurance"
    params = {"method": "pfcp", "conformity_score": "auto", "policy": "default"}
    given = {"study": study, "random_state": seed}
    return _checked(dict.fromkeys(unset.split()) | params | given, study.task)


def _checked(params: dict[str, Any], task: Task) -> Settings:
    method, distribution = params["method"], params["distribution"]
    if not isinstance(method, str) or method not in get_args(Method):
        raise InputError(f"method must be one of {quoted(get_args(Method))}; got {method!r}.")
    if distribution is not None:
        if isinstance(distribution, type) or not isinstance(distribution, ConditionalDistribution):
            raise InputError(
                "distribution must be None or an object with a fit method, such as "
                f"fedquantile.distributions.NadarayaWatson(); got {distribution!r}."
            )
        if method == "split":
            raise InputError("method='split' takes no distribution. Leave it out, or use 'glcp'.")
    study = as_study(params["study"])
    if study is not None and study.task != task:
        raise InputError(f"The study's task is {study.task}, but this estimator is for {task}.")
    levels = params["confidence_level"]
    if levels is None:
        levels = study.confidence_levels if study else 0.9
    score = params["conformity_score"]
    if isinstance(score, str) and score == "auto":
        score = "lac" if task == "classification" else "absolute" if method == "split" else "signed"
    score, score_name = as_score(score, task)
    by, assurance = params["coverage_by"], params["assurance"]
    if by is not None and not (isinstance(by, str) and by.strip()):
        raise InputError(f"coverage_by must be a column's name, or 'class' for labels; got {by!r}.")
    if assurance is not None and not (
        isinstance(assurance, numbers.Real) and 0 < float(assurance) < 1
    ):
        raise InputError(f"assurance must lie strictly between 0 and 1; got {assurance!r}.")
    censoring = params.get("censoring", "any")
    if not isinstance(censoring, str) or censoring not in get_args(Censoring):
        raise InputError(f"censoring must be 'any' or 'independent'; got {censoring!r}.")
    if censoring != "any" and assurance is not None:
        raise InputError("censoring='independent' is approximate, so it takes no assurance.")
    return Settings(
        censoring=params.get("censoring", "any"),
        task=task,
        estimator=params["estimator"],
        method=params["method"],
        score=score,
        score_name=score_name,
        distribution=distribution,
        confidence_levels=as_probabilities(levels, "confidence_level"),
        bounds=params.get("bounds"),
        classes=params.get("classes"),
        study=study,
        policy=as_policy(params["policy"]),
        seed=_as_seed(params["random_state"]),
        coverage_by=by,
        assurance=None if assurance is None else float(assurance),
    )


def as_score(score: Any, task: Task) -> tuple[Any, str]:
    """The score that a name, or a user's object, stands for, and its name in summaries."""
    known: dict[str, Any] = INTERVAL_SCORES if task == "regression" else SET_SCORES
    if isinstance(score, str) and score in known:
        return known[score](), score
    protocol = IntervalScore if task == "regression" else SetScore
    if isinstance(score, type) or not isinstance(score, protocol):
        raise InputError(
            f"conformity_score must be 'auto', {quoted(known)}, or an object that follows "
            f"fedquantile.distributions.{protocol.__name__}; got {score!r}."
        )
    return score, (CUSTOM + type(score).__name__)[:200]


def declared_bounds(bounds: Any, study: Study | None) -> tuple[float, float]:
    """The argument's bounds within the study's."""
    low, high = (-np.inf, np.inf) if bounds is None else as_bounds(bounds)
    if study is None:
        return low, high
    return as_bounds((max(low, study.bounds[0]), min(high, study.bounds[1])))


def _as_seed(random_state: Any) -> int:
    if isinstance(random_state, numbers.Integral) and 0 <= int(random_state) < 2**32:
        return int(random_state)
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    raise InputError(
        f"random_state must be a whole number from 0 to 2**32 - 1, a NumPy generator or None; "
        f"got {random_state!r}."
    )
