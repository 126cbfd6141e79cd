"""Numbers and lists in words, with no more digits than their errors support."""

import math
from collections.abc import Sequence


def with_error(value: float, error: float) -> str:
    """Such as `0.062 ± 0.011`."""
    if not math.isfinite(value):
        return "unbounded" if math.isinf(value) else "undefined"
    return f"{rounded(value, error)} ± {rounded(error, error)}"


def rounded(value: float, error: float) -> str:
    """To the second digit of `error`."""
    if math.isnan(value):
        return "undefined"
    if not (0 < error < math.inf and math.isfinite(value)):
        return f"{value:.3g}"
    places = 1 - math.floor(math.log10(error))
    if -6 < places < 8:
        return f"{value:.{max(places, 0)}f}"
    digits = places + math.floor(math.log10(abs(value) or error))
    return f"{value:.{min(max(digits, 1), 15)}e}"


def span(lower: float, upper: float, error: float) -> str:
    """An interval, to the second digit of `error`."""
    if math.isnan(lower) or math.isnan(upper):
        return "undefined"
    return f"{rounded(lower, error)} to {rounded(upper, error)}"


def ratio(value: float, lower: float, upper: float) -> str:
    """Such as `1.50 (1.21 to 1.86)`, with more places only if the interval is narrow."""
    if not 0 < lower < upper < 1e6:
        return "undefined" if math.isnan(value) else f"{value:.3g} (no finite interval)"
    places = max(2, 1 - math.floor(math.log10(upper - lower)))
    return f"{value:.{places}f} ({lower:.{places}f} to {upper:.{places}f})"


def p_value(p: float) -> str:
    if math.isnan(p):
        return "undefined"
    return "<0.001" if p < 0.001 else f"{p:.3f}"


def percent(level: float) -> str:
    """A confidence level, such as `90%`."""
    return f"{level * 100:.6g}%"


def counted(count: int, noun: str) -> str:
    """Such as `1 site` and `3,010 rows`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def middle(quantiles: Sequence[float]) -> float:
    """The one nearest the median."""
    return min(quantiles, key=lambda quantile: abs(quantile - 0.5))


def centile(quantile: float) -> str:
    """Such as `median` and `3rd centile`."""
    number = f"{quantile * 100:.6g}"
    ending = {"1": "st", "2": "nd", "3": "rd"}.get(number[-1], "th")
    ending = "th" if number[-2:-1] == "1" or "." in number else ending
    return "median" if quantile == 0.5 else f"{number}{ending} centile"


def listed(words: Sequence[str]) -> str:
    """Such as `a, b and c`."""
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
