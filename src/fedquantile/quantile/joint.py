"""The covariance of fits at many quantiles, in a size that grows in proportion to their number."""

import numpy as np

from fedquantile.arrays import Floats, Ints
from fedquantile.linear import symmetric

MOST_LINKED = 9


def linked_quantiles(quantiles: Floats) -> Ints:
    """The positions of those whose fits' covariances with each other are kept: all, or a spread."""
    ranks = np.linspace(0, len(quantiles) - 1, min(len(quantiles), MOST_LINKED))
    return np.sort(np.argsort(quantiles)[np.rint(ranks).astype(int)])


class JointCovariance:
    """Each fit's own covariance in `blocks`, and in `strip` that with each of the `linked` fits."""

    def __init__(self, count: int, width: int, linked: Ints) -> None:
        self.linked = linked
        self.blocks = np.zeros((count, width, width))
        self.strip = np.zeros((count, width, len(linked), width))

    def add(self, left: Floats, right: Floats, factors: Floats | None = None) -> Floats:
        """Add factors[p, q] left[p] right[q]ᵀ for quantiles p and q. Returns the added blocks."""
        own = left @ right.transpose(0, 2, 1)
        across = np.tensordot(left, right[self.linked], (2, 2))
        if factors is not None:
            own *= factors.diagonal()[:, None, None]
            across *= factors[:, None, self.linked, None]
        self.blocks = self.blocks + own
        self.strip += across
        return own

    def add_to_first(self, matrix: Floats) -> None:
        """Add a covariance over quantiles of each fit's first entry."""
        self.blocks[:, 0, 0] += matrix.diagonal()
        self.strip[:, 0, :, 0] += matrix[:, self.linked]

    def transform(self, maps: Floats, centre: Floats | None = None) -> None:
        """For the fits c + maps[q] (fit[q] − c), where c is `centre` times the linked fits."""
        blocks = maps @ self.blocks @ maps.transpose(0, 2, 1)
        strip = _between(maps, self.strip, maps[self.linked])
        if centre is None:
            self.blocks, self.strip = blocks, strip
            return
        rest = np.eye(maps.shape[1]) - maps
        with_centre = np.einsum("qiaj,a->qij", self.strip, centre)
        half = maps @ with_centre + rest @ np.tensordot(centre, with_centre[self.linked], 1) / 2
        self.blocks, self.strip = blocks, strip
        self.add(half, rest)
        self.add(rest, half)

    def keep(self, kept: Ints, linked: Ints) -> None:
        """Keep only these fits, and of them as linked those at `linked`, which must have been."""
        places = np.searchsorted(self.linked, kept[linked])
        self.blocks, self.strip = self.blocks[kept], self.strip[kept][:, :, places]
        self.linked = linked

    @property
    def among_linked(self) -> Floats:
        """The covariance of the linked fits, laid end to end."""
        return symmetric(self.strip[self.linked].reshape(self.strip[0, 0].size, -1))

    @property
    def blocks_beyond(self) -> Floats | None:
        """The `blocks`, unless `among_linked` has them all."""
        return None if len(self.linked) == len(self.blocks) else symmetric(self.blocks)


def _between(left: Floats, middle: Floats, right: Floats) -> Floats:
    """left[p] middle[p, :, q] right[q]ᵀ."""
    product = left[:, None] @ middle.transpose(0, 2, 1, 3) @ right.transpose(0, 2, 1)
    return product.transpose(0, 2, 1, 3)
