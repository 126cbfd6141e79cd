"""What happens when the projection's assumptions fail."""

from argparse import Namespace
from functools import partial

import numpy as np
from scipy.stats import norm

import fedquantile as fq
from benchmarks.ensemble.design import Tables, repeated
from benchmarks.ensemble.real import CARD_COLUMNS, card_regions
from benchmarks.harness import Store, markdown, mean_and_error

SITES, ROWS = 8, 500
CASES = (
    "all assumptions hold",
    "means differ by site",
    "held columns' spreads differ by site",
    "the missing column's correlation is 0.2 where it is missing, 0.6 elsewhere",
    "all columns are binary",
    "slopes differ by site (spread 0.2)",
    "the same, with random_effects=True",
)


def run(store: Store, arguments: Namespace) -> Tables:
    lines = []
    for number, name in enumerate(CASES):
        found = repeated(store, arguments, ["assumptions", name], 40, partial(_draw, case=number))
        bias = np.abs(np.mean(found.errors.tolist(), axis=0)).max()
        shares = [mean_and_error(100 * found[k], 0) for k in ("covered", "rejected", "unusual")]
        lines.append([name, len(found), f"{bias:.3f}", *shares])
    header = ["case", "repeats", "largest bias", "coverage, %", "lack of fit, %", "moment check, %"]
    yield "Broken assumptions: slopes of 1, at the median", markdown(header, lines)
    lines = []
    for slope in (0, 1, 2):
        found = repeated(store, arguments, ["shrinkage", slope], 30, partial(_shrunk, slope=slope))
        lines.append([slope, len(found), mean_and_error(100 * found.share, 0)])
    header = ["the missing columns' slope", "repeats", "% of the difference that survives"]
    yield "A slope's difference between quantiles 0.2 and 0.8", markdown(header, lines)
    yield "Card's wages: the median's slope of black", _card(store, arguments)


def _draw(rng, case: int) -> dict:
    """Four columns. Half the sites lack the last, which depends on the first."""
    sites = np.repeat(np.arange(SITES), ROWS)
    lacking = sites < SITES / 2
    X = rng.normal(size=(len(sites), 4))
    if case == 2:
        X[:, :3] *= np.exp(rng.uniform(-0.7, 0.7, (SITES, 3)))[sites]
    link = np.where(lacking & (case == 3), 0.2, 0.6)
    X[:, 3] = link * X[:, 0] + np.sqrt(1 - link**2) * X[:, 3]
    if case == 1:
        X += rng.normal(size=(SITES, 4))[sites]
    if case == 4:
        X = (X > 0.5).astype(float)
    slopes = 1 + 0.2 * (case >= 5) * rng.normal(size=(SITES, 4))
    y = (X * slopes[sites]).sum(axis=1) + rng.normal(size=len(sites))
    X[lacking, 3] = np.nan
    model = fq.FederatedQuantileRegressor(0.5, random_effects=case == 6).fit(X, y, sites)
    table = model.coef_table()[1:]
    return {
        "errors": model.coef_ - 1,
        "covered": ((table.lower <= 1) & (table.upper >= 1)).mean(),
        "rejected": model.lack_of_fit().p_value[0] < 0.05,
        "unusual": model.moment_check().unusual.any(),
    }


def _shrunk(rng, slope: float) -> dict:
    """The noise grows with the first column. Every site lacks one of the other three."""
    sites = np.repeat(np.arange(6), 4 * ROWS)
    X = np.column_stack([rng.uniform(-1, 1, len(sites)), rng.normal(size=(len(sites), 3))])
    y = slope * X.sum(axis=1) + (1 + 0.5 * X[:, 0]) * rng.normal(size=len(sites))
    X[np.arange(len(sites)), 1 + sites % 3] = np.nan
    low, high = fq.FederatedQuantileRegressor([0.2, 0.8]).fit(X, y, sites).coef_[:, 0]
    return {"share": (high - low) / norm.ppf(0.8)}


def _card(store: Store, arguments: Namespace) -> str:
    card, regions = card_regions()

    def fit(withheld) -> dict:
        X = card[CARD_COLUMNS].assign(black=card.black.mask(np.isin(regions, withheld)))
        model = fq.FederatedQuantileRegressor(0.5).fit(X, card.lwage, regions)
        black = model.coef_table().set_index("term").loc["black"]
        unusual = model.moment_check().unusual.any()
        return {**black, "p": model.lack_of_fit().p_value[0], "unusual": unusual}

    lines = []
    for name, withheld in (("nowhere", []), ("the three southern regions", [4, 5, 6])):
        found = store.get(["card", name], partial(fit, withheld))
        numbers = [f"{found[field]:.3f}" for field in ("estimate", "std_error", "p")]
        lines.append([name, *numbers, "yes" if found["unusual"] else "no"])
    header = ["withheld in", "estimate", "standard error", "lack of fit, p", "unusual moments"]
    return markdown(header, lines)
