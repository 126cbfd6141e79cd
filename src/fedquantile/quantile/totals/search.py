"""Newton's method on the totals of the sites that hold the same columns of one model."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any

import numpy as np
from msgspec.structs import replace
from scipy.special import ndtri

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.messages.totals import Query
from fedquantile.errors import NotIdentifiedError
from fedquantile.linear import correlation
from fedquantile.quantile.density import normal_density
from fedquantile.quantile.losses import (
    STEP_WIDTH,
    lost_to_intercepts,
    path_to,
    relative_width,
    relative_window,
)
from fedquantile.quantile.totals.basis import CLEAR, WhiteBasis
from fedquantile.quantile.totals.pooled import Pooled, as_one_site, errors_in_words, share_below
from fedquantile.quantile.totals.start import Approximation, Start, first_guess, synthetic
from fedquantile.quantile.totals.step import NewtonStep, Sampling
from fedquantile.quantile.totals.sums import BEFORE_COUNTS, COLUMN_REACH, FEWEST_SITES, SumsKind
from fedquantile.study.column import Column
from fedquantile.study.plan import Model
from fedquantile.tables.design import Design
from fedquantile.tables.models import FormulaTerms
from fedquantile.wording import counted

_FEWEST_STEPS = 6
_LEAST_WIDTH = 0.08  # of the errors' scale
_LINEAR_WIDTH = 3.0  # the same, for the unit of a squared loss's scores
_ROWS_FOR_BOUND = 60  # informative rows for each unit of the bound on a person's squared length
_WINDOW_OVER_NOISE = 5.0  # the curvature in the window, in standard deviations of its noise
_MOST_BLUR, _RESOLVED = 0.7, 0.002
_SETTLED, _SETTLED_EXACTLY = 1.25, 0.04  # the last step, in standard errors
_SLIGHT = 0.3  # a set's last step, squared, in standard errors of the fit that joins the sets
_LOUD_COUNT = 4.0  # the noise in a count of events, at over twice the usual
_FEWEST_EQUAL_SITES = 7  # for errors that are clustered by site


class NotReached(NotIdentifiedError):
    """The follow-up ends before a quantile."""


def most_terms(people: int) -> float:
    """About as many as the totals of so many people can carry, the intercept included."""
    return float((people / 6) ** (2 / 3))


class Search:
    """`query` is what to ask next, or None once the planes have settled."""

    def __init__(
        self,
        model: Model,
        kind: SumsKind,
        columns: Sequence[Column],
        sites: Sequence[str],
        start: Start,
        *,
        quantiles: Sequence[float],
        repeats: float,
        exact: bool,
        surveyed: bool,
    ) -> None:
        self.model, self.kind, self.sites = model, kind, sites
        self.pooled: Pooled | None = None
        self._terms = FormulaTerms(model.formula, columns)
        self._design = Design(self._terms.term_columns, reference=True)
        self._start, self._repeats, self._exact, self._surveyed = start, repeats, exact, surveyed
        self._wanted, self._rounds, self._damping = np.array(quantiles), 0, 1.0
        self._rows, self._by_site = float(start.rows.sum()), 0.0
        self._quantiles = self._planes()
        self._uneven = start.rows_per_person * (1 + (start.weight.spread / start.weight.mean) ** 2)
        self._columns = start.column_mean, start.column_spread
        self._least_width = self._enough = 0.0  # of a squared loss
        self._resolution = 1.0  # the least variance, over the first metric's, that would have shown
        self._noise = 0.0 if exact else 0.5 * repeats**0.5  # in a curvature, over the bound
        drawn = synthetic(self._terms, *self._columns)
        guess = first_guess(start, self._terms, drawn, kind, self._quantiles)
        self.query: Query | None = self._query(guess, drawn.of_levels)

    def receive(self, query: Query, sums: Mapping[str, Floats], noise: Mapping[str, Any]) -> None:
        """Take one step from the totals, each of which has this standard deviation of `noise`."""
        self._rounds += 1
        # The first answer has more noise on its outcomes than the next will.
        usual = min(noise["curvature"], noise["moments"] * self._repeats**0.5)
        self._noise = usual * query.repeats / query.bound
        rows, people, weight, squares = sums["counts"][:4]
        # The eigenvalues of noise in a matrix reach about √(2 terms) times that in one entry.
        blurred = noise["moments"] * np.sqrt(2 * query.planes.shape[1]) > _MOST_BLUR * weight
        if blurred or people < 20 + CLEAR * noise["counts"][1]:
            raise NotIdentifiedError(
                f"The people of {counted(len(self.sites), 'site')} are too few for totals of "
                f"{counted(len(query.centre), 'term')}, which the noise would hide. Use fewer "
                "columns, or merge levels."
            )
        self._rows = float(rows)
        self._uneven = max(float(squares * rows / weight**2), 1.0) if self._uneven > 1 else 1.0
        present, wanted = self._present(query, sums, noise), np.isin(query.quantiles, self._wanted)
        held = np.isin(self._design.terms, Design(present.term_columns, reference=True).terms)
        basis = WhiteBasis(query, sums, noise, self.kind, held)
        sampling = Sampling(
            len(self.sites), self._uneven, self._surveyed, bool(self._start.weight.spread)
        )
        of_levels = synthetic(self._terms, *self._columns).of_levels
        # A plane that misses the rows meets no density, so the outcome's spread caps the errors'
        # scale. But a plane that has moved out into a long tail has a scale of its distance.
        outcome = self._start.outcome
        distance = np.abs(query.marginal - outcome.mean) * (self._rounds > 1)
        most_scale = np.maximum(outcome.spread or np.inf, distance)
        step = NewtonStep(
            query,
            sums,
            noise,
            self.kind,
            basis,
            sampling,
            most_scale,
            self._damping,
            of_levels,
            first=self._rounds == 1,
        )
        left = float(max(step.distance[wanted].mean(), step.distance[wanted].max() / 1.5))
        no_error, no_value = self._choose_clustering(sums, basis), step.weak_terms(wanted)
        # A term that is hidden in the noise may show once the metric has magnified it.
        self._resolution *= basis.least
        hidden = len(basis.free) < held.sum() and self._resolution > _RESOLVED and self._rounds < 5
        settled = not hidden and self._has_settled(step, left, wanted, separated=bool(no_value))
        long_tail = self.kind.family == "linear" and self._widen(query, sums, noise)
        settled = settled and not long_tail
        if not settled and self._rounds > 1:
            step.widen_by_itself()
            # A small set beside a larger one with its columns is not worth another exchange.
            slight = self._start.share * max(left, 1) ** 2 < _SLIGHT
            settled = slight and not (self._exact or hidden or long_tail or step.cut[wanted].any())
        if self.kind.censored and self._rounds > 1:
            self._require_events(query.quantiles, sums["beyond"], wanted, noise["beyond"])
        if self._exact and left < 0.5:
            self._damping = 1 / (1 / self._damping + 0.5)
        names = [self._design.terms[j] for j in basis.free]
        self.pooled = Pooled(
            as_one_site(step, wanted, self.model, self.sites[0], present, self._columns),
            (step.marginal - step.planes[:, 0])[wanted],
            step.marginal_variance[wanted],
            step.df[wanted],
            step.noise_shares[wanted],
            tuple(names[j] for j in no_error),
            tuple(names[j] for j in no_value),
            errors_in_words(step),
            share_below(step, wanted),
            0.0 if settled else np.inf if long_tail or step.far[wanted].any() else left,
        )
        magnify = hidden or self._rounds == 1
        self.query = None if settled else self._query(step.guess(magnify=magnify), of_levels)

    def _planes(self) -> Floats:
        """The quantiles that are wanted, and those that their fits or errors need."""
        if self.kind.censored:
            return path_to(self._wanted.tolist(), _FEWEST_STEPS, self._rows)
        people = self._rows / self._start.rows_per_person
        # The median shows what the sites' intercepts take from a slope, if that could matter.
        lost = lost_to_intercepts(self._wanted, people / len(self.sites)).max()
        matters = self.kind.site_intercepts and lost * np.sqrt(people) > 1
        return np.union1d(self._wanted, [0.5] if matters else [])

    def _widen(self, query: Query, sums: Mapping[str, Floats], noise: Mapping[str, Any]) -> bool:
        """Raise the limit on residuals if people are beyond it, since a mean needs them all."""
        width, beyond = query.widths[0], sums["beyond"][0]
        if self._rounds == 1:
            return False  # they may only lie far from the first plane
        if beyond <= max(3 * noise["beyond"], 1):
            self._enough = width
            return False
        # In a tail as long as that of costs, this leaves half a person beyond.
        wider = width * min(2 * beyond, 16) ** (2 / 3)
        self._least_width = min(wider, self._enough) if self._enough > width else wider
        return True

    def _has_settled(
        self, step: NewtonStep, left: float, wanted: Bools, *, separated: bool
    ) -> bool:
        """Whether the step was short, and from a query that was fit to be the last."""
        query, family, outcome = step.query, self.kind.family, self._start.outcome
        if self._rounds == 1:
            return False
        if family != "logistic" and step.moved.max() < 1e-6 * outcome.spread:
            return True  # the terms give the outcome exactly, and no error can measure the step
        if step.cut[wanted].any() or bool(query.by_site) != bool(self._by_site):
            return False
        if family == "quantile" and not self._exact:
            least = (0.15 + relative_width(max(self._rows, 5), step.basis.size)) * step.scales
            if (query.widths >= 2 * np.hypot(least, outcome.step))[wanted].any():
                return False
        # A squared loss's noise is in proportion to its width.
        needed = max(_LINEAR_WIDTH * step.scales[0], self._least_width)
        if family == "linear" and not self._exact and query.widths[0] > 2 * needed:
            return False
        # Under separation the steps are small beside their errors, but do not shrink.
        growing = np.abs(step.steps).max() >= 3 + 0.1 * np.sqrt(step.basis.weight)
        if family == "logistic" and growing and not separated:
            return False
        return left < (_SETTLED_EXACTLY if self._exact else _SETTLED)

    def _query(self, guess: Approximation, of_levels: Floats) -> Query:
        mean, covariance, planes, marginal, scales, off, whole_spread = guess
        size, outcome = len(mean) + 1, self._start.outcome
        informative = 4 * (self._wanted * (1 - self._wanted)).min() ** 0.5 / 2
        if self.kind.family == "logistic":
            informative = 4 * outcome.mean * (1 - outcome.mean)
        informative *= self._rows
        repeats = float(min(self._start.rows_per_person, self._uneven, 1e3))
        heavy = 1 + 2.5 * min(self._start.weight.spread / self._start.weight.mean, 100)
        # The noise grows with the bound, and the first answer has more of it anyway.
        informative /= 1 if self._rounds else BEFORE_COUNTS
        bound = max(
            2.5 * size * self._uneven * max(self._uneven, heavy),
            informative * self._uneven / _ROWS_FOR_BOUND / self._repeats,
        )
        # So that the people of a rare level stay within the bound.
        ridge = 8 * repeats / bound * (self._rounds < 2)
        metric = covariance + ridge * of_levels
        spreads = np.sqrt(np.maximum(metric.diagonal(), 1e-180))
        root = spreads[:, None] * np.linalg.cholesky(correlation(metric) + 1e-13 * np.eye(size - 1))
        least = max(relative_width(max(self._rows, 5), size), _LEAST_WIDTH)
        widths = np.hypot(
            np.maximum(least * scales * (0.4**self._rounds if self._exact else 1), off / 2),
            STEP_WIDTH * outcome.step * (not self._exact),
        )
        inside = self._rows * np.sqrt(2 * np.pi) * normal_density(ndtri(self._quantiles))
        windows = np.max(
            [
                widths,
                # A long tail's own scale would reach into the bulk of the outcomes.
                relative_window(max(self._rows, 5)) * np.minimum(scales, outcome.spread or np.inf),
                0.7 * off,
                # Wide enough for the rows inside to outweigh the noise.
                scales
                * np.minimum(_WINDOW_OVER_NOISE * self._noise * bound / repeats / inside, 1.5),
                STEP_WIDTH * outcome.step + 0 * off,
            ],
            axis=0,
        )
        if self.kind.family == "linear":
            widths = windows = np.maximum(_LINEAR_WIDTH * scales, self._least_width)
        centre, spread = self._columns
        coded = np.repeat(
            [bool(c.levels) for c in self._terms.columns],
            [len(c.levels) or 1 for c in self._terms.columns],
        )
        return Query(
            model=self.model.name,
            columns=tuple(self._terms.columns),
            quantiles=self._quantiles,
            on_the_way=tuple(np.setdiff1d(self._quantiles, self._wanted).tolist()),
            grid=outcome.grid,
            centre=mean,
            whitener=np.linalg.inv(root).T,
            planes=np.column_stack([planes[:, 0], planes[:, 1:] @ root]),
            marginal=marginal,
            scales=scales,
            widths=widths,
            windows=windows,
            spread=whole_spread,
            bound=1e8 if self._exact else float(bound),
            unit_weight=self._start.weight.mean,
            repeats=repeats,
            heavy=float(heavy),
            column_centre=np.where(coded, 0, centre),
            column_spread=np.where(
                coded, 1, COLUMN_REACH * np.where(spread > 0, spread, np.maximum(np.abs(centre), 1))
            ),
            by_site=self._by_site,
        )

    def _present(
        self, query: Query, sums: Mapping[str, Floats], noise: Mapping[str, Any]
    ) -> FormulaTerms:
        """The terms of the levels that someone has. It notes each column's mean and spread too."""
        people, columns = sums["counts"][1], []
        first, second = sums["columns"] / people
        spread = (
            np.sqrt(np.maximum(second - first**2, noise["columns"] / people)) * query.column_spread
        )
        # Far values are cut off, so a spread that followed them would shrink at every exchange.
        spread = np.maximum(spread, self._columns[1] * (self._rounds > 1))
        self._columns = query.column_centre + first * query.column_spread, spread
        for column, at in Design(query.columns).by_column:
            counts = sums["columns"][:, at].mean(axis=0)
            least = min(max(CLEAR * noise["columns"] / np.sqrt(2), 0.5), counts.max())
            columns.append(
                replace(
                    column, levels=tuple(compress(column.levels, counts >= least)), level_labels={}
                )
            )
        return FormulaTerms(self.model.formula, columns)

    def _choose_clustering(self, sums: Mapping[str, Floats], basis: WhiteBasis) -> Ints:
        """With one intercept, errors are clustered by site if the sites are enough for that.

        If not, they are those of these very sites, and the columns of the site itself have none.
        """
        if self.kind.site_intercepts or self._surveyed:
            return np.zeros(0, np.int64)
        terms = basis.root[:, basis.free]
        within, whole = (
            np.einsum("ij,ik,kj->j", terms, one, terms)
            for one in (sums["within"][1:, 1:], basis.covariance * basis.weight)
        )
        of_sites, sizes = np.flatnonzero(within < 0.2 * whole), self._start.rows
        equal = sizes.sum() ** 2 / (sizes @ sizes) >= _FEWEST_EQUAL_SITES
        if len(sizes) >= FEWEST_SITES and (self._by_site or equal or len(of_sites)):
            self._by_site = float(basis.weight)
            return of_sites[:0]
        return of_sites

    def _require_events(self, taus: Floats, beyond: Floats, wanted: Bools, noise: float) -> None:
        if (short := wanted & (beyond < 2 + 2 * noise)).any():
            # The planes have not settled, so the advice keeps well clear of the last events.
            ample = np.minimum.accumulate(beyond) > max(10 + 2 * noise, beyond.max() / 3)
            lower = taus[(taus < taus[short][0]) & ample]
            raise NotReached(
                "The follow-up does not reach quantile "
                f"{', '.join(f'{q:g}' for q in taus[short])}: hardly any event lies beyond it. "
                + (
                    f"Ask for about {lower.max():.2g} at most."
                    if len(lower)
                    else "Ask for much lower quantiles."
                )
                + (
                    f" Under {2 + 2 * noise:.0f} events would not show in the noise, which grows "
                    "with each answer that the sites give in one study."
                    if noise > _LOUD_COUNT
                    else ""
                )
            )
