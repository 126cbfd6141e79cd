import math

import pytest

from fedquantile.wording import p_value, percent, ratio, span, with_error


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


def test_what_is_not_known_is_called_undefined():
    assert with_error(1.5, math.nan) == "1.5 ± undefined"
    assert span(math.nan, math.nan, math.nan) == ratio(*[math.nan] * 3) == "undefined"


def test_a_ratio_and_its_limits_have_the_same_places():
    assert ratio(1.5, 1.214, 1.86) == "1.50 (1.21 to 1.86)"
    assert ratio(1.0567, 1.0445, 1.0691) == "1.057 (1.044 to 1.069)"


def test_levels_and_p_values():
    assert [percent(0.9), percent(0.975), percent(0.07)] == ["90%", "97.5%", "7%"]
    assert [p_value(0.0004), p_value(0.0456)] == ["<0.001", "0.046"]
