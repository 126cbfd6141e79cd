"""Centile curves along one column, from a combined model or a site's predictor."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from fedquantile.arrays import Floats
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.disclosure.screen import site_name
from fedquantile.errors import InputError, quoted
from fedquantile.notes import recorded
from fedquantile.quantile.combined import model_state
from fedquantile.quantile.density import normal_density
from fedquantile.quantile.federated import FederatedQuantileRegressor
from fedquantile.quantile.model import ModelState
from fedquantile.steps.effects import TypicalRows
from fedquantile.study.column import Column, as_probabilities
from fedquantile.study.names import column_key, level_text
from fedquantile.study.plan import ONLY_MODEL
from fedquantile.tables.design import Design

CENTILES = (0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97)
_MOST_PANELS = 24


class Chart(NamedTuple):
    """`curves` has group, x, quantile and estimate; and from a model, lower and upper."""

    curves: pd.DataFrame
    along: Column
    by: Column | None
    outcome: Column
    caption: str

    def table(self) -> pd.DataFrame:
        """The curves under the columns' own names."""
        curves = self.curves if self.by else self.curves.drop(columns="group")
        return curves.rename(columns={"group": self.by and self.by.name, "x": self.along.name})


def chart(
    fitted: Any,
    along: str,
    *,
    by: str | None = None,
    at: Mapping[str, str] | None = None,
    ends: tuple[float, float] | None = None,
    quantiles: Sequence[float] | None = None,
    site: str | None = None,
    confidence_level: float | None = None,
) -> Chart:
    """The curves for each group of `by`. The other columns are as `at` says, or else typical."""
    source = _Model(fitted, site) if _is_model(fitted) else _Predictor(fitted, site)
    rows = source.rows
    x, split = rows.column(along, "--along"), None if by is None else rows.column(by, "--by")
    if x.levels:
        raise InputError(f"--along needs a numeric column, but {x.name!r} has levels. Try --by.")
    groups = [""] if split is None else rows.groups(split)
    if split is not None and (split == x or not 0 < len(groups) <= _MOST_PANELS):
        raise InputError(
            f"--by needs another column, of 0 and 1 or at most {_MOST_PANELS} levels. To fix "
            f"{split.name!r} at one value, use --at."
        )
    varied = [column.name for column in (x, split) if column]
    given = {
        (c := rows.column(name, "--at")).name: rows.parsed(c, v) for name, v in (at or {}).items()
    }
    if both := [name for name in varied if name in given]:
        raise InputError(f"--at fixes {quoted(both)}, which the chart varies. Leave it out there.")
    grid = rows.grid(x, *(ends or rows.ends(x)))
    cells = {"group": np.repeat(groups, len(grid)), "x": np.tile(grid, len(groups))}
    X = rows.frame(given | {x.name: cells["x"]} | ({split.name: cells["group"]} if split else {}))
    wanted = None if quantiles is None else as_probabilities(quantiles, "--quantile")
    # These rows are unlike any real ones, which is no cause for a warning.
    with recorded():
        curves, method = source.curves(X, wanted, confidence_level)
    places = pd.DataFrame(cells | {"group": list(map(level_text, cells["group"]))})
    curves = places.join(curves.set_index("row")).sort_index(kind="stable").reset_index(drop=True)
    fixed = rows.described(given, varied)
    return Chart(curves, x, split, source.outcome, method + f" Held fixed: {fixed}." * bool(fixed))


def shares_below_by_site(
    state: ModelState, summaries: Sequence[Summary]
) -> list[tuple[str, int, Floats]]:
    """Each site's rows, and an estimate of their share below each quantile of all sites' people.

    At the site's mean terms, that quantile lies a gap away from the site's own. Near there the
    site's errors are taken to be normal, with the density that its summary gives.
    """
    fit, found = state.fit.for_everyone(), []
    scores = ndtri(fit.quantiles)
    for summary in summaries if state.family == "quantile" and not state.censored else ():
        part = summary.models.get(state.name or ONLY_MODEL)
        mean = dict(zip(Design(part.terms).terms, part.mean, strict=True)) if part else {}
        if part and {*fit.terms[1:]} <= mean.keys() and {*fit.quantiles} <= {*part.fit.quantiles}:
            at = [part.fit.quantiles.tolist().index(quantile) for quantile in fit.quantiles]
            gap = fit.values @ [1, *(mean[term] for term in fit.terms[1:])] - part.fit.at_mean[at]
            shares = ndtr(scores + gap / (part.fit.sparsity[at] * normal_density(scores)))
            found += [(summary.site, part.rows.used, shares)] * bool(np.isfinite(shares).all())
    return found


def _is_model(fitted: Any) -> bool:
    if isinstance(fitted, Summary):
        raise InputError("A summary has no curves. Give the output of combine or personalize.")
    return isinstance(fitted, FederatedQuantileRegressor)


class _Model:
    def __init__(self, model: FederatedQuantileRegressor, site: str | None) -> None:
        self._model, self._site, state = model, site, model_state(model)
        self.rows, self.outcome = TypicalRows.of(state), state.outcome or Column("outcome")
        if site is not None:
            own = next((one for one in state.releases if one.site == site_name(site)), None)
            if own is None:
                raise InputError(
                    f"--site names {site!r}, but the sites are {quoted(model.sites_, 20)}."
                )
            held = set(map(column_key, own.columns))
            columns = [column for column in state.columns if column_key(column.name) in held]
            self.rows = replace(self.rows, columns=columns)

    def curves(
        self, X: pd.DataFrame, quantiles: Sequence[float] | None, level: float | None
    ) -> tuple[pd.DataFrame, str]:
        model, level = self._model, 0.95 if level is None else level
        if others := [q for q in quantiles or () if q not in model.quantiles_]:
            raise InputError(
                f"The model has the quantiles {list(model.quantiles_)}, not {others}. List those "
                "in the study."
            )
        state = model_state(model)
        fit = state.fit.for_everyone() if self._site is None else state.fit_at(self._site)
        band = fit.band(X, level).sort_values(["row", "quantile"])
        which = "all sites' people together" if self._site is None else f"site {self._site!r}"
        what = {"quantile": "quantiles", "linear": "means", "logistic": "chances"}[state.family]
        method = (
            f"Fitted {what} for {which}, with pointwise {level * 100:g}% confidence limits. The "
            f"{'provisional ' * state.provisional}model rests on {state.rests_on}."
        )
        return band[band["quantile"].isin(quantiles or model.quantiles_)], method


class _Predictor:
    def __init__(self, predictor: Any, site: str | None) -> None:
        from fedquantile.conformal.fitted import predictor_state

        if not hasattr(predictor, "predict_quantiles") or predictor.uses_ == "predictions":
            raise InputError(
                "A chart needs a numeric outcome, and a predictor that makes its own predictions."
            )
        if site is not None and level_text(site) != predictor.site_:
            raise InputError(f"This predictor is for site {predictor.site_!r} only. Omit --site.")
        self._predictor, study = predictor, predictor.study
        extents = predictor_state(predictor).extents or {}
        self.rows = TypicalRows(predictor.columns_, extents)
        self.outcome = study.outcome_column if study else Column(predictor.outcome_ or "outcome")

    def curves(
        self, X: pd.DataFrame, quantiles: Sequence[float] | None, level: float | None
    ) -> tuple[pd.DataFrame, str]:
        if level is not None:
            raise InputError("A predictor's curves have no limits. Omit --confidence-level.")
        wanted = sorted(quantiles or CENTILES)
        index = pd.MultiIndex.from_product([range(len(X)), wanted], names=["row", "quantile"])
        values = self._predictor.predict_quantiles(X, wanted).ravel()
        curves = pd.DataFrame({"estimate": values}, index).reset_index()
        return curves, "Quantiles of the site's predictive distribution."
