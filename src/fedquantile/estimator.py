"""What the estimators need in order to keep to scikit-learn's conventions."""

from typing import Self

from sklearn import exceptions
from sklearn.base import BaseEstimator, clone

from fedquantile.errors import StepError


class NotFittedError(StepError, exceptions.NotFittedError):
    """A `StepError` that scikit-learn recognises too."""


class KeepsEstimator(BaseEstimator):
    """An estimator whose first argument is a user's fitted model."""

    def __sklearn_clone__(self) -> Self:
        # The user's estimator is fitted already, and a plain clone would undo that.
        params = self.get_params(deep=False)
        estimator = params.pop("estimator")
        return type(self)(estimator, **{name: clone(v, safe=False) for name, v in params.items()})


def require_step(estimator: object, attribute: str, step: str) -> None:
    """Refuse to go on unless `step`, which sets `attribute`, has been called."""
    if not hasattr(estimator, attribute):
        raise NotFittedError(f"This {type(estimator).__name__} is not fitted yet. Call {step}.")
