"""The density ratio by which CPlab and CPhet weight scores, from each site's Gaussian model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace
from scipy.linalg import solve_triangular
from scipy.special import softmax

from fedquantile.arrays import Floats, Ints
from fedquantile.disclosure.messages.scores import Density, Ratio
from fedquantile.study.column import Column
from fedquantile.study.names import column_key, match_levels
from fedquantile.tables.design import Design, fill_cells
from fedquantile.tables.table import Table

# Rows' worth of the all-site estimate that is added to each site's.
_PRIOR_FOR_MEAN = 2.0
_PRIOR_FOR_COVARIANCE = 10.0  # for each coordinate


def fit_density(table: Table, y: Any, classes: tuple[str, ...]) -> Density:
    """From complete rows. `y` is floats, or positions in `classes`, which all occur."""
    points = Design(table.columns).encode(table)
    points, labels = (points, y) if classes else (np.c_[points, y], np.zeros(len(y), np.int64))
    means = np.array([points[labels == label].mean(axis=0) for label in range(len(classes) or 1)])
    centred = points - means[labels]
    counts = np.bincount(labels).astype(float)
    return Density(table.columns, classes, counts, means, centred.T @ centred / len(y))


def fit_density_ratio(
    target: str, own: Density, rows: int, sources: Sequence[Density], classes: tuple[str, ...]
) -> Ratio:
    """The sites' densities on the columns that all hold, each shrunk towards their average.

    `rows` is the number of the target's scores among all sites'.
    """
    columns = _shared_columns([own, *sources])
    sites = [_aligned(density, columns, classes) for density in (own, *sources)]
    counts, means, covariances = (np.array(part) for part in zip(*sites, strict=True))
    sizes, dimension = counts.sum(axis=1), means.shape[2]
    centre = np.einsum("kc,kcd->d", counts, means) / sizes.sum()
    totals = counts.sum(axis=0)[:, None]
    by_class = centre + np.einsum("kc,kcd->cd", counts, means - centre) / np.maximum(totals, 1)
    common = np.average(covariances, axis=0, weights=sizes)
    # Keeps the covariance definite when a column is constant, or levels add up to one.
    between = np.einsum("kc,kcd->d", counts, np.square(means - centre)) / sizes.sum()
    floor = 1e-3 * (np.diag(common) + between) + 1e-20 * np.square(centre)
    floor = np.diag(np.where(floor > 0, floor, 1))
    densities = []
    for k, scores in enumerate([rows, *sizes[1:]]):
        trust = (counts[k] / (counts[k] + _PRIOR_FOR_MEAN))[:, None]
        share = sizes[k] / (sizes[k] + _PRIOR_FOR_COVARIANCE * dimension)
        densities.append(
            Density(
                columns,
                classes,
                scores * (counts[k] + 0.5) / (counts[k] + 0.5).sum(),
                by_class + trust * (means[k] - by_class),
                share * covariances[k] + (1 - share) * common + floor,
            )
        )
    return Ratio(target, tuple(densities))


def weights(ratio: Ratio, table: Table, y: Any) -> Floats:
    """n₀p₀ / Σ nₖpₖ at each row: the target's density over all sites', scaled to be at most 1.

    `y` is (n,) or (m, n): outcomes, or positions in the ratio's classes (−1 has weight 1).
    An empty cell counts as the target's mean.
    """
    own = ratio.densities[0]
    features = Design(own.columns).encode(table)
    usual = np.average(own.means, axis=0, weights=own.counts)[: features.shape[1]]
    fill_cells(features, usual)
    result = []
    for outcomes in np.atleast_2d(y):
        labels = outcomes if own.classes else np.zeros(len(outcomes), np.int64)
        points = features if own.classes else np.c_[features, outcomes]
        logs = np.array([_log_density(density, points, labels) for density in ratio.densities])
        result.append(np.where(labels < 0, 1, softmax(logs, axis=0)[0]))
    return np.reshape(result, np.shape(y))


def _log_density(density: Density, points: Floats, labels: Ints) -> Floats:
    log_count = np.log(density.counts)[labels]
    if not points.shape[1]:
        return log_count
    root = np.linalg.cholesky(density.covariance)
    z = solve_triangular(root, (points - density.means[labels]).T, lower=True)
    distance = np.square(np.clip(z, -1e100, 1e100)).sum(axis=0)
    return log_count - distance / 2 - np.log(np.diag(root)).sum()


def _shared_columns(densities: Sequence[Density]) -> tuple[Column, ...]:
    """The first site's columns and levels, less those that any other lacks."""
    shared = []
    for column in densities[0].columns:
        key = (column_key(column.name), column.type)
        held = [c for d in densities for c in d.columns if (column_key(c.name), c.type) == key]
        levels = tuple(level for level in column.levels if all(level in c.levels for c in held))
        if len(held) == len(densities) and (levels or not column.levels):
            shared.append(replace(column, levels=levels))
    return tuple(shared)


def _aligned(
    density: Density, columns: tuple[Column, ...], classes: tuple[str, ...]
) -> tuple[Floats, Floats, Floats]:
    """A site's counts, means and covariance for these columns and classes."""
    kept = Design(columns).positions_in(Design(density.columns)).tolist()
    kept += [] if classes else [-1]
    counts, means = np.zeros(len(classes) or 1), np.zeros((len(classes) or 1, len(kept)))
    for j, place in enumerate(match_levels(density.classes, classes) if classes else [0]):
        if place >= 0:
            counts[place], means[place] = density.counts[j], density.means[j, kept]
    return counts, means, density.covariance[kept][:, kept]
