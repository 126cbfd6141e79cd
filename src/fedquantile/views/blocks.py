"""What a page is made of. Every string here is plain text, which the template escapes."""

import base64
import io
import math
import unicodedata
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeAlias

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.text import Text as Label

from fedquantile.views.style import INK, WIDTH

_PIXELS_PER_INCH = 96
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # the browser's fonts know more scripts than matplotlib's
    "svg.hashsalt": "fedquantile",  # the same results give the same page
    "font.size": 9,
    "axes.titley": 1.0,  # or every label is measured to place a title
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.edgecolor": "#8a929c",
    **dict.fromkeys(["text.color", "axes.labelcolor", "xtick.color", "ytick.color"], INK),
}


@dataclass(frozen=True)
class Text:
    text: str
    lead: str = ""  # in bold, before the text
    small: bool = False


@dataclass(frozen=True)
class Heading:
    text: str


@dataclass(frozen=True)
class Bullets:
    items: Sequence[str]


@dataclass(frozen=True)
class Grid:
    """A table. `kinds` has a letter for each column: (n)ame, (f)igure, (t)ext or (h)ash.

    A row of one cell heads the rows below it.
    """

    header: Sequence[str]
    kinds: str
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Picture:
    uri: str
    width: int
    height: int
    description: str


@dataclass(frozen=True)
class Gallery:
    pictures: Sequence[Picture]


@dataclass(frozen=True)
class Fold:
    """Blocks that the reader may open."""

    title: str
    blocks: Sequence["Block"]


Block: TypeAlias = Text | Heading | Bullets | Grid | Gallery | Fold


@dataclass(frozen=True)
class Section:
    anchor: str
    title: str
    blocks: Sequence[Block]


@contextmanager
def plot_style() -> Iterator[None]:
    """Within the block, figures have the report's look, whatever the user's settings."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def picture(
    draw: Callable[[Axes], object], description: str, height: float, width: float = WIDTH
) -> Picture:
    """What `draw` puts on new axes of this size in inches, as an SVG image."""
    svg = io.BytesIO()
    with plot_style():
        figure = Figure((width, height))
        ax = figure.subplots()
        draw(ax)
        _leave_margins(figure, ax)
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator"]))
    uri = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    pixels = round(width * _PIXELS_PER_INCH), round(height * _PIXELS_PER_INCH)
    return Picture(uri, *pixels, description)


def _leave_margins(figure: Figure, ax: Axes) -> None:
    """Room for the labels by a rule of thumb: matplotlib's own layout doubles a picture's time."""
    width, height = figure.get_size_inches()
    left = 0.14 + max(map(_inches, ax.get_yticklabels())) + 0.22 * bool(ax.get_ylabel())
    drop = max(
        _inches(label) * math.sin(math.radians(label.get_rotation()))
        for label in ax.get_xticklabels()
    )
    left = max(left, drop * (ax.get_xticklabels()[0].get_rotation() < 90))
    bottom = 0.26 + drop + 0.22 * len(ax.get_xlabel().splitlines())
    if _inches(ax.xaxis.label) > width - left:
        ax.set_xlabel(ax.get_xlabel(), loc="right")
    beside = (text for text in ax.texts if text.get_transform() == ax.get_yaxis_transform())
    right = 0.2 + max(map(_inches, beside), default=0)
    figure.subplots_adjust(
        min(left / width, 0.6), min(bottom / height, 0.6), 1 - right / width, 1 - 0.3 / height
    )


def _inches(label: Label) -> float:
    longest = max(label.get_text().split("\n"), key=len)
    ems = (
        1.0
        if unicodedata.east_asian_width(c) in "WF" or c in "mwMW…"
        else 0.58 + 0.16 * c.isupper()
        for c in longest
    )
    return sum(ems) * float(label.get_fontsize()) / 72


def counted(count: int, noun: str) -> str:
    """Such as `1 site` and `3,010 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
