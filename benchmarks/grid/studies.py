"""One cell's simulated rows, its true coefficients, and its fit through public names only."""

import warnings
import zlib
from functools import cache

import numpy as np
import pandas as pd
from scipy import stats
from scipy.interpolate import CubicSpline

import fedquantile as fq
from benchmarks.grid.cells import Cell

SIZES = {
    "three": [500] * 3,
    "thirty": [30] * 30,
    "one-huge": [2000] + [30] * 10,
    "unlike": [250] * 6,
    "ten": [60, 140] * 5,
    "large": [4000] * 5,
    "tiny": [15] * 80,
}
QUANTILES = {"normal": 0.5, "skewed": 0.75, "whole": 0.5, "tail": 0.05, "long-tail": 0.95}
QUANTILES |= {"fanning": 0.9, "low-costs": 0.1}
LOGGED = ("censored", "lost-early")
TIED = ("tied-times", "tied-logs", "tied-midpoints", "tied-twelfths", "tied-visits")
CENSORED = (*LOGGED, *TIED)
FAMILIES = {"logistic": "logistic", "linear": "linear", "mean-costs": "linear"}
QUANTILES |= dict.fromkeys(FAMILIES, 0.5) | dict.fromkeys(CENSORED, 0.3)
QUANTILES["mean-costs"] = stats.norm.cdf(0.6)  # where their mean lies
VISITS = np.r_[0:12:0.5, 12:18, 18:40:2]  # they thin out, as in a trial
KNOTS = np.array([1994, 2002, 2008, 2016])
TERMS = {
    "plain": "arm + year + dose",
    "interaction": "arm * year + dose",
    "spline": "arm + ns(year, knots=[{1}, {2}], boundary=[{0}, {3}]) + dose",
    "rare-level": "arm + year + dose + ward",
    "rare-confounder": "arm + year + dose + frail",
    "site-column": "arm + year + dose + size",
}


def simulate(cell: Cell, repeat: int) -> pd.DataFrame:
    """All sites' rows. `truth` is each row's true quantile, less its site's intercept."""
    rng = np.random.default_rng([zlib.crc32(str(cell).encode()), repeat])
    sites = [_site(cell, k, people, rng) for k, people in enumerate(SIZES[cell.sites])]
    rows = pd.concat(sites, ignore_index=True)
    if cell.gaps == "cells":
        # About a third, at random given the columns that are seen.
        chance = 0.2 + 0.15 * (rows.arm == "treated") + 0.15 * (rows.dose > 5)
        rows.loc[rng.random(len(rows)) < chance, "year"] = np.nan
    if cell.gaps == "column":
        rows.loc[rows.site % 2 == 1, "year"] = np.nan
    return rows


def _site(cell: Cell, k: int, people: int, rng: np.random.Generator) -> pd.DataFrame:
    weighted = cell.rows in ("weighted", "survey")
    drawn = people * (6 if weighted else 1)
    visits = rng.integers(1, 4, drawn) if cell.rows == "repeated" else 1
    person = np.repeat(np.arange(drawn), visits)

    unit = person % 12 if cell.rows == "survey" else person

    def normal() -> np.ndarray:
        """Standard normal, with a correlation of a half within a person or a survey's cluster."""
        return (rng.normal(size=drawn)[unit] + rng.normal(size=len(person))) / np.sqrt(2)

    unlike = cell.sites == "unlike"
    dose = 5 + unlike * (k % 2 - 0.5) + (1 + unlike * 0.25 * (k % 3 - 1)) * normal()
    # The year has one slope on the dose at every site, as a missing column is assumed to.
    year = 2005 + unlike * 4 * (k % 2 - 0.5) + 2.5 * (dose - 5) + 4 * normal()
    rare = (rng.random(drawn) < 0.04)[person] & cell.terms.startswith("rare")
    treated = rng.random(drawn)[person] < np.where(rare, 0.9, 0.5)
    score = normal()
    if cell.terms == "site-column":
        # With one intercept the quantiles are those of all sites' people, so the site is noise.
        score = (2 * score + rng.normal()) / np.sqrt(5)
    rows = pd.DataFrame(
        {
            "site": k,
            "person": k * 100_000 + person,
            "cluster": k * 100_000 + unit,
            "stratum": 2 * k + unit % 2,
            "arm": np.where(treated, "treated", "control"),
            "year": year,
            "dose": dose,
            "ward": np.where(rare, "c", rng.choice(["a", "b"], drawn)[person]),
            "frail": rare.astype(float),
            "sex": rng.choice(["female", "male"], drawn, p=[0.7, 0.3])[person],
        }
    )
    centre = 10 + 1.0 * treated + 0.5 * dose + 4.0 * rare + _trend(cell, year, treated)
    if cell.terms == "site-column":
        rows["size"] = rng.normal()
        centre += 0.7 * rows["size"]
    if cell.route == "subgroup":
        centre += (rows.sex == "male") * (2 * treated - 0.5 * dose)
    rows["truth"] = centre + _noise(cell, stats.norm.ppf(QUANTILES[cell.outcome]), rows)
    rows["y"] = centre + _noise(cell, score, rows)
    shared = cell.outcome in CENSORED or cell.rows == "survey" or cell.terms == "site-column"
    if cell.route != "one-table" and not shared:
        rows["y"] += rng.normal()
    if cell.outcome == "logistic":
        rows["y"], rows["truth"] = 1.0 * (rows.y > 14), rows.truth / 2
    if cell.outcome == "whole":
        rows["y"] = rows.y.round()
    if cell.outcome in CENSORED:
        followed = rng.normal(16, 3, len(rows))
        if cell.outcome == "lost-early":
            followed[treated & (rng.random(len(rows)) < 0.4)] = 0
        if cell.outcome in TIED:
            rows["y"], followed = _tied(cell, rows.y), _tied(cell, followed + 3 - 6 * treated)
        rows["died"], rows["y"] = (rows.y <= followed).astype(int), np.minimum(rows.y, followed)
    if cell.outcome in LOGGED:
        rows["y"], rows["truth"] = np.exp(rows.y / 4), np.exp(rows.truth / 4)
    rows["truth"] /= {"tied-logs": 4, "tied-twelfths": 12}.get(cell.outcome, 1)
    if weighted:
        # Treated people with low outcomes are sampled less, so a fit without weights is biased.
        rows["weight"] = rng.uniform(1, 2, len(rows)) * (1 + (treated & (score < 0)))
        rows = rows[rng.random(len(rows)) < 1 / rows.weight][:people]
    return rows


def _tied(cell: Cell, times: np.ndarray) -> np.ndarray:
    """Rounded as in a register, and then converted by whoever made the table."""
    if cell.outcome == "tied-logs":
        return np.log(np.exp((times - 7) / 4).round().clip(1))
    if cell.outcome == "tied-twelfths":
        return (times.round() / 12).round(2)
    if cell.outcome == "tied-visits":
        return VISITS[np.abs(np.asarray(times)[:, None] - VISITS).argmin(axis=1)]
    return times.round() + 0.5 * (cell.outcome == "tied-midpoints")


def _trend(cell: Cell, year: np.ndarray, treated: np.ndarray) -> np.ndarray:
    if cell.terms != "spline":
        return (0.3 + 0.2 * treated * (cell.terms == "interaction")) * (year - 2005)
    curve, inside = CubicSpline(KNOTS, [2, -1, 0, 4], bc_type="natural"), year.clip(*KNOTS[[0, 3]])
    return curve(inside) + curve(inside, 1) * (year - inside)


def _noise(cell: Cell, score: np.ndarray, rows: pd.DataFrame) -> np.ndarray:
    """Increasing in the normal `score`, so that a quantile of the one gives that of the other."""
    if cell.outcome == "logistic":
        return 2 * stats.logistic.ppf(stats.norm.cdf(score))
    if cell.outcome == "fanning":
        return (1.5 + 1.5 * (rows.arm == "treated")) * score
    if cell.outcome in ("long-tail", "low-costs"):
        return 10 * np.exp(1.2 * score)
    if cell.outcome == "mean-costs":
        return (2 + 4 * (rows.arm == "treated")) * np.exp(1.2 * score)
    if cell.outcome != "skewed":
        return 2 * score
    scale = 1.5 + 0.75 * (rows.arm == "treated") + 0.2 * (rows.dose - 5)
    return scale * np.expm1(0.5 * score) / 0.5


def formula(cell: Cell, knots: np.ndarray = KNOTS) -> str:
    left = "log(y)" if cell.outcome in LOGGED else "y"
    return f"{left} ~ {TERMS[cell.terms].format(*knots)}"


@cache
def true_slopes(cell: Cell) -> dict[str, float]:
    """Those of the plane through the rows' true quantiles, which are linear in the terms."""
    rows = simulate(cell._replace(gaps="none"), 0).query("sex == 'female'")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        plane = fq.QuantileRegressor(formula=formula(cell)).fit(rows[_columns(cell)], rows.truth)
    assert plane.loss_ < 1e-8
    return dict(zip(plane.terms_, plane.coef_, strict=True))


def _columns(cell: Cell) -> list[str]:
    more = {"rare-level": ["ward"], "rare-confounder": ["frail"], "site-column": ["size"]}
    return ["arm", "year", "dose", *more.get(cell.terms, [])] + ["sex"] * (cell.route == "subgroup")


def fit(cell: Cell, rows: pd.DataFrame, *, recoded: bool = False) -> dict:
    """Each slope's estimate, error and limits, and the share of rows used; or the refusal.

    `recoded` shifts and scales the year, swaps the reference arm, and reverses every order.
    """
    columns, knots = _columns(cell), KNOTS
    if recoded:
        rows = rows[::-1].assign(year=(rows.year - 2000) * 10)
        rows["arm"] = rows.arm.replace("control", "untreated")
        columns, knots = columns[::-1], (KNOTS - 2000) * 10
    given = {"sample_weight": rows.get("weight"), "event": rows.get("died")}
    given["groups"] = rows.person if cell.rows == "repeated" else None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", fq.FedQuantileWarning)
            model = _fitted(cell, rows, columns, formula(cell, knots), given)
        table = model.coef_table().set_index("term")[["estimate", "std_error", "lower", "upper"]]
    except fq.FedQuantileError as error:
        return {"refused": str(error)}
    used = model.n_rows_
    eligible = (rows.sex == "female").sum() if cell.route == "subgroup" else len(rows)
    return {"slopes": table.iloc[1:].T.to_dict("list"), "used": used / eligible}


def _fitted(cell: Cell, rows: pd.DataFrame, columns: list[str], text: str, given: dict):
    quantile, X = QUANTILES[cell.outcome], rows[columns]
    if cell.route == "one-table":
        return fq.QuantileRegressor(quantile, formula=text).fit(X, rows.y, **given)
    settings = {
        "one-round": {"method": "one-shot"},
        "totals": {"method": "iterative"},
        "strict": {"policy": "strict"},
        "subgroup": {},
    }[cell.route]
    if cell.terms == "site-column" or cell.rows == "survey":
        settings["site_intercepts"] = False
    if cell.route != "subgroup" and cell.outcome not in FAMILIES and cell.rows != "survey":
        model = fq.FederatedQuantileRegressor(quantile, formula=text, **settings)
        return model.fit(X, rows.y, rows.site, **given)
    model = {"formula": text, "family": FAMILIES.get(cell.outcome, "quantile")}
    model |= {"where": {"sex": ["female"]}} if cell.route == "subgroup" else {}
    design = {"strata": "stratum", "cluster": "cluster"} if cell.rows == "survey" else {}
    study = fq.Study(
        outcome="y",
        columns=[
            fq.Column(name)
            if X[name].dtype == float
            else fq.Column(name, "categorical", sorted(set(X[name])))
            for name in columns
        ],
        quantiles=[quantile],
        event="died" if "died" in rows else None,
        models={"the": model},
        **design,
    )
    plan = fq.FederatedQuantileRegressor(study=study, **settings)
    return plan.fit(rows[[*columns, *design.values()]], rows.y, rows.site, **given)["the"]
