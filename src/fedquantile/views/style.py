"""What all plots share. Series differ in marker and fill, so colour is never needed."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection

from fedquantile.errors import printable

INK, BLUE, PALE, ORANGE, GREY = "#1c2530", "#17558c", "#cfe0ef", "#c2570c", "#6b7480"
FILLED: dict[str, Any] = {"marker": "o", "color": BLUE}
HOLLOW: dict[str, Any] = {"marker": "s", "color": GREY, "markerfacecolor": "white"}
WIDTH = 4.8  # inches
_STRIPE = (0, -0.5), (1, -0.5), (1, 0.5), (0, 0.5)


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
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(width, height), layout="constrained")[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def name_rows(ax: Axes, names: Sequence[object]) -> None:
    """One name for each of the rows 0, 1, ..., from the top, in a size that fits."""
    points = 72 * ax.bbox.height / ax.figure.dpi / max(len(names), 1)
    size = float(np.clip(0.9 * points, 4, 9))
    ax.set_yticks(range(len(names)), [as_label(name) for name in names], fontsize=size)
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)
    ax.spines["left"].set_visible(False)
    stripes = [[(x, row + y) for x, y in _STRIPE] for row in range(0, len(names), 2)]
    across = ax.get_yaxis_transform()
    shading = PolyCollection(stripes, color="#f3f5f7", linewidth=0, zorder=0, transform=across)
    ax.add_collection(shading, autolim=False)


def point_ranges(ax: Axes, rows: Any, values: Any, lower: Any, upper: Any, **style: Any) -> None:
    """A marker on a horizontal bar in each of `rows`."""
    ax.hlines(rows, lower, upper, color=style["color"], linewidth=1.1, zorder=3)
    ax.plot(values, rows, linestyle="none", markersize=4.5, zorder=4, **style)


def legend(ax: Axes, columns: int = 2) -> None:
    """Above the axes, where it hides nothing."""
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
