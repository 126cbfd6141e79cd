"""Newton's method on the totals of the sites that hold the same columns of one model."""

from collections.abc import Mapping, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from msgspec import UNSET
from msgspec.structs import replace
from scipy.special import logit, ndtri

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.messages.fits import (
    FitPart,
    ModelPart,
    Moments,
    OutcomeScale,
    with_references,
)
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.messages.totals import Query
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.screen import RowCounts
from fedquantile.errors import NotIdentifiedError
from fedquantile.linear import correlation, packed, power, symmetric
from fedquantile.quantile.density import normal_density
from fedquantile.quantile.losses import (
    STEP_WIDTH,
    Curvature,
    path_to,
    relative_width,
    relative_window,
    steadied,
)
from fedquantile.quantile.model import ModelState, ShareBelow
from fedquantile.quantile.totals.basis import CLEAR, WhiteBasis
from fedquantile.quantile.totals.start import synthetic
from fedquantile.quantile.totals.sums import BAND_CUTS, COLUMN_REACH, PENALTY, SumsKind
from fedquantile.study.column import Column
from fedquantile.study.plan import Model
from fedquantile.tables.design import Design
from fedquantile.tables.models import FormulaTerms
from fedquantile.wording import counted

_PATH_STEPS = 6
_LEAST_WIDTH = 0.08  # of the errors' scale
_LINEAR_WIDTH = 3.0  # the same, for the unit of a squared loss's scores
_ROWS_FOR_BOUND = 60  # informative rows for each unit of the bound on a person's squared length
_SMALL_GROUP = 0.03  # of the people, whom a free step moves by the errors' scale
_WINDOW_OVER_NOISE = 5.0
_FLAT = 0.3, 0.1  # of the mean curvature: for a logistic model, and for censored times
_SETTLED, _SETTLED_EXACTLY = 1.25, 0.04  # the last step, in standard errors
_FEWEST_SITES, _FEWEST_EQUAL_SITES = 10, 7  # for errors that are clustered by site


class NotReached(NotIdentifiedError):
    """The follow-up ends before a quantile."""


class Start(NamedTuple):
    """What is known before any totals."""

    column_mean: Floats  # of each column and level
    column_spread: Floats
    outcome: OutcomeScale
    weight: OutcomeScale
    rows: Floats  # of each site, roughly
    rows_per_person: float
    first: ModelState | None  # the one-round fit, if it has these columns
    scales: Floats  # of its errors, at each of its quantiles


class Pooled(NamedTuple):
    """The fit so far, as if the set of sites were one site."""

    summary: Summary
    marginal: Floats  # from its intercept to that of all its people together
    df: Floats  # of each coefficient at each quantile
    noise: Floats  # the share of each one's variance that is secret noise
    no_error: tuple[str, ...]
    no_value: tuple[str, ...]
    errors: str  # how they were found, in words
    below: ShareBelow | None
    left: float  # the last step, in standard errors, if it was too long to be the last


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
        self._quantiles = path_to(quantiles, _PATH_STEPS) if kind.censored else np.sort(quantiles)
        self._rows, self._by_site = float(start.rows.sum()), 0.0
        self._uneven = start.rows_per_person * (1 + (start.weight.spread / start.weight.mean) ** 2)
        self._spread, self._columns = (
            start.outcome.spread or 1.0,
            (start.column_mean, start.column_spread),
        )
        self._noise = 0.0 if exact else 0.5 * repeats**0.5  # in a curvature, over the bound
        self.query: Query | None = self._first_query()

    def _first_query(self) -> Query:
        start, outcome, taus, size = (
            self._start,
            self._start.outcome,
            self._quantiles,
            len(self._design.terms),
        )
        guess = synthetic(self._terms, *self._columns)
        mean, covariance, slopes = guess.mean, guess.covariance, np.zeros((len(taus), size))
        at_mean = outcome.mean + self._spread * ndtri(
            np.minimum(
                taus / (outcome.observed if self.kind.censored else 1),
                0.95 if self.kind.censored else 1,
            )
        )
        if self.kind.family == "logistic":
            at_mean = logit(np.clip([outcome.mean], 0.02, 0.98))
        marginal, scales, off = (
            at_mean,
            np.full(len(taus), self._spread),
            np.full(len(taus), self._spread),
        )
        if (first := start.first) is not None and (
            own := [j for j, term in enumerate(first.result.terms) if term in self._design.terms]
        ):
            result, whole = first.result, first.result.column_covariance
            places, order = (
                [self._design.terms.index(result.terms[j]) for j in own],
                np.argsort(result.quantiles),
            )
            planes = np.column_stack(
                [
                    result.estimates,
                    0 * result.quantiles if result.marginal is None else result.marginal,
                ]
            )
            planes = np.array(
                [np.interp(taus, result.quantiles[order], one[order]) for one in planes.T]
            ).T
            # The terms that these sites lack act through those that they hold, and as noise.
            known, full = whole[np.ix_(own, own)], planes[:, 1:-1]
            slopes[:, places] = np.linalg.lstsq(known, whole[own] @ full.T)[0].T
            mean[places] = result.column_mean[own]
            at_mean = planes[:, 0] + full @ result.column_mean
            marginal = at_mean + planes[:, -1]
            explained = (slopes[:, places] @ known * slopes[:, places]).sum(axis=1)
            scales = np.minimum(
                np.interp(taus, result.quantiles[order], start.scales[order]), self._spread
            )
            self._spread = float(
                max(np.sqrt(max(self._spread**2 - explained.mean(), 0)), scales.mean())
            )
            complete = len(places) == size
            near = complete and len(own) == len(result.terms) and not self.kind.censored
            off = scales * (0.1 if near else 0.3 if complete else 0.5)
            if complete and self.kind.site_intercepts:
                covariance = known[np.ix_(*[np.argsort(places)] * 2)] + 1e-4 * covariance
        at_mean = at_mean if self.kind.site_intercepts else marginal
        return self._query(
            mean, covariance, np.column_stack([at_mean, slopes]), marginal, scales, off
        )

    def _query(
        self,
        mean: Floats,
        covariance: Floats,
        planes: Floats,
        marginal: Floats,
        scales: Floats,
        off: Floats,
    ) -> Query:
        """`planes` are the fit at `mean` and the slopes, and may be `off` by so much."""
        size, outcome = len(mean) + 1, self._start.outcome
        informative = 4 * (self._wanted * (1 - self._wanted)).min() ** 0.5 / 2
        if self.kind.family == "logistic":
            informative = 4 * outcome.mean * (1 - outcome.mean)
        informative *= self._rows * (outcome.observed if self.kind.censored else 1)
        heavy = 1 + 2.5 * min(self._start.weight.spread / self._start.weight.mean, 100)
        bound = max(
            2.5 * size * self._uneven * max(self._uneven, heavy),
            informative * self._uneven / _ROWS_FOR_BOUND / self._repeats,
        )
        # So that the people of a rare level stay within the bound.
        ridge = 8 / bound * (self._rounds < 2)
        metric = covariance + ridge * synthetic(self._terms, *self._columns).of_levels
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
                relative_window(max(self._rows, 5)) * scales,
                0.7 * off,
                # Wide enough for the rows inside to outweigh the noise.
                scales * np.minimum(_WINDOW_OVER_NOISE * self._noise * bound / inside, 1.5),
                STEP_WIDTH * outcome.step + 0 * off,
            ],
            axis=0,
        )
        if self.kind.family == "linear":
            widths = windows = _LINEAR_WIDTH * scales
        centre, spread = self._columns
        coded = np.repeat(
            [bool(c.levels) for c in self._terms.columns],
            [len(c.levels) or 1 for c in self._terms.columns],
        )
        return Query(
            model=self.model.name,
            columns=tuple(self._terms.columns),
            quantiles=self._quantiles,
            centre=mean,
            whitener=np.linalg.inv(root).T,
            planes=np.column_stack([planes[:, 0], planes[:, 1:] @ root]),
            marginal=marginal,
            scales=scales,
            widths=widths,
            windows=windows,
            spread=self._spread,
            bound=1e8 if self._exact else float(bound),
            unit_weight=self._start.weight.mean,
            heavy=float(heavy),
            column_centre=np.where(coded, 0, centre),
            column_spread=np.where(
                coded, 1, COLUMN_REACH * np.where(spread > 0, spread, np.maximum(np.abs(centre), 1))
            ),
            by_site=self._by_site,
        )

    def receive(self, query: Query, sums: Mapping[str, Floats], noise: Mapping[str, Any]) -> None:
        """Take one step from the totals, each of which has this standard deviation of `noise`."""
        kind, taus = self.kind, query.quantiles
        self._rounds, self._noise = self._rounds + 1, noise["curvature"] / query.bound
        rows, people, weight, squares = sums["counts"][:4]
        if people < max(20, 2 * len(query.centre)) + CLEAR * noise["counts"] and not self._exact:
            raise NotIdentifiedError(
                f"The {counted(len(self.sites), 'site')} with these columns have too few people "
                "for so many terms."
            )
        self._rows, self._uneven = (
            float(rows),
            max(float(squares * rows / weight**2), 1.0) if self._uneven > 1 else 1.0,
        )
        present = self._present(query, sums, noise)
        basis = WhiteBasis(
            query,
            sums,
            noise,
            kind,
            np.isin(self._design.terms, Design(present.term_columns, reference=True).terms),
        )
        height = {
            "quantile": 1 / (np.sqrt(2 * np.pi) * query.windows),
            "linear": 1 / query.widths,
            "logistic": np.array([0.25]),
        }[kind.family]
        raw, meats = basis.matrices(sums["curvature"]), basis.matrices(sums["meat"])
        level = np.maximum(
            np.einsum("qii->q", raw) / basis.size, noise["curvature"] / basis.weight + 1e-9
        )
        near = np.minimum(level * np.sqrt(2), 1) * rows / self._uneven
        chance = (
            basis.size * (basis.size + 2) * np.square(level) / near * (kind.family == "quantile")
        )
        own = steadied(basis.with_level(raw, level), chance + basis.noise(noise["curvature"]))
        scales = query.scales
        if kind.family == "quantile":
            factor, scales = _at_the_losses_width(query, level * height)
            height, scales = (
                height * factor,
                np.minimum(scales, self._start.outcome.spread or np.inf),
            )
        meat_level = np.maximum(
            np.einsum("qii->q", meats) / basis.size, np.ravel(noise["meat"]) / basis.weight + 1e-12
        )
        meats = basis.with_level(meats, meat_level)
        if not (query.by_site or self._surveyed):
            meats = steadied(meats, basis.noise(np.ravel(noise["meat"])))
        if kind.family == "linear":
            scales = query.widths * np.sqrt(meat_level / self._uneven)
        censored = (
            power(basis.matrices(sums["censored"]), 1) * height[:, None, None]
            if kind.censored
            else None
        )
        curvature = Curvature(own * height[:, None, None], taus, censored)
        steps = curvature.steps(sums["score"] @ basis.to_white * basis.free_rows)
        cut = False
        if kind.family == "quantile":
            steps, cut = _guarded(
                steps,
                own / level[:, None, None],
                query.scales * np.sqrt(basis.weight * _SMALL_GROUP),
            )
        moved = np.linalg.norm(steps, axis=1) / np.sqrt(basis.weight)
        reach = {
            "quantile": query.scales,
            "linear": np.array([np.inf]),
            "logistic": np.array([2.0]),
        }[kind.family]
        steps *= np.minimum(reach / np.maximum(moved, 1e-300), 1)[:, None] * self._damping
        meats, df = self._for_few_units(query, sums, basis, power(meats, 1))
        secret = np.square(np.ravel(noise["score"]) + 0 * taus)[:, None, None] * basis.of_noise
        total = curvature.sandwich(meats) + Curvature(curvature.own, taus).sandwich(secret)
        planes = basis.planes(query.planes, steps)
        covariances = basis.to_terms @ total @ basis.to_terms.T
        marginal = planes[:, 0]
        if kind.site_intercepts:
            density = level * height
            planes[:, 0], marginal, added = self._intercepts(query, sums, noise, basis, density)
            covariances[:, 0, 0] += added
        wanted = np.isin(taus, self._wanted)
        slopes = slice(int(kind.site_intercepts), None)
        distance = np.sqrt(
            np.square(steps[:, slopes] / self._damping).sum(axis=1)
            / np.einsum("qii->qi", total)[:, slopes].sum(axis=1)
        )[wanted]
        moved = np.minimum(moved, reach)
        scales = (
            np.sqrt(np.maximum(np.square(scales) - np.square(moved), np.square(0.3 * scales)))
            if kind.family != "logistic"
            else scales
        )
        left = float(max(distance.mean(), distance.max() / 1.5))
        was_clustered, no_error = bool(query.by_site), self._choose_clustering(sums, noise, basis)
        settled = (
            self._rounds > 1
            and not cut
            and left < (_SETTLED_EXACTLY if self._exact else _SETTLED)
            and was_clustered == bool(self._by_site)
        )
        if kind.family == "quantile" and not self._exact:
            settled &= bool(
                (
                    query.widths
                    < 2
                    * np.hypot(
                        0.15 * scales + relative_width(max(rows, 5), basis.size) * scales,
                        self._start.outcome.step,
                    )
                )[wanted].all()
            )
        no_value = (
            basis.weak_terms(raw[wanted], noise["curvature"], _FLAT[kind.censored] * level[wanted])
            if kind.censored or kind.family == "logistic"
            else ()
        )
        if kind.family != "logistic" and self._rounds > 1:
            # An outcome that the terms give exactly has no error to measure the step by.
            settled |= bool(moved.max() < 1e-6 * self._start.outcome.spread)
        if kind.family == "logistic" and not no_value:
            # Under separation the steps are small beside their errors, but do not shrink.
            settled &= bool(np.abs(steps).max() < 3 + 0.1 * np.sqrt(basis.weight))
        if not settled:
            moves = steps @ basis.to_terms.T
            covariances += moves[:, :, None] * moves[:, None] * (self._rounds > 1)
        if kind.censored and self._rounds > 1:
            self._require_events(taus, sums["beyond"], wanted, noise["beyond"])
        if self._exact and left < 0.5:
            self._damping = 1 / (1 / self._damping + 0.5)
        names = [self._design.terms[j] for j in basis.free]
        shares = basis.to_terms @ Curvature(curvature.own, taus).sandwich(secret) @ basis.to_terms.T
        self.pooled = Pooled(
            self._summary(
                present,
                sums,
                basis,
                planes[wanted],
                covariances[wanted],
                (1 / (level * height))[wanted],
                near[wanted],
                noise,
            ),
            (marginal - planes[:, 0])[wanted],
            1 / (1 / df + basis.uncertainty(own, noise["curvature"])[wanted]),
            (np.einsum("qii->qi", shares) / np.einsum("qii->qi", covariances))[wanted],
            tuple(names[j] for j in no_error),
            tuple(names[j] for j in no_value),
            self._errors(query, sums, noise),
            self._below(query, sums, wanted),
            0.0 if settled else left,
        )
        whole = np.zeros((len(taus), 1 + len(query.centre)))
        whole[:, np.append(0, 1 + basis.free)] = planes
        off = 0.7 * moved * np.minimum(moved / np.maximum(scales, 1e-300), 1)
        self.query = (
            None
            if settled
            else self._query(
                basis.mean, basis.metric(self._rounds == 1), whole, marginal, scales, off
            )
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

    def _intercepts(
        self,
        query: Query,
        sums: Mapping[str, Floats],
        noise: Mapping[str, Any],
        basis: "WhiteBasis",
        density: Floats,
    ) -> tuple[Floats, Floats, Floats]:
        """At the mean: the sites' mean fit, that of all people, and the first's extra variance."""
        own, score, kernel = sums["intercepts"]
        weight, taus, carried = (
            sums["counts"][2],
            query.quantiles,
            query.planes[:, 1:] @ basis.offset,
        )
        height = {
            "quantile": 1 / (np.sqrt(2 * np.pi) * 0.35 * query.spread),
            "linear": 1 / query.widths,
            "logistic": 0.25,
        }[self.kind.family]
        curvature = (
            np.maximum(kernel, 3 * noise["intercepts"] * (self.kind.family != "linear") + 1e-9)
            * height
        )
        reach = {"quantile": query.spread, "linear": np.inf, "logistic": 2.0}[self.kind.family]
        marginal = query.marginal + carried + np.clip(score / curvature, -reach, reach)
        if self.kind.family != "quantile":
            return marginal, marginal, np.square(noise["intercepts"] / curvature)
        penalty = PENALTY * np.minimum(taus, 1 - taus) / query.spread
        factor = (1 / penalty + 1 / density) / weight
        self._spread = float(np.median(normal_density(ndtri(taus)) * weight / curvature))
        # A small site's quantile is off by a part of the gap between its residuals, which does not
        # average out.
        bias = 0.6 * len(self.sites) / sums["counts"][0] / density * np.abs(taus - 0.5)
        return (
            query.planes[:, 0] + carried + own * factor,
            marginal,
            np.square(noise["intercepts"] * factor) + np.square(bias),
        )

    def _choose_clustering(
        self, sums: Mapping[str, Floats], noise: Mapping[str, Any], basis: "WhiteBasis"
    ) -> Ints:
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
        if len(sizes) >= _FEWEST_SITES and (self._by_site or equal or len(of_sites)):
            self._by_site = float(basis.weight)
            return of_sites[:0]
        return of_sites

    def _for_few_units(
        self, query: Query, sums: Mapping[str, Floats], basis: "WhiteBasis", meats: Floats
    ) -> tuple[Floats, Floats]:
        """Undo what the fit absorbs of the sites' scores, and count each slope's units."""
        if not query.by_site:
            units = sums["counts"][6] if self._surveyed else sums["counts"][1] - basis.size
            return meats, np.full(basis.size, max(np.rint(units), 1.0))
        # Σ P², for each site's share P of the moments. It is 1 / K in every direction if they are
        # alike.
        unit = basis.to_white * np.sqrt(query.by_site)
        squares = power(unit.T @ symmetric(sums["sites"]) @ unit, 1, 1 / len(self.sites))
        widen = power(np.eye(basis.size) - squares, -0.5, 0.15)
        contrasts = basis.to_terms / np.linalg.norm(basis.to_terms, axis=1, keepdims=True)
        df = np.clip(
            1.3 / np.einsum("ij,jk,ik->i", contrasts, squares, contrasts) - 1,
            1,
            len(self.sites) - 1,
        )
        return widen @ meats @ widen, df

    def _require_events(self, taus: Floats, beyond: Floats, wanted: Bools, noise: float) -> None:
        if (short := wanted & (beyond < 2 + 2 * noise)).any():
            lower = taus[(taus < taus[short][0]) & (beyond > 10 + 2 * noise)]
            raise NotReached(
                "The follow-up does not reach quantile "
                f"{', '.join(f'{q:g}' for q in taus[short])}: hardly any event lies beyond it. "
                + (
                    f"Ask for about {lower.max():.2g} at most."
                    if len(lower)
                    else "Ask for much lower quantiles."
                )
            )

    def _errors(self, query: Query, sums: Mapping[str, Floats], noise: Mapping[str, Any]) -> str:
        parts = ["sandwich from sealed totals" + ", with their noise" * (not self._exact)]
        parts += ["Portnoy's censored fit"] * self.kind.censored
        parts += ["sampling weights"] * bool(self._start.weight.spread)
        parts += ["the survey's strata and clusters"] * self._surveyed
        parts += ["clustered by site, with a correction for few sites"] * bool(query.by_site)
        parts += ["clusters within sites"] * bool(
            not query.by_site
            and sums["counts"][0] - sums["counts"][1] > 2 * CLEAR * noise["counts"]
        )
        return "; ".join(parts)

    def _below(self, query: Query, sums: Mapping[str, Floats], wanted: Bools) -> ShareBelow | None:
        if "below" not in sums or self.kind.axis is None:
            return None
        at = Design(query.columns).terms.index(self.kind.axis)
        people = np.maximum(sums["below"][-1], 1)
        cuts = query.column_centre[at] + query.column_spread[at] / COLUMN_REACH * BAND_CUTS
        return ShareBelow(
            self.kind.axis, cuts, np.rint(people), (sums["below"][:-1][wanted] / people).clip(0, 1)
        )

    def _summary(
        self,
        present: FormulaTerms,
        sums: Mapping[str, Floats],
        basis: "WhiteBasis",
        planes: Floats,
        covariances: Floats,
        sparsity: Floats,
        near: Floats,
        noise: Mapping[str, Any],
    ) -> Summary:
        counts = (
            np.rint(np.where(sums["counts"] > CLEAR * noise["counts"], sums["counts"], 0))
            .astype(int)
            .tolist()
        )
        rows = RowCounts(
            counts[0],
            incomplete=counts[5],
            people=counts[1] if counts[0] - counts[1] > 2 * CLEAR * noise["counts"] else UNSET,
            imputed=counts[4] or UNSET,
        )
        places = np.array(
            [
                self._design.terms.index(t)
                for t in Design(present.term_columns, reference=True).terms
            ],
            np.int64,
        )
        mean, covariance, own = with_references(
            present.term_columns, basis.mean[places], basis.covariance_of(places)
        )
        worth = 1 / (self._uneven / rows.used + np.square(noise["moments"] / basis.weight))
        fit = FitPart(
            asked=tuple(self.model.quantiles),
            quantiles=np.sort(self._wanted),
            terms=own[np.searchsorted(places, basis.free)],
            at_mean=planes[:, 0],
            slopes=planes[:, 1:],
            errors=packed(covariances),
            sparsity=sparsity,
            sparsity_rows=np.maximum(4 * near, 1),
            spread=float(sparsity.mean()),
            errors_rows=1e9,
            smoothed=not self._exact,
            reach=float(self._wanted.max()) if self.kind.censored else 1.0,
        )
        part = ModelPart(
            formula=self.model.text,
            rows=rows,
            columns=tuple(present.columns),
            terms=present.term_columns,
            mean=mean,
            covariance=packed(covariance),
            covariance_rows=max(worth, 1),
            fit=fit,
        )
        kept = Design(present.columns).positions_in(Design(self._terms.columns))
        moments = Moments(
            mean=self._columns[0][kept],
            variance=np.square(self._columns[1][kept]),
            effective_rows=rows.used,
        )
        return Summary(
            site=self.sites[0],
            study=None,
            task="regression",
            rows=rows,
            columns=part.columns,
            policy=Policy(),
            moments=moments,
            models={self.model.name: part},
        )


def _guarded(steps: Floats, curvatures: Floats, free: Floats) -> tuple[Floats, bool]:
    """The steps, and whether any was cut short.

    A plane that misses a small group meets little curvature there, and would jump far past it. So
    beyond the length that is `free`, a step is that of the usual curvature, which is 1.
    """
    values, axes = np.linalg.eigh(curvatures)
    along = np.einsum("qij,qi->qj", axes, steps)
    limits = np.maximum(np.abs(along) * np.minimum(values / 0.7, 1), free[:, None])
    return np.einsum("qij,qj->qi", axes, np.clip(along, -limits, limits)), bool(
        (np.abs(along) > limits).any()
    )


def _at_the_losses_width(query: Query, density: Floats) -> tuple[Floats, Floats]:
    """The factor from the `density` in the window to the loss's curvature; and the errors' scale.

    Either kernel flattens the density, as it would that of normal errors.
    """
    scores, scales = ndtri(query.quantiles), query.scales
    for _ in range(3):
        stretch = np.hypot(scales, query.windows) / np.hypot(scales, query.widths)
        wide = normal_density(scores / stretch) / density
        scales = np.sqrt(np.maximum(wide**2 - query.windows**2, (0.5 * wide) ** 2))
    return stretch * normal_density(scores) / normal_density(scores / stretch), scales
