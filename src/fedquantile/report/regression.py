"""The report's words, tables and pictures on the combined quantile regression."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from fedquantile.data.study import Study
from fedquantile.errors import FedQuantileError, quoted
from fedquantile.quantile.coefficients import INTERCEPT
from fedquantile.quantile.combined import model_state
from fedquantile.quantile.federated import FederatedQuantileRegressor
from fedquantile.report.blocks import Block, Fold, Gallery, Grid, Heading, Text, counted, picture
from fedquantile.report.material import Material
from fedquantile.report.model_plots import draw_coefficients, draw_forest
from fedquantile.report.rounding import p_value, rounded, span, with_error
from fedquantile.report.style import height_for
from fedquantile.workflow.pooled_fit import pooled_part

_LEVEL = 0.95
_MOST_PANELS = 12
_MOST_FORESTS = 2
_MOST_SITES = 60
_MOST_OPEN_ROWS = 60


def findings(model: FederatedQuantileRegressor) -> Iterator[Block]:
    """The coefficients in a few sentences."""
    if not model.identified_:
        yield Text(model.notes_[0], "There are no coefficients.")
        return
    slopes = _middle_slopes(model)
    clear = slopes[(slopes["lower"] > 0) | (slopes["upper"] < 0)]
    examples = "; ".join(
        f"{row.term}: {rounded(row.estimate, row.std_error)} "
        f"({span(row.lower, row.upper, row.std_error)})"
        for row in clear.head(3).itertuples()
    )
    text = f"The clearest, with their intervals, are {examples}. " if examples else ""
    if (tests := _equal_slopes(model)) is not None:
        p = tests["p_value"].iloc[0]
        verdict = "The slopes differ" if p < 0.05 else "There is no clear sign that slopes differ"
        text += f"{verdict} between quantiles (p {_equals(p)})."
    yield Text(
        text,
        f"At quantile {slopes['quantile'].iloc[0]:g}, {len(clear)} of "
        f"{counted(len(slopes), 'slope')} {'has' if len(clear) == 1 else 'have'} a 95% interval "
        "that excludes zero.",
    )
    kinds = {note.warning for note in model_state(model).notes}
    if "UnitsWarning" in kinds:
        yield Text("Check the warnings before using any result.", "A site may use other units.")
    if "HeterogeneityWarning" in kinds:
        yield Text(
            "The intervals assume common slopes and columns that vary alike, so they may be too "
            "narrow or off centre. See the warnings.",
            "The sites are not all alike.",
        )


def blocks(material: Material) -> Iterator[Block]:
    for model in material.models:
        if name := model_state(model).name:
            yield Heading(name)
        if model.identified_:
            yield from _model_blocks(material, model)


def _model_blocks(material: Material, model: FederatedQuantileRegressor) -> Iterator[Block]:
    table, pooled = (
        model.coef_table(_LEVEL),
        pooled_part(material.run.pooled if material.run else None, model),
    )
    middle = _middle_slopes(model)
    clearest = set(middle["term"].head(_MOST_PANELS))
    shown = [term for term in model.terms_ if term in clearest]
    yield Text(
        f"A slope is the change in that quantile of {material.outcome or 'the outcome'} for one "
        "unit more of its column, or for a level against the reference level, with the other "
        "columns fixed. Each site has its own intercept."
    )
    if len(model.quantiles_) > 1:
        yield Gallery(
            [
                picture(
                    partial(
                        draw_coefficients,
                        table=table[table["term"] == term],
                        level=_LEVEL,
                        other=None if pooled is None else pooled[pooled["term"] == term],
                        other_name="pooled",
                    ),
                    f"The slope of {term} over the quantiles",
                    2.15,
                    3.2,
                )
                for term in shown
            ]
        )
        if len(shown) < len(model.terms_):
            yield Text(
                f"These are the {len(shown)} clearest slopes; the table has all.", small=True
            )
    grid = _coefficients(table, pooled)
    yield grid if len(table) <= _MOST_OPEN_ROWS else Fold(f"All {len(table)} coefficients", [grid])
    yield Text(_footnote(model, material.study, pooled), small=True)
    if (tests := _equal_slopes(model)) is not None:
        rows = [
            [r.term, f"{r.statistic:.2f}", r.df, p_value(r.p_value)] for r in tests.itertuples()
        ]
        grid = Grid(["Term", "F", "df", "p"], "nfff", rows)
        yield Fold("Tests of equal slopes at all quantiles", [grid])
    if len(model.sites_) > 1:
        yield from _agreement(model, middle.head(_MOST_FORESTS))
        yield from _diagnostics(model)


def _middle_slopes(model: FederatedQuantileRegressor) -> pd.DataFrame:
    """The slopes at the quantile nearest the median, the clearest first."""
    table = model.coef_table(_LEVEL)
    middle = min(model.quantiles_, key=lambda quantile: abs(quantile - 0.5))
    slopes = table[(table["quantile"] == middle) & (table["term"] != INTERCEPT)]
    clarity = (slopes["estimate"] / slopes["std_error"]).abs().to_numpy()
    return slopes.iloc[np.argsort(-clarity, kind="stable")]


def _equal_slopes(model: FederatedQuantileRegressor) -> pd.DataFrame | None:
    try:
        return model.equal_slopes_test()
    except FedQuantileError:  # one quantile, or too few sites for the joint test
        return None


def _equals(p: float) -> str:
    return "< 0.001" if p < 0.001 else f"= {p_value(p)}"


def _coefficients(table: pd.DataFrame, pooled: pd.DataFrame | None) -> Grid:
    beside = {} if pooled is None else pooled.set_index(["quantile", "term"]).to_dict("index")
    rows = []
    for term, part in table.groupby("term", sort=False):
        for position, row in enumerate(part.itertuples()):
            cells = [
                "" if position else term,
                f"{row.quantile:g}",
                rounded(row.estimate, row.std_error),
                span(row.lower, row.upper, row.std_error),
                rounded(row.std_error, row.std_error),
                p_value(row.p_value),
            ]
            if beside:
                other = beside.get((row.quantile, term))
                cells.append(with_error(other["estimate"], other["std_error"]) if other else "")
            rows.append(cells)
    header = ["Term", "Quantile", "Estimate", "95% interval", "Std. error", "p"]
    header += ["Pooled ± error"] if beside else []
    return Grid(header, "n".ljust(len(header), "f"), rows)


def _footnote(
    model: FederatedQuantileRegressor, study: Study | None, pooled: pd.DataFrame | None
) -> str:
    parts = [f"Standard errors: {model.standard_errors_}."]
    parts.append("Intervals and p-values are not adjusted for the number of terms.")
    if pooled is not None:
        parts.append(
            f"The pooled fit, which only a simulation can show, has {pooled['rows'].iloc[0]:,} "
            "complete rows together and an intercept for each site."
        )
    columns = model_state(model).result.columns
    if references := [f"{c.name}: {c.levels[0]}" for c in columns if c.levels]:
        parts.append(f"Reference levels are {'; '.join(references)}.")
    if units := [f"{c.name}: {c.unit}" for c in (study.columns if study else ()) if c.unit]:
        parts.append(f"Units are {'; '.join(units)}.")
    return " ".join(parts)


def _agreement(model: FederatedQuantileRegressor, slopes: pd.DataFrame) -> Iterator[Block]:
    yield Heading("Do the sites agree?")
    sites = model.site_slopes()
    largest = model.site_table().nlargest(_MOST_SITES, "rows")["site"]
    sites = sites[sites["site"].isin(largest) & (sites["quantile"] == slopes["quantile"].iloc[0])]
    text = "The clearest slopes at each site alone, with 95% intervals, and combined."
    if not sites["all_columns"].all():
        text += (
            " A site that lacks columns estimates another quantity: compare its hollow marker with "
            "the tick, which is what the combined model expects without those columns."
        )
    if len(largest) < len(model.sites_):
        text += f" These are the {len(largest)} largest sites."
    yield Text(text)
    yield Gallery(
        [
            picture(
                partial(
                    draw_forest, sites=sites[sites["term"] == row.term], combined=row, level=_LEVEL
                ),
                f"Each site's slope of {row.term}",
                height_for(int((sites["term"] == row.term).sum()) + 1),
            )
            for _, row in slopes.iterrows()
        ]
    )
    fit = model.lack_of_fit().dropna()
    if len(fit):
        shares = model.lack_of_fit(by_site=True).sort_values("share").groupby("quantile").last()
        rows = [
            [
                f"{row.quantile:g}",
                f"{row.statistic:.1f}",
                row.df,
                p_value(row.p_value),
                f"{shares['site'][row.quantile]} ({shares['share'][row.quantile]:.0%})",
            ]
            for row in fit.itertuples()
        ]
        yield Text("The lack-of-fit test asks whether all sites share one set of slopes.")
        yield Grid(
            ["Quantile", "Statistic", "df", "p", "Site with the largest share"], "nffft", rows
        )


def _diagnostics(model: FederatedQuantileRegressor) -> Iterator[Block]:
    without = model.leave_one_site_out()
    known = without[without["shift_in_errors"].notna()]
    largest = known.loc[known["shift_in_errors"].abs().groupby(known["site"]).idxmax()]
    largest = largest.sort_values("shift_in_errors", key=np.abs, ascending=False)
    rows = [
        [
            row.site,
            row.term,
            f"{row.quantile:g}",
            f"{row.shift:+.2g}",
            f"{row.shift_in_errors:+.1f}",
        ]
        for row in largest.head(_MOST_SITES).itertuples()
    ]
    header = ["Without", "Slope that moves most", "Quantile", "Shift", "In standard errors"]
    parts: list[Block] = [Grid(header, "nnfff", rows)] if rows else []
    if needed := list(without.loc[~without["identified"], "site"].unique()):
        parts.append(Text(f"Without {quoted(needed)}, the slopes are not determined."))
    yield Fold("Leaving out one site", parts)
    unusual = model.moment_check().query("unusual").head(_MOST_OPEN_ROWS)
    if len(unusual):
        rows = [
            [row.site, row.term, f"{row.spread_ratio:.2f}", f"{row.correlation_gap:.2f}"]
            for row in unusual.itertuples()
        ]
        header = ["Site", "Term", "Spread, against all sites'", "Largest gap in a correlation"]
        yield Fold("Columns that vary unlike elsewhere", [Grid(header, "nnff", rows)])
