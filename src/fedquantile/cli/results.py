"""Results as the terminal shows them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Bools
from fedquantile.cli.terminal import heading, say, show_table
from fedquantile.cli.times import show_held_out_times
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import StepError
from fedquantile.metrics import binomial_interval
from fedquantile.quantile.combined import model_state, whole_state
from fedquantile.quantile.federated import each_model
from fedquantile.steps.pooled_fit import pooled_part
from fedquantile.study.study import Study
from fedquantile.views.rounding import p_value, span, with_error

if TYPE_CHECKING:
    from fedquantile.steps.run import RunResult

_MOST_SITES = 60
_MAP_WIDTH = 80


def show_run(result: "RunResult") -> None:
    say()
    say(result.simulated)
    _show_map(result.study, result.summaries)
    if result.model is not None:
        show_model(result.model, 0.95, result.pooled)
    show_holdouts(result)


def show_holdouts(result: "RunResult") -> None:
    sets = result.study.task == "classification"
    for level, overall in result.overall.groupby("confidence_level"):
        what = "Bounds on the time" if result.study.event else "Prediction intervals"
        heading(f"{'Label sets' if sets else what} at {level}, on held-out rows")
        by_site = result.holdout[result.holdout["confidence_level"] == level]
        table = pd.concat([by_site.head(2 * _MOST_SITES), overall.assign(site=None)])
        if result.study.event:
            show_held_out_times(table)
        else:
            _show_holdout(table, sets)
    say(result.tried)


def show_model(model: Any, level: float, pooled: pd.DataFrame | None = None) -> None:
    """The coefficients of each model, beside the pooled ones if there are any."""
    for one in each_model(model):
        if one.identified_:
            _show_coefficients(one, level, pooled_part(pooled, one))
    say()
    say(f"Standard errors: {model.coef_table(level).attrs['standard_errors']}.")
    if pooled is not None:
        say("Pooled: all sites' complete rows together, with an intercept for each site.")
    for note in whole_state(model).notes:
        if note.warning is None:
            say(f"Note: {note.text}")


def _show_coefficients(model: Any, level: float, pooled: pd.DataFrame | None) -> None:
    table, name = model.coef_table(level), model_state(model).name
    beside = {} if pooled is None else pooled.set_index(["quantile", "term"]).to_dict("index")
    for quantile, part in table.groupby("quantile", sort=False):
        heading(f"{f'Model {name!r}' if name else 'Coefficients'} at quantile {quantile}")
        header = ["term", "estimate ± error", f"{level * 100:g}% interval", "p"]
        rows = []
        for row in part.itertuples():
            interval, p = span(row.lower, row.upper, row.std_error), p_value(row.p_value)
            rows.append([row.term, with_error(row.estimate, row.std_error), interval, p])
            if other := beside.get((quantile, row.term)):
                rows[-1].append(with_error(other["estimate"], other["std_error"]))
        show_table([*header, *(["pooled ± error"] if beside else [])], rows)


def show_predictor(predictor: Any) -> None:
    """Its rows, who helped, and its guarantee."""
    say(f"{predictor.n_fit_:,} rows fitted it, and {predictor.n_calibration_:,} calibrated it.")
    weights = predictor.source_weights_
    if len(weights):
        with suppress(StepError):
            found = predictor.borrowing_report()
            heading("Did borrowing help?")
            say(
                f"The {found.measure} (lower is better) is {found.alone:.4g} alone and "
                f"{found.borrowing:.4g} with borrowing: a gain of "
                f"{with_error(found.gain, found.std_error)}, by cross-validation."
            )
        heading("Weights of the sources")
        rows = [
            [row.source, row.note, f"{row.predictor_weight:.2f}", f"{row.score_weight:.2f}"]
            for row in weights.head(_MOST_SITES).itertuples()
        ]
        show_table(["source", "note", "in the predictor", "in the spread"], rows, left=2)
    say()
    say(predictor.guarantee_)


def show_coverage(covered: Mapping[float, Bools], *, quantiles: bool) -> None:
    for level, hits in covered.items():
        low, high = binomial_interval(hits.sum(), (~hits).sum())
        what = (
            f"Coverage of quantile {level} (at or below)" if quantiles else f"Coverage at {level}"
        )
        say(
            f"{what}: {hits.mean():.3f} of {len(hits):,} rows with an outcome "
            f"(95% interval {low:.3f} to {high:.3f})."
        )
    if covered:
        say("That is a fair check only on rows that fitting and calibration did not use.")


def _show_map(study: Study, summaries: Sequence[Summary]) -> None:
    heading("Columns by site")
    shown = summaries[:_MOST_SITES]
    marks = [
        dict.fromkeys((column.name for column in one.columns), "x")
        | dict.fromkeys(one.withheld, "w")
        | dict.fromkeys(one.sparse, "e")
        for one in shown
    ]
    names = [column.name for column in study.columns]
    if max(len(one.site) for one in shown) + sum(len(n) + 2 for n in [*names, "rows"]) > _MAP_WIDTH:
        say("; ".join(f"{number} {name}" for number, name in enumerate(names, start=1)))
        ruler = _in_tens([str(number % 10) for number in range(1, len(names) + 1)])
        header, cells = [ruler], [[_in_tens([m.get(n, ".") for n in names])] for m in marks]
    else:
        header, cells = names, [[mark.get(name, ".") for name in names] for mark in marks]
    rows = [[one.site, f"{one.rows.used:,}", *row] for one, row in zip(shown, cells, strict=True)]
    show_table(["site", "rows", *header], rows)
    more = f" The report has all {len(summaries)} sites." if len(shown) < len(summaries) else ""
    say(f"x held   . not held   w withheld by the policy   e too many empty cells{more}")


def _in_tens(marks: Sequence[str]) -> str:
    return " ".join("".join(marks[start : start + 10]) for start in range(0, len(marks), 10))


def _show_holdout(table: pd.DataFrame, sets: bool) -> None:
    """A line for each site, of which `table` has two: alone, and then borrowing."""
    rows = []
    for alone, row in zip(table[::2].itertuples(), table[1::2].itertuples(), strict=True):
        share = 100 / alone.score if alone.score else np.nan
        rows.append(
            [
                "All sites" if pd.isna(row.site) else row.site,
                f"{row.rows:,}",
                f"{alone.coverage:.2f}, {row.coverage:.2f}",
                f"{row.expected_lower:.2f}-{row.expected_upper:.2f}".replace("nan-nan", ""),
                f"{alone.size:#.3g}, {row.size:#.3g}".replace("inf", "unbounded"),
                with_error(row.gain * share, row.gain_error * share),
            ]
        )
    size = "set size" if sets else "width"
    show_table(["site", "rows", "coverage", "expected", size, "gain (%)"], rows)
    measure = "set size" if sets else "the interval score (width, plus a penalty for misses)"
    chance = " With borrowing, chance puts about 95% of coverages in the expected range."
    chance *= bool(table["expected_lower"].notna().any())
    say(
        f"Each pair of figures is alone, then borrowing. The gain is the fall in {measure}, ± one "
        f"standard error for this split of the rows.{chance}"
    )
