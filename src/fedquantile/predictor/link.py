"""Choosing and applying the scale on which a regression is fitted."""

import numpy as np

from fedquantile.arrays import Floats
from fedquantile.release.messages.models import Link

_BENDS = (1.0, 0.3, 0.08)  # as shares of the mean absolute outcome
_BENT_REACH = 6.0  # sinh of a far-out row's prediction would be absurd
_REACH = 1e6
_MOST_ROWS = 3000


def choose_link(X: Floats, y: Floats, min_cell: int) -> Link:
    """The link under which a linear model's errors, taken as Laplace, are likeliest."""
    y = fenced(y, min_cell)
    low, middle, high = np.quantile(y, [0.05, 0.5, 0.95])
    best = _standardising(y, None)
    if not (high - middle > 1.2 * (middle - low) and low > -0.25 * high and high > 1e-80):
        return best
    links = [best, *(_standardising(y, share * float(np.abs(y).mean())) for share in _BENDS)]
    stride = -(-len(y) // _MOST_ROWS)
    X, y = X[::stride], y[::stride]
    X = (X - X.mean(axis=0)) / np.maximum(X.std(axis=0), 1e-150)
    Z = np.column_stack([forward(link, y) for link in links])
    Z -= Z.mean(axis=0)
    penalty = X.shape[1] ** 2 / len(y) * np.eye(X.shape[1])
    errors = np.abs(Z - X @ np.linalg.solve(X.T @ X + penalty, X.T @ Z)).mean(axis=0)
    costs = np.log(errors + 1e-9) + [np.log(stretch(link, y)).mean() for link in links]
    costs[0] -= 0.01 + 1 / len(y)  # a bend has to earn its place
    return links[int(costs.argmin())]


def fenced(y: Floats, min_cell: int) -> Floats:
    """`y` with its outliers pulled in, so that they neither steer a model nor show in it."""
    tail = min(max(0.01, min_cell / len(y)), 0.25)
    low, high = np.quantile(y, [tail, 1 - tail])
    if low == high:
        values = np.sort(y)
        low, high = values[min(min_cell, len(y)) - 1], values[-min(min_cell, len(y))]
    if low >= high:
        return y
    pulled: Floats = np.clip(y, 2 * low - high, 2 * high - low)
    return pulled


def forward(link: Link, y: Floats) -> Floats:
    """Outcomes on the link's scale."""
    bent = y if link.bend is None else np.arcsinh(y / link.bend)
    latent: Floats = np.clip((bent - link.centre) / link.spread, -_REACH, _REACH)
    return latent


def backward(link: Link, latent: Floats) -> Floats:
    """Values on the link's scale as outcomes."""
    if link.bend is None:
        return link.centre + link.spread * np.clip(latent, -_REACH, _REACH)
    bent = link.centre + link.spread * np.clip(latent, -_BENT_REACH, _BENT_REACH)
    return link.bend * np.sinh(np.clip(bent, -20, 20))


def stretch(link: Link, y: Floats) -> Floats:
    """dy / d(latent) at each outcome."""
    if link.bend is None:
        return np.full(y.shape, link.spread)
    slope: Floats = link.spread * np.hypot(link.bend, y)
    return slope


def _standardising(y: Floats, bend: float | None) -> Link:
    bent = y if bend is None else np.arcsinh(y / bend)
    centre, spread = float(bent.mean()), float(bent.std())
    if not spread > max(1e-14 * abs(centre), 1e-90):
        spread = abs(centre) if abs(centre) > 1e-90 else 1.0
    return Link(centre, spread, bend)
