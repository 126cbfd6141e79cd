"""The paper's simulations: its Figures 1 to 11, Tables 1 and 2, and its theorems' claims."""

from argparse import Namespace
from functools import partial

import numpy as np
import pandas as pd

import fedquantile as fq
from benchmarks.ensemble import figures
from benchmarks.ensemble.design import NOISES, Design, Tables, repeated
from benchmarks.harness import Store, markdown, mean_and_error
from fedquantile.baselines.unweighted import naive_local
from fedquantile.disclosure import codec

QUANTILES = (0.2, 0.5, 0.8)
SITES = 40
REPEATS = {100: 24, 1000: 48, 2000: 2, 5000: 2}
METHODS = ("Naive-Local", "Naive-OSFL", "OSW", "pooled")
PUBLISHED = {
    "t(5)": {500: 17.21, 1000: 9.18, 2000: 2.92, 5000: 2.06},
    "exponential": {500: 45.89, 1000: 30.19, 2000: 24.03, 5000: 21.40},
}


def one_draw(rng, rows: int, noise="normal", columns="normal", quantiles=QUANTILES) -> dict:
    """Every measure on one draw of the design and its rows, as a list over quantiles."""
    design = Design.draw(rng, noise=noise, columns=columns)
    X, y = design.rows(rng, SITES * rows)
    # The rare draw in which two columns never meet is completed rather than thrown away.
    model = fq.FederatedQuantileRegressor(list(quantiles), conditional_independence=True)
    summaries = design.summaries(rng, model, X, y, SITES)
    table = model.combine(summaries).coef_table()
    truth = np.array([design.truth(quantile) for quantile in quantiles])
    order = ["Intercept", *design.names]
    estimate, lower, upper, error = (
        table.pivot(index="quantile", columns="term", values=field)[order].to_numpy()
        for field in ("estimate", "lower", "upper", "std_error")
    )
    local = naive_local(summaries)[order].to_numpy().reshape(SITES, len(quantiles), -1)
    pooled = fq.QuantileRegressor(list(quantiles)).fit(X, y)
    fits = local, local.mean(axis=0), estimate, np.column_stack([pooled.intercept_, pooled.coef_])
    result = {}
    for method, fit in zip(METHODS, fits, strict=True):
        errors = (fit - truth).reshape(-1, *truth.shape)
        result[f"{method} norm"] = np.linalg.norm(errors[..., 1:], axis=-1).mean(axis=0)
        result[f"{method} excess"] = design.excess(errors).mean(axis=0)
    errors = (estimate - truth)[:, 1:]
    result |= {
        "quadratic": (errors @ design.covariance * errors).sum(axis=1),
        "coverage": ((lower <= truth) & (truth <= upper))[:, 1:].mean(axis=1),
        "mean": errors.mean(axis=1),
        "variance": errors.var(axis=1),
        "z squared": np.square(errors / error[:, 1:]).mean(axis=1),
        "rejected": model.lack_of_fit().p_value.to_numpy() < 0.05,
        "site error": _site_errors(model, design),
        "numbers": model.site_table().numbers[0],
        "bytes": len(codec.encode(summaries[0])),
    }
    if (noise, columns, rows) == ("normal", "normal", 1000):
        for weights in ("identity", "rows"):
            other = model.set_params(quantile=0.5, weights=weights).combine(summaries)
            wrong = pd.Series(other.coef_, other.terms_)[design.names].to_numpy() - design.slopes
            result[weights] = wrong @ design.covariance @ wrong
    return result


def simulations(store: Store, arguments: Namespace) -> Tables:
    sizes = {100: 2, 200: 2} if arguments.quick else REPEATS
    sizes = {rows: count for rows, count in sizes.items() if rows in (arguments.rows or sizes)}
    noises = ["exponential"] if arguments.quick else list(NOISES)
    runs = {
        (noise, rows): repeated(
            store,
            arguments,
            ["paper", noise, rows],
            count,
            partial(one_draw, rows=rows, noise=noise),
        )
        for rows, count in sizes.items()
        for noise in noises
    }
    figures.draw(runs, QUANTILES, METHODS, arguments.out)
    by_rows = {rows: pd.concat(runs[noise, rows] for noise in noises) for rows in sizes}
    yield "Error at the median, all noise laws together", _errors(by_rows)
    yield "Median (β̂−β)ᵀΣ(β̂−β) at the median, by noise law", _by_noise(runs, noises, sizes)
    yield (
        "Coverage of 95% intervals for the slopes",
        _coverage(runs | {("all", n): run for n, run in by_rows.items()}),
    )
    yield "The paper's claims", _claims(runs, by_rows)


def other_columns(store: Store, arguments: Namespace) -> Tables:
    lines = []
    for columns, published in PUBLISHED.items():
        for rows in [500] if arguments.quick else published:
            case = partial(one_draw, rows=rows, columns=columns, quantiles=[0.5])
            run = repeated(store, arguments, ["columns", columns, rows], 2, case)
            errors = [mean_and_error(1 + _at(run, f"{method} excess", 0), 2) for method in METHODS]
            lines.append([columns, rows, len(run), *errors, published[rows]])
    header = ["columns", "rows a site", "repeats", *METHODS, "the paper's OSW"]
    yield "Tables 1 and 2: MSPE, of which 1 is noise", markdown(header, lines)


def _site_errors(model, design: Design) -> list[float]:
    """The mean squared error of the sites' own slopes, and of Tₘβ̂, at the median."""
    slopes, errors = model.site_slopes(), []
    for _, site in slopes[slopes["quantile"] == 0.5].groupby("site"):
        held = [design.names.index(term) for term in site.term]
        block = design.covariance[np.ix_(held, held)]
        truth = np.linalg.solve(block, design.covariance[held] @ design.truth(0.5)[1:])
        wrong = site[["own_estimate", "estimate"]].to_numpy().T - truth
        errors.append((wrong @ block * wrong).sum(axis=1))
    return np.mean(errors, axis=0).tolist()


def _at(run: pd.DataFrame, field: str, position: int = 1) -> np.ndarray:
    return np.array(run[field].tolist(), dtype=float)[:, position]


def _median(values: np.ndarray) -> str:
    """The median, with its bootstrap standard error."""
    resampled = np.random.default_rng(0).choice(values, (1000, len(values)))
    return f"{np.median(values):.3g} ± {np.median(resampled, axis=1).std():.2g}"


def _errors(by_rows: dict) -> str:
    header = ["rows a site", "repeats", "OSW (β̂−β)ᵀΣ(β̂−β)"]
    header += [f"{method} ‖β̂−β‖" for method in METHODS[1:]] + [f"{m} MSPE" for m in METHODS]
    fields = [f"{method} norm" for method in METHODS[1:]] + [f"{m} excess" for m in METHODS]
    lines = [
        [rows, len(run), _median(_at(run, "quadratic"))]
        + [f"{np.median(_at(run, field)):.3g}" for field in fields]
        for rows, run in by_rows.items()
    ]
    return markdown(header, lines)


def _by_noise(runs: dict, noises: list[str], sizes: dict) -> str:
    lines = [
        [rows, *(_median(_at(runs[noise, rows], "quadratic")) for noise in noises)]
        for rows in list(sizes)[:2]
    ]
    return markdown(["rows a site", *noises], lines)


def _coverage(runs: dict) -> str:
    lines = [
        [rows, noise, len(run)]
        + [mean_and_error(100 * _at(run, "coverage", q), 1) for q in range(len(QUANTILES))]
        for (noise, rows), run in runs.items()
        if rows <= 1000
    ]
    return markdown(["rows a site", "noise", "repeats", *(f"τ = {q}" for q in QUANTILES)], lines)


def _claims(runs: dict, by_rows: dict) -> str:
    everything = pd.concat(by_rows.values())
    sizes = np.repeat(list(by_rows), [len(run) for run in by_rows.values()])
    (rate, _), spread = np.polyfit(
        np.log(sizes), np.log(_at(everything, "quadratic")) / 2, 1, cov=True
    )
    lines = [["slope of log ‖β̂−β‖_Σ on log rows", f"{rate:.2f} ± {spread[0, 0] ** 0.5:.2f}"]]
    for rows, run in list(by_rows.items())[:2]:
        own, combined = _at(run, "site error", 0), _at(run, "site error", 1)
        lines += [
            [f"{rows} rows: a site's own error over Tₘβ̂'s", mean_and_error(own / combined, 1)],
            [
                f"{rows} rows: mean squared standardised error",
                mean_and_error(_at(run, "z squared")),
            ],
            [f"{rows} rows: lack of fit rejects at 5%", f"{np.mean(run.rejected.tolist()):.3f}"],
            [f"{rows} rows: numbers from a site of 30 columns", f"{run.numbers.median():.0f}"],
            [f"{rows} rows: bytes from that site", f"{run.bytes.median():.0f}"],
        ]
    if (run := runs.get(("normal", 1000))) is not None:
        lines += [
            [f"error with {w} weights over optimal", mean_and_error(run[w] / _at(run, "quadratic"))]
            for w in ("identity", "rows")
        ]
    return markdown(["measure", "value"], lines)
