"""The report's words, tables and pictures on the combined quantile regression."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd

from fedquantile.arrays import Floats
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.document import Block, Fold, Gallery, Grid, Heading, Text
from fedquantile.errors import FedQuantileError, InputError
from fedquantile.quantile.coefficients import INTERCEPT, coef_table, coefficient_grid
from fedquantile.quantile.combined import model_state
from fedquantile.quantile.federated import FederatedQuantileRegressor
from fedquantile.quantile.model import ModelState
from fedquantile.steps.chart import chart, shares_below_by_site
from fedquantile.steps.effects import TypicalRows, exposure_of, joint_tests, terms_of_effect
from fedquantile.steps.pooled_fit import pooled_part
from fedquantile.study.plan import effect_name
from fedquantile.views import agreement, exposure, times
from fedquantile.views.inputs import ReportInputs
from fedquantile.views.model_plots import draw_centiles, draw_coefficients
from fedquantile.views.style import picture, quick_picture
from fedquantile.views.wording import effect_label, outcome_name, slope_labels, subgroup, target
from fedquantile.wording import centile, counted, listed, middle, p_value

_LEVEL = 0.95
_MOST_PANELS = 12
_FEWEST_IN_BAND = 30
_MOST_CURVES = 9
_MOST_FORESTS = 2
_MOST_FINDINGS = 5
_MOST_OPEN_ROWS = 60


def findings(inputs: ReportInputs) -> Iterator[Block]:
    """The exposure's effects or, where the study names none, the first slopes."""
    if (whole := inputs.model) is None:
        return
    if not inputs.states:
        yield Text(whole.notes_[0], "There are no coefficients.")
        return
    if any(state.provisional for state in inputs.states):
        yield Text("The sites have a request still to answer.", "These results are provisional.")
    if len(inputs.effects):
        yield from exposure.findings(inputs.states, inputs.effects)
    else:
        yield from (_finding(one) for one in inputs.models[:_MOST_FINDINGS] if one.identified_)
    yield from agreement.findings(whole)


def _finding(model: FederatedQuantileRegressor) -> Text:
    state, slopes = model_state(model), _middle_slopes(model)
    name = f"Model {state.name}. " if state.name else ""
    text, labels = f"It rests on {state.rests_on}. ", slope_labels(state)
    # Under a spline's interaction, a column's own slope is only that at the spline's first knot.
    curved = {v for e in state.formula.terms.effects if any(v.knots for v in e) for v in e}
    hidden = [term for v in curved for term in terms_of_effect(state, (v,))]
    if len(slopes := slopes[~slopes["term"].isin(hidden)]):
        examples = [
            f"{labels[r.term]}, {exposure.with_interval(r)}" for r in slopes.head(3).itertuples()
        ]
        which = "first slopes" if len(slopes) > 3 else "slopes"
        text += f"The {which}, with their intervals, are {'; '.join(examples)}. "
    if splines := [
        effect_label(state, e) for e in state.formula.terms.effects if e[0].knots and len(e) == 1
    ]:
        text += f"The curves of {listed(splines)} are drawn below. "
    if (tests := _equal_slopes(model)) is not None:
        p = tests["p_value"].iloc[0]
        verdict = "The slopes differ" if p < 0.05 else "There is no clear sign that slopes differ"
        text += f"{verdict} between quantiles (p {'< 0.001' if p < 0.001 else f'= {p_value(p)}'})."
    if splines:
        return Text(text, name.strip())
    clear = int(((slopes["lower"] > 0) | (slopes["upper"] < 0)).sum())
    where = f"At quantile {middle(model.quantiles_):g}, " * (state.family == "quantile")
    return Text(
        text,
        f"{name}{where}{clear} of "
        f"{counted(len(slopes), 'slope')} {'has' if clear == 1 else 'have'} a 95% interval that "
        "excludes zero.",
    )


def blocks(inputs: ReportInputs) -> Iterator[Block]:
    if not inputs.states:
        return
    outcomes = {outcome_name(state, transformed=True) for state in inputs.states}
    outcome = outcomes.pop() if len(outcomes) == 1 else "the outcome"
    kinds = {"quantile": "that quantile", "linear": "the mean", "logistic": "the log odds"}
    what = listed(list(dict.fromkeys(kinds[state.family] for state in inputs.states)))
    what = what.replace(" and ", " or ")
    yield Text(
        f"A slope is the change in {what} of {outcome} for one unit more of its column, or for a "
        "level against the reference level, with the other columns fixed."
        + " Each site has its own intercept."
        * all(one.site_intercepts for one in inputs.states)
    )
    yield from times.reading(inputs.states)
    if len(inputs.effects):
        yield from exposure.blocks(inputs.effects)
    if len(of_quantiles := [one for one in inputs.states if one.family == "quantile"]) > 1:
        yield from exposure.side_by_side(of_quantiles)
    for model in inputs.models:
        if model.identified_:
            pooled = pooled_part(inputs.run.pooled if inputs.run else None, model)
            yield from _model(inputs, model, pooled)


def _linear_twin(inputs: ReportInputs, model: FederatedQuantileRegressor) -> pd.DataFrame | None:
    """The coefficients of a linear model with the same formula and rows."""
    own = model_state(model)
    twins = (
        one
        for one in inputs.states
        if one.family == "linear"
        and (one.formula.text, subgroup(one)) == (own.formula.text, subgroup(own))
    )
    return next((coef_table(one.result.coefficients) for one in twins), None)


def _model(
    inputs: ReportInputs, model: FederatedQuantileRegressor, pooled: pd.DataFrame | None
) -> Iterator[Block]:
    """One model. Unless it is alone, what the side-by-side table has is folded away."""
    alone = len(inputs.states) == 1
    state, slopes = model_state(model), _middle_slopes(model)
    if state.name:
        formula = state.formula.text or "All columns"
        where = f", where {subgroup(state)}" if subgroup(state) else ""
        yield Heading(f"Model {state.name}")
        yield Text(f"{formula}. It rests on {state.rests_on}{where}.", small=True)
    yield from (curves := list(_curves(model)))
    yield from _share_below(state)
    if by_site := list(_share_below_by_site(state, inputs.described)):
        yield from by_site if curves else [Fold("The share below each quantile, by site", by_site)]
    yield from _joint_tests(state)
    details = list(_details(model, slopes, pooled, _linear_twin(inputs, model)))
    yield from details if alone else [Fold("All its coefficients", details)]
    forests = slopes.head(_MOST_FORESTS)
    if len(model.sites_) > 1 and (parts := list(agreement.blocks(model, forests))):
        title = "Do the sites agree?"
        yield from [Heading(title), *parts] if alone else [Fold(title, parts)]


def _curves(model: FederatedQuantileRegressor) -> Iterator[Block]:
    """The fitted quantiles along each spline, for each level of a column that it interacts with."""
    state = model_state(model)
    rows, effects = TypicalRows.of(state), state.formula.terms.effects
    for name in dict.fromkeys(v.column for effect in effects for v in effect if v.knots):
        partners = (v.column for e in effects if any(v.column == name for v in e) for v in e)
        by = next(
            (n for n in partners if 0 < len(rows.groups(rows.column(n, ""))) <= _MOST_PANELS), None
        )
        try:
            found = chart(model, name, by=by)
        except InputError as error:
            yield Text(f"There is no curve of {name}. {error}")
            continue
        draw, about = partial(draw_centiles, chart=found), f"Fitted curves along {name}"
        yield Gallery(
            [picture(partial(draw, group=g), about, 3.2) for g in found.curves["group"].unique()]
        )
        yield Text(found.caption, small=True)


def _share_below(state: ModelState) -> Iterator[Block]:
    """By which a reader can judge the curves' fit."""
    if (below := state.below) is None:
        return
    # A band of too few people is not shown, and no limit is given beyond which lies hardly anyone.
    kept = np.flatnonzero(below.people > _FEWEST_IN_BAND)
    cuts = [f"{cut:.3g}" for cut in below.cuts]
    bands = [f"below {cuts[0]}", *map(" to ".join, pairwise(cuts)), f"above {cuts[-1]}"]
    if len(kept) > 1:
        bands[kept[0]], bands[kept[-1]] = f"up to {cuts[kept[0]]}", f"from {cuts[kept[-1] - 1]}"
    column = next(c for c in state.columns if c.name == below.column)
    yield Text("The share of people below each curve, which a good fit keeps near its centile:")
    lines = [(bands[j], below.people[j], below.shares[:, j]) for j in kept]
    yield _shares(state, column.label or column.name, lines)
    yield Text("These were counted, with noise, just before the fit's last step.", small=True)


def _share_below_by_site(state: ModelState, summaries: Sequence[Summary]) -> Iterator[Block]:
    if len(lines := shares_below_by_site(state, summaries)) > 1:
        yield Text(
            "The estimated share of each site's people below the quantiles of all sites together. "
            "Sites that may be pooled keep near each centile, to within chance:"
        )
        yield _shares(state, "Site", lines)
        yield Text(
            "These are not counts. They follow from a site's own fit of all the terms and the "
            f"density of its errors, which {len(lines)} of the {len(state.releases)} sites gave. "
            "Chance moves a share of 50% by about ±10 points among 100 people, and ±5 among 400.",
            small=True,
        )


def _shares(state: ModelState, name: str, lines: Sequence[tuple[str, float, Floats]]) -> Grid:
    quantiles = state.result.quantiles.tolist()
    shown = [quantiles.index(q) for q in exposure.shown_quantiles(quantiles, _MOST_CURVES)]
    rows = [[who, f"{n:,.0f}", *(f"{each[j]:.0%}" for j in shown)] for who, n, each in lines]
    return Grid([name, "Rows, about", *(centile(quantiles[j]) for j in shown)], "n", rows)


def _joint_tests(state: ModelState) -> Iterator[Block]:
    if not len(tests := joint_tests(state)):
        return
    quantiles = exposure.shown_quantiles(tests["quantile"])
    labels = {effect_name(e): effect_label(state, e) for e in state.formula.terms.effects}
    rows = []
    for (effect, test), part in tests.groupby(["effect", "test"], sort=False):
        p = dict(zip(part["quantile"], map(p_value, part["p_value"]), strict=True))
        count = part["df"].max()
        rows.append(
            [labels[effect], test, "" if pd.isna(count) else f"{count:.0f}", *map(p.get, quantiles)]
        )
    header = ["Joint test", "Against", "df", *(f"p, {target(state, q)}" for q in quantiles)]
    yield Grid(header, "nn", rows)


def _details(
    model: FederatedQuantileRegressor,
    slopes: pd.DataFrame,
    pooled: pd.DataFrame | None,
    linear: pd.DataFrame | None,
) -> Iterator[Block]:
    table = model.coef_table(_LEVEL).drop(columns="model", errors="ignore")
    table = table[table["term"].isin([INTERCEPT, *slopes["term"]])]
    shown, labels = slopes["term"].head(_MOST_PANELS), slope_labels(model_state(model))
    if len(model.quantiles_) > 1 and len(shown):
        yield Gallery(
            [
                quick_picture(
                    partial(
                        draw_coefficients,
                        table=table[table["term"] == term].assign(term=labels[term]),
                        level=_LEVEL,
                        other=None if pooled is None else pooled[pooled["term"] == term],
                        other_name="pooled",
                        mean=None
                        if linear is None
                        else linear.set_index("term")["estimate"].get(term),
                    ),
                    f"The slope of {term} over the quantiles",
                    2.15,
                    3.2,
                )
                for term in shown
            ]
        )
        if len(shown) < len(slopes):
            yield Text(f"These are the first {len(shown)} slopes; the table has all.", small=True)
    grid = coefficient_grid(table, _LEVEL, pooled)
    grid = replace(grid, rows=[[labels.get(str(term), term), *rest] for term, *rest in grid.rows])
    yield grid if len(table) <= _MOST_OPEN_ROWS else Fold(f"All {len(table)} coefficients", [grid])
    yield Text(_footnote(model_state(model), pooled), small=True)
    if (tests := _equal_slopes(model)) is not None:
        shown_tests = tests[~tests["term"].isin(set(model.terms_) - set(slopes["term"]))]
        rows = [
            [labels.get(r.term, r.term), f"{r.statistic:.2f}", r.df, p_value(r.p_value)]
            for r in shown_tests.itertuples()
        ]
        grid = Grid(["Term", "F", "df", "p"], "nfff", rows)
        yield Fold("Tests of equal slopes at all quantiles", [grid])


def _middle_slopes(model: FederatedQuantileRegressor) -> pd.DataFrame:
    """The slopes nearest the median, the exposure's first. A spline's mean nothing singly."""
    state, table = model_state(model), model.coef_table(_LEVEL)
    leading = exposure_of(state)
    effects = [e for e in state.formula.terms.effects if not any(v.knots for v in e)]
    effects.sort(key=lambda e: not leading or leading.name not in (v.column for v in e))
    terms = [term for effect in effects for term in terms_of_effect(state, effect)]
    table = table[table["quantile"].fillna(0.5) == middle(model.quantiles_)]
    return table.set_index("term", drop=False).loc[terms].reset_index(drop=True)


def _equal_slopes(model: FederatedQuantileRegressor) -> pd.DataFrame | None:
    try:
        return model.equal_slopes_test()
    except FedQuantileError:  # one quantile, or too few sites for the joint test
        return None


def _footnote(state: ModelState, pooled: pd.DataFrame | None) -> str:
    parts = [f"Standard errors: {state.result.errors}."]
    parts.append("Intervals and p-values are not adjusted for the number of terms.")
    if pooled is not None:
        parts.append(
            f"The pooled fit, which only a simulation can show, has {pooled['rows'].iloc[0]:,} "
            f"complete rows together{' and an intercept for each site' * state.site_intercepts}."
        )
    columns = [column for column in state.columns if column.levels]
    if references := [f"{c.label or c.name}: {c.label_of(c.levels[0])}" for c in columns]:
        parts.append(f"Reference levels are {'; '.join(references)}.")
    return " ".join(parts)
