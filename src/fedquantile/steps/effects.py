"""What a paper reports of a model: the exposure's effect, and a joint test of each effect."""

from collections.abc import Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from scipy.linalg import null_space

from fedquantile.errors import FedQuantileError
from fedquantile.notes import recorded
from fedquantile.quantile import coefficients
from fedquantile.quantile.diagnostics import estimates
from fedquantile.quantile.model import ModelState
from fedquantile.steps.typical import TypicalRows
from fedquantile.study.column import Column
from fedquantile.study.formula import Effect
from fedquantile.study.names import level_text
from fedquantile.study.plan import effect_name
from fedquantile.study.variables import natural_spline
from fedquantile.tables.design import Design

_MOST_COMPARISONS = 24


def exposure_of(state: ModelState) -> Column | None:
    """The model's own exposure, or else the first of the study's that it has."""
    own = [state.planned.exposure] if state.planned and state.planned.exposure else []
    wanted = own or (state.study.exposures if state.study else ())
    return next((c for name in wanted for c in state.columns if c.name == name), None)


def exposure_effects(state: ModelState, exposure: Column) -> pd.DataFrame:
    """Like `coef_table`, with a comparison in place of a term, and `among` whom it is made.

    Under an interaction the exposure's own slope is that at zero, so each group has its effect.
    """
    rows, effects = TypicalRows.of(state), state.formula.terms.effects
    own = [effect for effect in effects if exposure.name in (v.column for v in effect)]
    modifiers = {v.column for effect in own for v in effect} - {exposure.name}
    modifying = [column for column in state.columns if column.name in modifiers]
    each = product(*(rows.groups(column) or [rows.value(column)] for column in modifying))
    straight = all(v.is_plain for effect in own for v in effect if v.column == exposure.name)
    fit, tables = estimates(state.result), []
    for values, (name, pair) in list(product(each, _comparisons(rows, exposure, straight)))[
        :_MOST_COMPARISONS
    ]:
        among = dict(zip(modifying, values, strict=True))
        X = rows.frame({c.name: value for c, value in among.items()} | {exposure.name: pair})
        with recorded():
            before, after = state.fit.terms_of(X)
        if not (change := np.append(0, after - before)).any():
            continue  # the sites cannot tell these two apart
        variances = fit.covariances @ change @ change
        df = np.broadcast_to(fit.df, fit.values.shape)[:, change != 0].min(axis=1)
        size, error = fit.values @ change, np.sqrt(variances)
        margin, p = (
            -special.stdtrit(df, 0.025) * error,
            2 * special.stdtr(df, -np.abs(size) / error),
        )
        table = {
            "estimate": size,
            "std_error": error,
            "lower": size - margin,
            "upper": size + margin,
            "p_value": p,
        }
        group = ", ".join(
            f"{c.label or c.name} = {level_text(value)}" for c, value in among.items()
        )
        tables.append(
            pd.DataFrame({"comparison": name, "among": group, "quantile": fit.quantiles, **table})
        )
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def _comparisons(rows: TypicalRows, column: Column, straight: bool) -> Iterator[tuple[str, Any]]:
    """Each with its two values: a level and the reference, one unit, or one SD from the mean."""
    first, *others = rows.groups(column) or [rows.value(column)]
    if not others and not column.levels:
        if straight:
            yield f"one unit{f' ({column.unit})' if column.unit else ''} more", [first, first + 1]
            return
        spread = float(f"{rows.extents[column.name].spread:.2g}")
        candidates = np.round(first + np.array([spread, -spread]), 12)
        others = candidates[rows.defined(column, candidates)][:1].tolist()
    for other in others:
        yield f"{level_text(other)} against {level_text(first)}", [first, other]


def joint_tests(state: ModelState) -> pd.DataFrame:
    """Of splines, factors and interactions: effect, test, and the columns of `wald_test`."""
    terms, fit, tables = state.formula.terms, estimates(state.result), []
    for effect in terms.effects:
        # By itself, a main effect under an interaction is only that at the reference level.
        with_it = [one for one in terms.effects if set(effect) <= set(one)]
        own = [term for one in with_it for term in terms_of_effect(state, one)]
        against = "no effect" if len(with_it) == 1 else "no effect or interaction"
        tests: dict[str, Any] = {against: own} if len(own) > (len(effect) == 1) else {}
        if len(effect) == len(with_it) == 1 and len(own) == len(knots := effect[0].knots) - 1:
            # The slopes of a straight line are in one ratio, so any others are a bend.
            line = np.linalg.solve(
                natural_spline(np.array(knots[1:]), knots), np.subtract(knots[1:], knots[0])
            )
            bends = [dict(zip(own, row, strict=True)) for row in null_space(line[None]).T]
            tests["a straight line"] = bends
        for name, hypotheses in tests.items():
            try:
                table = coefficients.wald_test(fit, hypotheses)
            except FedQuantileError:  # too few sites for so many terms
                table = pd.DataFrame({"quantile": fit.quantiles})
            tables.append(table.assign(effect=effect_name(effect), test=name))
    names = ["effect", "test", "quantile", "statistic", "df", "df_denominator", "p_value"]
    return (pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()).reindex(
        columns=names
    )


def terms_of_effect(state: ModelState, effect: Effect) -> list[str]:
    """Those that have a slope."""
    names = set(state.formula.terms.names_of(effect))
    columns = [column for column in state.result.columns if column.name in names]
    fitted = set(state.result.terms)
    return [term for term in Design(columns, reference=True).terms if term in fitted]
