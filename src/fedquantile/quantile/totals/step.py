"""One step of Newton's method from a set of totals, with the sandwich at its end."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from fedquantile.arrays import Bools, Floats
from fedquantile.disclosure.messages.totals import Query
from fedquantile.linear import power, symmetric
from fedquantile.quantile.density import normal_density
from fedquantile.quantile.losses import (
    Curvature,
    lost_to_intercepts,
    steadied,
)
from fedquantile.quantile.totals.basis import WhiteBasis
from fedquantile.quantile.totals.start import Approximation
from fedquantile.quantile.totals.sums import PENALTY, SumsKind

_SMALL_GROUP = 0.03  # of the people, whom a free step moves by the errors' scale
_SHORT = 0.25  # of the longest step for a rare level, and so about half of the errors' scale
_USUAL = 0.7  # of the mean curvature: any more is not in doubt
_LEAST_FOLLOWED = 0.2  # share of the people, in any direction
_SCALE_ERROR = 0.3  # of the errors' scale as the exchange before gave it
_FLATTENED = 1.5  # the kernel and those same intercepts hide so much of a tail's length
_LONGEST_TAIL = 4.0  # in the median's scales: any more is from a heap of zeros at the median
_FLAT = 0.3, 0.1  # of the mean curvature: for a logistic model, and for censored times


class Sampling(NamedTuple):
    """How the rows were drawn."""

    sites: int
    uneven: float  # the rows, over what they are worth given their weights and people
    surveyed: bool
    weighted: bool


class NewtonStep:
    """`planes` are each quantile's new fit at the mean, and its free slopes.

    `distance` is the step in standard errors, and `moved` in the outcome's units. A plane that is
    `far` from the rows has neither a whole step nor a true error.
    """

    scales: Floats  # of the errors near each plane
    _alone: Floats  # how far each quantile's curvature rests on its own sums
    _level: Floats  # the mean over directions of the curvature's kernel sums

    def __init__(
        self,
        query: Query,
        sums: Mapping[str, Floats],
        noise: Mapping[str, Any],
        kind: SumsKind,
        basis: WhiteBasis,
        sampling: Sampling,
        most_scale: Floats,
        damping: float,
        of_levels: Floats,
        *,
        first: bool,
    ) -> None:
        self.query, self.sums, self.noise, self.kind = query, sums, noise, kind
        self.basis, self.sampling, self.spread = basis, sampling, query.spread
        followed = basis.matrices(sums["followed"])[0] if kind.censored else None
        self._shape = np.eye(basis.size) if followed is None else _usual_shape(followed)
        curvature, own = self._curvature(most_scale)
        meats, df = self._meats()
        scores = sums["score"] @ basis.to_white * basis.free_rows
        blur = noise["score"][..., None] ** 2 * basis.of_noise
        if first:
            # Its noise is loud, and should not spoil a good start.
            whole = np.maximum(np.square(scores).sum(axis=1), 1e-300)
            scores *= np.maximum(1 - np.einsum("qii->q", blur) / whole, 0)[:, None]
        steps, self.cut = curvature.steps(scores), np.zeros(len(scores), bool)
        secret = Curvature(curvature.own, query.quantiles).sandwich(blur)
        if kind.family == "quantile":
            free = query.scales * np.sqrt(basis.weight * _SMALL_GROUP)
            steps, self.cut = _guarded(steps, own / self._level[:, None, None], free)
        reach: Any = {"quantile": query.scales, "linear": np.inf, "logistic": 2.0}[kind.family]
        steps = self._for_rare_levels(steps, secret, of_levels, np.reshape(reach, (-1, 1)), first)
        length = np.linalg.norm(steps, axis=1) / np.sqrt(basis.weight)
        by_noise = np.sqrt(
            np.abs(np.einsum("qii,i->q", secret, 1.0 * basis.free_rows)) / basis.weight
        )
        self.moved, self.far = np.minimum(length, reach), length > np.maximum(reach, 2 * by_noise)
        self.cut |= self.far
        steps *= (self.moved / np.maximum(length, 1e-300))[:, None]
        self.steps, self.planes = steps * damping, basis.planes(query.planes, steps * damping)
        total, slopes = curvature.sandwich(meats) + secret, slice(int(kind.site_intercepts), None)
        self.distance = np.sqrt(
            np.square(steps[:, slopes]).sum(axis=1)
            / np.einsum("qii->qi", total)[:, slopes].sum(axis=1)
        )
        if followed is not None:
            self.distance = np.maximum(self.distance, _of_the_path(followed, scores, meats + blur))
        widen, doubt = basis.uncertainty(own, noise["curvature"] * self._alone**0.25)
        widen, self.df = basis.to_terms @ widen, 1 / (1 / df + doubt)
        self.covariances = widen @ total @ widen.transpose(0, 2, 1)
        self._secret = self.covariances - basis.to_terms @ (total - secret) @ basis.to_terms.T
        self.marginal_variance = np.zeros(len(steps))  # less that of the sites' mean intercept
        self.marginal = self._own_intercepts() if kind.site_intercepts else self.planes[:, 0]
        if kind.family != "logistic":
            # The slopes' step has taken so much out of the errors.
            taken = np.square(steps[:, 1:]).sum(axis=1) / basis.weight
            self.scales = np.sqrt(np.maximum(self.scales**2 - taken, (0.3 * self.scales) ** 2))
        if kind.site_intercepts and kind.family == "quantile" and 0.5 in query.quantiles:
            self._widen_for_small_sites()

    @property
    def noise_shares(self) -> Floats:
        """Of each coefficient's variance."""
        secret, whole = (np.einsum("qii->qi", one) for one in (self._secret, self.covariances))
        return np.asarray(np.clip(secret / whole, 0, 1).round(9))

    def weak_terms(self, wanted: Bools) -> tuple[int, ...]:
        """Those that separation, or a lack of events, leaves without a value."""
        if not (self.kind.censored or self.kind.family == "logistic"):
            return ()
        most = _FLAT[self.kind.censored] * self._level[wanted]
        return self.basis.weak_terms(self._raw[wanted], self.noise["curvature"], most)

    def widen_by_itself(self) -> None:
        """For a step that may not be the last that is needed."""
        moves = self.steps @ self.basis.to_terms.T
        self.covariances += moves[:, :, None] * moves[:, None]

    def guess(self, *, magnify: bool) -> Approximation:
        """For the next query."""
        basis, whole = self.basis, np.zeros(self.query.planes.shape)
        whole[:, np.append(0, 1 + basis.free)] = self.planes
        off = 0.7 * self.moved * np.minimum(self.moved / np.maximum(self.scales, 1e-300), 1)
        return Approximation(
            basis.mean, basis.metric(magnify), whole, self.marginal, self.scales, off, self.spread
        )

    def _for_rare_levels(
        self, steps: Floats, secret: Floats, of_levels: Floats, reach: Floats, first: bool
    ) -> Floats:
        """The steps within `reach` for a rare level's people, as if they were as common as any.

        A plane that misses them all hardly feels by how much. Those of censored times start flat,
        so there only a short step can be the last. The first step is shrunk by its loud noise too.
        """
        slopes, free = self.basis.to_terms[1:], self.basis.free
        values, axes = np.linalg.eigh(slopes.T @ of_levels[np.ix_(free, free)] @ slopes)
        along, limits = steps @ axes, reach / np.sqrt(np.maximum(values, 1e-300))
        noise = np.sqrt(np.abs(np.einsum("ij,qik,kj->qj", axes, secret, axes)))
        short = np.clip(1.5 * noise, _SHORT * limits, limits) if self.kind.censored else limits
        self.cut |= (np.abs(along) > short).any(axis=1)
        along /= 1 + first * np.square(2 * noise / limits)
        return np.asarray(np.clip(along, -limits, limits) @ axes.T)

    def _steadied(self, matrices: Floats, level: Floats, noise: Floats) -> tuple[Floats, Floats]:
        """Drawn together and to the usual shape; and each one's share in their common shape."""
        root, each, noise = _relative_to(self._shape, self.basis.with_level(matrices, level), noise)
        level = np.maximum(np.einsum("qii->q", each) / len(root), level / 2)
        each, shares = _steadied_together(self.basis.with_level(each, level), level, noise)
        return root @ each @ root, shares

    def _curvature(self, most_scale: Floats) -> tuple[Curvature, Floats]:
        """The loss's; and the steadied kernel sums behind it. It finds the errors' density too."""
        query, basis, kind, noise = self.query, self.basis, self.kind, self.noise["curvature"]
        height = {
            "quantile": 1 / (np.sqrt(2 * np.pi) * query.windows),
            "linear": 1 / query.widths,
            "logistic": np.array([0.25]),
        }[kind.family]
        self._raw, self.scales = basis.matrices(self.sums["curvature"]), query.scales
        level = np.einsum("qii->q", self._raw) / basis.size
        if kind.family == "quantile" and not kind.censored:
            # Under loud noise, the density that the query expected is the better guess.
            expected = normal_density(ndtri(query.quantiles)) / np.hypot(
                query.scales, query.windows
            )
            doubt = np.square(_SCALE_ERROR * np.maximum(expected / height, level))
            blur = np.square(noise * basis.of_noise).sum() / basis.free_rows.sum() ** 2
            level += (expected / height - level) * blur / (blur + doubt)
        self._level = level = np.maximum(level, noise / basis.weight + 1e-9)
        self.near = (
            np.minimum(level * np.sqrt(2), 1) * self.sums["counts"][0] / self.sampling.uneven
        )
        chance = 0.0
        if kind.family == "quantile":
            chance = basis.size * (basis.size + 2) * np.square(level) / self.near
            factor, scales = _at_the_losses_width(query, level * height)
            height, self.scales = height * factor, np.minimum(scales, most_scale)
        own, self._alone = self._steadied(self._raw, level, chance + basis.noise(noise))
        own = self._above_its_noise(own)
        self.density, height = level * height, height[:, None, None]
        censored = None
        if kind.censored:
            censored = power(basis.matrices(self.sums["censored"]), 1) * height
        return Curvature(own * height, query.quantiles, censored), own

    def _above_its_noise(self, own: Floats) -> Floats:
        """A curvature that noise has taken near zero would make the step and its error wild."""
        values, axes = np.linalg.eigh(own)
        spreads = np.einsum("qij,ik,qkj->qj", axes, self.basis.of_noise, axes)
        usual = self._level[:, None] * (self._shape @ axes * axes).sum(axis=1)
        least = np.minimum(2 * self.noise["curvature"] * spreads, _USUAL * usual)
        return np.asarray(axes * np.maximum(values, least)[:, None] @ axes.transpose(0, 2, 1))

    def _meats(self) -> tuple[Floats, Floats]:
        """The scores' covariances, and the degrees of freedom of each coefficient's error."""
        query, basis, sampling, noise = (
            self.query,
            self.basis,
            self.sampling,
            np.ravel(self.noise["meat"]),
        )
        meats, counts = basis.matrices(self.sums["meat"]), self.sums["counts"]
        level = np.maximum(np.einsum("qii->q", meats) / basis.size, noise / basis.weight + 1e-12)
        meats = self._steadied(meats, level, basis.noise(noise))[0]
        # The shape of a few clusters' scores is far from round, and would change their size.
        meats *= (level / (np.einsum("qii->q", meats) / basis.size))[:, None, None]
        if self.kind.family == "linear":
            self.scales = query.widths * np.sqrt(level / sampling.uneven)
        if not query.by_site:
            units = counts[6] if sampling.surveyed else counts[1] - basis.size
            return power(meats, 1), np.full(basis.size, max(np.rint(units), 1.0))
        # The fit absorbs Σ P² of the sites' scores, for each site's share P of the moments. That is
        # 1 / K in every direction if K sites are alike.
        unit = basis.to_white * np.sqrt(query.by_site)
        squares = power(unit.T @ symmetric(self.sums["sites"]) @ unit, 1, 1 / sampling.sites)
        widen = power(np.eye(basis.size) - squares, -0.5, 0.15)
        contrasts = basis.to_terms / np.linalg.norm(basis.to_terms, axis=1, keepdims=True)
        df = 1.6 / np.einsum("ij,jk,ik->i", contrasts, squares, contrasts) - 1
        return widen @ power(meats, 1) @ widen, np.clip(df, 1, sampling.sites - 1)

    def _widen_for_small_sites(self) -> None:
        """By the expected square of the bias that their own intercepts give the slopes."""
        taus, size = self.query.quantiles, self.sums["counts"][1] / self.sampling.sites
        median = np.searchsorted(taus, 0.5)
        tails = _FLATTENED * self.scales / max(self.scales[median], 1e-300)
        lost = lost_to_intercepts(taus, size, np.minimum(tails, _LONGEST_TAIL))
        apart = (self.planes - self.planes[median])[:, 1:]
        squares = apart[:, :, None] * apart[:, None] + self.covariances[:, 1:, 1:]
        self.covariances[:, 1:, 1:] += np.square(lost)[:, None, None] * squares

    def _own_intercepts(self) -> Floats:
        """Put the sites' mean fit into `planes`, and return that of all their people together."""
        query, family, noise = self.query, self.kind.family, self.noise["intercepts"]
        (own, score, kernel), (rows, _, weight) = self.sums["intercepts"], self.sums["counts"][:3]
        taus, carried = query.quantiles, query.planes[:, 1:] @ self.basis.offset
        height, reach = {
            "quantile": (1 / (np.sqrt(2 * np.pi) * 0.35 * query.spread), query.spread),
            "linear": (1 / float(query.widths[0]), np.inf),
            "logistic": (0.25, 2.0),
        }[family]
        curvature = np.maximum(kernel, 3 * noise * (family != "linear") + 1e-9) * height
        marginal: Floats = query.marginal + carried + np.clip(score / curvature, -reach, reach)
        if family != "quantile":
            self.planes[:, 0] = marginal
            self.covariances[:, 0, 0] += np.square(noise / curvature)
            return marginal
        penalty = PENALTY * np.minimum(taus, 1 - taus) / query.spread
        factor = (1 / penalty + 1 / self.density) / weight
        # A plane that has swung past all the rows would make it, and so the noise, far too large.
        spread = np.median(normal_density(ndtri(taus)) * weight / curvature)
        self.spread = float(min(spread, 1.5 * query.spread))
        # A small site's quantile is off by a part of the gap between its residuals, which does not
        # average out.
        bias = 0.6 * self.sampling.sites / rows / self.density * np.abs(taus - 0.5)
        self.planes[:, 0] = query.planes[:, 0] + carried + own * factor
        added = np.square(noise * factor) + np.square(bias)
        self.covariances[:, 0, 0] += added
        self.marginal_variance = np.square(noise / curvature) - added
        return marginal


def _usual_shape(followed: Floats) -> Floats:
    """What the curvatures and squared scores would be multiples of, if the errors were even.

    `followed` is the moments of the people who are not censored before the planes.
    """
    shape = power(followed, 1, _LEAST_FOLLOWED)
    return np.asarray(shape / shape.diagonal().mean())


def _of_the_path(followed: Floats, scores: Floats, variances: Floats) -> Floats:
    """How far the planes below each one may still move it, in its standard errors.

    They count through the censored rows that they pass, which no kernel may see.
    """
    passed, lengths = max(1 - followed.diagonal().mean(), 0), np.linalg.norm(scores, axis=1)
    below = (np.cumsum(lengths) - lengths) / np.maximum(np.arange(len(scores)), 1)
    return np.asarray(passed * below / np.sqrt(np.einsum("qii->q", variances)))


def _steadied_together(matrices: Floats, levels: Floats, noises: Any) -> tuple[Floats, Floats]:
    """Each quantile's matrix drawn to their common shape; and each one's share in that shape."""
    precisions = np.square(levels) / (noises + 1e-12 * np.square(levels))
    shares = precisions / precisions.sum()
    common = steadied(np.tensordot(shares / levels, matrices, 1), 1 / precisions.sum())
    root, each, noises = _relative_to(common, matrices, noises)
    # Noise may have taken a mean diagonal below zero in the new basis.
    lacking = np.maximum(levels / 2 - np.einsum("qii->q", each) / len(root), 0)
    return root @ steadied(each + lacking[:, None, None] * np.eye(len(root)), noises) @ root, shares


def _relative_to(shape: Floats, matrices: Floats, noises: Any) -> tuple[Floats, Floats, Any]:
    """The shape's root; and the matrices and their noises in a basis where it is the identity."""
    half = power(shape, -0.5)
    growth = (np.square(half).sum() / len(half)) ** 2
    return power(shape, 0.5), half @ matrices @ half, noises * growth


def _guarded(steps: Floats, curvatures: Floats, free: Floats) -> tuple[Floats, Bools]:
    """The steps, and which were cut short.

    A plane that misses a small group meets little curvature there, and would jump far past it. So
    beyond the length that is `free`, a step is that of the usual curvature, which is 1.
    """
    values, axes = np.linalg.eigh(curvatures)
    along = np.einsum("qij,qi->qj", axes, steps)
    limits = np.maximum(np.abs(along) * np.minimum(values / _USUAL, 1), free[:, None])
    guarded = np.einsum("qij,qj->qi", axes, np.clip(along, -limits, limits))
    return guarded, (np.abs(along) > limits).any(axis=1)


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
