"""From a predictor's file back to the estimator, with the settings that it had."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from fedquantile.conformal.classifier import PersonalizedConformalClassifier
from fedquantile.conformal.kernel import NadarayaWatson
from fedquantile.conformal.neural.engression import Engression
from fedquantile.conformal.outcomes import Classification, OutcomeKind, Regression
from fedquantile.conformal.predicting import FittedPredictor
from fedquantile.conformal.private import load_rows
from fedquantile.conformal.protocols import ConditionalDistribution
from fedquantile.conformal.regressor import PersonalizedConformalRegressor
from fedquantile.conformal.rules import IntervalRule, Rule, SetRule
from fedquantile.conformal.settings import CUSTOM, as_score
from fedquantile.conformal.state import PredictorState
from fedquantile.errors import InputError, SummaryError, quoted

Personalized: TypeAlias = PersonalizedConformalRegressor | PersonalizedConformalClassifier


def restore_predictor(state: PredictorState, source: str, own: Mapping[str, Any]) -> Personalized:
    """`source` names the file, and `own` holds the user's objects, which it cannot."""
    _check_own_objects(state, source, own)
    given_score = own.get("conformity_score", state.score)
    try:
        score, name = as_score(given_score, "classification" if state.labels else "regression")
    except InputError as error:
        raise (InputError if own else SummaryError)(f"{source}: {error}") from None
    if name != state.score:
        raise InputError(f"{source} was calibrated with the score {state.score!r}, not {name!r}.")
    settings: dict[str, Any] = {
        "estimator": own.get("estimator"),
        "confidence_level": list(state.confidence_levels),
        "method": state.method,
        "conformity_score": given_score,
        "distribution": _distribution(state, own.get("distribution")),
        "random_state": state.seed,
        "study": state.whole_study,
        "policy": state.policy,
        "coverage_by": state.coverage_by,
        "assurance": state.assurance,
    }
    restored: Personalized
    kind: OutcomeKind
    rule: Rule
    if state.labels:
        restored = PersonalizedConformalClassifier(classes=list(state.labels), **settings)
        kind, rule = Classification(score, state.labels, state.ordered_labels), SetRule(score)
    else:
        bounds = float(state.bounds[0]), float(state.bounds[1])
        censoring = (state.calibration and state.calibration.censoring) or "any"
        restored = PersonalizedConformalRegressor(bounds=bounds, censoring=censoring, **settings)
        kind, rule = Regression(score, bounds), IntervalRule(score, bounds, state.nonnegative)
    localizer = (
        state.localizer.restore(own.get("distribution"), source) if state.localizer else None
    )
    plain = state.method == "split" and not rule.two_sided
    if localizer is None and not (plain or state.reads_layer or state.class_model):
        raise SummaryError(f"{source} lacks its score's distribution. Have it saved again.")
    private = load_rows(state, source)
    restored._predictor = FittedPredictor(state, kind, rule, localizer, restored.estimator, private)
    return restored


def _distribution(state: PredictorState, own: Any) -> Any:
    """The `distribution` argument. Format 1 shows which it was, but not its settings."""
    saved = state.localizer
    if saved is not None and saved.kernel is not None:
        return state.kernel_settings or NadarayaWatson()
    if saved is not None and saved.generator is not None:
        return state.network_settings or Engression()
    return own if isinstance(own, ConditionalDistribution) else None


def _check_own_objects(state: PredictorState, source: str, own: Mapping[str, Any]) -> None:
    needed = {
        "estimator": state.uses == "estimator",
        "conformity_score": state.score.startswith(CUSTOM),
        "distribution": state.localizer is not None and state.localizer.probe is not None,
    }
    if absent := [f"{name}=..." for name in needed if needed[name] and own.get(name) is None]:
        raise InputError(
            f"{source} was calibrated around objects of your own, which are not saved. Pass the "
            f"same ones again: fedquantile.load(path, {', '.join(absent)})."
        )
    if extra := [name for name in own if not needed.get(name)]:
        raise InputError(f"{source} was not fitted with {quoted(extra)} of your own. Leave it out.")
