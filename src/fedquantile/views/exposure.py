"""The report's words and tables on the exposure, and on the models side by side."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd

from fedquantile.document import Block, Bullets, Fold, Grid, Heading, Text
from fedquantile.quantile.coefficients import coef_table
from fedquantile.quantile.model import ModelState
from fedquantile.steps.effects import exposure_effects, exposure_of, terms_of_effect
from fedquantile.views.wording import (
    effect_label,
    is_ratio,
    outcome_name,
    subgroup,
    target,
    term_labels,
)
from fedquantile.wording import centile, middle, p_value, ratio, rounded, span

_MOST_FINDINGS = 10
_MOST_QUANTILES = 5
_MOST_ACROSS = 5
_MEASURES = {
    "quantile": ("difference", "ratio"),
    "linear": ("mean difference", "ratio of geometric means"),
    "logistic": ("", "odds ratio"),
}


def effects_table(states: Sequence[ModelState]) -> pd.DataFrame:
    """`exposure_effects` of all models, with the model, the exposure and the measure.

    For the logarithm of an outcome or of its odds, the estimate and its limits are ratios.
    """
    tables = []
    for state in states:
        if (column := exposure_of(state)) and len(table := exposure_effects(state, column)):
            if is_ratio(state):
                limits = ["estimate", "lower", "upper"]
                table[limits] = np.exp(table[limits])
                table["std_error"] *= table["estimate"]
            names = {
                "model": state.name,
                "exposure": column.label or column.name,
                "outcome": outcome_name(state, transformed=not is_ratio(state)),
                "measure": _MEASURES[state.family][is_ratio(state)],
            }
            tables.append(pd.DataFrame(names, table.index).join(table))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def findings(states: Sequence[ModelState], effects: pd.DataFrame) -> Iterator[Block]:
    """Each exposure's effect in each model, in the plan's order, at the middle quantile."""
    by_name = {state.name: state for state in states}
    for exposure, table in effects.groupby("exposure", sort=False):
        quantiles = table["quantile"].fillna(0.5)
        central = quantiles == quantiles.groupby(table["model"]).transform(middle)
        lines = [_sentence(by_name[row.model], row) for row in table[central].itertuples()]
        more = " The first ones are:" if len(lines) > _MOST_FINDINGS else ""
        yield Text(f"Effects are given with their 95% intervals.{more}", f"{exposure}.")
        yield Bullets(lines[:_MOST_FINDINGS])


def _sentence(state: ModelState, row: Any) -> str:
    among = "; ".join(filter(None, [subgroup(state), row.among, state.rests_on]))
    start = f"Model {state.name!r} ({among}): for {row.comparison},"
    if np.isnan(row.std_error):
        return f"{start} the {row.measure} or its error could not be estimated. See the warnings."
    values, error = np.array([row.estimate, row.lower, row.upper]), row.std_error
    p = "< 0.001" if row.p_value < 0.001 else f"= {p_value(row.p_value)}"
    if state.family == "logistic":
        size = ratio(*values).replace("(", "(95% CI ").removesuffix(")")
        return f"{start} the odds ratio for {row.outcome} was {size}; p {p})."
    plain = row.outcome == outcome_name(state)
    unit = f" {(state.outcome and state.outcome.unit) or 'units'}" * plain
    if is_ratio(state):
        values, error, unit = 100 * (values - 1), 100 * (row.upper - row.lower), "%"
    less, more = ("shorter", "longer") if state.censored and plain else ("lower", "higher")
    size, lower, upper = (
        f"{rounded(abs(value), error)}{unit} {less if value < 0 else more}" for value in values
    )
    if np.sign(values[1]) == np.sign(values[2]):
        lower, upper = (f"{rounded(one, error)}{unit}" for one in np.sort(abs(values[1:])))
    return (
        f"{start} the {target(state, row.quantile)} of {row.outcome} was {size}"
        f"{' on that scale' * (not plain)} (95% CI {lower} to {upper}; p {p})."
    )


def blocks(effects: pd.DataFrame) -> Iterator[Block]:
    for exposure, table in effects.groupby("exposure", sort=False):
        yield Heading(str(exposure))
        of_quantiles = table["measure"].isin(_MEASURES["quantile"])
        if len(others := table[~of_quantiles]):
            yield Grid(
                ["Comparison", "Estimate (95% CI)"],
                "n",
                _effect_rows(others.assign(quantile=0.5), [0.5]),
            )
        if of_quantiles.any():
            quantiles = shown_quantiles(table["quantile"][of_quantiles])
            header = ["Comparison", *(centile(q).capitalize() for q in quantiles)]
            yield Grid(header, "n", _effect_rows(table[of_quantiles], quantiles))


def _effect_rows(table: pd.DataFrame, quantiles: Sequence[float]) -> list[list[str]]:
    rows = []
    for (model, measure, outcome), own in table.groupby(
        ["model", "measure", "outcome"], sort=False
    ):
        rows.append(
            [f"Model {model!r}: {measure} {'of' if 'ratio' in str(measure) else 'in'} {outcome}"]
        )
        for (comparison, among), part in own.groupby(["comparison", "among"], sort=False):
            cells = {row.quantile: with_interval(row) for row in part.itertuples()}
            rows.append(
                [
                    comparison + f", for {among}" * bool(among),
                    *(cells.get(q, "") for q in quantiles),
                ]
            )
    return rows


def shown_quantiles(quantiles: Any, most: int = _MOST_QUANTILES) -> list[float]:
    """All, or as many as a table has room for: the outermost, the middle and some between."""
    every = sorted(set(quantiles))
    centre = every.index(middle(every))
    half = most // 2 + 1
    spaced = np.r_[np.linspace(0, centre, half), np.linspace(centre, len(every) - 1, half)]
    picked = sorted(set(spaced.round().astype(int)))
    return every if len(every) <= most else [every[j] for j in picked]


def with_interval(row: Any) -> str:
    """A row of `coef_table`, such as `0.62 (0.40 to 0.84)`."""
    if np.isnan(row.estimate):
        return "undefined"
    if getattr(row, "measure", "") == "odds ratio":
        return ratio(row.estimate, row.lower, row.upper)
    return f"{rounded(row.estimate, row.std_error)} ({span(row.lower, row.upper, row.std_error)})"


def side_by_side(states: Sequence[ModelState]) -> Iterator[Block]:
    quantiles = shown_quantiles(q for state in states for q in state.result.quantiles.tolist())
    yield Heading("The models side by side")
    for quantile in sorted(quantiles, key=lambda q: q != middle(quantiles)):
        fitted = [state for state in states if quantile in state.result.quantiles]
        starts = range(0, len(fitted), _MOST_ACROSS)
        grids: list[Block] = [
            _grid(fitted[start : start + _MOST_ACROSS], quantile) for start in starts
        ]
        title = f"Slopes of the {centile(quantile)}, with 95% intervals"
        yield from (
            [Text(f"{title}."), *grids] if quantile == middle(quantiles) else [Fold(title, grids)]
        )
    yield Text(
        "Where a column is in an interaction, its own slope is that at the other column's "
        "reference level, or at zero. Splines are drawn under each model.",
        small=True,
    )


def _grid(states: Sequence[ModelState], quantile: float) -> Grid:
    # By term, since two columns may have one label. The exposure leads, and interactions follow.
    lines: dict[str, tuple[tuple[int, bool], str, dict[str, str]]] = {}
    for state in states:
        table = coef_table(state.result.coefficients)
        slopes = {row.term: row for row in table[table["quantile"] == quantile].itertuples()}
        exposure = exposure_of(state)
        for effect in state.formula.terms.effects:
            terms = terms_of_effect(state, effect)
            if any(variable.knots for variable in effect):
                label = effect_label(state, effect)
                cells = [(label, label, "see the curves")] if terms else []
            else:
                labels = term_labels(state, effect)
                cells = [(term, labels[term], with_interval(slopes[term])) for term in terms]
            rank = len(effect), not exposure or exposure.name not in (v.column for v in effect)
            for key, label, text in cells:
                lines.setdefault(key, (rank, label, {}))[2][state.name] = text
    ordered = sorted(lines.values(), key=lambda line: line[0])
    rows = [[label, *(found.get(one.name, "") for one in states)] for _, label, found in ordered]
    facts = {
        "Outcome": [outcome_name(state, transformed=True) for state in states],
        "Subgroup": [subgroup(state) for state in states],
        "Rows": [
            f"{'about ' * (not state.counted_exactly)}{state.rows.used:,}" for state in states
        ],
        "Sites": [str(len(state.releases)) for state in states],
    }
    rows += [[name, *cells] for name, cells in facts.items() if any(cells)]
    return Grid(["Term", *(state.name for state in states)], "n" + "f" * len(states), rows)
