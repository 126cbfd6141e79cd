"""Calls out of order."""

from sklearn import exceptions

from fedquantile.errors import StepError


class NotFittedError(StepError, exceptions.NotFittedError):
    """A `StepError` that scikit-learn recognises too."""


def require_step(estimator: object, attribute: str, step: str) -> None:
    """Refuse to go on unless `step`, which sets `attribute`, has been called."""
    if not hasattr(estimator, attribute):
        raise NotFittedError(f"This {type(estimator).__name__} is not fitted yet. Call {step}.")
