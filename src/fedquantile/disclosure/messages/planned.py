"""The part of a summary for one model of a study's plan, or for a formula."""

from collections.abc import Iterable

from fedquantile.disclosure.message import Item, Message, require
from fedquantile.disclosure.messages.moments import Moments
from fedquantile.disclosure.messages.quantile import QuantilePart
from fedquantile.disclosure.screen import RowCounts
from fedquantile.study.column import Column
from fedquantile.study.limits import MAX_FORMULA_LENGTH, MAX_TERMS
from fedquantile.tables.design import Design


class ModelPart(Message, frozen=True, kw_only=True):
    """A site's fit of one model, on that model's own rows.

    `terms` are what the formula makes of `columns`, with the first level that occurs in these rows
    as each reference. The moments and the fit are of `terms`.
    """

    formula: str  # empty for all the study's columns
    rows: RowCounts
    columns: tuple[Column, ...]
    terms: tuple[Column, ...]
    withheld: tuple[str, ...] = ()  # columns and effects that fail the policy on these rows
    smallest_cell: int | None = None  # people in a cell of an interaction, or between two knots
    moments: Moments
    quantile: QuantilePart

    def __post_init__(self) -> None:
        require(len(self.formula) <= 4 * MAX_FORMULA_LENGTH, "a formula is too long")
        names = Design(self.terms).terms
        require(len(set(names)) == len(names) <= MAX_TERMS, "a model's terms repeat, or are many")
        require(len(self.moments.mean) == len(names), "a model's moments do not match its terms")
        require(self.moments.effective_rows <= self.rows.used * 1.000001, "too many effective rows")
        self.quantile.check(self.terms)

    def contents(self) -> list[Item]:
        """The lines of the steward's sheet."""
        return self.moments.contents(self.rows.used) + self.quantile.contents(self.rows.used)


def contents_of_models(models: Iterable[ModelPart]) -> list[Item]:
    """One line for each field, over all models."""
    alike: dict[tuple[str, str], list[Item]] = {}
    for item in (item for model in models for item in model.contents()):
        alike.setdefault((item.field, item.meaning), []).append(item)
    return [
        Item(
            f"models.{field}",
            meaning,
            sum(item.numbers for item in items),
            min(item.fewest_rows for item in items),
            max(item.parameters or 0 for item in items) or None,
            any(item.order_statistics for item in items),
        )
        for (field, meaning), items in alike.items()
    ]
