"""The rows that a predictor keeps at its site, apart from all that may leave it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import pandas as pd

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.conformal.full import CalibrationRows
from fedquantile.disclosure.message import MAX_MAGNITUDE, Message, require
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import InputError
from fedquantile.study.column import Column
from fedquantile.study.study import Task
from fedquantile.tables.arguments import as_groups
from fedquantile.tables.design import Design, union_columns
from fedquantile.tables.rows import Predictions, Rows
from fedquantile.tables.splits import MOST_ROWS
from fedquantile.tables.table import Table, in_listed_order

NOTICE = "THIS FILE HOLDS ROWS OF DATA. Keep it at the site; the predictor works without it."
_MOST_CELLS = 1_000_000
_FEWEST_KEPT = 4000  # half of these hold all the rows of full conformal prediction


class LabelledRows(Message, kw_only=True):
    """The site's rows with an outcome, oldest first, and what each was used for."""

    columns: tuple[Column, ...]
    cells: Floats  # (columns, rows): a number or a level's position, and infinity if empty
    y: Floats
    classes: tuple[str, ...]
    event: Bools | None
    ids: tuple[str, ...] | None
    predictions: Floats | None  # a user's, (rows, values)
    fitted: Bools
    calibrating: Ints  # the positions of the calibration rows
    scores: Floats  # theirs, with which new rows are compared
    earlier: int  # so many of the first rows may fit, but never calibrate
    original: int  # so many did not come by an update, and have no order in time

    def __post_init__(self) -> None:
        rows = len(self.expect("y", (None,)))
        cells = self.expect("cells", (len(self.columns), rows), finite=False)
        self.expect("fitted", (rows,))
        at = self.expect("calibrating", (None,))
        self.expect("scores", (len(at),), finite=False)
        for name, shape in (("event", (rows,)), ("predictions", (rows, None))):
            if getattr(self, name) is not None:
                self.expect(name, shape)
        coded = [*zip(cells, (c.levels for c in self.columns), strict=True), (self.y, self.classes)]
        fits = all(np.isin(v, range(-1, len(levels))).all() for v, levels in coded if levels)
        fits &= self.ids is None or len(self.ids) == rows
        fits &= 0 <= self.earlier <= rows and 0 <= self.original <= rows
        require(fits and bool(((at >= 0) & (at < rows)).all()), "a position is out of range")

    @classmethod
    def of(
        cls,
        rows: Rows,
        fitted: Ints,
        calibrating: Ints,
        scores: Floats,
        earlier: int,
        original: int,
    ) -> "LabelledRows":
        """Of very many rows, the latest are kept, and the calibration rows before the others."""
        n, rng = len(rows), np.random.default_rng(0)
        # A table may be sorted by anything, so its rows are given up in a random order.
        age = np.r_[rng.permutation(earlier), np.arange(earlier, n)]
        age[earlier:original] = rng.permutation(age[earlier:original])
        most = int(np.clip(_MOST_CELLS // (len(rows.table.columns) + 1), _FEWEST_KEPT, MOST_ROWS))
        age[calibrating[np.argsort(age[calibrating])[-most // 2 :]]] += n
        kept = np.sort(np.argsort(age)[-most:])
        rows, still = rows.take(kept), np.isin(calibrating, kept)
        cells = np.reshape(rows.table.values, (len(rows.table.columns), len(kept))).astype(float)
        given = rows.predictions
        return cls(
            columns=rows.table.columns,
            cells=np.where(np.isnan(cells), np.inf, cells.clip(-MAX_MAGNITUDE, MAX_MAGNITUDE)),
            y=rows.y.astype(float),
            classes=rows.classes,
            event=rows.event,
            ids=None if rows.ids is None else tuple(map(str, rows.ids)),
            predictions=None if given is None else np.column_stack([given.values]),
            fitted=np.isin(kept, fitted),
            calibrating=np.searchsorted(kept, calibrating[still]),
            scores=scores[still],
            earlier=int(np.searchsorted(kept, earlier)),
            original=int(np.searchsorted(kept, original)),
        )

    def rows(self, task: Task, names: tuple[str, ...], classes: tuple[str, ...]) -> Rows:
        """`names` are those of all the given columns, and `classes` those of the predictions."""
        n, given = len(self.y), None
        values = tuple(
            cells.astype(np.int64) if column.levels else np.where(np.isinf(cells), np.nan, cells)
            for column, cells in zip(self.columns, self.cells, strict=True)
        )
        if (stored := self.predictions) is not None:
            given = Predictions(
                stored if stored.shape[1] > 1 else stored.ravel(), None, classes or None
            )
        ids = None if self.ids is None else np.array(self.ids, object)
        return Rows(
            task=task,
            table=Table(self.columns, values, n, names),
            y=self.y if task == "regression" else self.y.astype(np.int64),
            classes=self.classes,
            event=self.event,
            weights=np.ones(n),
            people=np.arange(n) if ids is None else as_groups(ids),
            ids=ids,
            predictions=given,
        )


class PrivateRows(Message, dict=True):
    """What is saved beside a predictor, and left out of every copy of it."""

    KIND: ClassVar[str] = "private-rows"

    notice: str = NOTICE
    exact: CalibrationRows | None = None  # after full conformal prediction of intervals
    labelled: LabelledRows | None = None
    sources: tuple[Summary, ...] | None = None  # with which to fit again; None for networks


def joined(first: Rows, second: Rows) -> Rows:
    """The rows of both, which have the same roles."""
    columns = union_columns({"kept": first.table.columns, "new": second.table.columns})
    values = []
    for column in columns:
        parts = [
            Design([column]).conformed(one.table).values[0]
            if one.table.select([column.name]).columns
            else np.full(len(one), -1 if column.levels else np.nan)
            for one in (first, second)
        ]
        values.append(np.concatenate(parts))
    n, y, classes = len(first) + len(second), second.y, first.classes
    if second.classes:
        y, classes = in_listed_order(y, second.classes, classes)
    ids = None if first.ids is None else np.r_[first.ids, second.ids]
    given: Predictions | None = first.predictions
    return replace(
        first,
        table=Table(columns, tuple(values), n, first.table.given),
        y=np.r_[first.y, y],
        classes=classes,
        event=None if first.event is None else np.r_[first.event, second.event],
        weights=np.ones(n),
        people=np.arange(n) if ids is None else as_groups(ids),
        ids=ids,
        predictions=given and given._replace(values=np.r_[given.values, second.predicted.values]),
    )


def repeats(old: Rows, new: Rows, columns: Sequence[Column]) -> int:
    """How many new rows repeat an old one, if that is far more than chance."""
    before, after = _marks(old, columns), _marks(new.with_classes(old.classes), columns)
    if old.ids is not None and new.ids is not None:
        after = after[np.isin(new.ids, old.ids)]  # other people may well have the same values
    found, size = np.count_nonzero(np.isin(after, before)), max(len(before), 1)
    # By Good and Turing, a new row repeats an old one about as often as an old one does.
    chance = 1 - np.count_nonzero(np.unique(before, return_counts=True)[1] == 1) / size
    expected = len(after) * (chance + 3 / size)
    # Chance would bring back the same few rows, and not nearly every one of them.
    every = chance == 0 and len(before) >= 10 and np.isin(before, after).all()
    return int(found) if every or found > 2 * expected + 5 else 0


def refuse_fitting_rows(fitting: Rows, rows: Rows, columns: Sequence[Column]) -> None:
    """Refuse calibration rows, or groups of them, that have fitted."""
    if fitting.ids is not None and rows.ids is not None:
        if shared := len(set(fitting.ids) & set(rows.ids)):
            raise InputError(
                f"{shared} groups have rows among both the fitting and the calibration rows, "
                "which voids the guarantee. Split by group, or use fit_conformalize."
            )
    elif count := repeats(fitting, rows, columns):
        raise InputError(
            f"{count} of the {len(rows)} calibration rows repeat a fitting row, which voids the "
            "guarantee. Calibrate on other rows, or use fit_conformalize, and update for rows that "
            "come later. If they are other people, show it by passing groups= to both steps."
        )


def _marks(rows: Rows, columns: Sequence[Column]) -> np.ndarray:
    """A hash of each row, in single precision so that it survives a text file."""
    marks = np.zeros(len(rows), np.uint64)
    given = () if rows.predictions is None or columns else np.c_[rows.predictions.values].T
    for values in (rows.y, *Design(columns).encode(rows.table).T, *given):
        single = np.clip(values, -1e38, 1e38).astype(np.float32)
        marks = marks * np.uint64(1_000_003) ^ pd.util.hash_array(single)
    return marks
