"""The fit that pooling the rows would give, which only a simulation can show."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from fedquantile.arrays import Ints
from fedquantile.errors import FedQuantileError
from fedquantile.notes import recorded, remark
from fedquantile.quantile.combined import model_state
from fedquantile.quantile.federated import FederatedQuantileRegressor, each_model
from fedquantile.quantile.regressor import QuantileRegressor
from fedquantile.tables.design import Design
from fedquantile.tables.models import in_subgroup, modelled, with_outcome
from fedquantile.tables.rows import Rows
from fedquantile.tables.table import Table

_MAX_SITES = 300
_MAX_CELLS = 10**8


def pooled_table(
    model: FederatedQuantileRegressor, rows: Rows, sites: Mapping[str, Ints]
) -> pd.DataFrame | None:
    """The slopes from the sites' complete rows together, with the model's intercepts.

    It is like `coef_table`, with the number of rows in a column.
    """
    fitted = (one for one in each_model(model) if one.identified_)
    tables = [table for one in fitted if (table := _pooled(one, rows, sites)) is not None]
    return pd.concat(tables, ignore_index=True) if tables else None


def pooled_part(
    pooled: pd.DataFrame | None, model: FederatedQuantileRegressor
) -> pd.DataFrame | None:
    """One model's rows of a `pooled_table`."""
    if pooled is None:
        return None
    part = pooled[pooled["model"] == model_state(model).name]
    return part if len(part) else None


def _pooled(
    model: FederatedQuantileRegressor, rows: Rows, sites: Mapping[str, Ints]
) -> pd.DataFrame | None:
    state = model_state(model)
    positions = np.concatenate([sites[site] for site in model.sites_])
    labels = np.repeat(np.arange(len(model.sites_)), [len(sites[site]) for site in model.sites_])
    intercepts = len(model.sites_) if state.site_intercepts else 1
    if intercepts > _MAX_SITES or len(labels) * intercepts > _MAX_CELLS:
        _explain("There are too many sites and rows for an intercept each.")
        return None
    inside = in_subgroup(rows.table, state.planned.where if state.planned else {})[positions]
    rows, labels = rows.take(positions[inside]), labels[inside]
    terms = state.formula.terms
    rows = modelled(with_outcome(rows, terms.formula), terms.formula)
    rows = replace(rows, table=terms.table(rows.table))
    design = _design(model, rows.table)
    complete = np.flatnonzero(design.notna().all(axis=1) & rows.has_outcome)
    if not len(complete):
        _explain("No row has all the columns.")
        return None
    rows, labels = rows.take(complete), labels[complete]
    design, ids = design.iloc[complete], rows.groups if rows.clusters is None else rows.clusters
    if state.site_intercepts:
        # Longer than any term, so that it is none of them.
        site = "site" + "." * max(map(len, model.terms_))
        design = design.assign(**{site: pd.Categorical(labels)})
    try:
        with recorded():
            fit = QuantileRegressor(list(model.quantiles_)).fit(
                design,
                rows.y,
                rows.weights,
                groups=None if ids is None else ids * len(model.sites_) + labels,
                event=rows.event,
            )
    except FedQuantileError as error:
        _explain(f"On the rows that have all columns: {error}")
        return None
    table = fit.coef_table()
    return table[table["term"].isin(model.terms_)].assign(model=state.name, rows=fit.n_rows_)


def _design(model: FederatedQuantileRegressor, table: Table) -> pd.DataFrame:
    """The model's own terms, so that both fits have the same reference levels."""
    design = Design(model_state(model).result.columns, reference=True)
    return pd.DataFrame(design.encode(table), columns=list(design.terms))[list(model.terms_)]


def _explain(reason: str) -> None:
    remark(f"There is no pooled fit to compare with. {reason}")
