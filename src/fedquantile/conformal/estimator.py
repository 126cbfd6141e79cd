"""The steps that the conformal regressor and classifier share: summarize, fit, conformalize."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from msgspec.structs import replace as replace_fields

from fedquantile.conformal.censored import Times
from fedquantile.conformal.fitted import FittedConformal
from fedquantile.conformal.fitting import open_sources
from fedquantile.conformal.kept import joined, refuse_fitting_rows
from fedquantile.conformal.monitoring import Monitored, monitored
from fedquantile.conformal.outcomes import calibration_rows, conformed
from fedquantile.conformal.predicting import FittedPredictor
from fedquantile.conformal.protocols import TrainedSources
from fedquantile.conformal.settings import settings_of
from fedquantile.conformal.source import prediction_parts
from fedquantile.conformal.updating import (
    RowUse,
    calibrated,
    fitted,
    hits_of,
    refitted,
    row_use,
    updated,
)
from fedquantile.conformal.users_model import ModelProbe, cross_fitted, refuse_training_rows
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.screen import site_name
from fedquantile.disclosure.site import Log, Site
from fedquantile.errors import CalibrationWarning, InputError, quoted
from fedquantile.metrics import row_scores
from fedquantile.notes import recorded, warn
from fedquantile.tables.rows import UNKNOWN, Rows


class ConformalEstimator(FittedConformal):
    """Subclasses store the settings and predict."""

    def summarize(
        self,
        X: Any,
        y: Any,
        *,
        site: str,
        predictions: Any = None,
        groups: Any = None,
        event: Any = None,
        log: Log = None,
    ) -> Summary:
        """At a source: its summary, under its policy. The estimator is left unchanged.

        The summary holds a small model of the site's scores and, unless a user's fitted model
        predicts a number, small point models too. A user's model should not have seen these rows.
        If the study names a weight column, `X` must have it.

        Parameters
        ----------
        X, y, predictions, groups, event
            As in `fit`.
        site : str
            The site's name.
        log : path or True, optional
            The site's release log, or True for the commands' own. The summary is checked against
            it, and entered in it as released.

        Returns
        -------
        Summary
            All that leaves the site.
        """
        settings = settings_of(self)
        rows = settings.rows(X, y, predictions, groups, event, site_name(site))
        source = Site(rows, site=site, policy=settings.policy)
        return source.summarize(**prediction_parts(settings, source.data), log=log)

    def fit(
        self,
        X: Any,
        y: Any,
        *,
        sources: Any = None,
        site: str | None = None,
        predictions: Any = None,
        groups: Any = None,
        event: Any = None,
        **refused: Any,
    ) -> Self:
        """At the target: learn from its fitting rows and the sources.

        Any calibration is discarded. Rows with no outcome are left out.

        Parameters
        ----------
        X : DataFrame or array of shape (n_rows, n_columns)
            The explanatory columns, as a pandas or polars frame or an array.
        y : array-like of shape (n_rows,)
            The outcome.
        sources : list of Summary or of paths, optional
            The other sites' summaries. None means alone.
        site : str, optional
            The target's name. It is required with `sources`, so that its own summary is dropped.
        predictions : array-like of shape (n_rows,) or (n_rows, k), optional
            A model's predictions for these rows, in place of an `estimator`: points, quantiles or
            class probabilities.
        groups : array-like of shape (n_rows,), optional
            Labels of rows that belong together, such as one patient's. By default the study's id
            column of `X`, if it names one. False says that all rows are independent.
        event : array-like of shape (n_rows,), optional
            If `y` is a time to an event: 1 where it was observed, and 0 where it is censored. By
            default the study's event column of `X`, if it names one. False says that none is.
        **refused : objects
            Nothing else is taken, not even `sample_weight`.

        Returns
        -------
        self
            The estimator.
        """
        return self._start(X, y, sources, site, (predictions, groups, event), refused)

    def conformalize(
        self, X: Any, y: Any, *, predictions: Any = None, groups: Any = None, event: Any = None
    ) -> Self:
        """Calibrate on rows that neither `fit` nor any model has seen.

        With `groups`, no group may also be among the fitting rows, each counts once whatever its
        size, and the guarantee is for a row of a new group. These rows replace any that
        calibrated before, whereas `update` adds rows.

        Parameters
        ----------
        X, y, predictions, groups, event
            As in `fit`.

        Returns
        -------
        self
            The estimator.
        """
        predictor, settings = self._needs("fit", "conformalize"), settings_of(self)
        state, rows = predictor.state, self._labelled(predictor, X, y, predictions, groups, event)
        with recorded():
            calibration_rows(predictor.kind, rows)
        if state.grouped and rows.ids is None:
            raise InputError(
                "fit had groups, so conformalize needs them too: a group on both sides would void "
                "the guarantee. Pass groups=."
            )
        every, first, chosen = predictor.storable(rows), 0, not state.keeps_rows
        if settings.learns_nothing(rows) and not state.trains:
            chosen |= state.rows > 0
        elif state.keeps_rows and state.rows:
            _, kept, before = predictor.kept("To tell new rows from fitting rows, conformalize")
            chosen = bool(kept.earlier) and kept.original == len(before)  # by an earlier call
            before = before.take(kept.fitted)
            refuse_fitting_rows(before, every, state.columns)
            if before.ids is None and every.ids is not None:
                before = replace(before, ids=np.char.add("fitting row ", before.people.astype(str)))
            every, first = joined(before, every), len(before)
        elif state.rows:
            text = "The guarantee assumes that none of these rows or groups helped to fit it."
            warn(CalibrationWarning, f"This predictor's file keeps no ids or rows. {text}")
        if (old := state.calibration) and rows.n_people < (old.groups or old.rows):
            text = f"conformalize replaces {old.rows} calibration rows by these {len(rows)}."
            if not chosen:
                raise InputError(f"{text} Call update to add them, even if the rows have drifted.")
            warn(CalibrationWarning, f"{text} To add rows, call update.")
        refuse_training_rows(predictor.estimator, X, y, rows)
        use = RowUse(np.arange(first), np.arange(first, len(every)))
        self._predictor = calibrated(predictor, settings, every, use, earlier=first)
        return self

    def fit_conformalize(
        self,
        X: Any,
        y: Any,
        *,
        sources: Any = None,
        site: str | None = None,
        predictions: Any = None,
        groups: Any = None,
        event: Any = None,
        calibration_share: float | None = None,
        **refused: Any,
    ) -> Self:
        """Fit and calibrate on the rows that have an outcome.

        Every row fits, and all but a few pilot rows calibrate too, by full conformal prediction.
        The rows are split at random instead if there are more than 2,000, or groups of them, and
        with censored times, `calibration_share`, `assurance`, `method="split"`, a `distribution`,
        or an interval score other than "signed". With too few rows for a guarantee, or none, the
        limits are estimated from the sources, and `guarantee_` says so.

        Parameters
        ----------
        X, y, sources, predictions, groups, event
            As in `fit`.
        site : str, optional
            The target's name. It is required with `sources`, so that its own summary is dropped.
        calibration_share : float, optional
            The share of the rows (or groups) that only calibrate. Where a split is needed anyway,
            it is about a third for the library's predictor and else half: at most 2,000, at least
            what the highest confidence level needs if 10 are left to fit, and moved by up to a
            sixth to where the conformal rank wastes least. Plain split conformal around a user's
            model has nothing to fit, and calibrates on every row.
        **refused : objects
            As in `fit`.

        Returns
        -------
        self
            The estimator.
        """
        roles = predictions, groups, event
        return self._start(X, y, sources, site, roles, refused, calibration_share, calibrates=True)

    def update(
        self, X: Any, y: Any, *, predictions: Any = None, groups: Any = None, event: Any = None
    ) -> Self:
        """Learn from new labelled rows, given oldest first and each only once.

        If their errors are like the earlier ones, the predictor is fitted and calibrated again on
        all the rows, and keeps its guarantee. If not, only the rows since the change calibrate,
        and `guarantee_` says what then holds. A user's model is not trained again.

        Parameters
        ----------
        X, y, predictions, groups, event
            As in `fit`.

        Returns
        -------
        self
            The estimator.
        """
        predictor = self._needs("conformalize", "update")
        rows = self._labelled(predictor, X, y, predictions, groups, event)
        self._predictor, self._fitting = updated(predictor, settings_of(self), rows)
        return self

    def monitor(
        self,
        X: Any,
        y: Any = None,
        *,
        predictions: Any = None,
        groups: Any = None,
        event: Any = None,
    ) -> Monitored:
        """Test all rows since the last calibration or update, given oldest first.

        If nothing has changed, the chance of ever raising an alarm is at most 5%, however often
        this is called on the growing table. With `y=None`, only the columns are tested.

        Parameters
        ----------
        X, y, predictions, groups, event
            As in `fit`.

        Returns
        -------
        Monitored
            It prints as the command does. `alarm` says whether any test raised one,
            `coverage_fell` whether a test of coverage did, and `drifted` names the columns.
        """
        predictor = self._needs("conformalize", "monitor")
        if y is None:
            rows = predictor.read(X, UNKNOWN, predictions, groups=groups)
        else:
            rows = self._labelled(predictor, X, y, predictions, groups, event)
            if not rows.has_outcome.any():
                raise InputError("No row has an outcome. To test only the columns, leave out y.")
        known, hits = rows.has_outcome, {}
        if known.any():
            found = hits_of(predictor, conformed(predictor.kind, rows.take(known)))
            hits = dict(zip(predictor.state.confidence_levels, found.T, strict=True))
        first = np.isin(np.arange(len(rows)), np.unique(rows.people, return_index=True)[1])
        labels = rows.with_classes(predictor.kind.classes).y
        return monitored(predictor.state, rows.table, known, labels, hits, first)

    def score(self, X: Any, y: Any, *, predictions: Any = None) -> float:
        """Minus the mean interval score, or minus the mean size of the sets. Higher is better.

        After `fit` alone, as in a grid search, it is that of `fit_conformalize` on the same rows.

        Parameters
        ----------
        X, y, predictions
            As in `fit`.

        Returns
        -------
        float
            The mean over the confidence levels.
        """
        predictor = self._needs("fit", "score")
        if predictor.state.censored:
            raise InputError(
                "Censored times have no interval score. Call monitor to test coverage."
            )
        if predictor.state.calibration is None:
            predictor = refitted(predictor, settings_of(self), predictor.kept("score")[2])[0]
        rows = calibration_rows(predictor.kind, predictor.read(X, y, predictions, groups=False))
        regions, levels = predictor.regions(rows)[1], np.array(predictor.state.confidence_levels)
        losses = (
            regions.sum(axis=1) if rows.classes else row_scores(rows.y[:, None], regions, levels)
        )
        return -float(losses.mean())

    def _labelled(
        self, predictor: FittedPredictor, X: Any, y: Any, predictions: Any, groups: Any, event: Any
    ) -> Rows:
        study = predictor.state.whole_study or settings_of(self).study
        rows = predictor.read(X, y, predictions, groups=groups, event=event, study=study)
        if (rows.event is not None) != isinstance(predictor.state.calibrator, Times):
            raise InputError("Give event= to both fit and conformalize or update, or to neither.")
        return rows

    def _start(
        self,
        X: Any,
        y: Any,
        sources: Any,
        site: Any,
        roles: tuple[Any, Any, Any],
        refused: dict[str, Any],
        share: float | None = None,
        *,
        calibrates: bool = False,
    ) -> Self:
        if refused.pop("sample_weight", None) is not None:
            raise InputError(
                "sample_weight is not taken: the guarantee is for rows that are drawn as these "
                "were. Leave it out. To guarantee coverage in each stratum, set coverage_by."
            )
        if refused:
            raise TypeError(f"Unexpected arguments: {quoted(refused)}.")
        if y is None and not isinstance(X, Rows):
            raise InputError(
                "Fitting requires y to be passed, but the target y is None. A site with no "
                "outcomes yet passes X and y without rows."
            )
        self._predictor = self._fitting = None
        settings = replace(settings_of(self), networks=isinstance(sources, TrainedSources))
        rows, opened = settings.rows(X, y, *roles), open_sources(sources, site, settings)
        settings = replace(settings, trains=self.estimator is not None and rows.predictions is None)
        use = RowUse(np.flatnonzero(rows.has_outcome), np.zeros(0, np.int64))
        if calibrates:
            use = row_use(settings, rows, opened, share)
        if settings.trains:
            model, rows = cross_fitted(self.estimator, X, y, rows, use.fitting, settings.seed)
            settings = replace(settings, estimator=model)
        elif calibrates:
            refuse_training_rows(self.estimator, X, y, rows)
        predictor, learnt = fitted(settings, rows, opened, use)
        if calibrates and use.aside is not None and not len(use.aside):
            raise InputError("There are no calibration rows. Add rows, or raise calibration_share.")
        predictor = calibrated(predictor, settings, rows, use, learnt)
        name, found = getattr(y, "name", None), predictor.state.calibration
        named = isinstance(name, str) and name.strip() and name not in rows.table.given
        self._predictor = predictor.changed(
            outcome=predictor.state.outcome or (name if named else None),
            probe=ModelProbe.of(settings.estimator, X, rows),
            calibration=found
            and replace_fields(found, cross_fitted=settings.trains and found.full),
        )
        self._fitting = None if opened.trained else learnt
        return self
