"""The marks of a plot that is written straight to SVG lie at the values that its own ticks say."""

from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

from fedquantile.views.model_plots import draw_coefficients
from fedquantile.views.svg_axes import SvgAxes


@pytest.mark.parametrize(("level", "unit"), [(0, 1), (-5, 1e-8), (0, 1e9), (1e6, 0.01)])
def test_the_estimates_can_be_read_off_the_axis(level, unit):
    values = level + unit * np.array([-1.3, 0.4, np.nan, 2.1])
    table = pd.DataFrame({"quantile": [0.1, 0.5, 0.7, 0.9], "estimate": values, "term": "<$a&"})
    ax = SvgAxes(3.2, 2.15)
    draw_coefficients(ax, table.assign(lower=values - unit, upper=values + unit), 0.95)
    svg = ElementTree.fromstring(ax.svg())
    assert "<$a&" in svg.itertext() and b"nan" not in ax.svg()
    ticks = [one for one in svg if one.get("text-anchor") == "end"]
    heights = [float(one.get("y")) - 3 for one in ticks]
    said = [(float(one.text.replace("−", "-")) - level) / unit for one in ticks]
    circles = next(one.get("d") for one in svg if "a2.25" in one.get("d", ""))
    centres = [float(part.split("m")[0].split()[1]) for part in circles.split("M")[1:]]
    assert np.polyval(np.polyfit(heights, said, 1), centres) == pytest.approx(
        [-1.3, 0.4, 2.1], abs=0.02
    )
