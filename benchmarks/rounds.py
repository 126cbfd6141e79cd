"""Sealed totals against the pooled quantile regression: python -m benchmarks.rounds"""

import warnings
from functools import partial

import numpy as np
from scipy import stats

import fedquantile as fq
from benchmarks.harness import Store, markdown, mean_and_error, parser
from fedquantile.quantile.combined import model_state

ROWS, COLUMNS, QUANTILES = 40, 10, np.array([0.1, 0.5])
METHODS = ("one-shot", "iterative", "exact")
# Each law of the noise, and how much its scale grows with the first column.
NOISES = {
    "normal": (stats.norm, 0.0),
    "t(3)": (stats.t(3), 0.0),
    "exponential": (stats.expon, 0.0),
    "unequal normal": (stats.norm, 0.3),
}
FIRST_SEED = 100


def repeat(noise: str, sites: int, seed: int) -> dict:
    """Each method's distance from the pooled fit with site intercepts, on one draw."""
    rng, (law, growth) = np.random.default_rng(seed), NOISES[noise]
    site = np.arange(sites * ROWS) // ROWS
    X = rng.normal(size=(len(site), COLUMNS)) + 0.5 * rng.normal(size=(len(site), 1))
    X[:, 0] = rng.uniform(-2, 2, len(site))
    errors = (1 + growth * X[:, 0]) * law.rvs(size=len(site), random_state=rng)
    y = X.sum(axis=1) + rng.normal(size=sites)[site] + errors
    truth = 1 + np.outer(growth * law.ppf(QUANTILES), np.arange(COLUMNS) == 0)

    dummies = site[:, None] == np.arange(1, sites)
    pooled = fq.QuantileRegressor(QUANTILES).fit(np.column_stack([X, dummies]), y)
    slopes, units = pooled.coef_[:, :COLUMNS], _std_errors(pooled)
    results = {"pooled": {"covered": (np.abs(slopes - truth) < 1.96 * units).mean(axis=1)}}
    for method in METHODS:
        policy = fq.Policy(allow_unsmoothed_rounds=method == "exact")
        model = fq.FederatedQuantileRegressor(QUANTILES, method=method, policy=policy)
        model.fit(X, y, sites=site)
        fitted = np.vstack([model.predict(X[site == k], site=str(k)) for k in range(sites)])
        residuals = y[:, None] - fitted
        loss = (residuals * (QUANTILES - (residuals < 0))).mean(axis=0)
        results[method] = {
            "excess": loss / pooled.loss_ - 1,
            "apart": (np.abs(model.coef_ - slopes) / units).max(axis=1),
            "covered": (np.abs(model.coef_ - truth) < 1.96 * _std_errors(model)).mean(axis=1),
            "rounds": model_state(model).rounds,
        }
    return results


def _std_errors(model) -> np.ndarray:
    return np.sqrt(np.diagonal(model.coef_covariance_, axis1=1, axis2=2))[:, :COLUMNS]


def _line(repeats: list[dict], method: str, j: int) -> list[str]:
    def column(measure: str) -> np.ndarray:
        return np.array([one[method][measure][j] for one in repeats])

    covered = mean_and_error(100 * column("covered"), 1)
    if method == "pooled":
        return ["", "", "", covered]
    excess, apart = 1e4 * column("excess"), column("apart")
    return [
        max(one[method]["rounds"] for one in repeats),
        f"{mean_and_error(excess, 2)} ({excess.max():.2f})",
        f"{mean_and_error(apart, 2)} ({apart.max():.2f})",
        covered,
    ]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--repeats", type=int, default=2, help="for each law of the noise")
    args = options.parse_args()
    sites, count = (20, 1) if args.quick else (200, args.repeats)
    store = Store(args.out, "rounds")
    warnings.simplefilter("ignore", fq.FedQuantileWarning)
    seeds = iter(range(FIRST_SEED, 10**6))
    cases = [(noise, sites, next(seeds)) for _ in range(count) for noise in NOISES]
    repeats = [store.get(case, partial(repeat, *case)) for case in cases]
    header = ["method", "quantile", "rounds", "excess loss × 10⁴", "furthest slope, in errors"]
    lines = [
        [method, quantile, *_line(repeats, method, j)]
        for method in (*METHODS, "pooled")
        for j, quantile in enumerate(QUANTILES)
    ]
    print(f"{sites} sites, {len(cases)} draws: mean ± standard error (worst draw)\n")
    print(markdown([*header, "95% intervals cover, %"], lines))


if __name__ == "__main__":
    main()
