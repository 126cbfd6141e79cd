"""The assumptions and caveats that a combined model carries."""

from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from fedquantile.disclosure.screen import RowCounts
from fedquantile.errors import quoted
from fedquantile.linear import correlation
from fedquantile.notes import Note, either, option
from fedquantile.quantile.agreement import advice, misfit_notes, moment_notes
from fedquantile.quantile.ensemble.align import SiteFit
from fedquantile.quantile.ensemble.combine import pairs_in_words
from fedquantile.quantile.ensemble.differences import median_weights
from fedquantile.quantile.fit import notes_of
from fedquantile.quantile.model import ModelState, Result
from fedquantile.study.column import Column, subgroup_text
from fedquantile.study.plan import effect_name
from fedquantile.tables.design import Design

_DATA, _INFERENCE = "DataWarning", "InferenceWarning"
_FEWEST_BEYOND = 3  # people at the average site, beyond an outer quantile
_LEAST_EIGENVALUE = 5e-4


def notes_on(
    state: ModelState, summaries: Sequence[SiteFit], columns: Sequence[Column], *, advise: bool
) -> Iterator[Note]:
    """Every note, the gravest first. After totals, each summary is that of a set of sites.

    `columns` have all the levels that the study or the user's table has.
    """
    result = state.result
    if result.refusal is not None:
        yield Note(result.refusal, _INFERENCE)
    if advise:
        yield from advice(state, summaries)
    yield from _absent_terms(state, {name for one in summaries for name in one.part.adjusted})
    yield from _absent_levels(state, columns)
    yield from _small_sites(state)
    yield from misfit_notes(state)
    yield from _model_notes(state)
    yield from _projection(state, summaries)
    yield from _singularity(state)
    yield from _empty_cells(state.rows)
    yield from _site_fits(state, summaries)
    yield from _intercept(state)


def absences(reasons: Mapping[str, str], known: Collection[str]) -> Iterator[Note]:
    """A warning for the sites that are left out, but for those that are `known` to be."""
    sites: dict[str, list[str]] = {}
    for site in (site for site in reasons if site not in known):
        sites.setdefault(reasons[site], []).append(site)
    for reason, names in sites.items():
        yield Note(
            f"{'Each of the sites' if names[1:] else 'Site'} {quoted(names, 40)} is left out. "
            f"{reason}",
            _DATA,
        )


def standing_in(lacking: Collection[str]) -> Iterator[Note]:
    """For sites that are used though they lack a term for which others can hardly stand in."""
    if lacking:
        yield Note(
            f"Site {quoted(lacking, 20)} lacks a spline, an interaction or a rare column, and "
            "the others alone do not identify the model. The slopes assume that its people have "
            "the same means and spreads of those columns as the other sites' do.",
            _INFERENCE,
        )


def unsettled(left: float, rounds: int) -> Iterator[Note]:
    if left:
        text = (
            f"After {rounds} exchanges the slopes still moved by about {left:.2g} standard errors, "
            "and the intervals are widened by that last step."
        )
        yield Note(text, _INFERENCE)


def _model_notes(state: ModelState) -> Iterator[Note]:
    if state.study and state.planned and state.planned.where:
        yield Note(
            f"It is of the rows where {subgroup_text(state.planned.where, state.study.columns)}."
        )
    terms = state.formula.terms
    yield from notes_of(state.fit)
    for effect in map(effect_name, terms.effects):
        at = [release.site for release in state.releases if effect in release.withheld]
        if at and effect not in terms.formula.columns:
            yield Note(f"Site {quoted(at, 20)} withholds {effect!r}, and counts as not holding it.")


def _absent_terms(state: ModelState, adjusted: Collection[str]) -> Iterator[Note]:
    result, terms = state.result, state.formula.terms
    found = {column.name: column for column in state.columns}
    constant = [
        name for name in Design(result.columns, reference=True).terms if name not in result.terms
    ]
    constant += [column.name for column in result.columns if len(column.levels) == 1]
    agreed = state.study.columns if state.study else ()
    wanted = (
        terms.formula.columns if state.formula.text else [c.name for c in agreed] or [*adjusted]
    )
    hidden = [name for name in adjusted if name in constant or name not in found]
    if hidden:
        text = (
            f"No coefficient for {quoted(hidden, 20)}: no site has enough people to "
            "release it, though every slope is adjusted for it."
        )
        yield Note(text, _INFERENCE)
    if constant := [name for name in constant if name not in hidden]:
        cause = "it does not vary, or too few people inform it."
        if state.site_intercepts:
            cause = (
                "too few people inform it, or it is constant within every site and so is part of "
                f"the site intercepts. For a column of the site itself, set {_one_intercept()}."
            )
        yield Note(f"No coefficient for {quoted(constant, 20)}: {cause}", _INFERENCE)
    for name in (name for name in wanted if name not in found and name not in adjusted):
        yield Note(f"No site holds {name!r}, so the other slopes are not adjusted for it.", _DATA)


def _absent_levels(state: ModelState, columns: Sequence[Column]) -> Iterator[Note]:
    found = {column.name: column for column in state.columns}
    where = state.planned.where if state.planned else {}
    for column in (column for column in columns if column.name in found):
        levels = where.get(column.name, column.levels) if column.levels else ()
        if absent := [lv for lv in levels if lv not in found[column.name].levels]:
            text = (
                f"Level {quoted(absent)} of {column.name!r} has too few people, or none, and has "
                f"no coefficient. {'Any such people are left out. ' * bool(state.totals)}"
                f"The reference level is {found[column.name].levels[0]!r}."
            )
            yield Note(text, _DATA if absent[0] == levels[0] else None)


def _small_sites(state: ModelState) -> Iterator[Note]:
    """A site's intercept needs people beyond it. Their lack biases the pooled fit just as much."""
    size = state.rows.used / max(len(state.releases), 1)
    taus = state.result.quantiles
    outer = taus[size * np.minimum(taus, 1 - taus) < _FEWEST_BEYOND * np.abs(2 * taus - 1)]
    if len(outer) and state.site_intercepts and state.totals is not None:
        yield Note(
            f"Sites of about {size:.0f} rows are too small for their own intercepts at quantile "
            f"{', '.join(f'{tau:g}' for tau in outer)}. A slope that changes with the quantile is "
            "drawn towards the median's. Its interval allows for that, though not in full for a "
            f"very skewed outcome. Unless the sites differ, set {_one_intercept()}.",
            _INFERENCE,
        )


def _one_intercept() -> str:
    return either("site_intercepts=False", "site_intercepts = false in the study")


def _intercept(state: ModelState) -> Iterator[Note]:
    result = state.result
    whole = sum(len(site.held) == len(result.varying) for site in result.sites)
    if result.refusal is not None or (count := whole or len(result.sites)) == 1:
        return
    which = " that hold all columns" * (count < len(result.sites))
    if not state.site_intercepts:
        yield Note(
            "All sites share one intercept, so the slopes also compare people at different sites."
        )
    elif state.family == "logistic" and state.totals is not None:
        yield Note(
            "Each site has its own intercept. The Intercept is that of all sites' people together."
        )
    else:
        yield Note(
            "Each site has its own intercept. The Intercept is their mean, weighted by rows, "
            f"over the {count:,} sites{which}."
        )


def _projection(state: ModelState, summaries: Sequence[SiteFit]) -> Iterator[Note]:
    result = state.result
    lacking = [site.name for site in result.sites if len(site.held) < len(result.varying)]
    if state.given_covariance:
        yield Note("The columns' covariance was supplied, and is treated as known exactly.")
    if result.unseen_pairs and state.conditional_independence:
        yield Note(
            "Assumed, and not testable: conditional independence of "
            f"{pairs_in_words(result.unseen_pairs)} given the other columns."
        )
    if not lacking:
        return
    yield Note(
        f"{len(lacking)} of {len(result.sites)} sites lack columns. Their slopes are used assuming "
        "that those columns depend linearly on the others, in the same way at every site. The "
        "lack-of-fit test cannot confirm this."
    )
    yield from moment_notes(state)
    yield from _differences(result, summaries)


def _differences(result: Result, summaries: Sequence[SiteFit]) -> Iterator[Note]:
    """What missing columns have done to the differences between quantiles."""
    if result.refusal:
        return
    shared = set.intersection(*(set(one.fit.quantiles) for one in summaries))
    outer = (result.quantiles != 0.5).any()
    if outer and result.survived is not None:
        share = f"{result.survived:.0%}"
        text = f"Missing columns left {share} of the slopes' differences between quantiles."
        if not result.restored:
            yield Note(
                f"{text} No slope shows any, so they are not restored, and the standard errors do "
                "not allow for one that is hidden."
            )
        elif result.survived < 0.995:
            yield Note(f"{text} The rest is restored, assuming that they add nearly normal noise.")
    elif outer:
        cause = "The columns add too much noise for the summaries to identify those differences."
        if not median_weights(np.array(sorted(shared))).any():
            cause = "Summaries that hold the median too would let that be undone."
        yield Note(
            "The sites that lack columns are used assuming that each slope is the same at every "
            f"quantile, since missing columns draw the slopes towards the median's. {cause}"
        )
    if not result.intercept_identified:
        noise = "no noise" if result.survived is None else "nearly normal noise"
        text = (
            "No site holds all columns, so the Intercept, and predictions without "
            f"{option('site')}, assume that the missing columns add {noise}. The slopes and each "
            "site's own predictions do not depend on the Intercept."
        )
        yield Note(text, _INFERENCE)


def _singularity(state: ModelState) -> Iterator[Note]:
    result = state.result
    values, vectors = np.linalg.eigh(correlation(result.column_covariance))
    if result.refusal is None and values[0] < _LEAST_EIGENVALUE:
        involved = [result.terms[j] for j in np.flatnonzero(np.abs(vectors[:, 0]) > 0.1)]
        yield Note(
            f"The terms {quoted(involved)} are nearly collinear, so their separate slopes have "
            "wide intervals. Centre or remove one of them."
        )


def _empty_cells(rows: RowCounts) -> Iterator[Note]:
    if rows.imputed:
        yield Note(
            f"About {rows.imputed:,} rows had empty cells, which were imputed within their "
            "sites, and the standard errors allow for it (Rubin's rules). This assumes that they "
            "are missing at random: given the outcome and the other columns, a cell is not empty "
            "on account of its own value."
        )
    if rows.incomplete:
        yield Note(
            f"About {rows.incomplete:,} rows were left out for an empty cell. This assumes "
            "that, given the columns, cells are not empty on account of the outcome."
        )


def _site_fits(state: ModelState, summaries: Sequence[SiteFit]) -> Iterator[Note]:
    """What the sites' fits assume."""
    if state.result.noise is not None and (most := state.result.noise[:, 1:].max()) > 0:
        yield Note(
            "Secret noise protects the sites' people. The standard errors allow for it, and it "
            f"widens them by at most {(1 - np.clip(most, 0.02, 0.99)) ** -0.5 - 1:.0%}."
        )
    if state.totals is not None:
        if any(site.misfit_df for site in state.result.sites):
            yield Note("The checks of single sites rest on their summaries.")
        return
    parts = {summary.site: summary.fit for summary in summaries}
    if tied := [site for site, part in parts.items() if part.tied and not part.smoothed]:
        text = (
            f"At site {quoted(tied)} many rows are tied on the exact fit, whose standard errors "
            "assume a continuous outcome. Without allow_order_statistics, ties are allowed for."
        )
        yield Note(text, _INFERENCE)
    for field, what in (("weighted", "sampling weights"), ("clusters", "groups")):
        without = [site for site, part in parts.items() if not getattr(part, field)]
        if 0 < len(without) < len(parts):
            yield Note(f"Unlike the others, site {quoted(without)} used no {what}.")
