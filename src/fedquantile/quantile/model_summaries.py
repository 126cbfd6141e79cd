"""One model's part of each summary, in the terms of all sites' levels, and their ensemble."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Floats
from fedquantile.disclosure.messages.fits import ModelPart
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.screen import RowCounts
from fedquantile.errors import InputError, NotIdentifiedError, SummaryError, naming, quoted
from fedquantile.linear import unpacked
from fedquantile.notes import option
from fedquantile.quantile.coefficients import INTERCEPT
from fedquantile.quantile.ensemble.align import SiteFit, align, common_columns
from fedquantile.quantile.ensemble.combine import Options, combine
from fedquantile.quantile.model import ModelFormula, ModelState, Release
from fedquantile.quantile.settings import (
    ModelSettings,
    given_covariance,
    given_weights,
    saved_weights,
)
from fedquantile.study.column import Column
from fedquantile.study.formula import Formula, parse_formula
from fedquantile.study.names import column_key
from fedquantile.study.plan import Model, effect_name, main_effects
from fedquantile.study.study import Study
from fedquantile.tables.design import ABSENT, Design
from fedquantile.tables.models import FormulaTerms, FurtherTerms, further_terms


class ModelSummaries(NamedTuple):
    """What one model is fitted from. Its `columns` are those of the summaries, in common."""

    summaries: list[SiteFit]
    columns: tuple[Column, ...]
    releases: tuple[Release, ...]
    formula: ModelFormula


def model_summaries(
    found: Sequence[Summary],
    name: str,
    text: str,
    study: Study | None,
    order: Sequence[str],
    is_open: bool,
) -> ModelSummaries:
    """Of summaries that all have the model `name`, whose formula must be `text`.

    If it `is_open`, each site has read its dot as the site's own columns.
    """
    parts = {summary.site: summary.models[name] for summary in found}
    formula = parse_formula(text) if text else None
    for summary in found:
        _check(summary, parts[summary.site], formula, is_open)
    columns = common_columns({site: p.columns for site, p in parts.items()}, study, order)
    releases = tuple(model_release(summary, name) for summary in found)
    formula = formula or main_effects(column.name for column in columns)
    views, further = [], {}
    for summary in found:
        part = parts[summary.site]
        if (key := (part.columns, part.withheld)) not in further:
            with naming(f"Site {summary.site!r}"):
                further[key] = further_terms(FormulaTerms(formula, *key), columns)
        views.append(_view(summary, part, further[key]))
    common = FormulaTerms(formula, columns)
    held = {column_key(column.name) for view in views for column in view.columns}
    terms = tuple(column for column in common.term_columns if column_key(column.name) in held)
    views = _with_hidden_terms(views, common, terms)
    return ModelSummaries(views, terms, releases, _described(common, text, found))


def lacking_curved_terms(
    held: Mapping[str, Collection[str]], formula: Formula, unreleased: Collection[str] = ()
) -> dict[str, str]:
    """The sites that lack a spline, polynomial or interaction which others hold, with the reason.

    Such a term's relation to the other terms changes with its columns' means and spreads, so the
    other sites cannot stand in for it. Nor can they for a column whose slopes are `unreleased`.
    """
    columns = Counter(column_key(v.column) for effect in formula.effects for v in effect)
    curved = {
        effect_name(effect): {column_key(v.column) for v in effect}
        for effect in formula.effects
        if len(effect) > 1
        or effect[0].knots
        or columns[key := column_key(effect[0].column)] > 1
        or key in map(column_key, unreleased)
    }
    own = {
        site: [name for name, needed in curved.items() if needed <= {*map(column_key, names)}]
        for site, names in held.items()
    }
    anywhere = dict.fromkeys(chain(*own.values()))
    return {
        site: f"It lacks {quoted(lacks)}, for which other sites' rows cannot stand in."
        for site, names in own.items()
        if (lacks := [effect for effect in anywhere if effect not in names])
    }


def fitted_columns(part: ModelPart) -> tuple[str, ...]:
    """Those that the site's slopes are adjusted for."""
    return tuple(dict.fromkeys([*(column.name for column in part.columns), *part.adjusted]))


def model_release(summary: Summary, name: str) -> Release:
    """The site's release, with the rows and columns of this model."""
    release = Release.of(summary)
    if (part := summary.models.get(name)) is None:
        return replace(release, rows=RowCounts(0))
    return replace(
        release,
        rows=_counts(summary, part),
        columns=fitted_columns(part),
        withheld=release.withheld + part.withheld,
    )


def _check(summary: Summary, part: ModelPart, formula: Formula | None, is_open: bool) -> None:
    own = parse_formula(part.formula) if part.formula else None
    held = part.columns if is_open else None
    if _meaning(own, held) != _meaning(formula, held):
        raise SummaryError(
            f"The summary of site {summary.site!r} is for the formula {part.formula!r}, not "
            f"{formula.text if formula else ''!r}. Have it summarize again."
        )
    terms = FormulaTerms(own, part.columns, part.withheld).term_columns if own else None
    if terms is not None and terms != part.terms:
        raise SummaryError(
            f"In the summary of site {summary.site!r} the terms are not the formula's. Ask for it "
            "to be written again."
        )


def _meaning(formula: Formula | None, held: Sequence[Column] | None) -> object:
    """What two parties must agree on: all of a formula, or its effects on the `held` columns."""
    if formula is None:
        return None
    effects = formula.effects if held is None else FormulaTerms(formula, held).effects
    part = Formula(formula.outcome, tuple(effects))
    part = part.spelt_as(map(column_key, [*part.columns, *part.outcome_columns]))
    return part if held is None else (part.outcome, set(part.effects))


def _view(summary: Summary, part: ModelPart, further: FurtherTerms) -> SiteFit:
    """With the terms that all sites' levels add to the site's own."""
    mean, covariance = part.mean, unpacked(part.covariance)
    if further.columns:
        slopes, variances = np.hstack([np.eye(len(mean)), further.slopes]), covariance.diagonal()
        covariance = slopes.T @ covariance @ slopes
        # A term that is constant at the site must have no variance at all.
        varies = covariance.diagonal() > 1e-12 * (variances @ np.square(slopes))
        mean = np.append(mean, mean @ further.slopes + further.constants)
        covariance = covariance * np.outer(varies, varies)
    return SiteFit(
        summary.site, _counts(summary, part), part.terms + further.columns, mean, covariance, part
    )


def _with_hidden_terms(
    views: list[SiteFit], common: FormulaTerms, terms: Sequence[Column]
) -> list[SiteFit]:
    """A site that is adjusted for a column holds its terms, as constants at the others' means."""
    if not any(view.part.adjusted for view in views):
        return views
    design, result = Design(terms), []
    total, rows = np.zeros((2, len(design.terms)))
    for view in views:
        places = design.positions_in(Design(view.columns))
        total[places >= 0] += view.rows.used * view.mean[places[places >= 0]]
        rows += view.rows.used * (places != ABSENT)
    for view in views:
        if not view.part.adjusted:
            result.append(view)
            continue
        fitted = {*map(column_key, fitted_columns(view.part))}
        effects = (e for e in common.effects if {column_key(v.column) for v in e} <= fitted)
        names = {name for effect in effects for name in common.names_of(effect)}
        has = {column_key(column.name) for column in view.columns}
        hidden = [
            (c, at)
            for c, at in design.by_column
            if c.name in names and column_key(c.name) not in has
        ]
        mean = np.concatenate([view.mean, *(total[at] / rows[at] for _, at in hidden)])
        covariance = np.pad(view.covariance, (0, len(mean) - len(view.mean)))
        columns = (*view.columns, *(column for column, _ in hidden))
        result.append(view._replace(columns=columns, mean=mean, covariance=covariance))
    return result


def _counts(summary: Summary, part: ModelPart) -> RowCounts:
    """A model on all the site's rows has left out what the site has."""
    if summary.rows.used != part.rows.used:
        return part.rows
    return replace(summary.rows, imputed=part.rows.imputed, imputed_cells=part.rows.imputed_cells)


def _described(terms: FormulaTerms, text: str, found: Sequence[Summary]) -> ModelFormula:
    return ModelFormula(
        text and terms.formula.text, tuple(terms.columns), *column_moments(terms.columns, found)[:2]
    )


def column_moments(
    columns: Sequence[Column], found: Sequence[Summary]
) -> tuple[Floats, Floats, Floats]:
    """Each column's and level's mean and spread at the sites that release it, and their rows."""
    design = Design(columns)
    weight, total, squares = np.zeros((3, len(design.terms)))
    for summary in found:
        positions, moments = design.positions_in(Design(summary.columns)), summary.moments
        held, rows = positions >= 0, summary.rows.used
        weight += rows * (positions != ABSENT)
        total[held] += rows * moments.mean[positions[held]]
        squares[held] += rows * (moments.variance + np.square(moments.mean))[positions[held]]
    mean = total / np.maximum(weight, 1)
    return mean, np.sqrt(np.maximum(squares / np.maximum(weight, 1) - np.square(mean), 0)), weight


def fit_model(
    settings: ModelSettings, model: Model, found: Sequence[Summary], order: Sequence[str] = ()
) -> tuple[ModelState, list[SiteFit]]:
    """The ensemble of these sites' fits, as yet without notes; and those fits in common terms."""
    given = model_summaries(found, model.name, model.text, settings.study, order, settings.is_open)
    noises = [one.noise**2 / (1 + one.noise**2) for one in found]
    aligned = align(given.summaries, model.quantiles, given.columns, noises)
    if not aligned.terms:
        raise NotIdentifiedError(
            "No column varies within a site, so there is no slope to fit. For a column of the site "
            "itself, set site_intercepts = false."
        )
    if INTERCEPT in aligned.terms:
        raise InputError("A column is named 'Intercept', as the model's own is. Rename it.")
    options = Options(
        covariance=given_covariance(settings.covariance, aligned),
        independent=bool(settings.conditional_independence),
        weights=given_weights(settings.weights, aligned),
        random_effects=bool(settings.random_effects),
    )
    if options.random_effects and len(found) < 2:
        raise InputError(f"{option('random_effects', True)} needs at least two sites.")
    as_list = settings.quantile is None or np.ndim(settings.quantile) > 0
    state = ModelState(
        study=settings.study,
        listed=model.family == "quantile" and as_list,
        method=settings.method,
        family=model.family,
        asked_site_intercepts=settings.site_intercepts,
        weights=settings.weights if isinstance(settings.weights, str) else "given",
        given_covariance=settings.covariance is not None,
        conditional_independence=bool(settings.conditional_independence),
        result=combine(aligned, options),
        releases=given.releases,
        left_out={},
        formula=given.formula,
        censored=model.family == "quantile" and any(one.fit.reach < 1 for one in given.summaries),
        notes=(),
        policy=settings.policy,
        missing=settings.missing,
        most_rounds=int(settings.rounds),
        site_weights=saved_weights(settings.weights),
    )
    return state, given.summaries
