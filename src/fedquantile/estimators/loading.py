"""Opening any file that the library wrote."""

from importlib import import_module
from typing import Any

from fedquantile.errors import InputError, SummaryError, quoted
from fedquantile.exchange import codec
from fedquantile.exchange.summary import Summary
from fedquantile.files import FilePath, read_bytes

# Named, not imported: opening a summary should not wait for every estimator's imports.
_CLASSES = {
    "quantile-model": "FederatedQuantileRegressor",
    "interval-predictor": "PersonalizedConformalRegressor",
    "set-predictor": "PersonalizedConformalClassifier",
}


def load(path: FilePath, *, estimator: Any = None, **own_objects: Any) -> Any:
    """Open a summary, a combined model or a predictor.

    A user's own objects are never saved. Pass a predictor's `estimator` again, and any other,
    such as a `conformity_score`, under the name that its constructor gives it.
    """
    data, source = read_bytes(path, codec.MAX_BYTES), str(path)
    kind = codec.kind_of(data, source=source)
    if estimator is not None:
        own_objects["estimator"] = estimator
    if own_objects and not kind.endswith("-predictor"):
        raise InputError(f"{source} holds a {kind!r}, which takes no {quoted(own_objects)}.")
    if kind == Summary.KIND:
        return codec.decode(data, Summary, source=source)
    if kind not in _CLASSES:
        raise SummaryError(f"{source} holds a {kind!r}: not a summary, a model or a predictor.")
    cls = getattr(import_module("fedquantile"), _CLASSES[kind])
    return cls._from_bytes(data, source, **own_objects)
