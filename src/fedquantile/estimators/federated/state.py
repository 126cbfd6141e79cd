"""A combined model as it is kept and saved: results and provenance, but no summary and no row."""

from typing import ClassVar, Literal, TypeAlias

from fedquantile.estimators.notes import Note
from fedquantile.exchange.message import Item, Message, require
from fedquantile.exchange.policy import Policy
from fedquantile.exchange.screen import RowCounts
from fedquantile.exchange.summary import Summary, contents, digest, parts_of
from fedquantile.quantile.result import Result
from fedquantile.schema.study import Study

Method: TypeAlias = Literal["one-shot", "iterative", "exact"]


class Release(Message, frozen=True, kw_only=True):
    """What one site's summary was."""

    site: str
    checksum: str
    rows: RowCounts
    columns: tuple[str, ...]
    sparse: tuple[str, ...]
    withheld: tuple[str, ...]
    policy: Policy
    parts: tuple[str, ...]
    items: tuple[Item, ...]

    @classmethod
    def of(cls, summary: Summary) -> "Release":
        return cls(
            site=summary.site,
            checksum=digest(summary),
            rows=summary.rows,
            columns=tuple(column.name for column in summary.columns),
            sparse=summary.sparse,
            withheld=summary.withheld,
            policy=summary.policy,
            parts=tuple(parts_of(summary)),
            items=tuple(contents(summary)),
        )


class State(Message, frozen=True, kw_only=True):
    """Everything that a fitted `FederatedQuantileRegressor` knows."""

    KIND: ClassVar[str] = "quantile-model"

    study: Study | None
    listed: bool  # whether arrays have a leading axis over quantiles
    method: Method = "one-shot"
    rounds: int = 1
    weights: str
    given_covariance: bool
    conditional_independence: bool
    result: Result
    releases: tuple[Release, ...]
    left_out: dict[str, str]  # sites that took no part, with the reason
    notes: tuple[Note, ...]

    def __post_init__(self) -> None:
        names = [site.name for site in self.result.sites]
        require([release.site for release in self.releases] == names, "the sites do not match")
        require(len(set(names)) == len(names), "a site is listed twice")
        require(self.listed or len(self.result.quantiles) == 1, "several quantiles need a list")
