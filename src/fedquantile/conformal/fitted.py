"""What a fitted conformal estimator shows of itself, and how it is saved and loaded."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import pandas as pd
from msgspec.structs import replace as replace_fields

from fedquantile.conformal.calibration import calibrate
from fedquantile.conformal.comparison import BorrowingReport, compare
from fedquantile.conformal.learning import Fitting
from fedquantile.conformal.outcomes import conformed
from fedquantile.conformal.predicting import FittedPredictor
from fedquantile.conformal.settings import MIN_FITTING_ROWS, settings_of
from fedquantile.conformal.state import PredictorState, save_predictor
from fedquantile.conformal.text import guarantee, overview, weights_blocks, weights_table
from fedquantile.document import Block, Text, to_notebook, to_text
from fedquantile.errors import DisclosureWarning, StepError
from fedquantile.estimator import KeepsEstimator, NotFittedError
from fedquantile.files import FilePath
from fedquantile.notes import recorded, warn, warn_of
from fedquantile.study.column import Column, as_probabilities
from fedquantile.tables.arguments import as_outcome
from fedquantile.tables.checks.identifiers import refuse_other_order
from fedquantile.tables.rows import UNKNOWN, Rows


class FittedConformal(KeepsEstimator):
    """The results of `fit` and `conformalize`."""

    estimator: Any
    policy: Any
    _predictor: FittedPredictor | None = None
    _fitting: Fitting | None = None

    @property
    def guarantee_(self) -> str:
        """What is promised about coverage, in words."""
        return guarantee(self._state, self._needs("fit", "reading its results").private is not None)

    @property
    def source_weights_(self) -> pd.DataFrame:
        """source, rows, predictor_weight, score_weight and note. The target has the rest."""
        return weights_table(self._state)

    @property
    def source_hashes_(self) -> dict[str, str]:
        """The checksum of each source's summary."""
        return {r.source: r.digest for r in self._state.sources if r.digest is not None}

    @property
    def site_(self) -> str | None:
        return self._state.site

    @property
    def outcome_(self) -> str | None:
        """The outcome's name, if the study or `y` gave one."""
        return self._state.outcome

    @property
    def columns_(self) -> tuple[Column, ...]:
        """The columns that new rows must have."""
        return self._state.columns

    @property
    def uses_(self) -> str:
        """What makes the point predictions: "estimator", "predictions" or "own"."""
        return self._state.uses

    @property
    def confidence_levels_(self) -> tuple[float, ...]:
        """The levels along the last axis of the bounds or sets."""
        return self._state.confidence_levels

    @property
    def estimator_(self) -> Any:
        """The user's model: as it was given or, if it came unfitted, as it was fitted here."""
        return self._needs("fit", "reading its results").estimator

    @property
    def n_features_in_(self) -> int:
        return len(self._state.given)

    @property
    def n_fit_(self) -> int:
        return self._state.rows

    @property
    def n_calibration_(self) -> int:
        calibration = self._state.calibration
        return calibration.rows if calibration else 0

    @property
    def notes_(self) -> tuple[str, ...]:
        """The warnings that `fit` and `conformalize` raised."""
        state = self._state
        return state.notes + (state.calibration.notes if state.calibration else ())

    @property
    def distribution_(self) -> Any:
        """The fitted form of `distribution`; None for the default."""
        localizer = self._needs("fit", "using distribution_").state.calibrator.localizer
        return None if localizer is None or localizer.is_default else localizer.own

    def borrowing_report(self) -> BorrowingReport:
        """Did borrowing help? The interval score, or set size, alone and with the sources.

        Both come from cross-validation on the fitting rows, at the first confidence level. Rows
        that only calibrate play no part.

        Returns
        -------
        BorrowingReport
            It has `measure`, `confidence_level`, `rows`, `alone`, `borrowing`, `gain`, `std_error`
            and `weights`.
        """
        state = self._needs("fit", "borrowing_report").state
        if state.comparison is None and self._fitting and state.rows >= MIN_FITTING_ROWS:
            compared = compare(self._fitting, state.confidence_levels[0])
            self._predictor = self._needs("fit", "borrowing_report").changed(comparison=compared)
        found = self._state.comparison
        if found is None:
            raise StepError(
                "There is no borrowing report. It needs fitting rows, and summaries as sources; "
                "with a distribution other than the default, ask for it before saving."
            )
        return BorrowingReport(
            measure="set size"
            if state.labels
            else f"interval score{' of observed times' * state.censored}",
            confidence_level=found.confidence_level,
            rows=found.rows,
            alone=found.alone,
            borrowing=found.borrowing,
            std_error=found.std_error,
            weights=self.source_weights_,
        )

    def save(self, path: FilePath) -> None:
        """Write the predictor as JSON, without the user's own objects; `fedquantile.load` reads it.

        The file holds no rows, except with the kernel distribution, which warns. A second file
        beside it, named `path` + ".private-rows", does hold rows, and only its owner can read it.
        Without that one the predictor cannot be updated, and its intervals may be slightly wider.

        Parameters
        ----------
        path : path
            The file.
        """
        predictor = self._needs("fit", "save")
        self._finish()
        save_predictor(self._state, predictor.private, path)

    def set_params(self, **params: Any) -> Self:
        """Change settings. A fitted predictor follows a new `confidence_level` at once.

        A new `coverage_by`, `assurance` or `censoring` discards the calibration, and any other
        setting but the `policy` discards the fit.

        Parameters
        ----------
        **params : objects
            The constructor's arguments.

        Returns
        -------
        self
            The estimator.
        """
        old, predictor = self.get_params(), self._predictor
        changed = {name for name, value in params.items() if value is not old.get(name)}
        if changed - {"confidence_level", "policy", "coverage_by", "assurance", "censoring"}:
            predictor = self._fitting = None
        elif predictor and changed - {"confidence_level", "policy"}:
            private = predictor.private and replace_fields(predictor.private, exact=None)
            state = replace_fields(predictor.state, calibration=None)
            predictor = replace(predictor, state=state, private=private)
        elif predictor and predictor.state.calibration and "confidence_level" in changed:
            study, level = predictor.state.whole_study, params["confidence_level"]
            default = study.confidence_levels if study else 0.9
            predictor = self._at_level(predictor, default if level is None else level)
        super().set_params(**params)
        self._predictor = predictor
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A pickle or a copy holds no rows. `save` is the way to keep them."""
        if self._predictor is None:
            return dict(super().__getstate__())
        self._finish()
        bare = replace(self._predictor, private=None)
        return {**super().__getstate__(), "_predictor": bare, "_fitting": None}

    def _finish(self) -> None:
        """Before the predictor is parted from its rows."""
        if self._fitting and self.distribution_ is None and self.n_fit_ >= MIN_FITTING_ROWS:
            self.borrowing_report()
        if self._state.holds_rows:
            text = "The kernel distribution holds the fitting rows. Keep this file at the site."
            warn(DisclosureWarning, text)

    def _at_level(self, predictor: FittedPredictor, confidence_level: Any) -> FittedPredictor:
        """Calibrated again on the same rows."""
        state, levels = predictor.state, as_probabilities(confidence_level, "confidence_level")
        if levels == state.confidence_levels or (old := state.calibration) is None:
            return predictor
        if set(levels) <= set(state.confidence_levels):
            at = [state.confidence_levels.index(one) for one in levels]
            cells = (replace_fields(c, limits=c.limits[at], floors=c.floors[at]) for c in old.cells)
            estimated = tuple(one for one in old.estimated if one in levels)
            found = replace_fields(old, cells=tuple(cells), estimated=estimated)
        else:
            private, kept, rows = predictor.kept(f"The confidence level {confidence_level}")
            settings = replace(settings_of(self), confidence_levels=levels, coverage_by=old.by)
            settings = replace(settings, assurance=old.assurance)
            rows = conformed(predictor.kind, rows.take(kept.calibrating))
            with recorded() as notes:
                found, exact, _ = calibrate(
                    predictor, settings, rows, full=old.full, exact=private.exact, drift=old.drift
                )
            warn_of(notes)
            same = {"columns": old.columns, "cross_fitted": old.cross_fitted}
            found = replace_fields(found, notes=tuple(note.text for note in notes), **same)
            predictor = replace(predictor, private=replace_fields(private, exact=exact))
        return predictor.changed(confidence_levels=levels, calibration=found)

    @property
    def _state(self) -> PredictorState:
        return self._needs("fit", "reading its results").state

    def _needs(self, step: str, wanted: str) -> FittedPredictor:
        predictor = self._predictor
        if predictor is None:
            steps = "fit" if step == "fit" else "fit and then conformalize"
            raise NotFittedError(
                f"This {type(self).__name__} is not fitted. Call {steps} before {wanted}."
            )
        if step == "conformalize" and predictor.state.calibration is None:
            raise NotFittedError(
                f"Call conformalize, on rows that fit has not seen, before {wanted}; or call "
                "fit_conformalize in place of fit. At the end of a Pipeline, that is "
                "pipeline[-1].conformalize(pipeline[:-1].transform(X), y)."
            )
        return predictor

    def _new(
        self, X: Any, predictions: Any, wanted: str, y: Any = None, level: Any = None
    ) -> tuple[FittedPredictor, Rows]:
        """The predictor and its new rows. Points and probabilities need no calibration."""
        step = "fit" if wanted in ("predict", "predict_proba") else "conformalize"
        predictor = self._needs(step, wanted)
        predictor = predictor if level is None else self._at_level(predictor, level)
        refuse_other_order(X, y=y)
        new = predictor.read(X, UNKNOWN, predictions)
        new = conformed(predictor.kind, new)
        predictor.warn_of_odd_cells(new.table)
        return predictor, new if y is None else replace(new, y=as_outcome(y, len(new)))

    def __sklearn_is_fitted__(self) -> bool:
        return self._predictor is not None

    def __repr__(self, N_CHAR_MAX: int = 700) -> str:
        if self._predictor is None:
            return str(super().__repr__(N_CHAR_MAX))
        return to_text(self._blocks())

    def _repr_html_(self) -> str:
        if self._predictor is None:
            return str(self._repr_html_inner())
        return to_notebook(self._blocks())

    def _blocks(self) -> Iterator[Block]:
        yield from overview(self._state, self._needs("fit", "showing it").private is not None)
        yield from weights_blocks(self.source_weights_)
        yield from (Text(note, "Warning.") for note in self.notes_)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return {"text/plain": repr(self), "text/html": self._repr_html_()}


def predictor_state(predictor: FittedConformal) -> PredictorState:
    """All that a fitted predictor knows, for the report and the commands."""
    return predictor._state
