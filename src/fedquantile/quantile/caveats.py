"""The assumptions and caveats that a combined model carries."""

from collections.abc import Iterator, Sequence

import numpy as np
from msgspec import UNSET

from fedquantile.data.design import Design
from fedquantile.data.formula.terms import effect_name
from fedquantile.data.plan import subgroup_text
from fedquantile.errors import quoted
from fedquantile.notes import Note
from fedquantile.quantile.base import transform_notes
from fedquantile.quantile.diagnostics import lack_of_fit
from fedquantile.quantile.ensemble.identification import listed
from fedquantile.quantile.linear import correlation
from fedquantile.quantile.model import ModelState, Result
from fedquantile.release.messages.summary import Summary

_DATA, _INFERENCE, _HETEROGENEITY = "DataWarning", "InferenceWarning", "HeterogeneityWarning"
_MISFIT_LEVEL = 0.01  # over all quantiles together
_FEWEST_TAIL_ROWS = 5
_FEWEST_GROUPS = 10
_LEAST_EIGENVALUE = 5e-4


def notes_on(state: ModelState, summaries: Sequence[Summary]) -> Iterator[Note]:
    """Every note on a one-shot result, the gravest first."""
    result = state.result
    if result.refusal is not None:
        yield Note(result.refusal, _INFERENCE)
    yield from _model_notes(state)
    yield from _absent_terms(state)
    yield from _misfit(result)
    yield from _projection(state)
    yield from _singularity(state)
    yield from _empty_cells(summaries)
    yield from small_site_notes(result, summaries)


def _model_notes(state: ModelState) -> Iterator[Note]:
    if state.study and state.planned and state.planned.where:
        yield Note(
            f"It is of the rows where {subgroup_text(state.planned.where, state.study.columns)}."
        )
    if state.formula is None:
        return
    terms = state.formula.terms
    yield from map(Note, transform_notes(terms.formula))
    for effect in terms.effects:
        name = effect_name(effect)
        at = [release.site for release in state.releases if name in release.withheld]
        if at and name not in terms.formula.columns:
            text = f"Site {quoted(at, 20)} withholds {name!r}, and counts as not holding it."
            yield Note(text, "DisclosureWarning")


def _absent_terms(state: ModelState) -> Iterator[Note]:
    result = state.result
    names = Design(result.columns, reference=True).terms
    constant = [name for name in names if name not in result.terms]
    constant += [column.name for column in result.columns if len(column.levels) == 1]
    if constant:
        text = (
            f"No coefficient for {quoted(constant, 20)}: constant within every site, so any effect "
            "is part of the site intercepts."
        )
        yield Note(text, _INFERENCE)
    found = {column.name: column for column in state.columns}
    agreed = state.study.columns if state.study else ()
    lacking = [column.name for column in agreed if column.name not in found]
    if state.formula is not None:
        terms, held = state.formula.terms, {column.name for column in result.columns}
        lacking = [name for name in terms.formula.columns if name not in found]
        withheld = [
            e for e in terms.effects if terms.names_of(e) and not held & {*terms.names_of(e)}
        ]
        lacking += map(effect_name, withheld)
    for name in lacking:
        yield Note(f"No site holds {name!r}, so the other slopes are not adjusted for it.", _DATA)
    where = state.planned.where if state.planned else {}
    for column in (column for column in agreed if column.name in found):
        levels = where.get(column.name, column.levels) if column.levels else ()
        if absent := [lv for lv in levels if lv not in found[column.name].levels]:
            text = (
                f"Level {quoted(absent)} of {column.name!r} occurs at no site, and has no "
                f"coefficient. The reference level is {found[column.name].levels[0]!r}."
            )
            yield Note(text, _DATA)


def _misfit(result: Result) -> Iterator[Note]:
    if result.between_sites is not None:
        yield Note("The slopes are means over sites, and their errors allow for sites differing.")
        return
    table = lack_of_fit(result)
    if not table.p_value.min() < _MISFIT_LEVEL / len(table):
        return
    q = int(table.p_value.argmin())
    shares = np.maximum([site.misfit[q] for site in result.sites], 0)
    worst = int(shares.argmax())
    text = (
        f"The sites do not share one set of slopes (lack of fit at quantile {table['quantile'][q]}:"
        f" p = {table.p_value[q]:.1g}; site {result.sites[worst].name!r} has "
        f"{shares[worst] / shares.sum():.0%} of it), so the intervals are too narrow for the mean "
        "slope over sites. See lack_of_fit(by_site=True), or use random_effects=True."
    )
    yield Note(text, _HETEROGENEITY)


def _projection(state: ModelState) -> Iterator[Note]:
    result = state.result
    lacking = [site.name for site in result.sites if len(site.held) < len(result.varying)]
    if state.given_covariance:
        yield Note("The columns' covariance was supplied, and is treated as known exactly.")
    if result.unseen_pairs and state.conditional_independence:
        yield Note(
            f"Assumed, and not testable: conditional independence of {listed(result.unseen_pairs)}"
            " given the other columns."
        )
    if not lacking:
        return
    yield Note(
        f"{len(lacking)} of {len(result.sites)} sites lack columns. Their slopes are used assuming "
        "that those columns depend linearly on the others, in the same way at every site. The "
        "lack-of-fit test cannot confirm this. Missing columns also shrink the differences "
        "between quantiles."
    )
    if unusual := [site.name for site in result.sites if site.moments.unusual.any()]:
        text = (
            f"At site {quoted(unusual)} the columns' spreads or correlations are unlike the joined "
            "covariance, which stands in for missing columns. Slopes may be biased: see "
            "moment_check()."
        )
        yield Note(text, _HETEROGENEITY)
    if not result.intercept_identified and result.refusal is None:
        text = (
            "No site holds all columns, so the Intercept, and predictions without site=, are "
            "approximate: missing columns add noise that moves every quantile. Slopes and each "
            "site's own predictions do not depend on it."
        )
        yield Note(text, _INFERENCE)


def _singularity(state: ModelState) -> Iterator[Note]:
    result = state.result
    values, vectors = np.linalg.eigh(correlation(result.column_covariance))
    if result.refusal is None and values[0] < _LEAST_EIGENVALUE:
        involved = [result.terms[j] for j in np.flatnonzero(np.abs(vectors[:, 0]) > 0.1)]
        text = (
            f"The columns' covariance is nearly singular: {quoted(involved)} are nearly collinear, "
            "so their separate slopes are unstable. Centre or remove one of them."
        )
        yield Note(text, _INFERENCE)


def _empty_cells(summaries: Sequence[Summary]) -> Iterator[Note]:
    counts = [summary.rows for summary in summaries]
    used = sum(one.used for one in counts)
    if imputing := [s for s in summaries if s.quantile and s.quantile.imputation is not UNSET]:
        rows, cells = (
            sum(getattr(one.rows, field) or 0 for one in imputing)
            for field in ("imputed", "imputed_cells")
        )
        which = (
            f"{cells:,} empty cells in {rows:,} of {used:,} rows" if rows else "A few empty cells"
        )
        yield Note(
            f"{which} were imputed within {len(imputing)} site(s), and the standard errors allow "
            "for it (Rubin's rules). This assumes that they are missing at random: given the "
            "outcome and the other columns, a cell is not empty on account of its own value."
        )
    if dropped := sum(one.incomplete for one in counts):
        yield Note(
            f"{dropped:,} of {used + dropped:,} rows were left out for an empty cell. This assumes "
            "that, given the columns, cells are not empty on account of the outcome."
        )


def small_site_notes(result: Result, summaries: Sequence[Summary]) -> Iterator[Note]:
    """The caveats about the sites' own fits, which further rounds remove."""
    parts = {summary.site: summary.quantile for summary in summaries if summary.quantile}
    rows = {summary.site: summary.moments.effective_rows for summary in summaries}
    for quantile in result.quantiles:
        tail = min(quantile, 1 - quantile)
        if few := [site for site, n in rows.items() if n * tail < _FEWEST_TAIL_ROWS - 1e-9]:
            text = (
                f"Too few rows for quantile {quantile} at site {quoted(few)}: fewer than "
                f"{_FEWEST_TAIL_ROWS} lie beyond it, so fits there are biased towards the median "
                "and their standard errors unreliable. Use a less extreme quantile, or "
                "method='iterative'."
            )
            yield Note(text, _INFERENCE)
    if tied := [site for site, part in parts.items() if part.tied.any() and not part.smoothing]:
        text = (
            f"At site {quoted(tied)} many rows are tied on the fitted plane. Standard errors and "
            "weights assume a continuous outcome, and are unreliable."
        )
        yield Note(text, _INFERENCE)
    if tied := [site for site, part in parts.items() if part.tied.any() and part.smoothing]:
        yield Note(
            f"At site {quoted(tied)} many rows are tied at a fitted quantile. The fit spreads ties "
            "out, as jittering does, so it may fall between the outcome's values."
        )
    if few := [site for site, part in parts.items() if (part.clusters or np.inf) < _FEWEST_GROUPS]:
        text = (
            f"Site {quoted(few)} has fewer than {_FEWEST_GROUPS} groups: errors may be too small."
        )
        yield Note(text, _INFERENCE)
    for field, what in (("weighted", "sampling weights"), ("clusters", "groups")):
        without = [site for site, part in parts.items() if not getattr(part, field)]
        if 0 < len(without) < len(parts):
            yield Note(f"Unlike the others, site {quoted(without)} used no {what}.")
    if len(rows) > np.median(list(rows.values())):
        text = (
            "There are more sites than rows at a typical site. One round does not average away "
            "each small fit's bias; method='iterative' does."
        )
        yield Note(text, _INFERENCE)
