"""What combining summaries gives, in the user's units. It is all that a saved model needs."""

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.exchange.message import Message, require
from fedquantile.schema.design import terms
from fedquantile.schema.study import Column


class SiteMoments(Message, frozen=True, kw_only=True):
    """A site's held terms beside the joined covariance."""

    mean: Floats
    spread: Floats
    correlation_gap: Floats  # the largest difference in a correlation with another term
    unusual: Bools

    def __post_init__(self) -> None:
        size = len(self.expect("mean", (None,)))
        for field in ("spread", "correlation_gap", "unusual"):
            self.expect(field, (size,))


class SiteResult(Message, frozen=True, kw_only=True):
    """One site's model, on the terms at positions `held`. Arrays have a row for each quantile."""

    name: str
    held: Ints
    moments: SiteMoments
    level: Floats  # the quantile at the site's means
    slopes: Floats
    errors: Floats
    own_slopes: Floats
    own_errors: Floats  # infinite where the site alone does not estimate the term
    misfit: Floats
    misfit_df: int
    shift: Floats | None  # of all slopes without this site; None if they would not be identified

    def __post_init__(self) -> None:
        count, size = len(self.expect("level", (None,))), len(self.expect("held", (None,)))
        require(len(self.moments.mean) == size, "a site's moments do not match its terms")
        for field in ("slopes", "errors", "own_slopes"):
            self.expect(field, (count, size))
        self.expect("own_errors", (count, size), finite=False)
        self.expect("misfit", (count,))
        if self.shift is not None:
            self.expect("shift", (count, None))

    @property
    def intercept(self) -> Floats:
        result: Floats = self.level - self.slopes @ self.moments.mean
        return result


class Result(Message, frozen=True, kw_only=True):
    """The model on the terms at positions `varying` among those of `columns`.

    Each row of `estimates` is an intercept and the slopes, and `covariance` is that of all rows
    laid end to end. Where `refusal` gives a reason, they are one of many solutions.
    """

    quantiles: Floats
    columns: tuple[Column, ...]
    varying: Ints
    estimates: Floats
    covariance: Floats
    df: Floats  # of each estimate's t distribution
    errors: str  # how the covariance was found
    refusal: str | None
    unseen_pairs: tuple[tuple[str, str], ...]
    exact_intercept: bool
    column_mean: Floats
    column_covariance: Floats
    misfit_df: int
    misfit_error_df: Floats  # the denominator's, for the error in the weights
    between_sites: Floats | None  # the standard deviation of each slope over sites
    sites: tuple[SiteResult, ...]

    def __post_init__(self) -> None:
        count, size = len(self.expect("quantiles", (None,))), len(self.expect("varying", (None,)))
        require(count > 0 and len(self.sites) > 0, "there is no quantile or no site")
        require(bool(((self.quantiles > 0) & (self.quantiles < 1)).all()), "a quantile is not one")
        _require_positions(self.varying, len(terms(self.columns, reference=True)))
        self.expect("estimates", (count, size + 1))
        covariance = self.expect("covariance", (count * (size + 1),) * 2)
        require(bool((covariance.diagonal() >= 0).all()), "a variance is negative")
        for field, shape in (("df", (count, size + 1)), ("misfit_error_df", (count,))):
            require(bool((self.expect(field, shape, finite=False) > 0).all()), f"{field} is low")
        self.expect("column_mean", (size,))
        self.expect_covariance("column_covariance", size)
        if self.between_sites is not None:
            self.expect("between_sites", (count, size))
        for site in self.sites:
            _require_positions(site.held, size)
            fits = len(site.level) == count and (site.shift is None or site.shift.shape[1] == size)
            require(fits, "a site's results do not match the model")

    @property
    def terms(self) -> tuple[str, ...]:
        names = terms(self.columns, reference=True)
        return tuple(names[j] for j in self.varying)


def _require_positions(positions: Ints, size: int) -> None:
    ordered = bool((positions[1:] > positions[:-1]).all())
    require(ordered and bool(((positions >= 0) & (positions < size)).all()), "a term is unknown")
