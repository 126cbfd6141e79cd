"""Formulas from a seeded grammar, against R's model.matrix and model.response."""

import re
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq

STORED = Path(__file__).parent / "quantreg"
R = pd.read_csv(STORED / "generated.csv", keep_default_na=False).drop_duplicates("formula")
ROWS = pd.read_csv(STORED / "generated-rows.csv")
WEIGHTS = ROWS.pop("weight")


def fitted(formula):
    try:
        with warnings.catch_warnings(action="ignore", category=fq.InferenceWarning):
            return fq.QuantileRegressor(0.4, formula=formula).fit(ROWS, ROWS.post, WEIGHTS)
    except fq.InputError:
        return None


@pytest.fixture(scope="module")
def fits():
    return {formula: fitted(formula) for formula in R.formula}


def key(name):
    """Without what is only spelling: brackets, factor(), and the order within an interaction."""
    return tuple(sorted(re.sub(r"[][ ]|factor\((\w)\)", r"\1", name).split(":")))


def test_a_formula_gives_rs_columns_and_outcome_or_is_refused(fits):
    for formula, columns, coefficients in R[["formula", "columns", "coefficients"]].to_numpy():
        if (model := fits[formula]) is None:
            continue
        names, keys = list(map(key, columns.split())), list(map(key, model.terms_))
        assert sorted(keys) == sorted(names), formula
        ours = [model.intercept_, *(model.coef_[keys.index(name)] for name in names)]
        theirs = np.array(coefficients.split(), float)
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-7, err_msg=formula)


@pytest.mark.parametrize("kind", ["ordinary", "any"])
def test_few_formulas_that_r_can_fit_are_refused(fits, kind):
    usable = R.formula[(R.kind == kind) & (R["columns"] != "")]
    refused = [formula for formula in usable if fits[formula] is None]
    assert len(usable) > 150
    assert len(refused) <= 0.01 * len(usable), refused
