"""One model's part of each site's summary, in the terms of all sites' levels."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fedquantile.disclosure.messages.moments import Moments
from fedquantile.disclosure.messages.planned import ModelPart
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.screen import RowCounts
from fedquantile.errors import SummaryError, naming, quoted
from fedquantile.quantile.ensemble.align import SiteFit, common_columns
from fedquantile.quantile.model import ModelFormula, Release
from fedquantile.study.column import Column
from fedquantile.study.formula import Formula, parse_formula
from fedquantile.study.names import column_key
from fedquantile.study.plan import effect_name, main_effects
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
    releases = tuple(_release(summary, parts[summary.site]) for summary in found)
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
    return ModelSummaries(views, terms, releases, _described(common, text, found))


def lacking_curved_terms(found: Sequence[Summary], name: str, text: str) -> dict[str, str]:
    """The sites that lack a spline, polynomial or interaction which others hold, with the reason.

    Such a term's relation to the other terms changes with its columns' means and spreads, so the
    other sites cannot stand in for it.
    """
    parts = {summary.site: summary.models[name] for summary in found}
    formula = parse_formula(text)
    columns = Counter(column_key(v.column) for effect in formula.effects for v in effect)
    held = {}
    for site, part in parts.items():
        effects = FormulaTerms(formula, part.columns, part.withheld).effects
        held[site] = {
            column_key(effect_name(effect)): effect_name(effect)
            for effect in effects
            if len(effect) > 1 or effect[0].knots or columns[column_key(effect[0].column)] > 1
        }
    anywhere = {key: effect for own in held.values() for key, effect in own.items()}
    return {
        site: f"It lacks {quoted(lacks)}, for which other sites' rows cannot stand in."
        for site, own in held.items()
        if (lacks := [effect for key, effect in anywhere.items() if key not in own])
    }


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
    columns, moments = part.terms + further.columns, _extended(part.moments, further)
    rows = _counts(summary, part)
    return SiteFit(summary.site, rows, summary.policy, columns, moments, part.quantile)


def _counts(summary: Summary, part: ModelPart) -> RowCounts:
    """A model on all the site's rows has left out what the site has."""
    if summary.rows.used != part.rows.used:
        return part.rows
    return replace(summary.rows, imputed=part.rows.imputed, imputed_cells=part.rows.imputed_cells)


def _extended(moments: Moments, further: FurtherTerms) -> Moments:
    if not further.columns or moments.covariance is None:
        return moments
    slopes = np.hstack([np.eye(len(moments.mean)), further.slopes])
    covariance = slopes.T @ moments.covariance @ slopes
    # A term that is constant at the site must have no variance at all.
    varies = covariance.diagonal() > 1e-12 * (moments.variance @ np.square(slopes))
    covariance *= np.outer(varies, varies)
    mean = np.append(moments.mean, moments.mean @ further.slopes + further.constants)
    return replace(moments, mean=mean, variance=covariance.diagonal(), covariance=covariance)


def _release(summary: Summary, part: ModelPart) -> Release:
    return replace(
        Release.of(summary),
        rows=_counts(summary, part),
        columns=tuple(column.name for column in part.columns),
        withheld=summary.withheld + part.withheld,
    )


def _described(terms: FormulaTerms, text: str, found: Sequence[Summary]) -> ModelFormula:
    """With each column's mean and spread over all rows of the sites that release it."""
    design = Design(terms.columns)
    weight, total, squares = np.zeros((3, len(design.terms)))
    for summary in found:
        positions, moments = design.positions_in(Design(summary.columns)), summary.moments
        held, rows = positions >= 0, summary.rows.used
        weight += rows * (positions != ABSENT)
        total[held] += rows * moments.mean[positions[held]]
        squares[held] += rows * (moments.variance + np.square(moments.mean))[positions[held]]
    mean = total / np.maximum(weight, 1)
    spread = np.sqrt(np.maximum(squares / np.maximum(weight, 1) - np.square(mean), 0))
    return ModelFormula(text and terms.formula.text, tuple(terms.columns), mean, spread)
