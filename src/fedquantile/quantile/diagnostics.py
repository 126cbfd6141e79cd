"""A combined model's diagnostics as tables."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import special

from fedquantile.errors import InputError, NotIdentifiedError
from fedquantile.quantile.between_sites import meta_analysis
from fedquantile.quantile.model import ModelState, PlanState, Result
from fedquantile.study.names import column_key
from fedquantile.study.plan import effect_name, main_effects
from fedquantile.tables.design import Design
from fedquantile.tables.models import FormulaTerms


def coefficients_by_model(models: Sequence[ModelState], confidence_level: float) -> pd.DataFrame:
    """One table for those of a plan's models that are identified."""
    fits = {one.name: one.fit for one in models if one.result.refusal is None}
    if not fits:
        raise NotIdentifiedError(models[0].result.refusal)
    each = {name: fit.table(confidence_level) for name, fit in fits.items()}
    table = pd.concat(each, names=["model", None]).reset_index("model").reset_index(drop=True)
    table.attrs["standard_errors"] = " / ".join(dict.fromkeys(fit.method for fit in fits.values()))
    return table


def site_table(state: PlanState) -> pd.DataFrame:
    rows = [
        {
            "site": release.site,
            "rows": release.rows.used or pd.NA,
            "left_out": release.rows.left_out,
            "reasons": release.rows.reasons(),
            "imputed": release.rows.imputed or 0,
            "columns": len(release.columns),
            "numbers": sum(item.numbers for item in release.items),
            "checksum": release.checksum,
        }
        for release in state.releases
    ]
    return pd.DataFrame(rows).astype({"rows": "Int64"})


def column_map(state: ModelState) -> pd.DataFrame:
    """A column for each main effect, spline and interaction."""
    result, terms, rows = state.result, state.formula.terms, []
    if not state.formula.text:
        names = [column.name for column in (state.study or result).columns]
        names += [name for one in state.releases for name in one.sparse + one.withheld]
        spelling = {column_key(name): name for name in reversed(names)}
        formula = main_effects(spelling[key] for key in dict.fromkeys(map(column_key, names)))
        terms = FormulaTerms(formula, terms.columns)
    effects = terms.formula.effects
    design = Design(result.columns, reference=True)
    for site, release in zip(result.sites, state.releases, strict=True):
        varying = design.columns_of(result.varying[site.held[site.moments.spread > 0]])
        held = set(map(column_key, release.columns))
        columns = [column for column in terms.columns if column_key(column.name) in held]
        released = FormulaTerms(terms.formula, columns, release.withheld).effects
        status = []
        for effect in effects:
            keys = {column_key(variable.column) for variable in effect} - held
            if effect in released:
                varies = {column.name for column in varying} & set(terms.names_of(effect))
                status.append("held" if varies else "constant")
            elif not keys or keys & set(map(column_key, release.withheld)):
                status.append("withheld")
            else:
                status.append("sparse" if keys & set(map(column_key, release.sparse)) else "absent")
        rows.append(status)
    index = pd.Index([site.name for site in result.sites], name="site")
    return pd.DataFrame(rows, index=index, columns=list(map(effect_name, effects)))


def site_slopes(result: Result) -> pd.DataFrame:
    names, frames = np.array(result.terms, dtype=object), []
    for site in result.sites:
        alone = np.isfinite(site.own_errors)
        columns = {
            "site": site.name,
            "quantile": np.repeat(result.quantiles, len(site.held)),
            "term": np.tile(names[site.held], len(result.quantiles)),
            "estimate": site.slopes.ravel(),
            "std_error": site.errors.ravel(),
            "own_estimate": np.where(alone, site.own_slopes, np.nan).ravel(),
            "own_std_error": np.where(alone, site.own_errors, np.nan).ravel(),
            "all_columns": len(site.held) == len(names),
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def lack_of_fit(result: Result) -> pd.DataFrame:
    absent = sum(site.misfit_df * ~site.reached for site in result.sites)
    df = np.maximum(result.misfit_df - absent, 0)
    statistic = np.maximum(sum(site.misfit for site in result.sites), 0) * (df > 0)
    p_value = np.where(
        df > 0, special.fdtrc(df, result.misfit_error_df, statistic / np.maximum(df, 1)), np.nan
    )
    columns = {"quantile": result.quantiles, "statistic": statistic, "df": df, "p_value": p_value}
    return pd.DataFrame(columns)


def misfit_shares(result: Result) -> pd.DataFrame:
    parts = np.maximum([site.misfit for site in result.sites], 0) * (result.misfit_df > 0)
    counts = np.array([site.misfit_df * site.reached for site in result.sites])
    columns = {
        "site": np.repeat([site.name for site in result.sites], len(result.quantiles)),
        "quantile": np.tile(result.quantiles, len(counts)),
        "statistic": parts.ravel(),
        "slopes": counts.ravel(),
        "share": (parts / np.maximum(parts.sum(axis=0), 1e-300)).ravel(),
        "expected_share": (counts / counts.sum(axis=0)).ravel(),
    }
    return pd.DataFrame(columns)


def moment_check(result: Result) -> pd.DataFrame:
    names, frames = np.array(result.terms, dtype=object), []
    spread = np.sqrt(np.diag(result.column_covariance))
    for site in result.sites:
        moments, held = site.moments, site.held
        columns = {
            "site": site.name,
            "term": names[held],
            "mean": moments.mean,
            "spread": moments.spread,
            "mean_shift": (moments.mean - result.column_mean[held]) / spread[held],
            "spread_ratio": moments.spread / spread[held],
            "correlation_gap": moments.correlation_gap,
            "unusual": moments.unusual,
        }
        frames.append(pd.DataFrame(columns))
    return pd.concat(frames, ignore_index=True)


def leave_one_site_out(result: Result) -> pd.DataFrame:
    slopes, errors = result.estimates[:, 1:], result.coefficients.std_errors[:, 1:]
    unknown = np.full(slopes.shape, np.nan)
    shifts = np.array([unknown if site.shift is None else site.shift for site in result.sites])
    index = pd.MultiIndex.from_product(
        [[site.name for site in result.sites], result.quantiles, result.terms],
        names=["site", "quantile", "term"],
    )
    columns = {
        "estimate": (slopes + shifts).ravel(),
        "shift": shifts.ravel(),
        "shift_in_errors": (shifts / errors).ravel(),
        "identified": np.isfinite(shifts).ravel(),
    }
    return pd.DataFrame(columns, index=index).reset_index()


def between_site_spread(result: Result) -> pd.DataFrame:
    if result.between_sites is None:
        raise InputError("The spread over sites is estimated only with random_effects=True.")
    index = pd.MultiIndex.from_product([result.quantiles, result.terms], names=["quantile", "term"])
    return pd.DataFrame({"spread": result.between_sites.ravel()}, index=index).reset_index()


def heterogeneity(result: Result, confidence_level: float) -> pd.DataFrame:
    """For each quantile and term. A site that lacks columns counts by its gap from the expected."""
    slopes = result.estimates[:, 1:]
    values = np.zeros((len(result.sites), *slopes.shape))
    errors = np.full(values.shape, np.inf)
    for site, value, error in zip(result.sites, values, errors, strict=True):
        value[:, site.held], error[:, site.held] = site.own_slopes, site.own_errors
        if len(site.held) < slopes.shape[1]:
            value[:, site.held] += slopes[:, site.held] - site.slopes
    flat = len(values), -1
    found = meta_analysis(values.reshape(flat), errors.reshape(flat), confidence_level)
    index = pd.MultiIndex.from_product([result.quantiles, result.terms], names=["quantile", "term"])
    return pd.DataFrame(found._asdict(), index=index).reset_index()
