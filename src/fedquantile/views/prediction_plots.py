"""Drawing intervals, label sets, what borrowing did for them, and what `monitor` found."""

from __future__ import annotations

import io
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedquantile.arrays import Floats
from fedquantile.conformal.monitoring import DriftTest, Monitored
from fedquantile.views.style import (
    BLUE,
    FILLED,
    GREY,
    HOLLOW,
    ORANGE,
    PALE,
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

MOST_INTERVALS = 200
MOST_SOURCES = 50
_TWO_SIDED_95 = 1.96
_MOST_LINES, _MOST_POINTS = 6, 2000
_STYLES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))


def draw_intervals(
    ax: Axes | None, y: Floats, point: Floats, bounds: Floats, outcome: str = "Outcome"
) -> Axes:
    """Rows in order of prediction; of many, an evenly spaced choice. `bounds` is (n, 2)."""
    ax = axes(ax)
    order = np.argsort(point, kind="stable")
    if len(order) > MOST_INTERVALS:
        order = order[np.linspace(0, len(order) - 1, MOST_INTERVALS).round().astype(int)]
    which = "Rows" if len(order) == len(y) else f"{len(order)} of {len(y):,} rows"
    y, point, bounds, x = y[order], point[order], bounds[order], np.arange(1, len(order) + 1)
    finite = np.concatenate([y, point, bounds[np.isfinite(bounds)]])
    margin = 0.04 * (np.ptp(finite) or 1)
    limits = finite.min() - margin, finite.max() + margin
    thickness = float(np.clip(0.8 * 72 * ax.bbox.width / ax.figure.dpi / len(x), 0.8, 5))
    # An unbounded interval runs to the edge.
    ax.vlines(x, *np.clip(bounds, *limits).T, color="#b4cde4", lw=thickness, label="interval")
    ax.plot(x, point, color=BLUE, linewidth=1.2, label="prediction")
    inside = (bounds[:, 0] <= y) & (y <= bounds[:, 1])
    ax.plot(x[inside], y[inside], ".", color=INK, markersize=3.5, label="inside")
    ax.plot(x[~inside], y[~inside], "x", color=ORANGE, markersize=5, mew=1.3, label="outside")
    ax.set(ylim=limits, xlabel=f"{which}, in order of prediction", ylabel=as_label(outcome, 36))
    ax.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    legend(ax, 4)
    return ax


def draw_grouped_intervals(ax: Axes | None, means: pd.DataFrame, outcome: str) -> Axes:
    """Groups of rows in order of prediction: each one's mean prediction, limits and outcome."""
    ax, x = axes(ax), np.arange(len(means))
    values = means[["prediction", "outcome", "lower", "upper"]].to_numpy(float)
    finite = values[np.isfinite(values)]
    margin = 0.04 * (np.ptp(finite) or 1)
    limits = finite.min() - margin, finite.max() + margin
    lower, upper = np.clip(values[:, 2:], *limits).T
    ax.bar(x, upper - lower, 0.8, bottom=lower, color=PALE, label="mean interval")
    ax.hlines(values[:, 0], x - 0.4, x + 0.4, color=BLUE, linewidth=1.4, label="mean prediction")
    ax.plot(x, values[:, 1], "o", color=INK, markersize=4, label="mean outcome")
    ax.set_xticks(x, [f"{share:.0%}" for share in means["covered"]], fontsize=8)
    ax.set(ylim=limits, ylabel=as_label(outcome, 36))
    ax.set_xlabel("Coverage in groups of rows, in order of prediction")
    legend(ax, 3)
    return ax


def draw_coverage(ax: Axes | None, series: Mapping[str, pd.DataFrame], level: float) -> Axes:
    """One or two named series, each indexed by group, of coverage, lower and upper.

    If the last has expected_lower and expected_upper, that range is shaded.
    """
    ax = _paired_ranges(ax, series, "coverage")
    chance = list(series.values())[-1].reindex(columns=["expected_lower", "expected_upper"])
    if chance.notna().any(axis=None):
        low, high = chance.to_numpy(float).T
        ax.hlines(range(len(low)), low, high, color=PALE, lw=13, zorder=1, label="expected")
    ax.axvline(level, color=INK, linewidth=1, linestyle="--", label=f"nominal {percent(level)}")
    ax.set_xlim(max(min(ax.get_xlim()[0], level - 0.05), -0.01), 1.005)
    ax.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.set_xlabel("Coverage, with 95% interval")
    legend(ax, 4)
    return ax


def draw_borrowing(ax: Axes | None, series: Mapping[str, pd.DataFrame]) -> Axes:
    """One or two measures, each indexed by group, of alone, gain and the gain's error."""
    changes = {}
    for name, table in series.items():
        alone = table["alone"].where((table["alone"] > 0) & np.isfinite(table["gain"]))
        change, half = -table["gain"] / alone, _TWO_SIDED_95 * table["error"] / alone
        changes[name] = pd.DataFrame({"x": change, "lower": change - half, "upper": change + half})
    ax = _paired_ranges(ax, changes, "x")
    ax.axvline(0, color=INK, linewidth=1, linestyle="--", label="alone")
    low, high = ax.get_xlim()
    ax.set_xlim(min(low, -0.02), max(high, 0.02))
    for row in np.flatnonzero(list(changes.values())[-1]["x"].isna()):
        ax.annotate(" unbounded or empty", (0, row), va="center", fontsize=7, color=GREY)
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(lambda x, _: f"{x:+.0%}".replace("-", "−") if x else "0")
    ax.set_xlabel("Change with borrowing (left is better)")
    legend(ax, 3)
    return ax


def draw_source_weights(ax: Axes | None, weights: pd.DataFrame) -> Axes:
    """A predictor's `source_weights_`; beyond `MOST_SOURCES`, the lightest are added up."""
    table = weights.set_index("source")[["predictor_weight", "score_weight"]]
    if len(table) > MOST_SOURCES:
        rest = table.iloc[MOST_SOURCES - 1 :]
        others = rest.sum().to_frame(f"{len(rest)} others").T
        table = pd.concat([table.iloc[: MOST_SOURCES - 1], others])
    ax = axes(ax, height_for(len(table), 2))
    rows = np.arange(len(table))
    in_point, in_spread = table.to_numpy().T
    ax.barh(rows - 0.2, in_point, 0.38, color=BLUE, label="in the prediction")
    ax.barh(rows + 0.2, in_spread, 0.38, color=PALE, ec=BLUE, lw=0.6, label="in the spread")
    name_rows(ax, list(table.index))
    ax.set(xlim=(0, max(ax.get_xlim()[1], 0.1)), xlabel="Weight of the source")
    ax.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    legend(ax)
    return ax


def _paired_ranges(ax: Axes | None, series: Mapping[str, pd.DataFrame], value: str) -> Axes:
    """The last series is the one that matters most, and is filled."""
    groups = next(iter(series.values())).index
    ax = axes(ax, height_for(len(groups), len(series)))
    looks = [(HOLLOW, -0.18), (FILLED, 0.18)] if len(series) == 2 else [(FILLED, 0.0)]
    for (name, table), (style, shift) in zip(series.items(), looks, strict=True):
        ranges = table[[value, "lower", "upper"]].to_numpy(float).T
        point_ranges(ax, np.arange(len(groups)) + shift, *ranges, label=name, **style)
    name_rows(ax, list(groups))
    return ax


def monitor_image(found: Monitored, kind: str) -> bytes:
    """Coverage so far, and the evidence of each test, as a png, svg or pdf file's content."""
    image, panels = io.BytesIO(), 1 + bool(found.coverage)
    rows = np.unique(np.linspace(0, found.rows - 1, min(found.rows, _MOST_POINTS)).astype(int))
    with new_figure(7.5, 3 * panels, layout="constrained") as figure:
        if found.coverage:
            _draw_coverage(axes(figure.add_subplot(panels, 1, 1)), found.coverage, rows)
        named = [one._replace(name=f"coverage at {one.name}") for one in found.coverage]
        _draw_evidence(axes(figure.add_subplot(panels, 1, panels)), named + found.columns, rows)
        figure.savefig(image, format=kind, dpi=200)
    return image.getvalue()


def _draw_coverage(ax: Axes, checks: list[DriftTest], rows: np.ndarray) -> None:
    for one, style in zip(_strongest(checks), _STYLES, strict=False):
        counted = np.cumsum(one.counted)[rows]
        share = np.cumsum(one.happened)[rows] / np.where(counted >= 10, counted, np.nan)
        colour = ORANGE if one.alarm else BLUE
        ax.plot(rows + 1, share, color=colour, linestyle=style, label=as_label(f"at {one.name}"))
        ax.axhline(one.allowed[0], color=GREY, linestyle=style, linewidth=0.7)
    ax.plot([], [], color=GREY, linewidth=0.7, label="the least to expect")
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    _finish(ax, "Coverage so far", rows)


def _draw_evidence(ax: Axes, checks: list[DriftTest], rows: np.ndarray) -> None:
    for one, style in zip(_strongest(checks), _STYLES, strict=False):
        colour, values = ORANGE if one.alarm else BLUE, np.clip(one.evidence[rows], 0, 2)
        ax.plot(rows + 1, values, color=colour, linestyle=style, label=as_label(one.name))
    ax.axhline(1, color=INK, linewidth=0.8)
    ax.set_yticks([0, 1, 2], ["none", "alarm", "beyond"])
    ax.set_xlabel("New rows, in the table's order")
    _finish(ax, "Evidence of a change", rows)


def _strongest(checks: list[DriftTest]) -> list[DriftTest]:
    return sorted(checks, key=lambda one: -one.evidence.max(initial=0))[:_MOST_LINES]


def _finish(ax: Axes, label: str, rows: np.ndarray) -> None:
    ax.set(ylabel=label, xlim=(0, rows.max(initial=0) + 1))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8, handlelength=3)
