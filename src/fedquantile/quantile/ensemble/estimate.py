"""The one-shot weighted ensemble at one quantile.

From "One-shot weighted ensemble estimation for federated quantile regression": site m's slopes bₘ
estimate Tₘβ, and β̂ = (Σ TₘᵀWₘTₘ)⁻¹ Σ TₘᵀWₘbₘ. Here Tₘ comes from an estimated covariance, whose
error X moves Tₘβ by JₘX. `weighted` keeps the paper's estimate and counts that error in its
covariance. `optimal` also counts it in the weights.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.linear import symmetric, whitener
from fedquantile.quantile.ensemble.information import Coupling
from fedquantile.quantile.ensemble.projection import Projection

_CHUNK_SITES = 64


class Evidence(NamedTuple):
    """Each site's slopes and their weight matrix."""

    slopes: Sequence[Floats]
    weights: Sequence[Floats]


class CovarianceError(NamedTuple):
    """For each slope, its gradient in X, and that gradient times X's covariance."""

    gradients: Floats
    solved: Floats


class SiteSlopes(NamedTuple):
    """The slopes of a site's held terms. Their variances are `own` + diag(map Cov(β̂) mapᵀ)."""

    values: Floats
    map: Floats
    own: Floats


class Estimate(NamedTuple):
    """β̂ = Σ influence[m] bₘ. `misfit[m]` is site m's part of the weighted sum of squares."""

    slopes: Floats
    influence: list[Floats]
    error: CovarianceError | None
    at_sites: list[SiteSlopes]
    misfit: Floats


def normal_matrix(projection: Projection, weighted: Sequence[Floats]) -> Floats:
    """Σ weighted[m] Tₘ. Slopes along linear relations, which no site estimates, stay at zero."""
    matrix = sum(one @ design for one, design in zip(weighted, projection.designs, strict=True))
    pinned = projection.relations.T @ projection.relations
    result: Floats = matrix + np.trace(matrix) / projection.size * pinned
    return result


def point_estimate(projection: Projection, evidence: Evidence) -> Estimate:
    """The paper's estimate, with every Tₘ taken as known."""
    at_sites = [SiteSlopes(np.zeros(len(m)), m, np.zeros(len(m))) for m in projection.maps]
    return _solve(projection, evidence, projection.designs, at_sites)


def weighted(projection: Projection, evidence: Evidence) -> Estimate:
    """The paper's estimate for any weights, with the delta method's term for the covariance."""
    estimate = point_estimate(projection, evidence)
    if not projection.uncertain:
        return estimate
    gradients = _Jacobian(projection, estimate.slopes).adjoint(estimate.influence)
    solved = projection.information.solve(gradients).solutions
    return estimate._replace(error=CovarianceError(gradients, solved))


def optimal(projection: Projection, evidence: Evidence) -> Estimate:
    """Generalised least squares, for weights that are the inverses of the slopes' covariances.

    It minimises Σ ‖bₘ − Tₘβ − JₘX‖² + ⟨X, information X⟩ over β and X. Eliminating X turns each Tₘ
    into Tₘ − JₘY, where Y = (information + JᵀWJ)⁻¹ JᵀWT takes one solve for each term.
    """
    start = point_estimate(projection, evidence)
    if not projection.uncertain:
        return start
    jacobian = _Jacobian(projection, start.slopes)
    # The last column carries the sites' residuals, from which X is estimated.
    targets = zip(projection.designs, evidence.slopes, evidence.weights, strict=True)
    right = jacobian.adjoint(
        [(w @ np.column_stack([t, b - t @ start.slopes])).T for t, b, w in targets]
    )
    solutions, probes = projection.information.solve(right, jacobian.coupling(evidence.weights))
    at_sites = [SiteSlopes(np.zeros(len(m)), m, np.zeros(len(m))) for m in projection.maps]
    for m, both in jacobian.apply(np.concatenate([solutions, probes])):
        moved, own = both[:, : len(solutions)], np.square(both[:, len(solutions) :]).sum(axis=1)
        offset = moved @ np.append(start.slopes, 1)
        at_sites[m] = SiteSlopes(offset, projection.maps[m] - moved[:, :-1], own)
    designs = [s.combinations @ at.map for s, at in zip(projection.sites, at_sites, strict=True)]
    estimate = _solve(projection, evidence, designs, at_sites)
    normal = normal_matrix(
        projection, [t.T @ w for t, w in zip(designs, evidence.weights, strict=True)]
    )
    solved = np.linalg.solve(normal, solutions[:-1].reshape(projection.size, -1))
    gradients = jacobian.adjoint(estimate.influence)
    return estimate._replace(error=CovarianceError(gradients, solved.reshape(gradients.shape)))


def _solve(
    projection: Projection,
    evidence: Evidence,
    designs: Sequence[Floats],
    at_sites: Sequence[SiteSlopes],
) -> Estimate:
    """Solve Σ designs[m]ᵀWₘ(bₘ − Tₘβ) = 0. Each site's slopes are its `values` + `map` β."""
    weighted = [design.T @ w for design, w in zip(designs, evidence.weights, strict=True)]
    normal = normal_matrix(projection, weighted)
    whitener(symmetric(normal))  # refuses slopes that are not determined
    # Not taken as symmetric: then an inexact Y costs a little efficiency, but adds no bias.
    stacked = np.linalg.solve(normal, np.hstack(weighted))
    slopes = stacked @ np.concatenate(evidence.slopes)
    influence = np.split(stacked, np.cumsum([len(b) for b in evidence.slopes])[:-1], axis=1)
    fitted = [at._replace(values=at.values + at.map @ slopes) for at in at_sites]
    misfit = [
        (b - design @ slopes) @ w @ (b - site.combinations @ at.values)
        for site, design, at, b, w in zip(
            projection.sites, projection.designs, fitted, *evidence, strict=True
        )
    ]
    return Estimate(slopes, influence, None, fitted, np.array(misfit))


class _Jacobian:
    """Jₘ: X moves the slopes of site m's held terms by RₘXuₘ, at the sites that lack a term."""

    def __init__(self, projection: Projection, slopes: Floats) -> None:
        root, self._lacking = projection.information.root, projection.lacking
        self._sites = {m: projection.sites[m] for m in self._lacking}
        self._left = {m: projection.solve_held(s, root[s.held]) for m, s in self._sites.items()}
        self._vectors = np.array([projection.unexplained(m, slopes) for m in self._lacking]) @ root

    def apply(self, matrices: Floats) -> Iterator[tuple[int, Floats]]:
        """Each site m, with JₘX for each X as columns."""
        size = matrices.shape[-1]
        for start in range(0, len(self._lacking), _CHUNK_SITES):
            chunk = slice(start, start + _CHUNK_SITES)
            moved = self._vectors[chunk] @ matrices.reshape(-1, size).T
            for m, vectors in zip(self._lacking[chunk], moved, strict=True):
                yield m, self._left[m] @ vectors.reshape(-1, size).T

    def adjoint(self, rows: Sequence[Floats]) -> Floats:
        """For each k, the gradient in X of Σₘ rows[m][k] · (the change in site m's estimands)."""
        pulled = np.array([rows[m] @ self._estimated(m) for m in self._lacking])
        return symmetric(np.tensordot(pulled, self._vectors, (0, 0)))

    def coupling(self, weights: Sequence[Floats]) -> Coupling:
        """JᵀWJ."""
        matrices = [(r := self._estimated(m)).T @ weights[m] @ r for m in self._lacking]
        return Coupling(np.array(matrices), self._vectors)

    def _estimated(self, m: int) -> Floats:
        return self._sites[m].combinations @ self._left[m]
