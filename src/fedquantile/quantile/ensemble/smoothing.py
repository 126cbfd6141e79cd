"""A site's fit on the check loss convolved with a Gaussian kernel, so that it lies on no row.

The loss is that of Fernandes, Guerre and Horta, "Smoothing quantile regressions" (2021).
"""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

from fedquantile.arrays import Floats
from fedquantile.quantile.density import normal_density
from fedquantile.quantile.inference import score_covariance
from fedquantile.quantile.linear import solve_definite, whitener

_WIDTH = 0.5
_MOST_SAY = 0.9  # the part that a row may have in its own fitted value
_MAX_STEPS = 100
_NODES = np.polynomial.legendre.leggauss(24)


class Smoothed(NamedTuple):
    """The plane, and what its covariance is estimated from."""

    plane: Floats
    held_out: Floats  # each row's residual from the fit without it, to first order
    score_variance: float
    density: float  # of the held-out residuals at the plane
    rows: float  # behind that density


def relative_width(rows: float, parameters: int) -> float:
    """The kernel's standard deviation over the noise's."""
    return float(_WIDTH * ((parameters + np.log(rows)) / rows) ** 0.4)


def outcome_step(y: Floats) -> float:
    """The usual gap between the outcome's values, or between its heaps, such as round tens."""
    values, counts = np.unique(y, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    # The commonest values that hold half of the rows. Two more allow for a floor and a ceiling.
    rest = np.cumsum(counts[order[2:]])
    heaps = order[: 3 + np.searchsorted(rest, rest.max(initial=0) / 2)]
    steps = [np.median(np.diff(values))]
    if counts[heaps].min() > 1:
        steps.append(np.median(np.diff(np.sort(values[heaps]))))
    return float(max(steps))


def narrowed(quantiles: Floats, width: float) -> Floats:
    """Where normal noise, once smoothed, has the `quantiles` that it had before."""
    result: Floats = ndtr(ndtri(quantiles) / np.hypot(1, width))
    return result


def smoothed_score_covariance(quantiles: Floats, width: float) -> Floats:
    """The covariance of one row's smoothed scores under normal noise, by Plackett's integral."""
    if not width:
        return score_covariance(quantiles)
    z, top = ndtri(narrowed(quantiles, width)), np.arcsin(1 / (1 + width**2))
    angles = top * (_NODES[0] + 1) / 2
    squares = np.add.outer(z * z, z * z)[..., None] / 2 - np.outer(z, z)[..., None] * np.sin(angles)
    result: Floats = np.exp(-squares / np.square(np.cos(angles))) @ _NODES[1] * top / (4 * np.pi)
    return result


def smoothed_fit(
    white: Floats, errors: Floats, shares: Floats, quantile: float, widths: Floats
) -> Smoothed:
    """The plane to add to a pilot fit with these `errors`. `white` has unit weighted moments.

    The rows of a rare level can lie many widths apart, and the plane would then still settle on one
    of them. So widths grow around any row that could decide its own fitted value.
    """
    plane, lengths = np.zeros(white.shape[1]), np.einsum("ij,ij->i", white, white)
    for _ in range(_MAX_STEPS):
        plane += _newton(white, errors - white @ plane, shares, quantile, widths)
        residuals = errors - white @ plane
        kernel = shares * normal_density(residuals / widths) / widths
        half = white @ whitener(_hessian(white, kernel, float(shares @ (1 / widths)))).T
        reach = np.einsum("ij,ij->i", half, half)
        others = np.maximum(1 - kernel * reach, 1e-12)
        # With no row near the plane the loss is flat, and any row could decide.
        odds = (
            np.maximum(kernel, shares * normal_density(ndtri(quantile)) / widths) * reach / others
        )
        exposed = np.flatnonzero((odds > _MOST_SAY / (1 - _MOST_SAY)) & (widths < np.ptp(errors)))
        if not len(exposed):
            break
        exposed = exposed[np.argsort(-odds[exposed])[: 10 * len(plane)]]
        alike = (white @ white[exposed].T > lengths[exposed] / 2).any(axis=1)
        widths = widths * np.where(alike, 1.5, 1)
    scores = quantile - ndtr(-residuals / widths)
    kernel *= others
    return Smoothed(
        plane=plane,
        held_out=residuals + shares * scores * reach / others,
        score_variance=float(shares @ np.square(scores)),
        density=float(kernel.sum()),
        rows=float(1 / np.square(kernel / kernel.sum()).sum()),
    )


def _newton(
    white: Floats, errors: Floats, shares: Floats, quantile: float, widths: Floats
) -> Floats:
    plane, peak = np.zeros(white.shape[1]), float(shares @ (1 / widths))

    def gradient_at(errors: Floats) -> Floats:
        return (shares * (quantile - ndtr(-errors / widths))) @ white

    gradient = gradient_at(errors)
    for _ in range(_MAX_STEPS):
        if np.abs(gradient).max() < 1e-10:
            break
        kernel = shares * normal_density(errors / widths) / widths
        step = solve_definite(_hessian(white, kernel, peak), gradient)
        move, descent = white @ step, gradient @ step
        # By the loss's slope along the step, since a wild outcome would swamp the loss itself.
        for length in 0.5 ** np.arange(60):
            gradient = gradient_at(errors - length * move)
            if gradient @ step > -descent / 4:
                break
        plane, errors = plane + length * step, errors - length * move
    return plane


def _hessian(white: Floats, kernel: Floats, peak: float) -> Floats:
    near = kernel > 1e-12 * kernel.max()
    rows = white[near]
    hessian: Floats = rows.T * kernel[near] @ rows
    return hessian + 1e-12 * peak * np.eye(len(hessian))
