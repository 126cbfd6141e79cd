"""A site's sums for one query. No person's own term in a block exceeds its `largest`.

A person also moves the others' terms through the site's intercept, and has rows to be counted.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit, ndtri

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.messages.totals import Query
from fedquantile.disclosure.screen import ScreenedRows, gaps_by_row
from fedquantile.errors import SummaryError
from fedquantile.linear import power, symmetric
from fedquantile.quantile.losses import (
    CheckLoss,
    LogisticLoss,
    Loss,
    SquaredLoss,
    censored_loss,
    own_intercepts,
    smoothed_loss,
)
from fedquantile.study.plan import Family, Model
from fedquantile.tables.arguments import as_groups
from fedquantile.tables.design import Design
from fedquantile.tables.models import FormulaTerms
from fedquantile.tables.time_grid import untied

BAND_CUTS = ndtri(np.array([0.05, 0.2, 0.4, 0.6, 0.8, 0.95]))  # in spreads of a spline's column
COLUMN_REACH = 4.0  # in spreads
# The pull of a site's intercept towards the common one, which bounds a person's effect on it.
PENALTY = 0.3
# Beyond what an honest query gives most of a site's people: in bounds, and in widths.
_FAR, _STEEP, _LOUDEST = 2.0, 30.0, 100.0
_FEWEST_LOUD = 5  # people, or the size of a site's noise would tell of one of them
FEWEST_SITES = 10  # for errors that are clustered by site
# Before the cells are counted anyone may stand alone, so the noise on outcomes is so much larger.
BEFORE_COUNTS = 3.0
_ON_THE_WAY = 5.0  # the variance of the noise at a plane that only leads to a wanted one
_LEAST_WIDTH = 0.1  # of the site's median absolute residual


class SumBlock(NamedTuple):
    shape: tuple[int, ...]
    largest: Any
    of_outcomes: bool = True


class SumsKind(NamedTuple):
    """What decides which sums a model needs."""

    family: Family
    censored: bool
    site_intercepts: bool
    axis: str | None  # the column along which its curves are checked

    @classmethod
    def of(cls, model: Model, timed: bool) -> "SumsKind":
        censored = timed and model.family == "quantile"
        own = not censored if model.site_intercepts is None else model.site_intercepts
        splines = (
            v.column
            for v in model.formula.variables
            if v.knots and model.family == "quantile" and not timed
        )
        return cls(model.family, censored, own, next(splines, None))


def blocks(query: Query, kind: SumsKind) -> dict[str, SumBlock]:
    """The sums, in their order in an answer."""
    count, size = query.planes.shape
    bound, each, square = query.bound, _most_weight(query), (count, size, size)
    matrix = bound / query.repeats
    squared = np.maximum(query.quantiles, 1 - query.quantiles)[:, None, None] ** 2
    # Another outcome changes a person's scores by up to 1. A tail's vary less, and so get less of
    # the noise, though the planes together tell no more.
    spreads = np.sqrt(query.quantiles * (1 - query.quantiles))
    if kind.censored:
        spreads = np.where(np.isin(query.quantiles, query.on_the_way), _ON_THE_WAY, 1)
    shares = np.sqrt(spreads * np.mean(1 / spreads))[:, None]
    found = {
        "counts": SumBlock((8,), np.array([2, 2, each, each**2, 2, 2, 2, 2]), False),
        "columns": SumBlock((2, len(query.column_centre)), np.sqrt(len(query.columns)), False),
        "mean": SumBlock((size,), np.sqrt(bound), False),
        "moments": SumBlock((size, size), matrix, False),
        "score": SumBlock((count, size), np.sqrt(bound) * shares),
        "curvature": SumBlock(square, matrix),
        "meat": SumBlock(square, bound * (squared if kind.family == "quantile" else 1)),
    }
    if kind.site_intercepts:
        found["intercepts"] = SumBlock(
            (3, count), each * (np.sqrt(bound) if kind.family == "linear" else 1)
        )
    else:
        found["within"] = SumBlock((size, size), matrix, False)
    if kind.censored:
        found |= {"censored": SumBlock(square, matrix), "beyond": SumBlock((count,), 2.0)}
        found["followed"] = SumBlock((1, size, size), matrix)
    if kind.family == "linear":
        found["beyond"] = SumBlock((count,), 1.0)
    if query.by_site:
        found["sites"] = SumBlock((size, size), 2 * matrix / query.by_site, False)
    if kind.axis in [column.name for column in query.columns]:
        found["below"] = SumBlock((count + 1, len(BAND_CUTS) + 1), each)
    # Nothing but noise, from which the coordinator learns if some site's `loudness` was above 1.
    return found | {"silence": SumBlock((48,), 1.0, False)}


def _most_weight(query: Query) -> float:
    """One person's, in the sums that have no terms."""
    return float(max(np.sqrt(query.bound / query.planes.shape[1]), 2 * query.heavy - 1))


class SiteSums:
    """A model's `covered` rows, as a query has them."""

    _local: Callable[[Floats], Floats] | None

    def __init__(
        self,
        data: ScreenedRows,
        covered: Bools,
        model: Model,
        kind: SumsKind,
        query: Query,
    ) -> None:
        self._kind, self._query = kind, query
        terms, columns = FormulaTerms(model.formula, query.columns), Design(query.columns)
        design = Design(terms.term_columns, reference=True)
        if len(design.terms) != len(query.centre):
            raise SummaryError(
                "The request's terms are not those of the study's model. Ask for it again."
            )
        matrices = np.array(
            [
                design.encode(terms.table(columns.conformed(t)))
                for t in data.completions or [data.table]
            ]
        )
        # A level that the study does not list has no term.
        listed = ~np.isnan(matrices).any(axis=(0, 2))
        kept, self._rare = listed & covered, np.count_nonzero(listed & ~covered)
        self._rows, self._gaps = data.take(kept), gaps_by_row(data.observed)[kept]
        self._own_y = self._rows.y  # which no query has moved
        if (event := self._rows.event) is not None and kind.censored:
            times = untied(self._rows.y, event, model.formula.outcome, query.grid)
            self._rows = replace(self._rows, y=times)
        self._of_person = 1 / np.bincount(self._rows.people)[self._rows.people]  # each row's share
        self._between = data.between_imputations if data.completions else 0.0
        self._columns = columns.encode(data.table)[kept]
        self._left_out = data.counts.incomplete + np.count_nonzero(~listed)
        self._z = np.ones((len(matrices), len(self._rows), 1 + len(query.centre)))
        self._z[..., 1:] = ((matrices[:, kept] - query.centre) @ query.whitener).clip(-1e60, 1e60)

    def sums(self, local: Callable[[Floats], Floats] | None) -> dict[str, Floats]:
        """`local` is the noise for a sum over several people; None if the sums are to be exact."""
        rows, query, kind, self._local = self._rows, self._query, self._kind, local
        if not len(rows):
            return {"counts": np.array([0, 0, 0, 0, 0, self._left_out, 0, self._rare], float)}
        given = rows.weights / query.unit_weight
        plain = given * np.minimum(_most_weight(query) / self._by_person(given), 1)[rows.people]
        fitted = query.planes @ self._z.transpose(0, 2, 1)
        z, lengths, weights = self._bounded(given, within=kind.site_intercepts)
        loss, wide = self._losses(fitted, weights * lengths)
        found = self._of_columns(plain) | {"moments": z[0].T * weights @ z[0]}
        marginal = fitted[0] + (query.marginal - query.planes[:, 0])[:, None]
        if kind.site_intercepts:
            found["intercepts"] = self._intercepts(loss, fitted[0], marginal, plain)
            near = fitted[0] + own_intercepts(wide, rows.y, fitted[0], weights)
            fitted = fitted + own_intercepts(loss, rows.y, fitted, weights)
        else:
            near = marginal = fitted[0]
            within, _, bounded = self._bounded(given, within=True)
            found["within"] = within[0].T * bounded @ within[0]
        scores, kernels = loss.at(rows.y, fitted)[0], wide.at(rows.y, near)[1] + 1e-100
        if kind.family == "linear":
            found["beyond"] = (1 - kernels) @ self._of_person
        if kind.site_intercepts and local:
            scores = self._less_intercepts_bias(scores, kernels, near, weights)
        scores, kernels = scores * weights, kernels * weights
        summed = scores @ z
        found["score"] = summed.mean(axis=0)
        found["meat"] = self._meat(scores[0], z[0], summed)
        if isinstance(wide, CheckLoss):
            # Where the site has widened the kernel, it is lower by as much.
            kernels *= query.windows[:, None] / wide.width
        found |= self._curvatures(kernels, weights, z[0], near)
        if query.by_site:
            share = power(found["moments"] / query.by_site, 1)
            found["sites"] = share @ share / max(np.linalg.eigvalsh(share)[-1], 1) ** 2
        if kind.axis in (names := [column.name for column in query.columns]):
            at = Design(query.columns).places[names.index(kind.axis)].start
            bands = np.searchsorted(
                query.column_centre[at] + query.column_spread[at] / COLUMN_REACH * BAND_CUTS,
                self._columns[:, at],
            )
            found["below"] = (
                np.vstack([rows.y < marginal, np.ones(len(rows))])
                * plain
                @ np.eye(len(BAND_CUTS) + 1)[bands]
            )
        return found

    def loudness(self, blur: float) -> float:
        """The factor on the site's noise, which is 1 unless the query is absurd for its people.

        Far from the centre, or from a steep plane, they would add nothing that depends on their
        outcomes, and so would be no cover for someone at another site.
        """
        query, z = self._query, self._z[0]
        if self._rows.n_people < _FEWEST_LOUD:
            return 1.0
        z = z - z.mean(axis=0) * self._kind.site_intercepts
        fitted = query.planes @ z.T
        errors = self._own_y - fitted
        steep = np.minimum(*(_deviation(one) for one in (fitted, errors)))
        steep = (steep / query.widths).max() * (self._kind.family != "logistic")
        weights = self._rows.weights / query.unit_weight
        rows = len(z) / self._rows.n_people
        far = np.median(self._sizes(np.maximum(weights, 1), np.linalg.norm(z, axis=1))) / rows
        return float(np.clip(blur * max(far / _FAR, steep / _STEEP), 1, _LOUDEST))

    def _bounded(self, given: Floats, *, within: bool) -> tuple[Floats, Floats, Floats]:
        """The terms, their lengths, and weights that keep everyone within the bound.

        `within` centres them at the site. A second pass keeps far people from moving that centre.
        """
        z, weights = self._z.copy(), given
        for _ in range(1 + within):
            z[..., 1:] -= within * np.average(z[..., 1:], axis=1, weights=weights)[:, None]
            lengths = np.sqrt(np.square(z).sum(axis=2).max(axis=0))
            weights = given * self._scaled_down(given, lengths)
        return z, lengths, weights

    def _sizes(self, weights: Floats, lengths: Floats) -> Floats:
        """Each person's greatest contribution to a matrix or a score, over what is allowed."""
        reach = lengths / np.sqrt(self._query.bound)
        return np.maximum(
            self._by_person(weights * reach**2) * self._query.repeats,
            self._by_person(weights * reach),
        )

    def _by_person(self, values: Floats) -> Floats:
        return np.asarray(np.bincount(self._rows.people, values), float)

    def _scaled_down(self, weights: Floats, lengths: Floats) -> Floats:
        """The factor on each row's weight that keeps its person within the bound.

        It follows the columns as far as it can, since a sampling weight may follow the outcome.
        Where most are beyond it, all are scaled down alike, so that a request cannot pick one out.
        """
        sizes = partial(self._sizes, lengths=lengths)
        people, first = self._rows.people, sizes(np.full(len(weights), self._query.heavy))
        factors = 1 / np.maximum(first, max(2 * np.median(first) / self._query.heavy, 1))[people]
        return np.asarray(factors / np.maximum(sizes(weights * factors), 1)[people])

    def _losses(self, fitted: Floats, sizes: Floats) -> tuple[Loss, Loss]:
        """The loss, and the more smoothed one that gives the curvature."""
        query, rows = self._query, self._rows
        if self._kind.family == "logistic":
            return LogisticLoss(), LogisticLoss()
        if rows.event is not None and self._kind.censored:
            # Those who are censored late lie far from every plane, and must not widen the kernel.
            width, window = query.widths[:, None], query.windows[:, None]
            scale = max(query.scales[0], width[0, 0])
            loss = censored_loss(query.quantiles, rows.y - fitted, rows.event, width, scale)
            return loss, CheckLoss(0, 1, window)
        residuals, least = rows.y - fitted[0], 0.0
        if self._local is not None:
            # A kernel far narrower than the residuals would only ask on which side one person is.
            centre = np.median(residuals, axis=1, keepdims=True) * self._kind.site_intercepts
            least = _LEAST_WIDTH * np.median(np.abs(residuals - centre), axis=1, keepdims=True)
        width, window = (np.maximum(one[:, None], least) for one in (query.widths, query.windows))
        if self._kind.family == "linear":
            limits = np.sqrt(query.bound) / self._by_person(sizes)[rows.people]
            squared = SquaredLoss(query.widths[:, None], limits if self._local else np.inf)
            return squared, squared
        quantiles, scales = query.quantiles[:, None], query.scales[:, None]
        return smoothed_loss(quantiles, width, scales), smoothed_loss(quantiles, window, scales)

    def _less_intercepts_bias(
        self, scores: Floats, kernels: Floats, fitted: Floats, weights: Floats
    ) -> Floats:
        """Less the bias of order 1 / n that a site's own intercept gives the slopes.

        It inflates a log odds ratio, as the modified profile likelihood shows. At an outer quantile
        it comes from heavy people, who draw the intercept to themselves.
        """
        if self._kind.family == "linear":
            return scores
        shares = kernels / (kernels @ weights)[:, None]
        pull = (self._query.quantiles[:, None] - 0.5) * weights
        if self._kind.family == "logistic":
            pull = -(shares @ np.square(weights))[:, None] * expit(fitted)
        pull -= (shares * pull @ weights)[:, None]
        return np.asarray(np.clip(scores + shares * pull, -1, 1))

    def _of_columns(self, plain: Floats) -> dict[str, Floats]:
        rows, query, each = self._rows, self._query, self._of_person
        standard = np.clip((self._columns - query.column_centre) / query.column_spread, -1, 1)
        people = self._summed(rows.people) @ (self._z[0] * plain[:, None])
        people *= np.minimum(np.sqrt(query.bound) / np.linalg.norm(people, axis=1), 1)[:, None]
        free = (
            0
            if rows.strata is None or rows.clusters is None
            else len(np.unique(rows.clusters)) - len(np.unique(rows.strata))
        )
        counts = [
            len(rows),
            rows.n_people,
            plain.sum(),
            np.square(self._by_person(plain)).sum(),
            np.count_nonzero(self._gaps),
            self._left_out,
            free,
            self._rare,
        ]
        return {
            "counts": np.array(counts, float),
            "columns": np.stack([each @ standard, each @ np.square(standard)]),
            "mean": people.sum(axis=0),
        }

    def _intercepts(self, loss: Loss, fitted: Floats, marginal: Floats, weights: Floats) -> Floats:
        """Scores for the sites' mean intercept, and scores and kernels for the marginal one."""
        query, y = self._query, self._rows.y
        tails = np.minimum(query.quantiles, 1 - query.quantiles)[:, None]
        penalty = PENALTY * tails * weights.sum() / query.spread
        own = penalty * own_intercepts(loss, y, fitted, weights, penalty)
        wide = CheckLoss(0, 1, 0.35 * query.spread) if isinstance(loss, CheckLoss) else loss
        if isinstance(loss, SquaredLoss) and self._local:
            loss = wide = loss._replace(limit=np.sqrt(query.bound))
        return np.stack(
            [
                own[:, 0] * isinstance(loss, CheckLoss),
                loss.at(y, marginal)[0] @ weights,
                wide.at(y, marginal)[1] @ weights,
            ]
        )

    def _curvatures(
        self, kernels: Floats, weights: Floats, z: Floats, fitted: Floats
    ) -> dict[str, Floats]:
        def moments(each: Floats) -> Floats:
            return np.array([z.T * kernel @ z for kernel in each])

        if (event := self._rows.event) is not None and self._kind.censored:
            beyond = (self._rows.y > fitted) @ (event * self._of_person)
            # One matrix serves all the planes, so that it tells little more of anyone.
            followed = (event | (self._rows.y > fitted)).mean(axis=0, keepdims=True)
            return {
                "curvature": moments(kernels * event),
                "censored": moments(kernels * ~event),
                "followed": moments(weights * followed),
                "beyond": beyond,
            }
        matrices = moments(kernels)
        if self._kind.site_intercepts:
            # The site's intercept follows the slopes, and takes up what it can of their change.
            matrices -= (
                matrices[:, :, :1] * matrices[:, :1] / np.maximum(matrices[:, :1, :1], 1e-300)
            )
        return {"curvature": matrices}

    def _meat(self, scores: Floats, z: Floats, summed: Floats) -> Floats:
        """The covariance of each quantile's summed scores. `summed` has each imputation's."""
        rows, meats = self._rows, []
        # A site's own intercept takes up one person's worth of them.
        absorbed = rows.n_people / max(rows.n_people - 1, 1) if self._kind.site_intercepts else 1
        for q, score in enumerate(scores):
            each = z * score[:, None]
            if self._query.by_site:
                meat = self._of_units(summed[:, q].mean(axis=0)[None])
            elif rows.strata is not None and rows.clusters is not None:
                clusters = as_groups(rows.clusters)
                strata = as_groups(rows.strata)[np.unique(clusters, return_index=True)[1]]
                units, sizes = self._summed(clusters) @ each, np.bincount(strata)[strata, None]
                # A stratum's lone cluster is taken about zero, which errs on the wide side.
                units -= (self._summed(strata) @ units)[strata] / sizes * (sizes > 1)
                meat = self._of_units(units * np.sqrt(sizes / np.maximum(sizes - 1, 1)))
            else:
                people = each if rows.ids is None else self._summed(rows.people) @ each
                meat = people.T @ people * absorbed
            if len(summed) > 1 and not self._query.by_site:
                # The imputations treat rows as unrelated, and so differ too little by this factor.
                related = max(np.trace(meat) / max(np.square(each).sum(), 1e-300), 1)
                apart = (summed[:, q] - summed[:, q].mean(axis=0)) * np.sqrt(related)
                meat = meat + self._of_units(apart) * self._between
            meats.append(meat)
        return np.array(meats)

    def _of_units(self, units: Floats) -> Floats:
        """Σ u uᵀ. A long u would magnify one person's part in it, so it gets noise of its own."""
        if self._local is None:
            return units.T @ units
        size = np.sqrt(self._query.bound)
        spreads = size * np.clip(np.linalg.norm(units, axis=1, keepdims=True) / size - 1, 0, 1) / 2
        noise = self._local(spreads + 0 * units)
        # The product of two noisy copies is unbiased.
        return symmetric((units + noise).T @ (units + self._local(spreads + 0 * units)))

    @staticmethod
    def _summed(codes: Ints) -> Any:
        return csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))


def _deviation(values: Floats) -> Floats:
    """Each row's median absolute one."""
    return np.asarray(np.median(np.abs(values - np.median(values, axis=1)[:, None]), axis=1))
