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
    from fedquantile.estimators.federated.regressor import FederatedQuantileRegressor
    from fedquantile.estimators.loading import load
    from fedquantile.estimators.personalized.classifier import PersonalizedConformalClassifier
    from fedquantile.estimators.personalized.regressor import PersonalizedConformalRegressor
    from fedquantile.estimators.quantile_regressor import QuantileRegressor
    from fedquantile.exchange.policy import Policy
    from fedquantile.exchange.summary import Summary
    from fedquantile.schema.study import Column, Study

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
]

# Imported on first use, so that `fedquantile --help` does not wait for NumPy and scikit-learn.
_HOMES = {
    "Column": "schema.study",
    "FederatedQuantileRegressor": "estimators.federated.regressor",
    "PersonalizedConformalClassifier": "estimators.personalized.classifier",
    "PersonalizedConformalRegressor": "estimators.personalized.regressor",
    "Policy": "exchange.policy",
    "QuantileRegressor": "estimators.quantile_regressor",
    "Study": "schema.study",
    "Summary": "exchange.summary",
    "load": "estimators.loading",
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
