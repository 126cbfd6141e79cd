"""What each site's slopes estimate: Tₘβ, the full slopes projected on the columns that it holds."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from fedquantile.arrays import Bools, Floats
from fedquantile.quantile.ensemble.align import AlignedSite
from fedquantile.quantile.ensemble.covariance import (
    linear_relations,
    loosened,
    maximise,
    merge_patterns,
    unseen_pairs,
)
from fedquantile.quantile.ensemble.information import Information
from fedquantile.quantile.linear import solve_definite, submatrix


class Projection:
    """The covariance Σ of `size` terms, estimated from the sites unless `given`, and its uses.

    `maps[m]` is Σₘₘ⁻¹Σₘ·, from all slopes to those of the terms that site m holds, and
    `designs[m]` is Tₘ, from all slopes to the combinations that it estimates. Only the missing
    terms pass through Σ: a term that is held but constant is simply in no combination.
    """

    def __init__(
        self, sites: Sequence[AlignedSite], size: int, given: Floats | None = None
    ) -> None:
        self.sites, self.size = sites, size
        merged = merge_patterns(site.block for site in sites)
        self.relations = linear_relations(merged, size)
        self._blocks = loosened(merged, self.relations)
        self.estimated = given is None
        self.unseen: Bools = unseen_pairs(merged, size) & self.estimated
        self.covariance = maximise(self._blocks, size) if given is None else given
        self.lacking = [m for m, site in enumerate(sites) if len(site.held) < size]
        self.maps = [self._map(site) for site in sites]
        self.designs = [s.combinations @ one for s, one in zip(sites, self.maps, strict=True)]

    @cached_property
    def information(self) -> Information:
        return Information(self._blocks, self.covariance, self.unseen)

    @property
    def uncertain(self) -> bool:
        """Whether any Tₘ rests on an estimate."""
        return self.estimated and bool(self.lacking)

    def solve_held(self, site: AlignedSite, right: Floats) -> Floats:
        """Σₘₘ⁻¹ right."""
        return solve_definite(submatrix(self.covariance, site.held), right)

    def unexplained(self, m: int, slopes: Floats) -> Floats:
        """v such that vᵀx is the part of the full prediction that site m's terms do not explain."""
        rest = slopes.copy()
        rest[self.sites[m].held] -= self.maps[m] @ slopes
        return rest

    def _map(self, site: AlignedSite) -> Floats:
        result = np.zeros((len(site.held), self.size))
        result[:, site.held] = np.eye(len(site.held))
        lacks = np.delete(np.arange(self.size), site.held)
        if len(lacks):
            result[:, lacks] = self.solve_held(site, self.covariance[np.ix_(site.held, lacks)])
        return result
