"""Results as the terminal shows them."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.arrays import Bools
from fedquantile.cli.terminal import say, show
from fedquantile.conformal.censored import TimeCoverage
from fedquantile.conformal.fitted import predictor_state
from fedquantile.conformal.text import overview
from fedquantile.disclosure.messages.summary import Summary, held_columns
from fedquantile.document import Grid, Heading
from fedquantile.errors import StepError
from fedquantile.metrics import binomial_interval
from fedquantile.quantile.coefficients import coefficient_grid
from fedquantile.quantile.combined import model_state, whole_state
from fedquantile.quantile.federated import each_model
from fedquantile.steps.pooled_fit import pooled_part
from fedquantile.steps.run import RunResult, held_out_tables
from fedquantile.study.column import subgroup_text
from fedquantile.study.study import Study
from fedquantile.wording import centile, counted, with_error

_MOST_SITES = 60
_MAP_WIDTH = 80


def show_run(result: RunResult) -> None:
    say()
    say(result.simulated)
    _show_map(result.study, result.summaries)
    if result.model is not None:
        show_model(result.model, 0.95, result.pooled)
    if len(result.holdout):
        show(held_out_tables(result))


def show_model(model: Any, level: float, pooled: pd.DataFrame | None = None) -> None:
    """The coefficients of each model, beside the pooled ones if there are any."""
    for one in each_model(model):
        if one.identified_:
            state = model_state(one)
            name = state.name
            grid = coefficient_grid(one.coef_table(level), level, pooled_part(pooled, one))
            title = f"Model {name!r}" if name else "Coefficients"
            show(Heading(title + ": PROVISIONAL" * state.provisional), grid)
            say(f"It rests on {state.rests_on}, after {counted(state.rounds, 'exchange')}.")
    say()
    say(f"Standard errors: {model.coef_table(level).attrs['standard_errors']}.")
    if pooled is not None:
        say("Pooled: all sites' complete rows together, with the same intercepts.")
    for note in whole_state(model).notes:
        if note.warning is None:
            say(f"Note: {note.text}")


def show_predictor(predictor: Any) -> None:
    """Its rows, its guarantee, and who helped."""
    show(overview(predictor_state(predictor), has_rows=True))
    if len(predictor.source_weights_):
        with suppress(StepError):
            show(predictor.borrowing_report().blocks())


def show_coverage(covered: Mapping[float, Bools], *, quantiles: bool) -> None:
    covered = {level: hits for level, hits in covered.items() if len(hits) > 1}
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
    show(Heading("Columns by site"))
    shown = summaries[:_MOST_SITES]
    marks = [
        dict.fromkeys(held_columns(one), "x") | dict.fromkeys(one.sparse, "e") for one in shown
    ]
    names = [column.name for column in study.columns]
    if max(len(one.site) for one in shown) + sum(len(n) + 2 for n in [*names, "rows"]) > _MAP_WIDTH:
        say("; ".join(f"{number} {name}" for number, name in enumerate(names, start=1)))
        ruler = _in_tens([str(number % 10) for number in range(1, len(names) + 1)])
        header, cells = [ruler], [[_in_tens([m.get(n, ".") for n in names])] for m in marks]
    else:
        header, cells = names, [[mark.get(name, ".") for name in names] for mark in marks]
    rows = [
        [one.site, f"{one.rows.used:,}" if one.rows.used else "few", *row]
        for one, row in zip(shown, cells, strict=True)
    ]
    show(Grid(["site", "rows, about", *header], "n", rows))
    more = f" The report has all {len(summaries)} sites." if len(shown) < len(summaries) else ""
    say(f"x held   . not held   e too many empty cells{more}")


def _in_tens(marks: Sequence[str]) -> str:
    return " ".join("".join(marks[start : start + 10]) for start in range(0, len(marks), 10))


def show_time_coverage(found: Mapping[float, TimeCoverage], *, quantiles: bool) -> None:
    for level, (surely, possibly, estimate) in found.items():
        what = f"of quantile {level} (at or below)" if quantiles else f"at {level}"
        weighted = (
            "The follow-up is too short to tell more"
            if np.isnan(estimate)
            else f"It is about {estimate:.3f} if, given the columns, censoring is independent"
        )
        text = f"Coverage {what}: from {surely.mean():.3f} to {possibly.mean():.3f}"
        open_rows = np.count_nonzero(possibly & ~surely)
        say(f"{text} of {len(surely):,} rows, as censoring leaves {open_rows:,} open. {weighted}.")


def show_demo(result: RunResult) -> None:
    assert result.model is not None and result.pooled is not None
    study, (exposure,) = result.study, result.study.exposures
    say()
    say(result.simulated)
    show(Heading(f"An analysis plan, across {len(result.summaries)} sites"))
    for model in study.models:
        where = subgroup_text(model.where, study.columns)
        say(f"{model.name}: {model.formula}{f', where {where}' if where else ''}")
    keys = ["model", "quantile", "term"]
    both = result.model.coef_table().merge(result.pooled, on=keys, suffixes=("", "_pooled"))
    show(Heading(f"The slope of {exposure} from the sites' files, and from the pooled rows"))
    own = both[both["term"] == exposure]
    lines = [
        [name, *cells]
        for model, part in own.groupby("model", sort=False)
        for name, cells in ((model, _slopes(part, "")), ("  pooled", _slopes(part, "_pooled")))
    ]
    show(Grid(["model", *map(centile, study.quantiles)], "n", lines))
    distance = (both["estimate"] - both["estimate_pooled"]).abs() / both["std_error_pooled"]
    say(
        f"Half of all {len(both)} slopes lie within {distance.median():.1f} standard errors of the "
        f"pooled ones, and all within {distance.max():.1f}."
    )
    show(held_out_tables(result))
    say()
    say(
        f"The report has Table 1, the curve of the spline, a paragraph of methods and the "
        f"{len(result.warnings)} warnings that these real rows raise."
    )


def _slopes(part: pd.DataFrame, suffix: str) -> list[str]:
    return list(map(with_error, part[f"estimate{suffix}"], part[f"std_error{suffix}"]))
