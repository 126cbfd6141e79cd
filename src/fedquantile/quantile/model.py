"""A combined model as it is kept and saved: results and provenance, but no summary or row."""

import dataclasses
import math
from typing import Any, ClassVar, Literal, TypeAlias

import msgspec
import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from fedquantile.arrays import Bools, Floats, Ints
from fedquantile.disclosure.codec import digest
from fedquantile.disclosure.message import Item, Message, require
from fedquantile.disclosure.messages.description import Description
from fedquantile.disclosure.messages.summary import Summary, contents, held_columns, parts_of
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.screen import RowCounts, site_name
from fedquantile.errors import DataWarning, InputError, NotIdentifiedError, quoted
from fedquantile.linear import correlation
from fedquantile.notes import Note, by_model, option, warn
from fedquantile.quantile.coefficients import INTERCEPT, Estimates
from fedquantile.quantile.fit import Fit
from fedquantile.quantile.joint import linked_quantiles
from fedquantile.study.column import Column, with_codes
from fedquantile.study.formula import parse_formula
from fedquantile.study.plan import Family, PlannedModel, main_effects
from fedquantile.study.study import Missing, Study
from fedquantile.study.variables import Call, LeftSide
from fedquantile.tables.checks.units import Extent
from fedquantile.tables.design import Design
from fedquantile.tables.models import FormulaTerms
from fedquantile.wording import counted

RoundsMethod: TypeAlias = Literal["auto", "one-shot", "iterative", "exact"]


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
    at_mean: Floats = msgspec.field(name="level")  # at its means; infinite if it is not known
    slopes: Floats
    errors: Floats
    own_slopes: Floats
    own_errors: Floats  # infinite where the site alone does not estimate the term
    misfit: Floats
    misfit_df: int
    shift: Floats | None  # of all slopes without this site; None if they would not be identified
    at_mean_errors: Floats | None = None
    misfit_without: Floats | None = None  # the whole statistic without this site

    def __post_init__(self) -> None:
        count = len(self.expect("at_mean", (None,), finite=False))
        size = len(self.expect("held", (None,)))
        require(len(self.moments.mean) == size, "a site's moments do not match its terms")
        for field in ("slopes", "errors", "own_slopes"):
            self.expect(field, (count, size))
        self.expect("own_errors", (count, size), finite=False)
        self.expect("misfit", (count,))
        for field in ("at_mean_errors", "misfit_without"):
            if getattr(self, field) is not None:
                self.expect(field, (count,))
        if self.shift is not None:
            self.expect("shift", (count, None))

    @property
    def reached(self) -> Bools:
        """At which quantiles the site's own intercept is known."""
        return np.isfinite(self.at_mean)

    @property
    def intercept(self) -> Floats:
        at_mean = np.where(self.reached, self.at_mean, np.nan)
        result: Floats = at_mean - self.slopes @ self.moments.mean
        return result


class Result(Message, frozen=True, kw_only=True):
    """The model on the terms at positions `varying` among those of `columns`.

    Each row of `estimates` is an intercept and the slopes, and `covariance` is that of all rows
    laid end to end. Where rows are many, it is that of the `linked_quantiles`, and `blocks` has
    each row's own. Where `refusal` gives a reason, the estimates are one of many solutions.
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
    intercept_identified: bool = msgspec.field(name="exact_intercept")
    column_mean: Floats
    column_covariance: Floats
    misfit_df: int
    misfit_error_df: Floats  # the denominator's, for the error in the weights
    between_sites: Floats | None  # the standard deviation of each slope over sites
    sites: tuple[SiteResult, ...]
    blocks: Floats | None = None
    reweighting: float = 0.0  # the most that weights for misfit moved a slope, in standard errors
    survived: float | None = None  # the share of slopes' differences between quantiles, if known
    restored: bool = False  # whether the rest was restored. The intercepts' is, if it is known
    noise: Floats | None = None  # the share of each estimate's variance that is secret noise
    marginal: Floats | None = None  # from the intercept to that of all sites' people together
    marginal_variance: Floats | None = None  # and from the one's variance to the other's
    no_error: tuple[str, ...] = ()  # terms whose standard errors too few sites inform
    no_value: tuple[str, ...] = ()  # terms that the events do not determine

    def __post_init__(self) -> None:
        count, size = len(self.expect("quantiles", (None,))), len(self.expect("varying", (None,)))
        require(count > 0 and len(self.sites) > 0, "there is no quantile or no site")
        require(bool(((self.quantiles > 0) & (self.quantiles < 1)).all()), "a quantile is not one")
        _require_positions(self.varying, len(Design(self.columns, reference=True).terms))
        self.expect("estimates", (count, size + 1))
        linked = count if self.blocks is None else len(linked_quantiles(self.quantiles))
        covariance = self.expect("covariance", (linked * (size + 1),) * 2)
        if self.blocks is not None:
            blocks = self.expect("blocks", (count, size + 1, size + 1))
            require(bool((blocks.diagonal(0, 1, 2) >= 0).all()), "a variance is negative")
        require(bool((covariance.diagonal() >= 0).all()), "a variance is negative")
        for field, shape in (("df", (count, size + 1)), ("misfit_error_df", (count,))):
            require(bool((self.expect(field, shape, finite=False) > 0).all()), f"{field} is low")
        self.expect("column_mean", (size,))
        shapes = {"noise": (count, size + 1), "marginal": (count,), "marginal_variance": (count,)}
        for field, wanted in shapes.items():
            if getattr(self, field) is not None:
                self.expect(field, wanted)
        self.expect_covariance("column_covariance", size)
        if self.between_sites is not None:
            self.expect("between_sites", (count, size))
        for site in self.sites:
            _require_positions(site.held, size)
            same_terms = site.shift is None or site.shift.shape[1] == size
            fits = same_terms and len(site.at_mean) == count
            require(fits, "a site's results do not match the model")

    @property
    def terms(self) -> tuple[str, ...]:
        names = Design(self.columns, reference=True).terms
        return tuple(names[j] for j in self.varying)

    @property
    def coefficients(self) -> Estimates:
        """For the table and the tests, with NaN for what is not known."""
        terms = (INTERCEPT, *self.terms)
        factors = np.where(np.isin(terms, self.no_error + self.no_value), np.nan, 1)
        both = np.outer(factors, factors)
        return Estimates(
            quantiles=self.quantiles.tolist(),
            terms=terms,
            values=np.where(np.isin(terms, self.no_value), np.nan, self.estimates),
            covariance=self.covariance * np.tile(both, (len(self.covariance) // len(terms),) * 2),
            method=self.errors,
            df=self.df,
            blocks=None if self.blocks is None else self.blocks * both,
        )


def _require_positions(positions: Ints, size: int) -> None:
    ordered = bool((positions[1:] > positions[:-1]).all())
    require(ordered and bool(((positions >= 0) & (positions < size)).all()), "a term is unknown")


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
    noise: float = 0.0
    rehearsal: bool = False

    @property
    def is_exact(self) -> bool:
        return bool(self.items) and not self.noise

    @classmethod
    def of(cls, summary: Summary) -> "Release":
        return cls(
            site=summary.site,
            checksum=digest(summary),
            rows=summary.rows,
            columns=held_columns(summary),
            sparse=summary.sparse,
            withheld=() if summary.noise else summary.withheld,
            policy=summary.policy,
            parts=(*parts_of(summary), *(["models"] if summary.models else [])),
            items=tuple(contents(summary)),
            noise=summary.noise,
            rehearsal=summary.rehearsal,
        )


class GivenWeight(Message):
    """One site's entry in the user's `weights`: a number, a matrix, or a matrix with its terms."""

    values: Floats
    dimensions: int
    terms: tuple[str, ...] | None

    def __post_init__(self) -> None:
        side = math.isqrt(len(self.expect("values", (None,))))
        require(side**2 == len(self.values) and side > 0, "a weight is not square")
        require(self.terms is None or len(self.terms) == side, "a weight does not match its terms")

    def as_given(self) -> Any:
        if not self.dimensions:
            return float(self.values[0])
        matrix = self.values.reshape(math.isqrt(len(self.values)), -1)
        return matrix if self.terms is None else pd.DataFrame(matrix, self.terms, self.terms)


class ModelFormula(Message):
    """What made a model's terms: the formula, and those of its columns that some site holds."""

    text: str  # empty for all columns
    columns: tuple[Column, ...]
    mean: Floats  # of each column or level, over all of the sites' rows
    spread: Floats

    def __post_init__(self) -> None:
        for field in ("mean", "spread"):
            self.expect(field, (len(Design(self.columns).terms),))

    @property
    def extents(self) -> dict[str, Extent]:
        """The mean and spread of each column, or of each level's indicator."""
        return dict(
            zip(Design(self.columns).terms, map(Extent, self.mean, self.spread), strict=True)
        )

    @property
    def terms(self) -> FormulaTerms:
        names = (column.name for column in self.columns)
        return FormulaTerms(
            parse_formula(self.text) if self.text else main_effects(names), self.columns
        )


class ShareBelow(Message):
    """In bands of the column along which a spline runs, the share of people below each curve."""

    column: str
    cuts: Floats
    people: Floats
    shares: Floats  # (quantiles, bands)

    def __post_init__(self) -> None:
        bands = len(self.expect("cuts", (None,))) + 1
        self.expect("people", (bands,))
        self.expect("shares", (None, bands))


class ModelState(Message, frozen=True, kw_only=True):
    """One model of the plan. Its name is empty if the study lists no models."""

    study: Study | None
    listed: bool  # whether arrays have a leading axis over quantiles
    method: RoundsMethod = "one-shot"  # as it was asked for
    rounds: int = 1  # the exchanges behind it, the summaries included
    provisional: bool = False  # a further exchange is to come
    family: Family = "quantile"
    site_intercepts: bool = True
    asked_site_intercepts: bool | None = None
    totals: RowCounts | None = None  # of all sites together, if it rests on their totals
    exact_totals: bool = False
    below: ShareBelow | None = None
    weights: str
    given_covariance: bool
    conditional_independence: bool
    result: Result
    releases: tuple[Release, ...]
    left_out: dict[str, str]  # sites that took no part, with the reason
    notes: tuple[Note, ...]
    policy: Policy | None = None
    most_rounds: int = 8
    missing: Missing = "auto"
    site_weights: dict[str, GivenWeight] | None = None
    name: str = ""  # in the study's plan
    formula: ModelFormula
    censored: bool = False  # whether the outcome is a time, and some are

    def __post_init__(self) -> None:
        names = [site.name for site in self.result.sites]
        require([release.site for release in self.releases] == names, "the sites do not match")
        require(len(set(names)) == len(names), "a site is listed twice")
        require(self.listed or len(self.result.quantiles) == 1, "several quantiles need a list")

    @property
    def rows(self) -> RowCounts:
        """Those that it rests on. Unless `counted_exactly`, each count is a little off."""
        if self.totals is not None:
            return self.totals
        each = [release.rows for release in self.releases]
        fields = (name for name in RowCounts.__struct_fields__ if name != "people")
        return RowCounts(
            people=sum(one.units for one in each),
            **{name: sum(getattr(one, name) or 0 for one in each) for name in fields},
        )

    @property
    def counted_exactly(self) -> bool:
        return self.exact_totals or (
            self.totals is None and not any(one.noise for one in self.releases)
        )

    @property
    def rests_on(self) -> str:
        """Such as `about 1,190 rows at 80 sites`."""
        rows = self.rows
        people = f" of {rows.units:,} people" * (rows.units != rows.used)
        return (
            f"{'about ' * (not self.counted_exactly)}{counted(rows.used, 'row')}{people} "
            f"at {counted(len(self.releases), 'site')}"
        )

    @property
    def planned(self) -> PlannedModel | None:
        """What the study says of this model."""
        models = self.study.models if self.study else ()
        return next((model for model in models if model.name == self.name), None)

    @property
    def left_side(self) -> LeftSide | None:
        """The formula's, or else the study's outcome."""
        own = self.formula.terms.formula.outcome
        return own or (LeftSide(self.study.outcome) if self.study else None)

    @property
    def outcome_columns(self) -> tuple[Column, ...]:
        """The columns of a table that give the outcome, where their names are known."""
        study, left = self.study, self.left_side
        if left is None or (study is None and not left.arithmetic):
            return ()
        listed = (study.outcome_column, *study.coded_columns) if study else ()
        known, codes = {c.name: c for c in listed}, study.missing_codes if study else ()
        return tuple(known.get(name) or with_codes(Column(name), codes) for name in left.columns)

    @property
    def outcome(self) -> Column | None:
        """What the model predicts: the outcome before any transform."""
        columns, left = self.outcome_columns, self.left_side
        if left is None or not left.arithmetic:
            return next(iter(columns), None)
        labels = {column.name: column.label or column.name for column in columns}
        units = {column.unit for column in columns} - {""}
        is_change = left.arithmetic == Call("-", left.columns)
        unit = units.pop() if is_change and len(units) == 1 else ""
        return Column(left.column, unit=unit, label=left.renamed(labels.__getitem__).column)

    @property
    def columns(self) -> tuple[Column, ...]:
        """Those of a site's table from which the model's terms are made."""
        return self.formula.columns

    @property
    def fit(self) -> Fit:
        """The model on all columns, with the sites' mean intercept."""
        result = self.result
        return Fit(
            **vars(result.coefficients),
            family=self.family,
            marginal=result.marginal,
            marginal_variance=result.marginal_variance,
            formula=self.formula.terms,
            extents=self.formula.extents,
            study=self.study,
            moments=(result.column_mean, result.column_covariance),
            rows=self.rows.used,
            events=(self.rows.events or 0) if self.censored else None,
        )

    def fit_at(self, site: object) -> Fit:
        """One site's model, on the terms that it holds."""
        result, fit, name = self.result, self.fit, site_name(site)
        if (own := next((one for one in result.sites if one.name == name), None)) is None:
            raise InputError(
                f"Site {name!r} is not in the model, whose sites are "
                f"{quoted((one.name for one in result.sites), 20)}. Without {option('site')}, it "
                "predicts from all columns."
            )
        held, columns = own.held, result.column_covariance
        if not own.reached.any() and len(held) == len(result.terms):
            text = (
                f"Site {name!r} is too small to release its own intercept, so these "
                "predictions are for all sites' people together."
            )
            warn(DataWarning, text)
            return fit.for_everyone()
        # Its slopes take up those of the terms that it lacks, so they are correlated as these.
        projection = np.linalg.solve(columns[np.ix_(held, held)], columns[held])
        shift, blocks = np.eye(len(held) + 1), []
        shift[0, 1:] = -own.moments.mean
        at_mean = (
            np.full(len(own.at_mean), np.nan) if own.at_mean_errors is None else own.at_mean_errors
        )
        for error, errors, whole in zip(at_mean, own.errors, fit.slope_covariances, strict=True):
            slopes = correlation(projection @ whole @ projection.T) * np.outer(errors, errors)
            blocks.append(shift @ block_diag(0, slopes) @ shift.T)
            blocks[-1][0, 0] += error**2
        return dataclasses.replace(
            fit,
            terms=(INTERCEPT, *(result.terms[j] for j in held)),
            values=np.column_stack([own.intercept, own.slopes]),
            blocks=np.array(blocks),
            df=fit.least_df[:, None],
            marginal=None,
            moments=(own.moments.mean, columns[np.ix_(held, held)]),
        )


class PlanState(Message, frozen=True, kw_only=True):
    """Everything that a `FederatedQuantileRegressor` knows once it is fitted."""

    KIND: ClassVar[str] = "quantile-model"

    models: tuple[ModelState, ...]
    refusals: dict[str, str]  # the models that could not be fitted, with the reason
    releases: tuple[Release, ...]
    left_out: dict[str, str]  # sites that took no part in any model, with the reason
    own_notes: tuple[Note, ...]  # those that are not of one model
    picked: bool = False  # whether its one model was taken out of a plan
    description: Description | None = None  # the exact Table 1, without its small counts

    def __post_init__(self) -> None:
        names = [*(model.name for model in self.models), *self.refusals]
        require(bool(self.models), "there is no model")
        require(len(set(names)) == len(names), "a model is listed twice")

    @property
    def study(self) -> Study | None:
        return self.models[0].study

    @property
    def notes(self) -> tuple[Note, ...]:
        refused = {
            name: [Note(f"It is not fitted. {reason}", "InferenceWarning")]
            for name, reason in self.refusals.items()
        }
        fitted = {model.name: model.notes for model in self.models}
        return (
            *(self.models[0].notes if self.is_single else by_model(refused | fitted)),
            *self.own_notes,
        )

    @property
    def is_single(self) -> bool:
        """Whether it is of a study that lists no models, or is one model picked from a plan."""
        return self.picked or not self.models[0].name

    def only(self, name: object) -> "PlanState":
        """The model of this name alone."""
        by_name = {model.name: model for model in self.models}
        if isinstance(name, str) and name in self.refusals:
            raise NotIdentifiedError(f"Model {name!r} is not fitted. {self.refusals[name]}")
        if not isinstance(name, str) or name not in by_name:
            raise InputError(f"There is no model {name!r}. The models are {quoted(by_name, 50)}.")
        model = by_name[name]
        return PlanState(
            models=(model,),
            refusals={},
            releases=model.releases,
            left_out=model.left_out,
            own_notes=(),
            picked=True,
        )
