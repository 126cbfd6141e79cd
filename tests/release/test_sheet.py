import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import fedquantile as fq
from fedquantile.disclosure import sheet
from fedquantile.document import to_text

OLD = Path(__file__).parents[1] / "formats" / "v1"
RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {"age": RNG.normal(size=120), "sex": ["f"] * 60 + ["m"] * 60, "smoker": np.arange(120) < 62}
)
X.loc[:9, "smoker"] = False
Y = RNG.normal(size=120)


def summarize(X=X, y=Y, policy="default", quantile=0.5, **more):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fq.FedQuantileWarning)
        model = fq.FederatedQuantileRegressor(quantile, policy=policy)
        return model.summarize(X, y, site="north", **more)


def failing(summary):
    return [line for line in to_text(sheet.summary_sheet(summary)).splitlines() if "FAIL" in line]


def claiming(summary, **settings):
    """The same numbers, under a policy that they were not written for."""
    return replace(summary, policy=fq.Policy(**settings))


def old_summary(**settings):
    return claiming(fq.load(OLD / "summary-cost-north.json"), **settings)


FAULTS = {
    "at least 130 people": lambda: claiming(summarize(), min_rows=130),
    "at most 0.02 parameters": lambda: claiming(summarize(), max_parameters_per_row=0.02),
    "no count below 11": lambda: replace(s := summarize(), rows=replace(s.rows, incomplete=2)),
    "noise in every figure": lambda: replace(summarize(), noise=0.0),
    "at least 30 people in each": lambda: old_summary(
        min_leaf=30, min_cell=3, allow_order_statistics=True
    ),
    "no trees": lambda: old_summary(allow_trees=False, min_cell=3, allow_order_statistics=True),
}


@pytest.mark.parametrize("rule", FAULTS)
def test_each_line_can_fail_alone(rule):
    (found,) = failing(FAULTS[rule]())
    assert found.startswith(rule)


@pytest.mark.parametrize("policy", ["default", "strict"])
@pytest.mark.parametrize("more", [{}, {"sample_weight": 1 + Y**2}, {"groups": np.arange(120) // 2}])
def test_what_a_policy_lets_out_passes_it(policy, more):
    assert failing(summarize(policy=policy, **more)) == []


def test_an_exact_summary_and_a_looser_policy_are_said_to_be_so():
    text = to_text(sheet.summary_sheet(summarize(policy=fq.Policy(allow_order_statistics=True))))
    assert "EXACT" in text and "LOOSER than the default policy: allow_order_statistics" in text
    assert "EXACT" in to_text(sheet.summary_sheet(old_summary()))
    assert "EXACT" not in to_text(sheet.summary_sheet(summarize()))
