"""The terms that a set of totals determines, in a basis where they have unit moments."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.messages.totals import Query
from fedquantile.errors import NotIdentifiedError
from fedquantile.linear import power, symmetric
from fedquantile.quantile.totals.sums import SumsKind

CLEAR = 3.5  # standard deviations of noise, by which a level or a term is known to be there


class WhiteBasis:
    """The terms that the totals determine beyond their noise, with unit moments."""

    def __init__(
        self,
        query: Query,
        sums: Mapping[str, Floats],
        noise: Mapping[str, Any],
        kind: SumsKind,
        present: Bools,
    ) -> None:
        self._own_intercepts, moments = kind.site_intercepts, symmetric(sums["moments"])
        if kind.site_intercepts:
            moments[0, 1:] = moments[1:, 0] = 0
        self.weight, self._moments = max(moments[0, 0], 1e-9), moments
        self.root = np.linalg.inv(query.whitener)  # x − centre = z · root
        self.offset = sums["mean"][1:] / max(sums["mean"][0], 1)
        self.mean = query.centre + self.offset @ self.root
        self.covariance = (
            moments[1:, 1:] - np.outer(moments[0, 1:], moments[0, 1:]) / self.weight
        ) / self.weight
        self.least = CLEAR * noise["moments"] / self.weight + 1e-9
        self.free = self._determined(np.flatnonzero(present))
        if not len(self.free):
            raise NotIdentifiedError(
                "No column varies within a site, so there is no slope to fit. For a column of the "
                "site itself, set site_intercepts = false."
            )
        axes, upper = np.linalg.qr(self.root[:, self.free])
        axes = block_diag(1.0, axes)
        half = power(axes.T @ moments @ axes, -0.5, self.least * self.weight / 2)
        self.to_white, self.size = axes @ half, len(half)
        # From a plane on the white terms to its value at the mean, and its slopes.
        self.to_terms = block_diag(1.0, np.linalg.inv(upper)) @ half
        if not kind.site_intercepts:
            self.to_terms[0] = np.append(1, self.offset) @ self.to_white
        self.free_rows = np.arange(self.size) >= kind.site_intercepts
        self.of_noise = self.to_white.T @ self.to_white * np.outer(self.free_rows, self.free_rows)

    def metric(self, may_shrink: bool) -> Floats:
        """For the next query. Weighting down far people would shrink it at every exchange."""
        least = min(self.least + 1e-4, 1) if may_shrink else 1
        return np.asarray(self.root.T @ power(self.covariance, 1, least) @ self.root)

    def _determined(self, candidates: Ints) -> Ints:
        """Each term that varies, clearly beyond the noise, given those before it."""
        free: list[int] = []
        for j in candidates.tolist():
            rest = self.root[:, j] - self._projection(free) @ self.root[:, j]
            if rest @ self.covariance @ rest > self.least * (rest @ rest):
                free.append(j)
        return np.array(free, np.int64)

    def _projection(self, free: Sequence[int] | Ints) -> Floats:
        axes = np.linalg.qr(self.root[:, list(free)])[0]
        projection: Floats = axes @ np.linalg.solve(
            axes.T @ self.covariance @ axes, axes.T @ self.covariance
        )
        return projection

    def covariance_of(self, places: Ints) -> Floats:
        """Of these terms, each of which is free, constant, or exactly linear in the free ones."""
        terms = self.root[:, places]
        varies = np.einsum("ij,ik,kj->j", terms, self.covariance, terms) > self.least * np.square(
            terms
        ).sum(axis=0)
        loadings = self._projection(self.free) @ terms * (varies | np.isin(places, self.free))
        return loadings.T @ power(self.covariance, 1) @ loadings

    def matrices(self, totals: Floats) -> Floats:
        white = self.to_white.T @ symmetric(totals) @ self.to_white
        if self._own_intercepts:
            # The slopes tell the density better, since a small site's intercept lies on a row.
            white[:, 0] = white[:, :, 0] = 0
            white[:, 0, 0] = np.einsum("qii->q", white) / (self.size - 1)
        return white

    def with_level(self, matrices: Floats, level: Floats) -> Floats:
        """With a mean diagonal of `level`, which noise may have taken below zero."""
        lacking = level - np.einsum("qii->q", matrices) / self.size
        return matrices + lacking[:, None, None] * np.eye(self.size)

    def noise(self, spread: Any) -> Any:
        """The squared distance that noise of this `spread` in each total gives a white matrix."""
        return (
            np.square(spread) * (np.trace(self.of_noise) ** 2 + np.square(self.of_noise).sum()) / 2
        )

    def planes(self, planes: Floats, steps: Floats) -> Floats:
        """A query's planes after these steps: each one's value at the mean, and its free slopes."""
        return (planes @ self._moments @ self.to_white + steps) @ self.to_terms.T

    def weak_terms(self, curvatures: Floats, noise: float, most: Floats) -> tuple[int, ...]:
        """The free terms along which some plane meets next to no row that could hold it.

        There its curvature is below `most`, and not clearly above zero.
        """
        weak = np.zeros(self.size - 1, bool)
        for curvature, limit in zip(curvatures, most, strict=True):
            values, axes = np.linalg.eigh(curvature)
            errors = noise * np.einsum("ij,ik,kj->j", axes, self.of_noise, axes)
            flat = (values < 3 * errors + limit / 100) & (values + 2 * errors < limit)
            moved = self.to_terms[1:] @ axes[:, flat]
            weak |= np.linalg.norm(moved, axis=1) > 0.5 * np.linalg.norm(self.to_terms[1:], axis=1)
        return tuple(np.flatnonzero(weak).tolist())

    def uncertainty(self, curvatures: Floats, noises: Floats) -> tuple[Floats, Floats]:
        """What noise in each curvature does to the errors.

        That is a matrix that widens them, and what it adds to each 1 / degrees of freedom. A
        relative variance c in the curvature multiplies a step's by 1 + 3c. The 2c that it would add
        to the latter is halved, since the wider errors already allow for the rest.
        """
        root, half = power(curvatures, 0.5), power(curvatures, -0.5)
        relative = half @ self.of_noise @ half * noises[:, None, None]
        values, axes = np.linalg.eigh(relative)
        widen = axes * np.sqrt(1 + 3 * _doubt(values))[:, None] @ axes.transpose(0, 2, 1)
        along = self.to_terms @ half
        of_terms = (along @ relative * along).sum(axis=2) / np.square(along).sum(axis=2)
        return half @ widen @ root, _doubt(of_terms)


def _doubt(noise: Floats) -> Floats:
    """The relative variance of a curvature whose sums have this relative noise.

    It stays below 1/4, since the usual curvature is seldom off by more than half.
    """
    return np.square(noise) / (1 + 4 * np.square(noise))
