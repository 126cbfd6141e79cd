"""From a site's labelled rows to a calibrated predictor: at first, and whenever more arrive."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace as replace_fields

from fedquantile.arrays import Bools, Ints
from fedquantile.conformal.calibration import calibrate, sample_of
from fedquantile.conformal.censored import shown_covered
from fedquantile.conformal.comparison import held_out_loss
from fedquantile.conformal.drift import Drift, change_point, references
from fedquantile.conformal.fitting import Sources, fit_target
from fedquantile.conformal.kept import LabelledRows, PrivateRows, joined, repeats
from fedquantile.conformal.learning import Fitting
from fedquantile.conformal.outcomes import conformed, warn_of_unlisted
from fedquantile.conformal.predicting import FittedPredictor
from fedquantile.conformal.predictors.sources import MOST_SOURCES
from fedquantile.conformal.ranks import rows_needed
from fedquantile.conformal.settings import Settings
from fedquantile.errors import DataWarning, InputError, StepError
from fedquantile.notes import recorded, warn, warn_of
from fedquantile.tables.rows import Rows
from fedquantile.tables.splits import one_of_each, pilot_order

_RECENT_ROWS = 200  # a change within so many of an update's last rows may be a passing one
_FEWEST_ALONE = 30


class RowUse(NamedTuple):
    """The positions of the rows that fit, and of those that calibrate unless all fit."""

    fitting: Ints
    aside: Ints | None = None


def row_use(settings: Settings, rows: Rows, sources: Sources, share: float | None = None) -> RowUse:
    first, later = np.arange(sources.earlier), rows.take(slice(sources.earlier, None))
    if share is None and settings.every_row_fits(later, bool(sources.others or sources.earlier)):
        known = np.flatnonzero(later.has_outcome)
        return RowUse(np.r_[first, len(first) + known[pilot_order(len(known), settings.seed)]])
    split = settings.split(later, share)
    return RowUse(np.r_[first, len(first) + split.fitting], len(first) + split.aside)


def fitted(
    settings: Settings, rows: Rows, sources: Sources, use: RowUse
) -> tuple[FittedPredictor, Fitting]:
    """A predictor that is not calibrated yet, and keeps no rows."""
    with recorded() as notes:
        _warn_of_missing(rows)
        predictor, learnt = fit_target(settings, sources, rows, use.fitting, full=use.aside is None)
    warn_of(notes)
    # By size alone, so that no row has a say in which sources a later fit may use.
    largest = sorted(sources.others, key=lambda one: -one.rows.used)[: 2 * MOST_SOURCES]
    kept = None if sources.trained else tuple(sorted(largest, key=lambda one: one.site))
    predictor = replace(predictor, private=PrivateRows(sources=kept))
    return predictor.changed(notes=tuple(note.text for note in notes)), learnt


def calibrated(
    predictor: FittedPredictor,
    settings: Settings,
    rows: Rows,
    use: RowUse,
    learnt: Fitting | None = None,
    *,
    earlier: int = 0,
    original: int | None = None,
    drift: Drift | None = None,
) -> FittedPredictor:
    """With its limits, if any rows are there to set them, and keeping the rows."""
    at, exact, scores = use.aside, None, np.zeros(0)
    if at is None:
        assert learnt is not None
        at, exact = use.fitting[learnt.pilot :], learnt.after_pilot()
    if use.aside is None or len(at):
        if settings.assurance is not None and rows.ids is not None:
            # The beta law is that of independent rows.
            at = at[one_of_each(rows.take(at).people, settings.seed)]
        with recorded() as notes:
            own = warn_of_unlisted(conformed(predictor.kind, rows.take(at)))
            found, exact, scores = calibrate(
                predictor, settings, own, full=use.aside is None, exact=exact, drift=drift
            )
        warn_of(notes)
        usual = rows.take(slice(earlier, None))
        if usual.n_people < len(usual):
            usual = usual.take(one_of_each(usual.people, settings.seed))
        found = replace_fields(
            found,
            notes=tuple(note.text for note in notes),
            columns=references(usual.table, predictor.state.columns),
        )
        predictor = predictor.changed(
            calibration=found,
            confidence_levels=settings.confidence_levels,
            coverage_by=settings.coverage_by,
            assurance=settings.assurance,
        )
    known = np.flatnonzero(rows.has_outcome)
    kept = LabelledRows.of(
        predictor.storable(rows.take(known)),
        np.searchsorted(known, use.fitting),
        np.searchsorted(known, at),
        scores,
        earlier,
        len(known) if original is None else original,
    )
    private = replace_fields(predictor.private or PrivateRows(), exact=exact, labelled=kept)
    return replace(predictor, private=private)


def refitted(
    old: FittedPredictor,
    settings: Settings,
    rows: Rows,
    earlier: int = 0,
    original: int | None = None,
    drift: Drift | None = None,
) -> tuple[FittedPredictor, Fitting]:
    """Fitted and calibrated afresh, with the same sources and the same model of the user's."""
    state, private = old.state, old.kept("Fitting again")[0]
    if private.sources is None:
        raise StepError(
            "This predictor borrows from trained networks, which it cannot ask again. Call "
            "fit_conformalize with them on all the rows."
        )
    classes = list(state.labels) if state.labels and state.ordered_labels else None
    settings = replace(settings, estimator=old.estimator, trains=state.trains, classes=classes)
    if rows.ids is not None:  # no person may both fit and calibrate
        stays = (np.arange(len(rows)) >= earlier) | ~np.isin(rows.people, rows.people[earlier:])
        rows, earlier = rows.take(stays), int(stays[:earlier].sum())
        original = None if original is None else int(stays[:original].sum())
    options = [(rows, earlier)]
    recent = rows.take(slice(earlier, None))
    if drift and earlier and recent.n_people >= _FEWEST_ALONE and not settings.learns_nothing(rows):
        options.append((recent, 0))
    fits: list[Any] = []
    for some, first in options:
        sources = Sources(state.site, private.sources, earlier=first, changed=drift is not None)
        use = row_use(settings, some, sources)
        with recorded():  # the first fit has warned of the sources and the columns
            fits.append((*fitted(settings, some, sources, use), use, earlier - first))
    if len(fits) > 1:
        # The rows from before a change may still teach much, or may now mislead.
        fits.sort(key=lambda fit: held_out_loss(fit[1], settings.confidence_levels[0]))
    new, learnt, use, skipped = fits[0]
    use = RowUse(use.fitting + skipped, None if use.aside is None else use.aside + skipped)
    new = calibrated(
        new, settings, rows, use, learnt, earlier=earlier, original=original, drift=drift
    )
    now = {record.source: record for record in new.state.sources}
    records = tuple(
        replace_fields(now.get(one.source, one), digest=one.digest) for one in state.sources
    )
    assert new.state.calibration is not None
    found = replace_fields(new.state.calibration, cross_fitted=state.trains)
    same: dict[str, Any] = {"outcome": state.outcome, "probe": state.probe, "sources": records}
    if state.extents and drift is None and not new.state.columns:
        same["extents"] = state.extents
    return new.changed(calibration=found, **same), learnt


def updated(old: FittedPredictor, settings: Settings, new: Rows) -> tuple[FittedPredictor, Fitting]:
    """With these further rows, which are in the order of time."""
    state, (_, kept, rows) = old.state, old.kept("An update")
    assert state.calibration is not None
    _warn_of_missing(new)
    if not len(new := old.storable(new.take(new.has_outcome))):
        raise InputError("No new row has an outcome, so there is nothing to update with.")
    if (new.ids is None) != (rows.ids is None):
        raise InputError("Give groups= to both the first fit and update, or to neither.")
    if count := repeats(rows, new, state.columns):
        raise InputError(
            f"{count} of the {len(new)} rows repeat one that the predictor already has, and would "
            "count twice. Give only the rows that have come since the last update."
        )
    every, own = joined(rows, new), conformed(old.kind, new)
    drift, earlier = state.calibration.drift, kept.earlier
    with recorded():
        scores = state.calibrator.limits(sample_of(old, settings, own)).scores
        if drift:
            highest = int(np.argmax(state.confidence_levels))
            drift = drift.after(hits_of(old, own)[:, highest], state.confidence_levels[highest])
    places = np.r_[kept.calibrating, len(rows) + np.arange(len(new))]
    # In the order of time, and only each person's last row, since the test needs independent ones.
    order = np.argsort(-places)
    order = order[np.sort(np.unique(every.people[places[order]], return_index=True)[1])][::-1]
    change = change_point(np.r_[kept.scores, scores][order], places[order], kept.original)
    if change is not None:
        needed = rows_needed(max(settings.confidence_levels), settings.assurance)
        fewest = max(min(len(new), _RECENT_ROWS), 2 * needed + 1)
        last = np.sort(np.unique(every.people[::-1], return_index=True)[1])
        start = len(every) - 1 - last[min(fewest, len(last)) - 1]
        earlier, drift = max(earlier, min(change, int(start))), drift or Drift()
    return refitted(old, settings, every, earlier, kept.original, drift)


def hits_of(predictor: FittedPredictor, rows: Rows) -> Bools:
    """(rows, levels): whether each outcome is covered; a censored time, unless it shows a miss."""
    regions = predictor.regions(rows)[1]
    if rows.classes:
        hits: Bools = regions[np.arange(len(rows)), rows.y] & (rows.y >= 0)[:, None]
        return hits
    event = np.ones(len(rows), bool) if rows.event is None else rows.event
    return np.column_stack([shown_covered(rows.y, event, *ends)[1] for ends in regions.T])


def _warn_of_missing(rows: Rows) -> None:
    if missing := np.count_nonzero(~rows.has_outcome):
        warn(
            DataWarning,
            f"{missing} of {len(rows)} rows have no outcome and are left out. The guarantee is for "
            "rows like those whose outcome is known.",
            topic="Some rows have no outcome. The guarantee is for rows like those that have one.",
        )
