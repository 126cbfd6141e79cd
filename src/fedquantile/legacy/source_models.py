"""The sources' models as a format 1 predictor holds them, and their values at new rows."""

from collections.abc import Callable, Iterator

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.predictors.fixed_point import GRID, on_grid, product, row_sums
from fedquantile.conformal.predictors.losses import backward, forward, log_shares, stretch
from fedquantile.conformal.predictors.smooth import steps
from fedquantile.conformal.predictors.trees import predict_trees
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.messages.models import (
    MAX_INPUTS,
    Basis,
    LentModel,
    Link,
    Trees,
    check_model,
    expect_positions,
    expect_within,
)
from fedquantile.disclosure.messages.predictor import FAMILIES, PredictorPart
from fedquantile.tables.design import ABSENT, UNSEEN

DRAWS = 8
_FREQUENCY_UNIT = 256
_BENT_FLOOR = -4.0
_RATIO_FLOOR = -8.0


def scores_of(model: LentModel, X: Floats) -> Floats:
    """A model's (outputs, rows) scores at X (terms, rows), random Fourier features included."""
    if isinstance(model, Trees):
        return predict_trees(model, X)
    basis, features = model.basis, steps(model.basis, X)
    if len(basis.phases):
        # Whole numbers below 2^53 throughout, so this product is exact.
        angles = (basis.frequencies.astype(float) @ _positions(basis, features)).astype(np.float32)
        angles *= np.float32(1 / GRID / _FREQUENCY_UNIT)
        angles += basis.phases.astype(np.float32)[:, None]
        features = np.vstack([features, np.rint(np.cos(angles) * np.float32(GRID))])
    return model.intercept[:, None] + product(model.coefficients.T, features)


def _positions(basis: Basis, features: Floats) -> Floats:
    terms, ramps = len(basis.centre), len(basis.ramp_terms)
    positions = features[:terms].copy()
    ramped = np.unique(basis.ramp_terms)
    belongs = (ramped[:, None] == basis.ramp_terms).astype(float)
    positions[ramped] = belongs @ features[terms : terms + ramps]
    return positions


class Draws(Message):
    """Each absent term is a row of `slopes` on the standardised shared terms, plus an offset."""

    centre: Floats
    spread: Floats
    slopes: Floats  # (absent, shared)
    offsets: Floats  # (draws, absent)
    starts: Ints  # of the categorical and 0/1 columns, among the absent terms
    widths: Ints
    uniforms: Floats  # (draws, those columns)

    def __post_init__(self) -> None:
        shared = len(self.expect("centre", (None,)))
        require(bool((self.expect("spread", (shared,)) > 1e-150).all()), "a spread is not positive")
        absent = self.expect("offsets", (DRAWS, None)).shape[1]
        self.expect("slopes", (absent, shared))
        columns = len(expect_positions(self, "starts", absent, absent))
        expect_within(self, "widths", (columns,), absent)
        inside = (self.widths > 0) & (self.starts + self.widths <= absent)
        require(bool(inside.all()), "widths is out of range")
        expect_within(self, "uniforms", (DRAWS, columns), 1)


def drawn(draws: Draws, shared: Floats) -> Iterator[Floats]:
    """The absent terms (absent, rows) in each draw, given the shared ones (shared, rows)."""
    standard = (shared - draws.centre[:, None]) / draws.spread[:, None]
    expected = product(draws.slopes, on_grid(standard))
    for offsets, uniforms in zip(draws.offsets, draws.uniforms, strict=True):
        values = expected + offsets[:, None]
        for start, width, uniform in zip(draws.starts, draws.widths, uniforms, strict=True):
            shares = values[start : start + width]
            if width == 1:
                shares[:] = shares > uniform
            else:
                np.maximum(shares, 1e-9, out=shares)
                level = (shares.cumsum(axis=0) < uniform * row_sums(shares.T)).sum(axis=0)
                shares[:] = np.arange(width)[:, None] == np.minimum(level, width - 1)
        yield values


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
    scores = _averaged(source, X, lambda Z: scores_of(model, np.vstack([Z, point])))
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
