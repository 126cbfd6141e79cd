"""Why the sites may not determine the model on all columns, in words that name the way on."""

from collections.abc import Sequence

import numpy as np

from fedquantile.errors import quoted
from fedquantile.notes import option
from fedquantile.quantile.ensemble.align import Aligned
from fedquantile.quantile.ensemble.projection import Projection

_MOST_PAIRS = 12
_WHAT_REMAINS = "Each site's own model is identified: see predict(X, site=) and site_slopes()."


def refusal(aligned: Aligned, projection: Projection, independent: bool) -> str | None:
    """The reason that the full coefficients are not identified, or None if they are."""
    names = aligned.terms
    if len(projection.relations):
        involved = np.flatnonzero(np.abs(projection.relations).max(axis=0) > 1e-4)
        return (
            f"The terms {quoted([names[j] for j in involved], 20)} are collinear within every site "
            "that holds them all, so their coefficients are not identified. Remove "
            f"{len(projection.relations)} of them, or merge levels. {_WHAT_REMAINS}"
        )
    if projection.unseen.any() and not independent:
        pairs = listed(unseen_pairs(aligned, projection))
        return (
            f"No site holds these pairs together, with both varying: {pairs}. Their covariance is "
            "unknown, so the coefficients on all columns are not identified. "
            f"Supply {option('covariance')}, or declare "
            f"{option('conditional_independence', True)} if each pair is unrelated given the "
            f"other columns. {_WHAT_REMAINS}"
        )
    return None


def unseen_pairs(aligned: Aligned, projection: Projection) -> tuple[tuple[str, str], ...]:
    """The pairs of terms that no site sees together."""
    names = aligned.terms
    return tuple((names[j], names[k]) for j, k in np.argwhere(np.triu(projection.unseen)))


def listed(pairs: Sequence[tuple[str, str]]) -> str:
    """Pairs of terms for a message."""
    text = ", ".join(f"({quoted(pair)})" for pair in pairs[:_MOST_PAIRS])
    return text + (f" and {len(pairs) - _MOST_PAIRS} more" if len(pairs) > _MOST_PAIRS else "")
