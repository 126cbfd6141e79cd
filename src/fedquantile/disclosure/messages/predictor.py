"""The point and scale models that a site releases."""

from collections.abc import Sequence

from msgspec import UNSET, UnsetType, field

from fedquantile.arrays import Floats
from fedquantile.disclosure.message import Message, require
from fedquantile.disclosure.messages.conformal import MAX_SKEW
from fedquantile.disclosure.messages.models import (
    MAX_OUTPUTS,
    LentModel,
    Link,
    Smooth,
    Trees,
    check_model,
    expect_within,
)
from fedquantile.study.column import Column
from fedquantile.tables.design import Design

FAMILIES = ("linear", "smooth", "trees")


class PredictorPart(Message, kw_only=True):
    """Up to three models of the outcome, on the summary's terms, and one of their errors' size.

    A regression has a `link`. Its `scale` gives the log of the absolute error on the link's scale,
    and reads two more terms: the point prediction and, except in format 1, the row's distance from
    the mean. A classification's models give log odds.
    """

    link: Link | None
    # The best constant: (1,) on the link's scale, or each class's log share.
    constant: Floats = field(name="level")
    skill: float  # the share of that constant's loss that the models remove, out of fold
    fewest_rows: int  # of a level, a class or a knot
    linear: Smooth | None = None
    smooth: Smooth | None = None
    trees: Trees | None = None
    scale: Smooth | None = None
    skew: float | UnsetType = UNSET  # of the errors on the link's scale; format 1 has none

    def __post_init__(self) -> None:
        outputs = len(expect_within(self, "constant", (None,), 100))
        require(0 < outputs <= MAX_OUTPUTS, f"there must be 1 to {MAX_OUTPUTS} outputs")
        require(self.link is None or outputs == 1, "a regression has one output")
        require(self.link is not None or self.scale is None, "a classification has no scale")
        require(abs(self.skew or 0) <= MAX_SKEW, "skew is out of range")
        require(-1 <= self.skill <= 1, "skill is out of range")
        require(1 <= self.fewest_rows < 10**12, "fewest_rows is out of range")

    @property
    def outputs(self) -> int:
        return len(self.constant)

    @property
    def models(self) -> tuple[LentModel | None, ...]:
        """The point models, in the order of `FAMILIES`."""
        return self.linear, self.smooth, self.trees

    def check(self, columns: Sequence[Column]) -> None:
        self.check_terms(len(Design(columns).terms))

    def check_terms(self, size: int) -> None:
        for name, model in zip(FAMILIES, self.models, strict=True):
            check_model(model, name, size, self.outputs)
        check_model(self.scale, "scale", size + (1 if self.skew is UNSET else 2), 1)
