"""The score's distribution at the target: its own estimate, aggregated with what it borrows."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from fedquantile.arrays import Floats
from fedquantile.conformal.protocols import (
    BorrowedScores,
    ConditionalDistribution,
    DensityRatio,
    FittedDistribution,
    ScoreFeatures,
)
from fedquantile.conformal.rules import Rule, SetRule, checked
from fedquantile.conformal.score_model import location_scale, mixture
from fedquantile.conformal.score_model.additive import AdditiveBasis, make_basis
from fedquantile.conformal.score_model.aggregate import Tilted, aggregate, choose_weight, tilt
from fedquantile.conformal.score_model.curves import PROBABILITIES, Curve, curve_through
from fedquantile.conformal.score_model.inputs import ScoreInputs, fit_inputs
from fedquantile.conformal.score_model.location_scale import (
    Form,
    Guide,
    LocationScaleFit,
    fit_location_scale,
)
from fedquantile.conformal.score_model.mixture import AveragedSources, Source
from fedquantile.conformal.score_model.ratio import ClassifierRatio, fit_ratio
from fedquantile.conformal.score_model.restraint import choose_strength, restrained
from fedquantile.data.rows import Predictions, Rows
from fedquantile.data.study import Column
from fedquantile.data.table import Table
from fedquantile.errors import InputError
from fedquantile.release.messages.conformal import LocationScale


@dataclass(frozen=True)
class Localizer:
    """One fixed function from a row to its score's distribution."""

    inputs: ScoreInputs
    unit: float  # the scores' typical size
    own: LocationScale | FittedDistribution
    borrowed: BorrowedScores | None = None

    def curve(self, table: Table, derived: Mapping[str, Floats]) -> Curve:
        rows = self.inputs.rows(table, derived)
        if isinstance(self.own, LocationScale):
            quantiles = location_scale.quantiles(self.own, rows, PROBABILITIES)
        else:
            quantiles = self.own.quantiles(rows.features.copy(), PROBABILITIES.copy())
        own = _curve(quantiles, rows, self.unit)
        if self.borrowed is None:
            return own
        mixed = _curve(self.borrowed.mixture.quantiles(rows, PROBABILITIES), rows, self.unit)
        return aggregate(own, _tilted(mixed, self.borrowed.ratio, rows), self.borrowed.weight)

    def source_shares(self, table: Table, derived: Mapping[str, Floats]) -> dict[str, float]:
        """Each source's part of the aggregate, w r(x) / (1 + w r(x)) on average at these rows."""
        if self.borrowed is None:
            return {}
        rows = self.inputs.rows(table, derived)
        mixed = _curve(self.borrowed.mixture.quantiles(rows, PROBABILITIES), rows, self.unit)
        mass = self.borrowed.weight * _tilted(mixed, self.borrowed.ratio, rows).mass
        part = float(np.mean(mass / (1 + mass)))
        return {site: part * share for site, share in self.borrowed.shares.items()}


def form_of(rule: Rule, predicted: Predictions) -> Form:
    """The library's predictor, which gives a scale, has already learnt what moves the mean."""
    learnt = predicted.scale is not None and rule.form.centred
    return replace(rule.form, located=False) if learnt else rule.form


def fit_marginal(rule: Rule, sample: Rows) -> Localizer:
    """The same distribution at every row, by which split conformal weighs a score's two tails."""
    derived, scores = rule.derived(sample.predicted), rule.scores(sample.y, sample.predicted)
    inputs = fit_inputs(sample.table, (), derived)
    fit = location_scale.fit_marginal(inputs.rows(sample.table, derived), scores, rule.form)
    return Localizer(inputs, float(fit.scale[0]), fit.model)


def fit_localizer(
    rule: Rule,
    sample: Rows,
    columns: tuple[Column, ...],
    sources: Sequence[Source] = (),
    distribution: ConditionalDistribution | None = None,
) -> Localizer:
    """GLCP's distribution, or with `sources` the one-round PFCP's."""
    derived, scores = rule.derived(sample.predicted), rule.scores(sample.y, sample.predicted)
    inputs = fit_inputs(sample.table, columns, derived)
    rows = inputs.rows(sample.table, derived)
    candidates = rule.all_scores(sample.predicted) if isinstance(rule, SetRule) else None
    basis = make_basis(rows, sample.groups)
    target = _TargetScores(inputs, basis, scores, form_of(rule, sample.predicted), candidates)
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
class _TargetScores:
    """The target's fitting rows, as its models see them."""

    inputs: ScoreInputs
    basis: AdditiveBasis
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


def _borrow(
    sources: Sequence[Source], target: _TargetScores, own: LocationScaleFit | None
) -> BorrowedScores:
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
    return BorrowedScores(AveragedSources(fit.model), ratio, by_site, weight)


def _curve(quantiles: Floats, rows: ScoreFeatures, unit: float) -> Curve:
    shape = (len(rows.inputs), len(PROBABILITIES))
    return curve_through(checked(quantiles, shape, "distribution"), unit)


def _tilted(mixed: Curve, ratio: DensityRatio, rows: ScoreFeatures) -> Tilted:
    log_ratio = ratio.log_ratio(rows, mixed.scores.T, PROBABILITIES)
    return tilt(mixed, checked(log_ratio, mixed.scores.T.shape, "density ratio", inf=True).T)
