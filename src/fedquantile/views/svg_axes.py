"""The two plots that a report repeats for every model, written straight to SVG.

Matplotlib takes over ten times as long for each. `SvgAxes` has the few methods of its `Axes` that
those plots call, so that each is still described only once.
"""

import math
import unicodedata
from collections.abc import Iterator, Sequence
from html import escape
from typing import Any, NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from fedquantile.arrays import Floats

INK, FRAME, STRIPE = "#1c2530", "#8a929c", "#f3f5f7"
FONTS = ["DejaVu Sans", "Helvetica", "Arial"]
_WHOLE = (-np.inf, np.inf)  # from edge to edge
_DASHES = {"--": "4 2", ":": "0.7 1.2"}
_MARKERS = {  # paths from the centre, for a radius of r and a diameter of d
    "o": "m-{r} 0a{r} {r} 0 1 0 {d} 0a{r} {r} 0 1 0-{d} 0z",
    "s": "m-{r}-{r}h{d}v{d}h-{d}z",
    "|": "m0-{r}v{d}",
    "<": "m-{r} 0l{d}-{r}v{d}z",
    ">": "m{r} 0l-{d}-{r}v{d}z",
}


class _Mark(NamedTuple):
    points: Floats  # (2, pieces, points)
    style: dict[str, Any]  # in matplotlib's words


class SvgAxes:
    """Marks on two linear axes. Sizes are in points."""

    def __init__(self, width: float, height: float) -> None:
        self._width, self._height = 72 * width, 72 * height
        self._marks: list[_Mark] = []
        self._set: dict[str, Any] = {"nbins": 6}

    def plot(self, x: Any, y: Any, marker: str = "", /, **style: Any) -> None:
        x, y = (np.where(np.isfinite(one), one, np.nan) for one in (x, y))
        self._add(x, y, ({"marker": marker, "linestyle": "none"} if marker else {}) | style)

    def fill(self, x: Any, y: Any, **style: Any) -> None:
        self._add(x, y, {"filled": True, "linewidth": 1, "zorder": 1} | style)

    def fill_between(self, x: Any, lower: Any, upper: Any, **style: Any) -> None:
        known = np.flatnonzero(np.isfinite(lower) & np.isfinite(upper))
        for run in np.split(known, np.flatnonzero(np.diff(known) > 1) + 1):
            at, low, high = np.array([x, lower, upper])[:, run]
            self.fill([*at, *at[::-1]], [*low, *high[::-1]], **style)

    def vlines(self, x: Any, lower: Any, upper: Any, **style: Any) -> None:
        self._add(np.transpose([x, x]), np.transpose([lower, upper]), style)

    def hlines(self, y: Any, lower: Any, upper: Any, **style: Any) -> None:
        self._add(np.transpose([lower, upper]), np.transpose([y, y]), style)

    def axhline(self, y: float, **style: Any) -> None:
        self.hlines(y, *_WHOLE, **style)

    def axvline(self, x: float, **style: Any) -> None:
        self.vlines(x, *_WHOLE, **style)

    def axvspan(self, low: float, high: float, **style: Any) -> None:
        self.fill([low, low, high, high], [*_WHOLE, *_WHOLE[::-1]], **style)

    def set(self, **settings: Any) -> None:
        """xlim, xticks, ylim, xlabel, ylabel or nbins; or the `rows`' names, and the `bold` one."""
        self._set |= settings

    def set_xticks(self, x: Any, labels: Sequence[str]) -> None:
        self.set(xticks=dict(zip(x, labels, strict=True)))

    def locator_params(self, axis: str, nbins: int) -> None:
        self.set(nbins=nbins)

    def get_xlim(self) -> tuple[float, float]:
        return self._limits(0)

    def svg(self) -> bytes:
        (x_low, x_high), (y_low, y_high), rows = *map(self._limits, (0, 1)), self._set.get("rows")
        x_ticks = self._set.get("xticks") or _ticks(x_low, x_high, self._set["nbins"])
        y_ticks = dict(enumerate(rows)) if rows else _ticks(y_low, y_high, 5)
        x_label, y_label = (self._set.get(name, "").splitlines() for name in ("xlabel", "ylabel"))
        left = 12 + 9 * max(map(ems, y_ticks.values()), default=0) + 13 * len(y_label)
        left, right = min(left, 0.6 * self._width), self._width - 14
        top, bottom = 23, self._height - 21 - 13 * len(x_label)

        def placed(x: Any, y: Any) -> Floats:
            across = (np.asarray(x) - x_low) / (x_high - x_low)
            up = (np.asarray(y) - y_low) / (y_high - y_low)
            spans = (left, right, across), (bottom, top, up)
            return np.array([a + (b - a) * share.clip(0, 1) for a, b, share in spans])

        parts: list[str] = []
        frame = f"M{left:.1f} {bottom if rows else top}V{bottom}H{right}"
        for row in range(0, len(rows or ()), 2):
            corners = placed([[*_WHOLE, *_WHOLE[::-1]]], row + np.array([[-1, -1, 1, 1]]) / 2)
            parts += _paths(corners, {"filled": True, "color": STRIPE, "linewidth": 0})
        for mark in sorted(self._marks, key=lambda mark: mark.style.get("zorder", 2)):
            parts += _paths(placed(*mark.points), mark.style)
        for value, text in x_ticks.items():
            x = placed(value, y_low)[0]
            frame += f"M{x:.1f} {bottom}v3.5"
            parts.append(_text(text, x, bottom + 14))
        size = min(9, 0.9 * (bottom - top) / max(len(y_ticks), 1))
        for value, text in y_ticks.items():
            y, bold = placed(x_low, value)[1], value == self._set.get("bold")
            frame += "" if rows else f"M{left:.1f} {y:.1f}h-3.5"
            parts.append(
                _text(text, left - 6, y + size / 3, "end", size, ' font-weight="700"' * bold)
            )
        parts.append(f'<path d="{frame}" fill="none" stroke="{FRAME}" stroke-width="0.8"/>')
        for j, line in enumerate(x_label):
            centre = min((left + right) / 2, self._width - 4.5 * ems(line))
            parts.append(_text(line, centre, bottom + 28 + 11 * j))
        for j, line in enumerate(y_label):
            turned = ' transform="rotate(-90)"'
            parts.append(_text(line, -(top + bottom) / 2, 12 + 11 * j, more=turned))
        parts += self._legend(right, top - 5)
        fonts = ", ".join([*FONTS, "sans-serif"])
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {self._width:g} '
            f'{self._height:g}" font-family="{fonts}" fill="{INK}" stroke-linejoin="round">'
            f'<rect width="100%" height="100%" fill="white"/>{"".join(parts)}</svg>'
        ).encode()

    def _add(self, x: Any, y: Any, style: dict[str, Any]) -> None:
        points = np.array([np.atleast_2d(np.asarray(one, float)) for one in (x, y)])
        self._marks.append(_Mark(points, style))

    def _limits(self, axis: int) -> tuple[float, float]:
        values = np.concatenate([mark.points[axis].ravel() for mark in self._marks])
        values = values[np.isfinite(values)]
        low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
        margin = 0.05 * (high - low if high - low > 1e-12 * abs(high) else abs(high) or 1)
        return self._set.get("xy"[axis] + "lim") or (low - margin, high + margin)

    def _legend(self, right: float, bottom: float) -> Iterator[str]:
        """Above the axes, in rows of three."""
        labelled = {m.style["label"]: m.style for m in self._marks if "label" in m.style}
        for j, (label, style) in enumerate(reversed(labelled.items())):
            if j % 3 == 0:
                x, y = right, bottom - 10 * (j // 3)
            x -= 7.5 * ems(label)
            yield _text(label, x, y, "start", 8)
            if style.get("filled"):
                yield from _paths(
                    np.array([[[x - 15, x - 3, x - 3, x - 15]], [[y, y, y - 6, y - 6]]]), style
                )
            else:
                line = np.array([[[x - 15, x - 3]], [[y - 3, y - 3]]])
                yield from _paths(line, style | {"marker": None})
                yield from _paths(line.mean(axis=2, keepdims=True), style | {"linestyle": "none"})
            x -= 22


def ems(text: str) -> float:
    """About the width of a line of text, in units of its font's size."""
    return sum(
        1.0
        if unicodedata.east_asian_width(c) in "WF" or c in "mwMW…"
        else 0.58 + 0.16 * c.isupper()
        for c in text
    )


def _ticks(low: float, high: float, most: int) -> dict[float, str]:
    values = MaxNLocator(most, steps=[1, 2, 5, 10]).tick_values(low, high)
    places = -math.floor(math.log10(values[1] - values[0]) + 0.01)
    form = f".{max(places, 0)}f" if abs(places) < 6 else ".14g"
    rounded = (round(float(value), places) + 0.0 for value in values if low <= value <= high)
    return {value: format(value, form).replace("-", "−") for value in rounded}


def _paths(points: Floats, style: dict[str, Any]) -> Iterator[str]:
    """A mark's lines or outline, and then its markers. A line breaks where a value is unknown."""
    line, markers, colour = "", "", style["color"]
    size = style.get("markersize", 6)
    marker = _MARKERS[style["marker"]].format(r=size / 2, d=size) if style.get("marker") else ""
    for piece in points.transpose(1, 2, 0).tolist():
        command = "M"
        for x, y in piece:
            if known := math.isfinite(x + y):
                line += f"{command}{x:.1f} {y:.1f}"
                markers += f"M{x:.1f} {y:.1f}{marker}"
            command = "L" if known else "M"
    if line and style.get("linestyle") != "none":
        end, fill = ("z", colour) if style.get("filled") else ("", "none")
        yield (
            f'<path d="{line}{end}" fill="{fill}" stroke="{colour}" '
            f'stroke-width="{style.get("linewidth", 1.5)}" '
            f'stroke-dasharray="{_DASHES.get(style.get("linestyle", ""), "none")}"/>'
        )
    if line and marker:
        yield (
            f'<path d="{markers}" fill="{style.get("markerfacecolor", colour)}" stroke="{colour}" '
            f'stroke-width="{style.get("markeredgewidth", 1)}"/>'
        )


def _text(
    text: str, x: float, y: float, anchor: str = "middle", size: float = 9, more: str = ""
) -> str:
    plain = escape(text.replace(r"\$", "$"))  # as `as_label` escapes it for matplotlib
    place = f'x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}" font-size="{size:.1f}"'
    return f"<text {place}{more}>{plain}</text>"
