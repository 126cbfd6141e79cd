"""Drawing centile curves."""

import io
import math
import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedquantile.errors import printable
from fedquantile.steps.chart import Chart
from fedquantile.study.column import Column
from fedquantile.views.blocks import plot_style
from fedquantile.views.style import BLUE, GREY, INK, as_label, axes

_MOST_NAMED = 11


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
        if few or end > room:
            last = max(end, room)
            place = ax.get_yaxis_transform()
            ax.text(1.01, last, f"{quantile * 100:.4g}%", transform=place, va="center", fontsize=8)
    ax.set(xlim=(every["x"].min(), every["x"].max()), ylim=(low, high))
    ax.set(xlabel=axis_name(chart.along), ylabel=axis_name(chart.outcome))
    ax.grid(color="#e6e9ed", linewidth=0.6)
    ax.set_axisbelow(True)
    if chart.by is not None:
        name = as_label(chart.by.label or chart.by.name)
        ax.set_title(f"{name}: {as_label(group)}", loc="left", fontsize=9.5)
    return ax


def chart_image(chart: Chart, kind: str) -> bytes:
    """The whole chart as a file's content: png, svg or pdf."""
    groups = chart.curves["group"].unique()
    across = min(len(groups), 3 if len(groups) != 4 else 2)
    down, image = math.ceil(len(groups) / across), io.BytesIO()
    width = 1.2 + 4.4 * across
    caption = textwrap.wrap(printable(chart.caption), int(15 * width), max_lines=5)
    with plot_style():
        figure = Figure((width, 3.9 * down + 0.16 * len(caption)), layout="constrained")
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
    low, high = max(values.min().min(), low - span), min(values.max().max(), high + span)
    return low - 0.04 * span, high + 0.04 * span
