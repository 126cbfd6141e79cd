"""A conformal estimator's constructor arguments, checked when they are first needed."""

import numbers
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np

from fedquantile.conformal.class_scores import SET_SCORES
from fedquantile.conformal.protocols import ConditionalDistribution, IntervalScore, SetScore
from fedquantile.conformal.scores import INTERVAL_SCORES
from fedquantile.errors import InputError, quoted
from fedquantile.estimators.personalized.state import Method
from fedquantile.exchange.policy import Policy, as_policy
from fedquantile.schema.study import Study, Task, as_bounds, as_probabilities, as_study

CUSTOM = "custom "


@dataclass(frozen=True)
class Settings:
    task: Task
    method: Method
    score: Any
    score_name: str
    distribution: Any
    confidence_levels: tuple[float, ...]
    study: Study | None
    policy: Policy
    seed: int


def read_settings(params: dict[str, Any], task: Task) -> Settings:
    """The settings that an estimator's `get_params(deep=False)` stand for."""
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
    return Settings(
        task,
        params["method"],
        *as_score(score, task),
        distribution,
        as_probabilities(levels, "confidence_level"),
        study,
        as_policy(params["policy"]),
        _as_seed(params["random_state"]),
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
