"""Class probabilities: the sources' odds, corrected by the target's own models and class counts.

Only the counts come from the calibration rows, so full conformal prediction needs no row later.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.predictors.choosing import FEWEST_FOR_MODELS, FEWEST_TO_CHOOSE, PilotRows
from fedquantile.conformal.predictors.losses import Softmax, log_shares, softmax
from fedquantile.conformal.predictors.site_models import fit_models, make_sample, predict_models
from fedquantile.conformal.predictors.sources import MOST_SOURCES, Source, SourceModel, weights_of
from fedquantile.conformal.predictors.terms import Terms, encoded, fit_terms
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.messages.models import Smooth, Trees, check_model, expect_within
from fedquantile.tables.design import Design
from fedquantile.tables.rows import Predictions, Rows

_PRIOR_COUNT = 5.0  # the sources' class shares count as this many rows
_FEWEST_FOR_TREES = 200
_SLOPE = 1.1  # on the sources' log odds, which they have shrunk
_SIMULATED = 4000
# The weights on a user's log probabilities and on the sources' to expect, and how far they vary.
_BLEND, _BLEND_SPREAD = (0.65, 0.5), 0.25
_USERS_COUNT = 30.0  # the class shares that a user's classifier implies count as this many rows


class ClassOdds(NamedTuple):
    """A `ClassModel` at some rows."""

    log_odds: Floats  # (classes, rows), before the counts
    counts: Floats

    @property
    def predictions(self) -> Predictions:
        return Predictions(probabilities(self.log_odds, self.counts[:, None]))

    def with_one_more(self, candidate: int) -> "ClassOdds":
        """With one more row of this class in the counts."""
        return self._replace(counts=self.counts + (np.arange(len(self.counts)) == candidate))


class ClassModel(Message, kw_only=True, tag=True):
    """p(class | x) is proportional to exp(log_odds(x)) times the class's count."""

    terms: Terms
    sources: tuple[SourceModel, ...]
    weights: Floats  # (sources, classes)
    smooth: Smooth | None
    trees: Trees | None
    intercept: Floats
    counts: Floats  # of the target's rows, plus a few that follow the sources' shares
    users_weight: float | None = None  # on the log probabilities of a user's classifier

    def __post_init__(self) -> None:
        outputs = len(expect_within(self, "intercept", (None,), 1e6))
        require(bool((self.expect("counts", (outputs,)) > 0).all()), "a count is not positive")
        require(0 <= (self.users_weight or 0) <= 10, "a weight is out of range")
        require(len(self.sources) <= MOST_SOURCES, "it has too many sources")
        expect_within(self, "weights", (len(self.sources), outputs), 10)
        for source in self.sources:
            fits = (source.positions < len(self.terms.centre)).all() and (
                source.classes < outputs
            ).all()
            require(bool(fits) and source.outcome is not None, "a source's models do not fit")
        for model in (self.smooth, self.trees):
            check_model(model, "site's own", self.terms.size, outputs)

    def at(self, rows: Rows) -> ClassOdds:
        odds = self._at(encoded(rows.table, self.terms.columns))
        if self.users_weight is None:
            return odds
        return odds._replace(log_odds=odds.log_odds + self.users_weight * _logs(rows.predicted))

    def simulated(self) -> tuple[Ints, ClassOdds]:
        """Classes of made-up rows, each drawn with one source's shares, and the odds there."""
        rng, terms, n = np.random.default_rng(0), self.terms, _SIMULATED
        X = terms.centre[:, None] + terms.spread[:, None] * rng.normal(size=(terms.n_terms, n))
        for column, place in Design(terms.columns).by_column:
            if column.levels:
                drawn = _drawn(np.log(terms.centre[place, None].clip(1e-9)) + np.zeros(n), rng)
                X[place] = drawn == np.arange(len(column.levels))[:, None]
        shares = _class_shares(self.sources, len(self.counts))[np.arange(n) % len(self.sources)]
        logs = _borrowed(self.sources, self.weights, X) + np.log(shares.T + 1e-3)
        return _drawn(logs, rng), self._at(X)

    def _at(self, X: Floats) -> ClassOdds:
        scores = self.intercept[:, None] + _borrowed(self.sources, self.weights, X)
        own = [model for model in (self.smooth, self.trees) if model is not None]
        for values in predict_models(own, self.terms.filled(X), self.terms.unflagged(X)):
            scores += values / len(own)
        return ClassOdds(scores, self.counts)


def probabilities(log_odds: Floats, counts: Floats) -> Floats:
    """(rows, classes), for (classes, 1) counts or (classes, rows)."""
    return np.exp(log_shares(log_odds + np.log(counts))).T


class FittedClasses(NamedTuple):
    model: ClassModel
    log_odds: Floats  # of the pilot rows, from models that did not see them


def fit_classes(
    pilot: PilotRows, sources: Sequence[Source], classes: Sequence[str]
) -> FittedClasses:
    """The pilot's `y` are positions in `classes`."""
    n, outputs, rng, loss = len(pilot.y), len(classes), np.random.default_rng(pilot.seed), Softmax()
    y = (pilot.y == np.arange(outputs)[:, None]).astype(float)
    terms = fit_terms(pilot.table, pilot.columns, sources)
    X = encoded(pilot.table, terms.columns)
    models = [SourceModel.of(source, terms.columns, classes) for source in sources]
    shares = _class_shares(models, outputs)
    usual = (shares.sum(axis=0) + 0.1 / outputs) / (shares.sum() + 0.1)
    counts = y.sum(axis=1) + _PRIOR_COUNT * usual
    # A source speaks for a class as far as it has seen it.
    by_class = weights_of(sources)[:, None] * np.sqrt(shares)
    by_class *= _SLOPE / np.maximum(by_class.sum(axis=0), 1e-9)
    scores, smooth, trees = _borrowed(models, by_class, X), None, None
    users_weight, fewest = None, FEWEST_FOR_MODELS if sources else FEWEST_TO_CHOOSE
    if pilot.users is not None:
        users_weight, share = _blend(_logs(pilot.users), scores, y, bool(sources))
        scores, by_class = users_weight * _logs(pilot.users) + share * scores, share * by_class
        # The classifier has its own class shares, so the later rows' counts are to move nothing.
        counts = 1e6 * (y.sum(axis=1) + _USERS_COUNT * softmax(scores).mean(axis=1) + 0.1)
        fewest = _FEWEST_FOR_TREES // 2
    if n >= fewest:
        sample = make_sample(terms.filled(X), pilot.units, rng)
        fitted = fit_models(sample, y, loss, rng, offset=scores, trees=n >= _FEWEST_FOR_TREES)
        smooth, trees, scores = fitted.smooth, fitted.trees, scores + fitted.held_out.mean(axis=0)
    intercept = np.zeros(outputs) if pilot.users is None else -np.log(counts)
    if n >= FEWEST_TO_CHOOSE:
        intercept = _levelled(scores, counts)
    fitted_model = ClassModel(
        terms=terms,
        sources=tuple(models),
        weights=by_class,
        smooth=smooth,
        trees=trees,
        intercept=intercept,
        counts=counts,
        users_weight=users_weight,
    )
    return FittedClasses(fitted_model, intercept[:, None] + scores)


def _class_shares(sources: Sequence[SourceModel], outputs: int) -> Floats:
    shares = np.zeros((len(sources), outputs))
    for row, model in zip(shares, sources, strict=True):
        assert model.outcome is not None
        row[model.classes[model.classes >= 0]] = np.exp(model.outcome.constant[model.classes >= 0])
    return shares


def _logs(users: Predictions) -> Floats:
    """A classifier's zero is seldom a certainty."""
    logs: Floats = np.log(users.values.T + 0.01 / users.values.shape[1])
    return logs


def _blend(users: Floats, borrowed: Floats, y: Floats, borrows: bool) -> tuple[float, float]:
    """The posterior mean of the weights on a user's log probabilities and on the sources'."""
    steps = np.linspace(0.1, 1.5, 15)
    pairs = np.array([(a, b) for a in steps for b in (steps[:12] - 0.1 if borrows else [0.0])])
    some = slice(500)
    users, borrowed, y = users[:, some], borrowed[:, some], y[:, some]
    costs = np.array([Softmax().of(y, a * users + b * borrowed).sum() for a, b in pairs])
    costs += np.square((pairs - (_BLEND if borrows else (1, 0))) / _BLEND_SPREAD).sum(axis=1) / 2
    first, second = softmax(-costs[:, None])[:, 0] @ pairs
    return float(first), float(second)


def _drawn(logs: Floats, rng: np.random.Generator) -> Ints:
    drawn: Ints = (logs + rng.gumbel(size=logs.shape)).argmax(axis=0)
    return drawn


def _borrowed(sources: Sequence[SourceModel], weights: Floats, X: Floats) -> Floats:
    total = np.zeros((weights.shape[1], X.shape[1]))
    for source, by_class in zip(sources, weights, strict=True):
        total += by_class[:, None] * source.log_ratios(X, len(total))
    return total


def _levelled(scores: Floats, counts: Floats) -> Floats:
    """The intercepts at which the rows' mean probabilities follow `counts`."""
    intercept = np.log(counts)
    for _ in range(8):
        expected = softmax(scores + intercept[:, None]).mean(axis=1)
        intercept += np.log(counts / counts.sum() / (expected + 1e-12))
    shifts: Floats = intercept - np.log(counts)
    return shifts
