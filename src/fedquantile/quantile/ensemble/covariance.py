"""The covariance of all terms, from sites that each see a block of it."""

from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.errors import NotIdentifiedError
from fedquantile.linear import (
    COLLINEAR,
    conjugate_gradients,
    correlation,
    solve_definite,
    submatrix,
    symmetric,
    whitener,
)
from fedquantile.notes import option

_EM_STEPS = 4
_MAX_STEPS = 300
_RELATION_VARIANCE = 1e-6


class HeldCovariance(NamedTuple):
    """The covariance of the terms at positions `held` (ascending), from `rows` rows."""

    held: Ints
    covariance: Floats
    rows: float


def merge_patterns(blocks: Iterable[HeldCovariance]) -> list[HeldCovariance]:
    """One block for each distinct set of held terms. The likelihood is unchanged."""
    by_pattern: dict[bytes, list[HeldCovariance]] = {}
    for block in blocks:
        if len(block.held):
            by_pattern.setdefault(block.held.tobytes(), []).append(block)
    merged = []
    for same in by_pattern.values():
        rows = sum(block.rows for block in same)
        mean = sum(block.rows / rows * block.covariance for block in same)
        merged.append(HeldCovariance(same[0].held, np.asarray(mean), rows))
    return merged


def within_site_variances(blocks: Iterable[HeldCovariance], size: int) -> Floats:
    """Each term's variance within the sites that hold it; zero if none does."""
    squares, rows = np.zeros(size), np.zeros(size)
    for block in blocks:
        squares[block.held] += block.rows * np.diag(block.covariance)
        rows[block.held] += block.rows
    result: Floats = np.divide(squares, rows, out=squares, where=rows > 0)
    return result


def pair_counts(block: HeldCovariance, size: int) -> tuple[Bools, Bools]:
    """The pairs that vary together in a block, and those whose covariance its projection needs."""
    held, varies = np.zeros((2, size), dtype=bool)
    held[block.held] = True
    varies[block.held] = np.diag(block.covariance) > 0
    needed = np.outer(varies, ~held)
    return np.outer(varies, varies), needed | needed.T


def unseen_pairs(blocks: Iterable[HeldCovariance], size: int) -> Bools:
    """A symmetric mask of the pairs whose covariance some site needs and no site has seen."""
    seen, needed = np.zeros((2, size, size), dtype=bool)
    for block in blocks:
        together, wanted = pair_counts(block, size)
        seen |= together
        needed |= wanted
    unseen: Bools = needed & ~seen
    return unseen


def linear_relations(blocks: Sequence[HeldCovariance], size: int) -> Floats:
    """Orthonormal rows w such that wᵀx is constant at every site that holds all its terms.

    Each term must vary somewhere, and the terms should be on comparable scales.
    """
    holds = np.zeros((len(blocks), size), dtype=bool)
    for row, block in zip(holds, blocks, strict=True):
        row[block.held] = True
    found = [np.zeros((0, size))]
    for block in blocks:
        support = block.held
        while len(support):
            holders = compress(blocks, np.count_nonzero(~holds[:, support], axis=1) == 0)
            null = _null_space(np.asarray(sum(_restricted(holder, support) for holder in holders)))
            involved = np.abs(null).max(axis=0, initial=0) > 1e-4
            if involved.all():
                found.append(np.zeros((len(null), size)))
                found[-1][:, support] = null
                break
            # More sites hold the fewer terms, and one of them may break the relation.
            support = support[involved]
    _, values, rows = np.linalg.svd(np.vstack(found), full_matrices=False)
    return rows[values > 1e-3]


def standardised(block: HeldCovariance, spread: Floats) -> HeldCovariance:
    """The block in units of `spread`, its terms renumbered among those of positive spread."""
    kept = spread[block.held] > 0
    held = block.held[kept]
    covariance = block.covariance[np.ix_(kept, kept)] / np.outer(spread[held], spread[held])
    return HeldCovariance((np.cumsum(spread > 0) - 1)[held], covariance, block.rows)


def _restricted(block: HeldCovariance, support: Ints) -> Floats:
    places = np.searchsorted(block.held, support)
    return block.rows * submatrix(block.covariance, places)


def _null_space(scatter: Floats) -> Floats:
    values, vectors = np.linalg.eigh(correlation(scatter))
    spread = np.sqrt(np.diag(scatter))
    null = vectors[:, values < COLLINEAR / len(values)]
    null /= np.where(spread > 0, spread, spread.max() or 1)[:, None]
    basis: Floats = np.linalg.qr(null).Q.T
    return basis


def loosened(blocks: list[HeldCovariance], relations: Floats) -> list[HeldCovariance]:
    """Give linear relations a little variance: the likelihood has no maximum otherwise."""
    if not len(relations):
        return blocks
    extra = _RELATION_VARIANCE * relations.T @ relations
    return [b._replace(covariance=b.covariance + submatrix(extra, b.held)) for b in blocks]


def barrier_rows(blocks: Sequence[HeldCovariance], size: int) -> float:
    """The weight of log det Σ, in rows. It must stay below every block's.

    Sampling pulls the least eigenvalues towards zero, the more so the more terms there are, and
    slopes are divided by them. A row for every five terms about undoes that.
    """
    return min(max(1.0, size / 5), min(block.rows for block in blocks) / 2)


def maximise(blocks: list[HeldCovariance], size: int) -> Floats:
    """The Gaussian maximum-likelihood covariance, from merged, standardised and loosened blocks.

    It minimises Σₘ nₘ (log det Σₘₘ + tr Σₘₘ⁻¹Sₘ) − ν log det Σ. The last, small term keeps
    the estimate positive definite, and sets the pairs that no block has to the completion of
    greatest determinant, whatever the start. A few EM steps are followed by Newton's method.
    """
    rows, barrier = np.array([block.rows for block in blocks]), barrier_rows(blocks, size)
    if len(blocks) == 1:
        return blocks[0].covariance
    root = np.eye(size)
    value = _objective(blocks, root, barrier)
    for count in range(_MAX_STEPS):
        projectors, scatters = _whitened(blocks, root)
        descent = np.tensordot(rows, scatters - projectors, 1) + barrier * np.eye(size)
        if count < _EM_STEPS:
            step = descent / (rows.sum() + barrier)
        else:
            step = _newton_step(projectors, scatters, rows, barrier, descent)
        root, value, gain = _line_search(blocks, root, step, barrier, value)
        if count >= _EM_STEPS and (np.vdot(step, descent) < 1e-7 or not gain):
            return root @ root.T
    raise NotIdentifiedError(
        "The sites' covariances contradict each other too much to be joined. Check the columns' "
        f"units, or supply {option('covariance')}."
    )


def _objective(blocks: list[HeldCovariance], root: Floats, barrier: float) -> float:
    covariance = root @ root.T
    total = -barrier * 2 * np.linalg.slogdet(root).logabsdet
    for block in blocks:
        half = whitener(submatrix(covariance, block.held))
        trace = np.vdot(half @ block.covariance, half)
        total += block.rows * (trace - 2 * np.log(half.diagonal()).sum())
    return float(total)


def _whitened(blocks: list[HeldCovariance], root: Floats) -> tuple[Floats, Floats]:
    """FᵀKF and FᵀKSKF for each block, where Σ = FFᵀ and K is Σₘₘ⁻¹ padded with zeros."""
    projectors, scatters = np.empty((2, len(blocks), *root.shape))
    for m, block in enumerate(blocks):
        held = root[block.held]
        solved = solve_definite(held @ held.T, held)
        projectors[m] = held.T @ solved
        scatters[m] = solved.T @ block.covariance @ solved
    return projectors, scatters


def _newton_step(
    projectors: Floats, scatters: Floats, rows: Floats, barrier: float, descent: Floats
) -> Floats:
    """Newton's step, or Fisher's where the Hessian is indefinite. `scatters` is overwritten."""
    size = len(descent)
    # In this basis the Hessian is nearly diagonal.
    values, basis = np.linalg.eigh(np.tensordot(rows, projectors, 1))
    diagonal = np.outer(values, values) / rows.sum() + np.diag(values) / 4 + barrier
    flat = projectors.reshape(-1, size)

    def solve(right: Floats) -> Floats | None:
        def apply(rotated: Floats) -> Floats:
            products = (basis @ rotated @ basis.T) @ right
            products *= rows[:, None, None]
            image = basis.T @ (flat.T @ products.reshape(-1, size)) @ basis
            return symmetric(image) + barrier * rotated

        return conjugate_gradients(apply, symmetric(basis.T @ descent @ basis), diagonal, tolerance)

    tolerance = 1e-2 if len(rows) > size else 1e-4
    scatters *= 2
    scatters -= projectors
    step = solve(scatters)
    if step is None:
        step = solve(projectors)
    return descent / rows.sum() if step is None else basis @ step @ basis.T


def _line_search(
    blocks: list[HeldCovariance], root: Floats, step: Floats, barrier: float, value: float
) -> tuple[Floats, float, float]:
    """The root of F(I + t·step)Fᵀ for the longest t that gains, its objective, and the gain."""
    values, vectors = np.linalg.eigh(symmetric(step))
    length = min(1.0, 0.9 / max(-values[0], 1e-300))
    for _ in range(20):
        trial = root @ (vectors * np.sqrt(1 + length * values))
        try:
            reached = _objective(blocks, trial, barrier)
        except np.linalg.LinAlgError:
            reached = np.inf
        if reached <= value:
            return trial, reached, value - reached
        length /= 2
    return root, value, 0.0
