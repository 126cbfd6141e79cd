"""A site's own fit of each model of the plan, for its summary."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtr, ndtri

from fedquantile.arrays import Bools, Floats
from fedquantile.disclosure.describing import grid_of_times, outcome_scale, outcome_step
from fedquantile.disclosure.messages.fits import FitPart, ModelPart, with_references
from fedquantile.disclosure.planned import ReleasedTerms
from fedquantile.disclosure.policy import parameter_budget
from fedquantile.disclosure.rules import count_people
from fedquantile.disclosure.screen import ScreenedRows, gaps_by_row
from fedquantile.disclosure.site import Site
from fedquantile.errors import DataWarning, PolicyError, SolverError
from fedquantile.linear import (
    COLLINEAR,
    correlation,
    independent_terms,
    packed,
    power,
    scatter,
    whitened,
)
from fedquantile.notes import warn
from fedquantile.quantile.censored.path import angle_of, last_quantile
from fedquantile.quantile.density import normal_density, quantile_step
from fedquantile.quantile.losses import (
    STEP_WIDTH,
    CheckLoss,
    Curvature,
    LogisticLoss,
    Loss,
    SquaredLoss,
    censored_loss,
    minimised,
    path_to,
    relative_width,
    relative_window,
    smoothed_loss,
    steadied,
)
from fedquantile.quantile.solver.exact import solve
from fedquantile.study.plan import Model
from fedquantile.tables.design import Design
from fedquantile.tables.events import kaplan_meier
from fedquantile.tables.models import LacksColumn
from fedquantile.tables.time_grid import NO_GRID, untied

_FEWEST_NEAR = 0.1  # rows in the kernel
_FEWEST_STEPS = 8
_FEWEST_BEYOND = 1.0  # people beyond a quantile, or the fit would be the most extreme one's outcome
_MOST_TERMS_IN_ALL = 2.0  # over all sets of rows, in budgets of one model


class _Planes(NamedTuple):
    """Fits on terms with unit moments, and what their errors are made from."""

    quantiles: Floats
    planes: Floats
    losses: Sequence[Loss]
    scales: Floats  # of the errors near each plane
    spread: float  # of all the errors
    relative: Floats  # each row's scale of error
    exact: Floats | None = None  # the unsmoothed fits
    reach: float = 1.0


def coefficient_parts(site: Site) -> dict[str, Any]:
    """The parts of a summary that serve the coefficients."""
    parts, outcomes, reasons, spent = {}, {}, {}, defaultdict[bytes, set[str]](set)
    times = NO_GRID if site.data.too_few else grid_of_times(site.data)
    for model in site.plan:
        data = site.models[model.name]
        if isinstance(data, LacksColumn):
            reasons[model.name] = str(data)
        elif why := site.data.too_few or data.too_few:
            reasons[model.name] = f"Its summary has no fit, because {why}."
        else:
            if scale := outcome_scale(data, NO_GRID if data.event is None else times):
                outcomes[model.name] = scale
            if data.event is not None:
                data = replace(data, y=untied(data.y, data.event, model.formula.outcome, times))
            try:
                parts[model.name] = _model_part(data, model, spent, site.data.n_people)
            except (PolicyError, SolverError) as error:
                reasons[model.name] = f"Its summary has no fit, because {error}."
    if not (site.rehearsal or site.data.too_few):
        for name, reason in reasons.items():
            text = f"Site {site.name!r}, model {name!r}: {reason}"
            warn(DataWarning, text, site=site.name, topic=f"{name} {reason}")
    return {"models": parts, "outcomes": outcomes, "models_left_out": reasons}


def _model_part(
    data: ScreenedRows, model: Model, spent: dict[bytes, set[str]], people: int
) -> ModelPart:
    """One model's fit, or a `PolicyError` with the reason, which has no figure of the rows.

    `spent` has the terms that the site's `people` have given so far, for each set of rows.
    """
    seen = data.event
    if model.family == "logistic":
        seen = data.y == (data.y.mean() < 0.5)
    informative = data.n_people if seen is None else count_people(seen, data.groups)
    if informative < data.policy.min_cell:
        raise PolicyError("too few people have the event (min_cell)")
    if data.n_people * min(min(q, 1 - q) for q in model.quantiles) < _FEWEST_BEYOND - 1e-9:
        raise PolicyError("no one is expected beyond the most extreme quantile")
    terms = ReleasedTerms(data, model.formula, parameter_budget(data.policy, informative))
    if terms.hidden == len(terms.order):
        raise PolicyError(
            "no slope rests on enough people (min_cell)" if terms.adjusted else "no column varies"
        )
    own = spent[data.noise.secret] | {*Design(terms.released.term_columns, reference=True).terms}
    others = sum(len(names) for rows, names in spent.items() if rows != data.noise.secret)
    in_all = _MOST_TERMS_IN_ALL * parameter_budget(data.policy, people)
    if len(own) > parameter_budget(data.policy, data.n_people) or len(own) + others > in_all:
        raise PolicyError(
            "the models together have too many terms for its rows (max_parameters_per_row)"
        )
    part = _SiteFit(data, model, terms).part()
    spent[data.noise.secret] = own
    return part


class _SiteFit:
    """Everything is computed under the secret weights, and each matrix from secret mixtures."""

    def __init__(self, data: ScreenedRows, model: Model, terms: ReleasedTerms) -> None:
        self._data, self._model, self._terms = data, model, terms
        self._censored = data.event is not None and not data.event.all()
        weights, order = terms.weights * data.secret, terms.order
        if self._censored and terms.unusual.any():
            # A level with hardly an event has no finite quantile, and tells nothing of the others.
            usual = ~terms.unusual
            weights = weights * usual
            covariance = scatter(terms.matrix[usual][:, order], weights[usual])
            order = order[independent_terms(correlation(covariance))]
        self._order, self._shares = order, weights / weights.sum()
        self._white, self._root = whitened(terms.matrix[:, order], self._shares)
        self._mean = self._shares @ terms.matrix
        self._shown = np.flatnonzero(np.isin(order, terms.order[terms.hidden :]))
        self._rows = 1 / np.square(self._shares).sum()
        self._people = csr_array((np.ones(len(data)), (data.people, np.arange(len(data)))))
        if not len(self._shown) or self._rows < len(self._root) + 2:
            raise PolicyError("its rows are too few for standard errors")

    def part(self) -> ModelPart:
        data, model, terms, noise = self._data, self._model, self._terms, self._data.noise
        fits = self._censored_planes() if self._censored else self._planes()
        covariances, sparsity, near = self._covariances(fits)
        planes, exact = fits.planes, None if noise.size or data.completions else fits.exact
        if exact is not None:
            planes = exact
        elif data.completions:
            planes, added = self._over_completions(fits)
            covariances = covariances + added
        roots = power(covariances, 0.5)
        planes = planes + (roots @ noise.blur(planes.shape, "planes")[..., None])[..., 0]
        mixtures = noise.mixtures(data.n_people, len(self._shown) + 1)
        worth = round(1 / (1 / mixtures + 1 / self._independent_rows()), 1)
        centre, covariance = self._moments(mixtures)
        # From planes on the white terms to the fit at the centre and the released slopes.
        to_slopes = np.linalg.inv(self._root).T
        at_centre = np.append(1, (centre - self._mean)[self._order]) @ to_slopes
        release = np.vstack([at_centre, to_slopes[1 + self._shown]])
        mean, covariance, places = with_references(
            terms.released.term_columns, centre[terms.places], covariance
        )
        kept = np.isin(fits.quantiles, model.quantiles) | (not self._censored)
        planes, roots = planes[kept] @ release.T, release @ roots[kept]
        fit = FitPart(
            asked=tuple(model.quantiles),
            quantiles=fits.quantiles[kept],
            terms=places[np.searchsorted(terms.places, self._order[self._shown])],
            at_mean=planes[:, 0],
            slopes=planes[:, 1:],
            errors=packed(roots @ roots.transpose(0, 2, 1)),
            sparsity=sparsity[kept],
            sparsity_rows=np.rint(near[kept]).clip(1),
            spread=float(f"{fits.spread:.3g}"),
            errors_rows=worth,
            smoothed=exact is None,
            tied=exact is not None and self._lies_on_ties(exact, fits.spread),
            weighted=data.weighted,
            clusters=None if data.n_people == len(data) else data.released_counts.units,
            reach=fits.reach,
        )
        return ModelPart(
            formula=model.text,
            rows=data.released_counts,
            columns=terms.columns,
            terms=terms.released.term_columns,
            adjusted=terms.adjusted,
            mean=mean,
            covariance=packed(covariance),
            covariance_rows=max(worth, 1),
            fit=fit,
        )

    def _lies_on_ties(self, planes: Floats, spread: float) -> bool:
        """Whether some plane passes through far more rows than it has released coefficients."""
        y, size = self._data.y, len(self._shown) + 1
        on_plane = (np.abs(y - planes @ self._white.T) < 1e-9 * spread).sum(axis=1)
        return bool((on_plane > size + max(size, 0.02 * len(y))).any())

    def _planes(self) -> _Planes:
        y, white, shares, size = self._data.y, self._white, self._shares, len(self._root)
        even, half = np.ones(len(y)), np.array([0.5])
        if self._model.family != "quantile":
            spread = float(np.sqrt(scatter(y[:, None], shares)[0, 0]))
            loss: Loss = SquaredLoss(spread) if self._model.family == "linear" else LogisticLoss()
            plane = minimised(loss, white, y, shares, np.zeros(size))
            if plane is None or (
                self._model.family == "logistic" and np.abs(white @ plane).max() > 15
            ):
                raise PolicyError("some columns separate the classes")
            return _Planes(half, plane[None], [loss], np.array([spread]), spread, even)
        # The median restores what missing columns take from the other quantiles.
        asked = self._model.quantiles
        quantiles = np.array([*asked] if min(asked) <= 0.5 <= max(asked) else [*asked, 0.5])
        try:
            solution = solve(white[:, 1:], y, quantiles, weights=shares)
        except SolverError:
            raise SolverError("its columns are nearly collinear, or have extreme values") from None
        exact = np.column_stack([solution.intercept, solution.coef])
        errors, step = y - exact @ white.T, STEP_WIDTH * outcome_step(y)
        # The rows that define a fit lie on it, and say nothing of the errors.
        off = np.abs(errors).argsort(axis=1)[:, size:]
        middle = np.abs(quantiles - 0.5).argmin()
        relative, spread = _scale_of_errors(white[off[middle]], errors[middle, off[middle]], white)
        spread = max(spread, 1e-9 * float(np.abs(y - np.median(y)).mean()))
        planes, losses, scales = [], [], []
        for tau, start, own, at in zip(quantiles, exact, errors / relative, off, strict=True):
            reach = min(quantile_step(self._rows, tau), tau, 1 - tau) * 0.999
            ends = np.array([tau - reach, tau + reach])
            local = (
                np.diff(np.quantile(own[at], ends))[0] / (2 * reach) * normal_density(ndtri(tau))
            )
            # The scale near the quantile suits a skewed law, and the overall one is steadier.
            scales.append(np.sqrt(np.clip(local, 0.1 * spread, 10 * spread) * spread))
            width = np.hypot(relative_width(self._rows, size) * scales[-1] * relative, step)
            losses.append(smoothed_loss(tau, width, np.hypot(scales[-1] * relative, step)))
            if (plane := minimised(losses[-1], white, y, shares, start)) is None:
                raise SolverError("its columns are nearly collinear, or have extreme values")
            planes.append(plane)
        return _Planes(
            quantiles, np.array(planes), losses, np.array(scales), spread, relative, exact
        )

    def _censored_planes(self) -> _Planes:
        """Along the path, as far as the follow-up reaches."""
        data, white, shares, asked = self._data, self._white, self._shares, self._model.quantiles
        assert data.event is not None
        y, event, used = data.y, data.event, shares > 0
        spread = float(np.sqrt(scatter(y[event & used, None], shares[event & used])[0, 0])) or 1.0
        # One standard error short of the end, which some samples would pass by luck alone.
        last = angle_of(last_quantile(y[used], event[used], shares[used]))
        end = np.sin(max(last - self._rows**-0.5, 0)) ** 2
        path, planes, losses = path_to(asked, _FEWEST_STEPS, self._rows), [], []
        scales = _scales_along(path, y[used], event[used], shares[used], spread)
        step = STEP_WIDTH * outcome_step(y[event])
        widths = np.hypot(relative_width(self._rows, len(self._root)) * scales, step)
        plane: Floats | None = np.eye(len(self._root))[0] * y[event].min()
        residuals = np.tile(y - y[event].min(), (len(path), 1))
        for k in np.flatnonzero(path <= end):
            # The first plane's loss depends on where that plane lies.
            for _ in range(1 if k else 3):
                base, gain, _ = censored_loss(
                    path[: k + 1], residuals[: k + 1], event, widths[: k + 1, None], scales[0]
                )
                loss = CheckLoss(base[k], gain[k], widths[k])
                if plane is None or (plane := minimised(loss, white, y, shares, plane)) is None:
                    break
                residuals[k] = y - white @ plane
            if plane is None:
                break
            # With no event on or above it in some direction, a plane could rise there at no cost.
            beyond = white.T * (shares * event * ndtr(residuals[k] / widths[k])) @ white
            if np.linalg.eigvalsh(beyond)[0] * self._rows < 0.1:
                break
            planes.append(plane)
            losses.append(loss)
        reached = path[: len(planes)]
        if not np.isin(asked, reached).any():
            raise PolicyError("its follow-up reaches no quantile")
        reach = reached[-1] if len(reached) < len(path) else max(np.floor(20 * end) / 20, path[-1])
        scales, even = scales[: len(planes)], np.ones(len(y))
        return _Planes(reached, np.array(planes), losses, scales, spread, even, reach=float(reach))

    def _covariances(self, fits: _Planes) -> tuple[Floats, Floats, Floats]:
        """Each plane's sandwich, its sparsity, and the rows behind that."""
        data, white, shares, size = self._data, self._white, self._shares, len(self._root)
        events = np.ones(len(data), bool) if data.event is None else data.event
        even = white.T * (shares / fits.relative) @ white
        root, half = power(even, 0.5), power(even, -0.5)
        own, censored, scores, densities, near = [], [], [], [], []
        for plane, loss, scale in zip(fits.planes, fits.losses, fits.scales, strict=True):
            score, kernel = loss.at(data.y, white @ plane)
            kernel = shares * kernel * loss.height
            matrix = white.T * kernel @ white
            bread = np.linalg.inv(matrix + 1e-9 * kernel.sum() * np.eye(size))
            reach = (white @ bread * white).sum(axis=1)
            # A row draws the plane towards itself, so its kernel counts as it would without that.
            others = np.maximum(1 - kernel * reach, 1e-12)
            held_out = white @ plane - shares * score * reach / others
            kernel = kernel * others * events
            # A plane in a gap between rows would have no density, and an error without bound.
            densities.append(max(kernel.sum(), _FEWEST_NEAR * np.mean(loss.height) / self._rows))
            near.append(kernel.sum() ** 2 / np.square(kernel).sum() * (1 - size / len(data)))
            wide = np.zeros(len(data))
            if isinstance(loss, CheckLoss):
                window = np.maximum(loss.width, relative_window(self._rows) * scale * fits.relative)
                loss = CheckLoss(0, 1, window)
                wide = shares * loss.at(data.y, held_out)[1] * loss.height + 1e-100
                shape = wide * events / (wide * events).sum()
                noise = np.square(shape) @ np.square(np.square(white @ half).sum(axis=1))
                matrix = root @ steadied(half @ (white.T * shape @ white) @ half, noise) @ root
            own.append(matrix * densities[-1] / matrix[0, 0])
            censored.append(white.T * (wide * ~events) @ white)
            scores.append(self._people @ (white * (shares * score)[:, None]))
        mixtures = data.noise.mixtures(data.n_people, len(self._shown) + 1)
        # The fit absorbs some of each person's summed score.
        of_rows, of_people = 1 - size / len(data), 1 - size / data.n_people
        absorbed = of_rows / np.sqrt(of_people / of_rows)
        meats = data.noise.mixed(np.array(scores), mixtures, "scores") * absorbed
        if fits.exact is not None and not data.noise.size:
            smoothed = [
                shares @ np.square(loss.at(data.y, white @ plane)[0])
                for loss, plane in zip(fits.losses, fits.planes, strict=True)
            ]
            # The scores of an unsmoothed fit vary more than these smoothed ones.
            unsmoothed = fits.quantiles * (1 - fits.quantiles) * (1 - size / len(data) / 2)
            meats *= np.maximum(unsmoothed / smoothed, 1)[:, None, None]
        curvature = Curvature(
            np.array(own), fits.quantiles, np.array(censored) if self._censored else None
        )
        sparsity = np.array([float(f"{1 / one:.3g}") for one in densities])
        return curvature.sandwich(meats), sparsity, np.array(near)

    def _over_completions(self, fits: _Planes) -> tuple[Floats, Floats]:
        """Rubin's rules: the mean of the imputations' planes, and the covariance that they add."""
        data, to_white = self._data, np.linalg.inv(self._root).T
        planes = np.empty((len(data.completions), *fits.planes.shape))
        for table, found in zip(data.completions, planes, strict=True):
            terms = (self._terms.encode(table) - self._mean)[:, self._order]
            white = np.column_stack([np.ones(len(data)), terms]) @ to_white
            for q, (loss, start) in enumerate(zip(fits.losses, fits.planes, strict=True)):
                plane = minimised(loss, white, data.y, self._shares, start)
                found[q] = start if plane is None else plane
        apart = (planes - planes.mean(axis=0)).transpose(1, 0, 2)
        added = apart.transpose(0, 2, 1) @ apart * data.between_imputations
        if count_people(gaps_by_row(data.observed) > 0, data.groups) < 2 * data.policy.min_cell:
            # That would be spanned by the few rows that differ, so only its size counts.
            traces = np.trace(added, axis1=1, axis2=2)
            added = traces[:, None, None] * np.eye(len(to_white)) / len(to_white)
        return planes.mean(axis=0), added

    def _moments(self, mixtures: float) -> tuple[Floats, Floats]:
        """The terms' centre, and the released ones' covariance given the others."""
        terms, noise, shares = self._terms, self._data.noise, self._shares
        white = self._white[:, 1 + self._shown]
        loadings = (terms.matrix - self._mean)[:, terms.places].T * shares @ white
        # A term that follows from the hidden ones has nothing left but rounding.
        whole = scatter(terms.matrix[shares > 0][:, terms.places], shares[shares > 0]).diagonal()
        varies = (np.square(loadings).sum(axis=1) > COLLINEAR * whole) & (whole > 0)
        loadings *= (terms.shown & varies)[:, None]
        centre, blur = terms.centre(shares), noise.blur((len(self._shown),), "centre")
        centre[terms.places] += loadings @ blur / np.sqrt(self._rows)
        moments = noise.mixed(white * np.sqrt(shares)[:, None], mixtures, "terms")
        return centre, loadings @ moments @ loadings.T

    def _independent_rows(self) -> float:
        """What the rows are worth for a covariance: Kish's count, less if a person's repeat."""
        if self._data.n_people == len(self._data):
            return float(self._rows)
        totals = self._people @ (self._white * self._shares[:, None])
        effects = np.linalg.eigvalsh(self._rows * totals[:, 1:].T @ totals[:, 1:])
        others = max(self._rows * np.square(totals[:, 0]).sum() - 1, 1e-9)
        alike = np.clip((effects.max(initial=1) - 1) / others, 0, 1)
        return max(float(self._rows / (1 + others * alike**2)), 1.0)


def _scales_along(path: Floats, y: Floats, event: Bools, shares: Floats, spread: float) -> Floats:
    """The times' scale near each quantile, since skewed ones crowd at the start.

    It is drawn to their `spread`, as far as few events lie near.
    """
    times, surviving = kaplan_meier(y, event, shares)
    ends = np.array([path / 2, (path + np.minimum(2 * path, 1)) / 2])
    local = np.diff(np.interp(ends, 1 - surviving, times), axis=0) / np.diff(ndtri(ends), axis=0)
    near = len(y) * path
    return np.asarray(spread * np.clip(local[0] / spread, 0.01, 1) ** (near / (near + 10)))


def _scale_of_errors(white: Floats, errors: Floats, every: Floats) -> tuple[Floats, float]:
    """The relative scale of `every` row's error, by a log-linear model; and the usual one."""
    sizes = np.abs(errors)
    if not (usual := np.median(sizes[sizes > 1e-9 * sizes.max()]) if sizes.any() else 0.0):
        return np.ones(len(every)), 0.0
    logs = np.log(np.minimum(sizes, 20 * usual) + 0.2 * usual)
    slopes = (logs - logs.mean()) @ white[:, 1:] / len(logs)
    slopes *= max(1 - (len(slopes) + 2) * logs.var() / len(logs) / max(slopes @ slopes, 1e-300), 0)
    relative = sizes / np.exp(np.clip(white[:, 1:] @ slopes, -2, 2))
    spread = 1.25 * float(np.minimum(relative, 5 * usual).mean())
    return np.exp(np.clip(every[:, 1:] @ slopes, -2, 2)), spread
