"""The report's words, tables and pictures on intervals, label sets and borrowing."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.conformal.restore import Personalized
from fedquantile.conformal.text import change, verdict, weights_blocks
from fedquantile.document import Block, Fold, Gallery, Grid, Heading, Text
from fedquantile.errors import StepError, quoted
from fedquantile.steps.holdout import holdout_table
from fedquantile.steps.run import RunResult, held_out_table, held_out_tables
from fedquantile.views import times
from fedquantile.views.inputs import ReportInputs, site_of
from fedquantile.views.prediction_plots import (
    MOST_SOURCES,
    draw_borrowing,
    draw_coverage,
    draw_grouped_intervals,
    draw_source_weights,
)
from fedquantile.views.style import height_for, picture
from fedquantile.wording import counted, percent, rounded, with_error

_ALL = "All sites"
_MOST_SITES = 60
_MOST_GROUPS = 10
_SCORE = (
    "The interval score is the width plus a penalty for each outcome outside the interval; lower "
    "is better."
)


def findings(inputs: ReportInputs) -> Iterator[Block]:
    """Whether borrowing helped, and whether coverage held."""
    if inputs.run is not None and inputs.run.holdout.empty:
        return
    if inputs.run is not None and inputs.run.study.event:
        yield from times.findings(inputs.run)
    elif inputs.run is not None:
        yield from _run_findings(inputs.run)
    elif inputs.predictors:
        yield _predictors_finding(inputs.predictors)


def blocks(inputs: ReportInputs) -> Iterator[Block]:
    if (run := inputs.run) is not None and run.holdout.empty:
        yield Text("No site has enough rows to test a predictor.")
    elif run is not None and run.study.event:
        yield from held_out_tables(run)
    elif run is not None:
        yield Text(
            f"{run.tried} That was done alone, and with the other sites' summaries. Error "
            "bars reflect the held-out rows only: coverage and width also vary with the "
            f"calibration rows, most at small sites. {'' if run.study.classes else _SCORE}"
        )
        if run.holdout["expected_lower"].notna().any():
            yield Text(
                "The expected range counts both kinds of chance: a valid method's coverage falls "
                "in it 95% of the time. Ties, as in label sets, can put it higher."
            )
        for position, level in enumerate(run.study.confidence_levels):
            yield Heading(f"On held-out rows, at {percent(level)}")
            yield from _held_out(run, level, examples=position == 0)
    if inputs.predictors:
        yield from _predictors(inputs.predictors, with_picture=run is None)


def _at_level(table: pd.DataFrame, level: float) -> pd.DataFrame:
    return table[table["confidence_level"] == level]


def _unbounded(run: RunResult, level: float) -> list[str]:
    """The sites at which some interval is unbounded."""
    means = _at_level(run.holdout, level)
    return list(means.loc[np.isinf(means["size"]), "site"].unique())


def _run_findings(run: RunResult) -> Iterator[Block]:
    sets, level = bool(run.study.classes), run.study.confidence_levels[0]
    rows, unbounded = _at_level(run.held_out, level), _unbounded(run, level)
    bounded = rows[~rows["site"].isin(unbounded)]
    if len(bounded):
        alone, both = (row for _, row in holdout_table(bounded, by_site=False).iterrows())
        sites = _at_level(run.holdout, level)
        sites = sites[(sites["method"] == "borrowing") & ~sites["site"].isin(unbounded)]
        verdicts = list(map(verdict, sites["gain"], sites["gain_error"]))
        measure = "mean set size" if sets else "interval score"
        yield Text(
            f"Over all sites {change(measure, alone.score, both.gain, both.gain_error)} Taken "
            f"singly, {verdicts.count('helped') or 'none'} of the {counted(len(sites), 'site')} "
            f"clearly gained and {verdicts.count('did worse') or 'none'} clearly lost. "
            f"{run.tried} These errors hold for this split of the rows; another split may differ "
            "by more.",
            f"Borrowing {verdict(both.gain, both.gain_error)} on held-out rows.",
        )
    if unbounded:
        yield Text(
            f"{quoted(unbounded)} had too few calibration rows for {percent(level)}. Comparisons "
            "of width over all sites leave them out.",
            "Some intervals are unbounded.",
        )
    for row in run.overall.query("method == 'borrowing'").itertuples():
        size = f" Their mean {'size' if sets else 'width'} is {row.size:.3g}."
        band = (
            f" The least covered band of any column ({row.worst_band}) held "
            f"{row.worst_band_coverage:.0%} of {row.worst_band_rows:,}; by chance alone, the least "
            "of many lies below the level."
        )
        yield Text(
            _coverage_check(row) + size * bool(np.isfinite(row.size)) + band * bool(row.worst_band),
            f"The {percent(row.confidence_level)} {'label sets' if sets else 'intervals'} held "
            f"{row.coverage:.1%} of {row.rows:,} held-out outcomes.",
        )


def _coverage_check(row: Any) -> str:
    if np.isnan(row.expected_lower):
        return f"The 95% interval for that is {_shares(row.coverage_lower, row.coverage_upper)}."
    side = "within" if row.coverage <= row.expected_upper else "above"
    side = "below" if row.coverage < row.expected_lower else side
    expected = _shares(row.expected_lower, row.expected_upper)
    return f"That is {side} the range that chance gives 95% of the time, {expected}."


def _shares(lower: float, upper: float) -> str:
    return "" if np.isnan(lower) else f"{100 * lower:.1f} to {upper:.1%}"


def _comparisons(predictors: Sequence[Personalized]) -> pd.DataFrame:
    """The borrowing report of each predictor that has sources, indexed by position."""
    found = {}
    for position, predictor in enumerate(predictors):
        with suppress(StepError):
            if len(predictor.source_weights_):
                one = predictor.borrowing_report()
                found[position] = (
                    site_of(predictor),
                    one.measure,
                    one.alone,
                    one.gain,
                    one.std_error,
                )
    return pd.DataFrame.from_dict(
        found, orient="index", columns=["site", "measure", "alone", "gain", "error"]
    )


def _predictors_finding(predictors: Sequence[Personalized]) -> Text:
    table = _comparisons(predictors)
    if table.empty:
        return Text("No predictor here was compared with and without sources.", "No borrowing.")
    basis = "By cross-validation on the fitting rows"
    if len(table) == 1:
        row = table.iloc[0]
        return Text(
            f"{basis}, {change(row.measure, row.alone, row.gain, row.error)}",
            f"Borrowing {verdict(row.gain, row.error)} at {row.site}.",
        )
    verdicts = list(map(verdict, table["gain"], table["error"]))
    return Text(
        f"{basis}, it did worse at {verdicts.count('did worse')}, and made no clear difference "
        f"at {verdicts.count('made no clear difference')}.",
        f"Borrowing clearly helped at {verdicts.count('helped')} of {len(table)} sites.",
    )


def _by_method(sites: pd.DataFrame, overall: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Each method's means by site, and last those over all sites."""
    table = pd.concat([sites, overall.assign(site=_ALL)])
    return {str(name): part.set_index("site") for name, part in table.groupby("method")}


def _changes(run: RunResult, level: float, shown: Sequence[str]) -> dict[str, pd.DataFrame]:
    """The paired change in each measure at the `shown` sites, and over all that are bounded."""
    rows, unbounded = _at_level(run.held_out, level), _unbounded(run, level)
    bounded = ~rows["site"].isin(unbounded)
    measures = {"width": "size", "interval score": "score"}
    changes = {}
    for name, column in ({"set size": "size"} if run.study.classes else measures).items():
        scored = rows.assign(score=rows[column])
        overall = holdout_table(
            scored[bounded] if bounded.any() else scored, by_site=False, bands=False
        )
        sites = _at_level(run.holdout, level)
        if column != "score":
            sites = holdout_table(scored[scored["site"].isin(shown)], bands=False)
        means = _by_method(sites[sites["site"].isin(shown)], overall)
        changes[name] = means["borrowing"][["gain"]].assign(
            alone=means["alone"]["score"].to_numpy(),
            error=means["borrowing"]["gain_error"].to_numpy(),
        )
    return changes


def _held_out(run: RunResult, level: float, *, examples: bool) -> Iterator[Block]:
    sets, rows = bool(run.study.classes), _at_level(run.held_out, level)
    largest = list(rows["site"].value_counts().index[:_MOST_SITES])
    changes, height = _changes(run, level, largest), height_for(len(largest) + 1, 2)
    means = _by_method(_at_level(run.holdout, level), _at_level(run.overall, level))
    coverages = {
        method: part[part.index.isin([*largest, _ALL])].rename(
            columns={"coverage_lower": "lower", "coverage_upper": "upper"}
        )
        for method, part in means.items()
    }
    yield Gallery(
        [
            picture(partial(draw_borrowing, series=changes), "What borrowing changed", height),
            picture(partial(draw_coverage, series=coverages, level=level), "Coverage", height),
        ]
    )
    if len(largest) < rows["site"].nunique():
        yield Text(f"These are the {len(largest)} largest sites; the table has all.", small=True)
    yield from held_out_table(run, level)
    if examples and not sets:
        policy, borrowing = run.summaries[0].policy, rows[rows["method"] == "borrowing"]
        fewest = max(policy.min_rows, policy.min_cell)
        yield from _by_prediction(borrowing, run.study.outcome, fewest)


def _by_prediction(rows: pd.DataFrame, outcome: str, fewest: int) -> Iterator[Block]:
    """Means of groups, since a report is passed around and must show no row's outcome."""
    count = min(len(rows[["site", "unit"]].drop_duplicates()) // fewest, _MOST_GROUPS)
    people = rows.groupby(["site", "unit"])[["prediction", "outcome", "lower", "upper", "covered"]]
    if count > 1:
        ordered = people.mean().sort_values("prediction")
        means = ordered.groupby(np.arange(len(ordered)) * count // len(ordered)).mean()
        draw = partial(draw_grouped_intervals, means=means, outcome=outcome)
        gallery = Gallery([picture(draw, "Intervals and outcomes at all sites", 2.9)])
        yield Fold("Intervals against outcomes", [gallery])


def _predictors(predictors: Sequence[Personalized], *, with_picture: bool) -> Iterator[Block]:
    yield Heading("Each site's predictor")
    table = _comparisons(predictors)
    measures = " or ".join(table["measure"].unique())
    if len(table):
        yield Text(
            f"These use all of a site's rows. The {measures} (lower is better) comes from "
            "cross-validation on the fitting rows, and is no check of coverage; ± is one standard "
            "error."
        )
    if with_picture and len(table) > 1:
        shown = table.head(_MOST_SITES).set_index("site")
        draw = partial(draw_borrowing, series={measures: shown})
        yield Gallery([picture(draw, "What borrowing changed", height_for(len(shown)))])
    rows = []
    for position, one in enumerate(predictors):
        levels = ", ".join(map(percent, one.confidence_levels_))
        cells = [site_of(one), levels, f"{one.n_fit_:,}", f"{one.n_calibration_:,}", "", "", ""]
        if position in table.index:
            alone, gain, error = table.loc[position, ["alone", "gain", "error"]]
            cells[4:] = rounded(alone, error), rounded(alone - gain, error), with_error(gain, error)
        rows.append(cells)
    header = ["Site", "Level", "Fitting rows", "Calibration rows", "Alone", "Borrowing", "Gain"]
    yield Grid(header, "nffffff", rows)
    weights = [one.source_weights_ for one in predictors]
    weights = [w[w["source"] != one.site_] for w, one in zip(weights, predictors, strict=True)]
    if any(map(len, weights)):
        yield from _mean_weights([table for table in weights if len(table)])
    for one, table in list(zip(predictors, weights, strict=True))[:_MOST_SITES]:
        if len(table):
            yield Fold(f"The sources of {site_of(one)}", list(weights_blocks(table)))


def _mean_weights(weights: Sequence[pd.DataFrame]) -> Iterator[Block]:
    means = pd.concat(weights).groupby("source")[["predictor_weight", "score_weight"]].mean()
    means = means.iloc[np.argsort(-means.sum(axis=1).to_numpy(), kind="stable")].reset_index()
    yield Heading("What each source contributed")
    yield Text(
        "A source can inform the prediction itself, and the spread of errors around it. These are "
        f"its weights{', averaged over the other sites' if len(weights) > 1 else ''}."
    )
    height = height_for(min(len(means), MOST_SOURCES), 2)
    draw = partial(draw_source_weights, weights=means)
    yield Gallery([picture(draw, "The weights of the sources", height)])
