"""How a site's predictor does on rows that it never saw, alone and with borrowing."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import betabinom

from fedquantile.arrays import Floats, Ints
from fedquantile.conformal.censored import shown_covered
from fedquantile.conformal.fitted import predictor_state
from fedquantile.conformal.ranks import conformal_rank
from fedquantile.conformal.restore import Personalized
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.metrics import (
    bands_of,
    binomial_interval,
    covered,
    lowest_bands,
    mean_and_error,
    row_scores,
)
from fedquantile.steps.personalizing import personalize
from fedquantile.tables.rows import Rows
from fedquantile.tables.splits import HELD_OUT, split_rows

HELD_OUT_SHARE = 1 / 3
METHODS = ("alone", "borrowing")
_BAND = "band of "
_BAND_SHARE, _FEWEST_IN_BAND = 0.1, 30


def held_out_rows(
    rows: Rows, sources: Sequence[Summary], *, site: str, seed: int, kept_rows: int | None = None
) -> tuple[pd.DataFrame, Personalized]:
    """One line for each held-out row, level and method, and the predictor that borrowed.

    The columns are site, row, unit (the row's id group), confidence_level, method, outcome,
    prediction, lower and upper (NaN for sets), covered, size, score, calibration_rows (NaN where
    they give no guarantee), and the row's band in each column, within its site. With an
    event, `covered` is surely so and `possibly` is added; `size` is then the lower bound, and
    `score` its check loss against the observed time.
    """
    positions = np.flatnonzero(rows.has_outcome)
    known = rows.take(positions)
    aside = known.n_people * HELD_OUT_SHARE if kept_rows is None else known.n_people - kept_rows
    split = split_rows(known.people, aside, seed, HELD_OUT)
    kept, test = known.take(split.fitting), known.take(split.aside)
    labels = {"site": site, "row": positions[split.aside], "unit": known.people[split.aside]}
    labels |= dict(bands_of(test.table, _BAND_SHARE).add_prefix(_BAND).items())
    frames = []
    for method, used in zip(METHODS, ((), sources), strict=True):
        predictor = personalize(kept, used, site=site, seed=seed)
        measured = _measured(predictor, test)
        frames += [pd.DataFrame({**labels, "method": method, **one}) for one in measured]
    return pd.concat(frames, ignore_index=True), predictor


def holdout_table(rows: pd.DataFrame, *, by_site: bool = True, bands: bool = True) -> pd.DataFrame:
    """Means of `held_out_rows`, with a 95% interval for coverage and standard errors.

    `gain` is the score alone less this method's, paired by row. The errors are those of the
    held-out rows, given one split of the rest, but over all sites the gain's is at least what its
    spread between sites gives. `expected_lower` and `expected_upper` also count
    the chance in the calibration rows: see `_expected`. Without `bands`, no worst one is sought.
    """
    alone = rows[rows["method"] == "alone"].set_index(["site", "row", "confidence_level"])["score"]
    rows = rows if bands else rows.filter(regex=f"^(?!{_BAND})")
    paired = rows.join(alone.rename("alone"), on=["site", "row", "confidence_level"])
    keys = [*(["site"] if by_site else []), "confidence_level", "method"]
    return pd.DataFrame(
        {**dict(zip(keys, key, strict=True)), **_means(part)}
        for key, part in paired.groupby(keys, sort=False)
    )


def _measured(predictor: Any, test: Rows) -> list[dict[str, Any]]:
    sets = test.task == "classification"
    y = np.array(test.classes, dtype=object)[test.y] if sets else test.y
    predict = predictor.predict_set if sets else predictor.predict_interval
    point, regions = predict(test)
    inside = covered(y, regions, classes=predictor.classes_ if sets else None)
    measures, found = [], predictor_state(predictor).calibration
    for j, level in enumerate(predictor.confidence_levels_):
        if sets:
            lower = upper = np.nan
            size = score = regions[:, :, j].sum(axis=1).astype(float)
        else:
            lower, upper = regions[:, :, j].T
            size = upper - lower
            score = row_scores(y.astype(float), regions[:, :, j], level)
        measures.append(
            {
                "confidence_level": level,
                "outcome": y,
                "prediction": point,
                "lower": lower,
                "upper": upper,
                "covered": inside[:, j],
                "size": size,
                "score": score,
                "calibration_rows": found.rows
                if found and level not in found.estimated
                else np.nan,
            }
        )
        if test.event is not None:
            surely, possibly = shown_covered(test.y, test.event, *regions[:, :, j].T)
            with np.errstate(invalid="ignore"):
                score = (test.y - lower) * (1 - level - (test.y < lower))
            measures[-1] |= {"covered": surely, "possibly": possibly, "size": lower, "score": score}
    return measures


def _means(part: pd.DataFrame) -> dict[str, Any]:
    sites, units = pd.factorize(part["site"])[0], part["unit"].to_numpy()
    _, people, units = np.unique(sites * (units.max() + 1) + units, True, True)
    share, error = mean_and_error(part["covered"].to_numpy(float), units)
    # Clopper and Pearson's interval, on as many independent rows as the id groups are worth.
    n = float(len(part))
    if units.max() + 1 < n:
        n = min(n, share * (1 - share) / error**2) if error > 0 else units.max() + 1.0
    lower, upper = binomial_interval(share * n, (1 - share) * n)
    means = {
        "rows": len(part),
        "coverage": share,
        "coverage_lower": float(lower),
        "coverage_upper": float(upper),
    }
    independent = units.max() + 1 == len(part) and part["calibration_rows"].notna().all()
    if "possibly" in part:
        means |= {
            "coverage_at_most": part["possibly"].mean(),
            "median_lower": part["lower"].median(),
            "with_upper": np.isfinite(part["upper"]).mean(),
        }
    expected = _expected(part, sites) if independent else (np.nan, np.nan)
    means["expected_lower"], means["expected_upper"] = expected
    with np.errstate(invalid="ignore"):
        values = {
            "size": part["size"],
            "score": part["score"],
            "gain": part["alone"] - part["score"],
        }
        for name, series in values.items():
            means[name], error = mean_and_error(series.to_numpy(), units)
            if name == "gain":
                # A site's rows share one fit and calibration, whose luck shows between sites.
                error = np.fmax(error, mean_and_error(series.to_numpy(), sites)[1])
            means[f"{name}_error"] = error
    return means | _worst_band(part, people)


def _worst_band(part: pd.DataFrame, first_rows: Ints) -> dict[str, Any]:
    """The least covered band of any column, among those with enough rows for each person."""
    none = {"worst_band": "", "worst_band_rows": 0, "worst_band_coverage": np.nan}
    if len(first_rows) < _FEWEST_IN_BAND:
        return none
    people = part.iloc[first_rows]
    hits = people["possibly" if "possibly" in part else "covered"].to_numpy(bool)
    found = lowest_bands(people.filter(regex=f"^{_BAND}"), hits, _FEWEST_IN_BAND)
    if found.empty:
        return none
    worst = found.sort_values("coverage").iloc[0]
    return {
        "worst_band": f"{worst['column'].removeprefix(_BAND)}, {worst['band']}",
        "worst_band_rows": worst["rows"],
        "worst_band_coverage": worst["coverage"],
    }


def _expected(part: pd.DataFrame, sites: Ints) -> tuple[float, float]:
    """The range that holds a valid method's held-out coverage 95% of the time, or more.

    With n calibration rows and rank k, a site's covered rows are beta-binomial(k, n + 1 − k).
    Tied scores, as in label sets, can only raise them.
    """
    chances, level = np.ones(1), float(part["confidence_level"].iloc[0])
    _, firsts, sizes = np.unique(sites, return_index=True, return_counts=True)
    for n, rows in zip(part["calibration_rows"].to_numpy()[firsts], sizes, strict=True):
        rank, counts = conformal_rank(level, int(n)), np.arange(rows + 1)
        own = betabinom.pmf(counts, rows, rank, n + 1 - rank) if rank <= n else counts == rows
        chances = _convolve(chances, own.astype(float))
    low, high = np.searchsorted(np.cumsum(chances), [0.025, 0.975]) / len(part)
    return low, high


def _convolve(first: Floats, second: Floats) -> Floats:
    size = len(first) + len(second) - 1
    return np.fft.irfft(np.fft.rfft(first, size) * np.fft.rfft(second, size), size)
