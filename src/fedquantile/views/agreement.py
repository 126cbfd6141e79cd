"""The report's words, tables and pictures on whether the sites agree."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd

from fedquantile.document import Block, Fold, Gallery, Grid, Text
from fedquantile.errors import quoted
from fedquantile.quantile.combined import model_state, whole_state
from fedquantile.quantile.federated import FederatedQuantileRegressor
from fedquantile.views.model_plots import draw_forest
from fedquantile.views.style import height_for, quick_picture
from fedquantile.views.wording import slope_labels, target
from fedquantile.wording import p_value

_LEVEL = 0.95
_MOST_SITES = 60
_MOST_OPEN_ROWS = 60


def findings(model: FederatedQuantileRegressor) -> Iterator[Block]:
    """What a reader must know before using any coefficient."""
    kinds = {note.warning for note in whole_state(model).notes}
    if "HeterogeneityWarning" in kinds:
        yield Text(
            "They differ by enough to matter. The intervals describe these sites together, and "
            "may not hold for others. See the warnings.",
            "The sites are not all alike.",
        )


def blocks(model: FederatedQuantileRegressor, slopes: pd.DataFrame) -> Iterator[Block]:
    """The forest plots of these rows of `coef_table`, which are of one quantile, and the tests."""
    sites, slopes = model.site_slopes(), slopes.fillna({"quantile": 0.5})
    state, sites = model_state(model), sites[sites["own_estimate"].notna()]
    slopes = slopes[slopes["term"].isin(sites["term"]) & slopes["std_error"].notna()]
    if slopes.empty:  # no site has a fit of its own
        return
    fitted, labels = sites["site"].nunique(), slope_labels(state)
    largest = model.site_table().nlargest(_MOST_SITES, "rows")["site"]
    sites = sites[sites["site"].isin(largest) & (sites["quantile"] == slopes["quantile"].iloc[0])]
    between = model.heterogeneity(_LEVEL).set_index(["quantile", "term"])
    text = (
        "Slopes at each site alone, with 95% intervals, and combined. I² is the share of their "
        "variation that chance does not explain, and the last bar is where a new site's would lie."
    )
    if not sites["all_columns"].all():
        text += (
            " A site that lacks columns estimates another quantity: compare its hollow marker with "
            "the tick, which is what the combined model expects without those columns."
        )
    if fitted < len(model.sites_):
        text += (
            f" Only {fitted} of the {len(model.sites_)} sites have a fit of their own, and the "
            "checks here rest on those. The combined slope rests on all."
        )
    if len(largest) < fitted:
        text += f" These are the {len(largest)} largest sites."
    yield Text(text)
    yield Gallery(
        [
            quick_picture(
                partial(
                    draw_forest,
                    sites=sites[sites["term"] == row.term],
                    combined=row.replace({row.term: labels[row.term]}),
                    between=between.loc[row["quantile"], row.term],
                    level=_LEVEL,
                    of=target(state, row["quantile"]),
                ),
                f"Each site's slope of {row.term}",
                height_for(int((sites["term"] == row.term).sum()) + 3),
            )
            for _, row in slopes.iterrows()
        ]
    )
    fit = model.lack_of_fit().dropna()
    if len(fit):
        shares = model.lack_of_fit(by_site=True).sort_values("share").groupby("quantile").last()
        rows = [
            [
                target(state, row.quantile),
                f"{row.statistic:.1f}",
                row.df,
                p_value(row.p_value),
                f"{shares['site'][row.quantile]} ({shares['share'][row.quantile]:.0%})",
            ]
            for row in fit.itertuples()
        ]
        yield Text("The lack-of-fit test asks whether all sites share one set of slopes.")
        yield Grid(
            ["Slopes of the", "Statistic", "df", "p", "Site with the largest share"], "nffft", rows
        )
    yield from _diagnostics(model)


def _diagnostics(model: FederatedQuantileRegressor) -> Iterator[Block]:
    state, without = model_state(model), model.leave_one_site_out()
    labels = slope_labels(state)
    known = without[without["shift_in_errors"].notna()]
    largest = known.loc[known["shift_in_errors"].abs().groupby(known["site"]).idxmax()]
    largest = largest.sort_values("shift_in_errors", key=np.abs, ascending=False)
    rows = [
        [
            row.site,
            labels.get(row.term, row.term),
            target(state, row.quantile),
            f"{row.shift:+.2g}",
            f"{row.shift_in_errors:+.1f}",
        ]
        for row in largest.head(_MOST_SITES).itertuples()
    ]
    header = ["Without", "Slope that moves most", "Of the", "Shift", "In standard errors"]
    parts: list[Block] = [Grid(header, "nnnff", rows)] if rows else []
    # After sealed totals, a missing shift means only that the site has no fit of its own.
    needed = list(without.loc[~without["identified"], "site"].unique())
    if needed and state.totals is None:
        parts.append(Text(f"Without {quoted(needed)}, the slopes are not determined."))
    if parts:
        yield Fold("Leaving out one site", parts)
    unusual = model.moment_check().loc[lambda table: table["unusual"]].head(_MOST_OPEN_ROWS)
    if len(unusual):
        rows = [
            [row.site, row.term, f"{row.spread_ratio:.2f}", f"{row.correlation_gap:.2f}"]
            for row in unusual.itertuples()
        ]
        header = ["Site", "Term", "Spread, against all sites'", "Largest gap in a correlation"]
        yield Fold("Columns that vary unlike elsewhere", [Grid(header, "nnff", rows)])
