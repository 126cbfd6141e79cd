"""Coefficients on real sites, against the pooled fit with an intercept for each site."""

import warnings
import zlib
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import fedquantile as fq
from benchmarks import harness
from benchmarks.real_tables import REGRESSIONS, sited_table
from fedquantile.quantile.combined import model_state

QUANTILES = [0.1, 0.5, 0.9]
SITES, ROWS, FEWEST_ROWS = 12, 300, 50
COINS = ["coin1", "coin2", "coin3"]
JITTERS = 5
VARIANTS = ("whole", "withheld", "gaps")
WITHHELD = {
    "stroke": "age",
    "stays": "admit",
    "nhanes": "BPSysAve",
    "electricity": "televisions",
    "bike": "hum",
    "card": "KWW",
}


class Draw(NamedTuple):
    X: pd.DataFrame
    y: np.ndarray
    sites: np.ndarray


def draw(table: str, folder: Path, repeat: int, variant: str = "whole") -> Draw:
    """Complete rows of random sites, with coin flips. The variants empty cells of the same rows."""
    X, y, sites = sited_table(table, Path(folder))
    rng = np.random.default_rng([zlib.crc32(table.encode()), repeat])
    complete = sites[X.notna().all(axis=1)]
    members = complete.groupby(complete).groups.values()
    members = [rows for rows in members if len(rows) >= FEWEST_ROWS]
    chosen = [rng.permutation(members[m])[:ROWS] for m in rng.permutation(len(members))[:SITES]]
    rows = np.concatenate(chosen)
    X, sites = X.loc[rows].reset_index(drop=True), sites[rows].to_numpy()
    X[COINS] = rng.integers(2, size=(len(X), len(COINS))).astype(float)
    if variant == "withheld":
        lacking = np.arange(len(X)) < sum(map(len, chosen[: len(chosen) // 2]))
        X[WITHHELD[table]] = X[WITHHELD[table]].mask(lacking)
    if variant == "gaps":
        X = X.mask(rng.uniform(size=X.shape) < 0.1)
    return Draw(X, y[rows].to_numpy(float), sites)


def slopes(model, exchanges: int = 1) -> dict:
    """What a method returns: each slope's estimate, error, width and p-value, and the exchanges."""
    table = model.coef_table()
    table = table[(table.term != "Intercept") & ~table.term.str.startswith("site[")]
    numbers = zip(
        table.estimate, table.std_error, table.upper - table.lower, table.p_value, strict=True
    )
    names = [f"{q}/{term}" for q, term in zip(table["quantile"], table.term, strict=True)]
    return {"slopes": dict(zip(names, numbers, strict=True)), "exchanges": exchanges}


def pooled(rows: Draw) -> dict:
    return slopes(fq.QuantileRegressor(QUANTILES).fit(rows.X.assign(site=rows.sites), rows.y))


def jittered(rows: Draw) -> dict:
    """For a whole-number outcome, the mean of pooled fits with uniform noise added."""
    if (rows.y % 1).any():
        return pooled(rows)
    noises = np.random.default_rng(0).uniform(-0.5, 0.5, (JITTERS, len(rows.y)))
    fits = [pooled(rows._replace(y=rows.y + noise))["slopes"] for noise in noises]
    return {"slopes": {name: np.mean([fit[name] for fit in fits], axis=0) for name in fits[0]}}


def one_round(rows: Draw) -> dict:
    return slopes(fq.FederatedQuantileRegressor(QUANTILES, method="one-shot").fit(*rows))


def by_totals(rows: Draw) -> dict:
    model = fq.FederatedQuantileRegressor(QUANTILES, method="iterative").fit(*rows)
    return slopes(model, model_state(model).rounds)


# A method takes a draw and returns `slopes(model, exchanges)`.
METHODS: dict[str, Callable[[Draw], dict]] = {
    "one round": one_round,
    "totals": by_totals,
}


def attempt(method: str, table: str, folder: Path, repeat: int, variant: str) -> dict | None:
    """A method's or a reference's result, or None if it refuses the draw."""
    fit = (METHODS | {"pooled": pooled, "jittered": jittered})[method]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fq.FedQuantileWarning)
        try:
            return fit(draw(table, folder, repeat, variant))
        except fq.FedQuantileError:
            return None


def measures(found: list[dict | None], exact: list[dict], smooth: list[dict]) -> list[object]:
    """A line of the table, from a method's results and the two references' on the same draws."""
    coins, distances, widths, exchanges = [], [], [], []
    for one, *references in zip(found, exact, smooth, strict=True):
        if one is None:
            continue
        own, first, second = (pd.DataFrame(fit["slopes"]).T for fit in (one, *references))
        flips = own.index.str.contains("/coin")
        coins.append([(fit[3][own.index[flips]] < 0.05).mean() for fit in (own, first)])
        distances.append(pd.concat([(own[0] - r[0]).abs() / r[1] for r in (first, second)], axis=1))
        widths += (own[2] / first[2]).dropna().tolist()
        exchanges.append(one["exchanges"])
    if not coins:
        return [f"0 of {len(found)}", *[""] * 6]
    centiles = pd.concat(distances).quantile([0.5, 0.95]).to_numpy().T
    return [
        f"{len(coins)} of {len(found)}",
        *(harness.mean_and_error(100 * share, 1) for share in np.array(coins).T),
        *(f"{median:.2f}, {tail:.2f}" for median, tail in centiles),
        f"{np.median(widths):.2f}",
        f"{np.mean(exchanges):.1f}",
    ]


def run(arguments: Namespace) -> None:
    folder = str(arguments.data.resolve())
    repeats = range(2 if arguments.quick else arguments.repeats)

    def results(method: str, table: str, variant: str) -> list:
        store = harness.Store(arguments.out, f"real-sites-{method.replace(' ', '-')}")
        compute = partial(attempt, method)
        return [
            store.get([table, variant, r], partial(compute, table, folder, r, variant))
            for r in repeats
        ]

    header = ["table", "method", "fitted", "false findings, %", "the pooled fit's, %"]
    header += ["distance: median, 95th", "the same, jittered", "width", "exchanges"]
    for variant in arguments.variants:
        lines = []
        for table in arguments.tables:
            references = [results(name, table, "whole") for name in ("pooled", "jittered")]
            lines += [
                [table, method, *measures(results(method, table, variant), *references)]
                for method in arguments.methods
            ]
        print(f"\n## {variant}\n\n{harness.markdown(header, lines)}", flush=True)


if __name__ == "__main__":
    parser = harness.parser(__doc__)
    methods = list(METHODS)
    parser.add_argument("--methods", nargs="+", choices=methods, default=methods)
    parser.add_argument("--tables", nargs="+", choices=REGRESSIONS, default=REGRESSIONS)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--repeats", type=int, default=40)
    run(parser.parse_args())
