"""The table of coefficients and the Wald tests, for any estimate with a covariance."""

import math
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from scipy import special

from fedquantile.arrays import Floats
from fedquantile.document import Grid
from fedquantile.errors import InputError, NotIdentifiedError, quoted
from fedquantile.quantile.joint import linked_quantiles
from fedquantile.study.column import as_probability
from fedquantile.wording import p_value, percent, ratio, span, with_error

INTERCEPT = "Intercept"

Hypothesis: TypeAlias = str | Mapping[str, float]


@dataclass(frozen=True, kw_only=True)
class Estimates:
    """Coefficients at several quantiles, with their joint covariance."""

    quantiles: Sequence[float]
    terms: Sequence[str]  # the intercept first
    values: Floats  # (quantiles, terms)
    covariance: Floats  # of values.ravel(); with `blocks`, only at the `linked_quantiles`
    method: str  # how the covariance was estimated, for the output
    df: Floats | float = math.inf  # broadcasts to `values`; infinite for the normal law
    blocks: Floats | None = None  # each quantile's own covariance

    @property
    def std_errors(self) -> Floats:
        return np.sqrt(np.maximum(self.covariances.diagonal(0, 1, 2), 0))

    @property
    def covariances(self) -> Floats:
        """(quantiles, terms, terms)."""
        if self.blocks is not None:
            return self.blocks
        each = np.arange(len(self.values))
        return self.covariance.reshape(self.values.shape * 2)[each, :, each]

    @property
    def slope_covariances(self) -> Floats:
        """(quantiles, slopes, slopes)."""
        return self.covariances[:, 1:, 1:]

    @property
    def least_df(self) -> Floats:
        """For each quantile, the degrees of freedom of a combination of its terms."""
        least: Floats = np.broadcast_to(self.df, self.values.shape).min(axis=1)
        return least


def coef_table(estimates: Estimates, confidence_level: float = 0.95) -> pd.DataFrame:
    """One row for each quantile and term, with t intervals and two-sided p-values."""
    level = as_probability(confidence_level, "confidence_level")
    values, errors = estimates.values.ravel(), estimates.std_errors.ravel()
    df = np.broadcast_to(estimates.df, estimates.values.shape).ravel()
    margins = -special.stdtrit(df, (1 - level) / 2) * errors
    with np.errstate(divide="ignore", invalid="ignore"):
        p_values = 2 * special.stdtr(df, -np.abs(values) / errors)
    columns = {
        "quantile": np.repeat(estimates.quantiles, len(estimates.terms)),
        "term": list(estimates.terms) * len(estimates.quantiles),
        "estimate": values,
        "std_error": errors,
        "lower": values - margins,
        "upper": values + margins,
        "p_value": p_values,
    }
    return _named(pd.DataFrame(columns), estimates)


def wald_test(
    estimates: Estimates, hypotheses: Hypothesis | Iterable[Hypothesis], value: Any = 0.0
) -> pd.DataFrame:
    """At each quantile, the joint F test that each hypothesis equals its `value`.

    A hypothesis is a term, a mapping from terms to multipliers, or a categorical column's name,
    which stands for each of its terms. A matrix with a column for each slope (or for the intercept
    and each slope) is taken too.
    """
    contrasts = _contrasts(estimates.terms, hypotheses)
    try:
        wanted = np.broadcast_to(np.asarray(value, dtype=float), len(contrasts))
    except (TypeError, ValueError):
        wanted = np.array([np.nan])
    if not np.isfinite(wanted).all():
        raise InputError(f"value must be one number, or {len(contrasts)}: one a hypothesis.")
    rows = [
        {"quantile": quantile, **_f_test(_at(estimates, [q], block), contrasts, wanted)}
        for q, (quantile, block) in enumerate(
            zip(estimates.quantiles, estimates.covariances, strict=True)
        )
    ]
    return _named(pd.DataFrame(rows), estimates)


def equal_slopes_test(
    estimates: Estimates, terms: str | Iterable[str] | None = None
) -> pd.DataFrame:
    """F tests that slopes are the same at all quantiles: jointly in the first row, then singly."""
    if len(estimates.quantiles) < 2 or len(estimates.terms) < 2:
        raise InputError(
            "Equal slopes can be tested only with a slope and several quantiles. Fit with a list, "
            "such as quantile=[0.25, 0.5, 0.75]."
        )
    if estimates.blocks is not None:
        linked = linked_quantiles(np.array(estimates.quantiles))
        estimates = _at(estimates, linked.tolist(), estimates.covariance)
    each = np.eye(len(estimates.terms))
    chosen = each[1:] if terms is None else _contrasts(estimates.terms, terms)
    if (np.count_nonzero(chosen, axis=1) != 1).any():
        raise InputError("terms must be names of terms or of categorical columns.")
    tested = [("(all)", chosen)]
    tested += [(estimates.terms[np.abs(row).argmax()], row[None]) for row in chosen]
    differences = np.diff(np.eye(len(estimates.quantiles)), axis=0)
    rows = [
        {"term": term, **_f_test(estimates, np.kron(differences, contrasts), 0.0)}
        for term, contrasts in tested
    ]
    table = _named(pd.DataFrame(rows), estimates)
    table.attrs["quantiles"] = tuple(estimates.quantiles)
    return table


def _at(estimates: Estimates, kept: list[int], covariance: Floats) -> Estimates:
    """Only some quantiles, which have this covariance."""
    df = np.broadcast_to(estimates.df, estimates.values.shape)[kept]
    quantiles, values = [estimates.quantiles[q] for q in kept], estimates.values[kept]
    return replace(
        estimates, quantiles=quantiles, values=values, covariance=covariance, df=df, blocks=None
    )


def _named(table: pd.DataFrame, estimates: Estimates) -> pd.DataFrame:
    table.attrs["standard_errors"] = estimates.method
    return table


def _contrasts(terms: Sequence[str], hypotheses: Any) -> Floats:
    """(hypotheses, terms)."""
    single = isinstance(hypotheses, str | Mapping) or not isinstance(hypotheses, Iterable)
    listed = [hypotheses] if single else list(hypotheses)
    if listed and all(isinstance(entry, numbers.Real) for entry in listed):
        listed = [listed]
    rows = [row for hypothesis in listed for row in _rows_of(list(terms), hypothesis)]
    if not rows or not all(row.any() and np.isfinite(row).all() for row in rows):
        raise InputError(
            "Give at least one hypothesis, each with finite multipliers, not all zero."
        )
    return np.array(rows)


def terms_of(effect: str, terms: Iterable[str]) -> list[str]:
    """The terms of a column, spline or interaction: `arm:age` has `arm[b]:age`, but `arm` not."""
    level = r"(\[(?:(?!\]:).)*\])?"
    pattern = re.compile(":".join(re.escape(part) + level for part in effect.split(":")), re.DOTALL)
    return [term for term in terms if pattern.fullmatch(term)]


def _rows_of(terms: list[str], hypothesis: Any) -> list[Floats]:
    if isinstance(hypothesis, str):
        levels = terms_of(hypothesis, terms)
        names = levels if levels and hypothesis not in terms else [hypothesis]
        return [_rows_of(terms, {name: 1.0})[0] for name in names]
    if isinstance(hypothesis, Mapping):
        if unknown := [name for name in hypothesis if name not in terms]:
            raise InputError(f"No term is named {quoted(unknown)}. The terms: {quoted(terms, 30)}.")
        hypothesis = [hypothesis.get(term, 0.0) for term in terms]
    try:
        row = np.asarray(hypothesis, dtype=float)
    except (TypeError, ValueError):
        row = np.empty(())
    if row.shape not in ((len(terms),), (len(terms) - 1,)):
        raise InputError(
            "A hypothesis is a term's name, a mapping such as {'age': 1, 'tenure': -1}, or "
            f"{len(terms) - 1} multipliers, one for each slope."
        )
    return [np.concatenate([np.zeros(len(terms) - len(row)), row])]


def _f_test(estimates: Estimates, contrasts: Any, wanted: Floats | float) -> dict[str, float]:
    """(Rb − v)ᵀ (R C Rᵀ)⁻¹ (Rb − v) / q, against F(q, the terms' least degrees of freedom)."""
    used = contrasts.any(axis=0)
    contrasts = contrasts[:, used]
    excess = contrasts @ estimates.values.ravel()[used] - wanted
    covariance = contrasts @ estimates.covariance[np.ix_(used, used)] @ contrasts.T
    if not (np.isfinite(covariance).all() and (covariance.diagonal() > 0).all()):
        raise NotIdentifiedError("These terms have no standard errors, so they cannot be tested.")
    scale = np.sqrt(covariance.diagonal())
    spectrum, axes = np.linalg.eigh(covariance / np.outer(scale, scale))
    count = len(contrasts)
    df = float(np.broadcast_to(estimates.df, estimates.values.shape).ravel()[used].min())
    if spectrum[0] < 1e-13 * spectrum[-1]:
        raise NotIdentifiedError(
            "The hypotheses repeat one another, or are more than the data (or their groups) can "
            "test at once. Give fewer."
        )
    statistic = float(np.square(excess / scale @ axes) @ (1 / spectrum)) / count
    if math.isinf(df):
        p = special.chdtrc(count, count * statistic)
    else:
        p = special.fdtrc(count, df, statistic)
    return {"statistic": statistic, "df": count, "df_denominator": df, "p_value": float(p)}


def coefficient_grid(table: pd.DataFrame, level: float, pooled: pd.DataFrame | None = None) -> Grid:
    """A `coef_table` as it is shown everywhere, beside the `pooled` fit's if there is one."""
    beside = {} if pooled is None else pooled.set_index(["quantile", "term"]).to_dict("index")
    rows, odds = [], "odds_ratio" in table and bool(table["odds_ratio"].notna().any())
    of_quantiles = bool(table["quantile"].notna().any())
    for term, part in table.groupby("term", sort=False):
        for position, row in enumerate(part.itertuples()):
            cells = [
                "" if position else term,
                *[f"{row.quantile:g}"] * of_quantiles,
                with_error(row.estimate, row.std_error),
                span(row.lower, row.upper, row.std_error),
                p_value(row.p_value),
            ]
            if odds:
                text = ratio(row.odds_ratio, row.odds_ratio_lower, row.odds_ratio_upper)
                cells.append(text * (term != INTERCEPT))
            if beside:
                other = beside.get((row.quantile, term))
                cells.append(with_error(other["estimate"], other["std_error"]) if other else "")
            rows.append(cells)
    header = ["Term", *["Quantile"] * of_quantiles, "Estimate ± error"]
    header += [f"{percent(level)} interval", "p"]
    return Grid(header + ["Odds ratio"] * odds + ["Pooled ± error"] * bool(beside), "n", rows)
