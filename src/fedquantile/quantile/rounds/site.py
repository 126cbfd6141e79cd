"""A site's step of pooled quantile regression. The request is untrusted: the policy decides."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy.sparse import csr_array

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.messages.moments import moments_of
from fedquantile.disclosure.messages.sums import (
    MAX_MATRIX_CELLS,
    Query,
    RoundAnswer,
    RoundRequest,
    SummaryMark,
    Sums,
)
from fedquantile.disclosure.policy import parameter_budget, require_opt_in
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.disclosure.site import Site, Steps
from fedquantile.errors import InputError, PolicyError, SummaryError, quoted
from fedquantile.quantile.ensemble.site_fit import few_imputed
from fedquantile.quantile.rounds.blur import MATRIX_BLUR, blurred
from fedquantile.quantile.rounds.windows import Jitter, RoundResiduals, Window
from fedquantile.study.names import column_key
from fedquantile.tables.design import Design

_MOST_PEOPLE_SHARE = 0.9  # no window can count on more of a site's effective people


def site_answer(models: Mapping[str, ScreenedRows], request: RoundRequest) -> RoundAnswer:
    """The site's answer to all that a request asks of it, from each model's own rows."""
    data = next(iter(models.values()))
    site, study = data.site, data.study.fingerprint if data.study else None
    if request.study != study:
        raise SummaryError(
            "The request is for another study, or another version of it. Use the study file "
            "with which the coordinator combined."
        )
    queries = request.queries_to(site)
    if not queries:
        raise SummaryError(
            f"The request asks nothing of site {site!r}, only of {quoted(request.sites)}. If the "
            "name is that of the site's summary, there is nothing to send."
        )
    if unknown := [name for name in queries if name not in models]:
        raise SummaryError(f"The request is for the model {quoted(unknown)}, which the site lacks.")
    sums = {name: site_sums(models[name], query) for name, query in queries.items()}
    return RoundAnswer(site=site, study=study, number=request.number, models=sums)


def site_sums(data: ScreenedRows, query: Query) -> Sums:
    """The site's sums at the requested slopes.

    Whatever is asked, a smoothed sum is of blurred rows and stands for at least `min_leaf` people,
    and a matrix for twice as many as it has terms.
    """
    if data.event is not None:
        raise PolicyError(f"Site {data.site!r} has censored times, for which there are no rounds.")
    if not query.smoothed:
        require_opt_in(data.policy, "allow_unsmoothed_rounds", data.site, "unsmoothed gradients")
    mark = _require_summarized(data, query.sites[data.site])
    rows = _QueriedRows(data, query, mark.fewest)
    fits = [rows.fit(q) for q in range(len(query.quantiles))]
    near = [_moments(rows.for_matrices, fit.wide.kernel) for fit in fits]
    near_mean = np.array([mean for mean, _ in near])
    signs, weights = np.array([fit.signs for fit in fits]), rows.residuals.weights
    scores, imputed = (
        rows.score_covariance(signs, near_mean),
        rows.scores_by_completion(signs, near_mean),
    )
    sign_covariance = (signs * weights) @ signs.T / weights.sum()
    if imputed is not None and few_imputed(data):
        # The completions' differences would be those few rows, so one ratio stands for them.
        spread = np.append(1, rows.centred.var(axis=0))
        usual = rows.unit**2 * len(data) * np.outer(sign_covariance.diagonal(), spread)
        between = (1 + 1 / len(imputed)) * imputed.var(axis=0, ddof=1)
        factor, imputed = 1 + np.mean(between[usual > 0] / usual[usual > 0]), None
        scores, sign_covariance = (
            None if scores is None else factor * scores,
            factor * sign_covariance,
        )
    return Sums(
        query=replace(query, sites={data.site: mark}),
        people=data.n_people,
        weight=rows.unit * len(data),
        loss=rows.unit * np.transpose([fit.loss for fit in fits]),
        gradient=rows.unit * np.stack([fit.gradient for fit in fits], axis=1),
        intercepts=np.transpose([fit.intercepts for fit in fits]) - query.points @ rows.mean,
        density=rows.unit * np.array([fit.density for fit in fits]),
        mean=rows.mean,
        covariance=_moments(rows.centred[: len(data)], weights[: len(data)])[1],
        near_mean=rows.mean + near_mean,
        near_covariance=np.array([covariance for _, covariance in near]) / (1 + MATRIX_BLUR**2),
        near_people=min(int(fit.wide.people) for fit in fits),
        sign_covariance=sign_covariance,
        scores=scores,
        imputed=imputed,
    )


class _AtPoint(NamedTuple):
    intercept: float
    signs: Floats  # each row's ψ; their weighted sum is zero
    losses: Floats


class _Sweep(NamedTuple):
    """One quantile's sums at each point, and its windows at the last."""

    loss: Floats
    gradient: Floats
    intercepts: Floats  # at the columns' means
    signs: Floats
    density: float
    wide: Window


class _QueriedRows:
    """The site's rows for one query. With empty cells, each completion is a share of each row."""

    def __init__(self, data: ScreenedRows, query: Query, fewest: int) -> None:
        self._data, self._query, self._fewest = data, query, fewest
        designs = _designs(data, query)
        self._copies = copies = len(designs)
        self.unit = float(data.weights.mean())
        weights = data.weights / self.unit
        weights = np.tile(weights, copies) / copies
        # About the first row, so that a constant column's sums are exactly zero.
        shifted = np.vstack(designs) - designs[0][0]
        # The moments are the summary's: those of other completions could be subtracted from them.
        own = slice(len(data))
        offset = weights[own] @ shifted[own] / weights[own].sum()
        self.mean, self.centred = designs[0][0] + offset, shifted - offset
        self._parameters = 1 + int(shifted.any(axis=0).sum())
        noise = blurred(data, designs[0] - self.mean)
        self.for_matrices = self.centred + np.tile(noise.for_matrices, (copies, 1))
        self._y, self._for_gradient = np.tile(data.y, copies), self.centred
        if query.smoothed:
            self._y = np.tile(noise.y, copies)
            self._for_gradient = self.centred + np.tile(noise.for_gradient, (copies, 1))
        self._units: Ints = np.tile(data.people, copies)
        jitter = Jitter(noise.width, step=0.0 if (data.y % 1).any() else 1.0)
        self.residuals = RoundResiduals(
            weights, None if len(weights) == data.n_people else self._units, jitter
        )
        self._people = self.residuals.people(weights)
        self._require_people()

    def fit(self, q: int) -> _Sweep:
        query, weights = self._query, self.residuals.weights
        tau = float(query.quantiles[q])
        at_points = self._y - query.points[:, q] @ self.centred.T
        if query.smoothed:
            windows = [self._window(r, tau, self._fewest) for r in at_points]
            # One jitter for all points, or their losses could not be compared.
            jitter = max(window.jitter for window in windows)
            each = zip(at_points, windows, strict=True)
            found = [self._smoothed(r, tau, jitter, window.centre) for r, window in each]
        else:
            found = [_unsmoothed(r, weights, tau) for r in at_points]
        count = max(self._fewest, query.window[q] * self._people)
        wide = narrow = self._window(at_points[-1], tau, count)
        if narrow.people < 2 * self._parameters:
            wide = self._window(at_points[-1], tau, 2 * self._parameters)
        return _Sweep(
            # Row by row, so that a far outcome cancels and does not show.
            loss=np.array([weights @ (one.losses - found[0].losses) for one in found]),
            gradient=np.array([one.signs * weights for one in found]) @ self._for_gradient,
            intercepts=np.array([one.intercept for one in found]),
            signs=found[-1].signs,
            # Less the one and a half people's worth that fitting the centre and the width use up.
            density=float(narrow.kernel.sum() * max(1 - 1.5 / narrow.people, 0.1)),
            wide=wide,
        )

    def score_covariance(self, signs: Floats, near_mean: Floats) -> Floats | None:
        """From each person's summed scores. None if the rows are independent and weigh the same."""
        data = self._data
        if data.n_people == len(data) and np.ptp(self.residuals.weights) == 0:
            return None
        if (near_mean.size + len(near_mean)) ** 2 > MAX_MATRIX_CELLS:
            raise InputError(
                "With weights or an id, rounds take at most 2,000 coefficients over all quantiles. "
                "Use fewer quantiles or columns."
            )
        # Each completion apart, since what lies between them is counted on its own.
        people = self._units + data.n_people * np.arange(self._copies).repeat(len(data))
        scores = self._summed(people, self.for_matrices, signs, near_mean).reshape(
            -1, near_mean.size + len(near_mean)
        )
        covariance: Floats = (
            scores.T @ scores * (data.n_people / (data.n_people - 1) / self._copies)
        )
        return covariance

    def scores_by_completion(self, signs: Floats, near_mean: Floats) -> Floats | None:
        if self._copies == 1:
            return None
        completions = np.arange(self._copies).repeat(len(self._data))
        return self._summed(completions, self._for_gradient, signs, near_mean)

    def _summed(self, codes: Ints, X: Floats, signs: Floats, near_mean: Floats) -> Floats:
        """(codes, quantiles, 1 + terms): Σ w ψ (1, x − near_mean) over the rows of each code."""
        weights, rows = self.unit * self._copies * self.residuals.weights, np.arange(len(codes))
        each = [
            csr_array((weights * row, (codes, rows))) @ np.column_stack([np.ones(len(X)), X - mean])
            for row, mean in zip(signs, near_mean, strict=True)
        ]
        return np.stack(each, axis=1)

    def _smoothed(self, r: Floats, tau: float, jitter: Jitter, start: float) -> _AtPoint:
        centre = self.residuals.centre(r, tau, jitter, start)
        below, weights = jitter.below(r - centre), self.residuals.weights
        # Smoothing pushes a quantile outwards. A window of twice the variance shows by how much.
        wider = self.residuals.centre(r, tau, jitter._replace(width=2**0.5 * jitter.width), centre)
        signs = weights @ below / weights.sum() - below
        return _AtPoint(2 * centre - wider, signs, jitter.loss(r - centre, tau))

    def _window(self, r: Floats, tau: float, count: float) -> Window:
        count = min(count, _MOST_PEOPLE_SHARE * self._people)
        if window := self.residuals.window(r, tau, count, self._data.policy.min_cell):
            return window
        raise self._too_concentrated()

    def _require_people(self) -> None:
        data = self._data
        if self._parameters > parameter_budget(data.policy, data.n_people):
            raise PolicyError(
                f"Site {data.site!r} has {data.n_people} people, too few for {self._parameters} "
                "coefficients (max_parameters_per_row). Leave out columns, or join it to another."
            )
        if _MOST_PEOPLE_SHARE * self._people < self._fewest:
            raise self._too_concentrated()

    def _too_concentrated(self) -> PolicyError:
        return PolicyError(
            f"At site {self._data.site!r} the sums would stand for too few people (min_leaf, "
            "min_cell). Add rows, trim the sampling weights, or ask for a less extreme quantile."
        )


def _require_summarized(data: ScreenedRows, asked: SummaryMark) -> SummaryMark:
    """Sums of other rows would be wrong, and beside the summary they would reveal the change."""
    own = SummaryMark.of(len(data), moments_of(data), data.policy)
    if own.fewest < asked.fewest:
        raise PolicyError(
            f"Site {data.site!r} summarized under a stricter policy. Give the same --policy."
        )
    if not own.same_rows(asked):
        raise InputError(
            f"The rows of site {data.site!r} are not those of its summary, for which the request "
            "was made. Answer from the same table under the same --policy, or summarize again and "
            "have a new request made."
        )
    return replace(asked, fewest=own.fewest)


def _designs(data: ScreenedRows, query: Query) -> list[Floats]:
    """The query's terms in each completion of the site's rows."""
    if data.classes:
        raise PolicyError(f"Site {data.site!r} has classes, which have no quantiles.")
    # With its type changed, a numeric column could be made to single out a row.
    held = {column_key(column.name): column.type for column in data.table.columns}
    if lacking := [c.name for c in query.columns if held.get(column_key(c.name)) != c.type]:
        raise PolicyError(f"Site {data.site!r} does not hold, or withholds, {quoted(lacking)}.")
    tables = (data.table, *data.completions)
    designs = [Design(query.columns, reference=True).encode(table) for table in tables]
    if np.isnan(designs[0]).any():
        raise PolicyError(f"Site {data.site!r} has levels that the request does not list.")
    return designs


def _unsmoothed(r: Floats, weights: Floats, tau: float) -> _AtPoint:
    """At the middle of the optimal intercepts, the rows on it sharing what makes Σ w ψ zero."""
    distinct, rank = np.unique(r, return_inverse=True)
    mass = np.bincount(rank, weights) / weights.sum()
    running = mass.cumsum()
    centre = float(distinct[running[:-1].searchsorted([tau - 1e-10, tau + 1e-10])].mean())
    below = ((tau - running + mass) / mass).clip(0, 1)
    return _AtPoint(centre, tau - below[rank], (r - centre) * (tau - (r < centre)))


def _moments(X: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """The weighted mean, and the covariance without its bias."""
    shares = weights / weights.sum()
    mean = shares @ X
    centred = (X - mean) * np.sqrt(shares)[:, None]
    return mean, centred.T @ centred / max(1 - shares.dot(shares), 0.1)


def sums_steps(door: Site) -> Steps:
    """How a door answers a request for sums."""

    def step(data: ScreenedRows, request: RoundRequest) -> RoundAnswer:
        if not door.models.rows:
            raise PolicyError(f"Site {data.site!r} can fit none of the models, so answers nothing.")
        levels = {name: query.levels for name, query in request.queries_to(data.site).items()}
        models = door.models.rows.items()
        return site_answer({name: one.coded(levels.get(name, ())) for name, one in models}, request)

    return {RoundRequest: step}
