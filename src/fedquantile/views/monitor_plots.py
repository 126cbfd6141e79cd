"""Drawing what `monitor` found."""

import io

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedquantile.steps.monitoring import Monitored, Watch
from fedquantile.views.blocks import plot_style
from fedquantile.views.style import BLUE, GREY, INK, ORANGE, as_label, axes

_MOST_LINES, _MOST_POINTS = 6, 2000
_STYLES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)), (0, (8, 2)))


def monitor_image(found: Monitored, kind: str) -> bytes:
    """Coverage so far, and the evidence of each test, as a png, svg or pdf file's content."""
    image, panels = io.BytesIO(), 1 + bool(found.coverage)
    rows = np.unique(np.linspace(0, found.rows - 1, min(found.rows, _MOST_POINTS)).astype(int))
    with plot_style():
        figure = Figure((7.5, 3 * panels), layout="constrained")
        if found.coverage:
            _draw_coverage(axes(figure.add_subplot(panels, 1, 1)), found.coverage, rows)
        named = [one._replace(name=f"coverage at {one.name}") for one in found.coverage]
        _draw_evidence(axes(figure.add_subplot(panels, 1, panels)), named + found.columns, rows)
        figure.savefig(image, format=kind, dpi=200)
    return image.getvalue()


def _draw_coverage(ax: Axes, checks: list[Watch], rows: np.ndarray) -> None:
    for one, style in zip(_strongest(checks), _STYLES, strict=False):
        counted = np.cumsum(one.counted)[rows]
        share = np.cumsum(one.happened)[rows] / np.where(counted >= 10, counted, np.nan)
        colour = ORANGE if one.alarm else BLUE
        ax.plot(rows + 1, share, color=colour, linestyle=style, label=as_label(f"at {one.name}"))
        ax.axhline(one.allowed[0], color=GREY, linestyle=style, linewidth=0.7)
    ax.plot([], [], color=GREY, linewidth=0.7, label="the least to expect")
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    _finish(ax, "Coverage so far", rows)


def _draw_evidence(ax: Axes, checks: list[Watch], rows: np.ndarray) -> None:
    for one, style in zip(_strongest(checks), _STYLES, strict=False):
        colour, values = ORANGE if one.alarm else BLUE, np.clip(one.evidence[rows], 0, 2)
        ax.plot(rows + 1, values, color=colour, linestyle=style, label=as_label(one.name))
    ax.axhline(1, color=INK, linewidth=0.8)
    ax.set_yticks([0, 1, 2], ["none", "alarm", "beyond"])
    ax.set_xlabel("New rows, in the table's order")
    _finish(ax, "Evidence of a change", rows)


def _strongest(checks: list[Watch]) -> list[Watch]:
    return sorted(checks, key=lambda one: -one.evidence.max(initial=0))[:_MOST_LINES]


def _finish(ax: Axes, label: str, rows: np.ndarray) -> None:
    ax.set(ylabel=label, xlim=(0, rows.max(initial=0) + 1))
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False, fontsize=8, handlelength=3)
