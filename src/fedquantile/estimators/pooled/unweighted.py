"""FedCP and FedCP-QQ: one threshold for all sites, from one round of sketches."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from fedquantile.conformal.pooled import federated_threshold, sketch, tally
from fedquantile.conformal.pooled_quantiles import quantile_of_quantiles
from fedquantile.estimators.pooled.base import PooledBaseline
from fedquantile.exchange.score_summary import ScoreSummary, Sketch


class _OneRound(PooledBaseline):
    _threshold: ClassVar[Callable[[Sequence[Sketch], float], float]]

    def summarize(self, X: Any, y: Any, *, site: str, predictions: Any = None) -> ScoreSummary:
        """A source's scores, rounded, on rows that its predictor has not seen."""
        data, scores = self._scored(X, y, site, predictions)
        return self._summary(data, sketch=sketch(scores))

    def fit(
        self, X: Any, y: Any, *, sources: Any = None, site: Any = None, predictions: Any = None
    ) -> Self:
        """Take the sources' summaries or their paths. The rows only show the classes."""
        self._fitted_ = self._start(X, y, sources, site, predictions)
        return self

    def conformalize(self, X: Any, y: Any, *, predictions: Any = None) -> Self:
        """Add the target's scores to the sources', and set `thresholds_`, (levels,)."""
        fitted, own = self._fitted("conformalize"), tally(self._calibration(X, y, predictions)[2])
        sketches = [own, *(s.sketch for s in fitted.sources if s.sketch is not None)]
        self._keep([type(self)._threshold(sketches, level) for level in fitted.levels])
        return self


class FedCP(_OneRound):
    """Federated conformal prediction (Lu et al. 2023): one high rank among all sites' scores.

    It wraps each site's `estimator` or `predictions`; `classes=` makes it a classifier.

    >>> import numpy as np
    >>> from fedquantile import Policy
    >>> X, y, zero = np.zeros((99, 1)), np.arange(99.0), np.zeros(99)
    >>> cp = FedCP(policy=Policy(allow_order_statistics=True))
    >>> south = cp.summarize(X, y, site="south", predictions=zero)
    >>> cp = cp.fit(X, y, sources=[south], site="north", predictions=zero)
    >>> cp.conformalize(X, y, predictions=zero).thresholds_
    array([89.])
    """

    guarantee = (
        "Coverage is at least the level for a row from a site drawn with probability proportional "
        "to its rows plus one. Nothing is promised at any one site."
    )
    _threshold = federated_threshold


class FedCPQQ(_OneRound):
    """FedCP-QQ (Humbert et al. 2023): a quantile of the sites' quantiles. It is used as `FedCP`.

    The ranks depend on every site's size, which a source does not know. So its summary holds the
    whole sketch, and the target reads one order statistic from it.
    """

    guarantee = (
        "Coverage is at least the level if all sites' scores have one distribution. Nothing is "
        "promised if they differ."
    )
    _threshold = quantile_of_quantiles
