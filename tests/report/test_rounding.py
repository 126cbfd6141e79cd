import math

import pytest

from fedquantile.wording import p_value, percent, with_error


@pytest.mark.parametrize(
    ("value", "error", "text"),
    [
        (0.062345, 0.01149, "0.062 ± 0.011"),
        (-1234.5, 230, "-1234 ± 230"),
        (1.2341e-9, 2.1e-11, "1.234e-09 ± 2.1e-11"),
        (2.0, 0.0, "2 ± 0"),
        (math.inf, math.nan, "unbounded"),
        (math.nan, 1.0, "undefined"),
    ],
)
def test_a_figure_ends_at_its_errors_second_digit(value, error, text):
    assert with_error(value, error) == text


def test_levels_and_p_values():
    assert [percent(0.9), percent(0.975), percent(0.07)] == ["90%", "97.5%", "7%"]
    assert [p_value(0.0004), p_value(0.0456)] == ["<0.001", "0.046"]
