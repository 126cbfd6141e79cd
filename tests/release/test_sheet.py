import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import fedquantile as fq
from fedquantile.disclosure import sheet
from fedquantile.disclosure.messages.description import Description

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
    return [check.rule for check in sheet.rules(summary) if check.verdict == "FAIL"]


def claiming(summary, **settings):
    """The same numbers, under a policy that they were not written for."""
    return replace(summary, policy=fq.Policy(**settings))


def rare_level():
    ward = summarize(
        X.assign(ward=["b"] * 2 + ["a"] * 118)[["age", "ward"]], Y, fq.Policy(min_cell=1)
    )
    # Its own word on the smallest level is not what the sheet goes by.
    return claiming(replace(ward, moments=replace(ward.moments, smallest_cell=60)))


def old_summary(**settings):
    return claiming(fq.load(OLD / "summary-cost-north.json"), **settings)


def small_count():
    ward = fq.Column("ward", "categorical", ("a", "b"))
    study = fq.Study(outcome="y", columns=[ward])
    summary = fq.summarize(study, X.assign(y=Y, ward=["a", "b"] * 60), site="north")
    (group,) = summary.description.groups
    # Two rows are in no level, though the file does not say so.
    edited = {"ward": replace(group.columns["ward"], counts={"a": 118})}
    return replace(summary, description=Description((replace(group, columns=edited),)))


FAULTS = {
    "no count of fewer than 3 in Table 1": small_count,
    "at least 121 rows": lambda: claiming(summarize(), min_rows=121),
    "at most 0.03 parameters a row": lambda: claiming(summarize(), max_parameters_per_row=0.03),
    "no level or class of fewer than 3 rows": rare_level,
    "no count of fewer than 3": lambda: replace(s := summarize(), rows=replace(s.rows, rare=2)),
    "no cross-tabulated cell": lambda: claiming(summarize(), check_cross_tabs=True),
    "at least 11 rows in each leaf": lambda: old_summary(min_leaf=11, allow_order_statistics=True),
    "no order statistics": old_summary,
    "no trees": lambda: old_summary(allow_trees=False, allow_order_statistics=True),
    "at least 31 people": lambda: claiming(summarize(groups=np.arange(120) % 30), min_rows=31),
}


@pytest.mark.parametrize("rule", FAULTS)
def test_each_line_can_fail_alone(rule):
    (found,) = failing(FAULTS[rule]())
    assert found.startswith(rule)


def test_those_faults_cover_every_line():
    summary = summarize()
    lines = {
        [check.verdict for check in sheet.rules(fault())].index("FAIL") for fault in FAULTS.values()
    }
    assert lines == set(range(len(sheet.rules(summary))))


@pytest.mark.parametrize("policy", ["default", "strict"])
@pytest.mark.parametrize("more", [{}, {"sample_weight": 1 + Y**2}, {"groups": np.arange(120) // 2}])
def test_what_a_policy_lets_out_passes_it(policy, more):
    assert failing(summarize(policy=policy, **more)) == []


def test_the_cells_are_those_of_the_rows():
    cells = pd.crosstab(X.sex, X.smoker).to_numpy()
    for least in (2, 3, 11, 53):
        line = sheet.rules(claiming(summarize(), min_cell=least))[4]
        assert line.found == f"{(cells < least).sum()} of 4 cells"


def test_a_sites_largest_outcome_is_not_passed_off_as_no_order_statistic():
    policy = fq.Policy(allow_order_statistics=True)
    summary = summarize(np.ones((30, 1)), Y[:30], policy, 0.99)
    assert summary.models["main"].quantile.at_mean[0] == pytest.approx(Y[:30].max())
    assert sheet.rules(summary)[-1][1:] == ("models.quantile.level, slopes", "ALLOWED")
    assert sheet.loosened(policy) == ["allow_order_statistics = true"]
