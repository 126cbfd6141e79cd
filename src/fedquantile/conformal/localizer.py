"""The score's distribution at the target: its own estimate, aggregated with what it borrows."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal import location_scale, mixture
from fedquantile.conformal.additive import Basis, make_basis
from fedquantile.conformal.aggregate import Tilted, aggregate, choose_weight, tilt
from fedquantile.conformal.curves import PROBABILITIES, Curve, curve_through
from fedquantile.conformal.inputs import Inputs, fit_inputs
from fedquantile.conformal.location_scale import Form, Guide, LocationScaleFit, fit_location_scale
from fedquantile.conformal.mixture import AveragedSources, Source
from fedquantile.conformal.protocols import (
    Borrowed,
    ConditionalDistribution,
    DensityRatio,
    FittedDistribution,
    Rows,
)
from fedquantile.conformal.ratio import ClassifierRatio, fit_ratio
from fedquantile.conformal.restraint import choose_strength, restrained
from fedquantile.conformal.rules import Predicted, Rule, SetRule, checked
from fedquantile.errors import InputError
from fedquantile.exchange.conformal_part import LocationScale
from fedquantile.schema.study import Column
from fedquantile.schema.table import Table

# More rows than this add time and memory, and nothing that a model of this size could learn.
_MAX_ROWS = 20_000


@dataclass(frozen=True)
class Sample:
    """Rows with outcomes, and predictions that were made without them."""

    table: Table
    y: Floats | Ints
    predicted: Predicted
    groups: Ints | None = None

    def take(self, rows: Ints) -> "Sample":
        groups = self.groups
        if groups is not None:
            groups = np.unique(groups[rows], return_inverse=True)[1]
        return Sample(self.table.take(rows), self.y[rows], self.predicted.take(rows), groups)


@dataclass(frozen=True)
class Localizer:
    """One fixed function from a row to its score's distribution."""

    inputs: Inputs
    unit: float  # the scores' typical size
    own: LocationScale | FittedDistribution
    borrowed: Borrowed | None = None

    def curve(self, table: Table, hints: Mapping[str, Floats]) -> Curve:
        rows = self.inputs.rows(table, hints)
        if isinstance(self.own, LocationScale):
            quantiles = location_scale.quantiles(self.own, rows, PROBABILITIES)
        else:
            quantiles = self.own.quantiles(rows.features.copy(), PROBABILITIES.copy())
        own = _curve(quantiles, rows, self.unit)
        if self.borrowed is None:
            return own
        mixed = _curve(self.borrowed.mixture.quantiles(rows, PROBABILITIES), rows, self.unit)
        return aggregate(own, _tilted(mixed, self.borrowed.ratio, rows), self.borrowed.weight)

    def source_shares(self, table: Table, hints: Mapping[str, Floats]) -> dict[str, float]:
        """Each source's part of the aggregate, w r(x) / (1 + w r(x)) on average at these rows."""
        if self.borrowed is None:
            return {}
        rows = self.inputs.rows(table, hints)
        mixed = _curve(self.borrowed.mixture.quantiles(rows, PROBABILITIES), rows, self.unit)
        mass = self.borrowed.weight * _tilted(mixed, self.borrowed.ratio, rows).mass
        part = float(np.mean(mass / (1 + mass)))
        return {site: part * share for site, share in self.borrowed.shares.items()}


def at_most(n_rows: int, seed: int, most: int = _MAX_ROWS) -> Ints:
    """The positions of all the rows, or of `most` of them drawn at random."""
    return np.sort(np.random.default_rng([seed, 3]).permutation(n_rows)[:most])


def form_of(rule: Rule, predicted: Predicted) -> Form:
    """The library's predictor, which gives a scale, has already learnt what moves the level."""
    learnt = predicted.scale is not None and rule.form.centred
    return replace(rule.form, located=False) if learnt else rule.form


def fit_marginal(rule: Rule, sample: Sample) -> Localizer:
    """The same distribution at every row, by which split conformal weighs a score's two tails."""
    hints, scores = rule.hints(sample.predicted), rule.scores(sample.y, sample.predicted)
    inputs = fit_inputs(sample.table, (), hints)
    fit = location_scale.fit_marginal(inputs.rows(sample.table, hints), scores, rule.form)
    return Localizer(inputs, float(fit.scale[0]), fit.model)


def fit_localizer(
    rule: Rule,
    sample: Sample,
    columns: tuple[Column, ...],
    sources: Sequence[Source] = (),
    distribution: ConditionalDistribution | None = None,
) -> Localizer:
    """GLCP's distribution, or with `sources` the one-round PFCP's."""
    hints, scores = rule.hints(sample.predicted), rule.scores(sample.y, sample.predicted)
    inputs = fit_inputs(sample.table, columns, hints)
    rows = inputs.rows(sample.table, hints)
    candidates = rule.all_scores(sample.predicted) if isinstance(rule, SetRule) else None
    basis = make_basis(rows, sample.groups)
    target = _Target(inputs, basis, scores, form_of(rule, sample.predicted), candidates)
    own: LocationScale | FittedDistribution
    if distribution is None:
        fit = target.fit()[0]
        own = fit.model
    else:
        fit, own = None, deepcopy(distribution).fit(rows.features.copy(), scores.copy())
        if not hasattr(own, "quantiles"):
            raise InputError("distribution.fit must return an object with a quantiles method.")
    return Localizer(inputs, target.unit, own, _borrow(sources, target, fit) if sources else None)


@dataclass(frozen=True)
class _Target:
    """The target's fitting rows, as its models see them."""

    inputs: Inputs
    basis: Basis
    scores: Floats
    form: Form
    candidates: Floats | None  # the scores of every class

    @property
    def unit(self) -> float:
        return location_scale.typical_size(self.scores, self.form) or 1.0

    def fit(self, guide: Guide | None = None) -> tuple[LocationScaleFit, float]:
        """The model, and the share of its effects that is kept."""
        fit = fit_location_scale(self.inputs, self.basis, self.scores, self.form, guide=guide)
        if self.candidates is None:
            return fit, 1.0
        strength = choose_strength(fit, self.scores, self.candidates)
        return restrained(fit, self.scores, strength), strength


def _borrow(sources: Sequence[Source], target: _Target, own: LocationScaleFit | None) -> Borrowed:
    rows, scores, unit = target.basis.rows, target.scores, target.unit
    carried = [mixture.carry(source, target.inputs, unit) for source in sources]
    shares = mixture.weigh(sources, carried, rows, scores, target.form)
    fit, strength = target.fit(mixture.average(sources, carried, shares))
    mixed = curve_through(fit.held_out_quantiles(PROBABILITIES), unit)
    ratio = fit_ratio(rows, expit(mixed.at(scores[None])[0]), carried, shares)
    ratio = ClassifierRatio(ratio.in_x, strength * ratio.coef)
    weight = 1.0
    if own is not None:
        alone = curve_through(own.held_out_quantiles(PROBABILITIES), unit)
        weight = choose_weight(alone, _tilted(mixed, ratio, rows), scores)
    by_site = {source.site: float(share) for source, share in zip(sources, shares, strict=True)}
    return Borrowed(AveragedSources(fit.model), ratio, by_site, weight)


def _curve(quantiles: Floats, rows: Rows, unit: float) -> Curve:
    shape = (len(rows.inputs), len(PROBABILITIES))
    return curve_through(checked(quantiles, shape, "distribution"), unit)


def _tilted(mixed: Curve, ratio: DensityRatio, rows: Rows) -> Tilted:
    log_ratio = ratio.log_ratio(rows, mixed.scores.T, PROBABILITIES)
    return tilt(mixed, checked(log_ratio, mixed.scores.T.shape, "density ratio", inf=True).T)
