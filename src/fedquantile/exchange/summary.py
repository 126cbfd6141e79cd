"""The one file that a site releases."""

from typing import Any, ClassVar

from fedquantile.exchange import codec
from fedquantile.exchange.conformal_part import ConformalPart
from fedquantile.exchange.message import Item, Message, require
from fedquantile.exchange.moments import Moments, moments_of
from fedquantile.exchange.policy import Policy
from fedquantile.exchange.predictor_part import PredictorPart
from fedquantile.exchange.quantile_part import QuantilePart
from fedquantile.exchange.screen import MAX_SITE_NAME, RowCounts, SiteData
from fedquantile.files import FilePath
from fedquantile.schema.design import terms
from fedquantile.schema.names import column_key
from fedquantile.schema.study import Column, Task

MAX_TERMS = 1000
PARTS = ("quantile", "conformal", "predictor")


class Summary(Message, kw_only=True):
    """What one site releases. It is frozen, and `summarize` makes it.

    `site` is its name, `columns` those it holds, with the levels that occur, and `rows.used` and
    `rows.left_out` its counts. The other fields follow the file format, and are not for programs.
    """

    KIND: ClassVar[str] = "summary"

    site: str
    study: str | None  # the fingerprint
    task: Task
    rows: RowCounts
    columns: tuple[Column, ...]
    classes: tuple[str, ...] = ()
    sparse: tuple[str, ...] = ()
    withheld: tuple[str, ...] = ()
    policy: Policy
    moments: Moments
    quantile: QuantilePart | None = None
    conformal: ConformalPart | None = None
    predictor: PredictorPart | None = None

    def __post_init__(self) -> None:
        require(0 < len(self.site) <= MAX_SITE_NAME, "the site's name is empty or too long")
        names = terms(self.columns)
        require(len(names) <= MAX_TERMS, f"it has more than the limit of {MAX_TERMS} terms")
        keys = {column_key(column.name) for column in self.columns}
        distinct = len(keys) == len(self.columns) and len(set(names)) == len(names)
        require(distinct, "two columns or terms have the same name")
        require(len(self.moments.mean) == len(names), "the moments do not match the columns")
        require(self.moments.effective_rows <= self.rows.used * 1.000001, "too many effective rows")
        require(len(set(self.classes)) == len(self.classes), "a class is listed twice")
        require(bool(self.classes) == (self.task == "classification"), "classes belie the task")
        if self.predictor is not None:
            outputs = max(len(self.classes), 1)
            require(self.predictor.outputs == outputs, "the models do not match the classes")
        for part in parts_of(self).values():
            part.check(self.columns)

    def save(self, path: FilePath) -> None:
        """Write the summary as JSON; `fedquantile.load` reads it."""
        codec.save(self, path)

    def __repr__(self) -> str:
        return (
            f"Summary(site={self.site!r}, rows={self.rows.used}, left_out={self.rows.left_out}, "
            f"columns={[column.name for column in self.columns]}, parts={list(parts_of(self))})"
        )


def summarize_site(
    data: SiteData,
    *,
    quantile: QuantilePart | None = None,
    conformal: ConformalPart | None = None,
    predictor: PredictorPart | None = None,
    moments: Moments | None = None,
) -> Summary:
    """A site's summary, as a reader of its file will have it. `moments` saves computing them."""
    summary = Summary(
        site=data.site,
        study=data.study.fingerprint if data.study else None,
        task="classification" if data.classes else "regression",
        rows=data.counts,
        columns=data.table.columns,
        classes=data.classes,
        sparse=data.sparse,
        withheld=tuple(data.withheld),
        policy=data.policy,
        moments=moments_of(data) if moments is None else moments,
        quantile=quantile,
        conformal=conformal,
        predictor=predictor,
    )
    return codec.through_bytes(summary)


def parts_of(summary: Summary) -> dict[str, Any]:
    """The parts that a summary has, by name."""
    return {name: part for name in PARTS if (part := getattr(summary, name)) is not None}


def digest(summary: Summary) -> str:
    """The SHA-256 checksum that the summary's file carries."""
    return codec.checksum(codec.to_body(summary))


def contents(summary: Summary) -> list[Item]:
    """Every field that rests on the site's rows, for the steward's sheet."""
    rows = summary.rows.used
    items = summary.moments.contents(rows)
    return items + [item for part in parts_of(summary).values() for item in part.contents(rows)]
