"""The report's table of a plan's models, side by side."""

from collections.abc import Iterator, Sequence

from fedquantile.quantile.coefficients import coef_table
from fedquantile.quantile.diagnostics import estimates
from fedquantile.quantile.model import ModelState
from fedquantile.steps.effects import exposure_of, terms_of_effect
from fedquantile.views.blocks import Block, Fold, Grid, Heading, Text
from fedquantile.views.exposure import shown_quantiles, with_interval
from fedquantile.views.wording import (
    centile,
    effect_label,
    middle,
    outcome_name,
    subgroup,
    term_labels,
)

_MOST_ACROSS = 5


def blocks(states: Sequence[ModelState]) -> Iterator[Block]:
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
        table = coef_table(estimates(state.result))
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
        "Rows": [f"{sum(one.rows.used for one in state.releases):,}" for state in states],
        "Sites": [str(len(state.releases)) for state in states],
    }
    rows += [[name, *cells] for name, cells in facts.items() if any(cells)]
    return Grid(["Term", *(state.name for state in states)], "n" + "f" * len(states), rows)
