"""The covariance of censored regression quantiles, by linearising the path's recursion.

Let B and D be Σ w f z zᵀ, for the density f of the events and of the censored times at the fit. The
fit's error is (1 − τ) B⁻¹ u. At each step u takes up the change in the rows' scores, and is then
multiplied by B (B + D ΔH)⁻¹, where H = −log(1 − τ). Without columns this is Greenwood's formula.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import ndtri

from fedquantile.arrays import Floats, Ints
from fedquantile.linear import inverse, symmetric, whitener
from fedquantile.quantile.censored.path import STEP, CensoredRows, Path, PathFit, angle_of
from fedquantile.quantile.density import effective_rows, hall_sheather, normal_density

_WINDOW = 1.2  # over the cube root of the rows followed that far: about Hall and Sheather's
_FEWEST_NEAR = 8  # events under the kernel


class PathDensity(NamedTuple):
    """Of the times at a fit."""

    events: Floats  # B
    censored: Floats  # D
    sparsity: float  # the reciprocal of the mean density, had no time been censored


def path_errors(times: CensoredRows, path: Path, groups: Ints | None) -> tuple[Floats, Floats]:
    """The covariance of `path.fits`, laid end to end, and each one's sparsity.

    A fit has no variance in its unknown directions. `groups` are codes from 0.
    """
    white, _, _, weights = times
    n, size = white.shape
    place = {fit.quantile: q for q, fit in enumerate(path.fits)}
    earlier = [fit for fit in path.grid if fit.quantile < max(place) and fit.quantile not in place]
    steps = sorted([*earlier, *path.fits], key=lambda fit: -fit.quantile)
    # What a step's noise adds to every fit's error. It is found from the last step backwards.
    effect = np.zeros((len(place) * size, size))
    modelled, influence = np.zeros((len(effect),) * 2), np.zeros((n, len(effect)))
    sparsities = np.zeros(len(place))
    for now, before in pairwise(steps):
        density, low, high = _density(times, path.grid, now), 1 - before.quantile, 1 - now.quantile
        if (q := place.get(now.quantile)) is not None:
            sparsities[q] = density.sparsity
            effect[q * size : (q + 1) * size] = high * _inverse(density.events, now)
        kept = density.events @ _inverse(density.events + (low / high - 1) * density.censored, now)
        middle, effect = effect @ (np.eye(size) + kept) / 2, effect @ kept
        growth = weights**2 * (now.above + before.above) * (high**-2 - low**-2) / 4
        modelled += middle @ _moments(white, growth) @ middle.T
        change = weights * (_scores(times, now) - _scores(times, before))
        influence += (white * change[:, None]) @ middle.T
    if groups is not None:
        influence = csr_array((np.ones(n), (groups, np.arange(n)))) @ influence
    plain = groups is None and np.ptp(weights) == 0
    return _blended(modelled, influence, size, rescale=not plain), sparsities


def _scores(times: CensoredRows, fit: PathFit) -> Floats:
    """Each row's score over 1 − τ, but for a constant."""
    return np.where(times.event, fit.above.astype(float) / (1 - fit.quantile), fit.carried)


def _moments(white: Floats, weights: Floats) -> Floats:
    return (white.T * weights) @ white


def _unknown(fit: PathFit) -> Floats:
    return fit.unknown @ fit.unknown.T


def _inverse(matrix: Floats, fit: PathFit) -> Floats:
    """Within the directions that the fit determines."""
    scale, unknown = matrix.trace(), _unknown(fit)
    regular = symmetric(matrix + scale * (unknown + 1e-12 * np.eye(len(matrix))))
    return inverse(regular) - unknown / scale


def _density(times: CensoredRows, grid: list[PathFit], fit: PathFit) -> PathDensity:
    """B is that of one density for all rows above the fit, as far as the kernel does not belie it.

    The kernel's matrix rests on few events, and is noisy in a small table. The one density is
    Siddiqui's, from how fast the path rises.
    """
    white, tau = times.white, fit.quantile
    risk = times.weights * fit.above / (1 - tau)
    followed = effective_rows(risk) / (1 - tau)
    kernel = _kernel(times, fit, hall_sheather(followed, tau) * followed)
    near = kernel * times.event
    mean = risk @ white / risk.sum()
    width = _WINDOW * followed ** (-1 / 3)
    rise, wide = (mean @ _rise(grid, tau, one) for one in (width, 2 * width))
    # Where the path is flat, as among tied times, only the kernel can tell.
    sparsity = rise if rise > 0 else wide if wide > 0 else risk.sum() / near.sum()
    even = risk / sparsity
    model = _moments(white, even)
    unit = white @ whitener(model + model.trace() * _unknown(fit)).T
    noise = np.square(near * np.einsum("ij,ij->i", unit, unit)).sum()
    trust = _trust(noise, np.square(_moments(unit, near - even)).sum())
    kernel_part = trust * near.sum() / risk.sum()
    return PathDensity(
        events=trust * _moments(white, near) + (1 - trust) * model,
        censored=_moments(white, kernel * ~times.event),
        sparsity=float(1 / (kernel_part + (1 - trust) / sparsity)),
    )


def _kernel(times: CensoredRows, fit: PathFit, count: float) -> Floats:
    """Each row's weight times Powell's kernel, which is as wide as `count` events lie near."""
    white, y, event, weights = times
    residuals, on_plane = y - white @ fit.plane, fit.above == 0.5
    distances = np.sort(np.abs(residuals[event & fit.fitted & ~on_plane]))
    nearest = distances[: max(round(count), _FEWEST_NEAR)]
    width = nearest.max(initial=1e-9 * np.ptp(y)) / math.sqrt(3)
    kernel: Floats = weights * fit.fitted * normal_density(residuals / width) / width
    # As many rows as there are coefficients lie on the fit by construction.
    size = white.shape[1] - fit.unknown.shape[1]
    kernel[on_plane] *= max(1 - size / max(on_plane.sum(), 1), 1e-6)
    return kernel


def _rise(grid: list[PathFit], tau: float, width: float) -> Floats:
    """The planes' derivative at `tau`.

    It is their slope against normal scores, which removes most of the bias of a wide window.
    """
    angle = angle_of(tau)
    width = max(min(width, 0.75 * angle, 0.75 * (math.pi / 2 - angle)), 2.1 * STEP)
    near = grid[max(math.ceil((angle - width) / STEP), 1) : int((angle + width) / STEP) + 1]
    if len(near) < 2:
        return np.zeros_like(grid[0].plane)
    scores = ndtri([fit.quantile for fit in near])
    scores -= scores.mean()
    slope = scores @ np.array([fit.plane - near[0].plane for fit in near]) / (scores @ scores)
    return np.asarray(slope / normal_density(ndtri(tau)))


def _blended(modelled: Floats, influence: Floats, size: int, *, rescale: bool) -> Floats:
    """The model's covariance, moved towards the observed one as far as that is trusted.

    The observed one rests on the few events below a fit, and its noise goes with the fit's own.
    That would cost coverage, so it counts only as far as it clearly differs from the model's.
    """
    units = len(influence)
    observed = influence.T @ influence * (units / (units - 1))
    noise, distance, scale = 0.0, 0.0, np.ones(len(modelled))
    for start in range(0, len(modelled), size):
        own = slice(start, start + size)
        ridge = 1e-10 * modelled[own, own].trace() * np.eye(size)
        white = influence[:, own] @ whitener(symmetric(modelled[own, own]) + ridge).T
        if rescale:
            scale[own] = math.sqrt(np.square(white).sum() / size * units / (units - 1))
        white /= scale[start]
        noise += max(np.square(np.square(white).sum(axis=1)).sum() - size / units, 0)
        distance += np.square(white.T @ white - np.eye(size)).sum()
    trust = _trust(noise, distance)
    return symmetric(trust * observed + (1 - trust) * modelled * np.outer(scale, scale))


def _trust(noise: float, distance: float) -> float:
    """James and Stein's factor: the share of a squared `distance` that is not `noise`."""
    return 1 - noise / distance if distance > noise else 0.0
