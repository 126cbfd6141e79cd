"""The covariance of a site's summed scores, where rows have weights or come in clusters."""

import numpy as np
from scipy.sparse import csr_array

from fedquantile.arrays import Floats, Ints
from fedquantile.quantile.ensemble.smoothing import smoothed_score_covariance
from fedquantile.quantile.linear import symmetric


def summed_scores(
    white: Floats,
    shares: Floats,
    errors: Floats,
    quantiles: Floats,
    groups: Ints | None,
    smoothing: float,
    min_cell: int,
) -> Floats:
    """The covariance of Σᵢ wᵢ ψᵢ zᵢ, stacked over quantiles, where ψ = τ − 1[error < 0].

    The usual sum over clusters of outer products is too noisy to invert unless clusters are many.
    It is shrunk towards its form under equal correlation within clusters, by James and Stein.
    `white` is (rows, parameters) with unit weighted moments, and `errors` is (quantiles, rows).
    """
    count, size = len(quantiles), white.shape[1]
    scores = _scores(errors, shares, quantiles)
    if smoothing:
        # The exact fits' signs stand in for the smoothed scores, which would give residuals away.
        variances = np.diag(smoothed_score_covariance(quantiles, smoothing))
        scores *= np.sqrt(variances / (np.square(scores) @ shares))[:, None]
    ids = np.arange(len(shares)) if groups is None else groups
    summed = csr_array((shares, (ids, np.arange(len(shares)))))
    squares = np.square(shares)
    own = scores * squares @ scores.T / squares.sum()
    model = np.kron(own, white.T * squares @ white)
    inflation = 1.0
    if groups is not None:
        totals, sums = summed @ white, summed @ scores.T
        weights = totals[:, 0]
        # The fit absorbs part of each cluster's mean score.
        leverage = np.mean(np.square(totals).sum(axis=1) / weights)
        inflation = (1 - size / len(shares)) / max(1 - leverage, 0.2)
        pairs = np.square(weights).sum() - squares.sum()
        between = inflation * sums.T @ sums - own * squares.sum()
        shared = _semi_definite(between / max(pairs, 1e-3 * squares.sum()))
        model = np.kron(_semi_definite(own - shared) + 0.01 * own, white.T * squares @ white)
        together = totals.T @ totals
        if np.count_nonzero(np.bincount(groups) > 1) < min_cell:
            # Less the moments, that would be the columns of the few people with several rows.
            together = white.T * squares @ white * (1 + pairs / squares.sum())
        model += np.kron(shared, together)
    parts = np.hstack([summed @ (white * row[:, None]) for row in scores])
    plain = inflation * parts.T @ parts
    distance = noise = 0.0
    for q in range(count):
        block = slice(q * size, (q + 1) * size)
        unit = np.trace(plain[block, block]) ** 2
        fourth = inflation**2 * np.square(np.square(parts[:, block]).sum(axis=1)).sum()
        distance += np.square(plain[block, block] - model[block, block]).sum() / unit
        noise += (fourth - np.square(plain[block, block]).sum() / len(parts)) / unit
    noise *= 1 + 2 / np.sqrt(count * size * (size + 1) / 2)
    trust = min(1 - noise / distance, 0.99) if distance > max(noise, 0) else 0.0
    return symmetric(model + trust * (plain - model))


def independent_rows(white: Floats, shares: Floats, groups: Ints | None) -> float:
    """What the rows are worth for a covariance: Kish's count, less for terms alike in a cluster."""
    rows = 1 / np.square(shares).sum()
    if groups is None:
        return float(rows)
    totals = csr_array((shares, (groups, np.arange(len(shares))))) @ white
    effects = np.linalg.eigvalsh(rows * totals[:, 1:].T @ totals[:, 1:])
    others = max(rows * np.square(totals[:, 0]).sum() - 1, 1e-9)
    alike = np.clip((effects.max(initial=1) - 1) / others, 0, 1)
    return max(float(rows / (1 + others * alike**2)), 1.0)


def _scores(errors: Floats, shares: Floats, quantiles: Floats) -> Floats:
    """ψ for each quantile and row, balanced by the rows on the fit, with variance τ(1 − τ)."""
    scores = quantiles[:, None] - (errors < 0)
    for row, on_fit, quantile in zip(scores, errors == 0, quantiles, strict=True):
        row[on_fit] -= shares @ row / max(shares[on_fit].sum(), 1e-300)
        share = np.count_nonzero(on_fit) / len(row)
        lost = min(share / 4, quantile * (1 - quantile) / 2)
        row /= np.sqrt(1 - lost / (quantile * (1 - quantile)))
    return scores


def _semi_definite(matrix: Floats) -> Floats:
    values, vectors = np.linalg.eigh(symmetric(matrix))
    result: Floats = vectors * np.maximum(values, 0) @ vectors.T
    return result
