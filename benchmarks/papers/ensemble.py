"""The ensemble paper's experiments: its simulations, and California's housing."""

import zlib
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import fedquantile as fq
from benchmarks.ensemble.design import NOISES, Design
from benchmarks.papers.cases import Case
from benchmarks.protocols.tables import read

QUANTILES = (0.2, 0.5, 0.8)
SITES, DISTRICT_SITES = 40, 20
FIGURE_ROWS = (100, 1000, 2000, 5000)
GIVEN, ESTIMATED = "OSW, Σ given", "OSW, Σ estimated"
METHODS = ("Naive-Local", "Naive-OSFL", GIVEN, ESTIMATED, "default", "pooled")
# The paper's Tables 1 to 3: Naive-Local, Naive-OSFL and OSW, by the rows at a site.
PUBLISHED = {
    "t(5)": {
        500: (534.96, 86.91, 17.21),
        1000: (510.86, 91.95, 9.18),
        2000: (495.26, 86.17, 2.92),
        5000: (499.84, 87.48, 2.06),
    },
    "exponential": {
        500: (508.40, 149.05, 45.89),
        1000: (518.92, 125.39, 30.19),
        2000: (512.78, 127.73, 24.03),
        5000: (510.27, 123.99, 21.40),
    },
    "California": {
        10: (6257.72, 4442.90, 8.13),
        20: (2312.25, 16.86, 8.10),
        30: (5540.64, 432.72, 8.10),
        350: (844.46, 42.76, 6.50),
        450: (518.64, 23.01, 4.59),
        500: (575.89, 44.42, 4.40),
    },
}
# No noise and no smoothing, and no rule against ten rows for eight coefficients.
EXACT = fq.Policy(
    allow_order_statistics=True, min_rows=10, min_cell=1, max_parameters_per_row=1, max_row_share=1
)


class Study(NamedTuple):
    """Sites of equal size, one after another. `held` has each one's columns."""

    X: pd.DataFrame
    y: np.ndarray
    held: list[np.ndarray]
    covariance: np.ndarray
    quantiles: list[float]
    measure: partial  # of coefficients (..., quantiles, 1 + columns), and their intervals if any


def cases(data: Path) -> list[Case]:
    def case(key: tuple, repeats: int, draw: partial) -> Case:
        return Case("ensemble", key, repeats, draw, {"paper": _papers, "default": _default})

    return [
        *(
            case(("California", n), 20, partial(_districts, data, n))
            for n in PUBLISHED["California"]
        ),
        *(
            case(("columns", law, n), 4, partial(_simulated, n, [0.5], "normal", law))
            for law in ("t(5)", "exponential")
            for n in PUBLISHED[law]
        ),
        *(
            case(("noise", law, n), 4, partial(_simulated, n, list(QUANTILES), law, "normal"))
            for n in FIGURE_ROWS
            for law in NOISES
        ),
    ]


def _simulated(rows: int, quantiles: list[float], noise: str, columns: str, seed: int) -> Study:
    """A seed has the same covariance, slopes and held columns at every size."""
    rng = np.random.default_rng([zlib.crc32(f"{noise}/{columns}".encode()), seed])
    design = Design.draw(rng, noise=noise, columns=columns)
    held = [design.held(rng, site, SITES) for site in range(SITES)]
    X, y = design.rows(np.random.default_rng([rng.integers(2**32), rows]), SITES * rows)
    truth = np.array([design.truth(quantile) for quantile in quantiles])
    return Study(X, y, held, design.covariance, quantiles, partial(_errors, design, truth))


def _errors(design: Design, truth: np.ndarray, fits: np.ndarray, *bounds: np.ndarray) -> dict:
    """Each measure at each quantile, averaged over the sites if each has its own fit."""
    errors = (fits - truth).reshape(-1, *truth.shape)
    slopes = errors[..., 1:]
    found = {
        "norm": np.linalg.norm(slopes, axis=-1),
        "slopes": (slopes @ design.covariance * slopes).sum(axis=-1),
        "excess": design.excess(errors),
        "mean": slopes.mean(axis=-1),
        "variance": slopes.var(axis=-1),
    }
    result = {name: values.mean(axis=0) for name, values in found.items()}
    if bounds:
        result["coverage"] = ((bounds[0] <= truth) & (truth <= bounds[1]))[:, 1:].mean(axis=1)
    return result


@cache
def _housing(data: Path) -> pd.DataFrame:
    return read(data, "california_housing.csv.gz")


def _districts(data: Path, rows: int, seed: int) -> Study:
    """Half the sites lack the first column, and the others hold nothing else."""
    frame = _housing(data).sample(frac=1, random_state=seed)
    X, y = frame.drop(columns="MedHouseVal"), frame["MedHouseVal"].to_numpy()
    held = [np.arange(1, 8), np.array([0])] * (DISTRICT_SITES // 2)
    train, test = slice(DISTRICT_SITES * rows), slice(-500, None)
    measure = partial(_squared_error, X.iloc[test].to_numpy(), y[test])
    return Study(X.iloc[train], y[train], held, X.iloc[train].cov().to_numpy(), [0.5], measure)


def _squared_error(X: np.ndarray, y: np.ndarray, fits: np.ndarray, *_: np.ndarray) -> dict:
    return {"squared": np.square(fits[..., :1] + fits[..., 1:] @ X.T - y).mean()}


def _measured(study: Study, model: fq.FederatedQuantileRegressor) -> dict:
    """A column whose sites were all left out has no slope."""
    table, order = model.coef_table(), ["Intercept", *study.X.columns]
    return study.measure(
        *(
            table.pivot(index="quantile", columns="term", values=field)
            .reindex(columns=order, fill_value=0)
            .to_numpy()
            for field in ("estimate", "lower", "upper")
        )
    )


def _papers(study: Study) -> dict[str, dict]:
    X, y, names = study.X, study.y, list(study.X.columns)
    model = partial(fq.FederatedQuantileRegressor, study.quantiles, method="one-shot", policy=EXACT)
    parts = np.split(np.arange(len(y)), len(study.held))
    summaries = [
        model().summarize(X.iloc[rows, held], y[rows], site=f"{site:02}")
        for site, (rows, held) in enumerate(zip(parts, study.held, strict=True))
    ]
    pooled = fq.QuantileRegressor(study.quantiles).fit(X, y)
    result = {"pooled": study.measure(np.column_stack([pooled.intercept_, pooled.coef_]))}
    if not all(summary.models for summary in summaries):
        return result
    local = fq.baselines.naive_local(summaries)[["Intercept", *names]].to_numpy()
    local = local.reshape(len(parts), len(study.quantiles), -1)
    given = model(covariance=pd.DataFrame(study.covariance, names, names))
    return result | {
        "Naive-Local": study.measure(local),
        "Naive-OSFL": study.measure(local.mean(axis=0)),
        GIVEN: _measured(study, given.combine(summaries)),
        ESTIMATED: _measured(study, model(conditional_independence=True).combine(summaries)),
    }


def _default(study: Study) -> dict[str, dict]:
    sites = np.repeat(np.arange(len(study.held)), len(study.y) // len(study.held))
    holds = np.array([np.isin(np.arange(study.X.shape[1]), held) for held in study.held])
    model = fq.FederatedQuantileRegressor(study.quantiles, conditional_independence=True)
    try:
        return {"default": _measured(study, model.fit(study.X.where(holds[sites]), study.y, sites))}
    except fq.NotIdentifiedError:
        return {"refused": {}}
