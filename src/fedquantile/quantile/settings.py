"""The federated regressor's settings, checked, with its matrices put in standardised terms."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, get_args

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats
from fedquantile.disclosure.policy import Policy
from fedquantile.disclosure.screen import site_name
from fedquantile.errors import InputError, quoted
from fedquantile.linear import COLLINEAR, correlation, symmetric
from fedquantile.quantile.ensemble.align import Aligned, AlignedSite
from fedquantile.quantile.model import GivenWeight, RoundsMethod
from fedquantile.study.column import as_probabilities
from fedquantile.study.formula import Formula, has_dot
from fedquantile.study.names import column_key
from fedquantile.study.plan import ONLY_MODEL, Model, main_effects
from fedquantile.study.study import Missing, Study, require_missing
from fedquantile.tables.models import estimator_formula

NAMED_WEIGHTS = ("optimal", "rows", "identity")


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """The arguments of `FederatedQuantileRegressor`, with the study and the policy loaded."""

    quantile: Any = None
    formula: str | None = None
    method: RoundsMethod = "auto"
    site_intercepts: bool | None = None
    rounds: int = 8
    weights: Any = "optimal"
    covariance: Any = None
    conditional_independence: bool = False
    random_effects: bool = False
    missing: Missing = "auto"
    study: Study | None = None
    policy: Policy | None = field(default_factory=Policy)
    dot: Sequence[str] = ()  # the columns for a dot in the formula, if no study lists them

    def __post_init__(self) -> None:
        if self.method not in get_args(RoundsMethod):
            raise InputError(
                f"method must be one of {quoted(get_args(RoundsMethod))}; got {self.method!r}."
            )
        if not isinstance(self.site_intercepts, bool | None):
            raise InputError("site_intercepts must be True or False.")
        planned = {model.site_intercepts for model in self.study.plan} if self.study else set()
        if self.site_intercepts is not None and (not self.site_intercepts) in planned:
            raise InputError(
                f"site_intercepts={self.site_intercepts} contradicts the study. Omit it."
            )
        if self.has_plan and self.formula is not None:
            raise InputError("The study has models, each with its formula. Leave out formula=.")
        require_missing(self.missing)
        agreed = self.study.missing if self.study else "auto"
        if "auto" not in (self.missing, agreed) and self.missing != agreed:
            raise InputError(
                f"missing={self.missing!r} contradicts the study's {agreed!r}. Omit it."
            )
        named = isinstance(self.weights, str) and self.weights in NAMED_WEIGHTS
        if isinstance(self.weights, str) and self.weights == "given":
            raise InputError(
                "This model's file does not hold the weights that were "
                "given. Pass them again with set_params(weights=...)."
            )
        if not named and not isinstance(self.weights, Mapping):
            raise InputError(
                "weights must be 'optimal', 'rows', 'identity' or a matrix for each site. "
                "Sampling weights are fit's or summarize's sample_weight."
            )
        for name in ("conditional_independence", "random_effects"):
            if not isinstance(getattr(self, name), bool | np.bool_):
                raise InputError(f"{name} must be True or False.")
        if self.conditional_independence and self.covariance is not None:
            raise InputError("Give covariance or conditional_independence, not both.")
        if not isinstance(self.rounds, int | np.integer) or self.rounds < 3:
            raise InputError(f"rounds must be a whole number from 3; got {self.rounds!r}.")
        if self.method in ("iterative", "exact") and not self.may_pool:
            raise InputError(
                f"Further rounds (method={self.method!r}) reach the pooled fit, which takes no "
                "weights or random_effects."
            )

    @property
    def may_pool(self) -> bool:
        """Whether what is asked for is the pooled fit."""
        return self.method != "one-shot" and not self.random_effects and self.weights == "optimal"

    @property
    def has_plan(self) -> bool:
        return bool(self.study and self.study.models)

    @property
    def is_open(self) -> bool:
        """Whether the formula's terms depend on which columns a site has."""
        return self.study is None and has_dot(self.formula)

    @cached_property
    def parsed_formula(self) -> Formula | None:
        """The formula in the study's spelling, with a left side only if that is more than `y`."""
        if self.formula is None:
            return None
        formula = estimator_formula(self.formula, self.study, self.dot)
        if formula.outcome and formula.outcome.is_plain:
            return replace(formula, outcome=None)
        return formula

    def plan(self, names: Sequence[str] = ()) -> list[Model]:
        """The models to fit. Without a formula or a study, one is on all these columns."""
        formula, study = self.parsed_formula, self.study
        if study and formula is None:
            return [self.applied(model) for model in study.plan]
        only = Model(ONLY_MODEL, formula or main_effects(names), formula is not None)
        if study:
            only = only._replace(quantiles=study.quantiles, site_intercepts=study.site_intercepts)
        return [self.applied(only)]

    def applied(self, model: Model) -> Model:
        """The model with the quantiles and the intercepts that these settings ask for."""
        if self.quantile is not None and model.family == "quantile":
            model = model._replace(quantiles=as_probabilities(self.quantile, "quantile"))
        if self.site_intercepts is not None:
            model = model._replace(site_intercepts=self.site_intercepts)
        return model


def given_covariance(covariance: Any, aligned: Aligned) -> Floats | None:
    """The user's covariance of the terms, or None."""
    if covariance is None:
        return None
    matrix = _definite(covariance, aligned.terms, "covariance")
    return matrix / np.outer(aligned.spread, aligned.spread)


def given_weights(weights: Any, aligned: Aligned) -> list[Floats] | None:
    """Each site's weight matrix, or None for the optimal ones."""
    if isinstance(weights, Mapping):
        by_site = {site_name(name): value for name, value in weights.items()}
        if missing := [site.name for site in aligned.sites if site.name not in by_site]:
            raise InputError(f"weights has no entry for site {quoted(missing)}. Add one.")
        return [_site_weight(by_site[site.name], site) for site in aligned.sites]
    if weights == "rows":
        return [site.rows * site.correlation for site in aligned.sites]
    return None if weights == "optimal" else [_site_weight(1.0, site) for site in aligned.sites]


def saved_weights(weights: Any) -> dict[str, GivenWeight] | None:
    """A mapping of weights as a model's file holds it."""
    if not isinstance(weights, Mapping):
        return None
    saved = {}
    for site, value in weights.items():
        terms = None
        if isinstance(value, pd.DataFrame):
            value = value.rename(index=_key, columns=_key)
            terms = tuple(name for name in value.columns if name in value.index)
            value = value.loc[list(terms), list(terms)]
        saved[site_name(site)] = GivenWeight(
            np.array(value, dtype=float).ravel(), np.ndim(value), terms
        )
    return saved


def _site_weight(value: Any, site: AlignedSite) -> Floats:
    if isinstance(value, int | float | np.number):
        value = value * np.eye(len(site.terms))
    matrix = _definite(value, site.terms, f"The weight of site {site.name!r}")
    return matrix / np.outer(site.units, site.units)


def _definite(value: Any, names: Sequence[str], what: str) -> Floats:
    """A frame's rows and columns for `names`, or an array in their order, if positive definite."""
    if isinstance(value, pd.DataFrame):
        keys = [column_key(name) for name in names]
        value = value.rename(index=_key, columns=_key)
        absent = [
            name
            for name, key in zip(names, keys, strict=True)
            if key not in value.index or key not in value.columns
        ]
        if absent:
            raise InputError(f"{what} needs a row and a column for {quoted(absent)}. Add them.")
        value = value.loc[keys, keys]
    try:
        matrix = np.array(value, dtype=float)
    except (TypeError, ValueError):
        matrix = np.zeros(0)
    if matrix.shape != (len(names),) * 2 or not np.isfinite(matrix).all():
        raise InputError(
            f"{what} must be a square frame or array of finite numbers for the {len(names)} terms "
            f"{quoted(names)}."
        )
    unit = correlation(matrix) if (np.diag(matrix) > 0).all() else np.zeros_like(matrix)
    if np.abs(unit - unit.T).max(initial=0) > 1e-6 or (np.linalg.eigvalsh(unit) < COLLINEAR).any():
        raise InputError(f"{what} must be symmetric and positive definite.")
    return symmetric(matrix)


def _key(name: object) -> str:
    return column_key(f"x{name}" if isinstance(name, int) else str(name))
