"""The fit that pooling the rows would give, which only a simulation can show."""

import warnings
from collections.abc import Mapping

import numpy as np
import pandas as pd

from fedquantile.arrays import Ints
from fedquantile.errors import DataWarning, FedQuantileError, FedQuantileWarning
from fedquantile.estimators.federated.regressor import FederatedQuantileRegressor
from fedquantile.estimators.quantile_regressor import QuantileRegressor
from fedquantile.schema.design import encode, terms
from fedquantile.schema.table import as_table
from fedquantile.schema.vectors import as_groups
from fedquantile.workflow.site_rows import SiteRows

_MAX_SITES = 300
_MAX_CELLS = 10**8


def pooled_table(
    model: FederatedQuantileRegressor, rows: SiteRows, sites: Mapping[str, Ints]
) -> pd.DataFrame | None:
    """The model's slopes from its sites' complete rows together, with an intercept for each."""
    positions = np.concatenate([sites[site] for site in model.sites_])
    labels = np.repeat(np.arange(len(model.sites_)), [len(sites[site]) for site in model.sites_])
    if len(model.sites_) > _MAX_SITES or len(labels) * len(model.sites_) > _MAX_CELLS:
        _explain("There are too many sites and rows for an intercept each.")
        return None
    rows = rows.take(positions)
    design = _design(model, rows.X)
    complete = np.flatnonzero(design.notna().all(axis=1) & rows.y.notna().to_numpy())
    if not len(complete):
        _explain("No row has all the columns.")
        return None
    rows, labels = rows.take(complete), labels[complete]
    ids = as_groups(rows.groups, len(labels))
    # Longer than any term, so that it is none of them.
    site = "site" + "." * max(map(len, model.terms_))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FedQuantileWarning)
            fit = QuantileRegressor(list(model.quantiles_)).fit(
                design.iloc[complete].assign(**{site: pd.Categorical(labels)}),
                rows.y,
                rows.weights,
                groups=None if ids is None else ids * len(model.sites_) + labels,
            )
    except FedQuantileError as error:
        _explain(f"On the rows that have all columns: {error}")
        return None
    table = fit.coef_table()
    table = table[table["term"].isin(model.terms_)].reset_index(drop=True)
    table.attrs["rows"] = fit.n_rows_
    return table


def _design(model: FederatedQuantileRegressor, X: pd.DataFrame) -> pd.DataFrame:
    """The model's own terms, so that both fits have the same reference levels."""
    columns = model._state.result.columns
    names = terms(columns, reference=True)
    matrix = encode(as_table(X, like=columns), columns, reference=True)
    return pd.DataFrame(matrix, columns=list(names))[list(model.terms_)]


def _explain(reason: str) -> None:
    warnings.warn(f"There is no pooled fit to compare with. {reason}", DataWarning, stacklevel=3)
