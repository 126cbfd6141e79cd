"""Opening any file that the library wrote."""

from typing import Any

from fedquantile.disclosure import codec
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import InputError, SummaryError, quoted
from fedquantile.files import FilePath, read_bytes


def read_file(content: bytes, source: str) -> Any:
    """The summary that `content` holds, or the state of a model or a predictor."""
    kind = codec.kind_of(content, source=source)
    if kind == Summary.KIND:
        return codec.decode(content, Summary, source=source)
    # Only now: opening a summary should not wait for every estimator's imports.
    from fedquantile.conformal.kept import PrivateRows
    from fedquantile.conformal.state import IntervalState, SetState
    from fedquantile.quantile.model import PlanState

    for cls in (PlanState, IntervalState, SetState):
        if kind == cls.KIND:
            return codec.decode(content, cls, source=source)
    if kind == PrivateRows.KIND:
        raise SummaryError(
            f"{source} HOLDS ROWS of data, and must stay at its site. Name the predictor's own "
            "file, which finds this one beside it."
        )
    raise SummaryError(f"{source} holds a {kind!r}: not a summary, a model or a predictor.")


def load(path: FilePath, *, estimator: Any = None, **own_objects: Any) -> Any:
    """Open a summary, a combined model or a predictor, with the settings that it had.

    Parameters
    ----------
    path : path
        The file.
    estimator : fitted model, optional
        The user's model around which a predictor was fitted. It is never saved, and another
        model, or the same one trained again, is refused.
    **own_objects : objects
        Any other object of the user's, such as a `conformity_score`, under the name that the
        predictor's constructor gives it.

    Returns
    -------
    Summary or fitted estimator
        Whichever the file holds.

    Examples
    --------
    >>> X = np.random.default_rng(0).normal(size=(100, 2))
    >>> fq.FederatedQuantileRegressor().summarize(X[:, :1], X[:, 1], site="north").save("n.json")
    >>> fq.load("n.json").site
    'north'
    """
    source = str(path)
    found = read_file(read_bytes(path, codec.MAX_BYTES), source)
    if estimator is not None:
        own_objects["estimator"] = estimator
    if found.KIND.endswith("-predictor"):
        from fedquantile.conformal.restore import restore_predictor

        return restore_predictor(found, source, own_objects)
    if own_objects:
        raise InputError(f"{source} holds a {found.KIND!r}, which takes no {quoted(own_objects)}.")
    if isinstance(found, Summary):
        return found
    from fedquantile.quantile.federated import restore_model

    return restore_model(found)
