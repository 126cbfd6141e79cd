"""From a one-shot model to the pooled fit, by further rounds with the same sites."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress

import numpy as np
from msgspec.structs import replace

from fedquantile.disclosure.messages.sums import Query, SummaryMark
from fedquantile.errors import NotIdentifiedError, quoted
from fedquantile.notes import Note
from fedquantile.quantile.caveats import notes_on
from fedquantile.quantile.density import hall_sheather
from fedquantile.quantile.ensemble.align import SiteFit
from fedquantile.quantile.joint import JointCovariance
from fedquantile.quantile.model import ModelState, Result, RoundsMethod, SiteResult
from fedquantile.quantile.rounds.join import joined, term_places
from fedquantile.quantile.rounds.search import PooledFit, Search
from fedquantile.tables.design import Design


class Refinement:
    """One model's rounds: a search for each set of sites that hold the same columns."""

    def __init__(
        self, start: ModelState, summaries: Sequence[SiteFit], method: RoundsMethod
    ) -> None:
        if start.result.refusal is not None:
            raise NotIdentifiedError(start.result.refusal)
        self._start, self._method = start, method
        self._summaries = {summary.site: summary for summary in summaries}
        alike = defaultdict(list)
        for site in start.result.sites:
            alike[site.held.tobytes()].append(site)
        # A site that is like no other has nothing to pool: its summary holds its fit.
        sets = [sites for sites in alike.values() if len(sites) > 1 or len(alike) == 1]
        self.searches = [Search(self._first_query(sites)) for sites in sets if len(sites[0].held)]

    def state(self, remedy: str) -> ModelState:
        """The model so far. `remedy` is what to do if its slopes have not settled."""
        start = self._start
        if not self.searches:
            text = "No two sites hold the same columns, so further rounds have nothing to pool."
            return replace(start, notes=(*start.notes, Note(text)))
        if not (rounds := max(search.answered for search in self.searches)):
            return start
        fits = [search.fit for search in self.searches if search.fit]
        lost = [s for one in self.searches for s in one.first.sites if s not in one.sites]
        sites = tuple(site for site in start.result.sites if site.name not in lost)
        summaries = [self._summaries[site.name] for site in sites]
        freedom = sum(site.misfit_df for site in start.result.sites if site.name in lost)
        kept = replace(
            start,
            method=self._method,
            rounds=rounds + 1,
            result=replace(
                start.result, sites=sites, misfit_df=max(start.result.misfit_df - freedom, 0)
            ),
            releases=tuple(release for release in start.releases if release.site not in lost),
            left_out=start.left_out | dict.fromkeys(lost, "It dropped out of the rounds."),
        )
        whole = len(fits) == 1 and len(fits[0].sums) == len(sites)
        whole &= len(sites[0].held) == len(start.result.terms)
        result = _pooled(kept.result, fits[0]) if whole else joined(kept, fits, summaries)
        pooled = {site for fit in fits for site in fit.sums}
        kept = replace(kept, result=result)
        outdated = set(notes_on(start, list(self._summaries.values())))
        notes = (
            *_notes(fits, lost, rounds + 1, remedy),
            *(note for note in start.notes if note not in outdated),
            *notes_on(kept, summaries, pooled),
        )
        return replace(kept, notes=notes)

    def _first_query(self, sites: Sequence[SiteResult]) -> Query:
        result, held = self._start.result, sites[0].held
        columns = Design(result.columns, reference=True).columns_of(result.varying[held])
        summaries = [self._summaries[site.name] for site in sites]
        rows = sum(summary.rows.used for summary in summaries)
        slopes = np.zeros((len(result.quantiles), len(Design(columns, reference=True).terms)))
        slopes[:, term_places(result, held, columns)] = sites[0].slopes
        return Query(
            sites={s.site: SummaryMark.of(s.rows.used, s.moments, s.policy) for s in summaries},
            columns=tuple(columns),
            quantiles=result.quantiles,
            points=slopes[None],
            window=np.array(
                [4 * min(hall_sheather(rows, t), t / 2, (1 - t) / 2) for t in result.quantiles]
            ),
            smoothed=self._method == "iterative",
            levels=self._start.formula.columns if self._start.formula.text else (),
        )


def _pooled(start: Result, fit: PooledFit) -> Result:
    """The result where all sites hold the same columns."""
    places = term_places(start, np.arange(len(start.terms)), fit.query.columns)
    if lacking := [term for term, j in zip(start.terms, places, strict=True) if j not in fit.free]:
        raise NotIdentifiedError(
            f"Within the sites that answered, {quoted(lacking)} are constant or collinear, so "
            "their slopes cannot be told from the site intercepts. Leave one out."
        )
    slopes, means = fit.slopes[:, places], np.array([s.mean[places] for s in fit.sums.values()])
    # From (the mean fitted quantile, slopes) to (intercept, slopes).
    shift = np.eye(len(places) + 1)
    shift[0, 1:] = -fit.shares @ means
    estimates = np.column_stack([fit.shares @ fit.at_means, slopes]) @ shift.T
    joint = JointCovariance.of(start.quantiles, fit.covariance)
    joint.transform(np.tile(shift, (len(slopes), 1, 1)))
    errors = np.sqrt(joint.blocks.diagonal(0, 1, 2))[:, 1:]
    intercepts = dict(zip(fit.sums, fit.at_means - means @ slopes.T, strict=True))
    return replace(
        start,
        estimates=estimates,
        covariance=joint.among_linked,
        blocks=joint.blocks_beyond,
        df=np.full(estimates.shape, float(fit.df)),
        errors=fit.method,
        sites=tuple(
            replace(
                site,
                at_mean=intercepts[site.name] + slopes @ site.moments.mean,
                slopes=slopes,
                errors=errors,
            )
            for site in start.sites
        ),
    )


def _notes(
    fits: Sequence[PooledFit], lost: Sequence[str], rounds: int, remedy: str
) -> Iterator[Note]:
    if lost:
        text = f"Sites {quoted(lost)} dropped out of the rounds, and are not in the result."
        yield Note(text, "SourceWarning")
    if left := max((fit.left for fit in fits), default=0):
        text = (
            f"After {rounds} rounds the slopes are still moving, by up to {left:.2g} standard "
            f"errors. These are the best so far. {remedy}"
        )
        yield Note(text, "InferenceWarning")
    for fit in fits:
        terms = Design(fit.query.columns, reference=True).terms
        for tau, thin in zip(fit.query.quantiles, fit.unsupported, strict=True):
            if thin.any():
                text = (
                    f"At quantile {tau:g}, too few rows near the pooled fit inform "
                    f"{quoted(compress(terms, thin))}, whose standard errors are likely too small. "
                    "Merge rare levels."
                )
                yield Note(text, "InferenceWarning")
    sums = {site: one for fit in fits for site, one in fit.sums.items()}
    tail = min((0.5 - np.abs(fit.query.quantiles - 0.5).max() for fit in fits), default=0.5)
    if small := [site for site, one in sums.items() if one.rows * tail < 2 - 1e-9]:
        yield Note(
            f"Sites {quoted(small)} have fewer than 2 rows beyond the most extreme quantile, so "
            "their own intercepts there are rough."
        )
    if any(one.weight != one.rows for one in sums.values()):
        yield Note("The pooled fit compares sampling weights between sites, as if on one scale.")
    yield Note("The checks of single sites rest on the first round's summaries.")
