"""Drawing a quantile regression and its sites, from their tables."""

from __future__ import annotations

import io
import math
import textwrap
from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from fedquantile.disclosure.messages.summary import Summary, held_columns
from fedquantile.errors import printable
from fedquantile.steps.chart import Chart
from fedquantile.study.column import Column
from fedquantile.study.names import column_key
from fedquantile.views.style import (
    BLUE,
    FILLED,
    GREY,
    HOLLOW,
    ORANGE,
    PALE,
    WIDTH,
    as_label,
    axes,
    height_for,
    legend,
    name_rows,
    new_figure,
    point_ranges,
)
from fedquantile.views.svg_axes import INK
from fedquantile.wording import percent

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STATES: dict[str, dict[str, Any]] = {
    "held": {"marker": "s", "color": BLUE, "label": "held"},
    "absent": {"marker": ".", "color": GREY, "label": "not held", "markersize": 3},
    "constant": {"marker": "_", "color": INK, "label": "one value"},
    "sparse": {"marker": "o", "color": GREY, "markerfacecolor": "white", "label": "mostly empty"},
    "withheld": {"marker": "x", "color": ORANGE, "label": "withheld", "markeredgewidth": 1.6},
}
_MOST_NAMED = 11


def draw_coefficients(
    ax: Axes | None,
    table: pd.DataFrame,
    level: float,
    other: pd.DataFrame | None = None,
    other_name: str = "",
    mean: float | None = None,
) -> Axes:
    """One term's rows of a `coef_table`, perhaps beside another fit's and a linear model's."""
    ax = axes(ax, 2.6)
    table = table.sort_values("quantile")
    x = table["quantile"].to_numpy()
    band = f"{percent(level)} interval"
    if len(x) > 1:
        ax.fill_between(x, table["lower"], table["upper"], color=PALE, linewidth=0, label=band)
    if len(x) <= 5:
        ax.vlines(x, table["lower"], table["upper"], color=BLUE, linewidth=1)
        ax.set_xticks(x, [f"{quantile:g}" for quantile in x])
    ax.plot(x, table["estimate"], markersize=4.5, label="estimate", zorder=3, **FILLED)
    if other is not None and len(other):
        other = other.sort_values("quantile")
        style: dict[str, Any] = HOLLOW | {
            "color": ORANGE,
            "linestyle": "--",
            "linewidth": 1.1,
            "markersize": 4.5,
        }
        ax.plot(other["quantile"], other["estimate"], label=other_name, **style)
    if mean is not None:
        ax.axhline(mean, color=INK, linewidth=1, linestyle="--", label="mean")
    # Zero is shown unless it would squeeze the band to a line, as for most intercepts.
    low, high = table["lower"].min(), table["upper"].max()
    if low - 3 * (high - low) < 0 < high + 3 * (high - low):
        ax.axhline(0, color=INK, linewidth=0.7, linestyle=":")
    # Censored times may reach only low quantiles.
    top = min(2 * table["quantile"].max(), 1)
    name = "\n".join(map(as_label, table["term"].iloc[0].split(": ", 1)))
    ax.set(xlim=(0, top), xlabel="Quantile", ylabel=name)
    legend(ax, 3)
    return ax


def draw_forest(
    ax: Axes | None, sites: pd.DataFrame, combined: Any, between: Any, level: float, of: str
) -> Axes:
    """One term's and quantile's rows of `site_slopes`, `coef_table` and `heterogeneity`."""
    sites = sites[sites["own_estimate"].notna()]
    ax = axes(ax, height_for(len(sites) + 4))
    rows, full = np.arange(len(sites)), sites["all_columns"].to_numpy(bool)
    own, half = sites["own_estimate"], ndtri((1 + level) / 2) * sites["own_std_error"]
    ax.axvspan(combined.lower, combined.upper, color=PALE, linewidth=0, zorder=1)
    ax.axvline(combined.estimate, color=BLUE, linewidth=0.8, zorder=2)
    kinds = (full, FILLED, "site, all columns"), (~full, HOLLOW, "site, fewer columns")
    for chosen, style, label in kinds:
        if chosen.any():
            ranges = own[chosen], (own - half)[chosen], (own + half)[chosen]
            point_ranges(ax, rows[chosen], *ranges, label=label, **style)
    if not full.all():
        # Without some columns a slope is another quantity, and this is what to compare it with.
        marks: dict[str, Any] = {"color": ORANGE, "markersize": 9, "markeredgewidth": 1.6}
        ax.plot(sites["estimate"][~full], rows[~full], "|", label="expected", zorder=5, **marks)
    x = [combined.lower, combined.estimate, combined.upper, combined.estimate]
    ax.fill(x, len(sites) + np.array([0, -0.33, 0, 0.33]), color=INK, zorder=4)
    low, high = ax.get_xlim()
    names = [*sites["site"], "Combined"]
    if np.isfinite(between.new_site_lower):
        names.append("A new site")
        # With few sites this interval would squeeze the rest to a line, so an arrow cuts it off.
        ends = np.array([between.new_site_lower, between.new_site_upper])
        shown = ends.clip(low - (high - low) / 3, high + (high - low) / 3)
        ax.hlines(len(sites) + 1, *shown, color=INK, linewidth=2, zorder=4)
        for end, cut, arrow in zip(shown, shown != ends, "<>", strict=True):
            ax.plot(end, len(sites) + 1, arrow if cut else "|", color=INK, markersize=6, zorder=4)
        low, high = ax.get_xlim()
    if low < 0 < high:
        ax.axvline(0, color=INK, linewidth=0.7, linestyle=":")
    name_rows(ax, names, bold=len(sites))
    ax.locator_params(axis="x", nbins=5)
    title = f"Slope of the {of}: {as_label(combined.term, 32)}"
    if np.isfinite(between.spread):
        spread = np.format_float_positional(between.spread, 2, fractional=False, trim="-")
        title += f"\nI² = {between.i_squared:.0%}, spread between sites {spread}"
    ax.set(xlabel=title)
    if len(sites):
        legend(ax, 3)
    return ax


def draw_column_map(ax: Axes | None, states: pd.DataFrame) -> Axes:
    """Sites by columns, as `column_map` gives them."""
    ax = axes(ax, *map_size(states))
    cells = states.to_numpy()
    inches = np.array(ax.bbox.size) / ax.figure.dpi / np.maximum(cells.shape[::-1], 1)
    size = float(np.clip(0.7 * 72 * inches.min(), 2, 8))
    for state, style in _STATES.items():
        rows, columns = np.nonzero(cells == state)
        if len(rows):
            ax.plot(columns, rows, linestyle="none", **{"markersize": size, **style})
    name_rows(ax, list(states.index))
    names = [as_label(name, 20) for name in states.columns]
    upright = len(names) > 12
    ax.set_xticks(
        range(len(names)),
        names,
        rotation=90 if upright else 40,
        ha="right",
        va="center" if upright else "top",
        rotation_mode="anchor",
        fontsize=float(np.clip(0.9 * 72 * inches[0], 4, 9)),
    )
    ax.set_xlim(-0.6, len(names) - 0.4)
    ax.tick_params(length=0)
    ax.spines["bottom"].set_visible(False)
    legend(ax, 4)
    return ax


def map_size(states: pd.DataFrame) -> tuple[float, float]:
    """The height and width, in inches, at which every name of a column map is readable."""
    longest = min(max((len(str(name)) for name in states.columns), default=0), 20)
    return height_for(len(states)) + 0.05 * longest, max(WIDTH, 1.8 + 0.17 * states.shape[1])


def column_states(summaries: Sequence[Summary]) -> pd.DataFrame:
    """What `column_map` gives for a combined model, from the summaries alone."""
    names: dict[str, str] = {}
    rows = []
    for summary in summaries:
        states = dict.fromkeys(held_columns(summary), "held")
        states |= dict.fromkeys(summary.sparse, "sparse")
        states |= dict.fromkeys(summary.withheld, "withheld")
        rows.append({names.setdefault(column_key(name), name): states[name] for name in states})
    return pd.DataFrame(rows, index=[summary.site for summary in summaries]).fillna("absent")


def draw_centiles(ax: Axes | None, chart: Chart, group: str) -> Axes:
    """One group's curves, on the scale of all groups. Each is named at its right end."""
    ax, every = axes(ax), chart.curves
    curves = dict(list(every[every["group"] == group].groupby("quantile")))
    middle = min(curves, key=lambda quantile: abs(quantile - 0.5))
    few = len(curves) <= _MOST_NAMED
    low, high = _limits(every)
    last = -math.inf
    for quantile, curve in curves.items():
        if few and "lower" in curve:
            ax.fill_between(
                curve["x"], curve["lower"], curve["upper"], color=BLUE, alpha=0.16, lw=0
            )
        heavy = quantile == middle
        ax.plot(
            curve["x"],
            curve["estimate"],
            color=INK if heavy else BLUE,
            lw=1.7 if heavy else 1 if few else 0.4,
        )
        # A name moves up to make room, or among many curves is left out.
        end, room = curve["estimate"].iloc[-1], last + 0.045 * (high - low)
        if len(curves) > 1 and (few or end > room):
            last = max(end, room)
            place = ax.get_yaxis_transform()
            ax.text(1.01, last, f"{quantile * 100:.4g}%", transform=place, va="center", fontsize=8)
    ax.set(xlim=(every["x"].min(), every["x"].max()), ylim=(low, high))
    ax.set(xlabel=axis_name(chart.along), ylabel=axis_name(chart.outcome))
    ax.grid(color="#e6e9ed", linewidth=0.6)
    ax.set_axisbelow(True)
    if chart.by is not None:
        name = as_label(chart.by.label or chart.by.name)
        ax.set_title(f"{name}: {as_label(chart.by.label_of(group))}", loc="left", fontsize=9.5)
    return ax


def chart_image(chart: Chart, kind: str) -> bytes:
    """The whole chart as a file's content: png, svg or pdf."""
    groups = chart.curves["group"].unique()
    across = min(len(groups), 3 if len(groups) != 4 else 2)
    down, image = math.ceil(len(groups) / across), io.BytesIO()
    width = 1.2 + 4.4 * across
    caption = textwrap.wrap(printable(chart.caption), int(15 * width), max_lines=5)
    with new_figure(width, 3.9 * down + 0.16 * len(caption), layout="constrained") as figure:
        for position, group in enumerate(groups, start=1):
            draw_centiles(figure.add_subplot(down, across, position), chart, group)
        text = "\n".join(caption)
        figure.supxlabel(text, x=0.01, ha="left", fontsize=8, color=GREY, parse_math=False)
        figure.savefig(image, format=kind, dpi=200)
    return image.getvalue()


def axis_name(column: Column) -> str:
    unit = f" ({as_label(column.unit, 14)})" if column.unit else ""
    return as_label(column.label or column.name, 36) + unit


def _limits(curves: pd.DataFrame) -> tuple[float, float]:
    """All curves, and as much of their bands as does not flatten them."""
    values = curves.filter(["estimate", "lower", "upper"]).replace([-np.inf, np.inf], np.nan)
    low, high = values["estimate"].min(), values["estimate"].max()
    span = high - low or abs(high) or 1
    room = span / curves["quantile"].nunique()
    low, high = max(values.min().min(), low - room), min(values.max().max(), high + room)
    return low - 0.04 * span, high + 0.04 * span


def draw_survival(ax: Axes | None, curves: pd.DataFrame, outcome: Column) -> Axes:
    """A line for each group of a `survival_table`."""
    ax, styles = axes(ax), cycle(["-", "--", ":", "-."])
    for group, own in curves.groupby("group", sort=False):
        ax.plot([0, *own["time"]], [1, *own["surviving"]], next(styles), label=as_label(group))
    ax.set(xlabel=axis_name(outcome), ylabel="Share without the event", ylim=(0, 1.02))
    ax.set_xticks(curves.dropna(subset="at_risk")["time"].unique())
    legend(ax, 3)
    return ax
