"""What a page is made of. Every string here is plain text, which the template escapes."""

import base64
import io
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fedquantile.report.style import INK, WIDTH

_PIXELS_PER_INCH = 96
_STYLE: dict[str, Any] = {
    "svg.fonttype": "none",  # the browser's fonts know more scripts than matplotlib's
    "svg.hashsalt": "fedquantile",  # the same results give the same page
    "font.size": 9,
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
    """A table. `kinds` has a letter for each column: (n)ame, (f)igure, (t)ext or (h)ash."""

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


def picture(
    draw: Callable[[Axes], object], description: str, height: float, width: float = WIDTH
) -> Picture:
    """What `draw` puts on new axes of this size in inches, as an SVG image."""
    svg = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        figure = Figure((width, height), layout="constrained")
        draw(figure.subplots())
        figure.savefig(svg, format="svg", metadata=dict.fromkeys(["Date", "Creator"]))
    uri = "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
    pixels = round(width * _PIXELS_PER_INCH), round(height * _PIXELS_PER_INCH)
    return Picture(uri, *pixels, description)


def counted(count: int, noun: str) -> str:
    """Such as `1 site` and `3,010 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
