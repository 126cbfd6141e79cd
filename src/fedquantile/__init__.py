"""Quantile regression and prediction intervals for sites that cannot pool their rows."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from fedquantile._version import __version__
from fedquantile.errors import (
    CalibrationWarning,
    DataWarning,
    DisclosureWarning,
    FedQuantileError,
    FedQuantileWarning,
    HeterogeneityWarning,
    InferenceWarning,
    InputError,
    NotIdentifiedError,
    PolicyError,
    SourceWarning,
    SummaryError,
    UnitsWarning,
)

if TYPE_CHECKING:
    from fedquantile.conformal.classifier import PersonalizedConformalClassifier
    from fedquantile.conformal.regressor import PersonalizedConformalRegressor
    from fedquantile.disclosure.messages.summary import Summary
    from fedquantile.disclosure.policy import Policy
    from fedquantile.quantile.federated import FederatedQuantileRegressor
    from fedquantile.quantile.regressor import QuantileRegressor
    from fedquantile.steps.loading import load
    from fedquantile.steps.summarizing import summarize
    from fedquantile.study.column import Column
    from fedquantile.study.study import Study

__all__ = [
    "CalibrationWarning",
    "Column",
    "DataWarning",
    "DisclosureWarning",
    "FedQuantileError",
    "FedQuantileWarning",
    "FederatedQuantileRegressor",
    "HeterogeneityWarning",
    "InferenceWarning",
    "InputError",
    "NotIdentifiedError",
    "PersonalizedConformalClassifier",
    "PersonalizedConformalRegressor",
    "Policy",
    "PolicyError",
    "QuantileRegressor",
    "SourceWarning",
    "Study",
    "Summary",
    "SummaryError",
    "UnitsWarning",
    "__version__",
    "load",
    "summarize",
]

# Imported on first use, so that `fedquantile --help` does not wait for NumPy and scikit-learn.
_HOMES = {
    "Column": "study.column",
    "FederatedQuantileRegressor": "quantile.federated",
    "PersonalizedConformalClassifier": "conformal.classifier",
    "PersonalizedConformalRegressor": "conformal.regressor",
    "Policy": "disclosure.policy",
    "QuantileRegressor": "quantile.regressor",
    "Study": "study.study",
    "Summary": "disclosure.messages.summary",
    "load": "steps.loading",
    "summarize": "steps.summarizing",
}
_MODULES = ("baselines", "distributions", "metrics", "plots")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"fedquantile.{_HOMES[name]}"), name)
    if name in _MODULES:
        return import_module(f"fedquantile.{name}")
    raise AttributeError(f"module 'fedquantile' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES])
