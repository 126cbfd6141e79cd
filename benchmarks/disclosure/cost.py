"""What noise and smoothing cost the coefficients: both kinds of fit on the same rows."""

import warnings
from functools import partial

import numpy as np
import pandas as pd

import fedquantile as fq
from benchmarks import harness
from benchmarks.ensemble.design import NOISES, Design, repeated
from benchmarks.ensemble.paper import QUANTILES, SITES

POLICIES = {"exact": fq.Policy(allow_order_statistics=True), "smoothed": fq.Policy()}
# Sites, rows a site, columns, whether sites lack some, and repeats for each law of the noise.
CASES = {
    "the paper's, 100 rows a site": (SITES, 100, 40, True, 12),
    "the paper's, 1,000 rows a site": (SITES, 1000, 40, True, 6),
    "10 sites of 40 rows": (10, 40, 7, False, 100),
    "10 sites of 200 rows": (10, 200, 7, False, 100),
}


def one_draw(sites, rows, size, partial_columns, noise, rng):
    """For each kind of fit, the slopes' (β̂−β)ᵀΣ(β̂−β) and the coverage of 95% intervals."""
    design = Design.draw(rng, size, noise)
    X, y = design.rows(rng, sites * rows)
    held = [design.held(rng, m, sites) if partial_columns else slice(None) for m in range(sites)]
    truth = np.array([design.truth(quantile)[1:] for quantile in QUANTILES])
    result = {}
    for name, policy in POLICIES.items():
        model = fq.FederatedQuantileRegressor(
            list(QUANTILES), conditional_independence=True, policy=policy
        )
        summaries = [
            model.summarize(X.iloc[own, held[m]], y[own], site=f"{m:04}")
            for m, own in enumerate(np.split(np.arange(len(y)), sites))
        ]
        table = model.combine(summaries).coef_table()
        estimate, lower, upper = (
            table.pivot(index="quantile", columns="term", values=field)[design.names].to_numpy()
            for field in ("estimate", "lower", "upper")
        )
        errors = estimate - truth
        result[f"{name} error"] = (errors @ design.covariance * errors).sum(axis=1).mean()
        result[f"{name} coverage"] = ((lower <= truth) & (truth <= upper)).mean()
    return result


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--repeats", type=float, default=1, help="a factor on the repeats")
    options = parser.parse_args()
    warnings.simplefilter("ignore", fq.FedQuantileWarning)
    store, lines = harness.Store(options.out, "disclosure-cost"), []
    for name, (*shape, count) in list(CASES.items())[2 * options.quick :]:
        run = pd.concat(
            repeated(store, options, [name, noise], count, partial(one_draw, *shape, noise))
            for noise in NOISES
        )
        # The mean of logarithms, since the error's size differs widely between designs.
        change = 100 * np.log(run["smoothed error"] / run["exact error"]) / 2
        coverages = (harness.mean_and_error(100 * run[f"{fit} coverage"], 1) for fit in POLICIES)
        lines.append([name, len(run), harness.mean_and_error(change, 1), *coverages])
    header = ["design", "repeats", "change in error, %", "coverage, exact", "coverage, smoothed"]
    print(harness.markdown(header, lines))


if __name__ == "__main__":
    main()
