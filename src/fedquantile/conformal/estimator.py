"""The steps that the conformal regressor and classifier share: summarize, fit, conformalize."""

from typing import Any, Self

import numpy as np
from msgspec.structs import replace

from fedquantile.arrays import Ints
from fedquantile.conformal.calibration import calibrate
from fedquantile.conformal.censored import Times
from fedquantile.conformal.drift import references
from fedquantile.conformal.fitted import FittedConformal
from fedquantile.conformal.fitting import fit_target, open_sources
from fedquantile.conformal.learning import Fitting
from fedquantile.conformal.outcomes import calibration_rows, warn_of_unlisted
from fedquantile.conformal.protocols import TrainedSources
from fedquantile.conformal.reuse import check_groups, check_rows
from fedquantile.conformal.settings import Settings, settings_of
from fedquantile.conformal.source import prediction_parts
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.screen import site_name
from fedquantile.disclosure.site import Log, Site
from fedquantile.errors import DataWarning, InputError
from fedquantile.notes import recorded, warn, warn_of
from fedquantile.tables.rows import Rows
from fedquantile.tables.splits import one_of_each, pilot_order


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

        The summary holds a small model of the site's scores and, with neither an estimator nor
        `predictions`, small point models too. A user's model should not have seen these rows. If
        the study names a weight column, `X` must have it.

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
        door = Site(rows, site=site, policy=settings.policy)
        return door.summarize(**prediction_parts(settings, door.data), log=log)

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

        Returns
        -------
        self
            The estimator.
        """
        self._forget()
        settings = settings_of(self)
        rows = settings.rows(X, y, predictions, groups, event)
        self._fit(settings, rows, np.flatnonzero(rows.has_outcome), sources, site)
        return self

    def conformalize(
        self, X: Any, y: Any, *, predictions: Any = None, groups: Any = None, event: Any = None
    ) -> Self:
        """Calibrate on rows that neither `fit` nor any model has seen.

        With `groups`, no group may also be among the fitting rows, each counts once whatever its
        size, and the guarantee is for a row of a new group.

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
        self._keep(calibration=None)
        self._keep_rows(None)
        rows = predictor.read(X, y, predictions, groups=groups, event=event, study=settings.study)
        if (rows.event is not None) != isinstance(predictor.state.calibrator, Times):
            raise InputError("Give event= to both fit and conformalize, or to neither.")
        self._calibrate(settings, rows)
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
    ) -> Self:
        """Fit and calibrate on the rows that have an outcome.

        Every row fits, and all but a few pilot rows calibrate too, by full conformal prediction.
        The rows are split at random instead if there are more than 2,000, or groups of them, and
        with censored times, `calibration_share`, `assurance`, `method="split"`, a `distribution`,
        an interval score other than "signed", or class probabilities of the user's.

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

        Returns
        -------
        self
            The estimator.
        """
        self._forget()
        settings = settings_of(self)
        rows = settings.rows(X, y, predictions, groups, event)
        networks = isinstance(sources, TrainedSources)
        if calibration_share is None and settings.every_row_fits(rows, networks):
            known = np.flatnonzero(rows.has_outcome)
            order = known[pilot_order(len(known), settings.seed)]
            learnt = self._fit(settings, rows, order, sources, site, full=True)
            rest = learnt.given.take(slice(learnt.pilot, None))
            self._calibrate(settings, rest, every=rows, fitting=learnt)
        else:
            split = settings.split(rows, calibration_share)
            self._fit(settings, rows, split.fitting, sources, site)
            self._calibrate(settings, rows.take(split.aside), every=rows)
        return self

    def _fit(
        self,
        settings: Settings,
        given: Rows,
        fitting: Ints,
        sources: Any,
        site: Any,
        *,
        full: bool = False,
    ) -> Fitting:
        with recorded() as notes:
            opened = open_sources(sources, site, settings)
            if missing := np.count_nonzero(~given.has_outcome):
                warn(
                    DataWarning,
                    f"{missing} of {len(given)} rows have no outcome and are left out. The "
                    "guarantee is for rows like those whose outcome is known.",
                )
            self._predictor, learnt, self._seen = fit_target(
                settings, opened, given, fitting, full=full
            )
        self._fitting = None if opened.trained else learnt
        self._keep(notes=tuple(note.text for note in notes))
        warn_of(notes)
        return learnt

    def _calibrate(
        self,
        settings: Settings,
        given: Rows,
        *,
        every: Rows | None = None,
        fitting: Fitting | None = None,
    ) -> None:
        """Without `every` row that was given, the user chose these, and some may have fitted."""
        self._keep(
            confidence_levels=settings.confidence_levels,
            coverage_by=settings.coverage_by,
            assurance=settings.assurance,
        )
        predictor, seen = self._needs("fit", "conformalize"), self._seen
        with recorded() as notes:
            rows = warn_of_unlisted(given) if fitting else calibration_rows(predictor.kind, given)
            if every is None:
                check_groups(seen, predictor.state.grouped, rows.ids)
                if seen is not None and not (settings.learns_nothing(rows)):
                    check_rows(seen, rows)
            calibration, private = calibrate(predictor, settings, rows, fitting)
        usual = rows if every is None else every
        usual = (
            usual
            if usual.n_people == len(usual)
            else usual.take(one_of_each(usual.people, settings.seed))
        )
        columns = references(usual.table, predictor.state.columns)
        texts = tuple(note.text for note in notes)
        self._keep(calibration=replace(calibration, notes=texts, columns=columns))
        self._keep_rows(private)
        warn_of(notes)
