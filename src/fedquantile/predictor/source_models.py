"""A source's models, fitted to the target's terms, classes and scale."""

from collections.abc import Callable

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.data.design import ABSENT, UNSEEN
from fedquantile.predictor.draws import Draws, drawn
from fedquantile.predictor.families import scores_of
from fedquantile.predictor.link import backward, forward, stretch
from fedquantile.predictor.losses import log_shares
from fedquantile.predictor.smooth import predict_smooth
from fedquantile.release.message import Message, require
from fedquantile.release.messages.models import MAX_INPUTS, Link, check_model, expect_within
from fedquantile.release.messages.predictor import FAMILIES, PredictorPart

_BENT_FLOOR = -4.0  # a straight model's negative costs must not become huge negative logarithms
_RATIO_FLOOR = -8.0


class SourceModels(Message):
    """One source's models, with each of their terms' and classes' position at the target."""

    part: PredictorPart
    positions: Ints
    classes: Ints  # −1 for a class that the target does not know
    draws: Draws | None

    def __post_init__(self) -> None:
        positions = expect_within(self, "positions", (None,), MAX_INPUTS)
        require(bool((positions >= UNSEEN).all()), "positions is out of range")
        outputs = self.part.outputs
        require(bool((self.expect("classes", (outputs,)) >= -1).all()), "classes is out of range")
        for name, model in zip(FAMILIES, self.part.models, strict=True):
            check_model(model, name, len(positions), outputs)
        check_model(self.part.scale, "scale", len(positions) + 1, 1)
        absent = np.count_nonzero(positions == ABSENT)
        shape = self.draws.slopes.shape if self.draws else (0, len(positions))
        require(shape == (absent, len(positions) - absent), "the draws do not match the terms")


def source_scores(source: SourceModels, X: Floats, link: Link | None, outputs: int) -> Floats:
    """(families, outputs, rows) on the target's scale; zero for a family that is not there.

    A class's score is log p(class | x) / p(class). That does not depend on the source's class
    shares, and is rightly zero for a class that the source has never seen.
    """
    part = source.part
    present = np.flatnonzero([model is not None for model in part.models])
    result = np.zeros((len(FAMILIES), outputs, X.shape[1]))
    if not len(present):
        return result
    models = [model for model in part.models if model is not None]
    if link is not None and part.link is not None:
        latent = _averaged(source, X, lambda Z: np.stack([scores_of(m, Z) for m in models]))
        scores = forward(link, backward(part.link, latent))
        result[present] = scores if link.bend is None else np.maximum(scores, _BENT_FLOOR)
        return result
    shares = _averaged(
        source, X, lambda Z: np.exp(np.stack([log_shares(scores_of(m, Z)) for m in models]))
    )
    ratios = np.maximum(np.log(shares) - part.constant[:, None], _RATIO_FLOOR)
    known = source.classes >= 0
    result[np.ix_(present, source.classes[known])] = ratios[:, known]
    return result


def source_log_scale(source: SourceModels, X: Floats, point: Floats) -> Floats:
    """The log of the absolute error that the source expects, in the outcome's units."""
    model, link = source.part.scale, source.part.link
    if model is None or link is None:
        return np.zeros(len(point))
    scores = _averaged(source, X, lambda Z: predict_smooth(model, np.vstack([Z, point])))
    logs: Floats = np.clip(scores[0], -30, 30) + np.log(stretch(link, point))
    return logs


def _averaged(source: SourceModels, X: Floats, evaluate: Callable[[Floats], Floats]) -> Floats:
    held = source.positions >= 0
    Z = np.zeros((len(held), X.shape[1]))
    Z[held] = X[source.positions[held]]
    if source.draws is None:
        return evaluate(Z)
    absent, total = source.positions == ABSENT, np.zeros(1)
    for values in drawn(source.draws, Z[~absent]):
        Z[absent] = values
        total = total + evaluate(Z)
    return total / len(source.draws.offsets)
