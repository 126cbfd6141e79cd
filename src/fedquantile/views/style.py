"""What all plots share. Series differ in marker and fill, so colour is never needed."""

from __future__ import annotations

import base64
import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import matplotlib.style
import numpy as np

from fedquantile.document import Picture
from fedquantile.errors import printable
from fedquantile.views.svg_axes import FONTS, FRAME, STRIPE, SvgAxes, ems
from fedquantile.views.svg_axes import INK as INK

if TYPE_CHECKING:  # slow to import, and many reports need only `SvgAxes`
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.text import Text as Label

BLUE, PALE, ORANGE, GREY = "#17558c", "#cfe0ef", "#c2570c", "#6b7480"
FILLED: dict[str, Any] = {"marker": "o", "color": BLUE}
HOLLOW: dict[str, Any] = {"marker": "s", "color": GREY, "markerfacecolor": "white"}
WIDTH = 4.8  # inches
_STRIPE = (0, -0.5), (1, -0.5), (1, 0.5), (0, 0.5)
_PIXELS_PER_INCH = 96
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # the browser's fonts know more scripts than matplotlib's
    "svg.hashsalt": "fedquantile",  # the same results give the same page
    "font.size": 9,
    "axes.titley": 1.0,  # or every label is measured to place a title
    "font.sans-serif": FONTS,
    "axes.edgecolor": FRAME,
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
}


def as_label(name: object, most: int = 26) -> str:
    """A user's name as matplotlib must be given it. A long one keeps both its ends."""
    text = printable(name)
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[1 - most // 2 :]}"
    return text.replace("$", r"\$")


def height_for(rows: int, marks: int = 1) -> float:
    """Inches in which `rows` names stay readable, each with `marks` markers beside it."""
    return max(2.2, 1.25 + rows * (0.13 + 0.07 * marks))


def axes(ax: Axes | None, height: float = 3.2, width: float = WIDTH) -> Axes:
    """The caller's axes, or else those of a new figure of this size."""
    if isinstance(ax, SvgAxes):
        return ax
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def name_rows(ax: Axes, names: Sequence[object], bold: int | None = None) -> None:
    """One name for each of the rows 0, 1, ..., from the top, in a size that fits."""
    labels, limits = [as_label(name) for name in names], (len(names) - 0.4, -0.6)
    if isinstance(ax, SvgAxes):
        ax.set(rows=labels, bold=bold, ylim=limits)
        return
    from matplotlib.collections import PolyCollection

    points = 72 * ax.bbox.height / ax.figure.dpi / max(len(names), 1)
    size = float(np.clip(0.9 * points, 4, 9))
    ax.set_yticks(range(len(names)), labels, fontsize=size)
    if bold is not None:
        ax.get_yticklabels()[bold].set_fontweight("bold")
    ax.set_ylim(*limits)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    stripes = [[(x, row + y) for x, y in _STRIPE] for row in range(0, len(names), 2)]
    across = ax.get_yaxis_transform()
    shading = PolyCollection(stripes, color=STRIPE, linewidth=0, zorder=0, transform=across)
    ax.add_collection(shading, autolim=False)


def point_ranges(ax: Axes, rows: Any, values: Any, lower: Any, upper: Any, **style: Any) -> None:
    """A marker on a horizontal bar in each of `rows`."""
    ax.hlines(rows, lower, upper, color=style["color"], linewidth=1.1, zorder=3)
    ax.plot(values, rows, linestyle="none", markersize=4.5, zorder=4, **style)


def legend(ax: Axes, columns: int = 2) -> None:
    """Above the axes, where it hides nothing."""
    if isinstance(ax, SvgAxes):  # it always has one
        return
    ax.legend(
        loc="lower right",
        bbox_to_anchor=(1, 1),
        ncols=columns,
        frameon=False,
        fontsize=8,
        borderaxespad=0.1,
        borderpad=0.1,
        columnspacing=1.1,
        handlelength=1.5,
        handletextpad=0.4,
    )


@contextmanager
def new_figure(width: float, height: float, **options: Any) -> Iterator[Figure]:
    """Within the block it has the report's look, whatever the user's settings."""
    from matplotlib.figure import Figure

    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield Figure((width, height), **options)


def picture(
    draw: Callable[[Axes], object], description: str, height: float, width: float = WIDTH
) -> Picture:
    """What `draw` puts on new axes of this size in inches, as an SVG image."""
    svg = io.BytesIO()
    with new_figure(width, height) as figure:
        ax = figure.subplots()
        draw(ax)
        _leave_margins(figure, ax)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator"]))
    return _embedded(svg.getvalue(), description, height, width)


def quick_picture(
    draw: Callable[[Any], object], description: str, height: float, width: float = WIDTH
) -> Picture:
    """As `picture`, for the plots that `SvgAxes` can draw."""
    draw(ax := SvgAxes(width, height))
    return _embedded(ax.svg(), description, height, width)


def _embedded(svg: bytes, description: str, height: float, width: float) -> Picture:
    uri = "data:image/svg+xml;base64," + base64.b64encode(svg).decode()
    pixels = round(width * _PIXELS_PER_INCH), round(height * _PIXELS_PER_INCH)
    return Picture(uri, *pixels, description)


def _leave_margins(figure: Figure, ax: Axes) -> None:
    """Room for the labels by a rule of thumb: matplotlib's own layout doubles a picture's time."""
    width, height = figure.get_size_inches()
    drop = max(
        _inches(label) * math.sin(math.radians(label.get_rotation()))
        for label in ax.get_xticklabels()
    )
    bottom = 0.26 + drop + 0.22 * len(ax.get_xlabel().splitlines())
    # The height decides the ticks, and so comes first.
    figure.subplots_adjust(bottom=min(bottom / height, 0.6), top=1 - 0.3 / height)
    left = 0.14 + max(map(_inches, ax.get_yticklabels())) + 0.22 * len(ax.get_ylabel().splitlines())
    left = max(left, drop * (ax.get_xticklabels()[0].get_rotation() < 90))
    if _inches(ax.xaxis.label) > width - left:
        ax.set_xlabel(ax.get_xlabel(), loc="right")
    beside = (text for text in ax.texts if text.get_transform() == ax.get_yaxis_transform())
    right = 0.2 + max(map(_inches, beside), default=0)
    figure.subplots_adjust(left=min(left / width, 0.6), right=1 - right / width)


def _inches(label: Label) -> float:
    longest = max(label.get_text().split("\n"), key=len)
    return ems(longest) * float(label.get_fontsize()) / 72
