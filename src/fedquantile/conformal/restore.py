"""From a predictor's file back to the estimator, with the settings that it had."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from msgspec.structs import replace

from fedquantile.conformal.calibrators import Scores
from fedquantile.conformal.classifier import PersonalizedConformalClassifier
from fedquantile.conformal.localizer import UsersDistribution
from fedquantile.conformal.predicting import FittedPredictor
from fedquantile.conformal.protocols import ConditionalDistribution
from fedquantile.conformal.regressor import PersonalizedConformalRegressor
from fedquantile.conformal.settings import CUSTOM, as_score
from fedquantile.conformal.state import PredictorState, load_rows
from fedquantile.errors import CalibrationWarning, InputError, SummaryError, quoted
from fedquantile.notes import warn
from fedquantile.study.study import Task

Personalized: TypeAlias = PersonalizedConformalRegressor | PersonalizedConformalClassifier


def restore_predictor(state: PredictorState, source: str, own: Mapping[str, Any]) -> Personalized:
    """`source` names the file, and `own` holds the user's objects, which it cannot."""
    _check_own_objects(state, source, own)
    given_score = own.get("conformity_score", state.score)
    task: Task = "classification" if state.labels else "regression"
    try:
        score, name = as_score(given_score, task)
    except InputError as error:
        raise (InputError if own else SummaryError)(f"{source}: {error}") from None
    if name != state.score:
        raise InputError(f"{source} was calibrated with the score {state.score!r}, not {name!r}.")
    users = own.get("distribution")
    settings: dict[str, Any] = {
        "estimator": own.get("estimator"),
        "confidence_level": list(state.confidence_levels),
        "method": state.method,
        "conformity_score": given_score,
        "distribution": state.kernel_settings
        or state.network_settings
        or (users if isinstance(users, ConditionalDistribution) else None),
        "random_state": state.seed,
        "study": state.whole_study,
        "policy": state.policy,
        "coverage_by": state.coverage_by,
        "assurance": state.assurance,
    }
    restored: Personalized
    if state.labels:
        restored = PersonalizedConformalClassifier(classes=list(state.labels), **settings)
    else:
        bounds = float(state.bounds[0]), float(state.bounds[1])
        censoring = (state.calibration and state.calibration.censoring) or "any"
        restored = PersonalizedConformalRegressor(bounds=bounds, censoring=censoring, **settings)
    if localizer := state.calibrator.localizer:
        localizer = localizer.with_users(own.get("distribution"), source)
        state = replace(state, calibrator=replace(state.calibrator, localizer=localizer))
    elif isinstance(state.calibrator, Scores) and state.score in ("signed", "outcome"):
        raise SummaryError(f"{source} lacks its score's distribution. Have it saved again.")
    if state.probe and not state.probe.fits(restored.estimator, task):
        fitted = "Its estimator_ is the model to pass" if state.trains else "Pass that model"
        raise InputError(
            f"{source} was calibrated around another model than this estimator, or around this one "
            f"before it was trained again. {fitted}, or call fit_conformalize with the new one."
        )
    if state.uses == "estimator" and not state.probe:
        text = "cannot recognise its model. The guarantee assumes that this is the very same one."
        warn(CalibrationWarning, f"{source} {text}")
    private = load_rows(state, source)
    restored._predictor = FittedPredictor(state, score, restored.estimator, private)
    return restored


def _check_own_objects(state: PredictorState, source: str, own: Mapping[str, Any]) -> None:
    needed = {
        "estimator": state.uses == "estimator",
        "conformity_score": state.score.startswith(CUSTOM),
        "distribution": isinstance(
            getattr(state.calibrator.localizer, "own", None), UsersDistribution
        ),
    }
    if absent := [f"{name}=..." for name in needed if needed[name] and own.get(name) is None]:
        raise InputError(
            f"{source} was calibrated around objects of your own, which are not saved. Pass the "
            f"same ones again: fedquantile.load(path, {', '.join(absent)})."
        )
    if extra := [name for name in own if not needed.get(name)]:
        raise InputError(f"{source} was not fitted with {quoted(extra)} of your own. Leave it out.")
